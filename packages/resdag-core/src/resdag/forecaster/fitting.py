"""The steps of `ESN.fit`: select a candidate, measure its errors on later data, and refit it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from resdag._data.arrays import Array
from resdag.core import ESNModel
from resdag.forecaster.backtest import Backtest, find_origins, is_significantly_better
from resdag.forecaster.candidates import (
    BaselineCandidate,
    create_fixed_candidate,
)
from resdag.forecaster.dynamics import propose_dynamics
from resdag.forecaster.history import measure_min_history
from resdag.forecaster.intervals import IntervalCalibration
from resdag.forecaster.runs import Run, compute_training_masks, select_recent_runs
from resdag.forecaster.task import Candidate, FitTask, Proposal, Settings

# Each receives the selection backtest and the best proposal so far, and returns None to decline.
PROPOSERS: list[Callable[[FitTask, Backtest, Proposal], Proposal | None]] = [propose_dynamics]

_MIN_SAMPLES = 3
_MIN_SELECTION_SAMPLES = 32  # with fewer, the validation errors cannot justify another model
_MAX_VALIDATION_SAMPLES = 12_000  # only the most recent samples are read
_LONG_SERIES_SAMPLES = 6000
_MAX_SCORED_HORIZON = 50


class FitResult(NamedTuple):
    """A fitted model, with its settings, validation scores and interval calibration."""

    model: ESNModel
    settings: Settings
    scores: dict[str, float]
    calibration: IntervalCalibration


class Evaluation(NamedTuple):
    """A candidate's forecasts of samples that neither fitted it nor selected its settings."""

    candidate: Candidate
    backtest: Backtest
    forecasts: Array
    trial_count: int


def _create_test_backtest(
    runs: Sequence[Run], washout: int, fraction: float, fold_count: int
) -> Backtest:
    max_horizon = max(16, 1536 // runs[0].values.shape[1])
    return Backtest(runs, washout, fraction, fold_count, 192, min(1024, max_horizon))


def evaluate_candidates(task: FitTask) -> Evaluation:
    """Select a candidate on the middle of the data, and forecast the end of the data with it."""
    washout = task.get_washout()
    runs = select_recent_runs(task.runs, _MAX_VALIDATION_SAMPLES, washout)
    sample_count = len(find_origins(runs, washout))
    is_long = sample_count > _LONG_SERIES_SAMPLES
    if not task.needs_search:
        candidate = create_fixed_candidate(task)
        backtest = _create_test_backtest(runs, washout, *((0.25, 1) if is_long else (0.5, 2)))
        return Evaluation(candidate, backtest, candidate.forecast_validation(backtest), 0)
    baseline, trial_count = BaselineCandidate(task), 1
    if sample_count >= _MIN_SELECTION_SAMPLES:
        backtest = _create_test_backtest(runs, washout, 0.15 if is_long else 0.25, 1)
        split = (0.25, 1) if is_long else (0.4, 2)
        selection = Backtest(backtest.folds[0].training_runs, washout, *split, 48, 256)
        best = Proposal(
            baseline, selection.compute_scores(baseline.forecast_validation(selection)), 1
        )
        min_gain = selection.min_gain
        for propose in PROPOSERS:
            if proposal := propose(task, selection, best):
                trial_count += proposal.trial_count
                if is_significantly_better(
                    proposal.origin_scores, best.origin_scores, 2.5, min_gain, min_gain + 0.3
                ):
                    best = proposal
        if best.candidate is not baseline:
            forecasts = best.candidate.forecast_validation(backtest)
            scores = backtest.compute_scores(forecasts)
            baseline_scores = backtest.compute_scores(baseline.forecast_validation(backtest))
            # The last samples only reject a winner that is worse than the baseline on them.
            if scores.mean() < baseline_scores.mean():
                return Evaluation(best.candidate, backtest, forecasts, trial_count)
    backtest = _create_test_backtest(runs, 0, *((0.3, 2) if is_long else (0.5, 4)))
    return Evaluation(baseline, backtest, baseline.forecast_validation(backtest), trial_count)


def _compute_reported_scores(evaluation: Evaluation, season: float) -> dict[str, float]:
    _, backtest, forecasts, trial_count = evaluation
    horizon = min(backtest.horizon, _MAX_SCORED_HORIZON)
    scores: dict[str, float] = {
        "trials": trial_count,
        "origins": len(forecasts),
        "horizon": horizon,
    }
    naive_forecasts = backtest.compute_naive_forecasts(max(1, round(season)))
    for name, values in [("error", forecasts), ("naive_error", naive_forecasts)]:
        scores[name] = float(backtest.compute_errors(values)[:, horizon - 1].mean())
    return scores


def fit_forecaster(task: FitTask) -> FitResult:
    """Fit the best candidate to the runs of `task`."""
    if task.washout or not task.needs_search:  # the reservoir must then have enough samples
        compute_training_masks(task.runs, task.get_washout())
    if (sample_count := len(find_origins(task.runs, 0)) + 1) < _MIN_SAMPLES:
        raise ValueError(
            f"series must have at least {_MIN_SAMPLES} complete samples, counting only one of the "
            f"first samples of its runs, got {sample_count}"
        )
    evaluation = evaluate_candidates(task)
    fitted = evaluation.candidate.fit_model()
    season = fitted.settings["season"]
    calibration = IntervalCalibration.from_forecasts(
        evaluation.forecasts, evaluation.backtest, fitted.compression_strength, season
    )
    settings = {**fitted.settings, "min_history": measure_min_history(fitted, evaluation.backtest)}
    return FitResult(
        fitted.model, settings, _compute_reported_scores(evaluation, season), calibration
    )
