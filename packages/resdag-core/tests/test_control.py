"""Predictive control, compared with the closed-form optimum of a linear plant."""

import numpy as np
import pytest
import torch
from scipy.optimize import lsq_linear

import resdag as rd
from resdag.control import PredictiveController

A, B = np.array([[0.9, 0.3], [-0.2, 0.8]]), np.array([[0.1, 0.0], [0.5, -0.3]])
HISTORY = np.zeros((3, 2)), np.full((3, 2), 0.1)


def build_linear_model(control_unit=1.0, dtype=torch.float64):
    """Return the exact plant, with one driver for each control, and a reservoir that it ignores."""
    inputs = [rd.reservoir_input(size, dtype) for size in (2, 1, 1)]
    features = rd.Concatenate()(*inputs, rd.ESNLayer(4, 2, seed=0, dtype=dtype)(inputs[0]))
    readout = rd.RidgeReadoutLayer(8, 2, bias=False, trainable=True, dtype=dtype)
    readout.weight.data = torch.tensor(np.c_[A, B / control_unit, np.zeros((2, 4))], dtype=dtype)
    return rd.ESNModel(inputs, readout(features))


@pytest.fixture(scope="module")
def model():
    return build_linear_model()


def solve_exactly(state, last_control, path, bound):
    """Minimize the cost with the tracking weights (1, 4) and the penalties 0.01 and 0.25."""
    horizon, power = len(path), np.linalg.matrix_power
    response = np.block(
        [[power(A, max(0, t - s)) @ B * (s <= t) for s in range(horizon)] for t in range(horizon)]
    )
    errors = (path - [power(A, t + 1) @ state for t in range(horizon)]).ravel()
    weights, identity = np.tile([1, 2], horizon), np.eye(2 * horizon)
    matrix = np.r_[
        weights[:, None] * response, 0.1 * identity, 0.5 * (identity - np.eye(2 * horizon, k=-2))
    ]
    target = np.r_[
        weights * errors, np.zeros(2 * horizon), 0.5 * last_control, np.zeros(2 * horizon - 2)
    ]
    solution = lsq_linear(matrix, target, (-bound, bound), "bvls")
    return solution.x.reshape(horizon, 2), 2 * solution.cost


@pytest.mark.parametrize(
    ("horizon", "bound", "unit"),
    [(6, np.inf, 1), (6, 0.4, 1), (6, np.inf, 1e4), (6, 0.4, 1e-4), (1, 0.4, 1), (51, 0.4, 1)],
)
def test_each_plan_is_the_constrained_optimum(horizon, bound, unit):
    controller = PredictiveController(
        build_linear_model(unit),
        horizon=horizon,
        bounds=(-bound * unit, bound * unit),
        tracking_weight=[1, 4],
        control_penalty=0.01 / unit**2,
        rate_penalty=0.25 / unit**2,
        tolerance=1e-7,
        max_iterations=200,
    )
    controller.warmup(HISTORY[0], HISTORY[1] * unit)
    state, control, options = np.array([1.0, -1.0]), HISTORY[1][-1], {}
    for step in range(4):
        path = np.sin(0.5 * (step + np.arange(horizon)))[:, None] * [1, 0.5]
        expected, expected_cost = solve_exactly(state, control, path, bound)
        control = controller.compute_control(state, reference=path, **options).numpy() / unit
        np.testing.assert_allclose(control, expected[0], atol=3e-3)
        assert controller.plan.cost == pytest.approx(expected_cost, rel=1e-4)
        np.testing.assert_allclose(controller.plan.forecast[0], A @ state + B @ control, atol=1e-9)
        control = 0.9 * control  # a weak actuator
        state, options = A @ state + B @ control, {"applied_control": control * unit}


def test_cost_function_equals_reference_and_warm_start_saves_evaluations(model):
    plans = []
    for options in ({"reference": 0.3}, {"cost": lambda x, _: (x - 0.3).square().sum()}):
        controller = PredictiveController(model, horizon=5, control_penalty=0.1, **options)
        controller.warmup(*HISTORY)
        state, counts = np.ones(2), []
        with torch.inference_mode():
            for _ in range(8):
                state = A @ state + B @ controller.compute_control(state).numpy()
                counts.append(controller.plan.evaluation_count)
        assert max(counts[4:]) < counts[0] / 2
        plans.append(controller.plan)
    torch.testing.assert_close(*plans)


def test_forecast_continues_from_applied_history():
    model = rd.models.classic_esn(8, 1, input_size=1, seed=0, dtype=torch.float64)
    x, u = torch.randn(2, 1, 30, 1, dtype=torch.float64)
    rd.ESNTrainer(model).fit(None, (x, u), x.roll(1, 1) + u)
    states = model.get_reservoir_states()
    controller = PredictiveController(model, horizon=3, reference=[0, 1, 2], bounds=(-1, 1))
    controller.warmup(x[:, :28], u[:, :28])
    controller.compute_control(x[0, 28])
    controller.compute_control(x[0, 29].item(), applied_control=u[0, 28])
    torch.testing.assert_close(model.get_reservoir_states(), states)
    drivers = torch.cat([u[:, :29], controller.plan.controls[None]], 1)
    expected = model.forecast((x, drivers[:, :30]), drivers[:, 30:], horizon=3)
    torch.testing.assert_close(controller.plan.forecast, expected[0])


def test_rounding_to_float32_respects_bounds():
    model = build_linear_model(dtype=torch.float32)
    controller = PredictiveController(model, horizon=3, reference=[0, 50], bounds=(-0.1, 0.1))
    controller.warmup(*HISTORY)
    control = controller.compute_control([0, 0])
    assert control.dtype == torch.float32
    assert 0.1 - 1e-7 < control.double().abs().min() <= control.double().abs().max() <= 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (1, -1)}, "lower <= upper"),
        ({"bounds": ([0, 0, 0], 1)}, r"shape \(2,\), got \(3,\)"),
        ({"rate_penalty": -1}, "non-negative"),
        ({"reference": [1, 2, 3]}, r"\(2,\) or \(3, 2\)"),
        ({"reference": [1, np.nan]}, r"finite, got nan at index \(1,\)"),
        ({}, "a reference or a cost"),
        ({"cost": lambda x, _: x.sum().item()}, "differentiable"),
        ({"cost": lambda x, _: x.sum() / 0}, "must be finite"),
    ],
)
def test_invalid_argument_raises(model, options, message):
    with pytest.raises(ValueError, match=message):  # noqa: PT012
        controller = PredictiveController(model, horizon=3, **options)
        controller.warmup(*HISTORY)
        controller.compute_control([0, 0])


def test_invalid_model_or_history_raises(model):
    for options, message in (({}, "one driver"), ({"input_size": 1}, "must be fitted")):
        with pytest.raises(ValueError, match=message):
            PredictiveController(rd.models.classic_esn(4, 2, **options), horizon=3)
    controller = PredictiveController(model, horizon=3, reference=0)
    with pytest.raises(RuntimeError, match="Call warmup"):
        controller.compute_control([0, 0])
    with pytest.raises(ValueError, match=r"controls must have shape \(3, 2\), got \(2, 2\)"):
        controller.warmup(HISTORY[0], HISTORY[1][:2])
