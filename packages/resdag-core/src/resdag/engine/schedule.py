"""What an executor is asked to do, and what it returns."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from resdag._memory import require_memory

type Tensors = Sequence[Tensor]
type States = Sequence[Tensor | None]  # None stands for zeros
type Result = tuple[list[Tensor], list[Tensor]]  # outputs, final states
type Apply = Callable[[Tensors, States], Result]


class Schedule(NamedTuple):
    """Which steps read the first input (observed), and which feed the first output back (free).

    Attributes:
        is_observed: One flag for each step. The first step must be observed.
        keep_from: The first step whose outputs are returned.

    Example:
        >>> schedule = resdag.engine.Schedule.from_counts(3, 2)
        >>> list(schedule.iterate_segments())
        [(0, 3, True), (3, 5, False)]
    """

    is_observed: NDArray[np.bool_]
    keep_from: int = 0

    @staticmethod
    def from_counts(observed_count: int, free_count: int = 0, keep_from: int = 0) -> "Schedule":
        """Create a schedule of observed steps followed by free steps.

        Args:
            observed_count: The number of observed steps, at least 1.
            free_count: The number of free steps.
            keep_from: The first step whose outputs are returned.

        Returns:
            The schedule. Short schedules are cached and shared, so do not modify it.

        Raises:
            MemoryError: If the flags would not fit in the available memory.
        """
        is_short = observed_count + free_count < 1000
        create = _get_cached_schedule if is_short else _create_schedule
        return create(observed_count, free_count, keep_from)

    def iterate_segments(self) -> Iterator[tuple[int, int, bool]]:
        """Yield `(start, stop, is_observed)` for each maximal range of steps with the same flag."""
        changes = (np.flatnonzero(np.diff(self.is_observed)) + 1).tolist()
        for start, stop in pairwise([0, *changes, len(self.is_observed)]):
            yield start, stop, bool(self.is_observed[start])


def _create_schedule(observed_count: int, free_count: int, keep_from: int) -> Schedule:
    step_count = observed_count + free_count
    require_memory(f"A run of {step_count:,} steps", 2 * step_count)  # executors copy the flags
    is_observed = np.zeros(step_count, np.bool_)
    is_observed[:observed_count] = True
    return Schedule(is_observed, keep_from)


_get_cached_schedule = lru_cache(256)(_create_schedule)


class Executor(Protocol):
    state_row_counts: list[int]  # of each state, for each batch member

    @property
    def description(self) -> str: ...

    def __call__(self, inputs: Tensors, states: States, schedule: Schedule) -> Result: ...


def find_tensors(*values: object) -> list[Tensor]:
    """Return the tensors among `values` and in their nested lists, tuples and dicts."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple, dict)):
            tensors += find_tensors(*(value.values() if isinstance(value, dict) else value))
    return tensors
