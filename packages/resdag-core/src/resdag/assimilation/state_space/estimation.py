"""`filter_series` and `smooth_series` for a model that contains its own Kalman filter."""

import numpy as np

from resdag._data.arrays import Array
from resdag.assimilation.square_root import NoiseVariances
from resdag.assimilation.state_space.cell import StateSpaceCell
from resdag.assimilation.state_space.filtering import (
    MIN_VARIANCE,
    Dataset,
    FilterRecord,
    Parameters,
    run_filter,
    run_smoother,
)

_NOISE_ITERATIONS = 25
_NOISE_ROW_COUNT = 2000


def _estimate_observation_variance(parameters: Parameters, data: Dataset) -> Parameters:
    """Return the most likely of the fitted variance and of the iterates from a large one."""
    data = data.select_rows(_NOISE_ROW_COUNT)
    best, best_loss = parameters, run_filter(parameters, data).compute_loss()
    # One estimate for each channel must gain more than chance does.
    best_loss -= 4 * data.values.shape[1]
    variance = np.maximum(parameters.observation_variance, 0.1)
    for _ in range(_NOISE_ITERATIONS):
        trial = parameters._replace(observation_variance=variance)
        record = run_filter(trial, data)
        if (loss := record.compute_loss()) < best_loss:
            best, best_loss = trial, loss
        variance = (variance * run_smoother(record, data).observation_ratio).clip(MIN_VARIANCE)
    return best


def _compute_filtered_moments(record: FilterRecord) -> tuple[Array, Array]:
    is_observed = ~np.isnan(record.innovations)[..., None]
    gains, innovations = np.where(is_observed, record.gains, 0), np.nan_to_num(record.innovations)
    means = record.means + np.einsum("ti,tij->tj", innovations, gains)
    reductions = np.einsum("ti,tij->tj", record.innovation_variances, gains**2)
    return means, (record.covariances.diagonal(0, 1, 2) - reductions).clip(0)


def estimate_states(
    cell: StateSpaceCell,
    values: Array,
    drivers: Array,
    process_variance: Array | None,
    observation_variance: Array | None,
    is_smoothed: bool,
) -> tuple[Array, Array, Array, NoiseVariances, Array]:
    """Return the mean, variance, log-likelihood, noise variances and the cell's final state.

    The last sample has no effect on a forecast from that state: its filtered mean equals the stored
    prediction, which the cell does not count as an observation.
    """
    (parameters, scaling), (batch_size, _, width) = cell.get_arrays(), values.shape
    data = scaling.standardize(Dataset.from_runs(values, drivers))
    center, scale = scaling.center[:width], scaling.scale[:width]
    if process_variance is not None:
        parameters.process_variance[:width] = process_variance / scale**2
    if observation_variance is None:
        parameters = _estimate_observation_variance(parameters, data)
    else:
        parameters.observation_variance[:] = observation_variance / scale**2
    record = run_filter(parameters, data)
    moments = _compute_filtered_moments(record)
    last_rows = slice(values.shape[1] - 1, None, values.shape[1])
    final_means = moments[0][last_rows]
    gains = np.where(np.isnan(record.innovations[last_rows, :, None]), 0, record.gains[last_rows])
    reductions = gains.mT @ (record.innovation_variances[last_rows, :, None] * gains)
    final_covariances = (record.covariances[last_rows] - reductions).reshape(batch_size, -1)
    moments = run_smoother(record, data)[:2] if is_smoothed else moments
    mean, variance = (x[:, :width].reshape(values.shape) for x in moments)
    mean = mean * scale + center
    state = np.hstack([final_means, final_covariances, np.zeros((batch_size, 1)), mean[:, -1]])

    variances = record.innovation_variances
    terms = record.innovations**2 / variances + np.log(2 * np.pi * variances) + 2 * np.log(scale)
    log_likelihood = -np.nansum(terms.reshape(batch_size, -1), 1) / 2
    noise = NoiseVariances(
        parameters.process_variance[:width] * scale**2, parameters.observation_variance * scale**2
    )
    return mean, variance * scale**2, log_likelihood, noise, state
