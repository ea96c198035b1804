"""Expresses any feedback routes in the one form that backends know: first output to first input."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from resdag.engine.passes import GraphFunction
from resdag.engine.schedule import Tensors
from resdag.engine.system import CellSystem, System


def route_feedback(system: System, routes: Mapping[int, int]) -> System:
    """Return the system whose first input and first output carry all the feedback of `routes`.

    Args:
        system: The system of a graph.
        routes: For the index of each input that is fed back, the index of its output.

    Returns:
        A system with the same states. Its inputs are the routed inputs, concatenated in ascending
        order, and then the others. Its outputs are the concatenated values for the routed inputs,
        and then all outputs of `system`.

    Raises:
        ValueError: If `routes` is empty or names a missing input, or `system` is a single cell.

    Example:
        >>> model = resdag.models.classic_esn(20, 3, 1, input_size=1, seed=0)
        >>> resdag.engine.route_feedback(model.system, {1: 0}).input_sizes
        (1, 3)
    """
    sizes = system.input_sizes
    if isinstance(system, CellSystem):
        raise ValueError("routes requires the system of a graph, got that of a single cell")
    if not routes or not set(routes) <= set(range(len(sizes))):
        raise ValueError(
            f"routes must have one or more input indices below {len(sizes)} as keys, got {routes}"
        )
    pairs = tuple(sorted(routes.items()))
    other_sizes = [size for index, size in enumerate(sizes) if index not in routes]
    routed = System(
        partial(_call_routed, system.function, pairs, sizes),
        system.layers,
        [sum(sizes[index] for index in routes), *other_sizes],
    )
    return system.get_derived_system(("routes", pairs), routed)


def _call_routed(
    function: GraphFunction,
    pairs: Sequence[tuple[int, int]],
    sizes: Sequence[int],
    feedback: Tensor,
    *drivers: Tensor,
) -> Tensors:
    inputs = list(drivers)
    parts = feedback.split([sizes[index] for index, _ in pairs], -1)
    for (index, _), part in zip(pairs, parts, strict=True):
        inputs.insert(index, part.clone())  # a layer may modify its input in place
    outputs = function(*inputs)
    for input_index, index in pairs:
        shape = tuple(outputs[index].shape[2:]) if index in range(len(outputs)) else "no output"
        if shape != (sizes[input_index],):
            raise ValueError(
                f"routes feeds output {index} to input {input_index}, so it must have "
                f"{sizes[input_index]} features, got {shape}"
            )
    return [torch.cat([outputs[index] for _, index in pairs], -1), *outputs]
