"""Replays blocks of torch steps as CUDA graphs, with one launch for each block."""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from resdag.engine.backends.cuda_graphs.operations import CapturableOperations
from resdag.engine.backends.reference import run_on_torch
from resdag.engine.schedule import Apply, Result, Schedule, States, Tensors

_BLOCK_LENGTHS = (128, 16, 1)
_MAX_GRAPH_COUNT = 24  # observed and free blocks of each length, for four batch sizes


def fork_generator(device: torch.device) -> AbstractContextManager[None]:
    """Restore the global generators of the CPU and of `device` on exit."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def capture_graph(
    function: Callable[[], Result], device: torch.device
) -> tuple[Callable[[], None], Result]:
    """Return a call that repeats the kernels of `function`, and the tensors that they write."""
    with torch.cuda.device(device):
        # Libraries initialize themselves on first use, which cannot be captured.
        (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function()
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            result = function()
    return graph.replay, result


class _Block:
    """The reference executor, captured for one schedule and the shapes of `inputs` and `states`."""

    def __init__(self, apply: Apply, inputs: Tensors, states: Tensors, schedule: Schedule) -> None:
        device = inputs[0].device
        with torch.inference_mode(False), torch.no_grad(), fork_generator(device):
            buffers = self._buffers = [x.clone() for x in (*inputs, *states)]
            operations = self._operations = CapturableOperations()  # it owns the index tensors

            def run() -> Result:
                with operations:
                    count = len(inputs)
                    return run_on_torch(apply, apply, buffers[:count], buffers[count:], schedule)

            self._replay, self._result = capture_graph(run, device)

    def __call__(self, inputs: Tensors, states: Tensors) -> Result:
        for buffer, argument in zip(self._buffers, (*inputs, *states), strict=True):
            buffer.copy_(argument)
        self._replay()
        return [y.clone() for y in self._result[0]], [state.clone() for state in self._result[1]]


class GraphExecutor:
    """Captures `apply` on first use. `state_shapes` are the states' shapes for one batch member."""

    def __init__(self, apply: Apply, state_shapes: list[tuple[int, int]], reason: str) -> None:
        self._apply, self._state_shapes = apply, state_shapes
        self.state_row_counts = [row_count for row_count, _ in state_shapes]
        self.description = f"fused (CUDA graphs), and not one kernel because {reason}"
        self._blocks: OrderedDict[Hashable, _Block] = OrderedDict()
        self._oversized_batch_size = float("inf")
        self._lock = threading.Lock()  # a graph has one set of buffers

    @torch.no_grad()
    def __call__(self, inputs: Tensors, states: States, schedule: Schedule) -> Result:
        batch_size = len(inputs[0])
        with self._lock:
            try:
                if batch_size < self._oversized_batch_size:
                    return self._run_blocks(inputs, states, schedule)
            except torch.OutOfMemoryError:
                self._blocks.clear()
                self._oversized_batch_size = batch_size
                message = f"The CUDA graph ran out of memory at batch size {batch_size}"
                warnings.warn(f"{message}, so plain torch runs", RuntimeWarning, stacklevel=2)
        return run_on_torch(self._apply, self._apply, inputs, states, schedule)

    def _run_blocks(self, inputs: Tensors, initial_states: States, schedule: Schedule) -> Result:
        first = inputs[0]
        states = [
            first.new_zeros(len(first) * rows, width) if state is None else state.to(first)
            for state, (rows, width) in zip(initial_states, self._state_shapes, strict=True)
        ]
        chunks: list[list[Tensor]] = []
        outputs: list[Tensor] = []
        for start, stop, is_observed in schedule.iterate_segments():
            while start < stop:
                length = next(n for n in _BLOCK_LENGTHS if n <= stop - start)
                chunk = [x[:, start : start + length] for x in inputs]
                if not is_observed:
                    chunk[0] = outputs[0][:, -1:]
                outputs, states = self._get_block(is_observed, length, chunk, states)(chunk, states)
                if start + length >= schedule.keep_from:
                    chunks.append([y[:, max(0, schedule.keep_from - start) :] for y in outputs])
                start += length
        return [torch.cat(parts, 1) for parts in zip(*chunks, strict=True)], states

    def _get_block(
        self, is_observed: bool, length: int, inputs: Tensors, states: Tensors
    ) -> _Block:
        key = is_observed, length, len(inputs[0]), torch.backends.cuda.matmul.fp32_precision
        if key not in self._blocks:
            if len(self._blocks) >= _MAX_GRAPH_COUNT:
                self._blocks.popitem(last=False)
            # A free block starts like an observed one, from the output before it.
            counts = (length, 0) if is_observed else (1, length - 1)
            self._blocks[key] = _Block(self._apply, inputs, states, Schedule.from_counts(*counts))
        self._blocks.move_to_end(key)
        return self._blocks[key]
