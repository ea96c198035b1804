"""Times the example plugin's cell against the built-in ESN. Install the plugin first:

pip install --no-deps ./tests-integration/example-plugin
"""

import argparse
import time
import timeit

import torch

from resdag import ESNTrainer, datasets, models
from resdag.layers import Standardize


def create_tasks(cell, size, series, steps):
    model = models.classic_esn(size, 3, cell=cell, seed=0, dtype=torch.float64, feedback_scale=0.3)
    warmup, x, y = series[:, :200], series[:, 200:-1], series[:, 201:]
    ESNTrainer(model).fit(warmup, x, y)
    assert model.explain().startswith("fused"), model.explain()
    return {
        "fit": lambda: ESNTrainer(model).fit(warmup, x, y),
        **{f"forecast {n:,}": lambda n=n: model.forecast(warmup, horizon=n) for n in steps},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 500, 2000])
    parser.add_argument("--steps", type=int, nargs="+", default=[1000, 10_000, 100_000])
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    arguments = parser.parse_args()
    timer = time.process_time if arguments.cpu_time else time.perf_counter
    series = datasets.lorenz(10_201, seed=0, dtype=torch.float64)
    series = Standardize.from_data(series)(series)
    print("| units | task | built-in, ms | plugin, ms | ratio |\n|---|---|---|---|---|")
    for size in arguments.sizes:
        task_tables = [
            create_tasks(cell, size, series, arguments.steps) for cell in ("esn", "adapting")
        ]
        for task in task_tables[0]:
            timings = [
                [timeit.timeit(tasks[task], timer=timer, number=1) for tasks in task_tables]
                for _ in range(5)
            ]
            builtin_ms, plugin_ms = (1000 * min(times) for times in zip(*timings, strict=True))
            print(
                f"| {size} | {task} | {builtin_ms:.1f} | {plugin_ms:.1f} | {plugin_ms / builtin_ms:.2f} |"
            )
