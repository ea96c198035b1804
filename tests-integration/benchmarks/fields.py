"""Kuramoto-Sivashinsky with `parallel_esn`: its climate, its valid time, and its speed.

python fields.py climate|horizon|speed     (speed needs openreservoircomputing)
"""

import argparse
import time
import warnings

import numpy as np
import torch

from resdag import ESNTrainer
from resdag.datasets import kuramoto_sivashinsky
from resdag.metrics import valid_prediction_time
from resdag.models import parallel_esn

FLOAT64 = torch.float64
DT, WASHOUT_STEPS = 0.25, 100
LAMBDA_MAX = 0.092  # at L=100, from two nearby trajectories over 20,000 time units


def build_fitted_model(x, size, noise, seed=0, **options):
    options |= {"share_weights": True}
    model = parallel_esn(size, x.shape[2], patch=8, halo=8, seed=seed, dtype=FLOAT64, **options)
    trainer = ESNTrainer(model, noise=noise, seed=seed)
    trainer.fit(x[:, :WASHOUT_STEPS], x[:, WASHOUT_STEPS:-1], x[:, WASHOUT_STEPS + 1 :])
    return model


def compute_power_spectrum(u):
    """Return the mean power of the 10 lowest wavenumbers, which contain nearly all the energy."""
    return torch.fft.rfft(u[0]).abs().square().mean(0)[1:11]


def measure_climate():
    """Compare 16,000 forecast steps at L=22 with the true system, for 10 seeds."""
    truth = compute_power_spectrum(kuramoto_sivashinsky(160_000, seed=100, dtype=FLOAT64))
    errors = {"truth": [], "noise 0.001": [], "no noise": []}
    for seed in range(10):
        x = kuramoto_sivashinsky(16_000, seed=seed + 1, dtype=FLOAT64)
        runs = [x]
        for noise in (1e-3, 0):
            model = build_fitted_model(x[:, :8000], 500, noise, seed)
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                runs.append(model.forecast(x[:, -WASHOUT_STEPS:], horizon=16_000))
        for run_errors, run in zip(errors.values(), runs, strict=True):
            is_stable = run.abs().max() < 1.5 * x.abs().max() and run[0, -2000:].std(0).min() > 0.1
            error = (compute_power_spectrum(run) - truth).abs().sum() / truth.sum()
            run_errors.append(float(error) if is_stable else np.nan)
    for name, run_errors in errors.items():
        stable_errors = [error for error in run_errors if error == error]
        print(
            f"{name:12} stable on {len(stable_errors)} of 10 seeds; relative L1 error of the spectrum:"
        )
        print("            ", np.round(sorted(stable_errors), 3))


def measure_valid_time(sizes=(1000, 2000, 4000), training_steps=4000, steps=800, origin_count=16):
    """Measure the valid time at L=100, from origins that follow the training data."""
    x = kuramoto_sivashinsky(
        training_steps + origin_count * 1000, length=100, n_points=256, seed=1, dtype=FLOAT64
    )
    windows = x[0, training_steps:].unfold(0, WASHOUT_STEPS + steps, 1000).mT
    for size in sizes:
        model = build_fitted_model(
            x[:, :training_steps], size, noise={1000: 3e-4, 2000: 1e-4}.get(size, 3e-5), alpha=1e-7
        )
        forecast = model.forecast(windows[:, :WASHOUT_STEPS], horizon=steps)
        for threshold in (0.3, 0.5):
            times = valid_prediction_time(
                forecast, windows[:, WASHOUT_STEPS:], threshold=threshold, per_member=True
            )
            times *= DT * LAMBDA_MAX
            print(
                f"{size} units, error below {threshold}: {times.mean():.1f} Lyapunov times "
                f"(from {times.min():.1f} to {times.max():.1f} over {len(times)} origins)",
                flush=True,
            )


def measure_speed(size=500, training_steps=10_000, steps=2000, repeat_count=3):
    """Time 32 patches of 8 points with halos of 8 and separate readouts, in float64."""
    import jax

    jax.config.update("jax_enable_x64", True)
    import orc

    x = kuramoto_sivashinsky(training_steps, length=100, n_points=256, seed=1, dtype=FLOAT64)
    model = parallel_esn(size, 256, 8, 8, seed=0, dtype=FLOAT64)
    trainer, rows = ESNTrainer(model, noise=1e-3), jax.numpy.asarray(x[0].numpy())
    peer_model = orc.forecaster.ESNForecaster(
        256, size, chunks=32, locality=8, quadratic=True, Wr_density=10 / size
    )
    state = None
    jax.block_until_ready(peer_model)  # exclude its asynchronous construction from the timings

    def fit_peer():
        nonlocal peer_model, state
        peer_model, states = orc.forecaster.train_RCForecaster(
            peer_model, rows, spinup=WASHOUT_STEPS, beta=1e-6
        )
        jax.block_until_ready((peer_model, state := states[-1]))

    cases = {
        "fit": (
            lambda: trainer.fit(
                x[:, :WASHOUT_STEPS], x[:, WASHOUT_STEPS:-1], x[:, WASHOUT_STEPS + 1 :]
            ),
            fit_peer,
        ),
        "forecast": (
            lambda: model.forecast(x[:, -WASHOUT_STEPS:], horizon=steps),
            lambda: peer_model.forecast(steps, state).block_until_ready(),
        ),
    }
    for name, calls in cases.items():
        (resdag_wall, resdag_cpu), (peer_wall, peer_cpu) = (
            measure_min_seconds(call, repeat_count) for call in calls
        )
        print(
            f"{name}: resdag {resdag_wall:.2f} s, openreservoircomputing {peer_wall:.2f} s, "
            f"{peer_wall / resdag_wall:.1f}x ({peer_cpu / resdag_cpu:.1f}x in CPU time)"
        )


def measure_min_seconds(call, repeat_count):
    """Return the minimum wall and CPU seconds, after a first call that compiles."""
    times = []
    for _ in range(repeat_count + 1):
        wall, cpu = time.perf_counter(), time.process_time()
        call()
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    return np.min(times[1:], 0)


if __name__ == "__main__":
    benchmarks = {"climate": measure_climate, "horizon": measure_valid_time, "speed": measure_speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=benchmarks)
    benchmarks[parser.parse_args().part]()
