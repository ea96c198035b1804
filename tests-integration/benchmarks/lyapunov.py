"""Times `reservoir_lyapunov` against a torch loop that forms the Jacobian at every step."""

import argparse
import time

import numpy as np
import torch

import resdag as rd
from resdag.metrics import reservoir_lyapunov


def run_jacobian_loop(layer, series, k, horizon, transient=100):
    """Run Benettin's method with the analytic Jacobian of tanh, from the same initial basis."""
    weights = layer.weight_hh.to_dense()
    initial_vectors = np.random.default_rng(0).standard_normal((k, len(weights)))
    basis = torch.linalg.qr(torch.from_numpy(initial_vectors).T).Q
    state, log_growth = weights.new_zeros(len(weights)), 0
    for step, drive in enumerate(layer.cell.project_inputs([series])[0, : transient + horizon]):
        state = torch.tanh(drive + weights @ state)
        jacobian = (1 - state**2)[:, None] * weights
        basis, r = torch.linalg.qr(jacobian @ basis)
        if step >= transient:
            log_growth += r.diagonal().abs().log()
    return (log_growth / horizon).sort(descending=True).values.numpy()


def measure_min_seconds(function, *args, **options):
    times = []
    for _ in range(3):
        start = time.perf_counter()
        result = function(*args, **options)
        times.append(time.perf_counter() - start)
    return min(times), result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=500)
    size = parser.parse_args().size
    series = rd.datasets.lorenz(10_100, seed=0, dtype=torch.float64)
    series = (series - series.mean(1)) / series.std(1)
    layer = rd.ESNLayer(size, 3, seed=0, dtype=torch.float64)
    print(f"{size} units\n k  horizon  resdag ms  loop ms  ratio  difference")
    for k, horizon in [(1, 1000), (3, 1000), (10, 1000), (1, 10_000), (3, 10_000)]:
        resdag_seconds, actual = measure_min_seconds(
            reservoir_lyapunov, layer, series, k=k, horizon=horizon
        )
        loop_seconds, expected = measure_min_seconds(run_jacobian_loop, layer, series, k, horizon)
        ratio = loop_seconds / resdag_seconds
        times = f"{1e3 * resdag_seconds:10.1f} {1e3 * loop_seconds:8.0f} {ratio:6.1f}"
        print(f"{k:2} {horizon:8} {times} {np.abs(actual - expected).max():11.0e}")


if __name__ == "__main__":
    main()
