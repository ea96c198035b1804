"""Tracks the origin of each tensor entry while a torch step runs.

The step runs once on a few *frames*, which are pairs of a batch member and a time step. Every
storage that depends on the inputs has a shadow array of *tags*, which encode a slot and a frame for
each entry. Views and in-place writes act on shadow arrays as on storages, so they need no rules. A
step can be lowered if every frame goes through the same arithmetic and none reads another.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from resdag.engine._torch import get_sparse_values
from resdag.engine.fallback import FallbackCause, LoweringError
from resdag.engine.lowering.ir import ALIGNMENT, Indices, Map, Product, Span, Step, copy_to_numpy

BATCH_SIZE, STEP_COUNT = 2, 3
FRAME_COUNT = BATCH_SIZE * STEP_COUNT
# The tag of an entry that is the same at every step. Other tags are slot * FRAME_COUNT + frame.
CONSTANT_TAG = -1
_MAX_TERM_COUNT = 256  # of a sequential sum; a pairwise one is more accurate
_FRAME_INDICES = np.arange(FRAME_COUNT)[:, None]


def create_frame_mixing_error() -> LoweringError:
    return LoweringError("it mixes time steps or batch members", FallbackCause.TIME_DEPENDENCE)


class TracedOperand(NamedTuple):
    """The tags of a tensor's entries, and the values of those with `CONSTANT_TAG`."""

    tags: Indices
    values: NDArray[Any]
    weight: Tensor | None = None  # the tensor itself, if it outlives the step

    @property
    def frames(self) -> Indices:
        return np.where(self.tags < 0, CONSTANT_TAG, self.tags % FRAME_COUNT)

    def reshape(self, *shape: int) -> "TracedOperand":
        return TracedOperand(self.tags.reshape(shape), self.values.reshape(shape))

    def select_rows(self, index: Indices | int) -> "TracedOperand":
        return TracedOperand(self.tags[index], self.values[index])


def create_tags(slots: Indices) -> Indices:
    """Return the tags of `slots` in every frame, with shape `(FRAME_COUNT, len(slots))`."""
    return slots * FRAME_COUNT + _FRAME_INDICES


def group_indices_by_frame(frames: Indices) -> Indices:
    """Return the flat indices of each frame's entries, with shape `(FRAME_COUNT, n)`."""
    is_in_frame = frames.ravel() == _FRAME_INDICES
    if len(set(is_in_frame.sum(1).tolist())) > 1:
        raise create_frame_mixing_error()
    return np.flatnonzero(is_in_frame).reshape(FRAME_COUNT, -1) - _FRAME_INDICES * frames.size


def view_shadow(shadow: Indices, tensor: Tensor) -> Indices:
    """View an array with one entry for each of a storage's, as `tensor` views that storage."""
    strides = [8 * n for n in tensor.stride()]
    return np.ndarray(tensor.shape, np.int64, shadow, 8 * tensor.storage_offset(), strides)


def get_value_storages(*tensors: Tensor) -> set[torch.UntypedStorage]:
    parts = (get_sparse_values(x) if x.is_sparse else x for x in tensors)
    return {x.untyped_storage() for x in parts if x.layout == torch.strided}


def _broadcast_flat[S: np.number](array: NDArray[S], shape: tuple[int, ...]) -> NDArray[S]:
    if array.shape == shape:
        return array.ravel()
    (broadcast := np.empty(shape, array.dtype))[...] = array  # much faster than `broadcast_to`
    return broadcast.ravel()


def _select_distinct_entries(
    operands: Sequence[TracedOperand], shape: tuple[int, ...], indices: Indices
) -> Indices:
    """Return each frame's first row of `indices` if all its rows are equal, as a tangent's point is."""
    width = shape[-1] if shape else 1
    if width < ALIGNMENT or indices.shape[1] <= width or indices.shape[1] % width:
        return indices
    rows = indices.reshape(FRAME_COUNT, -1, width)
    for tags, _, weight in operands:
        if weight is not None:
            tags = np.arange(tags.size).reshape(tags.shape)
        elif tags.size > 1 and tags.min() < 0:
            return indices
        entries = _broadcast_flat(tags, shape)
        if (
            entries[rows[0, 0, 0]] != entries[rows[0, 1, 0]]
            or (entries[rows] != entries[rows[:, :1]]).any()
        ):
            return indices
    return rows[:, 0]


class Tracer:
    """The shadow arrays of one trace, and the step that it builds.

    Attributes:
        created_storages: The storages that were allocated during the trace.
        referenced_storages: The storages that the step reads at run time.
        constant_folded_storages: The storages whose current values enter the step in any other way.
        is_noise_batch_major: Whether the first axis of each random draw indexes batch members.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.step = Step((dtype, device))
        self.created_storages: set[torch.UntypedStorage] = set()
        self.referenced_storages: set[torch.UntypedStorage] = set()
        self.constant_folded_storages: set[torch.UntypedStorage] = set()
        self.is_noise_batch_major = True
        self._shadows: dict[torch.UntypedStorage, Indices] = {}

    def is_traced(self, value: object) -> bool:
        return (
            isinstance(value, Tensor)
            and value.layout == torch.strided
            and value.untyped_storage() in self._shadows
        )

    def mark_constant_folded(self, *tensors: Tensor) -> None:
        self.constant_folded_storages.update(get_value_storages(*tensors))

    @property
    def runtime_storages(self) -> set[torch.UntypedStorage]:
        """The storages whose values may change without invalidating the step."""
        return self.referenced_storages - self.constant_folded_storages - self.created_storages

    def get_tags(self, tensor: Tensor) -> Indices:
        """Return a writable view of the tensor's tags."""
        if not self.is_traced(tensor) or not tensor.numel():
            return np.full(tensor.shape, CONSTANT_TAG)
        return view_shadow(self._shadows[tensor.untyped_storage()], tensor)

    def set_tags(self, tensor: Tensor, tags: Indices) -> None:
        if tensor.dtype not in (self.dtype, torch.bool):
            raise LoweringError(f"it computes in {tensor.dtype} as well as {self.dtype}")
        storage = tensor.untyped_storage()
        if storage not in self._shadows:
            self._shadows[storage] = np.full(storage.nbytes() // tensor.itemsize, CONSTANT_TAG)
        self.get_tags(tensor)[...] = tags.reshape(tensor.shape)

    def read_operand(self, value: Tensor | float) -> TracedOperand:
        """Copy the tags and values, because an in-place operation may overwrite the tensor."""
        if not isinstance(value, Tensor):
            return TracedOperand(np.array(CONSTANT_TAG), np.array(value, np.float64))
        tags = self.get_tags(value).copy()
        if self.is_traced(value) and tags.min(initial=0) >= 0:
            return TracedOperand(tags, tags)  # no entry is constant, so the values are unused
        is_persistent = (
            not self.is_traced(value) and value.untyped_storage() not in self.created_storages
        )
        return TracedOperand(tags, copy_to_numpy(value), value.detach() if is_persistent else None)

    def create_source(self, row_count: int, width: int) -> tuple[Tensor, Span]:
        """Allocate a span, and its `(BATCH_SIZE * row_count, STEP_COUNT, width)` tensor."""
        span = self.step.allocate_span(row_count * width)
        tensor = torch.full(
            (BATCH_SIZE * row_count, STEP_COUNT, width), 0.5, dtype=self.dtype, device=self.device
        )
        tags = create_tags(span.slots).reshape(BATCH_SIZE, STEP_COUNT, row_count, width)
        self.set_tags(tensor, tags.swapaxes(1, 2))
        return tensor, span

    def resolve_span(self, operand: TracedOperand, *, allow_uniform: bool = False) -> Span:
        """Return the span of a `(FRAME_COUNT, n)` operand, whose row `f` must belong to frame `f`."""
        slots = operand.tags[0] // FRAME_COUNT
        is_constant, expected_tags = slots < 0, create_tags(slots)
        if has_constants := is_constant.any():
            expected_tags[:, is_constant] = CONSTANT_TAG
        if (operand.tags != expected_tags).any():
            raise create_frame_mixing_error()
        if has_constants:
            values = operand.values[:, is_constant]
            if not ((values == values[0]) | np.isnan(values)).all():
                raise create_frame_mixing_error()
            constant = self.step.add_constant(values[0])
            if is_constant.all() and allow_uniform:
                return constant
            slots[is_constant] = constant.start if constant.is_uniform else constant.slots
        return self.step.gather_slots(slots)

    def resolve_result(self, tensor: Tensor) -> Span:
        """Return a result's span, disjoint from the inputs and states that the next step overwrites."""
        if tensor.dtype != self.dtype:
            raise LoweringError(f"it returns {tensor.dtype} for {self.dtype} inputs")
        self.mark_constant_folded(tensor)
        operand = self.read_operand(tensor).reshape(FRAME_COUNT, -1)
        return self.separate_from_sources(self.resolve_span(operand))

    def separate_from_sources(self, span: Span) -> Span:
        """Return `span`, or a copy of it if it overlaps an input or a state."""
        has_overlap = any(
            span.start < other.start + other.size and other.start < span.start + span.size
            for other in self.step.inputs + self.step.states
        )
        return self.step.gather_slots(span.slots, copy=True) if has_overlap else span

    def emit_map(self, function: str, operands: Sequence[TracedOperand]) -> Indices:
        """Emit an elementwise function, with broadcasting, and return the result's tags."""
        frames = reduce(np.maximum, [operand.frames for operand in operands])
        indices, tags = group_indices_by_frame(frames), np.full(frames.size, CONSTANT_TAG)
        distinct_indices = _select_distinct_entries(operands, frames.shape, indices)
        sources = tuple(
            self._resolve_operand(x, frames.shape, distinct_indices)
            for x in operands
            if indices.size
        )
        if indices.size < frames.size:  # the other entries are constant-folded
            self.mark_constant_folded(*(x.weight for x in operands if x.weight is not None))
        if indices.size:
            target = self.step.allocate_span(distinct_indices.shape[1])
            self.step.instructions.append(Map(target, function, sources))
            tags[indices.reshape(FRAME_COUNT, -1, target.size)] = create_tags(target.slots)[:, None]
        return tags.reshape(frames.shape)

    def _resolve_operand(
        self, operand: TracedOperand, shape: tuple[int, ...], indices: Indices
    ) -> Span:
        tags, values, weight = operand
        if weight is not None:
            flat_indices = np.arange(tags.size).reshape(tags.shape)
            weight_indices = _broadcast_flat(flat_indices, shape)[indices]
            if (weight_indices == weight_indices[0]).all():
                self.referenced_storages.add(weight.untyped_storage())
                return self.step.add_weight(weight, weight_indices[0], values)
            self.mark_constant_folded(weight)
        if not tags.ndim and tags < 0:
            return self.step.add_constant(values[None])
        broadcast_operand = TracedOperand(
            _broadcast_flat(tags, shape)[indices], _broadcast_flat(values, shape)[indices]
        )
        return self.resolve_span(broadcast_operand, allow_uniform=True)

    def emit_stack_sum(self, x: Tensor, axis: int) -> Indices | None:
        """Add the slices of `x` along `axis` without copying them, if each is a separate span."""
        tags = np.moveaxis(self.get_tags(x), axis, 0)
        if axis % x.ndim == x.ndim - 1 or not 1 < len(tags) <= _MAX_TERM_COUNT or tags.min() < 0:
            return None
        indices = group_indices_by_frame(tags[0] % FRAME_COUNT)
        terms = tags.reshape(len(tags), -1)[:, indices]
        slots = terms[:, 0] // FRAME_COUNT
        if (np.diff(slots) != 1).any() or (slots[1:, 0] - slots[:-1, -1] == 1).any():
            return None
        total, *spans = (self.resolve_span(TracedOperand(term, term)) for term in terms)
        target = self.step.allocate_span(total.size)
        for span in spans:
            self.step.instructions.append(Map(target, "add", (total, span)))
            total = target
        result_tags = np.empty(tags[0].size, np.int64)
        result_tags[indices] = create_tags(target.slots)
        return result_tags

    def emit_product(self, rows: TracedOperand, matrices: Sequence[Tensor]) -> Indices:
        """Emit `matrices[g] @ rows[g, r]` for each group `g` and row `r`, and return the tags."""
        group_count, row_count, width = rows.tags.shape
        output_size = matrices[0].shape[0]
        rows = rows.reshape(group_count * row_count, width)
        tags = np.full((group_count * row_count, output_size), CONSTANT_TAG)
        if (indices := group_indices_by_frame(rows.frames.max(axis=1))).size < len(tags):
            self.mark_constant_folded(*matrices)  # the other rows are constant-folded
        targets: dict[tuple[int, Span], Span] = {}  # equal rows share one product
        for row_indices in indices.T:
            matrix, *other_matrices = (
                matrices[group] for group in np.unique(row_indices // row_count)
            )
            if not all(
                matrix.is_set_to(other) or torch.equal(matrix, other) for other in other_matrices
            ):
                raise create_frame_mixing_error()
            if not all(map(matrix.is_set_to, other_matrices)):
                self.mark_constant_folded(matrix, *other_matrices)
            self.referenced_storages |= get_value_storages(matrix)
            source = self.resolve_span(rows.select_rows(row_indices))
            if (target := targets.get(key := (id(matrix), source))) is None:
                target = targets[key] = self.step.allocate_span(output_size)
                self.step.instructions.append(Product(target, matrix, source, self.step.zero_span))
            tags[row_indices] = create_tags(target.slots)
        return tags.reshape(group_count, row_count, output_size)
