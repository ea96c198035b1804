"""Samples of series and origins that do not depend on how a panel is partitioned."""

import numpy as np

from resdag._data.arrays import Array
from resdag._data.origins import Indices
from resdag._data.panels import Panel

_MIN_HISTORY_LENGTH = 4


def compute_priorities(series_ranks: Indices, steps: Indices | int = 0) -> Array:
    """Return evenly distributed numbers in [0, 1), which alias with no period."""
    return np.asarray((series_ranks * 2**0.5 + steps * (5**0.5 - 1) / 2) % 1)


def select_origins(
    panel: Panel, series_ranks: Indices, fraction: float, period: int
) -> tuple[Indices, Indices]:
    """Return the series index and the first forecast row of about `fraction` of the origins."""
    series_indices = panel.repeat_by_series(np.arange(len(panel)))
    steps = np.arange(len(panel.values)) - panel.offsets[series_indices]
    first_steps = np.maximum(_MIN_HISTORY_LENGTH, np.minimum(period + 2, panel.lengths // 2))
    rows = np.flatnonzero(
        (steps >= first_steps[series_indices])
        & ~np.isnan(np.roll(panel.values, 1))
        & (compute_priorities(series_ranks[series_indices], steps) < fraction)
    )
    return series_indices[rows], rows


def extract_leads(values: Array, starts: Indices, stops: Indices, lead_count: int) -> Array:
    """Return `lead_count` values from each start, with NaN from the corresponding stop on."""
    rows = starts[:, None] + np.arange(lead_count)
    return np.where(rows < stops[:, None], values.take(rows, mode="clip"), np.nan)
