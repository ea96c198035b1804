"""The columns of pandas, polars and pyarrow data, as narwhals series and NumPy arrays."""

from collections import Counter
from collections.abc import Hashable
from typing import Any, Literal

import narwhals as nw
import numpy as np
from narwhals import dependencies
from numpy.typing import NDArray

type Library = Literal["pandas", "polars", "pyarrow"]
type Column = nw.Series[Any]
type ColumnKind = Literal["number", "category", "text", "date", "duration", "other"]

# By the result of `pandas.api.types.infer_dtype`, for the dtypes that narwhals does not know.
_PANDAS_KINDS: dict[str, ColumnKind] = {
    **dict.fromkeys("integer floating mixed-integer-float decimal boolean empty".split(), "number"),
    **dict.fromkeys(["date", "datetime", "datetime64", "period"], "date"),
    "string": "text",
    "timedelta": "duration",
}


def get_library(data: object) -> tuple[Library, Literal[1, 2]] | None:
    """Return the library and the number of axes of a table or column, or None for other data."""
    if (pd := dependencies.get_pandas()) and isinstance(data, pd.Series | pd.DataFrame):
        return "pandas", data.ndim
    if (pl := dependencies.get_polars()) and isinstance(
        data, pl.Series | pl.DataFrame | pl.LazyFrame
    ):
        return "polars", 1 if isinstance(data, pl.Series) else 2
    if pa := dependencies.get_pyarrow():
        if isinstance(data, pa.Table | pa.RecordBatch):
            return "pyarrow", 2
        if isinstance(data, pa.Array | pa.ChunkedArray):
            return "pyarrow", 1
    return None


def is_table(data: object) -> bool:
    """Return True for a table or a single column of pandas, polars or pyarrow."""
    return get_library(data) is not None


def list_columns(data: Any) -> list[tuple[Hashable, Column]]:
    """Return the name and the values of each column. An unnamed single column is named None."""
    match get_library(data):
        case "pandas", 2:
            pairs = list(data.items())
        case "pandas", 1:
            pairs = [(data.name, data)]
        case "polars", 2:
            pairs = [(column.name, column) for column in data.lazy().collect()]
        case "polars", 1:
            pairs = [(data.name or None, data)]
        case "pyarrow", 2:
            pairs = list(zip(data.column_names, map(_convert_arrow, data.columns), strict=True))
        case _:
            pairs = [(None, _convert_arrow(data))]
    return [(name, nw.from_native(column, series_only=True)) for name, column in pairs]


def _convert_arrow(array: Any) -> Any:
    """Return a chunked array of a type that narwhals supports."""
    pa = dependencies.get_pyarrow()
    array = array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
    types = {pa.string_view(): pa.large_string(), pa.date64(): pa.date32()}
    return array.cast(types[array.type]) if array.type in types else array


def open_table(name: str, data: object) -> tuple[Library, dict[Hashable, Column]]:
    """Return the library of a table and its columns by name. A lazy table is collected."""
    if (library := get_library(data)) is None:
        raise TypeError(
            f"{name} must be a pandas, polars or pyarrow table, got {type(data).__name__}"
        )
    pairs = list_columns(data)
    if len(columns := dict(pairs)) < len(pairs):
        duplicate = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"{name} must have unique column names, got {duplicate!r} twice")
    return library[0], columns


def get_column_kind(column: Column) -> ColumnKind:
    """Classify a column by its dtype, or by its values if they are Python objects."""
    dtype = column.dtype
    if dtype.is_numeric() or dtype == nw.Boolean:
        return "number"
    if dtype in (nw.Categorical, nw.Enum):
        return "category"
    if dtype in (nw.Date, nw.Datetime):
        return "date"
    if dtype == nw.Duration:
        return "duration"
    if dtype == nw.String:
        return "text"
    if column.implementation.is_pandas():
        inferred_type = dependencies.get_pandas().api.types.infer_dtype(column.to_native())
        return _PANDAS_KINDS.get(inferred_type, "other")
    return "number" if column.null_count() == len(column) else "other"


def is_categorical(column: Column) -> bool:
    """Return True for a column of categories or strings."""
    return get_column_kind(column) in ("category", "text")


def read_numbers(name: str, column: Column, key: Hashable = None) -> NDArray[np.float64]:
    """Return the column named `key` as float64, with NaN for null. It may share memory."""
    native = column.to_native()
    if get_column_kind(column) != "number":
        dtype = native.type if column.implementation.is_pyarrow() else native.dtype
        location = "" if key is None else f" in column {key!r}"
        raise TypeError(f"{name} must be numeric, got dtype {dtype}{location}")
    if column.implementation.is_pandas():
        values = native.to_numpy(np.float64, na_value=np.nan)
    else:  # pyarrow refuses to round a large integer, and NumPy does not
        values = (column if column.dtype.is_integer() else column.cast(nw.Float64)).to_numpy()
    return np.asarray(values, np.float64)


def factorize(column: Column) -> tuple[NDArray[np.int64], list[Any]]:
    """Return each row's index among the sorted distinct values, or -1 for null, and the values."""
    if column.implementation.is_pandas():
        codes, unique = column.to_native().factorize()
        values = unique.tolist()
    else:
        values = column.drop_nulls().unique().to_list()
        indices = list(range(len(values)))
        codes = column.replace_strict(values, indices, default=-1, return_dtype=nw.Int64).to_numpy()
    return sort_categories(codes, values)


def sort_categories(
    codes: NDArray[np.int64], values: list[Any]
) -> tuple[NDArray[np.int64], list[Any]]:
    """Sort `values`, with any strings last, and renumber their `codes`, which may be -1."""
    order = sorted(range(len(values)), key=lambda i: (isinstance(values[i], str), values[i]))
    ranks = np.full(len(values) + 1, -1)
    ranks[order] = np.arange(len(values))
    return ranks[codes], [values[index] for index in order]
