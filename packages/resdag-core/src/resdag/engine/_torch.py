"""Every private torch name that resdag uses. If one is missing or has changed, nothing is fused."""

import pkgutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals
from torch.nn.utils import parametrize

type Operator = torch._ops.OpOverload[..., Any]

MISSING_NAMES: list[str] = []
# The attributes of a module that affect what it computes; the others are torch's bookkeeping.
MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")


def _resolve_private_name(name: str, default: object = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        MISSING_NAMES.append(name)
        return default


is_copy_on_write: Callable[[Tensor], bool] = _resolve_private_name("torch:_C._is_cow_tensor")
mark_copy_on_write: Callable[[Tensor], Tensor] = _resolve_private_name("torch:_lazy_clone")
get_sparse_indices: Callable[[Tensor], Tensor] = _resolve_private_name("torch:Tensor._indices")
get_sparse_values: Callable[[Tensor], Tensor] = _resolve_private_name("torch:Tensor._values")
SPARSE_VALUES_OPERATOR: Operator = _resolve_private_name("torch:ops.aten._values.default")
create_wrapper_subclass: Callable[..., Tensor] = _resolve_private_name(
    "torch:Tensor._make_wrapper_subclass"
)
DECOMPOSITIONS: dict[Operator, Callable[..., Tensor]] = _resolve_private_name(
    "torch._decomp:decomposition_table"
)
get_data_address: Callable[[Tensor], int] = _resolve_private_name("torch:_C._data_address")
count_references: Callable[[Tensor], int] = _resolve_private_name("torch:Tensor._use_count")
_count_storage_references = _resolve_private_name("torch:_C._storage_Use_Count")
_COMPOSITE_KEY = _resolve_private_name("torch:_C.DispatchKey.CompositeImplicitAutograd")
_has_kernel = _resolve_private_name("torch:_C._dispatch_has_kernel_for_dispatch_key")
_disable_dispatch_modes = _resolve_private_name(
    "torch.utils._python_dispatch:_disable_current_modes"
)
_disable_function_modes = _resolve_private_name("torch:_C.DisableTorchFunction")
_is_functorch_active = _resolve_private_name("torch:_C._are_functorch_transforms_active")
_is_autocast_active = _resolve_private_name("torch:_C._is_any_autocast_enabled")
_count_dispatch_modes = _resolve_private_name("torch:_C._len_torch_dispatch_stack")
_get_tracing_state = _resolve_private_name("torch:_C._get_tracing_state")
is_batched_gradient: Callable[[Tensor], bool] = _resolve_private_name(
    "torch:_C._functorch.is_legacy_batchedtensor"
)
_resolve_private_name("torch:Tensor._version")
_resolve_private_name("torch:Tensor._backward_hooks")
_resolve_private_name("torch.nn.utils.parametrize:_cache_enabled")
_resolve_private_name("torch.nn.modules.module:_global_backward_hooks")
_resolve_private_name("torch.nn.modules.module:_global_backward_pre_hooks")
_resolve_private_name("torch.autograd.forward_ad:_current_level")
_resolve_private_name("torch.nn.modules.module:_global_forward_hooks")
_resolve_private_name("torch.nn.modules.module:_global_forward_pre_hooks")


_DISPATCH_MODE_PATH = "torch.utils._python_dispatch:TorchDispatchMode"


class DispatchMode(_resolve_private_name(_DISPATCH_MODE_PATH, nullcontext)):  # type: ignore[misc]
    """A context in which `__torch_dispatch__` receives every ATen operation."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first trace imports the compiler, which takes a second


@contextmanager
def disable_modes() -> Iterator[None]:
    """Suspend dispatch modes and function modes."""
    with _disable_dispatch_modes(), _disable_function_modes():
        yield


def is_transform_active() -> bool:
    """Return True under `torch.func`, forward-mode AD, autocast, a dispatch mode or a tracer."""
    return bool(
        _is_functorch_active()
        or forward_ad._current_level >= 0
        or _is_autocast_active()
        or _count_dispatch_modes()
        or _get_tracing_state()
    )


def has_global_forward_hooks() -> bool:
    return bool(module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks)


def get_forward_hook_tables(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._forward_hooks, module._forward_pre_hooks


def has_backward_hooks(modules: Sequence[nn.Module], tensors: Sequence[Tensor]) -> bool:
    return bool(
        module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
        or any(map(attrgetter("_backward_hooks"), [*modules, *tensors]))
        or any(map(attrgetter("_backward_pre_hooks"), modules))
    )


def is_parametrization_cached() -> bool:
    return bool(parametrize._cache_enabled)


def get_version(tensor: Tensor) -> int:
    """Return the counter of in-place operations, by which autograd validates a saved tensor."""
    return tensor._version


def count_tensors(storage: torch.UntypedStorage) -> int:
    """Return how many tensors use the storage, including those that only a DLPack view holds."""
    return int(_count_storage_references(storage._cdata)) - 1


def is_mutating(operator: Operator) -> bool:
    return operator._schema.is_mutable


@cache
def get_composite_kernel(operator: Operator) -> Callable[..., Tensor] | None:
    """Return the operator's definition in terms of others, if it has no kernel of its own."""
    has_kernel = partial(_has_kernel, operator.name())
    if has_kernel(_COMPOSITE_KEY) and not has_kernel("CPU"):
        return partial(operator._op_dk, _COMPOSITE_KEY)
    return None


def get_numpy_view(tensor: Tensor) -> NDArray[np.floating]:
    """Return a read-only view. `tensor.numpy()` would clear the copy-on-write flag permanently."""
    if tensor.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"tensor must be float32 or float64, got {tensor.dtype}")
    tensor, size = tensor.cpu().resolve_neg(), tensor.itemsize
    start = get_data_address(tensor) + size * tensor.storage_offset()
    layout = {"shape": tuple(tensor.shape), "strides": tuple(size * n for n in tensor.stride())}
    interface = {"version": 3, "typestr": f"=f{size}", "data": (start, True), **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor))


class _OperatorLog(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.entries: list[tuple[bool, bool]] = []

    def __torch_dispatch__(
        self,
        operator: Operator,
        _: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        self.entries.append((is_mutating(operator), get_composite_kernel(operator) is None))
        return operator(*args, **kwargs or {})


def _check_behaviour() -> str | None:
    tensor = torch.ones(2, dtype=torch.float64, device="cpu")
    mark_copy_on_write(tensor)
    if get_numpy_view(tensor).tolist() != [1, 1] or not is_copy_on_write(tensor):
        return "a read does not preserve the copy-on-write flag"
    tensor.data.add_(1)
    if is_copy_on_write(tensor):
        return "a write does not clear the copy-on-write flag"
    storage = tensor.untyped_storage()
    counts = [count_tensors(storage) + count_references(tensor)]
    for is_detached in (False, True):
        view = np.from_dlpack(tensor.detach() if is_detached else tensor)
        counts.append(count_tensors(storage) + count_references(tensor))
        del view
    if counts[0] != 2 or 2 in counts[1:]:
        return "reference counts do not reveal a DLPack view"
    with _OperatorLog() as log:
        tensor.tanh().tanh_()
        with disable_modes():
            tensor.tanh()
    if log.entries != [(False, True), (True, True)]:
        return "a dispatch mode does not receive the expected operations"
    return None


@cache
def run_self_test() -> str | None:
    """Return what is incompatible in this torch release, with one warning, or None."""
    try:
        with torch.inference_mode(False):
            problem = f"it lacks {MISSING_NAMES[0]}" if MISSING_NAMES else _check_behaviour()
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    if problem is None:
        return None
    message = f"torch {torch.__version__} is incompatible with the fused engine: {problem}"
    warnings.warn(f"{message}. Models run on plain torch.", RuntimeWarning, stacklevel=2)
    return message
