import numpy as np
import pytest

from resdag import ESN

pd = pytest.importorskip("pandas")


def create_fixed_esn():
    settings = {"spectral_radius": 0.3, "leak_rate": 1, "feedback_scale": 0.5, "bias_scale": 1}
    return ESN(20, alpha=1e-8, seed=0, **settings)


def generate_sinusoid(index):
    return pd.Series(np.sin(0.5 * np.arange(len(index))), index, name="level")


INDEXES = {
    **{
        f: pd.date_range("2001-01-01", periods=126, freq=f)
        for f in "15min D B W MS ME QS YE".split()
    },
    "mid-month": pd.date_range("2001-01-15", periods=126, freq=pd.DateOffset(months=1)),
    "daylight saving, hourly": pd.date_range(
        "2021-03-26", periods=126, freq="h", tz="Europe/Paris"
    ),
    "daylight saving, daily": pd.date_range("2021-01-01", periods=126, tz="Europe/Paris"),
    "periods": pd.period_range("2001-01", periods=126, freq="M"),
    "durations": pd.timedelta_range("0s", periods=126, freq="250ms"),
    "years": pd.RangeIndex(1900, 2026),
    "seconds": pd.Index(np.arange(126) * 0.25),
}


@pytest.mark.parametrize("name", INDEXES)
def test_forecast_extends_index_with_missing_rows(name, tmp_path):
    series = generate_sinusoid(INDEXES[name].rename("when"))
    esn = create_fixed_esn().fit(series.iloc[np.delete(np.arange(120), [40, 41, 117])])
    esn.save(tmp_path / "model")
    for forecast in (esn.forecast(6), ESN.load(tmp_path / "model").forecast(6)):
        pd.testing.assert_series_equal(forecast, series.iloc[120:], atol=1e-2, check_freq=False)


def test_columns_are_preserved_and_matched_by_name():
    dates = pd.date_range("2020-01-01", "2020-12-31")
    frame = pd.DataFrame(
        {"b": generate_sinusoid(dates), "a": pd.array(np.arange(366) % 3, "Int64")}
    )
    frame.iloc[200, 1] = pd.NA
    esn = create_fixed_esn().fit(frame)
    lower, _ = esn.forecast_interval(3)
    assert list(lower.columns) == ["b", "a"]
    assert lower.index[0] == pd.Timestamp("2021-01-01")
    pd.testing.assert_frame_equal(esn.forecast(3, frame[["a", "b"]]), esn.forecast(3))
    with pytest.raises(ValueError, match="must have the columns"):
        esn.forecast(3, frame.rename(columns={"a": "c"}))
    with pytest.raises(ValueError, match="irregular"):
        esn.forecast(3, frame.iloc[::7])


def test_dated_drivers_are_joined_on_dates():
    dates = pd.date_range("2020-01-01", periods=210)
    drivers = pd.DataFrame(np.random.default_rng(0).normal(size=(210, 2)), dates, ["u", "v"])
    series = drivers.u - 2 * drivers.v
    esn = create_fixed_esn().fit(series.iloc[:200].drop(dates[50]), drivers)
    forecast = esn.forecast(10, drivers=drivers[["v", "u"]])
    np.testing.assert_allclose(forecast, series.iloc[200:], atol=1e-4)
    with pytest.raises(ValueError, match="a row for the date 2020-07-19"):
        esn.forecast(10, drivers=drivers.iloc[:200])


DAYS = pd.date_range("2020-01-01", periods=60)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (pd.Index(np.arange(60)[::-1]), "unsorted index labels"),
        (DAYS.insert(4, DAYS[4]), "duplicate dates, such as 2020-01-05"),
        (DAYS.insert(4, pd.Timestamp("2020-01-04 07:13")), "irregular dates: 2020-01-04 07:13"),
        (DAYS.insert(60, pd.Timestamp("2200-01-01")), "irregular dates: .* 2200"),
        (DAYS[0] + pd.to_timedelta(np.arange(1, 61).cumsum(), "D"), "irregular dates"),
        (DAYS.insert(4, pd.NaT), "missing dates"),
        (DAYS.strftime("%d/%m/%Y"), "pd.to_datetime"),
    ],
)
def test_invalid_index_error_identifies_the_cause(index, message):
    with pytest.raises((ValueError, TypeError), match=message):
        create_fixed_esn().fit(generate_sinusoid(index))


def test_non_numeric_column_error_names_the_column():
    with pytest.raises(TypeError, match="column 'city'"):
        create_fixed_esn().fit(generate_sinusoid(DAYS).to_frame().assign(city="Lyon"))
