"""The demo reads generated CSV files correctly, or names the cause in one line."""

import sys

import demo
import numpy as np
import pandas as pd
import pytest
from csv_series import read_series

DAYS = pd.date_range("2023-12-20", periods=60)
MONTHS = pd.date_range("1961-01-01", periods=120, freq="MS")
VALUES = np.random.default_rng(0).integers(90_000, 130_000, 120) / 100


def format_rows(times=DAYS, date_format="%Y-%m-%d", separator=",", format_value=str):
    return [
        f"{t:{date_format}}{separator}{format_value(x)}"
        for t, x in zip(times, VALUES, strict=False)
    ]


def format_german(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


@pytest.fixture
def write_csv(tmp_path):
    def write(lines, encoding="utf-8", newline="\n"):
        (path := tmp_path / "data [1]*.csv").write_bytes(newline.join(lines).encode(encoding))
        return path

    return write


ROWS = format_rows()
READABLE = {
    "plain": ["day,sales", *ROWS],
    "no header": ROWS,
    "newest first": ["day,sales", *ROWS[::-1]],
    "shuffled": ["day,sales", *np.random.default_rng(0).permutation(ROWS)],
    "tabs": ["day\tsales", *format_rows(separator="\t")],
    "decimal comma": ["day;sales", *(x.replace(",", ";").replace(".", ",") for x in ROWS)],
    "decimal comma, no header": [x.replace(",", ";").replace(".", ",") for x in ROWS],
    "digit groups": ["day;sales", *format_rows(separator=";", format_value=format_german)],
    "quoted digit groups": ["day,sales", *format_rows(format_value='"{:,.2f}"'.format)],
    "title and empty rows": ["Sales in 2024", "", "day,sales", *ROWS[:9], "", " ", *ROWS[9:], ","],
    "values first": ["sales,day", *(",".join(x.split(",")[::-1]) for x in ROWS)],
    "remarks": ["day,sales,remark", *(f"{x},checked" for x in ROWS)],
    "row numbers": [",day,sales", *(f"{i},{x}" for i, x in enumerate(ROWS))],
    "numeric time": ["sales,t", *(f"{VALUES[i]},{i / 10}" for i in reversed(range(60)))],
    "values only": ["sales", *map(str, VALUES[:60])],
    "date and clock": [
        "day,clock,sales",
        *format_rows(pd.date_range("2024-01-31", periods=60, freq="h"), "%Y-%m-%d,%H:%M"),
    ],
    **{
        date_format: ["day,sales", *format_rows(date_format=date_format)]
        for date_format in ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y%m%d", "%d %b %Y", "%m/%d/%y")
    },
}


@pytest.mark.parametrize("name", READABLE)
def test_a_variant_gives_the_original_values(name, write_csv):
    np.testing.assert_array_equal(read_series(write_csv(READABLE[name]))[0], VALUES[:60])


def test_absent_dates_and_missing_values_are_gaps(write_csv):
    lines = ["day,sales", *ROWS[:5], *ROWS[7:-1], ROWS[-1].split(",")[0] + ",n/a"]
    values, description = read_series(write_csv(lines, "utf-8-sig", "\r\n"))
    np.testing.assert_array_equal(
        values, np.where(np.isin(range(60), [5, 6, 59]), np.nan, VALUES[:60])
    )
    assert description.startswith("Time: 'day', 2023-12-20")
    assert description.endswith("Values: 'sales', 60 steps, 3 missing.")


def test_options_resolve_ambiguous_files(write_csv):
    path = write_csv(
        ["día;a;b", *format_rows(MONTHS, "%d/%m/%Y", ";", "{};1,234".format)], "utf-16"
    )
    options = {"date_format": "%d/%m/%Y", "encoding": "utf-16"}
    np.testing.assert_array_equal(read_series(path, "A", **options)[0], VALUES)
    assert set(read_series(path, "b", decimal=",", **options)[0]) == {1.234}
    assert set(read_series(path, "b", decimal=".", **options)[0]) == {1234}


@pytest.mark.parametrize(
    ("lines", "options", "cause"),
    [
        ([], [], "expected rows of numbers"),
        (["day,sales", *ROWS, "Total,5"], [], "got 'Total' in row 62"),
        (["day,sales", *ROWS, "2024-02-18,#DIV/0!"], [], "got '#DIV/0!'"),
        (["day,sales", *ROWS, ROWS[3]], [], "duplicate dates"),
        (["day,a,b", *(f"{x},1" for x in ROWS)], [], r"\['a', 'b'\]; select one with --column"),
        (["day,sales", *ROWS], ["--column", "price"], "one column named 'price'"),
        (["day,sales", *(x.replace(".", ",") for x in ROWS)], [], "numbers but no name"),
        (["day,sales", *format_rows(MONTHS, "%d/%m/%Y")], [], "ambiguous: '01/02/1961'"),
        (["day,sales", *format_rows(MONTHS, "%b-%y")], [], "century is ambiguous"),
        (["day;sales", *format_rows(DAYS, "%F", ";", lambda _: "1.234")], [], "--decimal"),
        (["sales", "1", "", "2"], [], "row 3 is empty"),
        (["día,sales", *ROWS], [], "--encoding"),
        (["day,sales", *ROWS], ["--train", "60"], "expected at least 61 samples"),
    ],
)
def test_an_invalid_file_exits_with_one_line(lines, options, cause, write_csv, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["demo", str(write_csv(lines, "cp1252")), *options])
    with pytest.raises(SystemExit, match=cause) as exit_info:
        demo.main()
    assert "\n" not in str(exit_info.value)


def test_a_file_is_scored_and_plotted(write_csv, tmp_path, monkeypatch, capsys):
    path, figure = write_csv(["day,sales", *ROWS]), tmp_path / "forecast.png"
    monkeypatch.setattr(sys, "argv", ["demo", str(path), "--output", str(figure)])
    demo.main()
    assert "Values: 'sales'" in capsys.readouterr().out
    assert figure.read_bytes().startswith(b"\x89PNG")
