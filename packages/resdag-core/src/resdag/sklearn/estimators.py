"""Regression and classification of sequences, with one target per step or per sequence."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags, assert_all_finite, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from resdag._data.arrays import Array, SeriesResult, read_measurements
from resdag._memory import require_memory
from resdag.sklearn.base import ESNEstimator, Solution
from resdag.sklearn.readouts import Calibration, Validation
from resdag.sklearn.sequences import SequenceData, TargetArray, check_no_nan, is_sequence_collection
from resdag.weights import Spec


class ESNRegressor(RegressorMixin, ESNEstimator):  # type: ignore[misc]
    """A scikit-learn regressor that predicts values for each step or for each sequence.

    With a target for each sequence, the default features are those of `ESNTransformer`. Passing
    `cell`, `reservoir_size` or another setting of the cell selects one such reservoir instead, whose
    mean and last states are the features. Per-step targets always use one reservoir.

    Args:
        reservoir_size: Number of units of a single reservoir. None means 500.
        spectral_radius: Spectral radius of the recurrent weights. None keeps the cell's default.
        leak_rate: Fraction of the state that each step replaces. None keeps the cell's default.
        input_scale: Scale of the input weights for the standardized `X`. None means 0.5.
        bias_scale: Scale of the reservoir bias. None keeps the cell's default.
        alpha: Positive ridge penalty. None selects it by cross-validation.
        washout: Number of initial steps of each sequence that a per-step fit excludes. None means
            a tenth of a single sequence, up to 100, and 0 for several sequences.
        per_step: Whether `y` has a target per step instead of per sequence. None infers it from
            the shapes, and selects per step if they are ambiguous. With False, a 2-D `X` is
            `(cases, time)`; otherwise it is one sequence.
        channels_first: If True, each sequence is `(channels, time)`, as in aeon and sktime.
        cell: Reservoir cell, as a registered name, a class or a `(name, options)` pair. None means
            `"esn"` for a single reservoir.
        seed: Seed of the random weights. None draws one from torch's global generator.
        device: Device that runs a single reservoir. The bank runs on the CPU.

    Attributes:
        model_: The `ESNModel` that computes a single reservoir's features, or None for the bank.
        coef_: Readout weights, of shape `(outputs, features)`.
        intercept_: Readout intercepts.
        alpha_: The ridge penalty in use.
        per_step_: Whether the fitted targets were per step.
        n_features_in_: Number of channels, or of columns if `X` was 2-D.
        feature_names_in_: The column names, if `X` had any.

    Example:
        >>> from resdag.sklearn import ESNRegressor
        >>> X = np.random.default_rng(0).uniform(-1, 1, (500, 1))
        >>> y = np.roll(X[:, 0], 1)  # the previous input
        >>> ESNRegressor(50, seed=0).fit(X[:400], y[:400]).score(X[400:], y[400:]) > 0.9
        True
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _fit_targets(
        self, y: TargetArray, weights: Array, solve: Callable[[Array], Solution]
    ) -> tuple[Solution, dict[str, object]]:
        check_no_nan("y", values := read_measurements("y", y))
        return solve(values.reshape(len(values), -1)), {"_target_shape": values.shape[1:]}

    def predict(self, X: SequenceData) -> SeriesResult:
        """Predict the target values. Each sequence starts from a reset reservoir state.

        Args:
            X: One sequence or a collection of sequences, as in `fit`.

        Returns:
            An array with an entry per sequence or per step, as in `fit`. Per-step predictions for
            a list of sequences are a list of arrays.

        Raises:
            NotFittedError: If the estimator is not fitted.
            ValueError: If `X` has the wrong shape or an unsupported value.
        """
        return self._compute_predictions(
            X, lambda rows: rows.reshape(len(rows), *self._target_shape)
        )

    def score(
        self, X: SequenceData, y: SequenceData, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the R² of `predict(X)`, pooled over all steps if the targets are per step.

        Args:
            X: One sequence or a collection of sequences, as in `fit`.
            y: True values, as in `fit`.
            sample_weight: One weight per sequence, or per step of the concatenated sequences.
        """
        return self._compute_score(r2_score, X, y, sample_weight)


class ESNClassifier(ClassifierMixin, ESNEstimator):  # type: ignore[misc]
    """A scikit-learn classifier that predicts a label for each step or for each sequence.

    With a target for each sequence, the default features are those of `ESNTransformer`. Passing
    `cell`, `reservoir_size` or another setting of the cell selects one such reservoir instead, whose
    mean and last states are the features. Per-step targets always use one reservoir.

    Args:
        reservoir_size: Number of units of a single reservoir. None means 500.
        spectral_radius: Spectral radius of the recurrent weights. None keeps the cell's default.
        leak_rate: Fraction of the state that each step replaces. None keeps the cell's default.
        input_scale: Scale of the input weights for the standardized `X`. None means 0.5.
        bias_scale: Scale of the reservoir bias. None keeps the cell's default.
        alpha: Positive ridge penalty. None selects it by cross-validation.
        washout: Number of initial steps of each sequence that a per-step fit excludes. None means
            a tenth of a single sequence, up to 100, and 0 for several sequences.
        per_step: Whether `y` has a target per step instead of per sequence. None infers it from
            the shapes, and selects per step if they are ambiguous. A 2-D `X` requires True, for one
            sequence, or False, for `(cases, time)`.
        channels_first: If True, each sequence is `(channels, time)`, as in aeon and sktime.
        class_weight: The cost of misclassifying each class, as a dict, or `"balanced"` for the
            inverse of its frequency. It multiplies the class's probability.
        cell: Reservoir cell, as a registered name, a class or a `(name, options)` pair. None means
            `"esn"` for a single reservoir.
        seed: Seed of the random weights. None draws one from torch's global generator.
        device: Device that runs a single reservoir. The bank runs on the CPU.

    Attributes:
        model_: The `ESNModel` that computes a single reservoir's features, or None for the bank.
        coef_: Weights of the logits, of shape `(classes, features)`.
        intercept_: Readout intercepts.
        alpha_: The ridge penalty in use.
        per_step_: Whether the fitted targets were per step.
        n_features_in_: Number of channels, or of columns if `X` was 2-D.
        feature_names_in_: The column names, if `X` had any.
        classes_: The sorted class labels.

    Example:
        >>> from resdag.sklearn import ESNClassifier
        >>> X = [np.sin(rate * np.arange(n)) for n in range(40, 50) for rate in (0.3, 0.9)]
        >>> classifier = ESNClassifier(seed=0).fit(X, ["slow", "fast"] * 10)
        >>> classifier.predict([np.sin(0.9 * np.arange(45))]).tolist()
        ['fast']
    """

    def __init__(
        self,
        reservoir_size: int | None = None,
        *,
        spectral_radius: float | None = None,
        leak_rate: float | None = None,
        input_scale: float | None = None,
        bias_scale: float | None = None,
        alpha: float | None = None,
        washout: int | None = None,
        per_step: bool | None = None,
        channels_first: bool = False,
        class_weight: Mapping[Hashable, float] | Literal["balanced"] | None = None,
        cell: Spec | None = None,
        seed: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(
            reservoir_size,
            spectral_radius=spectral_radius,
            leak_rate=leak_rate,
            input_scale=input_scale,
            bias_scale=bias_scale,
            alpha=alpha,
            washout=washout,
            per_step=per_step,
            channels_first=channels_first,
            cell=cell,
            seed=seed,
            device=device,
        )
        self.class_weight = class_weight

    def _resolve_per_step(self, X: Any) -> bool:
        if self.per_step is None and not is_sequence_collection(X):
            raise ValueError(
                f"per_step must say what X of shape {np.shape(X)} is, got None. Pass per_step=False "
                "for (cases, time) with a label for each case, or per_step=True for one "
                "(time, features) sequence with a label for each step"
            )
        return super()._resolve_per_step(X)

    def _fit_targets(
        self, y: TargetArray, weights: Array, solve: Callable[[Array], Solution]
    ) -> tuple[Solution, dict[str, object]]:
        assert_all_finite(y := column_or_1d(y, warn=True), input_name="y")
        check_classification_targets(y)
        if len(classes := np.unique(y[weights > 0])) < 2:
            raise ValueError(
                f"y must contain at least 2 classes of positive weight, got one class: {classes[0]!r}"
            )
        costs = compute_class_weight(
            self.class_weight, classes=classes, y=y[weights > 0], sample_weight=weights[weights > 0]
        )
        if not (np.isfinite(costs).all() and costs.min() >= 0 and costs.any()):
            raise ValueError(
                f"class_weight must be finite, non-negative and not all zero, got {self.class_weight}"
            )
        require_memory(f"{len(y):,} labels of {len(classes):,} classes", 24 * len(y) * len(classes))
        solution = solve(targets := (y[:, None] == classes) * 1.0)
        validation = solution.compute_validation()
        # A class with one case cannot be predicted without that case.
        is_usable = validation.targets @ solution.target_counts > 1
        validation = Validation(*(x[is_usable] for x in validation))
        slope, offsets = Calibration.from_validation(validation, weights @ targets / weights.sum())
        # Weighting the probabilities minimizes the weighted error, however well the readout fits.
        offsets = offsets + np.log(costs.clip(np.finfo(np.float64).tiny))
        return solution.apply_calibration(Calibration(slope, offsets)), {"classes_": classes}

    def decision_function(self, X: SequenceData) -> SeriesResult:
        """Compute the logits of `predict_proba`.

        Args:
            X: One sequence or a collection of sequences, as in `fit`.

        Returns:
            Scores grouped as in `predict`, with a last axis over `classes_`. With two classes there
            is no such axis: the score is that of `classes_[1]` minus that of `classes_[0]`.
        """
        return self._compute_predictions(
            X, lambda rows: rows[:, 1] - rows[:, 0] if rows.shape[1] == 2 else rows
        )

    def predict_proba(self, X: SequenceData) -> SeriesResult:
        """Compute class probabilities, which are calibrated on validation data within `fit`.

        Args:
            X: One sequence or a collection of sequences, as in `fit`.

        Returns:
            Probabilities grouped as in `predict`, with a last axis over `classes_`.
        """
        return self._compute_predictions(X, lambda rows: softmax(rows, 1))

    def predict(self, X: SequenceData) -> SeriesResult:
        """Predict the class labels. Each sequence starts from a reset reservoir state.

        Args:
            X: One sequence or a collection of sequences, as in `fit`.

        Returns:
            An array with a label per sequence or per step, as in `fit`. Per-step predictions for
            a list of sequences are a list of arrays.

        Raises:
            NotFittedError: If the estimator is not fitted.
            ValueError: If `X` has the wrong shape or an unsupported value.
        """
        return self._compute_predictions(X, lambda rows: self.classes_[rows.argmax(1)])

    def score(
        self, X: SequenceData, y: SequenceData, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the accuracy of `predict(X)`, pooled over all steps if the labels are per step.

        Args:
            X: One sequence or a collection of sequences, as in `fit`.
            y: True labels, as in `fit`.
            sample_weight: One weight per sequence, or per step of the concatenated sequences.
        """
        return self._compute_score(accuracy_score, X, y, sample_weight)
