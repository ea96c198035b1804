import copy
import pickle
import random
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

from resdag import ESN, ESNModel
from resdag.datasets import lorenz
from resdag.engine import torch_only
from resdag.forecaster.summary import SeriesSummary, detect_seasons
from resdag.layers import ESNCell

FIXED_SETTINGS = {
    "spectral_radius": 0.5,
    "leak_rate": 1.0,
    "feedback_scale": 0.5,
    "bias_scale": 1.0,
}


def create_fixed_esn(**options):
    return ESN(**{"reservoir_size": 40, "alpha": 1e-8, "seed": 0, **FIXED_SETTINGS, **options})


def generate_sinusoids(step_count, start=0):
    time = np.arange(start, start + step_count)
    return np.stack([5 + np.sin(0.3 * time), 200 * np.cos(0.3 * time)], 1)


def generate_noise(step_count, seed=0):
    return np.random.default_rng(seed).normal(size=step_count)


def generate_driven_series(step_count):
    drivers, series = generate_noise(step_count), np.zeros(step_count)
    for t in range(1, step_count):
        series[t] = 0.5 * series[t - 1] + drivers[t]
    return series, drivers


@pytest.fixture(scope="module")
def fitted_esn():
    return create_fixed_esn().fit(generate_sinusoids(400))


@pytest.fixture(scope="module")
def seasonal_fit():
    time = np.arange(1100)
    seasonal_pattern = np.random.default_rng(1).normal(size=30)
    noise_free = 10 + 0.02 * time + seasonal_pattern[time % 30]
    series = noise_free + 0.2 * generate_noise(1100)
    return ESN(30, seed=0).fit(series[:700]), series, noise_free


def test_search_forecasts_lorenz_for_ten_lyapunov_times():
    series = lorenz(4000, seed=0, dtype=torch.float64)[0]
    esn = ESN(200, seed=0).fit(series[:3000])
    assert ((esn.forecast(560) - series[3000:3560]) / series.std(0)).abs().max() < 0.3
    assert esn.scores["trials"] > 5
    assert esn.scores["error"] < 1e-4 * esn.scores["naive_error"]


def test_trend_and_season_are_detected_and_extrapolated(seasonal_fit):
    esn, _, noise_free = seasonal_fit
    assert esn.settings["trend"]
    assert esn.settings["season"] % 30 == 0
    assert np.abs(esn.forecast(300) - noise_free[700:1000]).mean() < 0.3
    assert esn.model.explain().startswith("fused")


def test_specified_season_is_used():
    series = np.tile(generate_noise(9), 30)
    esn = ESN(10, season=9, seed=0).fit(series[:200])
    assert esn.settings["season"] == 9
    np.testing.assert_allclose(esn.forecast(70), series[200:], atol=1e-6)


def test_seasonal_phase_is_inferred_from_history(seasonal_fit):
    esn, series, noise_free = seasonal_fit
    assert np.abs(esn.forecast(30, series[317:911]) - noise_free[911:941]).mean() < 0.25
    with pytest.raises(ValueError, match=r"history must have at least \d+ samples.*got 12"):
        esn.forecast(5, series[:12])


def test_intervals_have_nominal_coverage(seasonal_fit):
    esn, series, _ = seasonal_fit
    origins = range(700, 1080, 10)
    histories = np.stack([series[origin - 600 : origin, None] for origin in origins])
    targets = np.stack([series[origin : origin + 20, None] for origin in origins])
    for level in (0.5, 0.9):
        lower, upper = esn.forecast_interval(20, level, histories)
        assert ((lower <= targets) & (targets <= upper)).mean() == pytest.approx(level, abs=0.08)


def test_random_walk_interval_width_grows_with_square_root_of_lead_time():
    lower, upper = (
        create_fixed_esn(alpha=1e9, trend=False)
        .fit(generate_noise(4000).cumsum())
        .forecast_interval(16)
    )
    assert (upper - lower)[[0, 15]] / 2 == pytest.approx([1.645, 4 * 1.645], rel=0.2)


def test_specified_settings_skip_the_search(fitted_esn, capsys):
    assert fitted_esn.scores["trials"] == 0
    assert (
        fitted_esn.settings.items()
        >= {**FIXED_SETTINGS, "alpha": 1e-8, "reservoir_size": 40}.items()
    )
    assert fitted_esn.model.readouts()["output"].alpha == 1e-8
    fitted_esn.summary()
    assert "naive" in capsys.readouterr().out


def test_model_property_reproduces_the_forecast(fitted_esn):
    assert isinstance(fitted_esn.model, ESNModel)
    assert fitted_esn.model.explain().startswith("fused")
    model_forecast = copy.deepcopy(fitted_esn.model).forecast(
        torch.tensor(generate_sinusoids(400))[None], horizon=30
    )
    np.testing.assert_array_equal(model_forecast[0], fitted_esn.forecast(30))
    np.testing.assert_allclose(model_forecast[0], generate_sinusoids(30, 400), atol=1e-3)


def test_fused_and_torch_backends_match(seasonal_fit):
    esn, series, _ = seasonal_fit
    history = series[:200].copy()
    history[[50, 150, 199]] = np.nan
    with torch_only():
        reference = esn.forecast(10, history)
    np.testing.assert_allclose(esn.forecast(10, history), reference, atol=1e-8)


def test_unstable_forecast_is_clamped_to_training_range():
    series = generate_noise(80)
    forecast = (
        create_fixed_esn(spectral_radius=1.5, alpha=0, washout=0).fit(series).forecast(20_000)
    )
    margin = 0.2501 * np.ptp(series)
    assert series.min() - margin <= forecast.min() < forecast.max() <= series.max() + margin


def test_non_negative_series_has_non_negative_forecast():
    esn = create_fixed_esn().fit(np.random.default_rng(0).poisson(0.5, 100))
    assert esn.forecast(500).min() >= 0
    assert esn.forecast_interval(500)[0].min() == 0


@pytest.mark.parametrize("convert_series", [np.ndarray.tolist, torch.tensor, lambda x: x[None]])
def test_input_formats_give_identical_forecasts(fitted_esn, convert_series):
    series = convert_series(generate_sinusoids(400))
    forecast = create_fixed_esn().fit(series).forecast(9)
    assert isinstance(forecast, torch.Tensor) == isinstance(series, torch.Tensor)
    assert forecast.ndim == np.ndim(series)
    np.testing.assert_array_equal(forecast.reshape(9, 2), fitted_esn.forecast(9))


def test_integer_and_float32_inputs_match_float64():
    counts = np.round(generate_sinusoids(200)[:, 1])
    expected = create_fixed_esn().fit(counts).forecast(5)
    np.testing.assert_array_equal(
        create_fixed_esn().fit(counts.astype(np.int16)).forecast(5), expected
    )
    float32_forecast = create_fixed_esn().fit(torch.tensor(counts, dtype=torch.float32)).forecast(5)
    assert torch.equal(float32_forecast, torch.tensor(expected, dtype=torch.float32))


def test_constant_columns_stay_constant():
    forecast = (
        create_fixed_esn().fit(np.c_[generate_sinusoids(300), np.full(300, 0.1)]).forecast(50)
    )
    np.testing.assert_array_equal(forecast[:, 2], 0.1)
    np.testing.assert_allclose(forecast[:, :2], generate_sinusoids(50, 300), atol=1e-2)
    np.testing.assert_array_equal(ESN(5, seed=0).fit([7] * 30).forecast(3), 7)


def test_runs_are_fitted_independently():
    runs = [
        generate_sinusoids(150),
        generate_sinusoids(1),
        generate_sinusoids(60, 1003),
        generate_sinusoids(90, 507),
    ]
    np.testing.assert_allclose(
        create_fixed_esn(washout=25).fit(runs).forecast(20), generate_sinusoids(20, 597), atol=1e-3
    )


def test_missing_values_are_imputed_and_excluded_from_targets(fitted_esn):
    series = generate_sinusoids(600)
    series[100:140], series[300, 0], series[450:455, 1], series[-4:] = (np.nan,) * 4
    np.testing.assert_allclose(
        create_fixed_esn().fit(series).forecast(20), generate_sinusoids(20, 600), atol=1e-2
    )
    batch = np.stack([series, generate_sinusoids(600)])
    np.testing.assert_allclose(
        fitted_esn.forecast(20, batch), [generate_sinusoids(20, 600)] * 2, atol=1e-2
    )
    assert np.isnan(series).sum() == 94


def test_drivers_are_causal_and_validated():
    series, drivers = generate_driven_series(520)
    esn = create_fixed_esn().fit(series[:500], drivers[:500])
    forecast = esn.forecast(20, drivers=drivers[500:])
    np.testing.assert_allclose(forecast, series[500:], atol=1e-4)
    response = esn.forecast(20, drivers=drivers[500:] + (np.arange(20) == 7)) - forecast
    np.testing.assert_array_equal(response[:7], 0)
    assert response[7:9] == pytest.approx([1, 0.5], abs=1e-3)
    history_forecast = esn.forecast(9, series[:300], drivers[:300], drivers[300:309])
    np.testing.assert_allclose(history_forecast, series[300:309], atol=1e-4)
    for arguments, message in [
        ({}, "drivers must have 1 column"),
        ({"drivers": drivers[:3]}, "must have 5 rows"),
        ({"drivers": [0, 0, np.nan, 0, 0]}, "NaN in row 2"),
        ({"history": series, "drivers": drivers}, "history_drivers must have 1 column"),
        ({"history": series, "history_drivers": drivers[1:]}, "a row for each"),
    ]:
        with pytest.raises(ValueError, match=message):
            esn.forecast(5, **arguments)


def test_forecast_is_unaffected_by_later_calls_and_input_mutation():
    series = generate_sinusoids(300)
    esn = create_fixed_esn().fit(series)
    expected = esn.forecast(10)
    series[:] = 0
    esn.forecast(10, generate_sinusoids(100, 7))
    esn.model(torch.ones(1, 3, 2, dtype=torch.float64))
    np.testing.assert_array_equal(esn.forecast(50)[:10], expected)


def test_seed_is_reproducible_and_preserves_global_rng_states(fitted_esn):
    def get_rng_states():
        return (
            torch.get_rng_state().tolist(),
            pickle.dumps(np.random.get_state()),  # noqa: NPY002
            random.getstate(),
        )

    initial_rng_states = get_rng_states()
    np.testing.assert_array_equal(
        create_fixed_esn().fit(generate_sinusoids(400)).forecast(9), fitted_esn.forecast(9)
    )
    assert get_rng_states() == initial_rng_states
    assert (
        create_fixed_esn(seed=1).fit(generate_sinusoids(400)).forecast(9) != fitted_esn.forecast(9)
    ).any()


def test_cell_receives_only_supported_settings():
    esn = ESN(cell=("ngrc", {"delays": 2}), seed=0).fit(generate_sinusoids(300))
    np.testing.assert_allclose(esn.forecast(20), generate_sinusoids(20, 300), atol=1e-3)
    assert not esn.settings.keys() & {"reservoir_size", "leak_rate"}
    with pytest.raises(ValueError, match="has no setting reservoir_size"):
        ESN(100, cell="ngrc").fit(generate_sinusoids(300))


def test_copy_pickle_and_load_preserve_forecasts(seasonal_fit, tmp_path):
    esn = seasonal_fit[0]
    expected = np.stack([esn.forecast(40), *esn.forecast_interval(40)])
    for duplicate in (copy.deepcopy(esn), pickle.loads(pickle.dumps(esn))):
        np.testing.assert_array_equal(duplicate.forecast(40), expected[0])
    esn.save(tmp_path / "model")
    script = (
        "import numpy, resdag; esn = resdag.ESN.load('model');"
        "numpy.save('result', [esn.forecast(40), *esn.forecast_interval(40)])"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "result.npy"), expected)


@pytest.mark.parametrize(
    ("series", "error", "message"),
    [
        (np.arange(5), ValueError, "at least 10 complete samples"),
        ([], ValueError, "not empty"),
        (["a"] * 50, TypeError, "real numbers"),
        (np.ones(50, complex), TypeError, "real numbers"),
        (np.r_[np.ones(50), np.inf], ValueError, r"got infinity at index \[50\]"),
        (np.c_[np.ones(50), np.full(50, np.nan)], ValueError, "column 1 is all NaN"),
        (
            [generate_sinusoids(50), generate_sinusoids(60)[:, 0]],
            ValueError,
            r"series\[1\] must have 2 column",
        ),
    ],
)
def test_invalid_series_raises_and_preserves_previous_fit(fitted_esn, series, error, message):
    expected = fitted_esn.forecast(3)
    with pytest.raises(error, match=message):
        fitted_esn.fit(series)
    np.testing.assert_array_equal(fitted_esn.forecast(3), expected)


def test_invalid_arguments_raise(fitted_esn):
    with pytest.raises(RuntimeError, match="not fitted"):
        ESN().forecast(1)
    with pytest.raises(ValueError, match="horizon"):
        fitted_esn.forecast(0)
    with pytest.raises(ValueError, match="level"):
        fitted_esn.forecast_interval(1, 90)
    with pytest.raises(ValueError, match="history must have 2 column"):
        fitted_esn.forecast(1, np.ones(50))
    with pytest.raises(ValueError, match="drivers must have no column"):
        fitted_esn.forecast(1, drivers=[1.0])
    with pytest.raises(ValueError, match="leak_rate"):
        ESN(10, leak_rate=2).fit(generate_sinusoids(100))
    with pytest.raises(MemoryError):
        fitted_esn.forecast(10**13)


@pytest.mark.parametrize("period", [7, 24, 52.18, 200])
def test_season_detection_tolerates_noise_and_trend(period):
    time = np.arange(3000)
    series = np.sin(2 * np.pi * time / period) + 0.01 * time + 0.3 * generate_noise(3000)
    assert detect_seasons(series[:, None], 1000)[0] == pytest.approx(period, rel=0.003)


def test_trend_detection_ignores_noise_and_cycles():
    time = np.arange(500)[:, None]
    stationary = np.c_[
        generate_noise((500, 200)), np.sin(2 * np.pi * time / np.linspace(3, 400, 200))
    ]
    assert not SeriesSummary.from_runs([stationary], None).slope.any()
    assert SeriesSummary.from_runs([stationary + 0.02 * time], None).slope.all()
    rising_and_falling = np.split(np.sin(time / 20), 20)
    assert not SeriesSummary.from_runs(rising_and_falling, None).slope.any()


def test_naive_error_of_seasonal_model_uses_seasonal_naive_forecast():
    series = np.tile(generate_noise(12), 40) + 0.1 * generate_noise(480, 1)
    expected = np.abs(series[12:] - series[:-12]).mean() / series.std()
    assert create_fixed_esn(season=12).fit(series).scores["naive_error"] == pytest.approx(
        expected, rel=0.2
    )


@pytest.mark.parametrize("cell", [partial(ESNCell, bias=False), (ESNCell, {"bias": False})])
def test_cell_with_options_is_saved_and_can_be_refitted(cell, tmp_path):
    series = np.sin(np.arange(150) / 3)
    expected = create_fixed_esn(cell=("esn", {"bias": False})).fit(series).forecast(5)
    create_fixed_esn(cell=cell).fit(series).save(tmp_path / "esn")
    loaded = ESN.load(tmp_path / "esn")
    np.testing.assert_allclose(loaded.forecast(5), expected)
    np.testing.assert_allclose(loaded.fit(series).forecast(5), expected)


def test_saving_a_function_among_cell_options_raises(tmp_path):
    esn = create_fixed_esn(cell=partial(ESNCell, activation=torch.sin))
    with pytest.raises(ValueError, match="option 'activation' of cell"):
        esn.fit(np.sin(np.arange(150) / 3)).save(tmp_path / "esn")
    assert not list(tmp_path.iterdir())
