"""Selection among the models of a system's dynamics: reservoirs, and the state-space model."""

import numpy as np

from resdag._data.arrays import compute_scale
from resdag.assimilation.state_space.training import leaves_distribution
from resdag.forecaster.backtest import Backtest
from resdag.forecaster.joint_search import propose_noisy_reservoirs
from resdag.forecaster.runs import forecast_from_states, run_on_history
from resdag.forecaster.short_runs import propose_stable_reservoir
from resdag.forecaster.state_space import can_fit_state_space, propose_state_space
from resdag.forecaster.task import FitTask, Proposal

# The gains are in log error, over the baseline.
_MIN_NONLINEAR_GAIN = 0.3  # latent states cost too much to try without this evidence
_MIN_DETERMINISTIC_GAIN = 1.0  # the free run of a random series rightly decays to its mean
_MIN_RETAINED_GAIN = 0.5  # the fraction that a stable model must keep, to replace an unstable one
_MARGIN, _RANDOM_SERIES_MARGIN = 0.02, 0.1  # by which the state-space model must beat a reservoir
_CHECKED_LENGTHS = range(2000, 30_001)
_FREE_RUN_LENGTH, _HISTORY_LENGTH = 10_000, 300


def _get_score(proposal: Proposal) -> float:
    return float(proposal.origin_scores.mean())


def _has_stable_free_run(task: FitTask, proposal: Proposal) -> bool:
    """Return False if a long forecast of the final model has another distribution than the data."""
    values = task.runs[0].imputed
    if len(task.runs) > 1 or task.runs[0].drivers.size or len(values) not in _CHECKED_LENGTHS:
        return True
    model, history = proposal.candidate.fit_model().model, values[None, -_HISTORY_LENGTH:]
    states = run_on_history(model, history, history[..., :0])[1]
    forecast = forecast_from_states(
        model, states, history[:, -1:], np.empty((1, _FREE_RUN_LENGTH, 0))
    )
    scale = compute_scale(values)
    return not leaves_distribution(forecast[0] / scale, values / scale)


def propose_dynamics(task: FitTask, backtest: Backtest, baseline: Proposal) -> Proposal | None:
    """Return the best model. On noise-free data, a free run that leaves the data disqualifies."""
    if (best := propose_stable_reservoir(task, backtest, baseline)) is None:
        return None
    gain = _get_score(baseline) - _get_score(best)
    reservoirs = sorted([best, *propose_noisy_reservoirs(task, backtest, best)], key=_get_score)
    best, trial_count = reservoirs[0], sum(proposal.trial_count for proposal in reservoirs)
    if not can_fit_state_space(task, backtest):
        return best._replace(trial_count=trial_count)

    is_deterministic = gain > _MIN_DETERMINISTIC_GAIN
    score_to_beat = _get_score(best) - (_MARGIN if is_deterministic else _RANDOM_SERIES_MARGIN)
    # Only on noise-free data, where the joint search ran, is there accuracy to trade for stability.
    if is_deterministic and len(reservoirs) > 1:
        max_score = _get_score(baseline) - _MIN_RETAINED_GAIN * gain
        eligible = [proposal for proposal in reservoirs[:3] if _get_score(proposal) < max_score]
        stable = next((x for x in eligible if _has_stable_free_run(task, x)), None)
        best, score_to_beat = (stable, _get_score(stable)) if stable else (best, max_score)
    if proposal := propose_state_space(task, backtest, score_to_beat, gain > _MIN_NONLINEAR_GAIN):
        trial_count += proposal.trial_count
        best = proposal if _get_score(proposal) < score_to_beat else best
    return best._replace(trial_count=trial_count)
