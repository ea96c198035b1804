"""Feedback routes against a plain loop over `run_step`."""

import pytest
import torch
from torch import nn

from resdag import Concatenate, ESNLayer, ESNModel, ESNTrainer, RidgeReadoutLayer, reservoir_input
from resdag.engine import Schedule, close_loop, route_feedback

pytestmark = pytest.mark.usefixtures("float64")
WIDTHS = (2, 1, 2)


@pytest.fixture
def model():
    a, b, c = map(reservoir_input, WIDTHS)
    h = ESNLayer(20, 2, 3, seed=0)(a, Concatenate()(b, c))
    outputs = [nn.Linear(20, width)(h) for width in (1, 2, 2)]
    return ESNModel([a, b, c], outputs).requires_grad_(False)


def create_inputs(step_count):
    return [torch.randn(3, step_count, width) for width in WIDTHS]


def run_loop(model, inputs, observed_count, routes):
    states, outputs, history = None, (), []
    for time in range(inputs[0].shape[1]):
        frames = [
            outputs[routes[index]] if index in routes and time >= observed_count else x[:, time]
            for index, x in enumerate(inputs)
        ]
        outputs, states = model.run_step(frames, states)
        history.append(outputs)
    return tuple(torch.stack(y, 1) for y in zip(*history, strict=True))


@pytest.mark.parametrize(
    "routes", [{0: 2}, {1: 0}, {2: 1, 0: 2}, {0: 1, 2: 1}, {0: 1, 1: 0, 2: 2}], ids=str
)
def test_routed_forecast_matches_a_loop(model, routes):
    inputs = create_inputs(12)
    expected = run_loop(model, inputs, 5, routes)
    warmup, drivers = (
        [x[:, :5] for x in inputs],
        [x[:, 5:] for i, x in enumerate(inputs) if i not in routes],
    )
    result = model.forecast(warmup, drivers, horizon=8, routes=routes)
    torch.testing.assert_close(result, tuple(y[:, 4:] for y in expected))
    system = route_feedback(model.system, routes)
    assert system.get_plan([torch.ones(1, 1, n) for n in system.input_sizes]).fallback is None
    result = model.forecast(
        [x[:, :4] for x in inputs],
        [x[:, 4:] for i, x in enumerate(inputs) if i not in routes],
        horizon=8,
        initial_feedback=[inputs[index][:, 4:5] for index in sorted(routes)],
        routes=routes,
    )
    torch.testing.assert_close(result, tuple(y[:, 4:] for y in expected))


def test_routed_outputs_start_with_the_observed_sample(model):
    inputs, routes = create_inputs(4), {0: 2, 1: 0, 2: 1}
    result = model.forecast(inputs, horizon=1, return_warmup=True, routes=routes)
    for input_index, index in routes.items():
        expected = [inputs[input_index][:, :1], run_loop(model, inputs, 4, routes)[index]]
        torch.testing.assert_close(result[index], torch.cat(expected, 1))


def test_routed_forecast_is_differentiable(model):
    first, *others = create_inputs(2)
    routes = {0: 2, 1: 0, 2: 1}
    for layer in model.reservoirs().values():
        layer.detach_state_between_calls = False
    torch.autograd.gradcheck(
        lambda x: model.forecast([x, *others], horizon=3, routes=routes, no_grad=False)[0],
        first.requires_grad_(),
    )


def test_close_loop_follows_the_routes(model):
    inputs, routes = [x.zero_() if i else x for i, x in enumerate(create_inputs(6))], {1: 0, 2: 1}
    closed = close_loop(model.system, routes)
    (outputs,), _ = closed.run([torch.zeros(3, 6, 1), inputs[0]], Schedule.from_counts(6))
    torch.testing.assert_close(outputs[..., 3:], torch.cat(run_loop(model, inputs, 1, routes), 2))


def test_two_teacher_forced_signals_continue_in_a_closed_loop():
    time = torch.arange(700.0).view(1, -1, 1)
    signals = [torch.sin(0.3 * time), torch.cos(0.47 * time)]
    h = ESNLayer(60, 1, 1, spectral_radius=0.6, feedback_scale=0.1, input_scale=0.1, seed=0)(
        *(symbols := [reservoir_input(1) for _ in signals])
    )
    model = ESNModel(symbols, [RidgeReadoutLayer(60, 1, name=name)(h) for name in "ba"])
    targets = {name: x[:, 101:601] for name, x in zip("ab", signals, strict=True)}
    ESNTrainer(model).fit([x[:, :100] for x in signals], [x[:, 100:600] for x in signals], targets)
    b, a = model.forecast([x[:, :600] for x in signals], horizon=100, routes={0: 1, 1: 0})
    torch.testing.assert_close([a, b], [x[:, 600:] for x in signals], atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        ({}, "one or more input indices below 3"),
        ({3: 0}, "input indices below 3"),
        ({-1: 0}, "input indices below 3"),
        ({0: 0}, r"output 0 to input 0, so it must have 2 features, got \(1,\)"),
        ({0: 3}, "got no output"),
    ],
)
def test_invalid_routes_raise(model, routes, message):
    inputs = create_inputs(4)
    with pytest.raises(ValueError, match=message):
        model.forecast(inputs, inputs[1:], horizon=3, routes=routes)
