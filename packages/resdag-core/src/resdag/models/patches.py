"""Layers that split a field into a batch of patches and reassemble their predictions."""

from collections.abc import Sequence
from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from resdag._checks import validate_positive
from resdag._memory import require_memory
from resdag.engine import Unwatched
from resdag.layers.readouts import RidgeReadoutLayer, Statistics
from resdag.layers.readouts.base import Accumulator, get_block_row_count
from resdag.storage.schema import stored_as


@stored_as("SplitPatches")
class SplitPatches(nn.Module):
    """Maps `(batch, time, features)` to `(batch * patches, time, patch_size)`.

    Row `p` of `columns` contains the feature indices of patch `p`; index -1 selects a zero.
    """

    columns: Tensor

    def __init__(self, columns: Tensor) -> None:
        super().__init__()
        self.register_buffer("columns", columns)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.pad(x, (0, 1))[..., self.columns].transpose(1, 2).flatten(0, 1)


@stored_as("StackPatches")
class StackPatches(nn.Module):
    """Joins `(batch * patches, time, size)` inputs into `(batch, time, patches, total_size)`."""

    def __init__(self, patches: int) -> None:
        super().__init__()
        self.patches = patches

    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.unflatten(torch.cat(inputs, -1), 0, (-1, self.patches)).transpose(1, 2)


@stored_as("PatchStatistics")
class PatchStatistics(Unwatched):
    """One `Statistics` per group of patches that share weights. Solutions are concatenated."""

    def __init__(self, groups: list[Statistics]) -> None:
        self.groups = groups

    def add(self, features: Tensor, targets: Tensor, weights: Tensor | None = None) -> None:
        """Add features and targets of shape `(rows, groups, size)`."""
        for index, group in enumerate(self.groups):
            group.add(features[:, index], targets[:, index], weights)

    def merge(self, other: Self) -> None:
        for group, other_group in zip(self.groups, other.groups, strict=True):
            group.merge(other_group)

    def solve(self, alpha: float, centred: bool = True) -> Tensor:
        return torch.cat([group.solve(alpha, centred) for group in self.groups], -1)

    def sweep(self, alphas: Sequence[float], centred: bool = True) -> Tensor:
        return torch.cat([group.sweep(alphas, centred) for group in self.groups], -1)

    def intercept(self, weights: Tensor) -> Tensor:
        pairs = zip(self.groups, weights.chunk(len(self.groups), -1), strict=True)
        return torch.cat([group.intercept(group_weights) for group, group_weights in pairs], -1)


@stored_as("PatchReadoutLayer")
class PatchReadoutLayer(RidgeReadoutLayer):
    """Ridge regression from `(..., patches, in_features)` to a whole field.

    Row `p` of `columns` contains the feature indices that patch `p` predicts; each index occurs
    once. `weight` has one block of rows per patch or, if `shared`, one block for all patches.
    """

    columns: Tensor
    places: Tensor  # the inverse permutation of `columns.flatten()`

    def __init__(
        self,
        in_features: int,
        columns: Tensor,
        shared: bool = False,
        name: str | None = None,
        alpha: float = 1e-6,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        group_count = 1 if shared else len(columns)
        super().__init__(
            in_features, group_count * columns.shape[1], name=name, alpha=alpha, dtype=dtype
        )
        self.groups, self.out_features = group_count, columns.numel()
        self.register_buffer("columns", columns)
        self.register_buffer("places", columns.flatten().argsort())

    def forward(self, features: Tensor | ArrayLike) -> Tensor:
        features = self._convert_features(features)
        weight = self.weight.view(self.groups, -1, self.in_features)
        rows = features.reshape(-1, self.groups, self.in_features).transpose(0, 1)
        patches = torch.bmm(rows, weight.mT).transpose(0, 1).flatten(1) + self.bias
        return patches.reshape(*features.shape[:-2], -1)[..., self.places]

    def new_statistics(self) -> Accumulator:
        column_count = self.in_features + self.columns.shape[1]
        if self.weight.is_cpu:
            description = f"Fitting {self.groups} readout(s) of {self.in_features} features"
            require_memory(description, 16 * (self.groups + 1) * column_count**2)
        alpha = validate_positive("alpha", self.alpha, allow_zero=True)
        return PatchStatistics([Statistics(self.in_features, alpha) for _ in range(self.groups)])

    @torch.no_grad()
    def accumulate(
        self,
        statistics: Accumulator,
        features: Tensor | ArrayLike,
        targets: Tensor | ArrayLike,
        sample_weight: Tensor | ArrayLike | None = None,
    ) -> None:
        features, targets = self._convert_to_tensor(features), self._convert_to_tensor(targets)
        patch_count, patch_size = self.columns.shape
        leading_shape = tuple(targets.shape[:-1])
        expected_shape = (*leading_shape, patch_count, self.in_features)
        if features.shape != expected_shape or targets.shape[-1:] != (self.out_features,):
            raise ValueError(
                f"Expected features (..., {patch_count}, {self.in_features}) and targets (..., "
                f"{self.out_features}), got {tuple(features.shape)} and {tuple(targets.shape)}"
            )
        tensors = [
            features.reshape(-1, self.groups, self.in_features),
            targets[..., self.columns].reshape(-1, self.groups, patch_size),
        ]
        if sample_weight is not None:
            weights = self._convert_to_tensor(sample_weight).double()
            if weights.shape != leading_shape or not (weights.isfinite() & (weights >= 0)).all():
                raise ValueError(
                    f"sample_weight must be finite, non-negative and of shape {leading_shape}, "
                    f"got shape {tuple(weights.shape)}"
                )
            tensors.append(weights.flatten().repeat_interleave(patch_count // self.groups))
        block_row_count = get_block_row_count(self.in_features)
        for block in zip(*(tensor.split(block_row_count) for tensor in tensors), strict=True):
            statistics.add(*block)
