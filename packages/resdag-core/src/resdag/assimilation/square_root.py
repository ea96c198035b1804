"""A reduced-rank square-root Kalman filter and its smoother, for any `Propagator`.

The predicted state is `mean + coefficients @ factor`, with standard normal coefficients. The first
`rank` rows of the factor come from the previous step, and the others are the process noise. The
smoother works on the coefficients, so it inverts no covariance and stores no reservoir state.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from resdag._data.arrays import Array
from resdag.assimilation.propagation import Propagator


class Observations(NamedTuple):
    """A batch of series, and the statistics of each channel."""

    values: Array  # (batch, time, width), NaN where missing
    drivers: Array  # (batch, time, driver_width)
    is_washout: NDArray[np.bool_]  # (batch, time)
    mean: Array
    scale: Array


class NoiseVariances(NamedTuple):
    """One variance for each channel."""

    process: Array
    observation: Array


class FilterStep(NamedTuple):
    """The analysis of one sample. Each array has a leading batch axis."""

    prediction: Array
    sample_factor: Array  # the columns of the predicted factor that belong to the sample
    coefficient_mean: Array
    covariance_reduction: Array  # the coefficients' covariance is `I - reduction.mT @ reduction`
    transition: Array  # maps the coefficients to the first `rank` coefficients of the next step
    log_likelihood: Array
    mean: Array
    variance: Array


class SmootherStep(NamedTuple):
    """The moments of one sample and of its standardized process noise, given all samples."""

    mean: Array
    variance: Array
    noise_mean: Array
    noise_variance: Array


def _multiply_vectors(vectors: Array, matrices: Array) -> Array:
    return (vectors[:, None] @ matrices)[:, 0]


def iterate_filter(
    propagator: Propagator, data: Observations, noise: NoiseVariances, rank: int
) -> Iterator[tuple[FilterStep, Array]]:
    """Yield each step's analysis, and the mean of the whole state.

    Raises:
        FloatingPointError: If the state or its covariance is not finite.
    """
    batch_size, step_count, width = data.values.shape
    mean = np.tile(propagator.initial_state, (batch_size, 1))
    mean[:, :width] = data.mean
    factor, identity = np.zeros((batch_size, rank, mean.shape[1])), np.eye(rank + width)
    units = np.concatenate([data.scale, np.ones(mean.shape[1] - width)])
    observation_std, channels = np.sqrt(noise.observation), np.arange(width)
    for step in range(step_count):
        if step:
            mean, factor = propagator.propagate_state(mean, factor, data.drivers[:, step - 1])
        if not np.abs(mean / units).max() + np.abs(factor / units).max() < 1e100:
            raise FloatingPointError(f"the state or its covariance diverged at step {step}")
        sample = data.values[:, step]
        is_observed = ~np.isnan(sample)
        # The washout ignores the prediction: this is the limit of an infinite process variance.
        is_replaced = is_observed & data.is_washout[:, step, None]
        mean[:, :width] = np.where(is_replaced, sample, mean[:, :width])
        factor = np.pad(factor, ((0, 0), (0, width), (0, 0)))
        factor[..., :width] *= ~is_replaced[:, None]
        process_std = np.sqrt(noise.process) if step else data.scale
        factor[:, rank + channels, channels] = np.where(is_replaced, observation_std, process_std)

        is_used = is_observed & ~is_replaced
        prediction, sample_factor = mean[:, :width].copy(), factor[..., :width].copy()
        whitened = sample_factor * (is_used / observation_std)[:, None]
        left, singular_values, right = np.linalg.svd(whitened.mT, full_matrices=False)
        errors = np.where(is_used, sample - prediction, 0) / observation_std
        errors, contraction = _multiply_vectors(errors, left), 1 / np.hypot(1, singular_values)
        reduction = (singular_values * contraction)[..., None] * right
        coefficient_mean = _multiply_vectors(errors * contraction, reduction)
        log_normalizer = np.log(contraction) - is_used * np.log(math.tau * noise.observation) / 2
        log_likelihood = (log_normalizer - (errors * contraction) ** 2 / 2).sum(1)
        mean = mean + _multiply_vectors(coefficient_mean, factor)
        transform = identity + right.mT @ ((contraction - 1)[..., None] * right)
        factor = transform @ factor
        variance = (factor[..., :width] ** 2).sum(1)

        scaled = factor / units
        leading_directions = np.linalg.eigh(scaled @ scaled.mT)[1][..., : -rank - 1 : -1].mT
        factor, transition = leading_directions @ factor, leading_directions @ transform
        moments = coefficient_mean, reduction, transition, log_likelihood, mean[:, :width].copy()
        yield FilterStep(prediction, sample_factor, *moments, variance), mean


def run_smoother(steps: Sequence[FilterStep]) -> SmootherStep:
    """Return the smoothed moments of all steps, with the shape `(batch, time, width)`."""
    batch_size, rank, _ = steps[0].transition.shape
    mean, reduction = np.zeros((batch_size, rank)), np.zeros((batch_size, rank, rank))
    results = []
    for step in reversed(steps):
        transition, factor = step.transition, step.sample_factor
        mean = step.coefficient_mean + _multiply_vectors(mean[:, :rank], transition)
        future_reduction = transition.mT @ reduction[:, :rank, :rank] @ transition
        reduction = step.covariance_reduction.mT @ step.covariance_reduction + future_reduction
        variance = np.maximum(step.variance - (factor * (future_reduction @ factor)).sum(1), 0)
        sample_mean = step.prediction + _multiply_vectors(mean, factor)
        noise_variance = 1 - reduction.diagonal(0, 1, 2)[:, rank:]
        results.append((sample_mean, variance, mean[:, rank:].copy(), noise_variance))
    return SmootherStep(*(np.stack(arrays[::-1], 1) for arrays in zip(*results, strict=True)))
