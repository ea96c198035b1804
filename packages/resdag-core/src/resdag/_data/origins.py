"""The forecast origins of a backtest, and the windows of data around them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from resdag._data.arrays import Array

type Indices = NDArray[np.int64]

_GOLDEN_RATIO_CONJUGATE = 0.618034


@dataclass(frozen=True, eq=False)
class Origins:
    """For each forecast, the index of its run and the index of its first sample in that run."""

    run_indices: Indices
    sample_indices: Indices

    @classmethod
    def from_runs(cls, sample_indices: Sequence[ArrayLike]) -> Self:
        """Create the origins from one array of sample indices for each run."""
        arrays = [np.asarray(indices, np.int64) for indices in sample_indices]
        return cls(
            np.repeat(np.arange(len(arrays)), list(map(len, arrays))), np.concatenate(arrays)
        )

    def __len__(self) -> int:
        return len(self.run_indices)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self.run_indices.tolist(), self.sample_indices.tolist(), strict=True)

    def __getitem__(self, positions: slice | Indices) -> Self:
        return type(self)(self.run_indices[positions], self.sample_indices[positions])

    def select_evenly(self, count: int) -> Self:
        """Select up to `count` equally spaced origins, including the first and the last."""
        return self[np.unique(np.linspace(0, len(self) - 1, count).round().astype(np.int64))]

    def select_stratified(self, count: int) -> Self:
        """Select one origin from each of `count` equal ranges, at varying phases of any season."""
        edges = np.arange(count + 1) * len(self) // count
        offsets = np.arange(count) * _GOLDEN_RATIO_CONJUGATE % 1
        return self[edges[:-1] + (offsets * np.diff(edges)).astype(np.int64)]

    def extract_windows(
        self, runs: Sequence[Array], start: int, stop: int, fill_value: float | None = None
    ) -> Array:
        """Return the `(origins, stop - start, width)` rows at these offsets from each origin.

        Rows outside a run are set to `fill_value`, or by default to the run's nearest row.
        """
        windows = np.empty((len(self), stop - start, runs[0].shape[1]))
        for run_index in np.unique(self.run_indices):
            run, is_selected = runs[run_index], self.run_indices == run_index
            indices = self.sample_indices[is_selected, None] + np.arange(start, stop)
            rows = run.take(indices, 0, mode="clip")
            if fill_value is not None:
                rows[(indices < 0) | (indices >= len(run))] = fill_value
            windows[is_selected] = rows
        return windows

    def repeat_last_season(self, runs: Sequence[Array], season: int, horizon: int) -> Array:
        """Return the seasonal naive forecasts, of shape `(origins, horizon, width)`."""
        last_season = self.extract_windows(runs, -season, min(0, horizon - season))
        return last_season[:, np.arange(horizon) % season]
