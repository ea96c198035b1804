"""Forecast origins in the validation data, and the errors of forecasts from them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from resdag._data.arrays import Array, compute_scale, forward_fill
from resdag._data.origins import Origins
from resdag.forecaster.runs import Run, truncate_runs
from resdag.forecaster.summary import detect_drift, detect_intermittency

_MIN_SCORED_HORIZON = 8


class Fold(NamedTuple):
    """Consecutive origins, and the samples before the first. Only those may fit their model."""

    positions: slice
    training_runs: list[Run]


def find_origins(runs: Sequence[Run], washout: int) -> Origins:
    """Return every complete sample that follows the washout of its run."""
    return Origins.from_runs(
        [np.flatnonzero(r.is_complete[washout + 1 :]) + washout + 1 for r in runs]
    )


class Backtest:
    """Up to `max_origins` origins in the last `fraction` of the samples, split into folds."""

    def __init__(
        self,
        runs: Sequence[Run],
        washout: int,
        fraction: float,
        fold_count: int,
        max_origins: int,
        max_horizon: int,
    ) -> None:
        candidates = find_origins(runs, washout)
        start = min(len(candidates) - 1, max(1, round(len(candidates) * (1 - fraction))))
        candidates = candidates[start:]
        # An interpolated gap that ends at an origin would reveal the origin's sample.
        last_values = candidates.extract_windows([run.values for run in runs], -1, 0)
        if (is_after_sample := ~np.isnan(last_values).any((1, 2))).mean() >= 0.25:
            candidates = candidates[np.flatnonzero(is_after_sample)]
        else:
            runs = [run._replace(imputed=forward_fill(run.values)) for run in runs]
        self.runs, fold_count = runs, min(fold_count, len(candidates))
        self.origins = candidates.select_stratified(min(max_origins, len(candidates)))
        origins = list(self.origins)
        edges = np.arange(fold_count + 1) * len(origins) // fold_count
        self.folds = [
            Fold(slice(start, stop), truncate_runs(runs, *origins[start]))
            for start, stop in pairwise(edges.tolist())
        ]
        remaining_steps = max(len(runs[run_index].values) - index for run_index, index in origins)
        self.horizon = min(max_horizon, max(1, remaining_steps // 2))
        extract_windows = self.origins.extract_windows
        self.last_samples = extract_windows([run.imputed for run in runs], -1, 0)
        self.targets = extract_windows([run.values for run in runs], 0, self.horizon, np.nan)
        self.drivers = extract_windows([run.drivers for run in runs], 0, self.horizon)
        values = np.concatenate([run.imputed for run in runs])
        self.scale, self._is_intermittent = compute_scale(values), detect_intermittency(values)

    @property
    def min_gain(self) -> float:
        """The improvement of the mean score that the best of many trials may reach by chance."""
        sample_count = sum(len(run.values) for run in self.runs)
        # If the level drifts, a lucky slope helps at every origin.
        is_drifting = detect_drift(max((run.imputed for run in self.runs), key=len), 0).any()
        # An intermittent channel is judged on its few nonzero validation samples.
        total, training = (
            sum((run.values[:, self._is_intermittent] > 0).sum(0) for run in runs)
            for runs in (self.runs, self.folds[0].training_runs)
        )
        sparsity = np.sum(3 / np.maximum(total - training, 0.1)) / len(self.scale)
        return float(0.01 + (15 + is_drifting * self.horizon) / sample_count + sparsity)

    def compute_naive_forecasts(self, period: int) -> Array:
        """Return the forecasts that repeat the last `period` samples before each origin."""
        values = [run.imputed for run in self.runs]
        return self.origins.repeat_last_season(values, period, self.horizon)

    def compute_errors(self, forecasts: Array) -> Array:
        """Return `(origins, horizon)` cumulative mean absolute errors, in standard deviations."""
        return self._accumulate_errors(np.abs(forecasts - self.targets) / self.scale)

    def _accumulate_errors(self, errors: Array) -> Array:
        counts = np.isfinite(self.targets).sum(2).cumsum(1)
        return np.asarray(np.nansum(errors, 2).cumsum(1) / counts)

    def compute_scores(self, forecasts: Array) -> Array:
        """Return each origin's mean log error over `horizon`, `horizon / 2`, `horizon / 4`, ...

        On chaotic data it decreases with the valid time; on noisy data it ranks like the error.
        """
        horizons = [
            self.horizon >> n for n in range(12) if self.horizon >> n >= _MIN_SCORED_HORIZON
        ]
        errors = np.abs(forecasts - self.targets) / self.scale
        # The absolute error of an intermittent series is smallest for a forecast of zero.
        errors[..., self._is_intermittent] **= 2
        errors = self._accumulate_errors(errors)[:, np.array(horizons or [self.horizon]) - 1]
        # The offset makes the logarithm nearly linear for typical errors, and bounds it near zero.
        offset = (
            2 * np.median(errors, 0)
            + (3 if self._is_intermittent.any() else 0.05) * errors.mean(0)
            + 1e-15
        )
        return np.asarray(np.log(errors + offset).mean(1))


def is_significantly_better(
    scores: Array, other_scores: Array, z_threshold: float, min_gain: float, max_gain: float
) -> bool:
    """Return True if the mean score improves by more than `z_threshold` standard errors.

    The required improvement is clipped to `[min_gain, max_gain]`.
    """
    if not np.isfinite(scores.mean() + other_scores.mean()):
        return bool(scores.mean() < other_scores.mean())
    improvements = other_scores - scores
    # The forecasts from neighboring origins overlap, so their scores are correlated.
    centered = improvements - improvements.mean()
    correlation = np.clip(centered[1:] @ centered[:-1] / (centered @ centered or 1), 0, 0.95)
    independent_count = len(improvements) * (1 - correlation) / (1 + correlation)
    threshold = z_threshold * improvements.std() / independent_count**0.5
    return bool(improvements.mean() > np.clip(threshold, min_gain, max_gain))
