from functools import cache

import numpy as np
import pytest
import torch

from resdag import ESN, datasets, metrics

TIME = np.arange(120)
CHANNELS = {
    "constant": np.full(120, 0.7),
    "constant up to rounding": np.sin(TIME) ** 2 + np.cos(TIME) ** 2,
    "periodic up to rounding": 3 + np.sin(2 * np.pi * TIME / 12),
    "zero history": np.where(TIME < 60, 0, np.sin(TIME)),
    "noise": np.random.default_rng(0).normal(size=120),
}


class LastValueForecaster:
    def __init__(self, factor=1.0):
        self.factor = factor

    def forecast(self, horizon, history):
        return self.factor * history[:, -1:].expand(-1, horizon, -1)


def compute_scaled_scores(series):
    history, truth = series[:60], series[60:]
    pred = truth * np.linspace(1, 2, 60)
    result = metrics.backtest(LastValueForecaster(1.2), series, start=60, horizon=9, season=12)
    return [
        metrics.mase(pred, truth, history, season=12),
        *(result.scores[name] for name in ("nrmse", "mase", "smape", "r2", "valid_steps")),
        *(
            getattr(metrics, name)(pred, truth)
            for name in "nrmse r2 smape valid_prediction_time distribution_distance".split()
        ),
        metrics.spectrum_distance(pred, truth),
    ]


@pytest.mark.parametrize("series", CHANNELS.values(), ids=CHANNELS)
def test_scaled_scores_do_not_depend_on_the_unit(series):
    expected = compute_scaled_scores(series)
    assert np.abs(expected).max() < 1000
    for unit in (1e-200, 1e-6, -3e7, 1e200):
        assert compute_scaled_scores(unit * series) == pytest.approx(expected, rel=1e-6)


def test_constant_channels_have_closed_form_scores():
    assert metrics.nrmse([6e-9] * 3, [4e-9] * 3) == pytest.approx(0.5)
    assert metrics.nrmse([0.25] * 3, [0] * 3) == 0.25
    assert metrics.mase([5], [2], history=[1, 5, 1, 5], season=2) == 1.5
    assert metrics.rmse([3e200], [1e200]) == pytest.approx(2e200)
    large = np.float32([3e9, np.nextafter(np.float32(3e9), np.inf, dtype=np.float32)])
    assert metrics.nrmse(1.5 * large, large) == pytest.approx(0.5)


@cache
def generate_series(dataset):
    return getattr(datasets, dataset)(12_000, seed=0, dtype=torch.float64)[0].numpy()


def convert_valid_time(truth, dataset, **options):
    return metrics.valid_prediction_time(truth, truth, units="lyapunov", dataset=dataset, **options)


@pytest.mark.parametrize("dataset", ["lorenz", "rossler", "mackey_glass"])
def test_dataset_lookup_accepts_any_window_at_the_default_dt(dataset):
    rng, series = np.random.default_rng(0), generate_series(dataset)
    for length in np.geomspace(3, 3000, 100).astype(int):
        columns = rng.permutation(series.shape[1])[: rng.integers(1, 4)]
        truth = series[rng.integers(9000) :, columns][:length]
        truth = truth + rng.choice([0, 0.05, 1]) * truth.std(0) * rng.normal(size=truth.shape)
        assert convert_valid_time(truth * 10.0 ** rng.integers(-3, 3, len(columns)), dataset) > 0


@pytest.mark.parametrize("dataset", ["lorenz", "rossler", "mackey_glass"])
def test_dataset_lookup_rejects_another_dt(dataset):
    series = generate_series(dataset)
    upsampled = np.column_stack(
        [np.interp(np.arange(2000) / 3, np.arange(700), x) for x in series[:700].T]
    )
    for truth, message in [(upsampled, "too slowly"), (series[::4], "too quickly")]:
        with pytest.raises(ValueError, match=f"sampled at dt=.*{message}"):
            convert_valid_time(truth, dataset)
        assert convert_valid_time(truth, dataset, dt=2, lambda_max=1) == 2 * len(truth)


class ZeroForecaster(ESN):
    """An `ESN`, so that it receives gaps, whose forecast is known."""

    def forecast(self, horizon, history):
        return np.zeros((len(history), horizon, 1))


@pytest.mark.parametrize(
    ("future", "expected"),
    [
        ([0, np.nan, 0, 9, 0], 3),
        ([0, np.nan, np.nan, 9, 0], 1),
        ([np.nan, np.nan, 9, 0, 0], 0),
        ([0, 0, np.nan, np.nan, np.nan], 2),
        ([np.nan] * 5, np.nan),
    ],
)
def test_gap_counts_as_valid_only_before_a_valid_step(zero_forecaster, future, expected):
    series = np.r_[CHANNELS["noise"][:59], np.nan, future, 0, 0, 0, 0, 9]
    result = metrics.backtest(zero_forecaster, series, start=60, horizon=5, origins=2)
    np.testing.assert_array_equal(result.valid_steps, [expected, 4])
    assert result.scores["valid_steps"] == np.nanmean([expected, 4])
    assert result.scores["mae"] == pytest.approx(np.nanmean(series[60:]))


def test_baseline_takes_a_missing_sample_from_an_earlier_season(zero_forecaster):
    series = np.arange(64.0)
    series[[55, 59, *range(1, 60, 4)]] = np.nan
    result = metrics.backtest(zero_forecaster, series, start=60, horizon=4, origins=1, season=4)
    assert result.baseline.flatten().tolist() == [56, 56, 58, 51]
    series[60:] = np.nan
    with pytest.raises(ValueError, match="complete row"):
        metrics.backtest(zero_forecaster, series, start=60, horizon=4, origins=1)


@pytest.fixture(scope="module")
def zero_forecaster():
    settings = dict.fromkeys("alpha spectral_radius leak_rate feedback_scale bias_scale".split(), 1)
    return ZeroForecaster(10, seed=0, **settings).fit(np.random.default_rng(1).normal(size=60))
