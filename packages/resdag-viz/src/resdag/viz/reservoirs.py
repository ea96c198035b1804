"""A plot of a reservoir's recurrent weights and their eigenvalues."""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from resdag.viz import _plotting
from resdag.viz._plotting import MARKER_COLOUR, TRUTH_COLOUR, Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_UNITS = 5000
_MAX_IMAGE_SIZE = 250  # pixels per side


def _get_recurrent_weights(source: nn.Module | ArrayLike) -> Array:
    if isinstance(source, nn.Module):
        tensors = (*source.named_parameters(), *source.named_buffers())
        matches = [tensor for name, tensor in tensors if name.rpartition(".")[2] == "weight_hh"]
        if len(matches) != 1:
            raise ValueError(
                f"source must have exactly one reservoir with a weight_hh, found {len(matches)}"
            )
        source = matches[0]
    matrix = (
        source.detach() if isinstance(source, Tensor) else torch.tensor(np.array(source, float))
    )
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"source must be a square matrix, got shape {tuple(matrix.shape)}")
    if len(matrix) > _MAX_UNITS:
        raise ValueError(
            f"source must have at most {_MAX_UNITS} units, got {len(matrix)}, because computing "
            "all eigenvalues takes cubic time. Plot a smaller reservoir of the same topology."
        )
    return matrix.cpu().to_dense().double().clone().numpy()


def plot_reservoir(source: nn.Module | ArrayLike, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the recurrent weight matrix, and its eigenvalues with the unit circle.

    Above 250 units, each pixel shows the weight of largest magnitude in a block of the matrix.

    Args:
        source: A layer, a cell, a model with one reservoir, or a square matrix.
        ax: Axes to draw on. Defaults to a new figure.

    Returns:
        The axes, whose `child_axes` are the two panels.

    Raises:
        ValueError: If `source` does not provide exactly one square matrix of at most 5,000 units.

    Example:
        >>> layer = resdag.ESNLayer(50, feedback_size=1, spectral_radius=0.5, seed=0)
        >>> resdag.viz.plot_reservoir(layer).child_axes[1].get_title()
        'spectral radius 0.5'
    """
    matrix = _get_recurrent_weights(source)
    eigenvalues = np.linalg.eigvals(matrix)
    # Downsample by extreme values, because block means would make a sparse matrix invisible.
    block_starts = np.arange(0, len(matrix), math.ceil(len(matrix) / _MAX_IMAGE_SIZE))
    block_max, block_min = (
        ufunc.reduceat(ufunc.reduceat(matrix, block_starts), block_starts, 1)
        for ufunc in (np.maximum, np.minimum)
    )
    pixels = np.where(block_max > -block_min, block_max, block_min)
    limit, end = np.abs(matrix).max() or 1, len(matrix) - 0.5

    ax = _plotting.get_or_create_axes(ax, 9, 4)
    left, right = _plotting.create_column_panels(ax, 0.14)
    image = left.imshow(pixels, "bwr", vmin=-limit, vmax=limit, extent=(-0.5, end, end, -0.5))
    left.set(title=f"{np.count_nonzero(matrix):,} links", xlabel="from unit", ylabel="to unit")
    ax.figure.colorbar(image, cax=left.inset_axes((1.03, 0, 0.04, 1)))
    circle = np.exp(2j * np.pi * np.linspace(0, 1, 200))
    right.plot(circle.real, circle.imag, color=TRUTH_COLOUR, linewidth=0.8, linestyle=":")
    right.scatter(eigenvalues.real, eigenvalues.imag, s=6, color=MARKER_COLOUR)
    title = f"spectral radius {np.abs(eigenvalues).max():.3g}"
    right.set(title=title, xlabel="real part", ylabel="imaginary part", aspect="equal")
    return ax
