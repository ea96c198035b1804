"""`ESN` on long tables: libraries, drivers, histories, files and Dask."""

import copy
import json
import os
import pickle
import random

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from resdag import ESN
from resdag.forecaster.panel import training
from resdag.storage import container

DATES = pd.date_range("2024-01-01", periods=64)
MUTATION_COUNT = int(os.environ.get("MUTATION_COUNT", "40"))


def create_table():
    rng = np.random.default_rng(0)
    table = pd.MultiIndex.from_product([list("abcdef"), DATES], names=["unique_id", "ds"])
    table = table.to_frame(index=False)
    table["size"] = np.repeat(10.0 ** np.arange(6), 64)
    table["region"] = np.repeat(["north", "south"], 192)
    table["promo"] = rng.random(len(table)) < 0.3
    table["event"] = rng.choice(["fair", None, None, None], len(table))
    table["visits"] = rng.normal(size=len(table))
    effects = 0.5 * table.promo + 0.3 * table.event.notna() + 0.2 * (table.ds.dt.day_of_week == 5)
    table["y"] = table["size"] * (1 + effects + rng.normal(0, 0.01, len(table)))
    return table


TABLE = create_table()
PAST = TABLE[TABLE.ds < DATES[56]].drop(index=[0, 1, 70, 71, 200])
FUTURE = TABLE[TABLE.ds >= DATES[56]]
DRIVERS = FUTURE[["unique_id", "ds", "promo", "event"]]


def fit_table(table, **arguments):
    return ESN(20, seed=0, **arguments).fit(table, past_cols=["visits"])


def create_plain_table(series, times=None):
    return pd.concat(
        pd.DataFrame(
            {"unique_id": key, "ds": np.arange(len(x)) if times is None else times, "y": x}
        )
        for key, x in enumerate(series)
    )


@pytest.fixture(scope="module")
def esn():
    return fit_table(PAST)


@pytest.fixture(scope="module")
def forecast(esn):
    return esn.forecast(8, drivers=DRIVERS)


def test_forecast_follows_the_drivers(forecast):
    expected = FUTURE[["unique_id", "ds", "y"]].reset_index(drop=True)
    pd.testing.assert_frame_equal(forecast, expected, rtol=0.05)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.sample(frac=1, random_state=0).iloc[:, ::-1],
        lambda x: x.set_index(["unique_id", "ds"]),
        lambda x: x.astype({"event": pd.CategoricalDtype(["unused", "fair"])}).convert_dtypes(),
        lambda x: x.assign(ds=x.ds.astype(str)),
        lambda x: pl.from_pandas(x).lazy(),
        pa.Table.from_pandas,
    ],
)
def test_form_of_the_table_changes_nothing(forecast, convert):
    result = fit_table(convert(PAST.reset_index(drop=True))).forecast(8, drivers=convert(DRIVERS))
    np.testing.assert_array_equal(np.asarray(result["y"]), forecast.y)


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame(
            {
                "k": pd.Categorical([3, 1]),
                "t": pd.period_range("2020", periods=2, freq="Q"),
                "v": np.float32(1),
            }
        ),
        pl.DataFrame(
            {"k": ["y", "x"], "t": DATES[:2].date.tolist(), "v": 1.0},
            {"k": pl.Enum(list("zyx")), "t": pl.Date, "v": pl.Float32},
        ),
        pl.DataFrame({"k": [7, 8], "t": [1, 2], "v": 1.0}).cast({"k": pl.UInt8, "t": pl.Int32}),
        pa.table(
            {
                "k": pa.array(["x", "y"], pa.large_string()),
                "t": DATES[:2].tz_localize("CET"),
                "v": [1.0, 2],
            }
        ),
        pa.table({"k": pa.array(["x", "y"]).dictionary_encode(), "t": [1, 2], "v": [1.0, 2]}),
    ],
)
def test_result_has_the_library_and_dtypes_of_the_table(table, tmp_path):
    ESN(20, seed=0).fit(table, id_col="k", time_col="t", target_col="v").save(tmp_path / "esn")
    result = ESN.load(tmp_path / "esn").forecast(2)
    assert (type(result), len(result)) == (type(table), 4)
    attribute = "dtypes" if isinstance(table, pd.DataFrame) else "schema"
    assert str(getattr(result, attribute)) == str(getattr(table, attribute))


def test_units_of_a_series_change_only_its_own_units(forecast):
    factors = {"a": 1e-9, "b": 1e12}
    table = PAST.assign(y=PAST.y * PAST.unique_id.map(factors).fillna(1))
    expected = forecast.y * forecast.unique_id.map(factors).fillna(1)
    np.testing.assert_allclose(fit_table(table).forecast(8, drivers=DRIVERS).y, expected, rtol=1e-5)


def test_quantiles_are_ordered_and_match_the_interval(esn, forecast):
    lower, upper = esn.forecast_interval(8, 0.8, drivers=DRIVERS)
    quantiles = esn.forecast_quantiles(8, drivers=DRIVERS)
    for actual, expected in zip(quantiles.values(), (lower, forecast, upper), strict=True):
        pd.testing.assert_frame_equal(actual, expected)
    assert ((lower.y < forecast.y) & (forecast.y < upper.y)).all()


def test_history_may_hold_unseen_series(esn, forecast):
    history, drivers = (x[x.unique_id == "c"].assign(unique_id="new") for x in (PAST, DRIVERS))
    result = esn.forecast(8, history=history, drivers=drivers)
    np.testing.assert_allclose(result.y, forecast.y[forecast.unique_id == "c"], rtol=1e-6)
    result = esn.forecast(8, history=history.assign(region="west"), drivers=drivers)
    np.testing.assert_allclose(result.y, forecast.y[forecast.unique_id == "c"], rtol=0.05)


def test_update_history_equals_the_longer_history(esn):
    new_rows = FUTURE[FUTURE.unique_id.isin(["b", "e"]) & FUTURE.ds.isin(DATES[57:60])]
    new_series = PAST[PAST.unique_id == "a"].assign(unique_id="aa")
    drivers = pd.concat([DRIVERS, DRIVERS[DRIVERS.unique_id == "a"].assign(unique_id="aa")])
    updated = copy.copy(esn).update_history(new_rows.drop(columns=["size", "region"]))
    expected = esn.forecast(4, history=pd.concat([PAST, new_rows, new_series]), drivers=drivers)
    pd.testing.assert_frame_equal(
        updated.update_history(new_series).forecast(4, drivers=drivers), expected
    )
    with pytest.raises(ValueError, match="'b' at 2024-02-27.*ends at 2024-02-29"):
        updated.update_history(new_rows)


def test_past_driver_that_leads_the_target_is_used():
    signals = np.random.default_rng(0).normal(size=(20, 82))
    table = create_plain_table(10 + signals[:, :-2]).assign(signal=signals[:, 2:].ravel())
    result = ESN(20, seed=0).fit(table, past_cols="signal").forecast(2)
    assert np.abs(result.y - 10 - signals[:, -2:].ravel()).mean() < 0.3  # 0.8 without it


def test_static_driver_informs_a_short_series():
    rng = np.random.default_rng(0)
    slopes = np.resize([0.5, -0.5], 100)
    table = create_plain_table(100 + (slopes[:, None] + rng.normal(size=(100, 20))).cumsum(1))
    esn = ESN(20, seed=0).fit(table.assign(kind=np.repeat(["up", "down"] * 50, 20)))
    history = create_plain_table([[100, 101, 100, 99, 100]] * 2).assign(
        kind=np.repeat(["up", "down"], 5)
    )
    up, down = esn.forecast(6, history=history).y.to_numpy()[[5, 11]]
    assert up - down > 2


def test_holidays_of_the_calendar_are_skipped():
    dates = pd.bdate_range("2024", periods=45).delete([10, 41])
    table = create_plain_table(
        [2.0 * np.busday_count("2024-01-01", dates[:39].to_numpy("M8[D]"))] * 3, dates[:39]
    )
    result = ESN(20, seed=0, freq=list(dates)).fit(table).forecast(3)[:3]
    assert list(result.ds) == list(dates[39:42])
    assert list(result.y) == pytest.approx([80, 84, 86])


@pytest.mark.parametrize(
    ("drivers", "message"),
    [
        (None, r"\['event', 'promo'\] for series 'a' at 2024-02-26.*past_cols"),
        (DRIVERS.drop(index=122), "a row for series 'b' at 2024-02-28"),
        (
            DRIVERS.assign(promo=DRIVERS.promo.astype(float).drop(index=122)),
            "'promo' for series 'b' at 2024-02-28",
        ),
        (pd.concat([DRIVERS, DRIVERS.loc[[122]]]), "duplicate rows for series 'b' at 2024-02-28"),
        (DRIVERS.assign(event="storm"), "category 'storm' for series 'a' at 2024-02-26"),
        (DRIVERS.drop(columns="promo"), "must have the column 'promo'"),
        (DRIVERS.assign(ds=1), "labelled with dates"),
    ],
)
def test_invalid_future_drivers_raise(esn, drivers, message):
    with pytest.raises(ValueError, match=message):
        esn.forecast(8, drivers=drivers)


@pytest.mark.parametrize(
    ("table", "keywords", "message"),
    [
        (pd.concat([PAST, PAST.loc[[130]]]), {}, "'c'.*duplicate.*2024-01-03"),
        (PAST.assign(y=PAST.y.mask(PAST.index == 130, np.inf)), {}, "series 'c' at 2024-01-03"),
        (PAST.assign(unique_id=PAST.unique_id.mask(PAST.index == 3)), {}, "'unique_id'.*row 1"),
        (PAST.assign(y=np.nan), {}, "only NaN"),
        (PAST[:0], {}, "empty"),
        (PAST, {"id_col": "store"}, "column 'store'"),
        (PAST, {"past_cols": ["rain"]}, "past_cols.*'rain'"),
        (PAST, {"drivers": DRIVERS}, "columns of its table"),
        (PAST.assign(note=PAST.index.astype(str)), {}, "'note'.*at most 100 categories"),
    ],
)
def test_invalid_table_raises_and_keeps_the_fit(esn, table, keywords, message):
    state = esn._state
    with pytest.raises(ValueError, match=message):
        esn.fit(table, **keywords)
    assert esn._state is state


def test_ignored_inputs_are_reported(esn):
    with pytest.warns(UserWarning, match="'size' changes for series 'a'"):
        esn.forecast(1, drivers=DRIVERS.assign(size=-1))
    with pytest.warns(UserWarning, match="NaN for 1 series.*'b'"):
        result = esn.forecast(1, PAST.assign(y=PAST.y.mask(PAST.unique_id == "b")), drivers=DRIVERS)
    assert list(result.y.isna()) == [False, True, False, False, False, False]
    with pytest.raises(ValueError, match="washout must be None"):
        fit_table(PAST, washout=3)
    with pytest.raises(MemoryError):
        esn.forecast(10**12, drivers=DRIVERS)


def test_saved_and_pickled_forecasters_give_the_same_intervals(esn, tmp_path, capsys):
    esn.save(tmp_path / "esn")
    expected = esn.forecast_interval(8, drivers=DRIVERS)[1]
    for loaded in (ESN.load(tmp_path / "esn"), pickle.loads(pickle.dumps(esn))):
        pd.testing.assert_frame_equal(loaded.forecast_interval(8, drivers=DRIVERS)[1], expected)
        loaded.summary()
        assert "fitted to 6 series" in capsys.readouterr().out


def list_positions(entry):
    items = list(entry.items() if isinstance(entry, dict) else enumerate(entry))
    nested = (
        x for _, value in items if isinstance(value, list | dict) for x in list_positions(value)
    )
    return [*((entry, key) for key, _ in items), *nested]


@pytest.mark.filterwarnings("ignore")
def test_mutated_file_raises_value_error_or_forecasts(tmp_path):
    table = create_plain_table(np.random.default_rng(0).random((3, 20))).assign(kind="x")
    ESN(20, seed=0, season=4).fit(table).save(path := tmp_path / "esn")
    original, tensors = container.read_container(path)
    tensors, rng = (
        {key: tensor.clone() for key, tensor in sorted(tensors.items())},
        random.Random(0),
    )
    for _ in range(MUTATION_COUNT):
        document, mutated = json.loads(json.dumps(original)), dict(tensors)
        if rng.random() < 0.4:
            x = tensors[key := rng.choice(list(tensors))]
            mutated[key] = rng.choice(
                [x.flatten()[1:], x[None], x.long(), x * 0 + 100, -x.float()]
            ).clone()
        else:
            parent, key = rng.choice(list_positions(document["metadata"]))
            parent[key] = rng.choice([None, -1, 0, 2**40, 0.5, "x", ["list"]])
        container.write_container(path, document, mutated)
        try:
            loaded = ESN.load(path)
        except ValueError:
            continue
        assert len(loaded.forecast_interval(2)[0]) == 6
        loaded.summary()


def test_dask_dataframe_gives_the_same_fit(monkeypatch, tmp_path):
    dataframe, distributed = map(pytest.importorskip, ("dask.dataframe", "distributed"))
    monkeypatch.setattr(training, "_MAX_ORIGIN_COUNT", 250)  # the samples must also be the same
    monkeypatch.setattr(training, "_MAX_SAMPLE_SERIES_COUNT", 4)
    table = PAST.sort_values("unique_id", ascending=False).reset_index(drop=True)
    local = fit_table(table)
    assert local.settings["correction_gain"] > 0
    expected = local.forecast_interval(8, drivers=DRIVERS)[1]
    parts = [table[table.unique_id.isin(list(ids))] for ids in ("fb", "", "e", "acd")]
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, processes=False, protocol="tcp://", **options
        ) as cluster,
        distributed.Client(cluster),
    ):
        by_series = dataframe.from_map(parts.__getitem__, range(4), meta=table[:0])
        by_date = dataframe.from_pandas(table.sort_values("ds", ignore_index=True), 2)
        for partitioned in (by_series, by_date):
            result = fit_table(partitioned).forecast_interval(8, drivers=DRIVERS)[1]
            pd.testing.assert_frame_equal(result, expected, check_dtype=False, rtol=1e-5)
