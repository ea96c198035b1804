"""A reservoir without memory, for many runs that are too short to validate one with memory."""

from dataclasses import replace

from resdag.forecaster.backtest import Backtest
from resdag.forecaster.candidates import propose_reservoir
from resdag.forecaster.task import FitTask, Proposal

_MEMORYLESS_SETTINGS = {"spectral_radius": 0.0, "leak_rate": 1.0}
_MAX_RUN_LENGTH = 100
_ACCURATE_SCORE = -7.0  # errors under 0.1%


def propose_stable_reservoir(task: FitTask, backtest: Backtest, best: Proposal) -> Proposal | None:
    """Search without memory first if every run is short, and keep that model if it is accurate.

    Short runs show a reservoir only in its initial transient. A forecast then reaches states that
    no training or validation sample had, where a precise readout fails.
    """
    is_short = max(len(run.values) for run in task.runs) <= _MAX_RUN_LENGTH
    if (
        len(task.runs) > 1
        and is_short
        and all(map(task.cell_config.is_tunable, _MEMORYLESS_SETTINGS))
    ):
        memoryless = replace(task, fixed_settings={**task.fixed_settings, **_MEMORYLESS_SETTINGS})
        proposal = propose_reservoir(memoryless, backtest, best)
        if proposal is None or proposal.origin_scores.mean() < _ACCURATE_SCORE:
            return proposal
    return propose_reservoir(task, backtest, best)
