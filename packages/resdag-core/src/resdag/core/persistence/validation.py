"""Checks that the content of an untrusted file is a whole model, which runs in bounded memory."""

import math
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice, product
from numbers import Real
from types import NoneType, UnionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from resdag._memory import require_memory
from resdag.core.stateful import StatefulModel
from resdag.engine import Graph, Node, Schedule, torch_only
from resdag.storage import schema

_BYTES_PER_FEATURE = 64  # for one step of one batch member
_MAX_OPERATIONS = 20_000  # for one step, in addition to `_MAX_OPERATIONS_PER_LAYER`
_MAX_OPERATIONS_PER_LAYER = 1000
_MAX_TEST_STEPS = 2**16
_MAX_DTYPE_COMBINATIONS = 27
_MODULE_ATTRIBUTE_TYPES = {
    name: dict if isinstance(value, dict) else type(value)
    for name, value in vars(nn.Module()).items()
    if isinstance(value, dict | set)
}
_TABLE_TYPES = {"_parameters": Tensor, "_buffers": Tensor, "_modules": nn.Module}
# The fields that determine an allocation, in resdag's layers and in those of `torch.nn`.
_SIZE_FIELDS = """state_size feedback_size input_size output_size in_features out_features
    hidden_size padding size scale_factor""".split()
# The types of declared fields that a run in evaluation mode does not read.
_FIELD_TYPES: dict[str, type | UnionType] = {
    **dict.fromkeys(
        "noise alpha tol l1 forgetting learning_rate rate count".split(), Real | Tensor
    ),
    **dict.fromkeys("state_size output_size in_features out_features features".split(), Real),
    **dict.fromkeys("mean gram factor root state".split(), Tensor | NoneType),
    "fitted": Tensor,
    "graph": Graph,
}


def _check_type(name: str, value: object, expected: type | UnionType) -> None:
    if not isinstance(value, expected):
        description = getattr(expected, "__name__", expected)
        raise ValueError(f"{name} must be of type {description}, got {reprlib.repr(value)}")


def check_mapping(name: str, value: Any, value_type: type | UnionType = object) -> None:
    """Require a dict from strings to `value_type`."""
    _check_type(name, value, dict)
    for key, entry in value.items():
        if not (isinstance(key, str) and isinstance(entry, value_type)):
            _check_type(f"each key of {name}", key, str)
            _check_type(f"{name}[{key!r}]", entry, value_type)


def check_plain_value(name: str, value: object) -> None:
    """Reject ranges and sparse tensors in metadata that resdag itself reads: they may be huge."""
    if isinstance(value, range) or (isinstance(value, Tensor) and value.is_sparse):
        raise ValueError(f"{name} exceeds the limit of 0 ranges and sparse tensors")
    if isinstance(value, dict | list | tuple | set):
        for entry in value.items() if isinstance(value, dict) else value:
            check_plain_value(name, entry)


def check_weights_content(content: Any) -> None:
    """Require the structure that `save_weights` writes."""
    check_mapping("content", content)
    check_mapping("weights", content["weights"])
    check_mapping("settings", content["settings"], str)
    check_mapping("states", content["states"], Tensor)
    check_plain_value("states", content["states"])


def has_new_indices(model: nn.Module, weights: Mapping[str, object]) -> bool:
    """Return True if `weights` changes an index buffer, whose values may then be out of range."""
    return any(
        buffer.dtype == torch.int64
        and buffer.ndim
        and not buffer.is_meta
        and isinstance(saved := weights.get(name), Tensor)
        and not (saved.dtype == buffer.dtype and torch.equal(saved.cpu(), buffer.cpu()))
        for name, buffer in model.named_buffers()
    )


def check_object_state(cls: type, state: Any) -> None:
    """Check an object's stored fields, before its `__setstate__` reads them."""
    declared_fields, class_name = schema.get_declared_fields(cls), schema.get_class_name(cls)
    if not isinstance(state, dict) and cls not in schema.CLASS_NAMES:
        return  # a plugin may define its own state
    check_mapping(class_name, state)
    fields = dict(state)
    if issubclass(cls, nn.Module):
        for name in _MODULE_ATTRIBUTE_TYPES.keys() & state:
            _check_type(f"{class_name}.{name}", state[name], _MODULE_ATTRIBUTE_TYPES[name])
        for name, entry_type in _TABLE_TYPES.items():
            check_mapping(f"{class_name}.{name}", state.get(name, {}), entry_type | NoneType)
            fields |= state.get(name, {})
    absent = schema.convert_to_attributes(cls, {name: name for name in declared_fields - {*fields}})
    if missing_fields := sorted(
        v for attribute, v in absent.items() if not hasattr(cls, attribute)
    ):
        raise ValueError(f"{class_name} lacks the fields {missing_fields}")
    for name in declared_fields & _FIELD_TYPES.keys() & fields.keys():
        _check_type(f"{class_name}.{name}", fields[name], _FIELD_TYPES[name])
    for name in fields.keys() & _SIZE_FIELDS:
        sizes = fields[name] if isinstance(fields[name], tuple | list) else [fields[name]]
        size = max((abs(float(size)) for size in sizes if isinstance(size, Real)), default=0)
        require_memory(f"{class_name}.{name} of {size:,.0f}", _BYTES_PER_FEATURE * size)
    if cls is Graph:
        _check_graph(**state)


def _check_indices(name: str, indices: Any, stop: float) -> None:
    if type(indices) is not tuple or not all(type(i) is int and 0 <= i < stop for i in indices):
        raise ValueError(
            f"{name} must be a tuple of integers in [0, {stop}), got {reprlib.repr(indices)}"
        )


def _check_graph(input_count: Any, nodes: Any, outputs: Any) -> None:
    _check_type("Graph.nodes", nodes, tuple)
    _check_indices("Graph.outputs", outputs, len(nodes))
    if type(input_count) is not int or not 0 < input_count <= len(nodes) or not outputs:
        raise ValueError(
            f"the graph must have 1 to {len(nodes)} inputs and an output, got "
            f"{reprlib.repr(input_count)} and {len(outputs)}"
        )
    feature_count = 0
    for index, node in enumerate(nodes):
        _check_type(f"node {index}", node, Node)
        _check_type(f"the name of node {index}", node.name, str)
        _check_indices(f"the parents of {node.name}", node.parents, index)
        shape = () if node.shape is None else node.shape
        _check_indices(f"the shape of {node.name}", shape, math.inf)
        is_input = index < input_count
        if is_input == bool(node.parents) or (is_input and len(shape) != 3):
            expected = "a 3-D input" if is_input else "a layer with parents"
            raise ValueError(f"node {index} must be {expected}, got {reprlib.repr(node)}")
        feature_count += math.prod(shape[2:66])
    require_memory(f"a graph of {feature_count:,} features", _BYTES_PER_FEATURE * feature_count)


def check_model(model: StatefulModel) -> None:
    """Require stored states that fit their reservoirs, and a model that runs."""
    model.state_dict()  # fails if a module contains itself
    for name, layer in model.reservoirs().items():
        state, width = layer.state, layer.cell.state_size
        if state is not None and (state.is_sparse or state.shape[1:] != (width,)):
            raise ValueError(
                f"the state of {name} must be dense and of shape (batch, {width}), got "
                f"{tuple(state.shape)}"
            )
    for name, readout in model.named_modules():
        if isinstance(fitted := readout._buffers.get("fitted"), Tensor) and fitted.numel() != 1:
            raise ValueError(f"{name}.fitted must have one entry, got {fitted.numel()}")
    check_model_runs(model)


class _RunLimits(TorchFunctionMode):
    """Raises `MemoryError` if a run has too many operations, or its results grow too large."""

    def __init__(self, max_operation_count: int) -> None:
        super().__init__()
        self._max_operation_count, self._operation_count = max_operation_count, 0

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor):
            self._operation_count += 1
            if self._operation_count > self._max_operation_count:
                raise MemoryError(
                    f"its test run exceeds the limit of {self._max_operation_count:,} operations; "
                    "trusted=True skips that run"
                )
            if result.is_cpu and not result.is_sparse:
                operand_sizes = (x.numel() for x in args if isinstance(x, Tensor))
                if result.numel() > max(operand_sizes, default=0):
                    require_memory("its test run", 2 * result.nbytes)
        return result


def _iterate_test_inputs(model: StatefulModel) -> Iterator[list[Tensor]]:
    """Yield zeros of one step, then of the traced shapes. A file does not state the input dtypes."""
    graph, reference = model.graph, model.create_zero_inputs()[0]
    frame_shapes: list[tuple[int, ...]] = [(1, 1, width) for width in graph.input_widths]
    traced_shapes = [node.shape or () for node in graph.nodes[: graph.input_count]]
    dtypes = dict.fromkeys([reference.dtype, torch.float32, torch.float64, torch.int64])
    for shapes in (
        [frame_shapes] if frame_shapes == traced_shapes else [frame_shapes, traced_shapes]
    ):
        if any(shape[0] * shape[1] > _MAX_TEST_STEPS for shape in shapes):
            return
        require_memory("its test run", _BYTES_PER_FEATURE * sum(map(math.prod, shapes)))
        for choice in islice(product(dtypes, repeat=len(shapes)), _MAX_DTYPE_COMBINATIONS):
            yield [reference.new_zeros(s, dtype=d) for s, d in zip(shapes, choice, strict=True)]


def check_model_runs(model: StatefulModel) -> None:
    """Run the model on zeros, in evaluation mode and on plain torch. No stored state changes."""
    devices = {tensor.device for tensor in chain(model.parameters(), model.buffers())}
    if len(devices) > 1 or torch.device("meta") in devices:
        return
    layer_count = len(model.graph.nodes) + len(list(model.modules()))
    max_operation_count = _MAX_OPERATIONS + _MAX_OPERATIONS_PER_LAYER * layer_count
    system, errors = model.system.with_evaluation_mode(), []
    for inputs in _iterate_test_inputs(model):
        step_count = inputs[0].shape[1]
        try:
            with torch.no_grad(), torch_only():
                plan = system.get_plan(inputs)
                with _RunLimits(max_operation_count * step_count):
                    outputs, _ = plan.run(inputs, Schedule.from_counts(step_count))
            for output in outputs:
                _check_type("each output", output, Tensor)
            if outputs[0].shape == inputs[0].shape:
                model.check_closed_loop()
            return
        except (MemoryError, Warning):
            raise
        except Exception as error:
            errors.append(error)
    raise ValueError(
        f"the model fails a test run on zeros, which trusted=True skips: {errors[0]!r}"
    ) from errors[0]
