"""The time loop. Sizes, weights and instructions are data, so it compiles once per dtype."""

import numpy as np
from numpy.typing import NDArray

from resdag._kernels.elementwise import apply_function
from resdag._kernels.jit import FloatArray, Int64Array, inner_kernel, kernel
from resdag._kernels.products import (
    add_dense_outer_product,
    add_sparse_outer_product,
    multiply_packed,
)
from resdag._kernels.simd import (
    Pointer,
    cast_to_index_pointer,
    cast_to_pointer,
    get_data_pointer,
    get_lane_count,
    load_acquire,
    load_vector,
    offset_pointer,
    store_release,
    store_vector,
)

# Other opcodes are those of `elementwise.OPCODES` and the layouts of `products`.
GATHER, BARRIER, DENSE_OUTER, SPARSE_OUTER = range(-100, -104, -1)
INSTRUCTION_LENGTH = 9
# A port binds slots to a tensor: [port type, slot, width, address, batch stride, time stride].
# A tape has the layout of the slots, and one row for each tile. States are stored before a step.
FEEDBACK, DRIVER, STATE, OUTPUT, TAPE_RESULT, TAPE_STATE, TAPE_LOAD = range(7)
PORT_ADDRESS, PORT_LENGTH = 3, 6
# The sync buffer has one row per thread and one cache line per field. Row 0 holds the flags.
SYNC_ROW_LENGTH = 32
BARRIER_COUNT, POLL_COUNT, STOP_FLAG, ABORT_FLAG = 0, 8, 16, 24
_BARRIER_TIMEOUT_POLLS = 2_000_000  # 1 to 2 ms, which covers the wake-up latency of the threads


@inner_kernel
def _wait_at_barrier(sync_buffer: Pointer[int], thread_index: int, thread_count: int) -> None:
    """Spin until all threads arrive, because a step is much shorter than a sleep."""
    sync_row = offset_pointer(sync_buffer, thread_index * SYNC_ROW_LENGTH)
    barrier_count, poll_count = sync_row[BARRIER_COUNT] + 1, 0
    store_release(sync_row, barrier_count)
    for i in range(thread_count):
        while load_acquire(offset_pointer(sync_buffer, i * SYNC_ROW_LENGTH)) < barrier_count:
            if load_acquire(offset_pointer(sync_buffer, ABORT_FLAG)):
                return
            poll_count += 1
    sync_row[POLL_COUNT] += poll_count


@inner_kernel
def _execute_instructions(
    slots: Pointer[float],
    code: Pointer[int],
    instruction_count: int,
    tile_size: int,
    scratch: Pointer[float],
    sync_buffer: Pointer[int],
    thread_index: int,
    thread_count: int,
) -> None:
    for index in range(instruction_count):
        fields = offset_pointer(code, index * INSTRUCTION_LENGTH)
        opcode, target, size = fields[0], offset_pointer(slots, fields[1]), fields[2]
        if opcode >= 0:
            apply_function(slots, fields)
        elif opcode == BARRIER:
            _wait_at_barrier(sync_buffer, thread_index, thread_count)
        elif opcode == GATHER:
            indices = cast_to_index_pointer(fields[3])
            for i in range(size):
                if tile_size == 1:
                    target[i] = slots[indices[i]]
                else:
                    store_vector(target, i * tile_size, load_vector(slots, indices[i] * tile_size))
        elif opcode <= DENSE_OUTER:
            left, right = offset_pointer(slots, fields[3]), offset_pointer(slots, fields[4])
            if opcode == DENSE_OUTER:
                add_dense_outer_product(target, size, left, right, fields[5], tile_size)
            else:
                indices = cast_to_index_pointer(fields[5])
                add_sparse_outer_product(target, size, left, right, indices, tile_size)
        else:
            source, width = offset_pointer(slots, fields[3]), fields[4]
            addend, stride = offset_pointer(slots, fields[5]), fields[6]
            weights, indices = cast_to_pointer(fields[7], slots), cast_to_index_pointer(fields[8])
            multiply_packed(
                opcode, target, size, source, width, addend, stride, weights, indices, scratch
            )


@inner_kernel
def _copy_port(
    slots: Pointer[float],
    port: Pointer[int],
    tile_start: int,
    member_count: int,
    tile_size: int,
    time: int,
    is_input: bool,
) -> None:
    """Copy one time step from the port's tensor to its slots if `is_input`, else the reverse."""
    width = port[2]
    for lane in range(member_count):
        lane_slots = offset_pointer(slots, port[1] * tile_size + lane)
        tensor = cast_to_pointer(port[PORT_ADDRESS], slots)
        tensor_row = offset_pointer(tensor, (tile_start + lane) * port[4] + time * port[5])
        if tile_size == 1:  # a constant stride lets LLVM vectorise the loop
            source, target = (tensor_row, lane_slots) if is_input else (lane_slots, tensor_row)
            for i in range(width):
                target[i] = source[i]
        elif is_input:
            for i in range(width):
                lane_slots[i * tile_size] = tensor_row[i]
        else:
            for i in range(width):
                tensor_row[i] = lane_slots[i * tile_size]


@inner_kernel
def _copy_tape(
    slots: Pointer[float], port: Pointer[int], tile_start: int, tile_size: int, time: int
) -> None:
    """Copy whole vectors between the port's slots and one row of its tape."""
    row_start = tile_start // tile_size * port[4] + time * port[5]
    row = offset_pointer(cast_to_pointer(port[PORT_ADDRESS], slots), row_start)
    port_slots = offset_pointer(slots, port[1] * tile_size)
    source, target = (row, port_slots) if port[0] == TAPE_LOAD else (port_slots, row)
    for i in range(0, port[2] * tile_size, get_lane_count(slots)):
        store_vector(target, i, load_vector(source, i))


@inner_kernel
def _load_inputs(
    slots: Pointer[float],
    ports: Pointer[int],
    ports_length: int,
    is_observed: NDArray[np.bool_],
    time: int,
    tile_start: int,
    member_count: int,
    tile_size: int,
) -> None:
    output_start = 0
    # In reverse order, the first output is found before the feedback that copies it.
    for offset in range(ports_length - PORT_LENGTH, -1, -PORT_LENGTH):
        port = offset_pointer(ports, offset)
        port_type, size = port[0], port[2] * tile_size
        target = offset_pointer(slots, port[1] * tile_size)
        if port_type == OUTPUT:
            output_start = port[1] * tile_size
        elif port_type == FEEDBACK and not is_observed[time]:
            for i in range(size):
                target[i] = slots[output_start + i]
        elif port_type < STATE or (port_type == STATE and time == 0):
            _copy_port(slots, port, tile_start, member_count, tile_size, time, port_type != OUTPUT)
    for offset in range(0, ports_length, PORT_LENGTH):
        if ports[offset] > TAPE_RESULT:
            _copy_tape(slots, offset_pointer(ports, offset), tile_start, tile_size, time)


@kernel
def run(
    slot_array: FloatArray,
    code_array: Int64Array,
    port_array: Int64Array,
    is_observed: NDArray[np.bool_],
    keep_from: int,
    scratch_start: int,
    tile_size: int,
    batch_start: int,
    batch_stop: int,
    start_time: int,
    stop_time: int,
    sync_array: Int64Array,
    thread_index: int,
    step_cost: int,
) -> int:
    """Advance batch members `batch_start:batch_stop` in tiles, and return the time step reached.

    If `sync_array` is not empty, several threads execute each step together, and thread 0 copies
    the ports. They stop early once the time spent at barriers exceeds the single-threaded run
    time, which is estimated from `step_cost`.
    """
    slots, code = get_data_pointer(slot_array), get_data_pointer(code_array)
    ports, sync_buffer = get_data_pointer(port_array), get_data_pointer(sync_array)
    scratch = offset_pointer(slots, scratch_start)
    step_count, thread_count = len(is_observed), len(sync_array) // SYNC_ROW_LENGTH
    ports_length = 0 if thread_index else len(port_array)
    for tile_start in range(batch_start, batch_stop, tile_size):
        member_count = min(tile_size, batch_stop - tile_start)
        for time in range(start_time, stop_time):
            _load_inputs(
                slots, ports, ports_length, is_observed, time, tile_start, member_count, tile_size
            )
            if thread_count:
                poll_limit = _BARRIER_TIMEOUT_POLLS + (time - start_time) * step_cost // 2
                if sync_buffer[thread_index * SYNC_ROW_LENGTH + POLL_COUNT] > poll_limit:
                    sync_buffer[STOP_FLAG] = 1
                _wait_at_barrier(sync_buffer, thread_index, thread_count)
                if sync_buffer[STOP_FLAG]:
                    return time
            _execute_instructions(
                slots,
                code,
                len(code_array),
                tile_size,
                scratch,
                sync_buffer,
                thread_index,
                thread_count,
            )
            for offset in range(0, ports_length, PORT_LENGTH):
                port = offset_pointer(ports, offset)
                port_type = port[0]
                if port_type == TAPE_RESULT:
                    _copy_tape(slots, port, tile_start, tile_size, time)
                elif (port_type == OUTPUT and time >= keep_from) or (
                    port_type == STATE and time == step_count - 1
                ):
                    row, is_input = time - keep_from, port_type < STATE
                    _copy_port(slots, port, tile_start, member_count, tile_size, row, is_input)
    return stop_time
