"""Construction, fitting and scoring of one candidate: all that a worker process runs."""

import gc
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from resdag._checks import check_finite
from resdag.core import ESNModel
from resdag.forecaster import ESN
from resdag.hpo.seeding import get_seed_arguments
from resdag.hpo.signatures import Signature, TargetFunction, compute_model_signature
from resdag.hpo.split import Loss, SeriesData, ValidationSplit
from resdag.layers import Average, CGReadoutLayer, RidgeReadoutLayer
from resdag.metrics.backtests import forecast_with_estimator, forecast_with_model
from resdag.training import ESNTrainer
from resdag.weights import WeightSource

type Model = ESNModel | ESN
type Parameters = Mapping[str, Any]

_global_state_lock = threading.Lock()  # guards the warning filters, the collector and the dtype
# Python 3.12 itself keeps a few hundred objects frozen. `gc.freeze()` adds many thousands.
_MAX_INTERPRETER_FREEZE_COUNT = 1000


class Evaluation(NamedTuple):
    """The result of fitting and scoring one candidate with one seed."""

    losses: list[float]  # one per swept alpha, or a single loss
    error: str | None = None  # the exception message, if the fit failed
    signature: Signature | None = None

    @classmethod
    def from_error(cls, error: Exception, alphas: Sequence[float]) -> "Evaluation":
        return cls([np.inf] * max(1, len(alphas)), str(error))


class Problem[M: Model]:
    """A model factory, with the data and the loss on which its candidates are evaluated."""

    def __init__(
        self,
        build: Callable[..., M],
        fixed_parameters: dict[str, object],
        split: ValidationSplit,
        loss: Loss,
        targets: TargetFunction | None,
    ) -> None:
        self.build, self.fixed_parameters, self.split = build, fixed_parameters, split
        self.loss, self.targets = loss, targets
        self.alphas: list[float] = []  # ascending; empty if alpha is not swept
        self.signature_seed: int | None = None  # its evaluations include the model's signature
        self.default_dtype = torch.get_default_dtype()  # a worker process has its own default

    def build_candidate(self, parameters: Parameters, seed: int) -> M:
        """Call `build` with the fixed and the sampled parameters."""
        arguments = {**self.fixed_parameters, **parameters}
        arguments.pop("training_noise", None)
        accepted_names = inspect.signature(self.build).parameters
        arguments |= get_seed_arguments(self.build, arguments, seed) or {}
        if "alpha" in accepted_names and self.alphas:
            arguments["alpha"] = self.alphas[0]
        elif self.alphas:
            arguments.pop("alpha", None)
        model = self.build(**arguments)
        if not isinstance(model, ESNModel | ESN):
            raise TypeError(f"build must return an ESNModel or an ESN, got {type(model).__name__}")
        return model

    def seed_generators(self, parameters: Parameters, seed: int) -> AbstractContextManager[None]:
        """Return a context that seeds the global generators if `build` cannot receive a seed."""
        arguments = {**self.fixed_parameters, **parameters}
        if get_seed_arguments(self.build, arguments, seed) is None:
            return WeightSource(seed).seed_global_generators()
        return nullcontext()

    def validate_candidate(self, model: Model, parameters: Parameters) -> None:
        """Raise the configuration errors that every trial would report as an infinite loss."""
        split = self.split
        if isinstance(model, ESN):
            if self.targets or "training_noise" in {**self.fixed_parameters, **parameters}:
                raise TypeError("targets and training_noise require an ESNModel, got an ESN")
            return
        for run in split.runs:
            check_finite("The series and drivers of an ESNModel", run[None])
        feedback_width, *driver_widths = model.input_widths
        if (feedback_width, sum(driver_widths)) != (split.feature_count, split.driver_count):
            raise ValueError(
                f"The model takes {feedback_width} features and {sum(driver_widths)} driver "
                f"columns, but series has {split.feature_count} and drivers has {split.driver_count}"
            )
        model.check_closed_loop()
        if self.targets is None and not _predicts_next_sample(model):
            raise ValueError(
                "The model's first output is not the output of its readouts, so pass their targets: "
                "targets=lambda present, following: {name: target, ...}"
            )
        self._fit_model(model, parameters, 0, [split.runs[0][:3]], washout=0, alpha=None)

    def evaluate_candidate(self, parameters: Parameters, seed: int) -> Evaluation:
        """Fit a candidate to the training data, and score its validation forecasts."""
        with (
            _global_state_lock,
            _use_default_dtype(self.default_dtype),
            self.seed_generators(parameters, seed),
            _collect_garbage_on_exit(),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "The forecast diverged")
            # A separate frame releases the model before the garbage collection.
            return self._build_and_score(parameters, seed)

    def compute_signature(self, parameters: Parameters, seed: int) -> Signature:
        """Build a candidate, and return the signature that its evaluation would have."""
        with _global_state_lock, self.seed_generators(parameters, seed), _collect_garbage_on_exit():
            return self._describe_model(self.build_candidate(parameters, seed))

    def _describe_model(self, model: Model) -> Signature:
        for readout in find_swept_readouts(model) if self.alphas else ():
            readout.alpha = 1.0  # the sweep replaces it, and may change between calls
        return compute_model_signature(model, self.split.runs[0])

    def _build_and_score(self, parameters: Parameters, seed: int) -> Evaluation:
        model = self.build_candidate(parameters, seed)
        signature = self._describe_model(model) if seed == self.signature_seed else None
        return self._fit_and_score(model, parameters, seed)._replace(signature=signature)

    def _fit_and_score(self, model: Model, parameters: Parameters, seed: int) -> Evaluation:
        split = self.split
        try:
            if isinstance(model, ESN):
                forecasts = [self._backtest_esn(model)]
            else:
                alpha = self.alphas[0] if self.alphas else None
                self._fit_model(
                    model, parameters, seed, split.get_training_runs(), split.washout, alpha
                )
                forecasts = list(self._sweep_alphas(model))
        except (ValueError, torch.linalg.LinAlgError) as error:  # type: ignore[attr-defined]
            return Evaluation.from_error(error, self.alphas)
        return Evaluation([split.compute_loss(self.loss, forecast) for forecast in forecasts])

    def refit_candidate(
        self, parameters: Parameters, seed: int, series: SeriesData, drivers: SeriesData | None
    ) -> M:
        """Return the candidate fitted to both the training and the validation data."""
        with self.seed_generators(parameters, seed):
            model = self.build_candidate(parameters, seed)
            if isinstance(model, ESN):
                model.fit(series, drivers)
            else:
                alpha = parameters["alpha"] if self.alphas else None
                self._fit_model(model, parameters, seed, self.split.runs, self.split.washout, alpha)
        return model

    def _fit_model(
        self,
        model: ESNModel,
        parameters: Parameters,
        seed: int,
        runs: Sequence[Tensor],
        washout: int,
        alpha: float | None,
    ) -> None:
        if alpha is not None:
            for readout in find_swept_readouts(model):
                readout.alpha = alpha
        blocks = []
        for run in runs:
            series = run[None, :, : self.split.feature_count]
            present, following = series[:, :-1], series[:, 1:]
            targets = (
                dict.fromkeys(model.readouts(), following)
                if self.targets is None
                else self.targets(present.clone(), following.clone())
            )
            blocks.append((_split_inputs(model, run[None, :-1]), targets))
        arguments: Parameters = {**self.fixed_parameters, **parameters}
        trainer = ESNTrainer(model, noise=arguments.get("training_noise", 0.0), seed=seed)
        trainer.fit_stream(blocks, washout=washout, independent=True)

    def _sweep_alphas(self, model: ESNModel) -> Iterator[Tensor]:
        """Yield the forecasts at each alpha, solved from the statistics of a single fit."""
        split = self.split
        warmup = _split_inputs(model, split.extract_windows(-split.washout, 0))
        future_drivers = _split_inputs(model, split.extract_windows(0, split.horizon))[1:]
        readouts = find_swept_readouts(model) if len(self.alphas) > 1 else []
        solutions = [r.statistics.sweep(self.alphas, r.bias is not None) for r in readouts]
        for alpha_index in range(max(1, len(self.alphas))):
            for readout, weights in zip(readouts, solutions, strict=True):
                readout.set_solution(weights[alpha_index], readout.statistics)
            yield forecast_with_model(model, warmup, future_drivers, split.horizon)

    def _backtest_esn(self, esn: ESN) -> Tensor:
        split, width = self.split, self.split.feature_count
        has_drivers = split.driver_count > 0
        runs = split.get_training_runs()
        esn.fit([x[:, :width] for x in runs], [x[:, width:] for x in runs] if has_drivers else None)
        forecasts = []
        for run_index, origin in split.origins:  # not batched: the histories differ in length
            run = split.runs[run_index][None]
            inputs = [run[..., :width], run[..., width:]] if has_drivers else [run]
            histories = [x[:, :origin] for x in inputs]
            future_drivers = [x[:, origin : origin + split.horizon] for x in inputs[1:]]
            forecast = forecast_with_estimator(esn, histories, future_drivers, split.horizon)
            forecasts.append(torch.as_tensor(forecast))
        return torch.cat(forecasts)


def find_swept_readouts(model: Model) -> list[Any]:
    """Return the ridge readouts on which no other depends. An `ESN` sweeps alpha internally."""
    if isinstance(model, ESN) or not (readouts := model.readouts()):
        return []
    last_stage = (readouts[name] for name in ESNTrainer(model).stages()[-1])
    ridge_solvers = (RidgeReadoutLayer.solve, CGReadoutLayer.solve)
    return [readout for readout in last_stage if type(readout).solve in ridge_solvers]


def _predicts_next_sample(model: ESNModel) -> bool:
    graph = model.graph
    nodes = [graph.nodes[graph.outputs[0]]]
    if isinstance(model._modules.get(nodes[0].name), Average):
        nodes = [graph.nodes[parent] for parent in nodes[0].parents]
    return {model._modules.get(node.name) for node in nodes} >= {*model.readouts().values()}


def _split_inputs(model: ESNModel, rows: Tensor) -> list[Tensor]:
    return list(rows.to(ESNTrainer(model).like).split(model.input_widths, -1))


@contextmanager
def _use_default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous_dtype = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous_dtype)


@contextmanager
def _collect_garbage_on_exit() -> Iterator[None]:
    """Free the reference cycles of models: the collector counts objects and ignores their size."""
    # Freezing excludes older objects, as a full collection takes longer than a small trial. It is
    # skipped if the application has frozen objects, which `gc.unfreeze` would release too.
    if can_freeze := gc.get_freeze_count() <= _MAX_INTERPRETER_FREEZE_COUNT:
        gc.collect(1)
        gc.freeze()
    try:
        yield
    finally:
        gc.collect()
        if can_freeze:
            gc.unfreeze()
