"""The library leaves the root logger and the global generators of its process unchanged."""

import random
import subprocess
import sys
from functools import partial

import networkx as nx
import numpy as np
import pytest
import torch
from torch import nn

from resdag import ESN, ESNLayer, models, plugins
from resdag.layers import BaseReservoirLayer, ESNCell, ReservoirCell
from resdag.sklearn import ESNRegressor

SERIES = np.sin(np.arange(120) / 3)
FIXED_SETTINGS = {"spectral_radius": 0.5, "feedback_scale": 0.5, "bias_scale": 1.0, "alpha": 1e-6}


def get_generator_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[2], random.getstate()  # noqa: NPY002


@pytest.fixture
def _forbid_global_generators(monkeypatch):
    """Fail if a global generator is advanced, or is reseeded and restored."""
    states = get_generator_states()
    for module, name in ((np.random, "seed"), (random, "seed"), (torch, "manual_seed")):
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("a global generator was reseeded"))
    yield
    assert get_generator_states() == states


def test_root_logger_remains_configurable():
    source = """
import logging, torch, resdag
torch.nn.Linear(1, 1)
x = resdag.reservoir_input(2)
resdag.ESNModel(x, x.chunk(2, -1)[0] * 2)
logging.basicConfig(format="configured %(message)s")
logging.warning("once")
"""
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert result.stderr.splitlines()[-1] == "configured once", result.stderr


@pytest.mark.usefixtures("_forbid_global_generators")
def test_seeded_layers_do_not_use_global_generators():
    for component in plugins.installed():
        if component.source != "resdag-core":
            continue
        if component.kind == "cell" and "seed" in plugins.parameters_of(component.factory):
            BaseReservoirLayer(component.name, 8, 2, 1, seed=0)
        elif component.kind == "topology":
            ESNLayer(12, 2, topology=component.name, spectral_radius=None, seed=0)
        elif component.kind == "initializer":
            name = component.name
            ESNLayer(8, 2, 2, feedback_initializer=name, input_initializer=name, seed=0)


@pytest.mark.usefixtures("_forbid_global_generators")
@pytest.mark.parametrize(
    "initializer",
    [
        nn.init.orthogonal_,
        partial(nn.init.sparse_, sparsity=0.5),
        torch.randn,
        lambda rows, columns, generator: torch.rand(rows, columns, generator=generator),
        lambda rows, columns, seed=None: np.random.default_rng(seed).random((rows, columns)),
        lambda rows, columns, seed: nx.gnp_random_graph(rows, 0.5, seed),
    ],
)
def test_callable_is_seeded_through_its_parameters(initializer):
    first, repeated, other = (
        ESNLayer(8, 8, feedback_initializer=initializer, seed=seed).cell.weight_feedback
        for seed in (0, 0, 1)
    )
    assert first.equal(repeated)
    assert not first.equal(other)


def test_callable_keeps_its_own_seed():
    def draw_weights(rows, columns, seed=5):
        return np.random.default_rng(seed).random((rows, columns))

    for spec, seed in ((draw_weights, 5), ((draw_weights, {"seed": 7}), 7)):
        layer = ESNLayer(8, 2, feedback_initializer=spec, seed=0, dtype=torch.float64)
        assert np.array_equal(layer.cell.weight_feedback, draw_weights(8, 2, seed))


@pytest.mark.parametrize("name", ["RNNCell", "GRUCell", "LSTMCell"])
def test_torch_cell_has_torchs_initial_weights(name):
    layer = BaseReservoirLayer(name[:-4].lower(), 7, 3, seed=4, dtype=torch.float64)
    torch.manual_seed(int(np.random.default_rng(4).integers(2**32)))
    expected = getattr(nn, name)(3, 7, dtype=torch.float64).state_dict()
    torch.testing.assert_close(layer.cell.module.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.usefixtures("_forbid_global_generators")
def test_seeded_models_do_not_use_global_generators():
    for build in (models.classic_esn, models.ott_esn, models.ensemble_esn):
        build(8, 2, seed=0)
    models.deep_esn([8, 8], 2, seed=0)
    models.hybrid_esn(torch.tanh, 8, 2, seed=0)
    models.parallel_esn(8, 4, 2, 1, seed=0)
    models.ngrc(2)


@pytest.mark.usefixtures("_forbid_global_generators")
def test_seeded_fits_do_not_use_global_generators():
    ESN(8, cell=partial(ESNCell, leak_rate=0.5), seed=0, **FIXED_SETTINGS).fit(SERIES)
    for options in ({"reservoir_size": 8}, {"cell": "ngrc"}):
        ESNRegressor(seed=0, **options).fit(SERIES[:-1, None], SERIES[1:])


def test_seed_determines_a_cell_without_a_seed_parameter():
    class UnseededCell(ReservoirCell):
        def __init__(self, feedback_size):
            super().__init__(4, feedback_size)
            self.linear = nn.Linear(feedback_size, 4).requires_grad_(False)

        def forward(self, drive, state):
            return self.linear(drive).tanh(), state

    states = get_generator_states()
    first, repeated, other = (
        ESNRegressor(cell=UnseededCell, seed=seed).fit(SERIES[:-1, None], SERIES[1:]).coef_.tolist()
        for seed in (0, 0, 1)
    )
    assert first == repeated != other
    assert get_generator_states() == states
