"""Draws the figures of docs/plots.md into docs/figures/, or into the directory in the first argument."""

import sys
from pathlib import Path

import torch
from PIL import Image

import resdag as rd
from resdag import metrics, viz


def build_fitted_model(series, size, alpha, noise=0.0, **options):
    """Return a model that is fitted to predict the next sample from noisy samples."""
    width = series.shape[2]
    x = rd.reservoir_input(width)
    features = rd.Concatenate()(x, rd.ESNLayer(size, width, seed=0, **options)(x))
    model = rd.ESNModel(
        x, rd.RidgeReadoutLayer(size + width, width, name="next", alpha=alpha)(features)
    )
    noisy_series = series + noise * torch.randn_like(series)
    rd.ESNTrainer(model).fit(noisy_series[:, :200], noisy_series[:, 200:-1], series[:, 201:])
    return model


def main(output_directory):
    def save_figure(ax, name):
        ax.figure.savefig(path := output_directory / f"{name}.png", dpi=80)
        Image.open(path).quantize(128).save(path, optimize=True)

    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    output_directory.mkdir(parents=True, exist_ok=True)

    history, future = rd.datasets.lorenz(13_000, seed=0).split(8000, 1)
    model = build_fitted_model(history, 300, 1e-10, spectral_radius=0.3, feedback_scale=0.02)
    forecast = model.forecast(history[:, -200:], horizon=5000)
    prediction, truth = forecast[:, :1200], future[:, :1200]
    valid_steps = metrics.valid_prediction_time(prediction, truth)
    options = {"dt": 0.02, "lambda_max": 0.9056, "valid_steps": valid_steps}
    save_figure(viz.plot_forecast(prediction, truth, labels="xyz", **options), "forecast")
    save_figure(viz.plot_attractors(forecast, future, labels="xz"), "attractors")
    save_figure(
        viz.plot_reservoir(rd.ESNLayer(200, 3, seed=0, topology="erdos_renyi")), "reservoir"
    )
    model.plot_model(
        show_shapes=True,
        show_trainable=True,
        rankdir="LR",
        save_path=output_directory / "model.png",
    )

    history, future = rd.datasets.kuramoto_sivashinsky(21_000, seed=0).split(20_000, 1)
    model = build_fitted_model(
        history, 2000, 1e-6, noise=1e-3, spectral_radius=0.1, feedback_scale=0.1
    )
    prediction = model.forecast(history[:, -200:], horizon=1000)
    valid_steps = metrics.valid_prediction_time(prediction, future)
    save_figure(viz.plot_field(prediction, future, dt=0.25, valid_steps=valid_steps), "field")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "figures")
