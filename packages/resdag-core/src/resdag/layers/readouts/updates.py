"""Adds rows to an upper triangular Gram matrix or QR factor, on any device.

Torch exposes neither BLAS `syrk` nor LAPACK `tpqrt`. SciPy does, but its thread pool then contends
with torch's, which doubled the time of a fit on two cores.
"""

from typing import Protocol

import torch
from torch import Tensor

from resdag._memory import allocate_like


class RowBlock(Protocol):
    """Rows `[features, targets]`, minus their `mean` if centred. One `add_to_*` call consumes them."""

    mean: Tensor

    @property
    def trace(self) -> float:
        """The trace of the features' Gram matrix."""

    def append(self, row: Tensor) -> None:
        """Append `row`, at most once. It is not centred, and `trace` does not include it."""

    def add_to_gram(self, gram: Tensor | None) -> Tensor:
        """Return `gram`, which may be overwritten, plus the upper triangle of `rows.T @ rows`."""

    def add_to_factor(self, factor: Tensor | None, triangular: bool = False) -> Tensor:
        """Return the QR factor `R` of `factor`, which may be overwritten, stacked on the rows."""


def create_block(features: Tensor, targets: Tensor, centred: bool = False) -> RowBlock:
    """Copy the rows into the layout of the fastest implementation for their size and device."""
    if is_tiling_faster(features, *features.shape):
        from resdag.layers.readouts.panels import PanelBlock

        if (block := PanelBlock(features, targets, centred)).is_in_range:
            return block
    return _TorchBlock(features, targets, centred)


def stack_on_factor(factor: Tensor, rows: Tensor, triangular: bool = False) -> Tensor:
    """Return the QR factor `R` of `factor`, which may be overwritten, stacked on `rows`."""
    return create_block(rows, rows[:, :0]).add_to_factor(factor, triangular)


class _TorchBlock:
    def __init__(self, features: Tensor, targets: Tensor, centred: bool) -> None:
        row_count, feature_count = features.shape
        shape = row_count + 1, feature_count + targets.shape[1]
        self._buffer = allocate_like(features[:0].double(), shape)
        rows = self._rows = self._buffer[:row_count]
        rows[:, :feature_count], rows[:, feature_count:] = features, targets
        self.mean = rows.sum(0) / row_count if centred else rows.new_zeros(rows.shape[1])
        if centred:
            rows -= self.mean
        self._features = rows[:, :feature_count]

    @property
    def trace(self) -> float:
        return float(torch.linalg.vector_norm(self._features, dim=1).square().sum())

    def append(self, row: Tensor) -> None:
        self._rows, self._buffer[-1] = self._buffer, row

    def add_to_gram(self, gram: Tensor | None) -> Tensor:
        gram = self._create_zeros() if gram is None else gram
        _add_to_gram(gram, self._rows)
        return gram

    def add_to_factor(self, factor: Tensor | None, triangular: bool = False) -> Tensor:
        factor = self._create_zeros() if factor is None else factor
        return _eliminate_rows(factor, self._rows, triangular)

    def _create_zeros(self) -> Tensor:
        return allocate_like(self._rows, (self._rows.shape[1],) * 2).zero_()


def is_tiling_faster(prototype: Tensor, row_count: int, column_count: int) -> bool:
    """Return True if the `tiles` kernels support `prototype` and outperform torch at this size."""
    cost = row_count * column_count * max(column_count, 128)  # narrow rows are memory-bound
    if not prototype.is_cpu or prototype.dtype not in (torch.float32, torch.float64) or cost < 2e7:
        return False
    from resdag._kernels.tiles import IS_SUPPORTED  # imports Numba

    return IS_SUPPORTED


def _add_to_gram(gram: Tensor, rows: Tensor) -> None:
    """Add the upper triangle of `rows.T @ rows`, at about half the cost of the full product."""
    for start in range(0, len(gram), 128):
        gram[start : start + 128, start:].addmm_(rows[:, start : start + 128].T, rows[:, start:])


def _eliminate_rows(factor: Tensor, all_rows: Tensor, triangular: bool) -> Tensor:
    """Apply blocked Householder reflections, which overwrite `factor` and `all_rows`."""
    panel_width = 32 if len(factor) < 1000 else 64
    for start in range(0, len(factor), panel_width):
        panel, trailing = slice(start, start + panel_width), slice(start + panel_width, None)
        diagonal_block = factor[panel, panel]
        rows = all_rows[: panel.stop] if triangular else all_rows
        packed, scales = torch.geqrf(torch.cat([diagonal_block, rows[:, panel]]))
        diagonal_block.copy_(packed[: len(diagonal_block)].triu())
        # The reflectors are V = [I; v], and their product is I - V T V^T.
        v = packed[len(diagonal_block) :]
        inverse = scales[:, None] * (v.T @ v)
        t = torch.linalg.solve_triangular(inverse, scales.diag(), upper=True, unitriangular=True)
        update = t.T @ torch.addmm(factor[panel, trailing], v.T, rows[:, trailing])
        factor[panel, trailing] -= update
        rows[:, trailing].addmm_(v, update, alpha=-1)
    return factor


def back_substitute(factor: Tensor, right_hand_side: Tensor) -> Tensor:
    """Solve `factor @ x = right_hand_side` by blocks, since torch would copy a strided `factor`."""
    x = right_hand_side.clone()
    for start in reversed(range(0, len(factor), 256)):
        block, trailing = slice(start, start + 256), slice(start + 256, None)
        residual = x[block] - factor[block, trailing] @ x[trailing]
        x[block] = torch.linalg.solve_triangular(factor[block, block], residual, upper=True)
    return x
