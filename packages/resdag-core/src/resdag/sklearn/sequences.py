"""Reading and validation of the estimators' inputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import check_array

from resdag._data.arrays import (
    Array,
    ColumnNames,
    SeriesLike,
    check_no_infinity,
    get_column_names,
    is_list_of_runs,
    read_array,
    read_measurements,
    select_columns,
)
from resdag._data.columns import is_table
from resdag.sklearn.cases import fill_gaps

type SequenceData = SeriesLike | Sequence[SeriesLike]
type TargetArray = NDArray[np.generic]  # numbers or class labels


class InputFormat(NamedTuple):
    """The form of `X` in `fit`, which later calls must match."""

    is_collection: bool
    per_step: bool
    channels_first: bool
    columns: ColumnNames | None
    width: int | None = None  # the channels of a collection, or the columns of a 2-D array

    @classmethod
    def from_data(cls, X: Any, per_step: bool, channels_first: bool) -> "InputFormat":
        is_collection = is_sequence_collection(X)
        columns = get_column_names(next(iter(X), None) if is_collection else X)
        return cls(is_collection, per_step, channels_first, columns)

    def is_read_as_collection(self, X: Any) -> bool:
        """After a fit on a collection, a list is one even if its items are lists of equal length."""
        return is_sequence_collection(X) or (self.is_collection and isinstance(X, list | tuple))

    def read_sequences(self, X: Any, estimator: BaseEstimator) -> tuple[list[Array], "InputFormat"]:
        """Return `(time, channels)` arrays, which may be views of `X`, and the completed format."""
        is_collection = self.is_read_as_collection(X)
        if not self.per_step and is_collection != self.is_collection:
            expected = "a list or 3-D array of sequences" if self.is_collection else "a 2-D array"
            raise ValueError(
                f"X must be {expected}, as in fit, got {'a collection' if is_collection else np.shape(X)}"
            )
        if is_collection:
            items = [self._read_item(f"X[{index}]", item) for index, item in enumerate(X)]
        else:
            items = [self._read_matrix(X, estimator)]
        if not items:
            raise ValueError("X must contain at least one sequence, got none")
        width = self.width or items[0].shape[1]
        for index, item in enumerate(items):
            if item.shape[1] != width:
                raise ValueError(
                    f"X{f'[{index}]' * is_collection} has {item.shape[1]} features, but "
                    f"{type(estimator).__name__} is expecting {width} features as input. "
                    f"Sequences are read as {self._describe_axes(is_collection)}"
                )
        if not (is_collection or self.per_step):
            items = list(items[0][..., None])
        elif not self.per_step and width > 1 and all(len(item) == 1 for item in items):
            raise ValueError(
                f"X must have several time steps, got sequences of 1 step and {width} channels. "
                f"They are read as {self._describe_axes(True)}"
            )
        is_list = is_collection or not self.per_step
        sequences = [self._resolve_gaps("X" + f"[{i}]" * is_list, x) for i, x in enumerate(items)]
        return sequences, self._replace(width=width)

    def _describe_axes(self, is_collection: bool) -> str:
        if not is_collection:
            return "(time, features)." if self.per_step else "the rows of (cases, time)."
        axes = "(channels, time)" if self.channels_first else "(time, channels)"
        return f"{axes}, because channels_first={self.channels_first}."

    def _read_item(self, name: str, data: Any) -> Array:
        # A plain float array is not copied, so a memory map larger than the memory can be fitted.
        if type(data) in (np.ndarray, np.memmap) and data.dtype.kind == "f":
            values = np.asarray(data)
        else:
            values = read_array(name, select_columns(name, data, self.columns))
        if values.ndim not in (1, 2) or not values.size:
            raise ValueError(
                f"{name} must have 1 or 2 axes and not be empty, got shape {values.shape}"
            )
        if self.channels_first and is_table(data) and values.ndim == 2:
            raise ValueError(
                f"channels_first=True needs arrays, but {name} is a table, whose rows are time steps"
            )
        return values[:, None] if values.ndim == 1 else values.T if self.channels_first else values

    def _read_matrix(self, X: Any, estimator: BaseEstimator) -> Array:
        if self.channels_first and self.per_step:
            raise ValueError(
                "channels_first=True needs a list or 3-D array of sequences, got one array; pass X[None]"
            )
        X = select_columns("X", X, self.columns)
        if is_table(X) or hasattr(X, "detach") or np.ma.isMaskedArray(X):
            X = read_array("X", X)
        values: Array = check_array(
            X, dtype=[np.float64, np.float32], ensure_all_finite=False, estimator=estimator
        )
        return values

    def _resolve_gaps(self, name: str, values: Array) -> Array:
        if np.isfinite(values).all():
            return values
        check_no_infinity(name, values)
        if self.per_step:
            check_no_nan(name, values)
        return fill_gaps(name, values)

    def set_fitted_attributes(self, estimator: BaseEstimator) -> None:
        """Set scikit-learn's `n_features_in_`, and `feature_names_in_` if the columns have names."""
        estimator.n_features_in_ = self.width
        vars(estimator).pop("feature_names_in_", None)
        if self.columns and all(isinstance(name, str) for name in self.columns):
            estimator.feature_names_in_ = np.array(self.columns, object)


def is_sequence_collection(X: Any) -> bool:
    """Return True for a list of sequences, a 3-D array, or a 1-D array of sequences."""
    if isinstance(X, list | tuple):
        return is_list_of_runs(X)
    shape = X.shape if hasattr(X, "shape") else np.asarray(X).shape
    return len(shape) == 3 or (len(shape) == 1 and shape[0] > 0 and np.ndim(next(iter(X))) > 0)


def check_no_nan(name: str, values: Array) -> None:
    """Raise `ValueError` with the first row of `values` that contains NaN."""
    if (is_missing := np.isnan(values)).any():
        row = np.argwhere(is_missing)[0, 0]
        raise ValueError(f"{name} must not contain NaN, got NaN in row {row}")


def split_targets(y: SequenceData) -> list[TargetArray]:
    """Split `y` along its first axis into arrays, which may differ in length."""
    return [np.asarray(item) for item in (y if isinstance(y, list | tuple) else np.asarray(y))]


def read_sample_weights(sample_weight: ArrayLike | None, row_count: int) -> Array:
    """Return one non-negative weight for each row."""
    if sample_weight is None:
        return np.ones(row_count)
    check_no_nan("sample_weight", weights := read_measurements("sample_weight", sample_weight))
    if weights.shape not in ((), (row_count,)):
        raise ValueError(
            f"sample_weight must have shape ({row_count},), one weight for each target, got {weights.shape}"
        )
    if weights.min() < 0 or not weights.any():
        raise ValueError(
            f"sample_weight must be non-negative and not all zero, got a minimum of {weights.min()}"
        )
    return np.broadcast_to(weights, row_count).copy()
