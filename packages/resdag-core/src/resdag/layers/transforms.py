"""Layers that rearrange or rescale features and have no weights to fit."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from resdag.layers.cells import DelayCell
from resdag.layers.reservoirs import BaseReservoirLayer
from resdag.storage.schema import stored_as

type Units = int | slice | Sequence[int]


def _copy_as_float64(values: Tensor | ArrayLike) -> Tensor:
    tensor = (
        values.detach() if isinstance(values, Tensor) else torch.tensor(np.array(values, float))
    )
    return tensor.to(torch.float64, copy=True)


def _validate_units(units: Units) -> slice | list[int]:
    if isinstance(units, slice):
        return units
    indices = np.atleast_1d(units)
    if indices.ndim != 1 or not indices.size or indices.dtype.kind not in "iu":
        raise ValueError(f"units must be a slice, or one or more integers, got {units!r}")
    return list(map(int, indices))


@stored_as("Concatenate")
class Concatenate(nn.Module):
    """Concatenates any number of inputs along the feature axis.

    Example:
        >>> resdag.layers.Concatenate()(torch.ones(1, 5, 2), torch.ones(1, 5, 3)).shape
        torch.Size([1, 5, 5])
    """

    def forward(self, *inputs: Tensor) -> Tensor:
        """Return the inputs, concatenated along the last axis.

        Args:
            *inputs: Tensors of shape `(batch, time, features)` with equal batch size and length.
        """
        return torch.cat(inputs, -1)


@stored_as("Average")
class Average(nn.Module):
    """Averages any number of inputs elementwise.

    Args:
        kind: `"mean"` or `"median"`. The median of an even count is the mean of the middle two.

    Raises:
        ValueError: If `kind` has another value.

    Example:
        >>> inputs = [torch.full((1, 1, 1), value) for value in (1.0, 2.0, 9.0)]
        >>> resdag.layers.Average("median")(*inputs).item()
        2.0
    """

    def __init__(self, kind: str = "mean") -> None:
        super().__init__()
        if kind not in ("mean", "median"):
            raise ValueError(f"The kind of average must be 'mean' or 'median', got {kind!r}")
        self.kind = kind

    def forward(self, *inputs: Tensor) -> Tensor:
        """Return the elementwise mean or median of the inputs.

        Args:
            *inputs: Tensors of equal shape.
        """
        stacked, input_count = torch.stack(inputs, -2), len(inputs)
        if self.kind == "median":
            stacked = stacked.sort(-2).values[..., (input_count - 1) // 2 : input_count // 2 + 1, :]
        return stacked.mean(-2)


@stored_as("Standardize")
class Standardize(nn.Module):
    """Computes `(x - mean) / std`.

    Args:
        mean: A scalar or one value per feature.
        std: A positive scalar or one value per feature.
        inverted: If True, compute `x * std + mean` instead.

    Raises:
        ValueError: If a value is not finite, or `std` is not positive.

    Example:
        >>> resdag.layers.Standardize(1.0, 2.0)(torch.tensor([[[3.0, 5.0]]])).tolist()
        [[[1.0, 2.0]]]
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, mean: Tensor | ArrayLike, std: Tensor | ArrayLike, inverted: bool = False
    ) -> None:
        super().__init__()
        means, stds = torch.broadcast_tensors(
            _copy_as_float64(mean).flatten(), _copy_as_float64(std).flatten()
        )
        if not (means.isfinite() & stds.isfinite() & (stds > 0)).all():
            raise ValueError(f"mean must be finite and std positive, got {means} and {stds}")
        self.register_buffer("mean", means.clone())
        self.register_buffer("std", stds.clone())
        self.inverted = inverted

    @classmethod
    def from_data(cls, data: Tensor | ArrayLike) -> Self:
        """Create a layer from the mean and population standard deviation of each feature.

        Args:
            data: Values of shape `(time,)` or `(..., features)`.

        Returns:
            The layer. A constant feature gets a `std` of 1, so it is only centred.

        Raises:
            ValueError: If `data` is empty or not finite.

        Example:
            >>> layer = resdag.layers.Standardize.from_data([1.0, 5.0])
            >>> layer.mean.tolist(), layer.std.tolist()
            ([3.0], [2.0])
        """
        rows = _copy_as_float64(data)
        if not rows.numel():
            raise ValueError(f"data must not be empty, got shape {tuple(rows.shape)}")
        if not rows.isfinite().all():
            raise ValueError("data must be finite, got NaN or infinity")
        rows = rows.flatten(0, -2) if rows.ndim > 1 else rows.reshape(-1, 1)
        std, mean = torch.std_mean(rows, 0, correction=0)
        return cls(mean, std.where(std > 1e-14 * mean.abs(), 1))

    def inverse(self) -> Self:
        """Return a new layer that computes the inverse transform."""
        return type(self)(self.mean, self.std, not self.inverted)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the transform.

        Args:
            x: A tensor of shape `(..., features)`. Integers are cast to torch's default dtype.

        Returns:
            A tensor of the same shape.

        Raises:
            ValueError: If `mean` has several values and `x` has another number of features.
        """
        if len(self.mean) not in (1, x.shape[-1]):
            raise ValueError(f"Standardize expects {len(self.mean)} features, got {x.shape[-1]}")
        x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
        mean, std = self.mean.to(x), self.std.to(x)
        return x * std + mean if self.inverted else (x - mean) / std


@stored_as("Select")
class Select(nn.Module):
    """Selects features by index.

    Args:
        units: An index, a slice, or a sequence of indices in output order.

    Raises:
        ValueError: If `units` is an empty sequence or contains a non-integer.

    Example:
        >>> resdag.layers.Select([2, 0])(torch.tensor([[[1.0, 2.0, 3.0]]])).tolist()
        [[[3.0, 1.0]]]
    """

    def __init__(self, units: Units) -> None:
        super().__init__()
        self.units = _validate_units(units)

    def forward(self, x: Tensor) -> Tensor:
        """Return the selected features. A single index keeps the feature axis.

        Args:
            x: A tensor of shape `(..., features)`.
        """
        return x[..., self.units]


@stored_as("Power")
class Power(nn.Module):
    """Raises the selected features to a power and leaves the others unchanged.

    Args:
        exponent: A finite exponent.
        units: An index, a slice or a sequence of indices. By default, all features.

    Example:
        >>> resdag.layers.Power(2, slice(1, None, 2))(torch.tensor([[[2.0, 3.0]]])).tolist()
        [[[2.0, 9.0]]]
    """

    def __init__(self, exponent: float = 2, units: Units = slice(None)) -> None:
        super().__init__()
        if not math.isfinite(exponent):
            raise ValueError(f"exponent must be finite, got {exponent}")
        self.exponent, self.units = float(exponent), _validate_units(units)

    def forward(self, x: Tensor) -> Tensor:
        """Return a copy of `x` with the selected features raised to `exponent`.

        Args:
            x: A tensor of shape `(..., features)`.
        """
        is_selected = torch.zeros(x.shape[-1], dtype=torch.bool, device=x.device)
        is_selected[self.units] = True
        # A fractional power of an unselected negative feature would make the gradient NaN.
        base = x if self.exponent in (2, 3) else x.where(is_selected, 1)
        return (base**self.exponent).where(is_selected, x)


@stored_as("Delay")
class Delay(BaseReservoirLayer):
    """Outputs past inputs, concatenated. It has a state, initially zero, as a reservoir does.

    Args:
        features: Number of input features.
        lags: One or more non-negative delays, in steps.
        dtype: Floating-point dtype, or None for torch's default.

    Example:
        >>> resdag.layers.Delay(1, lags=1)(torch.tensor([[[1.0], [2.0], [3.0]]])).flatten().tolist()
        [0.0, 1.0, 2.0]
    """

    def __init__(
        self, features: int, lags: int | Sequence[int] = 1, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(DelayCell(features, lags=lags, dtype=dtype))
