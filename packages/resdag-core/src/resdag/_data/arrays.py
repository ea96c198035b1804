"""Conversion of arrays, tensors and numeric tables to validated float64 arrays."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from narwhals.typing import IntoFrame, IntoSeries
from numpy.typing import ArrayLike, NDArray

from resdag._data.columns import Column, get_library, is_table, list_columns, read_numbers

type Array = NDArray[np.float64]
type SeriesLike = ArrayLike | torch.Tensor | IntoFrame | IntoSeries
type SeriesResult = Any  # an array, a tensor or a table, as the caller's data is
type ColumnNames = list[Hashable]


def is_list_of_runs(data: object) -> TypeGuard[Sequence[SeriesLike]]:
    """Return True for a list of series. Equal-length lists of numbers are the rows of one."""
    if not isinstance(data, list | tuple) or not data:
        return False
    if all(isinstance(row, list | tuple) for row in data):
        return len({len(row) for row in data}) > 1 or np.ndim(data[0]) > 1
    return is_table(data[0]) or np.ndim(data[0]) > 0


def stack_columns(name: str, columns: Sequence[tuple[Hashable, Column]]) -> Array:
    """Return named numeric columns as a new `(rows, columns)` array."""
    arrays = [read_numbers(name, column, key) for key, column in columns]
    return np.ascontiguousarray(np.array(arrays, ndmin=2).T)


def read_array(name: str, data: object) -> Array:
    """Return a float64 copy of an array, tensor or table, with NaN for each missing value."""
    if library := get_library(data):
        table = stack_columns(name, list_columns(data))
        return table if library[1] == 2 else table[:, 0]
    if isinstance(data, torch.Tensor):
        array = (data if data.is_complex() else data.double()).numpy(force=True)
    else:
        array = np.asanyarray(data)
    is_text = array.dtype == object and any(isinstance(x, str | bytes) for x in array.flat)
    if array.dtype.kind not in "biufO" or is_text:
        received = "strings" if is_text else array.dtype
        raise TypeError(f"{name} must contain real numbers, got {received}")
    values: Array = np.ma.filled(array.astype(np.float64, order="C"), np.nan)
    return values


def read_tensor(name: str, data: object) -> torch.Tensor:
    """Like `read_array`, but a real tensor stays on its device and may share its memory."""
    if isinstance(data, torch.Tensor) and not data.is_complex():
        return data.detach().double()
    return torch.from_numpy(read_array(name, data))


def read_measurements(name: str, data: object) -> Array:
    """Like `read_array`, but raise `ValueError` for infinity."""
    check_no_infinity(name, values := read_array(name, data))
    return values


def check_no_infinity(name: str, values: Array) -> None:
    """Raise `ValueError` with the index of the first infinity."""
    if np.isinf(values).any():
        index = np.argwhere(np.isinf(values))[0].tolist()
        raise ValueError(
            f"{name} must be finite, or NaN for a missing value, got infinity at index {index}"
        )


def convert_to_batch[A: (Array, torch.Tensor)](name: str, values: A) -> A:
    """Reshape `(time,)` or `(time, features)` values to `(batch, time, features)`."""
    if not 1 <= values.ndim <= 3 or 0 in values.shape:
        raise ValueError(
            f"{name} must be (time,), (time, features) or (batch, time, features), and not empty, "
            f"got shape {tuple(values.shape)}"
        )
    return values if values.ndim == 3 else values.reshape(1, len(values), -1)


def get_column_names(data: object) -> ColumnNames | None:
    """Return the column names of a table, or None for any other type."""
    return [key for key, _ in list_columns(data)] if is_table(data) else None


def select_columns(name: str, data: Any, columns: ColumnNames | None) -> Any:
    """Reorder the columns of a table to match `columns`; return other data unchanged."""
    library = get_library(data)
    if library is None or library[1] == 1 or columns is None or columns == [None]:
        return data
    if (names := get_column_names(data) or []) == columns:
        return data
    if set(names) != set(columns):
        raise ValueError(f"{name} must have the columns {columns}, got {names}")
    return data[columns] if library[0] == "pandas" else data.select(columns)


def compute_scale(values: Array) -> Array:
    """Return each column's standard deviation, or 1 if it is constant up to rounding."""
    magnitude = np.abs(values).max(0)
    # Normalizing first prevents the squares from overflowing.
    relative_std = (values / np.where(magnitude > 0, magnitude, 1)).std(0)
    return np.where(relative_std > 1e-14, relative_std * magnitude, 1)


def forward_fill(values: Array) -> Array:
    """Forward-fill NaN in `(..., time, width)` values. Leading NaN takes the first valid value."""
    if not (is_missing := np.isnan(values)).any():
        return values
    time = np.arange(values.shape[-2])[:, None]
    first_valid = is_missing.argmin(-2, keepdims=True)
    source_indices = np.maximum.accumulate(np.where(is_missing, first_valid, time), -2)
    return np.take_along_axis(values, source_indices, -2)
