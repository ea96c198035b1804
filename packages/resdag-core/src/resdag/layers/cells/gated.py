"""The gated echo state network."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from resdag._checks import validate_positive
from resdag.layers.cells.network import NetworkCell
from resdag.storage.schema import stored_as
from resdag.weights import Spec, WeightSource


@stored_as("GatedCell")
class GatedCell(NetworkCell):
    """An ESN with the gates of a GRU, all random (Di Sarli, Gallicchio and Micheli 2020).

    `h = z h + (1 - z) f(drive + W_hh (r h))`. The reset gate `r` and the update gate `z` each have
    the form `sigmoid(V [x, u] + U h)`.

    Args:
        reservoir_size: Number of units.
        feedback_size: Number of feedback features.
        input_size: Number of driver features, or None for no driver.
        gate_scale: Multiplier of each `V`.
        gate_radius: Spectral radius of each `U`.
        gate_topology: Generator of each `U`, or None for `"diagonals"`.
        seed: Seed of the weights. If None, it is drawn from torch's global generator.
        **options: Keyword arguments of `NetworkCell`.

    Example:
        >>> layer = resdag.layers.BaseReservoirLayer("gated", 20, 3, gate_radius=0.5)
        >>> layer(torch.randn(1, 10, 3)).shape
        torch.Size([1, 10, 20])
    """

    def __init__(
        self,
        reservoir_size: int,
        feedback_size: int,
        input_size: int | None = None,
        *,
        gate_scale: float = 1.0,
        gate_radius: float = 0.9,
        gate_topology: Spec = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(reservoir_size, feedback_size, input_size, seed=seed, **options)
        validate_positive("gate_radius", gate_radius, allow_zero=True)
        weights = WeightSource(seed, self.anchor.dtype, stream=1)
        self.weight_gates = weights.input(
            2 * reservoir_size, sum(self.input_sizes), None, gate_scale
        )
        self.weight_reset = weights.recurrent(reservoir_size, gate_topology, gate_radius)
        self.weight_update = weights.recurrent(reservoir_size, gate_topology, gate_radius)

    def project_inputs(self, inputs: Sequence[Tensor]) -> Tensor:
        """Compute the input terms of the units, the reset gate and the update gate.

        Args:
            inputs: The feedback and any driver, each of shape `(..., features)`.

        Returns:
            Their concatenation, of shape `(..., 3 * reservoir_size)`.
        """
        gates = linear(torch.cat(list(inputs), -1), self.weight_gates)
        return torch.cat([super().project_inputs(inputs), gates], -1)

    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        drive, reset, update = drive.chunk(3, -1)
        reset = (reset + linear(state, self.weight_reset)).sigmoid()
        update = (update + linear(state, self.weight_update)).sigmoid()
        state = self.respond(drive, reset * state).lerp(state, update)
        return state, state
