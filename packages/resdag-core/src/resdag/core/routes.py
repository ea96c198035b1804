"""Converts the arguments and results of a forecast with feedback routes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from resdag._checks import (
    check_dtype_and_device,
    check_finite,
    check_inputs,
    convert_to_tuple,
    get_input_name,
)
from resdag.engine import Tensors


def join_routed_inputs(
    routes: Mapping[int, int],
    widths: Sequence[int],
    warmup_inputs: Tensor | Tensors,
    initial_feedback: Tensor | Tensors | None,
) -> tuple[list[Tensor], Tensor | None]:
    """Return the warmup inputs and the initial feedback of the system from `route_feedback`."""
    warmup, indices = convert_to_tuple(warmup_inputs), sorted(routes)
    check_inputs("warmup_inputs", warmup, widths)
    for index, x in enumerate(warmup):
        check_dtype_and_device(name := f"warmup_inputs: {get_input_name(index)}", x, warmup[0])
        check_finite(name, x)
    drivers = [x for index, x in enumerate(warmup) if index not in routes]
    joined = [torch.cat([warmup[index] for index in indices], 2), *drivers]
    if initial_feedback is None:
        return joined, None
    samples = convert_to_tuple(initial_feedback)
    check_inputs("initial_feedback", samples, [widths[index] for index in indices])
    for sample in samples:
        check_dtype_and_device("initial_feedback", sample, warmup[0])
    return joined, torch.cat(list(samples), 2)


def restore_outputs(
    routes: Mapping[int, int], widths: Sequence[int], outputs: Tensors, has_first_sample: bool
) -> list[Tensor]:
    """Drop the joined feedback. If its first sample is observed, copy that to the routed outputs."""
    feedback, *results = outputs
    indices = sorted(routes)
    samples = feedback[:, :1].split([widths[index] for index in indices], 2)
    for index, sample in zip(indices, samples, strict=True) if has_first_sample else ():
        results[routes[index]] = torch.cat([sample, results[routes[index]][:, 1:]], 1)
    return results
