"""A series on the regular grid of its calendar, with a row of NaN for each absent label."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from resdag._data.arrays import Array, check_no_infinity, convert_to_batch
from resdag._data.calendars import Calendar
from resdag._data.clocks import Integers, Labels
from resdag._data.frequencies import Frequency, infer_calendar
from resdag._data.grids import ONE_SERIES, locate_series
from resdag._data.labels import can_compare, check_sorted, check_unique, is_default_index
from resdag._data.layouts import Layout, TimeAxis
from resdag._data.tables import Table, TimeColumn, compute_time_order
from resdag._memory import require_memory


class Series(NamedTuple):
    """One series, or a batch of unlabelled ones."""

    values: Array  # (batch, time, features)
    layout: Layout
    row_indices: Integers  # the time index in `values` of each supplied row
    labels: Labels | None = None  # of the supplied rows

    @classmethod
    def from_table(
        cls, table: Table, reference: Layout | None = None, freq: Frequency | None = None
    ) -> Self:
        """Read a series that has the columns and the calendar of `reference`, or that of `freq`."""
        table = table.select_columns(reference.columns if reference else None)
        values, layout = _read_values(table)
        if (time := table.read_time_column(is_required=True)) is None:
            return cls(values, layout, np.arange(values.shape[1]))
        order = compute_time_order(table.name, time)
        labels = time.labels.select(order)
        check_unique(table.name, labels)
        reference_axis = reference.time_axis if reference else None
        calendar = _select_calendar(table.name, time._replace(labels=labels), reference_axis, freq)
        steps, phases = locate_series(lambda _: table.name, calendar, labels, ONE_SERIES)
        if freq is None and reference_axis is None:  # the step of an index binds only that index
            calendar = replace(calendar, is_stated=False)
        axis = TimeAxis(*time[:2], time.label_format, calendar, int(steps[-1]), int(phases[0]))
        row_indices = np.empty_like(steps)
        row_indices[order] = steps - steps[0]
        grid = scatter_rows(values, row_indices)
        return cls(grid, layout._replace(time_axis=axis), row_indices, time.labels)

    @classmethod
    def from_new_rows(cls, table: Table, previous: Layout) -> Self:
        """Read rows that follow a series. The grid starts at the step after that series' end."""
        table = table.select_columns(previous.columns)
        values, _ = _read_values(table)
        row_indices = np.arange(values.shape[1])
        if (axis := previous.time_axis) is None:
            if (labels := table.read_labels()) and labels.kind != "numbers":
                check_sorted(table.name, labels)
            return cls(values, previous, row_indices, labels)
        time = table.read_time_column(is_required=True)
        end = axis.create_labels(np.array([axis.last_step]))
        if time is None or (time.may_be_row_numbers and _has_other_labels(axis, time.labels, end)):
            steps = axis.compute_future_steps(len(row_indices))
        else:
            order = compute_time_order(table.name, time)
            steps = np.empty_like(row_indices)
            steps[order] = _locate_new_rows(table.name, time.labels.select(order), axis, end)
            axis = axis._replace(calendar=_drop_alternatives(axis.calendar, time.labels))
        row_indices = steps - axis.last_step - 1
        layout = previous._replace(time_axis=axis._replace(last_step=int(steps.max())))
        return cls(
            scatter_rows(values, row_indices), layout, row_indices, axis.create_labels(steps)
        )

    def compute_steps(self) -> Integers | None:
        """Return the calendar step of each row of `values`, or None if there is no time axis."""
        if (axis := self.layout.time_axis) is None:
            return None
        return np.arange(1 - self.values.shape[1], 1) + axis.last_step


def _read_values(table: Table) -> tuple[Array, Layout]:
    values = table.read_values()
    device = str(table.data.device) if table.library == "torch" else "cpu"
    layout = Layout(table.library, values.ndim, table.get_result_dtype(), device, table.names)
    return convert_to_batch(table.name, values), layout


def _has_other_labels(axis: TimeAxis, row_numbers: Labels, end: Labels) -> bool:
    """Return True if the row numbers of new rows cannot be labels on `axis`."""
    if end.kind != "numbers" or not axis.is_index:
        return True
    return is_default_index(row_numbers) and bool(row_numbers.values[-1] < end.values[0])


def _locate_new_rows(name: str, labels: Labels, axis: TimeAxis, end: Labels) -> Integers:
    if not can_compare(name, labels, end):
        raise ValueError(f"{name} must be labelled with {end.kind}, got {labels.kind}")
    if labels.values[0] <= end.values[0]:
        raise ValueError(
            f"{name} must start after the history, which ends at {end.format_label(0)}, got "
            f"{labels.format_label(0)}; to replace the history, pass history= to forecast"
        )
    labels = labels._replace(values=np.concatenate([end.values, labels.values]))
    return locate_series(lambda _: name, axis.calendar, labels, ONE_SERIES)[0][1:]


def _drop_alternatives(calendar: Calendar, labels: Labels) -> Calendar:
    """Remove the alternative calendars that lack one of `labels`."""
    kept = [other for other in calendar.alternatives if not other.locate_labels(labels)[1].any()]
    return replace(calendar, alternatives=tuple(kept))


def _select_calendar(
    name: str, time: TimeColumn, reference: TimeAxis | None, freq: Frequency | None
) -> Calendar:
    """Return the calendar of `reference` if it applies to these sorted labels, or infer one."""
    labels = time.labels
    if reference is not None:
        expected = reference.calendar
        # The spacing of row numbers says nothing about the time step.
        if time.may_be_row_numbers:
            has_row_numbers = is_default_index(labels) or not reference.is_index
        else:
            is_consecutive = expected.dtype == "i8" and expected.cycle == 1
            has_row_numbers = reference.is_index and reference.name is None and is_consecutive
        is_same_clock = (labels.kind, labels.time_zone) == (expected.kind, expected.time_zone)
        if is_same_clock and not has_row_numbers:
            return _drop_alternatives(expected, labels)
        freq = None
    calendar = infer_calendar(name, labels, time.freq if freq is None else freq)
    if reference is not None and expected.ticks_per_day and calendar.ticks_per_day:
        periods = calendar.seasonal_periods[-1:], expected.seasonal_periods[-1:]
        if periods[0] != periods[1]:
            raise ValueError(
                f"{name} must have the time step of the training series, with "
                f"{max(periods[1], default=1):g} steps a year, got {max(periods[0], default=1):g}"
            )
    return calendar


def scatter_rows(values: Array, row_indices: Integers) -> Array:
    """Move each row of `(batch, time, width)` values to its index, and fill the others with NaN."""
    length = int(row_indices.max()) + 1
    if length == len(row_indices) and (row_indices[1:] > row_indices[:-1]).all():
        return values
    shape = len(values), length, values.shape[2]
    require_memory(f"A series of {length:,} steps", 8.0 * shape[0] * shape[1] * shape[2])
    grid = np.full(shape, np.nan)
    grid[:, row_indices] = values
    return grid


def check_measurements(name: str, series: Series, allow_empty: bool = False) -> None:
    """Raise `ValueError` for infinity and, unless `allow_empty`, for a column that is all NaN."""
    if np.isinf(series.values).any():
        check_no_infinity(name, series.layout.reshape_values(series.values[:, series.row_indices]))
    if not allow_empty:
        check_columns_have_values(name, series.values)


def check_columns_have_values(name: str, values: Array) -> None:
    """Raise `ValueError` if a column of `(batch, time, features)` values is all NaN."""
    if len(empty_columns := np.argwhere(np.isnan(values).all(1))):
        raise ValueError(
            f"{name} must have a value in each column, but column {empty_columns[0, 1]} is all NaN"
        )


def check_width(name: str, values: Array, width: int) -> None:
    """Raise `ValueError` unless `(batch, time, features)` values have `width` features."""
    if values.shape[2] != width:
        raise ValueError(
            f"{name} must have {width or 'no'} column(s), as in training, "
            f"got {values.shape[2] or 'none'}"
        )
