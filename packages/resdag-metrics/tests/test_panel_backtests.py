"""`backtest_panel` against a loop of forecasts and the scores of single series."""

import numpy as np
import pandas as pd
import pytest

from resdag import ESN, metrics

DATES = pd.date_range("2020", periods=50, freq="MS")


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"unique_id": np.repeat(list("abc"), 50), "ds": np.tile(DATES, 3)})
    table["price"] = rng.uniform(1, 2, 150)
    table["y"] = np.repeat([1, 100, 1e6], 50) * (rng.normal(10, 0.3, 150) - table.price)
    return table.drop(index=[*range(50, 60), 110])


@pytest.fixture(scope="module")
def esn(table):
    return ESN(20, seed=0).fit(table[table.ds < DATES[40]])


def test_scores_match_a_loop_over_origins_and_series(esn, table):
    result = metrics.backtest_panel(esn, table, horizon=4, origins=2, season=3, quantiles=[0.8])
    frames = []
    for origin in DATES[[40, 46]]:
        keywords = {"history": table[table.ds < origin], "drivers": table}
        lower, upper = esn.forecast_interval(4, **keywords)
        quantile = esn.forecast_quantiles(4, [0.8], **keywords)[0.8]
        frames.append(
            esn.forecast(4, **keywords).assign(lower=lower.y, upper=upper.y, q=quantile.y)
        )
    rows = pd.concat(frames).merge(table, on=["unique_id", "ds"], suffixes=("", "_true"))
    for key, x in rows.groupby("unique_id"):
        series = table[table.unique_id == key].set_index("ds").y.reindex(DATES).to_numpy()
        naive_errors, errors = series[3:40] - series[:37], (x.y_true - x.q).to_numpy()
        pred, truth = x.y.to_numpy(), x.y_true.to_numpy()
        expected = {
            "mae": metrics.mae(pred, truth),
            "mase": metrics.mase(pred, truth, series[:40], season=3),
            "rmsse": metrics.rmse(pred, truth) / np.nanmean(naive_errors**2) ** 0.5,
            "smape": metrics.smape(pred, truth),
            "pinball": (errors * (0.8 - (errors < 0))).mean() / np.nanmean(abs(naive_errors)),
            "coverage": x.y_true.between(x.lower, x.upper).mean(),
        }
        assert result.series_scores.set_index("unique_id").loc[key].to_dict() == pytest.approx(
            expected
        )
        forecasts = result.forecasts[result.forecasts.unique_id == key]
        assert list(forecasts.ds) == list(x.ds)
        assert list(forecasts.naive) == list(series[[37, 38, 39, 37, 43, 44, 45, 43]])
    assert result.scores == pytest.approx(result.series_scores.iloc[:, 1:].mean().to_dict())
    assert f"{result.baseline_scores['rmsse']:.4g}" in str(result)


def test_short_and_missing_truth_is_skipped(esn, table):
    table = table.drop(index=[*range(40, 50), *range(92, 100), 146])
    result = metrics.backtest_panel(esn, table, horizon=5, start="2023-05-01")
    assert result.forecasts.groupby("unique_id").size().to_dict() == {"b": 2, "c": 26}
    assert np.isfinite(list(result.scores.values())).all()


def test_training_data_is_never_scored(esn, table):
    with pytest.raises(ValueError, match="ends at 2023-04-01 for series 'a'"):
        metrics.backtest_panel(esn, table, horizon=2, start=DATES[39])
    with pytest.raises(ValueError, match="both before and after"):
        metrics.backtest_panel(esn, table[table.ds < DATES[40]], horizon=2)
    unseen = table.assign(unique_id=table.unique_id.str.upper())
    with pytest.raises(ValueError, match="start is required.*'A'"):
        metrics.backtest_panel(esn, unseen, horizon=2)
    assert len(metrics.backtest_panel(esn, unseen, horizon=2, start=DATES[45]).series_scores) == 3
    with pytest.raises(TypeError, match="backtest_panel"):
        metrics.backtest(esn, table, start=40, horizon=2)
