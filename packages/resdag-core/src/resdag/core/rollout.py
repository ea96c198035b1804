"""The timing of forecasts: which input each step reads, and which sample each output estimates."""

import math
import warnings
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from resdag._checks import (
    check_dtype_and_device,
    check_finite,
    check_inputs,
    check_sequence,
    convert_to_tuple,
    find_non_finite,
    get_input_name,
    validate_integer,
)
from resdag._memory import require_memory
from resdag.engine import Graph, Plan, Result, Schedule, States, Tensors
from resdag.layers import ReadoutLayer

type Rollout = tuple[list[Tensor], Schedule]

_MAX_UNCHECKED_ROW_COUNT = 1000  # keeps short calls fast; the fused executor checks every call
_TENSOR_OVERHEAD_BYTES = 600


def require_output_memory(
    name: str, graph: Graph, feedback: Tensor, step_count: int, copy_count: int = 1
) -> None:
    """Raise `MemoryError` unless `copy_count` copies of `step_count` steps of outputs fit."""
    row_count = (batch_size := feedback.shape[0]) * step_count
    # The symbolic sizes of `torch.export` are not `int`, and a comparison would constrain them.
    if type(row_count) is int and row_count > _MAX_UNCHECKED_ROW_COUNT and feedback.is_cpu:
        width = sum(math.prod((graph.nodes[index].shape or ())[2:]) for index in graph.outputs)
        require_memory(
            f"{name} of {step_count:,} steps at batch size {batch_size:,}",
            copy_count * row_count * width * feedback.itemsize + 2 * step_count,  # and the schedule
        )


def prepare_forecast(
    widths: Sequence[int],
    warmup_inputs: Tensor | Tensors,
    forecast_inputs: Tensor | Tensors | None,
    horizon: int,
    initial_feedback: Tensor | None,
    return_warmup: bool,
    graph: Graph | None = None,
) -> Rollout:
    """Validate and join the inputs. The last observed step gives index 0; `horizon - 1` follow.

    With `graph`, also check that its outputs fit in memory.
    """
    horizon = validate_integer("horizon", horizon)
    warmup, future_drivers = convert_to_tuple(warmup_inputs), convert_to_tuple(forecast_inputs)
    check_inputs("warmup_inputs", warmup, widths)
    for index, x in enumerate(warmup):
        check_finite(f"warmup_inputs: {get_input_name(index)}", x)
    feedback, *drivers = warmup
    batch_size, warmup_steps, _ = feedback.shape
    if initial_feedback is not None:
        expected_shape = (batch_size, 1, widths[0])
        if (shape := check_sequence("initial_feedback", initial_feedback)) != expected_shape:
            raise ValueError(
                f"initial_feedback must have shape {expected_shape}, got {tuple(shape)}"
            )
        check_dtype_and_device("initial_feedback", initial_feedback, feedback)
        check_finite("initial_feedback", initial_feedback)
        feedback = torch.cat([feedback, initial_feedback], 1)
    observed_count = feedback.shape[1]
    if graph and return_warmup:
        require_output_memory("A warmup and horizon", graph, feedback, warmup_steps + horizon, 2)
    elif graph and batch_size * horizon > _MAX_UNCHECKED_ROW_COUNT:
        require_output_memory("A horizon", graph, feedback, horizon)
    required_steps = observed_count + horizon - 1 - warmup_steps
    if len(future_drivers) != len(drivers):
        raise ValueError(
            f"forecast_inputs must contain the model's {len(drivers)} driver(s), without the "
            f"feedback, got {len(future_drivers)} input(s)"
        )
    for index, future_driver in enumerate(future_drivers):
        name = f"forecast_inputs: {get_input_name(index + 1)}"
        shape = check_sequence(name, future_driver, widths[index + 1])
        if shape[0] != batch_size or shape[1] < required_steps:
            raise ValueError(
                f"{name} must have batch size {batch_size} and at least {required_steps} steps "
                f"for a horizon of {horizon}, got shape {tuple(shape)}"
            )
        check_dtype_and_device(name, future_driver, drivers[index])
        check_finite(name, future_driver := future_driver[:, :required_steps])
        drivers[index] = torch.cat([drivers[index], future_driver], 1)
    schedule = Schedule.from_counts(
        observed_count, horizon - 1, 0 if return_warmup else observed_count - 1
    )
    return [feedback, *drivers], schedule


def prepend_first_sample(outputs: list[Tensor], feedback: Tensor) -> list[Tensor]:
    """Prepend a value for sample 0, which no step estimates."""
    first_sources = [feedback, *outputs[1:]]
    return [
        torch.cat([first[:, :1], y], 1) for first, y in zip(first_sources, outputs, strict=True)
    ]


def prepare_windowed_forecast(
    graph: Graph, inputs: list[Tensor], predict_len: int, teacher_len: int, warmup_len: int
) -> Rollout:
    """Validate the inputs, and schedule every step. Step `t` estimates sample `t + 1`."""
    predict_len = validate_integer("predict_len", predict_len)
    teacher_len = validate_integer("teacher_len", teacher_len)
    warmup_len = validate_integer("warmup_len", warmup_len)
    check_inputs("windowed_forecast", inputs, graph.input_widths)
    if (step_count := inputs[0].shape[1]) <= warmup_len:
        raise ValueError(
            f"series must be longer than warmup_len={warmup_len}, got {step_count} steps"
        )
    require_output_memory("A windowed forecast", graph, inputs[0], step_count, 4)
    require_memory(f"A windowed forecast of {step_count:,} steps", 20 * step_count)
    steps_since_warmup = np.arange(step_count) - warmup_len
    predict_len = min(predict_len, step_count)  # NumPy integers have 64 bits
    period = predict_len + min(teacher_len, step_count)
    is_observed = (steps_since_warmup < 0) | (steps_since_warmup % period >= predict_len)
    is_in_gap = torch.tensor(~is_observed, device=inputs[0].device)[:, None]
    check_finite("series, where it is observed,", inputs[0].masked_fill(is_in_gap, 0))
    for index, driver in enumerate(inputs[1:], 1):
        check_finite(get_input_name(index), driver)
    return inputs, Schedule(is_observed)


def run_closed_loop(
    plan: Plan, inputs: Tensors, schedule: Schedule, states: States | None
) -> Result:
    if plan.fallback is not None:  # torch keeps one tensor for each step, and then joins them
        feedback, step_count = inputs[0], len(schedule.is_observed) - schedule.keep_from
        frame_bytes = feedback.shape[0] * feedback.shape[2] * feedback.itemsize * feedback.is_cpu
        require_memory(
            f"A horizon of {step_count:,} steps on plain torch",
            step_count * (2 * frame_bytes + _TENSOR_OVERHEAD_BYTES),
        )
    # A horizon of 1 has no free step, but a chain of such calls is still a closed loop.
    plan.require_single_steps(inputs, len(schedule.is_observed))
    return plan.run(inputs, schedule, states)


def warn_if_unfitted(modules: Iterable[nn.Module]) -> None:
    for layer in modules:
        if isinstance(layer, ReadoutLayer) and not (layer.is_fitted or layer.trainable):
            message = f"Readout {layer.name or ''!r} is not fitted, so its output is random"
            warnings.warn(f"{message}. Fit it with ESNTrainer.", UserWarning, stacklevel=4)


def warn_if_diverged(outputs: list[Tensor], first_step: int = 0) -> None:
    if positions := list(filter(None, map(find_non_finite, outputs))):
        batch_index, step, _ = min(positions, key=lambda position: position[1])
        warnings.warn(
            f"The forecast diverged: it is non-finite (NaN or infinity) from step "
            f"{first_step + step} (batch member {batch_index}). Try a larger alpha or a smaller "
            "spectral radius.",
            RuntimeWarning,
            stacklevel=3,
        )
