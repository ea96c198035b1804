"""The functions of `Map` instructions, as vector loops."""

import math
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Context

from resdag._kernels import simd
from resdag._kernels.jit import IntrinsicDefinition, intrinsic

type Operand = VectorValue | float
type MapFunction = Callable[..., VectorValue]  # takes three operands and ignores the unused ones


class VectorValue:
    """An LLVM vector whose operators and methods emit instructions."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.is_double = isinstance(value.type.element, ir.DoubleType)

    def _convert_operand(self, operand: Operand) -> ir.Value:
        if isinstance(operand, VectorValue):
            return operand.value
        return self.value.type([float(operand)] * self.value.type.count)

    def _wrap_value(self, value: ir.Value) -> "VectorValue":
        return VectorValue(self.builder, value)

    def emit_instruction(self, name: str, *others: Operand) -> "VectorValue":
        operands = map(self._convert_operand, others)
        return self._wrap_value(getattr(self.builder, name)(self.value, *operands))

    def call_intrinsic(self, name: str, *others: Operand) -> "VectorValue":
        operands = self.value, *map(self._convert_operand, others)
        return self._wrap_value(simd.emit_vector_intrinsic(self.builder, name, *operands))

    def call_libm(self, name: str, *others: "VectorValue") -> "VectorValue":
        builder, llvm_type = self.builder, self.value.type
        symbol = name if self.is_double else f"{name}f"

        def emit_lane(lane: int) -> ir.Value:
            scalars = [builder.extract_element(x.value, simd.INT32(lane)) for x in (self, *others)]
            return simd.emit_call(builder, symbol, llvm_type.element, *scalars)

        return self._wrap_value(simd.emit_vector(builder, llvm_type, emit_lane))

    def select_if(
        self, operator: str, other: Operand, if_true: Operand, if_false: Operand
    ) -> "VectorValue":
        """Return `if_true` in the lanes where `self <operator> other`, and `if_false` elsewhere."""
        compare = self.builder.fcmp_unordered if operator == "!=" else self.builder.fcmp_ordered
        mask = compare(operator, self.value, self._convert_operand(other))
        choices = map(self._convert_operand, (if_true, if_false))
        return self._wrap_value(self.builder.select(mask, *choices))

    def create_constant(self, value: float) -> "VectorValue":
        return self._wrap_value(self._convert_operand(value))

    def fma(self, factor: Operand, addend: Operand) -> "VectorValue":
        return self.call_intrinsic("fmuladd", factor, addend)

    def shift_bits_left(self, bit_count: int) -> "VectorValue":
        llvm_type = self.value.type
        integer_type = ir.VectorType(ir.IntType(64 if self.is_double else 32), llvm_type.count)
        bits = self.builder.bitcast(self.value, integer_type)
        shifted = self.builder.shl(bits, integer_type([bit_count] * llvm_type.count))
        return self._wrap_value(self.builder.bitcast(shifted, llvm_type))

    def __add__(self, other: Operand) -> "VectorValue":
        return self.emit_instruction("fadd", other)

    def __sub__(self, other: Operand) -> "VectorValue":
        return self.emit_instruction("fsub", other)

    def __mul__(self, other: Operand) -> "VectorValue":
        return self.emit_instruction("fmul", other)

    def __truediv__(self, other: Operand) -> "VectorValue":
        return self.emit_instruction("fdiv", other)


def _emit_saturating_exp(x: VectorValue, c: float = 0) -> VectorValue:
    """Emit a branchless `exp(x) - c` as `2**k expm1(r) + (2**k - c)`, where `x = k ln 2 + r`."""
    mantissa_bits, bias, limit, degree = (52, 1023, 700, 13) if x.is_double else (23, 127, 85, 7)
    x = x.select_if(">", limit, limit, x)  # both clamps propagate NaN
    x = x.select_if("<", -limit, -limit, x)
    # Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
    rounding_constant = 1.5 * 2**mantissa_bits + bias
    rounded = x.fma(1 / math.log(2), rounding_constant)
    k, power = rounded - rounding_constant, rounded.shift_bits_left(mantissa_bits)
    r = k.fma(2.1219444005469058e-4, k.fma(-0.693359375, x))  # ln 2 as high and low parts
    # Separate polynomials for the even and odd terms halve the dependency chain.
    r_squared, polynomials = r * r, []
    for lowest_degree in (2, 3):
        *lower, highest = (1 / math.factorial(n) for n in range(lowest_degree, degree + 1, 2))
        polynomial = x.create_constant(highest)
        for coefficient in reversed(lower):
            polynomial = polynomial.fma(r_squared, coefficient)
        polynomials.append(polynomial)
    even, odd = polynomials
    return power.fma(r_squared.fma(odd.fma(r, even), r), power - c)


def _emit_tanh(x: VectorValue) -> VectorValue:
    expm1 = _emit_saturating_exp(x + x, c=1)
    return expm1 / (expm1 + 2)


def _emit_exp(x: VectorValue) -> VectorValue:
    root = _emit_saturating_exp(x * 0.5)  # the square overflows and underflows where exp(x) does
    return root * root


def _create_comparison(operator: str) -> MapFunction:
    return lambda a, b, _: a.select_if(operator, b, 1, 0)


def _create_unary(method: Callable[[VectorValue, str], VectorValue], name: str) -> MapFunction:
    return lambda a, *_: method(a, name)


_COMPARISON_OPERATORS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_LIBM_FUNCTIONS = "expm1", "log", "log1p", "sin", "cos", "erf"
FUNCTIONS: dict[str, MapFunction] = {
    "copy": lambda a, *_: a,
    "add": lambda a, b, _: a + b,
    "sub": lambda a, b, _: a - b,
    "mul": lambda a, b, _: a * b,
    "div": lambda a, b, _: a / b,
    "pow": lambda a, b, _: a.call_libm("pow", b),
    "fmod": lambda a, b, _: a.call_libm("fmod", b),
    "atan2": lambda a, b, _: a.call_libm("atan2", b),
    "lerp": lambda a, b, weight: weight.fma(b - a, a),
    "where": lambda condition, a, b: condition.select_if("!=", 0, a, b),
    "maximum": lambda a, b, _: b.select_if("!=", b, b, a.select_if("<", b, b, a)),
    "minimum": lambda a, b, _: b.select_if("!=", b, b, a.select_if(">", b, b, a)),
    "tanh": lambda a, *_: _emit_tanh(a),
    "sigmoid": lambda a, *_: a.create_constant(1) / _emit_saturating_exp(a * -1, c=-1),
    "exp": lambda a, *_: _emit_exp(a),
    "abs": _create_unary(VectorValue.call_intrinsic, "fabs"),
    "sqrt": _create_unary(VectorValue.call_intrinsic, "sqrt"),
    "floor": _create_unary(VectorValue.call_intrinsic, "floor"),
    **{name: _create_unary(VectorValue.call_libm, name) for name in _LIBM_FUNCTIONS},
    **{name: _create_comparison(operator) for name, operator in _COMPARISON_OPERATORS.items()},
}
OPCODES = {name: opcode for opcode, name in enumerate(FUNCTIONS)}


@intrinsic
def apply_function(
    _: Context, slots: types.CPointer, instruction: types.CPointer
) -> IntrinsicDefinition:
    """Execute `[opcode, target, size, (source, stride) * 3]`, one whole vector per iteration."""
    vector_type = simd.VectorType(slots.dtype)

    def emit_switch(builder: ir.IRBuilder, base: ir.Value, fields: ir.Value) -> None:
        opcode, target, size, *sources = (
            builder.load(builder.gep(fields, [simd.INT32(i)])) for i in range(9)
        )
        exit_block = builder.append_basic_block()
        switch = builder.switch(opcode, exit_block)
        for name, function in FUNCTIONS.items():
            block = builder.append_basic_block()
            switch.add_case(OPCODES[name], block)
            builder.position_at_end(block)
            increment = size.type(vector_type.lane_count)
            with cgutils.for_range_slice(builder, size.type(0), size, increment) as (i, _count):
                operands = []
                for start, stride in zip(sources[::2], sources[1::2], strict=True):
                    index = builder.add(start, builder.mul(i, stride))
                    value = simd.emit_load(builder, vector_type.llvm_type, base, index)
                    operands.append(VectorValue(builder, value))
                simd.emit_store(builder, base, builder.add(target, i), function(*operands).value)
            builder.branch(exit_block)
        builder.position_at_end(exit_block)

    return simd.define_intrinsic(types.void(slots, instruction), emit_switch)
