"""The spectral radius of a dense or sparse matrix, verified by two independent estimates."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse import csgraph

from resdag._kernels.availability import is_jit_enabled
from resdag._kernels.density import is_dense_faster
from resdag._kernels.krylov import KrylovIteration, RadiusEstimate
from resdag._kernels.products import pack_dense, pack_sparse
from resdag._threads import get_thread_count, iterate_slices, run_parallel

_RELATIVE_TOLERANCE = 2e-4
_MIN_KRYLOV_SIZE = 33
_MAX_DIRECT_SIZE = 4096
_MAX_SERIAL_NONZERO_COUNT = 12_000
# A hyperparameter search scales the same matrix repeatedly.
_radius_cache: dict[bytes, float] = {}


def compute_spectral_radius(matrix: NDArray[np.float64] | sparse.sparray) -> float:
    """Return the largest modulus of an eigenvalue, or raise `ValueError` if it is ill-conditioned."""
    csr = sparse.csr_array(matrix, copy=True)
    csr.sum_duplicates()
    csr.eliminate_zeros()
    key = b"".join(hashlib.sha256(array).digest() for array in (csr.indptr, csr.indices, csr.data))
    if (radius := _radius_cache.get(key)) is None:
        if len(_radius_cache) > 1000:
            _radius_cache.clear()
        scale = float(np.abs(csr.data).max(initial=0))  # prevents overflow and underflow of squares
        csr.data /= scale
        radius = _radius_cache[key] = scale * _compute_max_component_radius(csr)
    return radius


def _compute_max_component_radius(matrix: sparse.csr_array) -> float:
    # The eigenvalues are those of the strongly connected components. Solving each one separately
    # removes the paths between them, whose zero eigenvalues are ill-conditioned.
    component_count, labels = csgraph.connected_components(matrix, connection="strong")
    if component_count == 1 < len(labels):
        return _compute_component_radius(matrix)
    sizes = np.bincount(labels, minlength=component_count)
    radius = float(np.abs(matrix.diagonal()[sizes[labels] == 1]).max(initial=0))
    order = np.argsort(labels, kind="stable")
    matrix = matrix[order][:, order]
    for stop, size in zip(np.cumsum(sizes)[sizes > 1], sizes[sizes > 1], strict=True):
        component = matrix[stop - size : stop, stop - size : stop]
        radius = max(radius, _compute_component_radius(component))
    return radius


def _compute_component_radius(matrix: sparse.csr_array) -> float:
    size = matrix.shape[0]
    if matrix.nnz == size:  # a single cycle, whose eigenvalues all have the same modulus
        return float(np.exp(np.log(np.abs(matrix.data)).mean()))
    if matrix.nnz - np.count_nonzero(matrix.diagonal()) == 2 * (size - 1):
        # A tree's eigenvalues depend only on the products W[i, j] W[j, i], so balance each pair.
        balanced = abs(matrix.multiply(matrix.T)).sqrt().multiply(matrix.sign())
        matrix = balanced.tocsr() if balanced.nnz == matrix.nnz else matrix
    for first, second in _generate_estimates(matrix):
        if math.isclose(first, second, rel_tol=_RELATIVE_TOLERANCE):
            return max(first, second)
    raise ValueError(
        f"The spectral radius of this {size} x {size} matrix cannot be computed to 0.1%: its "
        "eigenvalues are ill-conditioned. Pass a scaled matrix with spectral_radius=None."
    )


def _generate_estimates(matrix: sparse.csr_array) -> Iterator[Sequence[float]]:
    """Yield pairs of independent estimates, from the fastest method to the most robust."""
    size = matrix.shape[0]
    if use_krylov := size >= _MIN_KRYLOV_SIZE:
        thread_count = get_thread_count() if matrix.nnz > _MAX_SERIAL_NONZERO_COUNT else 1
        iterations = _create_iteration(matrix, 0), _create_iteration(matrix.T, 1)
        previous_radius = math.nan
        for multiplier in (1, 3, 9, 27):
            power = multiplier * round(size**0.5 / 2.2) | 1
            jobs = [partial(iteration.estimate_radius, power) for iteration in iterations]
            right, left = run_parallel(jobs, thread_count)
            # For a highly non-normal matrix, both estimates can match a transient growth rate. That
            # rate changes with the power, so such a matrix is compared across two powers.
            yield (
                right.radius if _is_well_conditioned(right, left) else previous_radius,
                left.radius,
            )
            previous_radius = right.radius
    if size <= _MAX_DIRECT_SIZE:
        dense = matrix.toarray()
        # A permutation changes the rounding errors, which moves an ill-conditioned eigenvalue.
        order = np.random.default_rng(0).permutation(size)
        radii = [np.abs(np.linalg.eigvals(m)).max() for m in (dense, dense.T[order][:, order])]
        # Both can lose a tiny weight that closes a long cycle. Power iteration does not.
        if not use_krylov and np.abs(matrix.data).min() > 1e-8:
            yield radii
            return
        iteration = iterations[0] if use_krylov else _create_iteration(matrix, 0)
        if math.isclose(iteration.measure_growth_rate(8000), radii[0], rel_tol=0.01):
            yield radii
    else:
        measure_right, measure_left = (iteration.measure_growth_rate for iteration in iterations)
        yield run_parallel(
            [partial(measure_right, 4000), partial(measure_left, 8000)], thread_count
        )


def _is_well_conditioned(right: RadiusEstimate, left: RadiusEstimate) -> bool:
    """Test the first-order error bound: the residual over the inner product of the eigenvectors."""
    if right.vector is None or left.vector is None:
        return right.vector is left.vector
    inner_product = max(abs((right.vector * y).sum()) for y in (left.vector, left.vector.conj()))
    return bool(max(right.residual, left.residual) < 1e-3 * inner_product)


def _create_iteration(matrix: sparse.sparray, seed: int) -> KrylovIteration:
    size = matrix.shape[0]
    if not is_jit_enabled():
        return KrylovIteration(matrix.tocsr(), size, seed, iterate_slices)
    if is_dense_faster(matrix.nnz, size**2):
        return KrylovIteration(pack_dense(matrix.toarray()), size, seed, iterate_slices)
    csr = matrix.tocsr()
    rows = np.repeat(np.arange(size), np.diff(csr.indptr))
    packed = pack_sparse(rows, csr.indices, csr.data, csr.shape)
    return KrylovIteration(packed, size, seed, iterate_slices)
