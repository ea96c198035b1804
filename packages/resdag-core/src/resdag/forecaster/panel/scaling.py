"""The power transform that makes series of different scales comparable."""

from typing import NamedTuple, Self

import numpy as np

from resdag._data.arrays import Array
from resdag._data.origins import Indices
from resdag._data.panels import Mask, Panel

_MIN_INTERMITTENT_ZERO_FRACTION = 0.25


class Scaling(NamedTuple):
    """For each series, `(value / magnitude) ** power / power`, whose slope is 1 at the magnitude."""

    magnitudes: Array
    powers: Array  # 1 for a series that is intermittent or has a negative value
    is_non_negative: Mask
    is_intermittent: Mask
    zero_fractions: Array

    @classmethod
    def from_panel(cls, panel: Panel, power: float) -> Self:
        """Measure each series of `panel`."""
        values = panel.values
        magnitudes = panel.compute_means(np.abs(values))
        is_non_negative = ~np.logical_or.reduceat(values < 0, panel.offsets[:-1])
        zero_fractions = panel.compute_means(np.where(np.isnan(values), np.nan, values == 0))
        is_intermittent = zero_fractions > _MIN_INTERMITTENT_ZERO_FRACTION
        powers = np.where(is_non_negative & ~is_intermittent, power, 1.0)
        magnitudes = np.where(magnitudes > 0, magnitudes, 1)
        return cls(magnitudes, powers, is_non_negative, is_intermittent, zero_fractions)

    def transform_values(self, panel: Panel) -> Array:
        """Return the transformed `panel.values`."""
        powers = panel.repeat_by_series(self.powers)
        return np.asarray(
            (panel.values / panel.repeat_by_series(self.magnitudes)) ** powers / powers
        )

    def restore_values(self, transformed: Array, series_indices: Indices) -> Array:
        """Invert the transform for `(..., len(series_indices), leads)` values."""
        magnitudes, powers, is_non_negative = (x[series_indices, None] for x in self[:3])
        transformed = np.where(is_non_negative, np.maximum(transformed, 0), transformed)
        return np.asarray((transformed * powers) ** (1 / powers) * magnitudes)
