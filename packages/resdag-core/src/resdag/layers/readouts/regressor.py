"""Any scikit-learn regressor as a readout."""

from typing import TYPE_CHECKING, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from resdag._memory import require_memory
from resdag.engine import Unwatched
from resdag.layers.readouts.base import ReadoutLayer
from resdag.storage.schema import stored_as

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator


@stored_as("KeptRows")
class KeptRows(Unwatched):
    """All training rows, for estimators that have no sufficient statistics."""

    def __init__(self) -> None:
        self.blocks: list[tuple[Tensor, ...]] = []
        self.weighted = False

    def add(self, features: Tensor, targets: Tensor, weights: Tensor | None = None) -> None:
        element_count = features.numel() + sum(block[0].numel() for block in self.blocks)
        require_memory("Storing every row for a scikit-learn readout", 16 * element_count)
        self.weighted |= weights is not None
        tensors = features, targets, torch.ones(len(features)) if weights is None else weights
        self.blocks.append(tuple(tensor.to("cpu", torch.float64, copy=True) for tensor in tensors))

    def merge(self, other: Self) -> None:
        self.blocks, self.weighted = self.blocks + other.blocks, self.weighted or other.weighted


@stored_as("SklearnReadoutLayer")
class SklearnReadoutLayer(ReadoutLayer):
    """A readout that fits a scikit-learn regressor.

    It stores every training row, runs outside the fused kernel and has no gradient. The fit does
    not use `weight`.

    Args:
        in_features: Number of input features.
        out_features: Number of target features.
        estimator: A regressor instance. A clone of it is fitted and stored as `regressor`; one
            clone per target if it does not support multiple outputs.
        name: Key of this readout in the `targets` of `ESNTrainer.fit`.
        dtype: Floating-point dtype, or None for torch's default.

    Raises:
        TypeError: If `estimator` is not a regressor instance.

    Example:
        >>> from sklearn.svm import SVR
        >>> x, y = torch.randn(50, 4), torch.randn(50, 2)
        >>> resdag.layers.SklearnReadoutLayer(4, 2, SVR()).fit(x, y)(x).shape
        torch.Size([50, 2])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        estimator: "BaseEstimator",
        name: str | None = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        from sklearn.base import is_regressor

        super().__init__(in_features, out_features, False, name, dtype=dtype)
        if isinstance(estimator, type | str) or not is_regressor(estimator):
            raise TypeError(f"estimator must be an instance of a regressor, got {estimator!r}")
        self.estimator = estimator
        self.regressor: BaseEstimator | None = None

    def new_statistics(self) -> KeptRows:
        return KeptRows()

    def solve(self, statistics: KeptRows) -> None:
        from sklearn import base, multioutput, utils

        x, y, weights = (
            torch.cat(tensors).numpy() for tensors in zip(*statistics.blocks, strict=True)
        )
        regressor = base.clone(self.estimator)
        target_tags = utils.get_tags(regressor).target_tags
        if self.out_features == 1 and target_tags.single_output:
            y = y[:, 0]
        elif not target_tags.multi_output:
            regressor = multioutput.MultiOutputRegressor(regressor)
        regressor.fit(x, y, **({"sample_weight": weights} if statistics.weighted else {}))
        self.regressor = regressor

    def forward(self, features: Tensor | ArrayLike) -> Tensor:
        """Predict the targets with the fitted regressor.

        Args:
            features: A tensor or an array of shape `(..., in_features)`.

        Returns:
            A tensor of shape `(..., out_features)`, with NaN in rows with a non-finite feature.

        Raises:
            ValueError: If `features` has the wrong size or dtype.
            RuntimeError: If the result would require a gradient.
        """
        result = super().forward(features)  # validates the input; the output until the first fit
        if self.regressor is None:
            return result
        if result.requires_grad:
            raise RuntimeError(
                "No gradient passes through a scikit-learn readout; use torch.no_grad"
            )
        features = self._convert_to_tensor(features)
        rows = self._flatten_rows(features).to("cpu", torch.float64, copy=True)
        predicted = self.regressor.predict(rows.nan_to_num(0, 0, 0).numpy())
        predicted = torch.tensor(predicted).to(result).reshape(result.shape)
        return predicted.where(features.isfinite().all(-1, keepdim=True), torch.nan)

    def get_extra_state(self) -> "BaseEstimator | None":
        """Return the fitted regressor, or None, for `state_dict`."""
        return self.regressor

    def set_extra_state(self, state: "BaseEstimator | None") -> None:
        """Restore the regressor, for `load_state_dict`.

        Args:
            state: The result of `get_extra_state`.
        """
        self.regressor = state
