"""Valid time of `ESN(reservoir_size=500)`, or of openreservoircomputing, on chaotic flows.

    python chaos.py [--systems five|others|NAME ...] [--view full|first|noisy] [--peer]

Each model trains on 10,000 samples. The score is the mean, over 10 later origins, of the Lyapunov
times until the normalised error reaches 0.3. The peer runs at its defaults, on raw and on
standardised data, and keeps the better score for each system. "others" needs tsdynamics.
"""

import argparse
import multiprocessing
import time
from functools import partial
from pathlib import Path

import numpy as np

TRAINING_STEPS, ORIGIN_COUNT, ORIGIN_SPACING, HISTORY_STEPS, HORIZON = 10_000, 10, 700, 1000, 8000
SERIES_LENGTH = TRAINING_STEPS + ORIGIN_COUNT * ORIGIN_SPACING + HORIZON


def compute_chua_derivative(x, y, z):
    diode = -5 / 7 * x - 3 / 14 * (abs(x + 1) - abs(x - 1))
    return 15.6 * (y - x - diode), x - y + z, -28 * y


REFERENCE_SYSTEMS = {  # the vector field and the sampling interval
    "Lorenz": (lambda x, y, z: (10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z), 0.02),
    "Rossler": (lambda x, y, z: (-y - z, x + 0.2 * y, 0.2 + z * (x - 5.7)), 0.1),
    "Chen": (lambda x, y, z: (35 * (y - x), -7 * x - x * z + 28 * y, x * y - 3 * z), 0.01),
    "Thomas": (lambda x, y, z: (np.sin(y) - 0.18 * x, np.sin(z) - 0.18 * y, np.sin(x) - 0.18 * z), 0.3),
    "Chua": (compute_chua_derivative, 0.03),
}  # fmt: skip
TSDYNAMICS_SYSTEMS = """Aizawa Arneodo BurkeShaw ChenLee Coullet Dadras Finance GenesioTesi Hadley Halvorsen
HyperCai Lorenz84 LorenzStenflo LuChen MooreSpiegel NewtonLiepnik RabinovichFabrikant
RayleighBenard RikitakeDynamo Rucklidge ShimizuMorioka SprottB SprottF VallisElNino""".split()


def integrate_system(vector_field, dt):
    """Integrate by RK4 with 10 substeps per sample. A perturbed trajectory gives the exponent."""
    from numba import njit

    vector_field = njit(vector_field)

    @njit
    def advance_state(u, h=dt / 10):
        for _ in range(10):
            a = np.array(vector_field(u[0], u[1], u[2]))
            v = u + h / 2 * a
            b = np.array(vector_field(v[0], v[1], v[2]))
            v = u + h / 2 * b
            c = np.array(vector_field(v[0], v[1], v[2]))
            v = u + h * c
            u = u + h / 6 * (a + 2 * b + 2 * c + np.array(vector_field(v[0], v[1], v[2])))
        return u

    u, offset, samples, growth = np.array([0.7, 0.1, 0.2]), np.full(3, 1e-8 / 3**0.5), [], []
    for _ in range(100_000):
        u, perturbed = advance_state(u), advance_state(u + offset)
        growth.append(np.linalg.norm(perturbed - u) / 1e-8)
        offset = (perturbed - u) / growth[-1]
        samples.append(u)
    return np.array(samples[2000 : 2000 + SERIES_LENGTH]), np.log(growth[2000:]).mean()


def integrate_tsdynamics_system(name):
    """Take 40 samples per mean period of the spectrum, as for Lorenz at dt = 0.02."""
    import tsdynamics as ts

    system = ts.systems.get(name)()
    pilot_series = np.asarray(system.run(500, 0.01, transient=200, seed=0).y)
    power = (
        np.abs(np.fft.rfft((pilot_series - pilot_series.mean(0)) / pilot_series.std(0), axis=0))
        ** 2
    ).sum(1)
    dt = 1 / np.average(np.fft.rfftfreq(len(pilot_series), 0.01) ** 2, weights=power) ** 0.5 / 40
    solver_options = {"solver": "dop853", "rtol": 1e-13, "atol": 1e-13, "max_step": dt / 10}
    run = system.run(SERIES_LENGTH * dt, dt, ic=pilot_series[-1], **solver_options)
    spectrum = ts.analysis.lyapunov_spectrum(
        system, k=1, final_time=50_000 * dt, ic=pilot_series[-1]
    )
    return np.asarray(run.y)[:SERIES_LENGTH], np.asarray(spectrum)[0] * dt


def generate_datasets(names, cache_directory):
    for name in names:
        series, exponent = (
            integrate_system(*REFERENCE_SYSTEMS[name])
            if name in REFERENCE_SYSTEMS
            else integrate_tsdynamics_system(name)
        )
        np.savez(cache_directory / f"{name}.npz", series=series, exponent_per_step=exponent)


def forecast_with_resdag(training, histories, seed):
    from resdag import ESN

    esn = ESN(reservoir_size=500, seed=seed).fit(training)
    return esn.forecast(HORIZON, history=histories)


def forecast_with_peer(training, histories, seed, standardise):
    import jax

    jax.config.update("jax_enable_x64", True)
    from orc.forecaster import ESNForecaster, train_RCForecaster

    mean, std = (training.mean(0), training.std(0)) if standardise else (0, 1)
    model = ESNForecaster(data_dim=training.shape[1], res_dim=500, seed=seed)
    model, _ = train_RCForecaster(model, jax.numpy.array((training - mean) / std), spinup=200)
    warmups = jax.numpy.array((histories - mean) / std)
    return np.array([model.forecast_from_IC(HORIZON, start) for start in warmups]) * std + mean


def measure_valid_steps(forecaster, series, view, seed):
    from resdag.metrics import valid_prediction_time

    observed = series = series[:, :1] if view == "first" else series
    if view == "noisy":
        observed = series + 0.01 * series.std(0) * np.random.default_rng(0).normal(
            size=series.shape
        )
    origins = TRAINING_STEPS + ORIGIN_SPACING * np.arange(ORIGIN_COUNT)
    forecasts = forecaster(
        observed[:TRAINING_STEPS],
        np.stack([observed[o - HISTORY_STEPS : o] for o in origins]),
        seed,
    )
    truth = np.stack([series[o : o + HORIZON] for o in origins])
    return valid_prediction_time(forecasts, truth, scale=series.std(0), per_member=True).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", default=["five"])
    parser.add_argument("--view", choices=["full", "first", "noisy"], default="full")
    parser.add_argument("--peer", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, default=Path("build/chaos"))
    options = parser.parse_args()
    groups = {"five": REFERENCE_SYSTEMS, "others": TSDYNAMICS_SYSTEMS}
    names = [name for argument in options.systems for name in groups.get(argument, [argument])]
    options.cache.mkdir(parents=True, exist_ok=True)
    if missing_names := [name for name in names if not (options.cache / f"{name}.npz").exists()]:
        # In a separate process, because tsdynamics and JAX crash when loaded together.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(generate_datasets, (missing_names, options.cache))
    peer_forecasters = [partial(forecast_with_peer, standardise=choice) for choice in (False, True)]
    forecasters, times = peer_forecasters if options.peer else [forecast_with_resdag], []
    for name in names:
        data, start = np.load(options.cache / f"{name}.npz"), time.process_time()
        steps = max(
            measure_valid_steps(f, data["series"], options.view, options.seed) for f in forecasters
        )
        times.append(steps * data["exponent_per_step"])
        print(
            f"{name:20} {times[-1]:5.1f}   ({time.process_time() - start:.0f} s of CPU)", flush=True
        )
    print(f"{'mean':20} {np.mean(times):5.1f}")


if __name__ == "__main__":
    main()
