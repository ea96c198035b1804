"""The one-call forecaster."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from os import PathLike
from typing import Any, Self

import torch

from resdag._checks import validate_integer
from resdag._data.arrays import SeriesLike, SeriesResult
from resdag._data.digests import TrainingDigests
from resdag._data.frequencies import Frequency, decode_frequency, encode_frequency
from resdag._data.long_tables import (
    DEFAULT_ID_COLUMN,
    DEFAULT_TARGET_COLUMN,
    KeyColumns,
    has_column,
)
from resdag.core import ESNModel
from resdag.core.persistence.files import report_invalid_file
from resdag.core.persistence.validation import check_plain_value
from resdag.forecaster.cells import encode_cell
from resdag.forecaster.panel.forecaster import PanelForecaster, reject_driver_table
from resdag.forecaster.single import Outlier, Request, SeriesForecaster, migrate_fields
from resdag.forecaster.smoothing import smooth_series
from resdag.weights import Spec


@dataclass(eq=False, repr=False)
class ESN:
    """An echo state network forecaster that scales its data and tunes its hyperparameters.

    Settings left at None are selected on validation data, unless a default is stated below. If
    `alpha`, `spectral_radius`, `leak_rate`, `feedback_scale` and `bias_scale` are all specified,
    there is no search and no season detection. If only `reservoir_size` is, a state-space model
    with a Kalman filter also competes, which suits noisy or partly observed dynamics.

    Args:
        reservoir_size: Number of reservoir units. None means 500, or 200 for a panel.
        spectral_radius: Spectral radius of the recurrent weights.
        leak_rate: Fraction of the reservoir state that each step replaces.
        feedback_scale: Scale of the input weights for the standardized series.
        input_scale: Scale of the input weights for the standardized drivers.
        bias_scale: Scale of the reservoir bias.
        alpha: Ridge penalty of the readout, at least 0.
        washout: Number of initial steps of each run that are excluded from the fit. None means a
            tenth of the run length, up to 300, or the selected season if that is longer.
        increment: If True, the readout predicts the change instead of the value. It has no effect
            if the model has a Holt-Winters baseline.
        trend: If True, the forecast may follow a trend out of the range of the data. None detects
            a trend for each channel.
        season: Seasonal period in samples, at least 2 and possibly fractional, or 0 for none.
        freq: Calendar of the time labels. None infers it. It is a step (`"15min"`, `"1d"`, `"1mo"`,
            a `timedelta`, or a number for numeric labels), a pandas alias or offset (`"B"`,
            `"BME"`), or a sequence of all past and future dates.
        cell: Reservoir cell, as a registered name, a class, a pair of either and its options, or a
            `functools.partial` of a class.
        seed: Seed of the random weights. None draws one from torch's global generator.
        device: Device that fits and runs the final model. The search runs on the CPU.
        time_budget: Seconds after which the search keeps the best model so far. The first trials
            and the final fit always run. A search that it cuts short is not reproducible. None
            means no limit. A panel has no search.

    Example:
        >>> series = np.sin(0.3 * np.arange(300))
        >>> esn = resdag.ESN(20, seed=0).fit(series[:280])
        >>> np.allclose(esn.forecast(20), series[280:], atol=0.01)
        True
    """

    reservoir_size: int | None = None
    _: KW_ONLY
    spectral_radius: float | None = None
    leak_rate: float | None = None
    feedback_scale: float | None = None
    input_scale: float | None = None
    bias_scale: float | None = None
    alpha: float | None = None
    washout: int | None = None
    increment: bool | None = None
    trend: bool | None = None
    season: float | None = None
    freq: Frequency | None = None
    cell: Spec = "esn"
    seed: int | None = None
    device: torch.device | str | None = None
    time_budget: float | None = None
    _state: SeriesForecaster | PanelForecaster | None = field(default=None, init=False)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor arguments by name, as `sklearn.base.clone` requires.

        Args:
            deep: Ignored, because an `ESN` has no nested estimators.
        """
        return {item.name: getattr(self, item.name) for item in fields(self) if item.init}

    def __repr__(self) -> str:
        arguments = (f"{k}={v!r}" for k, v in self.get_params().items() if v is not getattr(ESN, k))
        return f"ESN({', '.join(arguments)})"

    @property
    def _fitted_state(self) -> SeriesForecaster | PanelForecaster:
        if self._state is None:
            raise RuntimeError("This ESN is not fitted yet: call fit(series) first")
        return self._state

    @property
    def _training_digests(self) -> TrainingDigests | None:
        state = self._fitted_state
        return state.predictor.training_digests if isinstance(state, SeriesForecaster) else None

    @property
    def model(self) -> ESNModel:
        """The fitted float64 model, in the units of the data.

        It maps the sample at step `t` and the drivers at step `t + 1` to the sample at `t + 1`.
        For a panel, it is the reservoir that all series share.
        """
        return self._fitted_state.predictor.model

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of the settings in use, whether specified by the user or selected by `fit`."""
        return dict(self._fitted_state.predictor.settings)

    @property
    def scores(self) -> dict[str, float]:
        """A copy of the validation scores that `summary` prints.

        `error` and `naive_error` are the mean absolute errors of the model and of a naive forecast,
        in standard deviations, over `horizon` steps from `origins` forecast origins. `trials` is
        the number of candidates that the search compared. A panel has `series`, `horizon`,
        `origins`, `error` and `baseline_error`, in mean absolute differences of each series.
        """
        return dict(self._fitted_state.predictor.scores)

    @property
    def outliers(self) -> list[Outlier]:
        """The training values that `fit` treated as missing.

        Each is a named tuple of `run`, `row` (its position in the data as supplied), `column`,
        `time` (its label as text, or None) and `value`.
        """
        return list(self._fitted_state.outliers)

    def fit(
        self,
        series: SeriesLike | Sequence[SeriesLike],
        drivers: SeriesLike | Sequence[SeriesLike] | None = None,
        *,
        id_col: Hashable = DEFAULT_ID_COLUMN,
        time_col: Hashable = "ds",
        target_col: Hashable = DEFAULT_TARGET_COLUMN,
        past_cols: Iterable[Hashable] = (),
    ) -> Self:
        """Select the unspecified settings, calibrate the prediction intervals and fit the model.

        If this raises, the previous fit is unchanged.

        Args:
            series: NumPy, torch, pandas, polars or pyarrow data of shape `(time,)` or
                `(time, features)`, or a list or 3-D batch of independent runs. Rows are sorted by
                time, and NaN values and missing dates are imputed. A table that has `id_col`, also
                a Dask DataFrame, is a panel of many series, and its other columns are drivers.
            drivers: Exogenous inputs, or a list with one entry per run. Row `t` has the same time
                as row `t` of `series`; if both have time labels, they are joined on them.
                Categorical and string columns are one-hot encoded.
            id_col: Column that identifies the series of a panel.
            time_col: Column of time labels, here and in later calls. One series without the default
                column uses its index of dates, its one column of dates, or its index of numbers.
            target_col: Column of a panel that is forecast.
            past_cols: Drivers of a panel whose future is unknown. Of the others, those that are
                constant within each series are static, and `forecast` requires the rest.

        Returns:
            This forecaster.

        Raises:
            TypeError: If the data is not real-valued, or its index is not dates or numbers.
            ValueError: If a setting is invalid, the shapes do not match, a value is infinite, the
                dates are irregular, or there are fewer than 3 complete samples.

        Example:
            >>> price = np.random.default_rng(0).normal(size=205)
            >>> esn = resdag.ESN(20, seed=0).fit(10 - 2 * price[:200], drivers=price[:200])
            >>> np.allclose(esn.forecast(5, drivers=price[200:]), 10 - 2 * price[200:], atol=0.01)
            True
        """
        past_cols = [past_cols] if isinstance(past_cols, str) else list(past_cols)
        is_default = (id_col, target_col, past_cols) == (
            DEFAULT_ID_COLUMN,
            DEFAULT_TARGET_COLUMN,
            [],
        )
        if is_default and not has_column(series, id_col):
            self._state = SeriesForecaster.fit(series, drivers, time_col, self.get_params())
        else:
            reject_driver_table("drivers", drivers)
            keys = KeyColumns(id_col, time_col, target_col)
            self._state = PanelForecaster.fit(series, keys, past_cols, self.get_params())
        return self

    def forecast(
        self,
        horizon: int,
        history: SeriesLike | None = None,
        history_drivers: SeriesLike | None = None,
        drivers: SeriesLike | None = None,
    ) -> SeriesResult:
        """Forecast the samples that follow `history`.

        Args:
            horizon: Number of steps to forecast, at least 1.
            history: One series, or a 3-D batch. None continues the last training run. After a fit
                to a panel, it is a panel, which may hold new series; None continues every series.
            history_drivers: Drivers for the rows of `history`. If `history` and `drivers` both
                have time labels, the default is `drivers`.
            drivers: Future drivers without NaN, required if the model was fitted with drivers.
                They have the labels of the forecast, or else exactly `horizon` rows. For a panel,
                they are a long table, which is joined on the series and the time.

        Returns:
            `horizon` samples with the type, columns and units of `history` or the training series.
            A table continues its time labels. A panel gives the columns `id_col`, `time_col` and
            `target_col`, with `horizon` rows after the end of each series.

        Raises:
            RuntimeError: If the forecaster is not fitted.
            ValueError: If `horizon < 1`, the columns differ from those in training, a driver
                row is missing, the next dates are ambiguous, or `history` is too short to
                initialize the model state.
            MemoryError: If the forecast would not fit in memory.

        Example:
            >>> series = np.sin(0.3 * np.arange(200))
            >>> esn = resdag.ESN(20, seed=0).fit(series)
            >>> esn.forecast(5, history=series.reshape(2, 100, 1)).shape
            (2, 5, 1)
        """
        request = _create_request(horizon, history, history_drivers, drivers)
        return self._fitted_state.forecast(request)

    def forecast_interval(
        self,
        horizon: int,
        level: float = 0.9,
        history: SeriesLike | None = None,
        history_drivers: SeriesLike | None = None,
        drivers: SeriesLike | None = None,
    ) -> tuple[SeriesResult, SeriesResult]:
        """Compute a prediction interval around `forecast` from the validation errors.

        Args:
            horizon: Number of steps to forecast, at least 1.
            level: Probability that the interval covers the outcome at each step.
            history: As in `forecast`.
            history_drivers: As in `forecast`.
            drivers: As in `forecast`.

        Returns:
            `(lower, upper)`, each in the format that `forecast` returns.

        Raises:
            ValueError: Unless `0 < level < 1`. The errors of `forecast` also apply.

        Example:
            >>> esn = resdag.ESN(20, seed=0).fit(np.random.default_rng(0).normal(size=200))
            >>> lower, upper = esn.forecast_interval(5, level=0.8)
            >>> lower.shape, bool((lower < upper).all())
            ((5,), True)
        """
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.9, got {level!r}")
        request = _create_request(horizon, history, history_drivers, drivers)
        lower, upper = self._fitted_state.forecast_interval(request, level)
        return lower, upper

    def forecast_quantiles(
        self,
        horizon: int,
        quantiles: Iterable[float] = (0.1, 0.5, 0.9),
        history: SeriesLike | None = None,
        history_drivers: SeriesLike | None = None,
        drivers: SeriesLike | None = None,
    ) -> dict[float, SeriesResult]:
        """Forecast quantiles of the samples that follow `history`.

        Args:
            horizon: Number of steps to forecast, at least 1.
            quantiles: Probabilities, each between 0 and 1.
            history: As in `forecast`.
            history_drivers: As in `forecast`.
            drivers: As in `forecast`.

        Returns:
            `{quantile: forecast}`, with each forecast in the format that `forecast` returns.

        Raises:
            ValueError: If `quantiles` is empty, or one is not between 0 and 1. The errors of
                `forecast` also apply.

        Example:
            >>> esn = resdag.ESN(20, seed=0).fit(np.random.default_rng(0).normal(size=200))
            >>> quantiles = esn.forecast_quantiles(5, quantiles=(0.1, 0.9))
            >>> bool((quantiles[0.1] < quantiles[0.9]).all())
            True
        """
        probabilities = list(map(float, quantiles)) if isinstance(quantiles, Iterable) else []
        if not probabilities or not all(0 < p < 1 for p in probabilities):
            raise ValueError(
                "quantiles must be a sequence of numbers between 0 and 1, such as (0.1, 0.9), "
                f"got {quantiles!r}"
            )
        request = _create_request(horizon, history, history_drivers, drivers)
        forecasts = self._fitted_state.forecast_quantiles(request, probabilities)
        return dict(zip(probabilities, forecasts, strict=True))

    def update_history(self, new_rows: SeriesLike, drivers: SeriesLike | None = None) -> Self:
        """Move the forecast origin to the end of `new_rows`, without refitting.

        If this raises, the origin is unchanged.

        Args:
            new_rows: The samples after the current origin, with the columns of the training series.
                NaN values and missing dates are imputed. Rows without labels follow directly.
                For a panel, they may continue some of the series, and start new ones.
            drivers: Drivers for the rows of `new_rows`, as in `fit`.

        Returns:
            This forecaster.

        Raises:
            RuntimeError: If the forecaster is not fitted.
            ValueError: If the columns differ from those in training, a driver row is missing, or a
                label is not on the calendar or not after the current origin.

        Example:
            >>> series = np.sin(0.3 * np.arange(260))
            >>> esn = resdag.ESN(20, seed=0).fit(series[:200]).update_history(series[200:250])
            >>> np.allclose(esn.forecast(10), series[250:], atol=0.01)
            True
        """
        self._state = self._fitted_state.update_history(new_rows, drivers)
        return self

    def smooth_series(self, series: SeriesLike, drivers: SeriesLike | None = None) -> SeriesResult:
        """Remove the measurement noise from a series and fill its gaps, with a Kalman smoother.

        Each estimate uses the samples before and after it. The noise level is estimated from
        `series`, and the forecast origin does not change.

        Args:
            series: One series or a 3-D batch, with the columns of the training series. Any value
                may be NaN, also a whole column. Outliers count as missing.
            drivers: Drivers for the rows of `series`, as in `fit`.

        Returns:
            The estimates, with the type, columns and units of `series`. A table is sorted by time,
            and also has a row for each missing date.

        Raises:
            RuntimeError: If the forecaster is not fitted.
            ValueError: If it was fitted to a panel, the columns differ from those in training, a
                driver row is missing, or `series` has no value.

        Example:
            >>> series = np.sin(0.3 * np.arange(200))
            >>> esn = resdag.ESN(20, seed=0).fit(series)
            >>> gapped = np.where(np.arange(200) // 10 == 15, np.nan, series)
            >>> np.allclose(esn.smooth_series(gapped), series, atol=0.01)
            True
        """
        if isinstance(state := self._fitted_state, PanelForecaster):
            raise ValueError(
                "smooth_series requires an ESN that was fitted to one series, got a panel"
            )
        return smooth_series(state, series, drivers)

    def summary(self) -> None:
        """Print the settings, and the validation errors of the model and of a naive forecast.

        Raises:
            RuntimeError: If the forecaster is not fitted.
        """
        print(self._fitted_state.predictor.format_summary(repr(self), self.get_params()))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fitted forecaster to one file, which `ESN.load` reads without executing code.

        Args:
            path: Destination file.

        Raises:
            RuntimeError: If the forecaster is not fitted.
            ValueError: If an option of `cell` is a function or another object instead of a name, a
                number or an array.
        """
        state = self._fitted_state
        arguments = self.get_params() | {
            "freq": encode_frequency(self.freq, state.calendar),
            "cell": encode_cell(self.cell),
            "device": None,
        }
        self.model.save_full(path, esn={"arguments": arguments} | state.encode_fields())

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        device: torch.device | str | None = None,
        trusted: bool = False,
    ) -> Self:
        """Load a forecaster from a file that `save` wrote.

        Args:
            path: Source file.
            device: Device for the loaded model.
            trusted: If True, allow imports that the file names, which can execute arbitrary code.
                Required for a cell that is not a registered plugin.

        Returns:
            The fitted forecaster.

        Raises:
            ValueError: If the file contains no `ESN`, or requires `trusted=True`.

        Example:
            >>> esn = resdag.ESN(20, seed=0).fit(np.sin(0.3 * np.arange(200)))
            >>> esn.save("sine.resdag")
            >>> np.allclose(resdag.ESN.load("sine.resdag").forecast(5), esn.forecast(5))
            True
        """
        model, metadata = ESNModel.load_full(path, True, device, trusted)
        if "esn" not in metadata:
            raise ValueError(f"{path} contains an ESNModel, not an ESN; use ESNModel.load_full")
        with report_invalid_file(path):
            check_plain_value("esn", metadata["esn"])
            entries = migrate_fields(model, metadata["esn"])
            esn = cls(**entries["arguments"] | {"device": device})
            esn.freq = decode_frequency(esn.freq)
            state_class = PanelForecaster if "panel" in entries else SeriesForecaster
            esn._state = state_class.from_encoded_fields(model, entries)
            if not trusted:
                esn._state.validate_loaded_fields()
        return esn


def _create_request(
    horizon: int,
    history: SeriesLike | None,
    history_drivers: SeriesLike | None,
    drivers: SeriesLike | None,
) -> Request:
    if history is None and history_drivers is not None:
        raise ValueError("history_drivers requires history, got history=None")
    return Request(validate_integer("horizon", horizon), history, history_drivers, drivers)
