"""Lyapunov exponents and dimensions, of systems and of data."""

import warnings
from collections.abc import Sequence
from typing import Any, Protocol, SupportsFloat

import numpy as np
import tsdynamics
from numpy.typing import ArrayLike
from torch import Tensor

from resdag._checks import check_finite, validate_integer
from resdag.dynamics._attractor import Array, Attractor, SystemSpec
from resdag.metrics._scales import compute_channel_scale
from resdag.metrics._series import read_series


class _Estimate(SupportsFloat, Protocol):
    """A tsdynamics result that is fitted to a scaling region."""

    trusted: bool


def lyapunov_spectrum(system: SystemSpec, k: int | None = None, **options: Any) -> Array:
    """Compute the leading Lyapunov exponents of a system from its equations.

    Args:
        system: A tsdynamics system, its class or its case-insensitive name.
        k: Number of exponents. Defaults to one per variable.
        **options: `params` and `ic` as in `orbit`, and arguments of tsdynamics'
            `lyapunov_spectrum`, such as `final_time`. By default, the average spans thousands of
            the system's characteristic periods.

    Returns:
        A `(k,)` array of exponents per unit of time.

    Raises:
        ValueError: If the name is unknown, or the system is stochastic or diverges.

    Example:
        >>> resdag.dynamics.lyapunov_spectrum("Henon").round(1).tolist()
        [0.4, -1.6]
    """
    attractor = Attractor.from_system(system, options.pop("params", None), options.get("ic"))
    return attractor.compute_exponents(k, **options)


def _average_estimates(estimates: Sequence[_Estimate], advice: str) -> float:
    if not all(estimate.trusted for estimate in estimates):
        message = f"The data show no clear scaling region, so this estimate is unreliable. {advice}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return float(np.mean([float(estimate) for estimate in estimates]))


def estimate_largest_exponent(runs: Tensor, **options: object) -> float:
    """Apply tsdynamics' `lyapunov_from_data` to each run, and average over the batch."""
    analysis = tsdynamics.analysis
    estimates = [analysis.lyapunov_from_data(run, **options) for run in runs.cpu().numpy()]
    return _average_estimates(estimates, "Use a longer series, or select the region with fit=.")


def attractor_dimension(
    series: ArrayLike, *, embedding: int | None = None, **options: object
) -> float:
    """Estimate the correlation dimension of a series.

    Emits a `RuntimeWarning` if tsdynamics finds no clear scaling region.

    Args:
        series: Values of shape `(time,)`, `(time, features)` or `(batch, time, features)`.
        embedding: Number of delayed copies of the channels in each point. Defaults to 5 for a
            single channel, else 1.
        **options: Arguments of tsdynamics' `correlation_dimension`.

    Returns:
        The dimension, averaged over the batch.

    Raises:
        ValueError: If `series` is not finite, or `embedding < 1`.

    Example:
        >>> series = resdag.datasets.henon(2000, seed=0)
        >>> 1 < resdag.dynamics.attractor_dimension(series) < 1.4
        True
    """
    analysis, runs = tsdynamics.analysis, read_series("series", series)
    check_finite("series", runs)
    embedding = (5 if runs.shape[2] == 1 else 1) if embedding is None else embedding
    # Scaling makes the estimate independent of each channel's unit.
    point_sets = list((runs / compute_channel_scale(runs)).cpu().numpy())
    if validate_integer("embedding", embedding) > 1:
        delay = int(analysis.optimal_delay(point_sets[0][:, 0]))
        point_sets = [np.asarray(analysis.embed(points, embedding, delay)) for points in point_sets]
    estimates = [analysis.correlation_dimension(points, **options) for points in point_sets]
    return _average_estimates(estimates, "Use a longer series.")
