"""`run_step`, the transforms of a `System`, and the typed reasons for a fallback."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.func import jacfwd, jacrev, vmap

import resdag
from resdag import ESNLayer, ESNModel, models, plugins, reservoir_input
from resdag.engine import (
    FallbackCause,
    Schedule,
    _torch,
    build_tangent,
    close_loop,
    flatten_states,
    torch_only,
)
from resdag.layers import BaseReservoirLayer, cells

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:.*not fitted")]


def build_cell_model(name):
    options = {"reservoir_size": 6} if "seed" in plugins.parameters_of(cells.BY_NAME[name]) else {}
    x, u = reservoir_input(2), reservoir_input(1)
    h = BaseReservoirLayer(name, feedback_size=2, input_size=1, **options)(x, u)
    return ESNModel([x, u], nn.Linear(h.shape[-1], 2).requires_grad_(False)(h).tanh())


def differentiate_numerically(function, x, offset=1e-6):
    steps = offset * torch.eye(x.numel()).view(-1, *x.shape)
    columns = [(function(x + step) - function(x - step)) / (2 * offset) for step in steps]
    return torch.stack(columns, -1).unflatten(-1, x.shape)


class StepModule(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs, states):
        return self.model.run_step(inputs, states)


@pytest.mark.parametrize("name", cells.BY_NAME)
def test_run_step_agrees_with_a_call_and_is_pure(name):
    model, x, u = build_cell_model(name), torch.randn(3, 5, 2), torch.randn(3, 5, 1)
    expected, expected_states = model(x, u), model.get_reservoir_states()
    states = None
    for time in range(5):
        output, states = model.run_step((x[:, time], u[:, time]), states)
        torch.testing.assert_close(output, expected[:, time])
    torch.testing.assert_close(states, expected_states)
    model.run_step((x[:, 0], u[:, 0]), states)
    torch.testing.assert_close(model.get_reservoir_states(), expected_states, atol=0, rtol=0)


@pytest.mark.parametrize("name", cells.BY_NAME)
def test_run_step_works_under_torch_transforms(name):
    model, inputs = build_cell_model(name), (torch.randn(3, 2), torch.randn(3, 1))
    ((key, state),) = model.run_step(inputs)[1].items()

    def run_flat(flat):
        x, u, state = flat.split([2, 1, flat.shape[1] - 3], 1)
        output, states = model.run_step((x, u), {key: state})
        return torch.cat([output, states[key]], 1)

    flat = torch.cat([*inputs, state], 1)
    expected = differentiate_numerically(run_flat, flat[:1])
    for transform in (jacrev, jacfwd):
        torch.testing.assert_close(transform(run_flat)(flat[:1]), expected, atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(vmap(run_flat)(flat[:, None])[:, 0], run_flat(flat))
    exported = torch.export.export(StepModule(model), (inputs, {key: state})).module()
    arguments = (inputs[0] + 1, inputs[1] - 1), {key: state / 2}
    torch.testing.assert_close(exported(*arguments), model.run_step(*arguments))
    assert model.explain().startswith("fused")


@pytest.mark.parametrize(
    ("inputs", "states", "error", "message"),
    [
        (torch.ones(2, 1, 3), None, ValueError, r"\(batch, features\) tensor, got \(2, 1, 3\)"),
        (torch.ones(2, 4), None, ValueError, "must have 3 features, got 4"),
        (torch.ones(2, 3), {"ESNLayer_1": torch.ones(1, 8)}, ValueError, "batch size 1"),
        (torch.ones(2, 3), {"ESNLayer_1": torch.ones(2, 7)}, ValueError, r"\(batch, 8\)"),
        (torch.ones(2, 3), {"other": torch.ones(2, 8)}, KeyError, "other"),
    ],
)
def test_run_step_rejects_invalid_arguments(inputs, states, error, message):
    states = states and {name: state.double() for name, state in states.items()}
    with pytest.raises(error, match=message):
        models.classic_esn(8, 3).run_step(inputs.double(), states)


def test_run_step_rejects_a_layer_that_reads_other_steps():
    x = reservoir_input(2)
    model = ESNModel(x, nn.GRU(2, 2, batch_first=True)(x)[0])
    with pytest.raises(ValueError, match="reads other time steps"):
        model.run_step(torch.ones(1, 2))


@pytest.fixture(params=["deep", "parallel"])
def warmed_model(request):
    """A model with a driver, and with several states or several rows for each batch member."""
    if request.param == "deep":
        model = models.deep_esn([7, 5], 4, input_size=1)
    else:
        model = models.parallel_esn(6, 4, 2, 1, input_size=1)
    model.warmup(torch.randn(2, 5, 4), torch.randn(2, 5, 1))
    return model


def test_close_loop_equals_a_forecast(warmed_model):
    x, u = torch.randn(2, 1, 4), torch.randn(2, 9, 1)
    state = flatten_states([x, *warmed_model.get_reservoir_states().values()], 2)
    inputs = [torch.zeros(2, 9, 1), u]
    plan = close_loop(warmed_model.system).get_plan(inputs)
    (outputs,), _ = plan.run(inputs, Schedule.from_counts(9), [state])
    assert plan.fallback is None
    expected = warmed_model.forecast((x, u[:, :1]), u[:, 1:], horizon=9, reset=False)
    torch.testing.assert_close(outputs, expected)


@pytest.mark.parametrize("is_closed", [False, True])
@torch.no_grad()
def test_build_tangent_equals_finite_differences(warmed_model, is_closed):
    system, states = warmed_model.system, list(warmed_model.get_reservoir_states().values())
    if is_closed:
        system, states = close_loop(system), [flatten_states([torch.randn(2, 4), *states], 2)]
    inputs, schedule = [torch.randn(2, 6, n) for n in system.input_sizes], Schedule.from_counts(6)
    directions = [[torch.randn_like(state) for state in states] for _ in range(3)]

    def run_displaced(direction, offset):
        displaced = [state + offset * part for state, part in zip(states, direction, strict=True)]
        return flatten_states(system.run(inputs, schedule, displaced)[1], 2)

    expected = [(run_displaced(v, 1e-6) - run_displaced(v, -1e-6)) / 2e-6 for v in directions]
    start = flatten_states([*states, *(part for v in directions for part in v)], 2)
    plan = build_tangent(system, 3).get_plan(inputs)
    outputs, (final,) = plan.run(inputs, schedule, [start])
    # The derivative of the patches' indexing accumulates, which has no fused form.
    assert plan.fallback is None or hasattr(warmed_model, "SplitPatches_1")
    torch.testing.assert_close(outputs, system.run(inputs, schedule, states)[0])
    torch.testing.assert_close(final, torch.cat([run_displaced(states, 0), *expected], 1))


def test_each_fallback_has_a_typed_cause():
    def get_cause(layer, dtype=torch.float64):
        model = ESNModel(x := reservoir_input(2, dtype), layer(x))
        fallback = model.system.get_plan([torch.ones(1, 4, 2, dtype=dtype)]).fallback
        return fallback and fallback.cause

    hooked_layer = ESNLayer(4, 2)
    hooked_layer.register_forward_hook(lambda *_: None)
    assert get_cause(ESNLayer(4, 2)) is None
    assert get_cause(hooked_layer) is FallbackCause.HOOK
    assert get_cause(nn.Linear(2, 2)) is None
    with torch.autograd.set_detect_anomaly(True):
        assert get_cause(nn.Linear(2, 2)) is FallbackCause.GRADIENT
    assert get_cause(nn.Tanh(), torch.float16) is FallbackCause.UNSUPPORTED_INPUT
    assert get_cause(ESNLayer(4, 2, activation=torch.i0)) is FallbackCause.UNSUPPORTED_OPERATION
    assert get_cause(nn.Softmax(1)) is FallbackCause.TIME_DEPENDENCE
    with torch_only():
        assert get_cause(nn.Tanh()) is FallbackCause.TORCH_ONLY


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MISSING_NAMES", ["torch:_lazy_clone"]),
        ("is_copy_on_write", lambda _: True),
        ("mark_copy_on_write", None),
        ("is_mutating", lambda _: False),
    ],
)
def test_a_changed_private_torch_name_selects_the_reference(name, value, monkeypatch, request):
    x = torch.randn(1, 5, 3)
    expected = models.classic_esn(8, 3, seed=0).ESNLayer_1(x)
    request.addfinalizer(_torch.run_self_test.cache_clear)
    _torch.run_self_test.cache_clear()
    monkeypatch.setattr(_torch, name, value)
    model = models.classic_esn(8, 3, seed=0)
    with pytest.warns(RuntimeWarning, match="incompatible"):
        assert model.system.get_plan([x]).fallback.cause is FallbackCause.TORCH_INTERNALS
    torch.testing.assert_close(model.ESNLayer_1(x), expected)


def test_private_torch_names_are_in_one_module():
    pattern = re.compile(
        r"\b(?<!\.)(torch|Tensor|nn|forward_ad)(\.\w+)*\._[A-Za-z]|\._(values|indices|nnz)\("
    )
    sources = [path for root in resdag.__path__ for path in Path(root).rglob("*.py")]
    assert {path.name for path in sources if pattern.search(path.read_text("utf-8"))} == {
        "_torch.py"
    }
