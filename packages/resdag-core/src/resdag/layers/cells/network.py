"""The base class of cells with random input, recurrent and bias weights and an activation."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from resdag._checks import validate_integer, validate_positive
from resdag.layers.cells.base import ReservoirCell
from resdag.storage.schema import stored_as
from resdag.weights import Spec, WeightSource, resolve
from resdag.weights.channels import separate_channels
from resdag.weights.sparse import share_sparse_edits


def interpolate_state(previous: Tensor, target: Tensor, rate: float | Tensor) -> Tensor:
    """Return `(1 - rate) previous + rate target`, for a scalar or per-unit `rate`."""
    if isinstance(rate, Tensor):
        return previous.lerp(target.to(previous), rate.to(previous))
    return target if rate == 1 else previous.lerp(target.to(previous), rate)


@stored_as("NetworkCell")
class NetworkCell(ReservoirCell):
    """Base class for cells whose units compute `f(W_fb x + W_in u + W_hh h + b)`.

    Subclasses implement `forward`, create additional weights in `draw_weights`, and set the class
    attribute `variables` to the number of state variables per unit if that exceeds 1.

    A topology, initializer or activation is a registered name, a `(name, options)` pair, a callable
    or, for weights, an array. If deterministic initializers would give the feedback and the driver
    the same weights, `W_fb` and `W_in` are the columns of one matrix for all channels.

    Args:
        reservoir_size: Number of units.
        feedback_size: Number of feedback features.
        input_size: Number of driver features, or None for no driver.
        spectral_radius: Spectral radius of `W_hh`, or None to leave the topology unscaled.
        activation: The function `f`.
        bias: If False, omit `b`.
        topology: Generator of `W_hh`, or None for `"diagonals"`.
        feedback_initializer: Generator of `W_fb`, or None for `"fan_in"`.
        input_initializer: Generator of `W_in`, or None for `"fan_in"`.
        feedback_scale: Multiplier of `W_fb`: a scalar or one value per feature.
        input_scale: Multiplier of `W_in`: a scalar or one value per feature.
        bias_scale: `b` is uniform within `±bias_scale`.
        seed: Seed of the weights. If None, it is drawn from torch's global generator.
        dtype: Floating-point dtype, or None for torch's default.

    Raises:
        ValueError: If an argument is out of range, or `spectral_radius` cannot be obtained.

    Example:
        >>> class ElmanCell(resdag.layers.NetworkCell):
        ...     def forward(self, drive, state):
        ...         state = self.respond(drive, state)
        ...         return state, state
        >>> ElmanCell(20, 3, seed=0).weight_feedback.shape
        torch.Size([20, 3])
    """

    variables = 1

    def __init__(
        self,
        reservoir_size: int,
        feedback_size: int,
        input_size: int | None = None,
        *,
        spectral_radius: float | None = 0.9,
        activation: Spec = "tanh",
        bias: bool = True,
        topology: Spec = None,
        feedback_initializer: Spec = None,
        input_initializer: Spec = None,
        feedback_scale: float | Sequence[float] = 1.0,
        input_scale: float | Sequence[float] = 1.0,
        bias_scale: float = 1.0,
        seed: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        size = self.reservoir_size = validate_integer("reservoir_size", reservoir_size)
        super().__init__(self.variables * size, feedback_size, input_size, size, dtype)
        validate_positive("bias_scale", bias_scale, allow_zero=True)
        self.activation: Spec = activation
        if not callable(resolve("activation", activation)[0]):
            raise TypeError(f"activation must be a name or a callable, got {activation!r}")
        weights = WeightSource(seed, dtype)
        self.weight_hh = weights.recurrent(size, topology, spectral_radius)
        self.weight_feedback = weights.input(
            size, feedback_size, feedback_initializer, feedback_scale
        )
        self.bias = weights.uniform(size, -bias_scale, bias_scale) if bias else None
        self.weight_input: nn.Parameter | None = None
        if input_size:
            self.weight_input = weights.input(size, input_size, input_initializer, input_scale)
            if matrices := separate_channels(
                (self.weight_feedback, self.weight_input), (feedback_initializer, input_initializer)
            ):
                self.weight_feedback = weights.input(
                    size, feedback_size, matrices[0], feedback_scale
                )
                self.weight_input = weights.input(size, input_size, matrices[1], input_scale)
        self.draw_weights(weights)

    def draw_weights(self, weights: WeightSource) -> None:
        """Create a subclass's additional weights. Called at the end of `NetworkCell.__init__`.

        Args:
            weights: The seeded source of the base class's weights.
        """

    def project_inputs(self, inputs: Sequence[Tensor]) -> Tensor:
        """Compute the drive `W_fb x + W_in u + b`.

        Args:
            inputs: The feedback `x` and any driver `u`, each of shape `(..., features)`.

        Returns:
            A tensor of shape `(..., reservoir_size)`.
        """
        drive = linear(inputs[0], self.weight_feedback, self.bias)
        return drive if self.weight_input is None else drive + linear(inputs[1], self.weight_input)

    def activate(self, x: Tensor) -> Tensor:
        """Return `f(x)`, where `f` is the cell's current `activation`.

        Args:
            x: Pre-activations of shape `(..., reservoir_size)`.
        """
        function, options = resolve("activation", self.activation)
        activated: Tensor = function(x, **options)
        return activated

    def respond(self, drive: Tensor, units: Tensor) -> Tensor:
        """Return `f(drive + W_hh units)`.

        Args:
            drive: External input of each unit, of shape `(batch, reservoir_size)`.
            units: Recurrent input, of the same shape.
        """
        return self.activate(drive + linear(units, self.weight_hh))

    def per_unit_rate(self, name: str, value: float | Sequence[float] | Tensor) -> float | Tensor:
        """Validate a rate in (0, 1].

        Args:
            name: Parameter name for the error message.
            value: A scalar or one value per unit.

        Returns:
            A float, or a float64 copy of shape `(reservoir_size,)`.

        Raises:
            ValueError: If `value` has another shape or is out of range.
        """
        rates = torch.as_tensor(value, dtype=torch.float64)
        if (
            rates.shape not in ((), (self.reservoir_size,))
            or not ((rates > 0) & (rates <= 1)).all()
        ):
            raise ValueError(
                f"{name} must be in (0, 1], as a scalar or {self.reservoir_size} per-unit values, "
                f"got {value}"
            )
        return float(rates) if rates.ndim == 0 else rates.detach().to(self.anchor.device, copy=True)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for weight in self.parameters(recurse=False):  # a change of device can replace parameters
            share_sparse_edits(weight)
        # Per-unit rates follow the device and stay in float64. No state_dict could restore meta ones.
        for name, value in vars(self).items() if not self.anchor.is_meta else ():
            if isinstance(value, Tensor) and value.shape == (self.reservoir_size,):
                vars(self)[name] = value.to(self.anchor.device)
        return self
