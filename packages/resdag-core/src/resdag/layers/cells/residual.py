"""Cells that add a nonlinear response to a linear skip connection of the state."""

from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from resdag._checks import validate_positive
from resdag.layers.cells.network import NetworkCell, interpolate_state
from resdag.storage.schema import stored_as
from resdag.weights import Spec, WeightSource


@stored_as("ES2NCell")
class ES2NCell(NetworkCell):
    """The edge-of-stability ESN (Ceni and Gallicchio 2023).

    `h = (1 - b) O h + b f(drive + W_hh h)`.

    Args:
        reservoir_size: Number of units.
        feedback_size: Number of feedback features.
        input_size: Number of driver features, or None for no driver.
        proximity: The rate `b` in (0, 1]. Smaller values move the Jacobian's eigenvalues closer to
            the unit circle.
        skip: Topology of `O`, unscaled. `"cycle"` costs O(N) per step, `"orthogonal"` O(N²).
        seed: Seed of the weights. If None, it is drawn from torch's global generator.
        **options: Keyword arguments of `NetworkCell`.

    Example:
        >>> layer = resdag.layers.BaseReservoirLayer("es2n", 20, 3, skip="cycle")
        >>> layer(torch.randn(1, 10, 3)).shape
        torch.Size([1, 10, 20])
    """

    def __init__(
        self,
        reservoir_size: int,
        feedback_size: int,
        input_size: int | None = None,
        *,
        proximity: float = 0.1,
        skip: Spec = "orthogonal",
        seed: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(reservoir_size, feedback_size, input_size, seed=seed, **options)
        self.proximity = self.per_unit_rate("proximity", proximity)
        self.weight_skip = WeightSource(seed, self.anchor.dtype, stream=1).recurrent(
            reservoir_size, skip
        )

    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        state = interpolate_state(
            linear(state, self.weight_skip), self.respond(drive, state), self.proximity
        )
        return state, state


@stored_as("ResidualCell")
class ResidualCell(NetworkCell):
    """The residual ESN (Ceni and Gallicchio 2024): `h = a O h + b f(drive + W_hh h)`.

    Args:
        reservoir_size: Number of units.
        feedback_size: Number of feedback features.
        input_size: Number of driver features, or None for no driver.
        skip_gain: The non-negative coefficient `a`.
        response_gain: The positive coefficient `b`.
        skip: Topology of `O`, unscaled. The paper uses `"orthogonal"`, `"cycle"` and `"identity"`.
        seed: Seed of the weights. If None, it is drawn from torch's global generator.
        **options: Keyword arguments of `NetworkCell`.

    Example:
        >>> layer = resdag.layers.BaseReservoirLayer("residual", 20, 3, skip_gain=0.8)
        >>> layer(torch.randn(1, 10, 3)).shape
        torch.Size([1, 10, 20])
    """

    def __init__(
        self,
        reservoir_size: int,
        feedback_size: int,
        input_size: int | None = None,
        *,
        skip_gain: float = 0.5,
        response_gain: float = 0.5,
        skip: Spec = "orthogonal",
        seed: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(reservoir_size, feedback_size, input_size, seed=seed, **options)
        self.skip_gain = validate_positive("skip_gain", skip_gain, allow_zero=True)
        self.response_gain = validate_positive("response_gain", response_gain)
        self.weight_skip = WeightSource(seed, self.anchor.dtype, stream=1).recurrent(
            reservoir_size, skip
        )

    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        skip_term = self.skip_gain * linear(state, self.weight_skip)
        state = skip_term + self.response_gain * self.respond(drive, state)
        return state, state


@stored_as("EulerCell")
class EulerCell(NetworkCell):
    """The Euler state network (Gallicchio 2024): `h = h + dt f(drive + (W_hh - diffusion I) h)`.

    With an antisymmetric `W_hh` and a small `dt`, the effect of past inputs neither decays nor
    grows, which suits the classification of whole sequences.

    Args:
        reservoir_size: Number of units.
        feedback_size: Number of feedback features.
        input_size: Number of driver features, or None for no driver.
        dt: Positive step size of the Euler method.
        diffusion: Non-negative damping coefficient.
        topology: Generator of `W_hh`, or None for `"antisymmetric"`.
        **options: Keyword arguments of `NetworkCell`.

    Example:
        >>> layer = resdag.layers.BaseReservoirLayer("euler", 20, 3, dt=0.05)
        >>> layer(torch.randn(1, 10, 3)).shape
        torch.Size([1, 10, 20])
    """

    def __init__(
        self,
        reservoir_size: int,
        feedback_size: int,
        input_size: int | None = None,
        *,
        dt: float = 0.1,
        diffusion: float = 0.1,
        topology: Spec = None,
        **options: Any,
    ) -> None:
        topology = "antisymmetric" if topology is None else topology
        super().__init__(reservoir_size, feedback_size, input_size, topology=topology, **options)
        self.dt = validate_positive("dt", dt)
        self.diffusion = validate_positive("diffusion", diffusion, allow_zero=True)

    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        state = state + self.dt * self.respond(drive - self.diffusion * state, state)
        return state, state
