"""A bank of small dilated reservoirs, whose pooled states describe a whole sequence.

Each reservoir is a delay line, `x[i, t] = clip(r x[i - 1, t - d] + w[i] @ u[t], -1, 1)`. Its drive
`u` is a smoothed or differenced subset of the channels, read forwards or backwards.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self, cast

import numpy as np

from resdag._data.arrays import Array
from resdag._kernels.availability import is_jit_enabled
from resdag._memory import require_memory
from resdag._threads import get_thread_count, iterate_slices, run_parallel
from resdag.sklearn.bank_reference import (
    SEGMENT_COUNT,
    Float32Array,
    Indices,
    get_segment_stops,
    run_reservoir,
)
from resdag.sklearn.cases import ChannelScaler

type _Arrays = tuple[Indices, Indices, Float32Array, Float32Array, Float32Array]

TILE_SIZE = 16  # the sequences in one vector
DEFAULT_RESERVOIR_COUNT, DEFAULT_UNIT_COUNT = 50, 40
# Each statistic of a unit, with its share of the kernel that a readout sees.
STATISTIC_WEIGHTS = {
    **{f"fraction_in_quarter{index + 1}": 1 / SEGMENT_COUNT for index in range(SEGMENT_COUNT)},
    **dict.fromkeys(["fraction", "run_length", "excess", "maximum"], 1.0),
    "last": 0.5,
}
_INPUT_SCALE = 0.45
_DILATION_SKEW = 1.25  # above 1, short dilations are more frequent than on a logarithmic scale
_RECURRENT_WEIGHTS = np.array([0.7, 0.9, 0.97], np.float32)
_MAX_MIXED_CHANNELS = 9
_MAX_STANDARDIZED_VALUE = 1e6
_THRESHOLD_TILE_COUNT = 4
_OUTLIER_SAMPLE_SIZE = 32
_UPDATES_PER_SLICE = 2**24


@dataclass(eq=False)
class ReservoirBank:
    """The arrays have one row for each reservoir."""

    scaler: ChannelScaler
    settings: Indices  # direction, dilation, channel count, averaging window, and two lags
    channels: Indices
    input_weights: Float32Array
    recurrent_weights: Float32Array
    thresholds: Float32Array

    @classmethod
    def from_sequences(
        cls,
        sequences: Sequence[Array],
        scaler: ChannelScaler,
        rng: np.random.Generator,
        reservoir_count: int = DEFAULT_RESERVOIR_COUNT,
        unit_count: int = DEFAULT_UNIT_COUNT,
    ) -> Self:
        """Draw the weights, and set each threshold to the unit's state at a random training step."""
        width, median_length = len(scaler.mean), np.median([len(x) for x in sequences])
        positions = np.linspace(0, 1, reservoir_count) ** _DILATION_SKEW
        dilations = (max(1, median_length / 4) ** positions).round().astype(int)
        # With many channels, the subsets grow so that each channel is read at least three times.
        min_count = (
            min(width, -(-3 * width // reservoir_count)) if width > _MAX_MIXED_CHANNELS else 1
        )
        exponents = rng.uniform(0, np.log2(min(width, _MAX_MIXED_CHANNELS) + 1), reservoir_count)
        counts = np.maximum(min_count, (2**exponents).astype(int))
        shape = reservoir_count, unit_count, int(counts.max())
        require_memory(
            f"A bank of {shape[0]:,} x {shape[1]:,} units", 12.0 * np.prod(shape, dtype=float)
        )
        order = np.concatenate([rng.permutation(width) for _ in range(counts.sum() // width + 2)])
        settings = [
            (index % 2, dilation, count, *_get_filter(index, dilation))
            for index, (dilation, count) in enumerate(zip(dilations, counts, strict=True))
        ]
        bank = cls(
            scaler.ignore_outliers(sequences[:_OUTLIER_SAMPLE_SIZE]),
            np.array(settings, np.int64),
            order[(counts.cumsum() - counts)[:, None] + np.arange(shape[2])],
            (_INPUT_SCALE * rng.normal(size=shape)).astype(np.float32),
            rng.choice(_RECURRENT_WEIGHTS, reservoir_count),
            np.zeros(shape[:2], np.float32),
        )
        tile_count = min(_THRESHOLD_TILE_COUNT, reservoir_count)
        sample = np.resize(rng.permutation(len(sequences)), (tile_count, TILE_SIZE))
        groups = np.array_split(rng.permutation(reservoir_count), len(sample))
        jobs = []
        for indices, reservoirs in zip(sample, groups, strict=True):
            lanes = rng.integers(TILE_SIZE, size=(len(reservoirs), unit_count))
            steps = rng.integers(np.array([len(sequences[i]) for i in indices])[lanes])
            tile = [sequences[i] for i in indices]
            jobs.append(partial(bank._set_thresholds, tile, reservoirs, steps * TILE_SIZE + lanes))
        run_parallel(jobs, get_thread_count())
        return bank

    @property
    def feature_count(self) -> int:
        return self.thresholds.size * len(STATISTIC_WEIGHTS)

    def get_feature_names(self) -> list[str]:
        return [
            f"reservoir{reservoir}_unit{unit}_{statistic}"
            for reservoir, unit in np.ndindex(self.thresholds.shape)
            for statistic in STATISTIC_WEIGHTS
        ]

    def compute_features(self, sequences: Sequence[Array]) -> Float32Array:
        """Return `(features, sequences)` values. Neighbours of similar length waste the least time."""
        starts = range(0, len(sequences), TILE_SIZE)
        padded_count = len(starts) * TILE_SIZE
        require_memory(
            f"The features of {len(sequences):,} sequences", 4 * self.feature_count * padded_count
        )
        features = np.empty((*self.thresholds.shape, len(STATISTIC_WEIGHTS), padded_count), "f4")
        jobs = [partial(self._run_tile, sequences[i : i + TILE_SIZE], features, i) for i in starts]
        run_parallel(jobs, get_thread_count())
        return features.reshape(-1, padded_count)[:, : len(sequences)]

    def _get_arrays(self, reservoirs: slice | Indices) -> _Arrays:
        return (
            self.settings[reservoirs],
            self.channels[reservoirs],
            self.input_weights[reservoirs],
            self.recurrent_weights[reservoirs],
            self.thresholds[reservoirs],
        )

    def _set_thresholds(
        self, sequences: Sequence[Array], reservoirs: Indices, indices: Indices
    ) -> None:
        part = ReservoirBank(self.scaler, *self._get_arrays(reservoirs))
        features = np.empty((*part.thresholds.shape, len(STATISTIC_WEIGHTS), TILE_SIZE), "f4")
        part._run_tile(sequences, features, 0, indices)
        self.input_weights[reservoirs], self.thresholds[reservoirs] = (
            part.input_weights,
            part.thresholds,
        )

    def _run_tile(
        self,
        sequences: Sequence[Array],
        features: Float32Array,
        first_case: int,
        sample_indices: Indices | None = None,
    ) -> None:
        tile, lengths = self._create_tile(sequences)
        if not is_jit_enabled():
            for index, arrays in enumerate(zip(*self._get_arrays(slice(None)), strict=True)):
                indices = None if sample_indices is None else sample_indices[index]
                pooled = run_reservoir(tile, lengths, *arrays, indices)
                features[index, ..., first_case : first_case + TILE_SIZE] = pooled
            return
        from resdag._kernels.pooling import run_bank

        segment_stops = get_segment_stops(lengths)
        keys = np.unique(segment_stops * SEGMENT_COUNT + np.arange(SEGMENT_COUNT)[:, None])
        stops = np.column_stack(np.divmod(keys, SEGMENT_COUNT))
        stop_masks = (segment_stops[stops[:, 1]] == stops[:, :1]).astype(np.float32)
        workspace = np.empty((tile.shape[2] * (self.channels.shape[1] + 5) + 17) * TILE_SIZE, "f4")
        workspace = workspace[-workspace.ctypes.data // 4 % TILE_SIZE :]  # aligns the vectors
        indices = np.empty((0, 0), np.int64) if sample_indices is None else sample_indices
        slice_length = _UPDATES_PER_SLICE // (tile.shape[2] * self.input_weights[0].size)
        for bounds in iterate_slices(0, len(self.settings), slice_length):
            part = slice(*bounds)
            # Numba compiles again for read-only arrays, which a memory-mapped pickle has.
            writable = [np.require(x, requirements=["C", "W"]) for x in self._get_arrays(part)]
            run_bank(
                tile,
                lengths.astype(np.float32),
                stops,
                stop_masks,
                *cast(_Arrays, writable),
                indices[part],
                workspace,
                features[part],
                first_case,
            )

    def _create_tile(self, sequences: Sequence[Array]) -> tuple[Float32Array, Indices]:
        """Return standardized `(direction, channels, time, lanes)` values, and each lane's length."""
        lengths = np.resize([len(x) for x in sequences], TILE_SIZE)
        shape = 2, len(self.scaler.mean), int(lengths.max()), TILE_SIZE
        byte_count = 4 * TILE_SIZE * shape[2] * (7 * shape[1] + 5) * get_thread_count()
        require_memory(f"Pooling sequences of {shape[2]:,} steps", byte_count)
        values = self.scaler.standardize_values(np.concatenate(sequences))
        values = values.clip(-_MAX_STANDARDIZED_VALUE, _MAX_STANDARDIZED_VALUE).astype(np.float32)
        starts = np.resize(np.cumsum([0, *lengths[: len(sequences) - 1]]), TILE_SIZE)
        steps = np.minimum(np.arange(shape[2])[:, None], lengths - 1)
        rows = starts + np.stack([steps, lengths - 1 - steps])
        return np.ascontiguousarray(values[rows].transpose(0, 3, 1, 2)), lengths


def _get_filter(index: int, dilation: int) -> tuple[int, int, int]:
    """Return the averaging window and the two difference lags (0 for none) of a reservoir."""
    window = max(2, dilation)
    filters = (
        (1, 0, 0),
        (1, dilation, 0),
        (1, 1, dilation),
        (window, dilation, 0),
        (window, dilation, dilation),
    )
    return filters[index % len(filters)]
