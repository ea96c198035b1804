"""All code that depends on the internals of pytorch-symbolic, which only describes the graph."""

# ruff: noqa: E402

import inspect
import logging
import operator
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from functools import wraps
from itertools import chain
from typing import Any

import torch
from pytorch_symbolic import (
    Input,
    SymbolicModel,
    symbolic_api_2,
    symbolic_data,
    symbolic_model,
    useful_layers,
)
from pytorch_symbolic.symbolic_data import SymbolicData, SymbolicFactory, SymbolicTensor
from torch import nn

# pytorch-symbolic calls `logging.debug` whenever an `nn.Module` is created, which adds a handler to
# the root logger. The imports below create modules, so this must precede them.
for _module in (symbolic_api_2, symbolic_data, symbolic_model):
    vars(_module)["logging"] = logging.getLogger(_module.__name__)

from resdag._checks import validate_integer
from resdag.engine import (
    OPERATORS,
    Call,
    Graph,
    Method,
    Node,
    Operand,
    Operation,
    hold_evaluation_mode,
    torch_only,
)
from resdag.layers import ReservoirCell
from resdag.storage.schema import get_class_name

__all__ = ["GraphModel", "Input", "Symbol", "reservoir_input"]

# pytorch-symbolic installs a bare function here, which breaks `deepcopy` of parametrized modules.
nn.Module.__new__ = staticmethod(nn.Module.__new__)  # type: ignore[method-assign]

Symbol = SymbolicData
_apply_module = Symbol.apply_module


@wraps(_apply_module)
def _apply_unfused(symbol: Symbol, layer: nn.Module, *args: Any, **options: Any) -> object:
    """Run the layer once to infer its shape. For a single frame, fusing costs more than it saves."""
    is_frame = isinstance(symbol, SymbolicTensor) and symbol.shape[:2] == (1, 1)
    # In evaluation mode, a cell does not advance the generator of its noise.
    cells = [module for module in layer.modules() if isinstance(module, ReservoirCell)]
    with torch_only() if is_frame else nullcontext(), hold_evaluation_mode(cells):
        return _apply_module(symbol, layer, *args, **options)


Symbol.apply_module = _apply_unfused  # type: ignore[assignment]

_BINARY_LAYERS = {
    useful_layers.AddOpLayer: "add",
    useful_layers.SubOpLayer: "sub",
    useful_layers.MulOpLayer: "mul",
    useful_layers.ModOpLayer: "mod",
    useful_layers.MatmulOpLayer: "matmul",
}
_SYMBOLIC_FIELDS = (
    "inputs",
    "outputs",
    "_execution_order_nodes",
    "_node_to_layer_name",
    "_compiled_call_impl",
)


def reservoir_input(feature_size: int, dtype: torch.dtype | None = None) -> SymbolicTensor:
    """Create a symbolic input for an `ESNModel`, which can then run any batch size and length.

    Args:
        feature_size: The number of features, at least 1.
        dtype: The dtype of the layers that read the input. By default, torch's default dtype.

    Returns:
        A symbolic tensor of shape `(1, 1, feature_size)`.

    Raises:
        TypeError: If `feature_size` is not an integer.
        ValueError: If `feature_size < 1`.

    Example:
        >>> x = resdag.reservoir_input(3)
        >>> resdag.ESNLayer(20, 3)(x).shape
        torch.Size([1, 1, 20])
    """
    shape = (1, 1, validate_integer("feature_size", feature_size))
    return SymbolicTensor(value=torch.full(shape, 0.5, dtype=dtype))


def _convert_to_serializable_layer(symbol: SymbolicData) -> nn.Module:
    """Return the symbol's layer, with pytorch-symbolic's closures replaced by plain data."""
    layer = symbol.layer
    assert layer is not None
    if isinstance(layer, useful_layers.UnpackLayer):
        return Operation("getitem", symbol._layer_full_siblings.index(symbol))
    if isinstance(layer, useful_layers.GetAttr) and layer.name in Method.NAMES:
        return Method(layer.name)
    if isinstance(layer, useful_layers.SliceLayer):
        return Operation("getitem", layer.idx)
    if type(layer) in _BINARY_LAYERS:
        return Operation(_BINARY_LAYERS[type(layer)])
    if isinstance(layer, useful_layers.AggregateLayer):
        options = {} if layer.dim is None else {"dim": layer.dim, "keepdim": layer.keepdim}
        return Call(layer.op, [Operand(0)], options)
    if not isinstance(layer, useful_layers.LambdaOpLayer | useful_layers.NamedLambdaOpLayer):
        return layer
    qualified_name = getattr(layer.forward, "__qualname__", "").split(".")
    if qualified_name[0] == "SymbolicTensor":
        name = qualified_name[1].strip("_")
        constants = inspect.getclosurevars(layer.forward).nonlocals.values()
        if name in OPERATORS or name[1:] in OPERATORS:
            reflected = name not in OPERATORS
            return Operation(name[reflected:], *constants, reflected=reflected)
    if qualified_name[0] == "add_to_graph":
        closure = inspect.getclosurevars(layer.forward).nonlocals
        args, options, function = (closure[k] for k in ("real_call_args", "real_call_kwds", "func"))
        for index, path in enumerate(closure["navigation"]):
            container = options if isinstance(path[0], str) else args
            for key in path[:-1]:
                container = container[key]
            container[path[-1]] = Operand(index)
        is_method = getattr(function, "__qualname__", "").startswith("SymbolicCallable.")
        return Call(operator.call if is_method else function, args, options)
    return layer


def _get_name_prefix(layer: nn.Module) -> str:
    """Module names are `state_dict` keys, so they follow the stored class name."""
    name = layer._get_name()
    return get_class_name(type(layer)) if name == type(layer).__name__ else name


def _sort_symbols(inputs: Sequence[Symbol], outputs: Sequence[Symbol]) -> list[Symbol]:
    visited, pending = dict.fromkeys(inputs), list(outputs)
    if len(visited) < len(inputs):
        raise ValueError("The same symbol is listed twice among the model's inputs")
    while pending:
        if (symbol := pending.pop()) not in visited:
            if not symbol.parents:
                raise ValueError(
                    "An output depends on a symbol that is not among the model's inputs"
                )
            visited[symbol] = None
            pending += symbol.parents
    return [*inputs, *sorted(list(visited)[len(inputs) :], key=lambda s: s._execution_order_idx)]


def _validate_symbols(argument_name: str, value: object) -> tuple[Symbol, ...]:
    symbols = tuple(value) if isinstance(value, tuple | list) else (value,)
    for symbol in symbols or [None]:
        if not isinstance(symbol, SymbolicTensor):
            raise TypeError(
                f"A model's {argument_name} must be symbolic tensors, such as reservoir_input(n) or the "
                f"result of a layer applied to one, got {type(symbol).__name__}"
            )
        if argument_name == "inputs" and len(symbol.shape) != 3:
            raise ValueError(
                f"inputs must be 3-D (batch, time, features), got shape {tuple(symbol.shape)}"
            )
    return symbols


class GraphModel(SymbolicModel):
    """A `SymbolicModel` that flattens its symbols to a `Graph`, and can be copied and pickled.

    Args:
        inputs: One symbolic input, or a list of them.
        outputs: One symbolic output, or a list of them.
    """

    graph: Graph
    _enable_forward_codegen = False

    def __init__(
        self, inputs: Symbol | Sequence[Symbol], outputs: Symbol | Sequence[Symbol]
    ) -> None:
        nn.Module.__init__(self)  # the base class would name and run the layers differently
        self._build_graph(
            _validate_symbols("inputs", inputs), _validate_symbols("outputs", outputs)
        )

    def add_output(self, node: SymbolicData) -> None:
        """Append an output, and add the layers that compute it.

        Args:
            node: A symbolic tensor that is computed from the model's inputs.

        Raises:
            TypeError: If `node` is not a symbolic tensor.
            ValueError: If `node` depends on another input.
        """
        self._build_graph(self.inputs, (*self.outputs, *_validate_symbols("outputs", node)))

    def _build_graph(self, inputs: tuple[Symbol, ...], outputs: tuple[Symbol, ...]) -> None:
        symbols = _sort_symbols(inputs, outputs)
        node_indices = {symbol: index for index, symbol in enumerate(symbols)}
        names = {id(layer): name for name, layer in self._modules.items()}
        used_names = {symbol._custom_provided_name for symbol in symbols} | set(self._modules)
        counts: Counter[str] = Counter()
        nodes = []
        for index, symbol in enumerate(symbols):
            shape = tuple(symbol._shape) if isinstance(symbol, SymbolicTensor) else None
            if index < len(inputs):
                nodes.append(Node(f"Input_{index + 1}", (), shape))
                continue
            layer = symbol.layer = _convert_to_serializable_layer(symbol)
            symbol._layer_full_siblings = (symbol,)
            if id(layer) not in names:
                name = symbol._custom_provided_name
                if name is None or name in self._modules:
                    prefix = name or _get_name_prefix(layer)
                    while name in used_names or name is None:
                        counts[prefix] += 1
                        name = f"{prefix}_{counts[prefix]}"
                used_names.add(name)
                self.add_module(names.setdefault(id(layer), name), layer)
            nodes.append(
                Node(names[id(layer)], tuple(node_indices[p] for p in symbol.parents), shape)
            )
        self.graph = Graph(len(inputs), tuple(nodes), tuple(node_indices[s] for s in outputs))
        self._bind_symbols(symbols)

    def _bind_symbols(self, symbols: list[Symbol]) -> None:
        graph, input_count = self.graph, self.graph.input_count
        self.inputs, self._execution_order_nodes = (
            tuple(symbols[:input_count]),
            symbols[input_count:],
        )
        self.outputs = tuple(symbols[index] for index in graph.outputs)
        self._node_to_layer_name = {s: n.name for s, n in zip(symbols, graph.nodes, strict=True)}

    @property
    def _execution_order_layers(self) -> list[nn.Module]:  # type: ignore[override]
        return [self.get_submodule(node.name) for node in self.graph.nodes[len(self.inputs) :]]

    def create_zero_inputs(self) -> list[torch.Tensor]:
        """Return `(1, 1, features)` zeros for each input, with the weights' dtype and device."""
        tensors = chain(self.parameters(), self.buffers(), [torch.zeros(())])
        reference = next(tensor for tensor in tensors if tensor.is_floating_point())
        widths = self.graph.input_widths
        return [
            torch.zeros(1, 1, width, dtype=reference.dtype, device=reference.device)
            for width in widths
        ]

    def __getstate__(self) -> dict[str, object]:
        return {k: v for k, v in vars(self).items() if k not in _SYMBOLIC_FIELDS}

    def __setstate__(self, state: dict[str, object]) -> None:
        """Recreate the graph's symbols, without running any layer."""
        nn.Module.__setstate__(self, state)  # the base class would execute source code in it
        zero = self.create_zero_inputs()[0][0, 0, 0]
        symbols: list[Symbol] = []
        for name, parents, shape in self.graph.nodes:
            symbol_class = SymbolicFactory(tuple) if shape is None else SymbolicTensor
            value = () if shape is None else zero.expand(shape)
            layer = self._modules[name] if parents else None
            symbols.append(
                symbol := symbol_class(value, tuple(symbols[p] for p in parents), layer=layer)
            )
            for parent in symbol.parents:
                parent._children.append(symbol)
        self._bind_symbols(symbols)

    __deepcopy__ = None  # type: ignore[assignment]  # copy through __getstate__ instead
