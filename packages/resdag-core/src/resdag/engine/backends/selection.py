"""Selects the executor of a system for given inputs, or the reason to run on plain torch."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from resdag._kernels.availability import is_jit_enabled
from resdag.engine import _torch
from resdag.engine.cache import MAX_CHECK_LENGTH, ProgramCache
from resdag.engine.fallback import GRADIENT_REQUIRED, Fallback, FallbackCause, LoweringError
from resdag.engine.generators import DrawLog
from resdag.engine.guards import Snapshot
from resdag.engine.modes import (
    ModuleSelector,
    find_context_fallback,
    hold_evaluation_mode,
    mode_lock,
)
from resdag.engine.passes import scan_on_torch
from resdag.engine.schedule import Executor, Tensors
from resdag.engine.storage_versions import register_alias

if TYPE_CHECKING:
    from resdag.engine.backends.cpu.adjoint import CpuAdjointExecutor
    from resdag.engine.lowering.adjoint import Adjoint
    from resdag.engine.lowering.ir import Step
    from resdag.engine.purity.monitor import PurityMonitor
    from resdag.engine.purity.shapes import ShapeCheck

GPU_DEVICE_TYPES = {"cuda"}
_FUSED_DTYPES = (torch.float32, torch.float64)
_TYPICAL_SHAPES = ((1, 1), (1, 1024))  # so that `explain()` need not know the real one
_JIT_DISABLED = Fallback(FallbackCause.BACKEND_FAILURE, "NUMBA_DISABLE_JIT is set")
type Selection[E] = tuple[E | Fallback, "ShapeCheck | None"]


def requires_gradient(tensors: Iterable[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def select_executor[R: nn.Module](
    cache: ProgramCache[R], selector: ModuleSelector, inputs: Tensors
) -> Selection[Executor]:
    """Return a cached or new executor, with the modules of `selector` in evaluation mode.

    If a shape check comes with it, the executor is valid only at the shapes that it accepts.
    """
    if fallback := _find_fallback(cache, inputs):
        return fallback, None
    if not cache.snapshot.has_same_tensors():
        cache.invalidate_stale_entries()
    key = (selector, inputs[0].dtype, inputs[0].device, *[x.shape[2] for x in inputs])
    if (executor := cache.executors.get(key)) is None:
        with mode_lock:
            cache.snapshot.watch_tensors(start_again=False)
            step = cache.steps.get(key) or _trace_step(cache, selector, inputs, key)
            executor = cache.executors[key] = _build_executor(cache, selector, step, inputs)
            if not isinstance(step, Fallback):
                cache.steps[key] = step
        if requires_gradient(cache.snapshot.tensors):  # the trace may have found further tensors
            return GRADIENT_REQUIRED, None
    return _attach_shape_check(cache, key, executor, inputs)


def select_adjoint_executor[R: nn.Module](
    cache: ProgramCache[R], selector: ModuleSelector, inputs: Tensors
) -> "Selection[CpuAdjointExecutor]":
    """Select as `select_executor` does, which must have returned an executor or `GRADIENT_REQUIRED`."""
    if fallback := _find_input_fallback(inputs) or _find_gradient_fallback(cache, inputs):
        return fallback, None
    prefix = (selector, inputs[0].dtype, *[x.shape[2] for x in inputs])
    key = prefix, *[x.requires_grad for x in cache.snapshot.tensors]
    if isinstance(adjoint := cache.adjoints.get(key), Fallback):
        return adjoint, None
    if not cache.snapshot.has_same_tensors():
        cache.invalidate_stale_entries()
    if (executor := cache.adjoint_executors.get(key)) is None:
        from resdag.engine.backends.cpu.adjoint import CpuAdjointExecutor

        with mode_lock:
            cache.snapshot.watch_tensors(start_again=False)
            adjoint = cache.adjoints.get(key) or _trace_adjoint(cache, selector, inputs, key)
            cache.adjoints[key] = adjoint
            if isinstance(adjoint, Fallback):
                return adjoint, None
            executor = cache.adjoint_executors[key] = CpuAdjointExecutor(adjoint)
    return _attach_shape_check(cache, key, cast("CpuAdjointExecutor", executor), inputs)


def _attach_shape_check[R: nn.Module, E](
    cache: ProgramCache[R], key: Hashable, executor: E | Fallback, inputs: Tensors
) -> Selection[E]:
    if not cache.shape_checks or key not in cache.shape_checks or isinstance(executor, Fallback):
        return executor, None
    check, fallback = cache.shape_checks[key]
    return (executor, check) if check.accepts(*inputs[0].shape[:2]) else (fallback, None)


def _find_fallback[R: nn.Module](cache: ProgramCache[R], inputs: Tensors) -> Fallback | None:
    if fallback := find_context_fallback():
        return fallback
    if cache.hooked_modules:
        name = type(cache.hooked_modules[0]).__name__
        return Fallback(FallbackCause.HOOK, f"{name} has a forward hook")
    if requires_gradient([*inputs, *cache.snapshot.tensors]):
        return GRADIENT_REQUIRED
    return _find_input_fallback(inputs)


def _find_gradient_fallback[R: nn.Module](
    cache: ProgramCache[R], inputs: Tensors
) -> Fallback | None:
    if inputs[0].device.type in GPU_DEVICE_TYPES:
        return Fallback(FallbackCause.GRADIENT, "gradients are fused only on the CPU")
    if _torch.has_backward_hooks(cache.modules, cache.snapshot.tensors):
        return Fallback(FallbackCause.HOOK, "a module or a weight has a backward hook")
    if torch.is_anomaly_enabled() or _torch.is_parametrization_cached():
        return Fallback(FallbackCause.GRADIENT, "anomaly detection or parametrize.cached is active")
    return None if is_jit_enabled() else _JIT_DISABLED


def _find_input_fallback(inputs: Tensors) -> Fallback | None:
    dtype, device = inputs[0].dtype, inputs[0].device
    # `device.type` builds a string, which is slow beside a short call.
    if dtype not in _FUSED_DTYPES or not (inputs[0].is_cpu or device.type in GPU_DEVICE_TYPES):
        message = f"there is no fused executor for {dtype} on {device.type}"
        return Fallback(FallbackCause.UNSUPPORTED_INPUT, message)
    for x in inputs:
        is_plain = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
        if not is_plain or x.dtype != dtype or x.device != device or x.is_neg():
            message = "the inputs are not plain tensors of one dtype and device"
            return Fallback(FallbackCause.UNSUPPORTED_INPUT, message)
    return None


@contextmanager
def _create_monitor[R: nn.Module](
    cache: ProgramCache[R], selector: ModuleSelector
) -> "Iterator[PurityMonitor]":
    """Enter the modes of a trace. The monitor adds what the code reads to the cache's guards."""
    from resdag.engine.purity.monitor import PurityMonitor

    with mode_lock, hold_evaluation_mode(filter(selector, cache.modules)), torch.no_grad():
        try:
            yield PurityMonitor(
                cache.reads, cache.snapshot, Snapshot(cache.layers).attributes, cache.cells
            )
        finally:
            cache.snapshot.watch_tensors(start_again=False)


def _run_monitored[R: nn.Module, T](
    cache: ProgramCache[R], selector: ModuleSelector, function: Callable[[], T]
) -> T:
    with _create_monitor(cache, selector) as monitor:
        return monitor.run(function)


def _trace_step[R: nn.Module](
    cache: ProgramCache[R], selector: ModuleSelector, inputs: Tensors, key: Hashable
) -> "Step | Fallback":
    from resdag.engine.lowering.recorder import record_step

    try:
        with _create_monitor(cache, selector) as monitor:
            step = record_step(
                lambda *args: monitor.run(partial(cache.apply, *args)), inputs, cache.state_count
            )
        _register_weights(step)
        return _add_shape_check(cache, selector, inputs, key, monitor) or step
    except Exception as error:
        return _convert_to_fallback(error)


def _trace_adjoint[R: nn.Module](
    cache: ProgramCache[R], selector: ModuleSelector, inputs: Tensors, key: Hashable
) -> "Adjoint | Fallback":
    from resdag.engine.lowering.adjoint import record_adjoint

    try:
        with (
            _create_monitor(cache, selector) as monitor,
            _create_monitor(cache, selector) as backward_monitor,
        ):
            adjoint = record_adjoint(
                lambda *args: monitor.run(partial(cache.apply, *args)),
                backward_monitor.run,
                inputs,
                cache.state_count,
                cache.snapshot.tensors,
            )
        shape_reader = monitor.shape_reader or backward_monitor.shape_reader
        if adjoint.has_custom_function and shape_reader:  # no check runs its `backward`
            message = f"{shape_reader} may pass the batch size or the length to a gradient"
            return Fallback(FallbackCause.TIME_DEPENDENCE, message)
        _register_weights(adjoint.forward)
        _register_weights(adjoint.backward)
        return _add_shape_check(cache, selector, inputs, key, monitor) or adjoint
    except Exception as error:
        return _convert_to_fallback(error)


def _register_weights(step: "Step") -> None:
    from resdag.engine.lowering.ir import Product

    matrices = [x.matrix for x in step.instructions if isinstance(x, Product)]
    for tensor in [*matrices, *(weight for _, weight, _ in step.weights)]:
        register_alias(tensor)


def _add_shape_check[R: nn.Module](
    cache: ProgramCache[R],
    selector: ModuleSelector,
    inputs: Tensors,
    key: Hashable,
    monitor: "PurityMonitor",
) -> Fallback | None:
    """Store a check if the traced code may read a shape. Return a fallback if typical ones fail."""
    from resdag.engine.lowering.tracer import BATCH_SIZE, STEP_COUNT
    from resdag.engine.purity.shapes import ShapeCheck

    cache.shape_checks.pop(key, None)
    if monitor.shape_reader is None:
        return None
    check = ShapeCheck(
        cache.apply,
        partial(_run_monitored, cache, selector),
        inputs,
        cache.state_count,
        (BATCH_SIZE, STEP_COUNT),
        monitor.may_read_length,
    )
    message = f"{monitor.shape_reader} depends on the batch size or the length"
    fallback = Fallback(FallbackCause.TIME_DEPENDENCE, message)
    if not all(check.accepts(*shape) for shape in _TYPICAL_SHAPES):
        return fallback
    cache.shape_checks[key] = check, fallback
    return None


def _convert_to_fallback(error: Exception) -> Fallback:
    """A fault in the model itself is raised again by the torch run."""
    if isinstance(error, LoweringError):
        return error.fallback
    return Fallback(FallbackCause.UNSUPPORTED_OPERATION, str(error))


def _build_executor[R: nn.Module](
    cache: ProgramCache[R],
    selector: ModuleSelector,
    step: "Step | Fallback",
    inputs: Tensors,
) -> Executor | Fallback:
    # Backends are imported on first use: Numba alone would double the time of `import resdag`.
    if inputs[0].device.type not in GPU_DEVICE_TYPES:
        if not is_jit_enabled():
            return _JIT_DISABLED
        from resdag.engine.backends.cpu.executor import CpuExecutor

        return step if isinstance(step, Fallback) else CpuExecutor(step)
    from resdag.engine.backends.gpu_selection import select_gpu_executor

    if isinstance(step, Fallback):
        # A graph can hold a step that is not lowered, if the rest of its code is pure too.
        frames = [x[:1, :1].detach().clone() for x in inputs]
        run_step = partial(cache.apply, scan_on_torch, frames, [None] * cache.state_count)
        try:
            with DrawLog():
                _run_monitored(cache, selector, run_step)
        except Exception as error:
            return _convert_to_fallback(error)
        if step.cause is FallbackCause.IMPURE_CODE or cache.find_time_dependent_layer(
            inputs, MAX_CHECK_LENGTH
        ):
            return step
    in_evaluation_mode = hold_evaluation_mode(list(filter(selector, cache.modules)))
    apply = in_evaluation_mode(partial(cache.apply, scan_on_torch))
    return select_gpu_executor(step, apply, inputs, cache.state_count)
