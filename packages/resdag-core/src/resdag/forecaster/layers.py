"""The preprocessing, baseline and clamping layers of the `ESN` forecaster."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from resdag._data.arrays import Array
from resdag.layers import ReservoirCell
from resdag.storage.schema import stored_as

_COMPONENT_COUNT = 8  # the state entries of `BaselineCell` per channel, apart from past seasons


def _register_buffers(module: nn.Module, **arrays: Array) -> None:
    for name, array in arrays.items():
        module.register_buffer(name, torch.tensor(array, dtype=torch.float64))


def compress_values(values: Array, strength: Array | float, inverse: bool = False) -> Array:
    """Apply `Compress` to a NumPy array."""
    if not np.any(strength):
        return values
    return np.asarray(Compress(np.asarray(strength), inverse)(torch.tensor(values)).numpy())


@stored_as("Compress")
class Compress(nn.Module):
    """Compute `sign(x) log(1 + strength |x|) / strength`, or its inverse.

    This stabilizes a variance that grows with the level. A channel of strength 0 is unchanged.
    """

    strength: Tensor

    def __init__(self, strength: Array, inverse: bool = False) -> None:
        super().__init__()
        _register_buffers(self, strength=strength)
        self.inverse = inverse

    def forward(self, x: Tensor) -> Tensor:
        strength = self.strength.where(self.strength > 0, 1)
        magnitude = x.abs() * strength
        magnitude = magnitude.clamp(max=300).expm1() if self.inverse else magnitude.log1p()
        return torch.where(self.strength > 0, x.sign() * magnitude / strength, x)


def compute_season_taps(season: float, blur: float) -> Array:
    """Return the weights of lags 1, 2, ...: a triangle of half-width `blur * season` at `season`."""
    radius = max(1.0, blur * season)
    lags = np.arange(1, math.ceil(season + radius) if season else 1)
    taps = np.maximum(1 - np.abs(lags - season) / radius, 0)
    return np.asarray(taps / (taps.sum() or 1))


@stored_as("SmoothingCell")
class BaselineCell(ReservoirCell):
    """Holt-Winters smoothing of a level, a damped slope and a season, beside the drivers' effect.

    The outputs are the prediction of the next sample, the latest error and, if `season > 0`, the
    next seasonal value and its change. The drivers are those of the next sample, and
    `coefficients` maps them to channels. The phase is inferred from the inputs, not from a time index.

    Each gain is the fraction of the error that is added to its component; for its first `1 / gain`
    updates, a component is a running mean. Errors are clipped to `threshold`, and about three large
    ones in a row restart the level. Each of `parameters` has one value per channel.
    """

    level_gain: Tensor
    season_gain: Tensor
    slope: Tensor
    slope_gain: Tensor
    damping: Tensor
    threshold: Tensor
    is_seasonal: Tensor
    taps: Tensor
    coefficients: Tensor

    def __init__(
        self, season: float, blur: float, coefficients: Array, **parameters: Array
    ) -> None:
        width, taps = len(parameters["slope"]), compute_season_taps(season, blur)
        super().__init__(
            1 + width * (_COMPONENT_COUNT + len(taps)),
            width,
            len(coefficients),
            width * (4 if season else 2),
            torch.float64,
        )
        _register_buffers(self, taps=taps[:, None], coefficients=coefficients, **parameters)
        self.season = season

    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        width = self.feedback_size
        history_start = 1 + _COMPONENT_COUNT * width
        components = state[:, 1:history_start].split(width, 1)
        level, slow_level, slope_offset, mean_error, age, effect, seasonal, mean = components
        count, sample = state[:, :1], drive[:, :width] - effect
        if self.input_size:  # the drivers of the first sample are unknown, so it is skipped
            count, effect = (count - 1).clamp(min=0), drive[:, width:] @ self.coefficients
        level, slow_level = (torch.where(count == 0, sample, x) for x in (level, slow_level))
        error = sample - level - seasonal
        # The first cycle initializes the seasonal component, so it must not update the level too.
        is_initialized = count >= self.season * self.is_seasonal
        clipped = error.clamp(-self.threshold, self.threshold) * is_initialized
        mean_error = mean_error + 0.25 * (clipped - mean_error)
        is_shift = mean_error.abs() > 0.55 * self.threshold
        level = level + error * is_shift
        age, mean_error, clipped = (
            torch.where(is_shift, 0.0, x) for x in (age * (count > 0), mean_error, clipped)
        )
        mean_gain = 1 / (age + 1)
        slope_offset = self.damping * slope_offset + self.level_gain * self.slope_gain * clipped
        slope = self.slope + slope_offset
        next_level = level + torch.maximum(self.level_gain, mean_gain) * clipped + slope
        outputs, history_state = [next_level + effect, clipped], []
        if self.season:
            # A fast level would absorb the seasonal errors, so they are measured from a slow one.
            # A sample that equals its prediction is imputed or fed back, and updates neither.
            slow_level = torch.where(is_shift, level, slow_level)
            slow_error = (level + clipped - slow_level) * (clipped.abs() > 1e-9)
            slow_gain = torch.maximum(self.level_gain.clamp(max=2 / self.season), mean_gain)
            slow_level = slow_level + slow_gain * slow_error + slope
            gain = torch.maximum(self.season_gain, 1 / ((count / self.season).floor() + 1))
            change = torch.where(is_initialized, gain * (1 - slow_gain) * slow_error, error)
            updated, period = seasonal + change * self.is_seasonal, round(self.season)
            history = state[:, history_start:].unflatten(1, (width, -1))
            mean = mean + (updated - history[..., period - 1]) / period
            history = torch.cat([updated[..., None], history[..., :-1]], -1)
            next_seasonal, history_state = (history @ self.taps)[..., 0], [history.flatten(1)]
            outputs[0] = outputs[0] + next_seasonal
            outputs += [next_seasonal - mean, next_seasonal - seasonal]
            seasonal = next_seasonal
        levels = [next_level, slow_level, slope_offset, mean_error, age + 1]
        next_state = [state[:, :1] + 1, *levels, effect, seasonal, mean, *history_state]
        return torch.cat(outputs, 1), torch.cat(next_state, 1)


@stored_as("EnvelopeCell")
class EnvelopeCell(ReservoirCell):
    """Output the bounds of the next sample: `[low, high]`, extended to include every input.

    An input within the bounds does not extend them, so a closed-loop forecast stays bounded. To
    allow for a trend, `growth` is added at each step: to the upper bound if it is positive, and to
    the lower bound if it is negative.
    """

    low: Tensor
    high: Tensor
    growth: Tensor

    def __init__(self, low: Array, high: Array, growth: Array) -> None:
        super().__init__(2 * len(low), len(low), dtype=torch.float64)
        _register_buffers(self, low=low, high=high, growth=growth)

    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        low_offset, high_offset = state.chunk(2, 1)
        low_offset = torch.minimum(low_offset, drive - self.low) + self.growth.clamp(max=0)
        high_offset = torch.maximum(high_offset, drive - self.high) + self.growth.clamp(min=0)
        bounds = torch.cat([self.low + low_offset, self.high + high_offset], 1)
        return bounds, torch.cat([low_offset, high_offset], 1)


@stored_as("WidenBounds")
class WidenBounds(nn.Module):
    """Add `weight` to the bounds for each unit by which a driver is outside `[low, high]`."""

    low: Tensor
    high: Tensor
    weight: Tensor

    def __init__(self, low: Array, high: Array, weight: Array) -> None:
        super().__init__()
        _register_buffers(self, low=low, high=high, weight=weight)

    def forward(self, bounds: Tensor, drivers: Tensor) -> Tensor:
        return bounds + (drivers - drivers.clamp(self.low, self.high)).abs() @ self.weight


@stored_as("Confine")
class Confine(nn.Module):
    """Clamp values to the bounds from an `EnvelopeCell`. NaN becomes the lower bound."""

    def forward(self, x: Tensor, bounds: Tensor) -> Tensor:
        low, high = bounds.chunk(2, -1)
        return torch.where(x > low, torch.minimum(x, high), low)
