"""The features of the reservoir bank, for use with any estimator."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from resdag._checks import validate_integer
from resdag._memory import require_memory
from resdag.sklearn.bank import DEFAULT_RESERVOIR_COUNT, DEFAULT_UNIT_COUNT, ReservoirBank
from resdag.sklearn.cases import Cases
from resdag.sklearn.casewise import iterate_feature_blocks
from resdag.sklearn.sequences import InputFormat, SequenceData
from resdag.weights import WeightSource


class ESNTransformer(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A scikit-learn transformer from sequences to the pooled states of a bank of reservoirs.

    Each unit gives nine features: the fraction of steps above its threshold, in each quarter of the
    sequence and overall, the mean length of a run above it, the mean excess over it, the maximum
    state and the last state. Their scales differ, so standardize them for a linear model.

    Args:
        n_reservoirs: Number of reservoirs.
        reservoir_size: Number of units in each reservoir.
        channels_first: If True, each sequence is `(channels, time)`, as in aeon and sktime.
        seed: Seed of the random weights. None draws one from torch's global generator.

    Attributes:
        n_features_in_: Number of channels, or of columns if `X` was 2-D.
        feature_names_in_: The column names, if `X` had any.

    Example:
        >>> from resdag.sklearn import ESNTransformer
        >>> X = [np.sin(0.3 * np.arange(length)) for length in (40, 55, 70)]
        >>> ESNTransformer(10, 8, seed=0).fit_transform(X).shape
        (3, 720)
    """

    def __init__(
        self,
        n_reservoirs: int = DEFAULT_RESERVOIR_COUNT,
        reservoir_size: int = DEFAULT_UNIT_COUNT,
        *,
        channels_first: bool = False,
        seed: int | None = None,
    ) -> None:
        self.n_reservoirs, self.reservoir_size = n_reservoirs, reservoir_size
        self.channels_first, self.seed = channels_first, seed

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def fit(self, X: SequenceData, y: object = None) -> Self:
        """Draw the weights, and take the scales, dilations and thresholds from `X`.

        Args:
            X: Sequences, as a list, a `(cases, time, channels)` array or a `(cases, time)` array.
                NaN marks a missing value.
            y: Ignored.

        Returns:
            This transformer.

        Raises:
            ValueError: If a setting is invalid, or `X` has a wrong shape or an infinite value.
        """
        reservoir_count = validate_integer("n_reservoirs", self.n_reservoirs)
        unit_count = validate_integer("reservoir_size", self.reservoir_size)
        input_format = InputFormat.from_data(X, False, self.channels_first)
        sequences, input_format = input_format.read_sequences(X, self)
        cases = Cases.from_arrays(sequences, np.empty((len(sequences), 0)), np.ones(len(sequences)))
        self._bank = ReservoirBank.from_sequences(
            cases.sequences, cases.scaler, WeightSource(self.seed).rng, reservoir_count, unit_count
        )
        self._format = input_format
        input_format.set_fitted_attributes(self)
        return self

    def transform(self, X: SequenceData) -> NDArray[np.float32]:
        """Compute the features.

        Args:
            X: Sequences, as in `fit`.

        Returns:
            A float32 array of shape `(cases, 9 * n_reservoirs * reservoir_size)`.

        Raises:
            ValueError: If `X` has a wrong shape or an infinite value.
            MemoryError: If the result would not fit in memory.
        """
        check_is_fitted(self)
        sequences, _ = self._format.read_sequences(X, self)
        shape = len(sequences), self._bank.feature_count
        require_memory(f"Features of shape {shape}", 4 * shape[0] * shape[1])
        result = np.empty(shape, np.float32)
        for block, features in iterate_feature_blocks(self._bank, sequences, np.arange(shape[0])):
            result[block] = features.T
        return result

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> NDArray[np.object_]:
        """Return names such as `reservoir3_unit0_maximum`.

        Args:
            input_features: Ignored, because a feature may depend on several channels.
        """
        check_is_fitted(self)
        return np.array(self._bank.get_feature_names(), object)
