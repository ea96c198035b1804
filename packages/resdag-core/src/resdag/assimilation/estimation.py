"""Filtering and smoothing with any model that can forecast."""

from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from resdag._checks import check_dtype_and_device, convert_to_tuple, validate_integer
from resdag._data.arrays import Array
from resdag._memory import require_memory
from resdag.assimilation.noise import estimate_noise
from resdag.assimilation.observations import compute_channel_statistics, read_observations
from resdag.assimilation.propagation import EnsemblePropagator, Propagator, TangentPropagator
from resdag.assimilation.square_root import (
    NoiseVariances,
    Observations,
    iterate_filter,
    run_smoother,
)
from resdag.assimilation.state_space.cell import StateSpaceCell
from resdag.assimilation.state_space.estimation import estimate_states
from resdag.core import ESNModel
from resdag.core.model import Inputs
from resdag.core.rollout import warn_if_unfitted

type Method = Literal["extended", "ensemble"]
type Variance = Tensor | ArrayLike | None

_PROPAGATORS: dict[str, type[Propagator]] = {
    "extended": TangentPropagator,
    "ensemble": EnsemblePropagator,
}
_EXTRA_RANK = 20
_MAX_DEFAULT_WASHOUT = 100


class StateEstimate(NamedTuple):
    """The result of `filter_series` or `smooth_series`.

    Attributes:
        mean: The estimate of the noise-free series, of shape `(batch, time, features)`.
        variance: The variance of `mean`, of the same shape. It excludes the observation noise.
        log_likelihood: The float64 log density of each batch member's observations after the
            washout, given those in it.
        process_variance: The given or estimated variance of the model's one-step error, by channel.
        observation_variance: The given or estimated variance of the observation noise, by channel.
        states: The reservoir states that have consumed all but the last sample. To forecast, pass
            them to `set_reservoir_states`, and call `forecast(mean[:, -1:], reset=False)`.
    """

    mean: Tensor
    variance: Tensor
    log_likelihood: Tensor
    process_variance: Tensor
    observation_variance: Tensor
    states: dict[str, Tensor]


def filter_series(
    model: ESNModel,
    series: Tensor,
    drivers: Inputs | None = None,
    *,
    method: Method = "extended",
    process_variance: Variance = None,
    observation_variance: Variance = None,
    rank: int | None = None,
    washout: int | None = None,
) -> StateEstimate:
    """Estimate each sample from the observations up to it, with a Kalman filter.

    The next sample is the model's first output plus process noise, and an observation is a sample
    plus observation noise. The model's stored states are neither read nor changed. A model from
    `fit_state_space` runs its own extended filter, which needs no `method`, `rank` or `washout`, and
    whose default `process_variance` is the fitted one.

    Args:
        model: A fitted model whose first output predicts the next sample of its first input.
        series: Observations of shape `(batch, time, features)`, with NaN for any missing value.
        drivers: The driver, or a tuple of drivers, for every step of `series`, as in training.
        method: "extended" propagates the covariance with the model's derivative, and "ensemble"
            with `rank + 1` runs, which need no derivative. Both are deterministic.
        process_variance: The variance of the model's one-step error, as a number or one for each
            channel. None estimates it by maximum likelihood, on the first 500 observations.
        observation_variance: The positive variance of the observation noise, in the same form.
        rank: The number of principal directions of the covariance that each step keeps. None means
            20 more than `features`. From the size of the whole state on, nothing is truncated.
        washout: The number of initial observed steps, at least 1, that replace the prediction
            instead of correcting it, while the reservoirs synchronize. None means a tenth of the
            observed steps, up to 100.

    Returns:
        A `StateEstimate`. Rows of NaN at the end of `series` give a forecast and its variance.

    Raises:
        ValueError: If a shape, dtype or option is invalid, a value is infinite, a driver is NaN, a
            batch member has no observation, the model cannot forecast, or the filter diverges.
        MemoryError: If the covariance or the result would not fit in the available memory.

    Example:
        >>> x = resdag.reservoir_input(1)
        >>> random_walk = resdag.ESNModel(x, x * 1.0)
        >>> series = torch.tensor([[[1.0], [3.0], [torch.nan]]])
        >>> estimate = resdag.assimilation.filter_series(
        ...     random_walk, series, process_variance=0, observation_variance=1
        ... )
        >>> estimate.mean.flatten(), estimate.variance.flatten()
        (tensor([1., 2., 2.]), tensor([1.0000, 0.5000, 0.5000]))
    """
    options = method, process_variance, observation_variance, rank, washout
    return _estimate_series(model, series, drivers, *options, is_smoothed=False)


def smooth_series(
    model: ESNModel,
    series: Tensor,
    drivers: Inputs | None = None,
    *,
    method: Method = "extended",
    process_variance: Variance = None,
    observation_variance: Variance = None,
    rank: int | None = None,
    washout: int | None = None,
) -> StateEstimate:
    """Estimate each sample from all observations, with a fixed-interval Kalman smoother.

    Args:
        model: As in `filter_series`.
        series: Observations of shape `(batch, time, features)`, with NaN for any missing value.
        drivers: As in `filter_series`.
        method: As in `filter_series`.
        process_variance: As in `filter_series`.
        observation_variance: As in `filter_series`.
        rank: As in `filter_series`. The smoother stores about `rank ** 2` numbers for each sample.
        washout: As in `filter_series`.

    Returns:
        A `StateEstimate`, which differs from the filter's only in `mean` and `variance`.

    Raises:
        ValueError: As in `filter_series`.
        MemoryError: As in `filter_series`.

    Example:
        >>> x = resdag.reservoir_input(1)
        >>> random_walk = resdag.ESNModel(x, x * 1.0)
        >>> series = torch.tensor([[[1.0], [torch.nan], [3.0]]])
        >>> resdag.assimilation.smooth_series(
        ...     random_walk, series, process_variance=1, observation_variance=1
        ... ).mean.flatten().tolist()
        [1.5, 2.0, 2.5]
    """
    options = method, process_variance, observation_variance, rank, washout
    return _estimate_series(model, series, drivers, *options, is_smoothed=True)


def _validate_variance(name: str, value: Variance, width: int, allow_zero: bool) -> Array | None:
    if value is None:
        return None
    array = np.array(value.numpy(force=True) if isinstance(value, Tensor) else value, np.float64)
    is_in_range = np.isfinite(array) & (array >= 0 if allow_zero else array > 0)
    if array.shape not in ((), (width,)) or not is_in_range.all():
        raise ValueError(
            f"{name} must be one or {width} {'non-negative' if allow_zero else 'positive'} finite "
            f"numbers, got {value!r}"
        )
    return np.full(width, array)


def mark_washout(values: Array, drivers: Array, washout: int | None) -> Observations:
    """Return the data with the first `washout` observed steps of each batch member marked."""
    is_observed = ~np.isnan(values).all(2)
    lengths = np.clip(is_observed.sum(1, keepdims=True) // 10, 1, _MAX_DEFAULT_WASHOUT)
    if washout is not None:
        lengths[:] = min(validate_integer("washout", washout), values.shape[1])
    is_washout = is_observed.cumsum(1) - is_observed < lengths
    return Observations(values, drivers, is_washout, *compute_channel_statistics(values))


@torch.no_grad()
def _estimate_series(
    model: ESNModel,
    series: Tensor,
    drivers: Inputs | None,
    method: Method,
    process_variance: Variance,
    observation_variance: Variance,
    rank: int | None,
    washout: int | None,
    is_smoothed: bool,
) -> StateEstimate:
    context = "smooth_series" if is_smoothed else "filter_series"
    if not isinstance(model, ESNModel):
        raise TypeError(f"model must be an ESNModel, got {type(model).__name__}")
    if method not in _PROPAGATORS:
        raise ValueError(f"method must be one of {list(_PROPAGATORS)}, got {method!r}")
    inputs = [series, *convert_to_tuple(drivers)]
    data = mark_washout(*read_observations(context, inputs, model.input_widths), washout)
    _, step_count, width = series.shape
    process = _validate_variance("process_variance", process_variance, width, True)
    observation = _validate_variance("observation_variance", observation_variance, width, False)
    rank = width + _EXTRA_RANK if rank is None else validate_integer("rank", rank)
    model.check_closed_loop()
    frames = model.create_zero_inputs()
    check_dtype_and_device(f"{context}: series", series, frames[0])
    plan = model.system.with_evaluation_mode().get_plan(frames)
    plan.require_single_steps(frames, step_count)
    warn_if_unfitted(plan.modules)

    name, layer = next(iter(model.reservoirs().items()), ("", None))
    if (
        layer is not None
        and isinstance(layer.cell, StateSpaceCell)
        and len(model.graph.nodes) == len(inputs) + 1
    ):
        *arrays, noise, state = estimate_states(
            layer.cell, *data[:2], process, observation, is_smoothed
        )
        states = {name: torch.from_numpy(state).to(series)}
    else:
        propagator = _PROPAGATORS[method](model)
        try:
            *arrays, noise, state = run_square_root_filter(
                propagator, data, process, observation, rank, is_smoothed
            )
        except FloatingPointError as error:
            raise ValueError(
                f"{context} with method={method!r}: {error}. The model must be stable near the data: "
                "fit it with a larger alpha, or with noise on its inputs."
            ) from None
        states = propagator.split_states(state)
    mean, variance, *variances = (torch.from_numpy(x).to(series) for x in (*arrays[:2], *noise))
    log_likelihood = torch.from_numpy(arrays[2]).to(series.device)
    return StateEstimate(mean, variance, log_likelihood, variances[0], variances[1], states)


def run_square_root_filter(
    propagator: Propagator,
    data: Observations,
    process_variance: Array | None,
    observation_variance: Array | None,
    rank: int,
    is_smoothed: bool,
) -> tuple[Array, Array, Array, NoiseVariances, Array]:
    """Return the mean, variance, log-likelihood, noise variances and the final state."""
    batch_size, step_count, width = shape = data.values.shape
    rank = min(rank, state_size := len(propagator.initial_state))
    is_stored = is_smoothed or process_variance is None or observation_variance is None
    step_size = 3 * width + is_stored * ((rank + width) * (rank + 2 * width) + 200)
    stored_steps = step_count if is_smoothed else min(step_count, 600)
    require_memory(
        f"A Kalman filter with rank={rank} on a series of shape {shape}",
        8 * batch_size * (stored_steps * step_size + 8 * (rank + width) * state_size),
    )
    mean, variance = np.empty((2, *shape))
    log_likelihood, steps = np.zeros(batch_size), []
    noise = estimate_noise(propagator, data, process_variance, observation_variance, rank)
    for index, (step, state) in enumerate(iterate_filter(propagator, data, noise, rank)):  # noqa: B007
        mean[:, index], variance[:, index] = step.mean, step.variance
        log_likelihood += step.log_likelihood
        if is_smoothed:
            steps.append(step)
    if is_smoothed:
        mean, variance = run_smoother(steps)[:2]
    return mean, variance, log_likelihood, noise, state
