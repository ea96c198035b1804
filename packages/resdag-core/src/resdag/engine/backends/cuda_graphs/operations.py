"""Rewrites the torch calls that a CUDA graph cannot hold."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class CapturableOperations(TorchFunctionMode):
    """Avoids host transfers and synchronization, from the second run under the same instance."""

    def __init__(self) -> None:
        super().__init__()
        self._indices: dict[Hashable, Tensor] = {}

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if function is functional.linear and len(args) > 1 and args[1].is_sparse:
            return _apply_sparse_linear(*args, **kwargs or {})
        if getattr(function, "__name__", "") in ("__getitem__", "__setitem__"):
            tensor, index, *values = args
            if isinstance(index, tuple):
                index = tuple(self._convert_index(part, tensor.device) for part in index)
            else:
                index = self._convert_index(index, tensor.device)
            if values and isinstance(values[0], int | float):  # torch would copy it from the host
                values = [tensor.new_full((), values[0])]
            args = tensor, index, *values
        return function(*args, **kwargs or {})

    def _convert_index(self, index: object, device: torch.device) -> object:
        if not isinstance(index, list) or {type(entry) for entry in index} != {int}:
            return index
        if (key := (device, *index)) not in self._indices:
            self._indices[key] = torch.tensor(index, device=device)
        return self._indices[key]


def _apply_sparse_linear(features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` transposes the weight, and coalescing the transpose synchronizes with the host."""
    rows = features.reshape(-1, features.shape[-1])
    product = torch.mm(weight, rows.T).T.reshape(*features.shape[:-1], -1)
    return product if bias is None else product + bias
