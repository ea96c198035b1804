"""Selection of the baseline's settings by its forecast errors within the training data."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from resdag._data.arrays import Array
from resdag._data.panels import Panel
from resdag.forecaster.panel.baseline import AdjustedPanel, Baseline, BaselineSettings
from resdag.forecaster.panel.sampling import extract_leads, select_origins
from resdag.forecaster.task import Settings

_ORIGIN_COUNT = 3000
_MAX_DETECTED_PERIOD = 400
_MAX_ERROR = 20  # in mean absolute differences, so that one series cannot decide for the others


def _compute_differences(panel: Panel) -> Array:
    differences = np.diff(panel.values, prepend=np.nan)
    differences[panel.offsets[:-1]] = np.nan
    return differences


def detect_periods(panel: Panel) -> list[tuple[int, ...]]:
    """Return candidate periods from the pooled autocorrelation of the differences."""
    differences = _compute_differences(panel)
    differences -= panel.repeat_by_series(panel.compute_means(differences))
    scales = panel.repeat_by_series(panel.compute_means(np.abs(differences)))
    differences = np.nan_to_num(differences / np.where(scales > 0, scales, 1)).clip(-5, 5)
    max_lag = min(_MAX_DETECTED_PERIOD, int(panel.lengths.max()) // 2) + 1
    padded = np.zeros(len(differences) + len(panel) * max_lag)  # no lag spans two series
    shifts = panel.repeat_by_series(np.arange(len(panel)) * max_lag)
    padded[np.arange(len(differences)) + shifts] = differences
    length = 1 << len(padded).bit_length()
    covariance = np.fft.irfft(np.abs(np.fft.rfft(padded, length)) ** 2)[: max_lag + 1]
    correlation = covariance / (covariance[0] or 1)
    noise_limit = 3 / len(differences) ** 0.5
    thresholds = np.maximum(correlation[:-2], correlation[2:]).clip(noise_limit)
    lags = np.flatnonzero(correlation[1:-1] > thresholds) + 1
    if not len(lags):
        return []
    heights = correlation[lags]
    first = int(lags[heights >= 0.6 * heights.max()][0])
    candidates: list[tuple[int, ...]] = [(first,), (int(lags[heights.argmax()]),)]
    multiples = np.arange(2 * first, max_lag, first)
    # A longer cycle, such as a week of hours, correlates better than the preceding multiple.
    if len(multiples) > 1 and (gains := np.diff(correlation[multiples])).max() > 2 * noise_limit:
        candidates.append((first, int(multiples[1:][gains >= 0.6 * gains.max()][0])))
    return candidates


def select_baseline(
    panel: Panel, calendar_periods: Sequence[float], season: float | None, trend: bool | None
) -> Baseline:
    """Change one setting at a time from its default, if that clearly reduces the error."""
    # Of an hour, a day, a week and a year, the first would limit the leads to two hours.
    periods = tuple(round(x) for x in calendar_periods[-3:] if 2 <= x < panel.lengths.max() / 1.5)
    period_candidates = [periods[:count] for count in range(1, len(periods) + 1)]
    if season is None:
        period_candidates += [(), *detect_periods(panel)]
    else:
        period_candidates = [(round(season),) if season else ()]
    drifts = (
        [] if trend is False else [{"drift_fraction": 1.0}, {"drift_fraction": 1.0, "power": 1.0}]
    )
    # The reduction of the error that each change must bring. The readout corrects a smaller one.
    changes: list[tuple[float, Sequence[Settings]]] = [
        (0.01, [{"periods": x} for x in period_candidates]),
        (0.04, [{"power": 0.125}, {"power": 1.0}]),
        (0.01, [{"discount": 0.85}, {"discount": 1.0}]),
        (0.05, drifts if trend else [{"drift_fraction": 0.0}, *drifts]),
    ]
    settings = BaselineSettings(period_candidates[0], drift_fraction=0.0 if trend is False else 0.5)
    lead_count = settings.lead_count
    fraction = 2 * _ORIGIN_COUNT / len(panel.values)
    series_indices, rows = select_origins(panel, np.arange(len(panel)), fraction, 1)
    is_recent = rows >= (panel.offsets[:-1] + panel.lengths // 2)[series_indices]
    scales = panel.compute_means(np.abs(_compute_differences(panel)))[series_indices]
    is_scored = is_recent & (scales > 0) & ~np.isnan(panel.values[rows])
    series_indices, rows, scales = series_indices[is_scored], rows[is_scored], scales[is_scored]
    stops = panel.offsets[series_indices + 1]
    targets = extract_leads(panel.values, rows, stops, lead_count)

    @cache
    def fit_effects(power: float, period: int) -> tuple[Baseline, AdjustedPanel]:
        baseline = Baseline.fit(panel, BaselineSettings((period,), power))
        return baseline, baseline.adjust_panel(panel)

    def create_baseline(candidate: BaselineSettings) -> tuple[Baseline, AdjustedPanel]:
        baseline, adjusted = fit_effects(candidate.power, candidate.regression_period)
        return baseline._replace(settings=candidate), adjusted

    @cache
    def compute_error(candidate: BaselineSettings) -> float:
        baseline, adjusted = create_baseline(candidate)
        windows = baseline.fit_windows(adjusted, series_indices, rows, lead_count)
        effects = extract_leads(adjusted.effects, rows, stops, lead_count)
        forecasts = windows.compute_forecasts() + effects
        errors = (adjusted.scaling.restore_values(forecasts, series_indices) - targets).T / scales
        return float(np.sqrt(np.nanmean(errors**2, 0)).clip(max=_MAX_ERROR).mean())

    # Overlapping forecasts are not independent, and a small sample needs a larger gain.
    sample_size = min(len(rows), len(panel.values) / 2 / lead_count + len(panel))
    for min_gain, options in changes * 2 if len(rows) else ():
        best = min([settings, *(settings._replace(**x) for x in options)], key=compute_error)
        if compute_error(best) < (1 - min_gain - 0.5 / sample_size**0.5) * compute_error(settings):
            settings = best
    return create_baseline(settings)[0]
