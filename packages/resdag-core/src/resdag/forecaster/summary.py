"""Statistics of the training data that need no model: range, trend and seasonal periods."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from resdag._data.arrays import Array, compute_scale
from resdag.forecaster.runs import Mask, Run, compute_weighted_mean_length

COMMON_PERIODS = (4, 5, 7, 12, 24, 52.178571, 168, 365.25)
COMPRESSIONS = (0.0, 2.0, 20.0)
_RANGE_MARGIN = 0.25  # how far a forecast may exceed the training range, as a fraction of it
_TREND_BLOCK_COUNT = 8
_SEASON_SIGNIFICANCE = 0.03
_MAX_SEASON_SAMPLES = 12_000
_MAX_SEASONAL_STATE_SIZE = 20_000
_MIN_INDEPENDENT_SAMPLES = 16


class SeriesSummary(NamedTuple):
    """Each channel's forecast bounds and its slope per step, which is 0 without a clear trend."""

    low: Array
    high: Array
    slope: Array

    @classmethod
    def from_runs(cls, runs: list[Array], trend: Mask | bool | None) -> Self:
        """Summarize `(time, channels)` runs. If `trend` is None, detect it for each channel."""
        values = np.concatenate(runs)
        low, high = values.min(0), values.max(0)
        if trend is None:  # one short run may have a spurious trend, so the runs must agree
            signs = [_detect_trend_sign(run) for run in runs]
            trend = np.abs(np.average(signs, 0, [len(run) for run in runs])) > 0.6
        slope = np.where(trend & (high > low), compute_slope(max(runs, key=len)), 0)
        margin = _RANGE_MARGIN * (high - low)
        return cls(np.maximum(low - margin, np.where(low >= 0, 0, -np.inf)), high + margin, slope)


def compute_slope(values: Array) -> Array:
    """Return each column's least-squares slope per row."""
    time = np.arange(len(values)) - (len(values) - 1) / 2
    return np.asarray(time / (time @ time or 1) @ (values - values[0]))


def compute_moving_average(values: Array, period: float) -> Array:
    """Return the means of all windows of one period, which have no seasonal component."""
    length = int(np.clip(round(period), 1, len(values)))
    sums = np.cumsum(np.concatenate([values[:1], values]) - values[0], 0)
    return np.asarray((sums[length:] - sums[:-length]) / length + values[0])


def detect_intermittency(values: Array) -> Mask:
    """Return True for each non-negative column that is often exactly zero. NaN is ignored."""
    zero_fraction = (values == 0).sum(0) / np.maximum(1, np.isfinite(values).sum(0))
    return np.asarray((zero_fraction > 0.3) & ~(values < 0).any(0))


def detect_constants(values: Array) -> Mask:
    """Return True for each column that is constant up to rounding."""
    return np.asarray(np.ptp(values, axis=0) <= 1e-14 * np.abs(values).max(0))


def compute_compression_strength(runs: Sequence[Run], compression: float) -> Array:
    """Return `compression / mean` per channel, or 0 if it is constant, negative or intermittent."""
    values = np.concatenate([run.imputed for run in runs])
    is_compressible = (
        (values.min(0) >= 0) & ~detect_constants(values) & ~detect_intermittency(values)
    )
    return np.asarray(compression * is_compressible / np.where(is_compressible, values.mean(0), 1))


def detect_drift(values: Array, period: float) -> Mask:
    """Return True for each column whose level, apart from the season, does not clearly revert.

    A random walk of any length holds about five independent samples of its level.
    """
    average = compute_moving_average(values, period)
    is_drifting = []
    for column in average.T:
        correlation = np.append(_compute_autocorrelation(column[:, None]), 0)
        correlation_time = 2 * correlation[: np.argmax(correlation <= 0)].sum() - 1
        is_drifting.append(len(column) < _MIN_INDEPENDENT_SAMPLES * correlation_time)
    return np.array(is_drifting)


def _detect_trend_sign(values: Array) -> Array:
    """Return ±1 for each column whose block means are monotone or nearly linear, otherwise 0."""
    if len(values) < 2 * _TREND_BLOCK_COUNT:
        return np.zeros(values.shape[1])
    scaled = (values - values[0]) / compute_scale(values)
    means = np.array([block.mean(0) for block in np.array_split(scaled, _TREND_BLOCK_COUNT)])
    is_monotone = np.abs(np.sign(np.diff(means, axis=0)).sum(0)) == _TREND_BLOCK_COUNT - 1
    explained_std = np.abs(compute_slope(means)) * np.arange(_TREND_BLOCK_COUNT).std()
    # A cycle that aliases with the block length also shifts the means, but only slightly.
    has_trend = (is_monotone | (explained_std > 0.97 * means.std(0))) & (explained_std > 0.2)
    return np.asarray(has_trend * np.sign(compute_slope(means)))


def detect_seasons(values: Array, max_period: int) -> list[float]:
    """Return up to 4 periods, possibly fractional, at which the values or differences repeat."""
    from scipy.signal import find_peaks

    max_period = min(max_period, len(values) // 2)
    detrended = values - np.arange(len(values))[:, None] * compute_slope(values)
    seasons: list[float] = []
    changes = np.diff(values, axis=0)
    for signal in (detrended, changes, _clip_extremes(changes)):  # a spike can hide a season
        correlation = _compute_autocorrelation(signal)
        max_lag = max_period * 3 // 2 + 1
        lags, peaks = find_peaks(correlation[: max_lag + 1], prominence=0.05, height=0.1)
        heights = peaks["peak_heights"]
        # Bartlett's formula: a strongly autocorrelated series has high spurious peaks.
        standard_error = np.sqrt(2 * np.cumsum(correlation**2) / len(signal))[lags]
        is_significant = (lags <= max_period) & (heights > np.minimum(0.5, 2 * standard_error))
        scores = np.where(is_significant, peaks["prominences"] / 2 + heights, 0)
        if scores.any():
            # Candidates: the best peak; the first strong peak, such as a day; and the first local
            # maximum among the strong peaks, such as a week.
            candidates = [lags[scores >= fraction * scores.max()][0] for fraction in (0.97, 0.6)]
            is_strong = scores > 0.3 * scores.max()
            local_maxima, _ = find_peaks(heights[is_strong], prominence=0.05)
            for lag in [*candidates, *lags[is_strong][local_maxima[:1]]]:
                season = _refine_period(correlation, int(lag))
                if all(abs(season / other - 1) > 0.1 for other in seasons):
                    seasons.append(season)
    return seasons[:4]


def find_candidate_periods(runs: Sequence[Run], hinted_periods: Sequence[float]) -> list[float]:
    """Return 0, and each known or detected period at which the longest run clearly repeats."""
    values = max((run.imputed for run in reversed(runs)), key=len)[-_MAX_SEASON_SAMPLES:]
    length = min(compute_weighted_mean_length(runs), len(values))
    max_period = min(_MAX_SEASONAL_STATE_SIZE // values.shape[1], int(length / 1.5))
    # The autocorrelation of a few cycles does not reveal their period. The common periods always
    # compete, so that a series has the same forecast with and without dates.
    periods = [*COMMON_PERIODS, *hinted_periods]
    periods += detect_seasons(values, max_period) if length >= 8 else []
    periods = sorted({float(x) for p in periods for x in (p, round(p)) if 2 <= x <= max_period})
    return [0.0, *(period for period in periods if _is_seasonal(values, period))]


def _clip_extremes(values: Array) -> Array:
    return np.asarray(values.clip(*np.quantile(values, [0.05, 0.95], axis=0)))


def _is_seasonal(values: Array, period: float) -> bool:
    """Return True if an F-test finds that the changes of some column depend on the phase."""
    from scipy.special import fdtrc

    values = (values - values[0]) / compute_scale(values)
    # A long, smooth season shows only in the changes between the means of parts of a cycle.
    for part_count in {int(period), min(int(period), 12)}:
        parts = ((np.arange(len(values)) + 0.5) * part_count / period).astype(int)
        starts = np.flatnonzero(np.diff(parts, prepend=-1))
        means = np.add.reduceat(values, starts) / np.diff(starts, append=len(values))[:, None]
        changes, phases = np.diff(means, axis=0), parts[starts[1:]] % part_count
        counts, degrees = np.bincount(phases, minlength=part_count), len(phases) - part_count
        for signal in (changes, _clip_extremes(changes)) if degrees > 0 else ():
            centered, sums = signal - signal.mean(0), np.zeros((part_count, signal.shape[1]))
            np.add.at(sums, phases, centered)
            explained = (sums**2 / np.maximum(counts, 1)[:, None]).sum(0)
            residual = np.maximum(np.square(centered).sum(0) - explained, 1e-12)
            ratio = (explained / residual).max() * degrees / (part_count - 1)
            if fdtrc(part_count - 1, degrees, ratio) < _SEASON_SIGNIFICANCE:
                return True
    return False


def _compute_autocorrelation(values: Array) -> Array:
    scaled = (values - values.mean(0)) / compute_scale(values)
    power = np.abs(np.fft.rfft(scaled, 2 * len(values), axis=0)) ** 2
    autocovariance = np.fft.irfft(power.sum(1))[: len(values)]
    return np.asarray(autocovariance / (autocovariance[0] or 1))


def _refine_period(correlation: Array, lag: int) -> float:
    """Return the period near `lag` whose multiples, which amplify its error, correlate best."""
    radius = max(0.5, 0.05 * lag)
    periods = lag + np.arange(-round(50 * radius), round(50 * radius) + 1) / 50
    multiples = np.arange(1, max(1, min(20, int(len(correlation) / (lag + radius)))) + 1)
    lags = np.arange(len(correlation))
    unbiased = correlation / (1 - lags / len(lags))
    weights = (1 - multiples * lag / len(lags)) * 0.8**multiples  # the decay tolerates phase drift
    scores = np.interp(periods[:, None] * multiples, lags, unbiased) @ weights
    return max(2.0, round(float(periods[scores.argmax()]), 2))
