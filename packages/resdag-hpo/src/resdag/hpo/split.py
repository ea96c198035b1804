"""The split of the data into a training and a validation part, with the forecast origins."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from resdag._checks import validate_integer
from resdag._data.origins import Origins
from resdag._data.reader import Reader
from resdag.hpo import _study_keys as keys

type Loss = Callable[[Tensor, Tensor], float]
type SeriesData = ArrayLike | Sequence[ArrayLike]

_MAX_DEFAULT_HORIZON = 1000
_MAX_DEFAULT_WASHOUT = 100
_DIVERGENCE_MARGIN = 100  # in multiples of the range of the series


class ValidationSplit:
    """Reserves the last `validation` fraction of each run, and spaces origins evenly within it.

    A run is a float64 `(time, feature_count + driver_count)` tensor: the series, then the drivers.
    """

    def __init__(
        self,
        series: SeriesData,
        drivers: SeriesData | None,
        validation: float,
        origins: int,
        horizon: int | None,
        washout: int | None,
    ) -> None:
        if not 0 < validation < 1:
            raise ValueError(f"validation must be a fraction between 0 and 1, got {validation}")
        self.runs, self.feature_count = _read_joined_runs(series, drivers)
        self.driver_count = self.runs[0].shape[1] - self.feature_count
        self.validation_starts = [len(run) - round(len(run) * validation) for run in self.runs]
        min_length, training_steps = min(map(len, self.runs)), min(self.validation_starts)
        validation_steps = min_length - training_steps
        if horizon is None:
            horizon = min(_MAX_DEFAULT_HORIZON, max(1, validation_steps // 2))
        if washout is None:
            washout = min(_MAX_DEFAULT_WASHOUT, max(1, training_steps // 5))
        self.horizon = validate_integer("horizon", horizon)
        self.washout = validate_integer("washout", washout)
        if validation_steps < horizon or training_steps < washout + 3:
            raise ValueError(
                f"A run of {min_length} steps has {training_steps} training steps and "
                f"{validation_steps} validation steps, but washout={washout} requires "
                f"{washout + 3} training steps and horizon={horizon} requires {horizon} for validation"
            )
        candidate_origins = [
            np.arange(start, len(run) - horizon + 1)
            for run, start in zip(self.runs, self.validation_starts, strict=True)
        ]
        origin_count = validate_integer("origins", origins)
        self.origins = Origins.from_runs(candidate_origins).select_evenly(origin_count)
        truth = self.extract_windows(0, horizon)[..., : self.feature_count]
        self._is_observed = truth.isfinite().all(2).all(0)
        if not self._is_observed.any():
            raise ValueError(
                f"With origins={origins}, series has a gap at every forecast step for at least one "
                "origin; use fewer origins"
            )
        self._truth = truth[:, self._is_observed]
        values = torch.cat(self.runs)[:, : self.feature_count].numpy()
        low, high = np.nanmin(values, 0), np.nanmax(values, 0)
        margin = _DIVERGENCE_MARGIN * np.where(high > low, high - low, 1 + abs(high))
        self._divergence_bounds = torch.tensor(low - margin), torch.tensor(high + margin)

    def get_training_runs(self) -> list[Tensor]:
        """Return the training part of each run."""
        return [run[:stop] for run, stop in zip(self.runs, self.validation_starts, strict=True)]

    def extract_windows(self, start: int, stop: int) -> Tensor:
        """Return the rows at offsets `start` to `stop` from each origin, as a batch."""
        return torch.from_numpy(
            self.origins.extract_windows([run.numpy() for run in self.runs], start, stop)
        )

    def compute_loss(self, loss: Loss, forecasts: Tensor) -> float:
        """Return the loss of the forecasts from all origins, or infinity if any diverged."""
        forecasts, (low, high) = forecasts.cpu().double(), self._divergence_bounds
        if not ((low < forecasts) & (forecasts < high)).all():
            return np.inf
        value = float(loss(self._truth.clone(), forecasts[:, self._is_observed]))
        return value if np.isfinite(value) else np.inf

    def compute_fingerprint(self) -> dict[str, object]:
        """Return fields that two splits must have in common for their losses to be comparable."""
        digest = hashlib.sha256()
        for run in self.runs:
            digest.update(run.contiguous().numpy().data)
        return {
            keys.DATA: f"{self.feature_count}:{digest.hexdigest()}",
            keys.VALIDATION_STARTS: self.validation_starts,
            keys.ORIGIN_COUNT: len(self.origins),
            keys.HORIZON: self.horizon,
            keys.WASHOUT: self.washout,
        }


def _read_joined_runs(series: SeriesData, drivers: SeriesData | None) -> tuple[list[Tensor], int]:
    """Return each run with its driver columns appended, and the series' feature count."""
    reader, parts = Reader.from_training_data(series, drivers)
    batches = (np.concatenate([part.values, aligned], -1) for part, aligned in parts)
    return [run for batch in batches for run in torch.from_numpy(batch)], reader.width
