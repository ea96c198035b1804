"""Times FORCE learning beside reservoirpy's online RLS with output feedback."""

import timeit

import numpy as np
import torch
from reservoirpy.nodes import RLS, Reservoir

import resdag as rd

PHASE = np.arange(3000)[:, None] * 2 * np.pi / 100
SIGNAL = sum(np.sin(k * PHASE) / d for k, d in [(1, 1), (2, 2), (3, 6), (4, 3)])


def build_resdag(size):
    x = rd.reservoir_input(1)
    states = rd.ESNLayer(size, 1, spectral_radius=1.5, leak_rate=0.2, bias_scale=0.5, seed=0)(x)
    model = rd.ESNModel(x, rd.RidgeReadoutLayer(size, 1)(states))
    return lambda: rd.training.train_force(model, torch.tensor(SIGNAL)[None])


def build_reservoirpy(size):
    reservoir = Reservoir(size, lr=0.2, sr=1.5, rc_connectivity=10 / size, seed=0)
    readout = RLS(output_dim=1)
    model = (reservoir >> readout) & (reservoir << readout)
    return lambda: model.partial_fit(np.zeros_like(SIGNAL), SIGNAL)


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    for size in (100, 300, 1000):
        ours, peer = (
            min(timeit.repeat(build(size), number=1, repeat=2))
            for build in (build_resdag, build_reservoirpy)
        )
        print(
            f"{size} units: resdag {ours:.3f} s, reservoirpy {peer:.3f} s, ratio {peer / ours:.1f}"
        )
