"""The scores of `metrics.scores`, for all series of a panel at once. NaN values are ignored."""

import numpy as np

from resdag._data.arrays import Array
from resdag._data.panels import Panel

_ROUNDING_ERROR = 1e-14  # relative to a series' magnitude
_PERIODIC_TOLERANCE = 1e-9  # relative to its standard deviation


def compute_scales(history: Panel, season: int) -> tuple[Array, Array]:
    """Return each series' mean absolute and root mean square error of the seasonal naive forecast.

    If that forecast is exact or has no sample, both are the standard deviation, the magnitude of a
    constant series, or NaN for one of zeros.
    """
    magnitudes = np.fmax.reduceat(np.abs(history.values), history.offsets[:-1])
    magnitudes = np.where(magnitudes > 0, magnitudes, np.nan)
    values = history.values / history.repeat_by_series(magnitudes)  # the squares must not overflow
    steps = np.arange(len(values)) - history.repeat_by_series(history.offsets[:-1])
    errors = np.where(steps >= season, np.abs(values - np.roll(values, season)), np.nan)
    deviations = values - history.repeat_by_series(history.compute_means(values))
    mae, std = history.compute_means(errors), history.compute_means(deviations**2) ** 0.5
    fallback = np.where(std > _ROUNDING_ERROR, std, 1)
    is_exact = mae <= np.maximum(_ROUNDING_ERROR, _PERIODIC_TOLERANCE * fallback)
    rmse = history.compute_means(errors**2) ** 0.5
    return (
        np.where(is_exact, fallback, mae) * magnitudes,
        np.where(is_exact, fallback, rmse) * magnitudes,
    )


def compute_series_means(values: Array) -> Array:
    """Return the means of `(series, ...)` values, or NaN for a series that has none."""
    values = values.reshape(len(values), -1)
    counts = (~np.isnan(values)).sum(1)
    return np.asarray(np.nansum(values, 1) / np.where(counts, counts, np.nan))


def compute_point_scores(
    pred: Array, truth: Array, scales: tuple[Array, Array]
) -> dict[str, Array]:
    """Return each series' scores of `(series, origins, horizon)` forecasts."""
    errors, sums = np.abs(pred - truth), np.abs(pred) + np.abs(truth)
    mae = compute_series_means(errors)
    return {
        "mae": mae,
        "mase": mae / scales[0],
        "rmsse": compute_series_means((errors / scales[1][:, None, None]) ** 2) ** 0.5,
        "smape": 200 * compute_series_means(errors / np.where(sums > 0, sums, 1)),
    }


def compute_pinball_losses(quantiles: Array, probabilities: Array, truth: Array) -> Array:
    """Return each series' mean pinball loss of `(probabilities, series, ...)` quantiles."""
    errors = np.moveaxis(truth - quantiles, 0, -1)
    return compute_series_means(np.maximum(probabilities * errors, (probabilities - 1) * errors))
