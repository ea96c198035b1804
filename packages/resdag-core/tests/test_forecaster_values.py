"""Dirty, short and shifted series, the baseline, the validation and the prediction intervals."""

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

from resdag import ESN
from resdag._data.origins import Origins
from resdag.forecaster import fitting
from resdag.forecaster.backtest import Backtest
from resdag.forecaster.baseline import Baseline, ChannelModel, Season, Smoothing
from resdag.forecaster.candidates import BaselineCandidate, ReservoirCandidate
from resdag.forecaster.cells import CellConfig
from resdag.forecaster.intervals import IntervalCalibration
from resdag.forecaster.outliers import OutlierRule
from resdag.forecaster.runs import Run
from resdag.forecaster.search import DEFAULT_SETTINGS
from resdag.forecaster.task import DataHints, FitTask
from resdag.layers import BaseReservoirLayer

FIXED_SETTINGS = {
    "spectral_radius": 0.9,
    "leak_rate": 0.3,
    "feedback_scale": 0.5,
    "bias_scale": 1.0,
}


def generate_noise(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def generate_weekly_series(length):
    expected = 100 + 20 * np.sin(2 * np.pi * np.arange(length) / 7)
    return expected, expected + 3 * generate_noise(length)


def create_runs(values, drivers=None):
    values = values.reshape(len(values), -1)
    return [Run.from_arrays(values, values[:, :0] if drivers is None else drivers)]


def create_task(runs):
    cell_config = CellConfig("esn", 0, reservoir_size=8)
    return FitTask(runs, DataHints(), cell_config, {}, None, None, None, 0, np.inf)


def find_outlier_rows(values, drivers=None):
    drivers = np.empty((len(values), 0)) if drivers is None else drivers[:, None]
    return np.flatnonzero(OutlierRule.from_runs([(values[:, None], drivers)], ())[1][0]).tolist()


@pytest.fixture
def fit_baseline(monkeypatch):
    """Fit an `ESN` without the reservoir search, which takes most of the time."""
    monkeypatch.setattr(fitting, "PROPOSERS", [])
    return lambda *data: ESN(4, seed=0).fit(*data)


@pytest.fixture(scope="module")
def weekly_esn():
    series = generate_weekly_series(300)[1]
    series[[120, 299]] = 35_000, -9999
    return ESN(8, seed=0).fit(series)


def test_training_outliers_are_ignored_and_reported(weekly_esn, capsys):
    assert weekly_esn.forecast(14) == pytest.approx(generate_weekly_series(314)[0][300:], abs=3)
    assert [outlier.row for outlier in weekly_esn.outliers] == [120, 299]
    weekly_esn.summary()
    assert "2 outlier(s)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("rows", "change", "shift"),
    [
        (slice(349, 350), 5000, 0),
        (slice(2, 3), -800, 0),
        (slice(345, 346), 60, 0),
        (slice(320, None), 40, 40),
        (slice(340, None), 1000, 1000),
    ],
)
def test_history_with_an_outlier_or_a_level_shift(weekly_esn, rows, change, shift):
    expected, series = generate_weekly_series(364)
    series[rows] += change
    assert weekly_esn.forecast(14, series[:350]) == pytest.approx(expected[350:] + shift, abs=5)


def test_updates_revise_an_outlier_that_turns_out_to_be_a_shift(weekly_esn):
    series = generate_weekly_series(112)[1][None, :, None] + 500 * (np.arange(112) >= 104)[:, None]
    predictor, drivers = weekly_esn._fitted_state.predictor, series[..., :0]
    origin = predictor.create_origin(series[:, :100], drivers[:, :100])
    for stop in range(101, 113):
        origin = predictor.update_origin(origin, series[:, stop - 1 : stop], drivers[:, :1])
        expected = predictor.create_origin(series[:, :stop], drivers[:, :stop])
        np.testing.assert_allclose(
            *(predictor.forecast_interval(x, drivers[:, :7], 0.9) for x in (origin, expected))
        )
    assert predictor.forecast(origin, drivers[:, :7]).mean() == pytest.approx(600, abs=5)


@pytest.mark.parametrize("rows", [[0], [399], [50, 51, 52], [*range(100, 140), 300]])
def test_sentinels_are_found(rows):
    series = generate_weekly_series(400)[1]
    series[rows], series[200] = -9999, 35_000
    assert find_outlier_rows(series) == sorted([*rows, 200])


def test_structure_is_not_an_outlier():
    rng, time = np.random.default_rng(0), np.arange(800)
    noisy, events = generate_weekly_series(800)[1], 1.0 * np.isin(time, [90, 133, 610])
    for series in (
        noisy + 900 * (time % 30 == 4),
        noisy + 900 * (time % 365 == 358),
        noisy + 900 * (time > 500),
        (rng.random(800) < 0.03) * rng.integers(1, 10, 800).astype(float),
        rng.exponential(size=800),
        1.2 ** time[:60],
    ):
        assert find_outlier_rows(series) == []
    assert find_outlier_rows(noisy + 900 * events, events) == []
    assert find_outlier_rows(noisy + 900 * events) == [90, 133, 610]
    assert find_outlier_rows(noisy + 900 * (time % 30 == 4) + 1e5 * (time == 77)) == [77]


def test_intermittent_demand_keeps_its_mean():
    demand = np.random.default_rng(1).poisson(4, 300) * (generate_noise(300) > 1)
    assert ESN(8, seed=0).fit(demand).forecast(28).mean() == pytest.approx(demand.mean(), rel=0.3)


@pytest.mark.parametrize(("length", "probability"), [(100, 0.1), (700, 0.03)])
def test_rare_events_give_no_spurious_season_or_level(length, probability):
    for rng in map(np.random.default_rng, range(2, 7)):
        demand = (rng.random(length) < probability) * rng.integers(1, 30, length)
        forecast = ESN(8, seed=0).fit(demand).forecast(20)
        assert forecast == pytest.approx(demand.mean(), rel=0.4)


def test_intermittent_series_keeps_a_real_season_or_shift(fit_baseline):
    rng, time = np.random.default_rng(0), np.arange(280)
    weekly = rng.poisson(np.where(time % 7 == 2, 5, 0.1), (5, 280))
    assert np.median([fit_baseline(x).forecast(7) for x in weekly], 0) == pytest.approx(
        [0, 0, 5, 0, 0, 0, 0], abs=1
    )
    shifted = (rng.random(280) < np.where(time < 200, 0.1, 0.6)) * rng.integers(1, 10, 280)
    assert fit_baseline(shifted).forecast(7) == pytest.approx(3, rel=0.4)


def test_short_series(fit_baseline):
    assert fit_baseline([3.0, 5, 7, 9, 11]).forecast(3) == pytest.approx([13, 15, 17])
    assert fit_baseline([7.0, 8, 6, 7, 7]).forecast(3) == pytest.approx(7, abs=0.6)
    expected = np.resize(100 + 25 * generate_noise(12, 1), 36)
    forecast = fit_baseline(expected[:24] + 3 * generate_noise(24)).forecast(12)
    assert np.abs(forecast - expected[24:]).mean() < 4


def test_falling_positive_series_stops_at_zero(fit_baseline):
    forecast = fit_baseline(100 - 2.0 * np.arange(45)).forecast(20)
    assert forecast == pytest.approx(np.maximum(10 - 2.0 * np.arange(20), 0))


def test_drivers_extrapolate_unless_they_were_constant(fit_baseline):
    drivers = np.c_[np.random.default_rng(1).uniform(0, 10, 100), np.full(100, 0.1)]
    esn = fit_baseline(50 + 4 * drivers[:, 0] + generate_noise(100), drivers)
    forecast = esn.forecast(2, drivers=[[40, 0.1], [-50, 0.1]])
    assert forecast == pytest.approx([210, 0], abs=8)
    np.testing.assert_allclose(esn.forecast(2, drivers=[[40, 9.0], [-50, 9.0]]), forecast)


def test_short_history_raises_and_the_shortest_allowed_one_is_accurate():
    series = np.sin(0.2 * np.arange(800)) + np.sin(0.33 * np.arange(800))
    esn = ESN(30, alpha=1e-8, seed=0, **FIXED_SETTINGS).fit(series[:700])
    length = esn.settings["min_history"]
    assert 8 < length <= esn.settings["washout"]
    assert esn.forecast(20, series[750 - length : 750]) == pytest.approx(series[750:770], abs=0.1)
    for history in (series[: length - 1], np.r_[np.full(100, np.nan), series[:3]]):
        with pytest.raises(ValueError, match=f"history must have at least {length} samples"):
            esn.forecast(1, history)


@pytest.mark.parametrize("season", [0, 7])
def test_forecast_is_equivariant_to_units_and_column_order(season):
    drivers, units = generate_noise((210, 2)), np.array([1e-9, 1e12])
    series = np.c_[generate_weekly_series(200)[1] + drivers[:200, 0], generate_noise(200, 1)]

    def compute_bounds(series, drivers):
        esn = ESN(10, alpha=1.0, season=season, seed=0, **FIXED_SETTINGS).fit(series, drivers[:200])
        return np.array(esn.forecast_interval(10, drivers=drivers[200:]))

    converted = compute_bounds((series * units)[:, ::-1], (drivers * [1e5, 1e-3] + 3)[:, ::-1])
    np.testing.assert_allclose(converted[..., ::-1] / units, compute_bounds(series, drivers), 1e-6)


def create_baseline(season, smoothing, coefficients=()):
    return Baseline([ChannelModel(season, smoothing, 0.0, 1.0, np.array(coefficients))])


def test_baseline_matches_the_holt_winters_recurrence():
    series, period, level_gain, season_gain = generate_noise(60) + 0.3 * np.arange(60), 4, 0.4, 0.6
    level, offset, season, expected = series[0], 0.0, np.zeros(period), []
    for t, x in enumerate(series):
        error = x - level - season[t % period]
        if t < period:
            season[t] = error
        else:
            offset = 0.9 * offset + level_gain * 0.1 * error
            level += level_gain * error
            season[t % period] += season_gain * (1 - level_gain) * error
        level += 0.3 + offset
        expected.append(level + season[(t + 1) % period])
    baseline = create_baseline(Season(period), Smoothing(level_gain, season_gain, 0.3, 0.1, 0.9))
    forecasts = baseline.forecast(create_runs(series), Origins.from_runs([range(1, 61)]), 1)
    np.testing.assert_allclose(forecasts.ravel(), expected)


@pytest.mark.parametrize("season", [Season(), Season(7), Season(10.4, 0.2)])
def test_baseline_kernel_matches_its_cell(season):
    drivers = generate_noise((95, 1), 1)
    series = generate_weekly_series(80)[1] + 150 * (np.arange(80) > 50)
    series[30] = np.nan
    baseline = create_baseline(season, Smoothing(0.6, 0.2, 0.1, 0.2, 0.9, 30.0), [2.0])
    runs = create_runs(np.r_[series, np.full(15, np.nan)], drivers)
    cell = baseline.create_cell(np.ones(1), np.ones(1))
    state, outputs = BaseReservoirLayer(cell).create_initial_state(1), []
    for sample, driver in zip(runs[0].values[:-1, 0], drivers[1:, 0], strict=True):
        drive = torch.tensor([[outputs[-1] if np.isnan(sample) else sample, driver]])
        output, state = cell(drive, state)
        outputs.append(output[0, 0].item())
    forecast = baseline.forecast(runs, Origins.from_runs([[80]]), 15)
    np.testing.assert_allclose(forecast.ravel(), outputs[79:])


@pytest.mark.parametrize("kind", ["baseline", "reservoir", "corrected baseline"])
def test_later_rows_change_no_validation_forecast(kind):
    def forecast_validation(series, drivers):
        task = create_task(create_runs(series, drivers))
        settings = {**DEFAULT_SETTINGS, "baseline": None if kind == "reservoir" else 1.0}
        candidate = (
            BaselineCandidate(task) if kind == "baseline" else ReservoirCandidate(task, settings)
        )
        backtest = Backtest(task.runs, 16, 0.5, 2, 100, 1)
        return candidate.forecast_validation(backtest), backtest.origins.sample_indices <= 140

    series, drivers = generate_weekly_series(160)[1] + np.arange(160), generate_noise((160, 1), 1)
    series[[40, 100, 138, 139]] = np.nan
    expected, is_earlier = forecast_validation(series, drivers)
    series[140:], drivers[140:] = -50 * series[140:], 9 * drivers[140:]
    actual, _ = forecast_validation(series, drivers)
    np.testing.assert_array_equal(actual[is_earlier], expected[is_earlier])
    assert (actual[~is_earlier] != expected[~is_earlier]).all()


def test_score_and_interval_of_random_walks_hold_on_fresh_data():
    reported, fresh, is_covered = [], [], []
    for walk in generate_noise((12, 400)).cumsum(1):
        task = create_task(create_runs(walk[:200]))
        backtest = Backtest(task.runs, 0, 0.5, 2, 100, 50)
        forecasts = BaselineCandidate(task).forecast_validation(backtest)
        naive_forecasts = backtest.compute_naive_forecasts(1)
        reported.append(
            [backtest.compute_errors(x)[:, -1].mean() for x in (forecasts, naive_forecasts)]
        )
        runs, baseline = create_runs(walk), task.fit_baseline(task.runs)
        later = Backtest(runs, 0, 0.5, 1, 100, 50)
        later_forecasts = (
            baseline.forecast(runs, later.origins, 50),
            later.compute_naive_forecasts(1),
        )
        fresh.append([later.compute_errors(x)[:, -1].mean() for x in later_forecasts])
        calibration = IntervalCalibration.from_forecasts(forecasts, backtest, np.zeros(1), 0)
        forecast = baseline.forecast(runs, Origins.from_runs([[200]]), 200)
        lower, upper = calibration.compute_quantiles(forecast, [0.05, 0.95], walk[None, :200, None])
        is_covered.append((lower.ravel() <= walk[200:]) & (walk[200:] <= upper.ravel()))
    assert np.divide(*np.mean(reported, 0)) == pytest.approx(np.divide(*np.mean(fresh, 0)), rel=0.1)
    assert 0.8 < np.mean(np.array(is_covered)[:, 100:]) < 0.99


def test_far_interval_of_a_chaotic_map_is_its_own_distribution():
    x = 0.3
    series = np.array([x := 3.9 * x * (1 - x) for _ in range(1000)])
    settings = FIXED_SETTINGS | {"spectral_radius": 0.01, "leak_rate": 1.0}
    esn = ESN(20, alpha=1e-12, seed=0, **settings).fit(series)
    quantiles = esn.forecast_quantiles(2000, (0.25, 0.75))
    assert quantiles[0.75][0] - quantiles[0.25][0] < 1e-3
    for probability, values in quantiles.items():
        assert values[1000:].mean() == pytest.approx(np.quantile(series, probability), abs=0.05)
        assert values[1000:].std() < 0.05


def test_tail_beyond_the_observed_errors_keeps_widening(fit_baseline):
    esn = fit_baseline(generate_noise(30))
    bounds = np.ravel([*esn.forecast_quantiles(1, (0.5, 0.9, 0.99, 0.9999, 1 - 1e-7)).values()])
    assert (np.diff(bounds) > 0.3).all()


def test_interval_follows_the_recent_volatility(fit_baseline):
    series = lfilter([1], [1, -0.5], generate_noise(300))
    esn = fit_baseline(series)
    calm, volatile = (np.ptp(esn.forecast_interval(1, history=k * series)) for k in (0.5, 2))
    assert volatile > 2 * calm


def test_two_samples_raise():
    with pytest.raises(ValueError, match="at least 3 complete samples"):
        ESN().fit([1.0, 2.0])


def test_quantiles_of_small_counts_are_counts(fit_baseline):
    quantiles = fit_baseline(generate_noise(100) > 0).forecast_quantiles(3, (0.1, 0.9))
    np.testing.assert_array_equal([*quantiles.values()], [[0] * 3, [1] * 3])


def test_runs_of_two_samples_fit_a_map():
    starts = np.random.default_rng(0).uniform(size=60)
    runs = [np.array([x, 3 * x * (1 - x)]) for x in starts]
    esn = ESN(20, alpha=1e-10, seed=0, **FIXED_SETTINGS).fit(runs)
    assert esn.forecast(1, [0.4]) == pytest.approx(0.72, abs=1e-3)
