"""The baseline of a panel: a power transform, the effects of drivers, and the Theta method."""

from typing import NamedTuple, Self

import numpy as np

from resdag._data.arrays import Array
from resdag._data.origins import Indices
from resdag._data.panels import Panel
from resdag.forecaster.panel.effects import DriverBasis, DriverEffects
from resdag.forecaster.panel.scaling import Scaling

_SMOOTHING_RATES = np.array([0.02, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0])
_MAX_REGRESSION_PERIOD = 200  # a longer one has too few cycles to estimate a mean for each phase
_MIN_DRIVER_HISTORY = 2000


class BaselineSettings(NamedTuple):
    """The settings that all series share."""

    periods: tuple[int, ...] = ()  # ascending
    power: float = 0.5
    discount: float = 0.7  # the weight of a seasonal cycle, relative to the next one
    drift_fraction: float = 0.5  # the fraction of the linear slope that is extrapolated

    @property
    def short_period(self) -> int:
        """The first period, limited to bound the size of the readout."""
        return min((*self.periods, 1)[0], 52)

    @property
    def lead_count(self) -> int:
        """The number of steps that the readout corrects."""
        return 28 if self.short_period == 7 else min(max(2 * self.short_period, 8), 52)

    @property
    def regression_period(self) -> int:
        """The period whose phase means the regression on drivers removes."""
        return max((x for x in self.periods if x <= _MAX_REGRESSION_PERIOD), default=1)

    @property
    def window_length(self) -> int:
        """The number of steps before an origin that the Theta method reads."""
        period = max(self.periods, default=1)
        return max(120, min(10 * period, 1100), 3 * period)


class AdjustedPanel(NamedTuple):
    """A panel after the power transform, without the effects of its future drivers."""

    panel: Panel
    scaling: Scaling
    values: Array
    effects: Array  # for each row
    coefficients: Array  # (series, regressors)


class Windows(NamedTuple):
    """The Theta method at several origins. Each field has one row for each origin."""

    level: Array
    slope: Array
    scale: Array  # the recent mean absolute difference, without the season
    rate: Array  # of exponential smoothing
    error: Array  # the recent mean absolute error at lead 1
    last_value: Array
    mean: Array
    observed_count: Array
    drift: Array
    seasons: Array  # (origins, leads)
    differences: Array  # (origins, lags), the oldest first

    def compute_forecasts(self) -> Array:
        """Return the `(origins, leads)` forecasts."""
        return self.level + self.drift * np.arange(1, self.seasons.shape[1] + 1) + self.seasons

    def compute_spreads(self, relative_error: float) -> Array:
        """Return the expected errors. A very short series is assumed to have `relative_error`."""
        leads, count = np.arange(1, self.seasons.shape[1] + 1), self.observed_count
        prior_weight = np.where(count < 6, 1 / count, 0)
        variance = (1 - prior_weight) * self.error**2
        variance += prior_weight * (relative_error * self.level) ** 2
        # The second factor is the uncertainty of the slope.
        return np.asarray(
            (variance * (1 + (leads - 1) * self.rate**2) * (1 + leads / count)) ** 0.5
        )


class Baseline(NamedTuple):
    """The parts of the baseline that are fitted to all series together."""

    settings: BaselineSettings
    basis: DriverBasis
    effects: DriverEffects

    @classmethod
    def fit(cls, panel: Panel, settings: BaselineSettings) -> Self:
        """Fit the prior of the driver effects."""
        basis = DriverBasis.from_panel(panel)
        values = Scaling.from_panel(panel, settings.power).transform_values(panel)
        regressors, period = basis.compute_regressors(panel), settings.regression_period
        return cls(settings, basis, DriverEffects.fit(panel, regressors, values, period))

    @property
    def history_length(self) -> int:
        """The number of steps of each series that a forecast reads."""
        return max(
            self.settings.window_length, _MIN_DRIVER_HISTORY if len(self.effects.means) else 0
        )

    def adjust_panel(self, panel: Panel) -> AdjustedPanel:
        """Transform each series, and subtract the effects of its drivers."""
        scaling = Scaling.from_panel(panel, self.settings.power)
        values, regressors = scaling.transform_values(panel), self.basis.compute_regressors(panel)
        period = self.settings.regression_period
        coefficients = self.effects.compute_coefficients(panel, regressors, values, period)
        effects = np.einsum("ij,ij->i", regressors, panel.repeat_by_series(coefficients))
        return AdjustedPanel(panel, scaling, values - effects, effects, coefficients)

    def fit_windows(
        self, adjusted: AdjustedPanel, series_indices: Indices, stops: Indices, lead_count: int
    ) -> Windows:
        """Fit the Theta method to the rows before each stop. Row `stop - 1` must be observed."""
        from resdag._kernels import theta

        settings, origin_count = self.settings, len(stops)
        starts = np.maximum(adjusted.panel.offsets[series_indices], stops - settings.window_length)
        is_intermittent = adjusted.scaling.is_intermittent[series_indices]
        drift_fractions = np.where(is_intermittent, 0.0, settings.drift_fraction)
        memory = max(33, 2 * settings.regression_period)
        summaries = np.empty((origin_count, theta.SUMMARY_SIZE))
        seasons = np.zeros((origin_count, lead_count))
        differences = np.zeros((origin_count, max(2 * min(settings.short_period, 24) + 1, 8)))
        workspace_length = (stops - starts).max(initial=len(_SMOOTHING_RATES)) + 1
        theta.fit_windows(
            adjusted.values,
            starts,
            stops,
            np.array(settings.periods, np.int64),
            float(settings.discount),
            drift_fractions,
            1 - 1 / np.where(is_intermittent, 4 * memory, memory),
            _SMOOTHING_RATES,
            summaries,
            seasons,
            differences,
            np.empty((6 + len(settings.periods), workspace_length)),
        )
        level, slope, scale, rate, error, last_value, mean, count = summaries.T[:, :, None]
        drift = slope * drift_fractions[:, None]
        return Windows(
            level, slope, scale, rate, error, last_value, mean, count, drift, seasons, differences
        )
