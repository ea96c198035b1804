"""`ESN` on pandas, polars and pyarrow tables."""

import copy
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from resdag import ESN
from resdag._data.reader import Reader
from resdag.storage import container

pd, pl, pa = map(pytest.importorskip, ["pandas", "polars", "pyarrow"])

CONVERTERS = {
    "pandas index": lambda frame: frame.set_index("day"),
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "lazy polars": lambda frame: pl.from_pandas(frame).lazy(),
    "pyarrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
}
DAYS = pd.date_range("2024-01-01", periods=130)
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "day": DAYS,
        "price": RNG.normal(size=130),
        "weather": RNG.choice(["rain", "snow", "sun"], 130),
        "promo": RNG.random(130) < 0.3,
    }
)
TABLE["sales"] = 50 - 3 * TABLE.price + 8 * (TABLE.weather == "sun") + 5 * TABLE.promo
TABLE["visits"] = np.sin(0.5 * np.arange(130)) + TABLE.price
TARGETS, DRIVERS = ["sales", "visits"], ["price", "weather", "promo"]
DATED = TABLE.set_index("day")
ENCODED = np.c_[TABLE.price, pd.get_dummies(TABLE.weather), TABLE.promo].astype(float)


def create_fixed_esn(**options):
    fixed = {"spectral_radius": 0.3, "leak_rate": 1, "feedback_scale": 0.5, "bias_scale": 1}
    return ESN(20, alpha=1e-6, seed=0, **fixed, **options)


def convert_to_frame(table):
    frame = table if isinstance(table, pd.DataFrame) else table.to_pandas()
    return frame.set_index("day") if "day" in frame else frame


@pytest.fixture(scope="module")
def fitted_esn():
    return create_fixed_esn().fit(DATED[TARGETS][:100], DATED[DRIVERS])


@pytest.fixture(scope="module")
def array_forecast():
    esn = create_fixed_esn().fit(TABLE[TARGETS].to_numpy()[:120], ENCODED[:120])
    return esn.forecast(10, drivers=ENCODED[120:])


@pytest.mark.parametrize("library", CONVERTERS)
@settings(max_examples=2, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(
    other_library=st.sampled_from(list(CONVERTERS)),
    columns=st.permutations(["day", *DRIVERS]),
    exponents=st.tuples(*[st.integers(-6, 6)] * 3),
    seed=st.integers(0, 1000),
)
def test_forecast_is_independent_of_library_order_units_and_saving(
    array_forecast, tmp_path_factory, library, other_library, columns, exponents, seed
):
    units = dict(zip([*TARGETS, "price"], 10.0 ** np.array(exponents), strict=True))
    table = TABLE.assign(**{name: TABLE[name] * unit for name, unit in units.items()})
    table = table.sample(frac=1, random_state=seed)
    past = table[table.day < DAYS[120]]
    convert, convert_other = CONVERTERS[library], CONVERTERS[other_library]
    esn = create_fixed_esn().fit(
        convert(past[["day", *TARGETS]]), convert(table[["day", *DRIVERS]])
    )
    esn.save(path := tmp_path_factory.mktemp("tables") / "esn")
    drivers, history = (
        convert_other(table[columns]),
        convert_other(past[["visits", "day", "sales"]]),
    )
    for name, forecast in [
        (library, esn.forecast(10, drivers=drivers)),
        (library, ESN.load(path).forecast(10, drivers=drivers)),
        (other_library, esn.forecast(10, history, drivers=drivers)),
    ]:
        assert type(forecast) is type(CONVERTERS[name.removeprefix("lazy ")](TABLE))
        frame = convert_to_frame(forecast)
        assert list(frame.index) == list(DAYS[120:])
        np.testing.assert_allclose(frame / pd.Series(units)[TARGETS], array_forecast, atol=1e-5)
    np.testing.assert_allclose(array_forecast[:, 0], TABLE.sales[120:], atol=0.05)


DATES, VALUES = list(DAYS[:4].date), [1, None, 3, 4]
DECIMALS = [None if x is None else Decimal(x) for x in VALUES]
STRINGS, TEXT_DATES = ["b", None, "a", "b"], [str(x) for x in DATES]


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"t": DATES, "y": DECIMALS}),
        pd.DataFrame({"t": DAYS[:4].to_period(), "y": pd.array(VALUES, "Int64")}),
        pd.DataFrame({"t": pd.Categorical(DAYS[:4]), "y": pd.array(VALUES, "float32[pyarrow]")}),
        pd.Series([1, pd.NA, 3, 4], TEXT_DATES)[::-1],
        pd.Series(
            [1, 3, 4],
            [
                "2024-01-01T08:00:00.5+02:00",
                "2024-01-03T08:00:00.5+02:00",
                "2024-01-04T08:00:00.5+02:00",
            ],
        ),
        pl.DataFrame({"y": DECIMALS, "t": DATES}),
        pl.DataFrame({"t": TEXT_DATES, "y": VALUES}).drop_nulls(),
        pl.DataFrame({"ds": [40, 30, 10], "y": [4, 3, 1]}),
        pl.Series(VALUES),
        pa.table({"t": pa.array(TEXT_DATES).dictionary_encode(), "y": DECIMALS}),
        pa.record_batch({"t": pa.array(DATES, pa.date64()), "y": VALUES}),
        pa.chunked_array([VALUES[:2], VALUES[2:]]),
    ],
    ids=lambda table: type(table).__module__.split(".")[0],
)
def test_column_types_give_the_same_values(table):
    _, [(series, _)] = Reader.from_training_data(table, None)
    np.testing.assert_array_equal(series.values.ravel(), [1, np.nan, 3, 4])


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"t": DATES, "y": 1.0}),
        pd.DataFrame({"t": DAYS[:4].to_period(), "y": np.float32(1)}),
        pl.DataFrame({"t": DATES, "y": 1.0}),
        pl.DataFrame({"ds": pl.Series(range(4), dtype=pl.Int16), "y": 1.0}),
        pa.table({"t": pa.array(DAYS[:4], pa.timestamp("ms", "Asia/Tokyo")), "y": [1.0] * 4}),
    ],
    ids=lambda table: type(table).__module__.split(".")[0],
)
def test_result_has_the_dtypes_of_the_series(table):
    reader, _ = Reader.from_training_data(table[:2], None)
    result = reader.read_future(reader.layout, 1, 2, None).convert_forecast(np.ones((1, 2, 1)))
    expected = table[2:].reset_index(drop=True) if isinstance(table, pd.DataFrame) else table[2:]
    assert result.equals(expected)


@pytest.mark.parametrize(
    "drivers",
    [
        pd.Series(STRINGS, dtype=object),
        pd.Series(pd.Categorical(STRINGS, ["unused", "b", "a"])),
        pd.Series(pd.Categorical([7, None, 3, 7])),
        pl.Series(STRINGS, dtype=pl.Categorical),
        pl.Series(STRINGS, dtype=pl.Enum(["b", "unused", "a"])),
        pa.chunked_array([pa.array(x).dictionary_encode() for x in (STRINGS[:2], STRINGS[2:])]),
        pa.array(STRINGS, pa.string_view()),
        STRINGS,
    ],
    ids=lambda drivers: type(drivers).__module__.split(".")[0],
)
def test_categories_are_one_hot_encoded(drivers):
    _, [(_, values)] = Reader.from_training_data(np.ones(4), drivers)
    np.testing.assert_array_equal(values[0], [[0, 1], [np.nan] * 2, [1, 0], [0, 1]])


@pytest.mark.parametrize(
    ("drivers", "error", "message"),
    [
        (DATED.assign(weather="fog"), ValueError, r"'weather' has the category 'fog'.*\['rain', "),
        (DATED.assign(weather=None), ValueError, "no missing values"),
        (DATED.assign(price="low"), TypeError, "numeric.*column 'price'"),
        (DATED.drop(columns="promo"), ValueError, "must have the columns"),
        (DATED.drop(DAYS[102]), ValueError, "a row for the date 2024-04-12"),
        (DATED[:5], ValueError, "a row for the date 2024-04-10"),
        (pd.concat([DATED, DATED[101:102]]), ValueError, "duplicate dates, such as 2024-04-11"),
        (DATED.tz_localize("UTC"), ValueError, "labelled with dates, got dates with a time zone"),
        (TABLE[DRIVERS], ValueError, "must have 5 rows"),
        (ENCODED[100:], ValueError, "must have 5 rows"),
    ],
)
def test_invalid_future_drivers_raise(fitted_esn, drivers, error, message):
    with pytest.raises(error, match=message):
        fitted_esn.forecast(5, drivers=drivers)


@pytest.mark.parametrize(
    ("series", "drivers", "options", "message"),
    [
        (DATED.sales, DATED.price.astype(str), {}, "numbers as text"),
        (DATED.sales, DATED.assign(id=DAYS.strftime("x%j"))[["id"]], {}, "at most 65 categories"),
        (TABLE.sales[5:], TABLE.price[:-5], {}, "a row for the label 125"),
        (TABLE.sales.to_numpy(), DATED.price[::-1], {}, "unsorted time labels"),
        (TABLE.assign(end=DAYS), None, {}, r"one time column, got \['day', 'end'\].*time_col"),
        (TABLE, None, {"time_col": "date"}, "time_col must be a column"),
    ],
)
def test_ambiguous_training_data_raise(series, drivers, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        create_fixed_esn().fit(series, drivers, **options)


def test_integer_labels_are_joined_and_other_rows_match_by_position():
    table = TABLE.assign(step=100 + 5 * np.arange(130), y=2 * TABLE.price).set_index("step")
    esn = create_fixed_esn().fit(table.y[20:120], table.price[::-1])
    unlabelled = table.price[120:].reset_index(drop=True)
    for drivers in (table.price, unlabelled, pl.from_pandas(unlabelled)):
        pd.testing.assert_series_equal(esn.forecast(10, drivers=drivers), table.y[120:], atol=0.01)
    with pytest.raises(ValueError, match="a row for the label 745"):
        esn.forecast(10, drivers=table.price[119:129])


def test_row_numbers_are_not_joined_to_a_time_column():
    table = pd.DataFrame({"t": np.arange(1, 11), "x": np.arange(10.0)})[::-1]
    _, [(series, drivers)] = Reader.from_training_data(table, table[["x"]], time_col="t")
    np.testing.assert_array_equal(drivers, series.values)
    np.testing.assert_array_equal(drivers.ravel(), np.arange(10))


def test_holidays_of_future_drivers_or_freq_are_skipped(tmp_path):
    day = pd.offsets.CustomBusinessDay(holidays=["2024-02-19", "2024-06-19", "2024-06-25"])
    dates = pd.DatetimeIndex(pd.date_range("2024-01-01", periods=130, freq=day), freq=None)
    price = pd.Series(TABLE.price.to_numpy(), dates)
    for freq in (None, day):
        create_fixed_esn(freq=freq).fit(2 * price[:"2024-06-18"], price).save(tmp_path / "esn")
        esn, expected = ESN.load(tmp_path / "esn"), 2 * price["2024-06-20":][:6]
        drivers = price if freq is None else expected.to_numpy() / 2
        pd.testing.assert_series_equal(esn.forecast(6, drivers=drivers), expected, atol=0.05)
        with pytest.raises(ValueError, match="a row for the date"):
            esn.forecast(2, drivers=price.drop(price["2024-06-20":"2024-06-28"].index))
    assert list(esn.fit(price[:"2024-06-18"]).forecast(6).index) == list(expected.index)


def test_update_history_equals_a_forecast_from_the_longer_history(fitted_esn, tmp_path):
    history = DATED[TARGETS][:120].drop(DAYS[[100, 110]])
    history.loc[DAYS[115] :, "visits"] = np.nan
    esn = copy.deepcopy(fitted_esn)
    esn.update_history(history[100:113][::-1], DATED).save(tmp_path / "esn")
    esn = ESN.load(tmp_path / "esn").update_history(history[113:].to_numpy(), ENCODED[115:120])
    expected = fitted_esn.forecast(10, history, drivers=DATED)
    pd.testing.assert_frame_equal(esn.forecast(10, drivers=DATED), expected, atol=1e-6)
    for new_rows, message in [
        (DATED[TARGETS][119:], "must start after the history, which ends at 2024-04-29"),
        (DATED[TARGETS][120:].shift(freq="1h"), "irregular dates"),
        (DATED[["sales"]][120:], "must have the columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            esn.update_history(new_rows, DATED)
    pd.testing.assert_frame_equal(esn.forecast(10, drivers=DATED), expected, atol=1e-6)


def test_new_rows_with_default_row_numbers_are_appended_unless_they_repeat_the_history():
    reader, _ = Reader.from_training_data(TABLE.sales[:100], None)
    for new_rows in (TABLE.sales[100:105], TABLE.sales[100:105].reset_index(drop=True)):
        np.testing.assert_array_equal(
            reader.read_new_rows("rows", new_rows).labels.values, range(100, 105)
        )
    with pytest.raises(ValueError, match="must start after the history"):
        reader.read_new_rows("rows", TABLE.sales[:105])


def test_quantiles_are_the_bounds_of_intervals(fitted_esn):
    quantiles = fitted_esn.forecast_quantiles(5, np.array([0.9, 0.1]), drivers=DATED)
    lower, upper = fitted_esn.forecast_interval(5, 0.8, drivers=DATED)
    assert list(quantiles) == [0.9, 0.1]
    pd.testing.assert_frame_equal(quantiles[0.1], lower)
    pd.testing.assert_frame_equal(quantiles[0.9], upper)
    for invalid in [(10, 90), (), 0.5]:
        with pytest.raises(ValueError, match="quantiles must be"):
            fitted_esn.forecast_quantiles(5, invalid, drivers=DATED)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("cycle", 0),
        ("time_zone", "../zone"),
        ("last_step", "1"),
        ("is_index", [1]),
        ("width", 3),
        ("time_col", ["list"]),
    ],
)
def test_damaged_reader_fields_raise(fitted_esn, tmp_path, field, value):
    def replace_field(entry):
        if isinstance(entry, list) and len(entry) == 2 and entry[0] == field:
            return [field, value]
        return list(map(replace_field, entry)) if isinstance(entry, list) else entry

    fitted_esn.save(path := tmp_path / "esn")
    document, tensors = container.read_container(path)
    document["metadata"] = replace_field(document["metadata"])
    container.write_container(path, document, {key: x.clone() for key, x in tensors.items()})
    with pytest.raises(ValueError, match="Cannot load"):
        ESN.load(path)


def test_outliers_are_reported_by_supplied_row_and_label(tmp_path):
    series = pd.Series(np.sin(np.arange(130)) + 0.1 * TABLE.price.to_numpy(), DAYS, name="level")
    series[DAYS[60]] = -9999
    create_fixed_esn().fit(series.drop(DAYS[5])[::-1]).save(tmp_path / "esn")
    assert ESN.load(tmp_path / "esn").outliers == [(0, 69, "level", "2024-03-01", -9999)]
