"""Long tables, with one row for each series and time, in pandas, polars or pyarrow."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import narwhals as nw
import numpy as np
from narwhals import dependencies

from resdag._data.arrays import Array
from resdag._data.clocks import Integers, Labels
from resdag._data.columns import Column, Library, factorize, get_library, open_table, read_numbers
from resdag._data.labels import LabelFormat, create_label_column, read_labels

DEFAULT_ID_COLUMN, DEFAULT_TARGET_COLUMN = "unique_id", "y"


class KeyColumns(NamedTuple):
    """The names of the columns that every panel has."""

    id_col: Hashable
    time_col: Hashable
    target_col: Hashable


def has_column(data: Any, key: Hashable) -> bool:
    """Return True if `data` is a table, also of Dask, with this column or pandas index level."""
    match get_library(data):
        case "pandas", 2:
            return key in [*data.columns, *filter(None, data.index.names)]
        case "pandas", 1:
            return key in filter(None, data.index.names)
        case "polars", 2:
            return key in data.collect_schema().names()
        case "pyarrow", 2:
            return key in data.column_names
    return dependencies.is_dask_dataframe(data) and has_column(data._meta, key)


class TableFormat(NamedTuple):
    """The library and the dtypes that a result reproduces."""

    library: Library
    id_dtype: str  # as the library names it
    id_categories: list[str] | None  # of a polars enum
    label_format: LabelFormat
    target_dtype: str

    def create_id_column(self, ids: Sequence[object]) -> Column:
        """Return `ids` as a column of the original dtype."""
        namespace = nw.Implementation.from_backend(self.library).to_native_namespace()
        if self.library == "pandas":
            native = namespace.Series(ids, dtype=self.id_dtype)
        elif self.library == "polars":
            dtype = getattr(nw, self.id_dtype)
            dtype = dtype if self.id_categories is None else nw.Enum(self.id_categories)
            return nw.new_series("", ids, backend="polars").cast(dtype)
        else:
            array = namespace.array(ids)
            is_dictionary = self.id_dtype.startswith("dictionary")
            array = array.dictionary_encode() if is_dictionary else array.cast(self.id_dtype)
            native = namespace.chunked_array([array])
        column: Column = nw.from_native(native, series_only=True)
        return column

    def create_table(
        self,
        id_col: Hashable,
        ids: Sequence[object],
        series_indices: Integers,
        columns: Sequence[tuple[Hashable, Labels | Array]],
    ) -> Any:
        """Return a table whose row `i` belongs to the series `ids[series_indices[i]]`."""
        names = [id_col, *(name for name, _ in columns)]
        if len(set(names)) < len(names):
            raise ValueError(f"The result would have the columns {names}; rename the duplicate")
        natives = [self.create_id_column(ids)[series_indices].to_native()]
        for _, values in columns:
            if isinstance(values, Labels):
                column = create_label_column(values, self.label_format, self.library)
            else:
                column = nw.new_series("", values, backend=self.library)
            natives.append(column.to_native())
        namespace = nw.Implementation.from_backend(self.library).to_native_namespace()
        if self.library == "pandas":
            natives[0] = natives[0].reset_index(drop=True)
        create = namespace.table if self.library == "pyarrow" else namespace.DataFrame
        return create(dict(zip(names, natives, strict=True)))


def _describe_id_dtype(library: Library, column: Column) -> tuple[str, list[str] | None]:
    if library == "polars":
        dtype = column.dtype
        return type(dtype).__name__, list(dtype.categories) if isinstance(dtype, nw.Enum) else None
    native = column.to_native()
    return str(native.dtype if library == "pandas" else native.type), None


class LongTable(NamedTuple):
    """A table with the order that sorts its rows by series, and then by time."""

    name: str  # of the argument, for error messages
    columns: Mapping[Hashable, Column]  # all but the id and the time, in the supplied order
    order: Integers
    ids: list[Any]  # sorted
    offsets: Integers  # the first sorted row of each series, then the row count
    labels: Labels  # sorted
    table_format: TableFormat

    @classmethod
    def from_data(
        cls, name: str, data: Any, keys: KeyColumns, required: Sequence[Hashable] = ()
    ) -> Self:
        """Read a table that has the id and time columns of `keys`, and the `required` ones."""
        if (get_library(data) or [None])[0] == "pandas":
            data = data.to_frame() if data.ndim == 1 else data
            levels = [key for key in keys[:2] if key in data.index.names and key not in data]
            data = data.reset_index(levels) if levels else data
        library, columns = open_table(name, data)
        if absent := [key for key in (*keys[:2], *required) if key not in columns]:
            raise ValueError(f"{name} must have the column {absent[0]!r}, got {list(columns)}")
        id_column, time_column = columns.pop(keys.id_col), columns.pop(keys.time_col)
        if not len(id_column):
            raise ValueError(f"{name} must have at least 1 row, got an empty table")
        codes, ids = factorize(id_column)
        if codes.min() < 0 or any(x != x for x in ids):
            row = np.flatnonzero(np.array([*(x != x for x in ids), True])[codes])[0]
            raise ValueError(
                f"{name} must have a {keys.id_col!r} in each row, got none in row {row}"
            )
        labels, label_format = read_labels(f"{name} column {keys.time_col!r}", time_column)
        times, code_steps = labels.values, np.diff(codes)
        order = (
            np.argsort(codes, kind="stable") if (code_steps < 0).any() else np.arange(len(codes))
        )
        if ((times[order[1:]] < times[order[:-1]]) & (np.diff(codes[order]) == 0)).any():
            order = np.lexsort((times, codes))
        offsets = np.concatenate([[0], np.bincount(codes).cumsum()])
        is_float32 = keys.target_col in columns and columns[keys.target_col].dtype == nw.Float32
        table_format = TableFormat(
            library,
            *_describe_id_dtype(library, id_column),
            label_format,
            "float32" if is_float32 else "float64",
        )
        return cls(name, columns, order, ids, offsets, labels.select(order), table_format)

    def describe_series(self, index: int) -> str:
        """Return the series at `index` as the subject of an error message."""
        return f"Series {self.ids[index]!r} of {self.name}"

    def describe_row(self, row: int | np.integer) -> str:
        """Return the series and the time of a sorted row, for an error message."""
        series_id = self.ids[np.searchsorted(self.offsets, row, "right") - 1]
        return f"series {series_id!r} at {self.labels.format_label(row)}"

    def read_numbers(self, key: Hashable) -> Array:
        """Return the sorted values of a numeric column, with NaN for null."""
        values = read_numbers(self.name, self.columns[key], key)[self.order]
        if (is_infinite := np.isinf(values)).any():
            raise ValueError(
                f"{self.name} column {key!r} must be finite, or NaN for a missing value, got "
                f"infinity for {self.describe_row(is_infinite.argmax())}"
            )
        return values

    def read_categories(self, key: Hashable) -> tuple[Integers, list[str | None]]:
        """Return the sorted rows' indices into the distinct values as text, which end with None."""
        codes, values = factorize(self.columns[key])
        # An integer column becomes float when it has a null.
        texts = [str(int(x) if isinstance(x, float) and x.is_integer() else x) for x in values]
        return codes[self.order] % (len(values) + 1), [*texts, None]
