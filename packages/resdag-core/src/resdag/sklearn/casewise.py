"""A ridge readout with one target for each sequence, fitted to pooled features.

Few cases are solved in the dual form, with exact leave-one-out errors. Many are streamed in blocks,
in constant memory. The bank's features are weighted by their relevance to the targets, so a case is
validated only with weights to which it did not contribute.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from resdag._data.arrays import Array
from resdag._memory import require_memory
from resdag.layers.readouts.statistics import Statistics
from resdag.sklearn.bank import ReservoirBank
from resdag.sklearn.cases import Cases, split_by_length
from resdag.sklearn.readouts import Readout, Validation
from resdag.sklearn.scaling import Features, FeatureScales, fold_features
from resdag.sklearn.single import PooledReservoir

type Extractor = ReservoirBank | PooledReservoir
type Indices = NDArray[np.int64]

_MAX_DUAL_CASES = 2048
_MAX_UNSKETCHED_CASES = 512
_DUAL_SKETCH_SIZE, _STREAMED_SKETCH_SIZE = 8191, 2053  # primes, so that the statistics are mixed
_FOLD_COUNT = 3
_MIN_FLOAT32_PENALTY = 1e-5  # the rounding error of the Gram matrix
_VALIDATION_STRIDE = 7  # the folds use every seventh feature
_SUFFICIENT_VALIDATION_CASES, _MAX_VALIDATION_CASES = 300, 8192
_FIT_BLOCK_SIZE, _PREDICT_BLOCK_SIZE, _PREDICT_CHUNK_ROWS = 512, 64, 1024


class _Spectrum(NamedTuple):
    """The eigendecomposition of the cases' Gram matrix."""

    vectors: NDArray[np.floating]
    values: NDArray[np.floating]

    @classmethod
    def from_features(cls, features: Features, weights: Array) -> Self:
        if features.dtype == np.float64:  # small penalties need the accuracy of an SVD
            vectors, singular_values, _ = np.linalg.svd(features.T, False)
            return cls(vectors, singular_values**2)
        values, vectors = np.linalg.eigh(_compute_gram(features, weights))
        return cls(vectors, values.clip(0))

    def solve_dual(self, targets: Array, alpha: float) -> Array:
        return np.asarray(
            self.vectors @ (self.vectors.T @ targets / (self.values + alpha)[:, None])
        )

    def compute_loo_residuals(
        self, targets: Array, shares: Array, alphas: Array, rows: Indices
    ) -> Array:
        """Return `(alphas, rows, outputs)` residuals. `shares` are the leverages of the intercept."""
        vectors, shrinkage = self.vectors[rows], self.values / (self.values + alphas[:, None])
        fitted = vectors @ (shrinkage[..., None] * (self.vectors.T @ targets))
        complements = 1 - shares[rows] - shrinkage @ np.square(vectors).T
        return np.asarray((targets[rows] - fitted) / complements.clip(1e-15)[..., None])


def fit_case_readout(
    extractor: Extractor, cases: Cases, alphas: Array
) -> tuple[Readout, Validation]:
    """Return the readout at the best of `alphas`, and its outputs for validation cases."""
    # Sorting by target makes every stride through the cases a stratified sample.
    order = np.lexsort(cases.targets.T)
    if np.count_nonzero(cases.targets, 0).max() <= 1:  # one case of each class validates nothing
        alphas = alphas[:1]
    fit = _fit_dual if len(order) <= _MAX_DUAL_CASES else _fit_streamed
    return fit(extractor, cases, order, alphas)


def compute_case_outputs(
    extractor: Extractor, sequences: Sequence[Array], readout: Readout
) -> Array:
    """Return `(sequences, outputs)` predictions."""
    outputs = np.tile(readout.intercept, (len(sequences), 1))
    for block, features in iterate_feature_blocks(extractor, sequences, np.arange(len(sequences))):
        total = np.zeros((len(readout.coef), len(block)))
        for start in range(0, len(features), _PREDICT_CHUNK_ROWS):  # converted within the cache
            rows = slice(start, start + _PREDICT_CHUNK_ROWS)
            total += readout.coef[:, rows] @ features[rows].astype(np.float64)
        outputs[block] += total.T
    return outputs


def iterate_feature_blocks(
    extractor: Extractor,
    sequences: Sequence[Array],
    indices: Indices,
    block_size: int = _PREDICT_BLOCK_SIZE,
) -> Iterator[tuple[Indices, Features]]:
    """Yield blocks of `indices`, with their `(features, cases)` values."""
    for block in split_by_length(sequences, indices, block_size):
        yield block, extractor.compute_features([sequences[index] for index in block])


def _center_features(features: Features, weights: Array) -> Array:
    """Center in place, multiply each case by the root of its weight, and return the mean."""
    mean = features @ (weights / weights.sum()).astype(features.dtype)
    features -= mean[:, None]
    if (weights != 1).any():
        features *= np.sqrt(weights).astype(features.dtype)
    return mean.astype(np.float64)


def _compute_gram(features: Features, weights: Array) -> Array:
    """Center again in float64: leave-one-out errors need the intercept's eigenvalue to be zero."""
    gram, direction = (features.T @ features).astype(np.float64), np.sqrt(weights / weights.sum())
    gram -= np.outer(gram @ direction, direction)
    return np.asarray(gram - np.outer(direction, direction @ gram))


def _draw_signs(count: int) -> Array:
    return np.where(np.random.default_rng(0).random(count) < 0.5, -1.0, 1.0)


def _expand_readout(
    solution: Array, factors: Array, mean: Array, intercept: Array, alpha: float
) -> Readout:
    """Convert a solution on centered, scaled and folded features to one on the raw features."""
    coef = np.take(solution.T, np.arange(len(factors)), 1, mode="wrap") * factors
    return Readout(coef, intercept - coef @ mean, alpha)


def _fit_dual(
    extractor: Extractor, cases: Cases, order: Indices, alphas: Array
) -> tuple[Readout, Validation]:
    case_count = len(order)
    require_memory(
        f"Fitting {case_count:,} sequences",
        case_count * (12 * extractor.feature_count + 60 * case_count),
    )
    ((block, features),) = iterate_feature_blocks(extractor, cases.sequences, order, case_count)
    folds = np.argsort(order)[block] % _FOLD_COUNT
    targets, weights = cases.targets[block], cases.weights[block] / cases.weights.mean()
    mean = _center_features(features, weights)
    roots, shares = np.sqrt(weights)[:, None], weights / case_count
    centered, penalties = (targets - shares @ targets) * roots, alphas / cases.weights.mean()
    if isinstance(extractor, ReservoirBank):
        penalties = penalties.clip(_MIN_FLOAT32_PENALTY)
        scales = FeatureScales.from_centered(features, mean, weights)
        spectra = list(_iterate_fold_spectra(features, scales, targets, weights, folds))
        factors = scales.compute_factors(features, targets, weights, weights > 0)
        if case_count > _MAX_UNSKETCHED_CASES:
            factors *= _draw_signs(len(factors))
            features = fold_features(features, factors, _DUAL_SKETCH_SIZE)
        else:
            features *= factors.astype(features.dtype)[:, None]
    else:
        factors = np.ones(len(features))
        spectra = [(_Spectrum.from_features(features, weights), np.arange(case_count))]
    rows = np.concatenate([rows for _, rows in spectra])
    residuals = np.hstack(
        [x.compute_loo_residuals(centered, shares, penalties, i) for x, i in spectra]
    )
    best = int(np.square(residuals).sum((1, 2)).argmin())
    if isinstance(extractor, ReservoirBank):
        dual = np.linalg.solve(
            _compute_gram(features, weights) + penalties[best] * np.eye(case_count), centered
        )
    else:
        dual = spectra[0][0].solve_dual(centered, penalties[best])
    solution = (features @ dual.astype(features.dtype)).astype(np.float64)
    readout = _expand_readout(solution, factors, mean, shares @ targets, float(alphas[best]))
    outputs = targets[rows] - residuals[best] / roots[rows]
    return readout, Validation(outputs, targets[rows], weights[rows])


def _iterate_fold_spectra(
    features: Features, scales: FeatureScales, targets: Array, weights: Array, folds: Indices
) -> Iterator[tuple[_Spectrum, Indices]]:
    """Yield the spectrum under feature weights from the other folds, and the fold's cases."""
    subset = features[::_VALIDATION_STRIDE].copy()
    scales = FeatureScales(*(x[::_VALIDATION_STRIDE] for x in scales))
    sufficient_count = -(-_FOLD_COUNT * _SUFFICIENT_VALIDATION_CASES // len(folds))
    for fold in range(min(sufficient_count, _FOLD_COUNT)):
        is_used = (folds != fold) | (len(folds) == 1)
        scaled = fold_features(
            subset, scales.compute_factors(subset, targets, weights, is_used), len(subset)
        )
        yield _Spectrum.from_features(scaled, weights), np.flatnonzero(folds == fold)


def _fit_streamed(
    extractor: Extractor, cases: Cases, order: Indices, alphas: Array
) -> tuple[Readout, Validation]:
    sequences, targets, weights, _ = cases
    is_validation = np.arange(len(order)) % max(5, -(-len(order) // _MAX_VALIDATION_CASES)) == 0
    training, size = order[~is_validation], extractor.feature_count
    mean, factors = np.zeros(size), np.ones(size)
    if isinstance(extractor, ReservoirBank):
        mean, factors = _estimate_factors(
            extractor, cases, training[:: -(-len(training) // _MAX_DUAL_CASES)]
        )
        size = _STREAMED_SKETCH_SIZE
    require_memory(
        f"Fitting a readout of {size:,} features", size * (60 * size + 16 * _MAX_VALIDATION_CASES)
    )
    statistics = Statistics(size, float(alphas.min()))

    def iterate_rows(indices: Indices) -> Iterator[tuple[torch.Tensor, ...]]:
        for block, features in iterate_feature_blocks(
            extractor, sequences, indices, _FIT_BLOCK_SIZE
        ):
            features -= mean.astype(features.dtype)[:, None]
            rows = np.ascontiguousarray(fold_features(features, factors, size).T, np.float64)
            yield tuple(map(torch.from_numpy, (rows, targets[block], weights[block])))

    for arrays in iterate_rows(training):
        statistics.add(*arrays)
    rows, held_targets, held_weights = map(
        torch.cat, zip(*iterate_rows(order[is_validation]), strict=True)
    )
    solutions = map(statistics.solve, alphas.tolist())
    outputs = torch.stack([rows @ x + statistics.intercept(x) for x in solutions])
    best = int(((outputs - held_targets).square().sum(2) @ held_weights).argmin())
    statistics.add(rows, held_targets, held_weights)
    solution = statistics.solve(alpha := float(alphas[best]))
    readout = _expand_readout(
        solution.numpy(), factors, mean, statistics.intercept(solution).numpy(), alpha
    )
    return readout, Validation(outputs[best].numpy(), held_targets.numpy(), held_weights.numpy())


def _estimate_factors(bank: ReservoirBank, cases: Cases, sample: Indices) -> tuple[Array, Array]:
    """Return the features' mean and signed factors, from a sample of the cases."""
    ((block, features),) = iterate_feature_blocks(bank, cases.sequences, sample, len(sample))
    weights = cases.weights[block] / cases.weights[block].mean()
    mean = _center_features(features, weights)
    scales = FeatureScales.from_centered(features, mean, weights)
    factors = scales.compute_factors(features, cases.targets[block], weights, weights > 0)
    return mean, factors * _draw_signs(len(factors))
