"""Connects a fused run to torch's autograd.

The fused backward pass gives first derivatives for plain cotangents. For anything else, such as a
double backward or batched cotangents, it repeats the run on plain torch, with the same noise.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from resdag.engine import _torch
from resdag.engine.backends.cpu.adjoint import CpuAdjointExecutor, DifferentiableRun
from resdag.engine.backends.reference import run_on_torch
from resdag.engine.cache import ProgramCache
from resdag.engine.lowering.adjoint import find_graph_nodes, find_leaf_nodes
from resdag.engine.modes import ModuleSelector, hold_evaluation_mode
from resdag.engine.passes import scan_on_torch
from resdag.engine.schedule import Apply, Result, Schedule, States, Tensors

type Values = Sequence[Tensor | None]
type _Function = Callable[[Values], Values]  # it may also read the weights
type _Dependencies = tuple[frozenset[int], ...]


@dataclass
class _Call:
    """What the backward pass needs of a call, apart from its tensors."""

    executor: CpuAdjointExecutor
    run: DifferentiableRun
    schedule: Schedule
    cache: ProgramCache[Any]
    selector: ModuleSelector

    def __post_init__(self) -> None:
        adjoint = self.executor.adjoint
        self.input_count, self.weights = len(adjoint.forward.inputs), adjoint.weights
        self.argument_count = self.input_count + len(adjoint.forward.states)
        self.versions = list(map(_torch.get_version, adjoint.saved_weights))
        self.dependencies = _close_dependencies(
            adjoint.dependencies,
            self.input_count,
            len(adjoint.forward.outputs),
            0 in self.schedule.is_observed.tobytes(),
        )

    def require_saved_versions(self) -> None:
        for x, expected in zip(self.executor.adjoint.saved_weights, self.versions, strict=True):
            if (version := _torch.get_version(x)) != expected:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: a weight of shape {tuple(x.shape)} is at version "
                    f"{version}; expected version {expected} instead"
                )

    def can_repeat(self) -> bool:
        """Return True if the modules still compute the same function, and have no new hook."""
        cache = self.cache
        return (
            self.executor in cache.adjoint_executors.values()
            and cache.is_valid()
            and cache.snapshot.has_same_tensors()
            and not _torch.has_backward_hooks(cache.modules, self.weights)
        )

    def repeat_on_torch(self, arguments: Values) -> Values:
        if not self.can_repeat():
            raise RuntimeError(
                "This gradient repeats the forward pass on plain torch, but a weight, an attribute "
                "or a hook of the model has changed since. Compute the gradient first, or run the "
                "forward pass under resdag.engine.torch_only()"
            )
        inputs = [x for x in arguments[: self.input_count] if x is not None]
        apply: Apply = partial(self.cache.apply, scan_on_torch)
        states, modules = arguments[self.input_count :], filter(self.selector, self.cache.modules)
        if self.executor.adjoint.forward.noises:
            apply = partial(_apply_with_draws, apply, self.run.iterate_draws(inputs[0]))
        with torch.autocast("cpu", enabled=False), hold_evaluation_mode(modules):
            outputs, final_states = run_on_torch(apply, apply, inputs, states, self.schedule)
        return [*outputs, *final_states]


def run_differentiably(
    executor: CpuAdjointExecutor,
    cache: ProgramCache[Any],
    selector: ModuleSelector,
    inputs: Tensors,
    states: States,
    schedule: Schedule,
) -> Result:
    """Run `schedule` as one node of the autograd graph."""
    call = _Call(executor, DifferentiableRun(executor, inputs, schedule), schedule, cache, selector)
    # As on plain torch, the caller may overwrite its tensors before the backward pass.
    arguments = [x.clone() for x in inputs] + [
        x if x is None else x.to(inputs[0], copy=True) for x in states
    ]
    results = _FusedRun.apply(call, *arguments, *call.weights)
    output_count = len(results) - len(states)
    return list(results[:output_count]), list(results[output_count:])


class _FusedRun(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: _Call, *sources: Any) -> tuple[Tensor, ...]:
        arguments, count = sources[: call.argument_count], call.input_count
        (outputs, states), saved = call.run.run_forward(arguments[:count], arguments[count:])
        context.call, results = call, (*outputs, *states)
        context.set_materialize_grads(False)
        context.save_for_backward(*arguments, *saved)
        needed = {i for i, is_needed in enumerate(context.needs_input_grad[1:]) if is_needed}
        context.mark_non_differentiable(
            *(y for y, x in zip(results, call.dependencies, strict=True) if needed.isdisjoint(x))
        )
        return results

    @staticmethod
    def backward(context: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call: _Call = context.call
        saved = context.saved_tensors
        arguments, saved = saved[: call.argument_count], saved[call.argument_count :]
        call.require_saved_versions()
        on_torch = partial(
            _backpropagate, call.repeat_on_torch, call.weights, arguments, cotangents
        )
        if torch.is_grad_enabled() or not _are_plain(cotangents):
            return None, *on_torch()
        pairs = zip(call.dependencies, cotangents, strict=True)
        reached = frozenset[int]().union(*(x for x, cotangent in pairs if cotangent is not None))
        gradients = [
            x if index in reached and context.needs_input_grad[1 + index] else None
            for index, x in enumerate(
                call.run.run_backward(arguments[: call.input_count], saved, cotangents)
            )
        ]
        # Zeros replace absent cotangents. Times an infinite derivative, they give NaN unlike torch.
        output_count = len(call.executor.adjoint.forward.outputs)
        is_worth_repeating = not call.run.is_checkpointed or any(
            x is None for x in cotangents[:output_count]
        )
        if is_worth_repeating and any(map(_has_nan, gradients)) and call.can_repeat():
            return None, *on_torch()
        return None, *gradients


def _are_plain(cotangents: Values) -> bool:
    return not _torch.is_transform_active() and all(
        x is None
        or (
            type(x) in (Tensor, nn.Parameter)
            and x.layout == torch.strided
            and not _torch.is_batched_gradient(x)
        )
        for x in cotangents
    )


def _has_nan(x: Tensor | None) -> bool:
    return x is not None and not x.equal(x)


@lru_cache(1024)
def _close_dependencies(
    dependencies: _Dependencies, input_count: int, output_count: int, has_free_steps: bool
) -> _Dependencies:
    """Extend the dependencies of one step to those of a run, in which results become sources."""
    producers = {input_count + i: x for i, x in enumerate(dependencies[output_count:])}
    producers |= {0: dependencies[0]} if has_free_steps else {}

    def close(indices: frozenset[int]) -> frozenset[int]:
        extended = indices.union(*(producers.get(index, ()) for index in indices))
        return indices if extended == indices else close(extended)

    return tuple(map(close, dependencies))


class _DrawReplay(_torch.DispatchMode):
    def __init__(self, draws: Iterator[Tensor]) -> None:
        super().__init__()
        self._draws = draws

    def __torch_dispatch__(
        self, operator: _torch.Operator, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if operator.overloadpacket is torch.ops.aten.randn_like:
            return next(self._draws).reshape(args[0].shape).clone()
        return operator(*args, **kwargs or {})


def _apply_with_draws(
    apply: Apply, draws: Iterator[Tensor], inputs: Tensors, states: States
) -> Result:
    """Run one step at a time, which is the order of `draws`."""
    chunks = []
    with _DrawReplay(draws):
        for frames in zip(*(x.split(1, 1) for x in inputs), strict=True):
            outputs, states = final_result = apply([x.clone() for x in frames], states)
            chunks.append(outputs)
    return [torch.cat(y, 1) for y in zip(*chunks, strict=True)], final_result[1]


def _backpropagate(
    function: _Function, weights: Tensors, arguments: Values, cotangents: Values
) -> Values:
    """Return the gradients of `arguments` and `weights`, differentiably if gradients are enabled."""
    is_differentiable = torch.is_grad_enabled()
    vjp = partial(_compute_vjp, function, weights, len(arguments), is_differentiable)
    if not is_differentiable:
        return vjp([*_create_leaves(arguments), *cotangents])
    if find_leaf_nodes(find_graph_nodes(arguments)).keys().isdisjoint(map(id, weights)):
        return vjp([*(x if x is None else x.view_as(x) for x in arguments), *cotangents])
    if not _are_plain(cotangents):
        raise RuntimeError(
            "Batched gradients with create_graph=True do not support inputs or states that depend on "
            "the model's weights. Run the forward pass under resdag.engine.torch_only()"
        )
    return _IsolatedCall.apply(vjp, weights, *arguments, *cotangents, *weights)  # type: ignore[no-any-return]


@torch.enable_grad()
def _compute_vjp(
    function: _Function, weights: Tensors, argument_count: int, create_graph: bool, values: Values
) -> Values:
    arguments, cotangents = values[:argument_count], values[argument_count:]
    sources = {
        i: x for i, x in enumerate([*arguments, *weights]) if x is not None and x.requires_grad
    }
    pairs = [
        (y, cotangent)
        for y, cotangent in zip(function(arguments), cotangents, strict=True)
        if y is not None and y.requires_grad and cotangent is not None
    ]
    gradients: dict[int, Tensor] = {}
    if pairs and sources:
        results, used_cotangents = zip(*pairs, strict=True)
        options = {"create_graph": create_graph, "allow_unused": True}
        gradients.update(
            zip(
                sources,
                torch.autograd.grad(results, [*sources.values()], used_cotangents, **options),
                strict=True,
            )
        )
    return [gradients.get(index) for index in range(argument_count + len(weights))]


def _create_leaves(values: Values) -> Values:
    # Unlike `requires_grad_`, this is allowed under `vmap`.
    return [x if x is None else nn.Parameter(x.detach(), x.requires_grad) for x in values]


class _IsolatedCall(torch.autograd.Function):
    """Calls a function on new leaves, so that its gradients omit paths from weights to arguments."""

    @staticmethod
    def forward(context: Any, function: _Function, weights: Tensors, *values: Any) -> Values:
        arguments = values[: len(values) - len(weights)]
        context.function, context.weights = function, weights
        context.set_materialize_grads(False)
        context.save_for_backward(*arguments)
        return tuple(y if y is None else y.detach() for y in function(_create_leaves(arguments)))

    @staticmethod
    def backward(context: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        arguments = context.saved_tensors
        return None, None, *_backpropagate(context.function, context.weights, arguments, cotangents)
