import random

import numpy as np
import pytest
import pytorch_symbolic as ps
import torch
from torch import nn

from resdag import ESNLayer, ESNModel, Input, reservoir_input

pytestmark = pytest.mark.usefixtures("float64")


def test_esn_layer_matches_reference(device):
    rng = np.random.default_rng(0)
    w, w_fb, w_in, x, u = (
        rng.normal(size=s) for s in [(40, 40), (40, 3), (40, 2), (30, 3), (30, 2)]
    )
    options = {"feedback_initializer": w_fb, "input_initializer": lambda rows, columns: w_in}
    layer = ESNLayer(40, 3, 2, None, 0.3, topology=w / 9, input_scale=0.5, **options)
    h, expected, bias = np.zeros(40), [], layer.cell.bias.numpy()
    for t in range(30):
        expected.append(
            h := 0.7 * h + 0.3 * np.tanh(w_fb @ x[t] + w_in @ u[t] / 2 + w @ h / 9 + bias)
        )
    x, u = (torch.tensor(a, device=device)[None] for a in (x, u))
    layer.to(device)
    states = torch.cat([layer(x[:, :11], u[:, :11]), layer(x[:, 11:], u[:, 11:])], 1)
    np.testing.assert_allclose(states[0].cpu(), expected, atol=1e-13)
    output, state = layer.step_stateless([x[:, 5], u[:, 5]], states[:, 4])
    torch.testing.assert_close((output, state), (states[:, 5], states[:, 5]))
    torch.testing.assert_close(layer.state, states[:, -1])


def test_seed_determines_weights_and_preserves_global_rng_states():
    def get_rng_states():
        numpy_state = np.random.get_state()[1].tolist()  # noqa: NPY002
        return torch.get_rng_state().tolist(), numpy_state, random.getstate()

    def draw_weights(seed):
        options = {"topology": lambda n: torch.randn(n, n), "feedback_initializer": nn.init.normal_}
        return torch.cat(
            [p.flatten() for p in ESNLayer(30, 2, 1, seed=seed, **options).parameters()]
        )

    before = get_rng_states()
    assert torch.equal(draw_weights(1), draw_weights(1))
    assert (draw_weights(1) != draw_weights(2)).all()
    assert get_rng_states() == before
    first, second = draw_weights(None), draw_weights(None)
    torch.manual_seed(0)
    assert torch.equal(draw_weights(None), first)
    assert not torch.equal(first, second)


def test_default_weights_are_sparse_frozen_and_scaled_to_spectral_radius():
    layer = ESNLayer(300, 1)
    assert (layer.weight_hh != 0).double().mean() < 0.05
    assert torch.linalg.eigvals(layer.weight_hh).abs().max() == pytest.approx(0.9, rel=1e-3)
    assert not any(p.requires_grad for p in layer.parameters())
    assert all(p.requires_grad for p in ESNLayer(5, 1, trainable=True).parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reservoir_size": 0}, "reservoir_size"),
        ({"feedback_size": 1.5}, "feedback_size"),
        ({"leak_rate": 0}, "leak_rate"),
        ({"leak_rate": 1.5}, "leak_rate"),
        ({"spectral_radius": -1}, "spectral_radius"),
        ({"activation": "tahn"}, "Did you mean 'tanh'"),
        ({"topology": np.eye(3)}, r"\(5, 5\), got \(3, 3\)"),
        ({"leek_rate": 0.5}, "leek_rate"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ESNLayer(**{"reservoir_size": 5, "feedback_size": 1, **options})


def test_state_accessors_copy_validate_and_reset():
    layer = ESNLayer(5, 2)
    assert layer.state is None
    assert layer.get_state() is None
    layer.set_state(assigned_state := torch.ones(3, 5))
    assigned_state.zero_()
    layer.get_state().zero_()
    assert torch.equal(layer.state, torch.ones(3, 5))
    with pytest.raises(ValueError, match=r"ESNCell.*5\), got \(3, 4\)"):
        layer.set_state(torch.ones(3, 4))
    layer.reset_state()
    layer(torch.ones(3, 4, 2))
    smaller_batch_output = layer(x := torch.ones(2, 4, 2))
    layer.reset_state(2)
    assert torch.equal(layer.state, torch.zeros(2, 5))
    assert torch.equal(layer(x), smaller_batch_output)
    layer.set_random_state()
    assert layer.state.shape == (2, 5)
    layer.set_random_state(dtype=torch.float16)
    assert layer.state.dtype == torch.float16
    assert layer(x.requires_grad_()).dtype == torch.float64
    assert layer.float().state.dtype == torch.float32
    assert layer.reference_device_dtype() == (torch.device("cpu"), torch.float32)
    layer.reset_state()
    with pytest.raises(RuntimeError, match="batch_size"):
        layer.set_random_state()


@pytest.mark.parametrize(
    ("shapes", "dtype", "message"),
    [
        ([(1, 4, 2)], torch.float64, "expected 2 .*got 1"),
        ([(1, 4, 2), (1, 4, 3), (1, 4, 3)], torch.float64, "expected 2 .*got 3"),
        ([(1, 4, 2), (1, 4, 1)], torch.float64, "3 features, got 1"),
        ([(4, 2), (4, 3)], torch.float64, r"3-D.*\(4, 2\)"),
        ([(1, 4, 2), (1, 4, 3)], torch.float32, "float64.*float32"),
        ([(1, 4, 2), (1, 4, 3)], torch.int64, "float64.*int64"),
    ],
)
def test_invalid_inputs_leave_state_unchanged(shapes, dtype, message):
    layer = ESNLayer(5, 2, 3)
    layer.set_state(torch.ones(7, 5))
    with pytest.raises(ValueError, match=message):
        layer(*(torch.ones(shape, dtype=dtype) for shape in shapes))
    assert torch.equal(layer.state, torch.ones(7, 5))


def test_state_noise_has_requested_std_and_is_disabled_in_eval_mode():
    layer, x = ESNLayer(50, 1, spectral_radius=0, bias=False, noise=0.1), torch.zeros(9, 100, 1)
    states = layer(x)
    assert [float(states.std(axis).mean()) for axis in range(3)] == pytest.approx(
        [0.1] * 3, rel=0.05
    )
    assert not layer.eval()(x).any()


def build_stacked_model():
    x = reservoir_input(2)
    return ESNModel(x, ESNLayer(4, 3)(ESNLayer(3, 2)(x)))


def test_model_supports_symbolic_model_api(capsys):
    model = build_stacked_model()
    assert isinstance(model, ps.SymbolicModel)
    assert Input is ps.Input
    assert model.inputs[0].shape == (1, 1, 2)
    assert model.output_shape == (1, 1, 4)
    model.summary()
    assert "ESNLayer_2" in capsys.readouterr().out
    model.add_output(model.outputs[0].parents[0])
    assert [y.shape for y in model(torch.ones(5, 6, 2))] == [(5, 6, 4), (5, 6, 3)]
    with pytest.raises(ValueError, match="not among the model's inputs"):
        ESNModel(reservoir_input(2), model.outputs)
    with pytest.raises(TypeError, match="symbolic"):
        ESNModel(torch.ones(1, 1, 2), model.outputs)


def test_custom_name_collision_keeps_both_layers():
    x = reservoir_input(2)
    model = ESNModel(x, nn.Linear(2, 2)(nn.Linear(2, 2)(x), custom_name="Linear_1"))
    assert len(model.state_dict()) == 4


def test_model_state_accessors_round_trip_and_validate():
    model, x = build_stacked_model(), torch.randn(2, 6, 2)
    assert model.get_reservoir_states() == {}
    assert model.warmup(x[:, :3]) is None
    states = model.get_reservoir_states()
    assert list(states) == ["ESNLayer_1", "ESNLayer_2"]
    full_output = model.warmup(x, return_outputs=True)
    model.set_reservoir_states(states)
    assert torch.equal(model.warmup(x[:, 3:], return_outputs=True, reset=False), full_output[:, 3:])
    before = model.get_reservoir_states()
    with pytest.raises(KeyError, match=r"missing \['ESNLayer_2'\], unknown \['other'\]"):
        model.set_reservoir_states({"ESNLayer_1": states["ESNLayer_1"], "other": x})
    with pytest.raises(ValueError, match="shape"):
        model.set_reservoir_states({**states, "ESNLayer_2": torch.ones(2, 9)})
    with pytest.raises(ValueError, match="expected 1 input"):
        model.warmup()
    torch.testing.assert_close(model.get_reservoir_states(), before)
    with pytest.warns(UserWarning, match="float32"):
        model.set_reservoir_states({"ESNLayer_1": torch.ones(2, 3).float(), "x": x}, strict=False)
    assert model.ESNLayer_1.state.dtype == torch.float64
    model.reset_reservoirs()
    assert model.get_reservoir_states() == {}
    model.set_random_reservoir_states(5)
    assert all(
        state.std() > 0.3 and len(state) == 5 for state in model.get_reservoir_states().values()
    )
