"""The effect of future drivers: a regression for each series, shrunk towards that of all series."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from resdag._data.arrays import Array, compute_scale
from resdag._data.panels import Mask, Panel, compute_offsets

_ITERATION_COUNT = 12
_MAX_BLOCK_ENTRIES = 2**22
_MIN_VARIANCE = 1e-14


class DriverBasis(NamedTuple):
    """The regressors: each driver, its previous value, and a hinge if it has more than two values."""

    is_relative: Mask  # a positive driver, such as a price, is divided by its mean in each series
    has_hinge: Mask
    centers: Array
    scales: Array

    @classmethod
    def from_panel(cls, panel: Panel) -> Self:
        """Measure the future drivers of `panel`."""
        drivers, width = panel.future_drivers, panel.future_drivers.shape[1]
        has_hinge = np.array([len(np.unique(x[~np.isnan(x)])) > 2 for x in drivers.T], bool)
        basis = cls(has_hinge & ~(drivers <= 0).any(0), has_hinge, np.zeros(width), np.ones(width))
        relative = drivers / panel.repeat_by_series(basis._compute_divisors(panel))
        is_missing = np.isnan(relative)
        centers = np.nansum(relative, 0) / np.maximum((~is_missing).sum(0), 1)
        scales = compute_scale(np.where(is_missing, centers, relative))
        return basis._replace(centers=centers, scales=scales)

    def _compute_divisors(self, panel: Panel) -> Array:
        magnitudes = panel.compute_means(np.abs(panel.future_drivers))
        return np.where(self.is_relative & (magnitudes > 0), magnitudes, 1)

    def _expand_drivers(self, current: Array, previous: Array, divisors: Array) -> Array:
        current, previous = (
            np.nan_to_num((x / divisors - self.centers) / self.scales) for x in (current, previous)
        )
        return np.concatenate([current, previous, np.abs(current[..., self.has_hinge])], -1)

    def compute_regressors(self, panel: Panel) -> Array:
        """Return the `(rows, regressors)` matrix of the history."""
        drivers = panel.fill_gaps(panel.future_drivers)
        previous = np.roll(drivers, 1, 0)
        previous[panel.offsets[:-1]] = drivers[panel.offsets[:-1]]
        divisors = panel.repeat_by_series(self._compute_divisors(panel))
        return self._expand_drivers(drivers, previous, divisors)

    def compute_future_regressors(self, panel: Panel, drivers: Array) -> Array:
        """Return the regressors of the `(series, horizon, width)` drivers that follow `panel`."""
        last_drivers = panel.fill_gaps(panel.future_drivers)[panel.offsets[1:] - 1]
        previous = np.concatenate([last_drivers[:, None], drivers[:, :-1]], 1)
        return self._expand_drivers(drivers, previous, self._compute_divisors(panel)[:, None])


def _iterate_normal_equations(
    panel: Panel, regressors: Array, values: Array, period: int
) -> Iterator[tuple[Array, Array]]:
    """Yield `X'X` and `X'y` divided by the noise variance, for blocks of consecutive series.

    Level, trend and season are removed from both sides by differencing and by phase means.
    """
    from scipy.sparse import csr_array

    rows = np.flatnonzero(~np.isnan(values))
    series_indices = panel.repeat_by_series(np.arange(len(panel)))[rows]
    periods = np.where(panel.lengths >= 2 * period, period, 1)
    phase_offsets = compute_offsets(periods)
    steps = rows - panel.offsets[series_indices]
    phases = phase_offsets[series_indices] + steps % periods[series_indices]

    def subtract_phase_means(columns: Array) -> Array:
        shape = phase_offsets[-1], len(phases)
        membership = csr_array((np.ones(len(phases)), (phases, np.arange(len(phases)))), shape)
        means = membership @ columns / np.maximum(membership.sum(1), 1)[:, None]
        return np.asarray(columns - means[phases])

    columns = subtract_phase_means(np.column_stack([regressors, values])[rows])
    has_previous = np.diff(series_indices) == 0
    phases, series_indices = phases[1:][has_previous], series_indices[1:][has_previous]
    columns = subtract_phase_means(np.diff(columns, axis=0)[has_previous])
    offsets = np.searchsorted(series_indices, np.arange(len(panel) + 1))
    block_size = max(1, _MAX_BLOCK_ENTRIES // columns.shape[1] ** 2)
    for start in range(0, len(panel), block_size):
        edges = offsets[start : start + block_size + 1]
        grams = np.stack([columns[a:b].T @ columns[a:b] for a, b in pairwise(edges)])
        gram, products, total = grams[:, :-1, :-1], grams[:, :-1, -1], grams[:, -1, -1]
        inverse = np.linalg.inv(gram + 1e-6 * np.eye(gram.shape[1]))
        residual = total - np.einsum("si,sij,sj->s", products, inverse, products)
        counts = np.diff(edges) - periods[start : start + block_size]
        degrees_of_freedom = counts - np.einsum("sij,sji->s", inverse, gram)
        variance = np.where(
            degrees_of_freedom > 2,
            np.maximum(residual, 1e-8 * total) / np.maximum(degrees_of_freedom, 1),
            total / np.maximum(counts, 1),
        )
        # A constant series would have infinite precision, and decide for all the others.
        precision = (counts > 0) / np.where(variance > 1e-28, variance, np.inf)
        yield gram * precision[:, None, None], products * precision[:, None]


def _invert_posterior(grams: Array, variances: Array) -> Array:
    """Return `(I + gram @ diag(variances))^-1`, through a symmetric, well-scaled matrix."""
    deviations = np.sqrt(variances)
    inverse = np.linalg.inv(np.eye(len(variances)) + grams * deviations * deviations[:, None])
    return np.asarray(inverse * deviations / deviations[:, None])


class DriverEffects(NamedTuple):
    """The normal prior of each series' coefficients, fitted by empirical Bayes."""

    means: Array
    variances: Array

    @classmethod
    def fit(cls, panel: Panel, regressors: Array, values: Array, period: int) -> Self:
        """Maximize the marginal likelihood with the fixed-point updates of MacKay (1992)."""
        width = regressors.shape[1]
        means, variances, mean_variances = np.zeros(width), np.full(width, 0.01), np.ones(width)
        if not width:
            return cls(means, variances)
        blocks = zip(*_iterate_normal_equations(panel, regressors, values, period), strict=True)
        grams, products = map(np.concatenate, blocks)
        for _ in range(_ITERATION_COUNT):
            inverses = _invert_posterior(grams, variances)
            precisions, scores = inverses @ grams, np.matvec(inverses, products)
            pooled_inverse = _invert_posterior(precisions.sum(0), mean_variances)
            means = mean_variances * (pooled_inverse @ scores.sum(0))
            deviations = variances * (scores - precisions @ means)
            # The terms of 1e-3 keep the initial variances of a driver that never changes.
            counts = (1 - np.diagonal(inverses, 0, 1, 2)).sum(0)
            variances = ((deviations**2).sum(0) + 1e-3 * variances) / (counts + 1e-3)
            counts = 1 - np.diagonal(pooled_inverse)
            mean_variances = (means**2 + 1e-3 * mean_variances) / (counts + 1e-3)
            variances, mean_variances = np.maximum([variances, mean_variances], _MIN_VARIANCE)
        return cls(means, variances)

    def compute_coefficients(
        self, panel: Panel, regressors: Array, values: Array, period: int
    ) -> Array:
        """Return the `(series, regressors)` posterior means."""
        if not len(self.means):
            return np.empty((len(panel), 0))
        blocks = []
        for grams, products in _iterate_normal_equations(panel, regressors, values, period):
            inverses = _invert_posterior(grams, self.variances)
            deviations = self.variances * np.matvec(inverses, products - grams @ self.means)
            blocks.append(self.means + deviations)
        # A constant series, such as one of zeros, shows that its drivers have no effect.
        low, high = (f.reduceat(values, panel.offsets[:-1]) for f in (np.fmin, np.fmax))
        is_constant = (low == high) & ((panel.lengths > 1) | (high == 0))
        return np.where(is_constant[:, None], 0, np.concatenate(blocks))
