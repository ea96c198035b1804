"""Many series of different lengths, concatenated in flat arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from resdag._data.arrays import Array
from resdag._data.origins import Indices

type Mask = NDArray[np.bool_]


def compute_offsets(lengths: Indices) -> Indices:
    """Return the first row of each segment, followed by the total row count."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def concatenate_ranges(starts: Indices, stops: Indices) -> Indices:
    """Return the concatenation of `range(start, stop)` for each pair."""
    offsets = compute_offsets(stops - starts)
    return np.repeat(starts - offsets[:-1], stops - starts) + np.arange(offsets[-1])


@dataclass(frozen=True, eq=False)
class Panel:
    """Series on regular time grids, each with at least one row. NaN marks a missing value."""

    values: Array  # (rows,)
    offsets: Indices  # series `i` has the rows `offsets[i]:offsets[i + 1]`
    future_drivers: Array  # (rows, width): also known for the steps to forecast
    past_drivers: Array  # (rows, width)
    static_drivers: Array  # (series, width)

    @classmethod
    def from_series(cls, series: Sequence[Array], drivers: Sequence[Array] | None = None) -> Self:
        """Concatenate `(time,)` series, and their `(time, width)` future drivers."""
        values = np.concatenate(series, dtype=np.float64)
        offsets = compute_offsets(np.array([len(x) for x in series]))
        empty = np.empty((len(values), 0))
        future_drivers = empty if drivers is None else np.concatenate(drivers, dtype=np.float64)
        return cls(values, offsets, future_drivers, empty, np.empty((len(series), 0)))

    @classmethod
    def concatenate(cls, panels: Sequence[Self]) -> Self:
        """Join panels that have the same drivers."""
        return cls(
            np.concatenate([x.values for x in panels]),
            compute_offsets(np.concatenate([x.lengths for x in panels])),
            np.concatenate([x.future_drivers for x in panels]),
            np.concatenate([x.past_drivers for x in panels]),
            np.concatenate([x.static_drivers for x in panels]),
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def lengths(self) -> Indices:
        """The row count of each series."""
        return np.diff(self.offsets)

    def repeat_by_series[T: np.generic](self, values: NDArray[T]) -> NDArray[T]:
        """Expand one entry for each series to one for each row."""
        return np.repeat(values, self.lengths, 0)

    def compute_means(self, values: Array) -> Array:
        """Return each series' mean of `(rows, ...)` values without NaN, or 0 if it has none."""
        is_valid, starts = ~np.isnan(values), self.offsets[:-1]
        counts = np.add.reduceat(is_valid, starts, dtype=np.int64)
        return np.add.reduceat(np.where(is_valid, values, 0), starts) / np.maximum(counts, 1)

    def find_observed_stops(self) -> Indices:
        """Return the row after each series' last observed value, or its first row if it has none."""
        stops = np.where(np.isnan(self.values), 0, np.arange(1, len(self.values) + 1))
        return np.maximum(np.maximum.reduceat(stops, self.offsets[:-1]), self.offsets[:-1])

    def fill_gaps(self, drivers: Array) -> Array:
        """Forward-fill `(rows, width)` drivers in each series. Leading NaN takes the first value."""
        if not np.isnan(drivers).any():
            return drivers
        filled, rows, starts = drivers.copy(), np.arange(len(drivers)), self.offsets[:-1]
        for column in filled.T:
            is_missing = np.isnan(column)
            first_valid = np.minimum.reduceat(np.where(is_missing, len(rows), rows), starts)
            first_valid = self.repeat_by_series(np.minimum(first_valid, self.offsets[1:] - 1))
            column[:] = column[np.maximum.accumulate(np.where(is_missing, first_valid, rows))]
        return filled

    def select_rows(self, series_indices: Indices, starts: Indices, stops: Indices) -> Self:
        """Return the rows `start:stop` of each selected series."""
        rows = concatenate_ranges(starts, stops)
        return replace(
            self,
            values=self.values[rows],
            offsets=compute_offsets(stops - starts),
            future_drivers=self.future_drivers[rows],
            past_drivers=self.past_drivers[rows],
            static_drivers=self.static_drivers[series_indices],
        )

    def select_series(self, indices: Indices) -> Self:
        """Return the series at `indices`."""
        return self.select_rows(indices, self.offsets[indices], self.offsets[indices + 1])

    def select_tails(self, length: int) -> Self:
        """Drop the rows that are more than `length` before each series' last observed value."""
        starts = np.maximum(self.offsets[:-1], self.find_observed_stops() - length)
        return self.select_rows(np.arange(len(self)), starts, self.offsets[1:])

    def iterate_batches(self, row_count: int) -> Iterator[tuple[Indices, Self]]:
        """Yield the indices and the panel of consecutive series with about `row_count` rows."""
        edges = np.searchsorted(self.offsets, np.arange(0, len(self.values), row_count))
        for start, stop in pairwise(np.unique([*edges, len(self)])):
            yield (indices := np.arange(start, stop)), self.select_series(indices)

    def validate_arrays(self) -> None:
        """Raise `ValueError` unless the arrays are consistent. Kernels do not check bounds."""
        arrays = self.values, self.future_drivers, self.past_drivers, self.static_drivers
        expected = [(len(self.values), 1), *[(len(self.values), 2)] * 2, (len(self), 2)]
        if (
            [(len(x), x.ndim) for x in arrays] != expected
            or any(x.dtype != np.float64 or np.isinf(x).any() for x in arrays)
            or self.offsets.dtype != np.int64
            or self.offsets.ndim != 1
            or [int(self.offsets.min()), int(self.offsets.max())] != [0, len(self.values)]
            or self.lengths.min() < 1
        ):
            raise ValueError("its panel must have float64 arrays that match increasing offsets")
