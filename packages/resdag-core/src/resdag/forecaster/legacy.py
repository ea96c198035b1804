"""The parts of an `ESN` that only files of format versions 1 and 2 contain."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from resdag._data.arrays import Array
from resdag.core import ESNModel
from resdag.forecaster.layers import compress_values
from resdag.forecaster.outliers import OutlierRule
from resdag.layers import ReservoirCell
from resdag.storage.schema import stored_as


@stored_as("BaselineCell")
class LegacyBaselineCell(ReservoirCell):
    """A `BaselineCell` with one level, shared gains, no damping, no clipping and no drivers."""

    slope: Tensor
    taps: Tensor
    level_gain: float
    slope_gain: float
    season: float
    season_gain: float

    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        width = self.feedback_size
        count, seasonal_state = state[:, :1], []
        level, slope_offset, seasonal, seasonal_mean = state[:, 1 : 1 + 4 * width].split(width, 1)
        level = torch.where(count == 0, drive, level)
        error = drive - level - seasonal
        # The first cycle initializes the seasonal component, so it must not update the level too.
        is_initialized = (count >= self.season).to(count.dtype)
        level_gain = is_initialized * (1 / (count + 1)).clamp(min=self.level_gain)
        slope_gain = (self.slope != 0) * (is_initialized * self.level_gain * self.slope_gain)
        slope_offset = slope_offset + slope_gain * error
        level = level + level_gain * error + self.slope + slope_offset
        outputs = [level, error * is_initialized]
        if self.season:
            cycle_count, period = (count / self.season).floor(), round(self.season)
            season_gain = (1 / (cycle_count + 1)).clamp(min=self.season_gain) * (1 - level_gain)
            history = state[:, 1 + 4 * width :].unflatten(1, (width, -1))
            updated = seasonal + season_gain * error
            seasonal_mean = seasonal_mean + (updated - history[..., period - 1]) / period
            history = torch.cat([updated[..., None], history[..., :-1]], -1)
            next_seasonal, seasonal_state = (history @ self.taps)[..., 0], [history.flatten(1)]
            outputs = [
                level + next_seasonal,
                outputs[1],
                next_seasonal - seasonal_mean,
                next_seasonal - seasonal,
            ]
            seasonal = next_seasonal
        return torch.cat(outputs, 1), torch.cat(
            [count + 1, level, slope_offset, seasonal, seasonal_mean, *seasonal_state], 1
        )


class LegacyCalibration(NamedTuple):
    """Absolute validation errors by lead time. Files store the fields by position.

    Beyond the last lead time, the interval width grows with the square root of the lead time if
    `is_random_walk`, and is constant otherwise.
    """

    lead_times: Array  # consecutive at first, then geometrically spaced
    errors: Array  # (lead times, origins, channels), measured after `Compress`
    compression_strength: Array
    is_random_walk: bool  # True if the model tracks a moving level
    lower_limit: Array  # 0 for a non-negative channel, otherwise -inf

    @property
    def history_length(self) -> int:
        return 0

    def compute_quantiles(
        self, forecast: Array, probabilities: Sequence[float], history: Array
    ) -> list[Array]:
        """Return the bound of the symmetric interval that ends at each probability."""
        return [self._compute_bounds(forecast, abs(2 * p - 1))[int(p > 0.5)] for p in probabilities]

    def _compute_bounds(self, forecast: Array, level: float) -> tuple[Array, Array]:
        """Return the lower and upper bounds for a `(batch, horizon, channels)` forecast."""
        from scipy.optimize import isotonic_regression

        steps, strength = np.arange(1, forecast.shape[1] + 1), self.compression_strength
        half_widths = np.empty(forecast.shape[1:])
        for half_width, errors in zip(half_widths.T, np.moveaxis(self.errors, 2, 0), strict=True):
            samples = [row[np.isfinite(row)] for row in errors]
            # "weibull" is the conformal quantile: a new error is smaller with probability `level`.
            quantiles = [np.quantile(sample, level, method="weibull") for sample in samples]
            monotone = isotonic_regression(quantiles, weights=[len(x) for x in samples]).x
            half_width[:] = np.interp(steps, self.lead_times, monotone)
        if self.is_random_walk:
            half_widths *= np.sqrt(np.maximum(1, steps / self.lead_times[-1]))[:, None]
        center = compress_values(forecast, strength)
        lower = compress_values(center - half_widths, strength, inverse=True)
        upper = compress_values(center + half_widths, strength, inverse=True)
        lower = np.where(forecast >= self.lower_limit, np.maximum(lower, self.lower_limit), lower)
        return np.minimum(lower, forecast), np.maximum(upper, forecast)


def migrate_entries(model: ESNModel, entries: Any) -> Any:
    """Convert the `esn` metadata of format versions 1 and 2, a list, to the current dict."""
    if isinstance(entries, dict):
        return entries
    arguments, settings, scores, calibration, (states, sample, layout), columns = entries
    width, driver_width = model.input_widths[0], sum(model.input_widths[1:])
    drivers = np.full((len(sample), 1, driver_width), np.nan)
    min_history = math.ceil(max(1, min(settings["washout"], 10), settings["season"]))
    fields = {
        "settings": {**settings, "min_history": min_history},
        "scores": scores,
        "calibration": calibration,
        "is_legacy": True,
        "outlier_rule": OutlierRule.create_unlimited(width, driver_width),
        "training_digests": None,
        "outliers": np.empty((0, 3), np.int64),
        "origin": [states, sample, states, sample, sample, drivers, 0],
    }
    return {
        "arguments": arguments,
        "predictor": fields,
        "layout": layout,
        "driver_columns": columns,
    }
