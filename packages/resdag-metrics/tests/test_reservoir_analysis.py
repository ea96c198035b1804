import copy
import cProfile
import math

import numpy as np
import pytest
import torch
from torch import nn

import resdag as rd
from resdag import _wheels, metrics
from resdag.engine import compute_jvp, torch_only
from resdag.layers import BaseReservoirLayer, ReservoirCell
from resdag.metrics import closed_loop_lyapunov, reservoir_lyapunov

INPUTS = torch.randn(2, 250, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
SHORT_RUN = {"transient": 150, "horizon": 100}


def build_layer(size=12, input_size=None, **options):
    return rd.ESNLayer(size, 2, input_size, seed=0, dtype=torch.float64, **options)


def build_linear_layer(matrix, width=2, **options):
    options |= {"activation": "identity", "spectral_radius": None, "dtype": torch.float64}
    return rd.ESNLayer(len(matrix), width, topology=matrix, seed=0, **options)


def compute_reference_exponents(layer, inputs, k, transient, horizon):
    """Apply Benettin's method to finite-difference Jacobians, from the tangents of `seed=0`."""
    size = layer.cell.state_size
    tangents = np.linalg.qr(np.random.default_rng(0).standard_normal((k, size)).T).Q
    state, offsets, log_growth = torch.zeros(1, size).double(), 1e-6 * torch.eye(size).double(), []
    for t in range(transient + horizon):
        states = torch.cat([state, state + offsets, state - offsets])
        next_states = layer.step_stateless(
            [x[:1, t].expand(len(states), -1) for x in inputs], states
        )[1]
        state, forward, backward = next_states.split([1, size, size])
        tangents, r = np.linalg.qr((forward - backward).T.numpy() / 2e-6 @ tangents)
        log_growth.append(np.log(np.abs(np.diag(r))))
    return np.sort(np.mean(log_growth[transient:], 0))[::-1]


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"size": 40, "activation": "relu"},
        {"leak_rate": 0.3},
        {"leak_rate": np.linspace(0.1, 1, 12), "activation": "sigmoid"},
        {"size": 60, "topology": ("erdos_renyi", {"p": 0.08})},
        {"activation": nn.functional.softsign, "spectral_radius": 1.5},
        {"input_size": 2},
    ],
)
def test_exponents_match_finite_differences(options, k):
    layer, inputs = (
        build_layer(**options),
        (INPUTS, INPUTS.flip(1))[: 1 + ("input_size" in options)],
    )
    expected = compute_reference_exponents(layer, inputs, k, **SHORT_RUN)
    np.testing.assert_allclose(
        reservoir_lyapunov(layer, inputs, k=k, **SHORT_RUN), expected, atol=1e-6
    )


@pytest.mark.parametrize("options", [{"leak_rate": 0.3}, {"activation": "relu"}, {"bias_scale": 6}])
def test_many_exponents_match_orthonormalization_at_each_step(options, monkeypatch):
    layer, run = build_layer(size=40, **options), {"k": 6, "transient": 7, "horizon": 150}
    expected = reservoir_lyapunov(layer, INPUTS, **run)
    monkeypatch.setattr("resdag.metrics._tangents._MAX_GRAM_SCHMIDT_COST", 0)
    np.testing.assert_allclose(reservoir_lyapunov(layer, INPUTS, **run), expected, atol=1e-10)


def test_linear_reservoir_exponents_equal_log_eigenvalues():
    eigenvalues = np.array([1.1, -0.8, 0.5, 0.2, 1e-3])
    basis = np.random.default_rng(0).standard_normal((5, 5))
    layer = build_linear_layer(basis @ np.diag(eigenvalues) @ np.linalg.inv(basis))
    spectrum, largest = reservoir_lyapunov(layer, INPUTS, k=5), reservoir_lyapunov(layer, INPUTS)
    assert (type(spectrum), type(largest)) == (np.ndarray, float)
    np.testing.assert_allclose(spectrum, np.log(np.abs(eigenvalues)), atol=1e-10)
    assert largest == pytest.approx(math.log(1.1), abs=1e-12)


def test_full_spectrum_sums_to_the_log_determinant():
    matrix = np.random.default_rng(0).standard_normal((70, 70)) / 10
    spectrum = reservoir_lyapunov(build_linear_layer(matrix), INPUTS, k=70, horizon=20, transient=0)
    assert spectrum.sum() == pytest.approx(np.linalg.slogdet(matrix)[1])


def test_nilpotent_reservoir_has_negative_infinite_exponents():
    assert (
        reservoir_lyapunov(build_linear_layer(np.eye(4, k=1)), INPUTS, k=2).tolist()
        == [-math.inf] * 2
    )


def test_state_overflow_warns():
    with pytest.warns(RuntimeWarning, match="overflowed"):
        assert reservoir_lyapunov(build_linear_layer(3 * np.eye(2)), INPUTS) == pytest.approx(
            math.log(3)
        )


@pytest.mark.parametrize("size", [50, 4200])  # 4200 units use a sparse weight tensor
def test_tangent_step_is_fused_and_matches_torch(size):
    layer = build_layer(size, leak_rate=0.5)

    def compute_exponents():
        profile = cProfile.Profile()
        result = profile.runcall(reservoir_lyapunov, layer, INPUTS, k=2, horizon=20, transient=0)
        (entry,) = (x for x in profile.getstats() if x.code is compute_jvp.__code__)
        return result, entry.callcount

    fused, call_count = compute_exponents()
    assert call_count < 5
    with torch_only():
        expected, call_count = compute_exponents()
    np.testing.assert_allclose(expected, fused)
    assert call_count > 20


class ReverseOnlyTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient / ctx.saved_tensors[0].cosh() ** 2


@pytest.mark.parametrize("leak_rate", [1.0, 0.5])
@pytest.mark.parametrize(
    "tanh",
    [
        lambda x: ReverseOnlyTanh.apply(x),
        lambda x: torch.from_numpy(np.tanh(x.numpy())),
        lambda x: torch.from_numpy(np.tanh(x.detach().numpy())),
        lambda x: x.tanh() if x.abs().max() < 1e3 else x.sign(),
    ],
)
def test_exponents_support_cells_without_fusion_or_double_backward(tanh, leak_rate):
    expected = reservoir_lyapunov(build_layer(leak_rate=leak_rate), INPUTS, k=2, **SHORT_RUN)
    actual = reservoir_lyapunov(
        build_layer(activation=tanh, leak_rate=leak_rate), INPUTS, k=2, **SHORT_RUN
    )
    np.testing.assert_allclose(actual, expected, atol=1e-6)


class HenonCell(ReservoirCell):
    def forward(self, drive, state):
        x, y = state.unbind(1)
        return x[:, None], torch.stack([1 - 1.4 * x * x + y, 0.3 * x], 1)


def test_custom_cell_reproduces_henon_exponents():
    layer = BaseReservoirLayer(HenonCell(2, 2, output_size=1))
    spectrum = reservoir_lyapunov(layer, INPUTS, k=2, horizon=100_000)
    assert spectrum[0] == pytest.approx(0.4192, abs=0.005)
    assert spectrum.sum() == pytest.approx(math.log(0.3))


def test_layers_before_the_reservoir_are_applied():
    x, input_layer, layer = (
        rd.reservoir_input(2, torch.float64),
        nn.Linear(2, 2).double(),
        build_layer(),
    )
    model = rd.ESNModel(x, nn.Linear(12, 1).double()(layer(nn.Dropout()(input_layer(3 * x)))))
    expected = reservoir_lyapunov(layer, input_layer(3 * INPUTS))
    assert reservoir_lyapunov(model, INPUTS) == pytest.approx(expected, abs=1e-12)
    assert abs(expected - reservoir_lyapunov(layer, INPUTS)) > 1e-3


def test_first_member_is_repeated_in_float64_without_modifying_the_layer():
    layer = rd.ESNLayer(12, 2, seed=0, trainable=True, noise=0.1)
    layer(x := INPUTS[:, :7].float())
    state = layer.get_state()
    expected = reservoir_lyapunov(copy.deepcopy(layer).double(), x[:1].double().repeat(1, 200, 1))
    with torch.inference_mode():
        assert reservoir_lyapunov(layer, x) == expected
    assert reservoir_lyapunov(layer, x[0].numpy()) == expected
    assert torch.equal(layer.state, state)
    weight = layer.weight_hh
    assert (layer.training, weight.dtype, weight.requires_grad) == (True, torch.float32, True)


def test_seed_is_reproducible_and_none_uses_the_global_generator():
    def estimate_exponent(seed):
        return reservoir_lyapunov(layer, INPUTS, horizon=3, transient=0, seed=seed)

    layer, rng_state = build_layer(), torch.manual_seed(0).get_state()
    assert estimate_exponent(1) == estimate_exponent(1) != estimate_exponent(2)
    assert torch.equal(rng_state, torch.get_rng_state())
    first, second = estimate_exponent(None), estimate_exponent(None)
    torch.manual_seed(0)
    assert estimate_exponent(None) == first != second


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"source": nn.Linear(2, 2)}, ValueError, "no reservoir"),
        (
            {"source": nn.Sequential(build_layer(2), build_layer(2))},
            ValueError,
            "exactly one reservoir, got 2",
        ),
        ({"source": "lorenz"}, TypeError, "got str"),
        ({"k": 0}, ValueError, "k must be"),
        ({"k": 13}, ValueError, "state size, 12"),
        ({"horizon": 0}, ValueError, "horizon"),
        ({"horizon": 10**13}, MemoryError, "GB"),
        ({"transient": -1}, ValueError, "transient"),
        ({"warmup_inputs": ()}, ValueError, "got 0"),
        ({"warmup_inputs": (INPUTS, INPUTS)}, ValueError, "expected 1 input"),
        ({"warmup_inputs": INPUTS[..., :1]}, ValueError, "2 features, got 1"),
        ({"warmup_inputs": INPUTS / 0}, ValueError, "finite"),
        ({"horison": 5}, TypeError, "horison"),
    ],
)
def test_reservoir_lyapunov_rejects_invalid_arguments(options, error, message):
    with pytest.raises(error, match=message):
        reservoir_lyapunov(**{"source": build_layer(), "warmup_inputs": INPUTS} | options)


@pytest.mark.parametrize("seed", range(3))
def test_trained_model_reproduces_lorenz_exponents_and_dimension(seed):
    series = rd.datasets.lorenz(8000, seed=seed, dtype=torch.float64)
    x = rd.reservoir_input(3, torch.float64)
    layer = rd.ESNLayer(300, 3, spectral_radius=0.3, feedback_scale=0.02, seed=seed).double()
    model = rd.ESNModel(x, rd.RidgeReadoutLayer(300, 3, alpha=1e-10).double()(layer(x)))
    rd.ESNTrainer(model).fit(series[:, :200], series[:, 200:-1], series[:, 201:])
    state = layer.get_state()
    exponents = closed_loop_lyapunov(model, series[:, :200], k=3, dt=0.02)
    assert exponents[0] == pytest.approx(0.906, rel=0.03)
    assert abs(exponents[1]) < 0.02
    assert metrics.kaplan_yorke_dimension(exponents) == pytest.approx(2.06, abs=0.05)
    assert torch.equal(layer.state, state)


def test_esn_envelope_state_adds_no_exponents():
    series = rd.datasets.lorenz(3000, seed=0, dtype=torch.float64)
    model = rd.ESN(reservoir_size=100, seed=0).fit(series[0]).model
    exponents = closed_loop_lyapunov(model, series[:, -500:], k=3, dt=0.02)
    assert exponents[0] == pytest.approx(0.906, rel=0.03)
    assert exponents[2] < -1
    assert reservoir_lyapunov(model, series) < 0


def test_driven_two_reservoir_model_matches_two_trajectory_estimate():
    torch.manual_seed(0)
    x, u = (rd.reservoir_input(2, torch.float64) for _ in range(2))
    first = build_layer(2, 2, leak_rate=0.1)(x, u)
    model = rd.ESNModel(
        [x, u], [nn.Linear(9, 2).double()(build_layer(9, leak_rate=0.2)(first)) + x, first]
    )
    warmup, future_drivers = (INPUTS[:1, :5], INPUTS[1:, :5]), INPUTS[1:, 5:]
    actual = closed_loop_lyapunov(model, warmup, future_drivers, transient=140, horizon=100)

    def compute_final_state(offset, steps):
        outputs = model.forecast((warmup[0] + offset, warmup[1]), future_drivers, horizon=steps + 2)
        return torch.cat([outputs[0][:, -1], *model.get_reservoir_states().values()], 1)

    early_distance, late_distance = (
        (compute_final_state(1e-5, n) - compute_final_state(-1e-5, n)).norm() for n in (140, 240)
    )
    assert actual == pytest.approx(math.log(late_distance / early_distance) / 100, abs=2e-3)
    with pytest.raises(ValueError, match="at least 11001 steps"):
        closed_loop_lyapunov(model, warmup, future_drivers, horizon=10_000)


def test_closed_loop_lyapunov_rejects_unsupported_models():
    x = rd.reservoir_input(2, torch.float64)
    with pytest.raises(ValueError, match="fed back"):
        closed_loop_lyapunov(rd.ESNModel(x, build_layer()(x)), INPUTS)
    with pytest.raises(ValueError, match="other time steps"):
        closed_loop_lyapunov(rd.ESNModel(x, nn.Softmax(1)(build_layer(2)(x))), INPUTS)
    with pytest.raises(TypeError, match="ESNModel"):
        closed_loop_lyapunov(build_layer(), INPUTS)


def test_kaplan_yorke_dimension_matches_closed_form():
    assert metrics.kaplan_yorke_dimension([-4, 1, 0, -9]) == 2.25
    assert metrics.kaplan_yorke_dimension([-1, -2]) == 0
    assert metrics.kaplan_yorke_dimension([1, -math.inf]) == 1
    with pytest.warns(RuntimeWarning, match="lower bound"):
        assert metrics.kaplan_yorke_dimension([1, -0.5]) == 2
    with pytest.raises(ValueError, match="NaN"):
        metrics.kaplan_yorke_dimension([1, math.nan])


def test_memory_capacity_of_shift_register_and_leaky_unit_matches_closed_form():
    shift_register = build_linear_layer(np.eye(6, k=-1), 1, feedback_initializer=np.eye(6, 1))
    rng_state = torch.get_rng_state()
    capacities = metrics.memory_capacity(shift_register, per_delay=True)
    np.testing.assert_allclose(capacities, [1] * 5 + [0] * 7, atol=1e-3)
    assert shift_register.state is None
    assert torch.equal(rng_state, torch.get_rng_state())
    capacities = metrics.memory_capacity(
        build_linear_layer([[0.8]], 1), max_delay=5, steps=50_000, per_delay=True
    )
    np.testing.assert_allclose(capacities, 0.36 * 0.64 ** np.arange(1, 6), atol=0.01)


def test_memory_capacity_of_cycle_is_near_its_size_and_drops_with_saturation():
    cycle = 0.9 * np.roll(np.eye(50), 1, 0)
    assert 48 < metrics.memory_capacity(build_linear_layer(cycle, 1)) < 50
    layer = rd.ESNLayer(50, 1, 1, topology=cycle, bias=False, seed=0)
    assert metrics.memory_capacity(layer, amplitude=5) < 20
    assert metrics.memory_capacity(layer, amplitude=1e-3) > 45
    with pytest.raises(ValueError, match="overflowed"):
        metrics.memory_capacity(build_linear_layer(3 * cycle, 1))
    with pytest.raises(TypeError, match="reservoir layer"):
        metrics.memory_capacity(nn.Linear(1, 1))


def test_echo_state_index_measures_dependence_on_initial_state():
    index = metrics.echo_state_index(build_linear_layer(np.eye(200) / 2), INPUTS[:, :3])
    assert index == pytest.approx(1 / 8, rel=0.05)
    assert metrics.echo_state_index(nn.Sequential(build_layer(2), build_layer(50)), INPUTS) < 1e-12
    assert metrics.echo_state_index(chaotic := build_layer(200, spectral_radius=4), INPUTS) > 0.5
    assert chaotic.state is None


def test_largest_lyapunov_looks_up_generator_names():
    assert metrics.largest_lyapunov("lorenz") == 0.9056
    assert metrics.largest_lyapunov("rossler", dt=0.1) == 0.0714
    assert metrics.largest_lyapunov("mackey_glass") == 0.0051
    assert metrics.largest_lyapunov("mackey_glass", tau=23) == 0.0097


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ("henon", {}, KeyError, "henon"),
        ("mackey_glass", {"tau": 5}, KeyError, "tau=5"),
        ("lorenz", {"tau": 17}, TypeError, "tau"),
        ("lorenz", {"rho": 35}, TypeError, "rho"),
        ("lorenz", {"from_": "data"}, TypeError, "from_"),
        ("lorenz", {"dt": 0}, ValueError, "dt"),
        (INPUTS, {"dt": 1}, TypeError, "from_='data'"),
        (INPUTS.numpy(), {}, TypeError, "from_='data'"),
        (INPUTS, {"from_": "data"}, ValueError, "needs dt"),
        (INPUTS, {"from_": "date", "dt": 1}, ValueError, "from_"),
        (INPUTS / 0, {"from_": "data", "dt": 1}, ValueError, "finite"),
    ],
)
def test_largest_lyapunov_rejects_invalid_arguments(source, options, error, message):
    with pytest.raises(error, match=message):
        metrics.largest_lyapunov(source, **options)


def test_largest_lyapunov_names_the_missing_wheel(monkeypatch):
    monkeypatch.setattr("importlib.metadata.distributions", list)
    _wheels.load_add_on_hooks.cache_clear()
    with pytest.raises(ImportError, match="resdag-dynamics"):
        metrics.largest_lyapunov(INPUTS, from_="data", dt=1)
