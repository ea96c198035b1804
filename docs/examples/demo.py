"""Forecast the Lorenz system and the Mauna Loa CO2 record, or score a file of measurements."""

import argparse
from pathlib import Path

import numpy as np
import torch
from csv_series import read_series
from matplotlib.figure import Figure

from resdag import ESN, metrics, viz
from resdag.datasets import lorenz


def forecast_lorenz(ax):
    series = lorenz(12_000, seed=0, dtype=torch.float64)[0]
    esn = ESN(seed=0).fit(series[:10_000])
    forecast, truth = esn.forecast(2000), series[10_000:]
    print(f"Engine: {esn.model.explain()}")
    units = {"dt": 0.02, "lambda_max": metrics.CANONICAL_LAMBDA_MAX["lorenz"]}
    steps = metrics.valid_prediction_time(forecast, truth)
    print(f"Lorenz: valid for {metrics.steps_to_lyapunov(steps, **units):.1f} Lyapunov times")
    viz.plot_forecast(
        forecast, truth, valid_steps=steps, channels=[0], labels=["Lorenz x"], ax=ax, **units
    )


def forecast_co2(ax):
    from statsmodels.datasets import co2

    weekly = co2.load_pandas().data["co2"]  # with a trend, a season and 59 gaps
    past, truth = weekly[:"1998"], weekly["1999":]
    esn, weeks = ESN(seed=0).fit(past), len(truth)
    forecast, band = esn.forecast(weeks), esn.forecast_interval(weeks)
    naive = np.resize(past.iloc[-52:], weeks)
    print(
        f"CO2, {weeks} weeks ahead: mean absolute error {(forecast - truth).abs().mean():.2f} ppm, "
        f"against {(naive - truth).abs().mean():.2f} for repeating the last year"
    )
    esn.summary()
    viz.plot_forecast(
        forecast, truth, band=band, history=past.iloc[-weeks:], labels=["CO2 (ppm)"], ax=ax
    )
    ax.set_xlabel("weeks after 1998")


def score_series(ax, series, train, horizon, season):
    if len(series) < train + horizon:
        raise ValueError(
            f"expected at least {train + horizon} samples for --train {train} and --horizon "
            f"{horizon}, got {len(series)}"
        )
    esn, errors, naive = ESN(seed=0).fit(series[:train]), [], []
    origins = np.unique(np.linspace(train, len(series) - horizon, 10).astype(int))
    for origin in origins:
        past, truth = series[:origin], series[origin : origin + horizon]
        forecast = esn.forecast(horizon, history=past)
        errors.append(np.abs(forecast - truth))
        naive.append(np.abs(np.resize(past[-season:], truth.shape) - truth))
    if np.isnan(naive).all():
        raise ValueError(f"expected values to score after the first {train} samples, got only gaps")
    print(f"Mean absolute error over {horizon} steps from {len(origins)} origins,", end=" ")
    print(f"trained on {train} samples:")
    print(f"  ESN: {np.nanmean(errors):.3g}")
    print(f"  repeating the last {season} samples: {np.nanmean(naive):.3g}")
    band = esn.forecast_interval(horizon, history=past)
    viz.plot_forecast(forecast, truth, band=band, history=past[-horizon:], ax=ax)


def score_file(ax, options):
    if options.file.suffix.lower() == ".npy":
        series = np.load(options.file)
    else:
        series, description = read_series(
            options.file,
            options.column,
            options.time,
            options.date_format,
            options.decimal,
            options.encoding,
        )
        print(description)
    train = options.train or min(5000, len(series) * 4 // 5)
    horizon = options.horizon or max(1, min(50, (len(series) - train) // 2))
    score_series(ax, series, train, horizon, options.season)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="a .npy or CSV file")
    parser.add_argument("--column", help="the values (default: the only numeric column)")
    parser.add_argument("--time", nargs="*", help="the time column(s); give none for row order")
    parser.add_argument("--date-format", help="such as %%d/%%m/%%Y, if the dates are ambiguous")
    parser.add_argument("--decimal", choices=".,", help="the decimal mark, if it is ambiguous")
    parser.add_argument("--encoding", help="such as cp1252 or utf-16 (default: UTF-8)")
    parser.add_argument("--train", type=int, help="samples to fit (default: 80%%, at most 5000)")
    parser.add_argument("--horizon", type=int, help="(default: 50, or less for a short file)")
    parser.add_argument("--season", type=int, default=8, help="samples that the baseline repeats")
    parser.add_argument("--output", type=Path, default=Path("forecast.png"))
    options = parser.parse_args()
    figure = Figure(figsize=(9, 5), layout="constrained")
    if options.file:
        try:
            score_file(figure.subplots(), options)
        except UnicodeError as error:
            raise SystemExit(
                f"{options.file}: {error}; name its encoding with --encoding"
            ) from None
        except (OSError, EOFError, LookupError, TypeError, ValueError) as error:
            raise SystemExit(f"{options.file}: {error}") from None
    else:
        top, bottom = figure.subplots(2)
        forecast_lorenz(top)
        forecast_co2(bottom)
    figure.savefig(options.output, dpi=100)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
