"""Times a forecast on the GPU beside an eager torch loop and a jitted JAX scan of the same network.

JAX is compared only if it, too, sees a GPU (`pip install "jax[cuda13]"`).
"""

import argparse
from functools import partial

import jax
import torch
from contenders import WARMUP_STEPS, Network, Resdag, run_torch_loop
from jax.experimental.sparse import BCOO
from speed import measure_seconds

FORECAST_CASES = [(500, 1), (500, 256), (500, 4096), (2000, 1), (20_000, 1)]  # units and batch size
FIT_SIZE, FIT_ROW_COUNT = 8000, 20_000


def jax_forecast(model, layer, x, steps, sparse):
    (readout,) = model.readouts().values()
    tensors = (
        layer.weight_hh.to_dense(),
        layer.cell.weight_feedback,
        layer.cell.bias,
        *readout.parameters(),
    )
    w, *others, priming = (
        jax.numpy.asarray(t.cpu().clone().numpy()) for t in (*tensors, x.permute(1, 2, 0))
    )

    @jax.jit
    def run(w, w_fb, bias, w_out, b_out, priming):
        def advance(h, x):
            h = h + layer.leak_rate * (jax.numpy.tanh(w @ h + w_fb @ x + bias[:, None]) - h)
            return h, w_out @ h + b_out[:, None]

        def feed_back(carry, _):
            carry = advance(*carry)
            return carry, carry[1]

        h, y = jax.lax.scan(advance, jax.numpy.zeros((len(bias), len(x))), priming)
        return jax.lax.scan(feed_back, (h, y[-1]), length=steps - 1)[1]

    w = BCOO.fromdense(w) if sparse else w
    return lambda: run(w, *others, priming).block_until_ready()


def time_fit(device):
    """Compare a fit with its Gram product and Cholesky factorization alone."""
    ours = Resdag(net := Network(FIT_SIZE, training_steps=FIT_ROW_COUNT), net.generate_series())
    ours.model, ours.x = ours.model.to(device), ours.x.to(device)
    rows = torch.randn(FIT_ROW_COUNT, FIT_SIZE, dtype=torch.float64, device=device)
    fit_time = measure_seconds(lambda: (ours.fit(), ours.x[0, 0].cpu()))
    bound = measure_seconds(lambda: torch.linalg.cholesky(rows.T @ rows)[0].cpu())
    print(f"fit of {FIT_SIZE} units: {fit_time:.2f} s, {fit_time / bound:.1f} times the algebra")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()
    device, steps = torch.device(arguments.device), arguments.steps
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else device)
    for size, batch in FORECAST_CASES:
        ours = Resdag(net := Network(size), net.generate_series(batch * WARMUP_STEPS + 1))
        model, x = (
            ours.model.to(device),
            ours.x[0, : batch * WARMUP_STEPS].unflatten(0, (batch, -1)).to(device),
        )
        (readout,) = model.readouts().values()
        readout.fitted.fill_(True)  # the weights' values do not change the time
        runs = {
            "resdag": partial(model.forecast, x, horizon=steps),
            "torch loop": partial(run_torch_loop, ours.layer, readout, x, WARMUP_STEPS + steps - 1),
        }
        times = {name: measure_seconds(lambda run=run: run().cpu()) for name, run in runs.items()}
        if (jax.default_backend() == "cpu") == (device.type == "cpu"):
            scans = (jax_forecast(model, ours.layer, x, steps, sparse) for sparse in (True, False))
            times["JAX scan"] = min(map(measure_seconds, scans))
        figures = ", ".join(
            f"{n} {1000 * t:.1f} ms ({t / times['resdag']:.1f}x)" for n, t in times.items()
        )
        print(f"{size} units, batch {batch}: {figures}; {model.explain()}")
    time_fit(device)


if __name__ == "__main__":
    main()
