"""Quantiles of the outcome, from the errors of validation forecasts."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from resdag._data.arrays import Array, compute_scale
from resdag.forecaster.backtest import Backtest
from resdag.forecaster.layers import compress_values
from resdag.forecaster.summary import COMPRESSIONS, compute_compression_strength, detect_drift
from resdag.forecaster.volatility import Volatility

_NORMAL_SCORES = np.linspace(-4, 4, 33)  # the probabilities of the table, as normal quantiles
_MAX_MEASURED_LEADS = 48
# The extrapolated lead times, as multiples of the last measured one.
_LEAD_FACTORS = np.concatenate([np.geomspace(1.1, 16, 24), np.geomspace(24, 1e7, 24)])
_PRIOR_SAMPLE_COUNT = 12  # with this many independent errors, half of a quantile is empirical
_TAIL_PROBABILITY = 0.1
_MAX_LATTICE_STEPS = 12


class IntervalCalibration(NamedTuple):
    """A table of quantiles, after `Compress`. Files store the fields by position.

    A quantile is `forecast - shrinkage * (forecast - mean) + volatility * offset`. Where the
    forecast has lost its skill, the shrinkage is 1, which leaves the series' own distribution.
    """

    lead_times: Array
    offsets: Array  # (lead times, normal scores, channels)
    shrinkage: Array  # (lead times, channels)
    statistics: Array  # the minimum, mean and maximum of each channel
    lattice: Array  # the origin and the spacing of each channel's values; 0 if continuous
    compression_strength: Array
    period: int  # this and the next field are those of `Volatility`
    typical_change: Array

    @property
    def history_length(self) -> int:
        """The number of recent samples that `compute_quantiles` reads."""
        return Volatility(self.period, self.typical_change).history_length

    @classmethod
    def from_forecasts(
        cls, forecasts: Array, backtest: Backtest, strength: Array, season: float
    ) -> Self:
        """Calibrate on the `(origins, horizon, channels)` forecasts of `backtest`."""
        strength = _select_compression(forecasts, backtest, strength)
        runs = [compress_values(run.imputed, strength) for run in backtest.runs]
        values, longest_run = np.concatenate(runs), max(reversed(runs), key=len)
        mean, scale = values.mean(0), compute_scale(values)
        counts = np.isfinite(backtest.targets).sum(0).min(1)
        steps = np.flatnonzero(counts >= 0.65 * counts[0])
        positions = np.geomspace(1, len(steps), _MAX_MEASURED_LEADS).round().astype(int) - 1
        steps = steps[np.unique(positions)]
        predicted, targets = (
            (compress_values(x[:, steps], strength) - mean) / scale
            for x in (forecasts, backtest.targets)
        )
        lead_times = np.concatenate([steps + 1.0, (steps[-1] + 1) * _LEAD_FACTORS])
        volatility = Volatility.from_values(longest_run, season)
        observed = [compress_values(run.values, strength) for run in backtest.runs]
        histories = backtest.origins.extract_windows(
            observed, -volatility.history_length, 0, np.nan
        )
        factors = volatility.compute_factors(histories, steps + 1.0)
        tables = [
            _calibrate_channel(
                predicted[..., index],
                targets[..., index],
                factors[..., index],
                (values[:, index] - mean[index]) / scale[index],
                lead_times,
                len(longest_run) if is_drifting else None,
            )
            for index, is_drifting in enumerate(detect_drift(longest_run, season))
        ]
        offsets, shrinkage = (np.stack(arrays, -1) for arrays in zip(*tables, strict=True))
        statistics = np.stack([values.min(0), mean, values.max(0)])
        raw_values = np.concatenate([run.values for run in backtest.runs])
        lattice = np.transpose(
            [_find_lattice(column[np.isfinite(column)]) for column in raw_values.T]
        )
        return cls(
            lead_times, offsets * scale, shrinkage, statistics, lattice, strength, *volatility
        )

    def compute_quantiles(
        self, forecast: Array, probabilities: Sequence[float], history: Array
    ) -> list[Array]:
        """Return a quantile of the `(batch, horizon, channels)` forecast for each probability."""
        from scipy.interpolate import make_interp_spline
        from scipy.special import ndtri

        steps = np.arange(1.0, forecast.shape[1] + 1)

        def interpolate_leads(table: Array) -> Array:
            return np.stack([np.interp(steps, self.lead_times, column) for column in table.T], 1)

        (low, mean, high), (origin, spacing) = self.statistics, self.lattice
        center = compress_values(forecast, self.compression_strength)
        # Far outside the training range, the level has shifted, and the mean no longer applies.
        excess = center - center.clip(low, high)
        deviation = center - mean - 2 * excess
        center = center - interpolate_leads(self.shrinkage) * deviation * (deviation * excess >= 0)
        compute_offsets = make_interp_spline(_NORMAL_SCORES, self.offsets, k=1, axis=1)
        history = compress_values(history, self.compression_strength)
        factors = Volatility(self.period, self.typical_change).compute_factors(history, steps)
        quantiles = []
        for probability in probabilities:
            values = center + factors * interpolate_leads(compute_offsets(ndtri(probability)))
            values = compress_values(values, self.compression_strength, inverse=True)
            multiples = np.round((values - origin) / np.where(spacing > 0, spacing, np.inf))
            values = np.where(spacing > 0, origin + spacing * multiples, values)
            values = np.where((low >= 0) & (forecast >= 0), values.clip(0), values)
            if min(probability, 1 - probability) <= _TAIL_PROBABILITY:  # tails enclose the forecast
                values = (np.maximum if probability > 0.5 else np.minimum)(values, forecast)
            quantiles.append(values)
        return quantiles


def _find_lattice(values: Array) -> tuple[float, float]:
    """Return the minimum and the spacing of a few equally spaced levels, such as small counts.

    A quantile of such data is one of the levels: just below one, it would miss all its outcomes.
    """
    levels = np.unique(values)
    if not 2 <= len(levels) <= min(_MAX_LATTICE_STEPS + 1, len(values) / 5):
        return 0.0, 0.0
    multiples = (levels - levels[0]) / (spacing := np.diff(levels).min())
    is_lattice = multiples[-1] < _MAX_LATTICE_STEPS + 0.5 and np.allclose(
        multiples, multiples.round()
    )
    return levels[0], spacing * is_lattice


def _select_compression(forecasts: Array, backtest: Backtest, model_strength: Array) -> Array:
    """Return the strength at which each channel's errors are likeliest, preferring the model's."""
    targets = backtest.targets[:, :_MAX_MEASURED_LEADS]
    unit_strength = compute_compression_strength(backtest.runs, 1)
    strengths = np.array([model_strength, *(c * unit_strength for c in COMPRESSIONS)])
    losses = []
    for strength in strengths:
        predicted = compress_values(forecasts[:, :_MAX_MEASURED_LEADS], strength)
        errors = np.abs(compress_values(targets, strength) - predicted) / backtest.scale
        mean_errors = np.nansum(errors, 0) / np.maximum(np.isfinite(errors).sum(0), 1)
        log_jacobian = np.nanmean(np.log1p(strength * np.abs(targets)), (0, 1))
        losses.append(np.log(mean_errors + 1e-12).mean(0) + log_jacobian)
    losses[0] -= 0.01 + 2 / len(targets)
    return np.asarray(np.choose(np.argmin(losses, 0), strengths))


def _calibrate_channel(
    forecasts: Array,
    targets: Array,
    factors: Array,
    values: Array,
    lead_times: Array,
    drift_length: int | None,
) -> tuple[Array, Array]:
    """Return the offsets and the shrinkage for standardized `(origins, measured leads)` arrays.

    `drift_length` is the length of a series whose level drifts, and None for a stationary one.
    """
    from scipy.special import ndtr

    is_observed = np.isfinite(targets)
    counts, measured_count = is_observed.sum(0), targets.shape[1]
    shrinkage = np.zeros(measured_count)
    if drift_length is None:  # regress the errors on the forecasts, unless those barely vary
        variance = np.square(forecasts * is_observed).sum(0)
        slopes = np.nansum((forecasts - targets) * forecasts, 0) / np.maximum(variance, 1e-300)
        shrinkage = _make_increasing(slopes.clip(0, 1) * (forecasts.var(0) > 0.1), counts)
    errors = (targets - (1 - shrinkage) * forecasts) / factors
    samples = [column[np.isfinite(column)] for column in errors.T]
    if counts[0] < 5:  # so few errors may be small by chance
        step_size = np.sqrt(np.square(np.diff(values)).mean())
        samples = [np.append(sample, [step_size, -step_size]) for sample in samples]
    offsets = np.array(list(map(_estimate_quantiles, samples)))
    median = offsets[:, len(_NORMAL_SCORES) // 2, None]
    distances = [_make_increasing(column, counts) for column in np.abs(offsets - median).T]
    offsets = median + np.sign(_NORMAL_SCORES) * np.transpose(distances)

    rms = _make_increasing(np.array([np.sqrt(np.square(x).mean()) for x in samples]), counts)
    growth = _extrapolate_growth(rms + 1e-300, lead_times, drift_length)
    # The weight of the series' own distribution rises to 1 as the error reaches its spread.
    weight = (rms[-1] ** 2 * (growth**2 - 1) / max(1 - rms[-1] ** 2, 1e-9)).clip(0, 1)
    weight = np.maximum(weight, np.interp(rms[-1], [0.8, 0.95], [0, 1]) * (1 - _LEAD_FACTORS**-2))
    weight = weight[:, None] * (drift_length is None)
    marginal = np.quantile(values, ndtr(_NORMAL_SCORES))
    far_offsets = (1 - weight) * growth[:, None] * offsets[-1] + weight * marginal
    far_shrinkage = shrinkage[-1] + weight[:, 0] * (1 - shrinkage[-1])
    return np.concatenate([offsets, far_offsets]), np.concatenate([shrinkage, far_shrinkage])


def _make_increasing(values: Array, weights: Array) -> Array:
    from scipy.optimize import isotonic_regression

    return np.asarray(isotonic_regression(values, weights=weights).x)


def _estimate_quantiles(errors: Array) -> Array:
    """Blend the quantiles of consecutive origins' errors with those of Student's t."""
    from scipy.special import ndtr, stdtrit

    count, sum_of_squares = len(errors), errors @ errors
    correlation = errors[1:] @ errors[:-1] / (sum_of_squares or 1)
    # The factor 1.5 holds for the triangular autocorrelation of overlapping forecasts.
    independent_count = float(
        np.clip(count * 1.5 * (1 - correlation**2) / (1 + correlation**2), 4, max(4, count))
    )
    probabilities = ndtr(_NORMAL_SCORES)
    in_sample = probabilities.clip(1 / (count + 1), count / (count + 1))
    parametric, parametric_in_sample = np.sqrt(sum_of_squares / count) * stdtrit(
        independent_count, [probabilities, in_sample]
    )
    # "weibull" is the conformal quantile. Beyond the extreme errors, the parametric tail continues.
    empirical = np.quantile(errors, in_sample, method="weibull") + parametric - parametric_in_sample
    weight = independent_count / (independent_count + _PRIOR_SAMPLE_COUNT)
    return np.asarray(weight * empirical + (1 - weight) * parametric)


def _extrapolate_growth(rms: Array, lead_times: Array, drift_length: int | None) -> Array:
    """Return the error at each extrapolated lead time, relative to the last measured `rms`."""
    measured, last_lead = lead_times[: len(rms)], lead_times[len(rms) - 1]
    log_ratio = np.log(rms[-1] / np.interp(last_lead / 2, measured, rms))
    if log_ratio > np.log(3):  # faster than a wrong slope or phase would be, so chaotic
        log_growth = 2 * log_ratio * (_LEAD_FACTORS - 1)
    else:
        log_growth = np.log2(_LEAD_FACTORS) * log_ratio * (log_ratio > 0.1)
    growth = np.exp(np.minimum(log_growth, np.clip(-np.log(rms[-1]), 0, 50)))
    if drift_length is None:
        return np.asarray(growth)
    # The variance of a random walk is linear in the lead, and that of its unknown drift quadratic.
    variance = lead_times * (1 + lead_times / drift_length)
    last_variance = variance[len(rms) - 1]
    rate = 1 / variance[0]
    if len(rms) > 1:
        rate = (1 - (rms[0] / rms[-1]) ** 2) / (last_variance - variance[0])
    rate = max(rate, 1 / drift_length)
    return np.asarray(
        np.maximum(growth, np.sqrt(1 + rate * (variance[len(rms) :] - last_variance)))
    )
