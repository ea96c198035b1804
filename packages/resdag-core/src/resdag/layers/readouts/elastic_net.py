"""A readout with sparse weights."""

import numpy as np
import torch

from resdag._checks import validate_positive
from resdag._memory import require_memory
from resdag.layers.readouts.ridge import RidgeReadoutLayer
from resdag.layers.readouts.statistics import Statistics
from resdag.storage.schema import stored_as


@stored_as("ElasticNetReadoutLayer")
class ElasticNetReadoutLayer(RidgeReadoutLayer):
    """The elastic net (Zou and Hastie 2005): minimises `|XW + b - Y|^2 + alpha |W|^2 + l1 |W|_1`.

    An active-set method finds the exact minimum. Coordinate descent would converge slowly, because
    reservoir states are nearly collinear.

    Args:
        in_features: Number of input features.
        out_features: Number of target features.
        bias: If True, also fit an intercept.
        name: Key of this readout in the `targets` of `ESNTrainer.fit`.
        trainable: If True, the parameters require gradients.
        alpha: The non-negative L2 penalty.
        l1: The non-negative L1 penalty. 0 gives ridge regression.
        dtype: Floating-point dtype, or None for torch's default.

    Example:
        >>> x = torch.randn(100, 4, dtype=torch.float64)
        >>> y = 2 * x[:, :1] + 1
        >>> readout = resdag.layers.ElasticNetReadoutLayer(4, 1, l1=1.0).fit(x, y)
        >>> (readout.weight != 0).tolist()
        [[True, False, False, False]]
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        name: str | None = None,
        trainable: bool = False,
        alpha: float = 1e-6,
        l1: float = 1e-3,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, name, trainable, alpha, dtype=dtype)
        self.l1 = validate_positive("l1", l1, allow_zero=True)

    def solve(self, statistics: Statistics) -> None:
        from scipy.optimize import nnls

        if not validate_positive("l1", self.l1, allow_zero=True):
            return super().solve(statistics)
        feature_count = self.in_features
        require_memory(f"An elastic net of {feature_count} features", 150 * feature_count**2)
        system, right_hand_side = (
            matrix.cpu().numpy() for matrix in statistics.triangular(0.0, self.bias is not None)
        )
        # With W = P - Q for non-negative P and Q, the penalty is `|sqrt_alpha [P, Q] + shift|^2` up
        # to a constant. That requires alpha > 0, so the lasso gets one at the rounding level.
        min_sqrt_alpha = 1e-8 * np.linalg.norm(system, axis=0)
        min_sqrt_alpha = np.where(min_sqrt_alpha > 0, min_sqrt_alpha, 1)
        sqrt_alpha = np.tile(np.maximum(self.alpha**0.5, min_sqrt_alpha), 2)
        stacked = np.block([[system, -system], [np.diag(sqrt_alpha)]])
        shift = self.l1 / (2 * sqrt_alpha)
        solutions = [
            nnls(stacked, np.r_[column, -shift], maxiter=100 * feature_count)[0]
            for column in right_hand_side.T
        ]
        weights = np.stack([x[:feature_count] - x[feature_count:] for x in solutions], 1)
        self.set_solution(torch.from_numpy(weights), statistics)
