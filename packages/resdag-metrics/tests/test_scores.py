import math

import numpy as np
import pytest
import torch
from torch import nn

import resdag as rd
from resdag import metrics

RNG = np.random.default_rng(0)
TRUTH = RNG.normal(5, [1, 100], (50, 2))
PRED = TRUTH + RNG.normal(0, [0.3, 10], (50, 2))
POINTWISE_SCORES = [metrics.mae, metrics.rmse, metrics.nrmse, metrics.smape, metrics.r2]


def test_scores_match_scikit_learn():
    sklearn_metrics = pytest.importorskip("sklearn.metrics")
    assert metrics.mae(PRED, TRUTH) == pytest.approx(
        sklearn_metrics.mean_absolute_error(TRUTH, PRED)
    )
    assert metrics.rmse(PRED, TRUTH) ** 2 == pytest.approx(
        sklearn_metrics.mean_squared_error(TRUTH, PRED)
    )
    assert metrics.r2(PRED, TRUTH) == pytest.approx(sklearn_metrics.r2_score(TRUTH, PRED))


def test_scores_match_closed_form_values():
    assert metrics.nrmse([1, 5], [0, 4]) == 0.5
    assert metrics.nrmse([1, 5], [0, 4], scale=4) == 0.25
    assert metrics.smape([0, 1, 0, -2], [0, 3, 5, 2]) == pytest.approx((0 + 100 + 200 + 200) / 4)
    assert metrics.mase([1, 1], [4, 2], history=[0, 4, 1, 7]) == pytest.approx(2 / (13 / 3))
    assert metrics.mase([1, 1], [4, 2], history=[0, 4, 1, 7], season=2) == 1
    assert metrics.mase([0.3], [0.1], history=[0.1] * 5) == pytest.approx(2)
    assert metrics.nrmse([0.3] * 7, [0.1] * 7) == pytest.approx(2)


def test_scaled_scores_are_invariant_to_channel_units():
    for score in (metrics.nrmse, metrics.smape, metrics.r2, lambda p, t: metrics.mase(p, t, t)):
        units = np.array([1e-9, 1e7])
        assert score(PRED * units, TRUTH * units) == pytest.approx(score(PRED, TRUTH))


@pytest.mark.parametrize("non_finite", [math.nan, math.inf, -math.inf])
def test_non_finite_forecast_has_the_worst_score(non_finite):
    pred, truth = [non_finite] * 16, range(16)
    assert [score(pred, truth) for score in POINTWISE_SCORES] == [*[math.inf] * 3, 200, -math.inf]
    assert metrics.mase(pred, truth, truth) == math.inf
    assert metrics.distribution_distance(pred, truth) == math.inf
    assert metrics.spectrum_distance(pred, truth) == 1


@pytest.mark.parametrize("score", POINTWISE_SCORES)
def test_scores_never_broadcast_or_truncate(score):
    for pred, axis_name in [
        (PRED[:1], "length"),
        (PRED[:, 0], "width"),
        ([PRED] * 2, "batch size"),
    ]:
        with pytest.raises(ValueError, match=f"same {axis_name}"):
            score(pred, TRUTH)


def test_mase_requires_finite_samples_one_season_apart():
    with pytest.raises(ValueError, match="more than season=3"):
        metrics.mase([1], [1], [1, 2, 3], season=3)
    with pytest.raises(ValueError, match="history must have two samples"):
        metrics.mase([1], [1], [1, math.nan])


def test_distribution_distance_measures_offset_and_ignores_order():
    assert metrics.distribution_distance(TRUTH + TRUTH.std(0) / 2, TRUTH) == pytest.approx(0.5)
    assert metrics.distribution_distance(np.tile(TRUTH[::-1], (3, 1)), TRUTH) < 1e-12


def test_spectrum_distance_of_sinusoids_matches_closed_form():
    low, high = (np.sin(2 * np.pi * np.arange(4096) / period) for period in (32, 8))
    assert metrics.spectrum_distance(3 * np.roll(low, 5) + 1, low) < 1e-9
    assert metrics.spectrum_distance(high, low) == pytest.approx(1)
    assert metrics.spectrum_distance(low + high, low) == pytest.approx((1 - 0.5**0.5) ** 0.5)
    assert metrics.spectrum_distance(0 * low + 0.1, low) == pytest.approx(1)
    assert metrics.spectrum_distance(0 * low + 0.1, 0 * low + 0.1) == 0
    with pytest.raises(ValueError, match="at least segment=64"):
        metrics.spectrum_distance(low[:50], low, segment=64)


def test_distances_are_smaller_within_an_attractor_than_between_attractors():
    first, second, other_attractor = (
        rd.datasets.lorenz(40_000, rho=r, seed=s) for s, r in enumerate([28, 28, 45])
    )
    for distance in (metrics.distribution_distance, metrics.spectrum_distance):
        assert 4 * distance(first, second) < distance(other_attractor, second)


def build_driven_model():
    x, u = rd.reservoir_input(1), rd.reservoir_input(2)
    model = rd.ESNModel([x, u], nn.Linear(20, 1)(rd.ESNLayer(20, 1, 2, seed=0)(x, u)))
    return model, torch.randn(1, 100, 1), torch.randn(1, 100, 2)


def test_backtest_matches_individual_forecasts_and_preserves_state():
    model, x, u = build_driven_model()
    model.warmup(x, u)
    (initial_state,) = model.get_reservoir_states().values()
    options = {"start": 60, "horizon": 10, "origins": 4, "warmup": 3}
    result = metrics.backtest(model, x[0].double().numpy(), drivers=u[0].numpy(), **options)
    assert torch.equal(initial_state, *model.get_reservoir_states().values())
    assert result.origins == [60, 70, 80, 90]
    for t, pred, truth in zip(result.origins, result.forecasts, result.truth, strict=True):
        expected = model.forecast((x[:, t - 3 : t], u[:, t - 3 : t]), u[:, t:], horizon=10)
        torch.testing.assert_close(pred.float(), expected[0])
        assert torch.equal(truth.float(), x[0, t : t + 10])
    assert result.scores["mae"] == pytest.approx((result.forecasts - result.truth).abs().mean())


def test_backtest_passes_drivers_to_esn():
    u = np.random.default_rng(0).standard_normal(600)
    x = 10 + np.sin(np.arange(600) / 3) + u / 4
    esn = rd.ESN(reservoir_size=50, seed=0).fit(x[:500], drivers=u[:500])
    result = metrics.backtest(esn, x, drivers=u, start=500, horizon=20)
    expected = esn.forecast(20, history=x[80:580], history_drivers=u[80:580], drivers=u[580:])
    np.testing.assert_allclose(result.forecasts[-1, :, 0], expected)
    assert result.scores["mae"] < result.baseline_scores["mae"] / 10


class CumulativeDriverForecaster:
    """Forecasts `x[t] = x[t - 1] + u[t]` through the interface of `ESN`."""

    call_count = 0

    def forecast(self, horizon, history=None, history_drivers=None, drivers=None):
        self.call_count += 1
        assert torch.equal(history.diff(dim=1), history_drivers[:, 1:])
        return (history[:, -1:] + drivers[:, :horizon].cumsum(1)).numpy()


def test_backtest_calls_custom_forecaster_once_and_scores_seasonal_baseline():
    x, forecaster = np.arange(60.0) ** 2, CumulativeDriverForecaster()
    options = {"start": 30, "horizon": 5, "origins": 2, "season": 3}
    result = metrics.backtest(forecaster, x, drivers=np.diff(x, prepend=0), **options)
    assert (forecaster.call_count, result.scores["mae"], result.scores["r2"]) == (1, 0, 1)
    assert result.valid_steps.tolist() == [5, 5]
    assert result.baseline[..., 0].sqrt().tolist() == [[27, 28, 29, 27, 28], [52, 53, 54, 52, 53]]
    baseline_scores = result.baseline_scores
    assert baseline_scores["mase"] == pytest.approx(
        baseline_scores["mae"] / np.mean(x[3:30] - x[:27])
    )
    assert str(result).splitlines()[1].split() == ["mae", "0", f"{baseline_scores['mae']:.4g}"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": 95}, "at least 114 steps, got 100"),
        ({"warmup": 51}, "at most start=50"),
        ({"season": 50}, "start must be at least 51"),
        ({"horizon": 0}, "horizon"),
        ({"origins": 0}, "origins"),
        ({"drivers": None}, "expected 2 input"),
        ({"drivers": np.ones((99, 2))}, "drivers must have a row for each"),
        ({"series": np.ones((2, 100, 1))}, "series must be one run"),
        ({"series": np.r_[np.ones(99), np.nan]}, "finite.*step 99"),
    ],
)
def test_backtest_rejects_invalid_arguments(options, message):
    model, x, u = build_driven_model()
    with pytest.raises(ValueError, match=message):
        metrics.backtest(model, **{"series": x, "drivers": u, "start": 50, "horizon": 10} | options)
