"""The same ESN in each library: equal size, mean degree, spectral radius, leak rate, alpha.

Each adapter has `fit()`, `forecast(steps)`, `run_driven(steps)` and, if the library supports it,
`forecast_batch(batch_size, steps)`. All use float64, the only dtype that two of them support.
"""

import warnings
from dataclasses import dataclass

import jax
import numpy as np
import torch

import resdag as rd

jax.config.update("jax_enable_x64", True)
WASHOUT_STEPS, WARMUP_STEPS = 100, 10


@dataclass(frozen=True)
class Network:
    size: int
    topology: str = "default"  # or "erdos_renyi" or "dense"; peers use a random or a dense matrix
    channel_count: int = 3
    training_steps: int = 10_000
    alpha: float = 1e-6
    dtype: torch.dtype = torch.float64

    @property
    def density(self):
        return 1.0 if self.topology == "dense" else 10 / self.size

    def generate_series(self, steps=None):
        steps = steps or self.training_steps + WASHOUT_STEPS + 1
        if self.channel_count <= 3:
            x = rd.datasets.lorenz(steps, seed=0, dtype=torch.float64)[0, :, : self.channel_count]
        else:
            x = rd.datasets.lorenz96(
                steps, n_variables=self.channel_count, seed=0, dtype=torch.float64
            )[0]
        return ((x - x.mean(0)) / x.std(0)).numpy()


class Resdag:
    name = "resdag"

    def __init__(self, network, x, seed=0):
        topology = {"default": None, "erdos_renyi": ("erdos_renyi", {"p": network.density})}
        options = {
            "topology": topology.get(network.topology, network.topology),
            "dtype": network.dtype,
        }
        feedback = rd.reservoir_input(network.channel_count, network.dtype)
        self.layer = rd.ESNLayer(
            network.size, network.channel_count, leak_rate=0.6, seed=seed, **options
        )
        readout = rd.RidgeReadoutLayer(
            network.size, network.channel_count, alpha=network.alpha, dtype=network.dtype
        )
        self.model = rd.ESNModel(feedback, readout(self.layer(feedback)))
        self.x = torch.tensor(x, dtype=network.dtype)[None]
        self.warmup_inputs = self.x[:, :WARMUP_STEPS]

    def fit(self):
        x = self.x
        rd.ESNTrainer(self.model).fit(
            x[:, :WASHOUT_STEPS], x[:, WASHOUT_STEPS:-1], x[:, WASHOUT_STEPS + 1 :]
        )

    def forecast(self, steps):
        return self.model.forecast(self.warmup_inputs, horizon=steps)

    def forecast_batch(self, batch_size, steps):
        return self.model.forecast(
            self.x[0, : batch_size * WARMUP_STEPS].unflatten(0, (batch_size, -1)), horizon=steps
        )

    def run_driven(self, steps):
        return self.model(self.x[:, :steps])


class Rclib:
    name = "rclib"

    def __init__(self, network, x):
        from rclib import ESN, readouts, reservoirs

        self.model, self.x = ESN(), x
        self.model.add_reservoir(
            reservoirs.RandomSparse(network.size, 0.9, network.density, 0.6, include_bias=True)
        )
        self.model.set_readout(readouts.Ridge(network.alpha, include_bias=True))

    def fit(self):
        self.model.fit(self.x[:-1], self.x[1:], washout_len=WASHOUT_STEPS)

    def forecast(self, steps, start=0):
        self.model.reset_reservoirs()
        return self.model.predict_generative(self.x[start : start + WARMUP_STEPS], steps)

    def forecast_batch(self, batch_size, steps):
        return [self.forecast(steps, member * WARMUP_STEPS) for member in range(batch_size)]

    def run_driven(self, steps):
        return self.model.predict(self.x[:steps])


class Orc:
    name = "openreservoircomputing"

    def __init__(self, network, x):
        import equinox
        from orc.forecaster import ESNForecaster, train_RCForecaster

        density = min(network.density, 0.999)  # it fails at 1
        options = {"leak_rate": 0.6, "Wr_density": density, "Wr_spectral_radius": 0.9}
        with warnings.catch_warnings(action="ignore"):
            self.model = jax.block_until_ready(
                ESNForecaster(network.channel_count, network.size, **options)
            )
        self.x, self.alpha, self.zero_state = (
            jax.numpy.asarray(x),
            network.alpha,
            jax.numpy.zeros((1, network.size)),
        )
        self.warmup_inputs, self.train_forecaster = self.x[:WARMUP_STEPS], train_RCForecaster

        def forecast(model, steps, warmup_inputs):
            return model.forecast_from_IC(steps, warmup_inputs)

        def forecast_batch(model, steps, warmup_batch):
            return jax.vmap(lambda warmup_inputs: forecast(model, steps, warmup_inputs))(
                warmup_batch
            )

        def run_driven(model, series):
            return jax.vmap(model.readout.readout)(model.force(series, self.zero_state))

        self.compiled_forecast, self.compiled_run_driven = (
            equinox.filter_jit(forecast),
            equinox.filter_jit(run_driven),
        )
        self.compiled_forecast_batch = equinox.filter_jit(forecast_batch)

    def fit(self):
        trained = self.train_forecaster(
            self.model, self.x[:-1], self.x[1:], spinup=WASHOUT_STEPS, beta=self.alpha
        )
        self.model = jax.block_until_ready(trained[0])

    def forecast(self, steps):
        return self.compiled_forecast(self.model, steps, self.warmup_inputs).block_until_ready()

    def forecast_batch(self, batch_size, steps):
        warmup_batch = self.x[: batch_size * WARMUP_STEPS].reshape(batch_size, WARMUP_STEPS, -1)
        return self.compiled_forecast_batch(self.model, steps, warmup_batch).block_until_ready()

    def run_driven(self, steps):
        return self.compiled_run_driven(self.model, self.x[:steps]).block_until_ready()


class Reservoirpy:
    name = "reservoirpy"

    def __init__(self, network, x, node=None):
        from reservoirpy.nodes import Reservoir, Ridge

        options = {"rc_connectivity": network.density, "input_connectivity": 1.0, "seed": 0}
        self.node = node or Reservoir(network.size, lr=0.6, sr=0.9, **options)
        self.node.initialize(x)
        self.model, self.x = self.node >> Ridge(network.alpha), x

    def fit(self):
        with warnings.catch_warnings(action="ignore"):
            self.model.fit(self.x[:-1], self.x[1:], warmup=WASHOUT_STEPS)

    def forecast(self, steps):
        samples = [self.model.run(self.x[:WARMUP_STEPS])[-1]]
        for _ in range(steps - 1):
            samples.append(self.model.step(samples[-1]))
        return np.stack(samples)

    def run_driven(self, steps):
        return self.model.run(self.x[:steps])


PEERS = (Rclib, Orc, Reservoirpy)


def run_torch_loop(layer, readout, x, steps, is_observed=lambda t: t < WARMUP_STEPS):
    """Run the baseline without a library: the cell's torch step in a Python loop."""
    state, outputs = x.new_zeros(len(x), layer.cell.state_size), []
    for t in range(steps):
        drive = layer.cell.project_inputs([x[:, t] if is_observed(t) else outputs[-1]])
        features, state = layer.cell(drive, state)
        outputs.append(readout(features))
    return torch.stack(outputs, 1)
