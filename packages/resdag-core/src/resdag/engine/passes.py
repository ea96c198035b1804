"""Makes one pass through a graph a pure function, by supplying the reservoirs' states."""

import threading
from collections.abc import Callable, Sequence
from typing import Protocol, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from resdag.engine import _torch
from resdag.engine.schedule import Result, States, Tensors


class Cell(Protocol):
    """The interface that the engine requires of a cell, which must also be an `nn.Module`.

    `cell(drive, state)` runs one step, and returns `(output, next_state)`.

    Attributes:
        state_size: The width of the state.
        output_size: The width of the output.
        anchor: Any tensor with the cell's dtype and device.
    """

    state_size: int
    output_size: int
    anchor: Tensor

    @property
    def input_sizes(self) -> tuple[int, ...]:
        """The number of features of each input."""

    def project_inputs(self, inputs: Tensors) -> Tensor:
        """Compute the part of the step that does not depend on the state, for all steps at once.

        Args:
            inputs: One `(batch, time, features)` tensor for each input.

        Returns:
            The `(batch, time, ...)` drive, of which each call of the cell receives one step.
        """

    def create_initial_state(self, batch_size: int) -> Tensor | None:
        """Create the state that a run starts from after a reset.

        Args:
            batch_size: The number of rows.

        Returns:
            A `(batch_size, state_size)` tensor, or None (the default) for zeros.
        """

    def __call__(self, drive: Tensor, state: Tensor, /) -> tuple[Tensor, Tensor]: ...


type GraphFunction = Callable[..., Tensors]
# Runs one reservoir over whole sequences: (index, cell, inputs, state) -> (outputs, state).
type Scan = Callable[[int, Cell, Tensors, Tensor | None], tuple[Tensor, Tensor]]


class Pass:
    """One call of a graph function, during which `scan` runs each of `reservoirs` once."""

    def __init__(self, reservoirs: Sequence[nn.Module], states: States, scan: Scan) -> None:
        self._indices = {id(layer): index for index, layer in enumerate(reservoirs)}
        self._states, self._scan = list(states), scan
        self._advanced: set[int] = set()

    def run(self, function: GraphFunction, inputs: Tensors) -> Result:
        outer, _local.active_pass = _local.active_pass, self
        try:
            return list(function(*inputs)), cast(list[Tensor], self._states)
        finally:
            _local.active_pass = outer

    def advance(self, layer: nn.Module, cell: Cell, inputs: Tensors) -> Tensor:
        if id(layer) not in self._indices:
            raise ValueError(
                f"A {type(layer).__name__} runs inside the model without being part of it, so its "
                "state cannot be managed. Register it as a submodule, not in a function's closure."
            )
        if (index := self._indices[id(layer)]) in self._advanced:
            raise ValueError(
                f"The same {type(layer).__name__} is used twice in the graph, but has one state. "
                "To share weights, make a second layer: BaseReservoirLayer(layer.cell)."
            )
        self._advanced.add(index)
        outputs, self._states[index] = self._scan(index, cell, inputs, self._states[index])
        return outputs


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.active_pass: Pass | None = None


_local = _ThreadState()


def get_active_pass() -> Pass | None:
    return _local.active_pass


def create_initial_state(cell: Cell, row_count: int) -> Tensor | None:
    """Return the cell's validated initial state, or None for zeros."""
    state = cell.create_initial_state(row_count)
    if state is None:
        return None
    if state.shape != (expected := (row_count, cell.state_size)):
        raise ValueError(
            f"{type(cell).__name__}.create_initial_state must return shape {expected}, "
            f"got {tuple(state.shape)}"
        )
    return state.to(cell.anchor)


def refresh_weights(cell: Cell) -> Cell:
    """Recompute the weights that pruning or normalization derives in a forward pre-hook.

    Args:
        cell: The cell, whose `project_inputs` runs before any hook does.

    Returns:
        The same cell.
    """
    module = cast(nn.Module, cell)
    for hook in list(_torch.get_forward_hook_tables(module)[1].values()):
        if isinstance(hook, (BasePruningMethod, SpectralNorm, WeightNorm)):
            hook(module, ())
    return cell


def scan_on_torch(
    _index: int, cell: Cell, inputs: Tensors, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Run the reference time loop of one cell."""
    if state is None and (state := create_initial_state(cell, inputs[0].shape[0])) is None:
        state = inputs[0].new_zeros(inputs[0].shape[0], cell.state_size)
    outputs = []
    for drive in refresh_weights(cell).project_inputs(inputs).unbind(1):
        output, state = cell(drive, state)
        outputs.append(output)
    return torch.stack(outputs, 1), state
