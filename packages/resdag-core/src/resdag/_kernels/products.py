"""Matrix-vector products: the packed layouts and the kernel that reads them.

An untiled layout serves one batch member, with features in the vector lanes. A tiled layout has
one batch member in each lane, so each weight is loaded once for all of them. The kernel may write
up to one vector past the end of its target.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from resdag._kernels.jit import FloatArray, Int64Array, inner_kernel
from resdag._kernels.simd import (
    VECTOR_BYTES,
    Pointer,
    Vector,
    add_vectors,
    create_zero_vector,
    fma,
    gather_vector,
    get_lane_count,
    load_splat,
    load_vector,
    store_vector,
    sum_lanes,
)

type FourVectors = tuple[Vector, Vector, Vector, Vector]

TALL, WIDE, SPARSE, DIAGONAL, TILED_DENSE, TILED_SPARSE = range(-1, -7, -1)


class PackedMatrix(NamedTuple):
    layout: int
    values: FloatArray
    indices: NDArray[np.uint32] = np.zeros(1, np.uint32)


def allocate_aligned[T: np.generic](size: int, dtype: np.dtype[T] | type[T]) -> NDArray[T]:
    """Return an uninitialized array that is aligned to a cache line."""
    buffer = np.empty(size + VECTOR_BYTES, dtype)
    start = -buffer.ctypes.data % VECTOR_BYTES // buffer.itemsize
    return buffer[start : start + size]


def copy_aligned[T: np.generic](array: NDArray[T]) -> NDArray[T]:
    """Return a flat copy that is aligned to a cache line."""
    copy = allocate_aligned(array.size, array.dtype)
    copy.reshape(array.shape)[...] = array
    return copy


def pack_dense(matrix: FloatArray, is_tiled: bool = False) -> PackedMatrix:
    (row_count, column_count), lane_count = matrix.shape, VECTOR_BYTES // matrix.itemsize
    if is_tiled:
        return PackedMatrix(TILED_DENSE, _pack_blocks(matrix, 4, 1))
    if row_count < 2 * lane_count <= column_count:
        return PackedMatrix(WIDE, _pack_blocks(matrix, 4, lane_count))
    return PackedMatrix(TALL, _pack_blocks(matrix, 4 * lane_count, 1))


def pack_sparse(
    rows: Int64Array,
    columns: Int64Array,
    values: FloatArray,
    shape: tuple[int, int],
    is_tiled: bool = False,
) -> PackedMatrix:
    """Pack a matrix in coordinate format, whose entries must be sorted by row."""
    (row_count, column_count), lane_count = shape, VECTOR_BYTES // values.itemsize
    if is_tiled:
        return PackedMatrix(TILED_SPARSE, *_pack_ellpack(rows, columns, values, row_count, 4))
    entry_offsets = (columns - rows) % column_count
    is_offset_used = np.bincount(entry_offsets) > 0
    offsets = np.flatnonzero(is_offset_used)
    if row_count <= column_count and 0 < len(offsets) * row_count <= 3 * len(values):
        diagonals = np.zeros((row_count, len(offsets)), values.dtype)
        diagonals[rows, is_offset_used.cumsum()[entry_offsets] - 1] = values
        indices = np.append(len(offsets), offsets).astype(np.uint32)
        return PackedMatrix(DIAGONAL, _pack_blocks(diagonals, 4 * lane_count, 1), indices)
    return PackedMatrix(SPARSE, *_pack_ellpack(rows, columns, values, row_count, lane_count))


def _pack_blocks(matrix: FloatArray, block_height: int, block_width: int) -> FloatArray:
    """Return `matrix` as zero-padded blocks, in row-major order."""
    height, width = matrix.shape
    padded = np.zeros((height + -height % block_height, width + -width % block_width), matrix.dtype)
    padded[:height, :width] = matrix
    blocks = padded.reshape(len(padded) // block_height, block_height, -1, block_width)
    return copy_aligned(blocks.swapaxes(1, 2))


def _pack_ellpack(
    rows: Int64Array, columns: Int64Array, values: FloatArray, row_count: int, slice_height: int
) -> tuple[FloatArray, NDArray[np.uint32]]:
    """Pack as sliced ELLPACK: rows sorted by length, and each slice padded to its longest row.

    The index array holds each slice's width and column indices, followed by each row's rank.
    """
    lengths = np.bincount(rows, minlength=row_count + -row_count % slice_height)
    order = np.argsort(-lengths, kind="stable")
    slice_widths = lengths[order[::slice_height]]
    value_starts = np.append(0, slice_widths.cumsum()) * slice_height
    index_starts, ranks = value_starts + np.arange(len(value_starts)), np.argsort(order)
    slice_indices, lanes = np.divmod(ranks[rows], slice_height)
    offsets = (np.arange(len(rows)) - (lengths.cumsum() - lengths)[rows]) * slice_height + lanes
    packed_values = np.zeros(value_starts[-1], values.dtype)
    packed_values[value_starts[slice_indices] + offsets] = values
    indices = np.zeros(index_starts[-1], np.uint32)
    indices[index_starts[:-1]] = slice_widths
    indices[index_starts[slice_indices] + 1 + offsets] = columns
    return copy_aligned(packed_values), np.append(indices, ranks.astype(np.uint32))


@inner_kernel
def _load_four_vectors(source: Pointer[float], start: int, stride: int) -> FourVectors:
    lane_count = get_lane_count(source)
    return (
        load_vector(source, start * stride),
        load_vector(source, (start + lane_count) * stride),
        load_vector(source, (start + 2 * lane_count) * stride),
        load_vector(source, (start + 3 * lane_count) * stride),
    )


@inner_kernel
def _gather_four_vectors(source: Pointer[float], indices: Pointer[int], start: int) -> FourVectors:
    lane_count = get_lane_count(source)
    return (
        load_vector(source, indices[start] * lane_count),
        load_vector(source, indices[start + 1] * lane_count),
        load_vector(source, indices[start + 2] * lane_count),
        load_vector(source, indices[start + 3] * lane_count),
    )


@inner_kernel
def _store_four_vectors(target: Pointer[float], start: int, stop: int, sums: FourVectors) -> None:
    lane_count = get_lane_count(target)
    store_vector(target, start, sums[0])
    if start + lane_count < stop:
        store_vector(target, start + lane_count, sums[1])
    if start + 2 * lane_count < stop:
        store_vector(target, start + 2 * lane_count, sums[2])
    if start + 3 * lane_count < stop:
        store_vector(target, start + 3 * lane_count, sums[3])


@inner_kernel
def _accumulate_vector_weights(
    weights: Pointer[float], start: int, x: FourVectors, sums: FourVectors
) -> FourVectors:
    """Return `sums[i] + w[i] * x[i]`, where `w` is four consecutive vectors of `weights`."""
    lane_count = get_lane_count(weights)
    return (
        fma(load_vector(weights, start), x[0], sums[0]),
        fma(load_vector(weights, start + lane_count), x[1], sums[1]),
        fma(load_vector(weights, start + 2 * lane_count), x[2], sums[2]),
        fma(load_vector(weights, start + 3 * lane_count), x[3], sums[3]),
    )


@inner_kernel
def _accumulate_scalar_weights(
    weights: Pointer[float], start: int, x: FourVectors, sums: FourVectors
) -> FourVectors:
    """Return `sums[i] + weights[start + i] * x[i]`."""
    return (
        fma(load_splat(weights, start), x[0], sums[0]),
        fma(load_splat(weights, start + 1), x[1], sums[1]),
        fma(load_splat(weights, start + 2), x[2], sums[2]),
        fma(load_splat(weights, start + 3), x[3], sums[3]),
    )


@inner_kernel
def multiply_packed(
    layout: int,
    y: Pointer[float],
    row_count: int,
    x: Pointer[float],
    column_count: int,
    addend: Pointer[float],
    addend_stride: int,
    weights: Pointer[float],
    indices: Pointer[int],
    scratch: Pointer[float],
) -> None:
    """Compute `y = W x + addend`. An `addend_stride` of 0 broadcasts a uniform addend."""
    lane_count, zero = get_lane_count(y), create_zero_vector(y)
    weight_offset = index_offset = 0
    if layout == TALL:
        for row in range(0, row_count, 4 * lane_count):
            sums = _load_four_vectors(addend, row, addend_stride)
            for column in range(column_count):
                v = load_splat(x, column)
                sums = _accumulate_vector_weights(weights, weight_offset, (v, v, v, v), sums)
                weight_offset += 4 * lane_count
            _store_four_vectors(y, row, row_count, sums)
    elif layout == WIDE:
        tail_start = column_count - column_count % lane_count
        store_vector(scratch, 0, zero)  # the memory after x may hold NaN, and 0 * NaN is NaN
        for column in range(tail_start, column_count):
            scratch[column - tail_start] = x[column]
        for row in range(0, row_count, 4):
            sums = (zero, zero, zero, zero)
            for column in range(0, column_count, lane_count):
                v = load_vector(x, column) if column < tail_start else load_vector(scratch, 0)
                sums = _accumulate_vector_weights(weights, weight_offset, (v, v, v, v), sums)
                weight_offset += 4 * lane_count
            totals = sum_lanes(sums[0]), sum_lanes(sums[1]), sum_lanes(sums[2]), sum_lanes(sums[3])
            for k in range(4):
                y[row + k] = totals[k] + addend[(row + k) * addend_stride]
    elif layout == DIAGONAL:
        for start in (0, column_count):  # with two copies of x, a wrapped diagonal is contiguous
            for column in range(0, column_count, lane_count):
                store_vector(scratch, start + column, load_vector(x, column))
        for row in range(0, row_count, 4 * lane_count):
            sums = _load_four_vectors(addend, row, addend_stride)
            for k in range(indices[0]):
                operands = _load_four_vectors(scratch, row + indices[k + 1], 1)
                sums = _accumulate_vector_weights(weights, weight_offset, operands, sums)
                weight_offset += 4 * lane_count
            _store_four_vectors(y, row, row_count, sums)
    elif layout == SPARSE:
        for row in range(0, row_count, lane_count):
            v, slice_width = zero, indices[index_offset]
            for k in range(slice_width):
                v = fma(
                    load_vector(weights, weight_offset + k * lane_count),
                    gather_vector(x, indices, index_offset + 1 + k * lane_count),
                    v,
                )
            weight_offset += slice_width * lane_count
            index_offset += 1 + slice_width * lane_count
            store_vector(scratch, row, v)
        for row in range(0, row_count, lane_count):
            v = gather_vector(scratch, indices, index_offset + row)
            store_vector(y, row, add_vectors(v, load_vector(addend, row * addend_stride)))
    elif layout == TILED_DENSE:
        for start in range(0, row_count * lane_count, 4 * lane_count):
            sums = _load_four_vectors(addend, start, addend_stride)
            for column in range(column_count):
                v = load_vector(x, column * lane_count)
                sums = _accumulate_scalar_weights(weights, weight_offset, (v, v, v, v), sums)
                weight_offset += 4
            _store_four_vectors(y, start, row_count * lane_count, sums)
    else:  # TILED_SPARSE
        for row in range(0, row_count, 4):
            sums, slice_width = (zero, zero, zero, zero), indices[index_offset]
            for k in range(slice_width):
                operands = _gather_four_vectors(x, indices, index_offset + 1 + 4 * k)
                sums = _accumulate_scalar_weights(weights, weight_offset + 4 * k, operands, sums)
            weight_offset += 4 * slice_width
            index_offset += 1 + 4 * slice_width
            _store_four_vectors(scratch, row * lane_count, row_count * lane_count, sums)
        for row in range(row_count):
            v = load_vector(scratch, indices[index_offset + row] * lane_count)
            v = add_vectors(v, load_vector(addend, row * lane_count * addend_stride))
            store_vector(y, row * lane_count, v)


@inner_kernel
def add_dense_outer_product(
    target: Pointer[float],
    row_size: int,
    left: Pointer[float],
    right: Pointer[float],
    row_count: int,
    tile_size: int,
) -> None:
    """Add `left[i] * right[j]` to `target[i, j]`. `row_size` must be a multiple of the lane count."""
    for row in range(row_count):
        factor = load_splat(left, row) if tile_size == 1 else load_vector(left, row * tile_size)
        for column in range(0, row_size, get_lane_count(target)):
            offset = row * row_size + column
            total = fma(factor, load_vector(right, column), load_vector(target, offset))
            store_vector(target, offset, total)


@inner_kernel
def add_sparse_outer_product(
    target: Pointer[float],
    entry_count: int,
    left: Pointer[float],
    right: Pointer[float],
    indices: Pointer[int],
    tile_size: int,
) -> None:
    """Add `left[indices[k]] * right[indices[entry_count + k]]` to `target[k]`, in whole vectors."""
    if tile_size == 1:
        for k in range(0, entry_count, get_lane_count(target)):
            a, b = gather_vector(left, indices, k), gather_vector(right, indices, entry_count + k)
            store_vector(target, k, fma(a, b, load_vector(target, k)))
    else:
        for k in range(entry_count):
            a = load_vector(left, indices[k] * tile_size)
            b = load_vector(right, indices[entry_count + k] * tile_size)
            store_vector(target, k * tile_size, fma(a, b, load_vector(target, k * tile_size)))
