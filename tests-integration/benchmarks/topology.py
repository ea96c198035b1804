"""Compares the default topology with Erdős-Rényi at mean degree 10, in memory and forecast skill.

Runs are paired: they share data, input weights and biases, and differ only in recurrent weights.
"""

import argparse
import warnings
from collections import defaultdict
from itertools import product

import numpy as np
import torch

from resdag import ESNLayer, ESNTrainer, datasets, metrics, models
from resdag.layers import Standardize
from resdag.weights import topologies

SIZES = 64, 101, 210, 500  # a power of two, a prime, and two with many factors
RADII = 0.4, 0.9
WARMUP_STEPS, TRAINING_STEPS, ORIGIN_COUNT = 200, 4000, 8
# Each task is (generator, observed channel count, horizon).
TASKS = {
    "Lorenz": (datasets.lorenz, 3, 1000),
    "Lorenz, x only": (datasets.lorenz, 1, 600),
    "Rössler": (lambda n, **k: datasets.rossler(n, dt=0.1, **k), 3, 1000),
    "Rössler, x only": (lambda n, **k: datasets.rossler(n, dt=0.1, **k), 1, 1000),
    "Mackey-Glass": (lambda n, **k: datasets.mackey_glass(n, dt=3.0, **k), 1, 1000),
    "Hénon, x only": (datasets.henon, 1, 100),
    "Lorenz 96, 5 sites": (lambda n, **k: datasets.lorenz96(n, n_variables=5, **k), 5, 400),
}


def create_diagonals(size, offsets, rng):
    return sum(np.roll(np.diag(rng.uniform(-1, 1, size)), offset, 1) for offset in offsets)


# The last two are worst cases of the default: even offsets split an even size into two disconnected
# reservoirs, and adjacent offsets propagate signals slowly.
TOPOLOGIES = {
    "erdos_renyi": topologies.erdos_renyi,
    "diagonals": topologies.diagonals,
    "even offsets": lambda size, rng: create_diagonals(
        size, 2 * rng.choice(size // 2, 10, False), rng
    ),
    "adjacent offsets": lambda size, rng: create_diagonals(size, range(-4, 6), rng),
}


def measure_valid_steps(series, horizon, size, **options):
    model = models.classic_esn(size, series.shape[-1], feedback_scale=0.25, alpha=1e-7, **options)
    x = series[:, WARMUP_STEPS : WARMUP_STEPS + TRAINING_STEPS + 1]
    ESNTrainer(model).fit(series[:, :WARMUP_STEPS], x[:, :-1], x[:, 1:])
    test_series = series[0, WARMUP_STEPS + TRAINING_STEPS :]
    windows = test_series.unfold(0, WARMUP_STEPS + horizon, 250)[:ORIGIN_COUNT].mT
    forecast, truth = (
        model.forecast(windows[:, :WARMUP_STEPS], horizon=horizon),
        windows[:, WARMUP_STEPS:],
    )
    return 1 + metrics.valid_prediction_time(forecast, truth, per_member=True).mean()


def measure_scores(seed_count):
    scores = defaultdict(lambda: defaultdict(list))
    for seed in range(seed_count):
        data = {}
        for task, (generate_series, channel_count, _) in TASKS.items():
            series = generate_series(8000, seed=seed, dtype=torch.float64)[..., :channel_count]
            data[task] = Standardize.from_data(series)(series)
        for size, radius, name in product(SIZES, RADII, TOPOLOGIES):
            matrix = TOPOLOGIES[name](size, rng=np.random.default_rng([seed, size, 1]))
            options = {"seed": seed, "dtype": torch.float64}
            scaled = ESNLayer(size, 1, None, radius, topology=matrix, **options).weight_hh
            options |= {"topology": scaled, "spectral_radius": None}
            layer = ESNLayer(size, 1, feedback_scale=0.1, bias_scale=0.1, **options)
            scores["memory capacity"][name].append(
                metrics.memory_capacity(layer, max_delay=100, steps=4000)
            )
            for task, (_, _, horizon) in TASKS.items():
                steps = measure_valid_steps(data[task], horizon, size, **options)
                for row in (task, f"all forecasts, {size} units", "all forecasts"):
                    scores[row][name].append(steps)
    return scores


def print_table(scores, seed_count):
    reference, *others = TOPOLOGIES
    print(f"| | {reference} | {' | '.join(others)} |\n{'|---' * (len(others) + 2)}|")
    for row in sorted(scores, key=lambda row: (row.startswith("all"), row == "all forecasts")):
        log_scores = {
            name: np.log(values).reshape(seed_count, -1).mean(1)
            for name, values in scores[row].items()
        }
        log_ratios = [log_scores[name] - log_scores[reference] for name in others]
        ratios = [
            f"{np.exp(g.mean()):.2f} ± {g.std(ddof=1) / seed_count**0.5:.2f}" for g in log_ratios
        ]
        print(f"| {row} | {np.exp(log_scores[reference].mean()):.1f} | {' | '.join(ratios)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seed_count = parser.parse_args().seeds
    warnings.filterwarnings("ignore", ".*finite")  # a diverged forecast gets a low score
    print_table(measure_scores(seed_count), seed_count)
