"""Reading of training runs, and of later data that must have their columns and calendar."""

from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import numpy as np

from resdag._checks import validate_integer
from resdag._data.arrays import Array, SeriesResult, is_list_of_runs
from resdag._data.clocks import Integers
from resdag._data.columns import is_table
from resdag._data.drivers import Drivers, JoinedDrivers, fill_holidays
from resdag._data.encoding import DriverEncoding
from resdag._data.frequencies import Frequency
from resdag._data.layouts import Layout
from resdag._data.series import Series, check_columns_have_values, check_measurements, check_width
from resdag._data.tables import DEFAULT_TIME_COLUMN, Table


class Future(NamedTuple):
    """The steps of a forecast. The model also runs through holidays, which the result omits."""

    layout: Layout
    steps: Integers | None  # of the result's rows, if there is a time axis
    offsets: Integers  # the index of each of the result's rows among the model's steps
    drivers: Array  # (batch, the model's steps, width)

    def convert_forecast(self, values: Array) -> SeriesResult:
        """Convert the model's `(batch, steps, features)` output to the format of the series."""
        rows = values if values.shape[1] == len(self.offsets) else values[:, self.offsets]
        return self.layout.convert_values(rows, self.steps)


class Reader(NamedTuple):
    """The format of the training data."""

    layout: Layout  # of the last run
    width: int
    encoding: DriverEncoding
    time_col: Hashable
    max_holiday_length: int  # the most consecutive steps that future drivers may skip

    @classmethod
    def from_training_data(
        cls,
        series: object,
        drivers: Any,
        time_col: Hashable = DEFAULT_TIME_COLUMN,
        freq: Frequency | None = None,
    ) -> tuple[Self, list[tuple[Series, Array]]]:
        """Read one series or a list of runs; also return each run with its encoded drivers."""
        entries = _list_runs(series, drivers)
        tables = [Table.from_data(f"series{suffix}", data, time_col) for suffix, data, _ in entries]
        runs = _read_training_series(tables, time_col, freq)
        joined: list[JoinedDrivers | None] = []
        encoding = None
        for (suffix, _, data), run in zip(entries, runs, strict=True):
            if data is None:
                joined.append(None)
                continue
            table = Drivers.from_data(
                f"drivers{suffix}", data, run.layout.time_axis, encoding, time_col
            )
            joined.append(table.join_series(run))
            encoding = encoding or DriverEncoding(table.columns.names, [])
        present = [x for x in joined if x is not None]
        encoding = DriverEncoding(None, [])
        if joined[0] is not None:
            encoding = DriverEncoding.from_columns([x.columns for x in present])
        longest_gap = max((x.compute_longest_gap() for x in present), default=0)
        reader = cls(runs[-1].layout, runs[0].values.shape[2], encoding, time_col, 2 * longest_gap)
        return reader, [
            (run, reader._encode_drivers(f"drivers{entry[0]}", run, run_drivers))
            for entry, run, run_drivers in zip(entries, runs, joined, strict=True)
        ]

    def read_history(self, name: str, data: object) -> Series:
        """Read a series with the columns and the calendar of the training data."""
        if is_list_of_runs(data):
            raise ValueError(f"{name} must be one run or a 3-D batch, got a list of runs")
        series = Series.from_table(Table.from_data(name, data, self.time_col), self.layout)
        check_measurements(name, series)
        check_width(name, series.values, self.width)
        return series

    def read_new_rows(self, name: str, data: object) -> Series:
        """Read rows that follow the end of `layout`. A column may be all NaN."""
        series = Series.from_new_rows(Table.from_data(name, data, self.time_col), self.layout)
        check_measurements(name, series, allow_empty=True)
        check_width(name, series.values, self.width)
        return series

    def open_drivers(self, name: str, data: object, layout: Layout) -> Drivers | None:
        """Read drivers with the columns of the training data, for a series of this `layout`."""
        if data is None:
            return None
        return Drivers.from_data(name, data, layout.time_axis, self.encoding, self.time_col)

    def align_drivers(
        self, name: str, series: Series, drivers: Drivers | None, allow_empty: bool = False
    ) -> Array:
        """Return encoded drivers on the grid of `series`; None gives zero columns."""
        joined = None if drivers is None else drivers.join_series(series)
        return self._encode_drivers(name, series, joined, allow_empty)

    def align_numeric_drivers(self, name: str, series: Series, data: object) -> Array:
        """Like `align_drivers`, for numeric columns that need not be those of the training data."""
        drivers = Drivers.from_data(name, data, series.layout.time_axis, None, self.time_col)
        encoding = DriverEncoding(None, [None] * len(drivers.columns.blocks))
        values = drivers.join_series(series).encode_grid(encoding)
        check_columns_have_values(name, values)
        return values

    def _encode_drivers(
        self, name: str, series: Series, joined: JoinedDrivers | None, allow_empty: bool = False
    ) -> Array:
        values = series.values[..., :0] if joined is None else joined.encode_grid(self.encoding)
        check_width(name, values, self.encoding.width)
        if not allow_empty:
            check_columns_have_values(name, values)
        return values

    def read_future(
        self,
        layout: Layout,
        batch_size: int,
        horizon: int,
        drivers: Drivers | None,
    ) -> Future:
        """Return the `horizon` steps after a series of this `layout`, with their drivers."""
        axis, name = layout.time_axis, "drivers"
        if drivers is None or not self.encoding.width:
            steps = None if axis is None else axis.compute_future_steps(horizon)
            values = np.empty((1, horizon, 0 if drivers is None else len(drivers.columns.blocks)))
        else:
            columns, steps = drivers.join_forecast(
                axis, horizon, batch_size, self.max_holiday_length
            )
            values = self.encoding.encode_columns(columns)
        check_width(name, values, self.encoding.width)
        offsets = (
            np.arange(horizon) if axis is None or steps is None else steps - axis.last_step - 1
        )
        values = fill_holidays(name, values, offsets)
        return Future(
            layout, steps, offsets, np.broadcast_to(values, (batch_size, *values.shape[1:]))
        )

    def encode_fields(self) -> dict[str, object]:
        """Return the fields as values that a model file can store."""
        return self._asdict() | {
            "layout": self.layout.encode_fields(),
            "encoding": list(self.encoding),
        }

    @classmethod
    def from_encoded_fields(cls, fields: dict[str, Any]) -> Self:
        """Invert `encode_fields`."""
        decoded: dict[str, Any] = {
            "layout": Layout.from_encoded_fields(fields["layout"]),
            "encoding": DriverEncoding(*fields["encoding"]),
        }
        return cls(**fields | decoded)

    def validate_loaded_fields(self, forecast: Array, driver_width: int) -> None:
        """Raise unless the fields describe this model output and this number of drivers."""
        names, categories = self.encoding
        if (self.width, self.encoding.width) != (forecast.shape[2], driver_width) or (
            names is not None and len(names) != len(categories)
        ):
            raise ValueError(
                f"it must describe {forecast.shape[2]} columns and {driver_width} drivers, got "
                f"{self.width} and {self.encoding}"
            )
        keys = [self.time_col, *(names or []), *(self.layout.columns or [])]
        keys += [category for values in categories for category in values or []]
        if not all(isinstance(key, Hashable) for key in keys):
            raise ValueError(f"its column names and categories must be hashable, got {keys}")
        validate_integer("max_holiday_length", self.max_holiday_length, 0)
        axis, steps = self.layout.time_axis, None
        if axis is not None:
            steps = axis.last_step - np.arange(forecast.shape[1])
            for calendar in (axis.calendar, *axis.calendar.alternatives):
                calendar.locate_labels(axis.create_labels(steps))
        # The device of the training series need not exist on this machine.
        self.layout._replace(device="cpu").convert_values(forecast, steps)


def _list_runs(series: object, drivers: Any) -> list[tuple[str, object, object]]:
    """Return the name suffix, the series and the drivers of each run."""
    if not is_list_of_runs(series):
        return [("", series, drivers)]
    drivers = [None] * len(series) if drivers is None else drivers
    if is_table(drivers):
        raise ValueError(
            f"drivers must have one entry for each run of series: expected a list of {len(series)}, "
            f"got {type(drivers).__name__}"
        )
    if len(drivers) != len(series):
        raise ValueError(
            f"drivers must have one entry for each run of series: expected {len(series)}, "
            f"got {len(drivers)}"
        )
    return [(f"[{i}]", *pair) for i, pair in enumerate(zip(series, drivers, strict=True))]


def _read_training_series(
    tables: list[Table], time_col: Hashable, freq: Frequency | None
) -> list[Series]:
    """Read runs with the columns of the first, and the calendar of the longest."""
    for table in tables:
        found = None if table.time_source is None else table.time_source[0]
        if time_col not in (DEFAULT_TIME_COLUMN, None, found):
            names = [*([] if found is None else [found]), *(table.names or [])]
            raise ValueError(
                f"time_col must be a column of {table.name}, {names}, got {time_col!r}"
            )
    tables = [table.select_columns(tables[0].names) for table in tables]
    longest = max(tables, key=lambda table: len(table.columns[0]) if table.columns else 0)
    reference = Series.from_table(longest, freq=freq)
    layout = reference.layout._replace(columns=None)
    runs = [reference if x is longest else Series.from_table(x, layout) for x in tables]
    for table, run in zip(tables, runs, strict=True):
        check_measurements(table.name, run)
        check_width(table.name, run.values, runs[0].values.shape[2])
    return runs
