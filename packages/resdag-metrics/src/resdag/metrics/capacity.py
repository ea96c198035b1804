"""The capacities of a system that is known only by recorded inputs and states."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import batched, combinations_with_replacement
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from resdag._checks import validate_integer
from resdag._data.arrays import SeriesLike, convert_to_batch, read_measurements
from resdag._memory import require_memory

type _Array = NDArray[np.float64]
type Term = tuple[tuple[int, int, int], ...]  # the delay, channel and degree of each factor

_MAX_TARGET_COUNT = 10**6
_FALSE_POSITIVE_RATE = 0.01  # for all targets together
_BLOCK_ENTRIES = 2**21


class Capacity(NamedTuple):
    """The functions of past inputs that a linear readout can compute from the states.

    Attributes:
        total: The sum of all capacities, which is at most `rank`.
        by_degree: The sum for each polynomial degree.
        by_delay: The sum for each delay from 0 to `max_delay`. A term counts at its longest delay.
        terms: The capacity, between 0 and 1, of each term that is significant. A term has one
            `(delay, channel, degree)` for each factor.
        rank: The number of linearly independent state variables.
    """

    total: float
    by_degree: dict[int, float]
    by_delay: _Array
    terms: dict[Term, float]
    rank: int


def recorded_memory_capacity(
    inputs: SeriesLike, states: SeriesLike, *, max_delay: int | None = None
) -> Capacity:
    """Measure the linear memory of recorded states: `information_processing_capacity` at degree 1.

    Args:
        inputs: Independent, identically distributed samples, `(time,)` or `(time, channels)`.
        states: The state after each input, `(time, units)`, with any transient removed.
        max_delay: The longest delay. Defaults to twice the number of units.

    Returns:
        The capacities. They include delay 0; `memory_capacity` corresponds to `by_delay[1:]`.

    Raises:
        ValueError: As for `information_processing_capacity`.

    Example:
        >>> u = np.random.default_rng(0).uniform(-1, 1, 2000)
        >>> states = np.column_stack([u, np.roll(u, 2)])
        >>> resdag.metrics.recorded_memory_capacity(u, states).by_delay.round(2).tolist()
        [1.0, 0.0, 1.0, 0.0, 0.0]
    """
    if max_delay is None:
        max_delay = 2 * _read_recording("states", states).shape[1]
    return information_processing_capacity(inputs, states, max_degree=1, max_delay=max_delay)


def information_processing_capacity(
    inputs: SeriesLike, states: SeriesLike, *, max_degree: int = 3, max_delay: int = 20
) -> Capacity:
    """Measure which polynomials of past inputs the states represent (Dambre et al. 2012).

    The targets are products of polynomials that are orthonormal for the inputs' own distribution.
    The capacity for one is the adjusted R² of a linear regression on the states, or 0 if chance
    could explain it. The total is a lower bound: it omits longer delays, higher degrees, and terms
    too weak to detect in a recording of this length.

    Args:
        inputs: Independent, identically distributed samples, `(time,)` or `(time, channels)`.
        states: The state after each input, `(time, units)`, with any transient removed.
        max_degree: The highest total degree of a target.
        max_delay: The longest delay of a factor.

    Returns:
        The capacities, in total and by degree, delay and term.

    Raises:
        ValueError: If the lengths differ, a value is missing, the inputs are constant or
            correlated, fewer than ten rows for each unit follow `max_delay`, or there are over a
            million targets.

    Example:
        >>> u = np.random.default_rng(0).uniform(-1, 1, 5000)
        >>> states = np.column_stack([u, u * np.roll(u, 1)])
        >>> list(resdag.metrics.information_processing_capacity(u, states, max_delay=2).terms)
        [((0, 0, 1),), ((0, 0, 1), (1, 0, 1))]
    """
    from scipy import stats

    u, x = _read_recording("inputs", inputs), _read_recording("states", states)
    max_degree = validate_integer("max_degree", max_degree)
    max_delay = validate_integer("max_delay", max_delay, 0)
    if len(u) != len(x) or len(x) < max_delay + 10 * x.shape[1]:
        raise ValueError(
            f"inputs and states must have equal lengths of at least max_delay + 10 * units = "
            f"{max_delay + 10 * x.shape[1]}, got {len(u)} and {len(x)}"
        )
    tap_count = (max_delay + 1) * u.shape[1]
    target_count = math.comb(tap_count + max_degree, min(tap_count, max_degree, 64)) - 1
    if target_count > _MAX_TARGET_COUNT:
        raise ValueError(
            f"max_degree={max_degree} and max_delay={max_delay} give more targets than the limit "
            f"of {_MAX_TARGET_COUNT:,}"
        )
    require_memory("The capacity of these states", 4 * x.nbytes + max_degree * u.nbytes)
    polynomials = [_compute_polynomials(channel, max_degree) for channel in u.T]
    _check_independence(polynomials, max_delay)
    basis = _compute_basis(x[max_delay:])
    row_count, rank = basis.shape
    chance = rank / (row_count - 1)
    # For a target that is independent of the states, R² has this beta distribution.
    threshold = stats.beta.isf(
        _FALSE_POSITIVE_RATE / target_count, rank / 2, (row_count - 1 - rank) / 2
    )
    terms, by_delay = dict[Term, float](), np.zeros(max_delay + 1)
    by_degree = dict.fromkeys(range(1, max_degree + 1), 0.0)
    all_terms = _iterate_terms(polynomials, max_degree, max_delay) if rank else iter(())
    for block in batched(all_terms, max(1, _BLOCK_ENTRIES // row_count)):
        targets = np.ones((len(block), row_count))
        for target, term in zip(targets, block, strict=True):
            for delay, channel, degree in term:
                target *= polynomials[channel][degree - 1][max_delay - delay :][:row_count]
        targets -= targets.mean(1, keepdims=True)
        scores = np.square(targets @ basis).sum(1) / np.vecdot(targets, targets)
        for index in np.flatnonzero(scores > threshold):
            terms[term := block[index]] = capacity = float((scores[index] - chance) / (1 - chance))
            by_degree[sum(degree for _, _, degree in term)] += capacity
            by_delay[term[-1][0]] += capacity
    return Capacity(float(by_delay.sum()), by_degree, by_delay, terms, rank)


def _read_recording(name: str, data: SeriesLike) -> _Array:
    batch = convert_to_batch(name, read_measurements(name, data))
    if len(batch) != 1:
        raise ValueError(f"{name} must be one recording, got a batch of {len(batch)}")
    if (is_missing := np.isnan(batch[0])).any():
        raise ValueError(f"{name} must be complete, got NaN in row {np.argwhere(is_missing)[0, 0]}")
    return np.asarray(batch[0])


def _compute_polynomials(values: _Array, max_degree: int) -> list[_Array]:
    """Evaluate orthonormal polynomials from degree 1. `n` distinct values allow `n - 1` of them."""
    if not (count := min(max_degree, len(np.unique(values)) - 1)):
        raise ValueError("Each channel of inputs must vary, got a constant one")
    scaled = np.interp(values, (values.min(), values.max()), (-1, 1))
    orthonormal = np.linalg.qr(np.polynomial.legendre.legvander(scaled, count)).Q
    return list(np.ascontiguousarray(orthonormal.T[1:]) * len(values) ** 0.5)


def _check_independence(polynomials: list[list[_Array]], max_delay: int) -> None:
    """Correlated inputs would count the same information once for each delay."""
    u = np.array([channel[0] for channel in polynomials])
    for delay in range(max_delay + 1):
        length = u.shape[1] - delay
        correlations = u[:, delay:] @ u[:, :length].T / length - np.eye(len(u)) * (delay == 0)
        if (largest := np.abs(correlations).max()) > max(6 / length**0.5, 0.01):
            raise ValueError(
                f"inputs must be independent from step to step and between channels, got a "
                f"correlation of {largest:.2f} at delay {delay}"
            )


def _compute_basis(states: _Array) -> _Array:
    """Return an orthonormal basis of the centred columns, whatever their units."""
    scaled = states / np.where((magnitude := np.abs(states).max(0)) > 0, magnitude, 1)
    vectors, values, _ = np.linalg.svd(scaled - scaled.mean(0), full_matrices=False)
    return np.asarray(vectors[:, values > 1e-14 * np.linalg.norm(scaled)])


def _iterate_terms(
    polynomials: list[list[_Array]], max_degree: int, max_delay: int
) -> Iterator[Term]:
    taps = [
        (delay, channel) for delay in range(max_delay + 1) for channel in range(len(polynomials))
    ]
    for total_degree in range(1, max_degree + 1):
        for factors in combinations_with_replacement(taps, total_degree):
            term = tuple((*tap, degree) for tap, degree in Counter(factors).items())
            if all(degree <= len(polynomials[channel]) for _, channel, degree in term):
                yield term
