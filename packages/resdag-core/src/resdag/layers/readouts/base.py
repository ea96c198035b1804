"""The readout interface: accumulate statistics block by block, then solve once."""

import copy
import zlib
from abc import ABC, abstractmethod
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from resdag._checks import validate_integer
from resdag._memory import require_memory
from resdag._registry.components import BASE_CLASSES
from resdag.layers.attributes import require_plain_parameters
from resdag.layers.readouts.statistics import Statistics
from resdag.storage.schema import stored_as


class Accumulator(Protocol):
    """Statistics of the training rows, which can be extended block by block and merged."""

    def add(self, features: Tensor, targets: Tensor, weights: Tensor | None = None) -> None: ...

    def merge(self, other: Self) -> None: ...


class SupportsIntercept(Protocol):
    """Statistics that can compute the bias for given weights."""

    def intercept(self, weights: Tensor) -> Tensor: ...


def get_block_row_count(feature_count: int) -> int:
    """Return a row count large enough for full BLAS speed and small enough to stay in cache."""
    return max(1024, 2**18 // feature_count)


@stored_as("ReadoutLayer")
class ReadoutLayer(nn.Linear, ABC):
    """Base class for linear maps that `ESNTrainer` fits without backpropagation.

    Subclasses implement `solve`, and override `new_statistics` if the default least-squares
    `Statistics` are not sufficient. Only a trainable readout draws its initial weights from
    torch's global generator.

    Args:
        in_features: Number of input features.
        out_features: Number of target features.
        bias: If True, also fit an intercept.
        name: Key of this readout in the `targets` of `ESNTrainer.fit`.
        trainable: If True, the parameters require gradients.
        dtype: Floating-point dtype, or None for torch's default.

    Example:
        >>> class LeastSquaresReadout(resdag.layers.ReadoutLayer):
        ...     def solve(self, statistics):
        ...         self.set_solution(statistics.solve(0.0, self.bias is not None), statistics)
        >>> LeastSquaresReadout(4, 1).fit(torch.randn(50, 4), torch.randn(50, 1)).is_fitted
        True
    """

    fitted: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        name: str | None = None,
        trainable: bool = False,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = (
            validate_integer("in_features", in_features),
            validate_integer("out_features", out_features),
        )
        super().__init__(*sizes, bias, dtype=dtype)
        self.name = name
        self.statistics: Any = None
        self.register_buffer("fitted", torch.tensor(False))
        self.requires_grad_(trainable)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Discard the fit, and draw initial weights from the distribution of `nn.Linear`.

        A frozen readout uses a private generator, which is seeded from its name and sizes.
        """
        if not hasattr(self, "fitted"):  # the call by `nn.Linear.__init__`
            return
        self.statistics = None
        self.fitted.fill_(False)
        if self.trainable:
            return super().reset_parameters()
        seed = zlib.crc32(repr((self.name, self.in_features, self.out_features)).encode())
        generator, bound = torch.Generator().manual_seed(seed), self.in_features**-0.5
        for parameter in self.parameters(recurse=False):
            values = torch.empty(parameter.shape, dtype=torch.float32, device="cpu")
            parameter.copy_(values.uniform_(-bound, bound, generator=generator))

    @property
    def is_fitted(self) -> bool:
        """Whether the weights come from a fit, including one that was saved and loaded."""
        return bool(self._buffers["fitted"])  # hot path: `Module.__getattr__` is slow

    @property
    def trainable(self) -> bool:
        """Whether `weight` requires gradients."""
        return self.weight.requires_grad

    def forward(self, features: Tensor | ArrayLike) -> Tensor:
        """Predict the targets.

        Args:
            features: A tensor of shape `(..., in_features)`, or such an array, which is converted
                to the layer's dtype and device.

        Returns:
            A tensor of shape `(..., out_features)`.

        Raises:
            ValueError: If `features` has the wrong size or, outside autocast, the wrong dtype.
        """
        features = self._convert_features(features)
        can_cast = features.dtype == self.weight.dtype or torch.is_autocast_enabled(
            features.device.type
        )
        if features.shape[-1] != self.in_features or not can_cast:
            raise ValueError(
                f"Readout {self.name or ''!r} expects {self.in_features} features of "
                f"{self.weight.dtype}, got {features.shape[-1]} of {features.dtype}"
            )
        return super().forward(features)

    def new_statistics(self) -> Accumulator:
        """Return empty statistics of the type that `solve` takes."""
        return self.least_squares(0.0)

    def least_squares(self, alpha: float) -> Statistics:
        """Return empty least-squares `Statistics` for this readout's features.

        Args:
            alpha: The smallest ridge penalty for which solutions must be accurate.

        Raises:
            MemoryError: If solving would exceed the available CPU memory.
        """
        column_count = self.in_features + self.out_features
        if self.weight.is_cpu:
            require_memory(
                f"Fitting a readout of {self.in_features} features", 40 * column_count**2
            )
        return Statistics(self.in_features, alpha)

    @abstractmethod
    def solve(self, statistics: Any) -> None:
        """Set the weights from accumulated statistics, usually by calling `set_solution`.

        Args:
            statistics: The result of `new_statistics`, with the training rows added.
        """

    @torch.no_grad()
    def set_solution(self, weights: Tensor, statistics: SupportsIntercept) -> None:
        """Copy `weights` into the layer, and set the corresponding bias.

        Args:
            weights: A tensor of shape `(in_features, out_features)`.
            statistics: The statistics whose `intercept` method computes the bias.

        Raises:
            ValueError: If `weights` is not finite in the layer's dtype, or the layer is pruned
                or parametrized.
        """
        self._require_plain_parameters()
        weights = weights.to(self.weight.dtype)
        if not weights.isfinite().all():
            raise ValueError(
                f"The fitted weights overflow {weights.dtype}; increase alpha or rescale the data"
            )
        self.weight.copy_(weights.T)
        if self.bias is not None:
            self.bias.copy_(statistics.intercept(weights))

    def fit(
        self,
        features: Tensor | ArrayLike,
        targets: Tensor | ArrayLike,
        sample_weight: Tensor | ArrayLike | None = None,
    ) -> Self:
        """Fit the weights, replacing any previous fit.

        Args:
            features: Values of shape `(..., in_features)`.
            targets: Values of shape `(..., out_features)`, with the same leading dimensions.
                For one output, the last dimension may be omitted.
            sample_weight: Non-negative row weights, shaped as those dimensions or `(batch, time)`.

        Returns:
            This layer.

        Raises:
            ValueError: If a shape is wrong, a value is not finite, there are no rows, or the layer
                is pruned or parametrized.

        Example:
            >>> readout = resdag.RidgeReadoutLayer(1, 1).fit([[0.0], [1.0]], [[1.0], [3.0]])
            >>> round(readout.weight.item(), 3), round(readout.bias.item(), 3)
            (2.0, 1.0)
        """
        statistics = self.new_statistics()
        self.accumulate(statistics, features, targets, sample_weight)
        return self.finish(statistics)

    def partial_fit(
        self,
        features: Tensor | ArrayLike,
        targets: Tensor | ArrayLike,
        sample_weight: Tensor | ArrayLike | None = None,
    ) -> Self:
        """Fit the weights to these rows together with all rows from the last `fit` onwards.

        Args:
            features: Values of shape `(..., in_features)`.
            targets: Values of shape `(..., out_features)`, with the same leading dimensions.
                For one output, the last dimension may be omitted.
            sample_weight: Non-negative row weights, shaped as those dimensions or `(batch, time)`.

        Returns:
            This layer.

        Raises:
            ValueError: As in `fit`, or if the fitted weights were loaded without their statistics.

        Example:
            >>> readout = resdag.RidgeReadoutLayer(1, 1).fit([[0.0]], [[1.0]])
            >>> round(readout.partial_fit([[1.0]], [[3.0]]).weight.item(), 3)
            2.0
        """
        if self.statistics is None and self.is_fitted:
            raise ValueError(
                "partial_fit requires the statistics of the previous fit, but this readout has "
                "only its weights. Call fit, or save the model with save_full, which includes them."
            )
        statistics = copy.deepcopy(self.statistics) or self.new_statistics()
        self.accumulate(statistics, features, targets, sample_weight)
        return self.finish(statistics)

    @torch.no_grad()
    def accumulate(
        self,
        statistics: Accumulator,
        features: Tensor | ArrayLike,
        targets: Tensor | ArrayLike,
        sample_weight: Tensor | ArrayLike | None = None,
    ) -> None:
        """Validate rows and add them to `statistics`, without changing the weights.

        Args:
            statistics: The result of `new_statistics`, updated in place.
            features: Values of shape `(..., in_features)`.
            targets: Values of shape `(..., out_features)`, with the same leading dimensions.
                For one output, the last dimension may be omitted.
            sample_weight: Non-negative row weights, shaped as those dimensions or `(batch, time)`.

        Raises:
            ValueError: If a shape or a sample weight is invalid.
        """
        self._require_plain_parameters()
        features, targets = self._convert_to_tensor(features), self._convert_to_tensor(targets)
        if self.out_features == 1 and targets.shape == features.shape[:-1]:
            targets = targets[..., None]
        expected_shape = (*features.shape[:-1], self.out_features)
        if features.shape[-1:] != (self.in_features,) or targets.shape != expected_shape:
            raise ValueError(
                f"Expected features (..., {self.in_features}) and targets {expected_shape}, got "
                f"{tuple(features.shape)} and {tuple(targets.shape)}"
            )
        tensors = [self._flatten_rows(features), self._flatten_rows(targets)]
        if sample_weight is not None:
            weights = self._convert_to_tensor(sample_weight).double()
            if weights.ndim == 2 and weights.shape == expected_shape[:2]:  # one per (batch, time)
                weights = weights[(..., *[None] * (len(expected_shape) - 3))].expand(
                    *expected_shape[:2], *expected_shape[2:-1]
                )
            if (
                weights.shape != expected_shape[:-1]
                or not (weights.isfinite() & (weights >= 0)).all()
            ):
                raise ValueError(
                    "sample_weight must be finite, non-negative and of shape "
                    f"{expected_shape[:-1]}, got shape {tuple(weights.shape)} and a minimum of "
                    f"{weights.min():g}"
                )
            tensors.append(self._flatten_rows(weights[..., None])[:, 0])
        block_row_count = get_block_row_count(self.in_features)
        for block in zip(*(tensor.split(block_row_count) for tensor in tensors), strict=True):
            statistics.add(*block)

    def finish(self, statistics: Accumulator) -> Self:
        """Call `solve`, mark the layer as fitted, and store the statistics for `partial_fit`.

        Args:
            statistics: The statistics that `accumulate` filled.

        Returns:
            This layer.
        """
        self._require_plain_parameters()
        self.solve(statistics)
        self.statistics = statistics
        if not self.is_fitted:  # any write, even of the same value, invalidates the traced step
            self.fitted.fill_(True)
        return self

    def _flatten_rows(self, values: Tensor) -> Tensor:
        return values.reshape(-1, values.shape[-1])

    def _require_plain_parameters(self) -> None:
        require_plain_parameters("A readout's fit", self, "weight", "bias")

    def _convert_to_tensor(self, values: Tensor | ArrayLike) -> Tensor:
        if not isinstance(values, Tensor):  # the copy has no negative strides, which torch rejects
            values = torch.from_numpy(np.asarray(values).copy())
        return values.to(self.weight.device)

    def _convert_features(self, features: Tensor | ArrayLike) -> Tensor:
        if isinstance(features, Tensor):
            return features
        return self._convert_to_tensor(features).to(self.weight.dtype)

    def _load_from_state_dict(
        self, state_dict: dict[str, object], prefix: str, *args: object
    ) -> None:
        if prefix + "weight" in state_dict:
            self.statistics = None  # they belong to the weights that are being replaced
        super()._load_from_state_dict(state_dict, prefix, *args)


BASE_CLASSES["readout"] = ReadoutLayer
