"""The shortest history from which a fitted model forecasts about as well as from a long one."""

import math

import numpy as np

from resdag.forecaster.backtest import Backtest
from resdag.forecaster.runs import forecast_from_states, run_on_history
from resdag.forecaster.task import FittedModel

_ORIGIN_COUNT = 16
_HORIZON = 50
# A short history may raise the error by this factor, plus this many standard deviations.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1.5, 0.01


def measure_min_history(fitted: FittedModel, backtest: Backtest) -> int:
    """Halve the history, from the washout down, until the error of the forecasts rises."""
    settings, runs = fitted.settings, backtest.runs
    is_drivers_row_skipped = runs[0].drivers.size > 0 and "level_gain" in settings
    min_length = max(1, math.ceil(settings["season"])) + is_drivers_row_skipped
    length = max(min_length, settings["washout"])
    if settings["model"] == "baseline" or length == min_length:
        return min_length
    horizon = min(_HORIZON, backtest.horizon)
    positions = np.unique(np.linspace(0, len(backtest.origins) - 1, _ORIGIN_COUNT).astype(int))
    origins = backtest.origins[positions]
    values = origins.extract_windows([run.imputed for run in runs], -length, 0)
    drivers = origins.extract_windows([run.drivers for run in runs], -length, 0)

    def compute_error(length: int) -> float:
        _, states = run_on_history(fitted.model, values[:, -length:], drivers[:, -length:])
        future_drivers = backtest.drivers[positions, :horizon]
        forecasts = forecast_from_states(fitted.model, states, values[:, -1:], future_drivers)
        errors = np.abs(forecasts - backtest.targets[positions, :horizon]) / backtest.scale
        return float(np.nanmean(errors))

    max_error = _RELATIVE_TOLERANCE * compute_error(length) + _ABSOLUTE_TOLERANCE
    while length > min_length and compute_error(max(min_length, length // 2)) <= max_error:
        length = max(min_length, length // 2)
    return int(length)
