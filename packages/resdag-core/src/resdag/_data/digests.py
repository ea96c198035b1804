"""Digests of windows of the training data, which locate that data inside another series."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from resdag._data.arrays import Array

_WINDOW_LENGTH = 8
_MAX_WINDOW_COUNT = 512  # over all runs, apart from the final windows of each
_FINAL_WINDOW_COUNT = 4  # also the number of distinct matches that rules out a coincidence
_MIN_MATCH_FRACTION = 0.6  # below 1, so that a series with a few edited values still matches
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class TrainingDigests(NamedTuple):
    """A record of the training runs whose size does not grow with their length."""

    window_length: int
    windows: NDArray[np.int64]  # rows of (run index, stop index, digest), sorted

    @classmethod
    def from_runs(cls, runs: Sequence[Array]) -> Self:
        """Digest `(time, features)` runs as they were supplied, with NaN for a missing value."""
        window_length = min(_WINDOW_LENGTH, *map(len, runs))
        tables = []
        for run_index, run in enumerate(runs):
            stops = np.arange(len(run), window_length - 1, -window_length)
            stride = -(-len(stops) * len(runs) // _MAX_WINDOW_COUNT)
            stops = np.union1d(stops[::stride], stops[:_FINAL_WINDOW_COUNT])
            rows = run[stops[:, None] + np.arange(-window_length, 0)]
            digests = _combine_hashes(_hash_rows(rows))
            tables.append(np.column_stack([np.full(len(stops), run_index), stops, digests]))
        return cls(window_length, np.concatenate(tables))

    def validate_fields(self) -> None:
        """Raise `ValueError` unless the fields, as read from a file, are usable."""
        length, windows = self
        is_table = isinstance(windows, np.ndarray) and windows.shape[1:] == (3,)
        is_length = isinstance(length, int) and 1 <= length <= _WINDOW_LENGTH
        if not (is_length and is_table and windows.dtype == np.int64):
            raise ValueError(
                f"its training digests must be a length up to {_WINDOW_LENGTH} and an int64 table "
                f"of 3 columns, got {length!r} and {windows!r}"
            )

    def find_training_rows(self, series: Array) -> list[range]:
        """Return the rows of a `(time, features)` series that repeat each matching training run."""
        if len(series) < self.window_length:
            return []
        view = np.lib.stride_tricks.sliding_window_view(_hash_rows(series), self.window_length)
        digests = _combine_hashes(view)
        distinct_digests, first_indices = np.unique(digests, return_index=True)
        run_indices, stops, expected = self.windows.T
        positions = np.searchsorted(distinct_digests, expected) % len(distinct_digests)
        is_found = distinct_digests[positions] == expected
        starts = stops - self.window_length
        ranges = []
        for run_index in np.unique(run_indices[is_found]):
            is_in_run = run_indices == run_index
            offsets = np.unique((first_indices[positions] - starts)[is_in_run & is_found])
            # Exactly periodic data match at many offsets: prefer 0, and then the earliest.
            for offset in [0, *offsets.tolist()]:
                if _is_aligned(digests, starts[is_in_run] + offset, expected[is_in_run]):
                    stop = min(len(series), int(stops[is_in_run].max()) + offset)
                    ranges.append(range(max(0, offset), stop))
                    break
        return ranges


def _is_aligned(
    digests: NDArray[np.int64], indices: NDArray[np.int64], expected: NDArray[np.int64]
) -> bool:
    """Return True if `digests[indices]` matches `expected`. A repeated window counts once."""
    required_count = min(_FINAL_WINDOW_COUNT, len(set(expected.tolist())))
    is_inside = (indices >= 0) & (indices < len(digests))
    indices, expected = indices[is_inside], expected[is_inside]
    compared = set(expected.tolist())
    matched = compared - set(expected[digests[indices] != expected].tolist())
    return len(matched) >= max(required_count, _MIN_MATCH_FRACTION * len(compared))


def _hash_rows(values: Array) -> NDArray[np.int64]:
    """Hash along the last axis at float32 precision, so that the dtype does not matter."""
    mantissas, exponents = np.frexp(np.nan_to_num(values, nan=np.finfo(np.float64).max) + 0.0)
    bits = mantissas.astype(np.float32).view(np.uint32)
    return _combine_hashes(bits + (exponents.astype(np.int64) << 32))


def _combine_hashes(hashes: NDArray[np.int64]) -> NDArray[np.int64]:
    combined = np.zeros(hashes.shape[:-1], np.uint64)
    for column in np.moveaxis(hashes.view(np.uint64), -1, 0):
        combined = (combined ^ column) * _HASH_MULTIPLIER
        combined ^= combined >> np.uint64(29)
    return combined.view(np.int64)
