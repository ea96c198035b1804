"""A fitted panel model, which forecasts any series from its recent history."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from resdag._data.arrays import Array
from resdag._data.panels import Panel
from resdag.core import ESNModel
from resdag.forecaster.panel.baseline import Baseline, BaselineSettings
from resdag.forecaster.panel.effects import DriverBasis, DriverEffects
from resdag.forecaster.panel.features import FeatureMap, prepare_past_drivers
from resdag.forecaster.panel.quantiles import interpolate_quantiles
from resdag.forecaster.panel.threads import limit_threads
from resdag.storage.schema import StoredFields

_MAX_PERIOD = 2**50


def get_batch_row_count(driver_count: int) -> int:
    """Return the number of rows to process at once, which bounds the memory of their regressors."""
    return 2**21 // max(8, driver_count)


@dataclass(frozen=True, eq=False)
class PanelModel:
    """A baseline, and a correction and error quantiles for smooth and for intermittent series."""

    baseline: Baseline
    feature_map: FeatureMap
    weights: Array  # (2, features, leads)
    quantile_tables: Array  # (2, scores, leads), in units of the baseline's spread
    relative_error: float  # typical of the training series; used for a very short series
    settings: dict[str, Any]
    scores: dict[str, float]  # on the validation period

    @property
    def model(self) -> ESNModel:
        """The shared reservoir."""
        return self.feature_map.reservoir

    def format_summary(self, title: str, arguments: Mapping[str, object]) -> str:
        """Describe the settings, and the validation errors with and without the readout."""
        scores = self.scores
        lines = [f"{title}, fitted to {scores['series']:,} series"]
        for name, value in self.settings.items():
            lines.append(
                f"  {name:16} {value}{'' if arguments.get(name) is None else '  (specified)'}"
            )
        lines += [
            f"Error over {scores['horizon']} steps from {scores['origins']:,} validation origins, "
            "in mean absolute differences:",
            f"  {'this model':16} {scores['error']:.3g}",
            f"  {'baseline':16} {scores['baseline_error']:.3g}  (without the readout)",
        ]
        return "\n".join(lines)

    @limit_threads()
    def forecast(
        self, history: Panel, future_drivers: Array, probabilities: Sequence[float] = ()
    ) -> Array:
        """Return the point forecast and each quantile, as `(1 + quantiles, series, horizon)`.

        `future_drivers` is `(series, horizon, width)`. A series without a value gives NaN.
        """
        shape = 1 + len(probabilities), *future_drivers.shape[:2]
        forecasts = np.full(shape, np.nan)
        history = history.select_tails(self.baseline.history_length)
        observed = np.flatnonzero(history.find_observed_stops() > history.offsets[:-1])
        gaps = (history.offsets[1:] - history.find_observed_stops())[observed]
        # Series are batched by their trailing gap, so that a long one does not slow the others.
        costs = np.log2(history.lengths[observed] + gaps + shape[2] + 32).astype(np.int64)
        row_count = get_batch_row_count(future_drivers.shape[2])
        for cost in np.unique(costs):
            group, batch_size = observed[costs == cost], max(1, row_count >> int(cost))
            for start in range(0, len(group), batch_size):
                indices = group[start : start + batch_size]
                forecasts[:, indices] = self._forecast_batch(
                    history.select_series(indices), future_drivers[indices], probabilities
                )
        return forecasts

    def _forecast_batch(
        self, panel: Panel, future_drivers: Array, probabilities: Sequence[float]
    ) -> Array:
        baseline, period = self.baseline, self.baseline.settings.short_period
        adjusted, indices = baseline.adjust_panel(panel), np.arange(len(panel))
        stops, lead_count = panel.find_observed_stops(), self.weights.shape[2]
        # A forecast starts at the last observed value, and continues through a trailing gap.
        leads = (panel.offsets[1:] - stops)[:, None] + np.arange(future_drivers.shape[1])
        windows = baseline.fit_windows(adjusted, indices, stops, max(leads.max() + 1, lead_count))
        features = self.feature_map.compute_features(
            adjusted, prepare_past_drivers(panel), indices, stops, windows, period
        )
        groups = adjusted.scaling.is_intermittent.astype(np.int64)
        products = torch.from_numpy(features).double() @ torch.from_numpy(self.weights)
        corrections = products.numpy()[groups, indices] * windows.scale
        # Beyond the readout's last lead, its last cycle repeats, or else that lead.
        cycle = period if period in baseline.settings.periods else 1
        repeated = lead_count - cycle + (leads - lead_count) % cycle
        readout_leads, rows = np.where(leads < lead_count, leads, repeated), indices[:, None]
        regressors = baseline.basis.compute_future_regressors(panel, future_drivers)
        center = windows.compute_forecasts()[rows, leads] + corrections[rows, readout_leads]
        center += np.matvec(regressors, adjusted.coefficients)
        if not probabilities:
            return adjusted.scaling.restore_values(center[None], indices)
        tables = np.stack(
            [interpolate_quantiles(x, probabilities) for x in self.quantile_tables], 1
        )
        spreads = windows.compute_spreads(self.relative_error)[rows, leads]
        quantiles = center + tables[:, groups[:, None], readout_leads] * spreads
        # The pooled errors do not have the probability mass that an intermittent series has at 0.
        zero_fractions = np.where(groups, adjusted.scaling.zero_fractions, 0)
        is_zero = (np.array(probabilities)[:, None] < zero_fractions)[..., None]
        quantiles[is_zero & (center < 1.5 * spreads) & (quantiles > 0)] = 0
        return adjusted.scaling.restore_values(np.stack([center, *quantiles]), indices)

    def encode_fields(self) -> dict[str, object]:
        """Return everything but the reservoir as values that a model file can store."""
        settings, basis, effects = self.baseline
        return {
            "baseline": [list(settings), list(basis), list(effects)],
            "static": list(self.feature_map[1:]),
            "weights": self.weights,
            "quantile_tables": self.quantile_tables,
            "relative_error": self.relative_error,
            "settings": self.settings,
            "scores": self.scores,
        }

    @classmethod
    def from_encoded_fields(cls, reservoir: ESNModel, fields: StoredFields) -> Self:
        """Invert `encode_fields`."""
        (periods, *settings), basis, effects = fields["baseline"]
        if len(periods) > 4 or not all(type(x) is int and 2 <= x <= _MAX_PERIOD for x in periods):
            raise ValueError(f"its periods must be up to 4 integers of at least 2, got {periods}")
        baseline = Baseline(
            BaselineSettings(tuple(periods), *map(float, settings)),
            DriverBasis(*basis),
            DriverEffects(*effects),
        )
        return cls(
            baseline,
            FeatureMap(reservoir, *fields["static"]),
            fields["weights"],
            fields["quantile_tables"],
            float(fields["relative_error"]),
            dict(fields["settings"]),
            dict(fields["scores"]),
        )
