"""Operations that the engine rewrites, against torch's implementations."""

import numpy as np
import pytest
import torch
from torch import nn

from resdag import ESNModel, reservoir_input


class FunctionLayer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def explain_and_run(function, x):
    symbol = reservoir_input(x.shape[-1], x.dtype)
    model = ESNModel(symbol, FunctionLayer(function)(symbol))
    return model.explain() if x.dtype == torch.float32 else "", model(x)


def create_samples(width):
    x = 3 * torch.randn(2, 40, width, generator=torch.Generator().manual_seed(width))
    x[0] = (2 * x[0]).round() / 2  # ties, halves and integers
    return x


FUNCTIONS = {
    "remainder": lambda x: torch.cat([x % 1.5, x % -2, x % (x.flip(-1) + 0.3), 2 % (x + 0.3)], -1),
    "round": torch.round,
    "trunc": torch.trunc,
    "frac": torch.frac,
    "sign": torch.sign,
    "tan": torch.tan,
    "atan2": lambda x: torch.cat([x.atan2(x.flip(-1)), x.new_ones(()).atan2(x)], -1),
    "atan": torch.atan,
    "asin": lambda x: (x / 3).clamp(-1, 1).asin(),
    "acos": lambda x: (x / 3).clamp(-1, 1).acos(),
    "sinh": torch.sinh,
    "cosh": torch.cosh,
    "atanh": lambda x: (x / 20).atanh(),
    "exp2": torch.exp2,
    "logs": lambda x: (x.abs() + 1).log2() + (x.abs() + 2).log10(),
    "cumsum": lambda x: x.cumsum(-1),
    "softmax": lambda x: x.softmax(-1),
    "max": lambda x: x.max(-1, keepdim=True).values - x.min(-1).values[..., None],
    "median": lambda x: x.median(-1, keepdim=True).values,
    "kthvalue": lambda x: x.kthvalue(2).values[..., None],
    "top_k_mask": lambda x: x * (x >= x.topk(3).values[..., -1:]),
    "bottom_k": lambda x: x.topk(2, largest=False).values,
    "descending": lambda x: x.unflatten(-1, (3, 2)).sort(-2, descending=True).values.flatten(-2),
    "stable": lambda x: x.sort(stable=True, descending=True).values,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_fused_equals_torch(name):
    explanation, y = explain_and_run(FUNCTIONS[name], x := create_samples(6))
    assert explanation.startswith("fused")
    torch.testing.assert_close(y, FUNCTIONS[name](x))
    torch.testing.assert_close(
        explain_and_run(FUNCTIONS[name], x.double())[1], FUNCTIONS[name](x.double())
    )


@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 7, 8, 13, 33])
def test_sorting_and_medians_with_nan_and_infinity(width):
    def sort_with_median(x):
        return torch.cat([x.sort().values, x.median(-1, True).values], -1)

    x = create_samples(width)
    x[x > 5], x[x < -5] = torch.nan, torch.inf
    explanation, y = explain_and_run(sort_with_median, x)
    assert explanation.startswith("fused")
    torch.testing.assert_close(y, sort_with_median(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.gather(-1, x.sort().indices),
        lambda x: x + x.max(-1, keepdim=True).indices,
        lambda x: x.argsort().float(),
        lambda x: x * x.topk(1).indices[0, 0].item(),
        lambda x: x * x.topk(1).indices.tolist()[0][0][0],
        lambda x: x.sort(1).values,
        lambda x: x.cumsum(1),
        lambda x: x - x.median(0, keepdim=True).values,
        lambda x: x - x.max(),
    ],
)
def test_sort_indices_and_cross_frame_operations_fall_back_to_torch(function):
    explanation, y = explain_and_run(function, x := create_samples(5))
    assert explanation.startswith("torch")
    torch.testing.assert_close(y, function(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_inverse_trigonometric_functions_are_accurate_at_special_values(dtype):
    def apply_functions(x):
        return torch.cat([x.asin(), x.acos(), x.atan(), x[..., :1].atan2(x[..., 1:])], -1)

    epsilon = torch.finfo(dtype).eps
    values = torch.tensor([0, 1e-30, 0.5, 1 - epsilon, 1, 2, torch.inf, torch.nan], dtype=dtype)
    x = torch.cartesian_prod(*[torch.cat([values, -values])] * 2)[None]
    y = explain_and_run(apply_functions, x)[1]
    torch.testing.assert_close(y, apply_functions(x), rtol=4 * epsilon, atol=0, equal_nan=True)


def assign_items(y, x):
    y[..., 0], y[..., 1] = x[..., 1], -x[..., 0]
    y[..., 2:4] = 1.5
    y[..., 4:][..., 0] = x.sum(-1)
    y[..., 5:] = torch.tensor([2.0])
    y[..., 2] += x[..., 2]
    y[..., 5].mul_(2)
    return y


def assign_by_index(y, x):
    index = torch.tensor([4, 1])
    y[..., [0, 5]] = x[..., :2]
    y.index_copy_(-1, index, x[..., 2:4]).index_fill_(-1, index - 1, 3.0)
    y.scatter_(-1, torch.full_like(x[..., :1], 2, dtype=torch.int64), x)
    return y.select_scatter(x[..., 5], -1, 0).slice_scatter(x[..., :1], -1, 3, 4)


def assign_unbound(y, x):
    for target, source in zip(y.unbind(-1), reversed(x.unbind(-1)), strict=True):
        target.copy_(source)
    return y


def assign_matrix_entries(y, x):
    matrix = y.zero_().unflatten(-1, (3, 2))
    matrix[..., 0, 1], matrix[..., 2, :] = x[..., 0], x[..., 1:3]
    matrix[..., 1, :2] = 1
    return (matrix @ x[..., :2, None])[..., 0]


@pytest.mark.parametrize(
    "assign", [assign_items, assign_by_index, assign_unbound, assign_matrix_entries]
)
@pytest.mark.parametrize(
    "allocate", [torch.zeros_like, torch.empty_like, lambda x: x.new_zeros(x.shape)]
)
def test_partial_writes_are_fused(allocate, assign):
    explanation, y = explain_and_run(lambda x: assign(allocate(x), x), x := create_samples(6))
    assert explanation.startswith("fused"), explanation
    torch.testing.assert_close(y, assign(allocate(x), x))


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize(
    "index", [np.s_[:, 2000:, 0], np.s_[..., :2000, :1], np.s_[:, :1, 0], np.s_[2:, :, 0]], ids=str
)
def test_partial_writes_along_time_or_batch_are_not_fused(index, is_traced):
    def assign_frames(x):
        y = torch.zeros_like(x)
        y[..., 1] = x[..., 0] if is_traced else 1
        y[index] = 2
        return x + y

    x = torch.randn(3, 2100, 2)
    torch.testing.assert_close(explain_and_run(assign_frames, x)[1], assign_frames(x))


def test_padding_in_time_is_not_a_constant_feature():
    def delay(x):
        return nn.functional.pad(x, (0, 0, 2000, 0)).narrow(1, 0, x.shape[1])

    x = torch.randn(1, 2100, 2)
    torch.testing.assert_close(explain_and_run(delay, x)[1], delay(x))
