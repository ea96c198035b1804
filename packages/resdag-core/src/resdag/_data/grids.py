"""Validation of the labels of one or more series against a calendar."""

from collections.abc import Callable

import numpy as np

from resdag._data.calendars import Calendar
from resdag._data.clocks import Integers, Labels

ONE_SERIES = np.zeros(1, np.int64)  # the `series_starts` of a single series
# Limits on the steps that have no row, per supplied row.
_MAX_LONGEST_GAP, _MAX_OTHER_GAPS = 100, 20
_MAX_GAP_FRACTION = 0.75  # of the pairs of consecutive rows
_ADVICE = "Resample it to a fixed step, or state its calendar with ESN(freq=...)"


def locate_series(
    get_name: Callable[[int], str], calendar: Calendar, labels: Labels, series_starts: Integers
) -> tuple[Integers, Integers]:
    """Return the step of each row and the phase of each series; labels increase within a series.

    Raises `ValueError`, naming `get_name(series index)`, for duplicate or irregular labels, and if
    the rows are too few for a grid of all steps. It allocates no such grid.
    """
    if labels.kind != calendar.kind:
        raise ValueError(f"{get_name(0)} must be labelled with {calendar.kind}, got {labels.kind}")
    noun = "index labels" if labels.kind == "numbers" else "dates"

    def describe_series(row: np.integer) -> str:
        return get_name(int(np.searchsorted(series_starts, row, "right")) - 1)

    steps, phases = calendar.locate_labels(labels)
    lengths = np.diff(series_starts, append=len(steps))
    series_phases = np.zeros(len(lengths), np.int64)
    if phases.any():
        # One label on a step shows that its series has phase 0.
        is_shifted = np.logical_and.reduceat(phases != 0, series_starts)
        series_phases = phases[series_starts + lengths - 1] * is_shifted
        series_phases *= calendar.is_valid_phase(series_phases)
        is_irregular = np.abs(phases - series_phases.repeat(lengths)) > calendar.tolerance
        if len(rows := np.flatnonzero(is_irregular)):
            raise ValueError(
                f"{describe_series(rows[0])} has irregular {noun}: {labels.format_label(rows[0])} "
                f"is not on the calendar of {'freq' if calendar.is_stated else 'the other rows'}. "
                f"{_ADVICE}"
            )
    differences = np.diff(steps)
    differences[series_starts[1:] - 1] = 1
    if len(rows := np.flatnonzero(differences < 1)):
        raise ValueError(
            f"{describe_series(rows[0])} has duplicate {noun}, such as "
            f"{labels.format_label(rows[0] + 1)}; keep one row for each, or aggregate them"
        )
    if gap_count := np.count_nonzero(differences > 1):
        row, pair_count = differences.argmax(), len(steps) - len(lengths)
        longest, total = int(differences[row]) - 1, differences.sum(dtype=float) - len(differences)
        is_sparse = longest > _MAX_LONGEST_GAP * max(
            len(steps), 10
        ) or total - longest > _MAX_OTHER_GAPS * len(steps)
        # A few rows may have many gaps by chance, but some must be one step apart.
        gap_limit = _MAX_GAP_FRACTION * pair_count if pair_count >= 9 else max(pair_count, 4)
        is_scattered = gap_count >= gap_limit
        if is_sparse or (is_scattered and not calendar.is_stated):
            raise ValueError(
                f"{describe_series(row)} has irregular {noun}: {total:,.0f} steps have no row and "
                f"{len(steps):,} have one, with the longest gap between {labels.format_label(row)} "
                f"and {labels.format_label(row + 1)}. {_ADVICE}"
            )
    return steps, series_phases
