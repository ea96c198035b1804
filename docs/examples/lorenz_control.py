"""Learns a forced Lorenz system from data, and holds it at one of its unstable fixed points."""

import numpy as np
import torch

import resdag as rd

DT, MAX_FORCE, SCALE = 0.02, 20.0, 20.0
FIXED_POINT = np.array([72**0.5, 72**0.5, 27.0])


def advance_plant(state, force):
    """Take one Runge-Kutta step of the Lorenz equations, with a force on the second coordinate."""

    def compute_derivative(point):
        x, y, z = point
        return np.array([10 * (y - x), x * (28 - z) - y + force, x * y - 8 / 3 * z])

    k1 = compute_derivative(state)
    k2 = compute_derivative(state + DT / 2 * k1)
    k3 = compute_derivative(state + DT / 2 * k2)
    k4 = compute_derivative(state + DT * k3)
    return state + DT / 6 * (k1 + 2 * (k2 + k3) + k4)


def record_experiment(step_count=5000, seed=0):
    """Apply random forces. Return the `step_count + 1` states, and the forces between them."""
    forces = np.random.default_rng(seed).uniform(-MAX_FORCE, MAX_FORCE, (step_count, 1))
    states = [np.array([1.0, 1.0, 20.0])]
    for (force,) in forces:
        states.append(advance_plant(states[-1], force))
    return np.array(states), forces


def fit_controller(states, forces, unit_count=200, max_force=MAX_FORCE):
    """Fit a model in units of `SCALE`, and return a controller that has seen the experiment."""
    x, u = (torch.tensor(values[None] / SCALE) for values in (states, forces))
    model = rd.models.classic_esn(
        unit_count, 3, input_size=1, spectral_radius=0.3, input_scale=0.1, seed=0, dtype=x.dtype
    )
    rd.ESNTrainer(model).fit((x[:, :100], u[:, :100]), (x[:, 100:-1], u[:, 100:]), x[:, 101:])
    controller = rd.control.PredictiveController(
        model,
        horizon=20,
        reference=FIXED_POINT / SCALE,
        bounds=(-max_force / SCALE, max_force / SCALE),
        control_penalty=0.01,
        rate_penalty=0.05,
    )
    controller.warmup(x[0, -101:-1], u[0, -100:])
    return controller


if __name__ == "__main__":
    states, forces = record_experiment()
    controller, state = fit_controller(states, forces), states[-1]
    distances, applied_forces = [], []
    for _ in range(250):
        applied_forces.append(SCALE * controller.compute_control(state / SCALE).item())
        state = advance_plant(state, applied_forces[-1])
        distances.append(np.linalg.norm(state - FIXED_POINT))
    print(f"Distance from the fixed point at the start: {distances[0]:.3g}")
    print(f"Largest distance in the last 100 steps: {max(distances[-100:]):.3g}")
    print(f"Largest force: {np.abs(applied_forces).max():.3g}")
