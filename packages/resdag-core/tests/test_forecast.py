import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import pytorch_symbolic as ps
import torch
from torch import nn

from resdag import ESNLayer, ESNModel, ESNTrainer, RidgeReadoutLayer, reservoir_input
from resdag.engine import torch_only

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:.*not fitted")]


@pytest.fixture(params=["fused", "torch"])
def _each_executor(request):
    with torch_only() if request.param == "torch" else nullcontext():
        yield


each_executor = pytest.mark.usefixtures("_each_executor")


def create_series(*values):
    return torch.tensor(values, dtype=torch.float64).view(1, -1, 1)


def build_model(hidden_layer=lambda h: h, driver_size=0, size=12, trainable=False, **options):
    inputs = [reservoir_input(2), *[reservoir_input(driver_size or 1)] * bool(driver_size)]
    states = ESNLayer(size, 2, driver_size, trainable=trainable, **options)(*inputs)
    return ESNModel(
        inputs, RidgeReadoutLayer(size, 2, name="out", trainable=trainable)(hidden_layer(states))
    )


TIMING_CASES = [
    ({}, [5, 6, 7], [4, 5, 6]),
    ({"initial_feedback": create_series(5)}, [6, 7, 8], [5, 6, 7]),
    ({"return_warmup": True}, [0, 1, 2, 3, 4, 5, 6, 7], [0, 0, 1, 2, 3, 4, 5, 6]),
    ({"initial_feedback": create_series(5), "return_warmup": True}, [*range(1, 9)], [*range(8)]),
]


@each_executor
@pytest.mark.parametrize(("options", "expected", "driver_times"), TIMING_CASES)
def test_forecast_indices_match_the_documented_timing(options, expected, driver_times):
    x, time_driver, warmup = reservoir_input(1), reservoir_input(1), create_series(0, 1, 2, 3, 4)
    assert torch.equal(
        ESNModel(x, x + 1).forecast(warmup, horizon=3, **options), create_series(*expected)
    )
    model, required_steps = (
        ESNModel([x, time_driver], [x + 1, time_driver * 1]),
        driver_times[-1] - 4,
    )
    for future in (create_series(5, 6, 7)[:, :required_steps], create_series(5, 6, 7, torch.nan)):
        result, times = model.forecast((warmup, warmup), future, horizon=3, **options)
        assert torch.equal(result, create_series(*expected))
        assert torch.equal(times, create_series(*driver_times))
    with pytest.raises(ValueError, match=f"at least {required_steps} steps"):
        model.forecast((warmup, warmup), future[:, : required_steps - 1], horizon=3, **options)


@each_executor
def test_forecast_matches_reference_loop_and_continues_exactly():
    model, x, u = (
        build_model(driver_size=3, leak_rate=0.6),
        torch.randn(2, 6, 2),
        torch.randn(2, 20, 3),
    )
    cell, readout = model.ESNLayer_1.cell, model.readouts()["out"]
    h, estimates = torch.zeros(2, 12), []
    for t in range(15):
        feedback = x[:, t] if t < 6 else estimates[-1]
        preactivation = (
            feedback @ cell.weight_feedback.T + u[:, t] @ cell.weight_input.T + h @ cell.weight_hh.T
        )
        h = 0.4 * h + 0.6 * torch.tanh(preactivation + cell.bias)
        estimates.append(h @ readout.weight.T + readout.bias)
    first = model.forecast((x, u[:, :6]), u[:, 6:], horizon=4)
    rest = model.forecast((first[:, -1:], u[:, 9:10]), u[:, 10:], horizon=6, reset=False)
    torch.testing.assert_close(torch.cat([first, rest], 1), torch.stack(estimates[5:], 1))
    torch.testing.assert_close(model.ESNLayer_1.state, h)


def insert_nan(x):
    return x.index_put(
        (torch.tensor(1), torch.tensor(3), torch.tensor(0)), torch.tensor(torch.nan).to(x)
    )


X, U = torch.ones(2, 5, 2).double(), torch.ones(2, 5, 3).double()


@each_executor
@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        (((), U), {}, "expected 2 input"),
        ((X, U), {}, "expected 2 input.*got 1"),
        (((X, U, U), U), {}, "got 3"),
        (((X, U), None), {}, "1 driver.*got 0"),
        (((X, U), (U, U)), {}, "1 driver.*got 2"),
        (((X, U), U), {"horizon": 0}, "horizon must be at least 1"),
        (((X, U), U), {"horizon": 7}, "at least 6 steps"),
        (((X, U), U[:1]), {}, "batch size 2"),
        (((X, U[:, :4]), U), {}, r"\(2, 5\).*\(2, 4\)"),
        (((X[:, :0], U[:, :0]), U), {}, "at least"),
        (((X[0], U), U), {}, "3-D"),
        (((U, U), U), {}, "2 features, got 3"),
        (((X.float(), U.float()), U.float()), {}, "float64.*float32"),
        (((X, U), U), {"initial_feedback": X[:, :2]}, r"\(2, 1, 2\), got \(2, 2, 2\)"),
        (((X, U), U), {"compile": True, "no_grad": False}, "compile"),
        (((insert_nan(X), U), U), {}, "feedback.*batch 1, step 3, feature 0"),
        (((X, U), insert_nan(U)), {"horizon": 6}, "forecast_inputs: driver 1.*step 3"),
        (((X, U), U), {"initial_feedback": X[:, :1] / 0}, "initial_feedback.*inf"),
        (((X, U), U), {"reset": False}, "batch size 3.*batch size 2"),
    ],
)
def test_invalid_forecast_arguments_raise_and_preserve_the_state(args, options, message):
    model = build_model(driver_size=3)
    model.set_random_reservoir_states(3)
    initial_states = model.get_reservoir_states()
    with pytest.raises(ValueError, match=message):
        model.forecast(*args, **{"horizon": 3, **options})
    torch.testing.assert_close(model.get_reservoir_states(), initial_states, rtol=0, atol=0)


def test_output_width_error_names_the_readouts():
    states = ESNLayer(5, 2)(x := reservoir_input(2))
    model = ESNModel(
        x, [RidgeReadoutLayer(5, n, name=name)(states) for name, n in [("a", 7), ("b", 2)]]
    )
    with pytest.raises(ValueError, match=r"2 features.*'a' \(7\), 'b' \(2\)"):
        model.forecast(X, horizon=2)


@each_executor
def test_unfitted_readout_and_divergence_warn():
    model = build_model()
    with pytest.warns(UserWarning, match="'out' is not fitted"):
        model.forecast(X, horizon=2)
    with warnings.catch_warnings(action="error"):
        model.warmup(X)
        build_model(trainable=True).forecast(X, horizon=2)
        ESNTrainer(model).fit(X, X, X)
        model.forecast(X, horizon=2)
    x = reservoir_input(1)
    for return_warmup in (False, True):
        with pytest.warns(RuntimeWarning, match="step 3 "):
            ESNModel(x, x * 1e100).forecast(
                create_series(1, 1), horizon=9, return_warmup=return_warmup
            )


class ChannelsFirst(nn.Module):
    def __init__(self, layer, padding=0):
        super().__init__()
        self.layer, self.padding = layer, padding

    def forward(self, x):
        return self.layer(nn.functional.pad(x.mT, (self.padding, 0))).mT


@each_executor
def test_no_grad_disables_dropout_noise_and_running_statistics():
    norm = nn.BatchNorm1d(12).eval()
    model = build_model(lambda h: nn.Dropout(0.5)(ChannelsFirst(norm)(h)), noise=0.1).train()
    initial_mean = norm.running_mean.clone()
    assert torch.equal(model.forecast(X, horizon=5), model.forecast(X, horizon=5))
    assert torch.equal(norm.running_mean, initial_mean)
    assert all(module.training for module in model.modules())
    assert not torch.equal(*(model.forecast(X, horizon=5, no_grad=False) for _ in range(2)))


@pytest.mark.parametrize("no_grad", [True, False])
@pytest.mark.parametrize(
    ("hidden_layer", "name"),
    [
        (lambda h: ChannelsFirst(nn.Conv1d(12, 12, 3), 2)(h), "ChannelsFirst_1"),
        (lambda h: ChannelsFirst(nn.Conv1d(12, 12, 2, dilation=50), 50)(h), "ChannelsFirst_1"),
        (lambda h: nn.Conv1d(12, 12, 3, padding=1)(h.transpose(1, 2)).transpose(1, 2), "Conv1d_1"),
        (lambda h: nn.GRU(12, 12, batch_first=True)(h)[0], "GRU_1"),
    ],
)
def test_time_dependent_layers_raise(hidden_layer, name, no_grad):
    model = build_model(hidden_layer)
    assert model(X).shape == X.shape
    with pytest.raises(ValueError, match=f"{name}.*other time steps"):
        model.forecast(X, horizon=60, no_grad=no_grad)


@pytest.mark.parametrize(("offset", "horizon"), [(288, 5), (0, 1)])
def test_time_dependence_is_detected_at_any_data_scale_and_horizon(offset, horizon):
    x = reservoir_input(2)
    smoothed = nn.GRU(2, 2, batch_first=True)(x - offset)[0]
    model = ESNModel(x, nn.Linear(9, 2)(ESNLayer(9, 2)(smoothed))).float()
    with pytest.raises(ValueError, match="GRU_1"):
        model.forecast(torch.randn(1, 20, 2).float() + offset, horizon=horizon)


def test_in_place_layer_with_a_lock_attribute_is_supported():
    layer, x, start = nn.LeakyReLU(0.5, inplace=True), reservoir_input(1), create_series(-16)
    layer.lock = threading.Lock()
    assert torch.equal(
        ESNModel(x, layer(x) * 1).forecast(start, horizon=3), create_series(-8, -4, -2)
    )
    assert start == -16


def test_backward_succeeds_after_a_call_in_inference_mode():
    model = build_model(trainable=True)
    with torch.inference_mode():
        model(X)
    model(X).sum().backward()
    assert model.ESNLayer_1.weight_hh.grad.any()


def test_parametrized_layers_receive_gradients():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(12, 12))
    build_model(layer).forecast(X, horizon=3, no_grad=False).sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())


def test_pointwise_convolution_matches_linear_layer():
    convolution, linear = nn.Conv1d(12, 12, 1), nn.Linear(12, 12)
    linear.load_state_dict({"weight": convolution.weight[..., 0], "bias": convolution.bias})
    results = []
    for hidden_layer in (ChannelsFirst(convolution), linear):
        torch.manual_seed(0)
        results.append(build_model(hidden_layer).forecast(X, horizon=9))
    torch.testing.assert_close(*results)


def test_reservoir_used_twice_raises():
    layer, x = ESNLayer(2, 2), reservoir_input(2)
    model = ESNModel(x, layer(layer(x)))
    for call in (model, lambda series: model.forecast(series, horizon=2)):
        with pytest.raises(ValueError, match="used twice"):
            call(X)


@each_executor
def test_reservoirs_nested_in_other_modules_keep_their_state():
    inner = build_model()
    model = ESNModel(
        x := ps.Input((100, 2), dtype=torch.float64), nn.Sequential(inner, nn.Identity())(x)
    )
    assert model.get_reservoir_states() == {}
    torch.testing.assert_close(model.forecast(X, horizon=9), inner.forecast(X, horizon=9))


@pytest.mark.parametrize("module_name", ["ESNLayer_1", "ESNLayer_1.cell", "RidgeReadoutLayer_1"])
def test_hooks_fire_at_every_step(module_name):
    model, steps = build_model(), []
    expected = model.forecast(X, horizon=7)
    handle = model.get_submodule(module_name).register_forward_hook(
        lambda _m, _x, y: steps.append(1 if isinstance(y, tuple) else y.shape[1])
    )
    torch.testing.assert_close(model.forecast(X, horizon=7), expected)
    assert sum(steps) == 5 + 6
    assert "hook" in model.explain()
    handle.remove()
    assert model.explain().startswith("fused")


@pytest.mark.parametrize("has_hook", [False, True], ids=["fused", "torch"])
def test_concurrent_forecasts_match_sequential_forecasts(has_hook):
    model, series = build_model(nn.Dropout(0.5), size=60), torch.randn(24, 1, 20, 2)
    if has_hook:
        model.ESNLayer_1.register_forward_hook(lambda *_: None)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: model.forecast(x, horizon=60), series))
    assert all(
        torch.equal(y, model.forecast(x, horizon=60)) for x, y in zip(series, results, strict=True)
    )
    assert all(module.training for module in model.modules())


def test_compile_matches_eager_warns_on_failure_and_keeps_the_fused_backend(monkeypatch):
    original_compile, model = torch.compile, build_model()
    expected = model.forecast(X, horizon=5)

    def raise_compile_error(*_, **__):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", raise_compile_error)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert torch.equal(model.forecast(X, horizon=5, compile=True), expected)
    with torch_only(), pytest.warns(RuntimeWarning, match="no compiler"):
        torch.testing.assert_close(model.forecast(X, horizon=5, compile=True), expected)
    graphs = []
    backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
    monkeypatch.setattr(
        torch, "compile", lambda step, mode: original_compile(step, backend=backend)
    )
    model.eval()  # a changed model is recompiled
    with torch_only(), warnings.catch_warnings(action="error", category=RuntimeWarning):
        torch.testing.assert_close(model.forecast(X, horizon=5, compile=True), expected)
    assert any("tanh" in graph.code for graph in graphs)


ROLLOUTS = {
    "warmup": lambda m, x, u: m.warmup(x, u, return_outputs=True, no_grad=False),
    "forecast": lambda m, x, u: m.forecast(
        (x[:, :3], u[:, :3]), u[:, 3:], horizon=4, no_grad=False
    ),
    "gaps": lambda m, x, u: m.windowed_forecast(x, u, predict_len=2, teacher_len=2, no_grad=False),
}


@pytest.mark.parametrize("name", ROLLOUTS)
def test_gradients_match_finite_differences(name):
    model = build_model(driver_size=1, size=3, trainable=True, leak_rate=0.8)
    model.ESNLayer_1.detach_state_between_calls = False
    x, u = torch.randn(2, 7, 2, requires_grad=True), torch.randn(2, 7, 1, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x, u, *_: ROLLOUTS[name](model, x, u), (x, u, *model.parameters())
    )


@pytest.mark.parametrize("detach", [True, False])
def test_gradients_cross_calls_only_without_state_detachment(detach):
    model, x = build_model(trainable=True), torch.randn(2, 5, 2, requires_grad=True)
    model.ESNLayer_1.detach_state_between_calls = detach
    model.warmup(x, no_grad=False)
    model.forecast(X[:, :1], horizon=3, reset=False, no_grad=False).sum().backward()
    assert (x.grad is None) == detach


def test_adam_lowers_a_multi_step_loss():
    model = build_model(size=20, trainable=True)
    series = torch.sin(torch.arange(30.0)[None, :, None] * 0.3 + torch.rand(4, 1, 2) * 6)
    optimiser, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(40):
        optimiser.zero_grad()
        result = model.forecast(series[:, :20], horizon=10, reset=False, no_grad=False)
        (loss := (result - series[:, 20:]).square().mean()).backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 3


@each_executor
@pytest.mark.parametrize(
    ("pattern", "lengths"),
    [
        ("oooo___oo___oo__", (3, 2, 4)),
        ("oo___oo___oo", (3, 2, None)),
        ("oo___oo___o", (3, 2, None)),
        ("ooo_", (5, 1, 3)),
        ("o_o_o_", (1, 1, None)),
    ],
)
def test_windowed_forecast_matches_reference_loop(pattern, lengths):
    model, is_observed = build_model(driver_size=3), torch.tensor([mark == "o" for mark in pattern])
    series, u = torch.randn(2, len(pattern), 2), torch.randn(2, len(pattern), 3)
    series[:, ~is_observed] = torch.nan
    expected, estimate = series.clone(), None
    for t in range(len(pattern)):
        if not is_observed[t]:
            expected[:, t : t + 1] = estimate
        estimate = model(expected[:, t : t + 1], u[:, t : t + 1])
    states = model.get_reservoir_states()
    options = dict(zip(("predict_len", "teacher_len", "warmup_len"), lengths, strict=True))
    filled, mask = model.windowed_forecast(series, u, return_mask=True, **options)
    assert torch.equal(mask, is_observed)
    assert torch.equal(filled[:, is_observed], series[:, is_observed])
    torch.testing.assert_close(filled, expected)
    torch.testing.assert_close(model.get_reservoir_states(), states)


@each_executor
def test_the_window_after_a_diverged_gap_recovers():
    x, u = reservoir_input(2), reservoir_input(1)
    estimate = nn.Linear(12, 2)(ESNLayer(12, 2, spectral_radius=0.3)(x))
    model, series = ESNModel([x, u], estimate / u), torch.randn(1, 105, 2)
    divisor = torch.ones(1, 105, 1)
    expected = model.windowed_forecast(series, divisor, predict_len=5, teacher_len=30)
    divisor[:, 31] = 0
    with pytest.warns(RuntimeWarning, match="step 32"):
        filled = model.windowed_forecast(series, divisor, predict_len=5, teacher_len=30)
    torch.testing.assert_close(filled[:, 35:], expected[:, 35:])
    model.ESNLayer_1.activation = "identity"  # the state can now diverge and stay finite
    expected = model.windowed_forecast(series, divisor * 0 + 1, predict_len=5, teacher_len=30)
    filled = model.windowed_forecast(series, divisor + 1e-40, predict_len=5, teacher_len=30)
    assert 1e30 < filled.abs().max() < torch.inf
    torch.testing.assert_close(filled[:, 35:], expected[:, 35:])


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ((X[0], U), {}, "3-D"),
        ((X, U[0]), {}, "3-D"),
        ((X,), {}, "1 driver"),
        ((X, U[:, :4]), {}, r"\(2, 5\)"),
        ((X, U), {"predict_len": 0}, "predict_len"),
        ((X, U), {"teacher_len": 0}, "teacher_len"),
        ((X, U), {"warmup_len": 0}, "warmup_len"),
        ((X, U), {"warmup_len": 5}, "longer than"),
        ((insert_nan(X), U), {}, "observed.*step 3"),
    ],
)
def test_invalid_windowed_forecast_arguments_raise(inputs, options, message):
    with pytest.raises(ValueError, match=message):
        build_model(driver_size=3).windowed_forecast(
            *inputs, **{"predict_len": 1, "teacher_len": 2, **options}
        )
