"""Keeps a deterministic initializer from giving the feedback and the driver the same weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from resdag.weights.source import Spec, WeightSource, resolve

# A random initializer could repeat a small matrix by chance, but not this many entries.
_MIN_COMPARED_ENTRY_COUNT = 64


def separate_channels(weights: Sequence[Tensor], specs: Sequence[Spec]) -> list[Tensor] | None:
    """Return unscaled replacements for the feedback's and the driver's weights, or None.

    If deterministic initializers have given both inputs a column of the same direction, each input
    takes its own columns of a matrix that is generated for all channels.
    """
    are_callable = all(callable(resolve("initializer", spec)[0]) for spec in specs)
    if not are_callable or weights[0].is_meta or not _have_parallel_columns(*weights):
        return None
    if not all(_is_deterministic(s, *w.shape) for s, w in zip(specs, weights, strict=True)):
        return None
    row_count, widths = len(weights[0]), [weight.shape[1] for weight in weights]
    try:
        matrices = [_generate_matrix(spec, row_count, sum(widths), 0) for spec in specs]
    except ValueError as error:
        raise ValueError(
            "feedback_initializer and input_initializer give the feedback and the driver the same "
            f"weights, and cannot generate {sum(widths)} columns for both. To keep those weights, "
            f"pass them as arrays. {error}"
        ) from error
    return [matrix.split(widths, 1)[index] for index, matrix in enumerate(matrices)]


def _generate_matrix(spec: Spec, row_count: int, column_count: int, seed: int) -> Tensor:
    return WeightSource(seed, torch.float64).input(row_count, column_count, spec)


def _have_parallel_columns(first: Tensor, second: Tensor) -> bool:
    first, second = (x.double() / x.double().norm(dim=0) for x in (first, second))
    return bool(((first.T @ second).abs() > 1 - 1e-9).any())  # a zero column gives NaN


def _is_deterministic(spec: Spec, row_count: int, column_count: int) -> bool:
    seeds = range(2 + _MIN_COMPARED_ENTRY_COUNT // (row_count * column_count))
    matrices = (_generate_matrix(spec, row_count, column_count, seed) for seed in seeds)
    return all(map(next(matrices).equal, matrices))
