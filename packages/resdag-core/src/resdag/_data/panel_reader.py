"""Conversion of long tables to a `Panel` on a calendar, and joins of future drivers to it."""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from resdag._data.arrays import Array
from resdag._data.calendars import Calendar
from resdag._data.clocks import Integers
from resdag._data.columns import sort_categories
from resdag._data.grids import locate_series
from resdag._data.labels import LabelFormat
from resdag._data.long_tables import KeyColumns, LongTable, TableFormat
from resdag._data.panel_drivers import DriverColumn, Role, encode_drivers
from resdag._data.panels import Panel, compute_offsets, concatenate_ranges
from resdag._memory import require_memory


def find_ids(ids: Sequence[object], queries: Sequence[object]) -> Integers:
    """Return the index of each query in `ids`, or -1."""
    indices = {series_id: index for index, series_id in enumerate(ids)}
    return np.array([indices.get(query, -1) for query in queries], np.int64)


def _scatter_rows(values: Array, rows: Integers, row_count: int) -> Array:
    if len(rows) == row_count and (np.diff(rows) > 0).all():
        return values
    require_memory(f"A panel of {row_count:,} steps", 24.0 * row_count * max(values[:1].size, 1))
    grid = np.full((row_count, *values.shape[1:]), np.nan)
    grid[rows] = values
    return grid


class LabelledPanel(NamedTuple):
    """A panel with the sorted ids of its series, and their positions on a calendar."""

    panel: Panel
    ids: list[Any]
    last_steps: Integers
    phases: Integers
    table_format: TableFormat

    @property
    def first_steps(self) -> Integers:
        """The step of each series' first row."""
        return self.last_steps - self.panel.lengths + 1

    def select_tails(self, length: int) -> Self:
        """Keep `length` rows up to each series' last observed value, and any rows after it."""
        return self._replace(panel=self.panel.select_tails(length))

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        """Join panels by series and step. The last part has precedence, and sets the format."""
        codes = {x: 0 for part in parts for x in part.ids}
        ids = sort_categories(np.zeros(0, np.int64), list(codes))[1]
        indices = np.concatenate([find_ids(ids, part.ids) for part in parts])
        panel = Panel.concatenate([part.panel for part in parts])
        part_firsts = np.concatenate([part.first_steps for part in parts])
        first_steps, last_steps, phases = np.empty((3, len(ids)), np.int64)
        first_steps[indices] = last_steps[indices] = part_firsts
        np.minimum.at(first_steps, indices, part_firsts)
        np.maximum.at(last_steps, indices, part_firsts + panel.lengths - 1)
        phases[indices] = np.concatenate([part.phases for part in parts])
        offsets = compute_offsets(last_steps - first_steps + 1)
        starts = offsets[indices] + part_firsts - first_steps[indices]
        rows = concatenate_ranges(starts, starts + panel.lengths)
        static = np.full((len(ids), panel.static_drivers.shape[1]), np.nan)
        series_rows, columns = np.nonzero(~np.isnan(panel.static_drivers))
        static[indices[series_rows], columns] = panel.static_drivers[series_rows, columns]
        values, future, past = (
            _scatter_rows(x, rows, int(offsets[-1]))
            for x in (panel.values, panel.future_drivers, panel.past_drivers)
        )
        merged = Panel(values, offsets, future, past, static)
        return cls(merged, ids, last_steps, phases, parts[-1].table_format)

    def encode_fields(self) -> list[object]:
        """Return the fields as values that a model file can store."""
        if others := [x for x in self.ids if not isinstance(x, str | int | float)]:
            raise ValueError(
                f"Only ids that are strings or numbers can be saved, got {others[0]!r}"
            )
        panel, (*id_format, label_format, target_dtype) = self.panel, self.table_format
        table_format = [*id_format, list(label_format), target_dtype]
        drivers = panel.future_drivers, panel.past_drivers, panel.static_drivers
        arrays = [panel.values, panel.offsets, *drivers]
        return [arrays, self.ids, self.last_steps, self.phases, table_format]

    @classmethod
    def from_encoded_fields(cls, fields: Sequence[Any]) -> Self:
        """Invert `encode_fields`, and raise for fields that it cannot have returned."""
        arrays, ids, last_steps, phases, (library, dtype, categories, labels, target) = fields
        (panel := Panel(*arrays)).validate_arrays()
        if (
            not (len(panel) == len(ids) == len(set(ids)))
            or any(x.shape != (len(ids),) or x.dtype != np.int64 for x in (last_steps, phases))
            or library not in ("pandas", "polars", "pyarrow")
            or target not in ("float32", "float64")
        ):
            raise ValueError("its panel must have a format, and an id and a step for each series")
        table_format = TableFormat(library, dtype, categories, LabelFormat(*labels), target)
        return cls(panel, list(ids), last_steps, phases, table_format)


class PanelReader(NamedTuple):
    """The columns and the calendar of the training table, by which later tables are read."""

    keys: KeyColumns
    calendar: Calendar
    drivers: list[DriverColumn]

    def list_drivers(self, *roles: Role) -> list[Hashable]:
        """Return the names of the drivers that have one of `roles`."""
        return [driver.name for driver in self.drivers if driver.role in roles]

    def read_history(self, name: str, data: object) -> LabelledPanel:
        """Read a table that has the columns of the training table."""
        required = [self.keys.target_col, *self.list_drivers("future", "past", "static")]
        return self.read_panel(LongTable.from_data(name, data, self.keys, required))

    def read_panel(self, table: LongTable) -> LabelledPanel:
        """Put each series on the grid of all steps from its first row to its last."""
        starts, lengths = table.offsets[:-1], np.diff(table.offsets)
        steps, phases = locate_series(table.describe_series, self.calendar, table.labels, starts)
        last_steps = steps[table.offsets[1:] - 1]
        offsets = compute_offsets(last_steps - steps[starts] + 1)
        grid_rows = steps + np.repeat(offsets[:-1] - steps[starts], lengths)
        targets, rows = table.read_numbers(self.keys.target_col), np.arange(len(steps))
        future, past = (encode_drivers(self.drivers, x, table, rows) for x in ("future", "past"))
        last_rows = np.maximum(np.maximum.reduceat(rows * ~np.isnan(targets), starts), starts)
        static = encode_drivers(self.drivers, "static", table, last_rows)
        targets, future, past = (
            _scatter_rows(x, grid_rows, int(offsets[-1])) for x in (targets, future, past)
        )
        panel = Panel(targets, offsets, future, past, static)
        return LabelledPanel(panel, table.ids, last_steps, phases, table.table_format)

    def append_rows(self, history: LabelledPanel, name: str, data: object) -> LabelledPanel:
        """Extend `history` by later rows and new series. Only new series need static drivers."""
        required = [self.keys.target_col, *self.list_drivers("future", "past")]
        table = LongTable.from_data(name, data, self.keys, required)
        if isinstance(table.ids[0], str) != isinstance(history.ids[0], str):
            raise TypeError(f"{name} must have ids like {history.ids[0]!r}, got {table.ids[0]!r}")
        new, indices = self.read_panel(table), find_ids(history.ids, table.ids)
        absent = [key for key in self.list_drivers("static") if key not in table.columns]
        if absent and indices.min() < 0:
            raise ValueError(
                f"{name} must have the column {absent[0]!r} for the new series "
                f"{table.ids[indices.argmin()]!r}"
            )
        is_shifted = np.abs(new.phases - history.phases[indices]) > self.calendar.tolerance
        is_invalid = (indices >= 0) & (
            is_shifted | (new.first_steps <= history.last_steps[indices])
        )
        if is_invalid.any():
            index = indices[position := is_invalid.argmax()]
            end = self.calendar.create_labels(history.last_steps[[index]], history.phases[[index]])
            raise ValueError(
                f"{name} must continue each series on its calendar, got a row for "
                f"{table.describe_row(table.offsets[position])}, and that series ends at "
                f"{end.format_label(0)}"
            )
        # The ids of the history need not fit a narrower dtype or another set of categories.
        table_format = new.table_format
        if (new_count := np.count_nonzero(indices < 0)) + len(history.ids) > len(new.ids):
            table_format = history.table_format
            if new_count and table_format.id_categories is not None:
                categories = dict.fromkeys([*table_format.id_categories, *new.ids])
                table_format = table_format._replace(id_categories=list(categories))
        return LabelledPanel.merge([history, new._replace(table_format=table_format)])

    def join_future_drivers(self, history: LabelledPanel, steps: Integers, data: object) -> Array:
        """Return the `(series, horizon, width)` future drivers at the `(series, horizon)` steps."""
        names = self.list_drivers("future")
        if data is None:
            if names:
                raise ValueError(
                    f"drivers must be a table with the future values of {names} for "
                    f"{self._describe_step(history, steps, 0)} and all other steps, got None. If "
                    "their future is unknown, name them in fit(past_cols=...)"
                )
            return np.empty((*steps.shape, 0))
        table = LongTable.from_data("drivers", data, self.keys, names)
        known = [self.keys.target_col, *self.list_drivers("past", "static")]
        if not names and (unknown := [key for key in table.columns if key not in known]):
            raise ValueError(f"drivers has the column {unknown[0]!r}, which training did not have")
        rows = self._find_rows(table, history, steps)
        self._check_static_drivers(table, history, rows)
        if not names:
            return np.empty((*steps.shape, 0))
        if rows.min() < 0:
            location = self._describe_step(history, steps, rows.argmin())
            raise ValueError(f"drivers must have a row for {location}")
        values = encode_drivers(self.drivers, "future", table, rows.ravel())
        if (is_missing := np.isnan(values)).any():
            row, column = np.argwhere(is_missing)[0]
            owners = [x.name for x in self.drivers if x.role == "future" for _ in range(x.width)]
            raise ValueError(
                f"drivers must have a value of {owners[column]!r} for "
                f"{self._describe_step(history, steps, row)}, got a missing value"
            )
        return values.reshape(*steps.shape, -1)

    def _describe_step(
        self, history: LabelledPanel, steps: Integers, index: int | np.integer
    ) -> str:
        series, lead = divmod(int(index), steps.shape[1])
        labels = self.calendar.create_labels(steps[[series], lead], history.phases[[series]])
        return f"series {history.ids[series]!r} at {labels.format_label(0)}"

    def _find_rows(self, table: LongTable, history: LabelledPanel, steps: Integers) -> Integers:
        """Return the sorted row of `table` for each of `steps`, or -1."""
        if table.labels.kind != self.calendar.kind:
            raise ValueError(
                f"drivers must be labelled with {self.calendar.kind}, got {table.labels.kind}"
            )
        series = np.repeat(find_ids(history.ids, table.ids), np.diff(table.offsets))
        row_steps, phases = self.calendar.locate_labels(table.labels)
        leads, span = row_steps - steps[series, 0], int((steps[:, -1] - steps[:, 0]).max()) + 1
        is_on_grid = np.abs(phases - history.phases[series]) <= self.calendar.tolerance
        rows = np.flatnonzero((series >= 0) & is_on_grid & (leads >= 0) & (leads < span))
        positions = series[rows] * span + leads[rows]
        if (is_duplicate := np.diff(positions) == 0).any():
            location = table.describe_row(rows[is_duplicate.argmax()])
            raise ValueError(f"drivers has duplicate rows for {location}")
        grid = np.full((len(steps), span), -1)
        grid.flat[positions] = rows
        return np.take_along_axis(grid, steps - steps[:, :1], 1)

    def _check_static_drivers(
        self, table: LongTable, history: LabelledPanel, rows: Integers
    ) -> None:
        """Warn if a driver that was constant in training changes, since its effect is unknown."""
        series, start = np.nonzero(rows >= 0)[0], 0
        for driver in (x for x in self.drivers if x.role == "static"):
            expected = history.panel.static_drivers[:, start : (start := start + driver.width)]
            if driver.name in table.columns and driver.categories is None:
                values = driver.encode_rows(table, rows[rows >= 0])[:, 0]
                if (
                    is_changed := np.abs(values - expected[series, 0]) > 1e-6 * np.abs(values)
                ).any():
                    warnings.warn(
                        f"The forecast ignores that {driver.name!r} changes for "
                        f"{table.describe_row(rows[rows >= 0][is_changed.argmax()])}, because it "
                        "is constant within each training series",
                        stacklevel=6,
                    )

    def encode_fields(self) -> list[object]:
        """Return the fields as values that a model file can store."""
        return [list(self.keys), self.calendar.encode_fields(), list(map(list, self.drivers))]

    @classmethod
    def from_encoded_fields(cls, fields: Sequence[Any]) -> Self:
        """Invert `encode_fields`."""
        keys, calendar, drivers = fields
        drivers = [DriverColumn(*driver) for driver in drivers]
        return cls(KeyColumns(*keys), Calendar.from_encoded_fields(calendar), drivers)
