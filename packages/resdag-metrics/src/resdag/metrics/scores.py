"""Pointwise errors of a forecast. A non-finite prediction is an infinite error."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from resdag._checks import check_finite, validate_integer
from resdag._data.columns import is_table
from resdag.metrics._scales import compute_channel_scale, compute_rounding_error, resolve_scale
from resdag.metrics._series import read_pair, read_series

# Exactly periodic data keep a seasonal difference of this size, from rounding of their phase.
_PERIODIC_TOLERANCE = 1e-9


def _compute_absolute_errors(pred: ArrayLike, truth: ArrayLike) -> tuple[Tensor, Tensor]:
    """Return the absolute errors, and `truth` as a tensor."""
    pred, truth = read_pair(pred, truth, "batch size", "length")
    return (pred - truth).abs().nan_to_num(torch.inf, torch.inf), truth


def mae(pred: ArrayLike, truth: ArrayLike) -> float:
    """Compute the mean absolute error.

    Args:
        pred: Forecast of shape `(time,)`, `(time, features)` or `(batch, time, features)`.
        truth: Observed values of the same shape.

    Returns:
        The error in the units of the data, or infinity if `pred` is not finite.

    Raises:
        ValueError: If the shapes differ, or `truth` is not finite.

    Example:
        >>> resdag.metrics.mae([1, 7], [0, 0])
        4.0
    """
    return float(_compute_absolute_errors(pred, truth)[0].mean())


def rmse(pred: ArrayLike, truth: ArrayLike) -> float:
    """Compute the root mean square error.

    Args:
        pred: Forecast of shape `(time,)`, `(time, features)` or `(batch, time, features)`.
        truth: Observed values of the same shape.

    Returns:
        The error in the units of the data, or infinity if `pred` is not finite.

    Raises:
        ValueError: If the shapes differ, or `truth` is not finite.

    Example:
        >>> resdag.metrics.rmse([1, 7], [0, 0])
        5.0
    """
    return nrmse(pred, truth, scale=1)


def nrmse(pred: ArrayLike, truth: ArrayLike, *, scale: ArrayLike | None = None) -> float:
    """Compute the root mean square error after dividing each channel by `scale`.

    Args:
        pred: Forecast of shape `(time,)`, `(time, features)` or `(batch, time, features)`.
        truth: Observed values of the same shape.
        scale: One divisor, or one per channel. Defaults to each channel's standard deviation in
            `truth`, or the magnitude of a constant channel, or 1 if that is zero.

    Returns:
        The normalised error, or infinity if `pred` is not finite.

    Raises:
        ValueError: If the shapes differ, `truth` is not finite, or `scale` is not positive or has
            the wrong length.

    Example:
        >>> resdag.metrics.nrmse([1, 5], [0, 4])
        0.5
    """
    errors, truth = _compute_absolute_errors(pred, truth)
    errors = errors / resolve_scale(truth, scale)
    if (largest := float(errors.max())) in (0, torch.inf):
        return largest
    return largest * float((errors / largest).square().mean().sqrt())  # cannot overflow


def mase(pred: ArrayLike, truth: ArrayLike, history: ArrayLike, *, season: int = 1) -> float:
    """Compute the mean absolute scaled error.

    Each channel's MAE is divided by the MAE of the seasonal naive forecast on `history`. If that
    forecast is exact, the divisor is the channel's standard deviation in `history`, or its
    magnitude if it is constant.

    Args:
        pred: Forecast of shape `(time,)`, `(time, features)` or `(batch, time, features)`.
        truth: Observed values of the same shape.
        history: Earlier observations of the same width, which may have gaps.
        season: The naive forecast repeats the value from `season` steps earlier.

    Returns:
        The mean over channels, or infinity if `pred` is not finite.

    Raises:
        ValueError: If the shapes are incompatible, `truth` is not finite, or `history` contains
            infinity or has no two samples that are `season` steps apart.

    Example:
        >>> resdag.metrics.mase([7, 9], [6, 8], history=[0, 2, 4])
        0.5
    """
    history = read_series("history", history, like=truth if is_table(truth) else pred)
    errors, truth = _compute_absolute_errors(pred, truth)
    history = history.to(truth)
    if history.shape[1] <= validate_integer("season", season) or history.shape[2] != truth.shape[2]:
        raise ValueError(
            f"history must have more than season={season} steps of {truth.shape[2]} features, "
            f"got shape {tuple(history.shape)}"
        )
    check_finite("history, outside its gaps,", history.nan_to_num(0, torch.inf, -torch.inf))
    naive_mae = (history[:, season:] - history[:, :-season]).abs().nanmean((0, 1))
    if naive_mae.isnan().any():
        raise ValueError(f"history must have two samples that are season={season} steps apart")
    scale = compute_channel_scale(history, truth)
    is_exact = naive_mae <= compute_rounding_error(history).maximum(_PERIODIC_TOLERANCE * scale)
    return float((errors / scale.where(is_exact, naive_mae)).mean())


def smape(pred: ArrayLike, truth: ArrayLike) -> float:
    """Compute the symmetric mean absolute percentage error.

    Args:
        pred: Forecast of shape `(time,)`, `(time, features)` or `(batch, time, features)`.
        truth: Observed values of the same shape.

    Returns:
        The mean of `200 |pred - truth| / (|pred| + |truth|)`, a percentage from 0 to 200. A
        non-finite prediction contributes 200.

    Raises:
        ValueError: If the shapes differ, or `truth` is not finite.

    Example:
        >>> resdag.metrics.smape([1, 2], [3, 2])
        50.0
    """
    pred, truth = read_pair(pred, truth, "batch size", "length")
    ratios = ((pred - truth).abs() / (pred.abs() + truth.abs())).nan_to_num(1)
    return 200 * float(ratios.where(pred != truth, 0).mean())


def r2(pred: ArrayLike, truth: ArrayLike) -> float:
    """Compute the fraction of the variance of `truth` that is explained, averaged over channels.

    Args:
        pred: Forecast of shape `(time,)`, `(time, features)` or `(batch, time, features)`.
        truth: Observed values of the same shape.

    Returns:
        `1 - NRMSE²`, or negative infinity if `pred` is not finite.

    Raises:
        ValueError: If the shapes differ, or `truth` is not finite.

    Example:
        >>> resdag.metrics.r2([1, 5], [0, 4])
        0.75
    """
    error = nrmse(pred, truth)
    return 1 - error * error
