"""The trial loop: Optuna proposes candidates, and each is evaluated with several seeds."""

import time
from dataclasses import dataclass, field

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.pruners import HyperbandPruner, SuccessiveHalvingPruner
from optuna.samplers import BruteForceSampler, GridSampler
from optuna.trial import TrialState
from tqdm.auto import tqdm

from resdag.hpo import _study_keys as keys
from resdag.hpo.problem import Evaluation
from resdag.hpo.workers import EvaluationFuture, Executor


@dataclass
class TrialLoop:
    """Runs trials concurrently, but each trial's seeds in sequence so that it can be pruned."""

    study: optuna.Study
    distributions: dict[str, BaseDistribution]
    executor: Executor
    alphas: list[float]
    seeds: range
    _is_stopped: bool = False
    _losses: dict[optuna.Trial, list[list[float]]] = field(default_factory=dict)  # by seed, alpha
    _futures: dict[EvaluationFuture, optuna.Trial] = field(default_factory=dict)

    def run_trials(self, count: int, deadline: float, progress_bar: tqdm) -> None:
        """Run up to `count` trials, and start none after `deadline` or once the sampler stops."""
        study = self.study
        self._is_stopped = self._is_exhausted()
        # Samplers call `Study.stop`, which raises outside `Study.optimize`.
        vars(study)["stop"] = self._request_stop
        try:
            while True:
                while count and self._can_start_trial(deadline):
                    self._losses[trial := study.ask(self.distributions)] = []
                    self._submit_next_seed(trial)
                    count -= 1
                if not (completed := self.executor.wait_for_completed(self._futures, deadline)):
                    break
                for future in completed:
                    if self._record_evaluation(future):
                        progress_bar.set_postfix(best=get_best_value(study), refresh=False)
                        progress_bar.update()
            if self._is_stopped and isinstance(study.sampler, BruteForceSampler):
                study.set_user_attr(keys.EXHAUSTED_SPACE, repr(self.distributions))
        finally:
            for future in self._futures:
                future.cancel()
            for trial in self._losses:
                study.tell(trial, state=TrialState.FAIL, skip_if_finished=True)
            del vars(study)["stop"]

    def _request_stop(self) -> None:
        self._is_stopped = True

    def _is_exhausted(self) -> bool:
        """Return True if an exhaustive sampler would only repeat a trial of a resumed study."""
        study = self.study
        if isinstance(study.sampler, BruteForceSampler):
            return study.user_attrs.get(keys.EXHAUSTED_SPACE) == repr(self.distributions)
        return isinstance(study.sampler, GridSampler) and study.sampler.is_exhausted(study)

    def _can_start_trial(self, deadline: float) -> bool:
        is_open = not self._is_stopped and time.monotonic() < deadline
        return is_open and len(self._futures) < self.executor.count_workers()

    def _submit_next_seed(self, trial: optuna.Trial) -> None:
        seed = self.seeds[len(self._losses[trial])]
        self._futures[self.executor.submit_candidate(trial.params, seed)] = trial

    def _record_evaluation(self, future: EvaluationFuture) -> bool:
        """Store one seed's result, and return True if that finishes its trial."""
        trial = self._futures.pop(future)
        try:
            evaluation = future.result()
        except self.executor.worker_errors as error:
            evaluation = Evaluation.from_error(error, self.alphas)
        if evaluation.error:
            trial.set_user_attr(keys.FIT_ERROR, evaluation.error)
        if evaluation.signature:
            trial.set_user_attr(keys.MODEL_SIGNATURE, evaluation.signature)
        self._losses[trial].append(evaluation.losses)
        if is_finished := self._report_losses(trial):
            del self._losses[trial]
        else:
            self._submit_next_seed(trial)
        return is_finished

    def _report_losses(self, trial: optuna.Trial) -> bool:
        """Report the mean loss at the best alpha, and return True if the trial has finished."""
        study, losses = self.study, np.array(self._losses[trial])
        mean_losses = losses.mean(0)
        alpha_index = len(mean_losses) - 1 - int(mean_losses[::-1].argmin())  # ties: the largest
        value = float(mean_losses[alpha_index])
        if len(losses) < len(self.seeds) and np.isfinite(value):
            # Halving pruners read the step as the resource spent, and never prune at 0. The other
            # pruners read it as an index.
            counts_resource = isinstance(study.pruner, SuccessiveHalvingPruner | HyperbandPruner)
            trial.report(value, len(losses) if counts_resource else len(losses) - 1)
            if is_pruned := trial.should_prune():
                study.tell(trial, state=TrialState.PRUNED)
            return is_pruned
        trial.set_user_attr(keys.BEST_SEED, self.seeds[int(losses[:, alpha_index].argmin())])
        if self.alphas:
            trial.set_user_attr(keys.BEST_ALPHA, self.alphas[alpha_index])
        study.tell(trial, value)
        return True


def get_best_value(study: optuna.Study) -> float:
    """Return the lowest value of a complete trial, or infinity if there is none."""
    complete_trials = study.get_trials(False, [TrialState.COMPLETE])
    return min((trial.values[0] for trial in complete_trials), default=np.inf)
