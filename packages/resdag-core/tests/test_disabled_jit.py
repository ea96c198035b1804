"""With `NUMBA_DISABLE_JIT=1`, weights, fits and datasets equal the compiled ones up to rounding."""

import os
import subprocess
import sys

import torch

from resdag import ESNTrainer, datasets, models


def compute_results():
    series = datasets.henon(1200, seed=0, dtype=torch.float64)
    model = models.classic_esn(200, 2, seed=0, alpha=1e-3, dtype=torch.float64)
    ESNTrainer(model).fit(series[:, :50], series[:, 50:-1], series[:, 51:])
    results = [model.ESNLayer_1.weight_hh, model.forecast(series[:, :50], horizon=5)]
    results += [
        datasets.lorenz96(3, n_variables=4, seed=0),
        datasets.mackey_glass(3, tau=2, seed=0),
    ]
    return model.explain(), [*results, *datasets.narma(5, seed=0)]


def test_results_match_without_compilation(tmp_path):
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    subprocess.run([sys.executable, __file__, tmp_path / "results"], env=environment, check=True)
    explanation, results = torch.load(tmp_path / "results")
    assert explanation == "torch: NUMBA_DISABLE_JIT is set"
    torch.testing.assert_close(results, compute_results()[1])


if __name__ == "__main__":
    torch.save(compute_results(), sys.argv[1])
