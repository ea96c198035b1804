"""Writes a step as C99: straight-line loops of constant length, which a compiler vectorizes."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import Polynomial
from numpy.typing import NDArray

from resdag.engine import Emitter, Matrix

_MAX_STACK_BYTES = 2**16
_MAX_DIAGONALS = 64
_VECTOR_LENGTH = 8  # at -O2, GCC vectorizes only a loop whose length is a multiple of the vector's
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
# `{f}` is the suffix of the float functions. The remaining primitives have their names in `math.h`.
_EXPRESSIONS = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in (_OPERATORS | _COMPARISONS).items()},
    "lerp": "{0} + {2} * ({1} - {0})",
    "where": "{0} != 0 ? {1} : {2}",
    "maximum": "isnan({1}) || {0} < {1} ? {1} : {0}",
    "minimum": "isnan({1}) || {0} > {1} ? {1} : {0}",
    "sigmoid": "1 / (1 + exp{f}(-{0}))",
    "abs": "fabs{f}({0})",
}
_FILE_TEMPLATE = """\
/* One step of a reservoir model, exported by resdag.
 *
 * Call {prefix}_reset once, and then {prefix}_step for each sample. The arrays have the lengths
 * below. To forecast, pass the first outputs back as the first inputs.
 */
#include <math.h>

#define {macro}_STATE_SIZE {state_size}
#define {macro}_INPUT_SIZE {input_size}
#define {macro}_OUTPUT_SIZE {output_size}

void {prefix}_reset({type} *state);
void {prefix}_step({type} *state, const {type} *inputs, {type} *outputs);

{tables}

void {prefix}_reset({type} *state) {{
    for (long i = 0; i < {macro}_STATE_SIZE; i++) state[i] = {initial_value};
}}

void {prefix}_step({type} *state, const {type} *inputs, {type} *outputs) {{
{body}
}}
"""


class _Vector(NamedTuple):
    name: str
    size: int
    start: int = 0

    def format_entry(self, index: str = "i") -> str:
        if self.size == 1:
            return f"{self.name}[{self.start}]"
        return f"{self.name}[{self.start} + {index}]" if self.start else f"{self.name}[{index}]"


def _compute_tanh_fraction(depth: int) -> tuple[Polynomial, Polynomial]:
    """Return `p` and `q` with `tanh(x) ≈ x p(x²) / q(x²)`, from Lambert's continued fraction."""
    p, q = Polynomial([0]), Polynomial([1])
    for term in range(2 * depth - 1, 0, -2):
        p, q = q, term * q + Polynomial([0, 1]) * p
    return p / q(0), q / q(0)


class CEmitter(Emitter[_Vector]):
    """After a translation, `source` is the text of the file."""

    def __init__(self, prefix: str, dtype: torch.dtype) -> None:
        self._prefix, self._is_double = prefix, dtype == torch.float64
        self._type, self._suffix = ("double", "") if self._is_double else ("float", "f")
        self._tables: dict[tuple[str, str], str] = {}  # names by type and entries
        self._buffers: list[_Vector] = []
        self._statements: list[str] = []

    def _format_number(self, value: float) -> str:
        if not math.isfinite(value):
            return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "(-INFINITY)"
        with np.errstate(over="ignore"):
            rounded = np.float64(value) if self._is_double else np.float32(value)
        return (
            f"{rounded!s}{self._suffix}"
            if np.isfinite(rounded)
            else self._format_number(float(rounded))
        )

    def _add_table(self, entry_type: str, entries: Iterable[str]) -> str:
        name = f"{self._prefix}_table{len(self._tables)}"
        return self._tables.setdefault((entry_type, ", ".join(entries)), name)

    def _add_indices(self, indices: NDArray[np.int64]) -> str:
        width = "char" if indices.max() < 2**8 else "short" if indices.max() < 2**16 else "long"
        return self._add_table(f"unsigned {width}", map(str, indices.tolist()))

    def _allocate(self, size: int) -> _Vector:
        self._buffers.append(_Vector(f"{self._prefix}_v{len(self._buffers)}", size))
        return self._buffers[-1]

    def _assign(self, target: _Vector, expression: str, declarations: str = "") -> _Vector:
        split = target.size - target.size % _VECTOR_LENGTH
        body = f"{{ {declarations}{target.format_entry()} = {expression}; }}"
        for start, stop in ((0, split), (split, target.size)):
            if start < stop:
                self._statements.append(f"for (long i = {start}; i < {stop}; i++) {body}")
        return target

    def _copy(self, source: _Vector) -> _Vector:
        return self._assign(self._allocate(source.size), source.format_entry())

    def emit_arguments(
        self, input_size: int, initial_state: NDArray[np.float64]
    ) -> tuple[_Vector, _Vector]:
        self._input_size, self._initial_state = input_size, initial_state
        # With copies, no later loop can alias the caller's arrays.
        inputs = self._copy(_Vector("inputs", input_size))
        state = _Vector("state", len(initial_state))
        return inputs, self._copy(state) if state.size else state

    def emit_constant(self, values: NDArray[np.float64]) -> _Vector:
        entries = map(self._format_number, values.ravel().tolist())
        return _Vector(self._add_table(self._type, entries), values.size)

    def emit_selection(self, source: _Vector, indices: NDArray[np.int64]) -> _Vector:
        if (np.diff(indices) == 1).all():
            return _Vector(source.name, len(indices), source.start + int(indices[0]))
        index = f"{self._add_indices(indices)}[i]" if source.size > 1 else ""
        return self._assign(self._allocate(len(indices)), source.format_entry(index))

    def emit_concatenation(self, parts: Sequence[_Vector]) -> _Vector:
        result, start = self._allocate(sum(part.size for part in parts)), 0
        for part in parts:
            self._assign(_Vector(result.name, part.size, start), part.format_entry())
            start += part.size
        return result

    def emit_map(self, function: str, operands: Sequence[_Vector], size: int) -> _Vector:
        if function == "tanh":
            return self._emit_tanh(operands[0], size)
        entries = [operand.format_entry() for operand in operands]
        template = _EXPRESSIONS.get(function, f"{function}{{f}}({', '.join(entries)})")
        return self._assign(self._allocate(size), template.format(*entries, f=self._suffix))

    def _emit_tanh(self, operand: _Vector, size: int) -> _Vector:
        """Evaluate a fraction at `x / 4` and double it twice. libm's `tanh` is ten times slower."""
        limit, depth = (20, 16) if self._is_double else (10, 7)
        x, result = operand.format_entry(), self._allocate(size)
        self._assign(result, f"{x} > {limit} ? {limit} : {x}")
        x = result.format_entry()
        self._assign(result, f"{x} < -{limit} ? -{limit} : {x}")
        polynomials = []
        for polynomial in _compute_tanh_fraction(depth):
            text, *lower = map(self._format_number, polynomial.trim().coef[::-1])
            for coefficient in lower:
                text = f"({text} * z + {coefficient})"
            polynomials.append(text)
        declarations = (
            f"const {self._type} y = {x} / 4, z = y * y, p = y * {polynomials[0]}, "
            f"q = {polynomials[1]}, r = 2 * p * q, s = p * p + q * q; "
        )
        return self._assign(result, "2 * r * s / (r * r + s * s)", declarations)

    def emit_product(self, matrix: Matrix, source: _Vector, addend: _Vector) -> _Vector:
        (row_count, column_count), entry_count = matrix.shape, len(matrix.values)
        result, initial = self._allocate(row_count), addend.format_entry()
        offsets, diagonals = np.unique(
            (matrix.columns - matrix.rows) % column_count, return_inverse=True
        )
        is_banded = row_count == column_count and len(offsets) * row_count <= 1.25 * entry_count
        if is_banded and 0 < len(offsets) <= min(_MAX_DIAGONALS, row_count // 2):
            values = np.zeros((len(offsets), row_count))
            values[diagonals, matrix.rows] = matrix.values
            weights, wrapped = self.emit_constant(values), self.emit_concatenation([source, source])
            terms = (
                f" + {weights.name}[{index * row_count} + i] * {wrapped.name}[{offset} + i]"
                for index, offset in enumerate(offsets)
            )
            return self._assign(result, initial + "".join(terms))
        if not entry_count:
            return self._assign(result, initial)
        if 2 * entry_count < row_count * column_count:  # compressed sparse rows
            starts = self._add_indices(np.searchsorted(matrix.rows, np.arange(row_count + 1)))
            factor = source.format_entry(f"{self._add_indices(matrix.columns)}[j]")
            loop = f"for (long j = {starts}[i], n = {starts}[i + 1]; j < n; j++)"
            term = f"{self.emit_constant(matrix.values).name}[j] * {factor}"
            return self._assign(
                result, "sum", f"{self._type} sum = {initial}; {loop} sum += {term}; "
            )
        # Column by column, so that the sums of the rows are independent.
        weights = self.emit_constant(matrix.to_dense().T)
        self._assign(result, initial)
        term = f"{weights.name}[j * {row_count} + i] * {source.format_entry('j')}"
        self._statements.append(f"for (long j = 0; j < {column_count}; j++) {{")
        self._assign(result, f"{result.format_entry()} + {term}")
        self._statements.append("}")
        return result

    def emit_results(self, outputs: _Vector, next_state: _Vector) -> None:
        self._assign(_Vector("outputs", outputs.size), outputs.format_entry())
        self._assign(_Vector("state", next_state.size), next_state.format_entry())
        state_size, initial_value, declarations = next_state.size, "0", ["(void)state;"]
        if self._initial_state.any():
            initial = self.emit_constant(self._initial_state)
            initial_value = f"i < {initial.size} ? {initial.name}[i] : 0"
        declarations += [f"(void){name};" for name in self._tables.values()]
        byte_count = sum(buffer.size for buffer in self._buffers) * (8 if self._is_double else 4)
        for name, size, _ in self._buffers:
            if byte_count <= _MAX_STACK_BYTES:
                declarations.append(f"{self._type} {name}[{size}]; (void){name};")
            else:  # the caller's state array also holds the intermediate vectors
                declarations.append(f"{self._type} *restrict {name} = state + {state_size};")
                state_size += size
        tables = (
            textwrap.fill(
                f"static const {entry_type} {name}[] = {{{entries}}};",
                100,
                subsequent_indent="    ",
                break_on_hyphens=False,
                break_long_words=False,
            )
            for (entry_type, entries), name in self._tables.items()
        )
        self.source = _FILE_TEMPLATE.format(
            prefix=self._prefix,
            macro=self._prefix.upper(),
            type=self._type,
            state_size=max(state_size, 1),  # C has no empty arrays
            input_size=self._input_size,
            output_size=outputs.size,
            initial_value=initial_value,
            tables="\n".join(tables),
            body=textwrap.indent("\n".join(declarations + self._statements), "    "),
        )
