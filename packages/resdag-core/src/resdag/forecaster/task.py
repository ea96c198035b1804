"""What `ESN.fit` asks of its candidate models, and what they return."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch

from resdag._data.arrays import Array
from resdag.core import ESNModel
from resdag.forecaster.backtest import Backtest
from resdag.forecaster.baseline import Baseline
from resdag.forecaster.baseline_search import fit_baseline
from resdag.forecaster.cells import CellConfig
from resdag.forecaster.runs import Run, compute_weighted_mean_length
from resdag.forecaster.summary import find_candidate_periods

if TYPE_CHECKING:
    from tqdm.auto import tqdm

type Settings = Mapping[str, Any]

DYNAMICS_SETTINGS = ("spectral_radius", "leak_rate", "feedback_scale", "bias_scale")


class DataHints(NamedTuple):
    """What the labels of the data show, and the values alone may not."""

    seasons: Sequence[float] = ()  # the calendar's periods in samples, such as 7 and 365.25


@dataclass
class FitTask:
    """The training runs, with NaN for each outlier, and the arguments of one `fit` call."""

    runs: list[Run]
    hints: DataHints
    cell_config: CellConfig
    fixed_settings: Settings
    trend: bool | None
    washout: int | None
    device: torch.device | str | None
    seed: int
    deadline: float  # of the search, on the clock of `time.monotonic`
    _baselines: dict[tuple[int, ...], Baseline] = field(default_factory=dict, init=False)

    @property
    def is_expired(self) -> bool:
        return time.monotonic() > self.deadline

    @property
    def needs_search(self) -> bool:
        is_tunable = any(map(self.cell_config.is_tunable, DYNAMICS_SETTINGS))
        return is_tunable or "alpha" not in self.fixed_settings

    def get_washout(self, season: float = 0) -> int:
        """Return the number of steps of each run that a readout is not fitted to."""
        default = max(min(compute_weighted_mean_length(self.runs) // 10, 300), int(season))
        return default if self.washout is None else self.washout

    def fit_baseline(self, runs: Sequence[Run]) -> Baseline:
        """Select a season and fit a baseline, both from `runs` alone, which are part of the data."""
        if (key := tuple(len(run.values) for run in runs)) not in self._baselines:
            if "season" in self.fixed_settings or not self.needs_search:
                periods = [self.fixed_settings.get("season", 0.0)]
            else:
                periods = find_candidate_periods(runs, self.hints.seasons)
            self._baselines[key] = fit_baseline(runs, periods, self.trend)
        return self._baselines[key]


class FittedModel(NamedTuple):
    """A model that maps a sample and the next drivers to the next sample, in data units."""

    model: ESNModel
    settings: Settings  # with at least "model", "season", "trend" and "washout"
    compression_strength: Array  # of the scale on which the errors do not depend on the level


class Candidate(Protocol):
    """A kind of model with its settings selected."""

    def forecast_validation(self, backtest: Backtest) -> Array:
        """Return `(origins, horizon, channels)` forecasts, fitted only to a fold's training runs."""

    def fit_model(self) -> FittedModel:
        """Fit to all the runs of the task."""


class Proposal(NamedTuple):
    """A candidate, its `Backtest.compute_scores`, and the number of settings that it compared."""

    candidate: Candidate
    origin_scores: Array
    trial_count: int


def create_progress_bar(description: str, total: int | None) -> "tqdm":
    """Create a bar that appears after two seconds, and only in a terminal or notebook."""
    from tqdm.auto import tqdm

    return tqdm(desc=description, total=total, delay=2, leave=False, disable=None)
