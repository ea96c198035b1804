"""Joins of drivers to the rows of a series, and to the steps of its forecast."""

from collections.abc import Hashable
from typing import NamedTuple, Self

import numpy as np

from resdag._data.arrays import Array, forward_fill
from resdag._data.clocks import Integers, Labels
from resdag._data.encoding import DriverColumns, DriverEncoding
from resdag._data.labels import (
    can_compare,
    check_sorted,
    create_missing_row_error,
    find_rows,
    is_default_index,
    join_rows,
)
from resdag._data.layouts import TimeAxis
from resdag._data.series import Series, scatter_rows
from resdag._data.tables import DEFAULT_TIME_COLUMN, Table


class Drivers(NamedTuple):
    """Driver columns with the labels of their rows."""

    columns: DriverColumns
    labels: Labels | None

    @classmethod
    def from_data(
        cls,
        name: str,
        data: object,
        axis: TimeAxis | None,
        encoding: DriverEncoding | None = None,
        time_col: Hashable = DEFAULT_TIME_COLUMN,
    ) -> Self:
        """Read the drivers of a series with this time axis, and with the columns of `encoding`."""
        table = Table.from_data(name, data, time_col)
        table = table.select_columns(encoding.names if encoding else None, allow_others=True)
        is_dated = axis is not None and axis.calendar.kind != "numbers"
        time = table.read_time_column(is_required=is_dated)
        if time and time.may_be_row_numbers and axis and not axis.is_index:
            time = None  # they are unrelated to the time column of the series
        return cls(DriverColumns.from_table(table, encoding), None if time is None else time.labels)

    def join_series(self, series: Series) -> "JoinedDrivers":
        """Select the row for each row of `series`, and any row for a label that it lacks."""
        name, row_count = self.columns.name, self.columns.shape[1]
        indices = series.row_indices
        if (rows := join_rows(name, self.labels, series.labels)) is None:
            self._check_positional(
                len(indices), len(series.values), "a row for each row of the series"
            )
            return JoinedDrivers(self.columns, indices, series.values.shape[:2])
        axis, steps = series.layout.time_axis, series.compute_steps()
        if axis and steps is not None and self.labels and len(indices) < min(len(steps), row_count):
            absent = np.setdiff1d(np.arange(len(steps)), indices, assume_unique=True)
            other_rows = find_rows(name, self.labels, axis.create_labels(steps[absent]))
            rows, indices = (
                np.r_[rows, other_rows[other_rows >= 0]],
                np.r_[indices, absent[other_rows >= 0]],
            )
        return JoinedDrivers(self.columns.select_rows(rows), indices, series.values.shape[:2])

    def _check_positional(self, row_count: int, batch_size: int, requirement: str) -> None:
        name, shape = self.columns.name, self.columns.shape
        if shape[1] != row_count or shape[0] not in (1, batch_size):
            raise ValueError(
                f"{name} must have {requirement}: expected {row_count} rows with batch size "
                f"{batch_size}, got {shape[1]} rows with batch size {shape[0]}. Rows are joined on "
                "their labels only if the series has labels of the same kind"
            )
        if self.labels and self.labels.kind != "numbers":
            check_sorted(name, self.labels)

    def join_forecast(
        self,
        axis: TimeAxis | None,
        horizon: int,
        batch_size: int,
        max_holiday_length: int,
    ) -> tuple[DriverColumns, Integers | None]:
        """Select `horizon` rows, and return them with their steps on any time axis."""
        name, labels = self.columns.name, self.labels
        steps = None if axis is None else axis.compute_future_steps(horizon)
        expected = None if axis is None or steps is None else axis.create_labels(steps)
        if axis and labels and expected and can_compare(name, labels, expected):
            if (rows := find_rows(name, labels, expected)).min() >= 0:
                return self.columns.select_rows(rows), steps
            is_dated = labels.kind != "numbers"
            if is_dated and (
                found := _skip_holidays(name, labels, axis, horizon, max_holiday_length)
            ):
                return self.columns.select_rows(found[0]), found[1]
            has_other_labels = rows.max() < 0 or is_default_index(labels)
            if is_dated or not (has_other_labels and len(labels.values) == horizon):
                raise create_missing_row_error(name, expected, rows.argmin())
        self._check_positional(horizon, batch_size, f"{horizon} rows, one for each step of horizon")
        return self.columns, steps


def _skip_holidays(
    name: str, labels: Labels, axis: TimeAxis, horizon: int, max_length: int
) -> tuple[Integers, Integers] | None:
    """Return the rows and steps of the next `horizon` labels, if those skipped can be holidays."""
    calendar = axis.calendar
    if len(calendar.offsets) > 1 and not calendar.month_days:  # it has closing days or hours
        max_length = max(max_length, len(calendar.offsets))
    if not max_length or calendar.last_step is not None:  # a listed calendar has all its holidays
        return None
    steps = axis.last_step + np.arange(1, horizon + horizon // 4 + max_length + 1)
    rows = find_rows(name, labels, axis.create_labels(steps))
    positions = np.flatnonzero(rows >= 0)[:horizon]
    if len(positions) < horizon or np.diff(positions, prepend=-1).max() > max_length + 1:
        return None
    return rows[positions], steps[positions]


class JoinedDrivers(NamedTuple):
    """Driver rows with their indices on the time grid of a series."""

    columns: DriverColumns
    row_indices: Integers
    shape: tuple[int, ...]  # the batch size and the length of the grid

    def encode_grid(self, encoding: DriverEncoding) -> Array:
        """Return `(batch, time, width)` values, with NaN at each step that has no row."""
        grid = scatter_rows(encoding.encode_columns(self.columns), self.row_indices)
        return grid if len(grid) == self.shape[0] else grid.repeat(self.shape[0], 0)

    def compute_longest_gap(self) -> int:
        """Return the largest number of consecutive steps that have no row."""
        if len(self.row_indices) == self.shape[1]:
            return 0
        return int(np.diff(np.sort(self.row_indices), prepend=-1).max()) - 1


def fill_holidays(name: str, values: Array, offsets: Integers) -> Array:
    """Move future driver rows to their `offsets` from the origin; skipped steps repeat a row."""
    if (is_missing := np.isnan(values)).any():
        row = np.argwhere(is_missing)[0, 1]
        raise ValueError(f"{name} must have no missing values, got NaN in row {row}")
    return forward_fill(scatter_rows(values, offsets))
