"""Selection of the baseline's parameters by the errors of its forecasts of the training data."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from resdag._data.arrays import Array, compute_scale
from resdag._data.origins import Origins
from resdag.forecaster.baseline import Baseline, ChannelModel, Samples, Season, Smoothing
from resdag.forecaster.runs import Run, select_recent_runs
from resdag.forecaster.summary import (
    COMPRESSIONS,
    compute_moving_average,
    compute_slope,
    detect_drift,
    detect_intermittency,
)

_LEVEL_GAINS = (0.003, 0.01, 0.03, 0.06, 0.12, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0)
_SEASON_GAINS = (0.03, 0.1, 0.2, 0.35, 0.6, 1.0)
_BLURS = (0.0, 0.02, 0.06)
_MIN_BLURRED_PERIOD = 50
_MAX_ORIGINS = 300
_MAX_VALUES = 24_000  # over all channels
_NO_THRESHOLD = Smoothing(0, 0).threshold
_MAX_LEAD = 24  # or one season, up to 64


class _Trend(NamedTuple):
    slope_fraction: float
    slope_gain: float = 0.0
    damping: float = 1.0


_NO_TREND, _LINEAR_TREND = _Trend(0.0), _Trend(1.0)
_TRENDS = (
    _Trend(0.5),
    _LINEAR_TREND,
    _Trend(1.0, 0.02),
    _Trend(0.5, 0.2, 0.9),
    _Trend(1.0, 0.3, 0.9),
)


class _Result(NamedTuple):
    loss: float
    model: ChannelModel
    trend: _Trend


def fit_baseline(runs: Sequence[Run], periods: Sequence[float], trend: bool | None) -> Baseline:
    """Fit a baseline whose season is one of `periods`, in which 0 means none."""
    sample_count = max(_MAX_VALUES // runs[0].values.shape[1], 500, int(4 * max(periods)))
    runs = select_recent_runs(runs, sample_count, 0)
    samples = Samples.from_runs(runs)
    longest_run = max(reversed(runs), key=lambda run: len(run.values))
    searches = [
        _ChannelSearch(samples, longest_run, index, max(periods), trend)
        for index in range(samples.values.shape[1])
    ]
    seasons = [
        Season(period, blur)
        for period in periods
        for blur in (_BLURS if period >= _MIN_BLURRED_PERIOD else (0.0,))
    ]
    table = [[search.screen_season(season) for search in searches] for season in seasons]
    if 0 in periods:  # then each channel may do without the season
        plain_results = table[seasons.index(Season())]
        table = [list(map(_select_best, zip(plain_results, row, strict=True))) for row in table]
    results = min(table, key=lambda row: sum(result.loss for result in row))
    return Baseline([s.refine_model(r) for s, r in zip(searches, results, strict=True)])


def _select_best(results: Sequence[_Result]) -> _Result:
    return min(results, key=lambda result: result.loss)


class _ChannelSearch:
    """Compares one channel's models on the same origins, with a penalty for what each one fits."""

    def __init__(
        self, samples: Samples, run: Run, index: int, max_period: float, trend: bool | None
    ) -> None:
        self.samples, self.values, self.trend = samples, samples.values[:, index], trend
        self.run_values, self.run_drivers = run.imputed[:, index], run.drivers
        observed = self.values[~np.isnan(self.values)]
        observed = observed if len(observed) else self.run_values
        self.is_intermittent = bool(detect_intermittency(observed[:, None])[0])
        self.std = float(compute_scale(observed[:, None])[0])
        # Compression has no effect on a series that varies by a small fraction of its level.
        is_variable = 0 <= observed.min() < 0.75 * observed.max() and not self.is_intermittent
        self.compressions = COMPRESSIONS if is_variable else (0.0,)
        self.scale = float(observed.mean()) if is_variable else self.std

        length = len(self.run_values)
        is_origin = ~np.isnan(self.values) & (samples.counts > 0)
        for min_count in (max_period, length // 5):
            if (is_late := is_origin & (samples.counts >= min_count)).any():
                is_origin = is_late
        origins = Origins.from_runs([np.flatnonzero(is_origin) if is_origin.any() else [1]])
        self.origin_count = len(origins)
        self.origins = origins.select_stratified(min(len(origins), _MAX_ORIGINS)).sample_indices
        horizon = np.clip(
            min(length // 8, self.origin_count // 3), 1, max(_MAX_LEAD, min(max_period, 64))
        )
        self.leads = np.unique(np.geomspace(1, horizon, 9).round().astype(np.int64)) - 1
        rows = np.minimum(self.origins[:, None] + self.leads, len(self.values) - 1)
        is_in_run = self.leads < samples.remaining_counts[self.origins, None]
        self.is_scored = is_in_run & ~np.isnan(self.values[rows])
        self.targets, self.drivers = self.values[rows], samples.drivers[rows]
        # Later origins resemble the future more, and their seasonal estimates have converged.
        weights = self.is_scored * np.linspace(1, 5, len(rows))[:, None]
        self.weights = weights / np.maximum(weights.sum(0), 1)

    def screen_season(self, season: Season) -> _Result:
        """Return the best model with `season` on a coarse grid."""
        results = []
        gains = list(product((0.01, 0.12, 0.45, 1.0), (0.1, 0.6)[: 1 + bool(season.period)]))
        for compression in self.compressions:
            no_effect = np.zeros(self.drivers.shape[2])
            model = ChannelModel(season, Smoothing(0, 0), compression, self.scale, no_effect)
            models = [model]
            if len(no_effect):  # a slow level suits a stationary remainder, a fast one any other
                starts = [model._replace(smoothing=Smoothing(gain, 0.1)) for gain in (0.01, 0.6)]
                models = list(map(self._fit_coefficients, starts))
            results += [self._search_grid(m, gains, [_LINEAR_TREND]) for m in models]
        return _select_best(results)

    def refine_model(self, result: _Result) -> ChannelModel:
        """Search the fine grid around `result`, and set the threshold for outliers and shifts."""
        model = result.model
        gains = list(product(_LEVEL_GAINS, _SEASON_GAINS if model.season.period else [0.0]))
        if len(model.coefficients):
            model = self._fit_coefficients(model)
        spread = np.ptp(model.encode_values(self.run_values, self.run_drivers))
        model = model._replace(spread=float(spread) or _NO_THRESHOLD)
        best = self._search_grid(model, gains, _TRENDS)
        if self.is_intermittent:
            return best.model
        tight, loose = self._compute_thresholds(best.model)
        if tight < loose:  # the training data have large errors: test whether clipping them helps
            robust = self._search_grid(model, gains, [best.trend], tight)
            if robust.loss < best.loss - 0.01:
                return robust.model
        return best.model._replace(smoothing=best.model.smoothing._replace(threshold=loose))

    def _search_grid(
        self,
        model: ChannelModel,
        gains: Sequence[tuple[float, float]],
        trends: Sequence[_Trend],
        threshold: float = _NO_THRESHOLD,
    ) -> _Result:
        """Return the best combination of a `(level_gain, season_gain)` and a trend, or none."""
        encoded = model.encode_values(self.run_values, self.run_drivers)[:, None]
        average = compute_moving_average(encoded, model.season.period)
        slope = float(compute_slope(average)[0]) if len(average) > 1 else 0.0
        if self.trend is False or not (self.trend or detect_drift(encoded, model.season.period)[0]):
            trends = [_NO_TREND]
        elif not self.trend:
            trends = list(dict.fromkeys([_NO_TREND, *trends]))
        options = list(product(trends, gains))
        grid = [
            Smoothing(*pair, trend.slope_fraction * slope, *trend[1:], threshold)
            for trend, pair in options
        ]
        # The slope was fitted to these targets, and the optimism of that grows with the lead.
        slope_penalty = 2 * (1 + self.leads.mean())
        penalties = np.array(
            [
                slope_penalty * trend.slope_fraction + 10 * (trend.slope_gain > 0) + 3 * season_gain
                for trend, (_, season_gain) in options
            ]
        )
        penalties += bool(model.season.period) + 2 * bool(model.compression)
        penalties += np.count_nonzero(model.coefficients) / 2
        losses = self._compute_losses(model, grid) + penalties / max(self.origin_count - 2, 0.5)
        if self.is_intermittent:  # the zeros carry little evidence, and a few events may coincide
            choices = [
                1.5 * model.season.period**0.5
                + 4 * season_gain
                + 8 * level_gain**0.5
                + 2 * trend.slope_fraction
                for trend, (level_gain, season_gain) in options
            ]
            losses += np.array(choices) / max(1, (self.values > 0).sum())
        # Constant penalties select the simplest of several models that are practically equal.
        losses += 0.005 * (bool(model.season.period) + bool(model.compression))
        losses += 1e-7 * np.arange(len(grid))
        index = int(losses.argmin())
        return _Result(losses[index], model._replace(smoothing=grid[index]), options[index][0])

    def _compute_losses(self, model: ChannelModel, grid: Sequence[Smoothing]) -> Array:
        """Return the mean over the leads of the log mean absolute error."""
        encoded = model.encode_values(self.values, self.samples.drivers)
        forecasts = self.samples.forecast(encoded, model.season, grid, self.origins, self.leads)
        errors = np.abs(model.decode_values(forecasts, self.drivers) - self.targets) / self.std
        # The absolute error of an intermittent series is smallest for a forecast of zero.
        exponent = 2 if self.is_intermittent else 1
        errors = np.where(self.is_scored, np.minimum(errors, 1e6), 0) ** exponent
        mean_errors = np.einsum("gol,ol->gl", errors, self.weights) ** (1 / exponent)
        return np.asarray(np.log(mean_errors + 1e-8).mean(1))

    def _compute_innovations(self, model: ChannelModel, column: Array) -> Array:
        """Return the one-step errors of smoothing `column`, where the channel is observed."""
        is_missing = np.isnan(self.values)
        rows = np.flatnonzero(~is_missing & (self.samples.counts >= max(1, model.season.period)))
        if not len(rows):
            return np.zeros(1)
        column, leads = np.where(is_missing, np.nan, column), np.zeros(1, np.int64)
        forecasts = self.samples.forecast(column, model.season, [model.smoothing], rows, leads)
        return np.asarray(column[rows] - forecasts[0, :, 0])

    def _fit_coefficients(self, model: ChannelModel) -> ChannelModel:
        """Regress the channel's innovations on the drivers', which is generalized least squares."""
        drivers, no_effect = self.samples.drivers, 0 * model.coefficients
        linear = model._replace(smoothing=Smoothing(*model.smoothing[:2]), coefficients=no_effect)
        driver_scale = compute_scale(drivers)
        columns = [linear.encode_values(self.values, drivers), self.samples.counts.astype(float)]
        columns += list(((drivers - drivers[0]) / driver_scale).T)
        table = np.stack([self._compute_innovations(linear, column) for column in columns], 1)
        time = table[:, 1:2] / (np.linalg.norm(table[:, 1]) or 1)
        table -= time @ (time.T @ table)  # a trend is no evidence of an effect
        weights = _solve_ridge(table[:, 2:], table[:, 0])
        is_variable = table[:, 2:].std(0) > 1e-8
        return model._replace(coefficients=weights * is_variable / driver_scale)

    def _compute_thresholds(self, model: ChannelModel) -> tuple[float, float]:
        """Return a threshold of four standard errors, and one that the training data never trip."""
        from scipy.signal import lfilter

        encoded = model.encode_values(self.values, self.samples.drivers)
        errors = self._compute_innovations(model, encoded)
        # The second term leaves room to adapt if the training data were predicted exactly.
        steps = np.diff(model.encode_values(self.run_values, self.run_drivers))
        tight = max(5 * np.abs(errors).mean(), np.abs(steps).sum() / (2 * len(steps) + 1))
        mean_errors = lfilter([0.25], [1, -0.75], errors)
        loose = max(tight, np.abs(errors).max(), 2.2 * np.abs(mean_errors).max())
        return (float(tight), float(loose)) if tight > 1e-8 else (_NO_THRESHOLD, _NO_THRESHOLD)


def _solve_ridge(features: Array, targets: Array) -> Array:
    """Return the ridge weights that minimize an information criterion, which may all be zero."""
    row_count = len(targets)
    left, singular_values, right = np.linalg.svd(features, full_matrices=False)
    singular_values[singular_values**2 < 1e-5 * row_count] = 0
    alphas = row_count * np.array([np.inf, *np.geomspace(10, 1e-9, 21)])[:, None]
    gains = singular_values / (singular_values**2 + alphas)
    projected = left.T @ targets
    residuals = targets - (gains * singular_values * projected) @ left.T
    degrees = (gains * singular_values).sum(1)
    penalties = 3 * degrees / np.maximum(row_count - degrees - 2, 1e-3)
    criteria = np.log(np.square(residuals).mean(1) + 1e-20) + penalties
    return np.asarray(right.T @ (gains[criteria.argmin()] * projected))
