"""Lowers the sums over frames with which autograd computes the gradients of weights.

During the trace, a placeholder stands for each sum. The backward step accumulates the sum over the
whole run, and the linear operations that autograd applied to the placeholder run once at the end.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from resdag.engine import _torch
from resdag.engine.fallback import LoweringError
from resdag.engine.lowering.derived_weights import Operation, create_alias
from resdag.engine.lowering.ir import Indices, Map, Outer, Span, align_size
from resdag.engine.lowering.recorder import Args, Kwargs, map_nested
from resdag.engine.lowering.tracer import (
    FRAME_COUNT,
    TracedOperand,
    Tracer,
    create_frame_mixing_error,
    get_value_storages,
    group_indices_by_frame,
)
from resdag.engine.schedule import Tensors, find_tensors

# An outer product with more rows and columns is faster as one matrix product over all frames.
_MAX_ACCUMULATED_ROW_COUNT = 16
# For each operation, the sets of argument positions in which it is jointly linear.
_LINEAR_ARGUMENTS: dict[str, tuple[tuple[int, ...], ...]] = {
    **dict.fromkeys(["add", "sub"], ((0, 1),)),
    **dict.fromkeys(["mul", "mm", "bmm", "mv", "dot"], ((0,), (1,))),
    **dict.fromkeys(
        """t transpose permute view _unsafe_view expand squeeze unsqueeze slice select diagonal
        detach alias clone _to_copy _values sparse_mask neg div sum mean tril triu flip roll index
        index_select gather slice_backward select_backward diagonal_backward tanh_backward
        sigmoid_backward softplus_backward threshold_backward _softmax_backward_data
        _weight_norm_interface_backward""".split(),
        ((0,),),
    ),
}


class _Sum(NamedTuple):
    """Entry `indices[i]` of the flattened result is the sum of slot `i` of `source`."""

    source: Span
    indices: Indices


class _OuterSum(NamedTuple):
    """For each matrix of the result, the spans whose outer products it sums."""

    factors: list[list[tuple[Span, Span]]]
    entries: Indices | None = None


class _View(NamedTuple):
    """A strided part of the accumulators."""

    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    def __call__(self, totals: Tensors) -> Tensor:
        return totals[0].as_strided(*self)


class _SparseView(NamedTuple):
    """A sparse matrix whose values are a part of the accumulators."""

    values: _View
    indices: Tensor
    shape: torch.Size

    def __call__(self, totals: Tensors) -> Tensor:
        return torch.sparse_coo_tensor(
            self.indices, self.values(totals), self.shape, is_coalesced=True, check_invariants=False
        )


type _Term = _View | _SparseView | Callable[[Tensors], Tensor]


class WeightGradients(NamedTuple):
    """Computes the gradients of the weights from the totals of a backward run.

    Attributes:
        terms: For each placeholder's ID, a function of the totals.
        operations: The operations that follow.
        results: The placeholder of each weight's gradient.
    """

    terms: dict[int, _Term]
    operations: list[Operation]
    results: Tensors

    def copy_constants(self) -> "WeightGradients":
        """Return a copy that later updates of the weights do not affect."""
        ids = {*self.terms, *(id(x) for operation in self.operations for x in operation.results)}

        def copy_constant(x: object) -> object:
            return x.clone() if isinstance(x, Tensor) and id(x) not in ids else x

        operations = [x._replace(args=map_nested(copy_constant, x.args)) for x in self.operations]
        return self._replace(operations=operations)

    def evaluate(self, totals: Tensors) -> list[Tensor]:
        """`totals[0]` holds the accumulators, and each other the product of a pair of outputs."""
        values = {key: term(totals) for key, term in self.terms.items()}
        for operator, args, kwargs, placeholders in self.operations:
            result = operator(*[values.get(id(x), x) for x in args], **kwargs)
            values.update(zip(map(id, placeholders), find_tensors(result), strict=True))
        gradients = (values[id(placeholder)] for placeholder in self.results)
        return [x if x.is_sparse else x.contiguous() for x in gradients]


class FrameSums:
    """The sums over frames of one trace, and the operations on them."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._sums: list[tuple[Tensor, _Sum | _OuterSum]] = []
        self._operations: list[Operation] = []
        self._storages: set[torch.UntypedStorage] = set()
        self._outer_sums: dict[int, _OuterSum] = {}  # also of transposed placeholders

    def contains(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor) and bool(self._storages & get_value_storages(tensor))

    def lower_sum(self, x: Tensor, dim: Sequence[int] | None, keepdim: bool) -> Tensor | None:
        """Return a placeholder for `x.sum(dim, keepdim)`, or None if that sums within frames."""
        axes = sorted(axis % x.ndim for axis in dim or range(x.ndim))
        shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdim or i not in axes]
        order = [axis for axis in range(x.ndim) if axis not in axes] + axes
        operand = self._tracer.read_operand(x.permute(order)).reshape(math.prod(shape), -1)
        if not _has_several_frames(operand):
            return None
        if operand.values[operand.tags < 0].any():
            raise create_frame_mixing_error()
        positions = group_indices_by_frame(operand.frames)
        indices = positions // operand.tags.shape[1]
        if (indices != indices[0]).any():
            raise create_frame_mixing_error()
        source = self._tracer.resolve_span(operand.reshape(-1).select_rows(positions))
        return self._add_placeholder(x.new_zeros(()).expand(shape), _Sum(source, indices[0]))

    def lower_product(self, left: Tensor, right: Tensor) -> Tensor | None:
        """Return a placeholder for `left @ right`, or None if that sums within frames."""
        tracer, length = self._tracer, left.shape[-1]
        operands = [
            tracer.read_operand(x).reshape(-1, length, x.shape[-1]) for x in (left.mT, right)
        ]
        frames = np.maximum(*(x.frames.max(2) for x in operands))
        if not _has_several_frames(TracedOperand(frames, frames)):
            return None
        factors = []
        for group, group_frames in enumerate(frames):
            if (row_indices := group_indices_by_frame(group_frames)).size < length:
                raise create_frame_mixing_error()
            lefts, rights = (
                [tracer.resolve_span(x.select_rows(group).select_rows(i)) for i in row_indices.T]
                for x in operands
            )
            factors.append(list(zip(lefts, rights, strict=True)))
        tracer.mark_constant_folded(left, right)
        placeholder = left.new_zeros(()).expand(*left.shape[:-1], right.shape[-1])
        self._outer_sums[id(placeholder)] = outer_sum = _OuterSum(factors)
        return self._add_placeholder(placeholder, outer_sum)

    def _add_placeholder(self, placeholder: Tensor, frame_sum: _Sum | _OuterSum) -> Tensor:
        self._sums.append((placeholder, frame_sum))
        self._storages |= get_value_storages(placeholder)
        return placeholder

    def record(self, operator: _torch.Operator, args: Args, kwargs: Kwargs) -> object:
        """Run an operation on placeholders, which must commute with the sum over time steps."""
        name, tensors = operator.overloadpacket.__name__, find_tensors(args, kwargs)
        positions = tuple(index for index, x in enumerate(args) if self.contains(x))
        is_linear = positions in _LINEAR_ARGUMENTS.get(name, ()) and not kwargs.get("rounding_mode")
        if name == "where":  # as for `clamp` and `maximum`
            is_linear = 0 not in positions and all(
                self.contains(x) or _is_zero_constant(self._tracer, x) for x in args[1:]
            )
        if not is_linear or any(map(self._tracer.is_traced, tensors)):
            raise LoweringError(f"the gradient of a weight passes through {operator}")
        outer_sum = self._outer_sums.get(id(args[0]))
        if name == "sparse_mask" and outer_sum and args[1].is_sparse and args[1].is_coalesced():
            entries = args[1].indices().numpy(force=True).copy()
            return self._add_placeholder(args[1] * 0, outer_sum._replace(entries=entries))
        result = operator(*args, **kwargs)
        if name == "t" and outer_sum:
            factors = [[(right, left) for left, right in pairs] for pairs in outer_sum.factors]
            self._outer_sums[id(result)] = _OuterSum(factors)
        if name in ("view", "_unsafe_view"):  # the real tensor has other strides
            operator = torch.ops.aten.reshape.default
        self._tracer.referenced_storages |= get_value_storages(*tensors)
        self._storages |= get_value_storages(*(results := find_tensors(result)))
        args = tuple(x if self.contains(x) else map_nested(create_alias, x) for x in args)
        self._operations.append(Operation(operator, args, kwargs, results))
        return result

    def finish(self, gradients: Tensors) -> WeightGradients:
        """Add one state for the accumulators, and two outputs for each large outer product."""
        step = self._tracer.step
        operations, live_ids = self._select_live(self._operations, gradients)
        known_ids = {id(x) for x, _ in self._sums} | {id(y) for x in operations for y in x.results}
        if not live_ids <= known_ids:
            raise LoweringError("the gradient of a weight is not a sum over time steps")
        sums = [(x, frame_sum) for x, frame_sum in self._sums if id(x) in live_ids]
        terms = {
            id(x): self._emit_factors(x.shape, frame_sum)
            for x, frame_sum in sums
            if isinstance(frame_sum, _OuterSum) and _is_large(x)
        }
        origin = step.size
        for placeholder, frame_sum in sums:
            if id(placeholder) not in terms:
                terms[id(placeholder)] = self._emit_accumulation(
                    placeholder.shape, frame_sum, origin
                )
        step.allocate_span(int(step.size == origin))
        step.states.append(Span(origin, step.size - origin))
        step.state_shapes.append((1, step.size - origin))
        operations = _fold_views(terms, operations, torch.empty(step.size - origin, device="cpu"))
        operations, live_ids = self._select_live(operations, gradients)
        return WeightGradients(
            {k: terms[k] for k in live_ids & terms.keys()}, operations, gradients
        )

    def _select_live(
        self, operations: list[Operation], gradients: Tensors
    ) -> tuple[list[Operation], set[int]]:
        """Return the operations, and the IDs of the placeholders, that `gradients` depend on."""
        live_ids, live_operations = set(map(id, gradients)), []
        for operation in reversed(operations):
            if not live_ids.isdisjoint(map(id, operation.results)):
                live_operations.append(operation)
                live_ids.update(id(x) for x in operation.args if self.contains(x))
        return live_operations[::-1], live_ids

    def _emit_factors(self, shape: torch.Size, outer_sum: _OuterSum) -> _Term:
        step, factors = self._tracer.step, outer_sum.factors
        for side, width in enumerate(shape[-2:]):
            slots = np.concatenate([pair[side].slots for pairs in factors for pair in pairs])
            step.outputs.append(self._tracer.separate_from_sources(step.gather_slots(slots)))
            step.output_shapes.append((len(factors), len(factors[0]), width))
        index = len(step.outputs) // 2
        return lambda totals: totals[index].view(shape)

    def _emit_accumulation(
        self, shape: torch.Size, frame_sum: _Sum | _OuterSum, origin: int
    ) -> _Term:
        """`origin` is the first slot of the accumulators."""
        step = self._tracer.step
        offset = step.size - origin
        if isinstance(frame_sum, _Sum):
            target = step.allocate_span(frame_sum.source.size)
            step.instructions.append(Map(target, "add", (target, frame_sum.source)))
            if np.array_equal(frame_sum.indices, np.arange(shape.numel())):
                return _View(shape, torch.empty(shape, device="cpu").stride(), offset)
            indices, view = (
                torch.from_numpy(frame_sum.indices.copy()),
                _View([target.size], [1], offset),
            )
            return lambda totals: totals[0].new_zeros(shape).put_(indices, view(totals), True)
        if (entries := frame_sum.entries) is not None:
            target = step.allocate_span(entries.shape[1])
            step.instructions += [Outer(target, *pair, entries) for pair in frame_sum.factors[0]]
            indices, view = torch.from_numpy(entries.copy()), _View([target.size], [1], offset)
            return _SparseView(view, indices, shape)
        order = -1 if shape[-2] > shape[-1] else 1  # the longer factor fills the vectors
        height, width = shape[-2:][::order]
        for pairs in frame_sum.factors:
            target = step.allocate_span(height * align_size(width))
            step.instructions += [
                Outer(target, pair[::order][0], pair[::order][1]) for pair in pairs
            ]
        return _View(shape, (target.size, *(align_size(width), 1)[::order])[-len(shape) :], offset)


def _fold_views(
    terms: dict[int, _Term], operations: list[Operation], accumulators: Tensor
) -> list[Operation]:
    """Turn each view of a `_View` into one of `terms`, and return the other operations."""
    remaining_operations = []
    for operation in operations:
        operator, (first, *args), kwargs, placeholders = operation
        term = terms.get(id(first))
        if operator is _torch.SPARSE_VALUES_OPERATOR and isinstance(term, _SparseView):
            terms[id(placeholders[0])] = term.values
            continue
        if operator.is_view and isinstance(term, _View):
            view = operator(term([accumulators]), *args, **kwargs)
            if view.untyped_storage() is accumulators.untyped_storage():
                terms[id(placeholders[0])] = _View(view.shape, view.stride(), view.storage_offset())
                continue
        remaining_operations.append(operation)
    return remaining_operations


def _has_several_frames(operand: TracedOperand) -> bool:
    frames = operand.frames
    return bool((frames.max(1) > np.where(frames < 0, FRAME_COUNT, frames).min(1)).any())


def _is_large(placeholder: Tensor) -> bool:
    return not placeholder.is_sparse and min(placeholder.shape[-2:]) > _MAX_ACCUMULATED_ROW_COUNT


def _is_zero_constant(tracer: Tracer, x: Tensor) -> bool:
    return x.untyped_storage() in tracer.created_storages and not x.any()
