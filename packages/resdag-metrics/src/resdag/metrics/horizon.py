"""The valid prediction time: how long a forecast's error stays below a threshold."""

from typing import Literal, TypedDict, Unpack, overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from resdag._checks import validate_positive
from resdag.metrics._sampling import check_sampling_interval
from resdag.metrics._scales import resolve_scale
from resdag.metrics._series import read_pair, read_series
from resdag.metrics.units import get_default_dt, get_tabulated_exponent


class ValidTimeOptions(TypedDict, total=False):
    """The keyword arguments of `valid_prediction_time` that do not affect its return type."""

    threshold: float
    metric: str
    units: str
    dt: float | None
    lambda_max: float | None
    dataset: str | None
    tau: float | None
    scale: ArrayLike | None


def compute_error_curves(
    pred: ArrayLike, truth: ArrayLike, scale: ArrayLike | None = None
) -> Tensor:
    """Return `(batch, time)` normalised errors, infinite from a member's first non-finite step."""
    pred, truth = read_pair(pred, truth, "batch size")
    pred, truth = pred[:, : truth.shape[1]], truth[:, : pred.shape[1]]
    errors: Tensor = ((pred - truth) / resolve_scale(truth, scale)).square().mean(2).sqrt()
    return errors.masked_fill((~pred.isfinite()).any(2).cummax(1).values, torch.inf)


@overload
def valid_prediction_time(
    pred: ArrayLike,
    truth: ArrayLike,
    *,
    per_member: Literal[False] = False,
    **options: Unpack[ValidTimeOptions],
) -> float: ...
@overload
def valid_prediction_time(
    pred: ArrayLike,
    truth: ArrayLike,
    *,
    per_member: Literal[True],
    **options: Unpack[ValidTimeOptions],
) -> NDArray[np.float64]: ...
@overload
def valid_prediction_time(
    pred: ArrayLike, truth: ArrayLike, *, per_member: bool, **options: Unpack[ValidTimeOptions]
) -> float | NDArray[np.float64]: ...
def valid_prediction_time(
    pred: ArrayLike,
    truth: ArrayLike,
    *,
    threshold: float = 0.3,
    metric: str = "nrmse",
    units: str = "steps",
    dt: float | None = None,
    lambda_max: float | None = None,
    dataset: str | None = None,
    tau: float | None = None,
    scale: ArrayLike | None = None,
    per_member: bool = False,
) -> float | NDArray[np.float64]:
    """Count the leading steps whose normalised error is strictly below `threshold`.

    The error of a step is the root mean square over channels, then the median over the batch. A
    non-finite prediction is an infinite error for its batch member, from that step on.

    Args:
        pred: Forecast of shape `(time,)`, `(time, features)` or `(batch, time, features)`.
        truth: Observed values of the same batch size and width. If the lengths differ, the common
            prefix is compared.
        threshold: Exclusive upper bound on the error of a valid step.
        metric: Must be `"nrmse"`.
        units: `"steps"`, or `"lyapunov"`, which requires `dt` and `lambda_max`, or `dataset`.
        dt: Sampling interval.
        lambda_max: Largest Lyapunov exponent, per unit of time.
        dataset: Name of a generator in `resdag.datasets`, from which an omitted `dt` or
            `lambda_max` is looked up.
        tau: Delay of the `"mackey_glass"` dataset.
        scale: Divisor of the errors, one value or one per channel. Defaults to each channel's
            standard deviation in `truth`, or the magnitude of a constant channel, or 1 if that
            is zero.
        per_member: If True, skip the median and score each batch member.

    Returns:
        The valid time in `units`: a float, or a `(batch,)` array if `per_member`.

    Raises:
        ValueError: If the batch sizes or widths differ, `truth` is not finite, an option is
            invalid, the conversion to Lyapunov times lacks `dt` or `lambda_max`, or `truth` is
            clearly not sampled at the `dt` that was looked up.

    Example:
        >>> truth = np.array([1.0, -1.0, 1.0, -1.0])
        >>> resdag.metrics.valid_prediction_time(truth + [0, 0.1, 0.5, 0], truth)
        2.0
    """
    if metric != "nrmse":
        raise ValueError(f"metric must be 'nrmse', got {metric!r}")
    if units not in ("steps", "lyapunov"):
        raise ValueError(f"units must be 'steps' or 'lyapunov', got {units!r}")
    validate_positive("threshold", threshold)
    dt = None if dt is None else validate_positive("dt", dt)
    lambda_max = None if lambda_max is None else validate_positive("lambda_max", lambda_max)
    errors = compute_error_curves(pred, truth, scale).cpu().numpy()
    errors = errors if per_member else np.median(errors, axis=0)
    valid_times = np.cumprod(errors < threshold, axis=-1).sum(-1, dtype=np.float64)
    if units == "lyapunov":
        try:
            if dataset is not None and dt is None:
                dt = get_default_dt(dataset)
                check_sampling_interval(read_series("truth", truth), dataset, dt)
            if dataset is not None and lambda_max is None:
                lambda_max = get_tabulated_exponent(dataset, tau)
        except KeyError as error:
            raise ValueError(f"{error.args[0]}. Pass dt and lambda_max.") from None
        if dt is None or lambda_max is None:
            raise ValueError(
                "units='lyapunov' needs dt and lambda_max, or dataset; "
                f"got dt={dt} and lambda_max={lambda_max}"
            )
        valid_times = valid_times * dt * lambda_max
    return valid_times if per_member else float(valid_times)
