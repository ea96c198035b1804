"""Conversion of any supported series type to a float64 `(batch, time, features)` tensor."""

from typing import Literal

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from resdag._checks import check_finite
from resdag._data.arrays import convert_to_batch, read_tensor
from resdag._data.pairs import check_common_start, join_pair, match_columns, read_ordered_rows
from resdag._data.series import Series
from resdag._data.tables import Table

type AxisName = Literal["batch size", "length"]


def read_series(name: str, values: ArrayLike, like: ArrayLike | None = None) -> Tensor:
    """Read `(time,)`, `(time, features)` or batched values, with columns ordered as in `like`."""
    table = Table.from_data(name, values)
    return _read_table(table if like is None else match_columns(table, Table.from_data(name, like)))


def _read_table(table: Table) -> Tensor:
    """Return the rows in the order of time. A missing date becomes a NaN row."""
    if not table.columns:
        return convert_to_batch(table.name, read_tensor(table.name, table.data))
    if table.is_dated and len(table.columns[0]) > 1:
        return torch.from_numpy(Series.from_table(table).values)
    return torch.from_numpy(convert_to_batch(table.name, read_ordered_rows(table).values))


def read_pair(pred: ArrayLike, truth: ArrayLike, *equal_axes: AxisName) -> tuple[Tensor, Tensor]:
    """Read a forecast and a finite truth, whose widths and `equal_axes` must be equal."""
    truth_table = Table.from_data("truth", truth)
    pred_table = match_columns(Table.from_data("pred", pred), truth_table)
    if "length" in equal_axes:  # pointwise errors pair each observation with its label's forecast
        if joined := join_pair(pred_table, truth_table):
            pred_table, truth_table = map(Table.from_data, ("pred", "truth"), joined)
    elif equal_axes:
        check_common_start(pred_table, truth_table)
    pred, truth = _read_table(pred_table), _read_table(truth_table)
    for axis, axis_name in enumerate(("batch size", "length", "width")):
        if axis_name in (*equal_axes, "width") and pred.shape[axis] != truth.shape[axis]:
            raise ValueError(
                f"pred and truth must have the same {axis_name}, got (batch, time, features) "
                f"shapes {tuple(pred.shape)} and {tuple(truth.shape)}"
            )
    check_finite("truth", truth)
    return pred, truth.to(pred.device)
