"""Times a step of predictive control of the Lorenz system, beside openreservoircomputing's.

Both controllers learn from the same experiment, and have the same size, horizon, penalties and warm
start. Neither has bounds, which openreservoircomputing lacks. Each steers its own plant.
"""

import runpy
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_enable_x64", True)

EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "docs/examples/lorenz_control.py")
SCALE, FIXED_POINT = EXAMPLE["SCALE"], EXAMPLE["FIXED_POINT"]
HORIZON, CONTROL_PENALTY, RATE_PENALTY = 20, 0.01, 0.05  # as in the example
RUN_COUNT, STEP_COUNT = 5, 150


def create_resdag_step(x, u, unit_count):
    controller = EXAMPLE["fit_controller"](SCALE * x, SCALE * u, unit_count, max_force=np.inf)

    def run_step(observation, is_first):
        if is_first:
            controller.warmup(x[-101:-1], u[-100:])
        return controller.compute_control(observation).item()

    return run_step


def create_peer_step(x, u, unit_count):
    from orc.control import ESNController, train_ESNController

    penalties = {"alpha_1": 1.0, "alpha_2": CONTROL_PENALTY, "alpha_3": RATE_PENALTY}
    model = ESNController(3, 1, unit_count, embedding_scaling=0.5, **penalties)
    model, states = train_ESNController(
        model, jnp.array(x[:-1]), jnp.array(u), jnp.array(x[1:]), 100
    )
    state = controls = None
    reference = jnp.tile(FIXED_POINT / SCALE, (HORIZON, 1))

    @jax.jit
    def compute_step(state, controls, observation):
        controls = model.compute_control(controls, state, reference)
        state = model.force(observation[None], controls[:1], state)[-1]
        return controls[0, 0], state, jnp.concatenate([controls[1:], controls[-1:]])

    def run_step(observation, is_first):
        nonlocal state, controls
        if is_first:
            state, controls = states[-1], jnp.zeros((HORIZON, 1))
        control, state, controls = compute_step(state, controls, observation)
        return float(control)

    return run_step


def measure_steps(run_step, initial_state):
    """Return each step's shortest time over several identical runs, and the final distance."""
    durations = np.empty((RUN_COUNT, STEP_COUNT))
    for run_durations in durations:
        state = initial_state
        for index in range(STEP_COUNT):
            start = time.perf_counter()
            control = run_step(state / SCALE, index == 0)
            run_durations[index] = time.perf_counter() - start
            state = EXAMPLE["advance_plant"](state, SCALE * control)
    milliseconds = 1e3 * durations.min(0)
    return np.median(milliseconds), milliseconds.mean(), np.linalg.norm(state - FIXED_POINT)


if __name__ == "__main__":
    states, forces = EXAMPLE["record_experiment"]()
    print(
        "| Units | Library | Median step (ms) | Mean (ms) | Final distance |\n|---|---|---|---|---|"
    )
    for unit_count in (200, 500, 1000):
        for name, create_step in (("resdag", create_resdag_step), ("orc", create_peer_step)):
            run_step = create_step(states / SCALE, forces / SCALE, unit_count)
            median, mean, distance = measure_steps(run_step, states[-1])
            print(
                f"| {unit_count:,} | {name} | {median:.2f} | {mean:.2f} | {distance:.2g} |",
                flush=True,
            )
