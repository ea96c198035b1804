"""One view of any array or table: its value columns, apart from its time axis."""

from collections.abc import Hashable
from typing import Any, Literal, NamedTuple, Self

import narwhals as nw
import numpy as np
import torch

from resdag._data.arrays import Array, ColumnNames, read_array, stack_columns
from resdag._data.clocks import Integers, Labels
from resdag._data.columns import Column, Library, get_column_kind, get_library, list_columns
from resdag._data.labels import LabelFormat, has_dates, read_labels

DEFAULT_TIME_COLUMN = "ds"


class TimeColumn(NamedTuple):
    """The time labels of a table, in the order of its rows."""

    name: Hashable
    is_index: bool
    labels: Labels
    label_format: LabelFormat
    freq: Any = None  # the step that a pandas index states

    @property
    def may_be_row_numbers(self) -> bool:
        """True for an unnamed index of integers."""
        return self.is_index and self.name is None and self.labels.values.dtype.kind == "i"


class Table(NamedTuple):
    """A table, or an array, which has no `names`, `columns` or time axis."""

    name: str  # of the argument, for error messages
    data: Any
    library: Library | Literal["numpy", "torch"]
    ndim: int | None = None
    names: ColumnNames | None = None
    columns: tuple[Column, ...] = ()
    time_source: tuple[Hashable, bool, Column] | None = None  # the name, is_index and the labels

    @classmethod
    def from_data(cls, name: str, data: Any, time_col: Hashable = DEFAULT_TIME_COLUMN) -> Self:
        """Take as time `time_col`, else a dated index, else the one date column, else the index."""
        if (found := get_library(data)) is None:
            return cls(name, data, "torch" if isinstance(data, torch.Tensor) else "numpy")
        library, ndim = found
        pairs, time_source = list_columns(data), None
        if not pairs or not len(pairs[0][1]):
            raise ValueError(f"{name} must have at least 1 row and 1 column, got an empty table")
        if library == "pandas":
            index = data.index.to_flat_index().to_series(index=range(len(data)))
            time_source = data.index.name, True, nw.from_native(index, series_only=True)
        positions = [
            position
            for position, (key, column) in enumerate(pairs if ndim == 2 else [])
            if key == time_col and (key != DEFAULT_TIME_COLUMN or not column.dtype.is_float())
        ]
        is_index_time = time_source and (time_source[0] == time_col or _has_times(time_source[2]))
        if ndim == 2 and not positions and not is_index_time:
            positions = [position for position, pair in enumerate(pairs) if _has_times(pair[1])]
            # Beside a date, a duration is a measurement.
            positions = [i for i in positions if has_dates(pairs[i][1])] or positions
        if len(positions) > 1:
            raise ValueError(
                f"{name} must have one time column, got {[pairs[i][0] for i in positions]}; select "
                "one with time_col, and drop the others"
            )
        if positions:
            key, column = pairs.pop(positions[0])
            time_source = key, False, column
            if not pairs:
                raise ValueError(f"{name} must have a column of values, got only {key!r}")
        names, columns = zip(*pairs, strict=True)
        return cls(name, data, library, ndim, list(names), columns, time_source)

    @property
    def is_dated(self) -> bool:
        """True if the time axis has dates or durations."""
        return self.time_source is not None and _has_times(self.time_source[2])

    def read_time_column(self, is_required: bool = False) -> TimeColumn | None:
        """Read the time axis. Unless `is_required`, ignore an index of other labels than times."""
        if self.time_source is None:
            return None
        key, is_index, column = self.time_source
        if not (is_required or not is_index or self.is_dated or column.dtype.is_numeric()):
            return None
        labels, label_format = read_labels(self.name, column)
        freq = _get_index_step(self.data.index) if is_index else None
        return TimeColumn(key, is_index, labels, label_format, freq)

    def read_labels(self) -> Labels | None:
        """Return the labels of `read_time_column`."""
        return None if (time := self.read_time_column()) is None else time.labels

    def select_columns(self, names: ColumnNames | None, allow_others: bool = False) -> Self:
        """Match the columns to `names`. Arrays, single columns and `[None]` match by position."""
        if self.ndim != 2 or self.names is None or names is None or names in ([None], self.names):
            return self
        columns = dict(zip(self.names, self.columns, strict=True))
        if (
            len(columns) < len(self.names)
            or not all(key in columns for key in names)
            or (len(columns) > len(set(names)) and not allow_others)
        ):
            raise ValueError(f"{self.name} must have the columns {names}, got {self.names}")
        return self._replace(names=names, columns=tuple(columns[key] for key in names))

    def read_values(self) -> Array:
        """Return a float64 copy of the value columns, in the shape of the data."""
        if self.names is None:
            return read_array(self.name, self.data)
        values = stack_columns(self.name, list(zip(self.names, self.columns, strict=True)))
        return values if self.ndim == 2 else values[:, 0]

    def get_result_dtype(self) -> str:
        """Return "float32" if all values have that dtype, and "float64" if not."""
        if self.names is not None:
            is_float32 = all(column.dtype == nw.Float32 for column in self.columns)
        else:
            is_float32 = str(getattr(self.data, "dtype", None)) in ("float32", "torch.float32")
        return "float32" if is_float32 else "float64"


def _has_times(column: Column) -> bool:
    return has_dates(column) or get_column_kind(column) == "duration"


def _get_index_step(index: Any) -> Any:
    if isinstance(step := getattr(index, "step", None), int):  # a range
        return abs(step)
    freq = getattr(index, "freq", None)
    if str(index.dtype).startswith("period["):  # its freq is the length of a period, not the step
        return freq if (np.abs(np.diff(index.asi8)) == index.freq.n).all() else None
    return -freq if freq is not None and freq.n < 0 else freq


def compute_time_order(name: str, time: TimeColumn) -> Integers | slice:
    """Return the row indices in the order of time."""
    values = time.labels.values
    if not (is_unsorted := values[1:] < values[:-1]).any():
        return slice(None)
    if time.may_be_row_numbers:  # sorting a table by its dates leaves these unsorted
        row = is_unsorted.argmax()
        raise ValueError(
            f"{name} has unsorted index labels: {values[row + 1]} follows {values[row]}; use "
            "sort_index() if they are times, or reset_index(drop=True) if the rows are in order"
        )
    return np.argsort(values, kind="stable")
