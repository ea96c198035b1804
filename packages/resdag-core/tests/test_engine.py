"""The fused executor against plain torch."""

import copy
import cProfile
import os
import random
import subprocess
import sys
from collections import deque
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import resdag
from resdag import Concatenate, ESNLayer, ESNModel, RidgeReadoutLayer, reservoir_input
from resdag.engine import torch_only
from resdag.engine.backends import selection
from resdag.engine.lowering import recorder
from resdag.layers import BaseReservoirLayer, ReservoirCell

pytestmark = pytest.mark.filterwarnings("ignore:.*not fitted", "ignore:.*diverged")
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["single", "double"])


class FunctionLayer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def build_layer_model(function, width=6, dtype=torch.float64):
    x = reservoir_input(width, dtype)
    layer = function if isinstance(function, nn.Module) else FunctionLayer(function)
    return ESNModel(x, layer.to(dtype).requires_grad_(False)(x))


def assert_backends_agree(model, call):
    """Assert that `call(model)` gives the same results and final states on both backends."""
    reference_model = copy.deepcopy(model)
    with torch.no_grad():
        fused = call(model)
        with torch_only():
            reference = call(reference_model)
    first = fused[0] if isinstance(fused, tuple) else fused
    tolerance = 500 * torch.finfo(first.dtype).eps
    options = {"atol": tolerance, "rtol": tolerance, "equal_nan": True}
    torch.testing.assert_close(fused, reference, **options)
    torch.testing.assert_close(
        model.get_reservoir_states(), reference_model.get_reservoir_states(), **options
    )


def build_random_model(rng, dtype):
    widths = [rng.choice([1, 3, 17]) for _ in range(rng.randint(1, 3))]
    nodes = [reservoir_input(width, dtype) for width in widths]
    for _ in range(rng.randint(2, 6)):
        a, b = rng.choice(nodes), rng.choice(nodes)
        layer_type = rng.choice(
            ["esn", "driven", "esn", "concatenate", "linear", "slice", "arithmetic"]
        )
        if layer_type in ("esn", "driven"):
            sources = (a, b) if layer_type == "driven" else (a,)
            layer = ESNLayer(
                rng.choice([1, 7, 33, 64, 130]),
                *(source.features for source in sources),
                leak_rate=rng.choice([1.0, 0.3]),
                activation=rng.choice(["tanh", "sigmoid", "relu", "identity"]),
                topology=rng.choice([("diagonals", {"degree": 3}), "erdos_renyi", "dense"]),
                bias=rng.random() < 0.7,
                dtype=dtype,
            )
            nodes.append(layer(*sources))
        elif layer_type == "concatenate":
            nodes.append(Concatenate()(a, b))
        elif layer_type == "linear":
            nodes.append(nn.Linear(a.features, rng.choice([2, 5, 40]), dtype=dtype)(a))
        elif layer_type == "slice":
            nodes.append(a[..., rng.randrange(a.features) :: rng.randint(1, 3)])
        else:
            nodes.append(0.5 * a**2 - a / 3 + b.mean(-1, True))
    features = Concatenate()(*nodes[len(widths) :])
    output = nn.Tanh()(RidgeReadoutLayer(features.features, widths[0], dtype=dtype)(features))
    return ESNModel(nodes[: len(widths)], [output, *rng.sample(nodes, rng.randint(0, 2))])


@DTYPES
@pytest.mark.parametrize("seed", range(25))
def test_fused_random_graphs_match_torch(seed, dtype, device):
    torch.manual_seed(seed)
    model = build_random_model(rng := random.Random(seed), dtype).to(device)
    assert model.explain().startswith("fused"), model.explain()
    batch_size = rng.choice([1, 2, 8, 19, 33])
    inputs = [
        torch.randn(batch_size, 14, w, dtype=dtype, device=device) for w in model.input_widths
    ]
    assert_backends_agree(model, lambda m: m(*inputs))
    assert_backends_agree(model, lambda m: m(*(x.mT.contiguous().mT[:, ::2] for x in inputs)))
    warmup, future_drivers = [x[:, :8] for x in inputs], [x[:, 8:] for x in inputs[1:]]
    assert_backends_agree(
        model, lambda m: m.forecast(warmup, future_drivers, horizon=6, return_warmup=True)
    )
    assert_backends_agree(
        model, lambda m: m.forecast(warmup, future_drivers, horizon=3, reset=False)
    )
    assert_backends_agree(
        model, lambda m: m.windowed_forecast(*inputs, predict_len=2, teacher_len=3)
    )
    inputs[0][0, 5] = torch.nan
    assert_backends_agree(model, lambda m: m(*inputs))


def modify_in_place(x):
    y = torch.zeros(*x.shape[:-1], 9, dtype=x.dtype, device=x.device)
    y[..., 1:7] = x
    y[..., 2:4].mul_(3).add_(x[..., :2])
    y[..., 5] = 7
    return y.sigmoid_()


MATRIX = torch.arange(24.0).reshape(4, 6).sin()
LOWERED = {
    **{name: getattr(torch, name) for name in "tanh sigmoid sin cos exp expm1 erf abs".split()},
    **{name: getattr(torch, name) for name in "floor ceil sign square reciprocal neg".split()},
    **{name: getattr(F, name) for name in "relu leaky_relu elu gelu silu softplus".split()},
    **{name: getattr(F, name) for name in "softsign hardtanh mish".split()},
    "roots": lambda x: x.abs().sqrt() + x.abs().rsqrt() + x.abs().log() + x.abs().log1p(),
    "powers": lambda x: x**3 + x.abs() ** 0.7 + 2**x + x**1,
    "conditional": lambda x: torch.where((x > 0) & ~(x >= 1), x, 1 - x).masked_fill(x < -1, 4),
    "spikes": lambda x: (x > 0.2).to(x.dtype) * x.clamp(-0.5, 0.5) + x.bool().to(x.dtype),
    "alpha": lambda x: torch.add(x, x.flip(-1), alpha=3).addcmul(x, x, value=2),
    "data_movement": lambda x: F.pad(x.roll(2, -1), (1, 2), value=3).repeat(1, 1, 2)[
        ..., [5, 0, 0, 9]
    ],
    "chunks": lambda x: torch.stack(x.chunk(3, -1)[::-1], -1).flatten(2),
    "outer": lambda x: (x[..., None] * x[..., None, :]).flatten(2),
    "inner": lambda x: (x[..., None, :] @ x[..., None])[..., 0],
    "reductions": lambda x: torch.stack([x.sum(-1), x.amax(-1), x.prod(-1), x.std(-1)], -1),
    "softmax": lambda x: x.softmax(-1),
    "transposed": lambda x: (MATRIX.to(x) @ x.flatten(0, 1).T).T.reshape(*x.shape[:2], 4),
    "grouped": lambda x: torch.einsum(
        "btgi,gio->btgo", x.unflatten(2, (2, 3)), MATRIX.to(x).view(2, 3, 4)
    ).flatten(2),
    "in_place": modify_in_place,
    "layer_norm": nn.LayerNorm(6),
    "prelu": nn.PReLU(),
    "constant": torch.ones_like,
    "identity": lambda x: x,
}


@DTYPES
@pytest.mark.parametrize("name", LOWERED)
def test_fused_operations_match_torch(name, dtype, device):
    model = build_layer_model(LOWERED[name], dtype=dtype).to(device)
    assert model.explain().startswith("fused"), model.explain()
    for batch_size in (
        (1,) if os.environ.get("TRITON_INTERPRET") else (2, 17)
    ):  # interpreting is slow
        assert_backends_agree(
            model,
            lambda m, b=batch_size: m(
                2 * torch.linspace(0, 90, b * 30).sin().add(0.01).view(b, 5, 6).to(device, dtype)
            ),
        )


@DTYPES
@pytest.mark.parametrize("function", [torch.tanh, torch.sigmoid, torch.exp])
def test_activations_are_accurate_over_the_whole_range(function, dtype, device):
    magnitudes = torch.logspace(-30, 4, 5997, dtype=dtype)
    x = torch.cat(
        [magnitudes, -magnitudes, torch.tensor([0, 0, 0, torch.inf, -torch.inf, torch.nan])]
    )
    result = (
        build_layer_model(function, dtype=dtype)
        .to(device)(x.view(1, -1, 6).to(device))
        .flatten()
        .cpu()
    )
    rtol = 5 * torch.finfo(dtype).eps
    torch.testing.assert_close(
        result, function(x.double()).to(dtype), rtol=rtol, atol=1e-36, equal_nan=True
    )


NOT_LOWERED = {
    "cumulative": lambda x: x.cumsum(1),
    "time_mean": lambda x: x - x.mean(1, keepdim=True),
    "batch_mean": lambda x: x - x.mean(0, keepdim=True),
    "lag": lambda x: F.pad(x, (0, 0, 9, 0))[:, : x.shape[1]],
    "full_rotation": lambda x: x.roll(3, 1),
    "reversed": lambda x: x.flip(1),
    "head": lambda x: x[:, :8],
    "ramp": lambda x: x + torch.arange(x.shape[1])[:, None],
    "length": lambda x: x / x.shape[1],
    "count": lambda x: x / x.numel(),
    "batch_size": lambda x: x * 2 if len(x) == 1 else x,
    "late_steps": lambda x: x + (torch.arange(x.shape[1]) >= 5)[:, None],
    "time_chunks": lambda x: torch.cat([p * (n + 1) for n, p in enumerate(x.split(4, 1))], 1),
    "branch": lambda x: x if x.sum() > 0 else -x,
    "numpy": lambda x: torch.from_numpy(np.sin(x.numpy())),
    "list": lambda x: x + x.tolist()[0][0][0],
    "other_dtype": lambda x: x.float().double(),
    "integers": lambda x: (3 * x).long().double(),
    "data_dependent_index": lambda x: x.gather(-1, x.argsort(-1)),
}


@pytest.mark.parametrize("name", NOT_LOWERED)
def test_unsupported_steps_fall_back_to_torch(name):
    model, x = build_layer_model(function := NOT_LOWERED[name]), torch.randn(3, 20, 6).double()
    assert model.explain().startswith("torch: ")
    assert torch.equal(model(x), function(x))


class OscillatorCell(ReservoirCell):
    def __init__(self, size, feedback_size):
        super().__init__(2 * size, feedback_size, output_size=size)
        self.coupling, self.gate = nn.Linear(size + feedback_size, size), nn.GRUCell(size, size)

    def forward(self, drive, state):
        position, velocity = state.chunk(2, -1)
        force = self.gate(self.coupling(torch.cat([drive, position.sin()], -1)), velocity)
        return position, torch.cat([position + 0.1 * velocity, force], -1)


def test_custom_torch_cell_runs_fused(device):
    x, layer = reservoir_input(2), BaseReservoirLayer(OscillatorCell, 11, 2)
    model = ESNModel(x, nn.Linear(11, 2)(layer(x))).to(device)
    assert model.explain().startswith("fused")
    series = torch.randn(3, 9, 2, device=device)
    assert_backends_agree(model, lambda m: m.forecast(series, horizon=9))


def test_a_fused_run_calls_no_python_per_step():
    def activate(x):
        return x.tanh()

    layer, profile = ESNLayer(20, 1, activation=activate), cProfile.Profile()
    profile.runcall(layer, torch.randn(1, 500, 1))
    (entry,) = (entry for entry in profile.getstats() if entry.code is activate.__code__)
    assert entry.callcount == 1  # the trace


EDITS = {
    "in_place": lambda layer, _: layer.weight_hh.mul_(0.5),
    "data": lambda layer, _: layer.weight_hh.data.mul_(0.5),
    "new_connection": lambda layer, _: layer.weight_hh.data[:, 3].fill_(0.4),
    "new_data": lambda layer, _: setattr(layer.weight_hh, "data", layer.weight_hh.data.T),
    "new_parameter": lambda layer, _: setattr(layer, "weight_hh", nn.Parameter(torch.eye(70))),
    "numpy": lambda layer, _: layer.weight_hh.numpy().fill(0.01),
    "bias": lambda layer, _: layer.cell.bias.data.add_(1),
    "leak": lambda layer, _: setattr(layer.cell, "leak_rate", 0.2),
    "activation": lambda layer, _: setattr(layer, "activation", "sin"),
    "cell": lambda layer, _: setattr(layer, "cell", ESNLayer(70, 2).cell),
    "state_dict": lambda layer, _: layer.load_state_dict(ESNLayer(70, 2).state_dict()),
    "layer": lambda _, model: setattr(model, "ESNLayer_1", ESNLayer(70, 2)),
    "hook": lambda layer, _: layer.register_forward_hook(lambda _m, _x, y: y * 2),
}


@pytest.mark.parametrize("name", EDITS)
def test_edits_take_effect_on_the_next_call(name):
    x, layer, series = reservoir_input(2), ESNLayer(70, 2), torch.randn(1, 10, 2)
    model = ESNModel(x, layer(x))
    original_output = model.warmup(series, return_outputs=True)
    EDITS[name](layer, model)
    with torch.no_grad():
        layer(series)  # another program that shares the weights detects the edit first
    assert not torch.allclose(model.warmup(series, return_outputs=True), original_output)
    assert_backends_agree(model, lambda m: m.warmup(series, return_outputs=True))


@pytest.mark.parametrize("edit_method", ["old_numpy_view", "global", "shared_memory", "sparse"])
def test_edits_that_bypass_the_module_take_effect(edit_method):
    gain, series = [1.0], torch.randn(1, 5, 2)
    activation = (lambda x: (gain[0] * x).tanh()) if edit_method == "global" else "tanh"
    layer = ESNLayer(4200 if edit_method == "sparse" else 70, 2, None, None, activation=activation)
    model = ESNModel(x := reservoir_input(2), layer(x))
    if edit_method == "shared_memory":
        model.share_memory()
    weights = layer.weight_hh.numpy() if edit_method == "old_numpy_view" else layer.weight_hh.data
    original_output = model.warmup(series, return_outputs=True)
    (
        gain
        if edit_method == "global"
        else weights._values()
        if edit_method == "sparse"
        else weights
    )[0] += 0.5
    assert not torch.allclose(model.warmup(series, return_outputs=True), original_output)
    assert_backends_agree(model, lambda m: m.warmup(series, return_outputs=True))


class WeightUseLayer(nn.Module):
    """Reads one weight at run time and, unless `usage` is "plain", also constant-folds it."""

    def __init__(self, usage):
        super().__init__()
        self.usage, self.weight = usage, nn.Parameter(torch.rand(6, 6))

    def forward(self, x):
        w = self.weight
        y = x @ w + w[0]
        match self.usage:
            case "derived":
                return y + x @ (w * w)
            case "scalar":
                return y * w[0, 0].item()
            case "list":
                return y * w.tolist()[0][0]
            case "branch":
                return y if w.sum() < 30 else -y
            case "concatenated":
                return torch.cat([y, w[1].expand_as(y)], -1)
            case "padded":
                return F.pad(y[..., :3], (0, 3)) + w[1]
            case "rows":
                return (F.pad(x[..., None, :], (0, 0, 1, 0), value=1.0) @ w).flatten(2)
            case "normalised":
                return F.layer_norm(y, (6,), w[1], w[2])
            case "overwritten":
                y = y @ (copied := w.clone())
                return y + copied.zero_()[0]
        return y


@pytest.fixture
def trace_calls(monkeypatch):
    """Record each trace."""
    calls, record = [], recorder.record_step
    monkeypatch.setattr(recorder, "record_step", lambda *a: calls.append(None) or record(*a))
    return calls


@pytest.mark.parametrize(
    "usage",
    "plain derived scalar list branch concatenated padded rows normalised overwritten".split(),
)
def test_trace_is_reused_only_if_edited_weights_are_read_at_run_time(usage, trace_calls):
    model, series = (
        build_layer_model(layer := WeightUseLayer(usage)),
        torch.rand(2, 5, 6, dtype=torch.float64),
    )
    for _ in range(3):
        with torch.no_grad():
            torch.testing.assert_close(model(series), layer(series))
        layer.weight.add_(torch.rand(6, 6))
    assert len(trace_calls) == (1 if usage in ("plain", "normalised") else 3)


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs_match_torch_after_each_weight_update(seed):
    torch.manual_seed(seed)
    model = build_random_model(random.Random(seed), torch.float64)
    inputs = [torch.randn(2, 4, width, dtype=torch.float64) for width in model.input_widths]
    for weight in model.parameters():
        weight.data.add_(0.05 * torch.randn_like(weight) * (torch.rand_like(weight) < 0.5))
        assert_backends_agree(model, lambda m: m.warmup(*inputs, return_outputs=True))


def test_interrupted_first_call_leaves_no_stale_cache_entry():
    model, series = (
        build_layer_model(layer := nn.Linear(6, 2)),
        torch.rand(1, 5, 6, dtype=torch.float64),
    )
    with (
        patch.object(selection, "_build_executor", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        model(series)
    layer.weight.data = 2 * layer.weight.data
    torch.testing.assert_close(model(series), layer(series))


def test_refit_does_not_retrace(trace_calls):
    model, series = resdag.models.classic_esn(40, 2), torch.randn(1, 60, 2)
    for fit_index in range(3):
        resdag.ESNTrainer(model).fit(series[:, :9], series[:, 9:], torch.randn(1, 51, 2))
        trace_count = len(trace_calls)
        forecast = model.forecast(series, horizon=3)
        assert len(trace_calls) == trace_count + (fit_index == 0)
        assert len(trace_calls) == 2  # the fit's step and the forecast's
        with torch_only():
            torch.testing.assert_close(
                model.forecast(series, horizon=3), forecast, atol=1e-3, rtol=0
            )


def test_self_modifying_layer_falls_back_to_torch():
    class CallCounter(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    model = build_layer_model(CallCounter())  # tracing is call 1
    assert [model(torch.ones(1, 1, 6).double())[0, 0, 0] for _ in range(2)] == [2, 3]


def test_python_side_effects_receive_the_real_inputs():
    layer, x = FunctionLayer(lambda x: x), torch.ones(1, 7, 6).double()
    layer.seen = deque()
    layer.forward = lambda x: layer.seen.append(x.shape) or x
    build_layer_model(layer)(x)
    assert list(layer.seen)[1:] == [x.shape]  # the first is from building the graph
    rng = np.random.default_rng(0)
    noisy = ESNLayer(3, 1, spectral_radius=0, activation=lambda x: x + rng.normal())
    assert len(noisy(torch.zeros(1, 9, 1))[0, :, 0].unique()) == 9


@DTYPES
def test_batch_results_are_independent_of_thread_count(dtype):
    layer, series = ESNLayer(200, 2, dtype=dtype), torch.randn(37, 300, 2, dtype=dtype)
    results, original_thread_count = [], torch.get_num_threads()
    for thread_count in (1, 3):
        torch.set_num_threads(thread_count)
        layer.reset_state()
        results.append(layer(series))
    torch.set_num_threads(original_thread_count)
    assert torch.equal(*results)


def test_reservoir_supports_torch_transforms():
    layer, x = ESNLayer(9, 2, dtype=torch.float64), torch.randn(1, 4, 2).double()

    def run_from_zero_state(series):
        layer.reset_state()
        return layer(series)

    derivative = (run_from_zero_state(x + 1e-6) - run_from_zero_state(x - 1e-6)) / 2e-6
    torch.testing.assert_close(
        torch.func.jvp(run_from_zero_state, (x,), (torch.ones_like(x),))[1], derivative
    )
    expected = run_from_zero_state(x)
    with torch.inference_mode():
        assert torch.equal(run_from_zero_state(x), expected)
        assert ESNLayer(70, 2)(x.float()).isfinite().all()
    layer.reset_state()
    assert torch.equal(torch.compile(layer, backend="eager")(x), expected)


def test_a_tensor_captured_by_an_activation_gets_its_gradient():
    gain = torch.tensor(1.0, requires_grad=True)
    ESNLayer(5, 1, activation=lambda x: (gain * x).tanh())(torch.ones(1, 3, 1)).sum().backward()
    assert gain.grad != 0


@DTYPES
@pytest.mark.parametrize("topology", ["diagonals", "erdos_renyi"])
@pytest.mark.parametrize("size", [2051, 4500])
def test_multithreaded_large_reservoir_matches_torch_and_one_thread(size, topology, dtype):
    x = reservoir_input(3, dtype)
    h = ESNLayer(size, 3, None, None, 0.5, topology=topology, dtype=dtype)(x)
    features = Concatenate()(x, h, h[..., ::2] ** 2)
    model = ESNModel(x, [nn.Linear(features.features, 3, dtype=dtype)(features), h])
    series, original_thread_count = torch.randn(1, 5, 3, dtype=dtype), torch.get_num_threads()
    model.ESNLayer_1.weight_hh.mul_(0.4)
    torch.set_num_threads(2)
    try:
        assert_backends_agree(model, lambda m: m.forecast(series, horizon=60))
        full_forecast = model.forecast(series, horizon=300)[0]
        # Short runs stay on one thread, and must still continue exactly.
        chunks = [model.forecast(series, horizon=3)[0]]
        while len(chunks) < 100:
            chunks.append(model.forecast(chunks[-1][:, -1:], horizon=3, reset=False)[0])
        assert torch.equal(torch.cat(chunks, 1), full_forecast)
    finally:
        torch.set_num_threads(original_thread_count)


@pytest.mark.parametrize("delayed_thread", ["worker", "caller"])
def test_interrupt_releases_worker_threads(delayed_thread):
    script = """
import sys, threading, time, torch, resdag
from resdag._kernels import time_loop
from resdag.engine.backends.cpu import executor
torch.set_num_threads(2)
executor.CORE_COUNT, run, layer = 2, time_loop.run, resdag.ESNLayer(3000, 1, spectral_radius=None)
def run_with_interrupt(*arguments):
    is_caller = threading.current_thread() is threading.main_thread()
    if len(arguments[-3]):
        time.sleep(0.1 * (is_caller == (sys.argv[1] == "caller")))
        if is_caller:
            raise KeyboardInterrupt
    return run(*arguments)
time_loop.run = run_with_interrupt
try:
    layer(torch.ones(1, 2000, 1))
except KeyboardInterrupt:
    print("interrupted", layer.state)
"""
    # Python joins the pool's threads on exit, so a worker that still spins causes a timeout.
    output = subprocess.check_output([sys.executable, "-c", script, delayed_thread], timeout=120)
    assert output.split() == [b"interrupted", b"None"]


def test_a_thread_that_outlives_the_main_one_can_fit_and_forecast():
    script = """
import threading, torch, resdag
torch.set_num_threads(2)
x, small = torch.randn(8, 3000, 1), resdag.models.classic_esn(300, 1)
large = resdag.ESNLayer(3000, 1, spectral_radius=None)
def fit_and_run():
    resdag.ESNTrainer(small).fit(x[:1, :9], x[:1, 9:], x[:1, 9:])
    large.reset_state()
    return small.warmup(torch.cat([x, x, x]), return_outputs=True), large(x[:1, :1000])
def compare_after_main_exit():
    threading.main_thread().join()
    print(all(map(torch.equal, fit_and_run(), expected)))
expected = fit_and_run()
threading.Thread(target=compare_after_main_exit).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=120).split() == [b"True"]
