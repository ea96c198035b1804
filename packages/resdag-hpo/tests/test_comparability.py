import time
from functools import partial

import optuna
import pytest
import torch
from optuna.trial import TrialState

import resdag
from resdag import ESN
from resdag.hpo import losses, tune
from resdag.models import classic_esn

SERIES = torch.sin(torch.arange(120, dtype=torch.float64) / 4)
SPACE = {"leak_rate": (0.1, 1.0)}
CHOICES = {"leak_rate": [0.5, 1.0]}
build_small_model = partial(classic_esn, 8, 1)
run_short_search = partial(tune, series=SERIES, n_trials=1, seeds=1, horizon=10, origins=2)

LAYER_NAMES = ["ESNLayer", "ESNModel", "RidgeReadoutLayer", "reservoir_input"]
PROGRAM = """
THRESHOLD, CONFIG, calls = 0.3, dict(size=8, verbose=False), []

def create_build(gain):
    def build(leak_rate, seed, noise=0.0):
        calls.append(seed)
        x = reservoir_input(1)
        activation = lambda state: torch.tanh(state * 1.0)
        size = CONFIG["size"] + (0 if leak_rate < 0.7 else 1)
        layer = ESNLayer(size, 1, leak_rate=leak_rate, noise=noise, activation=activation, seed=seed)
        return ESNModel(x, x + RidgeReadoutLayer(size, 1, alpha=1e-3)(layer(x * gain)))
    return build

arguments = dict(
    build=create_build(0.5),
    loss=lambda y_true, y_pred: losses.smooth_horizon(y_true, y_pred, threshold=THRESHOLD),
    targets=lambda present, following: following - present,
)
"""


def run_program(source, storage):
    namespace = {"torch": torch, "losses": losses} | {
        name: getattr(resdag, name) for name in LAYER_NAMES
    }
    exec(source, namespace)
    sampler = optuna.samplers.BruteForceSampler(0)
    options = {"space": CHOICES | {"alpha": None}, "n_trials": 2, "sampler": sampler}
    return run_short_search(**namespace["arguments"], **options, storage=storage).study


@pytest.fixture(scope="module")
def storage():
    run_program(PROGRAM, storage := optuna.storages.InMemoryStorage())
    return storage


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
class TestResumedProgram:
    @pytest.mark.parametrize(
        ("old", "new", "field"),
        [
            ("= 0.3,", "= 0.31,", "loss"),
            ("smooth_horizon", "forecast_horizon", "loss"),
            ("following - present", "following - 0.99 * present", "targets"),
            ("size=8", "size=9", "build"),
            ("create_build(0.5)", "create_build(0.51)", "build"),
            ("noise=0.0", "noise=1e-4", "build"),
            ("state * 1.0", "state * 1.1", "build"),
            ("alpha=1e-3", "alpha=1e-2", "build"),
            ("seed=seed", "seed=seed + 1", "build"),
            ("0 if leak_rate", "1 if leak_rate", "build"),
            ("else 1", "else 2", "build"),
        ],
    )
    def test_changed_result_raises(self, storage, old, new, field):
        with pytest.raises(ValueError, match=f"differs in its {field}"):
            run_program(PROGRAM.replace(old, new), storage)

    def test_edits_that_change_no_result_are_accepted(self, storage):
        source = PROGRAM.replace("verbose=False", "verbose=True").replace("[]", "[1, 2]")
        source = source.replace("calls.append(seed)", "print(seed)").replace(" * 1.0", "")
        assert len(run_program(source, storage).trials) == 2


def test_resumed_esn_study_compares_the_settings_in_a_closure():
    def create_build(size):
        settings = dict.fromkeys(["alpha", "spectral_radius", "feedback_scale", "bias_scale"], 0.5)
        return lambda leak_rate, seed: ESN(size, leak_rate=leak_rate, seed=seed, **settings)

    run_search = partial(run_short_search, space=SPACE, storage=optuna.storages.InMemoryStorage())
    run_search(create_build(8))
    with pytest.raises(ValueError, match="build.*reservoir_size"):
        run_search(create_build(9))


def test_random_loss_and_unseeded_weights_can_resume():
    def build_model(leak_rate, seed):
        return build_small_model(leak_rate=leak_rate)

    options = {
        "loss": lambda *_: float(torch.rand(())),
        "storage": optuna.storages.InMemoryStorage(),
    }
    for count in (1, 2):
        assert (
            len(run_short_search(build_model, space=SPACE, n_trials=count, **options).study.trials)
            == count
        )


def test_signatures_change_no_score_and_are_optional_in_a_stored_study():
    space, storage = SPACE | {"noise": 1e-3}, optuna.storages.InMemoryStorage()
    run_search = partial(run_short_search, build_small_model, space=space)
    without_signatures = run_search().study
    assert run_search(storage=storage).study.best_value == without_signatures.best_value
    copy = optuna.create_study(storage=storage, study_name="copy")
    copy.add_trials(without_signatures.trials)
    copy.set_user_attr("problem", without_signatures.user_attrs["problem"])
    assert len(run_search(storage=storage, study_name="copy", n_trials=2).study.trials) == 2


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize(
    "create_sampler",
    [partial(optuna.samplers.GridSampler, CHOICES), optuna.samplers.BruteForceSampler],
)
def test_exhaustive_sampler_ends_the_search_also_when_resumed(create_sampler):
    options = {"space": CHOICES, "n_trials": 5, "storage": optuna.storages.InMemoryStorage()}
    for _ in range(2):
        study = run_short_search(build_small_model, sampler=create_sampler(), **options).study
        assert sorted(trial.params["leak_rate"] for trial in study.trials) == [0.5, 1.0]


@pytest.mark.parametrize(
    "pruner", [optuna.pruners.SuccessiveHalvingPruner(), optuna.pruners.HyperbandPruner()]
)
def test_halving_pruners_prune_with_two_seeds(pruner):
    values = iter(range(100))  # each trial is worse than all before it
    options = {"loss": lambda *_: next(values), "pruner": pruner, "n_trials": 3, "seeds": 2}
    study = run_short_search(build_small_model, space=SPACE | {"alpha": 1.0}, **options).study
    assert study.trials[-1].state == TrialState.PRUNED


def test_timeout_applies_to_a_cluster_without_workers(tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("resdag.hpo.workers._POLL_SECONDS", 0.05)
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=0, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        start = time.monotonic()
        with pytest.raises(RuntimeError, match="No trial finished.*timeout=1.*workers"):
            run_short_search(build_small_model, space=SPACE, client=client, timeout=1)
        assert time.monotonic() - start < 30
