"""A benchmark of one forecasting method over many chaotic systems."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol, cast

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from resdag._checks import validate_integer, validate_positive
from resdag.core import ESNModel
from resdag.dynamics._attractor import Array, Attractor, SystemSpec, match_name, resolve_system
from resdag.dynamics.orbits import resolve_dt, sample_orbit
from resdag.metrics import backtest, steps_per_lyapunov_time
from resdag.metrics._scales import compute_channel_scale
from resdag.metrics.backtests import Forecaster

type FitFunction = Callable[[Tensor], ESNModel | Forecaster]

# Below this exponent per period, a finite run cannot distinguish chaos from a regular orbit.
_MIN_EXPONENT_PER_PERIOD = 0.01


class Estimator(Forecaster, Protocol):
    """An object with the `fit` and `forecast` methods of `ESN`."""

    def fit(self, series: Tensor, /) -> object: ...


@dataclass(frozen=True, eq=False)
class Survey:
    """The result of `score_systems`. `str()` formats it as a table.

    Attributes:
        valid_times: For each scored system, the valid time from each origin, in Lyapunov times.
        skipped: For each other system, the reason why it was not scored.

    Example:
        >>> survey = resdag.dynamics.Survey({"Lorenz": np.array([8.0, 10.0])}, skipped={})
        >>> survey.mean
        9.0
    """

    valid_times: dict[str, Array]
    skipped: dict[str, str]

    @property
    def mean(self) -> float:
        """The mean valid time over systems, or NaN if none was scored."""
        return float(np.mean([*self.valid_times.values()])) if self.valid_times else math.nan

    def __str__(self) -> str:
        rows = {name: f"{times.mean():6.2f}" for name, times in self.valid_times.items()}
        rows |= {name: f"skipped: {reason}" for name, reason in self.skipped.items()}
        rows["mean"] = f"{self.mean:6.2f} Lyapunov times"
        return "\n".join(f"{name:{max(map(len, rows))}}  {row}" for name, row in rows.items())


def score_systems(
    forecaster: Estimator | FitFunction,
    systems: Iterable[SystemSpec],
    *,
    train_steps: int = 10_000,
    origins: int = 10,
    lyapunov_times: float = 40,
    threshold: float = 0.3,
    dt: Mapping[str, float] | None = None,
    seed: int | None = 0,
    progress: bool = True,
) -> Survey:
    """Fit a new forecaster to each system, and measure its valid time on the following samples.

    Systems that diverge, drift or are not chaotic are skipped.

    Args:
        forecaster: An estimator with the `fit` and `forecast` methods of `ESN`, which is copied for
            each system. Or a function from a float64 `(1, train_steps, features)` series to a
            forecaster that `backtest` accepts.
        systems: tsdynamics systems, classes or case-insensitive names.
        train_steps: Number of training samples.
        origins: Number of forecasts per system.
        lyapunov_times: Length of each forecast, which is also the maximum score.
        threshold: Error threshold of `valid_prediction_time`.
        dt: Sampling intervals by system name. Other systems use the default of `orbit`.
        seed: Selects the starting point on each attractor. None uses torch's global generator.
        progress: If True, show a progress bar.

    Returns:
        The valid times, and the reason for each skipped system.

    Raises:
        ValueError: If a system name is unknown or duplicated, a key of `dt` is not in `systems`, or
            an option is out of range.

    Example:
        >>> esn = resdag.ESN(30, seed=0)
        >>> survey = resdag.dynamics.score_systems(esn, ["Henon"], train_steps=500, progress=False)
        >>> survey.valid_times["Henon"].shape
        (10,)
    """
    instances = [resolve_system(x) for x in ([systems] if isinstance(systems, str) else systems)]
    names = [type(system).__name__ for system in instances]
    dt_keys = list(dt := dt or {})
    dt = {match_name(key, names): validate_positive(f"dt[{key!r}]", dt[key]) for key in dt_keys}
    if len(set(names)) < len(names):
        raise ValueError(f"systems must have unique names, got {names}")
    if dt.keys() - names or len(dt) < len(dt_keys):
        raise ValueError(
            f"The keys of dt must be among the systems {names}, once each, got {dt_keys}"
        )
    train_steps = validate_integer("train_steps", train_steps, 2)
    origins = validate_integer("origins", origins)
    validate_positive("lyapunov_times", lyapunov_times)
    survey = Survey({}, {})
    with tqdm(instances, unit="system", disable=not progress) as progress_bar:
        for system, name in zip(progress_bar, names, strict=True):
            progress_bar.set_description(name)
            try:
                attractor = Attractor.from_system(system)
                if attractor.lambda_max * attractor.period < _MIN_EXPONENT_PER_PERIOD:
                    raise ValueError(f"lambda_max={attractor.lambda_max:.2g} indicates no chaos")
                system_dt = resolve_dt(attractor, dt.get(name))
                lyapunov_steps = steps_per_lyapunov_time(system_dt, attractor.lambda_max)
                horizon = math.ceil(lyapunov_times * lyapunov_steps)
                steps = train_steps + origins * horizon
                series = sample_orbit(attractor, steps, system_dt, seed, torch.float64).series
                train, test = series[0, :train_steps], series[0, train_steps:]
                drift = (test.mean(0) - train.mean(0)).abs()
                if (drift > 2 * compute_channel_scale(train[None])).any():
                    raise ValueError("the mean drifts by over 2 standard deviations after training")
            except ValueError as error:
                survey.skipped[name] = str(error).splitlines()[0]
                continue
            try:
                result = backtest(
                    _fit_forecaster(forecaster, series[:, :train_steps].clone()),
                    series,
                    start=train_steps,
                    horizon=horizon,
                    origins=origins,
                    threshold=threshold,
                )
            except Exception as error:
                error.add_note(f"While forecasting {name}. Completed scores:\n{survey}")
                raise
            survey.valid_times[name] = result.valid_steps / lyapunov_steps
    return survey


def _fit_forecaster(forecaster: Estimator | FitFunction, series: Tensor) -> ESNModel | Forecaster:
    if hasattr(forecaster, "fit"):
        estimator = copy.deepcopy(cast(Estimator, forecaster))
        estimator.fit(series[0])
        return estimator
    return forecaster(series)
