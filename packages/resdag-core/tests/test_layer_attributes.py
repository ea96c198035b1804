"""A layer shows its cell's attributes, and every edit of one takes effect or raises."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

from resdag import ESNLayer, ESNModel, reservoir_input
from resdag.layers import BaseReservoirLayer, ESNCell, NGReservoirLayer, intrinsic_plasticity

pytestmark = pytest.mark.usefixtures("float64")
X = torch.linspace(-1, 1, 10).double().view(1, 5, 2)
WEIGHT = torch.linspace(-0.5, 0.4, 16).double().view(4, 4)


def run_equation(
    weight_hh, weight_feedback, weight_input, bias, leak_rate=1.0, activation=torch.tanh
):
    weights = [torch.as_tensor(w) for w in (weight_hh, weight_feedback, weight_input)]
    state, states, rate = torch.zeros(4), [], torch.as_tensor(leak_rate)
    for x in X[0]:
        drive = weights[0] @ state + weights[1] @ x - weights[2] @ x + (0 if bias is None else bias)
        states.append(state := (1 - rate) * state + rate * activation(drive))
    return torch.stack(states)[None]


def get_own_names(layer):
    return {*vars(layer), *layer._parameters, *layer._buffers, *layer._modules}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("weight_hh", [nn.Parameter(WEIGHT), WEIGHT.T, WEIGHT.numpy()]),
        ("weight_feedback", [nn.Parameter(WEIGHT[:, :2], requires_grad=False)]),
        ("weight_input", [WEIGHT[:, 2:].tolist()]),
        ("bias", [None, WEIGHT[0]]),
        ("leak_rate", [[0.1, 0.2, 0.3, 0.4], nn.Parameter(WEIGHT[3]), 0.5]),
        ("activation", [nn.Sigmoid(), torch.sin]),
    ],
)
def test_assignment_changes_the_next_call(name, values):
    layer = BaseReservoirLayer("esn", 4, 2, 2, seed=0)
    layer(X, -X)
    weights, own_names = dict(layer.cell.state_dict()), get_own_names(layer)
    for value in values:
        setattr(layer, name, value)
        layer.reset_state()
        assert_close(layer(X, -X), run_equation(**weights | {name: value}))
        assert getattr(layer, name) is getattr(layer.cell, name)
    assert get_own_names(layer) == own_names


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("weight_hh", None),
        ("weight_input", None),
        ("weight_hh", nn.Parameter(WEIGHT.float())),
        ("weight_hh", WEIGHT.clone().requires_grad_()),
        ("bias", torch.ones(1)),
        ("leak_rate", 2),
        ("activation", "tahn"),
        ("noise", -1),
        ("cell", nn.Tanh()),
        ("cell", ESNCell(5, 2, 2, seed=0)),
    ],
)
def test_invalid_value_raises_and_changes_nothing(name, value):
    (layer := ESNLayer(4, 2, 2)).reset_state(1)
    original = getattr(layer, name)
    with pytest.raises((ValueError, TypeError), match=name):
        setattr(layer, name, value)
    assert getattr(layer, name) is original


def test_unsupported_edits_raise_and_store_nothing():
    layers = ESNLayer(4, 2), BaseReservoirLayer("oscillators", 4, 2), NGReservoirLayer(2)
    for layer, argument in zip(layers, ("seed", "bias_scale", "degree"), strict=True):
        own_names = get_own_names(layer)
        for name in (argument, "spectral_radius", "input_size", "output_size", "project_inputs"):
            with pytest.raises(AttributeError, match=name):
                setattr(layer, name, 7)
        for name in ("bias", "weight_hh", "leak_rate", "feedback_size"):
            with pytest.raises(AttributeError, match=name):
                delattr(layer, name)
            for register in (layer.register_parameter, layer.register_buffer, layer.add_module):
                with pytest.raises(AttributeError, match=name):
                    register(name, None)
        for name in (argument, "trainable"):
            with pytest.raises(AttributeError, match=name):
                setattr(layer.cell, name, 7)
        assert get_own_names(layer) == own_names
        layer.description = "an attribute of the layer itself"
        assert not hasattr(layer.cell, "description")


def test_pruning_and_parametrizing_apply_only_to_the_cell():
    layer = ESNLayer(4, 2)
    keys = list(layer.state_dict())
    with pytest.raises(AttributeError, match="layer.cell"):
        prune.l1_unstructured(layer, "weight_hh", 0.5)
    with pytest.raises(ValueError, match="weight_hh"):
        parametrize.register_parametrization(layer, "weight_hh", nn.Tanh())
    assert list(layer.state_dict()) == keys
    prune.l1_unstructured(layer.cell, "weight_hh", 0.5)
    with pytest.raises(AttributeError, match="pruned"):
        layer.weight_hh = WEIGHT
    with pytest.raises(ValueError, match="pruned"):
        intrinsic_plasticity(layer, X)


def test_derived_attributes_follow_the_weights():
    layer = ESNLayer(4, 2)
    for weight in (WEIGHT, (WEIGHT + torch.eye(4)).to_sparse(), 0 * WEIGHT):
        layer.weight_hh = weight
        expected = np.abs(np.linalg.eigvals(weight.to_dense().numpy())).max()
        assert layer.spectral_radius == pytest.approx(expected, rel=1e-3)
    assert not layer.trainable
    layer.trainable = True
    assert layer.trainable
    assert all(parameter.requires_grad for parameter in layer.parameters())
    assert "weight_feedback" in dir(layer)
    assert not hasattr(NGReservoirLayer(2), "spectral_radius")


def test_pruned_model_can_be_copied_after_training_and_pruned_after_loading(tmp_path):
    layer, inputs = ESNLayer(5, 1, trainable=True, seed=0), torch.ones(1, 3, 1)
    model = ESNModel(x := reservoir_input(1), layer(x))
    prune.l1_unstructured(layer.cell, "weight_feedback", 1)
    model(inputs).sum().backward()
    torch.testing.assert_close(copy.deepcopy(model)(inputs), model(inputs))
    model.save_full(tmp_path / "model")
    cell = ESNModel.load_full(tmp_path / "model", trusted=True).ESNLayer_1.cell
    prune.l1_unstructured(cell, "weight_feedback", 1)
    assert (cell.weight_feedback == 0).sum() == 2
