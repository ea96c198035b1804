"""The leaky echo state network (Jaeger, Lukoševičius, Popovici and Siewert 2007)."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from resdag._checks import validate_positive
from resdag.layers.cells.network import NetworkCell, interpolate_state
from resdag.layers.cells.noise import NoiseSource
from resdag.storage.schema import stored_as


@stored_as("ESNCell", _noise_source="noise_source")
class ESNCell(NetworkCell):
    """The leaky echo state network: `h = (1 - a) h + a f(W_fb x + W_in u + W_hh h + b)`.

    Args:
        reservoir_size: Number of units.
        feedback_size: Number of feedback features.
        input_size: Number of driver features, or None for no driver.
        leak_rate: The rate `a` in (0, 1]: a scalar or one value per unit.
        noise: Standard deviation of the Gaussian noise added to the state in training mode.
            With a `seed`, the noise comes from the cell's own generator, and otherwise from
            torch's global generator. Each call draws new values.
        **options: Keyword arguments of `NetworkCell`.

    Example:
        >>> cell = resdag.layers.ESNCell(20, 3, leak_rate=0.5, seed=0)
        >>> output, state = cell(cell.project_inputs([torch.ones(1, 3)]), torch.zeros(1, 20))
        >>> output.shape
        torch.Size([1, 20])
    """

    _noise_source = NoiseSource(None)  # for files without this field

    def __init__(
        self,
        reservoir_size: int,
        feedback_size: int,
        input_size: int | None = None,
        *,
        leak_rate: float | Sequence[float] | Tensor = 1.0,
        noise: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(reservoir_size, feedback_size, input_size, **options)
        self.leak_rate = self.per_unit_rate("leak_rate", leak_rate)
        self.noise = validate_positive("noise", noise, allow_zero=True)
        self._noise_source = NoiseSource(options.get("seed"))

    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        next_state = interpolate_state(state, self.respond(drive, state), self.leak_rate)
        if self.noise and self.training:
            next_state = next_state + self.noise * self._noise_source.draw_like(next_state)
        return next_state, next_state
