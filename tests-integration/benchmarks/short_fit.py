"""The time of a default `ESN.fit` on five kinds of series of 400 samples: python short_fit.py."""

import timeit
from functools import partial

import numpy as np

from resdag import ESN
from resdag.datasets import lorenz


def main():
    noise, time = np.random.default_rng(0).normal(size=(3, 400)), np.arange(400)
    series_by_name = {
        "weekly": 100 + 20 * np.sin(2 * np.pi * time / 7) + 3 * noise[0],
        "random walk": noise[1].cumsum(),
        "noise": noise[2],
        "sine": np.sin(0.3 * time),
        "Lorenz": lorenz(400, seed=0)[0].double().numpy(),
    }
    for name, series in series_by_name.items():
        seconds = min(timeit.repeat(partial(ESN(seed=0).fit, series), number=1, repeat=3))
        print(f"{name:12} {seconds:.2f} s", flush=True)


if __name__ == "__main__":
    main()
