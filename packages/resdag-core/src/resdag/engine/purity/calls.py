"""Which native callables a pure step may use. Python callables are monitored instead."""

import operator
from collections import OrderedDict, defaultdict, deque
from functools import partial, reduce
from types import (
    BuiltinFunctionType,
    FunctionType,
    GeneratorType,
    MethodType,
    SimpleNamespace,
)

import numpy as np
import torch

_PURE_BUILTINS = """abs all any callable divmod format getattr hasattr isinstance issubclass iter len
    max min next pow repr round setattr sorted sum""".split()
# The guards detect a mutation of any container that outlives the step.
_PURE_TYPES = frozenset(
    [
        *(object, type, super, bool, int, float, complex, str, bytes, slice, range, property),
        *(tuple, list, dict, set, frozenset, deque, OrderedDict, defaultdict, SimpleNamespace),
        *(zip, enumerate, map, filter, reversed, partial, GeneratorType, np.float32, np.float64),
    ]
)
_PURE_PACKAGES = frozenset(["torch", "math", "cmath", "operator", "_operator", "itertools"])
# These read or write torch's global state.
_STATEFUL_MODULES = ("torch.random", "torch.serialization", "torch.distributed", "torch.cuda")
_STATEFUL_NAMES = frozenset(
    """is_grad_enabled is_inference_mode_enabled get_num_threads manual_seed seed initial_seed
    get_state set_state""".split()
)
HIGHER_ORDER_FUNCTIONS = (map, filter, iter, reduce, operator.call)


def is_python_class(cls: type) -> bool:
    """Return True if instances keep all their state in attributes or in a built-in container."""
    return all(base in _PURE_TYPES or _is_defined_in_python(base) for base in cls.__mro__)


def _is_defined_in_python(cls: type) -> bool:
    is_mutable_heap_type = cls.__flags__ & (3 << 8) == 1 << 9
    return is_mutable_heap_type and not isinstance(vars(cls).get("__new__"), BuiltinFunctionType)


def _get_package(value: object) -> str:
    return str(getattr(value, "__module__", None)).partition(".")[0]


def is_allowed(function: object) -> bool:
    """Return True if the result of a call depends only on its arguments and on monitored code."""
    if isinstance(function, partial):
        return is_allowed(function.func)
    if isinstance(function, MethodType):
        return is_allowed(function.__func__)
    name, module = getattr(function, "__name__", ""), str(getattr(function, "__module__", None))
    if isinstance(function, FunctionType):
        return not module.startswith(_STATEFUL_MODULES)
    if isinstance(function, type):
        is_library_class = _get_package(function) in _PURE_PACKAGES
        if function is torch.Generator:
            return False
        return is_library_class or issubclass(function, BaseException) or is_python_class(function)
    # A native method belongs to the class that defines it, and a function to its module.
    owner = getattr(function, "__objclass__", None) or type(getattr(function, "__self__", None))
    if owner is type:
        owner = function.__self__  # type: ignore[attr-defined]
    if issubclass(owner, torch.Tensor) or "torch" in (_get_package(owner), _get_package(function)):
        return name not in _STATEFUL_NAMES
    if module == "builtins" and name in _PURE_BUILTINS:
        return True
    if _get_package(function) in _PURE_PACKAGES or _get_package(type(function)) in _PURE_PACKAGES:
        return True
    if function is reduce or isinstance(function, np.ufunc):
        return True
    is_method = owner is not type(None) and is_python_class(owner)
    return is_method or is_python_class(type(function))


def describe_callable(function: object) -> str:
    return str(getattr(function, "__qualname__", None) or type(function).__qualname__)
