"""Kernels that update a Gram matrix or a QR factor at near the peak rate of AVX2 or AVX-512.

The rows are stored with shape `(panel, row, WIDTH)`: zero-padded panels of `WIDTH` columns.
"""

import math

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Context

from resdag._kernels import simd
from resdag._kernels.availability import is_jit_enabled
from resdag._kernels.jit import (
    Float64Array,
    FloatArray,
    Int64Array,
    IntrinsicDefinition,
    inner_kernel,
    intrinsic,
    kernel,
)
from resdag._kernels.simd import (
    Pointer,
    add_vectors,
    broadcast_scalar,
    fma,
    get_data_pointer,
    load_vector,
    offset_pointer,
    store_vector,
)

_CPU_FEATURES = binding.get_host_cpu_features()
IS_SUPPORTED = is_jit_enabled() and bool(_CPU_FEATURES.get("avx2") and _CPU_FEATURES.get("fma"))
# A tile of LANES x WIDTH accumulators fills three quarters of the vector registers.
LANES = 8 if _CPU_FEATURES.get("avx512f") else 4
WIDTH = 3 * LANES


@inner_kernel
def _copy_row(
    target: Pointer[float], matrix: tuple[Pointer[float], int], row: int, start: int, width: int
) -> None:
    """Set `target[i] = matrix[row, start + i]` for each `i < width` whose column exists."""
    pointer, column_count = matrix
    for i in range(max(0, -start), min(width, column_count - start)):
        target[i] = pointer[row * column_count + start + i]


@kernel
def pack_columns(
    features: FloatArray,
    targets: Float64Array,
    panels: Float64Array,
    centred: bool,
    start: int,
    stop: int,
) -> Float64Array:
    """Copy columns `start:stop` of `[features, targets]` into `panels`.

    Returns two rows: the subtracted means (0 unless `centred`) and the sums of squares.
    """
    (row_count, feature_count), width = features.shape, stop - start
    x = get_data_pointer(features), feature_count
    y = get_data_pointer(targets), targets.shape[1]
    workspace = np.zeros((3, width + 8))
    row_buffer = get_data_pointer(workspace[0])
    means, square_sums = get_data_pointer(workspace[1]), get_data_pointer(workspace[2])
    for row in range(row_count * centred):
        _copy_row(row_buffer, x, row, start, width)
        _copy_row(row_buffer, y, row, start - feature_count, width)
        for i in range(0, width, 8):
            store_vector(means, i, add_vectors(load_vector(means, i), load_vector(row_buffer, i)))
    for i in range(width):
        means[i] /= row_count
    minus_one = broadcast_scalar(row_buffer, -1.0)
    for row in range(row_count):
        _copy_row(row_buffer, x, row, start, width)
        _copy_row(row_buffer, y, row, start - feature_count, width)
        for i in range(0, width, 8):
            values = fma(minus_one, load_vector(means, i), load_vector(row_buffer, i))
            store_vector(row_buffer, i, values)
            store_vector(square_sums, i, fma(values, values, load_vector(square_sums, i)))
        for column in range(0, width, WIDTH):
            row_offset = (start + column) * panels.shape[1] + row * WIDTH
            target = offset_pointer(get_data_pointer(panels), row_offset)
            for i in range(0, WIDTH, 8):
                offset = min(i, WIDTH - 8)
                store_vector(target, offset, load_vector(row_buffer, column + offset))
    return workspace[1:, :width]


@intrinsic
def _accumulate_tile(
    _: Context,
    c: types.CPointer,
    c_stride: types.Integer,
    a: types.CPointer,
    i_stride: types.Integer,
    k_stride: types.Integer,
    b: types.CPointer,
    depth: types.Integer,
) -> IntrinsicDefinition:
    """`c[i * c_stride + j] += a[i * i_stride + k * k_stride] * b[k * WIDTH + j]` for `k < depth`."""
    llvm_type = ir.VectorType(ir.DoubleType(), LANES)

    def emit_tile(builder: ir.IRBuilder, *arguments: ir.Value) -> None:
        c, c_stride, a, i_stride, k_stride, b, depth = arguments
        index_type, columns = depth.type, range(0, WIDTH, LANES)
        accumulators = {
            (i, j): cgutils.alloca_once(builder, llvm_type) for i in range(LANES) for j in columns
        }
        for accumulator in accumulators.values():
            builder.store(llvm_type(None), accumulator)
        with cgutils.for_range(builder, depth) as loop:
            a_column = builder.gep(a, [builder.mul(loop.index, k_stride)])
            b_row = builder.gep(b, [builder.mul(loop.index, index_type(WIDTH))])
            b_values = {
                j: simd.emit_load(builder, llvm_type, b_row, index_type(j)) for j in columns
            }
            for i in range(LANES):
                offset = builder.mul(i_stride, index_type(i))
                a_value = simd.emit_splat(builder, llvm_type, a_column, offset)
                for j in columns:
                    operands = a_value, b_values[j], builder.load(accumulators[i, j])
                    total = simd.emit_vector_intrinsic(builder, "fmuladd", *operands)
                    builder.store(total, accumulators[i, j])
        for (i, j), accumulator in accumulators.items():
            offset = builder.add(builder.mul(c_stride, index_type(i)), index_type(j))
            c_value = simd.emit_load(builder, llvm_type, c, offset)
            simd.emit_store(builder, c, offset, builder.fadd(c_value, builder.load(accumulator)))

    signature = types.void(c, types.int64, a, types.int64, types.int64, b, types.int64)
    return simd.define_intrinsic(signature, emit_tile)


@inner_kernel
def _add_transposed_product(
    block: Pointer[float], stride: int, a: Pointer[float], b: Pointer[float], row_count: int
) -> None:
    """Compute `block += a.T @ b` over the first `row_count` rows of the panels `a` and `b`."""
    # The bound equals WIDTH. Given a constant, LLVM unrolls the loop and spills registers.
    for i in range(0, min(WIDTH, row_count * WIDTH), LANES):
        tile = offset_pointer(block, i * stride)
        _accumulate_tile(tile, stride, offset_pointer(a, i), 1, WIDTH, b, row_count)


@inner_kernel
def _add_product(
    panel: Pointer[float], a: Pointer[float], b: Pointer[float], depth: int, row_count: int
) -> None:
    """Compute `panel[:row_count] += a[:row_count, :depth] @ b`."""
    for offset in range(0, row_count * WIDTH, LANES * WIDTH):
        tile = offset_pointer(panel, offset)
        _accumulate_tile(tile, WIDTH, offset_pointer(a, offset), WIDTH, 1, b, depth)


@kernel
def update_gram(gram: Float64Array, panels: Float64Array, start: int, stop: int) -> None:
    """Update the columns of the upper triangle of `gram` that belong to `panels[start:stop]`."""
    row_count, stride = panels.shape[1], len(gram)
    for i in range(stop):
        for j in range(max(i, start), stop):
            block = offset_pointer(get_data_pointer(gram), (i * stride + j) * WIDTH)
            left, right = get_data_pointer(panels[i]), get_data_pointer(panels[j])
            _add_transposed_product(block, stride, left, right, row_count)


@inner_kernel
def _factorize_panel(
    block: Pointer[float],
    stride: int,
    panel: Pointer[float],
    row_count: int,
    reflectors: Pointer[float],
    scratch: Pointer[float],
) -> None:
    """Compute the Householder QR of a diagonal `block` stacked on its `panel`, in place.

    Reflector `k` is `I + scale u u.T`, where `u` is `head` stacked on column `k` of the panel.
    `reflectors` receives the inner products of the columns, then the heads, then the scales.
    """
    for k in range(WIDTH):
        for i in range(LANES * WIDTH):
            scratch[i] = 0.0
        _accumulate_tile(scratch, WIDTH, offset_pointer(panel, k), 0, WIDTH, panel, row_count)
        row, squared_norm = offset_pointer(block, k * stride), scratch[k]
        head = row[k] + math.copysign(math.sqrt(row[k] ** 2 + squared_norm), row[k])
        scale = -2 / (head**2 + squared_norm) if squared_norm > 1e-290 else 0.0
        reflectors[WIDTH**2 + k], reflectors[WIDTH**2 + WIDTH + k] = head, scale
        for j in range(WIDTH):
            reflectors[k * WIDTH + j] = scratch[j]
            scratch[j] = scale * (head * row[j] + scratch[j]) if j > k else 0.0
            row[j] += head * scratch[j]
        row[k] -= head if scale else 0.0
        _add_product(panel, offset_pointer(panel, k), scratch, 1, row_count)


@inner_kernel
def _apply_reflectors(
    block: Pointer[float],
    stride: int,
    panel: Pointer[float],
    row_count: int,
    factorized_panel: Pointer[float],
    reflectors: Pointer[float],
    scratch: Pointer[float],
) -> None:
    """Apply the reflectors of `factorized_panel` to `block` stacked on `panel`."""
    for i in range(WIDTH**2):
        scratch[i] = 0.0
    _add_transposed_product(scratch, WIDTH, factorized_panel, panel, row_count)
    for k in range(WIDTH):
        row = offset_pointer(block, k * stride)
        head, scale = reflectors[WIDTH**2 + k], reflectors[WIDTH**2 + WIDTH + k]
        for j in range(WIDTH):
            inner_product = head * row[j] + scratch[k * WIDTH + j]
            for i in range(k):
                inner_product += reflectors[k * WIDTH + i] * scratch[i * WIDTH + j]
            scratch[k * WIDTH + j] = scale * inner_product
            row[j] += head * scale * inner_product
    _add_product(panel, factorized_panel, scratch, WIDTH, row_count)


@kernel
def update_factor(
    factor: Float64Array,
    panels: Float64Array,
    row_counts: Int64Array,
    panel_reflectors: Float64Array,
    factorized_group: tuple[int, int],
    group: tuple[int, int],
) -> None:
    """Apply the reflectors of `factorized_group` to `group`, and factorize `group` if it is next.

    A group is a `(start, stop)` range of panels. Only the first `row_counts[i]` rows of panel `i`
    are nonzero.
    """
    stride, is_next = len(factor), group[0] == factorized_group[1]
    workspace = np.empty(WIDTH**2)
    scratch = get_data_pointer(workspace)
    for j in range(*group):
        for i in range(factorized_group[0], j + 1 if is_next else factorized_group[1]):
            block = offset_pointer(get_data_pointer(factor), (i * stride + j) * WIDTH)
            panel, reflectors = get_data_pointer(panels[j]), get_data_pointer(panel_reflectors[i])
            if i < j:
                source = get_data_pointer(panels[i])
                _apply_reflectors(block, stride, panel, row_counts[i], source, reflectors, scratch)
            else:
                _factorize_panel(block, stride, panel, row_counts[i], reflectors, scratch)
    workspace[0] = 0  # keeps `scratch` valid: Numba frees an array after its last use
