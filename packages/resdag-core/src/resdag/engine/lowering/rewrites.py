"""Rewrites ATen operations in terms of the primitives that a step's instructions implement.

An operation that is missing here, or whose rewrite returns `NotImplemented`, is lowered as a
primitive or through torch's decompositions.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from resdag.engine._torch import create_wrapper_subclass
from resdag.engine.fallback import LoweringError

type Dims = int | list[int] | None
type Operand = Tensor | float


def _scale_operand(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _add_product(c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = _scale_operand(a @ b, alpha)
    return (
        product + _scale_operand(c, beta) if beta else product
    )  # at beta 0, torch ignores NaN in c


def _convert_like(x: Tensor, value: Operand) -> Tensor:
    return torch.as_tensor(value, dtype=x.dtype, device=x.device)


def _clamp_values(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    x = x if low is None else torch.maximum(x, _convert_like(x, low))
    return x if high is None else torch.minimum(x, _convert_like(x, high))


def _expand_power(x: Tensor, exponent: Operand) -> object:
    """Expand a small integer power into products, which are several times faster than `pow`."""
    if isinstance(exponent, Tensor) or exponent not in range(1, 9):
        return NotImplemented
    return math.prod([x] * (int(exponent) - 1), start=x) if exponent > 1 else x.clone()


def _create_reduction(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def reduce_axes(
        x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
    ) -> Tensor:
        dims = [dim] if isinstance(dim, int) else list(dim or range(x.ndim))
        x = x.to(dtype or (torch.int64 if x.dtype == torch.bool else x.dtype), copy=True)
        for axis in dims:
            while (size := x.shape[axis]) > 1:
                half = size // 2
                pairs = combine(x.narrow(axis, 0, half), x.narrow(axis, half, half))
                x = torch.cat([pairs, x.narrow(axis, size - 1, 1)], axis) if size % 2 else pairs
        return x if keepdim else x.squeeze(dims)

    return reduce_axes


def _compute_mean(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    total = x.sum(dim, keepdim, dtype=dtype)
    return total / (x.numel() // total.numel())


def _compute_variance_and_mean(
    x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    mean = x.mean(dim, True)
    degrees_of_freedom = x.numel() // mean.numel() - (1 if correction is None else correction)
    variance = (x - mean).square().sum(dim, keepdim) / degrees_of_freedom
    return variance, mean.reshape(variance.shape)


def _compute_remainder(x: Any, divisor: Any) -> Tensor:
    x, divisor = (
        (x, _convert_like(x, divisor))
        if isinstance(x, Tensor)
        else (_convert_like(divisor, x), divisor)
    )
    remainder = x.fmod(divisor)
    return torch.where(
        (remainder != 0) & ((remainder < 0) != (divisor < 0)), remainder + divisor, remainder
    )


def _compute_complement(x: Tensor) -> Tensor:
    """Return `sqrt(1 - x**2)`, without cancellation near `x = ±1`."""
    return ((1 - x) * (1 + x)).sqrt()


def _round_half_to_even(x: Tensor, decimals: int = 0) -> object:
    if decimals:
        return NotImplemented
    floor = x.floor()
    return torch.where(
        (x - floor > 0.5) | ((x - floor == 0.5) & (floor.fmod(2) != 0)), floor + 1, floor
    )


def _compute_cumulative_sum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    x, size = x.to(dtype or x.sum(dim).dtype, copy=True), x.shape[dim]
    for shift in (2**level for level in range((size - 1).bit_length())):
        sums = x.narrow(dim, shift, size - shift) + x.narrow(dim, 0, size - shift)
        x = torch.cat([x.narrow(dim, 0, shift), sums], dim)
    return x


def _add_at_indices(x: Tensor, values: Tensor, select: Callable[[Tensor], Tensor]) -> Tensor:
    """Add `values` to the entries of `x` that `select` reads. It may read one several times."""
    destinations = select(torch.arange(x.numel(), device=x.device).view(x.shape))
    values = values.expand(destinations.shape).flatten()
    destinations, order = destinations.flatten().sort(stable=True)
    ranks = torch.arange(len(order), device=x.device) - torch.searchsorted(
        destinations, destinations
    )
    # Row `i` lists the values to add to entry `i`, padded with the index of a zero.
    table = order.new_full((x.numel(), int(ranks.max()) + 1), len(order))
    table[destinations, ranks] = order
    return x + torch.cat([values, values.new_zeros(1)])[table].sum(1).view(x.shape)


def _put_at_indices(
    x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False, *_: object
) -> object:
    index = tuple(slice(None) if part is None else part for part in indices)
    return _add_at_indices(x, values, lambda y: y[index]) if accumulate else NotImplemented


class _IndexPlaceholder(Tensor):
    """Replaces the indices that are returned with sorted values. Any use aborts the trace."""

    @classmethod
    def __torch_dispatch__(cls, *_args: object, **_kwargs: object) -> NoReturn:
        raise LoweringError("it uses the indices of sorted or extreme values")


def _attach_index_placeholder(values: Tensor) -> tuple[Tensor, Tensor]:
    return values, create_wrapper_subclass(_IndexPlaceholder, values.shape, dtype=torch.int64)


def _iterate_sorting_rounds(size: int) -> Iterator[list[int]]:
    """Yield each entry's partner index, for each round of Batcher's merge-exchange network."""
    strides = [2**level for level in reversed(range((size - 1).bit_length()))]
    for p in strides:
        for distance, bit in [(p, 0), *((q - p, p) for q in strides if q > p)]:
            partners = list(range(size))
            for i in range(size - distance):
                if i & p == bit:
                    partners[i], partners[i + distance] = i + distance, i
            yield partners


def _sort_values(
    x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> Tensor:
    indices = torch.arange(x.shape[dim], device=x.device)
    for partners in map(indices.new_tensor, _iterate_sorting_rounds(len(indices))):
        low, high = (
            x.index_select(dim, select_index(indices, partners))
            for select_index in (torch.minimum, torch.maximum)
        )
        # NaN sorts last.
        x = torch.where((high < low) | (low != low), x.index_select(dim, partners), x)
    return x.flip(dim) if descending else x.clone()


def _select_kth_smallest(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Tensor:
    value = _sort_values(x, dim).narrow(dim, k - 1, 1)
    return (value if keepdim else value.squeeze(dim)).clone()


def _compute_median(x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    largest = x.amax(dim, keepdim)
    middle = _select_kth_smallest(x, (x.shape[dim] + 1) // 2, dim, keepdim)
    return torch.where(largest != largest, largest, middle)


def _select_top_k(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, is_sorted: bool = True
) -> object:
    if not is_sorted:  # torch's order is then unspecified
        return NotImplemented
    return _attach_index_placeholder(_sort_values(x, dim, largest).narrow(dim, 0, k).clone())


def _create_indexed_reduction(reduce_axis: Callable[..., Tensor]) -> Callable[..., object]:
    def rewrite(x: Tensor, dim: object = None, keepdim: bool = False) -> object:
        return (
            _attach_index_placeholder(reduce_axis(x, dim, keepdim))
            if isinstance(dim, int)
            else NotImplemented
        )

    return rewrite


def _rewrite_gru_cell(
    input_gates: Tensor, hidden_gates: Tensor, hidden: Tensor, *biases: Tensor | None
) -> tuple[Tensor, Tensor]:
    """On CUDA, `nn.GRUCell` calls this operation. Its last result serves only its backward pass."""
    input_gates, hidden_gates = _add_biases(input_gates, hidden_gates, *biases)
    size = 2 * hidden.shape[1]
    reset, update = (input_gates[:, :size] + hidden_gates[:, :size]).sigmoid().chunk(2, 1)
    candidate = (input_gates[:, size:] + reset * hidden_gates[:, size:]).tanh()
    return candidate.lerp(hidden, update), hidden.new_empty(0)


def _rewrite_lstm_cell(
    input_gates: Tensor, hidden_gates: Tensor, memory: Tensor, *biases: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The same for `nn.LSTMCell`."""
    gates = torch.add(*_add_biases(input_gates, hidden_gates, *biases))
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    memory = forget_gate.sigmoid() * memory + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * memory.tanh(), memory, memory.new_empty(0)


def _add_biases(
    left: Tensor, right: Tensor, left_bias: Tensor | None = None, right_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return (
        left if left_bias is None else left + left_bias,
        right if right_bias is None else right + right_bias,
    )


REWRITES: dict[str, Callable[..., object]] = {
    "add": lambda a, b, alpha=1: NotImplemented if alpha == 1 else a + b * alpha,
    "sub": lambda a, b, alpha=1: NotImplemented if alpha == 1 else a - b * alpha,
    "rsub": lambda a, b, alpha=1: _convert_like(a, b) - _scale_operand(a, alpha),
    "addmm": _add_product,
    "baddbmm": _add_product,
    "mv": lambda a, b: (a @ b[:, None])[:, 0],
    "neg": lambda x: x * -1,
    "reciprocal": lambda x: _convert_like(x, 1).div(x),
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "pow": _expand_power,
    "relu": lambda x: _clamp_values(x, 0),
    "clamp": _clamp_values,
    "clamp_min": _clamp_values,
    "clamp_max": lambda x, high: _clamp_values(x, None, high),
    "ceil": lambda x: -(-x).floor(),
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "sgn": lambda x: x.sign(),
    "trunc": lambda x: torch.where(x < 0, x.ceil(), x.floor()),
    "round": _round_half_to_even,
    "remainder": _compute_remainder,
    "tan": lambda x: x.sin() / x.cos(),
    "atan": lambda x: x.atan2(_convert_like(x, 1)),
    "asin": lambda x: x.atan2(_compute_complement(x)),
    "acos": lambda x: _compute_complement(x).atan2(x),
    "sinh": lambda x: (x.expm1() - (-x).expm1()) / 2,
    "cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "atanh": lambda x: (x.log1p() - (-x).log1p()) / 2,
    "exp2": lambda x: _convert_like(x, 2).pow(x),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "isnan": lambda x: x != x,
    "logical_not": lambda x: x == 0,
    "bitwise_not": lambda x: x == 0,
    "bitwise_and": torch.minimum,
    "bitwise_or": torch.maximum,
    "masked_fill": lambda x, mask, value: torch.where(mask, _convert_like(x, value), x),
    "_thnn_fused_gru_cell": _rewrite_gru_cell,
    "_thnn_fused_lstm_cell": _rewrite_lstm_cell,
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "index_put": _put_at_indices,
    "_index_put_impl": _put_at_indices,
    "index_add": lambda x, dim, index, values, alpha=1: _add_at_indices(
        x, _scale_operand(values, alpha), lambda y: y.index_select(dim, index)
    ),
    "scatter_add": lambda x, dim, index, values: _add_at_indices(
        x, values[tuple(map(slice, index.shape))], lambda y: y.gather(dim, index)
    ),
    "sum": _create_reduction(torch.add),
    "prod": _create_reduction(torch.mul),
    "amax": _create_reduction(torch.maximum),
    "amin": _create_reduction(torch.minimum),
    "max": _create_indexed_reduction(torch.amax),
    "min": _create_indexed_reduction(torch.amin),
    "median": _create_indexed_reduction(_compute_median),
    "sort": lambda *args, **kwargs: _attach_index_placeholder(_sort_values(*args, **kwargs)),
    "kthvalue": lambda *args: _attach_index_placeholder(_select_kth_smallest(*args)),
    "topk": _select_top_k,
    "cumsum": _compute_cumulative_sum,
    "mean": _compute_mean,
    "var_mean": _compute_variance_and_mean,
    "var": lambda *args, **kwargs: _compute_variance_and_mean(*args, **kwargs)[0],
    "std": lambda *args, **kwargs: _compute_variance_and_mean(*args, **kwargs)[0].sqrt(),
}
