"""Time the reading of a series, which includes the inference and the check of its calendar."""

import timeit
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from resdag._data.reader import Reader


def create_inputs(row_count):
    """Return the series and the drivers of each case."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=row_count)
    times = pd.date_range("2020", periods=6 * row_count, freq="min" if row_count > 1000 else "h")
    opening_hours = times[(times.day_of_week < 5) & (times.hour >= 9) & (times.hour < 16)]
    columns = {"time": times[:row_count].to_numpy(), "value": values}
    series = pd.Series(values, columns["time"])
    with_gaps = series[rng.random(row_count) > 0.05]
    categories = pd.Series(rng.choice(["rain", "snow", "sun"], row_count), series.index)
    return {
        "NumPy": (values, None),
        "pandas": (series, None),
        "polars": (pl.DataFrame(columns), None),
        "pyarrow": (pa.table(columns), None),
        "shuffled rows": (series.sample(frac=1, random_state=0), None),
        "ISO strings": (pl.DataFrame(columns).cast({"time": pl.String}), None),
        "opening hours": (pd.Series(values, opening_hours[:row_count]), None),
        "5% gaps, time zone": (with_gaps.tz_localize("UTC").tz_convert("Europe/Berlin"), None),
        "5% gaps, string driver": (with_gaps, categories),
    }


if __name__ == "__main__":
    for row_count in (100, 100_000, 1_000_000):
        for name, arguments in create_inputs(row_count).items():
            read_data = partial(Reader.from_training_data, *arguments)
            seconds = min(timeit.repeat(read_data, number=1, repeat=3))
            print(f"{row_count:>9,} rows  {name:24} {1000 * seconds:8.1f} ms")
