import pickle

import numpy as np
import pytest
import torch

from resdag import CGReadoutLayer, ESNLayer, RidgeReadoutLayer
from resdag.layers.readouts import Statistics
from resdag.layers.readouts.updates import stack_on_factor

pytestmark = pytest.mark.usefixtures("float64")


def create_states_and_targets(step_count=3000, size=150):
    """A smooth input makes the state matrix nearly singular."""
    x = torch.sin(torch.arange(step_count + 101.0)[None, :, None] * torch.tensor([0.05, 0.031]))
    states = ESNLayer(size, 2, spectral_radius=0.5, feedback_scale=0.5, seed=0)(x)
    return states[0, 100:-1], x[0, 101:] + 0.3 * x[0, 101:].abs()


def predict_with_svd(x, y, alpha, bias=True):
    x, y = x.double().numpy(), y.double().numpy()
    x_mean, y_mean = x.mean(0) * bias, y.mean(0) * bias
    u, s, _ = np.linalg.svd(x - x_mean, full_matrices=False)
    return torch.tensor(u @ ((s**2 / (s**2 + alpha))[:, None] * (u.T @ (y - y_mean))) + y_mean)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("alpha", [10, 1e-3, 1e-6, 1e-8, 1e-10, 1e-14, 1e-18])
def test_predictions_match_svd_solution(alpha, bias, device):
    x, y = create_states_and_targets()
    assert torch.linalg.cond(x) > 1e9
    readout = RidgeReadoutLayer(150, 2, bias, alpha=alpha).to(device)
    assert not readout.is_fitted
    assert readout.fit(x, y).is_fitted
    result = readout(x.to(device)).cpu()
    torch.testing.assert_close(result, predict_with_svd(x, y, alpha, bias), rtol=0, atol=2e-6)


def test_gram_or_qr_selection_depends_on_alpha_and_row_count():
    x, y = create_states_and_targets(1000)
    representations = []
    for alpha, copy_count in [(1e-6, 1), (1e-12, 1), (1e-8, 60)]:
        statistics = Statistics(150, alpha)
        for _ in range(copy_count):
            statistics.add(x, y)
        representations.append((statistics.gram is not None, statistics.factor is not None))
        weights = statistics.solve(alpha)
        expected = predict_with_svd(x, y, alpha / copy_count)
        torch.testing.assert_close(
            x @ weights + statistics.intercept(weights), expected, rtol=0, atol=3e-5
        )
    assert representations == [(True, False), (False, True), (True, True)]


def test_float32_readout_is_solved_in_float64():
    x, y = (a.float() for a in create_states_and_targets())
    readout = RidgeReadoutLayer(150, 2, alpha=1e-3, dtype=torch.float32).fit(x, y)
    torch.testing.assert_close(readout(x).double(), predict_with_svd(x, y, 1e-3), rtol=0, atol=1e-4)


@pytest.mark.parametrize("alpha", [1e-2, 1e-16])
def test_merged_and_weighted_statistics_equal_repeated_rows(alpha):
    x, y, repeats = torch.randn(90, 7) + 1e4, torch.randn(90, 2), torch.randint(4, (90,))
    partial_statistics = [Statistics(7, alpha) for _ in range(3)]
    partial_statistics[1].add(x[:30], y[:30], repeats[:30].double())
    partial_statistics[2].add(x[30:], y[30:], repeats[30:].double())
    partial_statistics[0].merge(partial_statistics[1])
    partial_statistics[0].merge(partial_statistics[2])
    x, y = x.repeat_interleave(repeats, 0), y.repeat_interleave(repeats, 0)
    for penalty, weights in zip([alpha, 50], partial_statistics[0].sweep([alpha, 50]), strict=True):
        torch.testing.assert_close(
            x @ weights + partial_statistics[0].intercept(weights), predict_with_svd(x, y, penalty)
        )


def test_alpha_zero_gives_minimum_norm_solution():
    x = torch.randn(50, 3)
    readout = RidgeReadoutLayer(5, 1, alpha=0).fit(
        torch.cat([x, x[:, :1], x[:, :1] * 0 + 0.1], 1), x[:, :1]
    )
    torch.testing.assert_close(readout.weight, torch.tensor([[0.5, 0, 0, 0.5, 0]]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [1e-8, 1e-3, 1, 1e3, 1e6])
@pytest.mark.parametrize("target_scale", [1e-12, 1e9])
def test_conjugate_gradients_match_direct_solve_at_any_scale(scale, target_scale):
    x, y = create_states_and_targets(600, 60)
    x, y = x * scale, torch.cat([y * target_scale, 0 * y[:, :1]], 1)
    direct, iterative = (
        readout_class(60, 3).fit(x, y)(x) for readout_class in (RidgeReadoutLayer, CGReadoutLayer)
    )
    torch.testing.assert_close(iterative, direct, rtol=0, atol=1e-6 * target_scale)


def test_conjugate_gradients_warn_at_max_iter():
    with pytest.warns(RuntimeWarning, match="max_iter=2"):
        CGReadoutLayer(60, 2, max_iter=2).fit(*create_states_and_targets(600, 60))


def test_invalid_data_leaves_readout_unfitted():
    readout, x = RidgeReadoutLayer(3, 1), torch.ones(5, 3)
    for features, targets, message in [
        (x, x, r"\(5, 1\)"),
        (x / 0, x[:, :1], "finite"),
        (x[:0], x[:0, :1], "none"),
    ]:
        with pytest.raises(ValueError, match=message):
            readout.fit(features, targets)
    assert not readout.is_fitted
    with pytest.raises(ValueError, match="alpha"):
        RidgeReadoutLayer(3, 1, alpha=-1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [191, 238, 301])
@pytest.mark.parametrize("min_alpha", [0.0, 1.0], ids=["factor", "gram"])
def test_large_blocks_of_any_width_match_svd_solution(min_alpha, width, dtype):
    """Large blocks use the tile kernels if the CPU supports them. Small blocks use torch."""
    x, y = (torch.randn(3000, width) + 50).to(dtype), torch.randn(3000, 2).to(dtype)
    x[1500:] += 1
    statistics = Statistics(width, min_alpha)
    for chunk in (slice(0, 7), slice(7, 1200), slice(1200, 1210), slice(1210, 3000)):
        statistics.add(x[chunk], y[chunk])
        statistics = pickle.loads(pickle.dumps(statistics))
    with pytest.raises(ValueError, match="finite"):
        statistics.add(x / 0, y)
    weights = statistics.solve(1.0)
    torch.testing.assert_close(
        x.double() @ weights + statistics.intercept(weights), predict_with_svd(x, y, 1.0)
    )


@pytest.mark.parametrize("seed", range(12))
def test_qr_factor_is_columnwise_accurate(seed):
    """Zero, repeated and nearly dependent columns, of any scale, in blocks of any length."""
    rng = np.random.default_rng(seed)
    width, row_count = rng.integers(100, 420), rng.choice([50, 333, 1030])
    rows = rng.standard_normal((2 * row_count, 40)) @ rng.standard_normal((40, width))
    rows += 10.0 ** rng.uniform(-12, 0) * rng.standard_normal(rows.shape)
    rows[:, 17], rows[:, 60] = 0, rows[:, 3]
    scales = 10.0 ** (rng.uniform(-20, 20, width) + rng.choice([-120, 0, 0, 120]))
    first, second = (
        stack_on_factor(torch.zeros(width, width), chunk)
        for chunk in torch.tensor(rows * scales).chunk(2)
    )
    factor = stack_on_factor(first, second, triangular=True).numpy() / scales
    assert not np.tril(factor, -1).any()
    actual, expected = (np.linalg.svdvals(matrix)[: 2 * row_count] for matrix in (factor, rows))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-14 * expected[0])
    np.testing.assert_allclose(factor.T @ factor, rows.T @ rows, atol=1e-14 * expected[0] ** 2)
