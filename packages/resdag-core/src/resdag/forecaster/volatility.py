"""The recent variability of a series, which widens or narrows the next prediction intervals."""

from typing import NamedTuple, Self

import numpy as np

from resdag._data.arrays import Array

_MIN_WINDOW_LENGTH, _MAX_WINDOW_LENGTH = 24, 400
_PRIOR_WEIGHT = 0.25  # of the typical change, as a fraction of the window
_MAX_CHANGE_RATIO = 5.0  # limits the effect of an outlier
_MEMORY_WINDOWS = 4  # at a lead time of this many windows, half of the effect remains


class Volatility(NamedTuple):
    """Measures the size of the changes that a season does not explain. Stored by position."""

    period: int  # 0 for none
    typical_change: Array  # of each channel, or 0 where the intervals must not adapt

    @classmethod
    def from_values(cls, values: Array, season: float) -> Self:
        """Measure the `(time, channels)` training values, which have no NaN."""
        changes = _compute_changes(values[None], round(season))[0]
        if len(changes) < 2 * _MIN_WINDOW_LENGTH:
            return cls(round(season), np.zeros(values.shape[1]))
        # Rare events, as in intermittent demand, would make a window's mean unreliable.
        is_regular = np.median(changes, 0) > 1e-6 * np.ptp(values, axis=0)
        return cls(round(season), changes.mean(0) * is_regular)

    @property
    def _window_length(self) -> int:
        return min(max(2 * self.period, _MIN_WINDOW_LENGTH), _MAX_WINDOW_LENGTH)

    @property
    def history_length(self) -> int:
        """The number of recent samples that `compute_factors` reads."""
        return self._window_length + self.period + 1

    def compute_factors(self, history: Array, lead_times: Array) -> Array:
        """Return the `(batch, lead times, channels)` factors on the errors after `history`."""
        changes = _compute_changes(history[:, -self.history_length :], self.period)
        typical = np.where(self.typical_change > 0, self.typical_change, np.nan)
        ratios = np.minimum(changes / typical, _MAX_CHANGE_RATIO)
        prior = _PRIOR_WEIGHT * self._window_length
        mean_ratio = (np.nansum(ratios, 1) + prior) / (np.isfinite(ratios).sum(1) + prior)
        exponents = 1 / (1 + lead_times / (_MEMORY_WINDOWS * self._window_length))
        return np.asarray(mean_ratio[:, None] ** exponents[:, None])


def _compute_changes(values: Array, period: int) -> Array:
    changes = np.diff(values, axis=1)
    return np.abs(changes[:, period:] - changes[:, :-period] if period else changes)
