"""Cells that integrate a differential equation. The time unit is one step of the input."""

import math
from typing import Any

import torch
from torch import Tensor

from resdag._checks import validate_integer, validate_positive
from resdag.layers.cells.network import NetworkCell
from resdag.storage.schema import stored_as
from resdag.weights import Spec, WeightSource


@stored_as("ContinuousCell")
class ContinuousCell(NetworkCell):
    """A continuous-time reservoir (Lu, Hunt and Ott 2018): `τ dh/dt = -h + f(drive + W_hh h)`.

    The input is constant within a step, which is integrated by the classical Runge-Kutta method.

    Args:
        reservoir_size: Number of units.
        feedback_size: Number of feedback features.
        input_size: Number of driver features, or None for no driver.
        time_constant: `τ` in steps, at least 0.01.
        substeps: Minimum number of Runge-Kutta substeps per step. More are used if a substep would
            be longer than `τ`.
        **options: Keyword arguments of `NetworkCell`.

    Example:
        >>> layer = resdag.layers.BaseReservoirLayer("continuous", 20, 3, time_constant=4.0)
        >>> layer(torch.randn(1, 10, 3)).shape
        torch.Size([1, 10, 20])
    """

    def __init__(
        self,
        reservoir_size: int,
        feedback_size: int,
        input_size: int | None = None,
        *,
        time_constant: float = 2.0,
        substeps: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(reservoir_size, feedback_size, input_size, **options)
        if validate_positive("time_constant", time_constant) < 0.01:
            raise ValueError(f"time_constant must be at least 0.01 steps, got {time_constant}")
        self.time_constant = float(time_constant)
        self.substeps = validate_integer("substeps", substeps)

    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        def compute_derivative(h: Tensor) -> Tensor:
            return self.respond(drive, h) - h

        substep_count = max(self.substeps, math.ceil(1 / self.time_constant))
        dt = 1 / (substep_count * self.time_constant)
        for _ in range(substep_count):
            k1 = compute_derivative(state)
            k2 = compute_derivative(state + dt / 2 * k1)
            k3 = compute_derivative(state + dt / 2 * k2)
            k4 = compute_derivative(state + dt * k3)
            state = state + dt / 6 * (k1 + 2 * (k2 + k3) + k4)
        return state, state


@stored_as("OscillatorCell")
class OscillatorCell(NetworkCell):
    """The random oscillators network (Ceni et al. 2024): `y'' = f(drive + W_hh y) - γ y - ε y'`.

    A step updates the velocity and then the position, which is the output.

    Args:
        reservoir_size: Number of units.
        feedback_size: Number of feedback features.
        input_size: Number of driver features, or None for no driver.
        dt: Positive step size.
        stiffness: The `(low, high)` range from which each unit's `γ` is drawn uniformly.
        damping: The `(low, high)` range from which each unit's `ε` is drawn uniformly.
        seed: Seed of the weights. If None, it is drawn from torch's global generator.
        **options: Keyword arguments of `NetworkCell`.

    Raises:
        ValueError: If a range violates `0 <= low <= high`, or the integration would be unstable:
            `dt² * stiffness[1] + 2 * dt * damping[1] >= 4`.

    Example:
        >>> layer = resdag.layers.BaseReservoirLayer("oscillators", 20, 3, dt=0.2)
        >>> layer(torch.randn(1, 10, 3)).shape
        torch.Size([1, 10, 20])
    """

    variables = 2

    def __init__(
        self,
        reservoir_size: int,
        feedback_size: int,
        input_size: int | None = None,
        *,
        dt: float = 0.5,
        stiffness: tuple[float, float] = (1.0, 2.0),
        damping: tuple[float, float] = (1.0, 2.0),
        seed: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(reservoir_size, feedback_size, input_size, seed=seed, **options)
        self.dt = validate_positive("dt", dt)
        for name, bounds in (("stiffness", stiffness), ("damping", damping)):
            if torch.as_tensor(bounds).shape != (2,) or not 0 <= bounds[0] <= bounds[1]:
                raise ValueError(f"{name} must be a range with 0 <= low <= high, got {bounds}")
        if (stability_measure := dt**2 * stiffness[1] + 2 * dt * damping[1]) >= 4:
            raise ValueError(
                "dt² * stiffness[1] + 2 * dt * damping[1] must be below 4 for a stable "
                f"integration, got {stability_measure:g}"
            )
        weights = WeightSource(seed, self.anchor.dtype, stream=1)
        self.stiffness = weights.uniform(reservoir_size, *stiffness)
        self.damping = weights.uniform(reservoir_size, *damping)

    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        position, velocity = state.chunk(2, -1)
        force = self.respond(drive, position) - self.stiffness * position - self.damping * velocity
        velocity = velocity + self.dt * force
        position = position + self.dt * velocity
        return position, torch.cat([position, velocity], -1)


@stored_as("SpikingCell")
class SpikingCell(NetworkCell):
    """A liquid state machine of leaky integrate-and-fire units (Maass, Natschläger, Markram 2002).

    The voltage relaxes towards the current `f(drive + W_hh spikes)`. The output is the spike train,
    exponentially smoothed.

    Args:
        reservoir_size: Number of units.
        feedback_size: Number of feedback features.
        input_size: Number of driver features, or None for no driver.
        membrane_time: Time constant of the voltage, in steps.
        trace_time: Time constant of the output smoothing, in steps.
        threshold: Voltage above which a unit spikes and resets to 0.
        surrogate_slope: Slope of the sigmoid that provides the spikes' surrogate gradient. At 0,
            spikes have no gradient.
        activation: The function `f`.
        **options: Keyword arguments of `NetworkCell`.

    Example:
        >>> layer = resdag.layers.BaseReservoirLayer("spiking", 20, 3, threshold=0.3)
        >>> layer(torch.randn(1, 10, 3)).shape
        torch.Size([1, 10, 20])
    """

    variables = 3

    def __init__(
        self,
        reservoir_size: int,
        feedback_size: int,
        input_size: int | None = None,
        *,
        membrane_time: float = 2.0,
        trace_time: float = 5.0,
        threshold: float = 0.2,
        surrogate_slope: float = 0.0,
        activation: Spec = "identity",
        **options: Any,
    ) -> None:
        super().__init__(
            reservoir_size, feedback_size, input_size, activation=activation, **options
        )
        self.membrane_time = validate_positive("membrane_time", membrane_time)
        self.trace_time = validate_positive("trace_time", trace_time)
        self.threshold = validate_positive("threshold", threshold)
        self.surrogate_slope = validate_positive(
            "surrogate_slope", surrogate_slope, allow_zero=True
        )

    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        voltage, spikes, trace = state.chunk(3, -1)
        voltage = voltage.lerp(self.respond(drive, spikes), -math.expm1(-1 / self.membrane_time))
        spikes = (voltage > self.threshold).to(voltage.dtype)
        if self.surrogate_slope and torch.is_grad_enabled():
            surrogate = (self.surrogate_slope * (voltage - self.threshold)).sigmoid()
            spikes = spikes + (surrogate - surrogate.detach())
        trace = trace.lerp(spikes, -math.expm1(-1 / self.trace_time))
        return trace, torch.cat([voltage * (1 - spikes), spikes, trace], -1)
