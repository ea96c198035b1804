"""The readout's features at an origin: recent differences, context and the reservoir's state."""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from resdag._data.arrays import Array, compute_scale
from resdag._data.origins import Indices
from resdag._data.panels import Panel
from resdag.core import ESNModel, reservoir_input
from resdag.engine import Schedule
from resdag.forecaster.cells import CellConfig
from resdag.forecaster.panel.baseline import AdjustedPanel, Windows

type Matrix = NDArray[np.float32]

RESERVOIR_DEFAULTS = {
    "reservoir_size": 200,
    "spectral_radius": 0.8,
    "feedback_scale": 1.5,
    "input_scale": 1.0,
    "bias_scale": 2.0,
}
MIN_SCALE = 1e-13  # of a transformed series, whose magnitude is about 1
_RESERVOIR_STEP_COUNT = 8
_PAST_DRIVER_WINDOW = 24
_CONTEXT_WIDTH = 5
_MAX_FEATURE = 6.0  # limits the leverage of an outlier


def _compute_context(windows: Windows, scale: Array, powers: Array) -> Array:
    """Return `_CONTEXT_WIDTH` columns of about unit size, which the series' magnitude cancels in."""
    relative_scale = scale / powers / np.maximum(np.abs(windows.level), scale)
    columns = [
        np.log(relative_scale) / 2 + 1.2,
        2 * windows.slope / scale,
        2 * (windows.level - windows.last_value) / scale,
        3 * windows.rate - 1.5,
        np.arcsinh((windows.level - windows.mean) / scale) / 2,
    ]
    return np.hstack(columns)


def prepare_past_drivers(panel: Panel) -> Array:
    """Return the past drivers without gaps, in units of their series' mean absolute difference."""
    drivers = np.nan_to_num(panel.fill_gaps(panel.past_drivers))
    differences = np.abs(drivers - np.roll(drivers, 1, 0))
    differences[panel.offsets[:-1]] = np.nan
    scales = panel.compute_means(differences)
    return np.asarray(drivers / panel.repeat_by_series(np.where(scales > 0, scales, np.inf)))


class FeatureMap(NamedTuple):
    """The shared reservoir, and the standardization of the static drivers."""

    reservoir: ESNModel
    static_centers: Array
    static_scales: Array

    @classmethod
    def from_panel(cls, panel: Panel, cell_config: CellConfig) -> Self:
        """Build the reservoir for the drivers of `panel`."""
        static = np.arcsinh(panel.static_drivers)  # sizes and prices are often heavy-tailed
        centers = np.nansum(static, 0) / np.maximum((~np.isnan(static)).sum(0), 1)
        static = np.where(np.isnan(static), centers, static)
        # An indicator keeps its scale, so that a rare category is penalized.
        scales = np.maximum(compute_scale(static), np.ptp(static, axis=0) / 2)
        defaults = {k: v for k, v in RESERVOIR_DEFAULTS.items() if cell_config.is_tunable(k)}
        size = (defaults | cell_config.fixed_settings).get("reservoir_size")
        settings: dict[str, object] = dict(defaults)
        if cell_config.is_tunable("leak_rate") and isinstance(size, int) and size > 0:
            settings["leak_rate"] = np.linspace(1, 0.1, size).tolist()
        widths = 1 + panel.past_drivers.shape[1], _CONTEXT_WIDTH + static.shape[1]
        inputs = [reservoir_input(width, torch.float32) for width in widths]
        layer = cell_config.build_layer(*widths, settings).float()
        return cls(ESNModel(inputs, layer(*inputs)).eval(), centers, scales)

    @torch.no_grad()
    def _run_reservoir(self, sequences: Array, context: Array) -> Matrix:
        """Return the state after each sequence. The context is a constant second input."""
        step_count = sequences.shape[1]
        # The weights shrink with the input width, which static drivers must not do to the context.
        gain = (context.shape[1] / _CONTEXT_WIDTH) ** 0.5
        constant = torch.from_numpy(gain * context).float()[:, None].expand(-1, step_count, -1)
        schedule = Schedule.from_counts(step_count, keep_from=step_count - 1)
        inputs = [torch.from_numpy(sequences).float(), constant]
        outputs, _ = self.reservoir.system.run(inputs, schedule)
        return np.asarray(outputs[0][:, 0].numpy())

    def compute_features(
        self,
        adjusted: AdjustedPanel,
        past_drivers: Array,
        series_indices: Indices,
        stops: Indices,
        windows: Windows,
        season_count: int,
    ) -> Matrix:
        """Return the `(origins, features)` matrix, from the rows before each stop."""
        panel, scale = adjusted.panel, np.maximum(windows.scale, MIN_SCALE)
        static = np.arcsinh(panel.static_drivers[series_indices]) - self.static_centers
        context = _compute_context(windows, scale, adjusted.scaling.powers[series_indices, None])
        context = np.hstack([context, np.nan_to_num(static / self.static_scales)])
        rows = stops[:, None] + np.arange(-_PAST_DRIVER_WINDOW, 0)
        past = past_drivers[np.maximum(rows, panel.offsets[series_indices, None])]
        past = past[:, -_RESERVOIR_STEP_COUNT:] - past.mean(1, keepdims=True)
        differences, past, context = (
            x.clip(-_MAX_FEATURE, _MAX_FEATURE)
            for x in (windows.differences / scale, past, context)
        )
        sequences = np.concatenate([differences[:, -_RESERVOIR_STEP_COUNT:, None], past], 2)
        columns = [
            differences,
            past.reshape(len(past), -1),
            (windows.seasons[:, :season_count] / scale).clip(-20, 20),
            context,
            self._run_reservoir(sequences, context),
            np.ones_like(scale),
        ]
        return np.concatenate(columns, 1, dtype=np.float32)
