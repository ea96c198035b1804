"""The entry point of a search, and its result."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from tqdm.auto import tqdm

from resdag._checks import validate_integer, validate_positive
from resdag.hpo import _study_keys as keys
from resdag.hpo import studies
from resdag.hpo.losses import smooth_horizon
from resdag.hpo.problem import Model, Problem, find_swept_readouts
from resdag.hpo.signatures import TargetFunction
from resdag.hpo.space import (
    DEFAULT_ALPHAS,
    DEFAULT_SPACE,
    build_alpha_grid,
    get_example_value,
    parse_space,
)
from resdag.hpo.split import Loss, SeriesData, ValidationSplit
from resdag.hpo.studies import Storage
from resdag.hpo.trials import TrialLoop, get_best_value
from resdag.hpo.workers import DaskExecutor, LocalExecutor

if TYPE_CHECKING:
    from distributed import Client


class Tuned[M: Model](NamedTuple):
    """The result of `tune`.

    Attributes:
        model: The best trial's model with its best seed, refitted to all the data.
        study: The Optuna study.

    Example:
        >>> from functools import partial
        >>> build = partial(resdag.models.classic_esn, 20, feedback_size=1)
        >>> series = np.sin(np.arange(300) / 5)
        >>> model, study = resdag.hpo.tune(build, series, n_trials=2)
        >>> len(study.trials)
        2
    """

    model: M
    study: optuna.Study

    @property
    def parameters(self) -> dict[str, Any]:
        """The best trial's parameters, including its swept `alpha`."""
        return _get_trial_parameters(self.study.best_trial)


def tune[M: Model](
    build: Callable[..., M],
    series: SeriesData,
    space: Mapping[str, object] | None = None,
    *,
    drivers: SeriesData | None = None,
    n_trials: int = 50,
    timeout: float | None = None,
    loss: Loss = smooth_horizon,
    horizon: int | None = None,
    origins: int = 8,
    seeds: int = 2,
    validation: float = 0.2,
    washout: int | None = None,
    targets: TargetFunction | None = None,
    seed: int = 0,
    sampler: optuna.samplers.BaseSampler | None = None,
    pruner: optuna.pruners.BasePruner | None = None,
    storage: Storage | None = None,
    study_name: str = "resdag",
    client: "Client | None" = None,
    progress: bool | None = None,
) -> Tuned[M]:
    """Search for the arguments of `build` that minimise the loss of closed-loop forecasts.

    Each trial fits `seeds` models to the training data and forecasts the validation data. Its value
    is the mean loss, or infinity if a fit fails or a forecast diverges.

    Args:
        build: Function or class that returns an unfitted `ESNModel` or `ESN`. If it has a
            parameter `seed` or is a premade model, the global generators are left unchanged.
            Otherwise they are seeded during each evaluation, and restored afterwards.
        series: The data, in any form that `ESN.fit` accepts.
        space: Maps each argument of `build` to `(low, high)`, `(low, high, "log")`, a list of
            choices, an Optuna distribution or a fixed value. For an `ESNModel`, `"alpha"` is swept
            within each trial, and `"training_noise"` is passed to the trainer. The default searches
            `spectral_radius`, `leak_rate`, `feedback_scale` and `bias_scale`.
        drivers: Drivers aligned with `series`, in any form that `ESN.fit` accepts.
        n_trials: Total number of finished trials, including those of a resumed study.
        timeout: Number of seconds after which no new trial starts. Trials that a cluster is not
            running by then are cancelled.
        loss: Function `(y_true, y_pred) -> float` of `(origins, horizon, features)` tensors.
        horizon: Number of steps per forecast. Defaults to half the validation length, up to 1,000.
        origins: Number of forecasts, evenly spaced in the validation data.
        seeds: Number of models per trial.
        validation: Fraction at the end of each run that is reserved for validation.
        washout: Number of warmup steps of an `ESNModel`. Defaults to 1/5 of the training length, up
            to 100.
        targets: Function `(present, following)` that returns the trainer's targets, for readouts
            that predict something other than the next sample.
        seed: The first model seed, which also seeds the default sampler.
        sampler: Optuna sampler. Defaults to `TPESampler`.
        pruner: Optuna pruner, consulted between seeds. Defaults to `MedianPruner`.
        storage: A SQLite file path, a database URL or an Optuna storage. Repeating the call with
            the same storage resumes the study.
        study_name: Name of the study within `storage`.
        client: A Dask client whose workers run the trials. By default they run in this process.
        progress: Whether to show a progress bar. By default, only on a terminal or in a notebook.

    Returns:
        The best model, refitted to all the data, and the study.

    Raises:
        TypeError: If `build` rejects an argument, or returns neither an `ESNModel` nor an `ESN`.
        ValueError: If `space` or an option is invalid, the data do not match the model, or the
            stored study belongs to a different problem.
        RuntimeError: If no trial finishes with a finite value.

    Example:
        >>> from functools import partial
        >>> build = partial(resdag.models.classic_esn, 20, feedback_size=1)
        >>> series = np.sin(np.arange(300) / 5)
        >>> result = resdag.hpo.tune(build, series, {"leak_rate": (0.1, 1.0)}, n_trials=2)
        >>> sorted(result.parameters)
        ['alpha', 'leak_rate']
    """
    n_trials = validate_integer("n_trials", n_trials, 0)
    timeout = np.inf if timeout is None else validate_positive("timeout", timeout)
    deadline = time.monotonic() + timeout
    seed = validate_integer("seed", seed, 0)
    model_seeds = range(seed, seed + validate_integer("seeds", seeds))
    bound_keywords = build.keywords if isinstance(build, partial) else {}
    if space is None:
        space = {name: entry for name, entry in DEFAULT_SPACE.items() if name not in bound_keywords}
    if "seed" in space or "seed" in bound_keywords:
        raise ValueError("space and build must not set 'seed'; pass seed= and seeds= to tune")
    distributions, fixed_parameters = parse_space(space)
    split = ValidationSplit(series, drivers, validation, origins, horizon, washout)
    problem = Problem(build, dict(fixed_parameters), split, loss, targets)
    problem.signature_seed = None if storage is None else seed
    _prepare_problem(problem, distributions, bound_keywords.get("alpha", DEFAULT_ALPHAS))
    executor = LocalExecutor(problem) if client is None else DaskExecutor(problem, client)

    study = studies.open_study(storage, study_name, pruner)
    studies.check_fingerprint(study, problem, sorted(distributions), list(model_seeds))
    if "alpha" not in problem.fixed_parameters:  # otherwise it is among the fixed values
        studies.check_fixed_alpha(study, problem.alphas if "alpha" in fixed_parameters else None)
    if storage is not None:
        studies.check_signatures(study, problem, seed)
    # Without the offset, a resumed study would repeat its first proposals.
    study.sampler = sampler or optuna.samplers.TPESampler(seed=(seed + len(study.trials)) % 2**32)
    finished_count = min(n_trials, len(study.get_trials(False, studies.FINISHED_STATES)))
    is_hidden = None if progress is None else not progress
    with tqdm(
        total=n_trials, initial=finished_count, unit="trial", disable=is_hidden
    ) as progress_bar:
        loop = TrialLoop(study, distributions, executor, problem.alphas, model_seeds)
        loop.run_trials(n_trials - finished_count, deadline, progress_bar)

    if not study.get_trials(False, studies.FINISHED_STATES):
        hint = "" if client is None else " Check that the cluster has idle workers."
        raise RuntimeError(
            f"No trial finished with n_trials={n_trials} and timeout={timeout}.{hint}"
        )
    if not np.isfinite(get_best_value(study)):
        attributes = (trial.user_attrs for trial in study.trials)
        errors = [attrs[keys.FIT_ERROR] for attrs in attributes if keys.FIT_ERROR in attrs]
        raise RuntimeError(
            f"None of the {len(study.trials)} trials gave a finite score. "
            + (f"The last error was: {errors[-1]}" if errors else "Their forecasts diverged.")
        )
    best_trial = study.best_trial
    parameters, best_seed = _get_trial_parameters(best_trial), best_trial.user_attrs[keys.BEST_SEED]
    return Tuned(problem.refit_candidate(parameters, best_seed, series, drivers), study)


def _prepare_problem[M: Model](
    problem: Problem[M], distributions: dict[str, BaseDistribution], default_alphas: object
) -> None:
    """Validate one candidate, and move `alpha` from the space to the sweep if that is possible."""
    example = {name: get_example_value(entry) for name, entry in distributions.items()}
    alpha_entry = distributions.get("alpha", problem.fixed_parameters.get("alpha", default_alphas))
    problem.alphas = [1.0]  # a placeholder, to test whether the model has a ridge readout
    with problem.seed_generators(example, 0):
        if find_swept_readouts(model := problem.build_candidate(example, 0)):
            problem.alphas = [] if alpha_entry is None else build_alpha_grid(alpha_entry)
            for mapping in (distributions, example, problem.fixed_parameters):
                mapping.pop("alpha", None)
        else:
            problem.alphas = []
            model = problem.build_candidate(example, 0)
        problem.validate_candidate(model, example)


def _get_trial_parameters(trial: optuna.trial.FrozenTrial) -> dict[str, object]:
    parameters = dict(trial.params)
    if keys.BEST_ALPHA in trial.user_attrs:
        parameters["alpha"] = trial.user_attrs[keys.BEST_ALPHA]
    return parameters
