"""States that the caller sets, and initial states that a cell defines."""

import copy
import math
import pickle
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from resdag import ESNLayer, ESNModel, ESNTrainer, RidgeReadoutLayer, reservoir_input
from resdag.engine import torch_only
from resdag.layers import BaseReservoirLayer, ReservoirCell

pytestmark = pytest.mark.usefixtures("float64")
SETTERS = {
    "set_state": lambda model, state: model.ESNLayer_1.set_state(state),
    "assignment": lambda model, state: setattr(model.ESNLayer_1, "state", state),
    "model": lambda model, state: model.set_reservoir_states({"ESNLayer_1": state}),
    "random": lambda model, state: model.set_random_reservoir_states(len(state)),
}


def build_model(layer):
    return ESNModel(x := reservoir_input(1), layer(x))


@pytest.mark.parametrize("backend", [nullcontext, torch_only])
@pytest.mark.parametrize("setter", SETTERS)
def test_explicit_state_is_detached_and_requires_its_batch_size_once(setter, backend):
    model = build_model(layer := ESNLayer(3, 1))
    SETTERS[setter](model, nn.Parameter(torch.ones(2, 3)))
    assert not (state := layer.state).requires_grad
    with backend():
        for module in (model, layer):
            with pytest.raises(ValueError, match="batch size 2.*batch size 5"):
                module(torch.ones(5, 4, 1))
            assert layer.state is state
        model(torch.ones(2, 4, 1))
        assert len(model(torch.ones(5, 4, 1))) == 5


def test_explicit_state_has_a_gradient_on_request():
    layer, state = ESNLayer(3, 1), torch.ones(1, 3, requires_grad=True)
    layer.detach_state_between_calls = False
    layer.set_state(state)
    output = layer(torch.ones(1, 1, 1))[0]
    output.sum().backward()
    assert_close(state.grad, (1 - output**2) @ layer.weight_hh)


def test_state_stays_explicit_through_copies_casts_and_restoration(tmp_path):
    model = build_model(layer := ESNLayer(3, 1))
    layer.set_state(torch.ones(2, 3))
    state = layer.state
    model.warmup(torch.ones(5, 4, 1))
    assert not layer.has_explicit_state
    layer.store_state(state)
    model.save_full(tmp_path / "model")
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for other in (*copies, ESNModel.load_full(tmp_path / "model"), model.float()):
        assert other.ESNLayer_1.has_explicit_state
    layer.reset_state(2)
    assert len(layer(torch.ones(5, 4, 1).float())) == 5


class ProductCell(ReservoirCell):
    """The running product of the inputs, which would stay zero from a zero state."""

    def create_initial_state(self, batch_size):
        return torch.full((batch_size, 1), 2.0)

    def forward(self, drive, state):
        return state * drive, state * drive


@pytest.mark.parametrize("backend", [nullcontext, torch_only])
def test_runs_start_from_the_initial_state_of_the_cell(backend):
    layer, x = BaseReservoirLayer(ProductCell(1, 1)), 0.5 + torch.rand(3, 6, 1)
    model, expected = build_model(layer), 2 * x.cumprod(1)
    with backend():
        assert model.explain().startswith("fused") == (backend is nullcontext)
        assert model.live().step([3.0]) == 6
        assert_close(model(x), expected)
        assert_close(layer(x[:2]), expected[:2])  # another batch size restarts
        layer.reset_state(3)
        assert_close(layer.state, torch.full((3, 1), 2.0))
        assert_close(model.run_step(x[:, 0])[0], expected[:, 0])
        assert model.forecast(torch.ones(1, 2, 1), horizon=3).flatten().tolist() == [2, 4, 16]
        readout = RidgeReadoutLayer(1, 1, alpha=0)
        ESNTrainer(build_model(lambda u: readout(layer(u)))).fit(None, x, 5 * expected)
        assert readout.weight.item() == pytest.approx(5)


def test_lyapunov_exponent_starts_from_the_initial_state_of_the_cell():
    class SquareCell(ProductCell):
        def forward(self, drive, state):
            return state, state * state * drive  # for a drive of 0.5, the slope at 2 is 2

    metrics = pytest.importorskip("resdag.metrics")
    layer, x = BaseReservoirLayer(SquareCell(1, 1)), torch.full((1, 9, 1), 0.5)
    assert metrics.reservoir_lyapunov(layer, x, horizon=5) == pytest.approx(math.log(2))


def test_initial_state_of_the_wrong_shape_raises():
    with pytest.raises(ValueError, match=r"\(3, 2\), got \(3, 1\)"):
        BaseReservoirLayer(ProductCell(2, 1)).reset_state(3)
