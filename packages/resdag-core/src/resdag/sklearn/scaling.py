"""Weights that standardize the bank's features and emphasize those that explain the targets."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from resdag._data.arrays import Array
from resdag.sklearn.bank import STATISTIC_WEIGHTS

type Features = NDArray[np.floating]  # (features, cases)

_STD_FLOOR = 0.1  # of a statistic's mean standard deviation, so that rare events stay small
_MIN_RELATIVE_STD = 1e-6  # float32 rounding
_MAX_RELEVANCE = 1.1  # above 1, which bounds the weight of a feature that separates the classes


class FeatureScales(NamedTuple):
    """Each feature's standard deviation, and the factor that standardizes it."""

    std: Array
    factors: Array

    @classmethod
    def from_centered(cls, features: Features, mean: Array, weights: Array) -> Self:
        """`features` must have been centered on `mean`, and multiplied by the root of `weights`."""
        std = np.sqrt(np.einsum("ij,ij->i", features, features) / weights.sum())
        table = std.reshape(-1, len(STATISTIC_WEIGHTS))
        is_varying = std > _MIN_RELATIVE_STD * (np.abs(mean) + 1e-3)
        divisors = (table + _STD_FLOOR * table.mean(0)).clip(1e-30)
        factors = np.sqrt(list(STATISTIC_WEIGHTS.values())) / divisors
        return cls(np.where(is_varying, std, 1), factors.ravel() * is_varying)

    def compute_factors(
        self, features: Features, targets: Array, weights: Array, is_used: NDArray[np.bool_]
    ) -> Array:
        """Return factors that grow with each feature's R² on the `is_used` cases.

        The scaled features of a case have a mean squared norm of 1.
        """
        used_weights = weights * is_used
        centered = targets - used_weights @ targets / used_weights.sum()
        basis, singular_values, _ = np.linalg.svd(centered * np.sqrt(used_weights)[:, None], False)
        basis = basis[:, singular_values > 1e-9 * singular_values[0]]
        projections = features @ basis.astype(features.dtype)
        explained = np.einsum("ij,ij->i", projections, projections)
        r_squared = (explained / (used_weights.sum() * self.std**2)).clip(0, 1)
        factors = self.factors * np.sqrt(r_squared / (_MAX_RELEVANCE - r_squared))
        return np.asarray(factors / (np.linalg.norm(factors * self.std) or 1))


def fold_features(features: Features, factors: Array, size: int) -> Features:
    """Scale the rows, and add row `i` to row `i % size`. Random signs make this a count sketch."""
    column = factors.astype(features.dtype)[:, None]
    folded = features[:size] * column[:size]
    for start in range(size, len(features), size):
        rows = features[start : start + size] * column[start : start + size]
        folded[: len(rows)] += rows
    return folded
