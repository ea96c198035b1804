"""The divisors that make an error independent of each channel's unit. NaN values are ignored."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from resdag._data.arrays import read_tensor

_FLOAT32_TOLERANCE = 2 * torch.finfo(torch.float32).eps
_FLOAT64_TOLERANCE = 1e-14
_MAX_EXACT_FLOAT32_INTEGER = 2**24


def compute_channel_magnitude(series: Tensor) -> Tensor:
    """Return each channel's largest absolute value."""
    return series.nan_to_num(0).abs().amax((0, 1))


def compute_rounding_error(series: Tensor) -> Tensor:
    """Return, for each channel, the largest variation that rounding alone can explain."""
    rows = series.flatten(0, 1).nan_to_num(0)
    # Values that are exactly representable in float32 may have been rounded to that precision.
    is_inexact = (rows.round() != rows) | (rows.abs() > _MAX_EXACT_FLOAT32_INTEGER)
    is_float32 = (rows.float() == rows).all(0) & is_inexact.any(0)
    tolerance = torch.where(is_float32, _FLOAT32_TOLERANCE, _FLOAT64_TOLERANCE)
    return tolerance * compute_channel_magnitude(series)


def compute_channel_std(series: Tensor) -> Tensor:
    """Return each channel's population standard deviation, or 0 if it is constant up to rounding."""
    magnitude = compute_channel_magnitude(series)
    # Dividing by a power of two is exact, and prevents the squares from overflowing.
    unit = torch.exp2(torch.frexp(magnitude).exponent.to(series) - 1)
    rows = series.flatten(0, 1) / unit
    deviations = rows - rows.nanmean(0)
    std = unit * (deviations - deviations.nanmean(0)).square().nanmean(0).sqrt()
    if (std > _FLOAT32_TOLERANCE * magnitude).all():
        return std
    return std.where(std > compute_rounding_error(series), 0)


def compute_channel_scale(*candidates: Tensor) -> Tensor:
    """Return each channel's standard deviation, or its magnitude if it is constant.

    A channel that is all zero takes its scale from the next of `candidates`, and finally 1.
    """
    scale = candidates[0].new_zeros(candidates[0].shape[2])
    for series in candidates:
        for compute_divisor in (compute_channel_std, compute_channel_magnitude):
            if not (scale > 0).all():
                scale = scale.where(scale > 0, compute_divisor(series))
    return scale.where(scale > 0, 1)


def resolve_scale(truth: Tensor, scale: ArrayLike | None) -> Tensor:
    """Return the validated `scale`, or by default the scale of `truth`."""
    if scale is None:
        return compute_channel_scale(truth)
    divisors = read_tensor("scale", scale).to(truth).flatten()
    if len(divisors) not in (1, truth.shape[2]) or not (divisors.isfinite() & (divisors > 0)).all():
        raise ValueError(f"scale must be 1 or {truth.shape[2]} positive numbers, got {scale!s}")
    return divisors
