"""The numerics of a panel, against plain loops, closed forms and known generating processes."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from resdag._data.panels import Panel
from resdag.forecaster.panel import readout, training
from resdag.forecaster.panel.baseline import Baseline, BaselineSettings
from resdag.forecaster.panel.partitions import LocalPartitions
from resdag.forecaster.panel.selection import detect_periods
from resdag.forecaster.panel.training import fit_panel

ARGUMENTS = {"seed": 0, "reservoir_size": 20}


def fit_and_forecast(series, horizon, drivers=None, periods=(), **arguments):
    """Return the point forecast and the 90% interval of the last `horizon` steps, and the model."""
    past = drivers and [x[:-horizon] for x in drivers]
    panel = Panel.from_series([x[:-horizon] for x in series], past)
    model = fit_panel(panel, ARGUMENTS | arguments, periods)
    future = np.array([x[-horizon:] for x in drivers or np.empty((len(series), horizon, 0))])
    return *model.forecast(panel, future, (0.05, 0.95)), model


def fit_last_window(values, settings, lead_count):
    panel = Panel.from_series([values])
    baseline = Baseline.fit(panel, settings)
    adjusted = baseline.adjust_panel(panel)
    windows = baseline.fit_windows(adjusted, np.array([0]), np.array([len(values)]), lead_count)
    return adjusted.scaling.restore_values(windows.compute_forecasts(), np.array([0]))[0]


def test_baseline_matches_a_plain_theta_loop():
    values = np.random.default_rng(0).normal(0.3, 1, 30).cumsum() - 3
    drift = np.polyfit(np.arange(30), values, 1)[0] / 2
    rates = np.array([0.02, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1])
    levels, squared_errors, count = np.full(8, values[0]), 0, 0
    for index in range(1, 30):
        errors = values[index] - levels - drift
        levels = levels + drift + np.maximum(rates, 1 / (index + 1)) * errors
        squared_errors, count = squared_errors * 32 / 33 + errors**2, count * 32 / 33 + 1
    level = np.average(levels, weights=(squared_errors.min() / squared_errors) ** count)
    expected = level + drift * np.arange(1, 4)
    assert fit_last_window(values, BaselineSettings(), 3) == pytest.approx(expected)


@pytest.mark.parametrize("periods", [(4,), (7,), (3, 12)])
@pytest.mark.parametrize("gap_fraction", [0, 0.1])
def test_baseline_continues_a_periodic_series(periods, gap_fraction):
    rng = np.random.default_rng(1)
    truth = 10 + np.resize(rng.normal(size=periods[-1]), 125)
    values = np.where(rng.random(125) < gap_fraction, np.nan, truth)
    values[109] = truth[109]
    forecast = fit_last_window(values[:110], BaselineSettings(periods, discount=1.0), 15)
    assert forecast == pytest.approx(truth[110:], abs=0.06)


def test_training_rows_read_only_the_past():
    values = np.random.default_rng(0).normal(20, 1, 60)
    model = fit_panel(Panel.from_series([values]), ARGUMENTS, (4,))

    def compute_features(series):
        part = Panel.from_series([series]), np.array([0])
        blocks = training._compute_rows(part, model.baseline, model.feature_map, 1.0)[0]
        return torch.cat([block.features for block in blocks])

    original, changed = (
        compute_features(values),
        compute_features(values + 50 * (np.arange(60) >= 50)),
    )
    torch.testing.assert_close(changed[:-9], original[:-9])
    assert not torch.allclose(changed[-9], original[-9], atol=0.1)


def test_readout_minimizes_the_huber_loss_with_missing_targets(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 3))
    y = x @ rng.normal(size=(3, 2)) + rng.standard_t(2, (200, 2))
    y[rng.random(y.shape) < 0.2] = np.nan

    def compute_loss(weights):
        errors = np.abs(y - x @ weights.reshape(3, 2))
        return (
            np.nansum(np.where(errors < 1, errors**2 / 2, errors - 0.5)) + 2.5 * weights @ weights
        )

    parts = [
        [readout.Rows(a, b, b, b, np.zeros(len(a), int), False)]
        for a, b in zip(*(torch.tensor(z).float().split(70) for z in (x, y)), strict=True)
    ]
    statistics = readout._accumulate_statistics(sum(parts, []), False, 3, torch.ones(2))  # noqa: RUF017
    monkeypatch.setattr(readout, "_ITERATION_COUNT", 20)
    weights = readout._solve_huber(LocalPartitions(parts), True, statistics, [5.0], torch.ones(2))
    assert weights.flatten().numpy() == pytest.approx(
        minimize(compute_loss, np.zeros(6)).x, abs=1e-3
    )


def test_reservoir_learns_shared_nonlinear_dynamics():
    series = [np.random.default_rng(0).uniform(0.2, 0.8, 100)]
    for _ in range(40):
        series.append(3.9 * series[-1] * (1 - series[-1]))
    series = np.array(series).T
    errors = [
        np.abs(
            fit_and_forecast(series, 1, season=0, reservoir_size=size)[0] - series[:, -1:]
        ).mean()
        for size in (1, 100)
    ]
    assert errors[1] < 0.75 * errors[0]


@pytest.mark.parametrize("is_walk", [False, True])
def test_intervals_cover_within_and_beyond_the_readout_leads(is_walk):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(200, 70))
    series = (noise.cumsum(1) if is_walk else noise) * np.exp(rng.normal(0, 3, (200, 1)))
    _, lower, upper, model = fit_and_forecast(series, 20)
    is_covered = (lower <= series[:, -20:]) & (series[:, -20:] <= upper)
    assert model.scores["horizon"] == 8
    assert 0.85 < is_covered[:, :8].mean() < 0.95
    assert 0.83 < is_covered[:, 8:].mean() < 0.96


@pytest.mark.parametrize(("period", "length"), [(7, 150), (24, 300)])
def test_promotions_and_gaps_are_forecast_almost_as_well_as_by_the_true_mean(period, length):
    rng = np.random.default_rng(0)
    shape = 12, length
    promotions = (rng.random(shape) < 0.15).astype(float)
    season = 1 + 0.4 * np.sin(2 * np.pi * np.arange(length) / period + rng.normal(size=(12, 1)))
    means = np.exp(rng.normal(3, 2, (12, 1))) * season * (1 + rng.random((12, 1)) * promotions)
    truth = means * rng.normal(1, 0.1, shape)
    series = np.where(rng.random(shape) < 0.1, np.nan, truth)
    forecast = fit_and_forecast(series, 28, list(promotions[..., None]), (period,))[0]
    error, best = (np.abs(x / truth[:, -28:] - 1).mean() for x in (forecast, means[:, -28:]))
    assert error < 1.25 * best


def test_series_without_a_past_promotion_gets_the_pooled_effect():
    rng = np.random.default_rng(0)
    promotions = (rng.random((15, 60)) < 0.2).astype(float)
    promotions[0], promotions[:, -1] = 0, 1
    series = 100 * (1 + 0.5 * promotions) + rng.normal(size=(15, 60))
    forecast = fit_and_forecast(series, 2, list(promotions[..., None]))[0]
    assert forecast[0] == pytest.approx([100, 150], rel=0.04)


def test_intermittent_series_are_forecast_at_their_mean_rate():
    rng = np.random.default_rng(0)
    rates = rng.uniform(0.1, 0.8, (40, 1))
    series = rng.poisson(rates, (40, 120)).astype(float)
    forecast, lower, upper, _ = fit_and_forecast(series, 8)
    assert forecast.mean() == pytest.approx(rates.mean(), rel=0.12)
    assert np.corrcoef(forecast.mean(1), rates[:, 0])[0, 1] > 0.8
    assert not lower.any()
    assert (series[:, -8:] <= upper).mean() > 0.88


def test_degenerate_series_do_not_spoil_the_others():
    rng = np.random.default_rng(0)
    good = 50 + 5 * np.sin(np.arange(70) * np.pi / 3 + rng.normal(size=(30, 1)))
    good += rng.normal(size=good.shape)
    spike = np.where(np.arange(70) == 40, 1e15, 1.0)
    bad = [spike, np.zeros(70), 1e300 * rng.random(70), 2.0 ** np.arange(70), np.full(70, np.nan)]
    bad += [np.ones(7), 1e-300 * rng.normal(size=70), np.r_[1, 2, np.full(5000, np.nan)]]
    clean, mixed = (fit_and_forecast(x, 6)[0] for x in (good, [*good, *bad]))
    errors = [np.abs(x[:30] - good[:, -6:]).mean() for x in (clean, mixed)]
    assert errors[1] < 1.06 * errors[0]
    assert np.flatnonzero(~np.isfinite(mixed).all(1)).tolist() == [34]


@pytest.mark.parametrize("period", [4, 7, 12, 31])
def test_period_is_detected(period):
    rng = np.random.default_rng(period)
    series = [
        np.resize(rng.normal(size=period), 130) + rng.normal(size=130).cumsum() for _ in range(20)
    ]
    assert detect_periods(Panel.from_series(series))[0] == (period,)


def test_trailing_gap_advances_the_forecast():
    series = [np.arange(30.0) * slope for slope in (1, 2, -3)]
    series[1][-9:] = np.nan
    assert fit_and_forecast(series, 2)[0] == pytest.approx(np.outer([1, 2, -3], [28, 29]))


def test_gaps_in_drivers_are_filled_within_each_series():
    panel = Panel.from_series([np.zeros(3), np.zeros(2), np.zeros(2)])
    drivers = np.array([np.nan, 1, np.nan, np.nan, np.nan, np.nan, 5])[:, None]
    np.testing.assert_array_equal(panel.fill_gaps(drivers)[:, 0], [1, 1, 1, np.nan, np.nan, 5, 5])
