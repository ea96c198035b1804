"""Receding-horizon control: optimize a sequence of controls, apply the first, and repeat."""

import copy
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from resdag._checks import validate_integer, validate_positive
from resdag._memory import require_memory
from resdag.control.solver import Array, WarmStartSolver
from resdag.core import ESNModel
from resdag.engine import Schedule, States, Tensors

type Values = Tensor | ArrayLike
type CostFunction = Callable[[Tensor, Tensor], Tensor]


class ControlPlan(NamedTuple):
    """The solution of one control step, in float64.

    Attributes:
        controls: The `(horizon, controls)` sequence, whose first row was returned.
        forecast: The `(horizon, features)` observations that the model expects to follow them.
        cost: Their cost, with the penalties.
        evaluation_count: The number of forecasts and gradients that the optimizer computed.
    """

    controls: Tensor
    forecast: Tensor
    cost: float
    evaluation_count: int


class PredictiveController:
    """Chooses the controls of a plant that minimize a cost of the model's forecast.

    The model must map `(observation[t], control[t])` to `observation[t + 1]`. Its drivers, joined in
    order, are the control vector. Each step minimizes, with SciPy's quasi-Newton methods and from
    the previous solution, the sum over the horizon of

        tracking_weight * (forecast - reference)**2 + control_penalty * control**2
            + rate_penalty * (control - previous control)**2

    plus `cost(forecast, controls)`. Each weight is a scalar or has one value per channel.

    Args:
        model: A fitted model with at least one driver. The controller uses a float64 copy on the
            CPU, so later changes to `model` do not affect it.
        horizon: The number of steps to plan.
        reference: The observation to hold, or a `(horizon, features)` path that starts one step
            ahead. `compute_control` can override it.
        cost: Maps the `(horizon, features)` forecast and the `(horizon, controls)` controls, both
            float64 tensors, to a differentiable scalar.
        bounds: The `(lower, upper)` limits of the controls. They may be infinite. Keep them within
            the range of the training data.
        tracking_weight: The weight of the squared distance from the reference.
        control_penalty: The weight of the squared controls.
        rate_penalty: The weight of their squared changes, the first from the last applied control.
        max_iterations: The largest number of iterations in one step.
        tolerance: Stop at an iteration that lowers the cost by less than this fraction.

    Attributes:
        plan: The `ControlPlan` of the last step, or None before the first.

    Raises:
        ValueError: If the model has no driver, is not fitted or cannot forecast, or an argument has
            the wrong shape or is out of range.

    Example:
        >>> u = torch.rand(1, 300, 1) * 2 - 1
        >>> x = u.roll(1, 1)  # a plant that follows its control
        >>> model = resdag.models.classic_esn(20, 1, input_size=1, seed=0)
        >>> resdag.ESNTrainer(model).fit(None, (x, u), u)
        >>> controller = resdag.control.PredictiveController(
        ...     model, horizon=5, reference=0.8, bounds=(-0.5, 0.5)
        ... )
        >>> controller.warmup(x[0], u[0])
        >>> controller.compute_control(u[0, -1])
        tensor([0.5000])
    """

    def __init__(
        self,
        model: ESNModel,
        *,
        horizon: int,
        reference: Values | None = None,
        cost: CostFunction | None = None,
        bounds: tuple[Values, Values] = (-math.inf, math.inf),
        tracking_weight: Values = 1.0,
        control_penalty: Values = 0.0,
        rate_penalty: Values = 0.0,
        max_iterations: int = 50,
        tolerance: float = 1e-3,
    ) -> None:
        _check_model(model)
        self._like = model.create_zero_inputs()[0]
        self._feature_count, *self._driver_sizes = model.input_widths
        self._horizon, control_count = validate_integer("horizon", horizon), sum(self._driver_sizes)
        require_memory(f"A horizon of {horizon:,} steps", 400 * horizon * sum(model.input_widths))
        self._reference = None if reference is None else self._read_reference(reference)
        if not (cost is None or callable(cost)):
            raise TypeError(f"cost must be a function or None, got {type(cost).__name__}")
        self._cost = cost
        self._lower, self._upper = _read_bounds(bounds, control_count)
        self._tracking_weight = _read_weight(
            "tracking_weight", tracking_weight, self._feature_count
        )
        self._control_penalty = _read_weight("control_penalty", control_penalty, control_count)
        self._rate_penalty = _read_weight("rate_penalty", rate_penalty, control_count)
        self._solver = WarmStartSolver(
            np.tile(self._lower, self._horizon),
            np.tile(self._upper, self._horizon),
            validate_integer("max_iterations", max_iterations),
            validate_positive("tolerance", tolerance, allow_zero=True),
        )
        with torch.inference_mode(False):
            private_model = copy.deepcopy(model).to("cpu", torch.float64).eval()
            self._plan = private_model.requires_grad_(False).system.get_plan(
                private_model.create_zero_inputs()
            )
        self._schedule = Schedule.from_counts(1, self._horizon - 1)
        self._states: States | None = None
        self._last_control: Array | None = None
        self._last_observation: Array | None = None  # the states have not consumed it yet
        self.plan: ControlPlan | None = None

    @torch.inference_mode(False)
    def warmup(self, observations: Values, controls: Values) -> None:
        """Start again from a history of the plant, which initializes the reservoir states.

        Args:
            observations: The `(time, features)` observations before the current one.
            controls: The `(time, controls)` controls. Row `t` was applied after observation `t`.

        Raises:
            ValueError: If a shape is wrong or a value is not finite.
        """
        observations = _read_rows("observations", observations, self._feature_count)
        controls = _read_rows("controls", controls, len(self._lower), len(observations))
        self._states = self._advance(None, observations, controls)
        self._last_control, self._last_observation, self.plan = controls[-1], None, None
        self._solver.reset()

    @torch.inference_mode(False)
    def compute_control(
        self,
        observation: Values,
        *,
        reference: Values | None = None,
        applied_control: Values | None = None,
    ) -> Tensor:
        """Return the control to apply now. Call this once for each time step of the plant.

        Args:
            observation: The current observation, of shape `(features,)`.
            reference: The reference for this step only.
            applied_control: The control that the plant received after the previous observation,
                if it is not the one that was returned.

        Returns:
            A `(controls,)` tensor within the bounds, with the model's dtype and device.

        Raises:
            ValueError: If a shape is wrong, a value is not finite, there is neither a reference nor
                a cost, or the cost of the initial plan is not finite. The controller is unchanged.
            RuntimeError: If `warmup` has not been called.
        """
        if self._last_control is None:
            raise RuntimeError("Call warmup with a history of the plant before compute_control")
        (observation,) = _read_rows("observation", observation, self._feature_count, 1)
        reference = self._reference if reference is None else self._read_reference(reference)
        if reference is None and self._cost is None:
            raise ValueError("The controller needs a reference or a cost, got neither")
        states, last_control = self._states, self._last_control
        if applied_control is not None:
            if self._last_observation is None:
                raise ValueError(
                    "applied_control must be None after warmup, which took the last one"
                )
            (last_control,) = _read_rows("applied_control", applied_control, len(self._lower), 1)
        if self._last_observation is not None:
            states = self._advance(states, self._last_observation[None], last_control[None])
        plan = self._optimize(states, observation, reference, last_control)
        control = self._round_into_bounds(plan.controls[0])
        self._states, self._last_observation, self.plan = states, observation, plan
        self._last_control = np.array(control.tolist())
        return control

    def _read_reference(self, reference: Values) -> Array:
        array = _read_array("reference", reference)
        is_path = array.shape == (self._horizon,) and self._feature_count == 1
        shapes = (), (self._feature_count,), (self._horizon, self._feature_count)
        if not is_path and array.shape not in shapes:
            raise ValueError(
                f"reference must have shape {shapes[1]} or {shapes[2]}, got {array.shape}"
            )
        return array[:, None] if is_path else array

    def _split_inputs(self, observations: Tensor, controls: Tensor) -> Tensors:
        is_single = len(self._driver_sizes) == 1
        return [observations, *([controls] if is_single else controls.split(self._driver_sizes, 2))]

    def _advance(self, states: States | None, observations: Array, controls: Array) -> States:
        inputs = self._split_inputs(*(torch.from_numpy(x[None]) for x in (observations, controls)))
        schedule = Schedule.from_counts(len(controls), keep_from=len(controls))
        return self._plan.run(inputs, schedule, states)[1]

    def _round_into_bounds(self, control: Tensor) -> Tensor:
        """Convert to the model's dtype, in which the nearest value to a bound may exceed it."""
        rounded = control.to(self._like.dtype, copy=True)
        values = np.array(rounded.tolist())
        if (is_outside := (values > self._upper) | (values < self._lower)).any():
            inside = rounded.nextafter(
                torch.from_numpy(np.where(values > self._upper, -np.inf, np.inf)).to(rounded)
            )
            rounded = inside.where(
                torch.from_numpy(is_outside & (self._lower < self._upper)), rounded
            )
        return rounded.to(self._like.device)

    @torch.enable_grad()
    def _evaluate(
        self,
        states: States | None,
        feedback: Tensor,
        reference: Array | None,
        last_control: Array,
        controls: Array,
    ) -> tuple[float, Array, Tensor]:
        """Return the cost of `controls`, its gradient, and the forecast."""
        leaf = torch.from_numpy(controls[None]).requires_grad_()
        forecast = self._plan.run(self._split_inputs(feedback, leaf), self._schedule, states)[0][0]
        changes = controls - np.concatenate([last_control[None], controls[:-1]])
        weighted_controls, weighted_changes = (
            self._control_penalty * controls,
            self._rate_penalty * changes,
        )
        cost = np.vdot(weighted_controls, controls) + np.vdot(weighted_changes, changes)
        gradient = 2 * (weighted_controls + weighted_changes)
        gradient[:-1] -= 2 * weighted_changes[1:]
        results, cotangents = [], []
        if reference is not None:
            errors = forecast.detach().numpy() - reference
            cost += np.vdot(weighted_errors := self._tracking_weight * errors, errors)
            results.append(forecast)
            cotangents.append(torch.from_numpy(2 * weighted_errors))
        if self._cost is not None:
            results.append(term := _check_cost(self._cost(forecast[0], leaf[0])))
            cotangents.append(torch.ones_like(term))
            cost += term.item()
        gradient += torch.autograd.grad(results, leaf, cotangents)[0].numpy()[0]
        return float(cost), gradient, forecast.detach()[0]

    def _optimize(
        self,
        states: States | None,
        observation: Array,
        reference: Array | None,
        last_control: Array,
    ) -> ControlPlan:
        feedback, shape = (
            torch.from_numpy(observation[None, None]),
            (self._horizon, len(self._lower)),
        )
        previous = last_control[None] if self.plan is None else self.plan.controls.numpy()
        start = previous[np.arange(1, self._horizon + 1).clip(max=len(previous) - 1)]
        forecasts: dict[bytes, Tensor] = {}

        def compute_objective(point: Array) -> tuple[float, Array]:
            cost, gradient, forecasts[point.tobytes()] = self._evaluate(
                states, feedback, reference, last_control, point.reshape(shape)
            )
            return cost, gradient.ravel()

        with np.errstate(over="ignore", invalid="ignore"):
            evaluations = self._solver.solve(compute_objective, start.ravel())
        if not evaluations:
            raise ValueError(
                "The cost of the initial plan and its gradient must be finite, got NaN or infinity. "
                f"If the forecast diverges, use a horizon below {self._horizon}"
            )
        point, cost, _ = min(evaluations, key=lambda x: x.cost)
        controls = torch.from_numpy(point.reshape(shape))
        return ControlPlan(controls, forecasts[point.tobytes()], cost, len(forecasts))


def _check_model(model: ESNModel) -> None:
    if not isinstance(model, ESNModel):
        raise TypeError(f"model must be an ESNModel, got {type(model).__name__}")
    if len(model.input_widths) < 2:
        raise ValueError("model must have at least one driver, which is the control, got none")
    model.check_closed_loop()
    for name, readout in model.readouts().items():
        if not (readout.is_fitted or readout.trainable):
            raise ValueError(f"model must be fitted, but its readout {name!r} is not")


def _check_cost(cost: object) -> Tensor:
    if not isinstance(cost, Tensor) or cost.numel() != 1 or not cost.requires_grad:
        raise ValueError(
            f"cost must return a scalar tensor that is differentiable in its arguments, got {cost!r}"
        )
    return cost


def _read_array(name: str, values: Values, allow_infinity: bool = False) -> Array:
    array = np.array(values.tolist() if isinstance(values, Tensor) else values, np.float64)
    is_invalid = np.isnan(array) if allow_infinity else ~np.isfinite(array)
    if is_invalid.any():
        index = tuple(np.argwhere(is_invalid)[0].tolist())
        requirement = "not NaN" if allow_infinity else "finite"
        raise ValueError(
            f"{name} must be {requirement}, got {array[is_invalid][0]} at index {index}"
        )
    return array


def _read_rows(name: str, values: Values, width: int, row_count: int | None = None) -> Array:
    """Read `(time, width)` values. Leading axes of size 1, and a width of 1, are optional."""
    array = _read_array(name, values)
    shape = (*array.shape, 1) if array.ndim < 2 and width == 1 else array.shape
    if (
        shape[-1:] == (width,)
        and array.size
        and math.prod(shape[:-2]) == 1
        and row_count in (None, array.size // width)
    ):
        return array.reshape(-1, width)
    expected = f"({width},)" if row_count == 1 else f"({row_count or 'time'}, {width})"
    raise ValueError(f"{name} must have shape {expected}, got {array.shape}")


def _read_channels(name: str, values: Values, width: int, allow_infinity: bool = False) -> Array:
    if (array := _read_array(name, values, allow_infinity)).shape not in ((), (width,)):
        raise ValueError(f"{name} must be a scalar or have shape ({width},), got {array.shape}")
    return np.full(width, array)


def _read_weight(name: str, values: Values, width: int) -> Array:
    if ((weights := _read_channels(name, values, width)) < 0).any():
        raise ValueError(f"{name} must be non-negative, got {values!r}")
    return weights


def _read_bounds(bounds: tuple[Values, Values], width: int) -> tuple[Array, Array]:
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(f"bounds must be a pair (lower, upper), got {bounds!r}")
    lower, upper = (_read_channels("Each of bounds", x, width, allow_infinity=True) for x in bounds)
    if ((lower > upper) | (lower == np.inf) | (upper == -np.inf)).any():
        raise ValueError(f"bounds must enclose a finite value, with lower <= upper, got {bounds}")
    return lower, upper
