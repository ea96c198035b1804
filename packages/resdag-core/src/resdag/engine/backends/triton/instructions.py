"""A step's instructions in Triton.

Functions come from libdevice, because Triton's own `%`, `/`, `exp` and `sqrt` are approximations.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"
# Triton reads annotations as part of its own language.

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def _evaluate(name: tl.constexpr, a, b, c):
    if name == "copy":
        y = a
    elif name == "add":
        y = a + b
    elif name == "sub":
        y = a - b
    elif name == "mul":
        y = a * b
    elif name == "div":
        y = libdevice.div_rn(a, b)
    elif name == "pow":
        y = libdevice.pow(a, b)
    elif name == "fmod":
        y = libdevice.fmod(a, b)
    elif name == "lerp":
        y = a + c * (b - a)
    elif name == "where":
        y = tl.where(a != 0, b, c)
    elif name == "maximum":
        y = tl.where((a < b) | (b != b), b, a)
    elif name == "minimum":
        y = tl.where((a > b) | (b != b), b, a)
    elif name == "tanh":
        y = libdevice.tanh(a)
    elif name == "sigmoid":
        y = libdevice.rcp_rn(1 + libdevice.exp(-a))
    elif name == "abs":
        y = tl.abs(a)
    elif name == "sqrt":
        y = libdevice.sqrt_rn(a)
    elif name == "floor":
        y = tl.floor(a)
    elif name == "exp":
        y = libdevice.exp(a)
    elif name == "expm1":
        y = libdevice.expm1(a)
    elif name == "log":
        y = libdevice.log(a)
    elif name == "log1p":
        y = libdevice.log1p(a)
    elif name == "sin":
        y = libdevice.sin(a)
    elif name == "cos":
        y = libdevice.cos(a)
    elif name == "atan2":
        y = libdevice.atan2(a, b)
    elif name == "erf":
        y = libdevice.erf(a)
    elif name == "lt":
        y = a < b
    elif name == "le":
        y = a <= b
    elif name == "gt":
        y = a > b
    elif name == "ge":
        y = a >= b
    elif name == "eq":
        y = a == b
    else:
        tl.static_assert(name == "ne")
        y = a != b
    return y.to(a.dtype)


@triton.jit
def apply_function(
    name: tl.constexpr,
    target,
    size: tl.constexpr,
    block: tl.constexpr,
    a,
    a_stride: tl.constexpr,
    b,
    b_stride: tl.constexpr,
    c,
    c_stride: tl.constexpr,
):
    for start in range(0, size, block):
        i = start + tl.arange(0, block)
        x = tl.load(a + i * a_stride, i < size, 1)
        y = tl.load(b + i * b_stride, i < size, 1)
        z = tl.load(c + i * c_stride, i < size, 1)
        tl.store(target + i, _evaluate(name, x, y, z), i < size)


@triton.jit
def gather(target, size: tl.constexpr, block: tl.constexpr, slots, indices):
    for start in range(0, size, block):
        i = start + tl.arange(0, block)
        tl.store(target + i, tl.load(slots + tl.load(indices + i, i < size, 0)), i < size)


@triton.jit
def multiply(
    target,
    source,
    addend,
    addend_stride: tl.constexpr,
    weights,
    indices,
    height: tl.constexpr,
    block: tl.constexpr,
    depth: tl.constexpr,
    depth_block: tl.constexpr,
    is_sparse: tl.constexpr,
    has_overflow: tl.constexpr,
):
    """`weights` is `(depth, height)`: the transposed matrix, or the first nonzeros of each row.

    If sparse, further nonzeros follow row by row. `indices` holds where each row's further nonzeros
    start (`height + 1` entries), and then the column of each weight, or -1 for padding.
    """
    columns = indices + height + 1
    for start in range(0, height, block):
        row = start + tl.arange(0, block)
        total = tl.load(addend + row * addend_stride, row < height, 0)
        for first in range(0, depth, depth_block):
            k = first + tl.arange(0, depth_block)[:, None]
            position, mask = k * height + row[None, :], (k < depth) & (row[None, :] < height)
            if is_sparse:
                total += _sum_sparse_products(source, weights, columns, position, mask)
            else:
                x = tl.load(source + k, k < depth, 0)
                total += tl.sum(tl.load(weights + position, mask, 0) * x, 0)
        if has_overflow:
            begin = tl.load(indices + row, row < height, 0)
            end = tl.load(indices + row + 1, row < height, 0)
            length, rank = tl.max(end - begin, 0), 0
            while rank < length:
                entry = begin[None, :] + rank + tl.arange(0, depth_block)[:, None]
                is_present = entry < end[None, :]
                total += _sum_sparse_products(
                    source, weights, columns, depth * height + entry, is_present
                )
                rank += depth_block
        tl.store(target + row, total, row < height)


@triton.jit
def _sum_sparse_products(source, weights, columns, position, mask):
    column = tl.load(columns + position, mask, -1)
    return tl.sum(
        tl.load(weights + position, mask, 0) * tl.load(source + column, column >= 0, 0), 0
    )
