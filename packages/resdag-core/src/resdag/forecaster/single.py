"""The fitted state of an `ESN` for one series: it joins the user's data to the predictor's arrays."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from resdag._data.arrays import Array, SeriesLike, SeriesResult
from resdag._data.calendars import Calendar
from resdag._data.clocks import Integers
from resdag._data.labels import can_compare
from resdag._data.reader import Future, Reader
from resdag._data.series import Series
from resdag._data.tables import DEFAULT_TIME_COLUMN
from resdag.core import ESNModel
from resdag.forecaster.predictor import DataHints, Origin, Predictor, migrate_entries
from resdag.forecaster.task import Settings
from resdag.storage.schema import StoredFields


class Outlier(NamedTuple):
    """A training value that `fit` treated as missing."""

    run: int
    row: int  # its position among the supplied rows
    column: Hashable  # the name in a table, or else the index
    time: str | None  # the label of the row, as text
    value: float


class Request(NamedTuple):
    """The arguments of a forecast."""

    horizon: int
    history: SeriesLike | None
    history_drivers: SeriesLike | None
    drivers: SeriesLike | None


class SeriesForecaster(NamedTuple):
    """A predictor, the origin after its last run, and the format of that run. It is immutable."""

    predictor: Predictor
    origin: Origin
    reader: Reader
    outliers: Sequence[Outlier] = ()

    @classmethod
    def fit(cls, series: object, drivers: object, time_col: Hashable, parameters: Settings) -> Self:
        """Read the training data and fit it, with the `parameters` of `ESN.get_params`."""
        reader, runs = Reader.from_training_data(series, drivers, time_col, parameters["freq"])
        axis = reader.layout.time_axis
        seasons = axis.calendar.seasonal_periods if axis else ()
        hints = DataHints(seasons)
        batches = [(run.values, run_drivers) for run, run_drivers in runs]
        predictor, origin = Predictor.fit(batches, parameters, hints)
        outliers = _describe_outliers([run for run, _ in runs], predictor.outliers)
        return cls(predictor, origin, reader, outliers)

    @property
    def calendar(self) -> Calendar | None:
        """The calendar of the training data, if it has labels."""
        return None if (axis := self.reader.layout.time_axis) is None else axis.calendar

    def forecast(self, request: Request) -> SeriesResult:
        """Return the point forecast."""
        return self._compute_results(request, lambda *args: [self.predictor.forecast(*args)])[0]

    def forecast_interval(self, request: Request, level: float) -> list[SeriesResult]:
        """Return the lower and the upper bound."""
        compute_bounds = self.predictor.forecast_interval
        return self._compute_results(request, lambda o, x: compute_bounds(o, x, level))

    def forecast_quantiles(
        self, request: Request, probabilities: Sequence[float]
    ) -> list[SeriesResult]:
        """Return one quantile for each probability."""
        compute_quantiles = self.predictor.forecast_quantiles
        return self._compute_results(request, lambda o, x: compute_quantiles(o, x, probabilities))

    def _compute_results(
        self, request: Request, compute: Callable[[Origin, Array], Sequence[Array]]
    ) -> list[SeriesResult]:
        origin, future = self._read_request(*request)
        return [future.convert_forecast(values) for values in compute(origin, future.drivers)]

    def _read_request(
        self, horizon: int, history: object, history_drivers: object, drivers: object
    ) -> tuple[Origin, Future]:
        reader, origin = self.reader, self.origin
        series = None if history is None else reader.read_history("history", history)
        layout = reader.layout if series is None else series.layout
        future_drivers = reader.open_drivers("drivers", drivers, layout)
        if series is not None:
            past_drivers = reader.open_drivers("history_drivers", history_drivers, layout)
            # Rows are joined on labels, so one table can cover the history and the forecast.
            if (
                past_drivers is None
                and future_drivers is not None
                and future_drivers.columns.shape[1] > horizon
                and can_compare("drivers", future_drivers.labels, series.labels)
            ):
                past_drivers = future_drivers
            aligned = reader.align_drivers("history_drivers", series, past_drivers)
            origin = self.predictor.create_origin(series.values, aligned)
        self.predictor.require_forecast_memory(origin, horizon)
        return origin, reader.read_future(layout, origin.batch_size, horizon, future_drivers)

    def update_history(self, new_rows: object, drivers: object) -> Self:
        """Return the forecaster whose origin follows `new_rows`."""
        reader = self.reader
        series = reader.read_new_rows("new_rows", new_rows)
        if len(series.values) != self.origin.batch_size:
            raise ValueError(
                f"new_rows must have batch size {self.origin.batch_size}, as the history has, "
                f"got {len(series.values)}"
            )
        table = reader.open_drivers("drivers", drivers, series.layout)
        aligned = reader.align_drivers("drivers", series, table, allow_empty=True)
        origin = self.predictor.update_origin(self.origin, series.values, aligned)
        return self._replace(origin=origin, reader=reader._replace(layout=series.layout))

    def encode_fields(self) -> dict[str, object]:
        """Return all but the model as values that a model file can store."""
        return {
            "predictor": self.predictor.encode_fields(self.origin),
            "reader": self.reader.encode_fields(),
            "outliers": [list(outlier) for outlier in self.outliers],
        }

    @classmethod
    def from_encoded_fields(cls, model: ESNModel, fields: StoredFields) -> Self:
        """Invert `encode_fields`."""
        predictor, origin = Predictor.from_encoded_fields(model, fields["predictor"])
        outliers = [Outlier(*entry) for entry in fields["outliers"]]
        return cls(predictor, origin, Reader.from_encoded_fields(fields["reader"]), outliers)

    def validate_loaded_fields(self) -> None:
        """Raise unless every field has a value that forecasts and `summary` can use."""
        self.reader.validate_loaded_fields(
            self.predictor.validate_loaded_fields(self.origin), self.predictor.driver_width
        )


def migrate_fields(model: ESNModel, entries: Any) -> Any:
    """Convert the `esn` metadata of format versions 1 and 2, a list, to the current dict."""
    if isinstance(entries, dict):
        return entries
    fields = migrate_entries(model, entries)
    width, *driver_widths = model.input_widths
    encoding = fields.pop("driver_columns"), [None] * sum(driver_widths)
    reader = {"layout": fields.pop("layout"), "width": width, "encoding": encoding}
    reader |= {"time_col": DEFAULT_TIME_COLUMN, "max_holiday_length": 0}
    return fields | {"reader": reader, "outliers": []}


def _describe_outliers(batches: Sequence[Series], positions: Integers) -> list[Outlier]:
    """Convert `(run, index on the time grid, column index)` triples."""
    runs = [(series, values) for series in batches for values in series.values]
    row_orders = {
        run: np.argsort(runs[run][0].row_indices) for run in set(positions[:, 0].tolist())
    }
    outliers = []
    for run, index, column in positions.tolist():
        (series, values), order = runs[run], row_orders[run]
        row = int(order[np.searchsorted(series.row_indices, index, sorter=order)])
        name = (series.layout.columns or range(values.shape[1]))[column]
        time = None if series.labels is None else series.labels.format_label(row)
        key = column if name is None else name
        outliers.append(Outlier(run, row, key, time, float(values[index, column])))
    return outliers
