"""Chunked execution of a system, so that statistics are accumulated in bounded memory."""

from collections.abc import Callable, Generator, Iterable
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from resdag.engine import Plan, Schedule, States, Tensors


class Chunk(NamedTuple):
    """Consecutive steps of a run. Within the washout, `outputs` has no time steps."""

    steps: slice
    outputs: list[Tensor]
    initial_states: States | None
    final_states: list[Tensor]


def iterate_chunks(
    plan: Plan,
    read_inputs: Callable[[slice], Tensors],
    step_count: int,
    chunk_size: int,
    states: States | None = None,
    washout: int = 0,
    boundaries: Iterable[int] = (),
) -> Generator[Chunk]:
    """Run `step_count` observed steps from `states`, at most `chunk_size` at a time.

    A chunk also starts at `washout` and at each of `boundaries`.
    """
    starts = {*range(0, washout, chunk_size), *range(washout, step_count, chunk_size), *boundaries}
    for start, stop in pairwise(sorted({*starts, step_count})):
        steps, length = slice(start, stop), stop - start
        schedule = Schedule.from_counts(length, keep_from=length if start < washout else 0)
        outputs, final_states = plan.run(read_inputs(steps), schedule, states)
        yield Chunk(steps, outputs, states, final_states)
        states = final_states


def slice_steps(inputs: Tensors, steps: slice) -> list[Tensor]:
    """Return `steps` of each input. Bind `inputs` with `partial` to get a `read_inputs`."""
    return [x[:, steps] for x in inputs]
