"""The state-space model as a candidate, for noisy or partly observed deterministic systems."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from resdag._data.arrays import Array
from resdag._kernels.availability import is_jit_enabled
from resdag.assimilation.state_space.cell import StateSpaceCell
from resdag.assimilation.state_space.filtering import Dataset, Parameters, Scaling, run_filter
from resdag.assimilation.state_space.optimizer import Optimizer
from resdag.assimilation.state_space.training import Trainer
from resdag.core import ESNModel, reservoir_input
from resdag.forecaster.backtest import Backtest
from resdag.forecaster.layers import Confine
from resdag.forecaster.network import build_bounds, compute_column_order
from resdag.forecaster.runs import Run, select_recent_runs
from resdag.forecaster.summary import SeriesSummary
from resdag.forecaster.task import FitTask, FittedModel, Proposal, create_progress_bar
from resdag.layers import BaseReservoirLayer, ESNCell

_MIN_SAMPLES = 1000
_MAX_SAMPLES = 30_000
_MAX_INPUT_SIZE = 6
_HISTORY_LENGTH = 300
# Below these scores, a reservoir is more accurate than a model with or without latent states gets.
_LATENT_SCORE_LIMIT, _OBSERVED_SCORE_LIMIT = -7.0, -6.0
_MAX_ONE_STEP_ERROR = 0.3  # in standard deviations


def _convert_runs(runs: Sequence[Run]) -> Dataset:
    """The model's step reads the drivers of the sample that it predicts."""
    drivers = [np.concatenate([run.drivers[1:], run.drivers[-1:]]) for run in runs]
    return Dataset.from_runs([run.values for run in runs], drivers)


class StateSpaceCandidate:
    """A model that continues its training on each longer part of the data.

    It trains on sorted columns, so that their order in the data does not change the result.
    """

    _optimizer: Optimizer

    def __init__(self, task: FitTask, runs: Sequence[Run]) -> None:
        self._task, self._runs, self._scaling = task, runs, Scaling.from_data(_convert_runs(runs))
        self._orders = [
            compute_column_order(np.concatenate(arrays)) if arrays[0].size else np.arange(0)
            for arrays in ([run.imputed for run in runs], [run.drivers for run in runs])
        ]

    @contextmanager
    def _create_trainer(self, runs: Sequence[Run]) -> Iterator[Trainer]:
        values, drivers, is_start = self._scaling.standardize(_convert_runs(runs))
        data = Dataset(values.take(self._orders[0], 1), drivers.take(self._orders[1], 1), is_start)
        with create_progress_bar("Training through the filter", None) as progress_bar:

            def should_stop() -> bool:
                progress_bar.update()
                return self._task.is_expired

            yield Trainer(data, np.random.default_rng(self._task.seed), should_stop)

    def _get_parameters(self) -> Parameters:
        return self._optimizer.parameters.reorder_columns(*map(np.argsort, self._orders))

    def train_model(self, allow_observed: bool, allow_latent: bool) -> bool:
        """Return False, after a short trial, if the data need a kind of model that is not allowed."""
        with self._create_trainer(self._runs) as trainer:
            optimizer = trainer.start_observed_model()
            if trainer.needs_latent_states(parameters := optimizer.parameters):
                if not allow_latent:
                    return False
                optimizer = trainer.start_latent_model(None)
            elif not allow_observed or parameters.process_variance.max() > _MAX_ONE_STEP_ERROR**2:
                return False
            self._optimizer = trainer.refine_model(optimizer)
        return True

    def _continue_training(self, runs: Sequence[Run], iteration_count: int) -> Parameters:
        with self._create_trainer(runs) as trainer:
            self._optimizer = trainer.continue_training(self._optimizer, iteration_count)
        return self._get_parameters()

    def compute_forecasts(self, backtest: Backtest) -> Array:
        """Forecast from every origin with the current weights."""
        values, drivers, horizon = [], [], backtest.horizon
        for (run_index, index), future in zip(backtest.origins, backtest.drivers, strict=True):
            history = backtest.runs[run_index].select_rows(
                slice(max(0, index - _HISTORY_LENGTH), index)
            )
            values.append(np.pad(history.values, ((0, horizon), (0, 0)), constant_values=np.nan))
            drivers.append(np.concatenate([history.drivers[1:], future, future[-1:]]))
        data = self._scaling.standardize(Dataset.from_runs(values, drivers))
        rows = np.cumsum(list(map(len, values)))[:, None] + np.arange(-horizon, 0)
        center, scale = (x[: data.values.shape[1]] for x in self._scaling)
        means = run_filter(self._get_parameters(), data).means
        return np.asarray(means[rows, : len(center)] * scale + center)

    def forecast_validation(self, backtest: Backtest) -> Array:
        self._continue_training(backtest.folds[0].training_runs, 2)
        return self.compute_forecasts(backtest)

    def fit_model(self) -> FittedModel:
        task = self._task
        parameters = self._continue_training(select_recent_runs(task.runs, _MAX_SAMPLES, 0), 5)
        drivers = np.concatenate([run.drivers for run in task.runs])
        width, size = len(parameters.observation_variance), len(parameters.limits)
        inputs = [reservoir_input(n, torch.float64) for n in (width, drivers.shape[1]) if n]
        prediction = BaseReservoirLayer(StateSpaceCell(parameters, self._scaling))(*inputs)
        summary = SeriesSummary.from_runs([run.imputed for run in task.runs], False)
        for bounds in build_bounds(inputs, summary, drivers):
            prediction = Confine()(prediction, bounds)
        settings = {
            "model": "state space",
            "latent_size": size - width,
            "feature_count": parameters.input_weights.shape[1],
            "season": 0.0,
            "trend": False,
            "washout": task.get_washout(),
        }
        return FittedModel(ESNModel(inputs, prediction).to(task.device), settings, np.zeros(width))


def can_fit_state_space(task: FitTask, backtest: Backtest) -> bool:
    """Return False if the user asked for a certain reservoir, or the data do not suit the model."""
    runs = backtest.folds[0].training_runs
    return bool(
        task.cell_config.factory is ESNCell
        and {*task.fixed_settings, *task.cell_config.fixed_settings} <= {"reservoir_size"}
        and runs[0].values.shape[1] + runs[0].drivers.shape[1] <= _MAX_INPUT_SIZE
        and sum(run.is_complete[1:].sum() for run in runs) >= _MIN_SAMPLES
        and not SeriesSummary.from_runs([run.imputed for run in task.runs], task.trend).slope.any()
        and is_jit_enabled()
    )


def propose_state_space(
    task: FitTask, backtest: Backtest, score_to_beat: float, allow_latent: bool
) -> Proposal | None:
    """Train a state-space model, unless a short trial shows that it has no chance."""
    if score_to_beat < _LATENT_SCORE_LIMIT or task.is_expired:
        return None
    candidate = StateSpaceCandidate(task, backtest.folds[0].training_runs)
    if not candidate.train_model(score_to_beat > _OBSERVED_SCORE_LIMIT, allow_latent):
        return None
    return Proposal(candidate, backtest.compute_scores(candidate.compute_forecasts(backtest)), 1)
