"""The reference executor: plain torch, for autograd, hooks and steps that cannot be lowered."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from resdag.engine.passes import GraphFunction
from resdag.engine.schedule import Apply, Result, Schedule, States, Tensors


def run_on_torch(
    apply: Apply, step: Apply, inputs: Tensors, states: States, schedule: Schedule
) -> Result:
    """Call `apply` once for each observed segment, and `step` once for each free step.

    Both receive copies of the inputs, because a layer may modify them in place.
    """
    keep_from, drivers = schedule.keep_from, inputs[1:]
    chunks: list[list[Tensor]] = []
    for start, stop, is_observed in schedule.iterate_segments():
        if is_observed:
            outputs, states = apply([x[:, start:stop].clone() for x in inputs], states)
            if keep_from > start:
                chunks.append([y[:, keep_from - start :] for y in outputs])
            else:
                chunks.append(outputs)
            continue
        for time in range(start, stop):
            frame = [outputs[0][:, -1:], *(x[:, time : time + 1] for x in drivers)]
            outputs, states = step([x.clone() for x in frame], states)
            if time >= keep_from:
                chunks.append(outputs)
    all_outputs = (
        chunks[0] if len(chunks) == 1 else [torch.cat(y, 1) for y in zip(*chunks, strict=True)]
    )
    return all_outputs, list(states)  # type: ignore[arg-type]


def compile_step(
    function: GraphFunction,
    run_pass: Callable[[GraphFunction, Tensors, States], Result],
    device: torch.device,
) -> Apply:
    """Return the step `run_pass(function, inputs, states)`, with `function` under `torch.compile`.

    If compilation fails, the step warns and runs `function` uncompiled.
    """
    compiled_function: GraphFunction | None = None

    def run_step(inputs: Tensors, states: States) -> Result:
        nonlocal compiled_function
        if compiled_function is not function:
            try:
                mode = "reduce-overhead" if device.type == "cuda" else None
                compiled_function = compiled_function or torch.compile(function, mode=mode)
                outputs, next_states = run_pass(
                    compiled_function, [x.contiguous() for x in inputs], states
                )
                # The next replay of a CUDA graph overwrites its results.
                return [y.clone() for y in outputs], [s.clone() for s in next_states]
            except Exception as error:
                message = f"torch.compile failed, so the step runs uncompiled: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
                compiled_function = function
        return run_pass(function, inputs, states)

    return run_step
