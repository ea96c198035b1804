"""A model's DAG as plain data, and the layers that represent arithmetic on symbols."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from resdag.storage.schema import stored_as


@stored_as("Node")
class Node(NamedTuple):
    """One input of a `Graph`, or one application of a layer.

    Attributes:
        name: The module name of the layer, or the name of the input.
        parents: The indices of the nodes that are the layer's arguments. Empty for an input.
        shape: The traced shape of the value, or None if it is not a tensor.
    """

    name: str
    parents: tuple[int, ...]
    shape: tuple[int, ...] | None


@stored_as("Graph")
@dataclass(frozen=True)
class Graph:
    """A DAG of layer applications.

    Attributes:
        input_count: The number of inputs, which are the first nodes.
        nodes: The nodes in topological order.
        outputs: The indices of the output nodes.

    Example:
        >>> x = resdag.reservoir_input(3)
        >>> graph = resdag.ESNModel(x, resdag.ESNLayer(20, 3)(x)).graph
        >>> graph.nodes[1]
        Node(name='ESNLayer_1', parents=(0,), shape=(1, 1, 20))
    """

    input_count: int
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    def get_width(self, index: int) -> int:
        """Return the size of a node's last axis, or 0 if its value is not a tensor.

        Args:
            index: The index of the node.
        """
        return (self.nodes[index].shape or (0,))[-1]

    @property
    def input_widths(self) -> list[int]:
        """The number of features of each input."""
        return [self.get_width(index) for index in range(self.input_count)]

    def evaluate(self, layers: Mapping[str, Any], *inputs: Tensor) -> list[Tensor]:
        """Apply the layers in topological order.

        Args:
            layers: The layers by node name.
            *inputs: One tensor for each input node.

        Returns:
            The values of the output nodes.
        """
        values = list(inputs)
        for name, parents, _ in self.nodes[self.input_count :]:
            values.append(layers[name](*[values[parent] for parent in parents]))
        return [values[output] for output in self.outputs]

    def find_ancestors(self, indices: Sequence[int], stop_at: Sequence[int] = ()) -> set[int]:
        """Find the nodes that some nodes depend on.

        Args:
            indices: The nodes to start from.
            stop_at: Nodes whose parents are not followed.

        Returns:
            The indices of the ancestors, together with `indices`.
        """
        ancestors = set(indices)
        for index in reversed(range(len(self.nodes))):
            if index in ancestors and index not in stop_at:
                ancestors.update(self.nodes[index].parents)
        return ancestors

    def extract_subgraph(
        self, outputs: Sequence[int], inputs: Sequence[int] | None = None
    ) -> "Graph":
        """Extract the part of the graph that computes some nodes.

        Args:
            outputs: The indices of the nodes that become the outputs.
            inputs: The indices of the nodes that become the inputs. By default, the same inputs.

        Returns:
            A graph with the same node names and new indices.
        """
        inputs = range(self.input_count) if inputs is None else inputs
        inner_indices = sorted(self.find_ancestors(outputs, inputs).difference(inputs))
        new_indices = {
            old_index: index for index, old_index in enumerate([*inputs, *inner_indices])
        }
        nodes = [self.nodes[old_index]._replace(parents=()) for old_index in inputs]
        for node in (self.nodes[old_index] for old_index in inner_indices):
            nodes.append(
                node._replace(parents=tuple(new_indices[parent] for parent in node.parents))
            )
        return Graph(
            len(inputs), tuple(nodes), tuple(new_indices[old_index] for old_index in outputs)
        )


OPERATORS = {
    name: getattr(operator, name)
    for name in ("abs", "neg", "add", "sub", "mul", "truediv", "mod", "pow", "matmul", "getitem")
}


@stored_as("Operation")
class Operation(nn.Module):
    """A Python operator as a layer.

    Args:
        name: A key of `OPERATORS`.
        *constant: At most one constant, which is the second operand.
        reflected: If True, the constant is the first operand.

    Example:
        >>> resdag.engine.Operation("sub", 1, reflected=True)(torch.tensor([3.0]))
        tensor([-2.])
    """

    def __init__(self, name: str, *constant: object, reflected: bool = False) -> None:
        super().__init__()
        self.name, self.reflected, self.has_constant = name, reflected, bool(constant)
        value = constant[0] if constant else None
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            self.register_buffer("constant", value)
        else:
            self.constant = value

    def forward(self, *operands: object) -> object:
        """Return the result of the operator.

        Args:
            *operands: The operands, without the constant.
        """
        if self.has_constant:
            operands = (self.constant, *operands) if self.reflected else (*operands, self.constant)
        return OPERATORS[self.name](*operands)

    def _get_name(self) -> str:
        return self.name.capitalize()


@stored_as("Method")
class Method(nn.Module):
    """A layer that returns a tensor's bound method, for a `Call` to call.

    Args:
        name: One of `Method.NAMES`. Arbitrary attribute access would let a file run code.

    Example:
        >>> resdag.engine.Method("square")(torch.tensor([3.0]))()
        tensor([9.])
    """

    NAMES = frozenset(
        "abs add chunk clamp cos div exp log log1p mul neg permute pow relu sigmoid sin split sqrt "
        "square squeeze sub tanh transpose unflatten unsqueeze".split()
    )

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, tensor: Tensor) -> object:
        """Return the bound method.

        Args:
            tensor: The tensor to bind the method to.

        Raises:
            ValueError: If `name` is not in `Method.NAMES`, or `tensor` is not a tensor.
        """
        if self.name not in Method.NAMES or not isinstance(tensor, Tensor):
            raise ValueError(
                "Expected a name in Method.NAMES and a tensor, "
                f"got {self.name!r} and {type(tensor).__name__}"
            )
        return getattr(tensor, self.name)


@stored_as("Call")
class Call(nn.Module):
    """A function call as a layer.

    Args:
        function: The function to call.
        args: The positional arguments, as a list. Each `Operand(i)` in it, or in its nested lists
            and dicts, is replaced with the layer's input `i`.
        options: The keyword arguments, as a dict, with the same replacement.

    Example:
        >>> layer = resdag.engine.Call(torch.sum, [resdag.engine.Operand(0)], {"dim": -1})
        >>> layer(torch.ones(2, 3))
        tensor([3., 3.])
    """

    def __init__(
        self, function: Callable[..., object], args: Sequence[object], options: Mapping[str, object]
    ) -> None:
        super().__init__()
        self.function, self.args, self.options = function, args, options

    def forward(self, *operands: object) -> object:
        """Return the result of the function.

        Args:
            *operands: The values of the `Operand` placeholders.
        """

        def substitute_operands(value: object) -> Any:
            if isinstance(value, Operand):
                return operands[value.input_index]
            if isinstance(value, dict):
                return {key: substitute_operands(entry) for key, entry in value.items()}
            return (
                [substitute_operands(entry) for entry in value]
                if isinstance(value, list)
                else value
            )

        return self.function(*substitute_operands(self.args), **substitute_operands(self.options))

    def _get_name(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return str(name).strip("<>").capitalize()


@stored_as("Operand")
class Operand(NamedTuple):
    """A placeholder for a layer input among the arguments of a `Call`.

    Attributes:
        input_index: The index of the input.
    """

    input_index: int
