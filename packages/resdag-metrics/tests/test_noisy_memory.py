"""The memory capacity of a reservoir with state noise."""

import numpy as np
import pytest
import torch

from resdag import ESNLayer
from resdag.layers import BaseReservoirLayer, ReservoirCell
from resdag.metrics import memory_capacity

DECAY, NOISE = 0.6, 0.5


class NoisyCell(ReservoirCell):
    def __init__(self, draw_noise):
        super().__init__(1, 1)
        self.draw_noise = draw_noise

    def forward(self, drive, state):
        state = DECAY * state + drive + NOISE * self.training * self.draw_noise(state)
        return state, state


def draw_uniform_noise(state):
    return (torch.rand_like(state) - 0.5) * 12**0.5


def build_esn(seed):
    weights = {"topology": [[DECAY]], "feedback_initializer": [[1.0]], "spectral_radius": None}
    return ESNLayer(1, 1, activation="identity", bias=False, noise=NOISE, seed=seed, **weights)


@pytest.mark.parametrize(
    "build_layer",
    [
        lambda: build_esn(0),
        lambda: build_esn(None),
        lambda: BaseReservoirLayer(NoisyCell(torch.randn_like)),
        lambda: BaseReservoirLayer(NoisyCell(draw_uniform_noise)),
    ],
    ids=["seeded", "unseeded", "fused cell", "unfused cell"],
)
def test_capacity_of_a_noisy_linear_unit_is_repeatable(build_layer):
    """The R² at delay k is `(1 - a²) a^2k`, times the signal's share of the variance."""
    layer, options = build_layer(), {"max_delay": 1, "steps": 2000}
    rng_state = torch.get_rng_state()
    capacity = memory_capacity(layer, **options)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert capacity == pytest.approx((1 - DECAY**2) * DECAY**2 / (1 + 3 * NOISE**2), abs=0.04)
    layer(torch.zeros(1, 3, 1))  # advances the generator of the layer's noise
    assert memory_capacity(layer, **options) == capacity


def test_capacity_in_evaluation_mode_has_no_noise():
    capacities = memory_capacity(build_esn(0).eval(), max_delay=2, per_delay=True)
    np.testing.assert_allclose(capacities, (1 - DECAY**2) * DECAY ** np.array([2, 4]), atol=0.03)
