"""Calendars are compared with the dates that pandas generates."""

from datetime import timedelta

import numpy as np
import pytest

from resdag._data.clocks import Labels
from resdag._data.encoding import DriverEncoding
from resdag._data.frequencies import infer_calendar
from resdag._data.grids import locate_series
from resdag._data.layouts import Layout
from resdag._data.reader import Reader

pd = pytest.importorskip("pandas")


def create_dates(freq, count=200, start="2019-01-01", **options):
    return pd.date_range(start, periods=count, freq=freq, **options)


def drop_freq(index):
    return type(index)(index, freq=None) if index.dtype.kind in "mM" else index


def read_index(index, freq=None):
    reader, _ = Reader.from_training_data(pd.Series(0.0, index), None, freq=freq)
    return Reader.from_encoded_fields(reader.encode_fields())


def continue_index(reader, count):
    future = reader.read_future(reader.layout, 1, count, None)
    return future.convert_forecast(np.zeros((1, future.drivers.shape[1], 1))).index


DAYS, HOURS, MONTHS = create_dates("D", 800), create_dates("h", 2500), create_dates("MS")
WEEKS, BUSINESS_DAYS = create_dates("W-MON").isocalendar(), create_dates("B")
IS_OPEN = (HOURS.hour >= 9) & (HOURS.hour < np.array([18] * 5 + [13, 0])[HOURS.day_of_week])
ALIASES = "7min 3D B 2B 2W-WED SMS SME BMS BME QS-FEB BQE YE WOM-2TUE LWOM-FRI bh".split()
CALENDARS = {
    **{alias: create_dates(alias) for alias in ALIASES},
    "Monday to Saturday": DAYS[DAYS.day_of_week < 6],
    "Sunday to Thursday": DAYS[~DAYS.day_of_week.isin([4, 5])],
    "three weekdays": DAYS[DAYS.day_of_week.isin([0, 2, 4])],
    "nights": HOURS[(HOURS.hour >= 22) | (HOURS.hour < 5)],
    "short Saturdays": HOURS[IS_OPEN],
    "opening hours in local time": HOURS[IS_OPEN].tz_localize("America/New_York"),
    "30th": pd.Index([pd.Timestamp("2001-01-30") + pd.DateOffset(months=k) for k in range(200)]),
    "third business day": MONTHS - pd.Timedelta("1D") + pd.offsets.BDay(3),
    "first and third Tuesday": create_dates("WOM-1TUE").union(create_dates("WOM-3TUE")),
    "no summer months": MONTHS[~MONTHS.month.isin([7, 8])],
    "skipped midnight": DAYS.tz_localize("America/Santiago", nonexistent="shift_forward"),
    "local days": DAYS.tz_localize("dateutil/Europe/Paris"),
    "UTC days": DAYS.tz_localize("UTC").tz_convert("Europe/Berlin"),
    "repeated hour": create_dates("h", start="2021-10-27", tz="Europe/Berlin"),
    "fixed offset": create_dates("ME", tz="+05:30", unit="s"),
    "fiscal quarters": pd.period_range("1990", periods=200, freq="Q-MAR"),
    "yyyymm": MONTHS.year * 100 + MONTHS.month,
    "yyyymmdd": BUSINESS_DAYS.strftime("%Y%m%d").astype(int),
    "yyyyq": (MONTHS.year * 10 + MONTHS.quarter).unique(),
    "yyyyww": pd.Index((WEEKS.year * 100 + WEEKS.week).to_numpy(int)),
    "steps of 5": pd.Index(3 + 5 * np.arange(200)),
}


@pytest.mark.parametrize("name", CALENDARS)
def test_calendar_is_inferred_despite_missing_rows(name):
    index, rng = CALENDARS[name], np.random.default_rng(0)
    for end in rng.integers(len(index) // 2, len(index) * 3 // 4, 2):
        rows = np.delete(np.arange(end), rng.integers(1, end - 1, end // 20))
        reader = read_index(drop_freq(index[rows]))
        assert list(continue_index(reader, len(index) - end)) == list(index[end:])
        steps = reader.read_history("history", pd.Series(0.0, index[rows])).row_indices
        np.testing.assert_array_equal(steps, rows)


@pytest.mark.parametrize(
    ("name", "periods"),
    [
        ("Monday to Saturday", [6, 6 * 365.25 / 7]),
        ("bh", [8, 40, 40 * 365.25 / 7]),
        ("repeated hour", [24, 168, 8766]),
        ("SMS", [24]),
        ("yyyymm", [12]),
        ("YE", []),
        ("steps of 5", []),
    ],
)
def test_seasonal_periods(name, periods):
    calendar = read_index(CALENDARS[name]).layout.time_axis.calendar
    assert list(calendar.seasonal_periods) == pytest.approx(periods)


TRADING_DAY = pd.offsets.CustomBusinessDay(holidays=["2019-01-03", "2019-01-21"])


@pytest.mark.parametrize(
    ("freq", "expected"),
    [
        *((alias, create_dates(alias, 30)) for alias in ["D", "B", "3B", "BME", "bh", "W-MON"]),
        ("1mo", CALENDARS["30th"][:30]),
        (pd.DateOffset(months=1), CALENDARS["30th"][:30]),
        (timedelta(hours=24), create_dates("24h", 30, "2019-03-20", tz="Europe/Paris")),
        ("1d", create_dates("D", 30, "2019-03-20", tz="Europe/Paris")),
        (TRADING_DAY, create_dates(TRADING_DAY, 30)),
        (list(create_dates(TRADING_DAY, 30).date), create_dates(TRADING_DAY, 30)),
        (DAYS[np.arange(30).cumsum()], DAYS[np.arange(30).cumsum()]),
        (0.5, pd.Index(np.arange(30) / 2)),
    ],
)
def test_freq_continues_a_single_label(freq, expected):
    assert list(continue_index(read_index(drop_freq(expected[:1]), freq), 29)) == list(expected[1:])


def test_freq_of_the_index_is_used_and_kept():
    index = create_dates("B", 20, "2024-01-01")
    result = continue_index(read_index(index[:5]), 15)
    pd.testing.assert_index_equal(result, index[5:])
    assert result.freq == index.freq


@pytest.mark.parametrize(
    ("index", "freq", "message"),
    [
        (create_dates("B", 5, "2024-01-01"), None, "2024-01-06 or 2024-01-08.*freq"),
        (create_dates("WOM-4FRI", 4, "2023-10-01")[[0, 1, 3]], "1mo", "ambiguous.*freq"),
        (DAYS[DAYS.day_of_week < 5 + (DAYS < "2020-06")], None, "ambiguous.*freq"),
        (BUSINESS_DAYS.union(DAYS[[4]]), None, "2019-01-05 is not on the calendar.*freq"),
        (DAYS[:1], None, "at least 2 dates.*freq"),
        (DAYS[[0, 2, 7, 10, 21, 29]], None, "irregular dates.*freq"),
        (HOURS.strftime("%Y%m%d%H").astype(int), None, "resemble a date and a time.*freq"),
        (DAYS, "B", "2019-01-05 is not on the calendar of freq"),
        (create_dates("W-SAT"), "B", "not on the calendar of freq"),
        (DAYS[:20], DAYS[:25], "freq must list .* ends at 2019-01-25"),
        (DAYS, "fortnight", "freq must be a step"),
        (DAYS, "0d", "freq must be positive"),
        (DAYS, 7, "freq must be a step between dates"),
        (DAYS, "1s", "steps have no row.*Resample"),
    ],
)
def test_ambiguous_or_inconsistent_calendar_raises(index, freq, message):
    with pytest.raises(ValueError, match=message):
        continue_index(read_index(drop_freq(index), freq), 24)


def test_ambiguity_beyond_the_horizon_is_accepted():
    reader = read_index(drop_freq(create_dates("D", 4, "2024-01-01")))
    assert list(continue_index(reader, 1)) == [pd.Timestamp("2024-01-05")]


def test_sparse_timestamps_raise_before_a_grid_of_terabytes_is_allocated():
    bursts = np.random.default_rng(0).integers(0, 10**10, (60, 1)) + np.arange(20)
    times = DAYS[:60].to_numpy()[:, None] + bursts.astype("m8[us]")
    with pytest.raises(ValueError, match="Resample"):
        read_index(pd.DatetimeIndex(times.ravel()))


@pytest.mark.parametrize(
    "aliases", [["W-MON", "W-THU"], ["QS-JAN", "QS-FEB"], ["YE-DEC", "YE-JUN"], ["B", "B"]]
)
def test_series_of_one_table_keep_their_own_phases(aliases):
    indexes = [create_dates(alias, 22 + i).to_numpy() for i, alias in enumerate(aliases)]
    labels, starts = Labels(np.concatenate([x[:-2] for x in indexes])), np.array([0, 20])
    calendar = infer_calendar("table", labels, series_starts=starts)
    steps, phases = locate_series(str, calendar, labels, starts)
    future_steps = calendar.compute_future_steps(steps[[19, -1]], phases, 2)
    future = calendar.create_labels(future_steps, phases[:, None])
    np.testing.assert_array_equal(future.values, [x[-2:] for x in indexes])


@pytest.mark.parametrize(
    ("label", "dtype", "step", "expected"),
    [
        ("2020-01-31 00:00:00", "datetime64[us]", "BME", ["2020-02-28", "2020-03-31"]),
        ("2020-01-15 00:00:00", "datetime64[ns]", {"months": 1}, ["2020-02-15", "2020-03-15"]),
        (
            "2021-03-27 00:00:00+01:00",
            "datetime64[s, Europe/Paris]",
            "D",
            ["2021-03-28", "2021-03-29"],
        ),
        ("2020-01", "period[M]", 3, ["2020-04", "2020-07"]),
        ("0 days 00:00:01", "timedelta64[us]", "0 days 00:00:00.250000", ["1.25s", "1.5s"]),
        ("2020", "int64", 5, [2025, 2030]),
        ("0.5", "float64", 0.25, [0.75, 1.0]),
    ],
)
def test_time_axis_of_format_version_2_is_migrated(label, dtype, step, expected):
    layout = ["pandas", 1, "float64", "cpu", ["y"], [label, dtype, "when", step], None]
    reader = Reader(Layout.from_encoded_fields(layout), 1, DriverEncoding(None, []), "ds", 0)
    index = continue_index(reader, 2)
    assert index.equals(pd.Index(expected, dtype))
    assert (index.name, index.dtype) == ("when", dtype)
