import math

import numpy as np
import pytest
import torch
import tsdynamics as ts
from scipy.integrate import solve_ivp

import resdag as rd
from resdag import dynamics, metrics

SEEDED_FLOAT64 = {"seed": 0, "dtype": torch.float64}


def test_flow_with_custom_parameters_matches_scipy():
    def compute_derivative(_, u):
        return 10 * (u[1] - u[0]), u[0] * (35 - u[2]) - u[1], u[0] * u[1] - 8 / 3 * u[2]

    orbit = dynamics.orbit("Lorenz", 100, 0.01, params={"rho": 35}, **SEEDED_FLOAT64)
    assert (orbit.series.shape, orbit.dt, orbit.variables) == ((1, 100, 3), 0.01, tuple("xyz"))
    series, options = orbit.series[0].numpy(), {"rtol": 1e-13, "atol": 1e-13, "max_step": 0.002}
    expected = solve_ivp(
        compute_derivative, (0, 1), series[0], "DOP853", np.arange(100) / 100, **options
    )
    assert np.abs(series - expected.y.T).max() < 1e-10


def test_map_satisfies_its_recurrence():
    orbit = dynamics.orbit(ts.systems.Henon(), 50, **SEEDED_FLOAT64)
    x, y = orbit.series[0].T
    torch.testing.assert_close(x[1:], 1 - 1.4 * x[:-1] ** 2 + y[:-1])
    assert (len(x), orbit.dt, orbit.lambda_max) == (50, 1, pytest.approx(0.4192, rel=0.01))


def test_mackey_glass_satisfies_its_equation_and_tabulated_exponent():
    orbit = dynamics.orbit("MackeyGlass", 2000, 0.25, **SEEDED_FLOAT64)
    x = orbit.series[0, :, 0].numpy()
    derivative = 0.2 * x[:-68] / (1 + x[:-68] ** 10) - 0.1 * x[68:]
    simpson = (derivative[:-2] + 4 * derivative[1:-1] + derivative[2:]) * 0.25 / 3
    assert np.abs(x[70:] - x[68:-2] - simpson).max() < 1e-6 < 0.2 < x.std()
    assert orbit.lambda_max == pytest.approx(metrics.MACKEY_GLASS_LAMBDA[17], rel=0.06)


@pytest.mark.parametrize(("name", "period"), [("Lorenz", 0.76), ("Rossler", 5.9)])
def test_default_dt_and_exponent_scale_with_the_period(name, period):
    orbit = dynamics.orbit(name, 1)
    assert orbit.dt == pytest.approx(period / 40, rel=0.1)
    assert orbit.lambda_max == pytest.approx(metrics.largest_lyapunov(name.lower()), rel=0.06)


@pytest.mark.parametrize("name", ["Chen", "Ikeda", "IkedaDelay", "OrnsteinUhlenbeck"])
def test_seed_determines_the_initial_condition_in_every_family(name):
    first, same_seed, other_seed = (
        dynamics.orbit(name, 200, seed=seed).series for seed in (1, 1, 2)
    )
    assert first.dtype == torch.float64
    assert torch.equal(first, same_seed)
    assert (first - other_seed).std() > 0.1 * first.std()


def test_default_dt_resolves_bursts():
    x = dynamics.orbit("LiuChen", 2000, **SEEDED_FLOAT64).series[0]
    assert (x.diff(dim=0).std(0) / x.std(0)).max() < 0.8


def test_delay_equation_starts_in_the_basin_of_attraction():
    for seed in range(10):
        assert 1 < dynamics.orbit("PiecewiseCircuit", 400, seed=seed).series.abs().max() < 3


def test_discontinuous_equations_use_default_tolerances_and_warn():
    with pytest.warns(RuntimeWarning, match="cannot be integrated at strict tolerances"):
        assert dynamics.orbit("StickSlipOscillator", 2000, seed=0).series.std() > 0


def test_forcing_phase_is_omitted():
    orbit = dynamics.orbit("Duffing", 1000, seed=0)
    assert (orbit.variables, orbit.series.shape) == (("x", "y"), (1, 1000, 2))
    assert orbit.series.abs().max() < 5


def test_ic_selects_the_attractor_without_modifying_the_system():
    system = ts.systems.Lorenz(rho=10)
    for sign in (1, -1):
        orbit = dynamics.orbit(system, 5, ic=[5 * sign, 5 * sign, 9], **SEEDED_FLOAT64)
        assert orbit.series[0, -1, 0] == pytest.approx(sign * math.sqrt(24))
        assert orbit.lambda_max == pytest.approx(-0.5955, abs=0.01)
    assert system.ic is None


def test_system_names_filters_by_family():
    assert {"Lorenz", "Henon", "MackeyGlass"} < set(dynamics.system_names())
    assert "MackeyGlass" in dynamics.system_names("dde")
    assert "Henon" not in dynamics.system_names("ode")
    with pytest.raises(ValueError, match="family"):
        dynamics.system_names("flows")


@pytest.mark.parametrize(
    ("system", "options", "error", "message"),
    [
        ("Lorentz", {}, ValueError, "Lorenz"),
        (3, {}, TypeError, "got int"),
        ("Lorenz", {"params": {"roh": 3}}, ValueError, "roh"),
        ("Lorenz", {"dt": -1}, ValueError, "dt must be positive"),
        ("Lorenz", {"n_timesteps": 10**13}, MemoryError, "GB"),
        ("Henon", {"dt": 0.1}, ValueError, "is a map"),
        ("Henon", {"params": {"a": 5}}, ValueError, "Henon diverged"),
    ],
)
def test_orbit_rejects_invalid_arguments(system, options, error, message):
    with pytest.raises(error, match=message):
        dynamics.orbit(system, **{"n_timesteps": 10} | options)


def test_lorenz_spectrum_and_dimension_match_reference_values():
    spectrum = dynamics.lyapunov_spectrum("Lorenz")
    np.testing.assert_allclose(spectrum, [0.9056, 0, -14.572], atol=0.02)
    assert metrics.kaplan_yorke_dimension(spectrum) == pytest.approx(2.062, abs=0.005)
    with pytest.raises(ValueError, match="stochastic"):
        dynamics.lyapunov_spectrum("DoubleWell")


def test_largest_lyapunov_forwards_options_for_a_system():
    assert metrics.largest_lyapunov(ts.systems.Logistic(r=4)) == pytest.approx(math.log(2), 0.01)
    options = {"final_time": 50, "transient": 1, "dt": 0.05, "ic": [1, 1, 1]}
    expected = ts.analysis.lyapunov_spectrum(ts.systems.Lorenz(), k=1, **options)[0]
    assert metrics.largest_lyapunov(ts.systems.Lorenz(), **options) == expected
    with pytest.raises((TypeError, ValueError), match="final_tim"):
        metrics.largest_lyapunov(ts.systems.Lorenz(), final_tim=5)


def test_largest_lyapunov_estimates_from_data():
    x = rd.datasets.henon(4000, **SEEDED_FLOAT64)[..., :1]
    assert metrics.largest_lyapunov(x, from_="data", dt=0.5) == pytest.approx(2 * 0.4192, rel=0.06)
    series, options = x.flatten().numpy(), {"dt": 1, "method": "rosenstein", "fit": (1, 6)}
    expected = float(ts.analysis.lyapunov_from_data(series, **options))
    assert metrics.largest_lyapunov(series, from_="data", **options) == expected
    with pytest.raises(TypeError, match="metod"):
        metrics.largest_lyapunov(series, from_="data", dt=1, metod="kantz")


def test_estimate_from_noise_warns():
    noise = np.random.default_rng(0).standard_normal(1000)
    with pytest.warns(RuntimeWarning, match="unreliable"):
        metrics.largest_lyapunov(noise, from_="data", dt=1, method="rosenstein")


def test_attractor_dimension_is_scale_invariant_and_embeds_one_channel():
    lorenz = rd.datasets.lorenz(8000, dt=0.1, **SEEDED_FLOAT64) * torch.tensor([1, 1e-4, 1e4])
    assert dynamics.attractor_dimension(lorenz) == pytest.approx(2.05, abs=0.1)
    henon = rd.datasets.henon(5000, **SEEDED_FLOAT64)[0, :, 0]
    assert dynamics.attractor_dimension(henon) == pytest.approx(1.22, abs=0.1)


def fit_reservoir(series):
    width = series.shape[2]
    x, scale = rd.reservoir_input(width, torch.float64), 0.3 / series[0].std(0)
    layer = rd.ESNLayer(150, width, spectral_radius=0.2, feedback_scale=scale, seed=0).double()
    model = rd.ESNModel(x, rd.RidgeReadoutLayer(150, width, alpha=1e-12).double()(layer(x)))
    rd.ESNTrainer(model).fit(series[:, :100], series[:, 100:-1], series[:, 101:])
    return model


def test_score_systems_scores_chaotic_systems_and_reports_skip_reasons(capsys):
    systems = ["Lorenz", "Henon", "VanDerPol", "DoubleWell", ts.systems.Logistic(r=9)]
    survey = dynamics.score_systems(fit_reservoir, systems, train_steps=3000, origins=3)
    assert {name: len(t) for name, t in survey.valid_times.items()} == {"Lorenz": 3, "Henon": 3}
    assert 4 < survey.mean < 30
    for name, reason in {"VanDerPol": "no chaos", "DoubleWell": "stoch", "Logistic": "div"}.items():
        assert reason in survey.skipped[name] in str(survey)
    assert "5/5" in capsys.readouterr().err


class ExactHenonForecaster:
    """Iterates the Henon map exactly, and adds an error of 1 from step 12 on."""

    def fit(self, series):
        assert (series.shape, vars(self)) == ((500, 2), {})
        self.series = series

    def forecast(self, horizon, history):
        steps = [history[:, -1]]
        for _ in range(horizon):
            x, y = steps[-1].T
            steps.append(torch.stack([1 - 1.4 * x * x + y, 0.3 * x], 1))
        return torch.stack(steps[1:], 1) + (torch.arange(horizon) >= 12)[:, None]


def test_score_systems_copies_the_estimator_and_returns_lyapunov_times(capsys):
    forecaster = ExactHenonForecaster()
    survey = dynamics.score_systems(forecaster, ["Henon"], train_steps=500, progress=False)
    assert survey.mean == pytest.approx(12 * 0.4192, rel=0.01)
    assert (vars(forecaster), capsys.readouterr().err) == ({}, "")


def test_score_systems_skips_a_drifting_system():
    survey = dynamics.score_systems(None, ["Chirikov"], train_steps=100, origins=50, progress=False)
    assert "drifts" in survey.skipped["Chirikov"]
    assert math.isnan(survey.mean)


def test_score_systems_rejects_invalid_names_and_annotates_errors():
    with pytest.raises(ValueError, match="Lorenz"):
        dynamics.score_systems(None, ["Henon", "Lorentz"])
    with pytest.raises(ValueError, match="keys of dt must be among the systems"):
        dynamics.score_systems(None, ["Henon"], dt={"Lorenz": 0.01})
    with pytest.raises(ZeroDivisionError, match="While forecasting Henon"):
        dynamics.score_systems(lambda _: 1 / 0, ["Henon"], progress=False)


def test_system_names_ignore_case():
    assert dynamics.orbit("hENON", 5, seed=0).name == "Henon"
    with pytest.raises(ValueError, match="once each"):
        dynamics.score_systems(None, ["henon"], dt={"Henon": 1, "HENON": 1})
