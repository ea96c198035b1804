"""Observes, through `sys.monitoring`, all Python code and native calls that run during a trace."""

import gc
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from functools import cache
from types import CodeType, FrameType

from resdag._registry import components
from resdag.engine.fallback import FallbackCause, LoweringError
from resdag.engine.guards import ContainerGuard, ReadGuard, Snapshot
from resdag.engine.purity.calls import HIGHER_ORDER_FUNCTIONS, describe_callable, is_allowed
from resdag.engine.purity.reads import LIBRARY_PACKAGES, ReadTracker, get_code_names

_EVENTS = sys.monitoring.events
_TOOL_IDS = (4, 3)  # those that Python does not reserve for debuggers, profilers and coverage
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_GUARDED_MODULES = ("torch.nn.", "resdag.")
_UNGUARDED_MODULES = ("torch.nn.modules.module", "torch.nn.parameter", "resdag.engine", "resdag._")
# Bookkeeping that any code triggers implicitly.
_TRANSPARENT_MODULES = frozenset(["abc", "enum", "typing", "weakref", "_weakrefset"])
_SHAPE_NAMES = frozenset(
    """shape size len numel nelement stride split chunk tensor_split narrow unbind unfold getattr
    reversed""".split()
)


class _CodeKind(Enum):
    IGNORED = auto()
    SUSPENDING = auto()  # nothing that runs beneath it is part of the step
    LIBRARY = auto()
    SUPPORT = auto()  # part of the step only if user code calls it
    USER = auto()


def _classify(frame: FrameType) -> _CodeKind:
    module, code = str(frame.f_globals.get("__name__")), frame.f_code
    if code.co_name == "_find_and_load" or (
        code.co_name == "__torch_dispatch__" and module.startswith("resdag.")
    ):
        return _CodeKind.SUSPENDING
    package = module.partition(".")[0]
    if package in LIBRARY_PACKAGES:
        is_guarded = module.startswith(_GUARDED_MODULES) and not module.startswith(
            _UNGUARDED_MODULES
        )
        is_graph = module == "resdag.engine.graph" or code is components.lookup.__code__
        return _CodeKind.LIBRARY if is_guarded or is_graph else _CodeKind.IGNORED
    filename = code.co_filename
    is_standard = (
        filename.startswith((_STANDARD_LIBRARY, "<frozen ")) and "-packages" not in filename
    )
    if (is_standard and package in {*_TRANSPARENT_MODULES, "importlib"}) or package.startswith(
        "namedtuple_"
    ):
        return _CodeKind.IGNORED
    return _CodeKind.SUPPORT if is_standard or package == "numpy" else _CodeKind.USER


@cache
def _acquire_tool_id() -> int:
    for tool_id in _TOOL_IDS:
        if sys.monitoring.get_tool(tool_id) is None:
            sys.monitoring.use_tool_id(tool_id, "resdag")
            return tool_id
    raise LoweringError("sys.monitoring has no free tool ID", FallbackCause.IMPURE_CODE)


def _probe() -> None:
    """Python reports no events within a debugger's callback; a call of this detects that."""


def _format_location(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class PurityMonitor:
    """Raises `LoweringError` before an impure call, and after a change that outlives the step.

    Attributes:
        shape_reader: The location of user code that may read a batch size or a length, or None.
        may_read_length: Whether such code runs outside the `forward` of a cell.
    """

    def __init__(
        self,
        guard: ReadGuard,
        snapshot: Snapshot,
        attributes: ContainerGuard,
        cells: Sequence[object],
    ) -> None:
        self.shape_reader: str | None = None
        self.may_read_length = False
        self._guard, self._attributes, self._cell_ids = guard, attributes, set(map(id, cells))
        self._snapshot = snapshot
        self._thread_id = threading.get_ident()
        self._kinds: dict[CodeType, _CodeKind] = {}
        self._user_codes: set[CodeType] = set()
        self._suspending_codes: set[CodeType] = set()
        self._suspension_depth = 0
        self._is_receiving_events = False
        self._location: str | None = None  # of the latest line of user code
        self._returned_from: str | None = None
        self._error: LoweringError | None = None

    def run[T](self, function: Callable[[], T]) -> T:
        """Call `function`, and undo any change that it makes. The caller holds `mode_lock`."""
        try:
            self._reads = ReadTracker(self._guard, self._snapshot)
            with self._receive_events():
                _probe()
                if not self._is_receiving_events:
                    raise LoweringError(
                        "a debugger hides the code from sys.monitoring", FallbackCause.IMPURE_CODE
                    )
                result = function()
            if self._error is not None:  # the code caught it
                raise self._error
            self._location = self._returned_from
            self._require_no_change(self._guard.is_valid)
        except BaseException as error:
            if not (self._attributes.is_valid() and self._guard.is_valid()):
                self._attributes.restore()
                self._guard.restore()
            if self._error is None and not isinstance(error, LoweringError):
                raise
            message, cause = (fallback := (self._error or error).fallback).message, fallback.cause  # type: ignore[attr-defined]
            raise LoweringError(
                f"{message} ({self._location})" if self._location else message, cause
            ) from None
        return result

    @contextmanager
    def _receive_events(self) -> Iterator[None]:
        tool_id, monitoring = _acquire_tool_id(), sys.monitoring
        callbacks: dict[int, Callable[..., object]] = {
            _EVENTS.PY_START: self._on_start,
            _EVENTS.PY_RETURN: self._on_exit,
            _EVENTS.PY_UNWIND: self._on_exit,
            _EVENTS.LINE: self._on_line,
            _EVENTS.CALL: self._on_call,
            _EVENTS.RAISE: self._on_raise,
        }
        was_collecting = gc.isenabled()
        try:
            gc.disable()  # finalizers of unrelated objects would appear to be part of the step
            for event, callback in callbacks.items():
                monitoring.register_callback(tool_id, event, callback)
            monitoring.set_events(tool_id, _EVENTS.PY_START | _EVENTS.PY_UNWIND | _EVENTS.RAISE)
            yield
        finally:
            monitoring.set_events(tool_id, 0)
            for code in self._user_codes | self._suspending_codes:
                monitoring.set_local_events(tool_id, code, 0)
            self._user_codes.clear()  # a later run must enable their events again
            self._suspending_codes.clear()
            for event in callbacks:
                monitoring.register_callback(tool_id, event, None)
            if was_collecting:
                gc.enable()

    def _is_observing(self) -> bool:
        return (
            not self._suspension_depth
            and self._error is None
            and threading.get_ident() == self._thread_id
        )

    def _on_start(self, code: CodeType, _offset: int) -> object:
        if threading.get_ident() != self._thread_id:
            return None
        if code is _probe.__code__:
            self._is_receiving_events = True
            return None
        frame = sys._getframe(1)
        kind = self._kinds.get(code) or self._kinds.setdefault(code, _classify(frame))
        if kind is _CodeKind.IGNORED:
            return sys.monitoring.DISABLE
        if kind is _CodeKind.SUSPENDING:
            self._suspension_depth += 1
            if code not in self._suspending_codes:
                self._suspending_codes.add(code)
                sys.monitoring.set_local_events(_acquire_tool_id(), code, _EVENTS.PY_RETURN)
        elif not self._is_observing():
            pass
        elif code is components.lookup.__code__:
            key = frame.f_locals["kind"], frame.f_locals["name"]
            self._reads.visit(components.lookup(*key), True)
            self._guard.watch_item(components._lookup_cache, key)
        elif kind is _CodeKind.LIBRARY:
            self._reads.enter_library_code(frame)
        elif kind is _CodeKind.USER or (frame.f_back and frame.f_back.f_code in self._user_codes):
            self._enter_user_code(frame, kind)
        return None

    def _enter_user_code(self, frame: FrameType, kind: _CodeKind) -> None:
        code = frame.f_code
        if code not in self._user_codes:
            self._user_codes.add(code)
            events = _EVENTS.CALL | _EVENTS.LINE | _EVENTS.PY_RETURN
            sys.monitoring.set_local_events(_acquire_tool_id(), code, events)
            if kind is _CodeKind.USER:
                self._location = _format_location(frame)
            self._reads.enter_user_code(frame)
        names = get_code_names(code)
        if not _SHAPE_NAMES.isdisjoint(names.attribute_names | names.global_names):
            self.shape_reader = (
                self.shape_reader or f"{code.co_qualname} ({_format_location(frame)})"
            )
            self.may_read_length = self.may_read_length or not self._is_in_cell(frame)

    def _is_in_cell(self, frame: FrameType | None) -> bool:
        while frame is not None:
            if (
                frame.f_code.co_name == "forward"
                and id(frame.f_locals.get("self")) in self._cell_ids
            ):
                return True
            frame = frame.f_back
        return False

    def _on_exit(self, code: CodeType, _offset: int, value: object) -> None:
        if code in self._suspending_codes and threading.get_ident() == self._thread_id:
            self._suspension_depth -= 1
        elif (
            code in self._user_codes
            and self._is_observing()
            and not isinstance(value, BaseException)
        ):
            self._require_no_change(self._guard.has_same_references)
            if self._kinds[code] is _CodeKind.USER:
                self._returned_from, self._location = self._location, self._find_caller_location()

    def _find_caller_location(self) -> str | None:
        frame = sys._getframe(3)
        while frame.f_back and not (
            frame.f_code in self._user_codes and self._kinds[frame.f_code] is _CodeKind.USER
        ):
            frame = frame.f_back
        return _format_location(frame) if frame.f_back else None

    def _on_line(self, code: CodeType, line_number: int) -> None:
        if self._is_observing():
            self._require_no_change(self._guard.has_same_references)
            if self._kinds[code] is _CodeKind.USER:
                self._location = f"{code.co_filename}:{line_number}"

    def _on_call(self, _code: CodeType, _offset: int, function: object, argument: object) -> None:
        if not self._is_observing():
            return
        if function is getattr or function is hasattr or function is setattr:
            self._reads.watch_all_attributes(argument)
        is_higher_order = any(function is x for x in HIGHER_ORDER_FUNCTIONS) and callable(argument)
        for callee in (function, argument) if is_higher_order else (function,):
            if not is_allowed(callee):
                message = f"it calls {describe_callable(callee)}, which may be impure"
                raise LoweringError(message, FallbackCause.IMPURE_CODE)

    def _on_raise(self, _code: CodeType, _offset: int, error: BaseException) -> None:
        if isinstance(error, LoweringError) and threading.get_ident() == self._thread_id:
            self._error = self._error or error

    def _require_no_change(self, has_same_reads: Callable[[], bool]) -> None:
        if not (self._attributes.is_valid() and has_same_reads()):
            raise LoweringError(
                "it changes a value that outlives the step", FallbackCause.IMPURE_CODE
            )
