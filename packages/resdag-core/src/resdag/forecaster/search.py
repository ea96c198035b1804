"""Hyperparameter search: coordinate descent on a grid, from the best of a few initial settings."""

import copy
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from resdag._data.arrays import Array
from resdag.forecaster.backtest import Backtest, is_significantly_better
from resdag.forecaster.network import Network
from resdag.forecaster.runs import compute_training_masks, forecast_from_states
from resdag.forecaster.summary import COMPRESSIONS
from resdag.forecaster.task import Settings

type ParameterGrid = Mapping[str, Sequence[float]]

DEFAULT_SETTINGS: Settings = {
    "spectral_radius": 0.8,
    "leak_rate": 1.0,
    "feedback_scale": 0.5,
    "input_scale": 0.5,
    "bias_scale": 1.0,
    "alpha": 1.0,
    "increment": True,
    "compression": 0.0,
    "baseline": None,  # or the maximum level gain of the baseline that the reservoir corrects
}
# The settings are optimized in this order.
PARAMETER_GRID: ParameterGrid = {
    "compression": COMPRESSIONS,
    "feedback_scale": (0.03, 0.06, 0.12, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0),
    "spectral_radius": (0.01, 0.1, 0.3, 0.55, 0.8, 0.95, 1.1),
    "leak_rate": (0.03, 0.07, 0.15, 0.3, 0.6, 1.0),
    "input_scale": (0.03, 0.12, 0.5, 2.0),
    "bias_scale": (0.1, 0.4, 1.0, 2.0, 4.0),
    "increment": (False, True),
}
_ALPHA_EXPONENTS = range(6, -27, -1)
_EXACT_SCORE = -31.0  # the errors are near the rounding errors, so no model can do better


class Trial:
    """A network's states and statistics on a backtest, reusable for any `alpha >= min_alpha`."""

    def __init__(self, network: Network, backtest: Backtest, min_alpha: float) -> None:
        self.network, self.backtest = network, backtest
        checkpoints = [(run_index, index - 1) for run_index, index in backtest.origins]
        fold_starts = [checkpoints[fold.positions.start] for fold in backtest.folds]
        statistics = network.readout.least_squares(min_alpha)
        masks = compute_training_masks(backtest.runs, network.washout)
        state_iterator = network.accumulate_statistics(
            backtest.runs, masks, statistics, checkpoints, fold_starts
        )
        imputed = [run.imputed for run in backtest.runs]
        self._last_samples = backtest.origins.extract_windows(imputed, -1, 0)
        self._folds = []
        for positions, _ in backtest.folds:
            states, fold_statistics = [next(state_iterator)], copy.deepcopy(statistics)
            states += [next(state_iterator) for _ in checkpoints[positions][1:]]
            batched_states = [torch.cat(tensors) for tensors in zip(*states, strict=True)]
            self._folds.append((positions, fold_statistics, batched_states))

    def set_readout(self, fold_index: int, alpha: float) -> None:
        """Fit the readout to one fold's training samples. The step is not traced again."""
        statistics = self._folds[fold_index][1]
        self.network.readout.set_solution(statistics.solve(alpha), statistics)

    def compute_forecasts(self, alpha: float) -> Array:
        """Return the `(origins, horizon, features)` forecasts with the ridge penalty `alpha`."""
        forecasts = []
        for index, (positions, _, states) in enumerate(self._folds):
            self.set_readout(index, alpha)
            inputs = self._last_samples[positions], self.backtest.drivers[positions]
            forecasts.append(forecast_from_states(self.network.model, states, *inputs))
        return np.concatenate(forecasts)


class TrialResult(NamedTuple):
    """The validation scores of one set of settings. Lower is better."""

    origin_scores: Array
    settings: Settings

    @property
    def score(self) -> float:
        return float(self.origin_scores.mean())

    def is_significantly_better(self, other: "TrialResult", z_threshold: float = 2) -> bool:
        """Return True if the improvement is too large to come from overfitting to the origins."""
        return is_significantly_better(
            self.origin_scores, other.origin_scores, z_threshold, 0.005, 0.1
        )


def is_setting_active(name: str, settings: Settings) -> bool:
    """Return True if the setting `name` affects the model, given the other `settings`."""
    return name not in ("increment", "compression") or settings["baseline"] is None


class Search:
    """Minimizes the backtest score over `grid` and, unless it is in `fixed_settings`, alpha."""

    def __init__(
        self,
        build_network: Callable[[Settings], Network],
        backtest: Backtest,
        fixed_settings: Settings,
        grid: ParameterGrid,
        report_progress: Callable[[], object],
    ) -> None:
        self.build_network, self.backtest = build_network, backtest
        self.fixed_settings, self.grid = fixed_settings, grid
        self.report_progress = report_progress
        self.results: dict[str, TrialResult] = {}

    def evaluate_candidates(self, candidates: Sequence[Settings]) -> TrialResult:
        """Evaluate changes to the default settings, and return the best of them."""
        results = []
        for candidate in candidates:
            results.append(self.evaluate_settings({**DEFAULT_SETTINGS, **candidate}, True))
            if results[-1].score < _EXACT_SCORE:
                break
        return min(results, key=lambda result: result.score)

    def optimize_settings(self, best: TrialResult, max_trials: int, deadline: float) -> TrialResult:
        """Optimize one setting at a time, until none improves or there are `max_trials` results."""
        previous = None
        while best is not previous and best.score >= _EXACT_SCORE:
            previous = best
            for name in self.grid:
                if time.monotonic() < deadline:
                    best = self._optimize_setting(best, name, max_trials)
        return best

    def _optimize_setting(self, best: TrialResult, name: str, max_trials: int) -> TrialResult:
        """Step through the grid values of `name` while the score improves significantly."""
        values, initial = self.grid[name], best
        z_threshold = 0.5 if name == "compression" else 2  # it does not change the reservoir
        for direction in (1, -1) if is_setting_active(name, best.settings) else ():
            grid_index = values.index(initial.settings[name]) + direction
            while 0 <= grid_index < len(values) and len(self.results) < max_trials:
                result = self.evaluate_settings({**best.settings, name: values[grid_index]})
                if not result.is_significantly_better(best, z_threshold):
                    break
                best, grid_index = result, grid_index + direction
            if best is not initial:
                break
        return best

    def evaluate_settings(self, settings: Settings, scan_all_alphas: bool = False) -> TrialResult:
        """Score `settings` at the best alpha near `settings["alpha"]`, or in the whole range."""
        settings = {**settings, **self.fixed_settings}
        names = [name for name in settings if name != "alpha" and is_setting_active(name, settings)]
        key = repr([settings[name] for name in names])
        if key not in self.results:
            network = self.build_network(settings)
            try:
                self.results[key] = self._optimize_alpha(network, scan_all_alphas)
            except ValueError:  # the cell diverged; if every trial does, the final fit raises
                self.results[key] = TrialResult(np.array([np.inf]), settings)
            self.report_progress()
        return self.results[key]

    def _optimize_alpha(self, network: Network, scan_all_alphas: bool) -> TrialResult:
        settings, is_fixed = network.settings, "alpha" in self.fixed_settings
        initial_alpha = settings["alpha"]
        min_alpha = initial_alpha if is_fixed else 0 if scan_all_alphas else initial_alpha / 2e3
        trial = Trial(network, self.backtest, min_alpha)
        results: dict[float, TrialResult] = {}

        def evaluate_alpha(alpha: float) -> TrialResult:
            if alpha not in results:
                origin_scores = self.backtest.compute_scores(trial.compute_forecasts(alpha))
                results[alpha] = TrialResult(origin_scores, {**settings, "alpha": alpha})
            return results[alpha]

        def score_exponent(exponent: int) -> float:
            return evaluate_alpha(10.0**exponent).score

        if is_fixed:
            return evaluate_alpha(initial_alpha)
        exponents = [exponent for exponent in _ALPHA_EXPONENTS if 10.0**exponent >= min_alpha]
        best_exponent = round(math.log10(initial_alpha))
        for exponent in exponents[3::3] if scan_all_alphas else ():
            if exponent < best_exponent - 6:
                break
            best_exponent = min(best_exponent, exponent, key=score_exponent)
        while True:
            neighbors = [best_exponent + d for d in (0, 1, -1) if best_exponent + d in exponents]
            if (exponent := min(neighbors, key=score_exponent)) == best_exponent:
                break
            best_exponent = exponent
        # Among statistically equivalent alphas, the largest is the most robust.
        best = evaluate_alpha(10.0**best_exponent)
        return results[
            max(alpha for alpha in results if not best.is_significantly_better(results[alpha]))
        ]
