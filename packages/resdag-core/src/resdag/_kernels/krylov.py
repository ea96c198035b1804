"""Estimates of a spectral radius by power iteration and Arnoldi's method on a packed matrix."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from resdag._kernels.jit import Float64Array, FloatArray, inner_kernel, kernel
from resdag._kernels.products import PackedMatrix, copy_aligned, multiply_packed
from resdag._kernels.simd import (
    Pointer,
    broadcast_scalar,
    fma,
    get_data_pointer,
    get_lane_count,
    load_vector,
    offset_pointer,
    store_vector,
    sum_lanes,
)

_BASIS_SIZE = 20
_RESIDUAL_TOLERANCE = 5e-5  # relative to the radius
_INITIAL_SLICE_COST = 50_000_000  # weights accessed
_PADDING = 64  # entries past the end of a vector that a product may access


@inner_kernel
def _compute_dot_product(x: Pointer[float], y: Pointer[float], size: int) -> float:
    sums = broadcast_scalar(x, 0.0)
    for i in range(0, size, get_lane_count(x)):
        sums = fma(load_vector(x, i), load_vector(y, i), sums)
    return float(sum_lanes(sums))


@inner_kernel
def _compute_axpy(
    target: Pointer[float], a: float, x: Pointer[float], y: Pointer[float], size: int
) -> None:
    """Compute `target = a * x + y`."""
    for i in range(0, size, get_lane_count(x)):
        store_vector(target, i, fma(broadcast_scalar(x, a), load_vector(x, i), load_vector(y, i)))


@kernel
def _extend_basis(
    matrix: tuple[int, FloatArray, NDArray[np.uint32]],
    size: int,
    workspace: Float64Array,
    basis: Float64Array,
    norms: Float64Array,
    hessenberg: Float64Array,
    start: int,
    stop: int,
) -> None:
    """Compute each row of `basis` from the previous one, by `norms.shape[1]` normalized products.

    `norms` receives the norm of each product. Unless `hessenberg` is empty, each new row is
    orthonormalized against the earlier rows, and `hessenberg` receives the coefficients. One call
    computes the products `start:stop`, as indices of the flattened `norms`.
    """
    (layout, values, indices), row_stride = matrix, basis.shape[1]
    weight_pointer, index_pointer = get_data_pointer(values), get_data_pointer(indices)
    basis_pointer, zeros = get_data_pointer(basis), get_data_pointer(workspace)
    y, scratch = offset_pointer(zeros, row_stride), offset_pointer(zeros, 2 * row_stride)
    for index in range(start, stop):
        row, step = divmod(index, norms.shape[1])
        new_row = offset_pointer(basis_pointer, (row + 1) * row_stride)
        x = offset_pointer(new_row, 0 if step else -row_stride)
        multiply_packed(layout, y, size, x, size, zeros, 0, weight_pointer, index_pointer, scratch)
        store_vector(y, size, load_vector(zeros, 0))
        norms[row, step] = math.sqrt(_compute_dot_product(y, y, size))
        _compute_axpy(new_row, 1 / max(norms[row, step], 1e-300), y, zeros, size)
        if len(hessenberg) and step == norms.shape[1] - 1:
            for i in range(2 * (row + 1)):  # a second Gram-Schmidt pass removes rounding errors
                earlier_row = offset_pointer(basis_pointer, i % (row + 1) * row_stride)
                coefficient = _compute_dot_product(earlier_row, new_row, size)
                hessenberg[i % (row + 1), row] += coefficient
                _compute_axpy(new_row, -coefficient, earlier_row, new_row, size)
            hessenberg[row + 1, row] = math.sqrt(_compute_dot_product(new_row, new_row, size))
            _compute_axpy(new_row, 1 / max(hessenberg[row + 1, row], 1e-300), new_row, zeros, size)


def _extend_basis_with_scipy(
    matrix: sparse.csr_array,
    basis: Float64Array,
    norms: Float64Array,
    hessenberg: Float64Array,
    start: int,
    stop: int,
) -> None:
    """Compute what `_extend_basis` does, without compiled code."""
    for index in range(start, stop):
        row, step = divmod(index, norms.shape[1])
        y = matrix @ basis[row + bool(step)]
        norms[row, step] = np.linalg.norm(y)
        y /= max(norms[row, step], 1e-300)
        if len(hessenberg) and step == norms.shape[1] - 1:
            for _ in range(2):
                hessenberg[: row + 1, row] += (coefficients := basis[: row + 1] @ y)
                y -= coefficients @ basis[: row + 1]
            hessenberg[row + 1, row] = np.linalg.norm(y)
            y /= max(hessenberg[row + 1, row], 1e-300)
        basis[row + 1] = y


class RadiusEstimate(NamedTuple):
    """The modulus of a Ritz value, with its relative residual and its unit Ritz vector."""

    radius: float
    residual: float = 0.0
    vector: NDArray[np.inexact] | None = None


class KrylovIteration:
    """Repeated products of a square float64 matrix with a random start vector.

    A SciPy matrix needs no compiled kernel. `iterate_slices(start, stop, initial_length)` divides
    the products among kernel calls.
    """

    def __init__(
        self,
        matrix: PackedMatrix | sparse.csr_array,
        size: int,
        seed: int,
        iterate_slices: Callable[[int, int, int], Iterable[tuple[int, int]]],
    ) -> None:
        shape = _BASIS_SIZE + 5, size + -size % 8 + _PADDING
        buffer = copy_aligned(np.zeros(shape)).reshape(shape)
        workspace, padded_basis = buffer[:4], buffer[4:]
        self._basis = padded_basis[:, :size]
        self._basis[0] = np.random.default_rng(seed).standard_normal(size)
        self._iterate_slices, self._initial_length = iterate_slices, 1
        if isinstance(matrix, PackedMatrix):
            matrix_fields = matrix.layout, matrix.values, matrix.indices
            self._extend_basis = partial(
                _extend_basis, matrix_fields, size, workspace, padded_basis
            )
            self._initial_length = _INITIAL_SLICE_COST // (matrix.values.size + size)
        else:
            self._extend_basis = partial(_extend_basis_with_scipy, matrix, self._basis)

    def _compute_products(self, norms: Float64Array, hessenberg: Float64Array) -> None:
        for start, stop in self._iterate_slices(0, norms.size, self._initial_length):
            self._extend_basis(norms, hessenberg, start, stop)

    def _run_power_iteration(self, step_count: int) -> Float64Array:
        norms = np.empty(step_count)
        self._compute_products(norms.reshape(1, -1), np.empty((0, 0)))
        self._basis[0] = self._basis[1]
        return norms

    def measure_growth_rate(self, step_count: int) -> float:
        """Return the mean growth factor per step over the last half of `step_count` more steps."""
        return _compute_geometric_mean(self._run_power_iteration(step_count)[step_count // 2 :])

    def estimate_radius(self, power: int) -> RadiusEstimate:
        """Apply Arnoldi's method to a power of the matrix. The radius is NaN unless it converges.

        The largest eigenvalues of a random matrix are clustered, and a power separates them.
        """
        norms = self._run_power_iteration(_BASIS_SIZE * power)[power:]
        scale = _compute_geometric_mean(norms)
        if not scale or np.ptp(norms) <= 1e-9 * scale:  # converged, or an orthogonal matrix
            return RadiusEstimate(scale)
        norms, hessenberg = np.empty((_BASIS_SIZE, power)), np.zeros((_BASIS_SIZE + 1, _BASIS_SIZE))
        self._compute_products(norms, hessenberg)
        # Once the basis spans an invariant subspace, further rows hold only rounding errors.
        dimension = 1 + np.append(hessenberg.diagonal(-1)[:-1] < 1e-12, True).argmax()
        with np.errstate(all="ignore"):
            projected = (hessenberg * (norms / scale).prod(1))[: dimension + 1, :dimension]
        if not np.isfinite(projected).all():
            return RadiusEstimate(math.nan)
        eigenvalues, eigenvectors = np.linalg.eig(projected[:-1])
        index = np.abs(eigenvalues).argmax()
        modulus, eigenvector = abs(eigenvalues[index]), eigenvectors[:, index]
        residual = abs(projected[-1, -1] * eigenvector[-1])
        if not residual < _RESIDUAL_TOLERANCE * power * modulus:
            return RadiusEstimate(math.nan)
        # Unlike matmul, einsum does not wake the BLAS thread pool.
        ritz_vector = np.einsum("i,ij", eigenvector, self._basis[:dimension])
        radius = float(scale * modulus ** (1 / power))
        return RadiusEstimate(radius, residual / power / modulus, ritz_vector)


def _compute_geometric_mean(norms: Float64Array) -> float:
    return math.exp(np.log(norms).mean()) if norms.all() else 0.0
