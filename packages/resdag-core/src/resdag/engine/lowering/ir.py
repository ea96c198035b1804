"""The lowered step: a short list of instructions over one flat array of *slots*.

The slots hold one batch member at one time step. A fused executor sees a model only in this form.
"""

from bisect import bisect_left
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from resdag._kernels.density import is_dense_faster
from resdag._memory import allocate_like
from resdag.engine._torch import get_numpy_view, get_sparse_values
from resdag.engine.schedule import Schedule, States, Tensors
from resdag.engine.storage_versions import get_derived_value

type Indices = NDArray[np.int64]
type Values = NDArray[np.float64]
type SparseEntries = tuple[Indices, Indices, NDArray[Any]]  # rows, columns and values

# Spans start on a multiple of this, so that executors may read and write whole vectors.
ALIGNMENT = 16


class Span(NamedTuple):
    """Consecutive slots. `is_uniform` marks a constant whose entries all equal the first."""

    start: int
    size: int
    is_uniform: bool = False

    @property
    def slots(self) -> Indices:
        return np.arange(self.start, self.start + self.size)


class Map(NamedTuple):
    """`target[i] = function(*(source[i] for source in sources))`; truth values are 0 and 1."""

    target: Span
    function: str
    sources: tuple[Span, ...]


class Gather(NamedTuple):
    """`target[i] = slots[indices[i]]`."""

    target: Span
    indices: Indices


class Product(NamedTuple):
    """`target = matrix @ source + addend`, for a constant dense or sparse matrix."""

    target: Span
    matrix: Tensor
    source: Span
    addend: Span


class Outer(NamedTuple):
    """`target += outer(left, right)`. Only the backward step of an `Adjoint` has these.

    Each row of `target` is padded to `ALIGNMENT`. With `entries`, a `(2, count)` array of rows and
    columns, `target` holds only those entries.
    """

    target: Span
    left: Span
    right: Span
    entries: Indices | None = None


Instruction = Map | Gather | Product | Outer
# Instructions of one kind and shape, to run in order: those of ensemble members, tangents or
# patches, which are independent, or the terms of one sum.
type Batch = tuple[Instruction, ...]


def align_size(size: int) -> int:
    return size + -size % ALIGNMENT


@dataclass
class Step:
    """The instructions that read `inputs` and `states`, fill `outputs` and overwrite `states`.

    `noises` are further inputs, which the executor fills with standard normal draws from the
    matching `noise_generators` (None is the global generator). `weights` and matrices are read when
    an executor is built, so writes to `runtime_storages` keep the step valid. The forward step of an
    `Adjoint` writes `tape_stores` to a tape, from which the backward step reads `tape_loads`.
    """

    dtype_and_device: tuple[torch.dtype, torch.device]
    instructions: list[Instruction] = field(default_factory=list)
    constants: list[tuple[Span, Values]] = field(default_factory=list)
    weights: list[tuple[Span, Tensor, Indices]] = field(default_factory=list)
    runtime_storages: set[torch.UntypedStorage] = field(default_factory=set)
    inputs: list[Span] = field(default_factory=list)
    noises: list[Span] = field(default_factory=list)
    noise_generators: list[torch.Generator | None] = field(default_factory=list)
    states: list[Span] = field(default_factory=list)
    outputs: list[Span] = field(default_factory=list)
    tape_stores: list[Span] = field(default_factory=list)
    tape_loads: list[Span] = field(default_factory=list)
    state_shapes: list[tuple[int, int]] = field(default_factory=list)  # rows per member, width
    output_shapes: list[tuple[int, ...]] = field(default_factory=list)  # after batch and time
    size: int = ALIGNMENT
    zero_span = Span(0, ALIGNMENT, is_uniform=True)

    def allocate_span(self, size: int) -> Span:
        span = Span(self.size, size)
        self.size += align_size(size)
        return span

    def copy(self) -> "Step":
        lists = {name: x.copy() for name, x in vars(self).items() if isinstance(x, list)}
        return replace(self, **lists)  # type: ignore[arg-type]

    def add_constant(self, values: Values) -> Span:
        """Allocate a span that holds `values` at every step."""
        span, values = self._allocate_row(values)
        self.constants.append((span, values))
        return span

    def add_weight(self, tensor: Tensor, indices: Indices, current_values: Values) -> Span:
        """Allocate a span for `indices` of the flattened `tensor`, which holds `current_values`."""
        span, indices = self._allocate_row(indices)
        self.constants.append((span, current_values.ravel()[indices]))  # for `is_equivalent`
        self.weights.append((span, tensor, indices))
        return span

    def _allocate_row[S: np.number](self, row: NDArray[S]) -> tuple[Span, NDArray[S]]:
        if len(row) == 1 or (row == row[0]).all():
            return Span(self.allocate_span(ALIGNMENT).start, ALIGNMENT, is_uniform=True), row[
                :1
            ].copy()
        return self.allocate_span(len(row)), row.copy()

    def create_initial_slots(self) -> NDArray[np.float64]:
        slots = np.zeros(self.size)
        weights = [(span, copy_to_numpy(x).ravel()[indices]) for span, x, indices in self.weights]
        for span, values in self.constants + weights:
            slots[span.start : span.start + span.size] = values
        return slots

    def gather_slots(self, slots: Indices, *, copy: bool = False) -> Span:
        """Return a span of `slots`, copied to a new span if they are not consecutive or if `copy`."""
        break_indices = np.flatnonzero(slots[1:] - slots[:-1] != 1) + 1
        if not len(break_indices) and not copy:
            return Span(int(slots[0]), len(slots))
        if len(break_indices) > len(slots) // ALIGNMENT:
            target = self.allocate_span(len(slots))
            self.instructions.append(Gather(target, slots))
            return target
        # Each copy may write past its end, into the target of a later copy or into the padding.
        start = position = self.allocate_span(len(slots) + ALIGNMENT).start
        for consecutive_slots in np.split(slots, break_indices):
            source = Span(int(consecutive_slots[0]), len(consecutive_slots))
            self.instructions.append(Map(Span(position, len(consecutive_slots)), "copy", (source,)))
            position += len(consecutive_slots)
        return Span(start, len(slots))

    def simplify(self) -> None:
        """Eliminate dead instructions, and fold each sum into the product that precedes it."""
        read_counts = np.zeros(self.size, np.int64)
        for span in self.outputs + self.states + self.tape_stores:
            read_counts[span.slots] += 1
        live_instructions: list[Instruction] = []
        for instruction in reversed(self.instructions):
            if read_counts[instruction.target.slots].any():
                live_instructions.append(instruction)
                for slots in get_read_slots(instruction):
                    read_counts[slots] += 1
        self.instructions = []
        for instruction in reversed(live_instructions):
            previous = self.instructions[-1] if self.instructions else None
            if (
                isinstance(previous, Product)
                and previous.addend == self.zero_span
                and isinstance(instruction, Map)
                and instruction.function == "add"
                and previous.target in instruction.sources
                and (read_counts[previous.target.slots] == 1).all()
            ):
                (addend,) = (span for span in instruction.sources if span != previous.target)
                self.instructions[-1] = previous._replace(target=instruction.target, addend=addend)
            else:
                self.instructions.append(instruction)

    @cached_property
    def batches(self) -> tuple[Batch, ...]:
        """The instructions, each in the first batch that its dependencies allow."""
        batches: list[list[Instruction]] = []
        indices_by_signature: dict[Hashable, list[int]] = {}
        # For each slot, the index of the first batch that may read it, and that may write it.
        first_readable, first_writable = np.zeros((2, self.size + ALIGNMENT), np.int64)
        previous, index = None, 0
        for instruction in self.instructions:
            (start, size, _), reads = (
                instruction.target,
                np.concatenate(get_read_slots(instruction)),
            )
            writes, overrun = (
                slice(start, start + size),
                slice(start + size, start + align_size(size)),
            )
            if previous and previous.target == instruction.target:  # the next term of a sum
                first_readable[writes] = first_writable[writes] = index
            earliest = max(first_readable[reads].max(), first_writable[writes].max())
            indices = indices_by_signature.setdefault(_get_signature(instruction), [])
            if (position := bisect_left(indices, earliest)) == len(indices):
                indices.append(len(batches))
                batches.append([])
            batches[index := indices[position]].append(previous := instruction)
            first_writable[reads] = np.maximum(first_writable[reads], index + 1)
            first_writable[overrun] = np.maximum(first_writable[overrun], index)
            first_readable[writes] = first_writable[writes] = index + 1
        return tuple(map(tuple, batches))

    def describe_size(self) -> str:
        """Return the number of batches, and of single instructions if that is larger."""
        batch_count, count = len(self.batches), len(self.instructions)
        return f"{batch_count} instructions a step" + f" ({count} unbatched)" * (
            count > batch_count
        )

    def is_equivalent(self, other: "Step") -> bool:
        def is_equal(a: Any, b: Any) -> bool:
            if isinstance(a, Tensor):
                return a.is_sparse or a.is_set_to(b) or torch.equal(a, b)
            if isinstance(a, list | tuple):
                return type(a) is type(b) and len(a) == len(b) and all(map(is_equal, a, b))
            return np.array_equal(a, b, equal_nan=isinstance(a, np.ndarray))

        return is_equal([self.instructions, self.constants], [other.instructions, other.constants])

    @property
    def operation_count(self) -> int:
        """The approximate number of slots and weights that one step accesses."""
        matrices = [i.matrix for i in self.instructions if isinstance(i, Product)]
        return self.size + sum(map(_count_weights, matrices))

    def prepare_tensors(
        self, inputs: Tensors, states: States, schedule: Schedule, noises: Tensors | None = None
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Return the inputs and noises, the output buffers, and the states that a run overwrites.

        Kernels read raw memory, so shapes, dtype and device are validated here.
        """
        (dtype, device), feedback, observed_flags = (
            self.dtype_and_device,
            inputs[0],
            schedule.is_observed.tobytes(),
        )
        batch_size, step_count, required_length = (
            feedback.shape[0],
            len(observed_flags),
            observed_flags.rfind(1) + 1,
        )
        is_valid = (
            len(inputs) == len(self.inputs)
            and 0 <= schedule.keep_from <= step_count
            and observed_flags[0]
        )
        sources, outputs, final_states = [], [], []
        for x, span in zip(inputs, self.inputs, strict=False):
            row_count, length, width = x.shape
            is_valid = (
                is_valid
                and row_count == batch_size
                and length >= required_length
                and width == span.size
            )
            is_valid = is_valid and x.dtype is dtype and x.device == device
            sources.append(x if x.stride()[2] == 1 else x.contiguous())
            required_length = step_count  # only the feedback is generated in free steps
        if not is_valid or (0 in observed_flags and self.outputs[0].size != self.inputs[0].size):
            raise ValueError(
                f"Expected {step_count} steps of {[span.size for span in self.inputs]} features as "
                f"{self.dtype_and_device}, got {[(tuple(x.shape), x.dtype, x.device) for x in inputs]}"
            )
        sources += noises or ()
        for index, span in enumerate(self.noises if noises is None else ()):
            noise = feedback.new_empty((step_count, batch_size, span.size))  # in torch's draw order
            sources.append(noise.normal_(generator=self.noise_generators[index]).transpose(0, 1))
        for shape in self.output_shapes:
            outputs.append(
                allocate_like(feedback, (batch_size, step_count - schedule.keep_from, *shape))
            )
        for state, (row_count, width) in zip(states, self.state_shapes, strict=True):
            shape = batch_size * row_count, width
            final_states.append(
                feedback.new_zeros(shape)
                if state is None
                else feedback.new_empty(shape).copy_(state)
            )
        return sources, outputs, final_states


def _get_signature(instruction: Instruction) -> Hashable:
    if isinstance(instruction, Product):
        return instruction.matrix.shape
    return getattr(instruction, "function", type(instruction).__name__), instruction.target.size


def copy_to_numpy(tensor: Tensor) -> NDArray[np.float64]:
    return tensor.detach().to("cpu", torch.float64, copy=True).numpy()


def _count_weights(matrix: Tensor) -> int:
    if matrix.is_sparse:
        return len(get_sparse_values(matrix))
    return matrix.numel() if (entries := find_sparse_entries(matrix)) is None else len(entries[0])


def find_sparse_entries(matrix: Tensor) -> SparseEntries | None:
    """Return the nonzero entries in row-major order, or None if dense products are faster."""
    if matrix.layout != torch.strided:
        matrix = matrix.to_sparse_coo().coalesce().to("cpu", copy=True)
        rows, columns = matrix.indices().numpy()
        return rows, columns, matrix.values().numpy()
    if min(matrix.shape) < 32:
        return None
    return get_derived_value(matrix, "sparse_entries", partial(_extract_sparse_entries, matrix))


def _extract_sparse_entries(matrix: Tensor) -> SparseEntries | None:
    values = get_numpy_view(matrix)
    is_nonzero = values != 0
    if is_dense_faster(int(np.count_nonzero(is_nonzero)), is_nonzero.size):
        return None
    rows, columns = np.divmod(np.flatnonzero(is_nonzero), is_nonzero.shape[1])
    return rows, columns, values[rows, columns]


def get_read_slots(instruction: Instruction) -> list[Indices]:
    if isinstance(instruction, Gather):
        return [instruction.indices]
    if isinstance(instruction, Product):
        return [instruction.source.slots, instruction.addend.slots]
    if isinstance(instruction, Outer):
        return [instruction.target.slots, instruction.left.slots, instruction.right.slots]
    return [span.slots for span in instruction.sources]
