"""Ridge regression, solved directly or by conjugate gradients."""

import warnings

import torch
from torch import Tensor

from resdag._checks import validate_integer, validate_positive
from resdag.layers.readouts.base import Accumulator, ReadoutLayer
from resdag.layers.readouts.statistics import Statistics
from resdag.storage.schema import stored_as


@stored_as("RidgeReadoutLayer")
class RidgeReadoutLayer(ReadoutLayer):
    """Ridge regression: minimises `|XW + b - Y|^2 + alpha |W|^2` in float64, for any model dtype.

    Args:
        in_features: Number of input features.
        out_features: Number of target features.
        bias: If True, also fit an intercept.
        name: Key of this readout in the `targets` of `ESNTrainer.fit`.
        trainable: If True, the parameters require gradients.
        alpha: The non-negative ridge penalty.
        dtype: Floating-point dtype, or None for torch's default.

    Example:
        >>> x = torch.randn(100, 4, dtype=torch.float64)
        >>> y = 2 * x[:, :1] + 1
        >>> readout = resdag.layers.RidgeReadoutLayer(4, 1, alpha=1e-6).fit(x, y)
        >>> round(readout.weight[0, 0].item(), 3), round(readout.bias.item(), 3)
        (2.0, 1.0)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        name: str | None = None,
        trainable: bool = False,
        alpha: float = 1e-6,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, name, trainable, dtype=dtype)
        self.alpha = validate_positive("alpha", alpha, allow_zero=True)

    def new_statistics(self) -> Accumulator:
        return self.least_squares(validate_positive("alpha", self.alpha, allow_zero=True))

    def solve(self, statistics: Statistics) -> None:
        self.set_solution(statistics.solve(self.alpha, self.bias is not None), statistics)


@stored_as("ScaledRidgeReadoutLayer")
class ScaledRidgeReadoutLayer(RidgeReadoutLayer):
    """Ridge regression on standardised features, so that `alpha` does not depend on their scale.

    Without a bias, features are divided by their root mean square instead.

    Args:
        in_features: Number of input features.
        out_features: Number of target features.
        bias: If True, also fit an intercept.
        name: Key of this readout in the `targets` of `ESNTrainer.fit`.
        trainable: If True, the parameters require gradients.
        alpha: The non-negative ridge penalty on the standardised features' weights.
        dtype: Floating-point dtype, or None for torch's default.

    Example:
        >>> x = torch.randn(100, 4, dtype=torch.float64)
        >>> y = 2 * x[:, :1] + 1
        >>> readout = resdag.layers.ScaledRidgeReadoutLayer(4, 1).fit(x, y)
        >>> round(readout.weight[0, 0].item(), 3), round(readout.bias.item(), 3)
        (2.0, 1.0)
    """

    def new_statistics(self) -> Accumulator:
        return self.least_squares(0.0)

    def solve(self, statistics: Statistics) -> None:
        system, right_hand_side = statistics.triangular(0.0, self.bias is not None)
        assert statistics.mean is not None
        scale = system.norm(dim=0) / statistics.count**0.5
        scale = scale.where(scale > 1e-14 * statistics.mean[: len(scale)].abs(), torch.inf)
        scaled = Statistics(self.in_features, self.alpha)
        scaled.add(system / scale, right_hand_side)
        self.set_solution(scaled.solve(self.alpha, centred=False) / scale[:, None], statistics)


@stored_as("CGReadoutLayer")
class CGReadoutLayer(RidgeReadoutLayer):
    """Ridge regression by preconditioned conjugate gradients.

    The preconditioner is the factor of the problem with ten times the penalty. That bounds the
    condition number by 10 at any scale of data, so about 40 iterations reach full precision.

    Args:
        in_features: Number of input features.
        out_features: Number of target features.
        bias: If True, also fit an intercept.
        name: Key of this readout in the `targets` of `ESNTrainer.fit`.
        trainable: If True, the parameters require gradients.
        alpha: The non-negative ridge penalty.
        max_iter: Maximum number of iterations. Reaching it emits a `RuntimeWarning`.
        tol: Relative residual at which the iteration stops.
        dtype: Floating-point dtype, or None for torch's default.

    Example:
        >>> x = torch.randn(100, 4, dtype=torch.float64)
        >>> y = 2 * x[:, :1] + 1
        >>> readout = resdag.layers.CGReadoutLayer(4, 1, tol=1e-10).fit(x, y)
        >>> round(readout.weight[0, 0].item(), 3), round(readout.bias.item(), 3)
        (2.0, 1.0)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        name: str | None = None,
        trainable: bool = False,
        alpha: float = 1e-6,
        max_iter: int = 100,
        tol: float = 1e-12,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, name, trainable, alpha, dtype=dtype)
        self.max_iter = validate_integer("max_iter", max_iter)
        self.tol = validate_positive("tol", tol)

    def solve(self, statistics: Statistics) -> None:
        centred = self.bias is not None
        system, right_hand_side = statistics.triangular(self.alpha, centred)
        # A smaller penalty is lost to rounding, and the factor may be singular.
        min_alpha = max((1e-14 * float(system.norm())) ** 2, torch.finfo(torch.float64).tiny)
        if self.alpha < min_alpha:
            system, right_hand_side = statistics.triangular(min_alpha, centred)
        preconditioner = statistics.triangular(10 * max(self.alpha, min_alpha), centred)[0]

        def apply_preconditioner(x: Tensor, transposed: bool = False) -> Tensor:
            matrix = preconditioner.T if transposed else preconditioner
            return torch.linalg.solve_triangular(matrix, x, upper=not transposed)  # type: ignore[no-any-return]

        weights, direction = torch.zeros_like(right_hand_side), torch.zeros_like(right_hand_side)
        residual = right_hand_side
        threshold = (self.tol * right_hand_side.norm(dim=0)) ** 2
        previous_squared_norm = right_hand_side.new_ones(self.out_features)
        for _ in range(self.max_iter):
            gradient = apply_preconditioner(system.T @ residual, transposed=True)
            squared_norm = gradient.square().sum(0)
            if not (is_active := squared_norm > threshold).any():
                break
            direction = gradient + direction * squared_norm / previous_squared_norm
            direction = direction.where(is_active, 0)
            weight_step = apply_preconditioner(direction)
            residual_step = system @ weight_step
            step_size = (squared_norm / residual_step.square().sum(0)).where(is_active, 0)
            weights = weights + step_size * weight_step
            residual = residual - step_size * residual_step
            previous_squared_norm = squared_norm
        else:
            message = (
                f"Conjugate gradients did not reach tol={self.tol} in max_iter={self.max_iter}"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self.set_solution(weights, statistics)
