"""Adaptive filters, which are the statistics of the online readouts."""

import math
from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from resdag.engine import Unwatched
from resdag.storage.schema import stored_as


class AdaptiveFilter(Unwatched, ABC):
    """Float64 weights of shape `(features, targets)`, updated in row order."""

    weights: Tensor
    rows = 0

    @property
    def chunk_size(self) -> int:
        """The number of rows per update. The result equals that of row-by-row updates."""
        return 64

    def add(self, features: Tensor, targets: Tensor, weights: Tensor | None = None) -> None:
        x, y = features.double(), targets.double()
        weights = x.new_ones(len(x)) if weights is None else weights.to(x)
        for start in range(0, len(x), self.chunk_size):
            self.update(*(part[start : start + self.chunk_size] for part in (x, y, weights)))
            self.rows += min(self.chunk_size, len(x) - start)

    @abstractmethod
    def update(self, x: Tensor, y: Tensor, weights: Tensor) -> None:
        """Apply at most `chunk_size` rows of features `x`, targets `y` and sample `weights`."""

    @abstractmethod
    def intercept(self, weights: Tensor) -> Tensor:
        """Return the bias for `(features, targets)` weights."""

    def merge(self, other: Self) -> None:
        raise ValueError(
            "An online readout depends on the row order, so its statistics cannot be merged; "
            "use RidgeReadoutLayer"
        )


@stored_as("RecursiveLeastSquares")
class RecursiveLeastSquares(AdaptiveFilter):
    """Updates a square root of the inverse scatter matrix (Potter 1963, Andrews 1968).

    Updating the inverse itself loses half the significant digits, and positive definiteness.
    """

    mean: Tensor

    def __init__(
        self, layer_weight: Tensor, centred: bool, alpha: float, forgetting: float
    ) -> None:
        self.weights = layer_weight.new_zeros(layer_weight.shape[::-1], dtype=torch.float64)
        self.centred, self.alpha, self.forgetting = centred, alpha, forgetting
        identity = torch.eye(len(self.weights), dtype=torch.float64, device=layer_weight.device)
        self.root = identity / alpha**0.5
        self.mean, self.count = self.root.new_zeros(sum(layer_weight.shape)), 0.0

    @property
    def chunk_size(self) -> int:
        return math.ceil(1 / max(1 - self.forgetting, 1 / super().chunk_size))

    def update(self, x: Tensor, y: Tensor, weights: Tensor) -> None:
        feature_count, chunk_decay = len(self.root), self.forgetting ** len(x)
        decay = self.forgetting ** torch.arange(len(x) - 1, -1, -1).to(x)
        rows, weights = torch.cat([x, y], 1), weights * decay
        mean, count = self.mean, self.count * chunk_decay
        if self.centred and (chunk_weight := float(weights.sum())):
            # Centring at this point includes the scatter between the old and the chunk's mean.
            chunk_mean, old_fraction = weights @ rows / chunk_weight, count / (count + chunk_weight)
            rows = rows - chunk_mean.lerp(mean, old_fraction**0.5)
            mean, count = chunk_mean.lerp(mean, old_fraction), count + chunk_weight
        rows = rows * weights.sqrt()[:, None]
        if self.forgetting < 1:
            rows = torch.cat([rows, self._build_penalty_rows(decay)])
        x, y = rows[:, :feature_count], rows[:, feature_count:]
        projected = x @ self.root / chunk_decay**0.5
        identity = torch.eye(len(x)).to(x)
        q, r = torch.linalg.qr(torch.cat([projected.T, identity]))
        signs = r.diagonal().sign()
        gain, lower = self.root @ (q[:feature_count] * signs) / chunk_decay**0.5, r.T * signs
        errors = torch.linalg.solve_triangular(lower, y - x @ self.weights, upper=False)
        self.weights = _require_finite(torch.addmm(self.weights, gain, errors))
        root_correction = torch.linalg.solve_triangular(lower + identity, projected, upper=False)
        self.root.addmm_(gain, root_correction, beta=chunk_decay**-0.5, alpha=-1)
        self.mean, self.count = mean, count

    def _build_penalty_rows(self, decay: Tensor) -> Tensor:
        """Return rows that restore the decayed ridge penalty, cycling through the features."""
        # Without them the inverse grows without bound in directions where features do not vary.
        feature_count, decay_rate = len(self.root), 1 - self.forgetting
        rows_per_sample = math.ceil(feature_count * decay_rate)
        row_indices = torch.arange(rows_per_sample * len(decay), device=decay.device)
        penalties = self.alpha * decay_rate * feature_count / rows_per_sample * decay
        magnitudes = penalties.sqrt().repeat_interleave(rows_per_sample)
        rows = decay.new_zeros(len(row_indices), len(self.mean))
        rows[row_indices, (row_indices + rows_per_sample * self.rows) % feature_count] = magnitudes
        return rows

    def intercept(self, weights: Tensor) -> Tensor:
        return self.mean[len(weights) :] - self.mean[: len(weights)] @ weights.to(self.mean)


@stored_as("LeastMeanSquares")
class LeastMeanSquares(AdaptiveFilter):
    """Stochastic gradient descent. With a bias, the last row of `weights` is the intercept."""

    def __init__(self, initial_weights: Tensor, rate: float, normalized: bool) -> None:
        self.weights, self.rate, self.normalized = initial_weights, rate, normalized

    def update(self, x: Tensor, y: Tensor, weights: Tensor) -> None:
        x = pad(x, (0, len(self.weights) - x.shape[1]), value=1.0)
        gram, rates = x @ x.T, self.rate * weights
        if self.normalized:
            rates = rates.clamp(max=max(self.rate, 1))  # a large sample weight must not overshoot
            rates = (rates / gram.diagonal()).where(gram.diagonal() > 0, 0)
        # Each row's error depends on the steps of the rows before it: a triangular system.
        errors = torch.linalg.solve_triangular(
            gram * rates, y - x @ self.weights, upper=False, unitriangular=True
        )
        self.weights = _require_finite(torch.addmm(self.weights, x.T, errors * rates[:, None]))

    def intercept(self, weights: Tensor) -> Tensor:
        return self.weights[-1]


def _require_finite(weights: Tensor) -> Tensor:
    if not weights.isfinite().all():
        raise ValueError(
            "The readout's weights diverged: rescale the data, or lower learning_rate (LMS) "
            "or increase alpha (RLS)"
        )
    return weights
