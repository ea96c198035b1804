"""Conceptors against their closed forms, and on the four patterns of Jaeger (2014)."""

from functools import partial

import numpy as np
import pytest
import torch

from resdag import ESNLayer, ESNModel
from resdag.training import Conceptor, PatternMemory

pytestmark = pytest.mark.usefixtures("float64")
TIME = np.arange(1100)
PERIODS = 8.8342522, 9.8342522
CYCLES = [0.9, -0.2, -0.9, 0.4, -0.5], [0.9, 0.1, -0.9, 0.2, -0.6]
PATTERNS = [np.sin(2 * np.pi * TIME / p) for p in PERIODS] + [np.resize(c, 1100) for c in CYCLES]


def load_patterns(seed):
    layer = ESNLayer(100, 1, spectral_radius=1.2, feedback_scale=2.0, bias_scale=0.4, seed=seed)
    return PatternMemory(layer, PATTERNS)


def compute_aligned_error(signal, index):
    signal, time = signal.flatten().numpy(), TIME[: signal.numel()]
    if index < 2:
        shifted = np.sin(2 * np.pi * (time / PERIODS[index] + np.linspace(0, 1, 1000)[:, None]))
    else:
        shifted = np.array([PATTERNS[index][shift:][: len(signal)] for shift in range(5)])
    return np.sqrt(np.square(shifted - signal).mean(1)).min() / PATTERNS[index].std()


@pytest.mark.parametrize("seed", range(3))
def test_each_of_four_patterns_is_recalled(seed):
    memory = load_patterns(seed)
    errors = [
        compute_aligned_error(memory.recall(c, 50), i) for i, c in enumerate(memory.conceptors)
    ]
    assert max(errors) < 0.1, errors


def test_morphing_interpolates_the_period(tmp_path):
    memory, periods = load_patterns(0), []
    for weight in (0, 0.5, 1):
        signal = memory.morph([[1 - weight, weight, 0, 0]] * 1000).flatten()
        periods.append(
            4096 * 4 / torch.fft.rfft(signal - signal.mean(), 4096 * 4).abs().argmax().item()
        )
    assert periods[::2] == pytest.approx(PERIODS, rel=0.01)
    assert periods[0] + 0.2 < periods[1] < periods[2] - 0.2
    switched = memory.morph(np.repeat(np.eye(4)[[0, 2]], 150, 0))
    assert compute_aligned_error(switched[:, 100:150], 0) < 0.1
    assert compute_aligned_error(switched[:, 250:], 2) < 0.1
    (model := memory.build_model()).save_full(tmp_path / "model")
    assert model.explain().startswith("fused")
    inputs = torch.rand(1, 5, 1), torch.rand(1, 5, 4)
    torch.testing.assert_close(ESNModel.load_full(tmp_path / "model")(*inputs), model(*inputs))


@pytest.mark.parametrize("row_count", [2, 3, 50])
def test_operations_match_their_definitions(row_count):
    x, y = torch.randn(2, row_count, 5)
    create = partial(Conceptor.from_states, aperture=2)
    a, b, correlation = create(x), create(y), x.T @ x / row_count
    torch.testing.assert_close(a.matrix, correlation @ (correlation + torch.eye(5) / 4).inverse())
    torch.testing.assert_close(a.scale_aperture(3).matrix, create(x, aperture=6).matrix)
    torch.testing.assert_close((a | b).matrix, create(2**0.5 * torch.cat([x, y])).matrix)
    regular_a, regular_b = (c.matrix + 1e-9 * torch.eye(5) for c in (a, b))
    expected = (regular_a.inverse() + regular_b.inverse() - torch.eye(5)).inverse()
    torch.testing.assert_close((a & b).matrix, expected, atol=1e-5, rtol=0)


def test_operations_on_projections_are_those_of_sets():
    rotation = torch.linalg.qr(torch.randn(4, 4)).Q

    def project(*flags):
        return Conceptor(rotation * torch.tensor(flags) @ rotation.T)

    a, b = project(0, 0, 1, 1), project(0, 1, 0, 1)
    torch.testing.assert_close((a & b).matrix, project(0, 0, 0, 1).matrix)
    torch.testing.assert_close((a | ~b).matrix, project(1, 0, 1, 1).matrix)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [([], "at least one pattern"), ([TIME, TIME[:50]], r"patterns\[1\] must have over 101 steps")],
)
def test_invalid_patterns_raise(patterns, message):
    with pytest.raises(ValueError, match=message):
        PatternMemory(ESNLayer(5, 1), patterns)
