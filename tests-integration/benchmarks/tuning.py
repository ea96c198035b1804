"""Tuning on Lorenz: trials per minute against the same search with reservoirpy, and memory.

python tuning.py speed|memory     (speed needs reservoirpy)
"""

import argparse
import time
import warnings
from functools import partial

import numpy as np
import optuna
import psutil
import torch

from resdag.datasets import lorenz
from resdag.hpo import losses, tune
from resdag.hpo.space import DEFAULT_ALPHAS
from resdag.models import classic_esn

SIZE, SERIES_LENGTH, TRAINING_STEPS, WASHOUT_STEPS, HORIZON, ORIGIN_COUNT, SEED_COUNT = (
    500,
    10_000,
    8000,
    100,
    500,
    8,
    2,
)
SPACE = {"spectral_radius": (0.1, 1.2), "leak_rate": (0.2, 1.0), "feedback_scale": (0.05, 1.0)}
SERIES = lorenz(SERIES_LENGTH, seed=0, dtype=torch.float64)[0].numpy()
SERIES = (SERIES - SERIES.mean(0)) / SERIES.std(0)


def search_resdag(n_trials, alphas, **options):
    settings = {
        "horizon": HORIZON,
        "washout": WASHOUT_STEPS,
        "origins": ORIGIN_COUNT,
        "seeds": SEED_COUNT,
    }
    settings |= {"pruner": optuna.pruners.NopPruner(), "progress": False} | options
    build = partial(classic_esn, SIZE, 3, dtype=torch.float64)
    space = SPACE if alphas is None else SPACE | {"alpha": alphas}
    return tune(build, SERIES, space, n_trials=n_trials, **settings).study


def search_reservoirpy(n_trials, alphas):
    """Its training states and each origin's warmup are computed once for all the alphas."""
    from reservoirpy.mat_gen import uniform
    from reservoirpy.nodes import Reservoir, Ridge

    warnings.filterwarnings("ignore", ".*ill-conditioned")
    origins = np.linspace(TRAINING_STEPS, SERIES_LENGTH - HORIZON, ORIGIN_COUNT).round().astype(int)
    truth = np.stack([SERIES[origin : origin + HORIZON] for origin in origins])

    def generate_losses(seed, spectral_radius, leak_rate, feedback_scale):
        connectivity = {"rc_connectivity": 10 / SIZE, "input_connectivity": 1.0, "bias": uniform}
        reservoir = Reservoir(
            SIZE,
            lr=leak_rate,
            sr=spectral_radius,
            input_scaling=feedback_scale,
            seed=seed,
            **connectivity,
        )
        x = SERIES[: TRAINING_STEPS - 1]
        features, warmup_states = np.hstack([x, reservoir.run(x)])[WASHOUT_STEPS:], []
        for origin in origins:
            reservoir.reset()
            reservoir.run(SERIES[origin - WASHOUT_STEPS : origin - 1])
            warmup_states.append(dict(reservoir.state))
        for alpha in alphas:
            readout = Ridge(alpha).fit(features, SERIES[WASHOUT_STEPS + 1 : TRAINING_STEPS])
            forecast = np.empty_like(truth)
            for rows, origin, state in zip(forecast, origins, warmup_states, strict=True):
                reservoir.state, y = dict(state), SERIES[origin - 1]
                for step in range(HORIZON):
                    rows[step] = y = readout.step(np.concatenate([y, reservoir.step(y)]))
            yield losses.smooth_horizon(truth, forecast)

    def compute_objective(trial):
        parameters = {name: trial.suggest_float(name, *bounds) for name, bounds in SPACE.items()}
        return np.mean(
            [list(generate_losses(seed, **parameters)) for seed in range(SEED_COUNT)], 0
        ).min()

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(compute_objective, n_trials)
    return study


def measure_speed(n_trials=12):
    """Time the default alpha sweep and a single alpha, without pruning.

    The resdag times include its preliminary run and its final refit.
    """
    for alphas in (list(DEFAULT_ALPHAS.choices), [1e-6]):
        rates = []
        for search in (search_resdag, search_reservoirpy):
            search(1, alphas[-1:])
            wall, cpu = time.perf_counter(), time.process_time()
            best_loss = search(n_trials, alphas).best_value
            seconds = np.array([time.perf_counter() - wall, time.process_time() - cpu])
            rates.append(60 * n_trials / seconds)
            print(f"{search.__name__}: {rates[-1][0]:.0f} trials a minute, best {best_loss:.1f}")
        wall, cpu = rates[0] / rates[1]
        print(f"{len(alphas)} alpha(s): {wall:.1f}x ({cpu:.1f}x in CPU time)", flush=True)


def measure_memory(n_trials=200):
    """Record the resident memory before each trial, with the default sweep and pruning."""
    resident_megabytes = []

    class MemoryRecordingSampler(optuna.samplers.TPESampler):
        def before_trial(self, study, trial):
            resident_megabytes.append(psutil.Process().memory_info().rss / 1e6)
            super().before_trial(study, trial)

    search_resdag(n_trials, None, sampler=MemoryRecordingSampler(seed=0), pruner=None)
    for start in range(0, n_trials, 25):
        print(
            f"trials {start} to {start + 24}: at most {max(resident_megabytes[start : start + 25]):.0f} MB"
        )


if __name__ == "__main__":
    benchmarks = {"speed": measure_speed, "memory": measure_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=benchmarks)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    benchmarks[parser.parse_args().part]()
