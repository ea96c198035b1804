"""Encodes a lowered step as the arrays that the time loop kernel reads."""

from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from resdag._kernels import time_loop
from resdag._kernels.elementwise import OPCODES
from resdag._kernels.jit import FloatArray, Int64Array
from resdag._kernels.products import PackedMatrix, copy_aligned, pack_dense, pack_sparse
from resdag.engine._torch import get_numpy_view
from resdag.engine.backends.cpu.partition import IndexRange, Partition, partition_step
from resdag.engine.lowering.ir import (
    ALIGNMENT,
    Gather,
    Map,
    Outer,
    Product,
    Span,
    Step,
    align_size,
    find_sparse_entries,
)
from resdag.engine.schedule import Tensors
from resdag.engine.storage_versions import get_derived_value


class Workspace(NamedTuple):
    """The mutable memory of one run. `slots` is initialized with the step's constants."""

    slots: FloatArray
    ports: Int64Array


class Assembly:
    """A step encoded for `tile_size` batch members, or for one member on `thread_count` threads.

    `serial_code` runs the whole step on one thread, and `parallel_code[i]` is the part of thread
    `i`. Both perform the same operations, so the result does not depend on which one runs.
    """

    def __init__(self, step: Step, tile_size: int, thread_count: int) -> None:
        self.tile_size, self.thread_count = tile_size, thread_count
        self.step_cost = step.size  # slots and weights accessed per step
        self._referenced_arrays: list[NDArray[np.generic]] = []
        phases, slot_count = partition_step(step, thread_count)
        encoded_phases = [
            [(partition.thread_index, self._encode_partition(partition)) for partition in phase]
            for phase in phases
        ]
        self.serial_code = _create_code([row for phase in encoded_phases for _, row in phase])
        self.parallel_code = []
        for thread_index in range(thread_count):
            rows = []
            for phase in encoded_phases:
                rows += [row for index, row in phase if index == thread_index]
                rows.append([time_loop.BARRIER])
            self.parallel_code.append(_create_code(rows))

        shapes = [i.matrix.shape for i in step.instructions if isinstance(i, Product)]
        min_size = max((max(height * tile_size, 2 * width) for height, width in shapes), default=0)
        self.scratch_start = slot_count * tile_size
        self.scratch_size = (min_size // ALIGNMENT + 9) * ALIGNMENT  # padded for vector over-reads
        dtype = np.float64 if step.dtype_and_device[0] == torch.float64 else np.float32
        total_size = self.scratch_start + thread_count * self.scratch_size
        self._slots: FloatArray = np.zeros(total_size, dtype)
        self._slots[: step.size * tile_size] = np.repeat(step.create_initial_slots(), tile_size)

        tape_ports = [
            (time_loop.TAPE_STATE if span in step.states else time_loop.TAPE_RESULT, span)
            for span in step.tape_stores
        ] + [(time_loop.TAPE_LOAD, span) for span in step.tape_loads]
        widths = [span.size if tile_size > 1 else align_size(span.size) for _, span in tape_ports]
        *self._tape_offsets, self.tape_width = accumulate(
            (n * tile_size for n in widths), initial=0
        )
        spans_by_port_type = {
            time_loop.FEEDBACK: step.inputs[:1],
            time_loop.DRIVER: step.inputs[1:] + step.noises,
            time_loop.STATE: step.states,
            time_loop.OUTPUT: step.outputs,
        }
        ports = [(port_type, x) for port_type, spans in spans_by_port_type.items() for x in spans]
        rows = [[port_type, x.start, x.size, 0, x.size, 0] for port_type, x in ports + tape_ports]
        self._ports = np.array(rows, np.int64).ravel()
        self._has_time_axis = [port_type != time_loop.STATE for port_type, _ in ports]
        self._has_time_axis += [True] * bool(tape_ports)
        self._is_reversed = bool(step.tape_loads)  # a backward step starts at the last time step
        self.workspace_pool: list[Workspace] = []

    def acquire_workspace(self, tensors: Tensors) -> Workspace:
        """Bind a workspace to inputs, states, outputs and any `(tile, time, tape_width)` tape.

        Append it to `workspace_pool` after use.
        """
        try:
            workspace = self.workspace_pool.pop()
        except IndexError:
            workspace = Workspace(copy_aligned(self._slots), self._ports.copy())
        ports, offset = workspace.ports.data, time_loop.PORT_ADDRESS
        for tensor, has_time_axis in zip(tensors, self._has_time_axis, strict=True):
            address = tensor.data_ptr()
            if has_time_axis:
                batch_stride, time_stride = tensor.stride()[:2]
                if self._is_reversed:
                    address += (tensor.shape[1] - 1) * time_stride * self._slots.itemsize
                    time_stride = -time_stride
                ports[offset + 1], ports[offset + 2] = batch_stride, time_stride
            ports[offset] = address
            offset += time_loop.PORT_LENGTH
        for tape_offset in self._tape_offsets[1:]:  # the first port of the tape is bound above
            ports[offset] = address + tape_offset * self._slots.itemsize
            ports[offset + 1], ports[offset + 2] = batch_stride, time_stride
            offset += time_loop.PORT_LENGTH
        return workspace

    def _register_array(self, array: NDArray[np.generic]) -> int:
        """Keep `array` alive, add its size to `step_cost`, and return its address."""
        self._referenced_arrays.append(array)
        self.step_cost += array.size
        return array.ctypes.data

    def _encode_operand(self, span: Span) -> list[int]:
        return [span.start * self.tile_size, int(not span.is_uniform)]

    def _encode_partition(self, partition: Partition) -> list[int]:
        instruction, tile_size = partition.instruction, self.tile_size
        target, size = instruction.target.start * tile_size, instruction.target.size
        if isinstance(instruction, Map):
            operands = [x for span in instruction.sources for x in self._encode_operand(span)]
            return [OPCODES[instruction.function], target, size * tile_size, *operands]
        if isinstance(instruction, Gather):
            address = self._register_array(instruction.indices.astype(np.uint32))
            return [time_loop.GATHER, target, size, address]
        if isinstance(instruction, Outer):
            _, left, right, entries = instruction
            operands = [left.start * tile_size, right.start * tile_size]
            if entries is None:
                row_size = align_size(right.size) * tile_size
                return [time_loop.DENSE_OUTER, target, row_size, *operands, left.size]
            indices = np.zeros((2, align_size(size)), np.uint32)
            indices[:, :size] = entries
            address = self._register_array(indices)
            return [time_loop.SPARSE_OUTER, target, align_size(size), *operands, address]
        _, matrix, source, addend = instruction
        options = partition.rows or (0, size), partition.columns or (0, source.size), tile_size > 1
        packed = get_derived_value(matrix, options, partial(_pack_block, matrix, *options))
        operands = [source.start * tile_size, source.size, *self._encode_operand(addend)]
        addresses = self._register_array(packed.values), self._register_array(packed.indices)
        return [packed.layout, target, size, *operands, *addresses]


def _pack_block(
    matrix: Tensor, row_range: IndexRange, column_range: IndexRange, is_tiled: bool
) -> PackedMatrix:
    """Copy a block of `matrix` into the fastest layout for its shape and sparsity pattern."""
    (row_start, row_stop), (column_start, column_stop) = row_range, column_range
    if (entries := find_sparse_entries(matrix)) is None:
        block = get_numpy_view(matrix)[row_start:row_stop, column_start:column_stop]
        return pack_dense(block, is_tiled)
    in_rows = slice(*np.searchsorted(entries[0], row_range))
    rows, columns, values = entries[0][in_rows], entries[1][in_rows], entries[2][in_rows]
    mask = (columns >= column_start) & (columns < column_stop)
    shape = row_stop - row_start, column_stop - column_start
    return pack_sparse(
        rows[mask] - row_start, columns[mask] - column_start, values[mask], shape, is_tiled
    )


def _create_code(rows: list[list[int]]) -> Int64Array:
    padded = [row + [0] * (time_loop.INSTRUCTION_LENGTH - len(row)) for row in rows]
    return np.array(padded, np.int64).reshape(-1, time_loop.INSTRUCTION_LENGTH)
