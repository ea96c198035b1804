"""Times resdag and its peers in one run. Pass group names to run only those groups."""

import argparse
import json
import pickle
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from operator import methodcaller
from pathlib import Path

import numpy as np
import torch
from contenders import (
    PEERS,
    WARMUP_STEPS,
    WASHOUT_STEPS,
    Network,
    Orc,
    Rclib,
    Resdag,
    Reservoirpy,
    run_torch_loop,
)

import resdag as rd
from resdag.layers import BaseReservoirLayer

TORCH_LOOP_NAME = "torch loop"


def measure_seconds(call):
    """Return the median time of warm calls: at least 0.3 s in total, and 3 calls if each is under 1 s."""
    time.sleep(0.15)  # the previous library's threads keep spinning briefly
    times = []
    while len(times) < (2 if sum(times[-1:]) > 1 else 4) or (
        sum(times[1:]) < 0.3 and len(times) < 2000
    ):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return float(np.median(times[1:]))


def build_fitted_adapters(network, peer_classes=PEERS, steps=None):
    x = network.generate_series(steps)
    adapters = [adapter_class(network, x) for adapter_class in (Resdag, *peer_classes)]
    for adapter in adapters:
        adapter.fit()
    return adapters


def bind_calls(adapters, method, *args):
    return {c.name: partial(methodcaller(method, *args), c) for c in adapters if hasattr(c, method)}


def generate_headline_cases():
    for size in (100, 500, 2000):
        network = Network(size, "erdos_renyi")
        resdag_adapter, *peers = build_fitted_adapters(network)
        (default,) = build_fitted_adapters(Network(size), ())
        for label, adapter in (("default topology", default), ("Erdős-Rényi", resdag_adapter)):
            yield (
                f"forecast, {size} units, {label}",
                bind_calls([adapter, *peers], "forecast", 10_000),
            )
        yield f"fit, {size} units, Erdős-Rényi", bind_calls([resdag_adapter, *peers], "fit")
        yield f"driven run, {size} units", bind_calls([default, *peers], "run_driven", 10_000)
        yield f"10-step forecast, {size} units", bind_calls([default, *peers], "forecast", 10)
        if size == 500:
            for batch_size in (3, 64, 256):
                label = f"{batch_size} forecasts of 1,000 steps, 500 units"
                yield label, bind_calls([default, *peers], "forecast_batch", batch_size, 1000)


def generate_shape_cases():
    for label, network, steps in [
        ("50 units", Network(50), 10_000),
        ("333 units, 1 channel", Network(333, channel_count=1), 10_000),
        (
            "1,001 units, 256 channels, 1,000 steps",
            Network(1001, channel_count=256, training_steps=3000),
            1000,
        ),
        ("500 units, float32 against float64", Network(500, dtype=torch.float32), 10_000),
        ("100 units, dense", Network(100, "dense"), 10_000),
        ("1,000 units, dense, 1,000 steps", Network(1000, "dense", training_steps=1000), 1000),
    ]:
        adapters = build_fitted_adapters(network)
        yield f"forecast, {label}", bind_calls(adapters, "forecast", steps)
        if network.topology != "dense":
            yield f"fit, {label.removesuffix(', 1,000 steps')}", bind_calls(adapters, "fit")
    adapters = build_fitted_adapters(Network(500), (Rclib, Orc))
    for steps in (100_000, 1_000_000):
        yield f"forecast, 500 units, {steps:,} steps", bind_calls(adapters, "forecast", steps)
    yield (
        "fit, 500 units, alpha 1e-14",
        bind_calls(build_fitted_adapters(Network(500, alpha=1e-14), (Rclib, Reservoirpy)), "fit"),
    )


def generate_large_cases():
    for size in (10_000, 20_000):
        x = (network := Network(size, training_steps=100)).generate_series()
        (rclib := Rclib(network, x)).fit()  # the others need no fitted readout to run
        adapters = [Resdag(network, x), rclib]
        if size <= 10_000:  # a larger one needs more than 24 GB to construct
            adapters.append(Orc(network, x))
        yield f"forecast, {size:,} units, 2,000 steps", bind_calls(adapters, "forecast", 2000)


def generate_construction_cases():
    for size in (100, 500, 2000):
        x = (network := Network(size, "erdos_renyi")).generate_series(200)
        constructors = {
            adapter_class.name: partial(adapter_class, network, x) for adapter_class in PEERS
        }
        # Unseeded, because the radius of a matrix that was generated before is cached.
        yield f"build, {size} units", {"resdag": partial(Resdag, network, x, None), **constructors}
    for size in (100, 500, 2000):
        x = (network := Network(size, "erdos_renyi")).generate_series()
        jobs = {
            adapter_class.name: partial(build_fit_and_forecast, adapter_class, network, x)
            for adapter_class in (Rclib, Reservoirpy)
        }
        # openreservoircomputing is omitted: its construction alone takes about the others' total.
        yield (
            f"build, fit and forecast 1,000 steps, {size} units",
            {"resdag": partial(build_fit_and_forecast, Resdag, network, x, None), **jobs},
        )


def build_fit_and_forecast(adapter_class, *arguments):
    (adapter := adapter_class(*arguments)).fit()
    adapter.forecast(1000)


def generate_interface_cases():
    from reservoirpy import datasets
    from reservoirpy.nodes import NVAR

    network = Network(500)
    resdag_adapter, rclib, orc, reservoirpy = build_fitted_adapters(network)
    x, tensor = rclib.x, resdag_adapter.x
    states = {
        orc.name: lambda: orc.model.force(orc.x, orc.zero_state).block_until_ready(),
        reservoirpy.name: lambda: reservoirpy.node.run(x),
    }
    extractor = rd.ReservoirFeatureExtractor(layers=resdag_adapter.layer)
    yield (
        "states of a bare layer, 500 units",
        {"resdag": lambda: resdag_adapter.layer(tensor), **states},
    )
    yield (
        "states of a feature extractor, 500 units",
        {"resdag": lambda: extractor(tensor), **states},
    )
    live, sample, row = resdag_adapter.model.live(), x[0], x[:1]
    yield (
        "live step, 500 units",
        {
            "resdag": lambda: live.step(sample),
            rclib.name: lambda: rclib.model.predict_online(row),
            reservoirpy.name: lambda: reservoirpy.model.step(sample),
        },
    )
    esn = rd.ESN(500, seed=0).fit(x)
    forecasts = bind_calls([rclib, orc], "forecast", 10_000)
    yield "ESN.forecast, 500 units", {"resdag": lambda: esn.forecast(10_000), **forecasts}

    def backtest_by_origin():
        return [rclib.model.predict_generative(x[t - 100 : t], 200) for t in range(5000, 9800, 75)]

    options = {"start": 5000, "horizon": 200, "origins": 64, "warmup": 100}
    yield (
        "backtest, 64 origins",
        {
            "resdag": lambda: rd.metrics.backtest(resdag_adapter.model, tensor, **options),
            rclib.name: backtest_by_origin,
        },
    )
    yield (
        "gap filling, 500 units",
        {
            "resdag": lambda: resdag_adapter.model.windowed_forecast(
                tensor, predict_len=20, teacher_len=20
            ),
            rclib.name: lambda: [
                rclib.model.predict_generative(x[t : t + 20], 20) for t in range(0, 10_080, 40)
            ],
        },
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model")
        yield (
            "save and load, 500 units",
            {
                "resdag": lambda: (
                    resdag_adapter.model.save_full(path),
                    rd.ESNModel.load_full(path),
                ),
                rclib.name: lambda: (rclib.model.save(path), type(rclib.model).load(path)),
                reservoirpy.name: lambda: (
                    path.write_bytes(pickle.dumps(reservoirpy.model)),
                    pickle.loads(path.read_bytes()),
                ),
            },
        )
    resdag_adapter.model, peer = (
        rd.models.ngrc(3, dtype=torch.float64),
        Reservoirpy(network, x, NVAR(2, 2)),
    )
    yield "NG-RC fit", bind_calls([resdag_adapter, peer], "fit")
    yield "NG-RC forecast", bind_calls([resdag_adapter, peer], "forecast", 10_000)
    for name in ("lorenz", "mackey_glass"):
        yield (
            f"generate {name}",
            {
                "resdag": partial(getattr(rd.datasets, name), 10_000),
                reservoirpy.name: partial(getattr(datasets, name), 10_000),
            },
        )


def generate_estimator_cases():
    from resdag.sklearn import ESNRegressor

    x = (network := Network(500)).generate_series()
    settings = {"spectral_radius": 0.9, "leak_rate": 0.6, "bias_scale": 1.0, "alpha": network.alpha}
    regressor = ESNRegressor(500, input_scale=1.0, **settings)

    def fit_and_run_driven(adapter_class):
        (adapter := adapter_class(network, x)).fit()
        adapter.run_driven(len(x))

    yield (
        "ESNRegressor, fit and predict, 500 units",
        {
            "resdag": lambda: regressor.fit(x[:-1], x[1:]).predict(x),
            **{
                adapter_class.name: partial(fit_and_run_driven, adapter_class)
                for adapter_class in (Rclib, Reservoirpy)
            },
        },
    )
    for label, options in [("no search", {"feedback_scale": 1.0, **settings}), ("search", {})]:
        print(
            f"ESN.fit, {label}: {measure_seconds(lambda o=options: rd.ESN(500, **o).fit(x)):.2f} s"
        )


def generate_classification_cases():
    from reservoirpy.nodes import Reservoir, Ridge

    from resdag.sklearn import ESNClassifier

    rng = np.random.default_rng(0)
    labels = rng.integers(9, size=300)
    cases = [rng.normal(label / 9, 1, (rng.integers(10, 30), 12)) for label in labels]
    settings = {"spectral_radius": 0.9, "leak_rate": 0.6, "input_scale": 1.0, "bias_scale": 1.0}

    def classify_with_reservoirpy():
        reservoir = Reservoir(500, lr=0.6, sr=0.9, rc_connectivity=0.02, seed=0)

        def compute_features():
            return np.stack([states[-1] for states in reservoir.run(cases)])

        return Ridge(1e-3).fit(compute_features(), np.eye(9)[labels]).run(compute_features())

    yield (
        "classify 300 sequences, fit and predict",
        {
            "resdag": lambda: (
                ESNClassifier(500, alpha=1e-3, seed=0, **settings).fit(cases, labels).predict(cases)
            ),
            "reservoirpy": classify_with_reservoirpy,
        },
    )


def generate_cell_cases():
    x = torch.tensor(Network(500).generate_series(100))[None]
    for cell in (c for c in rd.plugins.installed("cell") if c.source == "resdag-core"):
        size = (
            {"reservoir_size": 500}
            if "reservoir_size" in rd.plugins.parameters_of(cell.factory)
            else {}
        )
        layer = BaseReservoirLayer(cell.name, feedback_size=3, dtype=torch.float64, **size)
        readout = torch.nn.Linear(layer.output_size, 3, dtype=torch.float64).requires_grad_(False)
        model = rd.ESNModel(
            feedback := rd.reservoir_input(3, torch.float64), readout(layer(feedback))
        )
        yield (
            f"forecast of 1,000 steps, cell {cell.name}",
            {
                "resdag": partial(model.forecast, x[:, :WARMUP_STEPS], horizon=1000),
                TORCH_LOOP_NAME: partial(run_torch_loop, layer, readout, x, WARMUP_STEPS + 999),
            },
        )


def generate_gradient_cases():
    from lyapunov import run_jacobian_loop

    (resdag_adapter,) = build_fitted_adapters(Network(500), ())
    (readout,), x = resdag_adapter.model.readouts().values(), resdag_adapter.x
    yield (
        "reservoir_lyapunov, 500 units",
        {
            "resdag": lambda: rd.metrics.reservoir_lyapunov(resdag_adapter.layer, x[:, :1100]),
            TORCH_LOOP_NAME: lambda: run_jacobian_loop(resdag_adapter.layer, x, 1, 1000),
        },
    )
    readout.requires_grad_(True)
    x = x[0, : 8 * WASHOUT_STEPS].unflatten(0, (8, -1))
    yield (
        "backpropagation through 100 + 50 steps",
        {
            "resdag": lambda: (
                resdag_adapter.model.forecast(x, horizon=50, no_grad=False).sum().backward()
            ),
            TORCH_LOOP_NAME: lambda: (
                run_torch_loop(resdag_adapter.layer, readout, x, 149, lambda t: t < 100)[:, 99:]
                .sum()
                .backward()
            ),
        },
    )


STARTUP_SCRIPT = """
import time, torch
start = time.perf_counter()
import resdag as rd
imported = time.perf_counter()
x, series = rd.reservoir_input(3), torch.randn(1, 500, 3)
model = rd.ESNModel(x, rd.RidgeReadoutLayer(200, 3)(rd.ESNLayer(200, 3)(x)))
rd.ESNTrainer(model).fit(series[:, :50], series[:, 50:-1], series[:, 51:])
model.forecast(series, horizon=100)
print(f"import {imported - start:.2f} s, first fit and forecast {time.perf_counter() - imported:.2f} s")
"""


def measure_startup():
    with tempfile.TemporaryDirectory() as cache:
        for label in ("cold", "warm"):
            print(f"{label} kernel cache: ", end="", flush=True)
            script = f"import os; os.environ['NUMBA_CACHE_DIR'] = {cache!r}" + STARTUP_SCRIPT
            subprocess.run([sys.executable, "-c", script], check=True)
    return ()


GROUPS = {
    "headline": generate_headline_cases,
    "shapes": generate_shape_cases,
    "large": generate_large_cases,
    "building": generate_construction_cases,
    "interfaces": generate_interface_cases,
    "one_call": generate_estimator_cases,
    "classification": generate_classification_cases,
    "cells": generate_cell_cases,
    "gradients": generate_gradient_cases,
    "startup": measure_startup,
}


def plot_ratios(rows, path):
    import matplotlib.pyplot as plt

    figure, ax = plt.subplots(figsize=(8, 0.17 * len(rows) + 1), layout="constrained")
    ratios = np.array([row["ratio"] for row in rows])
    colors = np.where(ratios < 1, "tab:red", "tab:blue")
    ax.barh([row["case"] for row in rows], ratios - 1, left=1, color=colors, log=True)
    ax.axvline(2, color="gray", linestyle=":")
    ax.set(xlabel="times as fast as the fastest peer (dotted: twice)", ylim=(len(rows), -1))
    ax.tick_params(axis="y", labelsize=7)
    ax.xaxis.set_major_formatter("{x:g}")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="group", help=", ".join(GROUPS))
    parser.add_argument("--chart", help="draw the ratios to this file")
    parser.add_argument("--json", help="write every library's time to this file")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Readout .* is not fitted|The forecast diverged")
    print("| Case | resdag, ms | Fastest peer | Its time, ms | Ratio |\n|---|--:|---|--:|--:|")
    rows = []
    for group in [GROUPS[name] for name in arguments.groups or GROUPS]:
        for case, adapters in group():
            times = {name: 1000 * measure_seconds(call) for name, call in adapters.items()}
            resdag_ms, fastest_peer = times["resdag"], min(times.keys() - {"resdag"}, key=times.get)
            rows.append(
                {"case": case, "ms": times, "ratio": (ratio := times[fastest_peer] / resdag_ms)}
            )
            formatted_ratio = f"{ratio:.1f}" if ratio >= 1 else f"**{ratio:.2g}**"
            timings = f"{resdag_ms:.4g} | {fastest_peer} | {times[fastest_peer]:.4g}"
            print(f"| {case} | {timings} | {formatted_ratio} |", flush=True)
    if arguments.chart:
        plot_ratios(rows, arguments.chart)
    if arguments.json:
        Path(arguments.json).write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
