"""The baseline and the reservoir as candidates, and the search for the reservoir's settings."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from resdag._data.arrays import Array
from resdag.forecaster.backtest import Backtest
from resdag.forecaster.cells import CELL_SETTINGS, DEFAULT_RESERVOIR_SIZE
from resdag.forecaster.network import PROGRESS_INTERVAL_STEPS, Network
from resdag.forecaster.runs import Run, run_on_history
from resdag.forecaster.search import (
    DEFAULT_SETTINGS,
    PARAMETER_GRID,
    ParameterGrid,
    Search,
    Trial,
    TrialResult,
    is_setting_active,
)
from resdag.forecaster.summary import SeriesSummary, compute_compression_strength
from resdag.forecaster.task import (
    DYNAMICS_SETTINGS,
    FitTask,
    FittedModel,
    Proposal,
    Settings,
    create_progress_bar,
)

_MAX_TRIALS = 34
_SAMPLES_PER_TRIAL = 50  # more trials would overfit the validation data of a short series
_SHORT_SERIES_SAMPLES, _SHORT_SEARCH_SIZE = 600, 150
_EXACT_BASELINE_SCORE = -25.0
_ACCURATE_SCORE = -4.0  # errors under 1%, where a baseline would only distort the dynamics
_SLOW_LEVEL_GAIN = 0.01
_IMPUTATION_ROUNDS = 3


def _build_network(task: FitTask, settings: Settings, runs: Sequence[Run]) -> Network:
    if settings["baseline"] is None:
        return Network(task, settings, runs, None)
    baseline = task.fit_baseline(runs).limit_level_gain(settings["baseline"])
    return Network(task, settings, runs, baseline)


def _describe_network(task: FitTask, network: Network, model_name: str) -> FittedModel:
    """Return the network's model with the settings that apply to it."""
    unused_names = {*CELL_SETTINGS} - task.cell_config.parameter_names | {"baseline"}
    unused_names |= set() if task.runs[0].drivers.size else {"input_scale"}
    settings = {"model": model_name, "reservoir_size": DEFAULT_RESERVOIR_SIZE} | {
        name: value
        for name, value in network.settings.items()
        if is_setting_active(name, network.settings)
    }
    settings = {name: value for name, value in settings.items() if name not in unused_names}
    settings |= network.baseline.get_settings() if network.baseline else {"season": 0.0}
    settings |= {"trend": bool(network.summary.slope.any()), "washout": network.washout}
    return FittedModel(network.model.to(task.device), settings, network.compression_strength)


class BaselineCandidate(NamedTuple):
    """The baseline alone. Each fold selects its parameters anew, so no error is optimistic."""

    task: FitTask

    def forecast_validation(self, backtest: Backtest) -> Array:
        forecasts = []
        for positions, training_runs in backtest.folds:
            baseline = self.task.fit_baseline(training_runs)
            forecast = baseline.forecast(
                backtest.runs, backtest.origins[positions], backtest.horizon
            )
            is_non_negative = np.concatenate([run.imputed for run in training_runs]).min(0) >= 0
            is_non_negative = is_non_negative & (backtest.last_samples[positions] >= 0)
            forecasts.append(np.where(is_non_negative, forecast.clip(0), forecast))
        return np.concatenate(forecasts)

    def fit_model(self) -> FittedModel:
        # The reservoir stays, so that every model has the same parts. Any alpha this large is
        # consistent with its readout of zeros.
        settings = {**DEFAULT_SETTINGS, "alpha": 1e30, "baseline": 1.0, **self.task.fixed_settings}
        network = _build_network(self.task, settings, self.task.runs)
        network.zero_readout()
        return _describe_network(self.task, network, "baseline")


class ReservoirCandidate(NamedTuple):
    """A reservoir, alone or as a correction of the baseline."""

    task: FitTask
    settings: Settings

    def forecast_validation(self, backtest: Backtest) -> Array:
        network = _build_network(self.task, self.settings, backtest.folds[0].training_runs)
        network.model.to(self.task.device)
        alpha = self.settings["alpha"]
        for _ in range(_IMPUTATION_ROUNDS * _has_gaps(backtest.runs)):
            backtest = _impute_backtest(network, backtest, alpha)
        return Trial(network, backtest, alpha).compute_forecasts(alpha)

    def fit_model(self) -> FittedModel:
        runs = self.task.runs
        network = _build_network(self.task, self.settings, runs)
        network.model.to(self.task.device)
        round_count = 1 + _IMPUTATION_ROUNDS * _has_gaps(runs)
        total = round_count * sum(len(run.values) // PROGRESS_INTERVAL_STEPS for run in runs)
        with create_progress_bar("Fitting", total) as progress_bar:
            for index in range(round_count):  # imputation and fitting each improve the other
                runs = _impute_runs(network, runs) if index else runs
                network.fit_readout(runs, progress_bar.update)
        name = "baseline + reservoir" if network.baseline else "reservoir"
        return _describe_network(self.task, network, name)


def _has_gaps(runs: Sequence[Run]) -> bool:
    return any(np.isnan(run.values).any() for run in runs)


def _impute_runs(network: Network, runs: Sequence[Run]) -> list[Run]:
    """Return `runs` with the predictions of the fitted `network` as the imputed values."""
    return [
        run._replace(
            imputed=run_on_history(network.model, run.values[None], run.drivers[None])[0][0]
        )
        for run in runs
    ]


def _impute_backtest(network: Network, backtest: Backtest, alpha: float) -> Backtest:
    """Return `backtest` with its gaps imputed by a readout of its first fold."""
    Trial(network, backtest, alpha).set_readout(0, alpha)
    imputed = copy.copy(backtest)
    imputed.runs = _impute_runs(network, backtest.runs)
    return imputed


def _needs_baseline(task: FitTask, runs: Sequence[Run]) -> bool:
    summary = SeriesSummary.from_runs([run.imputed for run in runs], task.trend)
    return bool(summary.slope.any() or task.fixed_settings.get("season"))


def create_fixed_candidate(task: FitTask) -> ReservoirCandidate:
    """Return the reservoir of a task that specifies every searched setting."""
    baseline = 1.0 if _needs_baseline(task, task.runs) else None
    return ReservoirCandidate(
        task, {**DEFAULT_SETTINGS, "baseline": baseline, **task.fixed_settings}
    )


def _select_parameter_grid(task: FitTask) -> ParameterGrid:
    """Return the grid of the settings that are not fixed and that apply to this cell and data."""
    is_tunable = task.cell_config.is_tunable
    is_applicable = {name: is_tunable(name) for name in DYNAMICS_SETTINGS}
    is_applicable["input_scale"] = is_tunable("input_scale") and task.runs[0].drivers.size > 0
    is_applicable["compression"] = bool(compute_compression_strength(task.runs, 1).any())
    return {
        name: values
        for name, values in PARAMETER_GRID.items()
        if is_applicable.get(name, True) and name not in task.fixed_settings
    }


def _select_initial_settings(task: FitTask, search: Search, max_trials: int) -> TrialResult:
    """Compare a few reservoirs alone and, unless one is accurate, as corrections of the baseline."""
    # Noise-free, fully observed data need no memory; noisy or partly observed data need more.
    starts = [{"spectral_radius": 0.1}, {}, {"spectral_radius": 0.95, "leak_rate": 0.3}]
    needs_baseline, results = _needs_baseline(task, search.backtest.runs), []
    if not task.fixed_settings.get("season"):
        best = search.evaluate_candidates(starts[: 1 if needs_baseline else max_trials // 4])
        if best.score < _ACCURATE_SCORE:
            return best
        results += [] if needs_baseline else [best]  # only an accurate reservoir extrapolates
    baseline = task.fit_baseline(search.backtest.folds[0].training_runs)
    is_fast = any(channel.smoothing.level_gain > _SLOW_LEVEL_GAIN for channel in baseline.channels)
    gains = [1.0, _SLOW_LEVEL_GAIN][: 1 + is_fast]
    corrected = search.evaluate_candidates([{"baseline": gain, "leak_rate": 0.6} for gain in gains])
    # A baseline follows future level shifts, so a reservoir alone must be clearly better.
    return next((r for r in results if r.score < corrected.score - 0.1), corrected)


def propose_reservoir(task: FitTask, backtest: Backtest, best: Proposal) -> Proposal | None:
    """Search the reservoir's settings, for as long as it has a chance of improving on `best`."""
    if (best_score := best.origin_scores.mean()) < _EXACT_BASELINE_SCORE:
        return None
    sample_count = sum(len(run.values) for run in task.runs)
    max_trials = int(np.clip(sample_count // _SAMPLES_PER_TRIAL, 4, _MAX_TRIALS))
    build_network = partial(_build_network, task, runs=backtest.folds[0].training_runs)
    # The optimal settings depend little on the size, but the cost is quadratic in it.
    search_size = (
        _SHORT_SEARCH_SIZE if sample_count <= _SHORT_SERIES_SAMPLES else DEFAULT_RESERVOIR_SIZE
    )
    size = task.fixed_settings.get("reservoir_size", DEFAULT_RESERVOIR_SIZE)
    is_resizable = "reservoir_size" in task.cell_config.parameter_names
    is_large = is_resizable and size > search_size and not task.cell_config.has_array_settings
    overrides = {"reservoir_size": search_size} if is_large else {}
    grid = _select_parameter_grid(task)
    with create_progress_bar("Searching", max_trials) as progress_bar:

        def create_search(backtest: Backtest, **overrides: int) -> Search:
            fixed_settings = {**task.fixed_settings, **overrides}
            return Search(build_network, backtest, fixed_settings, grid, progress_bar.update)

        search = create_search(backtest, **overrides)
        result = _select_initial_settings(task, search, max_trials)
        expected_gain = 0.1 if max_trials == _MAX_TRIALS else 0.0
        if result.score - expected_gain < best_score - backtest.min_gain:
            result = search.optimize_settings(result, max_trials, task.deadline)
            if is_large:
                result = create_search(backtest).evaluate_settings(
                    {**result.settings, "reservoir_size": size}
                )
            for _ in range(_IMPUTATION_ROUNDS * _has_gaps(backtest.runs)):
                settings = result.settings
                backtest = _impute_backtest(build_network(settings), backtest, settings["alpha"])
                result = create_search(backtest).evaluate_settings(settings, scan_all_alphas=True)
    candidate = ReservoirCandidate(task, {**result.settings, "reservoir_size": size})
    return Proposal(candidate, result.origin_scores, len(search.results))
