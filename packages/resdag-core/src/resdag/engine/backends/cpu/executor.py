"""Binds tensors to the time loop kernel, and distributes a run over threads."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from time import perf_counter

import numpy as np
import torch

from resdag._kernels import time_loop
from resdag._kernels.jit import Int64Array
from resdag._kernels.products import copy_aligned
from resdag._kernels.simd import VECTOR_BYTES
from resdag._memory import MAX_UNCHECKED_BYTES, require_memory
from resdag._threads import (
    CORE_COUNT,
    SLICE_SECONDS,
    ThreadPoolUnavailableError,
    get_barrier_lock,
    get_thread_count,
    iterate_slices,
    run_parallel,
)
from resdag.engine.backends.cpu.assembly import Assembly, Workspace
from resdag.engine.lowering.ir import Step
from resdag.engine.schedule import Result, Schedule, States, Tensors

# Costs count the slots and weights accessed.
_MIN_RUN_COST_PER_THREAD = 1_000_000  # amortizes waking the thread
_MIN_STEP_COST_PER_THREAD = 18_000  # amortizes the barriers of a step
_CALIBRATION_COST = 8_000_000  # about 1 ms
_INITIAL_SLICE_COST = 20_000_000  # below 0.5 s even if every slot needs a scalar libm call
_NO_SYNC_BUFFER = np.zeros(0, np.int64)


class CpuExecutor:
    """Runs one lowered step on CPU tensors. Calls are thread-safe."""

    def __init__(self, step: Step) -> None:
        self.step, self.state_row_counts = step, [row_count for row_count, _ in step.state_shapes]
        self._lane_count = VECTOR_BYTES // step.dtype_and_device[0].itemsize
        self._max_thread_count = max(
            1, min(CORE_COUNT, step.operation_count // _MIN_STEP_COST_PER_THREAD)
        )
        self._max_unchecked_row_count = MAX_UNCHECKED_BYTES // (8 * step.size)
        self._assemblies: dict[tuple[int, int], Assembly] = {}

    @property
    def description(self) -> str:
        return f"fused (Numba): one kernel runs {self.step.describe_size()}"

    def __call__(self, inputs: Tensors, states: States, schedule: Schedule) -> Result:
        batch_size, step_count = inputs[0].shape[0], len(schedule.is_observed)
        if batch_size * step_count > self._max_unchecked_row_count:
            self._require_memory(batch_size, step_count, schedule.keep_from)
        sources, outputs, final_states = self.step.prepare_tensors(inputs, states, schedule)
        tensors = sources + final_states + outputs
        run_assembly(self.get_assembly(batch_size), tensors, schedule, batch_size)
        return outputs, final_states

    def bind_step(self, inputs: Tensors, states: Tensors, outputs: Tensors) -> Callable[[], object]:
        """Return a function that runs one step in place. The caller must keep the tensors alive."""
        batch_size = len(inputs[0])
        assembly = self.get_assembly(batch_size)
        workspace = assembly.acquire_workspace([*inputs, *states, *outputs])
        arrays = workspace.slots, assembly.serial_code, workspace.ports
        options = assembly.scratch_start, assembly.tile_size, 0, batch_size, 0, 1
        schedule = Schedule.from_counts(1)
        return partial(time_loop.run, *arrays, *schedule, *options, _NO_SYNC_BUFFER, 0, 0)

    def _require_memory(self, batch_size: int, step_count: int, keep_from: int) -> None:
        """Check the sum of a run's buffers: untouched pages of one would not count as used."""
        step = self.step
        noise_width, output_width, state_width = (
            sum(span.size for span in spans) for spans in (step.noises, step.outputs, step.states)
        )
        entry_count = step_count * noise_width + (step_count - keep_from) * output_width
        require_memory(
            f"A run of {step_count:,} steps at batch size {batch_size:,}",
            batch_size * (entry_count + state_width) * step.dtype_and_device[0].itemsize,
        )

    def get_assembly(self, batch_size: int) -> Assembly:
        tile_size = self._lane_count if 4 * batch_size >= 3 * self._lane_count else 1
        thread_count = (
            min(torch.get_num_threads(), self._max_thread_count) if batch_size == 1 else 1
        )
        if (assembly := self._assemblies.get(key := (tile_size, thread_count))) is None:
            assembly = self._assemblies[key] = Assembly(self.step, tile_size, thread_count)
        return assembly


def run_assembly(assembly: Assembly, tensors: Tensors, schedule: Schedule, batch_size: int) -> None:
    """Run on as many threads as pay off. `tensors` are those of `Assembly.acquire_workspace`."""
    tile_count, step_count = -(-batch_size // assembly.tile_size), len(schedule.is_observed)
    thread_count = 1 + assembly.step_cost * step_count * tile_count // _MIN_RUN_COST_PER_THREAD
    if thread_count == 1 or (thread_count := min(thread_count, get_thread_count())) == 1:
        _run_batch(assembly, tensors, schedule, 0, batch_size)
    elif tile_count == 1:
        allow_parallel = thread_count >= assembly.thread_count > 1
        _run_batch(assembly, tensors, schedule, 0, batch_size, allow_parallel)
    else:
        thread_count = min(thread_count, tile_count)
        bounds = [
            min(batch_size, tile_count * i // thread_count * assembly.tile_size)
            for i in range(thread_count + 1)
        ]
        jobs = [partial(_run_batch, assembly, tensors, schedule, *b) for b in pairwise(bounds)]
        run_parallel(jobs, thread_count)


def _run_batch(
    assembly: Assembly,
    tensors: Tensors,
    schedule: Schedule,
    batch_start: int,
    batch_stop: int,
    allow_parallel: bool = False,
) -> None:
    workspace, step_count, time = assembly.acquire_workspace(tensors), len(schedule.is_observed), 0
    if allow_parallel and get_barrier_lock().acquire(blocking=False):
        try:
            run_steps = partial(_run_steps, assembly, workspace, schedule, batch_start, batch_stop)
            time = _run_autotuned(assembly, run_steps, step_count)
        finally:
            get_barrier_lock().release()
    if (batch_stop - batch_start) * (step_count - time) * assembly.step_cost < _INITIAL_SLICE_COST:
        _run_steps(assembly, workspace, schedule, batch_start, batch_stop, time, step_count)
    else:
        for bounds in _iterate_run_slices(assembly, batch_start, batch_stop, time, step_count):
            _run_steps(assembly, workspace, schedule, *bounds)
    assembly.workspace_pool.append(workspace)


def _iterate_run_slices(
    assembly: Assembly, batch_start: int, batch_stop: int, start_time: int, stop_time: int
) -> Iterator[tuple[int, int, int, int]]:
    """Yield batch and time bounds. A workspace holds one tile's state, so tiles cannot alternate."""
    tile_size, step_count = assembly.tile_size, stop_time - start_time
    tile_count = -(-(batch_stop - batch_start) // tile_size)
    initial_length = _INITIAL_SLICE_COST // (assembly.step_cost * tile_size)
    # Position `i` is step `i % step_count` of tile `i // step_count`.
    for position, stop in iterate_slices(0, tile_count * step_count, initial_length):
        while position < stop:
            tile_index, offset = divmod(position, step_count)
            length = min(step_count - offset, stop - position)
            slice_tile_count = (stop - position) // step_count if length == step_count else 1
            first_member, time = batch_start + tile_index * tile_size, start_time + offset
            stop_member = min(batch_stop, first_member + slice_tile_count * tile_size)
            yield first_member, stop_member, time, time + length
            position += slice_tile_count * length


def _run_steps(
    assembly: Assembly,
    workspace: Workspace,
    schedule: Schedule,
    batch_start: int,
    batch_stop: int,
    start_time: int,
    stop_time: int,
    sync_buffer: Int64Array = _NO_SYNC_BUFFER,
    thread_index: int = 0,
) -> int:
    is_serial = sync_buffer is _NO_SYNC_BUFFER
    return time_loop.run(
        workspace.slots,
        assembly.serial_code if is_serial else assembly.parallel_code[thread_index],
        workspace.ports,
        *schedule,
        assembly.scratch_start + thread_index * assembly.scratch_size,
        assembly.tile_size,
        batch_start,
        batch_stop,
        start_time,
        stop_time,
        sync_buffer,
        thread_index,
        assembly.step_cost,
    )


def _run_autotuned(assembly: Assembly, run_steps: Callable[..., int], step_count: int) -> int:
    """Run all but the last few steps, and return the time step reached.

    The parallel speedup depends on which cache the cores currently share, so the serial and the
    parallel code are timed periodically, and the faster one runs in between.
    """

    def run_steps_in_parallel(start_time: int, stop_time: int) -> int:
        thread_count = assembly.thread_count
        sync_buffer = copy_aligned(np.zeros(thread_count * time_loop.SYNC_ROW_LENGTH, np.int64))
        jobs = [
            partial(run_steps, start_time, stop_time, sync_buffer, i) for i in range(thread_count)
        ]

        def abort_barrier() -> None:
            sync_buffer[time_loop.STOP_FLAG] = sync_buffer[time_loop.ABORT_FLAG] = 1

        try:
            return run_parallel(jobs, thread_count, abort_barrier)[0]
        except ThreadPoolUnavailableError:
            return start_time

    min_steps = 8 if assembly.step_cost < 10 * _CALIBRATION_COST else 2
    time, calibration_steps = 0, max(min_steps, _CALIBRATION_COST // assembly.step_cost)
    while step_count - time > 6 * calibration_steps:
        steps_per_second: dict[Callable[[int, int], int], float] = {}
        for strategy in (run_steps, run_steps_in_parallel):
            start_time = strategy(time, time + calibration_steps // 2)  # warms the cache
            timer_start = perf_counter()
            time = strategy(start_time, start_time + calibration_steps)
            steps_per_second[strategy] = (time - start_time) / (perf_counter() - timer_start)
        fastest = max(steps_per_second, key=steps_per_second.__getitem__)
        stop_time = min(step_count, time + 80 * calibration_steps)
        slice_length = int(2 * SLICE_SECONDS * steps_per_second[fastest])
        for slice_start, slice_stop in iterate_slices(time, stop_time, slice_length):
            if (time := fastest(slice_start, slice_stop)) < slice_stop:
                break  # the barriers were too slow
    return time
