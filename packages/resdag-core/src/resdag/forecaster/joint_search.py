"""A joint search of the training noise and the reservoir's dynamics, for partly observed flows.

A reservoir that must remember the unobserved coordinates needs a slow leak, and noise in training
keeps its free run on the attractor. Neither helps alone, so a search of one setting at a time
misses the combination.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from resdag._data.arrays import Array, compute_scale
from resdag.assimilation.state_space.filtering import Dataset
from resdag.assimilation.state_space.initialization import estimate_noise_std
from resdag.forecaster.backtest import Backtest
from resdag.forecaster.candidates import ReservoirCandidate
from resdag.forecaster.network import Network
from resdag.forecaster.runs import Run
from resdag.forecaster.search import DEFAULT_SETTINGS, Search, TrialResult
from resdag.forecaster.task import FitTask, FittedModel, Proposal, Settings, create_progress_bar

# The design is uniform in the logarithm of each setting.
_RANGES = {
    "training_noise": (1e-7, 3e-4),
    "leak_rate": (0.05, 0.5),
    "spectral_radius": (0.2, 1.0),
    "feedback_scale": (0.25, 2.5),
}
# For each round: the number of points, and the size of their box around the best, relative to all.
_ROUNDS = ((8, 1.0), (8, 0.5), (4, 0.25))
_ALPHA_FACTOR = 0.01
_MAX_WIDTH = 2  # a chaotic flow has at least three coordinates
_MAX_RESERVOIR_SIZE = 1000  # the noise suits one size, so every trial has the final size
_MIN_SAMPLES = 1000
_MAX_NOISE = 1e-3
_ACCURATE_SCORE = -12.0


def _add_noise(task: FitTask, runs: Sequence[Run], lengths: Sequence[int], std: float) -> list[Run]:
    """Add noise, in standard deviations of the data, to the first `lengths` rows of the runs."""
    rng, noisy_runs = np.random.default_rng(task.seed), list(runs)
    scale = std * compute_scale(np.concatenate([run.imputed for run in runs]))
    for index, (run, length) in enumerate(zip(runs, lengths, strict=False)):
        noise = np.zeros_like(run.values)
        noise[:length] = scale * rng.normal(size=noise[:length].shape)
        noisy_runs[index] = run._replace(values=run.values + noise, imputed=run.imputed + noise)
    return noisy_runs


def _add_training_noise(task: FitTask, backtest: Backtest, std: float) -> Backtest:
    noisy = copy.copy(backtest)
    lengths = [len(run.values) for run in backtest.folds[0].training_runs]
    noisy.runs = _add_noise(task, backtest.runs, lengths, std)
    return noisy


class NoisyReservoirCandidate(NamedTuple):
    """A reservoir whose readout is fitted to the series with `settings["training_noise"]` added."""

    task: FitTask
    settings: Settings

    def forecast_validation(self, backtest: Backtest) -> Array:
        noisy = _add_training_noise(self.task, backtest, self.settings["training_noise"])
        return ReservoirCandidate(*self).forecast_validation(noisy)

    def fit_model(self) -> FittedModel:
        task, lengths = self.task, [len(run.values) for run in self.task.runs]
        runs = _add_noise(task, task.runs, lengths, self.settings["training_noise"])
        return ReservoirCandidate(replace(task, runs=runs), self.settings).fit_model()


def _is_applicable(task: FitTask, runs: Sequence[Run], best: Proposal) -> bool:
    """Return True for a long, smooth, noise-free series of few channels that a reservoir forecasts."""
    values = max((run.imputed for run in runs), key=len)
    data = Dataset.from_runs([values / compute_scale(values)], [values[:, :0]])
    return bool(
        isinstance(best.candidate, ReservoirCandidate)
        and best.candidate.settings["baseline"] is None
        and best.origin_scores.mean() > _ACCURATE_SCORE
        and all(map(task.cell_config.is_tunable, _RANGES.keys() - {"training_noise"}))
        and task.fixed_settings.get("reservoir_size", 0) <= _MAX_RESERVOIR_SIZE
        and values.shape[1] <= _MAX_WIDTH
        and len(values) >= _MIN_SAMPLES
        and estimate_noise_std(data).max() < _MAX_NOISE
    )


def propose_noisy_reservoirs(task: FitTask, backtest: Backtest, best: Proposal) -> list[Proposal]:
    """Evaluate a Sobol design, in a box that halves around the best point at each round."""
    from scipy.stats import qmc

    runs = backtest.folds[0].training_runs
    if task.is_expired or not _is_applicable(task, runs, best):
        return []
    build_network = partial(Network, task, runs=runs, baseline=None)
    low, high = np.log(list(_RANGES.values())).T
    sampler, center = qmc.Sobol(len(_RANGES), rng=task.seed), (low + high) / 2
    results: list[TrialResult] = []
    with create_progress_bar("Searching", sum(count for count, _ in _ROUNDS)) as progress_bar:
        for count, size in _ROUNDS:
            for point in np.exp(center + size * (high - low) * (sampler.random(count) - 0.5)):
                if results and task.is_expired:
                    break
                settings = {name: float(f"{x:.2g}") for name, x in zip(_RANGES, point, strict=True)}
                settings["leak_rate"] = min(settings["leak_rate"], 1.0)
                # The noise regularizes the readout, so that alpha needs no search of its own.
                fixed_settings = {
                    "alpha": _ALPHA_FACTOR * settings["training_noise"] ** 2,
                    **task.fixed_settings,
                }
                noisy = _add_training_noise(task, backtest, settings["training_noise"])
                search = Search(build_network, noisy, fixed_settings, {}, progress_bar.update)
                results.append(search.evaluate_settings({**DEFAULT_SETTINGS, **settings}))
            result = min(results, key=lambda result: result.score)
            center = np.log([result.settings[name] for name in _RANGES])
    return [
        Proposal(NoisyReservoirCandidate(task, x.settings), x.origin_scores, 1) for x in results
    ]
