"""What the regressor and the classifier share: a reservoir or a bank, with a ridge readout."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from resdag._checks import validate_integer, validate_positive
from resdag._data.arrays import Array
from resdag.core import ESNModel
from resdag.forecaster.cells import CellConfig
from resdag.sklearn.bank import ReservoirBank
from resdag.sklearn.cases import Cases, ChannelScaler
from resdag.sklearn.casewise import Extractor, compute_case_outputs, fit_case_readout
from resdag.sklearn.readouts import Calibration, Readout, Validation
from resdag.sklearn.sequences import (
    InputFormat,
    SequenceData,
    TargetArray,
    is_sequence_collection,
    read_sample_weights,
    split_targets,
)
from resdag.sklearn.single import PooledReservoir, build_feature_model
from resdag.sklearn.stepwise import (
    StartupReadout,
    StepData,
    StepFit,
    compute_step_outputs,
    get_default_washout,
)
from resdag.weights import Spec, WeightSource

_ALPHA_GRID = np.logspace(-10, 4, 29)
_BANK_ALPHA_GRID = np.logspace(-3, 1.5, 10)  # for features whose mean squared norm is 1


class Solution(NamedTuple):
    """The result of a fit, before any calibration."""

    extractor: Extractor
    readout: Readout
    startup: StartupReadout | None
    compute_validation: Callable[[], Validation]
    target_counts: Array  # for one-hot targets, the number of distinct rows of each class

    def apply_calibration(self, calibration: Calibration) -> Self:
        startup = self.startup and self.startup._replace(
            readout=calibration.convert_readout(self.startup.readout)
        )
        return self._replace(readout=calibration.convert_readout(self.readout), startup=startup)


class ESNEstimator(BaseEstimator, ABC):  # type: ignore[misc]
    """Subclasses encode the targets and decode the outputs."""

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
        cell: Spec | None = None,
        seed: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.reservoir_size, self.spectral_radius = reservoir_size, spectral_radius
        self.leak_rate, self.input_scale, self.bias_scale = leak_rate, input_scale, bias_scale
        self.alpha, self.washout, self.per_step = alpha, washout, per_step
        self.channels_first, self.cell, self.seed, self.device = channels_first, cell, seed, device

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = self.per_step is False
        return tags

    @abstractmethod
    def _fit_targets(
        self, y: TargetArray, weights: Array, solve: Callable[[Array], Solution]
    ) -> tuple[Solution, dict[str, object]]:
        """Call `solve` on `(rows, outputs)` targets. Also return the attributes that decode them."""

    def _resolve_per_step(self, X: Any) -> bool:
        """Return whether `X` can have a target for each step; for a collection, `y` decides."""
        return not is_sequence_collection(X) if self.per_step is None else bool(self.per_step)

    def fit(self, X: Any, y: SequenceData, sample_weight: ArrayLike | None = None) -> Self:
        """Build the reservoirs and fit the readout. If this raises, the estimator is unchanged.

        Args:
            X: Independent sequences, as a list or a `(cases, time, channels)` array. A 2-D array is
                one `(time, features)` sequence if `per_step`, and `(cases, time)` otherwise. With a
                target for each sequence, NaN marks a missing value.
            y: A target for each sequence, or a target for each step of each sequence.
            sample_weight: One weight per sequence, or per step of the concatenated sequences.

        Returns:
            This estimator.

        Raises:
            ValueError: If a setting is invalid, `X` or `y` has an unsupported value, their shapes
                do not match, or a per-step fit has fewer than 4 steps after the washout.
        """
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        input_format = InputFormat.from_data(X, self._resolve_per_step(X), self.channels_first)
        items = split_targets(y) if input_format.is_collection else [np.asarray(y)]
        if input_format.is_collection and self.per_step is None:
            shapes = [np.shape(x)[-1:] if self.channels_first else np.shape(x)[:1] for x in X]
            input_format = input_format._replace(per_step=shapes == [x.shape[:1] for x in items])
        sequences, input_format = input_format.read_sequences(X, self)
        rows = _stack_targets(items, [len(x) for x in sequences], input_format)
        weights = read_sample_weights(sample_weight, len(rows))
        solve = self._solve_per_step if input_format.per_step else self._solve_per_sequence
        solution, attributes = self._fit_targets(
            rows, weights, lambda targets: solve(sequences, targets, weights)
        )
        self.coef_, self.intercept_, self.alpha_ = solution.readout
        self._extractor, self._startup, self._format = (
            solution.extractor,
            solution.startup,
            input_format,
        )
        self.model_ = (
            solution.extractor.model if isinstance(solution.extractor, PooledReservoir) else None
        )
        self.per_step_ = input_format.per_step
        input_format.set_fitted_attributes(self)
        self.__dict__.update(attributes)
        return self

    def _get_cell_settings(self) -> dict[str, float | None]:
        return {
            "reservoir_size": self.reservoir_size,
            "spectral_radius": self.spectral_radius,
            "leak_rate": self.leak_rate,
            "feedback_scale": self.input_scale,
            "bias_scale": self.bias_scale,
        }

    def _build_reservoir(self, scaler: ChannelScaler) -> PooledReservoir:
        cell = "esn" if self.cell is None else self.cell
        cell_config = CellConfig(cell, self.seed, **self._get_cell_settings())
        return PooledReservoir(build_feature_model(cell_config, scaler).to(self.device), scaler)

    def _get_alphas(self, grid: Array) -> Array:
        return grid if self.alpha is None else np.array([validate_positive("alpha", self.alpha)])

    def _solve_per_sequence(
        self, sequences: list[Array], targets: Array, weights: Array
    ) -> Solution:
        cases = Cases.from_arrays(sequences, targets, weights)
        extractor: Extractor
        if self.cell is None and all(x is None for x in self._get_cell_settings().values()):
            alphas = self._get_alphas(_BANK_ALPHA_GRID * cases.weights.mean())
            extractor = ReservoirBank.from_sequences(
                cases.sequences, cases.scaler, WeightSource(self.seed).rng
            )
        else:
            alphas = self._get_alphas(_ALPHA_GRID * cases.weights.mean())
            extractor = self._build_reservoir(cases.scaler)
        readout, validation = fit_case_readout(extractor, cases, alphas)
        return Solution(extractor, readout, None, lambda: validation, cases.targets.sum(0))

    def _solve_per_step(self, sequences: list[Array], targets: Array, weights: Array) -> Solution:
        if self.washout is None:
            washout = get_default_washout(sequences)
        else:
            washout = validate_integer("washout", self.washout, 0)
        stops = np.cumsum([len(x) for x in sequences])[:-1]
        step_weights = None if (weights == 1).all() else np.split(weights, stops)
        data = StepData(sequences, np.split(targets, stops), step_weights)
        reservoir = self._build_reservoir(ChannelScaler.from_sequences(sequences))
        fit = StepFit(
            reservoir.model, data, washout, self._get_alphas(_ALPHA_GRID * weights.mean())
        )
        startup = fit.fit_startup_readout()
        return Solution(reservoir, fit.readout, startup, fit.compute_validation, targets.sum(0))

    def _compute_predictions(
        self, X: Any, decode_outputs: Callable[[Array], TargetArray]
    ) -> TargetArray | list[TargetArray]:
        """Decode the readout's `(rows, outputs)` values, and group them like `y` in `fit`."""
        check_is_fitted(self)
        sequences, _ = self._format.read_sequences(X, self)
        readout = Readout(self.coef_, self.intercept_, self.alpha_)
        if not self.per_step_:
            return decode_outputs(compute_case_outputs(self._extractor, sequences, readout))
        assert isinstance(self.model_, ESNModel)
        outputs = compute_step_outputs(self.model_, sequences, readout, self._startup)
        predictions = list(map(decode_outputs, outputs))
        if not self._format.is_read_as_collection(X):
            return predictions[0]
        return np.stack(predictions) if len(getattr(X, "shape", ())) == 3 else predictions

    def _compute_score(
        self,
        metric: Callable[..., float],
        X: SequenceData,
        y: SequenceData,
        sample_weight: ArrayLike | None,
    ) -> float:
        predictions = self.predict(X)
        if self.per_step_ and self._format.is_read_as_collection(X):
            y, predictions = np.concatenate(split_targets(y)), np.concatenate(predictions)
        return float(metric(y, predictions, sample_weight=sample_weight))


def _stack_targets(
    items: list[TargetArray], lengths: list[int], input_format: InputFormat
) -> TargetArray:
    """Return one row of targets for each sequence, or for each step."""
    if input_format.per_step:
        if [item.shape[:1] for item in items] == [(length,) for length in lengths]:
            return np.concatenate(items)
    elif not input_format.is_collection:
        if items[0].shape[:1] == (len(lengths),):
            return items[0]
    elif len(items) == len(lengths) and len({item.shape for item in items}) == 1:
        return np.stack(items)
    raise ValueError(
        f"y must have a target for each {'step' if input_format.per_step else 'sequence'} of X, "
        f"which has {len(lengths)} sequence(s) with first lengths {lengths[:5]}; got "
        f"{len(items)} target(s) with first shapes {[item.shape for item in items[:5]]}"
    )
