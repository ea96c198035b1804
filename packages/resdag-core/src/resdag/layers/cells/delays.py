"""Cells that store past inputs and have no random weights."""

import math
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import combinations_with_replacement

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from resdag._checks import validate_integer, validate_positive
from resdag._memory import require_memory
from resdag.layers.cells.base import ReservoirCell
from resdag.storage.schema import stored_as

# The peak memory of construction and of the first call, which traces the step.
_BYTES_PER_ENTRY = 200
_BYTES_PER_OPERATION = 4096


def _count_combinations(n: int, k: int) -> int:
    """Return `min(comb(n, k), 10**18)`, without computing an integer of many digits."""
    return min(math.comb(n, min(k, n - k, 64)), 10**18)


def _validate_integers(name: str, values: int | Iterable[int], minimum: int) -> list[int]:
    value_count = operator.length_hint(values)
    require_memory(f"{name} with {value_count:,} entries", _BYTES_PER_OPERATION * value_count)
    integers = list(values) if isinstance(values, Iterable) else [values]
    if not integers:
        raise ValueError(f"{name} must contain at least one integer, got none")
    return [validate_integer(name, value, minimum) for value in integers]


def _count_channels(feedback_size: int, input_size: int | None) -> int:
    driver_size = validate_integer("input_size", input_size or 0, 0)
    return validate_integer("feedback_size", feedback_size) + driver_size


@stored_as("DelayCell")
class DelayCell(ReservoirCell):
    """A delay line: outputs past inputs, concatenated. Inputs before the first step are zero.

    Args:
        feedback_size: Number of feedback features.
        input_size: Number of driver features, or None for no driver.
        lags: One or more non-negative delays, in steps.
        dtype: Floating-point dtype, or None for torch's default.

    Raises:
        MemoryError: If the state would not fit in the available memory.

    Example:
        >>> layer = resdag.layers.BaseReservoirLayer("delay", 1, lags=[0, 1])
        >>> layer(torch.tensor([[[1.0], [2.0]]])).tolist()
        [[[1.0, 0.0], [2.0, 1.0]]]
    """

    def __init__(
        self,
        feedback_size: int,
        input_size: int | None = None,
        *,
        lags: int | Sequence[int] = 1,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.lags = _validate_integers("lags", lags, 0)
        channel_count = _count_channels(feedback_size, input_size)
        state_size = channel_count * max(1, *self.lags)
        require_memory(
            f"A delay of {max(self.lags):,} steps",
            _BYTES_PER_ENTRY * (state_size + channel_count * len(self.lags)),
        )
        super().__init__(
            state_size, feedback_size, input_size, channel_count * len(self.lags), dtype
        )

    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        channel_count, history = drive.shape[-1], torch.cat([drive, state], -1)
        taps = [history[:, lag * channel_count : (lag + 1) * channel_count] for lag in self.lags]
        return torch.cat(taps, -1), history[:, :-channel_count]


@stored_as("NGCell")
class NGCell(DelayCell):
    """Next-generation reservoir computing (Gauthier, Bollt, Griffith and Barbosa 2021).

    Outputs the distinct monomials of delayed inputs. By default, a readout's bias is the constant term.

    Args:
        feedback_size: Number of feedback features.
        input_size: Number of driver features, or None for no driver.
        delays: Number of time steps that the monomials combine, including the current one.
        stride: Distance between those time steps.
        degree: The maximum degree, to use every degree from 1 up to it, or a sequence of degrees.
        constant: If True, the first feature is 1, for a readout without a bias.
        linear: If False, omit the terms of degree 1.
        dtype: Floating-point dtype, or None for torch's default.

    Raises:
        MemoryError: If the monomials would not fit in the available memory.

    Example:
        >>> resdag.layers.NGCell(3, delays=2, degree=2).output_size  # 6 linear, 21 quadratic
        27
    """

    factors: Tensor

    def __init__(
        self,
        feedback_size: int,
        input_size: int | None = None,
        *,
        delays: int = 2,
        stride: int = 1,
        degree: int | Sequence[int] = 2,
        constant: bool = False,
        linear: bool = True,
        dtype: torch.dtype | None = None,
    ) -> None:
        tap_count = validate_integer("delays", delays) * _count_channels(feedback_size, input_size)
        degrees = sorted(set(_validate_integers("degree", degree, 1)))
        max_degree = degrees[-1]
        require_memory(f"An NG-RC of degree {max_degree:,}", max_degree * _BYTES_PER_OPERATION)
        orders = set(degrees if isinstance(degree, Iterable) else range(1, max_degree + 1))
        if not (orders := orders if linear else orders - {1}):
            raise ValueError(f"degree must include a degree above 1 if linear=False, got {degree}")
        degrees, monomial_count = [0] * bool(constant) + sorted(orders), 0
        for order in degrees:
            monomial_count += _count_combinations(tap_count + order - 1, order)
            require_memory(
                f"An NG-RC of {monomial_count:,} or more features",
                (max_degree + 1) * (_BYTES_PER_ENTRY * monomial_count + _BYTES_PER_OPERATION),
            )
        lags = range(0, delays * validate_integer("stride", stride), stride)
        super().__init__(feedback_size, input_size, lags=lags, dtype=dtype)
        self.output_size = monomial_count
        monomials = (
            (*factors, *[tap_count] * (max_degree - order))  # index of the constant 1
            for order in degrees
            for factors in combinations_with_replacement(range(tap_count), order)
        )
        factors = np.fromiter(monomials, np.dtype((np.int64, (max_degree,))), monomial_count)
        self.register_buffer("factors", torch.tensor(factors.T).contiguous())

    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        taps, state = super().forward(drive, state)
        taps = pad(taps, (0, 1), value=1.0)
        first_factor, *other_factors = (taps.index_select(-1, indices) for indices in self.factors)
        return math.prod(other_factors, start=first_factor), state

    def get_feature_names(self, input_names: Sequence[str] | None = None) -> list[str]:
        """Name each output feature, such as `x0[t]^2*x1[t-1]`.

        Args:
            input_names: A name for each feedback feature and then each driver feature. By default,
                `x0`, `x1`, ... and `u0`, `u1`, ...

        Raises:
            ValueError: If the number of names is wrong.

        Example:
            >>> resdag.layers.NGCell(1, delays=2, constant=True).get_feature_names(["x"])
            ['1', 'x[t]', 'x[t-1]', 'x[t]^2', 'x[t]*x[t-1]', 'x[t-1]^2']
        """
        names = [f"{s}{i}" for s, n in zip("xu", self.input_sizes, strict=False) for i in range(n)]
        if input_names is not None and len(input_names) != len(names):
            raise ValueError(f"input_names must have {len(names)} names, got {len(input_names)}")
        names = names if input_names is None else list(input_names)
        taps = [f"{name}[t-{lag}]" if lag else f"{name}[t]" for lag in self.lags for name in names]
        monomials = (Counter(i for i in row if i < len(taps)) for row in self.factors.T.tolist())
        return [
            "*".join(taps[i] + f"^{power}" * (power > 1) for i, power in powers.items()) or "1"
            for powers in monomials
        ]

    def format_equations(
        self, readout: nn.Linear, input_names: Sequence[str] | None = None, tolerance: float = 0.0
    ) -> list[str]:
        """Write each output of a readout on these features as a polynomial.

        Args:
            readout: A linear layer whose input is this cell's output.
            input_names: As for `get_feature_names`.
            tolerance: Terms whose coefficient is at most this in magnitude are omitted.

        Returns:
            The right-hand side of each output, with six significant digits.

        Raises:
            ValueError: If `readout` has another number of input features.
        """
        if readout.weight.shape[1:] != (self.output_size,):
            raise ValueError(
                f"readout must have {self.output_size} input features, got weights of shape "
                f"{tuple(readout.weight.shape)}"
            )
        names, equations = self.get_feature_names(input_names), []
        for index, weights in enumerate(readout.weight.tolist()):
            coefficients = {"1": 0.0 if readout.bias is None else readout.bias[index].item()}
            for name, weight in zip(names, weights, strict=True):
                coefficients[name] = coefficients.get(name, 0.0) + weight
            text = "".join(
                f" {'-' if value < 0 else '+'} {abs(value):.6g}" + f" {name}" * (name != "1")
                for name, value in coefficients.items()
                if not abs(value) <= tolerance
            )
            equations.append(("-" * text.startswith(" -") + text[3:]) or "0")
        return equations


@stored_as("LegendreCell")
class LegendreCell(ReservoirCell):
    """The Legendre delay network (Voelker, Kajić and Eliasmith 2019).

    For each input feature, the state is the expansion of its recent values in shifted Legendre
    polynomials. The input is constant within a step.

    Args:
        feedback_size: Number of feedback features.
        input_size: Number of driver features, or None for no driver.
        order: Number of coefficients per feature.
        window: Length of the represented history, in steps.
        dtype: Floating-point dtype, or None for torch's default.

    Example:
        >>> resdag.layers.LegendreCell(3, order=8, window=20.0).output_size
        24
    """

    def __init__(
        self,
        feedback_size: int,
        input_size: int | None = None,
        *,
        order: int = 16,
        window: float = 16.0,
        dtype: torch.dtype | None = None,
    ) -> None:
        size = validate_integer("order", order) * _count_channels(feedback_size, input_size)
        require_memory(f"A Legendre delay of order {order:,}", 100 * order**2)
        super().__init__(size, feedback_size, input_size, dtype=dtype)
        j = torch.arange(order, dtype=torch.float64)
        i = j[:, None]
        system = (2 * i + 1) * torch.cat(
            [torch.where(i < j, -1, (-1) ** (i - j + 1)), (-1) ** i], 1
        )
        window = validate_positive("window", window)
        # The exponential of [[A, B], [0, 0]] contains the exact discretizations of both A and B.
        transition = torch.matrix_exp(pad(system, (0, 0, 0, 1)) / window)[:-1]
        self.weight_hh, self.weight_input = (
            nn.Parameter(block.to(self.anchor).contiguous(), requires_grad=False)
            for block in (transition[:, :-1], transition[:, -1])
        )

    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        memory = nn.functional.linear(state.unflatten(-1, (drive.shape[-1], -1)), self.weight_hh)
        state = (memory + drive[..., None] * self.weight_input).flatten(-2)
        return state, state
