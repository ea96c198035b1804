import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from resdag import ESNLayer, ESNModel, ReservoirFeatureExtractor, reservoir_input
from resdag.engine import torch_only
from resdag.layers import NGReservoirLayer

pytestmark = pytest.mark.usefixtures("float64")
X = torch.randn(2, 8, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def run_layers(layers, x):
    with torch_only():
        return nn.Sequential(*copy.deepcopy(layers))(x)


def test_stack_stays_frozen_while_head_gets_gradients():
    extractor = ReservoirFeatureExtractor([2, 2, 2], 2, seed=0, leak_rate=0.5)
    assert len({tuple(layer.weight_hh.flatten().tolist()) for layer in extractor.reservoirs}) == 3
    assert extractor.reservoirs[2].leak_rate == 0.5
    assert "2 -> 2 -> 2 -> 2, frozen=True" in repr(extractor)
    network = nn.Sequential(extractor, nn.Linear(extractor.output_size, 1))
    for _ in range(2):
        network(X).sum().backward()
    assert [p.grad is not None for p in network.parameters()] == [False] * 9 + [True] * 2
    assert not extractor.unfreeze().is_frozen
    network(X).sum().backward()
    assert all(p.grad is not None for p in network.parameters())
    assert extractor.freeze().is_frozen


def test_stateless_calls_are_fused_and_ignore_the_stored_states(monkeypatch):
    layers = [ESNLayer(5, 2), ESNLayer(4, 5)]
    expected, extractor = run_layers(layers, X), ReservoirFeatureExtractor(layers=layers)
    layers[0].set_state(torch.ones(7, 5))
    monkeypatch.delattr("resdag.engine.backends.reference.run_on_torch")
    for module in (extractor, extractor, copy.deepcopy(extractor)):
        assert_close(module(X), expected)
    assert_close([layer.state for layer in layers], [torch.ones(7, 5), None])
    assert layers[0].has_explicit_state


def test_stateful_calls_continue_one_series():
    extractor = ReservoirFeatureExtractor([5, 4], 2, stateful=True)
    expected = run_layers(extractor.reservoirs, X)
    for reset in (extractor.on_epoch_start, lambda: extractor.reset_state(2), lambda: None):
        assert_close(torch.cat([extractor(X[:, :3]), extractor(X[:, 3:])], 1), expected)
        reset()


def test_model_requires_a_stateful_extractor(tmp_path):
    x, extractor = reservoir_input(2), ReservoirFeatureExtractor(2, 2)
    with pytest.raises(ValueError, match="stateful=True"):
        ESNModel(x, nn.Sequential(extractor)(x))
    extractor.stateful = True
    model, expected = ESNModel(x, extractor(x)), run_layers(extractor.reservoirs, X)
    del vars(extractor)["stateful"]  # as in a file of format version 2
    model.save_full(tmp_path / "model")
    model = ESNModel.load_full(tmp_path / "model")
    assert model.explain().startswith("fused")
    assert_close(torch.cat([model(X[:, :3]), model(X[:, 3:])], 1), expected)


def test_extractor_that_becomes_stateless_inside_a_model_cannot_forecast():
    x, extractor = reservoir_input(2), ReservoirFeatureExtractor(2, 2, stateful=True)
    model, expected = ESNModel(x, extractor(x)), run_layers(extractor.reservoirs, X)
    extractor.stateful = False
    assert_close([model(X), model(X)], [expected, expected])
    with pytest.raises(ValueError, match="other time steps"):
        model.forecast(X, horizon=3)


def test_accepts_one_driver_existing_layers_and_any_iterable():
    for sizes in ((5, 4), iter([5, 4]), np.array([5, 4]), torch.tensor([5, 4]), np.array(4)):
        assert ReservoirFeatureExtractor(sizes, 2, 2).output_size == 4
    assert ReservoirFeatureExtractor((5, 4), 2, 2)(X, X).shape == (2, 8, 4)
    with pytest.raises(ValueError, match="at most one driver"):
        ReservoirFeatureExtractor(5, 2, 2)(X, X, X)
    extractor = ReservoirFeatureExtractor(layers=(layer := NGReservoirLayer(2)))
    assert extractor.reservoirs[0] is layer
    assert extractor(X).shape[-1] == extractor.output_size


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reservoir_size": 5},
        {"layers": []},
        {"layers": 1, "reservoir_size": 5},
        {"layers": 1, "seed": 1},
    ],
)
def test_requires_either_sizes_or_layers(options):
    with pytest.raises(ValueError, match="layers"):
        ReservoirFeatureExtractor(**options)


class Network(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.second, self.first, self.function = ESNLayer(2, 2), ESNLayer(2, 2), function

    def forward(self, x):
        return self.function(self.first, self.second, x)


def test_from_model_shares_the_reservoirs_in_call_order():
    network = Network(lambda first, second, x: second(first(x)).flatten(1) @ torch.ones(16))
    layers, x = [network.first, network.second], reservoir_input(2)
    model = ESNModel(x, layers[1](layers[0](x)) * 2)
    expected = run_layers(layers, X)
    nested = nn.Sequential(ReservoirFeatureExtractor(layers=layers), nn.Dropout())
    layers[0].set_state(torch.ones(7, 2))
    rng_state = torch.get_rng_state()
    for module in (network, model, nn.Sequential(model), nested, nn.ModuleList(layers)):
        extractor = ReservoirFeatureExtractor.from_model(module, trainable=True)
        assert list(extractor.reservoirs) == layers
        assert_close(extractor(X), expected)
    assert layers[0].trainable
    assert_close(layers[0].state, torch.ones(7, 2))
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert ReservoirFeatureExtractor.from_model(ESNLayer(3, 2, 1), stateful=True).stateful


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b, x: b(a(x.nan_to_num())), "inputs unchanged"),
        (lambda a, b, x: b(a(x.relu_())), "inputs unchanged"),
        (lambda a, b, x: b(a(x / 9 if x.abs().max() > 99 else x)), "inputs unchanged"),
        (lambda a, b, x: b(a(torch.dropout(x, 0.1, a.training))), "inputs unchanged"),
        (lambda a, b, x: b(a(x).mul_(2)), "chain"),
        (lambda a, b, x: a(x) + b(x), "chain"),
        (lambda a, b, x: b(a(a(x))), "chain"),
        (lambda a, b, x: a(x), "chain"),
        (lambda a, b, x: a.set_random_state(len(x)) or b(a(x)), "sets the state"),
    ],
)
def test_from_model_raises_if_the_features_would_differ(function, message):
    network = Network(function).eval()
    with pytest.raises(ValueError, match=message):
        ReservoirFeatureExtractor.from_model(network, trainable=True)
    assert (network.training, network.first.trainable, network.first.state) == (False, False, None)


def test_from_model_checks_a_graph():
    x, u = reservoir_input(2), reservoir_input(2)
    for output, message in [
        (x + u, "no reservoir"),
        (ESNLayer(2, 2)(u), "inputs unchanged"),
        (ESNLayer(2, 2, 2)(u, x), "inputs unchanged"),
        (ESNLayer(2, 2)(2 * ESNLayer(2, 2)(x)), "chain"),
    ]:
        with pytest.raises(ValueError, match=message):
            ReservoirFeatureExtractor.from_model(ESNModel([x, u], output))
