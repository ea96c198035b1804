"""Finds the order in which a module's reservoirs feed each other, by running a copy of it."""

import copy
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from resdag.core.symbolic import GraphModel
from resdag.engine import Schedule, System, Tensors, torch_only
from resdag.layers import BaseReservoirLayer

# (training mode, batch size, step count, scale): the runs differ in all that a module may branch on.
_TEST_RUNS = ((False, 1, 4, 1.0), (True, 3, 64, 1e4))


def copy_without_weights[M: nn.Module](module: M) -> M:
    """Return a copy of `module` that shares its parameters."""
    derived = [x for m in module.modules() for x in vars(m).values() if isinstance(x, Tensor)]
    shared = [*module.parameters(), *(x for x in derived if x.requires_grad)]
    try:
        return copy.deepcopy(module, {id(tensor): tensor for tensor in shared})
    except Exception as error:
        raise ValueError(f"{type(module).__name__} cannot be copied: {error}") from error


def find_reservoir_chain(module: nn.Module) -> list[str]:
    """Return the names of the reservoirs in call order. This modifies `module`, so pass a copy.

    Raises:
        ValueError: Unless the first reservoir receives the module's own inputs, and each of the
            others the previous one's own output.
    """
    layers = {n: m for n, m in module.named_modules() if isinstance(m, BaseReservoirLayer)}
    if not layers:
        raise ValueError(f"{type(module).__name__} has no reservoir")
    if type(module).forward is nn.Module.forward:  # a container, such as nn.ModuleList
        return list(layers)
    candidates: list[Sequence[int]] = (
        [module.graph.input_widths]
        if isinstance(module, GraphModel)
        else list(dict.fromkeys(layer.cell.input_sizes for layer in layers.values()))
    )
    errors = []
    for widths in candidates:
        try:
            names, *other_orders = (_trace_chain(module, layers, widths, *r) for r in _TEST_RUNS)
            if any(order != names for order in other_orders):
                raise ValueError("The reservoirs do not form a chain: their order varies")
            return names
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _trace_chain(
    module: nn.Module,
    layers: dict[str, BaseReservoirLayer],
    widths: Sequence[int],
    is_training: bool,
    batch_size: int,
    step_count: int,
    scale: float,
) -> list[str]:
    anchor = next(iter(layers.values())).cell.anchor
    generator = torch.Generator().manual_seed(0)
    shapes = [(batch_size, step_count, width) for width in widths]
    inputs = [scale * torch.randn(s, generator=generator, device="cpu").to(anchor) for s in shapes]
    called_names: list[str] = []
    problems: list[str] = []
    # What the next reservoir must receive, with copies that reveal an in-place operation.
    expected = [(x, x.clone()) for x in inputs]

    def check_inputs(name: str, _layer: nn.Module, received: tuple[Tensor, ...]) -> None:
        is_unchanged = len(received) <= len(expected) and all(
            x is original and torch.allclose(x, values, 0, 0, equal_nan=True)
            for x, (original, values) in zip(received, expected, strict=False)
        )
        if layers[name].has_explicit_state:
            problems.append(f"The module sets the state of {name!r}")
        elif called_names and (name in called_names or not is_unchanged):
            problems.append(
                f"The reservoirs do not form a chain: {name!r} must run once, and read only the "
                f"output of {called_names[-1]!r}"
            )
        elif not is_unchanged:
            problems.append(
                f"The first reservoir, {name!r}, does not receive the module's inputs unchanged, "
                "so the features would differ"
            )
        called_names.append(name)

    def record_output(_layer: nn.Module, _inputs: object, output: Tensor) -> None:
        expected[:] = [(output, output.clone())]

    def run_module(*_copies: Tensor) -> Tensors:
        module(*inputs)
        return inputs

    handles = []
    for name, layer in layers.items():
        layer.reset_state()
        handles.append(layer.register_forward_pre_hook(partial(check_inputs, name), prepend=True))
        handles.append(layer.register_forward_hook(record_output))
    failure = None
    devices = [] if anchor.is_cpu else [anchor.device]
    try:
        # Inside an enclosing system, a model passes its inputs on without copying them.
        with torch.no_grad(), torch_only(), torch.random.fork_rng(devices):
            system = System(run_module, {"module": module.train(is_training)}, widths)
            system.run(inputs, Schedule.from_counts(step_count))
    except Exception as error:  # later layers may require another length, which does not matter
        failure = error
    for handle in handles:
        handle.remove()
    if problems:
        raise ValueError(problems[0])
    if missing_names := [name for name in layers if name not in called_names]:
        raise ValueError(
            f"The reservoirs do not form a chain: inputs of shapes {shapes} do not reach "
            f"{missing_names}" + (f" ({failure!r})" if failure else "")
        ) from failure
    return called_names
