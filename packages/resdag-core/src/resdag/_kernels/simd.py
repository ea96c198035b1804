"""A 64-byte vector type and raw pointers for Numba.

LLVM maps a vector to one AVX-512 register, two of AVX2 or four of NEON. Explicit vectors compile
several times faster than auto-vectorised loops, and never fall back to scalar code.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import models, register_model

from resdag._kernels.jit import IntrinsicDefinition, intrinsic

VECTOR_BYTES = 64
INT32 = ir.IntType(32)


class Pointer[T](Protocol):
    """A raw pointer inside a kernel. It has no bounds checks and does not keep its array alive."""

    def __getitem__(self, index: int, /) -> T: ...

    def __setitem__(self, index: int, value: T, /) -> None: ...


class Vector(Protocol):
    """A value of `VectorType` inside a kernel. Only this module's intrinsics operate on it."""


class VectorType(types.Type):  # type: ignore[misc]
    """The Numba type of `VECTOR_BYTES` bytes of float32 or float64 lanes."""

    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        self.lane_count = 8 * VECTOR_BYTES // dtype.bitwidth
        scalar_type = ir.DoubleType() if dtype.bitwidth == 64 else ir.FloatType()
        self.llvm_type = ir.VectorType(scalar_type, self.lane_count)
        super().__init__(f"Vector({dtype})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: DataModelManager, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, vector_type.llvm_type)


def emit_call(
    builder: ir.IRBuilder, name: str, return_type: ir.Type, *arguments: ir.Value
) -> ir.Value:
    """Emit a call to an LLVM intrinsic or a libm function."""
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_vector_intrinsic(builder: ir.IRBuilder, name: str, *vectors: ir.Value) -> ir.Value:
    llvm_type = vectors[0].type
    bit_width = 64 if isinstance(llvm_type.element, ir.DoubleType) else 32
    return emit_call(builder, f"llvm.{name}.v{llvm_type.count}f{bit_width}", llvm_type, *vectors)


def emit_vector(
    builder: ir.IRBuilder, llvm_type: ir.VectorType, emit_lane: Callable[[int], ir.Value]
) -> ir.Value:
    """Emit the vector whose lane `i` is `emit_lane(i)`."""
    vector = llvm_type(ir.Undefined)
    for lane in range(llvm_type.count):
        vector = builder.insert_element(vector, emit_lane(lane), INT32(lane))
    return vector


def emit_load(
    builder: ir.IRBuilder, llvm_type: ir.VectorType, pointer: ir.Value, index: ir.Value
) -> ir.Value:
    address = builder.bitcast(builder.gep(pointer, [index]), llvm_type.as_pointer())
    return builder.load(address, align=1)


def emit_splat(
    builder: ir.IRBuilder, llvm_type: ir.VectorType, pointer: ir.Value, index: ir.Value
) -> ir.Value:
    value = builder.load(builder.gep(pointer, [index]))
    return emit_vector(builder, llvm_type, lambda _: value)


def emit_store(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, vector: ir.Value) -> None:
    address = builder.bitcast(builder.gep(pointer, [index]), vector.type.as_pointer())
    builder.store(vector, address, align=1)


def define_intrinsic(
    signature: Signature, emit: Callable[..., ir.Value | None]
) -> IntrinsicDefinition:
    """Adapt `emit(builder, *arguments)` to Numba's emitter interface."""
    return signature, lambda _context, builder, _signature, arguments: emit(builder, *arguments)


@intrinsic
def cast_to_pointer(
    _: Context, address: types.Integer, prototype: types.CPointer
) -> IntrinsicDefinition:
    """Cast `address` to the pointer type of `prototype`."""
    signature = prototype(types.int64, prototype)
    return define_intrinsic(signature, lambda builder, a, p: builder.inttoptr(a, p.type))


@intrinsic
def cast_to_index_pointer(_: Context, address: types.Integer) -> IntrinsicDefinition:
    """Cast `address` to a pointer to uint32."""
    signature = types.CPointer(types.uint32)(types.int64)
    return define_intrinsic(signature, lambda builder, a: builder.inttoptr(a, INT32.as_pointer()))


@intrinsic
def get_data_pointer(_: Context, array: types.Array) -> IntrinsicDefinition:
    def emit_data_pointer(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        return context.make_array(array)(context, builder, arguments[0]).data

    return types.CPointer(array.dtype)(array), emit_data_pointer


@intrinsic
def offset_pointer(
    _: Context, pointer: types.CPointer, element_count: types.Integer
) -> IntrinsicDefinition:
    signature = pointer(pointer, types.int64)
    return define_intrinsic(signature, lambda builder, p, n: builder.gep(p, [n]))


@intrinsic
def store_release(_: Context, pointer: types.CPointer, value: types.Integer) -> IntrinsicDefinition:
    """Store an int64. A thread that reads it with `load_acquire` also sees all earlier stores."""
    return define_intrinsic(
        types.void(pointer, types.int64),
        lambda builder, p, x: builder.store_atomic(x, p, "release", 8),
    )


@intrinsic
def load_acquire(_: Context, pointer: types.CPointer) -> IntrinsicDefinition:
    signature = types.int64(pointer)
    return define_intrinsic(signature, lambda builder, p: builder.load_atomic(p, "acquire", 8))


@intrinsic
def get_lane_count(_: Context, pointer: types.CPointer) -> IntrinsicDefinition:
    lane_count = ir.IntType(64)(VectorType(pointer.dtype).lane_count)
    return define_intrinsic(types.int64(pointer), lambda *_: lane_count)


@intrinsic
def create_zero_vector(_: Context, pointer: types.CPointer) -> IntrinsicDefinition:
    vector_type = VectorType(pointer.dtype)
    return define_intrinsic(vector_type(pointer), lambda *_: vector_type.llvm_type(None))


@intrinsic
def load_vector(_: Context, pointer: types.CPointer, index: types.Integer) -> IntrinsicDefinition:
    vector_type = VectorType(pointer.dtype)
    return define_intrinsic(
        vector_type(pointer, types.int64),
        lambda builder, p, i: emit_load(builder, vector_type.llvm_type, p, i),
    )


@intrinsic
def store_vector(
    _: Context, pointer: types.CPointer, index: types.Integer, vector: VectorType
) -> IntrinsicDefinition:
    return define_intrinsic(types.void(pointer, types.int64, vector), emit_store)


@intrinsic
def load_splat(_: Context, pointer: types.CPointer, index: types.Integer) -> IntrinsicDefinition:
    """Return a vector with `pointer[index]` in every lane."""
    vector_type = VectorType(pointer.dtype)
    return define_intrinsic(
        vector_type(pointer, types.int64),
        lambda builder, p, i: emit_splat(builder, vector_type.llvm_type, p, i),
    )


@intrinsic
def broadcast_scalar(
    _: Context, pointer: types.CPointer, value: types.Float
) -> IntrinsicDefinition:
    """Return a vector of the element type of `pointer`, with `value` in every lane."""
    vector_type = VectorType(pointer.dtype)
    return define_intrinsic(
        vector_type(pointer, pointer.dtype),
        lambda builder, _, x: emit_vector(builder, vector_type.llvm_type, lambda _: x),
    )


@intrinsic
def gather_vector(
    _: Context, pointer: types.CPointer, indices: types.CPointer, start: types.Integer
) -> IntrinsicDefinition:
    """Load `pointer[indices[start + lane]]`. Scalar loads are faster than a gather instruction."""
    vector_type = VectorType(pointer.dtype)

    def emit_gather(
        builder: ir.IRBuilder, base: ir.Value, indices: ir.Value, start: ir.Value
    ) -> ir.Value:
        def emit_lane(lane: int) -> ir.Value:
            pair = index_pairs[lane // 2]
            if lane % 2:
                index = builder.lshr(pair, pair.type(32))
            else:
                index = builder.and_(pair, pair.type(2**32 - 1))
            return builder.load(builder.gep(base, [index]))

        # Loads are the bottleneck, so each 64-bit load reads two indices.
        pair_pointer = builder.bitcast(builder.gep(indices, [start]), start.type.as_pointer())
        index_pairs = [
            builder.load(builder.gep(pair_pointer, [INT32(i)]), align=4)
            for i in range(vector_type.lane_count // 2)
        ]
        return emit_vector(builder, vector_type.llvm_type, emit_lane)

    return define_intrinsic(vector_type(pointer, indices, types.int64), emit_gather)


@intrinsic
def add_vectors(_: Context, a: VectorType, b: VectorType) -> IntrinsicDefinition:
    return define_intrinsic(a(a, b), lambda builder, *operands: builder.fadd(*operands))


@intrinsic
def fma(_: Context, a: VectorType, b: VectorType, c: VectorType) -> IntrinsicDefinition:
    """Return `a * b + c`."""
    return define_intrinsic(
        a(a, b, c), lambda builder, *operands: emit_vector_intrinsic(builder, "fmuladd", *operands)
    )


@intrinsic
def sum_lanes(_: Context, vector: VectorType) -> IntrinsicDefinition:
    def emit_sum(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        while (half := value.type.count // 2) > 0:
            masks = (ir.VectorType(INT32, half)(list(range(i, i + half))) for i in (0, half))
            value = builder.fadd(*(builder.shuffle_vector(value, value, mask) for mask in masks))
        return builder.extract_element(value, INT32(0))

    return define_intrinsic(vector.dtype(vector), emit_sum)
