"""Distances between long-run statistics, which stay meaningful after two trajectories separate."""

import math

import numpy as np
from numpy.typing import ArrayLike

from resdag._checks import validate_integer
from resdag.metrics._scales import compute_channel_scale, compute_channel_std
from resdag.metrics._series import read_pair


def distribution_distance(pred: ArrayLike, truth: ArrayLike) -> float:
    """Compute the earth mover's distance between each channel's values, averaged over channels.

    Args:
        pred: Forecast of shape `(time,)`, `(time, features)` or `(batch, time, features)`.
        truth: Observed values of the same width. The length and batch size may differ.

    Returns:
        The distance in standard deviations of `truth`, or infinity if `pred` is not finite.

    Raises:
        ValueError: If the widths differ, or `truth` is not finite.

    Example:
        >>> resdag.metrics.distribution_distance([5, 1], [0, 4])
        0.5
    """
    from scipy.stats import wasserstein_distance

    pred, truth = read_pair(pred, truth)
    if not pred.isfinite().all():
        return math.inf
    scale = compute_channel_scale(truth)
    channels = ((x / scale).flatten(0, 1).T.cpu().numpy() for x in (pred, truth))
    return float(np.mean(list(map(wasserstein_distance, *channels))))


def spectrum_distance(pred: ArrayLike, truth: ArrayLike, *, segment: int | None = None) -> float:
    """Compute the Hellinger distance between each channel's power spectra, averaged over channels.

    Args:
        pred: Forecast of shape `(time,)`, `(time, features)` or `(batch, time, features)`.
        truth: Observed values of the same width. The length and batch size may differ.
        segment: Window length of Welch's method, in steps. Defaults to 1/16 of the shorter
            series, and at least 8.

    Returns:
        A value from 0, for spectra that are equal up to amplitude, to 1, for spectra with no common
        frequency or a non-finite `pred`.

    Raises:
        ValueError: If the widths differ, `truth` is not finite, or a series is shorter than
            `segment`.

    Example:
        >>> signal = np.sin(np.arange(512) / 3)
        >>> round(resdag.metrics.spectrum_distance(5 * signal, signal), 6)
        0.0
    """
    from scipy.signal import welch

    pred, truth = read_pair(pred, truth)
    length = min(pred.shape[1], truth.shape[1])
    segment = max(length // 16, 8) if segment is None else validate_integer("segment", segment, 2)
    if segment > length:
        raise ValueError(f"pred and truth must have at least segment={segment} steps, got {length}")
    if not pred.isfinite().all():
        return 1.0
    amplitudes = []
    for x in (pred, truth):
        x = (x - x.mean((0, 1))) / compute_channel_scale(x) * (compute_channel_std(x) > 0)
        power = welch(x.cpu().numpy(), nperseg=segment, detrend=False, axis=1)[1].mean(0)
        power = np.vstack([power, ~power.any(0)])  # an extra bin for constant channels
        amplitudes.append(np.sqrt(power / power.sum(0)))
    return float(np.linalg.norm(amplitudes[0] - amplitudes[1], axis=0).mean() / math.sqrt(2))
