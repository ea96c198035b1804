"""The statistical baseline: a regression on the drivers, plus exponential smoothing.

Naive, seasonal naive, mean, drift and Theta forecasts are all settings of this one model.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from resdag._data.arrays import Array
from resdag._data.origins import Indices, Origins
from resdag.forecaster.layers import BaselineCell, compress_values, compute_season_taps
from resdag.forecaster.runs import Run
from resdag.forecaster.summary import compute_moving_average


class Smoothing(NamedTuple):
    """One channel's parameters of `BaselineCell`, in the order that the kernel reads them."""

    level_gain: float
    season_gain: float
    slope: float = 0.0
    slope_gain: float = 0.0
    damping: float = 1.0
    threshold: float = 1e100


class Season(NamedTuple):
    """A period in samples, or 0, and the fraction of it over which phases are averaged."""

    period: float = 0.0
    blur: float = 0.0


class Samples(NamedTuple):
    """Several runs, concatenated."""

    values: Array
    drivers: Array
    counts: Indices  # the `count` of `BaselineCell` at each sample
    remaining_counts: Indices  # the number of samples from each one to the end of its run

    @classmethod
    def from_runs(cls, runs: Sequence[Run]) -> Self:
        values = np.concatenate([x for run in runs for x in (run.imputed[:1], run.values[1:])])
        drivers = np.concatenate([run.drivers for run in runs])
        lengths = [len(run.values) for run in runs]
        indices = np.concatenate([np.arange(length) for length in lengths])
        remaining_counts = np.repeat(lengths, lengths) - indices
        return cls(values, drivers, indices - (drivers.size > 0), remaining_counts)

    def forecast(
        self,
        values: Array,
        season: Season,
        grid: Sequence[Smoothing],
        origins: Indices,
        leads: Indices,
    ) -> Array:
        """Return the `(grid, origins, leads)` forecasts of one column. Lead 0 is the origin."""
        from resdag._kernels.smoothing import forecast_smoothing  # imports Numba

        taps = compute_season_taps(*season)
        lags = np.flatnonzero(taps) + 1
        forecasts = np.empty((len(grid), len(origins), len(leads)))
        arguments = np.array(grid, float), float(season.period), lags, taps[lags - 1]
        forecast_smoothing(values.copy(), self.counts, *arguments, origins, leads, forecasts)
        return forecasts


class ChannelModel(NamedTuple):
    """One channel's baseline. It models `compress(values / scale)`, less the drivers' effect."""

    season: Season
    smoothing: Smoothing
    compression: float  # the strength for `values / scale`
    scale: float
    coefficients: Array  # the effect of one unit of each driver
    spread: float = 0.0  # the range of the encoded values

    def compute_effect(self, drivers: Array) -> Array:
        return drivers @ self.coefficients

    def encode_values(self, values: Array, drivers: Array) -> Array:
        return compress_values(values / self.scale, self.compression) - self.compute_effect(drivers)

    def decode_values(self, values: Array, drivers: Array) -> Array:
        compressed = values + self.compute_effect(drivers)
        return compress_values(compressed, self.compression, inverse=True) * self.scale


class Baseline(NamedTuple):
    """A model for each channel. The seasonal channels share one season."""

    channels: Sequence[ChannelModel]

    @property
    def season(self) -> Season:
        return max(channel.season for channel in self.channels)

    @property
    def compression_strength(self) -> Array:
        return np.array([channel.compression / channel.scale for channel in self.channels])

    @property
    def slope(self) -> Array:
        """The long-term slope of each channel, in compressed data units."""
        return np.array([channel.smoothing.slope * channel.scale for channel in self.channels])

    def get_settings(self) -> dict[str, Any]:
        """Return the settings for `summary`. One that differs between channels is a list."""
        names = ["level_gain", *["season_gain"] * bool(self.season.period)]
        names += ["slope_gain", "damping"] * bool(self.slope.any())
        columns = {name: [getattr(c.smoothing, name) for c in self.channels] for name in names}
        columns["compression"] = [channel.compression for channel in self.channels]
        settings = {k: values if len({*values}) > 1 else values[0] for k, values in columns.items()}
        blur = {"blur": self.season.blur} if self.season.blur else {}
        return {**settings, "season": self.season.period, **blur}

    def limit_level_gain(self, max_gain: float) -> Self:
        """Return a baseline with a slower level, which leaves more for a reservoir to model."""
        channels = list(self.channels)
        for index, channel in enumerate(channels):
            if channel.smoothing.level_gain > max_gain:  # its errors exceed the fitted threshold
                smoothing = Smoothing(max_gain, *channel.smoothing[1:-1], channel.spread)
                channels[index] = channel._replace(smoothing=smoothing)
        return type(self)(channels)

    def create_cell(self, std: Array, driver_std: Array) -> BaselineCell:
        """Return the cell for compressed values and drivers that were divided by these scales."""
        table = np.array([channel.smoothing for channel in self.channels])
        parameters = dict(zip(Smoothing._fields, table.T, strict=True))
        factor = np.array([channel.scale for channel in self.channels]) / std
        for name in ("slope", "threshold"):
            parameters[name] = parameters[name] * factor
        parameters["is_seasonal"] = np.array([c.season.period > 0 for c in self.channels], float)
        coefficients = np.stack([c.coefficients * driver_std for c in self.channels], 1) * factor
        return BaselineCell(*self.season, coefficients, **parameters)

    def estimate_output_scales(self, run: Run) -> Array:
        """Return the `(outputs, channels)` scales of the cell's other outputs, in data units."""
        samples, rows = Samples.from_runs([run]), np.arange(1, len(run.values))
        scales = []
        for channel, values in zip(self.channels, run.imputed.T, strict=True):
            encoded = channel.encode_values(values, run.drivers)
            season, grid = channel.season, [channel.smoothing]
            predicted = samples.forecast(encoded, season, grid, rows, np.zeros(1, np.int64))[0]
            start = min(int(season.period), len(rows) - 1)
            errors, predicted = (encoded[rows, None] - predicted)[start:], predicted[start:]
            average = compute_moving_average(predicted, season.period)
            seasonal = (predicted[-len(average) :] - average)[:, 0]
            parts = errors, seasonal, np.diff(predicted, axis=0, prepend=predicted[:1])
            scales.append([part.std() * channel.scale for part in parts])
        return np.array(scales).T[: 3 if self.season.period else 1]

    def forecast(self, runs: Sequence[Run], origins: Origins, horizon: int) -> Array:
        """Return the `(origins, horizon, channels)` forecasts, each from the earlier samples."""
        samples, leads = Samples.from_runs(runs), np.arange(horizon)
        starts = np.cumsum([0, *(len(run.values) for run in runs)])
        indices = starts[origins.run_indices] + origins.sample_indices
        drivers = origins.extract_windows([run.drivers for run in runs], 0, horizon)
        forecasts = []
        for channel, values in zip(self.channels, samples.values.T, strict=True):
            encoded = channel.encode_values(values, samples.drivers)
            forecast = samples.forecast(
                encoded, channel.season, [channel.smoothing], indices, leads
            )
            forecasts.append(channel.decode_values(forecast[0], drivers))
        return np.stack(forecasts, 2)
