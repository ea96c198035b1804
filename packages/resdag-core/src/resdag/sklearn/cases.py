"""Preparation of independent sequences: gaps, duplicates, scaling, and an order of their own."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from resdag._data.arrays import Array

_BLOCK_SIZE = 2**20  # values
_MAX_SCALE_RATIO = 100


class ChannelScaler(NamedTuple):
    """The mean and standard deviation of each channel over all training steps."""

    mean: Array
    scale: Array

    @classmethod
    def from_sequences(cls, sequences: Sequence[Array]) -> Self:
        """Ignore NaN. A channel that is constant up to rounding has its magnitude as scale, or 1."""
        count, total, magnitude, squares = np.zeros((4, sequences[0].shape[1]))
        for block in _iterate_blocks(sequences):
            count += np.isfinite(block).sum(0)
            total += np.nansum(block, 0)
            magnitude = np.fmax(magnitude, np.fmax.reduce(np.abs(block)))
        mean, magnitude = total / count.clip(1), np.where(magnitude > 0, magnitude, 1)
        for block in _iterate_blocks(sequences):
            squares += np.nansum(np.square((block - mean) / magnitude), 0)
        relative_std = np.sqrt(squares / count.clip(1))
        return cls(mean, magnitude * np.where(relative_std > 1e-12, relative_std, 1))

    def ignore_outliers(self, sample: Sequence[Array]) -> Self:
        """Use quantiles of `sample` for a channel whose scale is set by a few extreme values."""
        values = np.concatenate(sample, dtype=np.float64)
        values = np.where(np.isnan(values), self.mean, values)
        low, median, high = np.quantile(values, [0.05, 0.5, 0.95], 0)
        is_inflated = (low < high) & (_MAX_SCALE_RATIO * (high - low) < self.scale)
        return type(self)(*np.where(is_inflated, [median, high - low], [self.mean, self.scale]))

    def standardize_values(self, values: Array) -> Array:
        """Return standard scores, with 0 for a missing value."""
        scores = (values - self.mean) / self.scale
        return np.where(np.isnan(scores), 0, scores)


class Cases(NamedTuple):
    """Distinct training cases, in an order that depends on neither their given order nor their unit."""

    sequences: list[Array]
    targets: Array  # (cases, outputs)
    weights: Array  # positive
    scaler: ChannelScaler

    @classmethod
    def from_arrays(cls, sequences: Sequence[Array], targets: Array, weights: Array) -> Self:
        """Merge each repeated case into one weight, so that validation cannot see a copy of it."""
        groups: dict[bytes, list[int]] = {}
        for index in np.flatnonzero(weights).tolist():
            digest = hashlib.sha256(np.ascontiguousarray(sequences[index], np.float64))
            groups.setdefault(targets[index].tobytes() + digest.digest(), []).append(index)
        members = [groups[key] for key in sorted(groups)]
        indices = np.array([group[0] for group in members])
        merged_weights = np.array([sum(map(weights.item, group)) for group in members])
        scaler = ChannelScaler.from_sequences([sequences[index] for index in indices])
        pattern = np.sin(np.arange(1.0, max(x.size for x in sequences) + 1) ** 1.5)
        keys = [
            scaler.standardize_values(sequences[index]).ravel() @ pattern[: sequences[index].size]
            for index in indices
        ]
        order = np.argsort(keys, kind="stable")
        order = order[np.random.default_rng(0).permutation(len(order))]
        indices = indices[order]
        return cls([sequences[i] for i in indices], targets[indices], merged_weights[order], scaler)


def fill_gaps(name: str, values: Array) -> Array:
    """Drop trailing rows of NaN, and interpolate other gaps. A channel with no value stays NaN."""
    observed_steps = np.flatnonzero(~np.isnan(values).all(1))
    if not len(observed_steps):
        raise ValueError(f"{name} must contain a value, got only NaN")
    values = values[: observed_steps[-1] + 1].astype(np.float64)
    for column in values.T:
        gaps, known = np.flatnonzero(np.isnan(column)), np.flatnonzero(~np.isnan(column))
        if len(gaps) and len(known):
            column[gaps] = np.interp(gaps, known, column[known])
    return values


def split_by_length(
    sequences: Sequence[Array], indices: NDArray[np.int64], block_size: int
) -> list[NDArray[np.int64]]:
    """Partition `indices` into blocks of sequences of similar length."""
    order = indices[np.argsort([len(sequences[index]) for index in indices], kind="stable")]
    return [order[start : start + block_size] for start in range(0, len(order), block_size)]


def _iterate_blocks(sequences: Sequence[Array]) -> Iterator[Array]:
    count = max(1, _BLOCK_SIZE // max(x.size for x in sequences))
    for start in range(0, len(sequences), count):
        yield np.concatenate(sequences[start : start + count], dtype=np.float64)
