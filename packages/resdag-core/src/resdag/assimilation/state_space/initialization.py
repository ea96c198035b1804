"""Starting points of the training: latent states, features, and a one-step ridge regression."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from resdag._data.arrays import Array
from resdag.assimilation.state_space.filtering import (
    MIN_VARIANCE,
    Dataset,
    Parameters,
    compute_regressors,
)
from resdag.assimilation.state_space.optimizer import solve_ridge

_POOL_SIZE = 400
_POOL_SCALES = 0.15, 4.0
_SELECTION_SAMPLE_COUNT = 1500


def interpolate_gaps(values: Array) -> Array:
    """Fill the NaN of each column linearly."""
    time, is_valid = np.arange(len(values)), ~np.isnan(values)
    columns = zip(values.T, is_valid.T, strict=True)
    return np.column_stack(
        [np.interp(time, time[ok], x[ok]) if ok.any() else 0.0 * time for x, ok in columns]
    )


def estimate_noise_std(data: Dataset) -> Array:
    """Estimate each channel's white noise from its sixth differences, which a smooth signal lacks."""
    differences = np.abs(np.diff(interpolate_gaps(data.values), 6, axis=0))
    return np.asarray(np.median(differences, 0) / (0.6745 * math.comb(12, 6) ** 0.5))


def measure_correlation_time(data: Dataset) -> int:
    """Return the lag, up to 100, at which the autocorrelation has fallen by 0.2 from lag 1."""
    values, run_indices, distances = interpolate_gaps(data.values), data.is_start.cumsum(), []
    for lag in range(1, 101):
        if not (is_pair := run_indices[lag:] == run_indices[:-lag]).any():
            break
        distances.append(np.mean((values[lag:] - values[:-lag])[is_pair] ** 2) / 2)
        if distances[-1] > min(0.2 + distances[0], 0.4):
            break
    return max(1, len(distances))


def embed_latent_states(
    data: Dataset, latent_size: int, half_width: int, whitening: float
) -> Dataset:
    """Append the principal components of tapered windows, without their part in the sample itself.

    A `half_width` of 0 takes past samples instead, which suits a map. With `whitening` 1, all
    components have unit variance, and with 0 they keep their ratios.
    """
    values, width = interpolate_gaps(data.values), data.values.shape[1]
    half_width = max(half_width, -(-latent_size // width)) if half_width else 0
    before = half_width or -(-latent_size // width)
    length = before + half_width + 1
    padded = [
        np.pad(run, ((before, half_width), (0, 0)), "edge")
        for run in np.split(values, np.flatnonzero(data.is_start)[1:])
    ]
    windows = np.concatenate([sliding_window_view(run, length, 0) for run in padded])
    taper = np.hanning(length + 2)[1:-1] if half_width else 1
    windows = (windows * taper).reshape(len(values), -1)
    components = windows @ np.linalg.eigh(windows.T @ windows)[1][:, -width - latent_size :]
    components -= values @ np.linalg.lstsq(values, components)[0]
    left, singular_values, _ = np.linalg.svd(components, full_matrices=False)
    scales = (singular_values[:latent_size] / max(singular_values[0], 1e-300)) ** (1 - whitening)
    latent = left[:, :latent_size] * scales * len(values) ** 0.5
    latent[np.isnan(data.values).all(1)] = np.nan
    return data._replace(values=np.hstack([data.values, latent]))


def collect_transitions(data: Dataset) -> tuple[Array, Array, Array]:
    """Return states, their drivers and their increments. Gaps are left out unless they dominate."""
    is_complete, is_pair = ~np.isnan(data.values).any(1), ~data.is_start[1:]
    if (is_observed := is_pair & is_complete[1:] & is_complete[:-1]).sum() > is_pair.sum() / 5:
        is_pair = is_observed
    states = interpolate_gaps(data.values)
    return states[:-1][is_pair], data.drivers[:-1][is_pair], np.diff(states, axis=0)[is_pair]


def draw_features(input_size: int, count: int, scale: float, rng: np.random.Generator) -> Array:
    """Return dense random input weights, with a last row of biases."""
    weights = rng.normal(size=(input_size, count)) * scale * (3 / input_size) ** 0.5
    return np.vstack([weights, rng.uniform(-1, 1, count)])


def select_features(data: Dataset, count: int, rng: np.random.Generator) -> Array:
    """Select from a random pool, by orthogonal least squares, the features that fit the increments.

    The pool has sharp and sparse features too, which gradient steps would take long to reach.
    """
    transitions = collect_transitions(data)
    rows = rng.permutation(len(transitions[0]))[:_SELECTION_SAMPLE_COUNT]
    states, drivers, targets = (array[rows] for array in transitions)
    inputs = np.hstack([states, drivers])
    shape = inputs.shape[1], _POOL_SIZE
    is_connected = rng.random(shape).argsort(0) <= rng.integers(shape[0], size=_POOL_SIZE)
    weights = rng.normal(size=shape) * is_connected
    weights *= np.geomspace(*_POOL_SCALES, _POOL_SIZE) / (inputs @ weights).std(0).clip(0.1)
    centers = inputs[rng.integers(len(inputs), size=_POOL_SIZE)]
    pool = np.vstack([weights, rng.normal(0, 0.5, _POOL_SIZE) - (centers * weights.T).sum(1)])

    features, linear_terms = np.hsplit(compute_regressors(pool, states, drivers), [_POOL_SIZE])
    basis, alpha = np.linalg.qr(linear_terms)[0], 1e-8 * len(rows)
    features, targets = (x - basis @ (basis.T @ x) for x in (features, targets))
    norms, residuals = (features**2).sum(0) + alpha, (targets**2).sum(0) + alpha
    correlations, factor = features.T @ targets, np.zeros((count, _POOL_SIZE))
    selected: list[int] = []
    for row in factor:  # a Cholesky factorization that pivots on the reduction of the residuals
        gains = (correlations**2 / residuals).sum(1) / norms
        gains[selected] = -1
        selected.append(index := int(gains.argmax()))
        row[:] = (features[:, index] @ features - factor[:, index] @ factor) / norms[index] ** 0.5
        explained = correlations[index] / norms[index] ** 0.5
        correlations -= np.outer(row, explained)
        norms, residuals = (norms - row**2).clip(alpha), (residuals - explained**2).clip(alpha)
    return pool[:, selected]


def initialize_parameters(data: Dataset, input_weights: Array, alpha: float) -> Parameters:
    """Regress the increments of fully observed `data`. `alpha` is the penalty for each row."""
    states, drivers, increments = collect_transitions(data)
    regressors = compute_regressors(input_weights, states, drivers)
    output_weights = solve_ridge(regressors, increments, alpha * len(states))
    variance = ((increments - regressors @ output_weights.T) ** 2).mean(0) + 100 * MIN_VARIANCE
    limits = 1.5 * np.abs(interpolate_gaps(data.values)).max(0) + 1
    input_weights = np.ascontiguousarray(input_weights)
    return Parameters(input_weights, output_weights, variance / 100, variance / 2, limits)
