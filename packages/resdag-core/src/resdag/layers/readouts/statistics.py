"""Sufficient statistics for least squares, whose size is independent of the row count."""

import copy
import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from resdag._memory import allocate_like
from resdag.engine import Unwatched
from resdag.layers.readouts.updates import RowBlock, back_substitute, create_block, stack_on_factor
from resdag.storage.schema import stored_as

_EPSILON = torch.finfo(torch.float64).eps
# Rounding perturbs a Gram matrix by less than epsilon * trace / sqrt(features) in norm. Rows are
# added to it only while that bound is below this fraction of alpha.
_GRAM_TOLERANCE = 2.5e-4


@stored_as("Statistics")
class Statistics(Unwatched):
    """The weighted mean and scatter matrix of the rows `[features, targets]`.

    The scatter is stored as a Gram matrix, which is fast, while its rounding errors are far below
    `alpha`. Further rows go into a triangular factor, which does not square the condition number.

    Args:
        features: Number of feature columns.
        alpha: The smallest ridge penalty for which solutions must be accurate.

    Example:
        >>> x = torch.randn(100, 4, dtype=torch.float64)
        >>> y = 2 * x[:, :1] + 1
        >>> statistics = resdag.layers.readouts.Statistics(4, alpha=1e-6)
        >>> statistics.add(x, y)
        >>> weights = statistics.solve(1e-6)
        >>> round(weights[0, 0].item(), 3), round(statistics.intercept(weights).item(), 3)
        (2.0, 1.0)
    """

    def __init__(self, features: int, alpha: float) -> None:
        self.features, self.alpha = features, alpha
        self.count = 0.0  # the total weight
        self.mean: Tensor | None = None
        self.gram: Tensor | None = None
        self.factor: Tensor | None = None
        self.gram_trace = 0.0

    def add(self, features: Tensor, targets: Tensor, weights: Tensor | None = None) -> None:
        """Add a block of rows.

        Args:
            features: A tensor of shape `(rows, features)`.
            targets: A tensor of shape `(rows, targets)`.
            weights: Non-negative weights of shape `(rows,)`, or None for 1 each.

        Raises:
            ValueError: If a feature or target is not finite.
        """
        count = float(len(features) if weights is None else weights.sum())
        if not count:
            return
        if weights is None:
            block = create_block(features, targets, centred=True)
            mean = block.mean
        else:
            rows = torch.cat([features.double(), targets.to(features.device, torch.float64)], 1)
            mean = weights.to(rows) @ rows / count
            block = self._create_block(rows.sub_(mean).mul_(weights.to(rows).sqrt()[:, None]))
        if not math.isfinite(mean.sum()) and not mean.isfinite().all():
            raise ValueError(
                "A readout's features and targets must be finite, got NaN or infinity in column "
                f"{int((~mean.isfinite()).nonzero()[0])}. Check whether a reservoir diverged."
            )
        correction_row = self._update_mean(mean, count)[0]
        block.append(correction_row)
        self._add_block(block, float(correction_row[: self.features].square().sum()))

    def _create_block(self, rows: Tensor) -> RowBlock:
        return create_block(rows[:, : self.features], rows[:, self.features :])

    def _add_block(self, block: RowBlock, appended_trace: float = 0.0) -> None:
        trace = self.gram_trace + block.trace + appended_trace
        if self._is_gram_accurate(trace):
            self.gram, self.gram_trace = block.add_to_gram(self.gram), trace
        else:
            self.factor = block.add_to_factor(self.factor)

    def _is_gram_accurate(self, trace: float) -> bool:
        return bool(_EPSILON * trace / self.features**0.5 < _GRAM_TOLERANCE * self.alpha)

    def merge(self, other: Self) -> None:
        """Add the rows that `other` summarizes.

        Args:
            other: Statistics with the same columns. They are not modified.
        """
        if other.mean is None:
            return
        row = self._update_mean(other.mean, other.count)
        trace = self.gram_trace + other.gram_trace + float(row[:, : self.features].square().sum())
        if other.gram is None or other.factor is not None or not self._is_gram_accurate(trace):
            return self._add_scatter(torch.cat([other.scatter(), row]))
        self.gram = self._create_block(row).add_to_gram(self.gram).add_(other.gram.to(row.device))
        self.gram_trace = trace

    def _update_mean(self, mean: Tensor, count: float) -> Tensor:
        """Pool the means, and return the row that accounts for the between-group scatter."""
        self.mean, self.gram, self.factor = (  # the model's device may have changed
            x if x is None else x.to(mean.device) for x in (self.mean, self.gram, self.factor)
        )
        mean_difference = mean - (mean if self.mean is None else self.mean)
        weight_fraction = count / (self.count + count)
        correction_row: Tensor = mean_difference * (self.count * weight_fraction) ** 0.5
        self.mean, self.count = mean - mean_difference * (1 - weight_fraction), self.count + count
        return correction_row[None]

    def _add_scatter(self, rows: Tensor) -> None:
        self._add_block(self._create_block(rows))

    def scatter(self) -> Tensor:
        """Return a matrix whose Gram matrix equals that of the centred rows."""
        row_blocks = [] if self.factor is None else [self.factor]
        if self.gram is not None:
            scale = self.gram.diagonal().sqrt()
            scale = scale.where(scale > 0, 1)  # equilibrate, to keep small columns accurate
            values, vectors = torch.linalg.eigh(self.gram / scale / scale[:, None], "U")
            row_blocks.append((vectors * values.clamp(min=0).sqrt()).T * scale)
        return torch.cat(row_blocks)

    def triangular(self, alpha: float, centred: bool) -> tuple[Tensor, Tensor]:
        """Reduce the ridge problem to a triangular least-squares problem.

        Args:
            alpha: The non-negative ridge penalty.
            centred: If True, solve on mean-centred data, as for a readout with a bias.

        Returns:
            Upper triangular `R` of shape `(features, features)` and `C` of shape
            `(features, targets)`, such that the ridge solution minimises `|R W - C|`.

        Raises:
            ValueError: If no row of positive weight was added.
        """
        if self.mean is None:
            raise ValueError("A readout requires at least one row of positive weight, got none")
        statistics, n = self if centred else copy.deepcopy(self), self.features
        if not centred:
            statistics._add_scatter(self.mean[None] * self.count**0.5)
        if statistics.gram is not None and alpha:
            # Column-major and lower triangular, so that LAPACK factorizes in place.
            gram = allocate_like(statistics.gram, statistics.gram.shape).copy_(statistics.gram).T
            gram.diagonal()[:n] += alpha
            # Shifting the target block keeps it positive definite, and changes neither R nor C.
            gram.diagonal()[n:].add_(gram.diagonal()[n:].sum() + 1)
            error_code = gram.new_empty((), dtype=torch.int32)
            factor = torch.linalg.cholesky_ex(gram, out=(gram, error_code))[0].T
            if not error_code:
                if statistics.factor is not None:
                    factor = stack_on_factor(factor, statistics.factor, triangular=True)
                return factor[:n, :n], factor[:n, n:]
        if alpha or statistics.gram is not None or statistics.factor is None:
            factor = self.mean.new_zeros(len(self.mean), len(self.mean))
            factor.diagonal()[:n] = alpha**0.5
            factor = stack_on_factor(
                factor, statistics.scatter(), triangular=statistics.gram is None
            )
        else:
            factor = statistics.factor
        return factor[:n, :n], factor[:n, n:]

    def solve(self, alpha: float, centred: bool = True) -> Tensor:
        """Solve the ridge problem for one penalty.

        Args:
            alpha: The ridge penalty. 0 gives the minimum-norm least-squares solution.
            centred: If True, solve on mean-centred data, as for a readout with a bias.

        Returns:
            Weights of shape `(features, targets)`.

        Raises:
            ValueError: If no row of positive weight was added.
        """
        if alpha == 0:
            return self.sweep([0.0], centred)[0]
        return back_substitute(*self.triangular(alpha, centred))

    def sweep(self, alphas: Sequence[float], centred: bool = True) -> Tensor:
        """Solve the ridge problem for several penalties with one SVD.

        Args:
            alphas: The non-negative ridge penalties.
            centred: If True, solve on mean-centred data, as for a readout with a bias.

        Returns:
            Weights of shape `(len(alphas), features, targets)`.

        Raises:
            ValueError: If no row of positive weight was added.
        """
        factor, projected = self.triangular(0.0, centred)
        left, singular_values, right = torch.linalg.svd(factor)
        penalties = singular_values.new_tensor(alphas)[:, None]
        cutoff = singular_values[0] * _EPSILON * max(self.features, self.count**0.5)
        gains = singular_values / (singular_values**2 + penalties)
        gains = gains.masked_fill((penalties == 0) & (singular_values <= cutoff), 0)
        return right.T @ (gains[..., None] * (left.T @ projected))  # type: ignore[no-any-return]

    def intercept(self, weights: Tensor) -> Tensor:
        """Compute the bias for weights that were fitted to centred data.

        Args:
            weights: A tensor of shape `(..., features, targets)`.

        Returns:
            A tensor of shape `(..., targets)`.
        """
        assert self.mean is not None
        return self.mean[self.features :] - self.mean[: self.features] @ weights.to(self.mean)
