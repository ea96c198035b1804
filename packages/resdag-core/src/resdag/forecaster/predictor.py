"""The numerical interface of `ESN`: float64 arrays in and out, with NaN for a missing value."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from resdag._checks import validate_integer, validate_positive
from resdag._data.arrays import Array, forward_fill
from resdag._data.digests import TrainingDigests
from resdag._data.origins import Indices
from resdag._memory import require_memory
from resdag.core import ESNModel
from resdag.core.persistence.validation import check_mapping
from resdag.engine import States, torch_only
from resdag.forecaster.cells import CELL_SETTINGS, CellConfig
from resdag.forecaster.fitting import fit_forecaster
from resdag.forecaster.intervals import IntervalCalibration
from resdag.forecaster.legacy import LegacyCalibration, migrate_entries
from resdag.forecaster.outliers import CONTEXT_LENGTH, OutlierRule
from resdag.forecaster.runs import Mask, Run, forecast_from_states, run_on_history
from resdag.forecaster.task import DataHints, FitTask, Settings
from resdag.storage.schema import StoredFields
from resdag.weights import WeightSource

__all__ = ["DataHints", "Origin", "Predictor", "migrate_entries"]

_MAX_LISTED_OUTLIERS = 5


class Origin(NamedTuple):
    """The start of a batch of forecasts. Only `Predictor` reads its fields.

    Later rows may show that a recent outlier was a level shift, so an update resumes from an
    earlier checkpoint. A file stores the fields by position.
    """

    states: States | None  # they reflect every sample before `last_sample`
    last_sample: Array
    checkpoint_states: States | None  # they reflect every sample before `checkpoint_sample`
    checkpoint_sample: Array
    recent_values: Array  # as supplied: the rows after the checkpoint, and some before it
    recent_drivers: Array
    pending_count: int  # the number of rows after the checkpoint

    @property
    def batch_size(self) -> int:
        return len(self.last_sample)


def validate_settings(parameters: Settings) -> dict[str, float]:
    """Validate the settings that are not the cell's; return those that the search must keep."""
    settings: dict[str, float] = {}
    if parameters["washout"] is not None:
        validate_integer("washout", parameters["washout"], 0)
    if parameters["alpha"] is not None:
        settings["alpha"] = validate_positive("alpha", parameters["alpha"], allow_zero=True)
    if parameters["increment"] is not None:
        settings["increment"] = bool(parameters["increment"])
    if (season := parameters["season"]) is not None:
        settings["season"] = validate_positive("season", season, allow_zero=True)
        if 0 < season < 2:
            raise ValueError(f"season must be 0 or at least 2 samples, got {season}")
    return settings


def _remove_outliers(values: Array, is_outlier: Mask) -> Array:
    """Replace outliers with NaN, except in a column that would have no value left."""
    is_empty = (is_outlier | np.isnan(values)).all(-2, keepdims=True)
    return np.where(is_outlier & ~is_empty, np.nan, values)


class Predictor(NamedTuple):
    """A fitted model with its calibration. It is immutable, and so is each `Origin`.

    Values are `(batch, time, width)` and drivers `(batch, time, driver_width)`, where
    `driver_width` may be 0. Row `t` of the drivers has the time of row `t` of the values.
    """

    model: ESNModel
    settings: Settings
    scores: Mapping[str, float]
    calibration: IntervalCalibration | LegacyCalibration
    outlier_rule: OutlierRule
    training_digests: TrainingDigests | None  # None for a file of format version 1 or 2
    outliers: Indices  # a (run, row, column) triple for each training value treated as missing

    @classmethod
    def fit(
        cls,
        batches: Sequence[tuple[Array, Array]],
        parameters: Settings,
        hints: DataHints | None = None,
    ) -> tuple[Self, Origin]:
        """Fit to `(values, drivers)` batches of runs; also return the end of the last batch.

        `parameters` are those of `ESN.get_params`. Unknown keys are ignored.
        """
        hints, user_settings = hints or DataHints(), validate_settings(parameters)
        time_budget = parameters.get("time_budget")
        seconds = np.inf if time_budget is None else validate_positive("time_budget", time_budget)
        deadline = time.monotonic() + seconds
        source = WeightSource(seed := parameters["seed"])
        seed = int(source.rng.integers(2**62)) if seed is None else seed
        cell_settings = {name: parameters[name] for name in CELL_SETTINGS}
        cell_config = CellConfig(parameters["cell"], seed, **cell_settings)
        fixed_settings = {k: v for k, v in cell_config.fixed_settings.items() if k in CELL_SETTINGS}
        arrays = [run for batch in batches for run in zip(*batch, strict=True)]
        periods = [*hints.seasons, *filter(None, [parameters["season"]])]
        outlier_rule, masks = OutlierRule.from_runs(arrays, periods)
        runs = [
            Run.from_arrays(_remove_outliers(values, mask), drivers)
            for (values, drivers), mask in zip(arrays, masks, strict=True)
        ]
        options = parameters["trend"], parameters["washout"], parameters["device"], seed, deadline
        task = FitTask(runs, hints, cell_config, fixed_settings | user_settings, *options)
        digests = TrainingDigests.from_runs([values for values, _ in arrays])
        outliers = [np.insert(np.argwhere(mask), 0, i, axis=1) for i, mask in enumerate(masks)]
        predictor = cls(*fit_forecaster(task), outlier_rule, digests, np.concatenate(outliers))
        values, drivers = batches[-1]
        return predictor, predictor._start_history(values, drivers, np.array(masks[-len(values) :]))

    @property
    def width(self) -> int:
        return self.model.input_widths[0]

    @property
    def driver_width(self) -> int:
        return sum(self.model.input_widths[1:])

    def create_origin(self, values: Array, drivers: Array) -> Origin:
        """Return the origin after a history. Each column must have a value."""
        min_length = self.settings["min_history"]
        # The rows before a channel's first value tell nothing about the state.
        length = values.shape[1] - np.isnan(values).argmin(1).max()
        if length < min_length:
            raise ValueError(
                f"history must have at least {min_length} samples to initialize the model state, "
                f"got {length}. To continue the training series, use update_history"
            )
        return self._start_history(
            values, drivers, self.outlier_rule.find_outliers(values, drivers)
        )

    def update_origin(self, origin: Origin, values: Array, drivers: Array) -> Origin:
        """Return the origin after the rows that directly follow `origin`. Any may be all NaN."""
        start = origin.recent_values.shape[1] - origin.pending_count - 1
        values = np.concatenate([origin.recent_values, values], 1)
        drivers = np.concatenate([origin.recent_drivers, drivers], 1)
        samples = np.where(self.outlier_rule.find_outliers(values, drivers), np.nan, values)
        samples[:, start, None] = origin.checkpoint_sample
        return self._run_history(values, drivers, samples, start, origin.checkpoint_states)

    def _start_history(self, values: Array, drivers: Array, is_outlier: Mask) -> Origin:
        samples = _remove_outliers(values, is_outlier)
        samples[:, 0] = forward_fill(samples)[:, 0]
        return self._run_history(values, drivers, samples, 0, None)

    def _run_history(
        self, values: Array, drivers: Array, samples: Array, start: int, states: States | None
    ) -> Origin:
        """Run `samples`, which are `values` without outliers, from the complete row `start`."""
        drivers, length = forward_fill(drivers), values.shape[1]
        checkpoint = max(start, length - 1 - CONTEXT_LENGTH)
        rows = slice(start, checkpoint + 1)
        imputed, states = run_on_history(self.model, samples[:, rows], drivers[:, rows], states)
        checkpoint_sample = imputed[:, -1:].copy()
        pending = np.concatenate([checkpoint_sample, samples[:, checkpoint + 1 :]], 1)
        imputed, final_states = run_on_history(self.model, pending, drivers[:, checkpoint:], states)
        recent_count = max(2 * CONTEXT_LENGTH + 1, self.calibration.history_length)
        values, drivers = (x[:, -recent_count:].copy() for x in (values, drivers))
        pending_count = length - 1 - checkpoint
        return Origin(
            final_states, imputed[:, -1:], states, checkpoint_sample, values, drivers, pending_count
        )

    def require_forecast_memory(self, origin: Origin, horizon: int) -> None:
        """Raise `MemoryError` if a forecast would not fit. Call it before building future labels."""
        byte_count = 24 * origin.batch_size * horizon * self.width
        require_memory(f"A forecast of {horizon:,} steps", byte_count)

    def forecast(self, origin: Origin, drivers: Array) -> Array:
        """Forecast one step for each row of the future `drivers`, which have no NaN."""
        return forecast_from_states(self.model, origin.states, origin.last_sample, drivers)

    def forecast_quantiles(
        self, origin: Origin, drivers: Array, probabilities: Sequence[float]
    ) -> list[Array]:
        """Return a `(batch, horizon, width)` array for each probability in (0, 1)."""
        forecast = self.forecast(origin, drivers)
        return self.calibration.compute_quantiles(forecast, probabilities, origin.recent_values)

    def forecast_interval(
        self, origin: Origin, drivers: Array, level: float
    ) -> tuple[Array, Array]:
        """Return the bounds that cover the fraction `level`, in (0, 1), of the outcomes."""
        lower, upper = self.forecast_quantiles(origin, drivers, [0.5 - level / 2, 0.5 + level / 2])
        return lower, upper

    def format_summary(self, title: str, parameters: Settings) -> str:
        """Return the settings and the validation errors as text that starts with `title`."""
        scores, repeated = self.scores, "season" if self.settings["season"] else "value"
        lines = [f"{title}, the best of {scores['trials']} trials" if scores["trials"] else title]
        lines += [
            f"  {name:16} {value}{'' if parameters.get(name) is None else '  (specified)'}"
            for name, value in self.settings.items()
        ]
        lines.append(
            f"Mean absolute error over {scores['horizon']} steps from {scores['origins']} validation "
            f"origins, in standard deviations:\n  {'this model':16} {scores['error']:.3g}\n"
            f"  {'naive':16} {scores['naive_error']:.3g}  (repeats the last {repeated})"
        )
        if count := len(self.outliers):
            listed = self.outliers[:_MAX_LISTED_OUTLIERS].tolist()
            text = ", ".join(map(str, map(tuple, listed))) + ", ..." * (count > len(listed))
            lines.append(f"{count} outlier(s) treated as missing, at (run, row, column): {text}")
        return "\n".join(lines)

    def encode_fields(self, origin: Origin) -> dict[str, Any]:
        """Return `origin` and every field but `model` as values that a model file can store."""
        return {
            "settings": dict(self.settings),
            "scores": dict(self.scores),
            "calibration": list(self.calibration),
            "is_legacy": isinstance(self.calibration, LegacyCalibration),
            "outlier_rule": list(self.outlier_rule),
            "training_digests": self.training_digests and list(self.training_digests),
            "outliers": self.outliers,
            "origin": list(origin),
        }

    @classmethod
    def from_encoded_fields(cls, model: ESNModel, fields: StoredFields) -> tuple[Self, Origin]:
        """Invert `encode_fields`."""
        calibration_type = LegacyCalibration if fields["is_legacy"] else IntervalCalibration
        digests = fields["training_digests"]
        predictor = cls(
            model,
            fields["settings"],
            fields["scores"],
            calibration_type(*fields["calibration"]),
            OutlierRule(*fields["outlier_rule"]),
            None if digests is None else TrainingDigests(*digests),
            fields["outliers"],
        )
        return predictor, Origin(*fields["origin"])

    def validate_loaded_fields(self, origin: Origin) -> Array:
        """Raise unless every field has a usable value; return a forecast of two steps."""
        check_mapping("settings", self.settings)
        numbers = [self.settings[name] for name in ("washout", "season", "min_history")]
        numbers += [self.scores[k] for k in "trials horizon origins error naive_error".split()]
        if not all(isinstance(number, int | float | np.number) for number in numbers):
            raise ValueError(f"its settings and scores must be numbers, got {numbers}")
        if self.training_digests:
            self.training_digests.validate_fields()
        outliers = self.outliers
        is_table = isinstance(outliers, np.ndarray) and outliers.shape[1:] == (3,)
        if not is_table or outliers.dtype != np.int64:
            raise ValueError(f"its outliers must be an int64 table of 3 columns, got {outliers!r}")
        drivers = np.zeros((origin.batch_size, 2, self.driver_width))
        with torch_only():  # a test run is too short to repay compilation
            self.update_origin(origin, origin.last_sample, drivers[:, :1])
            return np.asarray(np.add(*self.forecast_interval(origin, drivers, 0.9)) / 2)
