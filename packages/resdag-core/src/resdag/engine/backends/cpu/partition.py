"""Partitions one step among threads, for a reservoir that exceeds one core's cache."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from resdag.engine.lowering.ir import (
    Batch,
    Gather,
    Instruction,
    Map,
    Outer,
    Product,
    Span,
    Step,
    get_read_slots,
)

type IndexRange = tuple[int, int]  # start, stop

_CHUNK_SIZE = 64  # slots: a multiple of every kernel's block size and of a cache line
_MIN_SPLIT_SIZE = 512


class Partition(NamedTuple):
    """One thread's part of an instruction. `rows` and `columns` select a block of its matrix."""

    thread_index: int
    instruction: Instruction
    rows: IndexRange | None = None
    columns: IndexRange | None = None


def _slice_span(span: Span, start: int, stop: int) -> Span:
    return span if span.is_uniform else Span(span.start + start, stop - start)


def _split_range(size: int, thread_count: int) -> list[IndexRange]:
    chunk_count = -(-size // _CHUNK_SIZE)
    bounds = {
        min(size, chunk_count * i // thread_count * _CHUNK_SIZE) for i in range(thread_count + 1)
    }
    return list(pairwise(sorted(bounds)))


def _split_instruction(
    step: Step, instruction: Instruction, thread_count: int
) -> list[list[Partition]]:
    """Return groups of independent partitions, in execution order."""
    target = instruction.target
    if isinstance(instruction, Outer) and instruction.entries is None:
        return [[Partition(0, instruction)]]
    if target.size >= _MIN_SPLIT_SIZE:
        partitions = []
        for thread_index, rows in enumerate(_split_range(target.size, thread_count)):
            part = instruction._replace(target=_slice_span(target, *rows))
            if isinstance(part, Map):
                part = part._replace(sources=tuple(_slice_span(s, *rows) for s in part.sources))
            elif isinstance(part, Gather):
                part = part._replace(indices=part.indices[slice(*rows)])
            elif isinstance(part, Product):
                part = part._replace(addend=_slice_span(part.addend, *rows))
            elif part.entries is not None:
                part = part._replace(entries=part.entries[:, slice(*rows)])
            partitions.append(Partition(thread_index, part, rows))
        return [partitions]
    if not isinstance(instruction, Product) or instruction.source.size < _MIN_SPLIT_SIZE:
        return [[Partition(0, instruction)]]
    # A readout is split by columns, so each thread reads the units that it has just computed.
    products, reductions, total = [], [], instruction.addend
    for thread_index, columns in enumerate(_split_range(instruction.source.size, thread_count)):
        partial_sum = step.allocate_span(target.size)
        source = _slice_span(instruction.source, *columns)
        part = Product(partial_sum, instruction.matrix, source, step.zero_span)
        products.append(Partition(thread_index, part, None, columns))
        reductions.append([Partition(0, Map(target, "add", (total, partial_sum)))])
        total = target
    return [products, *reductions]


def _split_batch(step: Step, batch: Batch, thread_count: int) -> list[list[Partition]]:
    """Give whole items to each thread, which needs no barrier between those of one member."""
    is_uneven = len(batch) % thread_count and len(batch) < 4 * thread_count
    if is_uneven or batch[0].target == batch[-1].target:
        return [x for item in batch for x in _split_instruction(step, item, thread_count)]
    return [[Partition(i * thread_count // len(batch), item)] for i, item in enumerate(batch)]


def partition_step(step: Step, thread_count: int) -> tuple[list[list[Partition]], int]:
    """Return the phases of `step`, which barriers must separate, and their slot count."""
    if thread_count == 1:
        return [[Partition(0, instruction) for instruction in step.instructions]], step.size
    batches, step = step.batches, replace(step, constants=[])
    groups = [group for batch in batches for group in _split_batch(step, batch, thread_count)]
    phases: list[list[Partition]] = [[]]
    # The slots that each thread accesses in the current phase. A write may overrun by one vector.
    is_read, is_written = np.zeros((2, thread_count, step.size + _CHUNK_SIZE), bool)
    for group in groups:
        accesses = []
        for thread_index, instruction, *_ in group:
            start, size, _ = instruction.target
            writes = slice(start, start + size + -size % 16)
            accesses.append((thread_index, np.concatenate(get_read_slots(instruction)), writes))
        has_conflict = any(
            np.delete(is_written, thread_index, 0)[:, reads].any()
            or np.delete(is_read | is_written, thread_index, 0)[:, writes].any()
            for thread_index, reads, writes in accesses
        )
        if has_conflict:
            phases.append([])
            is_read[:], is_written[:] = False, False
        for thread_index, reads, writes in accesses:
            is_read[thread_index, reads], is_written[thread_index, writes] = True, True
        phases[-1] += group
    return phases, step.size
