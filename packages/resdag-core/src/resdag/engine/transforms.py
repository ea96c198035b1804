"""Functions from one system to another. Each is written in torch, and is lowered like any cell.

A transformed system has one output, the concatenated outputs of the original, and one state, which
is built from the original's states by `flatten_states`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from resdag.engine.modes import hold_evaluation_mode
from resdag.engine.passes import Cell, refresh_weights, scan_on_torch
from resdag.engine.routes import route_feedback
from resdag.engine.schedule import Tensors
from resdag.engine.system import CellSystem, System

# (step, state, direction) -> (output, next state, derivative of the next state along direction)
type JvpFunction = Callable[
    [Callable[[Tensor], tuple[Tensor, Tensor]], Tensor, Tensor], tuple[Tensor, Tensor, Tensor]
]


def flatten_states(tensors: Tensors, batch_size: int) -> Tensor:
    """Concatenate tensors into the single state of a transformed system.

    Args:
        tensors: Tensors whose first axis has one or several rows for each batch member.
        batch_size: The number of batch members.

    Returns:
        A tensor of shape `(batch_size, size)`.

    Example:
        >>> resdag.engine.flatten_states([torch.ones(2, 3), torch.ones(4, 5)], 2).shape
        torch.Size([2, 13])
    """
    return torch.cat([x.reshape(batch_size, -1) for x in tensors], 1)


def compute_jvp(
    step: Callable[[Tensor], tuple[Tensor, Tensor]], state: Tensor, direction: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Run a step, and compute its Jacobian-vector product by differentiating `u J` in `u`.

    Forward mode would multiply by a zero matrix for every weight, and has no sparse products.

    Args:
        step: Maps a state to `(output, next_state)`.
        state: The state at which the Jacobian `J` of `next_state` is evaluated.
        direction: The tangent vector, shaped like `state`.

    Returns:
        `(output, next_state, J direction)`, detached from the autograd graph.

    Example:
        >>> state = torch.tensor([3.0])
        >>> resdag.engine.compute_jvp(lambda x: (x, x**2), state, torch.ones(1))[2]
        tensor([6.])
    """
    with torch.enable_grad():
        state = state.detach().requires_grad_()
        output, next_state = step(state)
        cotangent = torch.zeros_like(next_state, requires_grad=True)
        vjp = torch.autograd.grad(next_state, state, cotangent, create_graph=True)
        (jvp,) = torch.autograd.grad(vjp, cotangent, direction)
    return output.detach(), next_state.detach(), jvp


def close_loop(system: System, routes: Mapping[int, int] | None = None) -> CellSystem:
    """Return the system that feeds its first output back to its first input.

    Args:
        system: A system whose first output is as wide as its first input.
        routes: Other feedback routes. The loop of `route_feedback(system, routes)` is then closed.

    Returns:
        A system with the state `flatten_states([feedback, *states], batch_size)`. Its first input
        has one feature, which is ignored, and its other inputs are the drivers.

    Raises:
        ValueError: If those widths differ, or `system` has no reservoir.

    Example:
        >>> model = resdag.models.classic_esn(20, 3, seed=0)
        >>> resdag.engine.close_loop(model.system).cell.state_size
        23
    """
    cell = _convert_to_cell(system if routes is None else route_feedback(system, routes))
    sizes = cell.output_sizes if isinstance(cell, _SystemCell) else [cell.output_size]
    if sizes[0] != cell.input_sizes[0]:
        raise ValueError(
            f"The first output must have {cell.input_sizes[0]} features, got {sizes[0]}"
        )
    return CellSystem(_ClosedLoopCell(cell)).with_evaluation_mode(system._selector)


def build_tangent(
    system: System, direction_count: int, jvp: JvpFunction = compute_jvp
) -> CellSystem:
    """Return the system that also propagates tangent vectors of the state.

    Args:
        system: The system to linearize along its trajectory.
        direction_count: The number of tangent vectors.
        jvp: Computes one step with its Jacobian-vector product, as `compute_jvp` does.

    Returns:
        A system with the same inputs, whose state is the flattened state followed by
        `direction_count` tangents of the same size. It is fused under `torch.no_grad`, and is not
        differentiable itself.

    Raises:
        ValueError: If `system` has no reservoir.

    Example:
        >>> model = resdag.models.classic_esn(20, 3, seed=0)
        >>> resdag.engine.build_tangent(model.system, 2).cell.state_size
        60
    """
    cell = _TangentCell(_convert_to_cell(system), direction_count, jvp)
    return CellSystem(cell).with_evaluation_mode(system._selector)


def _convert_to_cell(system: System) -> Cell:
    return system.cell if isinstance(system, CellSystem) else _SystemCell(system)


class _DerivedCell(nn.Module):
    def __init__(
        self, input_sizes: Sequence[int], state_size: int, output_size: int, anchor: Tensor
    ) -> None:
        super().__init__()
        self.input_sizes, self.anchor = tuple(input_sizes), anchor
        self.state_size, self.output_size = state_size, output_size

    def project_inputs(self, inputs: Tensors) -> Tensor:
        return torch.cat(list(inputs), -1)

    def create_initial_state(self, batch_size: int) -> None:
        return None


class _SystemCell(_DerivedCell):
    """One step of a system with several states and outputs, as a cell."""

    def __init__(self, system: System) -> None:
        if not system.reservoirs:
            raise ValueError("system must have at least one reservoir, got none")
        anchor = system.reservoirs[0].get_cell_system().cell.anchor
        frames = [anchor.new_zeros(1, 1, size) for size in system.input_sizes]
        with torch.no_grad(), hold_evaluation_mode(system._get_cache().modules):
            outputs, states = system.run_step([x[:, 0] for x in frames])
        self.output_sizes, self.state_shapes = (
            [y.numel() for y in outputs],
            [s.shape for s in states],
        )
        state_size = sum(map(math.prod, self.state_shapes))
        super().__init__(system.input_sizes, state_size, sum(self.output_sizes), anchor)
        self.system, self.layers = system, system.layers  # the guards watch the layers

    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        parts = state.split([math.prod(shape) for shape in self.state_shapes], 1)
        states = [
            x.reshape(-1, shape[1]) for x, shape in zip(parts, self.state_shapes, strict=True)
        ]
        frames = [x[:, None].clone() for x in drive.split(self.input_sizes, 1)]
        outputs, states = self.system._get_cache().apply(scan_on_torch, frames, states)
        return flatten_states(outputs, len(state)), flatten_states(states, len(state))


class _ClosedLoopCell(_DerivedCell):
    def __init__(self, cell: Cell) -> None:
        feedback_size, *driver_sizes = cell.input_sizes
        state_size = feedback_size + cell.state_size
        super().__init__([1, *driver_sizes], state_size, cell.output_size, cell.anchor)
        self.cell = cell

    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        cell, feedback_size = self.cell, self.cell.input_sizes[0]
        feedback, state = state.split([feedback_size, cell.state_size], 1)
        frames = [x[:, None] for x in (feedback, *drive.split(self.input_sizes, 1)[1:])]
        output, state = cell(refresh_weights(cell).project_inputs(frames)[:, 0], state)
        return output, torch.cat([output[:, :feedback_size], state], 1)


class _TangentCell(_DerivedCell):
    def __init__(self, cell: Cell, direction_count: int, jvp: JvpFunction) -> None:
        state_size = (1 + direction_count) * cell.state_size
        super().__init__(cell.input_sizes, state_size, cell.output_size, cell.anchor)
        self.cell, self.direction_count, self.jvp = cell, direction_count, jvp

    def project_inputs(self, inputs: Tensors) -> Tensor:
        return refresh_weights(self.cell).project_inputs(inputs)

    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        count, size = self.direction_count, self.cell.state_size
        point, tangents = state.split([size, count * size], 1)
        drive, point = (torch.stack([x] * count, 1).flatten(0, 1) for x in (drive, point))
        outputs, points, tangents = self.jvp(
            partial(self.cell, drive), point, tangents.reshape(-1, size)
        )
        output, point = (x.unflatten(0, (-1, count))[:, 0] for x in (outputs, points))
        return output, torch.cat([point, tangents.reshape(-1, count * size)], 1)
