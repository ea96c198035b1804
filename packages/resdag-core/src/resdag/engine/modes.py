"""Contexts that affect which backend runs, and in which mode the modules are."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import nn

from resdag.engine import _torch
from resdag.engine.fallback import Fallback, FallbackCause

type ModuleSelector = Callable[[nn.Module], bool]

_is_torch_only = ContextVar("torch_only", default=False)
# For each module in evaluation mode: the number of active calls, and its previous `training` flag.
_evaluations: dict[nn.Module, tuple[int, bool]] = {}
mode_lock = threading.RLock()


def select_none(_module: nn.Module) -> bool:
    return False


def select_all(_module: nn.Module) -> bool:
    return True


@contextmanager
def torch_only() -> Iterator[None]:
    """Run the enclosed code on plain torch, the reference that fused backends must agree with.

    Example:
        >>> model = resdag.models.classic_esn(20, 3, seed=0)
        >>> with resdag.engine.torch_only():
        ...     model.explain()
        'torch: torch_only() is active'
    """
    token = _is_torch_only.set(True)
    try:
        yield
    finally:
        _is_torch_only.reset(token)


@contextmanager
def hold_evaluation_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Keep `modules` in evaluation mode until the last thread that requested it has finished.

    Args:
        modules: The modules to switch. Their submodules keep their mode.

    Example:
        >>> with resdag.engine.hold_evaluation_mode([dropout := torch.nn.Dropout()]):
        ...     dropout.training
        False
    """
    modules = list(modules)
    with mode_lock:
        for module in modules:
            call_count, training = _evaluations.get(module, (0, module.training))
            _evaluations[module] = call_count + 1, training
            module.training = False
    try:
        yield
    finally:
        with mode_lock:
            for module in modules:
                call_count, training = _evaluations.pop(module)
                if call_count > 1:
                    _evaluations[module] = call_count - 1, training
                else:
                    module.training = training


def find_context_fallback() -> Fallback | None:
    """Return why the caller's context requires every operation to pass through torch, or None."""
    if _is_torch_only.get():
        return Fallback(FallbackCause.TORCH_ONLY, "torch_only() is active")
    if not _torch.MISSING_NAMES:
        if _torch.has_global_forward_hooks():
            return Fallback(FallbackCause.HOOK, "a global forward hook is registered")
        if _torch.is_transform_active():
            message = "a torch transform, tracer or autocast is active"
            return Fallback(FallbackCause.TRANSFORM, message)
    if problem := _torch.run_self_test():
        return Fallback(FallbackCause.TORCH_INTERNALS, problem)
    return None
