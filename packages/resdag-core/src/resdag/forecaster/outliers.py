"""Detection of isolated outliers and of sentinels, which are then treated as missing values."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from resdag._data.arrays import Array, forward_fill
from resdag._data.origins import Indices
from resdag.forecaster.runs import Mask
from resdag.forecaster.summary import COMMON_PERIODS, detect_intermittency

CONTEXT_LENGTH = 5  # the verdict on a sample depends on this many samples on each side
_MIN_STEP_RATIO = 6.0  # the smallest deviation of an outlier, in typical steps of the series
_MIN_GAP_RATIO = 2.5  # and as a multiple of the largest deviation that is not an outlier
_MAX_OUTLIER_FRACTION = 0.06
_SENTINEL_RANGES = 10.0  # a sentinel's distance from the other values, in multiples of their range
_MIN_SAMPLES = 8


class OutlierRule(NamedTuple):
    """Each channel's limits, learned in training. Files store the fields by position."""

    max_deviation: Array  # from the local median
    low: Array  # a value that repeats outside `[low, high]` is a sentinel
    high: Array
    max_driver_deviation: Array  # a driver that deviates more explains a peak

    @classmethod
    def from_runs(
        cls, runs: Sequence[tuple[Array, Array]], periods: Sequence[float]
    ) -> tuple[Self, list[Mask]]:
        """Learn the limits from `(values, drivers)` runs; also return each run's outliers."""
        values = np.concatenate([run[0] for run in runs])
        is_sentinel = np.stack([_find_sentinels(column) for column in values.T], 1)
        boundaries = np.cumsum([len(run[0]) for run in runs])[:-1]
        values = np.where(is_sentinel, np.nan, values)
        statistics = map(_compute_deviations, np.split(values, boundaries))
        deviations, steps = map(np.concatenate, zip(*statistics, strict=True))
        driver_deviations = np.concatenate([_compute_deviations(run[1])[0] for run in runs])
        is_outlier, limits = is_sentinel.copy(), np.full(values.shape[1], np.inf)
        for index in range(values.shape[1] if len(values) >= _MIN_SAMPLES else 0):
            column = values[:, index], deviations[:, index], steps[:, index]
            rows, limits[index] = _find_spikes(*column, np.abs(driver_deviations), periods)
            is_outlier[rows, index] = True
        driver_limits = np.quantile(np.abs(driver_deviations), 0.99, axis=0, method="lower") * 1.5
        values = np.where(is_outlier, np.nan, values)
        low, high = np.nanmin(values, 0), np.nanmax(values, 0)
        margin = np.where(high > low, _SENTINEL_RANGES * (high - low), np.inf)
        rule = cls(limits, low - margin, high + margin, driver_limits)
        return rule, np.split(is_outlier, boundaries)

    @classmethod
    def create_unlimited(cls, width: int, driver_width: int) -> Self:
        """Return the rule that finds no outliers."""
        limit = np.full(width, np.inf)
        return cls(limit, -limit, limit, np.full(driver_width, np.inf))

    def find_outliers(self, values: Array, drivers: Array) -> Mask:
        """Return the outliers of `(batch, time, width)` values."""
        is_repeated = np.zeros(values.shape, bool)
        is_repeated[:, 1:] = (values[:, 1:] == values[:, :-1]) & (values[:, 1:] != 0)
        is_repeated[:, :-1] |= is_repeated[:, 1:]
        is_sentinel = is_repeated & ((values < self.low) | (values > self.high))
        values = np.where(is_sentinel, np.nan, values)
        if not (np.fmax.reduce(values, 1) - np.fmin.reduce(values, 1) > self.max_deviation).any():
            return np.asarray(is_sentinel)  # the common case needs no medians
        deviations, steps = _compute_deviations(values)
        is_spike = np.abs(deviations) > np.maximum(self.max_deviation, _MIN_STEP_RATIO * steps)
        is_event = (np.abs(_compute_deviations(drivers)[0]) > self.max_driver_deviation).any(2)
        return np.asarray(is_sentinel | (is_spike & ~is_event[..., None]))


def _compute_deviations(values: Array) -> tuple[Array, Array]:
    """Return each sample's deviation from the median of 7, and the median step around it.

    Up to three consecutive outliers move neither. Time is the second axis from the end.
    """
    from scipy.ndimage import median_filter

    if not values.size:
        return values, values
    filled = np.nan_to_num(forward_fill(values))
    for _ in range(2):  # the second pass keeps a gap from repeating an outlier
        median = median_filter(filled, 7, mode="mirror", axes=[-2])
        if not (is_missing := np.isnan(values)).any():
            break
        filled = np.where(is_missing, median, filled)
    steps = np.abs(np.diff(filled, axis=-2, prepend=filled[..., :1, :]))
    return np.nan_to_num(values - median), median_filter(steps, 9, mode="mirror", axes=[-2])


def _find_sentinels(column: Array) -> Mask:
    """Return True for a nonzero value that repeats exactly, far outside most other values."""
    distinct, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    is_sentinel = np.zeros(len(column), bool)
    if len(distinct) < _MIN_SAMPLES:
        return is_sentinel
    trimmed_count = max(2, len(distinct) // 20)
    low, high = distinct[trimmed_count], distinct[-1 - trimmed_count]
    is_far = np.abs(distinct - distinct.clip(low, high)) > _SENTINEL_RANGES * (high - low)
    for value in distinct[is_far & (counts > 3) & (counts < 0.4 * counts.sum()) & (distinct != 0)]:
        if not _is_recurring(np.flatnonzero(column == value), len(column), ()):
            is_sentinel |= column == value
    return is_sentinel


def _find_spikes(
    values: Array, deviations: Array, steps: Array, drivers: Array, periods: Sequence[float]
) -> tuple[Indices, float]:
    """Return the rows of the outliers, and the deviation above which a later sample is one.

    Outliers are the largest deviations, down to a gap in their sizes; a heavy tail has no such gap.
    """
    observed = values[~np.isnan(values)]
    magnitudes = np.abs(deviations)
    floor = _MIN_STEP_RATIO * np.quantile(np.abs(np.diff(observed, prepend=observed[0])), 0.75)
    if detect_intermittency(observed[:, None])[0]:  # a demand is unusual only among the others
        floor = max(
            floor, 3 * _MIN_STEP_RATIO * np.median(observed[observed > 0] if observed.any() else 0)
        )
    is_candidate = magnitudes > np.maximum(floor, _MIN_STEP_RATIO * steps)
    order = np.argsort(-magnitudes, kind="stable")
    sizes, outlier_count = magnitudes[order], 0
    max_count = max(1, int(_MAX_OUTLIER_FRACTION * len(observed)))
    for stop in np.flatnonzero(sizes[:max_count] > _MIN_GAP_RATIO * sizes[1 : max_count + 1]) + 1:
        rows = np.sort(order[outlier_count:stop])
        if (
            is_candidate[rows].mean() < 0.9
            or _is_recurring(rows, len(values), [*periods, *COMMON_PERIODS])
            or _is_explained(rows, drivers)
        ):
            break
        outlier_count = int(stop)
    limit = max(floor, _MIN_GAP_RATIO * sizes[outlier_count])
    return order[:outlier_count], limit or np.inf


def _is_recurring(rows: Indices, length: int, periods: Sequence[float]) -> bool:
    """Return True if most events, which are runs of consecutive `rows`, repeat at one lag."""
    events = rows[np.diff(rows, prepend=-2) > 1]
    if len(events) < 3:  # a pair needs a plausible period, and no third cycle without the event
        lag = events[-1] - events[0]
        is_period = any(abs(lag - period) <= (period > 50) * 1.5 for period in periods)
        return bool(is_period and events[0] < lag and length - events[-1] <= lag)
    for lag in np.unique(events[:3, None] - events[:64]):
        if 0 < -lag <= 2 * length / 3:
            tolerance = int(-lag > 20)  # months and years vary in length
            shifts = np.arange(-tolerance, tolerance + 1)[:, None] + [lag, -lag]
            if np.isin(events[:, None] + shifts.ravel(), events).any(1).mean() >= 0.75:
                return True
    return False


def _is_explained(rows: Indices, driver_deviations: Array) -> bool:
    """Return True if a driver has one of its few largest deviations at most of `rows`."""
    rank = min(max(3 * len(rows), len(driver_deviations) // 100), len(driver_deviations) - 1)
    ordinary = np.sort(driver_deviations, 0)[-1 - rank]
    return bool((driver_deviations[rows] > 1.5 * ordinary).any(1).mean() >= 0.5)
