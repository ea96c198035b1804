"""Times the gradient of a forecast beside a jitted JAX scan, and measures its memory.

Usage: gradients.py [float32|float64]
"""

import resource
import sys
import time
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import torch
from jax.experimental.sparse import BCOO

import resdag as rd

WARMUP_STEPS, HORIZON = 50, 200
DTYPE = torch.float64 if "float64" in sys.argv else torch.float32
jax.config.update("jax_enable_x64", torch.float64 == DTYPE)


def measure_added_megabytes():
    model = rd.models.classic_esn(500, 3, seed=0, dtype=DTYPE).requires_grad_()
    series = torch.randn(1, 100_000, 3, dtype=DTYPE)
    model(series[:, :10]).sum().backward()
    initial_bytes = psutil.Process().memory_info().rss
    model(series).square().mean().backward()
    return (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_bytes) / 1e6


def measure_seconds(function):
    function()
    durations, deadline = [], time.perf_counter() + 0.7
    while len(durations) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)


def compute_jax_loss(trained, frozen, indices, warmup):
    weights = frozen | trained
    matrix = BCOO(
        (weights["values"], indices),
        shape=(len(weights["bias"]),) * 2,
        indices_sorted=True,
        unique_indices=True,
    )

    def run_step(state, x):
        state = jnp.tanh(x @ weights["input"].T + weights["bias"] + (matrix @ state.T).T)
        return state, jnp.concatenate([x, state], 1) @ weights["readout"].T + weights["intercept"]

    def run_free_step(carry, _):
        carry = run_step(*carry)
        return carry, carry[1]

    state = jnp.zeros((warmup.shape[1], len(weights["bias"])), warmup.dtype)
    state, _ = jax.lax.scan(lambda state, x: (run_step(state, x)[0], None), state, warmup[:-1])
    _, forecast = jax.lax.scan(run_free_step, (state, warmup[-1]), length=HORIZON)
    return jnp.mean(forecast**2)


def compare_gradients(unit_count, batch_size, trains_all):
    model = rd.models.classic_esn(unit_count, 3, seed=0, dtype=DTYPE)
    (layer,), readout = model.reservoirs().values(), model.readouts()["output"]
    matrix = layer.weight_hh.to_sparse()
    tensors = {
        "values": matrix.values(),
        "input": layer.weight_feedback,
        "bias": layer.bias,
        "readout": readout.weight,
        "intercept": readout.bias,
    }
    weights = {name: jnp.array(x.clone().numpy()) for name, x in tensors.items()}
    trained = weights if trains_all else {k: weights[k] for k in ("readout", "intercept")}
    warmup = torch.randn(batch_size, WARMUP_STEPS, 3, dtype=DTYPE)
    arrays = jnp.array(matrix.indices().T.numpy()), jnp.array(warmup.transpose(0, 1).numpy())
    run_jax = partial(jax.jit(jax.grad(compute_jax_loss)), trained, weights, *arrays)
    (model if trains_all else readout).requires_grad_()

    def run_resdag():
        loss = model.forecast(warmup, horizon=HORIZON, no_grad=False).square().mean()
        return torch.autograd.grad(loss, parameters)

    with rd.layers.keep_sparse(model) if trains_all else nullcontext():
        parameters = [x for x in model.parameters() if x.requires_grad]
        np.testing.assert_allclose(run_resdag()[-2], run_jax()["readout"], rtol=1e-3, atol=1e-5)
        seconds = measure_seconds(run_resdag)
    jax_seconds = measure_seconds(lambda: jax.block_until_ready(run_jax()))
    print(
        f"| {'all weights' if trains_all else 'readout'} | {unit_count:,} | {batch_size} | "
        f"{1e3 * seconds:.2f} | {1e3 * jax_seconds:.2f} | {jax_seconds / seconds:.1f} |",
        flush=True,
    )


if __name__ == "__main__":
    megabytes = measure_added_megabytes()  # first, while the peak is low
    print(
        "| Trainable | Units | Batch | resdag (ms) | JAX (ms) | Ratio |\n|---|---|---|---|---|---|"
    )
    for trains_all in (False, True):
        for unit_count in (100, 500, 2000):
            for batch_size in (1, 32):
                compare_gradients(unit_count, batch_size, trains_all)
    print(f"Backpropagating 100,000 steps at 500 units adds {megabytes:.0f} MB to the peak memory")
