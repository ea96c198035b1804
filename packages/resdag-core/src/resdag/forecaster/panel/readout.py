"""The pooled readout: a ridge regression with the Huber loss, from sums over partitions.

The Gram matrix bounds the curvature of the Huber loss. It is therefore accumulated and factorized
once, and each iteration needs only the gradient, in which every lead can have its own missing
targets.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from resdag._data.arrays import Array
from resdag._data.origins import Indices
from resdag.forecaster.panel.partitions import Partitions
from resdag.layers.readouts.statistics import Statistics

_ITERATION_COUNT = 4
_RELAXATION = 1.8  # any step length below 2 reduces the loss
_MAX_TARGET = 100.0  # in units of a series' scale
_ALPHAS = (3.0, 30.0, 300.0)
_DEFAULT_GAIN = 0.65  # relations change over time, so part of the correction generalizes best
_GAINS = (0.0, 0.35, 1.0)
_MIN_IMPROVEMENT = 0.035
_MIN_ROW_COUNT = 8


class Rows(NamedTuple):
    """Training rows of one group of series. Targets are the baseline's errors, or NaN."""

    features: Tensor
    targets: Tensor  # (rows, leads)
    early_targets: Tensor  # NaN in the validation period
    spreads: Tensor  # the baseline's expected errors
    series_ranks: Indices
    is_validation: bool  # True if the origins are in the validation period


class Readout(NamedTuple):
    """A fitted readout, and its validation errors."""

    weights: Array | None  # (features, leads), including the gain; None without enough rows
    alpha: float
    gain: float
    residuals: Array  # (origins, leads), in units of the spread
    series_count: int  # with a validation origin
    error: float
    baseline_error: float


def _select_blocks(blocks: Sequence[Rows], is_final: bool) -> list[tuple[Tensor, Tensor]]:
    if is_final:
        return [(rows.features, rows.targets) for rows in blocks]
    return [(rows.features, rows.early_targets) for rows in blocks if not rows.is_validation]


def _sum_magnitudes(blocks: Sequence[Rows], lead_count: int) -> Tensor:
    sums = torch.zeros(2, lead_count, dtype=torch.float64)
    for rows in blocks:
        magnitudes = rows.targets.abs().clamp(max=_MAX_TARGET)
        sums += torch.stack([magnitudes.nansum(0), (~magnitudes.isnan()).sum(0)])
    return sums


def _accumulate_statistics(
    blocks: Sequence[Rows], is_validation: bool, feature_count: int, limits: Tensor
) -> Statistics:
    statistics = Statistics(feature_count, min(_ALPHAS))
    for rows in blocks:
        if rows.is_validation == is_validation:
            targets = rows.targets if is_validation else rows.early_targets
            statistics.add(rows.features, targets.nan_to_num().clamp(-limits, limits))
    return statistics


def _merge_statistics(total: Statistics, other: Statistics) -> Statistics:
    total.merge(other)
    return total


def _sum_gradients(
    blocks: Sequence[Rows], is_final: bool, weights: Tensor, thresholds: Tensor
) -> Tensor:
    """Return `X' clip(residuals)` for `(features, alphas, leads)` weights."""
    gradient = torch.zeros_like(weights).flatten(1)
    matrix = weights.flatten(1).float()
    for features, targets in _select_blocks(blocks, is_final):
        residuals = targets[:, None] - (features @ matrix).unflatten(1, weights.shape[1:])
        gradient += features.T @ residuals.nan_to_num_().clamp_(-thresholds, thresholds).flatten(1)
    return gradient.view_as(weights)


def _solve_huber(
    partitions: Partitions[Sequence[Rows]],
    is_final: bool,
    statistics: Statistics,
    alphas: Sequence[float],
    thresholds: Tensor,
) -> Tensor:
    """Return `(features, alphas, leads)` weights, starting from the ridge solutions."""
    factors = torch.stack([statistics.triangular(alpha, centred=False)[0] for alpha in alphas])
    weights = torch.stack([statistics.solve(alpha, centred=False) for alpha in alphas], 1)
    penalties = weights.new_tensor(alphas)[:, None]
    for _ in range(_ITERATION_COUNT):
        function = partial(
            _sum_gradients, is_final=is_final, weights=weights, thresholds=thresholds
        )
        gradient = torch.stack(partitions.collect(function)).sum(0) - penalties * weights
        step = torch.cholesky_solve(gradient.transpose(0, 1), factors, upper=True)
        weights = weights + _RELAXATION * step.transpose(0, 1)
    return weights


def _predict_validation(
    blocks: Sequence[Rows], weights: Tensor
) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
    return [
        (
            torch.einsum("rf,fal->ral", rows.features, weights.float()),
            rows.targets,
            rows.spreads,
            torch.tensor(rows.series_ranks),
        )
        for rows in blocks
        if rows.is_validation
    ]


def fit_readout(
    partitions: Partitions[Sequence[Rows]],
    feature_count: int,
    lead_count: int,
    alpha: float | None,
    is_median: bool,
) -> Readout:
    """Select the penalty and the gain on the validation period, then fit all rows.

    The readout estimates the conditional median if `is_median`, and otherwise the mean.
    """
    sums, counts = torch.stack(
        partitions.collect(partial(_sum_magnitudes, lead_count=lead_count))
    ).sum(0)
    magnitudes = (sums / counts.clamp(min=1)).float()
    limits, thresholds = (3 * magnitudes, 0.5 * magnitudes) if is_median else (30 * magnitudes,) * 2
    accumulate = partial(_accumulate_statistics, feature_count=feature_count, limits=limits)
    early, late = (
        reduce(_merge_statistics, partitions.collect(partial(accumulate, is_validation=flag)))
        for flag in (False, True)
    )
    alphas = _ALPHAS if alpha is None else (max(alpha, 1e-6),)  # the factor must be invertible
    if not late.count:
        return Readout(None, alphas[-1], 0.0, np.empty((0, lead_count)), 0, np.nan, np.nan)
    has_enough_rows = min(early.count, late.count) >= _MIN_ROW_COUNT
    weights = torch.zeros(feature_count, len(alphas), lead_count)
    if has_enough_rows:
        weights = _solve_huber(partitions, False, early, alphas, thresholds)
    results = partitions.collect(partial(_predict_validation, weights=weights))
    blocks = [block for result in results for block in result]
    corrections, targets, spreads, series_ranks = map(torch.cat, zip(*blocks, strict=True))

    def compute_error(alpha_index: int, gain: float) -> float:
        errors = (targets - gain * corrections[:, alpha_index]).abs().clamp(max=30 * magnitudes)
        power = 1 if is_median else 2
        return float((errors**power).nanmean(dtype=torch.float64) ** (1 / power))

    # With few independent validation forecasts, the default is closer to the baseline, and another
    # choice needs more evidence.
    series_count = len(series_ranks.unique())
    sample_size = series_count + len(targets) / lead_count
    default_gain = _DEFAULT_GAIN * sample_size / (sample_size + 10) if has_enough_rows else 0.0
    min_improvement = max(_MIN_IMPROVEMENT, 0.6 / sample_size**0.5)
    default_errors = [compute_error(index, default_gain) for index in range(len(alphas))]
    choice = int(np.argmin(default_errors)), default_gain
    candidates = [(index, gain) for index in range(len(alphas)) for gain in _GAINS]
    best = min(candidates, key=lambda candidate: compute_error(*candidate))
    if compute_error(*best) < (1 - min_improvement) * min(default_errors):
        choice = best
    alpha, gain = alphas[choice[0]], choice[1]
    final_weights = None
    if gain:
        statistics = _merge_statistics(early, late)
        final_weights = gain * _solve_huber(partitions, True, statistics, [alpha], thresholds)
    return Readout(
        None if final_weights is None else final_weights[:, 0].numpy(),
        alpha,
        gain,
        ((targets - gain * corrections[:, choice[0]]) / spreads).double().numpy(),
        series_count,
        compute_error(*choice),
        compute_error(0, 0.0),
    )
