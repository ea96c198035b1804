"""Translates a lowered step to operations on immutable vectors, for a backend that writes code."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from resdag.engine.passes import create_initial_state
from resdag.engine.system import System

type Indices = NDArray[np.int64]
type Values = NDArray[np.float64]


class Matrix(NamedTuple):
    """The nonzero entries of a constant matrix, in row-major order.

    Attributes:
        shape: The numbers of rows and columns.
        rows: The row of each entry.
        columns: The column of each entry.
        values: The value of each entry.
    """

    shape: tuple[int, int]
    rows: Indices
    columns: Indices
    values: Values

    def to_dense(self) -> Values:
        """Return the matrix as an array."""
        dense = np.zeros(self.shape)
        dense[self.rows, self.columns] = self.values
        return dense


class Emitter[V](ABC):
    """Writes operations on vectors in some language. `V` refers to one vector of one batch member."""

    @abstractmethod
    def emit_arguments(self, input_size: int, initial_state: Values) -> tuple[V, V]:
        """Return the vectors of the concatenated inputs and the concatenated states.

        Args:
            input_size: The total number of input features.
            initial_state: The state after a reset.
        """

    @abstractmethod
    def emit_constant(self, values: Values) -> V:
        """Return a constant vector.

        Args:
            values: Its entries.
        """

    @abstractmethod
    def emit_selection(self, source: V, indices: Indices) -> V:
        """Return `source[indices]`.

        Args:
            source: A vector.
            indices: The entries to select.
        """

    @abstractmethod
    def emit_concatenation(self, parts: Sequence[V]) -> V:
        """Return several vectors joined.

        Args:
            parts: The vectors.
        """

    @abstractmethod
    def emit_map(self, function: str, operands: Sequence[V], size: int) -> V:
        """Return an elementwise function's result. Truth values are 0 and 1.

        Args:
            function: The name of a primitive of the lowered step, such as `"add"`.
            operands: Vectors of `size` entries, or of one entry that is broadcast.
            size: The number of entries of the result.
        """

    @abstractmethod
    def emit_product(self, matrix: Matrix, source: V, addend: V) -> V:
        """Return `matrix @ source + addend`.

        Args:
            matrix: A constant matrix.
            source: A vector with one entry for each column.
            addend: A vector with one entry for each row, or one entry that is broadcast.
        """

    @abstractmethod
    def emit_results(self, outputs: V, next_state: V) -> None:
        """End the step.

        Args:
            outputs: The concatenated outputs.
            next_state: The concatenated next states.
        """


class _SlotTable[V]:
    """Maps each slot to an entry of a vector, so that copies emit nothing until they are read."""

    def __init__(self, emitter: Emitter[V], constants: Values) -> None:
        self._emitter, self._constants = emitter, constants
        self._vectors: list[tuple[V, int]] = []
        self._owners = np.full(len(constants), -1)  # -1 stands for `constants`
        self._offsets = np.arange(len(constants))
        self._reads: dict[bytes, V] = {}

    def write(self, slots: Indices, vector: V) -> None:
        self._owners[slots], self._offsets[slots] = len(self._vectors), np.arange(len(slots))
        self._vectors.append((vector, len(slots)))

    def copy(self, targets: Indices, sources: Indices) -> None:
        self._owners[targets], self._offsets[targets] = (
            self._owners[sources],
            self._offsets[sources],
        )

    def read(self, slots: Indices) -> V:
        owners, offsets = self._owners[slots], self._offsets[slots]
        if (key := owners.tobytes() + offsets.tobytes()) not in self._reads:
            self._reads[key] = self._assemble(owners, offsets)
        return self._reads[key]

    def _assemble(self, owners: Indices, offsets: Indices) -> V:
        distinct_owners = list(dict.fromkeys(owners.tolist()))
        groups = [np.flatnonzero(owners == owner) for owner in distinct_owners]
        parts = list(map(self._select, distinct_owners, [offsets[group] for group in groups]))
        if len(parts) == 1:
            return parts[0]
        joined, order = self._emitter.emit_concatenation(parts), np.concatenate(groups)
        if (np.diff(order) == 1).all():
            return joined
        return self._emitter.emit_selection(joined, np.argsort(order))

    def _select(self, owner: int, offsets: Indices) -> V:
        if owner < 0:
            return self._emitter.emit_constant(self._constants[offsets])
        vector, size = self._vectors[owner]
        is_whole = np.array_equal(offsets, np.arange(size))
        return vector if is_whole else self._emitter.emit_selection(vector, offsets)


def _read_matrix(matrix: Tensor) -> Matrix:
    entries = matrix.detach().to_sparse_coo().coalesce().to("cpu", torch.float64, copy=True)
    rows, columns = entries.indices().numpy()
    return Matrix((len(matrix), matrix.shape[1]), rows, columns, entries.values().numpy())


@torch.no_grad()
def translate_step[V](system: System, dtype: torch.dtype, emitter: Emitter[V]) -> None:
    """Emit one step of a system, with its current weights.

    Args:
        system: A system on the CPU.
        dtype: The dtype of its inputs.
        emitter: Receives the operations, in order.

    Raises:
        ValueError: If the step cannot be lowered, or draws random numbers.
    """
    from resdag.engine.backends.cpu.executor import CpuExecutor
    from resdag.engine.lowering.ir import Gather, Outer, Product, Span

    plan = system.get_plan(
        [torch.zeros(1, 1, n, dtype=dtype, device="cpu") for n in system.input_sizes]
    )
    if not isinstance(plan._executor, CpuExecutor):
        reason = plan.fallback.message if plan.fallback else plan.explain()
        raise ValueError(f"The model's step cannot be lowered: {reason}")
    if (step := plan._executor.step).noises:
        raise ValueError("The model's step must be deterministic, but it draws random numbers")

    def join_slots(spans: Sequence[Span]) -> Indices:
        return np.concatenate([np.empty(0, np.int64), *(span.slots for span in spans)])

    def read_operand(span: Span) -> V:
        return table.read(span.slots[:1] if span.is_uniform else span.slots)

    initial_states = [np.empty(0)]
    for cell, shape in zip(plan._cache.cells, step.state_shapes, strict=True):
        state = create_initial_state(cell, shape[0])
        initial_states.append(np.zeros(shape) if state is None else np.array(state.tolist()))
    input_slots, state_slots = join_slots(step.inputs), join_slots(step.states)
    inputs, states = emitter.emit_arguments(len(input_slots), np.concatenate(initial_states, None))
    table = _SlotTable(emitter, step.create_initial_slots())
    table.write(input_slots, inputs)
    table.write(state_slots, states)
    for instruction in step.instructions:
        assert not isinstance(instruction, Outer)
        target = instruction.target
        if isinstance(instruction, Gather):
            table.copy(target.slots, instruction.indices)
        elif isinstance(instruction, Product):
            source, addend = table.read(instruction.source.slots), read_operand(instruction.addend)
            matrix = _read_matrix(instruction.matrix)
            table.write(target.slots, emitter.emit_product(matrix, source, addend))
        elif instruction.function == "copy":
            (span,) = instruction.sources
            table.copy(target.slots, span.start + np.arange(target.size) * (not span.is_uniform))
        else:
            operands = list(map(read_operand, instruction.sources))
            table.write(target.slots, emitter.emit_map(instruction.function, operands, target.size))
    next_state = table.read(state_slots) if step.states else states
    emitter.emit_results(table.read(join_slots(step.outputs)), next_state)
