import contextlib
import gc
import hashlib
import os
import signal
import subprocess
import sys
import textwrap
import threading
import weakref
from functools import partial

import numpy as np
import optuna
import pandas as pd
import pytest
import torch
from optuna.trial import TrialState

from resdag import ESN, ESNLayer, ESNModel, ESNTrainer, RidgeReadoutLayer, reservoir_input
from resdag.datasets import lorenz
from resdag.hpo import losses, tune
from resdag.metrics import valid_prediction_time
from resdag.models import classic_esn, ensemble_esn, parallel_esn

F64 = torch.float64
LORENZ = lorenz(2500, seed=0, dtype=F64) / 20
SERIES = LORENZ[:, :1000]
RADIUS_SPACE = {"spectral_radius": (0.1, 1.0)}
build_small_model = partial(classic_esn, 30, 3, dtype=F64)
run_short_search = partial(tune, n_trials=3, horizon=20, washout=20, origins=3)


def test_forecast_horizon_is_the_negative_valid_time():
    truth = torch.tensor([1.0, -1.0]).repeat(10)[None, :, None]
    pred = truth + 0.04 * torch.arange(20)[:, None]
    assert losses.forecast_horizon(truth, pred) == -8
    assert losses.forecast_horizon(truth.numpy(), pred.numpy(), threshold=0.1) == -3
    with pytest.raises(TypeError, match="treshold"):
        losses.forecast_horizon(truth, pred, treshold=0.1)


def test_smooth_horizon_uses_the_running_maximum_error():
    errors, truth = np.array([0, 0.3, 0, 0.9, np.nan, 0]), np.zeros(6)
    assert losses.smooth_horizon(truth, errors) == pytest.approx(-(1 + 0.5 + 0.5 + 0.1))
    loss_values = [losses.smooth_horizon(truth, truth + error) for error in (1e-4, 1e-3, 1, 2)]
    assert np.all(np.diff(loss_values) > 0)


def test_trial_values_match_separate_fits_and_the_best_is_refitted():
    def build_model(spectral_radius, seed, alpha):
        return build_small_model(spectral_radius=spectral_radius, seed=seed, alpha=alpha)

    def fit_model(steps, **parameters):
        x, model = SERIES[:, :steps], build_model(**parameters)
        ESNTrainer(model).fit(x[:, :20], x[:, 20:-1], x[:, 21:])
        return model

    def compute_score(**parameters):
        history, truth = (
            torch.cat(
                [SERIES[:, origin + shift : origin + shift + 20] for origin in (800, 890, 980)]
            )
            for shift in (-20, 0)
        )
        return losses.smooth_horizon(
            truth, fit_model(800, **parameters).forecast(history, horizon=20)
        )

    alphas = [1e-2, 1e-7, 1.0]
    result = run_short_search(build_model, SERIES, RADIUS_SPACE | {"alpha": alphas}, seed=4)
    for trial in result.study.trials:
        seed_losses = [
            [compute_score(seed=s, alpha=a, **trial.params) for a in alphas] for s in (4, 5)
        ]
        assert trial.value == pytest.approx(np.mean(seed_losses, 0).min(), rel=1e-6)
        assert trial.user_attrs["alpha"] == alphas[np.mean(seed_losses, 0).argmin()]
    expected = fit_model(1000, seed=result.study.best_trial.user_attrs["seed"], **result.parameters)
    torch.testing.assert_close(result.model.state_dict(), expected.state_dict())


def test_tuning_outperforms_defaults_on_test_data_and_prunes():
    build = partial(classic_esn, 100, 3, dtype=F64)
    model, study = tune(build, LORENZ[:, :1500], n_trials=15)
    ESNTrainer(default_model := build(seed=0)).fit(
        LORENZ[:, :100], LORENZ[:, 100:1499], LORENZ[:, 101:1500]
    )
    windows = LORENZ[0, 1500:].unfold(0, 700, 50).mT
    tuned, untuned = (
        valid_prediction_time(m.forecast(windows[:, :100], horizon=600), windows[:, 100:])
        for m in (model, default_model)
    )
    assert tuned > 1.3 * untuned
    pruned = study.get_trials(states=[TrialState.PRUNED])
    assert pruned
    assert all(list(trial.intermediate_values) == [0] for trial in pruned)


def test_search_is_reproducible_and_preserves_the_global_generator():
    def get_trial_values(**options):
        space = RADIUS_SPACE | {"training_noise": (1e-4, 1e-2, "log"), "noise": 1e-3}
        return [
            t.value
            for t in run_short_search(build_small_model, SERIES, space, **options).study.trials
        ]

    rng_state = torch.get_rng_state()
    assert get_trial_values() == get_trial_values() != get_trial_values(seed=1)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_search_is_independent_of_input_type():
    rows = SERIES[0].numpy()
    representations = [SERIES, rows, pd.DataFrame(rows), rows.tolist(), [rows]]
    assert (
        len(
            {
                run_short_search(build_small_model, data, RADIUS_SPACE, n_trials=1).study.best_value
                for data in representations
            }
        )
        == 1
    )


def test_drivers_and_several_runs_keep_their_alignment():
    rng = np.random.default_rng(0)
    drivers = [rng.normal(size=(steps, 1)) for steps in (300, 400)]
    runs = [np.roll(u, 1, 0) for u in drivers]
    build = partial(classic_esn, 5, 1, input_size=1, dtype=F64)
    assert run_short_search(
        build, runs, RADIUS_SPACE, drivers=drivers
    ).study.best_value == pytest.approx(-20)


def test_esn_trial_value_matches_esn_forecasts():
    rows, fixed_parameters = (
        SERIES[0].numpy(),
        {"leak_rate": 1.0, "feedback_scale": 0.3, "bias_scale": 1.0},
    )
    result = run_short_search(
        ESN, rows, RADIUS_SPACE | fixed_parameters | {"reservoir_size": 30}, n_trials=2, seeds=1
    )
    esn = ESN(30, seed=0, **fixed_parameters, **result.parameters)
    esn.fit(rows[:800])
    forecasts = [esn.forecast(20, history=rows[:origin]) for origin in (800, 890, 980)]
    truth = [rows[origin : origin + 20] for origin in (800, 890, 980)]
    assert result.study.best_value == pytest.approx(losses.smooth_horizon(truth, forecasts))
    np.testing.assert_allclose(result.model.forecast(10), esn.fit(rows).forecast(10))
    with pytest.raises(TypeError, match="leak"):
        run_short_search(ESN, rows, {"leak": (0.1, 1.0)})


def test_esn_search_supports_dates_gaps_and_drivers():
    days = pd.date_range("2020-01-01", periods=410)
    heat = pd.Series(np.random.default_rng(0).normal(size=410), days)
    demand = (2 * heat + 5).rename("demand")[:400]
    demand.iloc[[100, 325]] = np.nan
    esn, study = run_short_search(
        partial(ESN, 20), demand.drop(days[50]), drivers=heat, n_trials=2, seeds=1
    )
    assert study.best_value < -18
    forecast = esn.forecast(10, drivers=heat)
    assert forecast.index.equals(days[400:])
    np.testing.assert_allclose(forecast, 2 * heat[400:] + 5, atol=0.1)


def build_increment_model(gain=0.0):
    """Return a model whose output is `gain * x` plus the output of its readout."""
    x = reservoir_input(3, F64)
    states = ESNLayer(30, 3, dtype=F64, feedback_scale=0.3)(x)
    return ESNModel(x, x * gain + RidgeReadoutLayer(30, 3, name="change", dtype=F64)(states))


def test_increment_readout_requires_targets():
    with pytest.raises(ValueError, match="targets="):
        run_short_search(build_increment_model, SERIES, {"gain": 1.0})
    result = run_short_search(
        build_increment_model, SERIES, {"gain": 1.0}, targets=lambda x, following: following - x
    )
    assert result.study.best_value < -19


@pytest.mark.parametrize(
    "build",
    [
        partial(ensemble_esn, 20, 3, members=2),
        partial(parallel_esn, 20, 3, 1, 1, dtype=F64),
        partial(parallel_esn, 20, 3, 1, 1, share_weights=True),
    ],
)
def test_alpha_is_swept_for_ensemble_and_parallel_models(build):
    result = run_short_search(
        build, SERIES, RADIUS_SPACE | {"alpha": (1e-6, 1e3, "log")}, n_trials=1
    )
    assert {r.alpha for r in result.model.readouts().values()} == {result.parameters["alpha"]}
    assert result.study.best_value < -2


@pytest.mark.parametrize("gain", [2.0, 1e200])
def test_diverged_trial_has_infinite_value_for_any_loss(gain):
    options = {"targets": lambda _x, y: y, "loss": lambda _y, pred: -float(pred.abs().max())}
    with pytest.raises(RuntimeError, match="None of the 3 trials.*diverged"):
        run_short_search(build_increment_model, SERIES, {"gain": gain}, **options)
    sampler = optuna.samplers.RandomSampler(0)
    study = run_short_search(
        build_increment_model, SERIES, {"gain": [gain, 0]}, sampler=sampler, n_trials=6, **options
    ).study
    assert study.best_params == {"gain": 0}
    assert {t.value for t in study.trials if t.params["gain"]} == {np.inf}


def test_training_overflow_is_recorded_and_the_search_continues():
    space = {"activation": "identity", "spectral_radius": [50.0, 0.5]}
    sampler = optuna.samplers.RandomSampler(0)
    study = run_short_search(build_small_model, SERIES, space, sampler=sampler, n_trials=6).study
    assert study.best_params == {"spectral_radius": 0.5}
    assert any("diverged" in trial.user_attrs.get("error", "") for trial in study.trials)


@pytest.mark.parametrize(
    ("space", "options", "error", "message"),
    [
        ({"spectral_raduis": (0.1, 1.0)}, {}, TypeError, "spectral_raduis"),
        ({"leak_rate": (1.0, 0.1)}, {}, ValueError, "leak_rate"),
        ({"leak_rate": (0.1, 0.5, 1.0)}, {}, ValueError, "choices as a list"),
        ({"topology": [np.eye(30)]}, {}, ValueError, "only numbers, strings"),
        ({"alpha": [-1.0]}, {}, ValueError, "alpha"),
        ({"seed": [0, 1]}, {}, ValueError, "seeds="),
        ({"input_size": 2}, {}, ValueError, "2 driver columns"),
        ({"output_size": 2}, {}, ValueError, "fed back"),
        (RADIUS_SPACE, {"horizon": 201}, ValueError, "200 validation steps"),
        (RADIUS_SPACE, {"validation": 1}, ValueError, "fraction"),
        (RADIUS_SPACE, {"drivers": np.zeros(999)}, ValueError, "999"),
        (RADIUS_SPACE, {"series": SERIES.where(SERIES < 2, torch.nan)}, ValueError, "finite"),
        (RADIUS_SPACE, {"targets": lambda x, _y: x[..., :1]}, ValueError, "3 features, got 1"),
    ],
)
def test_invalid_configuration_raises_before_the_first_trial(
    tmp_path, space, options, error, message
):
    with pytest.raises(error, match=message):
        run_short_search(
            build_small_model,
            **{"series": SERIES} | options,
            space=space,
            storage=tmp_path / "study.db",
        )
    assert not list(tmp_path.iterdir())


def test_exception_in_loss_stops_the_search_and_fails_its_trial():
    def compute_loss(_truth, _pred):
        raise ValueError("a bug")

    storage = optuna.storages.InMemoryStorage()
    with pytest.raises(ValueError, match="a bug"):
        run_short_search(
            build_small_model, SERIES, RADIUS_SPACE, loss=compute_loss, storage=storage
        )
    (trial,) = optuna.load_study(study_name="resdag", storage=storage).trials
    assert trial.state == TrialState.FAIL


def test_models_are_freed_after_each_evaluation(request):
    gc.unfreeze()  # the test session freezes its imports
    request.addfinalizer(gc.freeze)
    live_readouts, live_counts = weakref.WeakSet(), []

    def build_model(**parameters):
        live_counts.append(len(live_readouts))
        model = build_small_model(**parameters)
        live_readouts.update(model.readouts().values())
        return model

    run_short_search(build_model, SERIES, RADIUS_SPACE, n_trials=5)
    assert max(live_counts) <= 1  # the model that is validated before the first trial
    assert gc.isenabled()
    assert gc.get_freeze_count() < 1000


def test_progress_bar_counts_trials(capsys):
    run_short_search(build_small_model, SERIES, RADIUS_SPACE, progress=True)
    assert "3/3" in capsys.readouterr().err


def test_study_resumes_only_for_the_same_problem(tmp_path):
    run_search = partial(
        run_short_search,
        build_small_model,
        space=RADIUS_SPACE,
        storage=tmp_path / "new directory" / "study.db",
    )
    first = run_search(series=SERIES).study.trials
    resumed = run_search(series=SERIES, n_trials=6).study.trials
    assert resumed[:3] == first
    assert len({trial.params["spectral_radius"] for trial in resumed}) == 6
    with pytest.raises(ValueError, match="differs in its data"):
        run_search(series=SERIES * 2)
    with pytest.raises(ValueError, match="differs in its horizon"):
        run_search(series=SERIES, horizon=10)


@pytest.mark.parametrize("alpha", [1e-4, None])
@pytest.mark.parametrize("has_stored_alpha", [True, False])
def test_study_resumes_only_with_the_same_fixed_alpha(alpha, has_stored_alpha):
    storage = optuna.storages.InMemoryStorage()

    def run_search(alpha, n_trials):
        space = RADIUS_SPACE | {"alpha": alpha}
        return run_short_search(
            build_small_model, SERIES, space, n_trials=n_trials, seeds=1, storage=storage
        ).study

    study = run_search(alpha, 1)
    if not has_stored_alpha:
        fingerprint = study.user_attrs["problem"]
        del fingerprint["fixed alpha"]
        study.set_user_attr("problem", fingerprint)
    for other_alpha in {1e-4, 1e-2, None} - {alpha}:
        with pytest.raises(ValueError, match="differs in its fixed alpha"):
            run_search(other_alpha, 2)
    assert len(run_search(alpha, 2).trials) == 2


@pytest.mark.parametrize(
    "build", [build_small_model, lambda seed, **options: build_small_model(seed=seed, **options)]
)
def test_search_does_not_use_global_generators_if_build_takes_a_seed(build, monkeypatch):
    monkeypatch.setattr(np.random, "seed", lambda _: pytest.fail("a global generator was reseeded"))
    rng_state = torch.get_rng_state()
    run_short_search(build, SERIES, RADIUS_SPACE | {"training_noise": 1e-3}, n_trials=1)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_premade_model_has_the_weights_that_global_seeding_gives():
    premade, unseeded = (
        run_short_search(build, SERIES, RADIUS_SPACE, n_trials=1).model.state_dict()
        for build in (build_small_model, lambda **options: build_small_model(**options))
    )
    torch.testing.assert_close(premade, unseeded)


def test_search_keeps_the_applications_objects_frozen():
    marker = []
    gc.freeze()
    try:
        run_short_search(build_small_model, SERIES, RADIUS_SPACE, n_trials=1)
        assert not any(tracked is marker for tracked in gc.get_objects())
    finally:
        gc.unfreeze()


def test_stored_study_attributes_are_stable():
    """Existing studies resume only while these keys and encodings are unchanged."""
    space = RADIUS_SPACE | {"leak_rate": 0.5}
    study = run_short_search(build_small_model, SERIES, space, n_trials=1).study
    assert study.user_attrs == {
        "problem": {
            "build": ["classic_esn", [30, 3], {"dtype": "torch.float64"}],
            "loss": "smooth_horizon",
            "targets": None,
            "fixed values": {"leak_rate": 0.5},
            "parameters": ["spectral_radius"],
            "seeds": [0, 1],
            "data": f"3:{hashlib.sha256(SERIES.numpy().tobytes()).hexdigest()}",
            "validation": [800],
            "origins": 3,
            "horizon": 20,
            "washout": 20,
        }
    }
    assert study.best_trial.user_attrs.keys() == {"alpha", "seed"}


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_finished_trials_persist_after_sigkill(tmp_path):
    program = """
        import os, signal, sys, torch
        from resdag import datasets, hpo, models

        def build_model(spectral_radius, calls=[]):
            calls.append(1)
            if len(calls) == int(sys.argv[1]):
                os.kill(os.getpid(), signal.SIGKILL)
            return models.classic_esn(20, 3, spectral_radius=spectral_radius)

        space = {"spectral_radius": (0.1, 1.0)}
        hpo.tune(build_model, datasets.lorenz(500, seed=0), space, n_trials=5, storage="study.db")
    """

    def run_program(kill_at_call):
        command = [sys.executable, "-c", textwrap.dedent(program), str(kill_at_call)]
        exit_code = subprocess.run(command, cwd=tmp_path, timeout=180).returncode
        study = optuna.load_study(study_name="resdag", storage=f"sqlite:///{tmp_path}/study.db")
        return exit_code, study.get_trials(states=[TrialState.COMPLETE])

    exit_code, trials_before_kill = run_program(9)  # 1 validation, 3 trials of 2 seeds, 1 seed
    assert (exit_code, len(trials_before_kill)) == (-signal.SIGKILL, 3)
    exit_code, trials_after_resume = run_program(0)
    assert (exit_code, len(trials_after_resume), trials_after_resume[:3]) == (
        0,
        5,
        trials_before_kill,
    )


def test_dask_matches_local_values_and_recovers_from_worker_exit(tmp_path, request):
    request.addfinalizer(partial(torch.set_default_dtype, torch.get_default_dtype()))
    torch.set_default_dtype(F64)  # the workers' own default is float32
    distributed = pytest.importorskip("distributed")
    parent_pid = os.getpid()

    def build_model(spectral_radius):
        import os

        from resdag.models import classic_esn

        if os.getpid() != parent_pid:
            (tmp_path / f"worker {os.getpid()}").touch()
            with contextlib.suppress(FileExistsError):
                (tmp_path / "worker_exited").touch(exist_ok=False)
                os._exit(1)
        return classic_esn(30, 3, spectral_radius=spectral_radius)

    def run_search(**options):
        options |= {
            "sampler": optuna.samplers.RandomSampler(0),
            "pruner": optuna.pruners.NopPruner(),
        }
        return run_short_search(
            build_model, SERIES, RADIUS_SPACE, n_trials=6, **options
        ).study.trials

    cluster_options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "local_directory": tmp_path / "dask",
    }
    cluster_options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **cluster_options) as cluster,
        distributed.Client(cluster) as client,
    ):
        watchdog = threading.Timer(180, client.close)
        watchdog.start()
        try:
            remote_trials = run_search(client=client)
        finally:
            watchdog.cancel()
    assert (tmp_path / "worker_exited").exists()
    assert len(list(tmp_path.glob("worker *"))) >= 2
    assert [t.value for t in remote_trials] == pytest.approx(
        [t.value for t in run_search()], rel=1e-6
    )
