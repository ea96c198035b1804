"""A graph model as a `System`, and the management of its reservoirs' states."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from resdag._checks import (
    check_dtype_and_device,
    check_inputs,
    convert_to_tuple,
    get_input_name,
    unpack_single,
)
from resdag.core.extractor import ReservoirFeatureExtractor
from resdag.core.symbolic import GraphModel, Symbol
from resdag.engine import Graph, System
from resdag.layers import BaseReservoirLayer, ReadoutLayer


class StatefulModel(GraphModel):
    """The base class of `ESNModel` that manages its reservoirs and readouts."""

    def __init__(
        self, inputs: Symbol | Sequence[Symbol], outputs: Symbol | Sequence[Symbol]
    ) -> None:
        super().__init__(inputs, outputs)
        for name, module in self.named_modules():
            if isinstance(module, ReservoirFeatureExtractor) and not module.stateful:
                raise ValueError(
                    f"A model carries its reservoirs' states from step to step, so the extractor "
                    f"{name!r} must have stateful=True, got stateful=False"
                )
        self.reset_reservoirs()  # tracing has run each layer once

    def _bind_symbols(self, symbols: list[Symbol]) -> None:
        super()._bind_symbols(symbols)
        self.input_widths = self.graph.input_widths
        function = partial(self.graph.evaluate, self._modules)
        self.system = System(function, cast(dict[str, nn.Module], self._modules), self.input_widths)

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in super().__getstate__().items() if key != "system"}

    def get_subsystem(self, graph: Graph) -> System:
        """Return part of the model as a system, which is traced only once.

        Args:
            graph: A subgraph of `self.graph`.
        """
        layers = {node.name: self.get_submodule(node.name) for node in graph.nodes if node.parents}
        system = System(partial(graph.evaluate, layers), layers, graph.input_widths)
        return self.system.get_derived_system(graph, system)

    def run_step(
        self, inputs: Tensor | Sequence[Tensor], states: Mapping[str, Tensor] | None = None
    ) -> tuple[Tensor | tuple[Tensor, ...], dict[str, Tensor]]:
        """Run one step as a pure function. The stored states are neither read nor changed.

        It works under `torch.func.jacrev`, `jacfwd`, `vmap` and `torch.export`.

        Args:
            inputs: Feedback of shape `(batch, features)`, or a tuple `(feedback, *drivers)`.
            states: States by module name, as from `get_reservoir_states`. A reservoir that is left
                out starts from its cell's initial state, by default zeros.

        Returns:
            The `(batch, features)` output, or a tuple for several outputs, and the next states.

        Raises:
            ValueError: If an input or a state has the wrong shape, dtype or device, or a layer such
                as `Conv1d` reads other time steps (not checked under a transform).
            KeyError: If `states` has a name that is not a reservoir's.

        Example:
            >>> model = resdag.models.classic_esn(20, 3, seed=0)
            >>> output, states = model.run_step(torch.ones(4, 3))
            >>> output, states = model.run_step(output, states)
            >>> output.shape, states["ESNLayer_1"].shape
            (torch.Size([4, 3]), torch.Size([4, 20]))
        """
        frames, layers, states = convert_to_tuple(inputs), self.reservoirs(), states or {}
        for index, x in enumerate(frames):
            if not isinstance(x, Tensor) or x.ndim != 2:
                received = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
                raise ValueError(
                    f"run_step: {get_input_name(index)} must be a (batch, features) tensor, got {received}"
                )
        check_inputs("run_step", [x[:, None] for x in frames], self.input_widths)
        if unknown_names := sorted(set(states).difference(layers)):
            raise KeyError(f"states must name reservoirs among {list(layers)}, got {unknown_names}")
        for name, state in states.items():
            cell = layers[name].cell
            check_dtype_and_device(f"run_step: states[{name!r}]", state, cell.anchor)
            if state.ndim != 2 or state.shape[1] != cell.state_size:
                raise ValueError(
                    f"run_step: states[{name!r}] must have shape (batch, {cell.state_size}), "
                    f"got {tuple(state.shape)}"
                )
        layer_names = {id(layer): name for name, layer in layers.items()}
        if len(self.system.reservoirs) > len(layers):
            raise ValueError(
                "run_step needs a name for each reservoir: register each as a submodule"
            )
        names = [layer_names[id(layer)] for layer in self.system.reservoirs]
        outputs, next_states = self.system.run_step(frames, [states.get(name) for name in names])
        pairs = zip(names, next_states, strict=True)
        return unpack_single(outputs), {name: state for name, state in pairs if state is not None}

    def check_closed_loop(self) -> None:
        """Check that the first output can be fed back as the first input.

        Raises:
            ValueError: If the first output is not 3-D, or not as wide as the first input.
        """
        shape = self.graph.nodes[self.graph.outputs[0]].shape or ()
        if len(shape) != 3 or shape[-1] != self.input_widths[0]:
            widths = ", ".join(f"{n!r} ({r.out_features})" for n, r in self.readouts().items())
            raise ValueError(
                f"The first output is fed back, so it must have the feedback's {self.input_widths[0]} "
                f"features, but it has shape {shape}. Readouts and their widths: {widths or 'none'}."
            )

    def readouts(self) -> dict[str, ReadoutLayer]:
        """Return the graph's readouts by `name`, or by module name for those that have none.

        Raises:
            ValueError: If two readouts have the same name.
        """
        readouts: dict[str, ReadoutLayer] = {}
        for name, layer in self.named_children():
            if isinstance(layer, ReadoutLayer):
                if (name := layer.name or name) in readouts:
                    raise ValueError(f"Readout names must be unique, got two named {name!r}")
                readouts[name] = layer
        return readouts

    def reservoirs(self) -> dict[str, BaseReservoirLayer]:
        """Return every reservoir, including nested ones, by module name."""
        return {n: m for n, m in self.named_modules() if isinstance(m, BaseReservoirLayer)}

    def reset_reservoirs(self) -> None:
        """Clear every reservoir's state, so that the next call starts from the initial states."""
        for layer in self.reservoirs().values():
            layer.reset_state()

    def set_random_reservoir_states(
        self,
        batch_size: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Draw every reservoir's state from a standard normal distribution.

        Args:
            batch_size: The batch size of the states. By default, that of each existing state.
            device: The device of the states. By default, that of each reservoir.
            dtype: The dtype of the states. By default, that of each reservoir.

        Raises:
            RuntimeError: If `batch_size` is None and a reservoir has no state.
        """
        for layer in sorted(self.reservoirs().values(), key=lambda layer: layer.state is not None):
            layer.set_random_state(batch_size, device, dtype)

    def get_reservoir_states(self) -> dict[str, Tensor]:
        """Return a copy of each state by module name, omitting reservoirs that have none."""
        return {n: r.state.clone() for n, r in self.reservoirs().items() if r.state is not None}

    def set_reservoir_states(self, states: Mapping[str, Tensor], strict: bool = True) -> None:
        """Set the reservoirs' states to copies of `states`. If one is invalid, none is set.

        A state of another dtype or device is converted, with a `UserWarning`. As after a layer's
        `set_state`, the copies are detached by default, and the next call raises `ValueError` at
        another batch size.

        Args:
            states: `(batch, state_size)` tensors by module name, as from `get_reservoir_states`.
            strict: If False, ignore unknown names, and keep the states that are not named.

        Raises:
            KeyError: If `strict`, and a name is missing or unknown.
            ValueError: If a state has the wrong shape.

        Example:
            >>> model = resdag.models.classic_esn(20, 3, seed=0)
            >>> model.set_reservoir_states({"ESNLayer_1": torch.ones(4, 20)})
            >>> model.get_reservoir_states()["ESNLayer_1"].shape
            torch.Size([4, 20])
        """
        layers = self.reservoirs()
        missing_names, unknown_names = (
            sorted(layers.keys() - states),
            sorted(states.keys() - layers),
        )
        if strict and (missing_names or unknown_names):
            raise KeyError(
                f"states do not match the reservoirs: missing {missing_names}, unknown {unknown_names}"
            )
        converted_states = {
            n: layers[n].conform_state(state) for n, state in states.items() if n in layers
        }
        for name, state in converted_states.items():
            original = torch.as_tensor(states[name])
            if (original.dtype, original.device) != (state.dtype, state.device):
                warnings.warn(
                    f"The state of {name!r} is converted from {original.dtype} on {original.device} to "
                    f"the reservoir's dtype and device, {state.dtype} on {state.device}",
                    UserWarning,
                    stacklevel=2,
                )
        for name, state in converted_states.items():
            layers[name].state = state
