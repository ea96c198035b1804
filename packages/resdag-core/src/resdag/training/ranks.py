"""All-reduce of Python objects over a `torch.distributed` group, with error propagation."""

import io
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import distributed as dist

_POLL_INTERVAL_SECONDS = 0.05
_NOTIFICATION_TIMEOUT_SECONDS = 0.5
_PROCEED = "proceed"


class _Failure(NamedTuple):
    message: str


@contextmanager
def _defer_interrupts() -> Iterator[None]:
    """Deliver SIGINT after the block, so that a sequence of collectives is never left half done."""
    handler, frames = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])


class RankGroup:
    """The processes of one distributed fit. Each must call `all_reduce` the same number of times.

    A blocking collective cannot be interrupted, so each reduction starts with an asynchronous
    barrier, and has one key in the group's store. The first write to that key decides for all
    ranks: an error message cancels the reduction, and `_PROCEED` follows the barrier. Every rank
    enters the barrier in either case, so the group remains usable after a failure.
    """

    def __init__(self, group: "dist.ProcessGroup | Literal[True]", device: torch.device) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "distributed requires a process group; call torch.distributed.init_process_group"
            )
        self.group, self.device = None if group is True else group, device
        self.rank, self.world_size = dist.get_rank(self.group), dist.get_world_size(self.group)
        if self.rank < 0:
            raise ValueError("distributed must be a process group that contains this process")
        self._store = cast(dist.ProcessGroup, self.group or dist.group.WORLD).get_group_store()
        self._key: str | None = None
        self._barrier: dist.Work | None = None
        self._is_finished, self._next_poll_time = False, 0.0

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Send an exception or interrupt to the other ranks, which raise at their next poll."""
        try:
            yield
        except BaseException as error:
            if not self._is_finished:
                with suppress(RuntimeError), _defer_interrupts():
                    self._report_failure(self._create_failure(error))
            raise

    def poll_failure(self) -> None:
        """Raise `RuntimeError` if another rank has failed. Frequent calls are cheap."""
        if (now := time.monotonic()) >= self._next_poll_time:
            self._next_poll_time = now + _POLL_INTERVAL_SECONDS
            self._raise_if_cancelled()

    def check_all_succeeded(self) -> None:
        """Wait for every rank, and raise `RuntimeError` if any has failed. This ends the fit."""
        self.all_reduce(None, _select_first, is_last=True)

    def all_reduce[T](self, value: T, merge: Callable[[T, T], T], is_last: bool = False) -> T:
        """Reduce the values of all ranks with `merge`, and return the result on each of them."""
        barrier = self._enter_barrier()
        for _ in _poll_until_completed(barrier):
            self.poll_failure()
        try:
            barrier.wait()
        finally:  # the message of a rank that has exited says more than the connection error
            self._raise_if_cancelled()
        with _defer_interrupts():
            if (decision := self._propose_decision(_PROCEED)) != _PROCEED:
                raise _create_error(decision)
            self._key, self._barrier, self._is_finished = None, None, True
            if isinstance(result := self._exchange_values(value, merge), _Failure):
                raise _create_error(result.message)
            self._is_finished = is_last
        return cast(T, result)

    def _get_key(self) -> str:
        """Return the key of the next reduction. The store counts each rank's reductions."""
        if self._key is None:
            with _defer_interrupts():
                index = self._store.add(f"resdag/reduction_count/{self.rank}", 1)
                self._key = f"resdag/decision/{index}"
        return self._key

    def _enter_barrier(self) -> "dist.Work":
        if self._barrier is None:
            with _defer_interrupts():
                self._barrier = dist.barrier(self.group, async_op=True)
        return self._barrier

    def _propose_decision(self, proposal: str) -> str:
        return self._store.compare_set(self._get_key(), "", proposal).decode()

    def _raise_if_cancelled(self) -> None:
        if self._store.check([key := self._get_key()]):  # noqa: SIM102
            if (decision := self._store.get(key).decode()) != _PROCEED:
                raise _create_error(decision)

    def _report_failure(self, failure: _Failure) -> None:
        decision = self._propose_decision(failure.message.encode(errors="replace").decode())
        barrier = self._enter_barrier()
        if decision == _PROCEED:  # the other ranks have started the exchange
            barrier.wait()
            self._exchange_values(failure, _select_first)
            return
        # This process may host the store, so it lets the other ranks read it before it exits.
        deadline = time.monotonic() + _NOTIFICATION_TIMEOUT_SECONDS
        for _ in _poll_until_completed(barrier):
            if time.monotonic() > deadline:
                break

    def _exchange_values(self, value: object, merge: Callable[[Any, Any], object]) -> object:
        """Merge the values in a binary tree, and broadcast the result or the first failure."""
        stride = 1
        result: Any = value
        while stride < self.world_size and not self.rank & stride:
            if (source_rank := self.rank + stride) < self.world_size:
                try:
                    dist.recv_object_list(payload := [b""], group=self.group, group_src=source_rank)
                    pair = result, self._deserialize_value(payload[0])
                    failure = next((x for x in pair if isinstance(x, _Failure)), None)
                    result = failure or merge(*pair)
                except Exception as error:
                    result = self._create_failure(error)
            stride *= 2
        payload = [self._serialize_value(result)]
        if self.rank:
            dist.send_object_list(payload, group=self.group, group_dst=self.rank - stride)
        dist.broadcast_object_list(payload, group=self.group, group_src=0)
        return self._deserialize_value(payload[0])

    def _create_failure(self, error: BaseException) -> _Failure:
        return _Failure(f"On rank {self.rank}, {type(error).__name__}: {error}".removesuffix(": "))

    def _serialize_value(self, value: object) -> bytes:
        try:
            torch.save(value, buffer := io.BytesIO())
        except Exception as error:
            return self._serialize_value(self._create_failure(error))
        return buffer.getvalue()

    def _deserialize_value(self, data: bytes) -> Any:
        """Load tensors onto this rank's device; the collectives' pickle would keep the sender's."""
        return torch.load(io.BytesIO(data), self.device, weights_only=False)


def _poll_until_completed(work: "dist.Work") -> Iterator[None]:
    """Yield between sleeps of increasing length, during which Python handles signals."""
    delay = 1e-4
    while not work.is_completed():
        yield
        time.sleep(delay := min(1.2 * delay, _POLL_INTERVAL_SECONDS))


def _create_error(message: str) -> RuntimeError:
    return RuntimeError(f"The distributed fit failed, and no model changed. {message}")


def _select_first[T](value: T, _other: T) -> T:
    return value
