"""Each cell against an independent implementation of its equations."""

from itertools import combinations_with_replacement

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import integrate, special
from torch import nn

from resdag.layers import (
    BaseReservoirLayer,
    ESNLayer,
    NGReservoirLayer,
    TorchCell,
    intrinsic_plasticity,
)

pytestmark = pytest.mark.usefixtures("float64")
X = np.random.default_rng(0).standard_normal((30, 2))


def assert_matches_reference(name, compute_step, variable_count=1, tolerance=1e-12, **options):
    """Compare a cell with `compute_step(w, x, f, *state)`, and return its weights `w`.

    `compute_step` returns the next state variables, output first; `f(h)` is the pre-activation.
    """
    layer = BaseReservoirLayer(name, 12, 2, seed=0, **options)
    w = {k.removeprefix("weight_"): v.clone().numpy() for k, v in layer.cell.state_dict().items()}
    state, outputs = np.zeros((variable_count, 12)), []
    for x in X:
        state = compute_step(
            w, x, lambda h, x=x: w["feedback"] @ x + w["hh"] @ h + w["bias"], *state
        )
        outputs.append(state[0])
    assert np.std(outputs) > 0.01
    assert_allclose(layer(torch.tensor(X)[None])[0], outputs, atol=tolerance)
    return w


def test_es2n_matches_reference():
    def compute_step(w, x, f, h):
        return [0.3 * np.tanh(f(h)) + 0.7 * w["skip"] @ h]

    skip = assert_matches_reference("es2n", compute_step, proximity=0.3)["skip"]
    assert_allclose(skip @ skip.T, np.eye(12), atol=1e-12)


def test_residual_matches_reference():
    def compute_step(w, x, f, h):
        return [0.8 * np.roll(h, 1) + 0.4 * np.tanh(f(h))]

    assert_matches_reference(
        "residual", compute_step, skip_gain=0.8, response_gain=0.4, skip="cycle"
    )


def test_euler_matches_reference():
    def compute_step(w, x, f, h):
        return [h + 0.2 * np.tanh(f(h) - 0.05 * h)]

    weight_hh = assert_matches_reference("euler", compute_step, dt=0.2, diffusion=0.05)["hh"]
    assert (weight_hh == -weight_hh.T).all()


def test_gated_matches_reference():
    def compute_step(w, x, f, h):
        reset = special.expit(w["gates"][:12] @ x + w["reset"] @ h)
        update = special.expit(w["gates"][12:] @ x + w["update"] @ h)
        return [update * h + (1 - update) * np.tanh(f(reset * h))]

    w = assert_matches_reference("gated", compute_step)
    assert not np.allclose(w["reset"], w["hh"])
    assert not np.allclose(w["reset"], w["update"])


def test_oscillators_match_reference():
    def compute_step(w, x, f, y, z):
        z = z + 0.3 * (np.tanh(f(y)) - w["stiffness"] * y - w["damping"] * z)
        return y + 0.3 * z, z

    w = assert_matches_reference(
        "oscillators", compute_step, 2, dt=0.3, stiffness=(3, 4), damping=(0.1, 0.2)
    )
    assert 0.1 <= w["damping"].min() < w["damping"].max() <= 0.2
    assert 3 <= w["stiffness"].min() < w["stiffness"].max() <= 4


@pytest.mark.parametrize(("tau", "substeps", "tolerance"), [(2.0, 8, 1e-6), (0.2, 1, 2e-2)])
def test_continuous_cell_matches_ode_solver(tau, substeps, tolerance):
    def compute_step(w, x, f, h):
        solution = integrate.solve_ivp(
            lambda _, h: (np.tanh(f(h)) - h) / tau, (0, 1), h, rtol=1e-8, atol=1e-9
        )
        return [solution.y[:, -1]]

    assert_matches_reference(
        "continuous", compute_step, tolerance=tolerance, time_constant=tau, substeps=substeps
    )


def test_spiking_matches_reference():
    def compute_step(w, x, f, trace, voltage, spikes):
        voltage = f(spikes) + (voltage - f(spikes)) * np.exp(-1 / 3)
        spikes = voltage > 0.25
        return spikes + (trace - spikes) * np.exp(-1 / 4), np.where(spikes, 0, voltage), spikes

    assert_matches_reference(
        "spiking", compute_step, 3, membrane_time=3, trace_time=4, threshold=0.25
    )


def test_spike_interval_matches_closed_form():
    options = {"membrane_time": 100, "trace_time": 1e-3, "threshold": 0.5, "bias": False}
    layer = BaseReservoirLayer(
        "spiking", 1, 1, spectral_radius=0, feedback_initializer=[[1]], **options
    )
    spike_steps = layer(torch.full((1, 500, 1), 0.8)).flatten().nonzero().flatten()
    assert spike_steps.diff().unique().tolist() == [np.ceil(100 * np.log(0.8 / (0.8 - 0.5)))]


def test_legendre_state_reconstructs_delayed_inputs():
    layer = BaseReservoirLayer("legendre", 2, order=12, window=50)

    def compute_signal(t):
        return np.stack([np.sin(t / 15), np.cos(t / 23)], -1)

    state = (
        layer(torch.tensor(compute_signal(np.arange(300) + 0.5))[None])[0, -1].view(2, 12).numpy()
    )
    for delay in (5, 20, 45):
        reconstructed = state @ special.eval_sh_legendre(np.arange(12), delay / 50)
        assert_allclose(reconstructed, compute_signal(300 - delay), atol=3e-3)


@pytest.mark.parametrize(("degree", "degrees"), [(1, [1]), (3, [1, 2, 3]), ((3, 1), [1, 3])])
def test_ngrc_outputs_monomials_of_delayed_inputs(degree, degrees):
    x = torch.tensor(X)[None]
    features = NGReservoirLayer(1, 1, delays=3, stride=2, degree=degree)(*x.split(1, -1))[0]
    taps = np.concatenate([X[9], X[7], X[5]])
    expected = [np.prod(m) for d in degrees for m in combinations_with_replacement(taps, d)]
    assert_allclose(features[9], expected)
    assert (features[1, 2:6] == 0).all()


@pytest.mark.parametrize("class_name", ["RNN", "GRU", "LSTM"])
def test_torch_cells_equal_torch_layers(class_name):
    torch_layer, cell = (
        getattr(nn, class_name)(2, 5, batch_first=True),
        getattr(nn, class_name + "Cell")(2, 5),
    )
    cell.load_state_dict({k.removesuffix("_l0"): v for k, v in torch_layer.state_dict().items()})
    layer, x = BaseReservoirLayer(TorchCell(cell, input_size=1)), torch.tensor(X)[None]
    with torch.no_grad():
        torch.testing.assert_close(layer(*x.split(1, -1)), torch_layer(x)[0])
    assert layer(*x.split(1, -1)).requires_grad


def test_state_noise_applies_only_in_training_mode():
    x, noisy_layer = (
        torch.zeros(1, 200, 1),
        ESNLayer(100, 1, spectral_radius=0, bias=False, noise=0.1),
    )
    assert noisy_layer(x).std() == pytest.approx(0.1, rel=0.03)
    assert not noisy_layer.eval()(x).any()


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("oscillators", {"reservoir_size": 5, "dt": 1.0}, ValueError),
        ("oscillators", {"reservoir_size": 5, "damping": 1.0}, ValueError),
        ("es2n", {"reservoir_size": 5, "proximity": 0}, ValueError),
        ("continuous", {"reservoir_size": 5, "time_constant": 1e-9}, ValueError),
        ("lstm", {"reservoir_size": 10**7}, MemoryError),
        ("ngrc", {"delays": 1000, "degree": 9}, MemoryError),
        ("ngrc", {"degree": []}, ValueError),
        ("delay", {"lags": -1}, ValueError),
        ("delay", {"lags": 10**13}, MemoryError),
        ("legendre", {"window": 0}, ValueError),
    ],
)
def test_invalid_cell_options_raise(name, options, error):
    with pytest.raises(error):
        BaseReservoirLayer(name, feedback_size=3, **options)


@pytest.mark.parametrize("activation", ["tanh", "sigmoid"])
def test_intrinsic_plasticity_matches_published_update_rule(activation):
    layer = ESNLayer(6, 1, 1, activation=activation, leak_rate=0.7, seed=0)
    weights = torch.cat(
        [layer.cell.weight_feedback, layer.cell.weight_input, layer.weight_hh], 1
    ).numpy()
    bias, a, b, h = layer.cell.bias.clone().numpy(), 1, 0, np.zeros(6)
    rate, mu, variance = 0.001, 0.1, 0.2**2
    for u in X:
        x = weights @ np.r_[u, h] + bias
        if activation == "tanh":
            y = np.tanh(a * x + b)
            bias_update = -rate * (
                -mu / variance + y / variance * (2 * variance + 1 - y**2 + mu * y)
            )
        else:
            y = special.expit(a * x + b)
            bias_update = rate * (1 - (2 + 1 / mu) * y + y**2 / mu)
        a, b, h = a + rate / a + bias_update * x, b + bias_update, 0.3 * h + 0.7 * y
    intrinsic_plasticity(layer, *torch.tensor(X)[None].split(1, -1), mean=mu, learning_rate=rate)
    assert_allclose(layer.weight_hh, a[:, None] * weights[:, 2:])
    assert_allclose(layer.cell.weight_input, a[:, None] * weights[:, 1:2])
    assert_allclose(layer.cell.bias, a * bias + b)


@pytest.mark.parametrize("size", [50, 4200])
def test_intrinsic_plasticity_reaches_target_distribution(size):
    layer, x = ESNLayer(size, 3, seed=0), torch.randn(2, 2000, 3)
    intrinsic_plasticity(layer, x, std=0.15, epochs=3)
    states = layer(x[:1, :1000])[0]
    assert states.mean(0).abs().median() < 0.02
    assert states.std(0).median() == pytest.approx(0.15, rel=0.1)


def test_failed_plasticity_leaves_weights_unchanged():
    layer = ESNLayer(20, 1, seed=0)
    with pytest.raises(ValueError, match="diverged"):
        intrinsic_plasticity(layer, torch.randn(1, 500, 1), learning_rate=10)
    with pytest.raises(ValueError, match="activation must be 'tanh' or 'sigmoid', got 'relu'"):
        intrinsic_plasticity(ESNLayer(20, 1, activation="relu"), torch.randn(1, 5, 1))
    assert torch.equal(layer.weight_hh, ESNLayer(20, 1, seed=0).weight_hh)
