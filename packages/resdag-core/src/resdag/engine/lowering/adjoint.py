"""Reverse mode: lowers a pass together with what torch's autograd computes for it.

No derivative is written here. The backward step is `torch.autograd.grad` of one step, so it has the
custom gradients of the model, and it reads the expensive intermediate results from a tape.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge, saved_tensors_hooks

from resdag.engine import _torch
from resdag.engine.fallback import FallbackCause, LoweringError
from resdag.engine.lowering.derived_weights import DerivedWeights
from resdag.engine.lowering.frame_sums import FrameSums, WeightGradients
from resdag.engine.lowering.ir import Instruction, Map, Product, Step, get_read_slots
from resdag.engine.lowering.recorder import (
    SHAPE_ONLY_OPERATIONS,
    Args,
    Kwargs,
    LoweringMode,
    ScanApply,
    TracedPass,
    ValueAccessMode,
    finish_step,
    trace_pass,
)
from resdag.engine.lowering.tracer import Tracer, get_value_storages
from resdag.engine.schedule import Tensors, find_tensors

_EXPENSIVE_FUNCTIONS = frozenset("tanh sigmoid exp expm1 log log1p sin cos atan2 erf pow".split())
_MAX_RECOMPUTED_COLUMN_COUNT = 16


@dataclass
class Adjoint:
    """The two steps of a differentiable run.

    *Sources* are the inputs, states and weights, and *results* are the outputs and next states.

    Attributes:
        forward: The system's step, which also writes the tape.
        backward: The step that runs in reverse time. Its inputs are a flag that is 1 in free steps,
            the drivers, the noises and the cotangents of the outputs. Its states are the cotangents
            of the feedback and of the states, and the accumulators of `weight_gradients`. Its
            outputs are the pairs of factors of `weight_gradients`, and the gradients of the inputs.
        weights: The leaf tensors that receive gradients.
        saved_weights: The tensors that torch would have saved for the backward pass.
        weight_gradients: Computes the gradients of `weights`.
        derived_weights: The tensors to recompute after an update of `weights`.
        dependencies: For each result, the indices of the sources that it has a gradient for.
        has_custom_function: Whether the pass applies an `autograd.Function`.
    """

    forward: Step
    backward: Step
    weights: list[Tensor]
    saved_weights: list[Tensor]
    weight_gradients: WeightGradients
    derived_weights: DerivedWeights
    dependencies: tuple[frozenset[int], ...]
    has_custom_function: bool


class _AdjointMode(LoweringMode):
    """Also records the operations before and after those of a frame."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        self.derived_weights = DerivedWeights()
        self.frame_sums: FrameSums | None = None  # only the backward pass may sum over frames

    def __torch_dispatch__(
        self, op: _torch.Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs, name, tracer, sums = (
            kwargs or {},
            op.overloadpacket.__name__,
            self.tracer,
            self.frame_sums,
        )
        if name in SHAPE_ONLY_OPERATIONS or _torch.get_composite_kernel(op):
            return super().__torch_dispatch__(op, types, args, kwargs)
        tensors = find_tensors(args, kwargs)
        constants = [x for x in tensors if not tracer.is_traced(x)]
        self.derived_weights.storages |= get_value_storages(
            *(x for x in constants if x.requires_grad)
        )
        if sums and any(map(sums.contains, constants)):
            return sums.record(op, args, kwargs)
        if len(constants) == len(tensors) and any(map(self.derived_weights.contains, constants)):
            return self.derived_weights.record(tracer, op, args, kwargs)
        placeholder = None
        if sums and not constants and name in ("mm", "bmm"):
            placeholder = sums.lower_product(*args)
        elif sums and not constants and name == "sum" and args[0].is_floating_point():
            placeholder = sums.lower_sum(args[0], args[1] if args[1:] else None, any(args[2:]))
        if placeholder is None:
            return super().__torch_dispatch__(op, types, args, kwargs)
        return placeholder


def find_graph_nodes(tensors: Iterable[Tensor | None]) -> list[Node]:
    """Return the nodes of the autograd graph of `tensors`."""
    nodes = [get_gradient_edge(x).node for x in tensors if x is not None and x.requires_grad]
    visited = set(nodes)
    for node in nodes:
        for child, _ in node.next_functions:
            if child is not None and child not in visited:
                visited.add(child)
                nodes.append(child)
    return nodes


def find_leaf_nodes(nodes: Iterable[Node]) -> dict[int, Node]:
    """Return the nodes that accumulate the gradient of a leaf tensor, by that tensor's ID."""
    return {id(node.variable): node for node in nodes if hasattr(node, "variable")}


def _unpack_tensor(entry: tuple[Tensor, int]) -> Tensor:
    """Torch does not check the version of a tensor that is saved through hooks."""
    if _torch.get_version(entry[0]) != entry[1]:
        raise LoweringError("it modifies a tensor that its gradient needs", FallbackCause.GRADIENT)
    return entry[0]


def record_adjoint(
    apply: ScanApply,
    run_monitored: Callable[[Callable[[], Any]], Any],
    inputs: Tensors,
    state_count: int,
    known_tensors: Sequence[Tensor],
) -> Adjoint:
    """Lower `apply` and its gradient. `known_tensors` must come to include all that they read."""
    mode = _AdjointMode(tracer := Tracer(inputs[0].dtype, inputs[0].device))
    saved_storages: set[torch.UntypedStorage] = set()

    def pack_tensor(x: Tensor) -> tuple[Tensor, int]:
        with _torch.disable_modes():
            saved_storages.update(get_value_storages(x))
            return x.detach(), _torch.get_version(x)

    # The hooks also hide the trace from the caller's hooks, such as those of `checkpoint`.
    with torch.enable_grad(), saved_tensors_hooks(pack_tensor, _unpack_tensor):
        traced = trace_pass(mode, apply, inputs, state_count)
        graphs = [find_graph_nodes([y]) for y in (*traced.outputs, *traced.next_states)]
    with torch.no_grad():
        forward = finish_step(tracer, traced.outputs, traced.next_states)
    leaf_ids = [set(find_leaf_nodes(nodes)) for nodes in graphs]
    weights = [x for x in known_tensors if any(id(x) in ids for ids in leaf_ids)]
    sources = [*traced.inputs, *traced.states, *weights]
    if any(ids.difference(map(id, sources)) for ids in leaf_ids) or not all(
        x.is_leaf for x in known_tensors
    ):
        raise LoweringError(
            "it reads a tensor that is part of another graph", FallbackCause.GRADIENT
        )
    if _torch.has_backward_hooks((), weights):
        raise LoweringError("a weight has a backward hook", FallbackCause.HOOK)
    if not tracer.is_noise_batch_major:
        raise LoweringError("its noise does not have the batch as its first axis")
    backward, weight_gradients = _record_backward(mode, run_monitored, traced, weights)
    if not mode.derived_weights.storages.isdisjoint(tracer.constant_folded_storages):
        raise LoweringError("it copies a trainable weight into the features")
    _add_tape(forward, backward)
    forward.runtime_storages = tracer.runtime_storages
    return Adjoint(
        forward,
        backward,
        weights,
        [x for x in known_tensors if not saved_storages.isdisjoint(get_value_storages(x))],
        weight_gradients,
        mode.derived_weights,
        tuple(frozenset(i for i, x in enumerate(sources) if id(x) in ids) for ids in leaf_ids),
        any(isinstance(node, BackwardCFunction) for nodes in graphs for node in nodes),
    )


def _is_expensive(instruction: Instruction) -> bool:
    if isinstance(instruction, Product):
        return instruction.source.size > _MAX_RECOMPUTED_COLUMN_COUNT
    return isinstance(instruction, Map) and instruction.function in _EXPENSIVE_FUNCTIONS


def _add_tape(forward: Step, backward: Step) -> None:
    """Store the values that `backward` reads and cannot cheaply recompute, and simplify both."""
    expensive = {id(x): x.target for x in forward.instructions if _is_expensive(x)}
    backward.instructions = [x for x in backward.instructions if id(x) not in expensive]
    backward.simplify()
    is_read = np.zeros(backward.size, bool)
    reads = [slots for x in backward.instructions for slots in get_read_slots(x)]
    is_read[np.concatenate([*reads, *(span.slots for span in backward.outputs)])] = True
    spans = [forward.inputs[0], *forward.states, *expensive.values()]
    forward.tape_stores = backward.tape_loads = [
        x for x in spans if is_read[x.slots].any()
    ] or spans[:1]
    forward.simplify()


def _record_backward(
    mode: _AdjointMode,
    run_monitored: Callable[[Callable[[], Any]], Any],
    traced: TracedPass,
    weights: Tensors,
) -> tuple[Step, WeightGradients]:
    tracer, step, feedback = mode.tracer, mode.tracer.step, traced.inputs[0]
    flag, flag_span = tracer.create_source(1, 1)
    tracer.set_tags(is_free := flag.bool(), tracer.get_tags(flag))
    output_sources = [tracer.create_source(1, y[0, 0].numel()) for y in traced.outputs]
    step.state_shapes.insert(0, (1, feedback.shape[2]))
    state_sources = [tracer.create_source(*shape) for shape in step.state_shapes]
    step.inputs = [flag_span, *step.inputs[1:], *step.noises, *(s for _, s in output_sources)]
    step.states, step.noises = [span for _, span in state_sources], []
    results, sources = [*traced.outputs, *traced.next_states], [*traced.inputs, *traced.states]
    cotangents = [
        x.view(y.shape)
        for (x, _), y in zip(output_sources + state_sources[1:], results, strict=True)
    ]
    # With edges instead of tensors, `ValueAccessMode` stays active in a custom `backward`.
    indices = [index for index, y in enumerate(results) if y.requires_grad]
    with torch.enable_grad():
        result_edges = [get_gradient_edge(results[index]) for index in indices]
        source_edges = list(map(get_gradient_edge, sources))
        leaf_nodes = find_leaf_nodes(
            find_graph_nodes(results)
        )  # `get_gradient_edge` needs a dense one
        source_edges += [GradientEdge(leaf_nodes[id(x)], 0) for x in weights]
    if not indices:
        raise LoweringError("its results have no gradient", FallbackCause.GRADIENT)
    mode.frame_sums = FrameSums(tracer)
    with torch.no_grad():
        with mode:
            if cotangents[0].shape == feedback.shape:  # the next step may have read this output
                cotangents[0] = cotangents[0] + state_sources[0][0]
            with ValueAccessMode(tracer):
                arguments = result_edges, source_edges, [cotangents[index] for index in indices]
                gradients = run_monitored(
                    partial(torch.autograd.grad, *arguments, allow_unused=True)
                )
            source_gradients = [
                torch.zeros_like(x) if gradient is None else gradient
                for x, gradient in zip(sources, gradients, strict=False)
            ]
            fed_back = torch.where(is_free, source_gradients[0], 0)
            source_gradients[0] = torch.where(is_free, 0, source_gradients[0])
        weight_gradients = gradients[len(sources) :]
        if step.noises or any(map(mode.frame_sums.contains, source_gradients)):
            raise LoweringError("its gradient is random, or mixes time steps or batch members")
        program, input_count = mode.frame_sums.finish(weight_gradients), len(traced.inputs)
        next_states = [fed_back, *source_gradients[input_count:]]
        return finish_step(tracer, source_gradients[:input_count], next_states), program
