"""Published results, reproduced with the catalogue. Each function returns the score of one seed."""

import argparse
import warnings
from functools import partial

import numpy as np
import torch

from resdag import ESNLayer, ESNTrainer, datasets, metrics, models
from resdag.layers import Standardize

FLOAT64_OPTIONS = {"dtype": torch.float64}


def fit_model(model, series, washout):
    ESNTrainer(model).fit(series[:, :washout], series[:, washout:-1], series[:, washout + 1 :])
    return model


def extract_windows(series, length, window_count):
    return (
        series[0]
        .unfold(0, length, (series.shape[1] - length) // (window_count - 1))[:window_count]
        .mT
    )


def compute_valid_lyapunov_times(forecast, truth, dt):
    options = {"units": "lyapunov", "dataset": "lorenz", "dt": dt, "per_member": True}
    return np.median(metrics.valid_prediction_time(forecast, truth, **options))


def measure_cycle_memory(seed, size=100):
    """The memory capacity of a linear cycle, which is near its size (Rodan and Tiňo 2011)."""
    linear_options = {"activation": "identity", "bias": False, "feedback_initializer": "pi_signs"}
    layer = ESNLayer(
        size, 1, spectral_radius=0.95, topology="cycle", **linear_options, **FLOAT64_OPTIONS
    )
    return metrics.memory_capacity(layer, seed=seed)


def measure_ngrc_valid_time(seed):
    """Lyapunov times forecast by an NG-RC from 400 samples of Lorenz (Gauthier et al. 2021)."""
    series = datasets.lorenz(6000, dt=0.025, seed=seed, **FLOAT64_OPTIONS)
    model = fit_model(models.ngrc(3, **FLOAT64_OPTIONS), series[:, :400], 1)
    test_windows = extract_windows(series[:, 400:], 602, 20)
    return compute_valid_lyapunov_times(
        model.forecast(test_windows[:, :2], horizon=600), test_windows[:, 2:], 0.025
    )


def measure_narma10_error(seed):
    """The NMSE of 400 units on NARMA-10 (Jaeger 2002)."""
    u, y = datasets.narma(8200, seed=seed, **FLOAT64_OPTIONS)
    nearly_linear_options = {"spectral_radius": 0.85, "feedback_scale": 0.05, "bias_scale": 0.05}
    model = models.ott_esn(
        400, 1, seed=seed, alpha=1e-12, **nearly_linear_options, **FLOAT64_OPTIONS
    )
    ESNTrainer(model).fit(u[:, :200], u[:, 200:5200], y[:, 200:5200])
    return float((model(u[:, 5200:]) - y[:, 5200:]).square().mean() / y[:, 5200:].var())


def measure_mackey_glass_error(seed):
    """The 84-step NRMSE of 1,000 units on Mackey-Glass 17, from 3,000 samples (Jaeger, Haas 2004)."""
    series = datasets.mackey_glass(12_000, seed=seed, **FLOAT64_OPTIONS)
    series = (series - 1).tanh()
    model = models.classic_esn(
        1000, 1, seed=seed, spectral_radius=0.95, bias_scale=0.2, alpha=1e-16, **FLOAT64_OPTIONS
    )
    test_windows = extract_windows(series[:, 3000:], 1084, 50)
    forecast = fit_model(model, series[:, :3000], 1000).forecast(test_windows[:, :1000], horizon=84)
    errors = forecast[:, -1].atanh() - test_windows[:, -1].atanh()
    return float(errors.square().mean().sqrt() / series.atanh().std())


def step_imperfect_lorenz(x):
    """Four Runge-Kutta steps over 0.1 time units, with rho 5% too large."""

    def compute_derivative(point):
        a, b, c = point.unbind(-1)
        return torch.stack([10 * (b - a), a * (1.05 * 28 - c) - b, a * b - 8 / 3 * c], -1)

    for _ in range(4):
        k1 = compute_derivative(x)
        k2 = compute_derivative(x + 0.0125 * k1)
        k3 = compute_derivative(x + 0.0125 * k2)
        x = x + 0.025 / 6 * (k1 + 2 * (k2 + k3) + compute_derivative(x + 0.025 * k3))
    return x


def measure_hybrid_valid_times(seed, size=100):
    """Lyapunov times of the hybrid, its reservoir and its model, on Lorenz (Pathak et al. 2018)."""
    series = datasets.lorenz(5000, dt=0.1, seed=seed, **FLOAT64_OPTIONS)
    scaler = Standardize.from_data(series[:, :1100])
    series, inverse_scaler = scaler(series), scaler.inverse()

    def step_physical_model(x):
        return scaler(step_imperfect_lorenz(inverse_scaler(x)))

    options = {"seed": seed, "spectral_radius": 0.4, "feedback_scale": 0.5, **FLOAT64_OPTIONS}
    test_windows, forecasts = extract_windows(series[:, 1100:], 250, 20), []
    for build_model in (partial(models.hybrid_esn, step_physical_model), models.ott_esn):
        model = fit_model(build_model(size, 3, **options), series[:, :1100], 100)
        forecasts.append(model.forecast(test_windows[:, :100], horizon=150))
    trajectory = [test_windows[:, 99]]
    for _ in range(150):
        trajectory.append(step_physical_model(trajectory[-1]))
    forecasts.append(torch.stack(trajectory[1:], 1))
    return [
        compute_valid_lyapunov_times(forecast, test_windows[:, 100:], 0.1) for forecast in forecasts
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=30)
    seeds = range(parser.parse_args().seeds)
    warnings.filterwarnings("ignore", ".*finite")  # a diverged forecast gets a low score
    np.set_printoptions(formatter={"float": "{:.3g}".format})
    for measure in (
        measure_cycle_memory,
        measure_ngrc_valid_time,
        measure_narma10_error,
        measure_mackey_glass_error,
        measure_hybrid_valid_times,
    ):
        scores = np.array([measure(seed) for seed in seeds]).reshape(len(seeds), -1)
        print(
            f"{measure.__doc__}\n  median {np.median(scores, 0)}, {scores.min(0)} to {scores.max(0)}"
        )
