"""Valid time of the default `ESN` on noisy or partly observed flows, next to the true equations.

    python noisy.py [--noise 0.01] [--first] [--systems NAME ...] [--seeds 0 1 ...]

`ESN` trains on 10,000 samples. The reference runs an extended Kalman filter on the true equations,
with the true noise variance and nearly the true first state. Both forecast from the same origins
after 300 samples of history. The score is the mean number of Lyapunov times until the normalised
error against the clean series reaches 0.3. `--noise` is a fraction of each standard deviation.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from chaos import REFERENCE_SYSTEMS, TRAINING_STEPS, integrate_system

from resdag import ESN
from resdag.metrics import valid_prediction_time

HISTORY_STEPS, HORIZON_LYAPUNOV_TIMES = 300, 20
SYSTEMS = REFERENCE_SYSTEMS | {
    "ShimizuMorioka": (lambda x, y, z: (y, x - 0.75 * y - x * z, x * x - 0.45 * z), 0.2),
    "Arneodo": (lambda x, y, z: (y, z, 5.5 * x - 3.5 * y - z - x**3), 0.07),
}
DEFAULT_SYSTEMS = ["Lorenz", "Rossler", "ShimizuMorioka", "Arneodo"]


def load_system(name, cache_directory):
    if not (path := cache_directory / f"{name}.npz").exists():
        series, exponent = integrate_system(*SYSTEMS[name])
        np.savez(path, series=series, exponent_per_step=exponent)
    with np.load(path) as data:
        return data["series"], float(data["exponent_per_step"])


def forecast_with_true_equations(name, first_states, histories, noise_std, horizon):
    vector_field, dt = SYSTEMS[name]

    def advance_states(states, h=dt / 4):
        u = states.T
        for _ in range(4):
            a = np.array(vector_field(*u))
            b = np.array(vector_field(*u + h / 2 * a))
            c = np.array(vector_field(*u + h / 2 * b))
            u = u + h / 6 * (a + 2 * b + 2 * c + np.array(vector_field(*u + h * c)))
        return u.T

    width, variance = histories.shape[2], noise_std.mean() ** 2
    states = first_states + noise_std.mean() * np.random.default_rng(1).normal(
        size=first_states.shape
    )
    covariances = np.tile(variance * np.eye(3), (len(states), 1, 1))
    for samples in histories.swapaxes(0, 1):
        columns = covariances[..., :width]
        gains = columns @ np.linalg.inv(columns[:, :width] + np.diag(noise_std**2))
        states = states + np.matvec(gains, samples - states[:, :width])
        moved = advance_states(states[:, None] + 1e-6 * np.eye(4, 3, -1))
        states, jacobians = moved[:, 0], (moved[:, 1:] - moved[:, :1]).mT / 1e-6
        covariances = jacobians @ (covariances - gains @ columns.mT) @ jacobians.mT
        covariances = (covariances + covariances.mT) / 2 + 1e-7 * variance * np.eye(3)
    forecasts = [states]
    for _ in range(horizon - 1):
        forecasts.append(advance_states(forecasts[-1]))
    return np.stack(forecasts, 1)[..., :width]


def measure_system(name, options, seed):
    """Return the valid times of `ESN` and of the true equations, and a description of the fit."""
    states, exponent = load_system(name, options.cache)
    series, horizon = (
        states[:, :1] if options.first else states,
        round(HORIZON_LYAPUNOV_TIMES / exponent),
    )
    noise_std = options.noise * series.std(0)
    observed = series + noise_std * np.random.default_rng(seed).normal(size=series.shape)
    first_origin = TRAINING_STEPS + HISTORY_STEPS
    origins = np.linspace(first_origin, len(series) - horizon, options.origins).astype(int)
    histories = np.stack([observed[origin - HISTORY_STEPS : origin] for origin in origins])
    truth = np.stack([series[origin : origin + horizon] for origin in origins])

    def compute_valid_time(forecasts):
        steps = valid_prediction_time(forecasts, truth, scale=series.std(0), per_member=True)
        return steps.mean() * exponent

    start = time.process_time()
    esn = ESN(seed=seed).fit(observed[:TRAINING_STEPS])
    description = f"{esn.settings['model']}, {time.process_time() - start:.1f} s of CPU"
    reference = np.nan
    if options.noise:
        first_states = states[origins - HISTORY_STEPS]
        reference = compute_valid_time(
            forecast_with_true_equations(name, first_states, histories, noise_std, horizon)
        )
        errors = esn.smooth_series(observed[-1000:]) - series[-1000:]
        description += (
            f", smoothing cuts the noise {np.mean((errors / noise_std) ** 2) ** -0.5:.1f}-fold"
        )
    return compute_valid_time(esn.forecast(horizon, history=histories)), reference, description


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=DEFAULT_SYSTEMS)
    parser.add_argument("--noise", type=float, default=0.01)
    parser.add_argument("--first", action="store_true", help="observe the first coordinate only")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--origins", type=int, default=40)
    parser.add_argument("--cache", type=Path, default=Path("build/chaos"))
    options, times = parser.parse_args(), []
    options.cache.mkdir(parents=True, exist_ok=True)
    print(f"{'':16} {'ESN':>5} {'true':>5}")
    for name in options.systems:
        for seed in options.seeds:
            *pair, description = measure_system(name, options, seed)
            times.append(pair)
            print(f"{name:16} {pair[0]:5.2f} {pair[1]:5.2f}   ({description})", flush=True)
    mean, reference = np.mean(times, 0)
    print(f"{'mean':16} {mean:5.2f} {reference:5.2f}   {mean / reference:.0%}")


if __name__ == "__main__":
    main()
