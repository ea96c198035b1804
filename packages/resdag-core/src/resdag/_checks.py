"""Validation of user input. Errors name the argument, the expected and the received value."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def validate_integer(name: str, value: Any, minimum: int = 1) -> int:
    try:
        integer = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if integer < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {integer}")
    return integer


def validate_positive(name: str, value: Any, *, allow_zero: bool = False) -> float:
    if value is None or not (math.isfinite(value) and (value >= 0 if allow_zero else value > 0)):
        requirement = "non-negative" if allow_zero else "positive"
        raise ValueError(f"{name} must be {requirement} and finite, got {value!r}")
    return float(value)


def convert_to_tuple(tensors: object) -> tuple[Any, ...]:
    if tensors is None:
        return ()
    return tuple(tensors) if isinstance(tensors, (tuple, list)) else (tensors,)


def unpack_single[T](outputs: Sequence[T]) -> T | tuple[T, ...]:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def get_input_name(index: int) -> str:
    return f"driver {index}" if index else "the feedback"


def check_sequence(name: str, x: object, width: int | None = None) -> torch.Size:
    if not isinstance(x, Tensor):
        raise TypeError(
            f"{name} must be a torch.Tensor of shape (batch, time, features), got "
            f"{type(x).__name__}; torch.as_tensor converts arrays and lists"
        )
    if len(shape := x.shape) != 3:
        raise ValueError(f"{name} must be 3-D (batch, time, features), got shape {tuple(shape)}")
    if width is not None and shape[2] != width:
        raise ValueError(f"{name} must have {width} features, got {shape[2]}: shape {tuple(shape)}")
    return shape


def check_inputs(context: str, inputs: Sequence[object], widths: Sequence[int]) -> None:
    """Require a feedback and drivers: 3-D tensors of `widths`, with one batch size and length."""
    if len(inputs) != len(widths):
        raise ValueError(
            f"{context}: expected {len(widths)} input(s), the feedback and {len(widths) - 1} "
            f"driver(s), got {len(inputs)}"
        )
    batch_and_time = None
    for index, x in enumerate(inputs):
        shape = tuple(x.shape) if isinstance(x, Tensor) else ()
        batch_and_time = batch_and_time or shape[:2]
        if (
            shape != (*batch_and_time, widths[index])
            or len(batch_and_time) != 2
            or 0 in batch_and_time
        ):
            check_sequence(name := f"{context}: {get_input_name(index)}", x, widths[index])
            expected = f"{batch_and_time}, as the feedback has" if index else "of at least (1, 1)"
            raise ValueError(f"{name} must have a (batch, time) {expected}, got {shape[:2]}")


def check_dtype_and_device(name: str, x: Tensor, reference: Tensor) -> None:
    if x.dtype != reference.dtype or x.device != reference.device:
        raise ValueError(
            f"{name} must be {reference.dtype} on {reference.device}, got {x.dtype} on {x.device}; "
            "convert the data or the model with .to()"
        )


def find_non_finite(x: Tensor) -> tuple[int, int, int] | None:
    """Return the `(batch index, step, feature)` of the earliest NaN or infinity, or None."""
    if math.isfinite(x.detach().sum() if x.requires_grad else x.sum()):
        return None
    is_non_finite = ~x.flatten(2).isfinite()
    step_indices = is_non_finite.any(2).any(0).nonzero()
    if not len(step_indices):  # only the sum overflowed
        return None
    batch_index, feature = is_non_finite[:, int(step_indices[0])].nonzero()[0].tolist()
    return batch_index, int(step_indices[0]), feature


def check_finite(name: str, x: Tensor, first_step: int = 0) -> None:
    if position := find_non_finite(x):
        raise ValueError(
            f"{name} must be finite (no NaN or infinity), got {x[position].item()} at batch "
            f"{position[0]}, step {first_step + position[1]}, feature {position[2]}"
        )
