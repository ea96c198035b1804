import numpy as np
import pytest

from resdag import ESN, metrics

pd, pl, pa = map(pytest.importorskip, ["pandas", "polars", "pyarrow"])

DAYS = pd.date_range("2024-01-01", periods=120, tz="Europe/Paris")
TRUTH = pd.DataFrame({"day": DAYS, "a": np.arange(120.0), "b": 10 * np.arange(120.0)})


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_rows_are_joined_on_dates_and_columns_on_names(convert):
    pred = convert(TRUTH.assign(a=TRUTH.a + 2)[["b", "day", "a"]][::-1].reset_index(drop=True))
    assert metrics.mae(pred, convert(TRUTH[50:60])) == 1
    assert metrics.mase(pred, convert(TRUTH), history=pred) == 1
    assert metrics.valid_prediction_time(pred, convert(TRUTH)) == 120
    with pytest.raises(ValueError, match="must have the columns"):
        metrics.mae(pred, convert(TRUTH.rename(columns={"a": "c"})))
    with pytest.raises(ValueError, match="unsorted time labels"):
        metrics.mae(pred, TRUTH[["a", "b"]].to_numpy())


def test_integer_labels_are_joined_unless_they_are_unrelated_row_numbers():
    assert metrics.mae(TRUTH.a, TRUTH.a.sample(30, random_state=0)) == 0
    assert metrics.mae(TRUTH.a[100:], TRUTH.a[100:].reset_index(drop=True)) == 0
    with pytest.raises(ValueError, match="lacks 21"):
        metrics.mae(TRUTH.a[1:21], TRUTH.a[2:22])
    with pytest.raises(ValueError, match="starts at 1 and truth starts at 2"):
        metrics.valid_prediction_time(TRUTH.a[1:21], TRUTH.a[2:22])


def test_diverged_dated_forecast_has_infinite_error():
    truth = TRUTH.set_index("day").a
    assert metrics.valid_prediction_time(truth.where(truth < 7, np.inf), truth) == 7


def test_backtest_encodes_categories_and_sorts_rows():
    weather = np.random.default_rng(0).choice(["rain", "sun"], 120)
    table = pl.from_pandas(TRUTH.assign(weather=weather, y=10.0 * (weather == "sun")))
    settings = {"spectral_radius": 0.3, "leak_rate": 1, "feedback_scale": 0.5, "bias_scale": 1}
    esn = ESN(20, alpha=1e-6, seed=0, **settings).fit(
        table["day", "y"][:91], table["day", "weather"]
    )
    series = table["day", "y"].reverse()
    result = metrics.backtest(esn, series, start="2024-04-01", horizon=5, origins=2, drivers=table)
    assert result.origins == [91, 115]
    assert result.scores["mae"] < 0.01
