"""Fused gradients, compared with finite differences and with torch's autograd on the plain loop."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import resdag as rd
from resdag.engine import torch_only
from resdag.engine.backends import selection
from resdag.engine.backends.cpu import adjoint
from resdag.layers import BaseReservoirLayer, NetworkCell, cells, keep_sparse

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:.*not fitted")]
CALLS = {
    "call": lambda m, x, u: m(x, u),
    "warmup": lambda m, x, u: m.warmup(x, u, return_outputs=True, reset=False, no_grad=False),
    "forecast": lambda m, x, u: m.forecast(
        (x[:, :4], u[:, :4]), u[:, 4:], horizon=x.shape[1] - 4, reset=False, no_grad=False
    ),
    "gaps": lambda m, x, u: m.windowed_forecast(
        x, u, predict_len=3, teacher_len=2, reset=False, no_grad=False
    ),
}


def build_model(cell="esn", size=5, after=None, **options):
    x, u = rd.reservoir_input(2), rd.reservoir_input(1)
    if "seed" in rd.plugins.parameters_of(cells.BY_NAME.get(cell, cell)):
        options |= {"reservoir_size": size, "seed": 0}
    layer = BaseReservoirLayer(cell, feedback_size=2, input_size=1, **options)
    features = layer(x, u) if after is None else after(layer(x, u))
    model = rd.ESNModel([x, u], nn.Linear(features.shape[-1], 2)(features).tanh())
    return model.requires_grad_()


def get_layer(model):
    return next(iter(model.reservoirs().values()))


def create_inputs(batch_size=2, length=9):
    generator = torch.Generator().manual_seed(1)
    return [
        torch.randn(batch_size, length, n, generator=generator).requires_grad_() for n in (2, 1)
    ]


def is_fused(tensor):
    nodes, visited = [tensor.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in visited:
            visited.add(node)
            nodes += [child for child, _ in node.next_functions]
    return any("Fused" in node.name() for node in visited)


def compute_gradients(model, call="forecast", batch_size=2, length=9, expects_fused=None):
    """Differentiate the outputs and the final states for the inputs, first states and weights."""
    torch.manual_seed(2)
    inputs, layers = create_inputs(batch_size, length), list(model.reservoirs().values())
    states = [torch.rand(batch_size, x.cell.state_size, requires_grad=True) for x in layers]
    for layer, state in zip(layers, states, strict=True):
        layer.detach_state_between_calls = False
        layer.set_state(state)
    output = CALLS[call](model, *inputs)
    assert expects_fused in (None, is_fused(output))
    loss = sum((y * torch.randn(y.shape)).sum() for y in (output, *(x.state for x in layers)))
    sources = [*inputs, *states, *(x for x in model.parameters() if x.requires_grad)]
    return output, torch.autograd.grad(loss, sources, allow_unused=True)


def assert_matches_torch(model, expects_fused=True, **options):
    result = compute_gradients(model, expects_fused=expects_fused, **options)
    with torch_only():
        expected = compute_gradients(model, expects_fused=False, **options)
    torch.testing.assert_close(result, expected, atol=1e-10, rtol=1e-10)


def compare_with_torch(function):
    result = function()
    with torch_only():
        expected = function()
    torch.testing.assert_close(result, expected, atol=1e-10, rtol=1e-10)


@pytest.fixture
def model():
    return build_model(leak_rate=0.7)


def forecast(model, x=None, u=None):
    model.reset_reservoirs()
    return CALLS["forecast"](model, *(create_inputs() if x is None else (x, u)))


@pytest.mark.parametrize("name", cells.BY_NAME)
def test_cell_gradients_match_torch_and_finite_differences(name):
    model = build_model(name, **({"surrogate_slope": 5.0} if name == "spiking" else {}))
    assert_matches_torch(model)
    if name != "spiking":  # a surrogate is not the derivative
        assert torch.autograd.gradcheck(
            lambda x, u, *_: forecast(model, x, u),
            [*create_inputs(), *model.parameters()],
            fast_mode=True,
        )


@pytest.mark.parametrize("segment_length", [100, 4])
def test_every_call_and_layout_matches_torch(segment_length, monkeypatch):
    monkeypatch.setattr(adjoint, "_MAX_SEGMENT_LENGTH", segment_length)
    model = build_model(size=60, leak_rate=0.5)
    for call in CALLS:
        for batch_size in (1, 11):
            assert_matches_torch(model, call=call, batch_size=batch_size, length=14)


def test_parallel_step_matches_torch(monkeypatch):
    monkeypatch.setattr("resdag.engine.backends.cpu.executor._MIN_STEP_COST_PER_THREAD", 1)
    monkeypatch.setattr("resdag.engine.backends.cpu.executor._CALIBRATION_COST", 1)
    monkeypatch.setattr("resdag.engine.backends.cpu.executor._MIN_RUN_COST_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with keep_sparse(model := build_model(size=520)):
        assert_matches_torch(model, batch_size=1, length=60)
    ensemble = rd.models.ensemble_esn(5, 2, input_size=1, members=2, seed=0).requires_grad_()
    assert_matches_torch(ensemble, batch_size=1, length=60)


@pytest.mark.parametrize(
    "build",
    [
        lambda: rd.models.ott_esn(6, 2, input_size=1, seed=0),
        lambda: rd.models.deep_esn([20, 20], 2, input_size=1, seed=0),
        lambda: rd.models.ensemble_esn(4, 2, input_size=1, members=3, seed=0),
        lambda: build_model(after=nn.Sequential(nn.LayerNorm(5), nn.PReLU(), nn.Softmax(-1))),
    ],
)
def test_composed_model_matches_torch(build):
    assert_matches_torch(build().requires_grad_())


@pytest.mark.parametrize("segment_length", [100, 4])
def test_noise_is_replayed(segment_length, monkeypatch):
    monkeypatch.setattr(adjoint, "_MAX_SEGMENT_LENGTH", segment_length)
    model = build_model(noise=0.3)

    def compute_derivatives():
        x, u = create_inputs()
        loss = forecast(clone := copy.deepcopy(model), x, u).square().sum()
        assert is_fused(loss) == clone.explain(no_grad=False).startswith("fused")
        first = torch.autograd.grad(loss, [x, *clone.parameters()], retain_graph=True)
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        return first, torch.autograd.grad(gradient.square().sum(), x), forecast(clone)

    compare_with_torch(compute_derivatives)


class DerivedRateCell(NetworkCell):
    def draw_weights(self, weights):
        self.logit, self.gain = (
            weights.uniform(self.reservoir_size, -1, 1),
            weights.uniform(1, 1, 2),
        )

    def forward(self, drive, state):
        target = (drive + state @ (self.gain.clamp(min=0.1) * self.weight_hh).T).tanh()
        state = state.lerp(target, self.logit.sigmoid())
        return state, state


@pytest.mark.parametrize("cell", ["esn", "gated", DerivedRateCell])
def test_training_reuses_trace_and_matches_torch(cell, monkeypatch):
    traces, trace_adjoint = [], selection._trace_adjoint
    monkeypatch.setattr(
        selection, "_trace_adjoint", lambda *a: traces.append(1) or trace_adjoint(*a)
    )
    initial_model = build_model(cell, size=24)

    def train():
        model = copy.deepcopy(initial_model)
        with keep_sparse(model) if isinstance(cell, str) else nullcontext():
            optimizer = torch.optim.Adam(model.parameters(), 0.01)
            for _ in range(3):
                optimizer.zero_grad()
                (loss := forecast(model).square().sum()).backward()
                optimizer.step()
                trace_counts.append(len(traces))
        losses.append(loss)
        return model.state_dict()

    losses, trace_counts = [], []
    compare_with_torch(train)
    assert trace_counts[1] == trace_counts[2]
    assert is_fused(losses[0])


def test_keep_sparse_trains_only_nonzero_weights_and_restores_parameters():
    model = build_model(size=24)
    parameters, weight = list(model.parameters()), get_layer(model).weight_hh
    before, (gradient,) = (
        weight.detach().clone(),
        torch.autograd.grad(forecast(model).sum(), weight),
    )
    with keep_sparse(model):
        forecast(model).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    torch.testing.assert_close(weight.detach(), before - 0.1 * gradient * (before != 0))
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert type(get_layer(model).cell) is cells.ESNCell


def test_sparse_parameter_and_patches_match_torch(model):
    layer = get_layer(model)
    layer.weight_hh = nn.Parameter(layer.weight_hh.detach().triu().to_sparse())
    assert_matches_torch(model)
    model, x = rd.models.parallel_esn(20, 8, 2, 1, seed=0), torch.randn(2, 5, 8)
    sources = [x.requires_grad_(), *model.requires_grad_().parameters()]
    assert model.explain(no_grad=False).startswith("fused")
    compare_with_torch(
        lambda: torch.autograd.grad(
            model.forecast(x, horizon=4, no_grad=False).sin().sum(), sources
        )
    )


class CustomGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-0.1, 0.1)


class NormalizedGradient(CustomGradient):
    @staticmethod
    def backward(context, gradient):
        return gradient / (1 + gradient.square().sum())


class BatchScaledGradient(CustomGradient):
    @staticmethod
    def backward(context, gradient):
        return gradient / len(gradient)


class ValueReadingGradient(CustomGradient):
    @staticmethod
    def backward(context, gradient):
        return gradient * (2 if gradient.tolist()[0][0] > 0 else 1)


def add_gradient_hook(x):
    x.register_hook(lambda gradient: gradient * 0.5)
    return x


@pytest.mark.parametrize(
    ("activation", "expects_fused"),
    [
        (lambda x: CustomGradient.apply(x).tanh(), True),
        (lambda x: x.tanh() + x.detach().sin(), True),
        (lambda x: x[:, [0, 0, 1, 4, 0]].tanh(), True),
        (lambda x: NormalizedGradient.apply(x).tanh(), False),
        (lambda x: BatchScaledGradient.apply(x).tanh(), False),
        (lambda x: ValueReadingGradient.apply(x).tanh(), False),
        (lambda x: add_gradient_hook(x).tanh(), False),
        (lambda x: x.tanh() if x.requires_grad else x, False),
    ],
)
def test_custom_gradient_is_kept(activation, expects_fused):
    model = build_model()
    get_layer(model).activation = activation
    assert_matches_torch(model, expects_fused)


def test_nonlinear_gradient_of_weight_runs_on_torch(model):
    class Clip(nn.Module):
        def forward(self, weight):
            return CustomGradient.apply(weight)

    parametrize.register_parametrization(get_layer(model).cell, "weight_hh", Clip())
    assert_matches_torch(model, expects_fused=False)


def test_reservoir_is_fused_inside_graph_on_torch():
    model = build_model(after=nn.Dropout(0.2))
    assert model.explain(no_grad=False).startswith("torch")
    assert_matches_torch(model, call="call")


@pytest.mark.parametrize("kind", ["weight", "module", "anomaly", "cached", "derived"])
def test_context_that_needs_torch_falls_back(model, kind):
    cell, context = get_layer(model).cell, nullcontext()
    assert is_fused(forecast(model))
    if kind == "weight":
        cell.bias.register_hook(lambda gradient: 2 * gradient)
    elif kind == "module":
        cell.register_full_backward_pre_hook(lambda _, gradients: [2 * g for g in gradients])
    elif kind == "derived":
        cell.leak_rate = cell.bias.detach().requires_grad_() * 0.1 + 0.5
    else:
        context = (
            parametrize.cached() if kind == "cached" else torch.autograd.set_detect_anomaly(True)
        )
    with context:
        assert not is_fused(forecast(model))


def test_transforms_and_autocast_match_torch(model):
    x, u = (x.detach() for x in create_inputs(1, 7))

    def run(x):
        return forecast(model, x, u)

    jacobian = torch.autograd.functional.jacobian(run, x)
    torch.testing.assert_close(torch.autograd.functional.jacobian(run, x, vectorize=True), jacobian)
    y, basis = run(leaf := x.clone().requires_grad_()), torch.eye(6).view(6, 1, 3, 2)
    rows = torch.vmap(lambda v: torch.autograd.grad(y, leaf, v)[0])(basis)
    torch.testing.assert_close(rows.view_as(jacobian), jacobian)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(run(forward_ad.make_dual(x, torch.ones_like(x)))).tangent
    torch.testing.assert_close(tangent, jacobian.sum((3, 4, 5)))
    with torch.autocast("cpu"):
        assert not is_fused(run(x))
    gradient = torch.func.grad(
        lambda x: model.system.run([x, u], rd.engine.Schedule.from_counts(7))[0][0].sum()
    )
    compare_with_torch(lambda: gradient(x))


def test_higher_derivatives_through_carried_state_match_torch(model):
    get_layer(model).detach_state_between_calls = False

    def compute_derivatives():
        x, u = create_inputs()
        loss, derivatives = CALLS["warmup"](model, torch.cat([forecast(model), x[:, 5:]], 1), u), []
        for _ in range(3):
            derivatives += (
                gradients := torch.autograd.grad(
                    loss.sum(), [x, *model.parameters()], create_graph=True
                )
            )
            loss = sum(gradient.sin().sum() for gradient in gradients) / 100
        return derivatives

    compare_with_torch(compute_derivatives)


def test_graph_is_retained_or_freed_as_in_torch(model):
    loss, bias = forecast(model).sum(), get_layer(model).bias
    first = torch.autograd.grad(loss, bias, retain_graph=True)
    forecast(model, *create_inputs(3)).sum().backward()
    torch.testing.assert_close(torch.autograd.grad(loss, bias), first, atol=0, rtol=0)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_edits_between_forward_and_backward_match_torch(model):
    def compute_gradient():
        clone, (x, u) = copy.deepcopy(model), (x.detach() for x in create_inputs())
        output, layer = clone(x, u), get_layer(clone)
        parameters = list(clone.parameters())
        with torch.no_grad():
            x.zero_(), layer.bias.add_(1), layer.state.zero_()
        layer.weight_hh, layer.leak_rate = layer.weight_hh.detach() * 2, 0.1
        return torch.autograd.grad(output.sum(), parameters)

    compare_with_torch(compute_gradient)
    loss = forecast(model).sum()
    with torch.no_grad():
        get_layer(model).weight_hh.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    loss = forecast(model).sum()
    get_layer(model).leak_rate = 0.2
    with pytest.raises(RuntimeError, match="has changed since"):
        torch.autograd.grad(loss, get_layer(model).bias, create_graph=True)


def test_unused_output_adds_neither_zeros_nor_nan():
    x = rd.reservoir_input(2)
    states, heads = rd.ESNLayer(4, 2, trainable=True, seed=0)(x), [nn.Linear(4, 2) for _ in "ab"]
    for second_output in (heads[1](states), (states * 0).sqrt()):
        model = rd.ESNModel(x, [heads[0](states), second_output])
        compare_with_torch(
            lambda model=model: torch.autograd.grad(
                model.forecast(create_inputs()[0], horizon=3, no_grad=False)[0].sum(),
                list(model.parameters()),
                allow_unused=True,
            )
        )


def test_state_of_frozen_reservoir_needs_no_gradient(model, monkeypatch):
    monkeypatch.setattr("resdag.engine.system._MAX_STORED_FEATURE_BYTES", 0)
    layer = get_layer(model).requires_grad_(False)
    layer.detach_state_between_calls = False
    assert is_fused(model(*(x.detach() for x in create_inputs())))
    assert not layer.state.requires_grad


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_matches_torch(model, use_reentrant):
    def compute_gradient():
        x, u = create_inputs()
        checkpoint(forecast, model, x, u, use_reentrant=use_reentrant).sum().backward()
        return x.grad

    compare_with_torch(compute_gradient)


def test_long_run_saves_only_checkpoints():
    model, sizes = build_model(size=50), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.numel()) or x, lambda x: x
    ):
        output = model(*create_inputs(1, 60_000))
    assert is_fused(output)
    assert sum(sizes) < 60_000 * 50 / 3
