"""The computation of `_kernels/pooling.py` in NumPy, for when compilation is disabled."""

import numpy as np
from numpy.typing import NDArray

type Float32Array = NDArray[np.float32]
type Indices = NDArray[np.int64]

SEGMENT_COUNT = 4


def get_segment_stops(lengths: Indices) -> Indices:
    """Return the `(segments, sequences)` time steps at which the segments end."""
    return -(-lengths * np.arange(1, SEGMENT_COUNT + 1)[:, None] // SEGMENT_COUNT)


def run_reservoir(
    tile: Float32Array,
    lengths: Indices,
    settings: Indices,
    channels: Indices,
    input_weights: Float32Array,
    recurrent_weight: float,
    thresholds: Float32Array,
    sample_indices: Indices | None,
) -> Float32Array:
    """Return `(units, features, sequences)`. With `sample_indices`, first set the last two weights."""
    direction, dilation, channel_count, window, *lags = settings
    drives, time = tile[direction, channels[:channel_count]], np.arange(tile.shape[2])
    is_observed = time[:, None] < lengths
    if window > 1:
        changes = (drives - drives[:, (time - window).clip(0)]) / np.float32(window)
        drives = drives[:, :1] + changes.cumsum(1)
    for lag in filter(None, lags):
        drives = drives - drives[:, (time - lag).clip(0)]
    if sample_indices is not None:
        mean_square = np.square(drives[:, is_observed], dtype=np.float64).sum(0).mean()
        input_weights /= np.sqrt(mean_square) if mean_square > 1e-12 else 1
    states, features, lanes = np.zeros_like(drives[0]), [], np.arange(len(lengths))
    for unit, weights in enumerate(input_weights[:, :channel_count]):
        delayed = np.pad(states, ((dilation, 0), (0, 0)))[: len(time)]
        states = (recurrent_weight * delayed + np.tensordot(weights, drives, 1)).clip(-1, 1)
        if sample_indices is not None:
            thresholds[unit] = states.flat[sample_indices[unit]]
        is_above = (states > thresholds[unit]) & is_observed
        counts = is_above.cumsum(0)[get_segment_stops(lengths) - 1, lanes]
        run_count = counts[-1] - (is_above[1:] & is_above[:-1]).sum(0)
        features.append(
            [
                *np.diff(counts, axis=0, prepend=0) / lengths,
                counts[-1] / lengths,
                counts[-1] / (run_count + 0.5),
                (is_above * (states - thresholds[unit])).sum(0) / counts[-1].clip(1),
                states.max(0, where=is_observed, initial=-1),
                states[lengths - 1, lanes],
            ]
        )
    return np.array(features, np.float32)
