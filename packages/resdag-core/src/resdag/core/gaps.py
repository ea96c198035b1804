"""Imputation: a model reads its own estimates in place of missing samples."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from resdag.engine import Plan, Result, Schedule, States, System, Tensors


def run_with_gaps(
    plan: Plan,
    inputs: Tensors,
    is_missing: NDArray[np.bool_],
    states: States | None = None,
) -> Result:
    """Run `plan`, replacing each missing entry of the first input with the previous first output.

    `is_missing` broadcasts to `(batch, time, features)`, and is false at the first step.
    """
    is_step_missing = is_missing.any((0, 2))
    if (is_missing == is_step_missing[:, None]).all():
        return plan.run(inputs, Schedule(~is_step_missing), states)
    # The samples enter as a driver, so that each channel and batch member has its own gaps.
    system = plan.system
    sizes = [system.input_sizes[0], *system.input_sizes]
    imputation_system = System(partial(_impute_step, system.function), system.layers, sizes)
    samples = inputs[0].masked_fill(torch.tensor(is_missing, device=inputs[0].device), torch.nan)
    schedule = Schedule.from_counts(1, samples.shape[1] - 1)
    return system.get_derived_system("imputation", imputation_system).run(
        [samples[:, :1], samples, *inputs[1:]], schedule, states
    )


def _impute_step(
    function: Callable[..., Tensors], estimate: Tensor, sample: Tensor, *drivers: Tensor
) -> Tensors:
    return function(torch.where(sample.isnan(), estimate, sample), *drivers)


def run_with_recovery(
    plan: Plan, inputs: Tensors, schedule: Schedule, states: States | None
) -> Result:
    """Run `schedule`. A batch member whose state diverges in a gap restarts from zeros after it."""
    outputs, final_states = run_with_gaps(
        plan, inputs, ~schedule.is_observed[None, :, None], states
    )
    observed_samples = inputs[0][:, torch.tensor(schedule.is_observed)]
    if (
        outputs[0].abs() <= 3 * observed_samples.abs().amax((1, 2), keepdim=True)
    ).all() or not final_states:
        return outputs, final_states
    segments: list[Tensor] = []  # a member may have diverged: repeat the run, segment by segment
    for start, stop, is_observed in schedule.iterate_segments():
        segment_inputs, length = [x[:, start:stop] for x in inputs], stop - start
        if is_observed:
            outputs, final_states = plan.run(segment_inputs, Schedule.from_counts(length), states)
            states = initial_states = final_states
        else:
            segment_inputs[0] = segments[-1][:, -1:]
            outputs, final_states = plan.run(
                segment_inputs, Schedule.from_counts(1, length - 1), states
            )
            states = list(map(_reset_diverged_state, final_states, initial_states))
        segments.append(outputs[0])
    return [torch.cat(segments, 1)], final_states


def _reset_diverged_state(state: Tensor, initial_state: Tensor) -> Tensor:
    bound = 10 * (1 + initial_state.abs().amax(1, keepdim=True))
    return state.where((state.abs() <= bound).all(1, keepdim=True), 0)
