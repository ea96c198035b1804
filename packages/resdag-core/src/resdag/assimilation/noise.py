"""Maximum-likelihood estimation of the noise variances."""

import numpy as np

from resdag._data.arrays import Array
from resdag.assimilation.propagation import Propagator
from resdag.assimilation.square_root import (
    NoiseVariances,
    Observations,
    iterate_filter,
    run_smoother,
)

_MAX_SAMPLE_COUNT = 500  # determines a standard deviation to about 3%
_MAX_ITERATIONS = 30
_LIKELIHOOD_TOLERANCE = 0.2
_MAX_FAILED_ITERATIONS = 3
_MIN_RELATIVE_VARIANCE = 1e-12


def compute_variance_ratio(squared_errors: Array, expected_squared_errors: Array) -> Array:
    """Return the factor of MacKay's fixed-point update, limited to a factor of 10.

    It has the fixed points of expectation-maximization, but converges much faster near zero.
    """
    is_informative = expected_squared_errors > 0
    ratio = squared_errors / np.where(is_informative, expected_squared_errors, 1)
    return np.where(is_informative, ratio.clip(0.1, 10), 1)


def _select_first_samples(data: Observations) -> Observations:
    """Return the first batch members and steps that have enough observations of each channel."""
    is_scored = ~np.isnan(data.values) & ~data.is_washout[..., None]
    required_counts = np.minimum(is_scored.sum((0, 1)), _MAX_SAMPLE_COUNT)
    batch_size = 1 + (is_scored.sum(1).cumsum(0) >= required_counts).all(1).argmax()
    step_count = 1 + (is_scored[:batch_size].sum(0).cumsum(0) >= required_counts).all(1).argmax()
    rows = slice(batch_size), slice(step_count)
    return Observations(data.values[rows], data.drivers[rows], data.is_washout[rows], *data[3:])


def estimate_noise(
    propagator: Propagator,
    data: Observations,
    process_variance: Array | None,
    observation_variance: Array | None,
    rank: int,
) -> NoiseVariances:
    """Estimate the variances that are None, from the first samples after the washout."""
    if process_variance is not None and observation_variance is not None:
        return NoiseVariances(process_variance, observation_variance)
    data, data_variance = _select_first_samples(data), data.scale**2
    is_scored = ~data.is_washout[..., None]
    is_observed = is_scored & ~np.isnan(data.values)
    if not is_observed.any():
        raise ValueError(
            "series must have an observed value after the washout to estimate the noise, got none. "
            "Pass process_variance and observation_variance."
        )
    best = noise = NoiseVariances(
        1e-4 * data_variance if process_variance is None else process_variance,
        1e-2 * data_variance if observation_variance is None else observation_variance,
    )
    best_likelihood, min_variance = -np.inf, _MIN_RELATIVE_VARIANCE * data_variance
    failure_count, is_present = 0, is_observed.any((0, 1))
    for iteration in range(_MAX_ITERATIONS):
        try:
            steps = [step for step, _ in iterate_filter(propagator, data, noise, rank)]
        except FloatingPointError:
            if not iteration:
                raise
            break
        likelihood = np.sum([step.log_likelihood for step in steps])
        if (improvement := likelihood - best_likelihood) > 0:
            best, best_likelihood = noise, likelihood
        failure_count += int(improvement < 0)  # the update is not monotone for a nonlinear model
        if abs(improvement) < _LIKELIHOOD_TOLERANCE or failure_count == _MAX_FAILED_ITERATIONS:
            break
        smoothed, (process, observation) = run_smoother(steps), noise
        if process_variance is None:
            terms = smoothed.noise_mean**2, 1 - smoothed.noise_variance
            ratio = compute_variance_ratio(*(x.sum((0, 1), where=is_scored) for x in terms))
            # The data hardly determine the process noise of an absent channel.
            ratio[~is_present] = np.exp(np.log(ratio[is_present]).mean())
            process = np.maximum(process * ratio, min_variance)
        if observation_variance is None:
            terms = (data.values - smoothed.mean) ** 2, observation - smoothed.variance
            ratio = compute_variance_ratio(*(x.sum((0, 1), where=is_observed) for x in terms))
            observation = np.maximum(observation * ratio, min_variance)
        noise = NoiseVariances(process, observation)
    return best
