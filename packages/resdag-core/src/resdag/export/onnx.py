"""Writes a step as an ONNX graph of `(batch, size)` tensors."""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import helper, numpy_helper

from resdag.engine import Emitter, Matrix

_OPSET = helper.make_opsetid("", 18)
_OPERATORS = {
    **{name: name.title() for name in "add sub mul div pow tanh sigmoid abs sqrt floor".split()},
    **{name: name.title() for name in "exp log sin cos erf".split()},
    "maximum": "Max",
    "minimum": "Min",
}
_COMPARISONS = {
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "eq": "Equal",
}


class _Value(NamedTuple):
    name: str
    size: int


class OnnxEmitter(Emitter[_Value]):
    """After a translation, `model` is the ONNX model."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = np.dtype(f"f{dtype.itemsize}")
        self._element_type = helper.np_dtype_to_tensor_dtype(self._dtype)
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[onnx.TensorProto] = []

    def _add_array(self, values: ArrayLike, dtype: DTypeLike) -> str:
        name = f"constant_{len(self._initializers)}"
        self._initializers.append(numpy_helper.from_array(np.asarray(values).astype(dtype), name))
        return name

    def _apply(self, operator: str, *operands: str | float, **attributes: int) -> str:
        names = [x if isinstance(x, str) else self._add_array(x, self._dtype) for x in operands]
        node = helper.make_node(operator, names, [f"value_{len(self._nodes)}"])
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        self._nodes.append(node)
        return str(node.output[0])

    def _gather(self, source: str, indices: ArrayLike) -> str:
        return self._apply("Gather", source, self._add_array(indices, np.int64), axis=1)

    def _expand(self, source: str, size: int) -> str:
        """Broadcast to `(batch, size)`: constants have a single row."""
        shape = self._apply("Concat", self._batch_size, self._add_array([size], np.int64), axis=0)
        return self._apply("Expand", source, shape)

    def emit_arguments(
        self, input_size: int, initial_state: NDArray[np.float64]
    ) -> tuple[_Value, _Value]:
        self._initial_state, self._batch_size = initial_state, self._apply("Shape", "inputs", end=1)
        self._arguments = _Value("inputs", input_size), _Value("state", len(initial_state))
        return self._arguments

    def emit_constant(self, values: NDArray[np.float64]) -> _Value:
        return _Value(self._add_array(values[None], self._dtype), len(values))

    def emit_selection(self, source: _Value, indices: NDArray[np.int64]) -> _Value:
        return _Value(self._gather(source.name, indices), len(indices))

    def emit_concatenation(self, parts: Sequence[_Value]) -> _Value:
        joined = self._apply("Concat", *(self._expand(*part) for part in parts), axis=1)
        return _Value(joined, sum(part.size for part in parts))

    def emit_map(self, function: str, operands: Sequence[_Value], size: int) -> _Value:
        result = self._apply_function(function, *(operand.name for operand in operands))
        is_broadcast = max(operand.size for operand in operands) < size
        return _Value(self._expand(result, size) if is_broadcast else result, size)

    def _apply_function(self, function: str, a: str, *others: str) -> str:
        apply = self._apply
        if function in _COMPARISONS:
            return apply("Cast", apply(_COMPARISONS[function], a, *others), to=self._element_type)
        match function, others:
            case "ne", _:
                return apply("Sub", 1, self._apply_function("eq", a, *others))
            case "fmod", _:
                return apply("Mod", a, *others, fmod=1)
            case "where", (if_true, if_false):
                return apply("Where", apply("Equal", a, 0), if_false, if_true)
            case "lerp", (end, weight):
                return apply("Add", a, apply("Mul", weight, apply("Sub", end, a)))
            case "expm1", _:  # this product has no cancellation near 0
                return apply(
                    "Mul", apply("Tanh", apply("Div", a, 2)), apply("Add", apply("Exp", a), 1)
                )
            case "log1p", _:  # subtract the rounding error of `1 + a`, to first order
                total = apply("Add", a, 1)
                error = apply("Div", apply("Sub", apply("Sub", total, 1), a), total)
                return apply(
                    "Sub", apply("Log", total), apply("Where", apply("IsNaN", error), 0, error)
                )
            case "atan2", (x,):
                is_zero = apply("And", apply("Equal", a, 0), apply("Equal", x, 0))
                angle = apply("Where", is_zero, 0, apply("Atan", apply("Div", a, x)))
                # The sum with the reciprocal also has the sign of a zero.
                is_left, is_below = (
                    apply("Less", apply("Add", v, apply("Reciprocal", v)), 0) for v in (x, a)
                )
                offset = apply("Where", is_left, apply("Where", is_below, -math.pi, math.pi), 0)
                return apply("Add", angle, offset)
        return apply(_OPERATORS[function], a, *others)

    def emit_product(self, matrix: Matrix, source: _Value, addend: _Value) -> _Value:
        row_count, column_count = matrix.shape
        ranks = np.arange(len(matrix.rows)) - np.searchsorted(matrix.rows, matrix.rows)
        if 4 * (width := ranks.max(initial=0) + 1) < column_count:  # rows padded to equal length
            columns, values = np.zeros((2, row_count, width))
            columns[matrix.rows, ranks], values[matrix.rows, ranks] = matrix.columns, matrix.values
            terms = self._apply(
                "Mul", self._gather(source.name, columns), self._add_array(values, self._dtype)
            )
            product = self._apply("ReduceSum", terms, self._add_array([2], np.int64), keepdims=0)
        else:
            product = self._apply(
                "MatMul", source.name, self._add_array(matrix.to_dense().T, self._dtype)
            )
        return _Value(self._apply("Add", product, addend.name), row_count)

    def emit_results(self, outputs: _Value, next_state: _Value) -> None:
        results = []
        for name, value in (("outputs", outputs), ("next_state", next_state)):
            self._nodes.append(helper.make_node("Identity", [self._expand(*value)], [name]))
            results.append(_Value(name, value.size))
        inputs, declared_outputs = (
            [
                helper.make_tensor_value_info(name, self._element_type, ["batch", size])
                for name, size in values
            ]
            for values in (self._arguments, results)
        )
        graph = helper.make_graph(self._nodes, "step", inputs, declared_outputs, self._initializers)
        self.model = helper.make_model_gen_version(
            graph, opset_imports=[_OPSET], producer_name="resdag"
        )
        helper.set_model_props(
            self.model, {"initial_state": json.dumps(self._initial_state.tolist())}
        )
