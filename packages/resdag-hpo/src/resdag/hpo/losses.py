"""Forecast losses of the form `(y_true, y_pred) -> float`. Lower is better."""

from typing import Unpack

from numpy.typing import ArrayLike

from resdag._checks import validate_positive
from resdag.metrics import valid_prediction_time
from resdag.metrics.horizon import ValidTimeOptions, compute_error_curves

__all__ = ["forecast_horizon", "smooth_horizon"]


def forecast_horizon(
    y_true: ArrayLike, y_pred: ArrayLike, **options: Unpack[ValidTimeOptions]
) -> float:
    """Compute the negative valid prediction time.

    Args:
        y_true: Observed values of shape `(batch, time, features)`.
        y_pred: Forecast of the same batch size and width.
        **options: Keyword arguments of `resdag.metrics.valid_prediction_time`.

    Returns:
        `-valid_prediction_time(y_pred, y_true, **options)`.

    Raises:
        ValueError: If `valid_prediction_time` rejects the data or an option.

    Example:
        >>> y_true = np.array([1.0, -1.0, 1.0, -1.0])
        >>> resdag.hpo.losses.forecast_horizon(y_true, y_true + [0, 0.1, 0.5, 0])
        -2.0
    """
    return -valid_prediction_time(y_pred, y_true, **options)


def smooth_horizon(
    y_true: ArrayLike, y_pred: ArrayLike, *, threshold: float = 0.3, scale: ArrayLike | None = None
) -> float:
    """Compute the negative of a soft count of valid steps.

    Each step contributes `1 / (1 + (e / threshold)^2)`, where `e` is the running maximum of the
    normalised error. Unlike `forecast_horizon`, this also ranks forecasts that all stay below the
    threshold, or that all start above it.

    Args:
        y_true: Observed values of shape `(batch, time, features)`.
        y_pred: Forecast of the same batch size and width.
        threshold: The error at which a step contributes 0.5.
        scale: Divisor of the errors, one value or one per channel. The default is that of
            `valid_prediction_time`.

    Returns:
        The negative count, averaged over the batch.

    Raises:
        ValueError: If the batch sizes or widths differ, `y_true` is not finite, or `threshold` or
            `scale` is not positive.

    Example:
        >>> y_true = np.array([1.0, -1.0, 1.0, -1.0])
        >>> resdag.hpo.losses.smooth_horizon(y_true, y_true + [0, 0, 0.5, 0], threshold=0.5)
        -3.0
    """
    running_max = compute_error_curves(y_pred, y_true, scale).cummax(1).values
    relative_errors = running_max / validate_positive("threshold", threshold)
    return -float((1 + relative_errors.square()).reciprocal().sum(1).mean())
