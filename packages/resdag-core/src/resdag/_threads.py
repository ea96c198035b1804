"""Runs Numba kernels on the calling thread and a worker pool, within torch's thread limit.

A kernel cannot be interrupted, so long loops call it on slices, and stop between two of them.
"""

import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from functools import cache, partial
from time import perf_counter
from typing import Any

import torch

CORE_COUNT = (
    len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
)
SLICE_SECONDS = 0.05  # the target duration of one kernel call


class _ThreadState(threading.local):
    is_worker = False
    cancellation: threading.Event | None = None  # of the job that the worker runs


_thread_state = _ThreadState()


def get_thread_count() -> int:
    """Return the number of threads that the caller may use, which is 1 inside a worker."""
    return 1 if _thread_state.is_worker else min(torch.get_num_threads(), CORE_COUNT)


@cache
def _get_pool(worker_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(worker_count, "resdag", setattr, (_thread_state, "is_worker", True))


@cache
def get_barrier_lock() -> threading.Lock:
    """Return the lock for jobs that share a barrier. Two such groups could deadlock the pool."""
    return threading.Lock()


if hasattr(os, "register_at_fork"):  # a forked child has none of the pool's threads
    os.register_at_fork(after_in_child=_get_pool.cache_clear)
    os.register_at_fork(after_in_child=get_barrier_lock.cache_clear)


class ThreadPoolUnavailableError(RuntimeError):
    """The pool rejects jobs after the main thread exits, although other threads may still run."""


def _raise_if_cancelled() -> None:
    if (cancellation := _thread_state.cancellation) and cancellation.is_set():
        raise CancelledError


def iterate_slices(start: int, stop: int, initial_length: int) -> Iterator[tuple[int, int]]:
    """Partition `start:stop` into ranges that each take the caller about `SLICE_SECONDS`.

    Between two ranges, the main thread handles signals, and a cancelled worker raises.
    """
    length = max(1, initial_length)
    while start < stop:
        _raise_if_cancelled()
        timer_start = perf_counter()
        yield start, (start := min(stop, start + length))
        growth = SLICE_SECONDS / max(perf_counter() - timer_start, SLICE_SECONDS / 8)
        length = max(1, int(length * growth))


def _submit_job[T](
    worker_count: int,
    job: Callable[[], T],
    cancellation: threading.Event,
    is_required: bool = False,
) -> Future[T]:
    def run_job() -> T:
        _thread_state.cancellation = cancellation
        return job()

    try:
        return _get_pool(worker_count).submit(run_job)
    except RuntimeError as error:
        if is_required:
            raise ThreadPoolUnavailableError from error
        return Future()  # never starts, so the caller cancels it and runs the job itself


def _join_job[T](future: Future[T]) -> bool:
    """Wait for a job and return True, or withdraw it and return False if it has not started."""
    if future.cancel():  # avoids waiting for a worker that runs unrelated jobs
        return False
    while not future.done():  # only a signal to this very thread would end a wait without timeout
        wait([future], SLICE_SECONDS)
    return True


def run_parallel[T](
    jobs: Sequence[Callable[[], T]],
    thread_count: int,
    abort_barrier: Callable[[], None] | None = None,
) -> list[T]:
    """Run `jobs[0]` on the calling thread and the others on any idle thread. Return the results.

    On any exception, including `KeyboardInterrupt`, the workers stop at their next slice or job,
    and are awaited. Each job must hold references to the memory that it writes, because a second
    interrupt ends that wait. Jobs that share a barrier need one thread each, and `abort_barrier`
    to release them.
    """
    results: list[Any] = [None] * len(jobs)
    pending_indices = iter(range(1, len(jobs)))

    def run_pending_jobs() -> None:
        for index in pending_indices:
            _raise_if_cancelled()
            results[index] = jobs[index]()

    worker_count = max(thread_count, get_thread_count()) - 1
    cancellation, futures = threading.Event(), []
    try:
        for _ in range(min(thread_count, len(jobs)) - 1):
            futures.append(
                _submit_job(worker_count, run_pending_jobs, cancellation, bool(abort_barrier))
            )
        results[0] = jobs[0]()
        run_pending_jobs()
        for future in filter(_join_job, futures):
            future.result()
    except BaseException:
        cancellation.set()
        if abort_barrier:
            abort_barrier()
        for future in futures:
            _join_job(future)
        raise
    return results


def prefetch_items[T](items: Iterator[T]) -> Generator[T, None, None]:
    """Yield `items`, computing the next item on a worker while the caller processes the current one.

    Closing the generator cancels the worker, and waits for it.
    """
    if (worker_count := get_thread_count() - 1) == 0:
        yield from items
        return
    sentinel: Any = object()
    item, cancellation, future = next(items, sentinel), threading.Event(), Future[T]()
    try:
        while item is not sentinel:
            future = _submit_job(worker_count, partial(next, items, sentinel), cancellation)
            yield item
            item = future.result() if _join_job(future) else next(items, sentinel)
    finally:
        cancellation.set()
        _join_job(future)
