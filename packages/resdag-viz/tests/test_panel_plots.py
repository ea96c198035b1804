import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure

from resdag.viz import plot_panel

DATES = pd.date_range("2024", periods=20)
TABLE = pd.DataFrame({"unique_id": ["a", "$b^$"] * 20, "ds": DATES.repeat(2), "y": np.arange(40.0)})


@pytest.mark.parametrize("convert", [lambda x: x.sample(frac=1, random_state=0), pl.from_pandas])
def test_each_selected_series_is_drawn_on_its_dates(convert):
    pred, lower, upper = (convert(TABLE[-6:].assign(y=TABLE.y + shift)) for shift in (0.5, -1, 2))
    figure = Figure()
    options = {"band": (lower, upper), "history_length": 2, "ax": figure.subplots()}
    first, second = plot_panel(pred, convert(TABLE), ids=["a", "$b^$"], **options).child_axes
    figure.draw_without_rendering()  # the title is not valid mathtext
    assert second.get_title("left") == "$b^$"
    truth, forecast = first.lines
    assert list(truth.get_ydata()) == [30, 32, 34, 36, 38]
    assert list(forecast.get_ydata()) == [34.5, 36.5, 38.5]
    assert list(forecast.get_xdata()) == list(DATES[-3:])
    heights = first.collections[0].get_paths()[0].vertices[:, 1]
    assert (heights.min(), heights.max()) == (33, 40)


def test_unknown_series_raises():
    with pytest.raises(ValueError, match="pred must have the series 'c'"):
        plot_panel(TABLE, TABLE, ids=["c"])
