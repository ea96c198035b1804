"""Local reservoirs over a spatial field."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from resdag._checks import convert_to_tuple, validate_integer
from resdag.core import ESNModel
from resdag.models.patches import PatchReadoutLayer, SplitPatches, StackPatches
from resdag.models.premade import add_reservoir, create_inputs, square_odd_units


def parallel_esn(
    reservoir_size: int,
    grid: int | Sequence[int],
    patch: int | Sequence[int],
    halo: int | Sequence[int],
    *,
    channels: int = 1,
    periodic: bool | Sequence[bool] = True,
    share_weights: bool = False,
    input_size: int | None = None,
    alpha: float = 1e-6,
    **options: Any,
) -> ESNModel:
    """Build one local reservoir per patch of a grid (Pathak, Hunt, Girvan, Lu and Ott 2018).

    The features are a flattened `(*grid, channels)` field. All patches use the same reservoir
    weights. `patch`, `halo` and `periodic` each take one value, or one value per axis.

    Args:
        reservoir_size: Number of units per patch.
        grid: Number of grid points along each axis.
        patch: Number of points per patch, which must divide `grid`.
        halo: Number of points that a reservoir also reads beyond each side of its patch.
        channels: Number of values per grid point.
        periodic: Whether an axis wraps around. If not, the halo is zero beyond the boundary.
        share_weights: If True, all patches also use the same readout weights, which suits a field
            with translation-invariant dynamics.
        input_size: Number of driver features, or None for no driver. Every patch reads all of them.
        alpha: Ridge penalty of the readout.
        **options: Keyword arguments of `ESNLayer`, or `cell` and that cell's arguments. Without
            `cell`, the defaults are `spectral_radius=0.2` and `feedback_scale=0.3`.

    Returns:
        An unfitted model with a ridge readout named `"output"`.

    Raises:
        ValueError: If `patch` does not divide `grid`, or a sequence has the wrong length.

    Example:
        >>> model = resdag.models.parallel_esn(20, grid=(8, 8), patch=4, halo=1)
        >>> model.output_shape[-1]
        64
    """
    grid_shape = [validate_integer("grid", size) for size in convert_to_tuple(grid)]
    patch = [
        validate_integer("patch", size) for size in _broadcast_to_axes("patch", patch, grid_shape)
    ]
    halo = [
        validate_integer("halo", size, 0) for size in _broadcast_to_axes("halo", halo, grid_shape)
    ]
    periodic = _broadcast_to_axes("periodic", periodic, grid_shape)
    if not grid_shape or any(
        size % patch_size for size, patch_size in zip(grid_shape, patch, strict=True)
    ):
        raise ValueError(f"patch must divide the grid {grid_shape} along every axis, got {patch}")
    feature_count = math.prod(grid_shape) * validate_integer("channels", channels)
    index_grid = np.arange(feature_count).reshape(*grid_shape, channels)
    input_indices, output_indices = (
        _compute_patch_indices(index_grid, patch, h, periodic)
        for h in (halo, [0] * len(grid_shape))
    )

    if options.get("cell") is None:  # a fully observed field needs little reservoir memory
        options = {"spectral_radius": 0.2, "feedback_scale": 0.3} | options
    inputs = create_inputs(feature_count, input_size, options)
    patch_inputs = [SplitPatches(input_indices)(inputs[0])]
    if input_size:
        patch_inputs.append(
            SplitPatches(torch.arange(input_size).repeat(len(input_indices), 1))(inputs[1])
        )
    states = square_odd_units(add_reservoir(reservoir_size, patch_inputs, **options))
    features = StackPatches(len(input_indices))(*patch_inputs, states)
    readout = PatchReadoutLayer(
        features.shape[-1],
        output_indices,
        share_weights,
        "output",
        alpha,
        dtype=options.get("dtype"),
    )
    return ESNModel(inputs, readout(features))


def _broadcast_to_axes(name: str, value: Any, grid_shape: Sequence[int]) -> list[Any]:
    values = [value] * len(grid_shape) if np.ndim(value) == 0 else list(value)
    if len(values) != len(grid_shape):
        raise ValueError(
            f"{name} must be one value, or one for each axis of {grid_shape}, got {value}"
        )
    return values


def _compute_patch_indices(
    index_grid: NDArray[np.int_],
    patch: Sequence[int],
    halo: Sequence[int],
    periodic: Sequence[bool],
) -> Tensor:
    """Return the feature indices of each patch and its halo as a row; -1 outside the grid."""
    for axis, (halo_size, is_periodic) in enumerate(zip(halo, periodic, strict=True)):
        padding = [(halo_size, halo_size) if i == axis else (0, 0) for i in range(index_grid.ndim)]
        index_grid = (
            np.pad(index_grid, padding, "wrap")
            if is_periodic
            else np.pad(index_grid, padding, constant_values=-1)
        )
    window = [size + 2 * halo_size for size, halo_size in zip(patch, halo, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(index_grid, (*window, index_grid.shape[-1]))
    patch_windows = windows[tuple(slice(None, None, size) for size in patch)]
    return torch.tensor(patch_windows.reshape(-1, math.prod(window) * index_grid.shape[-1]))
