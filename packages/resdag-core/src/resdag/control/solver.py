"""Solves a sequence of similar bounded problems, and carries their curvature from one to the next."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, minimize

type Array = NDArray[np.float64]
type Objective = Callable[[Array], tuple[float, Array]]

_MAX_DENSE_SIZE = 100  # an iteration of SLSQP takes cubic time
_NON_FINITE_PENALTY = 10.0  # in initial costs; a finite value lets the line search backtrack


class Evaluation(NamedTuple):
    point: Array
    cost: float
    gradient: Array


class WarmStartSolver:
    """Starts with L-BFGS-B. Later problems go to SLSQP, in coordinates of unit curvature."""

    def __init__(self, lower: Array, upper: Array, max_iterations: int, tolerance: float) -> None:
        self._lower, self._upper, self._tolerance = lower, upper, tolerance
        self._max_iterations = max_iterations
        half_widths = (upper - lower) / 2
        self._scales = np.where(np.isfinite(half_widths) & (half_widths > 0), half_widths, 1)
        self._inverse_hessian: Array | None = None

    def reset(self) -> None:
        self._inverse_hessian = None

    def solve(self, objective: Objective, start: Array) -> list[Evaluation]:
        """Return the finite evaluations in order. The list is empty if the first is not finite."""
        evaluations: list[Evaluation] = []

        def evaluate(point: Array) -> Evaluation | None:
            point = point.clip(self._lower, self._upper)
            if evaluations and np.array_equal(point, evaluations[0].point):
                return evaluations[0]
            cost, gradient = objective(point)
            if not math.isfinite(cost + gradient.sum()):
                return None
            evaluations.append(Evaluation(point, cost, gradient))
            return evaluations[-1]

        if (first := evaluate(start)) is None:
            return []
        if not self._run_dense(evaluate, first):
            self.reset()
            self._run_limited_memory(evaluate, min(evaluations, key=lambda x: x.cost))
        if len(start) <= _MAX_DENSE_SIZE:
            for pair in pairwise(evaluations):
                self._update_curvature(*pair)
        return evaluations

    def _run_limited_memory(
        self, evaluate: Callable[[Array], Evaluation | None], first: Evaluation
    ) -> None:
        def compute_objective(z: Array) -> tuple[float, Array]:
            cost, gradient = _normalize(evaluate(first.point + self._scales * z), first)
            return cost, self._scales * gradient

        bounds = Bounds(*((x - first.point) / self._scales for x in (self._lower, self._upper)))
        options = {"maxiter": self._max_iterations, "ftol": self._tolerance**2, "gtol": 0}
        origin = np.zeros_like(first.point)
        minimize(compute_objective, origin, (), "L-BFGS-B", True, bounds=bounds, options=options)

    def _run_dense(self, evaluate: Callable[[Array], Evaluation | None], first: Evaluation) -> bool:
        """Return False if there is no usable curvature, or SLSQP fails."""
        if self._inverse_hessian is None:
            return False
        try:
            basis = np.linalg.cholesky(self._inverse_hessian * (abs(first.cost) or 1))
        except np.linalg.LinAlgError:
            return False

        def compute_objective(z: Array) -> tuple[float, Array]:
            cost, gradient = _normalize(evaluate(first.point + basis @ z), first)
            return cost, gradient @ basis

        margins = np.concatenate([first.point - self._lower, self._upper - first.point])
        is_finite, scales = np.isfinite(margins), np.concatenate([self._scales] * 2)
        normals = (np.concatenate([basis, -basis]) / scales[:, None])[is_finite]
        margins = (margins / scales)[is_finite]
        bounds = {"type": "ineq", "fun": lambda z: margins + normals @ z, "jac": lambda _: normals}
        result = minimize(
            compute_objective,
            np.zeros_like(first.point),
            method="SLSQP",
            jac=True,
            constraints=[bounds] if len(margins) else [],
            options={"maxiter": self._max_iterations, "ftol": self._tolerance},
        )
        return bool(result.success or result.nit >= self._max_iterations)

    def _update_curvature(self, first: Evaluation, second: Evaluation) -> None:
        """Apply the BFGS update, unless the pair shows no positive curvature above rounding."""
        step, change = second.point - first.point, second.gradient - first.gradient
        scaled_step, scaled_change = step / self._scales, change * self._scales
        norms = math.sqrt((scaled_step @ scaled_step) * (scaled_change @ scaled_change))
        if (curvature := step @ change) <= 1e-6 * norms:
            return
        if (inverse := self._inverse_hessian) is None:
            inverse = np.diag(self._scales**2 * (scaled_step @ scaled_step) / curvature)
        projection = np.eye(len(step)) - step[:, None] * (change / curvature)
        self._inverse_hessian = projection @ inverse @ projection.T + step[:, None] * (
            step / curvature
        )


def _normalize(evaluation: Evaluation | None, first: Evaluation) -> tuple[float, Array]:
    """Return the cost and gradient relative to the first cost, so that its unit has no effect."""
    if evaluation is None:
        return _NON_FINITE_PENALTY, np.zeros_like(first.point)
    scale = abs(first.cost) or 1
    return evaluation.cost / scale, evaluation.gradient / scale
