"""The fitted state of an `ESN` for a panel: it joins the user's tables to the model's arrays."""

import warnings
from collections.abc import Hashable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple, Self

import numpy as np

from resdag._data.arrays import Array, SeriesResult, forward_fill
from resdag._data.calendars import Calendar
from resdag._data.clocks import Integers
from resdag._data.long_tables import KeyColumns
from resdag._data.panel_reader import LabelledPanel, PanelReader, find_ids
from resdag._memory import require_memory
from resdag.core import ESNModel
from resdag.engine import torch_only
from resdag.forecaster.panel.model import PanelModel
from resdag.forecaster.panel.tables import read_training_table
from resdag.forecaster.panel.training import RankedPanel, fit_partitions
from resdag.forecaster.predictor import validate_settings
from resdag.forecaster.single import Outlier, Request
from resdag.forecaster.task import Settings
from resdag.storage.schema import StoredFields

UNSEEN_STEP = np.iinfo(np.int64).min


def _get_ranked_panel(part: tuple[LabelledPanel, Integers]) -> RankedPanel:
    return part[0].panel, part[1]


def _select_tails(part: tuple[LabelledPanel, Integers], length: int) -> LabelledPanel:
    return part[0].select_tails(length)


def reject_driver_table(name: str, drivers: object) -> None:
    """Raise `ValueError` for past drivers that are passed apart from their panel."""
    if drivers is not None:
        raise ValueError(
            f"{name} must be None for a panel, whose drivers are columns of its table, got "
            f"{type(drivers).__name__}"
        )


class PanelForecaster(NamedTuple):
    """A model, the reader of its tables, and the recent history of each series. It is immutable."""

    predictor: PanelModel
    reader: PanelReader
    history: LabelledPanel
    training_stops: Integers  # for each series of `history`, the step after its training data
    outliers: Sequence[Outlier] = ()  # the loss and the features bound their influence instead

    @classmethod
    def fit(
        cls,
        table: object,
        keys: KeyColumns,
        past_cols: Sequence[Hashable],
        parameters: Settings,
    ) -> Self:
        """Read the training table and fit it, with the `parameters` of `ESN.get_params`."""
        validate_settings(parameters)
        for name in ("washout", "increment"):
            if parameters[name] is not None:
                raise ValueError(f"{name} must be None for a panel, got {parameters[name]!r}")
        reader, partitions = read_training_table(table, keys, past_cols, parameters["freq"])
        periods = reader.calendar.seasonal_periods
        model = fit_partitions(partitions.transform(_get_ranked_panel), parameters, periods)
        tails = partitions.collect(partial(_select_tails, length=model.baseline.history_length))
        history = tails[0] if len(tails) == 1 else LabelledPanel.merge(tails)
        panel = history.panel
        stops = history.first_steps + panel.find_observed_stops() - panel.offsets[:-1]
        return cls(model, reader, history, stops)

    @property
    def calendar(self) -> Calendar:
        """The calendar of the training data."""
        return self.reader.calendar

    def find_training_stops(self, ids: Sequence[object]) -> Integers:
        """Return the step after the training data of each series, or `UNSEEN_STEP`."""
        return np.append(self.training_stops, UNSEEN_STEP)[find_ids(self.history.ids, ids)]

    def forecast(self, request: Request) -> SeriesResult:
        """Return the point forecast."""
        history, steps, values = self._compute_forecasts(request, ())
        return self._create_table(history, steps, values[0])

    def forecast_interval(self, request: Request, level: float) -> list[SeriesResult]:
        """Return the lower and the upper bound, which contain the point forecast."""
        history, steps, values = self._compute_forecasts(
            request, [0.5 - level / 2, 0.5 + level / 2]
        )
        return [self._create_table(history, steps, x) for x in (values.min(0), values.max(0))]

    def forecast_quantiles(
        self, request: Request, probabilities: Sequence[float]
    ) -> list[SeriesResult]:
        """Return one quantile for each probability."""
        history, steps, values = self._compute_forecasts(request, probabilities)
        return [self._create_table(history, steps, x) for x in values[1:]]

    def _compute_forecasts(
        self, request: Request, probabilities: Sequence[float]
    ) -> tuple[LabelledPanel, Integers, Array]:
        reject_driver_table("history_drivers", request.history_drivers)
        history, reader, horizon = self.history, self.reader, request.horizon
        if request.history is not None:
            history = reader.read_history("history", request.history)
        width = 8 + 3 * len(probabilities) + 3 * history.panel.future_drivers.shape[1]
        byte_count = 8.0 * len(history.ids) * horizon * width
        require_memory(
            f"A forecast of {horizon:,} steps of {len(history.ids):,} series", byte_count
        )
        steps = reader.calendar.compute_future_steps(history.last_steps, history.phases, horizon)
        drivers = reader.join_future_drivers(history, steps, request.drivers)
        # The model also forecasts the holidays of the calendar, which `steps` skips.
        series, leads = np.arange(len(steps))[:, None], steps - history.last_steps[:, None] - 1
        grid = np.full((len(steps), leads.max() + 1, drivers.shape[2]), np.nan)
        grid[series, leads] = drivers
        values = self.predictor.forecast(history.panel, forward_fill(grid), probabilities)
        if len(empty := np.flatnonzero(np.isnan(values[0, :, 0]))):
            warnings.warn(
                f"The forecast is NaN for {len(empty)} series without any value of "
                f"{reader.keys.target_col!r}, such as {history.ids[empty[0]]!r}",
                stacklevel=4,
            )
        return history, steps, values[:, series, leads]

    def _create_table(self, history: LabelledPanel, steps: Integers, values: Array) -> SeriesResult:
        keys, table_format = self.reader.keys, history.table_format
        series_indices = np.arange(len(steps)).repeat(steps.shape[1])
        labels = self.calendar.create_labels(steps.ravel(), history.phases[series_indices])
        targets = values.ravel().astype(table_format.target_dtype)
        columns = (keys.time_col, labels), (keys.target_col, targets)
        return table_format.create_table(keys.id_col, history.ids, series_indices, columns)

    def update_history(self, new_rows: object, drivers: object) -> Self:
        """Return the forecaster whose history includes `new_rows`."""
        reject_driver_table("drivers", drivers)
        history = self.reader.append_rows(self.history, "new_rows", new_rows)
        return self._replace(
            history=history.select_tails(self.predictor.baseline.history_length),
            training_stops=self.find_training_stops(history.ids),
        )

    def encode_fields(self) -> dict[str, object]:
        """Return all but the reservoir as values that a model file can store."""
        fields = self.predictor.encode_fields(), self.reader.encode_fields()
        return {"panel": [*fields, self.history.encode_fields(), self.training_stops]}

    @classmethod
    def from_encoded_fields(cls, model: ESNModel, fields: StoredFields) -> Self:
        """Invert `encode_fields`."""
        predictor, reader, history, training_stops = fields["panel"]
        return cls(
            PanelModel.from_encoded_fields(model, predictor),
            PanelReader.from_encoded_fields(reader),
            LabelledPanel.from_encoded_fields(history),
            training_stops,
        )

    def validate_loaded_fields(self) -> None:
        """Raise unless every field has a value that forecasts and `summary` can use."""
        history, panel = self.history, self.history.panel
        arrays = panel.future_drivers, panel.past_drivers, panel.static_drivers
        roles = "future", "past", "static"
        widths = [sum(x.width for x in self.reader.drivers if x.role == role) for role in roles]
        if widths != [x.shape[1] for x in arrays] or self.training_stops.shape != (len(panel),):
            raise ValueError(f"its history must have {widths} future, past and static drivers")
        self.predictor.format_summary("", {})
        sample = panel.select_series(np.array([0]))
        with torch_only():  # a test run is too short to repay compilation
            self.predictor.forecast(sample, np.zeros((1, 2, widths[0])), [0.1])
        if find_spec(history.table_format.library):  # it need not be installed on this machine
            self._create_table(history, history.last_steps[:, None], np.zeros(len(panel)))
