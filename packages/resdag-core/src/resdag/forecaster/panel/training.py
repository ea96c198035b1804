"""Fits a `PanelModel` by passes over partitions of series."""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter

import numpy as np
import torch

from resdag._data.origins import Indices
from resdag._data.panels import Panel
from resdag.forecaster.cells import CELL_SETTINGS, CellConfig
from resdag.forecaster.panel.baseline import Baseline
from resdag.forecaster.panel.features import (
    MIN_SCALE,
    RESERVOIR_DEFAULTS,
    FeatureMap,
    prepare_past_drivers,
)
from resdag.forecaster.panel.model import PanelModel, get_batch_row_count
from resdag.forecaster.panel.partitions import LocalPartitions, Partitions
from resdag.forecaster.panel.quantiles import compute_quantile_table
from resdag.forecaster.panel.readout import Rows, fit_readout
from resdag.forecaster.panel.sampling import compute_priorities, extract_leads, select_origins
from resdag.forecaster.panel.selection import select_baseline
from resdag.forecaster.panel.threads import limit_threads
from resdag.forecaster.task import Settings
from resdag.weights import WeightSource

type RankedPanel = tuple[Panel, Indices]  # with each series' index among those of all partitions

_MAX_ORIGIN_COUNT = 60_000  # the accuracy of the readout no longer improves beyond this
_BLOCK_ORIGIN_COUNT = 4096
_VALIDATION_FRACTION = 0.3
# The sample on which the baseline is selected.
_MAX_SAMPLE_LENGTH = 4000
_MAX_SAMPLE_ROW_COUNT = 150_000
_MAX_SAMPLE_SERIES_COUNT = 1000
_DEFAULT_RELATIVE_ERROR = 0.1


def _count_rows(part: RankedPanel) -> tuple[int, int, int, int]:
    """Return the counts of series, observed values, rows that a sample may have, and drivers."""
    panel = part[0]
    sample_row_count = int(panel.lengths.clip(max=_MAX_SAMPLE_LENGTH).sum())
    origin_count = int((~np.isnan(panel.values)).sum())
    return len(panel), origin_count, sample_row_count, panel.future_drivers.shape[1]


def _sample_series(part: RankedPanel, fraction: float) -> RankedPanel:
    panel, ranks = part
    indices = np.flatnonzero(compute_priorities(ranks) < fraction)
    return panel.select_series(indices).select_tails(_MAX_SAMPLE_LENGTH), ranks[indices]


def _compute_rows(
    part: RankedPanel, baseline: Baseline, feature_map: FeatureMap, fraction: float
) -> tuple[list[Rows], list[Rows]]:
    """Return the blocks of training rows of the smooth series, and of the intermittent series."""
    groups: tuple[list[Rows], list[Rows]] = [], []
    settings, lead_count = baseline.settings, baseline.settings.lead_count
    row_count = get_batch_row_count(part[0].future_drivers.shape[1])
    for indices, panel in part[0].iterate_batches(row_count):
        adjusted, ranks = baseline.adjust_panel(panel), part[1][indices]
        past_drivers, observed_stops = prepare_past_drivers(panel), panel.find_observed_stops()
        lengths = observed_stops - panel.offsets[:-1]
        cutoffs = observed_stops - np.ceil(_VALIDATION_FRACTION * lengths).astype(np.int64)
        all_series, all_rows = select_origins(panel, ranks, fraction, settings.short_period)
        kinds = 2 * adjusted.scaling.is_intermittent[all_series] + (all_rows >= cutoffs[all_series])
        for kind in range(4):
            origins = np.flatnonzero(kinds == kind)
            for start in range(0, len(origins), _BLOCK_ORIGIN_COUNT):
                block = origins[start : start + _BLOCK_ORIGIN_COUNT]
                series_indices, rows = all_series[block], all_rows[block]
                windows = baseline.fit_windows(adjusted, series_indices, rows, lead_count)
                features = feature_map.compute_features(
                    adjusted, past_drivers, series_indices, rows, windows, settings.short_period
                )
                stops, scale = observed_stops[series_indices], windows.scale.clip(MIN_SCALE)
                targets = extract_leads(adjusted.values, rows, stops, lead_count)
                targets = (targets - windows.compute_forecasts()) / scale
                is_early = rows[:, None] + np.arange(lead_count) < cutoffs[series_indices, None]
                spreads = windows.compute_spreads(0.0).clip(MIN_SCALE) / scale
                is_usable = (windows.scale[:, 0] > MIN_SCALE) & ~np.isnan(targets).all(1)
                arrays = features, targets, np.where(is_early, targets, np.nan), spreads
                x, y, early_y, spread = (torch.from_numpy(a[is_usable]).float() for a in arrays)
                block_ranks = ranks[series_indices[is_usable]]
                groups[kind // 2].append(Rows(x, y, early_y, spread, block_ranks, bool(kind % 2)))
    return groups


def _measure_sample(
    sample: Panel, baseline: Baseline, feature_map: FeatureMap
) -> tuple[int, float]:
    """Return the feature count, and the typical error relative to the level."""
    adjusted, stops = baseline.adjust_panel(sample), sample.find_observed_stops()
    indices, settings = np.flatnonzero(stops > sample.offsets[:-1]), baseline.settings
    windows = baseline.fit_windows(adjusted, indices, stops[indices], settings.lead_count)
    past_drivers = prepare_past_drivers(sample)
    features = feature_map.compute_features(
        adjusted, past_drivers, indices, stops[indices], windows, settings.short_period
    )
    errors = windows.error / np.maximum(np.abs(windows.level), windows.error).clip(MIN_SCALE)
    errors = errors[windows.observed_count > 2]
    return features.shape[1], float(np.median(errors)) if len(errors) else _DEFAULT_RELATIVE_ERROR


@limit_threads()
def fit_partitions(
    partitions: Partitions[RankedPanel],
    arguments: Settings,
    calendar_periods: Sequence[float] = (),
) -> PanelModel:
    """Fit a model with the `arguments` of `ESN`. Some series must have an observed value."""
    counts = np.array(partitions.collect(_count_rows))
    series_count, origin_count, sample_row_count, _ = counts.sum(0)
    max_row_count = min(_MAX_SAMPLE_ROW_COUNT, get_batch_row_count(counts[0, 3]))
    # The memory of the regression on drivers grows with the square of their count.
    max_series_count = min(_MAX_SAMPLE_SERIES_COUNT, 1e6 / (1 + counts[0, 3]) ** 2)
    fraction = min(max_row_count / sample_row_count, max_series_count / series_count)
    samples, ranks = zip(
        *partitions.collect(partial(_sample_series, fraction=fraction)), strict=True
    )
    sample = Panel.concatenate(samples).select_series(np.concatenate(ranks).argsort())

    seed = arguments.get("seed")
    seed = int(WeightSource(None).rng.integers(2**62)) if seed is None else seed
    cell_settings = {name: arguments.get(name) for name in CELL_SETTINGS}
    cell_config = CellConfig(arguments.get("cell", "esn"), seed, **cell_settings)
    feature_map = FeatureMap.from_panel(sample, cell_config)
    season, trend = arguments.get("season"), arguments.get("trend")
    baseline = select_baseline(sample, calendar_periods, season, trend)
    feature_count, relative_error = _measure_sample(sample, baseline, feature_map)

    fraction = _MAX_ORIGIN_COUNT / origin_count
    compute_rows = partial(_compute_rows, baseline=baseline, feature_map=feature_map)
    rows = partitions.transform(partial(compute_rows, fraction=fraction))
    lead_count, alpha = baseline.settings.lead_count, arguments.get("alpha")
    readouts = [
        fit_readout(rows.transform(itemgetter(group)), feature_count, lead_count, alpha, not group)
        for group in range(2)
    ]
    weights = [
        np.zeros((feature_count, lead_count)) if x.weights is None else x.weights for x in readouts
    ]
    tables = [
        compute_quantile_table(x.residuals, x.series_count, not group)
        for group, x in enumerate(readouts)
    ]
    main = max(readouts, key=lambda readout: len(readout.residuals))
    periods, power, discount, drift_fraction = baseline.settings
    settings = {name: x for name, x in RESERVOIR_DEFAULTS.items() if cell_config.is_tunable(name)}
    settings |= {name: x for name, x in cell_settings.items() if x is not None}
    selected = {
        "alpha": main.alpha,
        "correction_gain": round(main.gain, 3),
        "season": periods[0] if periods else 0,
        "periods": list(periods),
        "power": power,
        "season_discount": discount,
        "drift_fraction": drift_fraction,
    }
    scores = {
        "series": int(series_count),
        "horizon": lead_count,
        "origins": len(main.residuals),
        "error": main.error,
        "baseline_error": main.baseline_error,
    }
    return PanelModel(
        baseline,
        feature_map,
        np.stack(weights),
        np.stack(tables),
        relative_error,
        settings | selected,
        scores,
    )


def fit_panel(
    panel: Panel, arguments: Settings, calendar_periods: Sequence[float] = ()
) -> PanelModel:
    """Fit a model to a panel in the memory of this process."""
    partitions = LocalPartitions([(panel, np.arange(len(panel)))])
    return fit_partitions(partitions, arguments, calendar_periods)
