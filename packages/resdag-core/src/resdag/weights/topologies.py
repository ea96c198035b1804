"""Topologies of recurrent weights. A layer selects one by name or as `(name, options)`.

Entry `[i, j]` is the weight of the connection from unit `j` to unit `i`. Random weights are uniform
in [-1, 1] unless stated otherwise. A matrix that exceeds the available memory raises `MemoryError`.
"""

from typing import TYPE_CHECKING

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from resdag._checks import validate_integer
from resdag._memory import require_memory

if TYPE_CHECKING:
    from networkx import Graph

__all__ = [
    "antisymmetric",
    "band",
    "barabasi_albert",
    "block_diagonal",
    "cycle",
    "cycle_with_jumps",
    "delay_line",
    "delay_line_with_back_links",
    "dense",
    "diagonals",
    "erdos_renyi",
    "fixed_degree",
    "identity",
    "orthogonal",
    "watts_strogatz",
]


def _require_connection_memory(connection_count: float, bytes_per_connection: int = 80) -> None:
    description = f"A reservoir with {connection_count:,.0f} connections"
    require_memory(description, bytes_per_connection * connection_count)


def _validate_probability(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be a probability between 0 and 1, got {value}")
    return value


def _create_matrix(
    size: int, targets: ArrayLike, sources: ArrayLike, weights: ArrayLike
) -> sparse.csr_array:
    rows, columns, values = (a.ravel() for a in np.broadcast_arrays(targets, sources, weights))
    return sparse.csr_array((values.astype(float), (rows, columns)), shape=(size, size))


def _create_random_matrix(
    size: int, targets: ArrayLike, sources: ArrayLike, rng: Generator
) -> sparse.csr_array:
    return _create_matrix(size, targets, sources, rng.uniform(-1, 1, np.shape(sources)))


def _convert_graph(graph: "Graph", rng: Generator) -> sparse.csr_array:
    """Create two opposite connections with independent weights for each undirected edge."""
    edges = np.array(list(graph.edges), int).reshape(-1, 2)
    return _create_random_matrix(len(graph), edges, edges[:, ::-1], rng)


def _create_unit_indices(size: int, degree: float) -> NDArray[np.int64]:
    """Return `arange(size)` if `degree` connections per unit fit in memory."""
    _require_connection_memory(size * degree)
    return np.arange(size)


def diagonals(size: int, degree: int = 10, *, rng: Generator) -> sparse.csr_array:
    """Draw random weights on random wrapped diagonals, whose products need no gather.

    Args:
        size: Number of units.
        degree: Number of diagonals, capped at `size`.
        rng: The random generator.

    Returns:
        A sparse array of shape `(size, size)`.

    Raises:
        ValueError: If `degree < 1`.

    Example:
        >>> weights = resdag.weights.WeightSource(0).recurrent(5, ("diagonals", {"degree": 2}))
        >>> weights.count_nonzero(1).tolist()
        [2, 2, 2, 2, 2]
    """
    degree = min(validate_integer("degree", degree), size)
    units = _create_unit_indices(size, degree)[:, None]
    sources = (units + rng.choice(size, degree, False)) % size
    return _create_random_matrix(size, units, sources, rng)


def erdos_renyi(size: int, p: float | None = None, *, rng: Generator) -> sparse.csr_array:
    """Include each directed connection independently, with a random weight.

    Args:
        size: Number of units.
        p: Probability of each connection. Defaults to `min(1, 10 / size)`, which gives ten
            connections per unit on average.
        rng: The random generator.

    Returns:
        A sparse array of shape `(size, size)`.

    Raises:
        ValueError: If `p` is not in [0, 1].

    Example:
        >>> weights = resdag.weights.WeightSource(0).recurrent(100, ("erdos_renyi", {"p": 0.2}))
        >>> round((weights != 0).float().mean().item(), 1)
        0.2
    """
    p = min(1.0, 10 / size) if p is None else _validate_probability("p", p)
    _require_connection_memory(max(size, p * size**2))
    flat_indices = rng.choice(size**2, rng.binomial(size**2, p), replace=False, shuffle=False)
    return _create_random_matrix(size, flat_indices // size, flat_indices % size, rng)


def dense(size: int, *, rng: Generator) -> NDArray[np.float64]:
    """Connect all pairs of units, with standard normal weights.

    Args:
        size: Number of units.
        rng: The random generator.

    Returns:
        A dense array of shape `(size, size)`.

    Example:
        >>> weights = resdag.weights.WeightSource(0).recurrent(5, "dense")
        >>> int(weights.count_nonzero())
        25
    """
    _require_connection_memory(size**2 / 2)
    return rng.standard_normal((size, size))


def fixed_degree(size: int, degree: int = 10, *, rng: Generator) -> sparse.csr_array:
    """Connect exactly `degree` random source units to each unit, with random weights.

    Args:
        size: Number of units.
        degree: In-degree of each unit, capped at `size`.
        rng: The random generator.

    Returns:
        A sparse array of shape `(size, size)`.

    Raises:
        ValueError: If `degree < 1`.

    Example:
        >>> weights = resdag.weights.WeightSource(0).recurrent(5, ("fixed_degree", {"degree": 3}))
        >>> weights.count_nonzero(1).tolist()
        [3, 3, 3, 3, 3]
    """
    degree = min(validate_integer("degree", degree), size)
    units = _create_unit_indices(size, degree)
    sources = np.array([rng.choice(size, degree, replace=False) for _ in units])
    return _create_random_matrix(size, units[:, None], sources, rng)


def watts_strogatz(size: int, k: int = 10, p: float = 0.1, *, rng: Generator) -> sparse.csr_array:
    """Draw a small-world graph by rewiring a ring lattice (Watts and Strogatz 1998).

    Each edge gives two opposite connections with independent random weights.

    Args:
        size: Number of units.
        k: Number of nearest neighbours of each unit in the ring, capped at `size`.
        p: Probability of rewiring each edge.
        rng: The random generator.

    Returns:
        A sparse array of shape `(size, size)`.

    Raises:
        ValueError: If `k < 2`, or `p` is not in [0, 1].

    Example:
        >>> weights = resdag.weights.WeightSource(0).recurrent(20, ("watts_strogatz", {"k": 4}))
        >>> int(weights.count_nonzero())
        80
    """
    import networkx

    k = min(validate_integer("k", k, 2), size)
    _require_connection_memory(size * k, 300)
    seed = int(rng.integers(2**32))
    graph = networkx.watts_strogatz_graph(size, k, _validate_probability("p", p), seed)
    return _convert_graph(graph, rng)


def barabasi_albert(size: int, m: int = 5, *, rng: Generator) -> sparse.csr_array:
    """Draw a scale-free graph by preferential attachment (Barabási and Albert 1999).

    Each edge gives two opposite connections with independent random weights.

    Args:
        size: Number of units.
        m: Number of edges from each new unit to existing units, capped at `size - 1`.
        rng: The random generator.

    Returns:
        A sparse array of shape `(size, size)`.

    Raises:
        ValueError: If `m < 1` or `size < 2`.

    Example:
        >>> weights = resdag.weights.WeightSource(0).recurrent(20, ("barabasi_albert", {"m": 2}))
        >>> int(weights.count_nonzero())
        72
    """
    import networkx

    m = min(
        validate_integer("m", m),
        validate_integer("The size of a Barabási-Albert graph", size, 2) - 1,
    )
    _require_connection_memory(size * 2 * m, 300)
    return _convert_graph(networkx.barabasi_albert_graph(size, m, int(rng.integers(2**32))), rng)


def orthogonal(size: int, *, rng: Generator) -> NDArray[np.float64]:
    """Draw an orthogonal matrix from the Haar measure (White, Lee and Sompolinsky 2004).

    Args:
        size: Number of units.
        rng: The random generator.

    Returns:
        A dense array of shape `(size, size)`.

    Example:
        >>> weights = resdag.weights.WeightSource(0).recurrent(5, "orthogonal")
        >>> torch.allclose(weights @ weights.T, torch.eye(5), atol=1e-5)
        True
    """
    q, r = np.linalg.qr(dense(size, rng=rng))
    return q * np.sign(r.diagonal())


def antisymmetric(size: int, degree: int = 10, *, rng: Generator) -> sparse.csr_array:
    """Draw `W - W.T` for a random sparse `W`. Its eigenvalues are imaginary.

    Args:
        size: Number of units.
        degree: Approximate number of connections per unit.
        rng: The random generator.

    Returns:
        A sparse array of shape `(size, size)`.

    Raises:
        ValueError: If `degree < 2`.

    Example:
        >>> weights = resdag.weights.WeightSource(0).recurrent(20, "antisymmetric")
        >>> torch.equal(weights, -weights.T)
        True
    """
    half_degree = min(validate_integer("degree", degree, 2) // 2, size - 1)
    units = _create_unit_indices(size, 2 * half_degree + 1)[:, None]
    sources = (units + 1 + rng.choice(size - 1, half_degree, False)) % size
    matrix = _create_random_matrix(size, units, sources, rng)
    return matrix - matrix.T


def identity(size: int) -> sparse.csr_array:
    """Connect each unit only to itself, with weight 1.

    Args:
        size: Number of units.

    Returns:
        A sparse array of shape `(size, size)`.

    Example:
        >>> weights = resdag.weights.WeightSource(0).recurrent(2, "identity")
        >>> weights.tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    units = _create_unit_indices(size, 1)
    return _create_matrix(size, units, units, 1.0)


def cycle(size: int, weight: float = 1.0) -> sparse.csr_array:
    """Connect the units in one directed ring (Rodan and Tiňo 2011).

    Args:
        size: Number of units.
        weight: Weight of every connection.

    Returns:
        A sparse array of shape `(size, size)`.

    Example:
        >>> weights = resdag.weights.WeightSource(0).recurrent(3, "cycle")
        >>> weights.int().tolist()
        [[0, 0, 1], [1, 0, 0], [0, 1, 0]]
    """
    units = _create_unit_indices(size, 1)
    return _create_matrix(size, (units + 1) % size, units, weight)


def cycle_with_jumps(size: int, jump: int = 5, jump_weight: float = 0.5) -> sparse.csr_array:
    """Add bidirectional jumps to a directed ring of weight 1 (Rodan and Tiňo 2012).

    Args:
        size: Number of units.
        jump: Length of each jump. Jumps connect every `jump`-th unit, starting at unit 0.
        jump_weight: Weight of every jump.

    Returns:
        A sparse array of shape `(size, size)`.

    Raises:
        ValueError: If `jump < 2`.

    Example:
        >>> weights = resdag.weights.WeightSource(0).recurrent(9, ("cycle_with_jumps", {"jump": 3}))
        >>> (weights == 0.5).triu().nonzero().tolist()
        [[0, 3], [0, 6], [3, 6]]
    """
    starts = _create_unit_indices(size, 3)[:: validate_integer("jump", jump, 2)]
    starts = starts[(starts + jump <= size) & (jump < size)]
    jumps = _create_matrix(size, (starts + jump) % size, starts, 1.0)
    return cycle(size) + jump_weight * jumps.maximum(jumps.T)


def delay_line(size: int, weight: float = 0.9) -> sparse.csr_array:
    """Connect each unit to the next one (Rodan and Tiňo 2011).

    All eigenvalues are 0, so a layer requires `spectral_radius=None`.

    Args:
        size: Number of units.
        weight: Weight of every connection.

    Returns:
        A sparse array of shape `(size, size)`.

    Example:
        >>> weights = resdag.weights.WeightSource(0).recurrent(3, ("delay_line", {"weight": 1}))
        >>> weights.int().tolist()
        [[0, 0, 0], [1, 0, 0], [0, 1, 0]]
    """
    units = _create_unit_indices(size, 1)
    return _create_matrix(size, units[1:], units[:-1], weight)


def delay_line_with_back_links(
    size: int, weight: float = 0.9, back_weight: float = 0.05
) -> sparse.csr_array:
    """Connect each unit to the next and to the previous one (Rodan and Tiňo 2011).

    A signal grows by a factor of up to `|weight| + |back_weight|` per step, which can far exceed
    the spectral radius, about `2 sqrt(weight * back_weight)`. To control that gain, pass
    `spectral_radius=None` to the layer.

    Args:
        size: Number of units.
        weight: Weight of the connection to the next unit.
        back_weight: Weight of the connection to the previous unit.

    Returns:
        A sparse array of shape `(size, size)`.

    Example:
        >>> weights = resdag.weights.WeightSource(0).recurrent(4, "delay_line_with_back_links")
        >>> weights.count_nonzero(1).tolist()
        [1, 2, 2, 1]
    """
    return delay_line(size, weight) + delay_line(size, back_weight).T


def band(size: int, width: int = 5, *, rng: Generator) -> sparse.csr_array:
    """Draw a band matrix with random weights.

    Args:
        size: Number of units.
        width: Maximum difference between the indices of two connected units.
        rng: The random generator.

    Returns:
        A sparse array of shape `(size, size)`.

    Raises:
        ValueError: If `width < 0`.

    Example:
        >>> weights = resdag.weights.WeightSource(0).recurrent(5, ("band", {"width": 1}))
        >>> weights.count_nonzero(1).tolist()
        [2, 3, 3, 3, 2]
    """
    width = min(validate_integer("width", width, 0), size - 1)
    units = _create_unit_indices(size, 2 * width + 1)[:, None]
    targets, sources = np.broadcast_arrays(units, units + np.arange(-width, width + 1))
    is_in_range = (sources >= 0) & (sources < size)
    return _create_random_matrix(size, targets[is_in_range], sources[is_in_range], rng)


def block_diagonal(size: int, block_size: int = 10, *, rng: Generator) -> sparse.csr_array:
    """Draw independent, fully connected blocks of units with random weights.

    Args:
        size: Number of units.
        block_size: Number of units per block. The last block may be smaller.
        rng: The random generator.

    Returns:
        A sparse array of shape `(size, size)`.

    Raises:
        ValueError: If `block_size < 1`.

    Example:
        >>> weights = resdag.weights.WeightSource(0).recurrent(5, ("block_diagonal", {"block_size": 3}))
        >>> weights.count_nonzero(1).tolist()
        [3, 3, 3, 2, 2]
    """
    block_size = min(validate_integer("block_size", block_size), size)
    units = _create_unit_indices(size, block_size)[:, None]
    targets, sources = np.broadcast_arrays(
        units, units - units % block_size + np.arange(block_size)
    )
    return _create_random_matrix(size, targets[sources < size], sources[sources < size], rng)
