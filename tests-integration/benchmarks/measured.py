"""`ESN(reservoir_size=500)` on seven measured series: python measured.py DATA [--seeds N].

The first 80% is the training set. "error" is the mean absolute error over 10 evenly spaced later
origins, relative to the seasonal naive forecast, which alone receives the season length. "cover" is
the coverage of the 90% prediction interval. "reach" is the distance by which a forecast of 10
horizons exceeds the range of the series, as a fraction of that range.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from resdag import ESN

SERIES = {  # file, column, rows, season, horizon
    "airline": ("airline-passengers.csv", "Passengers", slice(None), 12, 12),
    "sunspots": ("monthly-sunspots.csv", "Sunspots", slice(None), 132, 36),
    "Melbourne": ("daily-min-temperatures.csv", "Temp", slice(None), 365, 30),
    "CO2": ("co2.csv", "co2", slice(None), 52, 52),
    "bike": ("bike-hour.csv", "cnt", slice(-5000, None), 168, 48),
    "ETTh1": ("ETTh1.csv", "OT", slice(5000), 24, 48),
    "laser": ("santafe_laser.npy", None, slice(5000), 8, 50),
}


def measure_scores(series, season_length, horizon, seed):
    """Return the relative error, whether the interval covers each value, and the range excess."""
    training_steps = int(0.8 * len(series))
    esn = ESN(reservoir_size=500, seed=seed).fit(series[:training_steps])
    errors, naive_errors, is_covered, range_excess = [], [], [], 0.0
    low, high = np.nanmin(series), np.nanmax(series)
    for origin in np.linspace(training_steps, len(series) - horizon, 10).astype(int):
        history, truth = series[:origin], series[origin : origin + horizon]
        forecast = esn.forecast(10 * horizon, history)
        lower, upper = esn.forecast_interval(horizon, 0.9, history)
        errors.append(np.abs(forecast[:horizon] - truth))
        naive_errors.append(np.abs(np.resize(history[-season_length:], horizon) - truth))
        is_covered.extend((lower <= truth) & (truth <= upper))
        range_excess = np.max([range_excess, low - forecast.min(), forecast.max() - high])
    return np.mean(errors) / np.mean(naive_errors), is_covered, range_excess / (high - low)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the files that SERIES names")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    for seed in range(options.seeds):
        ratios, pooled_coverage = [], []
        for name, (file_name, column, rows, season_length, horizon) in SERIES.items():
            path = options.data / file_name
            series = np.ravel(pd.read_csv(path)[column] if column else np.load(path)).astype(float)
            ratio, is_covered, range_excess = measure_scores(
                series[rows], season_length, horizon, seed
            )
            ratios.append(ratio)
            pooled_coverage += is_covered
            print(
                f"{name:10} error {ratio:.2f}  cover {np.mean(is_covered):.0%}  reach {range_excess:.2f}"
            )
        mean = np.exp(np.log(ratios).mean())
        print(
            f"seed {seed}: geometric mean {mean:.3f}, cover {np.mean(pooled_coverage):.1%}\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
