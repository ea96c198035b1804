"""Adapters that use the recurrent cells of `torch.nn` as reservoirs."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap
from torch.overrides import TorchFunctionMode

from resdag._checks import validate_integer
from resdag._memory import require_memory
from resdag.layers.cells.base import ReservoirCell
from resdag.storage.schema import stored_as
from resdag.weights import WeightSource


class _DecomposedLstm(TorchFunctionMode):
    """Decomposes `torch.lstm_cell`, which has no `vmap` rule, into operations that have one."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if function is torch.lstm_cell:
            function = torch.ops.aten.lstm_cell.default.decompose
        return function(*args, **kwargs or {})


@stored_as("TorchCell")
class TorchCell(ReservoirCell):
    """Wraps an existing `nn.RNNCell`, `nn.GRUCell` or `nn.LSTMCell`, by reference.

    An LSTM's state is the concatenation of `h` and `c`.

    Args:
        module: The torch cell.
        input_size: Number of the module's last input features that form the driver, or None for no
            driver.

    Raises:
        TypeError: If `module` is not a torch recurrent cell.

    Example:
        >>> cell = resdag.layers.TorchCell(torch.nn.LSTMCell(3, 20), input_size=1)
        >>> cell.input_sizes, cell.state_size, cell.output_size
        ((2, 1), 40, 20)
    """

    def __init__(self, module: nn.RNNCellBase, input_size: int | None = None) -> None:
        if not isinstance(module, nn.RNNCellBase):
            raise TypeError(
                f"module must be an nn.RNNCell, GRUCell or LSTMCell, got {type(module).__name__}"
            )
        size, feedback_size = module.hidden_size, module.input_size - (input_size or 0)
        state_size = 2 * size if isinstance(module, nn.LSTMCell) else size
        super().__init__(state_size, feedback_size, input_size, size)
        self.to(module.weight_hh)
        self.module = module

    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self.module, nn.LSTMCell):
            is_transformed = not torch.compiler.is_compiling() and any(
                debug_unwrap(x) is not x for x in (drive, state)
            )
            with _DecomposedLstm() if is_transformed else nullcontext():
                output, cell_state = self.module(drive, state.chunk(2, -1))
            return output, torch.cat([output, cell_state], -1)
        state = self.module(drive, state)
        return state, state


@stored_as("RNNCell")
class RNNCell(TorchCell):
    """A new, frozen `nn.RNNCell` with torch's random initialization.

    Args:
        reservoir_size: Number of units.
        feedback_size: Number of feedback features.
        input_size: Number of driver features, or None for no driver.
        bias: If False, omit the bias vectors.
        seed: Seed of the weights. If None, it is drawn from torch's global generator.
        dtype: Floating-point dtype, or None for torch's default.

    Example:
        >>> layer = resdag.layers.BaseReservoirLayer("rnn", 20, 3, seed=0)
        >>> layer(torch.randn(1, 10, 3)).shape
        torch.Size([1, 10, 20])
    """

    module_class: type[nn.RNNCell | nn.GRUCell | nn.LSTMCell] = nn.RNNCell

    def __init__(
        self,
        reservoir_size: int,
        feedback_size: int,
        input_size: int | None = None,
        *,
        bias: bool = True,
        seed: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        size = validate_integer("reservoir_size", reservoir_size)
        channel_count = validate_integer("feedback_size", feedback_size) + (input_size or 0)
        require_memory(f"A dense cell of {size:,} units", 48 * size * (size + channel_count))
        weights = WeightSource(seed, dtype)
        # Torch's own initialization would draw from the global generator.
        module = self.module_class(channel_count, size, bias, device="meta", dtype=torch.float64)
        generator, bound = torch.Generator().manual_seed(weights.draw_seed()), 1 / math.sqrt(size)
        for name, weight in list(module.named_parameters()):
            values = torch.empty(weight.shape, dtype=torch.float64, device="cpu")
            values.uniform_(-bound, bound, generator=generator)
            setattr(module, name, weights.parameter(values.numpy()))
        super().__init__(module, input_size)


@stored_as("GRUCell")
class GRUCell(RNNCell):
    """A new, frozen `nn.GRUCell` with torch's random initialization.

    Args:
        reservoir_size: Number of units.
        feedback_size: Number of feedback features.
        input_size: Number of driver features, or None for no driver.
        bias: If False, omit the bias vectors.
        seed: Seed of the weights. If None, it is drawn from torch's global generator.
        dtype: Floating-point dtype, or None for torch's default.

    Example:
        >>> layer = resdag.layers.BaseReservoirLayer("gru", 20, 3, seed=0)
        >>> layer(torch.randn(1, 10, 3)).shape
        torch.Size([1, 10, 20])
    """

    module_class = nn.GRUCell


@stored_as("LSTMCell")
class LSTMCell(RNNCell):
    """A new, frozen `nn.LSTMCell` with torch's random initialization.

    Args:
        reservoir_size: Number of units.
        feedback_size: Number of feedback features.
        input_size: Number of driver features, or None for no driver.
        bias: If False, omit the bias vectors.
        seed: Seed of the weights. If None, it is drawn from torch's global generator.
        dtype: Floating-point dtype, or None for torch's default.

    Example:
        >>> layer = resdag.layers.BaseReservoirLayer("lstm", 20, 3, seed=0)
        >>> layer(torch.randn(1, 10, 3)).shape
        torch.Size([1, 10, 20])
    """

    module_class = nn.LSTMCell
