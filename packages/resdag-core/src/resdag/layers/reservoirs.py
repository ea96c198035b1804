"""Layers that add a state and a time loop to a cell."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from resdag._checks import (
    check_dtype_and_device,
    check_inputs,
    convert_to_tuple,
    get_input_name,
    validate_integer,
)
from resdag.engine import CellSystem, RecurrentLayer, Unwatched, refresh_weights
from resdag.layers.attributes import assign_cell_attribute
from resdag.layers.cells import NGCell, ReservoirCell
from resdag.layers.cells.base import get_constructor_arguments
from resdag.storage.schema import stored_as
from resdag.weights import Spec, resolve

_OWN_ATTRIBUTES = frozenset({"cell", "detach_state_between_calls", *dir(nn.Module())})
# These are never stored on a layer, even if its cell lacks them.
_CELL_ATTRIBUTES = frozenset(
    "weight_hh weight_feedback weight_input bias leak_rate activation noise reservoir_size "
    "spectral_radius".split()
)


@stored_as("StateHolder", system="program")
class StateHolder(Unwatched):
    """A layer's state and cached system. A copy has no system, and its state is detached."""

    system: CellSystem | None = None
    # The mark refers to the tensor, so it expires with the next call, and it applies again if that
    # tensor is restored.
    _explicit_state: weakref.ref[Tensor] | None = None

    def __init__(self, state: Tensor | None = None) -> None:
        self.state = state

    @property
    def is_explicit(self) -> bool:
        marked = self._explicit_state
        return marked is not None and self.state is not None and marked() is self.state

    def replace_state(self, state: Tensor | None, is_explicit: bool) -> None:
        self.state = state
        if is_explicit and state is not None:
            self._explicit_state = weakref.ref(state)

    def __getstate__(self) -> dict[str, object]:
        state = None if self.state is None else self.state.detach()
        return {"state": state, "system": None, "is_explicit": self.is_explicit}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.replace_state(fields["state"], bool(fields.get("is_explicit")))


@stored_as("BaseReservoirLayer")
class BaseReservoirLayer(RecurrentLayer):
    """Runs a cell over `(batch, time, features)` inputs and stores its state between calls.

    The layer shows the public attributes of its cell, such as `weight_hh`, `weight_feedback`,
    `weight_input`, `bias`, `leak_rate`, `activation`, `feedback_size`, `input_size` and
    `project_inputs`. A weight, `leak_rate`, `activation` or `noise` that is assigned on the layer is
    validated and passed to the cell. Assigning any other of the cell's names, or deleting one,
    raises `AttributeError`. Apply `torch.nn.utils.prune` and `parametrize` to `layer.cell`.

    Args:
        cell: A `ReservoirCell`, used by reference, or the class, registered name or
            `(name, options)` pair of a cell to construct.
        *args: Positional arguments of the cell's constructor.
        trainable: Whether the cell's parameters require gradients. None freezes a newly constructed
            cell and leaves an instance unchanged.
        **options: Keyword arguments of the cell's constructor.

    Attributes:
        cell: The `ReservoirCell`.
        detach_state_between_calls: If True, the default, no gradient reaches earlier calls.

    Raises:
        TypeError: If `cell` does not resolve to a `ReservoirCell`, or an instance is combined with
            constructor arguments.

    Example:
        >>> layer = resdag.layers.BaseReservoirLayer("oscillators", 20, 3, seed=0)
        >>> layer(torch.randn(2, 10, 3)).shape, layer.state.shape
        (torch.Size([2, 10, 20]), torch.Size([2, 40]))
    """

    def __init__(
        self, cell: Spec, *args: object, trainable: bool | None = None, **options: object
    ) -> None:
        super().__init__()
        if not isinstance(cell, ReservoirCell):
            factory, spec_options = resolve("cell", cell)
            cell, trainable = factory(*args, **spec_options, **options), bool(trainable)
        elif args or options:
            raise TypeError(
                "cell is an instance, so it takes no constructor arguments, got "
                f"{len(args)} positional and the keywords {list(options)}"
            )
        self._holder = StateHolder()
        self.cell: ReservoirCell = cell
        self.detach_state_between_calls = True
        if trainable is not None:
            self.cell.requires_grad_(trainable)

    def forward(self, *inputs: Tensor) -> Tensor:
        """Run the cell from the stored state, and store the final state.

        The run starts from the cell's initial state, by default zeros, if there is no stored state
        or the previous call had another batch size.

        Args:
            *inputs: The feedback and any driver, each of shape `(batch, time, features)`.

        Returns:
            A tensor of shape `(batch, time, output_size)`.

        Raises:
            ValueError: If the input count, or a shape, dtype or device, does not match the cell,
                or the batch size does not match a state that was set explicitly.
        """
        name = type(self).__name__
        check_inputs(name, inputs, self.cell.input_sizes)
        for index, x in enumerate(inputs):
            check_dtype_and_device(f"{name}: {get_input_name(index)}", x, self.cell.anchor)
        return self._advance(self.cell, inputs)

    def step_stateless(
        self, inputs: Tensor | Sequence[Tensor], state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Compute one time step without reading or writing the stored state.

        Args:
            inputs: Feedback of shape `(batch, features)`, or a sequence of the feedback and driver.
            state: The current state, of shape `(batch, state_size)`.

        Returns:
            The `(batch, output_size)` output and the next state.

        Raises:
            ValueError: If the input count, or a shape, dtype or device, does not match the cell.

        Example:
            >>> layer = resdag.ESNLayer(20, 3)
            >>> output, state = layer.step_stateless(torch.ones(2, 3), torch.zeros(2, 20))
            >>> output.shape, layer.state
            (torch.Size([2, 20]), None)
        """
        frames = [x.unsqueeze(-2) for x in convert_to_tuple(inputs)]
        check_inputs("step_stateless", frames, self.cell.input_sizes)
        for x in (*frames, state):
            check_dtype_and_device("step_stateless: each tensor", x, self.cell.anchor)
        if state.shape != (shape := (len(frames[0]), self.cell.state_size)):
            raise ValueError(
                f"step_stateless: state must have shape {shape}, got {tuple(state.shape)}"
            )
        output, state = self.cell(refresh_weights(self.cell).project_inputs(frames)[:, 0], state)
        return output, state

    @property
    def output_size(self) -> int:
        """The number of output features."""
        return self.cell.output_size

    @property
    def spectral_radius(self) -> float:
        """The largest modulus of an eigenvalue of the present `weight_hh`, to 0.1%."""
        from scipy import sparse  # slow to import

        from resdag.weights.spectrum import compute_spectral_radius

        refresh_weights(self.cell)
        weight = self.weight_hh.detach().to("cpu", torch.float64).to_sparse_coo().coalesce()
        # NumPy views of a sparse weight's own memory would count as writes to it.
        values, indices = weight.values().clone().numpy(), weight.indices().clone().numpy()
        return compute_spectral_radius(sparse.coo_array((values, indices), tuple(weight.shape)))

    @property
    def trainable(self) -> bool:
        """Whether any parameter of the cell requires gradients. Assignment applies to all."""
        return any(parameter.requires_grad for parameter in self.cell.parameters())

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self.cell.requires_grad_(trainable)

    @property
    def state(self) -> Tensor | None:
        """The stored `(batch, state_size)` state, not a copy, or None before first use."""
        return self._holder.state

    @state.setter
    def state(self, state: Tensor | None) -> None:
        self._store_explicit_state(None if state is None else self.conform_state(state))

    @property
    def has_explicit_state(self) -> bool:
        """Whether the state was set by the caller, and no call has advanced it since."""
        return self._holder.is_explicit

    def _store_explicit_state(self, state: Tensor | None) -> None:
        self.store_state(state)
        self._holder.replace_state(self.state, is_explicit=True)

    def get_state(self) -> Tensor | None:
        """Return a copy of the stored state, or None if there is none."""
        return None if self.state is None else self.state.clone()

    def set_state(self, state: Tensor) -> None:
        """Store a copy of `state`, converted to the layer's device and dtype.

        The copy is detached if `detach_state_between_calls`. The next call raises `ValueError` at
        another batch size. Assigning `state` does the same.

        Args:
            state: A tensor of shape `(batch, state_size)`.

        Raises:
            ValueError: If `state` has another shape.

        Example:
            >>> layer = resdag.ESNLayer(2, 1)
            >>> layer.set_state(torch.ones(1, 2))
            >>> layer.get_state().tolist()
            [[1.0, 1.0]]
        """
        self._store_explicit_state(self.conform_state(state))

    def conform_state(self, state: Tensor) -> Tensor:
        """Return a copy of `state` on the layer's device and with its dtype, without storing it.

        Args:
            state: A tensor of shape `(batch, state_size)`.

        Raises:
            ValueError: If `state` has another shape.
        """
        state = torch.as_tensor(state)
        if state.ndim != 2 or state.shape[1] != self.cell.state_size or not len(state):
            raise ValueError(
                f"{type(self.cell).__name__} expects a state of shape (batch, "
                f"{self.cell.state_size}), got {tuple(state.shape)}"
            )
        return state.to(*self.reference_device_dtype(), copy=True)

    def create_initial_state(self, batch_size: int) -> Tensor:
        """Create the state that a run starts from after a reset, without storing it.

        Args:
            batch_size: The number of rows, at least 1.

        Returns:
            The cell's initial state, by default zeros, of shape `(batch_size, state_size)`.

        Raises:
            ValueError: If the cell's `create_initial_state` returns another shape.
        """
        cell, batch_size = self.cell, validate_integer("batch_size", batch_size)
        if (state := cell.create_initial_state(batch_size)) is None:
            return cell.anchor.new_zeros(batch_size, cell.state_size)
        if state.shape != (expected := (batch_size, cell.state_size)):
            raise ValueError(
                f"{type(cell).__name__}.create_initial_state must return shape {expected}, "
                f"got {tuple(state.shape)}"
            )
        return self.conform_state(state)

    def reset_state(self, batch_size: int | None = None) -> None:
        """Clear the stored state, so that the next call starts from the cell's initial state.

        Args:
            batch_size: If given, store the initial state for this batch size instead of None.
        """
        # Not detached: a trainable initial state receives the gradient of the next call.
        self._holder.state = None if batch_size is None else self.create_initial_state(batch_size)

    def set_random_state(
        self,
        batch_size: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Store a standard normal state, drawn from torch's global generator.

        As after `set_state`, the next call raises `ValueError` at another batch size.

        Args:
            batch_size: Batch size of the state, or None to keep that of the stored state.
            device: Device of the state, or None for the layer's.
            dtype: Dtype of the state, or None for the layer's.

        Raises:
            RuntimeError: If `batch_size` is None and there is no stored state.
        """
        if batch_size is None:
            if self.state is None:
                raise RuntimeError("batch_size is required while the layer has no state, got None")
            batch_size = len(self.state)
        shape = validate_integer("batch_size", batch_size), self.cell.state_size
        anchor = self.cell.anchor
        self._store_explicit_state(
            torch.randn(shape, device=device or anchor.device, dtype=dtype or anchor.dtype)
        )

    def reference_device_dtype(self) -> tuple[torch.device, torch.dtype]:
        """Return the device and dtype that inputs must have."""
        return self.cell.anchor.device, self.cell.anchor.dtype

    def store_state(self, state: Tensor | None) -> None:
        """Store `state` without validating or copying it, detached if `detach_state_between_calls`.

        Args:
            state: A tensor of shape `(batch, state_size)`, or None.
        """
        if state is not None and state.requires_grad and self.detach_state_between_calls:
            state = state.detach()
        self._holder.state = state

    def get_cell_system(self) -> CellSystem:
        holder, cell = self._holder, self.cell
        if holder.system is None or holder.system.cell is not cell:
            holder.system = CellSystem(cell)
        return holder.system

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.state is not None:
            self._holder.replace_state(fn(self.state), self.has_explicit_state)
        return super()._apply(fn, recurse)  # type: ignore[no-any-return, no-untyped-call]

    def __getattr__(self, name: str) -> Any:
        modules = vars(self).get("_modules", ())
        if name in modules:  # hot path: `cell`
            return modules[name]
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "cell" not in modules:
                raise
        return getattr(self.cell, name)

    def __dir__(self) -> list[str]:
        cell_names = (name for name in dir(self.cell) if not name.startswith("_"))
        return sorted({*super().__dir__(), *cell_names})  # type: ignore[no-untyped-call]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "cell":
            self._replace_cell(value)
        elif name in _OWN_ATTRIBUTES:
            super().__setattr__(name, value)
        elif getattr(getattr(type(self), name, None), "fset", None):
            object.__setattr__(self, name, value)  # torch would register an nn.Parameter instead
        elif self._is_cell_attribute(name):
            assign_cell_attribute(self.cell, name, value)
        else:
            super().__setattr__(name, value)

    def _replace_cell(self, cell: ReservoirCell) -> None:
        if not isinstance(cell, ReservoirCell):
            raise TypeError(f"cell must be a ReservoirCell, got {type(cell).__name__}")
        if self.state is not None and self.state.shape[1] != cell.state_size:
            raise ValueError(
                f"cell must have the stored state's size, {self.state.shape[1]}, got "
                f"state_size={cell.state_size}. Call reset_state first"
            )
        super().__setattr__("cell", cell)

    def __delattr__(self, name: str) -> None:
        self._reject_cell_attribute(name, "deleted")
        super().__delattr__(name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Add a parameter to the layer itself.

        Args:
            name: A name that the cell does not use.
            param: The parameter, or None.

        Raises:
            AttributeError: If `name` belongs to the cell, as when the layer is pruned.
        """
        self._reject_cell_attribute(name.removesuffix("_orig"), "registered or pruned")
        super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a buffer to the layer itself.

        Args:
            name: A name that the cell does not use.
            tensor: The buffer, or None.
            persistent: Whether it is part of `state_dict`.

        Raises:
            AttributeError: If `name` belongs to the cell.
        """
        self._reject_cell_attribute(name, "registered")
        super().register_buffer(name, tensor, persistent)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        """Add a submodule to the layer itself.

        Args:
            name: A name that the cell does not use.
            module: The submodule, or None.

        Raises:
            AttributeError: If `name` belongs to the cell.
        """
        self._reject_cell_attribute(name, "registered")
        super().add_module(name, module)

    def _is_cell_attribute(self, name: str) -> bool:
        if name in _OWN_ATTRIBUTES or name.startswith("_"):
            return False
        cell = vars(self).get("_modules", {}).get("cell")
        return cell is not None and (
            name in _CELL_ATTRIBUTES
            or hasattr(cell, name)
            or name in get_constructor_arguments(cell.__class__)
        )

    def _reject_cell_attribute(self, name: str, action: str) -> None:
        if self._is_cell_attribute(name):
            raise AttributeError(f"{name} cannot be {action} on the layer; use layer.cell instead")


@stored_as("ESNLayer")
class ESNLayer(BaseReservoirLayer):
    """A leaky echo state network: `h = (1 - a) h + a f(W_fb x + W_in u + W_hh h + b)`.

    A topology, initializer or activation is a registered name, a `(name, options)` pair, a callable
    or, for weights, an array. Above 4,096 units, a sparse `weight_hh` is a sparse tensor.
    `BaseReservoirLayer` describes the attributes, and which of them can be assigned.

    Args:
        reservoir_size: Number of units.
        feedback_size: Number of feedback features.
        input_size: Number of driver features, or None for no driver.
        spectral_radius: Spectral radius of `W_hh`, or None to leave the topology unscaled.
        leak_rate: The rate `a` in (0, 1]: a scalar or one value per unit.
        activation: The function `f`.
        bias: If False, omit `b`.
        trainable: If True, the weights require gradients.
        topology: Generator of `W_hh`, or None for `"diagonals"`.
        feedback_initializer: Generator of `W_fb`, or None for `"fan_in"`.
        input_initializer: Generator of `W_in`, or None for `"fan_in"`.
        seed: Seed of the weights and the `noise`. If None, torch's global generator governs.
        **options: `feedback_scale`, `input_scale`, `bias_scale` and `dtype`, as in `NetworkCell`,
            and `noise`, as in `ESNCell`.

    Raises:
        ValueError: If an argument is out of range, or `spectral_radius` cannot be obtained.

    Example:
        >>> layer = resdag.ESNLayer(20, feedback_size=3, input_size=1, leak_rate=0.5, seed=0)
        >>> layer(torch.randn(2, 10, 3), torch.randn(2, 10, 1)).shape
        torch.Size([2, 10, 20])
    """

    weight_hh: nn.Parameter
    weight_feedback: nn.Parameter
    weight_input: nn.Parameter | None
    bias: nn.Parameter | None
    leak_rate: float | Tensor
    activation: Spec
    noise: float
    reservoir_size: int
    feedback_size: int
    input_size: int | None

    def __init__(
        self,
        reservoir_size: int,
        feedback_size: int,
        input_size: int | None = None,
        spectral_radius: float | None = 0.9,
        leak_rate: float | Sequence[float] | Tensor = 1.0,
        activation: Spec = "tanh",
        bias: bool = True,
        trainable: bool = False,
        topology: Spec = None,
        feedback_initializer: Spec = None,
        input_initializer: Spec = None,
        seed: int | None = None,
        **options: object,
    ) -> None:
        super().__init__(
            "resdag-core:esn",
            reservoir_size,
            feedback_size,
            input_size,
            spectral_radius=spectral_radius,
            leak_rate=leak_rate,
            activation=activation,
            bias=bias,
            trainable=trainable,
            topology=topology,
            feedback_initializer=feedback_initializer,
            input_initializer=input_initializer,
            seed=seed,
            **options,
        )


@stored_as("NGReservoirLayer")
class NGReservoirLayer(BaseReservoirLayer):
    """Next-generation reservoir computing: monomials of delayed inputs. See `NGCell`.

    Args:
        feedback_size: Number of feedback features.
        input_size: Number of driver features, or None for no driver.
        delays: Number of time steps that the monomials combine, including the current one.
        stride: Distance between those time steps.
        degree: The maximum degree, to use every degree from 1 up to it, or a sequence of degrees.
        dtype: Floating-point dtype, or None for torch's default.
        constant: If True, the first feature is 1, for a readout without a bias.
        linear: If False, omit the terms of degree 1.

    Example:
        >>> layer = resdag.layers.NGReservoirLayer(1, delays=2, degree=2)
        >>> layer(torch.tensor([[[2.0], [3.0]]]))[0, -1].tolist()
        [3.0, 2.0, 9.0, 6.0, 4.0]
    """

    def __init__(
        self,
        feedback_size: int,
        input_size: int | None = None,
        delays: int = 2,
        stride: int = 1,
        degree: int | Sequence[int] = 2,
        dtype: torch.dtype | None = None,
        *,
        constant: bool = False,
        linear: bool = True,
    ) -> None:
        super().__init__(
            NGCell(
                feedback_size,
                input_size,
                delays=delays,
                stride=stride,
                degree=degree,
                constant=constant,
                linear=linear,
                dtype=dtype,
            )
        )
