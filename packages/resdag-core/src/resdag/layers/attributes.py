"""Validates edits of a cell or a readout, so that each takes effect or raises."""

import torch
from torch import Tensor, nn

from resdag._checks import check_dtype_and_device, validate_positive
from resdag.layers.cells import NetworkCell, ReservoirCell
from resdag.layers.cells.base import create_missing_attribute_error
from resdag.weights import resolve

_Scalar = int | float | str | None


def assign_cell_attribute(cell: ReservoirCell, name: str, value: object) -> None:
    """Validate `value` and assign it. Raise `AttributeError` if `name` has no validation."""
    tensors = dict(cell.named_buffers(recurse=False, remove_duplicate=False))
    tensors |= dict(cell.named_parameters(recurse=False, remove_duplicate=False))
    if not hasattr(cell, name):
        raise create_missing_attribute_error(cell, name)
    current = getattr(cell, name)
    if isinstance(value, _Scalar) and isinstance(current, _Scalar) and value == current:
        return  # as when a subclass of the layer stores its own arguments
    if isinstance(cell, NetworkCell) and name in ("leak_rate", "activation", "noise"):
        if not (name in tensors and isinstance(value, Tensor)):
            value = _validate_setting(cell, name, value)
            delattr(cell, name)  # torch does not replace a module or a parameter by a plain value
            return setattr(cell, name, value)
        _validate_setting(cell, name, value)
    if isinstance(cell, NetworkCell) and name == "bias" and current is None:
        is_trainable = cell.weight_feedback.requires_grad
        tensors[name] = nn.Parameter(cell.anchor.new_zeros(cell.reservoir_size), is_trainable)
    if name not in tensors or name == "anchor":
        raise AttributeError(
            f"{name} cannot be assigned on the layer. For a pruned or parametrized weight, edit "
            f"the original tensor. Otherwise construct a new layer, or assign layer.cell.{name}, "
            "which is not validated"
        )
    is_bias_removed = isinstance(cell, NetworkCell) and name == "bias" and value is None
    setattr(cell, name, None if is_bias_removed else _conform_tensor(name, value, tensors[name]))


def _validate_setting(cell: NetworkCell, name: str, value: object) -> object:
    if name == "activation":
        if not callable(resolve("activation", value)[0]):
            raise TypeError(f"activation must be a name or a callable, got {value!r}")
        return value
    if name == "noise":
        return validate_positive(name, value, allow_zero=True)
    rates = cell.per_unit_rate(name, value)  # type: ignore[arg-type]
    return value if isinstance(value, nn.Parameter) else rates


def _conform_tensor(name: str, value: object, current: Tensor) -> Tensor:
    """Return a parameter by reference, and any other array as a copy of the kind of `current`."""
    if value is None:
        raise ValueError(f"{name} must have shape {tuple(current.shape)}, got None")
    tensor = torch.as_tensor(value, dtype=None if isinstance(value, Tensor) else current.dtype)
    if tensor.shape != current.shape:
        raise ValueError(
            f"{name} must have shape {tuple(current.shape)}, got {tuple(tensor.shape)}"
        )
    if isinstance(tensor, nn.Parameter):
        check_dtype_and_device(name, tensor, current)
        return tensor
    tensor = tensor.to(current.device, current.dtype, copy=True)
    if not isinstance(current, nn.Parameter):
        return tensor
    if tensor.requires_grad:
        raise TypeError(
            f"{name} must be an nn.Parameter or a detached tensor, got a tensor that requires a "
            "gradient, which could not reach it"
        )
    return nn.Parameter(tensor, current.requires_grad)


def require_plain_parameters(context: str, module: nn.Module, *names: str) -> None:
    """Raise `ValueError` if a weight is recomputed at each call, which would discard a write."""
    for name in names:
        if not isinstance(getattr(module, name), nn.Parameter | None):
            raise ValueError(
                f"{context} cannot write {name}, which is pruned or parametrized. Call "
                "prune.remove or parametrize.remove_parametrizations first"
            )
