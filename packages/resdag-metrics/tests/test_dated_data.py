import numpy as np
import pandas as pd
import pytest

from resdag import ESN, metrics

HOURS = np.arange(400)
COMPLETE = pd.Series(
    np.sin(HOURS * 2 * np.pi / 24) + np.random.default_rng(0).normal(0, 0.1, 400),
    pd.date_range("2020-01-01", periods=400, freq="h"),
)
WITH_GAPS = COMPLETE.drop(COMPLETE.index[[50, 51, 52, 360, 383]])
FIXED_SETTINGS = {"spectral_radius": 0.8, "leak_rate": 0.5, "feedback_scale": 0.5, "bias_scale": 1}


def test_scores_align_pandas_data_by_date_and_column():
    assert metrics.mae(COMPLETE + 1, WITH_GAPS[100:]) == pytest.approx(1)
    frame = pd.DataFrame({"a": COMPLETE, "b": 5 * COMPLETE})
    assert metrics.rmse(frame[["b", "a"]], frame) == 0
    with pytest.raises(ValueError, match="lacks 2020-01-02"):
        metrics.mae(COMPLETE[:24], COMPLETE[12:36])
    with pytest.raises(ValueError, match="starts at"):
        metrics.valid_prediction_time(COMPLETE[:24], COMPLETE[12:36])


def test_mase_season_counts_missing_dates():
    naive_mae = (WITH_GAPS - WITH_GAPS.shift(freq="24h")).abs().mean()
    assert metrics.mase([1.0], [0.0], WITH_GAPS, season=24) == pytest.approx(1 / naive_mae)


@pytest.mark.parametrize("start", [349, "2020-01-15 16:00"])
def test_backtest_with_missing_dates_matches_individual_forecasts(start):
    esn = ESN(40, alpha=1e-2, seed=0, **FIXED_SETTINGS).fit(WITH_GAPS[:349])
    result = metrics.backtest(esn, WITH_GAPS, start=start, horizon=24, origins=2, season=24)
    assert result.origins == [352, 376]
    forecasts = pd.concat(
        [esn.forecast(24, WITH_GAPS[: COMPLETE.index[t - 1]]) for t in (352, 376)]
    )
    naive = WITH_GAPS.shift(freq="24h").combine_first(WITH_GAPS.shift(freq="48h"))
    table = pd.DataFrame({"forecast": forecasts, "naive": naive, "truth": WITH_GAPS}).dropna()
    for scores, column in [(result.scores, "forecast"), (result.baseline_scores, "naive")]:
        assert scores["mae"] == pytest.approx((table[column] - table.truth).abs().mean())
    with pytest.raises(ValueError, match="finite.*step 50"):
        metrics.backtest(esn.model, WITH_GAPS, start=start, horizon=24)


@pytest.mark.parametrize("series", [WITH_GAPS, COMPLETE.to_numpy()], ids=["dated", "plain"])
def test_backtest_rejects_training_rows_also_after_loading(series, tmp_path):
    fitted = ESN(10, alpha=1e-2, seed=0, **FIXED_SETTINGS).fit(series[:300])
    fitted.save(tmp_path / "esn.resdag")
    for esn in (fitted, ESN.load(tmp_path / "esn.resdag")):
        for rows, start in [(slice(None), 299), (slice(250), 200), (slice(60, None), 200)]:
            with pytest.raises(ValueError, match="start must follow the training data"):
                metrics.backtest(esn, series[rows], start=start, horizon=7)
        assert metrics.backtest(esn, series[60:], start=240, horizon=7).scores["mae"] < 1
        assert metrics.backtest(esn, -series, start=200, horizon=7).scores["mae"] < 1
