"""Readouts that are updated row by row, in time order."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Self, TypedDict

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from resdag._checks import validate_positive
from resdag._memory import require_memory
from resdag.layers.readouts.base import ReadoutLayer
from resdag.layers.readouts.filters import AdaptiveFilter, LeastMeanSquares, RecursiveLeastSquares
from resdag.storage.schema import stored_as


class _RLSSettings(TypedDict):
    alpha: float
    forgetting: float


class _LMSSettings(TypedDict):
    rate: float
    normalized: bool


class OnlineReadoutLayer(ReadoutLayer):
    """Processes `(time, features)` or `(batch, time, ..., features)` rows in time order."""

    @abstractmethod
    def _validate_settings(self) -> Mapping[str, object]:
        """Validate and return the filter's settings, which may change between calls."""

    def partial_fit(
        self,
        features: Tensor | ArrayLike,
        targets: Tensor | ArrayLike,
        sample_weight: Tensor | ArrayLike | None = None,
    ) -> Self:
        if self.statistics is not None:
            vars(self.statistics).update(self._validate_settings())
            # A single update is atomic, so it needs no copy of the statistics for rollback.
            if math.prod(np.shape(features)[:-1]) <= self.statistics.chunk_size:
                self.accumulate(self.statistics, features, targets, sample_weight)
                return self.finish(self.statistics)
        return super().partial_fit(features, targets, sample_weight)

    def solve(self, statistics: AdaptiveFilter) -> None:
        if not statistics.rows:
            raise ValueError("A readout requires at least one row, got none")
        self.set_solution(statistics.weights[: self.in_features], statistics)

    def _flatten_rows(self, values: Tensor) -> Tensor:
        if not values.isfinite().all():
            raise ValueError("A readout's features and targets must be finite, got NaN or infinity")
        return super()._flatten_rows(values.transpose(0, 1) if values.ndim > 2 else values)


@stored_as("RLSReadoutLayer")
class RLSReadoutLayer(OnlineReadoutLayer):
    """Recursive least squares, at O(N²) per row (Jaeger 2002).

    It minimises the loss of `RidgeReadoutLayer`, with exponentially decaying row weights. The
    penalty does not decay: it stays within a small factor of `alpha`. Rows of shape
    `(time, features)` or `(batch, time, ..., features)` are processed in time order.

    Args:
        in_features: Number of input features.
        out_features: Number of target features.
        bias: If True, also fit an intercept.
        name: Key of this readout in the `targets` of `ESNTrainer.fit`.
        trainable: If True, the parameters require gradients.
        alpha: The positive ridge penalty.
        forgetting: Factor in [0.5, 1] by which each new row multiplies the earlier rows' weights.
        dtype: Floating-point dtype, or None for torch's default.

    Example:
        >>> x = torch.randn(100, 4, dtype=torch.float64)
        >>> y = 2 * x[:, :1] + 1
        >>> readout = resdag.layers.RLSReadoutLayer(4, 1, forgetting=0.99).fit(x, y)
        >>> round(readout.weight[0, 0].item(), 3), round(readout.bias.item(), 3)
        (2.0, 1.0)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        name: str | None = None,
        trainable: bool = False,
        alpha: float = 1e-6,
        forgetting: float = 1.0,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, name, trainable, dtype=dtype)
        self.alpha, self.forgetting = alpha, forgetting
        self._validate_settings()

    def _validate_settings(self) -> _RLSSettings:
        if not 0.5 <= self.forgetting <= 1:
            raise ValueError(f"forgetting must be between 0.5 and 1, got {self.forgetting}")
        return {
            "alpha": validate_positive("alpha", self.alpha),
            "forgetting": float(self.forgetting),
        }

    def new_statistics(self) -> AdaptiveFilter:
        require_memory(
            f"Fitting a readout of {self.in_features} features", 24 * self.in_features**2
        )
        return RecursiveLeastSquares(
            self.weight, self.bias is not None, **self._validate_settings()
        )


@stored_as("LMSReadoutLayer")
class LMSReadoutLayer(OnlineReadoutLayer):
    """Least mean squares, at O(N) per row (Widrow and Hoff 1960): `W += learning_rate x error`.

    `fit` starts from zero weights. Rows of shape `(time, features)` or
    `(batch, time, ..., features)` are processed in time order. A sample weight multiplies the step
    size; if `normalized`, the product is capped at `max(learning_rate, 1)`, where 1 removes the
    row's error exactly.

    Args:
        in_features: Number of input features.
        out_features: Number of target features.
        bias: If True, also fit an intercept.
        name: Key of this readout in the `targets` of `ESNTrainer.fit`.
        trainable: If True, the parameters require gradients.
        learning_rate: The positive step size, below 2 if `normalized`.
        normalized: If True, divide the step by `|x|²`, which is stable at any scale of data.
        dtype: Floating-point dtype, or None for torch's default.

    Example:
        >>> x = torch.randn(100, 4, dtype=torch.float64)
        >>> y = 2 * x[:, :1] + 1
        >>> readout = resdag.layers.LMSReadoutLayer(4, 1, learning_rate=1.0).fit(x, y)
        >>> round(readout.weight[0, 0].item(), 1), round(readout.bias.item(), 1)
        (2.0, 1.0)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        name: str | None = None,
        trainable: bool = False,
        learning_rate: float = 0.5,
        normalized: bool = True,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, name, trainable, dtype=dtype)
        self.learning_rate, self.normalized = learning_rate, normalized
        self._validate_settings()

    def _validate_settings(self) -> _LMSSettings:
        rate = validate_positive("learning_rate", self.learning_rate)
        if rate >= 2 and self.normalized:
            raise ValueError(f"learning_rate must be below 2 if normalized=True, got {rate}")
        return {"rate": rate, "normalized": self.normalized}

    def new_statistics(self) -> AdaptiveFilter:
        return LeastMeanSquares(
            torch.zeros_like(self._stack_coefficients()), **self._validate_settings()
        )

    def partial_fit(
        self,
        features: Tensor | ArrayLike,
        targets: Tensor | ArrayLike,
        sample_weight: Tensor | ArrayLike | None = None,
    ) -> Self:
        if self.statistics is None and self.is_fitted:  # LMS can resume from the weights alone
            self.statistics = LeastMeanSquares(
                self._stack_coefficients(), **self._validate_settings()
            )
        return super().partial_fit(features, targets, sample_weight)

    def _stack_coefficients(self) -> Tensor:
        blocks = [self.weight.T] if self.bias is None else [self.weight.T, self.bias[None]]
        return torch.cat(blocks).detach().double()
