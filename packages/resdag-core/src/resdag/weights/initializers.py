"""Initializers of input weights. A layer selects one by name or as `(name, options)`."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from resdag._checks import validate_integer, validate_positive

__all__ = ["blocks", "chebyshev", "fan_in", "normal", "pi_signs", "signs", "sparse", "uniform"]


def fan_in(rows: int, columns: int, *, rng: Generator) -> NDArray[np.float64]:
    """Draw uniformly within `±1 / sqrt(columns)`, so the drive does not grow with the channel count.

    Args:
        rows: Number of units.
        columns: Number of input channels.
        rng: The random generator.

    Returns:
        An array of shape `(rows, columns)`.

    Example:
        >>> weights = resdag.weights.WeightSource(0).input(100, 4, "fan_in")
        >>> bool(weights.abs().max() <= 0.5)
        True
    """
    divisor: float = columns**0.5
    return uniform(rows, columns, rng=rng) / divisor


def uniform(
    rows: int, columns: int, low: float = -1.0, high: float = 1.0, *, rng: Generator
) -> NDArray[np.float64]:
    """Draw weights from a uniform distribution.

    Args:
        rows: Number of units.
        columns: Number of input channels.
        low: Lower bound.
        high: Upper bound.
        rng: The random generator.

    Returns:
        An array of shape `(rows, columns)`.

    Example:
        >>> weights = resdag.weights.WeightSource(0).input(100, 2, ("uniform", {"low": 0.0}))
        >>> bool(weights.min() >= 0)
        True
    """
    return rng.uniform(low, high, (rows, columns))


def normal(rows: int, columns: int, std: float = 1.0, *, rng: Generator) -> NDArray[np.float64]:
    """Draw weights from a normal distribution with mean 0.

    Args:
        rows: Number of units.
        columns: Number of input channels.
        std: Standard deviation.
        rng: The random generator.

    Returns:
        An array of shape `(rows, columns)`.

    Example:
        >>> weights = resdag.weights.WeightSource(0).input(5000, 2, ("normal", {"std": 3}))
        >>> round(weights.std().item())
        3
    """
    return rng.normal(0, std, (rows, columns))


def signs(rows: int, columns: int, *, rng: Generator) -> NDArray[np.float64]:
    """Draw each weight from {-1, 1} with equal probability.

    Args:
        rows: Number of units.
        columns: Number of input channels.
        rng: The random generator.

    Returns:
        An array of shape `(rows, columns)`.

    Example:
        >>> weights = resdag.weights.WeightSource(0).input(100, 2, "signs")
        >>> weights.unique().tolist()
        [-1.0, 1.0]
    """
    return rng.choice(np.array([-1.0, 1.0], np.float64), (rows, columns))


def sparse(rows: int, columns: int, density: float = 0.1, *, rng: Generator) -> NDArray[np.float64]:
    """Connect each channel to a random subset of the units, with weights uniform in [-1, 1].

    Args:
        rows: Number of units.
        columns: Number of input channels.
        density: Fraction of the units that each channel drives. It drives at least one.
        rng: The random generator.

    Returns:
        An array of shape `(rows, columns)`.

    Raises:
        ValueError: If `density` is not in (0, 1].

    Example:
        >>> weights = resdag.weights.WeightSource(0).input(50, 2, ("sparse", {"density": 0.2}))
        >>> weights.count_nonzero(0).tolist()
        [10, 10]
    """
    if not 0 < density <= 1:
        raise ValueError(f"density must be in (0, 1], got {density}")
    is_connected = np.arange(rows)[:, None] < np.full(columns, max(1, round(density * rows)))
    return uniform(rows, columns, rng=rng) * rng.permuted(is_connected, axis=0)


def blocks(rows: int, columns: int, *, rng: Generator) -> NDArray[np.float64]:
    """Connect each channel to its own block of consecutive units (Pathak et al. 2018).

    The nonzero weights are uniform in [-1, 1].

    Args:
        rows: Number of units.
        columns: Number of input channels.
        rng: The random generator.

    Returns:
        An array of shape `(rows, columns)`.

    Raises:
        ValueError: If `rows < columns`.

    Example:
        >>> weights = resdag.weights.WeightSource(0).input(4, 2, "blocks")
        >>> (weights != 0).T.int().tolist()
        [[1, 1, 0, 0], [0, 0, 1, 1]]
    """
    if rows < columns:
        raise ValueError(f"blocks requires at least {columns} units, one per channel, got {rows}")
    channel_indices = np.arange(rows)[:, None] * columns // rows
    is_connected: NDArray[np.bool_] = channel_indices == np.arange(columns)
    return uniform(rows, 1, rng=rng) * is_connected


def chebyshev(
    rows: int, columns: int, p: float = 0.3, q: float = 5.9, k: float = 3.8
) -> NDArray[np.float64]:
    """Compute each row from the previous one by the chaotic map `cos(k arccos w)`.

    Channel `j` of `K`, counted from 1, starts at `p sin(j π / (q (K + 1)))` (Xie, Wang and Yu
    2024). The result does not depend on the seed.

    Args:
        rows: Number of units.
        columns: Number of input channels.
        p: Amplitude of the first row.
        q: Divisor of the first row's phase.
        k: Degree of the Chebyshev map.

    Returns:
        An array of shape `(rows, columns)`.

    Raises:
        ValueError: If `p` is 0 or outside [-1, 1], or `q` is not positive and finite.

    Example:
        >>> weights = resdag.weights.WeightSource(0).input(100, 2, "chebyshev")
        >>> [round(weight, 3) for weight in weights[0].tolist()]
        [0.053, 0.104]
    """
    if not 0 < abs(p) <= 1:
        raise ValueError(f"p must be in [-1, 1] and nonzero, got {p}")
    weights = np.empty((rows, columns))
    q = validate_positive("q", q)
    weights[0] = p * np.sin(np.arange(1, columns + 1) * np.pi / (q * (columns + 1)))
    for row in range(1, rows):
        weights[row] = np.cos(k * np.arccos(weights[row - 1]))
    return weights


def pi_signs(rows: int, columns: int, start: int = 0) -> NDArray[np.float64]:
    """Map each decimal digit of π to -1 if it is below 5, else to 1 (Rodan and Tiňo 2011).

    The digits fill one column after another. The result does not depend on the seed.

    Args:
        rows: Number of units.
        columns: Number of input channels.
        start: Number of digits to skip.

    Returns:
        An array of shape `(rows, columns)`.

    Raises:
        ValueError: If `start` is negative, or more than one million digits are required.

    Example:
        >>> weights = resdag.weights.WeightSource(0).input(5, 1, "pi_signs")
        >>> weights.flatten().tolist()  # digits 1, 4, 1, 5, 9
        [-1.0, -1.0, -1.0, 1.0, 1.0]
    """
    import mpmath  # type: ignore[import-untyped]

    if (stop := validate_integer("start", start, 0) + rows * columns) > 10**6:
        raise ValueError(
            f"start + rows * columns must be at most one million for pi_signs, got {stop:,}. "
            "Use the 'signs' initializer."
        )
    context = mpmath.MPContext()  # the precision of the default context is global
    context.dps = stop + 30
    decimals = context.nstr(+context.pi, stop + 20, strip_zeros=False)[2 + start : 2 + stop]
    return np.where(np.array(list(decimals)) < "5", -1.0, 1.0).reshape(columns, rows).T
