"""The cell interface: a reservoir is one pure step function, written in torch."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from resdag._checks import validate_integer
from resdag._registry.components import BASE_CLASSES
from resdag.storage.schema import is_undeclared_attribute, stored_as
from resdag.weights.sparse import share_sparse_edits


@stored_as("ReservoirCell")
class ReservoirCell(nn.Module, ABC):
    """Base class for one step of a reservoir. `BaseReservoirLayer` adds the state and time loop.

    Subclasses implement `forward`, and override `project_inputs` for any computation that does not
    depend on the state. Neither method may mutate its arguments or the cell. The state is one flat
    vector, which starts at zero unless `create_initial_state` is overridden.

    Args:
        state_size: Length of the state vector.
        feedback_size: Number of feedback features.
        input_size: Number of driver features, or None for no driver.
        output_size: Number of output features, or None for `state_size`.
        dtype: Floating-point dtype, or None for torch's default.

    Example:
        >>> class Integrator(resdag.layers.ReservoirCell):
        ...     def forward(self, drive, state):
        ...         return state + drive, state + drive
        >>> layer = resdag.layers.BaseReservoirLayer(Integrator(1, 1))
        >>> layer(torch.ones(1, 3, 1)).flatten().tolist()
        [1.0, 2.0, 3.0]
    """

    anchor: Tensor

    def __init__(
        self,
        state_size: int,
        feedback_size: int,
        input_size: int | None = None,
        output_size: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.state_size = validate_integer("state_size", state_size)
        self.feedback_size = validate_integer("feedback_size", feedback_size)
        self.input_size = validate_integer("input_size", input_size) if input_size else None
        self.output_size = self.state_size if output_size is None else output_size
        # Follows `.to()`, so that a cell without weights has a device and a dtype too.
        self.register_buffer("anchor", torch.zeros(1, dtype=dtype), persistent=False)

    @property
    def input_sizes(self) -> tuple[int, ...]:
        """The feature counts of the feedback and, if there is one, the driver."""
        return (self.feedback_size, self.input_size) if self.input_size else (self.feedback_size,)

    def project_inputs(self, inputs: Sequence[Tensor]) -> Tensor:
        """Compute the drive of each time step independently. By default, concatenate the inputs.

        Args:
            inputs: The feedback and any driver, each of shape `(..., features)`.

        Returns:
            The drive, of shape `(..., drive_size)`.
        """
        return torch.cat(list(inputs), -1)

    def create_initial_state(self, batch_size: int) -> Tensor | None:
        """Create the state that a run starts from after a reset.

        Args:
            batch_size: The number of rows.

        Returns:
            A `(batch_size, state_size)` tensor, or None (the default) for zeros.
        """
        return None

    @abstractmethod
    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Advance the state by one time step.

        Args:
            drive: One time step of `project_inputs`, of shape `(batch, drive_size)`.
            state: The current state, of shape `(batch, state_size)`.

        Returns:
            The `(batch, output_size)` output and the next state.
        """

    def __setattr__(self, name: str, value: Any) -> None:
        # A user's subclass may store any of its arguments, but a built-in cell would never read one.
        is_argument = name == "trainable" or name in get_constructor_arguments(self.__class__)
        if is_argument and is_undeclared_attribute(type(self), name):
            raise create_missing_attribute_error(self, name)
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Add a parameter. In-place edits to the aliases of a sparse one then apply to it.

        Args:
            name: The attribute name.
            param: The parameter, or None.
        """
        super().register_parameter(name, share_sparse_edits(param))

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for weight in self.parameters(recurse=False):  # files store plain sparse tensors
            share_sparse_edits(weight)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        for weight in self.parameters():
            if weight.is_sparse and id(weight) not in memo:  # torch cannot deep-copy these
                memo[id(weight)] = nn.Parameter(weight.detach().clone(), weight.requires_grad)
        for value in vars(self).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # a hook recomputes a pruned weight
                memo[id(value)] = value.detach().clone()
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__setstate__(copy.deepcopy(nn.Module.__getstate__(self), memo))
        return clone

    def extra_repr(self) -> str:
        """Return the input and output sizes, for `repr`."""
        input_sizes = " + ".join(map(str, self.input_sizes))
        return f"{input_sizes} -> {self.output_size}"


@lru_cache(256)
def get_constructor_arguments(cls: type) -> frozenset[str]:
    """Return the named constructor arguments of a cell class and its base classes."""
    constructors = (vars(base).get("__init__") for base in cls.__mro__)
    specs = [inspect.getfullargspec(f) for f in constructors if inspect.isfunction(f)]
    return frozenset(name for spec in specs for name in (*spec.args[1:], *spec.kwonlyargs))


def create_missing_attribute_error(cell: ReservoirCell, name: str) -> AttributeError:
    return AttributeError(
        f"{type(cell).__name__} has no attribute {name!r} to assign. A constructor argument that "
        "is not stored applies only at construction; edit the weights instead"
    )


BASE_CLASSES["cell"] = ReservoirCell
