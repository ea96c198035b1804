"""Topologies, initializers and the spectral radius."""

import contextlib
import tracemalloc

import networkx as nx
import numpy as np
import pytest
import torch
from scipy import sparse, stats

from resdag import ESNLayer, plugins
from resdag.weights import WeightSource, spectrum

TOPOLOGIES = [c.name for c in plugins.installed("topology") if c.source == "resdag-core"]
DENSE_TOPOLOGIES = ("dense", "orthogonal")


def create_recurrent(size, spec, radius=None, seed=0):
    return WeightSource(seed, torch.float64).recurrent(size, spec, radius).numpy()


def create_input_weights(rows, columns, spec):
    return WeightSource(0, torch.float64).input(rows, columns, spec).numpy()


def compute_reference_radius(name, matrix):
    """Use a closed form if one exists, since `eigvals` is inaccurate for a delay line."""
    size = len(matrix)
    if name == "delay_line_with_back_links":
        return 2 * np.sqrt(matrix[0, 1] * matrix[1, 0]) * np.cos(np.pi / (size + 1))
    if name in ("cycle", "identity", "orthogonal"):
        scale = np.linalg.norm(matrix[0])
        np.testing.assert_allclose(matrix[:50] @ matrix.T, scale**2 * np.eye(size)[:50], atol=1e-12)
        return scale
    if name == "block_diagonal":
        return max(
            compute_reference_radius("", matrix[i : i + 10, i : i + 10]) for i in range(0, size, 10)
        )
    return np.abs(np.linalg.eigvals(matrix)).max()


@pytest.mark.parametrize("name", [name for name in TOPOLOGIES if name != "delay_line"])
def test_scaling_gives_requested_spectral_radius(name):
    for size in (*range(2, 13), 32, 33, 64, 121, 256, 500):
        matrix = create_recurrent(size, name, 0.9, seed=size)
        assert compute_reference_radius(name, matrix) == pytest.approx(0.9, rel=1e-3), size


@pytest.mark.parametrize(
    "name",
    ["diagonals", "erdos_renyi", "cycle", "block_diagonal"],
)
def test_scaling_gives_requested_spectral_radius_at_2000_units(name):
    assert compute_reference_radius(name, create_recurrent(2000, name, 1.3)) == pytest.approx(
        1.3, rel=1e-3
    )


@pytest.mark.parametrize("mean_degree", [0.8, 1.2, 2, 3])
def test_low_degree_graph_is_scaled_unless_acyclic(mean_degree):
    for seed in range(6):
        spec = "erdos_renyi", {"p": mean_degree / 300}
        graph = nx.DiGraph(create_recurrent(300, spec, seed=seed))
        if nx.is_directed_acyclic_graph(graph):
            with pytest.raises(ValueError, match="no cycle"):
                create_recurrent(300, spec, 0.9, seed)
            continue
        matrix, components = (
            create_recurrent(300, spec, 0.9, seed),
            nx.strongly_connected_components(graph),
        )
        actual = max(
            compute_reference_radius("", matrix[np.ix_(*[list(component)] * 2)])
            for component in components
        )
        assert actual == pytest.approx(0.9, rel=1e-3)


@pytest.mark.parametrize("size", [2, 50, 2000])
def test_scaling_delay_line_raises(size):
    with pytest.raises(ValueError, match="spectral_radius=None"):
        ESNLayer(size, 1, topology="delay_line")


@pytest.mark.parametrize("size", [40, 300])
def test_non_normal_matrix_is_scaled_unless_ill_conditioned(size):
    rng = np.random.default_rng(0)
    triangular = np.triu(10 * rng.standard_normal((size, size)), 1) + np.diag(rng.random(size))
    assert create_recurrent(size, triangular, 0.9).diagonal().max() == pytest.approx(0.9)
    rotation = stats.ortho_group.rvs(size, random_state=0)
    with pytest.raises(ValueError, match="ill-conditioned"):
        create_recurrent(size, rotation @ np.triu(np.ones((size, size)), 1) @ rotation.T, 0.9)


def test_transient_growth_does_not_bias_radius():
    """A diagonal similarity transform keeps the eigenvalues but increases transient growth."""
    rng, offsets = np.random.default_rng(0), np.array([-2, -1, 1, 2])
    for size, ratio in zip(rng.integers(40, 400, 25), rng.uniform(1.01, 1.5, 25), strict=True):
        symmetric, graded = (
            sparse.diags_array(list(g**offsets), offsets=offsets, shape=(size, size)).toarray()
            for g in (1.0, ratio)
        )
        expected = 0.9 * graded / np.linalg.eigvalsh(symmetric).max()
        np.testing.assert_allclose(create_recurrent(size, graded, 0.9), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("size", "diagonal", "corner"), [(30, 0.1, 1e-30), (200, 0.04, 1e-24), (500, 0.5, 1e-20)]
)
def test_radius_includes_tiny_weight_that_closes_cycle(size, diagonal, corner):
    matrix = np.eye(size, k=-1) + diagonal * np.eye(size)
    matrix[0, -1] = corner
    with contextlib.suppress(ValueError):  # raising is also correct
        scale = create_recurrent(size, matrix, 0.9)[1, 0]
        assert scale * (diagonal + corner ** (1 / size)) == pytest.approx(0.9, rel=1e-3)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_scaling_handles_extreme_weight_magnitudes(scale):
    matrix = create_recurrent(100, "erdos_renyi") * scale
    assert compute_reference_radius("", create_recurrent(100, matrix, 0.9)) == pytest.approx(
        0.9, rel=1e-3
    )


def test_weights_are_independent_of_thread_count():
    original_thread_count, matrices = torch.get_num_threads(), []
    try:
        for thread_count in (1, 2):
            torch.set_num_threads(thread_count)
            spectrum._radius_cache.clear()
            matrices.append(create_recurrent(1500, "erdos_renyi", 0.9))
    finally:
        torch.set_num_threads(original_thread_count)
    assert np.array_equal(*matrices)


def test_50000_units_allocate_no_dense_matrix():
    tracemalloc.start()
    layer = ESNLayer(50_000, 3, seed=0, dtype=torch.float64)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 200e6
    assert layer.weight_hh.is_sparse
    matrix = sparse.csr_array((layer.weight_hh.values().numpy(), layer.weight_hh.indices().numpy()))
    vector, growth_factors = np.random.default_rng(0).standard_normal(50_000), []
    for _ in range(1500):
        vector = matrix @ vector
        growth_factors.append(np.linalg.norm(vector))
        vector /= growth_factors[-1]
    assert stats.gmean(growth_factors[500:]) == pytest.approx(0.9, rel=2e-3)
    assert layer(torch.ones(1, 3, 3, dtype=torch.float64)).shape == (1, 3, 50_000)


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_oversized_reservoir_raises_memory_error(name):
    with pytest.raises(MemoryError, match="GB"):
        ESNLayer(10**7 if name in DENSE_TOPOLOGIES else 10**12, 1, topology=name)


def test_radius_cache_distinguishes_matrices():
    for matrix in (
        [[1, 2], [3, 4]],
        [[1, 2], [3, 5]],
        [[1, 2], [3, 4]],
        [[0, 2], [0, 5]],
        [[2, 0], [0, 5]],
    ):
        assert compute_reference_radius("", create_recurrent(2, matrix, 0.5)) == pytest.approx(0.5)


def test_topologies_have_expected_sparsity_patterns():
    def create_mask(spec, size=100):
        return create_recurrent(size, spec) != 0

    distance = abs(np.arange(100) - np.arange(100)[:, None])
    assert (create_mask(("fixed_degree", {"degree": 7})).sum(1) == 7).all()
    assert (create_mask("diagonals") == np.roll(create_mask("diagonals"), (1, 1), (0, 1))).all()
    assert (create_mask("diagonals").sum(1) == 10).all()
    assert create_mask(("erdos_renyi", {"p": 0.2})).mean() == pytest.approx(0.2, abs=0.02)
    assert (create_mask(("band", {"width": 3})) == (distance <= 3)).all()
    assert (
        create_mask(("block_diagonal", {"block_size": 4}), 6).sum(1) == [4, 4, 4, 4, 2, 2]
    ).all()
    ring = np.isin(distance, [1, 2, 98, 99])
    assert (create_mask(("watts_strogatz", {"k": 4, "p": 0})) == ring).all()
    degrees = create_mask(("barabasi_albert", {"m": 2}), 1000).sum(1)
    assert np.median(degrees) <= 3 < 30 < degrees.max()
    assert (
        create_recurrent(100, "antisymmetric") == -create_recurrent(100, "antisymmetric").T
    ).all()
    assert (create_recurrent(5, "cycle") @ np.arange(5) == [4, 0, 1, 2, 3]).all()
    chain = create_recurrent(3, ("delay_line_with_back_links", {"weight": 2, "back_weight": 3}))
    assert (chain == [[0, 3, 0], [2, 0, 3], [0, 2, 0]]).all()


def test_jumps_match_rodan_and_tino():
    def find_jumps(jump):
        jump_matrix = create_recurrent(18, ("cycle_with_jumps", {"jump": jump})) - create_recurrent(
            18, "cycle"
        )
        assert (jump_matrix == jump_matrix.T).all()
        return np.argwhere(np.triu(jump_matrix)).tolist()

    assert find_jumps(3) == [[0, 3], [0, 15], [3, 6], [6, 9], [9, 12], [12, 15]]
    assert find_jumps(4) == [[0, 4], [4, 8], [8, 12], [12, 16]]


def test_graphs_sparse_matrices_arrays_and_tensors_give_equal_weights():
    matrix = np.array([[0, 0, 3], [1, 0, 0], [0, 2, 0]])
    graph = nx.DiGraph([(0, 1, {"weight": 1}), (1, 2, {"weight": 2}), (2, 0, {"weight": 3})])
    tensor = torch.tensor(matrix)
    representations = (
        matrix,
        matrix.tolist(),
        sparse.coo_matrix(matrix),
        graph,
        tensor,
        tensor.to_sparse(),
    )
    for representation in (*representations, lambda size: graph):
        np.testing.assert_allclose(
            create_recurrent(3, representation, 0.5), 0.5 * matrix / 6 ** (1 / 3)
        )
    assert (tensor.numpy() == [[0, 0, 3], [1, 0, 0], [0, 2, 0]]).all()


def test_initializers_give_expected_values():
    assert set(create_input_weights(50, 2, "signs").flat) == {-1, 1}
    assert ((create_input_weights(50, 3, ("sparse", {"density": 0.2})) != 0).sum(0) == 10).all()
    assert (
        (create_input_weights(5, 2, "blocks") != 0).T == [[1, 1, 1, 0, 0], [0, 0, 0, 1, 1]]
    ).all()
    assert create_input_weights(5000, 2, ("normal", {"std": 3})).std() == pytest.approx(3, rel=0.03)
    samples = create_input_weights(5000, 1, ("uniform", {"low": 2, "high": 5}))[:, 0]
    assert stats.kstest(samples, stats.uniform(2, 3).cdf).pvalue > 0.01
    chebyshev_weights = create_input_weights(4, 2, ("chebyshev", {"p": 1, "q": 2, "k": 2}))
    np.testing.assert_allclose(chebyshev_weights[0], [0.5, 0.75**0.5])
    np.testing.assert_allclose(chebyshev_weights[1:], 2 * chebyshev_weights[:-1] ** 2 - 1)


def test_pi_signs_match_digits_of_pi():
    expected = [1 if digit >= "5" else -1 for digit in "14159265358979323846"]
    assert create_input_weights(10, 2, "pi_signs").T.flatten().tolist() == expected
    assert (
        create_input_weights(6, 1, ("pi_signs", {"start": 761})) == 1
    ).all()  # six consecutive nines
    assert abs(create_input_weights(6000, 1, "pi_signs").mean()) < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topology": ("erdos_renyi", {"p": 2})}, "probability"),
        ({"topology": np.ones((3, 4))}, r"shape \(3, 3\)"),
        ({"topology": np.full((3, 3), np.nan)}, "finite"),
        ({"topology": np.eye(3) * 1j}, "real"),
        ({"feedback_initializer": "blocks"}, "at least 4 units"),
        ({"feedback_initializer": ("sparse", {"density": 0})}, "density"),
        ({"feedback_initializer": ("pi_signs", {"start": 10**7})}, "million"),
    ],
)
def test_invalid_weights_raise_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        ESNLayer(3, 4, **options)


def compute_cosine_weights(rows, columns):
    return np.cos(np.outer(np.arange(rows), np.arange(1, columns + 1))) / columns


@pytest.mark.parametrize(
    ("specs", "input_size"),
    [
        (("chebyshev", "chebyshev"), 2),
        (("pi_signs", ("pi_signs", {"start": 0})), 3),
        ((compute_cosine_weights, compute_cosine_weights), 1),
    ],
)
def test_deterministic_initializer_gives_each_input_its_own_columns(specs, input_size):
    options = dict(zip(("feedback_initializer", "input_initializer"), specs, strict=True))
    cell = ESNLayer(20, 2, input_size, input_scale=3, dtype=torch.float64, **options).cell
    actual = np.hstack([cell.weight_feedback, cell.weight_input / 3])
    np.testing.assert_allclose(actual, create_input_weights(20, 2 + input_size, specs[0]))
    assert np.linalg.matrix_rank(actual) == 2 + input_size


def test_random_initializer_keeps_columns_that_are_equal_by_chance():
    options = {"feedback_initializer": "signs", "input_initializer": "signs", "bias": False}
    for seed in range(8):
        cell, source = ESNLayer(2, 1, 1, seed=seed, **options).cell, WeightSource(seed)
        source.recurrent(2)
        assert cell.weight_feedback.equal(source.input(2, 1, "signs"))
        assert cell.weight_input.equal(source.input(2, 1, "signs"))


def test_equal_input_weights_require_arrays():
    def build_layer(spec):
        return ESNLayer(3, 3, 3, feedback_initializer=spec, input_initializer=spec)

    assert build_layer(np.eye(3)).cell.weight_input.equal(torch.eye(3))
    with pytest.raises(ValueError, match="pass them as arrays"):
        build_layer(lambda rows, columns: np.eye(3))
