"""Opening a study, and checking that its stored scores are comparable with new ones."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState

from resdag.hpo import _study_keys as keys
from resdag.hpo.problem import Model, Problem
from resdag.hpo.signatures import (
    Signature,
    compute_loss_signature,
    compute_targets_signature,
    encode_json,
    find_changed_entries,
)

type Storage = str | os.PathLike[str] | optuna.storages.BaseStorage

FINISHED_STATES = (TrialState.COMPLETE, TrialState.PRUNED)
_REBUILT_TRIAL_COUNT = 8  # besides the trials that have an extreme or a categorical value


def open_study(
    storage: Storage | None, study_name: str, pruner: optuna.pruners.BasePruner | None
) -> optuna.Study:
    """Load or create a study. A path names a SQLite file."""
    if isinstance(storage, os.PathLike) or (isinstance(storage, str) and "://" not in storage):
        from sqlalchemy import URL

        (path := Path(storage).absolute()).parent.mkdir(parents=True, exist_ok=True)
        storage = URL.create("sqlite", database=str(path)).render_as_string()
    return optuna.create_study(
        storage=storage,
        study_name=study_name,
        pruner=pruner,
        direction="minimize",
        load_if_exists=True,
    )


def check_fingerprint[M: Model](
    study: optuna.Study, problem: Problem[M], parameter_names: list[str], seeds: list[int]
) -> None:
    """Store the problem's fingerprint in a new study, or raise if a resumed study's differs."""
    current = encode_json(
        {
            keys.BUILD: problem.build,
            keys.LOSS: problem.loss,
            keys.TARGETS: problem.targets,
            keys.FIXED_VALUES: problem.fixed_parameters,
            keys.PARAMETER_NAMES: parameter_names,
            keys.SEEDS: seeds,
            **problem.split.compute_fingerprint(),
        }
    )
    if (stored := study.user_attrs.get(keys.PROBLEM)) is None and not study.trials:
        study.set_user_attr(keys.PROBLEM, current)
    elif changed := [key for key, value in current.items() if (stored or {}).get(key) != value]:
        raise _create_mismatch_error(study, ", ".join(changed))


def check_fixed_alpha(study: optuna.Study, alphas: list[float] | None) -> None:
    """Store or compare `alphas`: one value, empty for "as built", or None if alpha is swept."""
    fingerprint = study.user_attrs[keys.PROBLEM]
    if keys.FIXED_ALPHA in fingerprint:
        if fingerprint[keys.FIXED_ALPHA] != alphas:
            raise _create_mismatch_error(study, keys.FIXED_ALPHA)
    elif alphas is not None:
        # Each complete trial has recorded the alpha at which it was scored.
        expected = alphas[0] if alphas else None
        trials = study.get_trials(False, [TrialState.COMPLETE])
        if any(trial.user_attrs.get(keys.BEST_ALPHA) != expected for trial in trials):
            raise _create_mismatch_error(study, keys.FIXED_ALPHA)
        study.set_user_attr(keys.PROBLEM, fingerprint | {keys.FIXED_ALPHA: alphas})


def check_signatures[M: Model](study: optuna.Study, problem: Problem[M], seed: int) -> None:
    """Raise if the loss, the targets or a model computes something else than in stored trials."""
    trials = study.get_trials(False, FINISHED_STATES)
    probes = {keys.LOSS: partial(compute_loss_signature, problem.loss, problem.split)}
    if problem.targets is not None:
        probes[keys.TARGETS] = partial(compute_targets_signature, problem.targets, problem.split)
    current = {name: _probe_function(probe) for name, probe in probes.items()}
    for name, stored in study.user_attrs.get(keys.SIGNATURES, {}).items() if trials else ():
        if stored.keys() != current[name].keys() or find_changed_entries(stored, current[name]):
            raise _create_mismatch_error(study, name)
    for trial in _select_trials([t for t in trials if keys.MODEL_SIGNATURE in t.user_attrs]):
        rebuild = partial(problem.compute_signature, trial.params, seed)
        signature = rebuild()
        changed = find_changed_entries(trial.user_attrs[keys.MODEL_SIGNATURE], signature)
        if changed:  # weights that `build` does not derive from its seed differ in every call
            random_entries = find_changed_entries(signature, rebuild())
            if changed := [key for key in changed if key not in random_entries]:
                fields = f"{keys.BUILD} (in trial {trial.number}: {', '.join(changed[:3])})"
                raise _create_mismatch_error(study, fields)
    if not trials or keys.SIGNATURES not in study.user_attrs:
        study.set_user_attr(keys.SIGNATURES, current)


def _probe_function(compute_signature: Callable[[], Signature]) -> Signature:
    try:
        first, second = compute_signature(), compute_signature()
    except Exception as error:  # if real forecasts cause it too, the first trial raises it
        return {"error": type(error).__name__}
    return {"random": "yes"} if find_changed_entries(first, second) else first


def _select_trials(trials: list[FrozenTrial]) -> list[FrozenTrial]:
    """Select a few trials that include each choice and both ends of each range."""
    if not trials:
        return []
    indices = set(np.linspace(0, len(trials) - 1, _REBUILT_TRIAL_COUNT).round().astype(int))
    for name, distribution in trials[-1].distributions.items():
        index_by_value = {trial.params[name]: index for index, trial in enumerate(trials)}
        if isinstance(distribution, optuna.distributions.CategoricalDistribution):
            indices.update(index_by_value.values())
        else:
            indices.update(index_by_value[select(index_by_value)] for select in (min, max))
    return [trials[index] for index in sorted(indices)]


def _create_mismatch_error(study: optuna.Study, fields: str) -> ValueError:
    return ValueError(
        f"The study {study.study_name!r} in this storage differs in its {fields}, so its scores "
        "are not comparable. Pass another study_name or storage."
    )
