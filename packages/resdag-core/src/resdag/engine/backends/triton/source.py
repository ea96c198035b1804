"""Generates a kernel's source from a lowered step. It holds only numbers and instruction names."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from resdag.engine._torch import get_data_address
from resdag.engine.lowering.ir import (
    Gather,
    Instruction,
    Map,
    Product,
    Span,
    Step,
    copy_to_numpy,
    find_sparse_entries,
    get_read_slots,
)

_VECTOR_BLOCK, _ROW_BLOCK, _MATRIX_TILE = 1024, 512, 8192  # entries that are processed at a time
_BARRIER = "tl.debug_barrier()"


class Table:
    """Arrays that are passed to the kernel as one."""

    def __init__(self) -> None:
        self._arrays, self.size = [np.zeros(1)], 1

    def append(self, array: ArrayLike) -> int:
        """Add `array`, and return its offset."""
        self._arrays.append(entries := np.ravel(array))
        self.size += len(entries)
        return self.size - len(entries)

    def concatenate(self) -> NDArray[np.float64]:
        return np.concatenate(self._arrays)


class _Statement(NamedTuple):
    """A line with a `{}` for each offset. Statements with equal templates can share a loop."""

    template: str
    offsets: tuple[int, ...]
    weight_count: int = 0


def _get_block_size(size: int, maximum: int = _VECTOR_BLOCK) -> int:
    return min(1 << (size - 1).bit_length(), maximum)


def _indent(header: str, lines: list[str]) -> list[str]:
    return [header, *(f"    {line}" for line in lines)] if lines else []


def _format_map(function: str, target: str, size: int, *operands: str) -> str:
    padded = ", ".join((operands * 3)[:3])
    return f"apply_function({function!r}, {target}, {size}, {_get_block_size(size)}, {padded})"


def _format_copy(target: str | Span, source: str | Span, size: int) -> str:
    target, source = (f"slots + {x.start}" if isinstance(x, Span) else x for x in (target, source))
    return _format_map("copy", target, size, f"{source}, 1")


def _split_into_levels(step: Step) -> list[list[Instruction]]:
    """Group the instructions so that none touches a slot that another in its level writes."""
    levels: list[list[Instruction]] = []
    first_readable, first_writable = np.zeros((2, step.size), np.int64)
    for instruction in step.instructions:
        reads, writes = np.concatenate(get_read_slots(instruction)), instruction.target.slots
        level = max(first_readable[reads].max(), first_writable[writes].max())
        levels += [[]] * int(level == len(levels))
        levels[level].append(instruction)
        first_writable[reads] = np.maximum(first_writable[reads], level + 1)
        first_readable[writes] = first_writable[writes] = level + 1
    return levels


class KernelSource:
    """The `text` of a kernel `run`, the tables that it reads, and its `operation_count` for each step."""

    def __init__(self, step: Step) -> None:
        self.weights, self.indices, self.operation_count = Table(), Table(), step.size
        self._matrices: dict[Hashable, _Statement] = {}
        body = [line for level in _split_into_levels(step) for line in self._format_level(level)]
        self.text = _format_kernel(step, body)

    def _format_level(self, level: list[Instruction]) -> list[str]:
        """Compilation time follows the line count, so like instructions (patches) share a loop."""
        offsets_by_template = defaultdict(list)
        for template, offsets, weight_count in map(self._create_statement, level):
            offsets_by_template[template].append(offsets)
            self.operation_count += weight_count
        lines = []
        for template, rows in offsets_by_template.items():
            if len(rows) == 1:
                lines.append(template.format(*rows[0]))
                continue
            start, count = self.indices.append(rows), len(rows[0])
            loads = (f"tl.load(indices + {start + i} + item * {count})" for i in range(count))
            lines += _indent(f"for item in range({len(rows)}):", [template.format(*loads)])
        return [*lines, _BARRIER]

    def _create_statement(self, instruction: Instruction) -> _Statement:
        start, size, _ = instruction.target
        if isinstance(instruction, Map):
            sources = (instruction.sources * 3)[:3]
            operands = (f"slots + {{}}, {int(not span.is_uniform)}" for span in sources)
            template = _format_map(instruction.function, "slots + {}", size, *operands)
            return _Statement(template, (start, *(span.start for span in sources)))
        if isinstance(instruction, Gather):
            template = (
                f"gather(slots + {{}}, {size}, {_get_block_size(size)}, slots, indices + {{}})"
            )
            return _Statement(template, (start, self.indices.append(instruction.indices)))
        assert isinstance(instruction, Product)
        _, matrix, source, addend = instruction
        key: Hashable = id(matrix)
        if not matrix.is_sparse:
            key = get_data_address(matrix), matrix.storage_offset(), matrix.shape, matrix.stride()
        if key not in self._matrices:
            self._matrices[key] = self._pack_matrix(matrix)
        arguments, offsets, weight_count = self._matrices[key]
        template = f"multiply({'slots + {}, ' * 3}{int(not addend.is_uniform)}, {arguments})"
        return _Statement(template, (start, source.start, addend.start, *offsets), weight_count)

    def _pack_matrix(self, matrix: Tensor) -> _Statement:
        """Store the matrix as `instructions.multiply` reads it, and return those arguments."""
        height, initial_size = matrix.shape[0], self.weights.size
        if (entries := find_sparse_entries(matrix)) is None:
            depth, has_overflow = matrix.shape[1], False
            offsets = self.weights.append(copy_to_numpy(matrix).T), 0
        else:
            rows, columns, values = entries
            lengths = np.bincount(rows, minlength=height)
            ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
            # Padding every row to a hub's length would store many times the nonzero count.
            depth = max(1, min(int(lengths.max()), 3 * len(rows) // (2 * height)))
            is_padded, padded_values = ranks < depth, np.zeros((depth, height))
            padded_columns = np.full((depth, height), -1)
            positions = ranks[is_padded], rows[is_padded]
            padded_values[positions], padded_columns[positions] = (
                values[is_padded],
                columns[is_padded],
            )
            has_overflow, row_starts = not is_padded.all(), (lengths - depth).clip(0).cumsum()
            offsets = (
                self.weights.append(np.r_[padded_values.ravel(), values[~is_padded]]),
                self.indices.append(
                    np.r_[0, row_starts, padded_columns.ravel(), columns[~is_padded]]
                ),
            )
        block = _get_block_size(height, _ROW_BLOCK)
        arguments = (
            f"weights + {{}}, indices + {{}}, {height}, {block}, {depth}, "
            f"{_get_block_size(depth, _MATRIX_TILE // block)}, {entries is not None}, {has_overflow}"
        )
        return _Statement(arguments, offsets, self.weights.size - initial_size)


def _format_kernel(step: Step, body: list[str]) -> str:
    sources = dict(enumerate(step.inputs + step.noises))
    outputs = dict(enumerate(step.outputs, len(sources)))
    parameters = ["slots", "weights", "indices", "is_observed", "n_steps", "n_skipped"]
    parameters += [f"x{i}, n_member{i}, n_time{i}" for i in sources | outputs]
    parameters += [f"state{i}" for i in range(len(step.states))]
    states = [(span, f"state{i} + member * {span.size}") for i, span in enumerate(step.states)]

    def format_frame(index: int, time: str) -> str:
        return f"x{index} + member * n_member{index} + tl.cast({time}, tl.int64) * n_time{index}"

    reads = [_format_copy(span, format_frame(i, "time"), span.size) for i, span in sources.items()]
    writes = [
        _format_copy(format_frame(i, "time - n_skipped"), s, s.size) for i, s in outputs.items()
    ]
    feedback = _format_copy(step.inputs[0], step.outputs[0], step.inputs[0].size)
    time_loop = [
        *_indent("if tl.load(is_observed + time) == 0:", [feedback]),
        *_indent("else:", reads[:1]),
        *reads[1:],
        _BARRIER,
        *body,
        *_indent("if time >= n_skipped:", writes),
    ]
    function = [
        "member = tl.program_id(0).to(tl.int64)",
        f"slots += member * {step.size}",
        *(_format_copy(span, pointer, span.size) for span, pointer in states),
        *_indent("for time in range(n_steps):", time_loop),
        *(_format_copy(pointer, span, span.size) for span, pointer in states),
    ]
    return "\n".join(_indent(f"def run({', '.join(parameters)}):", function)) + "\n"
