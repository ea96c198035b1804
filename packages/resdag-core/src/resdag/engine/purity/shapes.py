"""Checks, at the real batch size and length, code that may have read those of the trace."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from resdag.engine.passes import Cell, Scan
from resdag.engine.schedule import Result, States, Tensors
from resdag.engine.time_dependence import is_close

type _Log = list[object]
type _Observation = tuple[_Log, list[Tensor]]

# Their integer arguments are sizes, which rightly follow the batch size and the length.
_SIZED_FUNCTIONS = frozenset(
    """view reshape expand unflatten broadcast_to repeat tile zeros ones empty full new_zeros new_ones
    new_empty new_full""".split()
)
_MAX_CACHED_SHAPES = 4096


class _CallLog(TorchFunctionMode):
    """Lists the torch calls of a run, without the shapes of their tensors. Noise is zero."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: _Log = []

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        name = getattr(function, "__name__", "")
        self.entries.append((name, _describe([args, kwargs], name in _SIZED_FUNCTIONS)))
        return (
            torch.zeros_like(args[0]) if name == "randn_like" else function(*args, **kwargs or {})
        )


def _describe(value: object, ignores_integers: bool) -> object:
    if isinstance(value, list | tuple | dict):
        entries = value.items() if isinstance(value, dict) else value
        return [_describe(entry, ignores_integers) for entry in entries]
    if isinstance(value, Tensor):
        return value.dtype
    return int if ignores_integers and type(value) is int else repr(value)


def _create_frame(like: Tensor, width: int) -> Tensor:
    """Return generic values: equal ones would make a decomposition amplify rounding errors."""
    generator = torch.Generator().manual_seed(width)
    return (0.25 + torch.rand(width, generator=generator, device="cpu") / 2).to(like)


class ShapeCheck:
    """Accepts a shape at which the code makes the same calls, and gets the same values, as traced.

    Args:
        apply: Runs one pass of the system.
        run_monitored: Calls a function in the conditions of the trace.
        inputs: Any inputs with the right widths, dtype and device.
        state_count: The number of states.
        traced_shape: The `(batch, time)` of the trace, in which each cell takes all frames at once.
        may_read_length: If False, only the batch size is checked.
    """

    def __init__(
        self,
        apply: Callable[[Scan, Tensors, States], Result],
        run_monitored: Callable[[Callable[[], _Observation]], _Observation],
        inputs: Tensors,
        state_count: int,
        traced_shape: tuple[int, int],
        may_read_length: bool,
    ) -> None:
        self._apply, self._run_monitored, self._state_count = apply, run_monitored, state_count
        self._frames = [_create_frame(x, x.shape[2]) for x in inputs]
        self._may_read_length = may_read_length
        self._expected = run_monitored(partial(self._observe, traced_shape, True))
        self._results: dict[tuple[int, int], bool] = {}

    def accepts(self, batch_size: int, length: int) -> bool:
        shape = batch_size, length if self._may_read_length else 1
        if (result := self._results.get(shape)) is None:
            if len(self._results) >= _MAX_CACHED_SHAPES:
                self._results.clear()
            result = self._results[shape] = self._compare(shape)
        return result

    def _compare(self, shape: tuple[int, int]) -> bool:
        try:
            log, values = self._run_monitored(partial(self._observe, shape, False))
        except Exception:  # a fault in the model itself is raised again by the torch run
            return False
        return log == self._expected[0] and all(map(is_close, values, self._expected[1]))

    @torch.no_grad()
    def _observe(self, shape: tuple[int, int], merges_frames: bool) -> _Observation:
        """Run on equal frames. Return the calls, and the range over the frames of each result."""
        log, results = _CallLog(), []

        def scan(
            _: int, cell: Cell, inputs: Tensors, state: Tensor | None
        ) -> tuple[Tensor, Tensor]:
            drive = cell.project_inputs(inputs)
            start = len(log.entries)
            row_count, length = drive.shape[:2]
            results.append(drive.reshape(shape[0], -1, length, drive[0, 0].numel()).transpose(1, 2))
            frames = drive.flatten(0, 1) if merges_frames else drive[:, 0]
            state = _create_frame(frames, cell.state_size).repeat(len(frames), 1)
            del log.entries[start:]
            output, state = cell(frames, state)
            start = len(log.entries)
            output, state = (x.unflatten(0, (row_count, -1)) for x in (output, state))
            results.append(state[:, :1].reshape(shape[0], 1, -1))
            outputs = output[:, :1].expand(-1, length, *output.shape[2:]).clone()
            del log.entries[start:]
            return outputs, state

        inputs = [x.repeat(*shape, 1) for x in self._frames]
        with log:
            outputs = self._apply(scan, inputs, [None] * self._state_count)[0]
        ranges = [torch.stack([y.amin((0, 1)), y.amax((0, 1))]) for y in (*results, *outputs)]
        return log.entries, ranges
