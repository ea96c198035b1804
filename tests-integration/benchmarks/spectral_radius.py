"""Checks every topology's spectral radius against dense eigenvalues, times 50,000 units, and
measures the error of rclib's spectral radius."""

import time

import numpy as np
import torch

from resdag import ESNLayer, plugins

SIZES = [*range(2, 41), 64, 100, 120, 121, 128, 200, 255, 300, 500, 1000, 2000]


def measure_error(name, size, seed):
    layer = ESNLayer(size, 1, topology=name, seed=seed, dtype=torch.float64)
    matrix = layer.weight_hh.numpy()
    if name == "delay_line_with_back_links":  # eigvals is inaccurate without balancing
        matrix = np.sqrt(matrix * matrix.T)
    return abs(np.abs(np.linalg.eigvals(matrix)).max() / 0.9 - 1)


def time_50000_units(name):
    start = time.process_time()
    try:
        ESNLayer(50_000, 3, topology=name, seed=0)
    except (ValueError, MemoryError) as error:
        return f"{type(error).__name__} after {time.process_time() - start:.1f}"
    return f"{time.process_time() - start:.1f}"


def measure_rclib_error(size, seed):
    """Estimate the radius from the decay rate of a small state, since rclib hides its matrix."""
    from rclib import ESN, reservoirs

    model = ESN()
    model.add_reservoir(
        reservoirs.RandomSparse(size, 0.9, 10 / size, 1.0, include_bias=False, seed=seed)
    )
    reservoir = model.get_reservoir(0)
    reservoir.advance(np.full((1, 1), 1e-6))
    state_norms = [np.abs(reservoir.advance(np.zeros((1, 1)))).max() for _ in range(3000)]
    return abs(np.exp(np.polyfit(range(1500), np.log(state_norms[1500:]), 1)[0]) / 0.9 - 1)


if __name__ == "__main__":
    print("| topology | worst relative error | ValueError count | CPU seconds for 50,000 units |")
    print("|---|---|---|---|")
    for component in plugins.installed("topology"):
        errors, failure_count = [], 0
        for size in SIZES:
            for seed in range(3 if size <= 500 else 1):
                try:
                    errors.append(measure_error(component.name, size, seed))
                except ValueError:
                    failure_count += 1
        max_error, cpu_seconds = max(errors, default=np.nan), time_50000_units(component.name)
        case_count = len(errors) + failure_count
        print(
            f"| {component.name} | {max_error:.0e} | {failure_count} of {case_count} | {cpu_seconds} |",
            flush=True,
        )
    for size in (100, 500, 2000):
        errors = [measure_rclib_error(size, seed) for seed in range(20)]
        print(f"rclib, {size} units: median error {np.median(errors):.1%}, worst {max(errors):.1%}")
