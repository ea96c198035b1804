"""Lowers the ATen operations of one torch step, as they run, to a `Step`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from resdag.engine import _torch
from resdag.engine.fallback import FallbackCause, LoweringError
from resdag.engine.lowering.ir import Map, Span, Step, copy_to_numpy
from resdag.engine.lowering.rewrites import REWRITES
from resdag.engine.lowering.selections import check_slices, check_view
from resdag.engine.lowering.tracer import (
    BATCH_SIZE,
    CONSTANT_TAG,
    FRAME_COUNT,
    STEP_COUNT,
    TracedOperand,
    Tracer,
    create_frame_mixing_error,
    create_tags,
    group_indices_by_frame,
)
from resdag.engine.passes import Cell, Scan
from resdag.engine.schedule import Result, States, Tensors, find_tensors

type Args = tuple[Any, ...]  # the types depend on the operator
type Kwargs = dict[str, object]
type ScanApply = Callable[[Scan, Tensors, States], Result]

# Every fused executor implements these.
FUNCTIONS = frozenset(
    "add sub mul div pow fmod lerp where maximum minimum tanh sigmoid abs sqrt floor "
    "exp expm1 log log1p sin cos atan2 erf lt le gt ge eq ne".split()
)
# These only move entries, so running them on tags gives the result's tags.
_DATA_MOVEMENT_OPERATIONS = frozenset(
    "cat stack clone copy index index_select index_put gather roll flip repeat "
    "constant_pad_nd view_copy fill zero _to_copy index_copy index_fill scatter "
    "select_scatter slice_scatter".split()
)
# The positions of the arguments whose entries are moved, if not only the first.
_DATA_ARGUMENT_INDICES = {
    **dict.fromkeys(["copy", "fill", "select_scatter", "slice_scatter"], (0, 1)),
    "index_put": (0, 2),
    **dict.fromkeys(["index_copy", "index_fill", "scatter"], (0, 3)),
}
SHAPE_ONLY_OPERATIONS = frozenset(
    "zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty "
    "new_empty_strided is_same_size _has_same_storage_numel _new_zeros_with_same_feature_meta".split()
)
_UNINITIALIZED_OPERATIONS = frozenset(["empty", "empty_like", "new_empty"])
_VALUE_ACCESS_METHODS = frozenset(
    ["numpy", "tolist", "data_ptr", "__array__", "__dlpack__", "__repr__"]
)

# With these, code can depend on the autograd graph, which is not the same at every step.
_AUTOGRAD_ATTRIBUTES = frozenset(
    "requires_grad requires_grad_ grad grad_fn is_leaf register_hook retain_grad backward".split()
)


def map_nested(function: Callable[[object], object], value: object) -> Any:
    if isinstance(value, list | tuple):
        return [map_nested(function, entry) for entry in value]
    return function(value)


class LoweringMode(_torch.DispatchMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer
        self._expansion_stack: list[_torch.Operator] = []

    def __torch_dispatch__(
        self, op: _torch.Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        # This applies only within an expansion: autograd has decomposed all other composites.
        if kernel := _torch.get_composite_kernel(op):
            return self._expand_operation(op, kernel, False, args, kwargs)
        name = op.overloadpacket.__name__
        is_in_place = _torch.is_mutating(op) and torch.Tag.inplace_view not in op.tags
        if is_in_place:
            if (
                not name.endswith("_")
                or args[0].untyped_storage() not in self.tracer.created_storages
            ):
                raise LoweringError(f"it modifies a tensor that outlives the step ({op})")
            if args[0].untyped_storage() in self.tracer.referenced_storages:
                raise LoweringError(f"it modifies a matrix after using it ({op})")
            name = name[:-1]
        if name == "randn_like" and self.tracer.is_traced(args[0]):
            return self._lower_noise(args[0], dict(kwargs))
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise LoweringError(f"it draws random numbers ({op})")
        tensors = find_tensors(*args, *kwargs.values())
        if name in SHAPE_ONLY_OPERATIONS or not any(map(self.tracer.is_traced, tensors)):
            result = op(*args, **kwargs)
            if name in _UNINITIALIZED_OPERATIONS and result.layout == torch.strided:
                result.zero_()  # arbitrary values would differ between frames
            if name not in SHAPE_ONLY_OPERATIONS:
                self.tracer.mark_constant_folded(
                    *(x for x in tensors if x.is_sparse or not op.is_view)
                )
        else:
            result = self._lower_operation(op, name, is_in_place, args, kwargs)
        if not op.is_view or name == "lift_fresh":
            dense_results = (x for x in find_tensors(result) if x.layout == torch.strided)
            self.tracer.created_storages.update(x.untyped_storage() for x in dense_results)
        return result

    def _lower_operation(
        self, op: _torch.Operator, name: str, is_in_place: bool, args: Args, kwargs: Kwargs
    ) -> object:
        tracer = self.tracer
        shares_storage = op.is_view or torch.Tag.inplace_view in op.tags
        if shares_storage or name in ("_unsafe_view", "unsafe_split"):
            result = op(*args, **kwargs)
            for view in find_tensors(result):
                if view.dtype != args[0].dtype or not tracer.is_traced(view):
                    raise LoweringError(f"it reinterprets memory ({op})")
                if view.numel() < args[0].numel():
                    check_view(tracer, args[0], view)
            return result
        if name == "sum" and (total := self._lower_stack_sum(op, args, kwargs)) is not None:
            return total
        if name in REWRITES:
            result = self._expand_operation(op, REWRITES[name], is_in_place, args, kwargs)
            if result is not NotImplemented:
                return result
        if name in FUNCTIONS and not kwargs.get("rounding_mode"):
            operands = [tracer.read_operand(x) for x in args]
            result = op(*args, **kwargs)
            if result.dtype == torch.bool and name in ("add", "sub"):
                name = "maximum"
            tracer.set_tags(result, tracer.emit_map(name, operands))
            return result
        if name in ("mm", "bmm"):
            return self._lower_product(op, *args)
        if name in _DATA_MOVEMENT_OPERATIONS:
            tracer.mark_constant_folded(*find_tensors(*args, *kwargs.values()))
            return self._lower_data_movement(op, name, args, kwargs)
        if op in _torch.DECOMPOSITIONS and op not in self._expansion_stack:
            result = self._expand_operation(op, _torch.DECOMPOSITIONS[op], False, args, kwargs)
            if result is not NotImplemented:
                return result
        raise LoweringError(f"it uses {op}, which has no fused form")

    def _expand_operation(
        self,
        op: _torch.Operator,
        expansion: Callable[..., object],
        is_in_place: bool,
        args: Args,
        kwargs: Kwargs,
    ) -> object:
        self._expansion_stack.append(op)
        with self:
            result = expansion(*args, **kwargs)
            if is_in_place and result is not NotImplemented:
                result = args[0].copy_(result)
        self._expansion_stack.pop()
        return result

    def _lower_stack_sum(self, op: _torch.Operator, args: Args, kwargs: Kwargs) -> Tensor | None:
        x, axes, *_ = *args, None
        if len(axes or ()) != 1 or not x.is_floating_point() or not x.numel():
            return None
        if (tags := self.tracer.emit_stack_sum(x, axes[0])) is None:
            return None
        result: Tensor = op(*args, **kwargs)
        self.tracer.set_tags(result, tags)
        return result

    def _lower_product(self, op: _torch.Operator, left: Tensor, right: Tensor) -> Tensor:
        tracer = self.tracer
        if tracer.is_traced(left) and tracer.is_traced(right):
            with self:
                return (left[..., None] * right[..., None, :, :]).sum(-2)
        result: Tensor = op(left, right)
        if tracer.is_traced(left):
            with self:  # the transpose of a sparse matrix is a copy
                rows, matrices, target = left, right.transpose(-1, -2), result
        else:
            rows, matrices, target = right.mT, left, result.mT
        groups = list(matrices) if matrices.ndim == 3 else [matrices]
        operand = tracer.read_operand(rows).reshape(len(groups), *rows.shape[-2:])
        tracer.set_tags(
            target, tracer.emit_product(operand, [matrix.detach() for matrix in groups])
        )
        return result

    def _lower_data_movement(
        self, op: _torch.Operator, name: str, args: Args, kwargs: Kwargs
    ) -> Tensor:
        tracer = self.tracer
        data_indices = _DATA_ARGUMENT_INDICES.get(name, (0,))
        index_tensors = find_tensors([x for i, x in enumerate(args) if i not in data_indices])
        if "reduce" in kwargs or any(map(tracer.is_traced, index_tensors)):
            raise LoweringError(f"it uses a data-dependent index, or accumulates ({op})")

        def get_tags(x: object) -> Tensor | int:
            return torch.tensor(tracer.get_tags(x)) if isinstance(x, Tensor) else CONSTANT_TAG

        def move_to_cpu(x: object) -> object:
            return x.cpu() if isinstance(x, Tensor) else x

        tag_args = [
            map_nested(get_tags if i in data_indices else move_to_cpu, x)
            for i, x in enumerate(args)
        ]
        if name == "roll":
            # A shift that is a multiple of the traced length is no identity at other lengths.
            rolled_by_one = op(tag_args[0], [1] * len(tag_args[1]), *tag_args[2:])
            if (
                not torch.equal(rolled_by_one % FRAME_COUNT, tag_args[0] % FRAME_COUNT)
                and (tag_args[0] >= 0).all()
            ):
                raise create_frame_mixing_error()
        if name == "constant_pad_nd":
            tags = op(*tag_args[:2], CONSTANT_TAG)
        elif name == "zero":
            tags = tag_args[0].fill_(CONSTANT_TAG)
        else:
            tags = tag_args[0] if name == "_to_copy" else op(*tag_args, **kwargs)
        source = args[1 if name == "copy" else 0]
        result: Tensor = op(*args, **kwargs)
        if result.dtype == torch.bool and isinstance(source, Tensor) and source.dtype != torch.bool:
            operand = TracedOperand(tags.numpy(), copy_to_numpy(result))
            tags = torch.from_numpy(tracer.emit_map("ne", [operand, tracer.read_operand(0.0)]))
        tracer.set_tags(result, tags.numpy())
        return result

    def _lower_noise(self, like: Tensor, options: dict[str, Any]) -> Tensor:
        """Add a noise input to the step, without advancing its generator."""
        tracer = self.tracer
        indices = group_indices_by_frame(tracer.read_operand(like).frames)
        if indices.size != like.numel():
            raise LoweringError("it draws random numbers for constants")
        tracer.is_noise_batch_major &= bool(indices[:STEP_COUNT].max() < indices[STEP_COUNT:].min())
        tracer.step.noises.append(span := tracer.step.allocate_span(indices.shape[1]))
        tracer.step.noise_generators.append(options.pop("generator", None))
        tags = np.empty(like.numel(), np.int64)
        tags[indices] = create_tags(span.slots)
        tracer.set_tags(result := torch.zeros_like(like, **options), tags)
        self.tracer.created_storages.add(result.untyped_storage())
        return result


class ValueAccessMode(TorchFunctionMode):
    """Checks calls that bypass the dispatcher: value reads, and slices that cover a whole axis."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self._is_differentiated = tracer, torch.is_grad_enabled()

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        name = getattr(function, "__name__", "")
        if self._is_differentiated and _get_attribute_name(function) in _AUTOGRAD_ATTRIBUTES:
            message = f"it uses autograd itself ({_get_attribute_name(function)})"
            raise LoweringError(message, FallbackCause.GRADIENT)
        if name in _VALUE_ACCESS_METHODS:
            if self.tracer.is_traced(args[0]):
                raise LoweringError(f"it reads a tensor's values outside torch ({name})")
            self.tracer.mark_constant_folded(*find_tensors(args[0]))
        if name in ("__getitem__", "__setitem__"):
            check_slices(self.tracer, args[0], args[1] if isinstance(args[1], tuple) else args[1:2])
        return function(*args, **(kwargs or {}))


def _get_attribute_name(function: Callable[..., object]) -> str:
    is_accessor = getattr(function, "__name__", "") in ("__get__", "__set__")
    return getattr(getattr(function, "__self__", None) if is_accessor else function, "__name__", "")


class TracedPass(NamedTuple):
    """The tensors of one pass. States have the shape `(BATCH_SIZE * rows, STEP_COUNT, width)`."""

    inputs: list[Tensor]
    states: list[Tensor]
    outputs: list[Tensor]
    next_states: list[Tensor]


def trace_pass(
    mode: LoweringMode, apply: ScanApply, inputs: Tensors, state_count: int
) -> TracedPass:
    """Lower the operations of one pass. If gradients are enabled, its sources require them."""
    tracer, step, requires_grad = mode.tracer, mode.tracer.step, torch.is_grad_enabled()
    sources: dict[int, tuple[Tensor, Span]] = {}

    def scan(
        index: int, cell: Cell, drives: Tensors, _state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Run one step of the cell, with a separate state for each frame."""
        if drives[0].shape[1] != STEP_COUNT or drives[0].shape[0] % BATCH_SIZE:
            raise create_frame_mixing_error()
        with _torch.disable_modes():
            sources[index] = tracer.create_source(len(drives[0]) // BATCH_SIZE, cell.state_size)
            state = sources[index][0].requires_grad_(requires_grad)
        output, state = cell(cell.project_inputs(drives).flatten(0, 1), state.flatten(0, 1))
        return output.unflatten(0, (-1, STEP_COUNT)).clone(), state

    frames, spans = zip(*(tracer.create_source(1, x.shape[2]) for x in inputs), strict=True)
    step.inputs += spans
    for x in frames:
        x.requires_grad_(requires_grad)
    with ValueAccessMode(tracer), mode:
        outputs, next_states = apply(scan, frames, [None] * state_count)
    if len(sources) < state_count:
        raise LoweringError("one of its reservoirs is never called")
    if any(y.ndim < 3 or y.shape[:2] != (BATCH_SIZE, STEP_COUNT) for y in outputs):
        raise LoweringError("an output is not shaped (batch, time, features)")
    states = [sources[index][0] for index in range(state_count)]
    step.states += [sources[index][1] for index in range(state_count)]
    step.state_shapes += [(len(state) // BATCH_SIZE, state.shape[2]) for state in states]
    next_states = [y.reshape(x.shape) for x, y in zip(states, next_states, strict=True)]
    return TracedPass(list(frames), states, outputs, next_states)


def finish_step(tracer: Tracer, outputs: Tensors, next_states: Tensors) -> Step:
    """Return a copy of the tracer's step that computes these results, not yet simplified."""
    output_spans = list(map(tracer.resolve_result, outputs))
    updates = [
        tracer.resolve_result(state.unflatten(0, (BATCH_SIZE, -1)).transpose(1, 2))
        for state in next_states
    ]
    step = tracer.step.copy()
    step.outputs += output_spans
    step.output_shapes += [tuple(output.shape[2:]) for output in outputs]
    for state, update in zip(step.states, updates, strict=False):  # later ones accumulate in place
        step.instructions.append(Map(state, "copy", (update,)))
    step.runtime_storages = tracer.runtime_storages
    return step


def record_step(apply: ScanApply, inputs: Tensors, state_count: int) -> Step:
    """Lower `apply(scan, inputs, states)` for inputs of these widths, dtype and device."""
    tracer = Tracer(inputs[0].dtype, inputs[0].device)
    with torch.inference_mode(False), torch.no_grad():
        traced = trace_pass(LoweringMode(tracer), apply, inputs, state_count)
        step = finish_step(tracer, traced.outputs, traced.next_states)
    step.simplify()
    return step
