"""Guards everything that running code can reach through the names that it uses."""

import dis
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache, partial
from itertools import product
from types import (
    CodeType,
    EllipsisType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    WrapperDescriptorType,
)
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from resdag.engine.fallback import FallbackCause, LoweringError
from resdag.engine.guards import CONTAINER_TYPES, ReadGuard, Snapshot, Unwatched, is_watchable
from resdag.engine.purity.calls import describe_callable, is_allowed, is_python_class

LIBRARY_PACKAGES = ("resdag", "torch", "pytorch_symbolic")
# Values that are immutable, or whose state is visible only through calls, which are checked.
_INERT_TYPES = (
    *(NoneType, EllipsisType, int, float, complex, str, bytes, slice, range, Decimal, re.Pattern),
    *(np.generic, np.dtype, np.random.Generator, np.random.RandomState),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.Generator),
)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


class _CodeNames(NamedTuple):
    global_names: frozenset[str]
    attribute_names: frozenset[str]
    module_names: frozenset[str]
    strings: frozenset[str]
    super_names: frozenset[str]


@lru_cache(4096)
def get_code_names(code: CodeType) -> _CodeNames:
    names: defaultdict[str, set[str]] = defaultdict(set)
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname:
            kind = instruction.opname.partition("_")[2]
            names["IMPORT" if instruction.opname == "IMPORT_NAME" else kind].add(instruction.argval)
    global_names, modules = names.pop("GLOBAL", set()), names.pop("IMPORT", set())
    strings = {value for value in code.co_consts if isinstance(value, str)}
    parts = global_names, set[str]().union(*names.values()), modules, strings, names["SUPER_ATTR"]
    return _CodeNames(*map(frozenset, parts))


def is_library_object(value: object) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(name).partition(".")[0] in LIBRARY_PACKAGES


def _create_error(message: str) -> LoweringError:
    return LoweringError(message, FallbackCause.IMPURE_CODE)


class ReadTracker:
    """Extends `guard` and `snapshot` as code starts to run, before it can change anything.

    A *namespace* is a module, class or instance. Its attributes are followed only if some code that
    has run uses their name, so an unused logger or a large data set costs nothing.
    """

    def __init__(self, guard: ReadGuard, snapshot: Snapshot) -> None:
        self._guard, self._snapshot = guard, snapshot
        self._names = {"forward", "project_inputs"}
        self._strings: set[str] = set()
        self._uses_dynamic_names = False
        self._namespaces: list[object] = []
        self._visited: dict[int, object] = {}
        self._functions: defaultdict[CodeType, list[FunctionType]] = defaultdict(list)
        self._started: set[CodeType] = set()
        self._library_codes: dict[int, CodeType] = {}
        self._nested_codes: set[CodeType] = set()
        self._system_module_ids = set(map(id, snapshot.modules))
        for module in snapshot.modules:
            self.visit(module)
        self.visit(Tensor)

    def enter_library_code(self, frame: FrameType) -> None:
        """Library code is pure, but the functions and methods that it resolves can be replaced."""
        names = get_code_names(frame.f_code)
        self._watch_inherited_methods(frame, names.super_names)
        if id(frame.f_code) in self._library_codes:
            return
        self._library_codes[id(frame.f_code)] = frame.f_code
        self._add_names(names.attribute_names - {"__name__", "type"})
        for name in names.global_names & frame.f_globals.keys():
            self._guard.watch_item(frame.f_globals, name)
            value = frame.f_globals[name]
            is_replacement = callable(value) and not (
                isinstance(value, type) or is_library_object(value)
            )
            if is_replacement or isinstance(value, ModuleType):
                self.visit(value)

    def enter_user_code(self, frame: FrameType) -> None:
        code, names = frame.f_code, get_code_names(frame.f_code)
        if not self._started:
            self._guard.default_dtype = torch.get_default_dtype()
            for module in self._snapshot.modules:
                self._guard.watch_attribute(module, "__class__")
        self._started.add(code)
        self._watch_inherited_methods(frame, names.super_names)
        self._nested_codes.update(x for x in code.co_consts if isinstance(x, CodeType))
        self._strings |= names.strings
        self._add_names(
            names.attribute_names | (names.strings if self._uses_dynamic_names else set())
        )
        for name in names.global_names:
            self._guard.watch_item(frame.f_globals, name)
            self.visit(frame.f_globals.get(name))
        for name in names.module_names:
            self.visit(sys.modules.get(name))
            self.visit(sys.modules.get(name.partition(".")[0]))
        for function in list(self._functions[code]):
            self._watch_function(function)
        if set(code.co_freevars) - {"__class__"} and not (
            self._functions[code] or code in self._nested_codes
        ):
            raise _create_error(f"the closure of {code.co_qualname} cannot be guarded")

    def _watch_inherited_methods(self, frame: FrameType, names: frozenset[str]) -> None:
        """Guard each class that `super().name` searches, for every known subclass."""
        owner = frame.f_locals.get("__class__") if names else None
        subclasses = (
            [x for x in self._namespaces if isinstance(x, type) and owner in x.__mro__]
            if owner
            else []
        )
        for subclass, name in product(subclasses, names):
            for base in subclass.__mro__[subclass.__mro__.index(owner) + 1 : -1]:
                self._follow_class_attributes(base, {name})
                if name in vars(base):
                    break

    def watch_all_attributes(self, owner: object) -> None:
        """Prepare for `getattr(owner, name)`, whose name is not known."""
        if not self._uses_dynamic_names:
            self._uses_dynamic_names = True
            self._add_names(self._strings)
        if id(owner) in self._visited and not (
            isinstance(owner, ModuleType) and is_library_object(owner)
        ):
            classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
            user_classes = [cls for cls in classes[:-1] if not is_library_object(cls)]
            for cls in user_classes:
                self._guard.watch_container(cls)
            names = [name for x in (owner, *user_classes) for name in getattr(x, "__dict__", ())]
            if isinstance(owner, nn.Module):
                names += [name for table in _MODULE_TABLES for name in vars(owner)[table]]
            self._add_names(name for name in names if not name.startswith("__"))

    def visit(self, value: object, is_called_by_library: bool = False) -> None:
        """Guard `value` and what can be reached from it."""
        if isinstance(value, str) and value not in self._strings:
            self._strings.add(value)
            self._add_names([value] if self._uses_dynamic_names else [])
        if isinstance(value, _INERT_TYPES) or id(value) in self._visited:
            return
        self._visited[id(value)] = value
        is_native_iterator = isinstance(
            getattr(type(value), "__next__", None), WrapperDescriptorType
        )
        if isinstance(value, Tensor):
            if not is_watchable(value):
                raise _create_error(
                    f"writes to a {value.layout} tensor on {value.device} cannot be detected"
                )
            self._snapshot.add_tensor(value)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._guard.watch_array(value)
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, MethodType):
            self._visit_all([value.__self__, value.__func__], is_called_by_library)
        elif isinstance(value, partial):
            self._visit_all([value.func, value.args, value.keywords], is_called_by_library)
        elif isinstance(value, property):
            self.visit(value.fget)
        elif isinstance(value, staticmethod | classmethod):
            self.visit(value.__func__)
        elif isinstance(value, type | ModuleType):
            self._add_namespace(value)
        elif isinstance(value, nn.Module) or (
            is_python_class(type(value)) and not is_native_iterator
        ):
            self._visit_instance(value, is_called_by_library)
        elif callable(value) or hasattr(type(value), "__get__"):
            if is_called_by_library and callable(value) and not is_allowed(value):
                raise _create_error(f"it calls {describe_callable(value)}, which may be impure")
            if isinstance(owner := getattr(value, "__self__", None), CONTAINER_TYPES):
                self.visit(owner)
        elif not isinstance(value, torch.Size):
            raise _create_error(
                f"it reads a {type(value).__qualname__}, whose state cannot be guarded"
            )

    def _visit_all(self, values: Iterable[object], is_called_by_library: bool = False) -> None:
        for value in list(values):
            self.visit(value, is_called_by_library)

    def _visit_instance(self, value: object, is_called_by_library: bool) -> None:
        if isinstance(value, Unwatched):
            return
        if isinstance(value, CONTAINER_TYPES):
            self._guard.watch_container(value)
            self._visit_all(
                value.values() if isinstance(value, dict) else value, is_called_by_library
            )
            self.visit(getattr(value, "default_factory", None), True)
            if type(value).__module__ in ("builtins", "collections"):
                return
        if hasattr(value, "__dict__") and id(value) not in self._system_module_ids:
            self._guard.watch_container(vars(value))
        if isinstance(value, nn.Module) and id(value) not in self._system_module_ids:
            self._visit_all(
                vars(value)[name]
                for name in (*_MODULE_TABLES, "_forward_hooks", "_forward_pre_hooks")
            )
        self.visit(type(value))
        self._add_namespace(value)

    def _add_function(self, function: FunctionType) -> None:
        self._functions[function.__code__].append(function)
        if function.__code__ in self._started:
            self._watch_function(function)
        for cell in function.__closure__ or ():  # a decorator's closure holds the wrapped function
            with suppress(ValueError):
                if isinstance(cell.cell_contents, FunctionType):
                    self.visit(cell.cell_contents)

    def _watch_function(self, function: FunctionType) -> None:
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self._guard.watch_attribute(function, name)
        self._visit_all([function.__defaults__, function.__kwdefaults__])
        if vars(function):
            self._guard.watch_container(vars(function))
            self._add_namespace(function)
        for cell in function.__closure__ or ():
            try:
                contents = cell.cell_contents
            except ValueError:
                raise _create_error(
                    f"the closure of {function.__qualname__} is incomplete"
                ) from None
            self._guard.watch_attribute(cell, "cell_contents")
            self.visit(contents)

    def _add_names(self, names: Iterable[str]) -> None:
        if new_names := set(names) - self._names:
            self._names |= new_names
            for namespace in self._namespaces.copy():
                self._follow_names(namespace, new_names)

    def _add_namespace(self, namespace: object) -> None:
        self._namespaces.append(namespace)
        names = self._names.copy()
        if isinstance(namespace, type):
            for cls in namespace.__mro__:
                if (
                    is_python_class(cls)
                    and not is_library_object(cls)
                    and cls.__module__ != "builtins"
                ):
                    # Operators use special methods without naming them, and `super()` skips overrides.
                    names |= {
                        k
                        for k, v in vars(cls).items()
                        if k.startswith("__") and isinstance(v, FunctionType)
                    }
                    self.visit(cls)
        self._follow_names(namespace, names)

    def _follow_names(self, namespace: object, names: set[str]) -> None:
        if isinstance(namespace, type):
            return self._follow_class_attributes(namespace, names)
        attributes = getattr(namespace, "__dict__", {})
        is_module = isinstance(namespace, ModuleType)
        for name in names & attributes.keys():
            if is_module:
                self._guard.watch_item(attributes, name)
            value = attributes[name]
            if not (
                is_module
                and is_library_object(namespace)
                and is_library_object(value)
                and not isinstance(value, ModuleType)
            ):
                self.visit(value, not is_module)
        for cls in type(namespace).__mro__ if not is_module else ():
            for name in names & vars(cls).keys() if "__slots__" in vars(cls) else ():
                if isinstance(vars(cls)[name], MemberDescriptorType):
                    self._guard.watch_attribute(namespace, name)
                    self.visit(getattr(namespace, name, None), True)

    def _follow_class_attributes(self, owner: type, names: set[str]) -> None:
        for cls in owner.__mro__[:-1]:
            for name in names & vars(cls).keys():
                value = vars(cls)[name]
                if isinstance(value, GetSetDescriptorType):
                    continue
                if getattr(owner, name, None) is getattr(owner, name, None):
                    self._guard.watch_attribute(owner, name)
                else:  # a class method is bound anew at each lookup
                    self._guard.watch_container(cls)
                if callable(value) or isinstance(value, property) or not is_library_object(cls):
                    self.visit(value)
