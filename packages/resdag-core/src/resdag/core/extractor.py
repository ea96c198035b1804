"""Reservoirs as a feature stage of an ordinary torch network."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from resdag._checks import check_inputs
from resdag.core.chain import copy_without_weights, find_reservoir_chain
from resdag.engine import Schedule, System, Tensors
from resdag.layers import BaseReservoirLayer, ESNLayer
from resdag.storage.schema import stored_as


@stored_as("ReservoirFeatureExtractor")
class ReservoirFeatureExtractor(nn.Module):
    """A stack of reservoirs for `nn.Sequential`, in which each layer feeds the next.

    Calls are independent unless `stateful`. Pass either `reservoir_size` and `feedback_size`, or `layers`.

    Args:
        reservoir_size: The number of units, or an iterable with one number for each layer.
        feedback_size: The number of input features.
        input_size: The number of features of the first layer's driver, if it has one.
        trainable: If True, the weights require gradients. It also applies to `layers`.
        layers: One or more existing reservoir layers, which are shared and not copied.
        stateful: If True, the states carry across calls, for consecutive pieces of one series. An
            `ESNModel` requires this. If False, each call starts from the initial states, by default
            zeros, and neither reads nor changes the layers' stored states.
        **layer_kwargs: Arguments for each `ESNLayer`. One `seed` gives each layer other weights.

    Attributes:
        reservoirs: The layers, as a `ModuleList`.
        output_size: The number of output features.

    Raises:
        ValueError: If both forms or neither are given, the stack is empty, or a layer does not take
            exactly the previous layer's output.
        TypeError: If an element of `layers` is not a reservoir layer.

    Example:
        >>> extractor = resdag.ReservoirFeatureExtractor([30, 20], 3, seed=0)
        >>> network = torch.nn.Sequential(extractor, torch.nn.Linear(extractor.output_size, 2))
        >>> network(torch.ones(4, 10, 3)).shape
        torch.Size([4, 10, 2])
    """

    stateful = True  # for files that were saved without this attribute

    def __init__(
        self,
        reservoir_size: int | Iterable[int] | None = None,
        feedback_size: int | None = None,
        input_size: int | None = None,
        trainable: bool = False,
        layers: BaseReservoirLayer | Iterable[BaseReservoirLayer] | None = None,
        stateful: bool = False,
        **layer_kwargs: Any,
    ) -> None:
        super().__init__()
        if layers is None:
            if reservoir_size is None or feedback_size is None:
                raise ValueError(
                    "Expected either reservoir_size and feedback_size, or layers, got "
                    f"{reservoir_size=}, {feedback_size=} and layers=None"
                )
            stack = _build_stack(reservoir_size, feedback_size, input_size, **layer_kwargs)
        elif layer_kwargs or (reservoir_size, feedback_size, input_size) != (None, None, None):
            raise ValueError(
                "layers cannot be combined with reservoir_size, feedback_size, input_size or "
                "layer_kwargs"
            )
        else:
            stack = [layers] if isinstance(layers, BaseReservoirLayer) else list(layers)
        if not stack:
            raise ValueError(
                "Expected at least one reservoir, but layers or reservoir_size is empty"
            )
        for index, layer in enumerate(stack):
            if not isinstance(layer, BaseReservoirLayer):
                raise TypeError(f"layers must be reservoir layers, got {type(layer).__name__}")
            if index and layer.cell.input_sizes != (width := stack[index - 1].output_size,):
                raise ValueError(
                    f"layers[{index}] must have input sizes ({width},), the previous layer's output "
                    f"and no driver, got {layer.cell.input_sizes}"
                )
        self.reservoirs, self.output_size = nn.ModuleList(stack), stack[-1].output_size
        self._trainable, self.stateful = trainable, bool(stateful)
        self._system = self._create_system()
        self.requires_grad_(trainable)

    def _create_system(self) -> System:
        modules = cast(dict[str, nn.Module], self._modules)
        input_sizes = self._get_layers()[0].cell.input_sizes
        return System(partial(_run_stack, modules), modules, input_sizes)

    def __getstate__(self) -> dict[str, object]:
        attributes = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in attributes.items() if name != "_system"}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._system = self._create_system()

    @classmethod
    def from_model(cls, module: nn.Module, trainable: bool = False, stateful: bool = False) -> Self:
        """Create an extractor that shares a module's reservoirs, and computes the same features.

        A copy of `module` runs on random inputs, which shows how its reservoirs are connected.

        Args:
            module: Any module whose first reservoir reads the module's inputs unchanged, and in
                which each later reservoir reads only the previous one.
            trainable: Whether the shared weights require gradients, in `module` too.
            stateful: If True, the states carry across calls, and are shared with `module`.

        Returns:
            The extractor.

        Raises:
            TypeError: If `module` is not an `nn.Module`.
            ValueError: If `module` has no reservoir, its reservoirs do not form a chain, or an
                operation precedes the first.

        Example:
            >>> model = resdag.models.classic_esn(20, 3, seed=0)
            >>> resdag.ReservoirFeatureExtractor.from_model(model).output_size
            20
        """
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be an nn.Module, got {type(module).__name__}")
        try:
            clone = copy_without_weights(module)
            for submodule in clone.modules():
                if isinstance(submodule, ReservoirFeatureExtractor):
                    submodule.stateful = True  # a stateless call may copy its inputs
            names = find_reservoir_chain(clone)
        except ValueError as error:
            raise ValueError(
                f"{error}. To select reservoirs explicitly, pass layers= to the constructor, and "
                "put any preceding layers before the extractor in an nn.Sequential."
            ) from error
        layers = [cast(BaseReservoirLayer, module.get_submodule(name)) for name in names]
        return cls(layers=layers, trainable=trainable, stateful=stateful)

    def forward(self, feedback: Tensor, *driving_inputs: Tensor) -> Tensor:
        """Run the stack from the initial states or, if `stateful`, from the stored states.

        Args:
            feedback: The input, of shape `(batch, time, feedback_size)`.
            *driving_inputs: At most one `(batch, time, input_size)` driver, for the first layer.

        Returns:
            The last layer's output, of shape `(batch, time, output_size)`.

        Raises:
            ValueError: If there are several drivers, or the inputs do not match the first layer.
        """
        if len(driving_inputs) > 1:
            raise ValueError(f"Expected at most one driver, got {len(driving_inputs)}")
        inputs = feedback, *driving_inputs
        check_inputs(type(self).__name__, inputs, self._get_layers()[0].cell.input_sizes)
        # A replica in nn.DataParallel has the attributes of the original, but other modules.
        system = self._system if self._system.layers is self._modules else self._create_system()
        if self.stateful:
            return system.advance(inputs, lambda _modules: None)[0]
        run = partial(_run_from_initial_states, system)
        # torch.compile would unroll the time loop.
        return (torch.compiler.disable(run) if torch.compiler.is_compiling() else run)(inputs)

    @property
    def is_frozen(self) -> bool:
        """True if no weight requires a gradient."""
        flags = [parameter.requires_grad for parameter in self.parameters()]
        return not (any(flags) if flags else self._trainable)

    def freeze(self) -> Self:
        """Disable gradients for every weight, and return `self`."""
        self._trainable = False
        return self.requires_grad_(False)

    def unfreeze(self) -> Self:
        """Enable gradients for every weight, and return `self`."""
        self._trainable = True
        return self.requires_grad_(True)

    def reset_state(self, batch_size: int | None = None) -> None:
        """Reset every layer's state. `on_epoch_start` is an alias.

        Args:
            batch_size: If given, store the initial states for this batch size instead of None.
        """
        for layer in self._get_layers():
            layer.reset_state(batch_size)

    on_epoch_start = reset_state

    def _get_layers(self) -> list[BaseReservoirLayer]:
        return [layer for layer in self.reservoirs if isinstance(layer, BaseReservoirLayer)]

    def extra_repr(self) -> str:
        """Return the layer widths, `is_frozen` and `stateful`, for `repr`."""
        stack = self._get_layers()
        widths = [stack[0].cell.feedback_size, *(layer.output_size for layer in stack)]
        return f"{' -> '.join(map(str, widths))}, frozen={self.is_frozen}, stateful={self.stateful}"


def _run_stack(modules: dict[str, nn.Module], *inputs: Tensor) -> Tensors:
    for layer in cast(nn.ModuleList, modules["reservoirs"]):
        inputs = (layer(*inputs),)
    return inputs


def _run_from_initial_states(system: System, inputs: Tensors) -> Tensor:
    outputs, _ = system.run(inputs, Schedule.from_counts(inputs[0].shape[1]))
    return outputs[0]


def _build_stack(
    sizes: int | Iterable[int],
    width: int,
    input_size: int | None,
    seed: int | None = None,
    **options: Any,
) -> list[BaseReservoirLayer]:
    stack: list[BaseReservoirLayer] = []
    for size in cast(Iterable[int], sizes if np.iterable(sizes) else [sizes]):
        stack.append(ESNLayer(size, width, input_size, seed=seed, **options))
        width, input_size = stack[-1].output_size, None
        if seed is not None:  # `seed + 1` would share layers with the stack of the next seed
            seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
    return stack
