"""Checks that views and slices select features, and not time steps or batch members."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from resdag.engine.lowering.ir import Indices
from resdag.engine.lowering.tracer import (
    CONSTANT_TAG,
    FRAME_COUNT,
    STEP_COUNT,
    Tracer,
    create_frame_mixing_error,
    view_shadow,
)


def check_view(tracer: Tracer, base: Tensor, view: Tensor) -> None:
    """Raise `LoweringError` unless `view`, a part of the traced tensor `base`, has every frame."""
    if not (tags := tracer.get_tags(view)).size:
        return
    if tags.max() < 0:
        # Constant features, such as those not yet assigned, are valid. Padding in time is not.
        if (base_tags := tracer.get_tags(base)).max() < 0:
            return
        shadow = np.full(base.untyped_storage().nbytes() // base.itemsize, CONSTANT_TAG)
        view_shadow(shadow, base)[...] = _infer_frames(base_tags)
        if (tags := view_shadow(shadow, view)).min() < 0:
            raise create_frame_mixing_error()
    _require_every_frame(tags)


def check_slices(tracer: Tracer, tensor: Tensor, index: Sequence[object]) -> None:
    """Raise `LoweringError` if `tensor[index]` has a slice that depends on the length or batch size.

    `x[:, :100]` keeps all the traced frames, but not all those of a longer series.
    """
    if not all(isinstance(part, slice | int | None | type(...)) for part in index):
        return
    if tracer.is_traced(tensor):
        first_index = tuple(slice(1) if _is_bounded(part) else part for part in index)
        if ((tags := np.asarray(tracer.get_tags(tensor)[first_index])) >= 0).all():  # type: ignore[index]
            _require_every_frame(tags)
            return
    elif tensor.layout != torch.strided or tensor.untyped_storage() not in tracer.created_storages:
        return
    # Constants, such as `ones_like(x)`, have no frames. A slice that splits the traced frames gives
    # them different values, which is detected later. One that selects all or none of them does not.
    parts = [part for part in index if part is not None]
    ellipsis_position = parts.index(...) if ... in parts else len(parts)
    for position, part in enumerate(parts):
        axis = position if position < ellipsis_position else tensor.ndim - len(parts) + position
        if (
            isinstance(part, slice)
            and _is_bounded(part)
            and _is_frame_axis(tensor.shape, axis)
            and len(range(size := tensor.shape[axis])[part]) in (0, size)
        ):
            raise create_frame_mixing_error()


def _is_bounded(part: object) -> bool:
    return isinstance(part, slice) and part != slice(None)


def _is_frame_axis(shape: Sequence[int], axis: int) -> bool:
    """Return True if, judging by `shape` alone, `axis` may index batch members or time steps."""
    if math.prod(shape) % FRAME_COUNT:
        return False
    is_time_axis = axis == 1 and len(shape) > 2 and shape[1] == STEP_COUNT
    return is_time_axis or math.prod(shape[:axis]) % FRAME_COUNT != 0


def _infer_frames(tags: Indices) -> Indices:
    """Return frames that broadcast to `tags`. A constant has the frame of its neighbouring features."""
    frames = np.where(tags < 0, CONSTANT_TAG, tags % FRAME_COUNT)
    for axis in reversed(range(tags.ndim)):
        largest: Indices = frames.max(axis, keepdims=True)
        if ((frames == largest) | (frames < 0)).all():
            frames = largest
    return frames


def _require_every_frame(tags: Indices) -> None:
    if tags.size and not np.bincount(tags[tags >= 0] % FRAME_COUNT, minlength=FRAME_COUNT).all():
        raise create_frame_mixing_error()
