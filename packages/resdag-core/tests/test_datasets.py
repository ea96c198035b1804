import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.interpolate import CubicSpline

from resdag import datasets

FEATURE_COUNTS = {
    "lorenz": 3,
    "rossler": 3,
    "mackey_glass": 1,
    "henon": 2,
    "lorenz96": 40,
    "kuramoto_sivashinsky": 64,
    "narma": 2,
}
parametrize_generators = pytest.mark.parametrize("name", FEATURE_COUNTS)


def generate_series(name, *args, **options):
    series = getattr(datasets, name)(*args, **options)
    return torch.cat(series, 2) if name == "narma" else series


def generate_float64(name, *args, seed=0, **options):
    return generate_series(name, *args, seed=seed, dtype=torch.float64, **options)[0].numpy()


def compute_lorenz_derivative(u, sigma=10, rho=28, beta=8 / 3):
    x, y, z = u
    return np.array([sigma * (y - x), rho * x - x * z - y, x * y - beta * z])


def compute_rossler_derivative(u, a=0.2, b=0.2, c=5.7):
    x, y, z = u
    return np.array([-y - z, x + a * y, b + x * z - c * z])


def compute_lorenz96_derivative(x, forcing=8, n_variables=None):
    return (np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + forcing


DERIVATIVES = {
    "lorenz": compute_lorenz_derivative,
    "rossler": compute_rossler_derivative,
    "lorenz96": compute_lorenz96_derivative,
}


def integrate_with_scipy(
    compute_derivative, initial_state, times, method="DOP853", tolerance=1e-12
):
    options = {"method": method, "t_eval": times, "rtol": tolerance, "atol": tolerance}
    return solve_ivp(compute_derivative, (times[0], times[-1]), initial_state, **options).y.T


@pytest.mark.parametrize(
    ("name", "dt", "options", "tolerance"),
    [
        ("lorenz", 0.02, {}, 1e-5),
        ("lorenz", 0.013, {"dt": 0.013, "sigma": 12, "rho": 35, "beta": 3}, 1e-5),
        ("rossler", 0.05, {}, 1e-6),
        ("rossler", 0.25, {"dt": 0.25, "a": 0.1, "b": 0.1, "c": 14}, 1e-3),
        ("lorenz96", 0.05, {}, 1e-2),
        ("lorenz96", 0.01, {"dt": 0.01, "forcing": 10, "n_variables": 5}, 1e-4),
    ],
)
def test_flows_match_scipy(name, dt, options, tolerance):
    series = generate_float64(name, 40, **options)
    parameters = {key: value for key, value in options.items() if key != "dt"}
    expected = integrate_with_scipy(
        lambda _, u: DERIVATIVES[name](u, **parameters), series[0], dt * np.arange(40)
    )
    assert np.abs(series - expected).max() < tolerance


@pytest.mark.parametrize(("tau", "dt"), [(17, 1.0), (30, 0.5), (17.33, 0.7)])
def test_mackey_glass_matches_method_of_steps(tau, dt):
    series, times = generate_float64("mackey_glass", 200, dt, tau)[:, 0], dt * np.arange(200)
    history = CubicSpline(times, series)

    def compute_derivative(t, x):
        return 0.2 * history(t - tau) / (1 + history(t - tau) ** 10) - 0.1 * x

    expected = integrate_with_scipy(
        compute_derivative, series[100:101], times[100:], tolerance=1e-9
    )
    assert np.abs(series[100:] - expected[:, 0]).max() < 1e-5


def test_kuramoto_sivashinsky_matches_stiff_solver():
    series = generate_float64("kuramoto_sivashinsky", 20, n_points=48)
    k = 2 * np.pi * np.fft.fftfreq(48, 22 / 48)

    def compute_derivative(_, u):
        modes = np.fft.fft(u)
        return np.fft.ifft((k**2 - k**4) * modes).real - u * np.fft.ifft(1j * k * modes).real

    expected = integrate_with_scipy(
        compute_derivative, series[0], 0.25 * np.arange(20), "LSODA", 1e-9
    )
    assert np.abs(series - expected).max() < 1e-3 < 0.1 < np.abs(series[-1] - series[0]).max()


def test_henon_satisfies_recurrence():
    x, y = generate_float64("henon", 500, 1.3, 0.25).T
    np.testing.assert_allclose(x[1:], 1 - 1.3 * x[:-1] ** 2 + y[:-1], atol=1e-14)
    np.testing.assert_allclose(y[1:], 0.25 * x[:-1], atol=1e-14)


@pytest.mark.parametrize(
    ("order", "step_count"), [(1, 3000), (2, 3000), (10, 1_000_000), (20, 50_000), (30, 50_000)]
)
def test_narma_satisfies_recurrence_with_redrawn_inputs(order, step_count):
    u, y = generate_float64("narma", step_count, order).T
    window_sum, previous = np.convolve(y, np.ones(order), "valid")[:-1], y[order - 1 : -1]
    input_term = 1.5 * u[1 : step_count - order + 1] * u[order:]
    value = (0.3 + min(0.05, 1 / order) * window_sum) * previous + input_term
    np.testing.assert_allclose(y[order:], np.tanh(value + 0.01) if order > 10 else value + 0.1)
    assert y.std() > 0.05
    assert 0 <= u.min() < u.max() <= 0.5
    assert u.mean() == pytest.approx(0.25, abs=0.01)


def test_narma_terminates_and_is_bounded_for_any_seed_and_length():
    for seed in range(300):
        y = generate_float64("narma", 1 + 67 * seed, seed=seed)[:, 1]
        assert len(y) == 1 + 67 * seed
        assert 0.1 < y.min() <= y.max() < 1.2


@parametrize_generators
def test_output_follows_length_dtype_and_seed(name):
    rng_state = torch.get_rng_state()
    series = generate_series(name, 30, seed=1)
    assert (series.shape, series.dtype) == ((1, 30, FEATURE_COUNTS[name]), torch.float32)
    assert torch.equal(series, generate_series(name, 30, seed=1, dtype=torch.float64).float())
    assert not torch.allclose(series, generate_series(name, 30, seed=2), atol=1e-3)
    assert torch.equal(rng_state, torch.get_rng_state())


@parametrize_generators
def test_default_seed_comes_from_global_generator(name):
    torch.manual_seed(3)
    first, second = generate_series(name, 5), generate_series(name, 5)
    torch.manual_seed(3)
    assert torch.equal(first, generate_series(name, 5))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("name", ["lorenz", "rossler", "mackey_glass", "henon"])
def test_first_sample_is_on_attractor(name):
    if name == "mackey_glass":  # the state is a window of past values
        series = generate_float64(name, 100_000)[:, 0]
        attractor = np.lib.stride_tricks.sliding_window_view(series, 18)
        initial_states = [generate_float64(name, 18, seed=seed)[:, 0] for seed in range(1, 9)]
    else:
        attractor = generate_float64(name, 100_000)
        initial_states = [generate_float64(name, 1, seed=seed) for seed in range(1, 9)]
    for initial_state in initial_states:
        assert np.abs((attractor - initial_state) / attractor.std(0)).max(1).min() < 0.05


@parametrize_generators
def test_invalid_common_arguments_raise(name):
    with pytest.raises(ValueError, match="n_timesteps must be at least 1"):
        generate_series(name, 0)
    with pytest.raises(TypeError, match="n_timesteps must be an integer"):
        generate_series(name, 10.5)
    with pytest.raises(TypeError, match="sed"):
        generate_series(name, 10, sed=0)
    with pytest.raises(TypeError, match="floating-point"):
        generate_series(name, 10, dtype=torch.int64)
    with pytest.raises(MemoryError, match="GB"):
        generate_series(name, 10**13)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("lorenz", {"dt": 0}, "dt must be positive"),
        ("rossler", {"dt": float("nan")}, "dt must be positive"),
        ("mackey_glass", {"tau": -1}, "tau must be positive"),
        ("lorenz96", {"n_variables": 3}, "at least 4"),
        ("kuramoto_sivashinsky", {"length": 200}, "n_points must be at least half"),
        ("narma", {"order": 0}, "order must be at least 1"),
        ("henon", {"a": 3}, "diverged"),
        ("rossler", {"a": 2}, "diverged"),
    ],
)
def test_invalid_system_parameters_raise_value_error(name, options, message):
    with pytest.raises(ValueError, match=message):
        generate_series(name, 10, seed=0, **options)


def estimate_lyapunov_exponent(advance_state, states, interval, interval_count):
    """Return the mean growth rate of a periodically renormalised perturbation of each column."""
    log_growths = []
    perturbation = np.random.default_rng(0).standard_normal(states.shape)
    for _ in range(interval_count):
        perturbed = states + 1e-7 * perturbation / np.linalg.norm(perturbation, axis=0)
        states, perturbed = np.hsplit(advance_state(np.hstack([states, perturbed])), 2)
        perturbation = perturbed - states
        log_growths.append(np.log(np.linalg.norm(perturbation, axis=0) / 1e-7).mean())
    return np.mean(log_growths[interval_count // 4 :]) / interval


@pytest.mark.parametrize(("name", "h"), [("lorenz", 0.01), ("rossler", 0.05)])
def test_flow_exponents_match_table(name, h):
    compute_derivative = DERIVATIVES[name]

    def advance_state(u):
        for _ in range(100):
            a = compute_derivative(u)
            b = compute_derivative(u + h / 2 * a)
            c = compute_derivative(u + h / 2 * b)
            u = u + h / 6 * (a + 2 * b + 2 * c + compute_derivative(u + h * c))
        return u

    table = pytest.importorskip("resdag.metrics").CANONICAL_LAMBDA_MAX
    states = generate_float64(name, 100, 1000 * h).T
    rate = estimate_lyapunov_exponent(advance_state, states, 100 * h, 60)
    assert rate == pytest.approx(table[name], rel=0.06)


@pytest.mark.parametrize("tau", [17, 23, 30])
def test_mackey_glass_exponents_match_table(tau):
    h = 0.125

    def advance_state(history):
        """Integrate over one delay interval by the trapezoidal rule."""
        delay_terms, values = 0.2 * history / (1 + history**10), [history[-1]]
        for pair in delay_terms[:-1] + delay_terms[1:]:
            values.append(((1 - 0.05 * h) * values[-1] + h / 2 * pair) / (1 + 0.05 * h))
        return np.array(values)

    table = pytest.importorskip("resdag.metrics").MACKEY_GLASS_LAMBDA
    segments = generate_float64("mackey_glass", 50 * 4000, h, tau).reshape(50, 4000)
    rate = estimate_lyapunov_exponent(advance_state, segments[:, : int(tau / h) + 1].T, tau, 300)
    assert rate == pytest.approx(table[tau], rel=0.06)
