"""The distribution of forecast errors at each lead, pooled over series."""

from collections.abc import Sequence

import numpy as np

from resdag._data.arrays import Array

_NORMAL_SCORES = np.linspace(-5, 5, 101)  # the probabilities that a table stores
_PRIOR_DEGREES_OF_FREEDOM = 4
_PRIOR_SCALE = 1.2
_PRIOR_SAMPLE_SIZE = 15


def compute_quantile_table(residuals: Array, series_count: int, is_median: bool) -> Array:
    """Return `(scores, leads)` quantiles of `(origins, leads)` residuals, which may have NaN.

    Each lead is shrunk towards the previous one, and the first towards Student's t distribution,
    so that a lead with few residuals or none has a usable distribution.
    """
    from scipy.special import ndtr, stdtrit

    probabilities = ndtr(_NORMAL_SCORES)
    prior = quantiles = _PRIOR_SCALE * stdtrit(_PRIOR_DEGREES_OF_FREEDOM, probabilities)
    columns = []
    for lead, column in enumerate(residuals.T, 1):
        if len(sample := column[np.isfinite(column)]):
            # The errors of overlapping forecasts of one series are dependent.
            sample_size = min(len(sample), series_count + len(sample) / lead)
            center = np.median(sample) if is_median else 0
            empirical = np.quantile(sample, probabilities, method="weibull") - center
            # A sample says nothing about the tails beyond its extremes.
            limit = 1 / (len(sample) + 1)
            limits = np.interp([limit, 1 - limit], probabilities, prior)
            empirical += prior - prior.clip(*limits)
            weight = sample_size / (sample_size + _PRIOR_SAMPLE_SIZE)
            quantiles = weight * empirical + (1 - weight) * quantiles
        columns.append(quantiles)
    return np.column_stack(columns)


def interpolate_quantiles(table: Array, probabilities: Sequence[float]) -> Array:
    """Return the `(probabilities, leads)` quantiles."""
    from scipy.special import ndtri

    scores = ndtri(np.asarray(probabilities, np.float64))
    return np.column_stack([np.interp(scores, _NORMAL_SCORES, column) for column in table.T])
