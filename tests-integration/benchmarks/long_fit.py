"""Measures the peak memory of fitting 500 units to ten million steps of a memory-mapped file."""

import argparse
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from resdag import ESNTrainer
from resdag.datasets import lorenz
from resdag.models import classic_esn

BLOCK_STEPS = 100_000


def main(steps):
    model = classic_esn(500, 3, feedback_scale=0.3, alpha=1e-4, seed=0, dtype=torch.float64)
    block = lorenz(BLOCK_STEPS, seed=0, dtype=torch.float64)[0].numpy() / 20
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "series.bin")
        with path.open("wb") as file:
            for _ in range(steps // BLOCK_STEPS):  # only the length matters here
                block.tofile(file)
        x = np.memmap(path, np.float64, "r").reshape(1, -1, 3)
        ESNTrainer(model).fit(x[:, :100], x[:, 100:-1], x[:, 101:])
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    row_count = model.readouts()["output"].statistics.count
    print(f"{row_count:,.0f} rows; peak resident memory {peak_bytes / 1e6:.0f} MB,", end=" ")
    print(
        f"counting the {x.nbytes / 1e6:.0f} MB of the file, which the system can drop at any time"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000_000)
    main(parser.parse_args().steps)
