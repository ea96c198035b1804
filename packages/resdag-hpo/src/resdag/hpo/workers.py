"""Executors that evaluate candidates, in this process or on a Dask cluster.

Workers never access the study or its storage, so the loss of a worker loses no recorded trial.
"""

import copy
import time
from collections.abc import Collection
from concurrent.futures import Future
from typing import TYPE_CHECKING, Protocol

from resdag.hpo.problem import Evaluation, Model, Parameters, Problem

if TYPE_CHECKING:
    from distributed import Client

_POLL_SECONDS = 0.5
_MAX_IDLE_POLLS = 4  # a healthy worker is briefly idle between tasks


class EvaluationFuture(Protocol):
    """The methods that standard and Dask futures have in common."""

    def result(self) -> Evaluation: ...
    def cancel(self) -> object: ...


class Executor(Protocol):
    """The interface through which the search loop evaluates candidates."""

    worker_errors: tuple[type[Exception], ...]  # these fail one trial instead of the whole search

    def count_workers(self) -> int: ...
    def submit_candidate(self, parameters: Parameters, seed: int) -> EvaluationFuture: ...
    def wait_for_completed(
        self, futures: Collection[EvaluationFuture], deadline: float
    ) -> list[EvaluationFuture]:
        """Return completed futures, or none if nothing is running once `deadline` has passed."""


class LocalExecutor[M: Model](Executor):
    """Evaluates each candidate synchronously, when it is submitted."""

    def __init__(self, problem: Problem[M]) -> None:
        self.problem = problem
        self.worker_errors = ()

    def count_workers(self) -> int:
        return 1

    def submit_candidate(self, parameters: Parameters, seed: int) -> EvaluationFuture:
        future: Future[Evaluation] = Future()
        future.set_result(self.problem.evaluate_candidate(parameters, seed))
        return future

    def wait_for_completed(
        self, futures: Collection[EvaluationFuture], deadline: float
    ) -> list[EvaluationFuture]:
        return list(futures)


class DaskExecutor[M: Model](Executor):
    """Dask retries a dead worker's task, and raises `KilledWorker` if it kills workers repeatedly."""

    def __init__(self, problem: Problem[M], client: "Client") -> None:
        from distributed import Client, KilledWorker

        if not isinstance(client, Client):
            raise TypeError(
                f"client must be a dask.distributed.Client, got {type(client).__name__}"
            )
        self.client, self.worker_errors = client, (KilledWorker,)
        # Dask recomputes a task's result if the workers that store it die, unlike scattered data.
        self.problem_future = client.submit(copy.copy, problem, pure=False)

    def count_workers(self) -> int:
        return max(1, len(self.client.nthreads()))

    def submit_candidate(self, parameters: Parameters, seed: int) -> EvaluationFuture:
        future: EvaluationFuture = self.client.submit(
            Problem.evaluate_candidate, self.problem_future, parameters, seed, pure=False
        )
        return future

    def wait_for_completed(
        self, futures: Collection[EvaluationFuture], deadline: float
    ) -> list[EvaluationFuture]:
        from distributed import wait

        idle_poll_count = 0
        while futures and idle_poll_count < _MAX_IDLE_POLLS:
            try:
                with self.client.as_current():  # `wait` has no client argument
                    return list(wait(list(futures), _POLL_SECONDS, "FIRST_COMPLETED").done)
            except TimeoutError:
                if time.monotonic() >= deadline:
                    is_running = self.client.call_stack(list(futures))
                    idle_poll_count = 0 if is_running else idle_poll_count + 1
        return []
