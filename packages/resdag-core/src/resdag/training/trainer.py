"""Fits a model's readouts in dependency order, from statistics accumulated in chunks."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from resdag._checks import check_finite, validate_integer
from resdag._threads import prefetch_items
from resdag._transaction import restore_on_failure
from resdag.core.model import ESNModel
from resdag.engine import Plan, Schedule, States, System, Tensors
from resdag.layers import ReservoirCell
from resdag.layers.readouts.base import Accumulator, get_block_row_count
from resdag.layers.readouts.statistics import Statistics
from resdag.layers.readouts.updates import is_tiling_faster
from resdag.training.blocks import (
    Block,
    Inputs,
    StreamItem,
    Targets,
    TensorOrArray,
    check_chunk,
    create_training_block,
    create_warmup_blocks,
    iterate_blocks,
    read_steps,
)
from resdag.training.ranks import RankGroup
from resdag.training.streaming import iterate_chunks

type Stage = dict[str, int]  # readout name -> index of its input node, for readouts of one pass
type Accumulators = dict[str, Accumulator]

_MAX_CHUNK_ELEMENTS = 2**24  # bounds memory for readouts that read many rows per step


class _StageSignature(NamedTuple):
    """The values that must be equal on all ranks before their statistics are merged."""

    readout_settings: set[tuple[str, str, str, object]]
    feature_formats: list[tuple[torch.Size, torch.dtype]]
    features: list[Tensor]


def needs_evaluation_mode(module: nn.Module) -> bool:
    """Dropout and batch normalization use evaluation mode, but a cell's noise stays enabled."""
    return not isinstance(module, ReservoirCell)


class ESNTrainer:
    """Fits the readouts of an `ESNModel`, in memory that does not grow with the series length.

    Args:
        model: The model to fit in place.
        noise: Standard deviation, as a scalar or per channel, of Gaussian noise that is added to
            the feedback but not to the targets. It trains the model to return to the attractor,
            which stabilizes long forecasts.
        seed: Seed of the noise. None draws one from torch's global generator.
        distributed: True for the default process group, or a process group. Every rank fits an
            identical model to different runs, and obtains the readouts that one process would fit
            to all the runs.

    Raises:
        TypeError: If `model` is not an `ESNModel`.
        ValueError: If `noise` is negative, is not finite or has the wrong shape.

    Example:
        >>> x = resdag.datasets.lorenz(300, seed=0) / 20
        >>> model = resdag.models.classic_esn(50, 3, seed=0)
        >>> resdag.ESNTrainer(model, noise=1e-3, seed=0).fit(x[:, :50], x[:, 50:-1], x[:, 51:])
        >>> model.forecast(x[:, -50:], horizon=10).shape
        torch.Size([1, 10, 3])
    """

    def __init__(
        self,
        model: ESNModel,
        *,
        noise: float | Sequence[float] | TensorOrArray = 0.0,
        seed: int | None = None,
        distributed: "bool | torch.distributed.ProcessGroup" = False,
    ) -> None:
        if not isinstance(model, ESNModel):
            raise TypeError(f"model must be an ESNModel, got {type(model).__name__}")
        self.model, self.distributed = model, distributed
        self.seed = None if seed is None else validate_integer("seed", seed, 0)
        self.noise = torch.as_tensor(noise, dtype=torch.float64, device="cpu")
        is_valid = self.noise.isfinite() & (self.noise >= 0)
        if self.noise.shape not in ((), (model.input_widths[0],)) or not is_valid.all():
            raise ValueError(
                f"noise must be 1 or {model.input_widths[0]} finite, non-negative numbers, "
                f"got {noise}"
            )

    def fit(
        self,
        warmup_inputs: Inputs | None,
        train_inputs: Inputs,
        targets: Targets,
        *,
        sample_weight: TensorOrArray | None = None,
    ) -> None:
        """Reset the states, warm up, and fit every readout. If this raises, the model is unchanged.

        Any tensor may be a NumPy array, including a memory-mapped one. Arrays are converted to the
        model's dtype and device one chunk at a time.

        Args:
            warmup_inputs: Steps that only initialize the reservoir states, in the format of
                `train_inputs`, or None.
            train_inputs: Feedback of shape `(batch, time, features)`, or a tuple
                `(feedback, *drivers)`.
            targets: A mapping from readout names to `(batch, time, outputs)` tensors aligned with
                `train_inputs`, or one tensor for a single readout or for the members of an
                `Average`. A trainable readout may be omitted.
            sample_weight: Weight of each step, of shape `(batch, time)`.

        Raises:
            TypeError: If an input or a target is neither a tensor nor a NumPy array.
            ValueError: If the data has the wrong shape, dtype or device or is not finite, or the
                keys of `targets` do not match the readouts.
            RuntimeError: If a distributed fit has no process group, or fails or is interrupted on
                another rank.

        Example:
            >>> x = resdag.datasets.lorenz(300, seed=0) / 20
            >>> model = resdag.models.classic_esn(50, 3, seed=0)
            >>> resdag.ESNTrainer(model).fit(x[:, :50], x[:, 50:-1], {"output": x[:, 51:]})
            >>> model.readouts()["output"].is_fitted
            True
        """
        with self._open_transaction() as ranks:
            block = create_training_block(
                self.model, "train_inputs", train_inputs, targets, sample_weight
            )
            blocks = [*create_warmup_blocks(self.model, warmup_inputs, block), block]
            self._fit_stages(block, blocks, lambda: blocks, ranks)

    def fit_stream(
        self, blocks: Iterable[StreamItem], *, washout: int, independent: bool = False
    ) -> None:
        """Fit like `fit`, but read the data from an iterable, one block at a time.

        Args:
            blocks: Tuples `(inputs, targets)` or `(inputs, targets, sample_weight)`, in the formats
                of `fit`. It is iterated once per entry of `stages()`, and once more if a reservoir
                follows the last readout. For more than one pass, it cannot be an iterator.
            washout: Number of initial steps of the stream that only initialize the states.
            independent: If False, each block continues the previous one. If True, each block is a
                separate run, with a separate washout and any batch size.

        Raises:
            TypeError: If a block is not such a tuple.
            ValueError: If no step follows the washout, `blocks` cannot be iterated often enough,
                or a layer reads other time steps, so that block boundaries would change the result.
                The errors of `fit` also apply.

        Example:
            >>> x = resdag.datasets.lorenz(301, seed=0) / 20
            >>> model = resdag.models.classic_esn(50, 3, seed=0)
            >>> blocks = zip(x[:, :-1].split(100, 1), x[:, 1:].split(100, 1))
            >>> resdag.ESNTrainer(model).fit_stream(blocks, washout=50)
            >>> model.readouts()["output"].is_fitted
            True
        """
        with self._open_transaction() as ranks:
            washout = validate_integer("washout", washout, 0)
            open_stream = partial(iterate_blocks, self.model, blocks, washout, independent)
            if (first_block := next(stream := open_stream(), None)) is None:
                raise ValueError("blocks must contain at least one block, got none")
            reopen_stream = None if isinstance(blocks, Iterator) else open_stream
            self._fit_stages(first_block, chain([first_block], stream), reopen_stream, ranks)

    def stages(self, names: Iterable[str] | None = None) -> list[Stage]:
        """Group the readouts into stages, each of which depends only on earlier stages.

        Args:
            names: Names of the readouts to include. None includes all.

        Returns:
            For each stage, a dict from readout names to the graph indices of their input nodes.

        Raises:
            ValueError: If a readout occurs more than once in the graph.
        """
        graph, readouts, pending, stages = self.model.graph, self.model.readouts(), {}, []
        layers = [self.model._modules[node.name] if node.parents else None for node in graph.nodes]
        for name in readouts if names is None else sorted(names):
            if layers.count(readouts[name]) > 1:
                raise ValueError(f"Readout {name!r} is used twice in the graph, but has one target")
            pending[name] = layers.index(readouts[name])
        while pending:
            stage = {
                name: graph.nodes[index].parents[0]
                for name, index in pending.items()
                if graph.find_ancestors(graph.nodes[index].parents).isdisjoint(pending.values())
            }
            stages.append(stage)
            pending = {name: index for name, index in pending.items() if name not in stage}
        return stages

    @property
    def like(self) -> Tensor:
        """A tensor with the dtype and device of the model's inputs."""
        return self.model.create_zero_inputs()[0]

    @contextmanager
    def _open_transaction(self) -> Iterator[RankGroup | None]:
        """Disable gradients; on an exception, restore the readouts and notify the other ranks."""
        ranks = None if self.distributed is False else RankGroup(self.distributed, self.like.device)
        with (
            ranks.propagate_errors() if ranks else nullcontext(),
            restore_on_failure(self.model.readouts().values()),
            torch.no_grad(),
        ):
            yield ranks

    def _fit_stages(
        self,
        first_block: Block,
        blocks: Iterable[Block],
        reopen_stream: Callable[[], Iterable[Block]] | None,
        ranks: RankGroup | None,
    ) -> None:
        model, stages = self.model, self.stages(first_block.targets)
        example_inputs = [read_steps(x, slice(1), self.like) for x in first_block.inputs]
        if len(self._get_stage_system(stages[-1]).reservoirs) < len(model.reservoirs()):
            stages.append({})  # an extra pass computes the states after the last readout
        if reopen_stream is None and len(stages) > 1:
            raise ValueError(
                f"model needs {len(stages)} passes over blocks, because layers depend on its "
                "readouts, but an iterator can be read only once. Pass a list, or an object whose "
                "__iter__ returns a new iterator."
            )
        seed = self.seed
        if seed is None and self.noise.any():
            seed = int(torch.randint(2**62, (), device="cpu"))
        readouts, first_row_count = model.readouts(), None
        for stage in stages:
            if ranks:
                signature = self._compute_signature(stage, example_inputs)
                ranks.all_reduce(signature, _check_signatures_match)
            accumulators = {name: readouts[name].new_statistics() for name in stage}
            rng = np.random.default_rng([seed or 0, ranks.rank if ranks else 0])
            blocks = reopen_stream() if reopen_stream and first_row_count else blocks
            system = self._get_stage_system(stage).with_evaluation_mode(needs_evaluation_mode)
            plan = system.get_plan(example_inputs)
            states, row_count = self._accumulate_blocks(
                plan, example_inputs, blocks, stage, accumulators, rng, ranks
            )
            if not row_count or row_count != (first_row_count := first_row_count or row_count):
                expected = (
                    f"the {first_row_count} of the first pass" if first_row_count else "at least 1"
                )
                raise ValueError(
                    f"blocks has {row_count} rows after its washout, expected {expected}"
                )
            if ranks:
                accumulators = ranks.all_reduce(accumulators, _merge_accumulators)
            for name, accumulator in accumulators.items():
                readouts[name].finish(accumulator)
        if ranks:
            ranks.check_all_succeeded()
        plan.store_states(states)

    def _get_stage_system(self, stage: Stage) -> System:
        graph = self.model.graph.extract_subgraph(list(stage.values()) or self.model.graph.outputs)
        return self.model.get_subsystem(graph)

    def _accumulate_blocks(
        self,
        plan: Plan,
        example_inputs: Sequence[Tensor],
        blocks: Iterable[Block],
        stage: Stage,
        accumulators: Accumulators,
        rng: np.random.Generator,
        ranks: RankGroup | None,
    ) -> tuple[States, int]:
        """Add `blocks` to `accumulators`, and return the final states and the row count."""
        readouts, reference, row_count = self.model.readouts(), self.like, 0
        shapes = [self.model.graph.nodes[index].shape or () for index in stage.values()]
        max_chunk_rows = min(
            get_block_row_count(max(readout.in_features for readout in readouts.values())),
            _MAX_CHUNK_ELEMENTS // max((math.prod(shape[2:]) for shape in shapes), default=1),
        )
        states: States = [None] * len(plan.reservoirs)
        # Prefetching gains nothing below 64 features, or if torch's threads occupy every core.
        can_prefetch = plan.fallback is None and all(
            isinstance(accumulator, Statistics)
            and accumulator.features >= 64
            and is_tiling_faster(reference, max_chunk_rows, accumulator.features)
            for accumulator in accumulators.values()
        )

        def read_inputs(block: Block, steps: slice) -> Tensors:
            inputs = [read_steps(x, steps, reference).detach() for x in block.inputs]
            check_chunk(block.label, inputs, example_inputs, steps.start)
            return [self._add_noise(inputs[0], rng), *inputs[1:]]

        for block in blocks:
            batch_size, step_count = block.batch_size, block.step_count
            time_dependent_layer = plan.find_time_dependent_layer(example_inputs, step_count)
            if time_dependent_layer and block.is_continuation:
                raise ValueError(
                    f"fit_stream runs one block at a time, but {time_dependent_layer} reads other "
                    "time steps, so the block boundaries would change the result. Pass the whole "
                    "series to fit."
                )
            states = [None] * len(states) if block.resets_states else states
            chunk_size = (
                step_count if time_dependent_layer else max(1, max_chunk_rows // batch_size)
            )
            washout = block.washout if stage else step_count
            read_block = partial(read_inputs, block)
            chunks = iterate_chunks(
                plan, read_block, step_count, chunk_size, states, washout, [block.washout]
            )
            # A single series uses one core, so the other cores can update the statistics meanwhile.
            should_prefetch = can_prefetch and batch_size == 1 and block.sample_weight is None
            with closing(prefetch_items(chunks) if should_prefetch else chunks) as chunk_iterator:
                for steps, features, _, final_states in chunk_iterator:
                    if ranks:
                        ranks.poll_failure()
                    states = final_states
                    if steps.start < washout:
                        continue
                    weights = None
                    if block.sample_weight is not None:
                        weights = read_steps(block.sample_weight, steps)
                    for name, x in zip(stage, features, strict=True):
                        y = read_steps(block.targets[name], steps)
                        check_finite(f"The target of {name!r} for {block.label}", y, steps.start)
                        readouts[name].accumulate(accumulators[name], x, y, weights)
            row_count += batch_size * (step_count - block.washout)
        return states, row_count

    def _add_noise(self, x: Tensor, rng: np.random.Generator) -> Tensor:
        if not self.noise.any():
            return x
        # Sampling in time-major order makes the noise independent of the chunk boundaries.
        samples = torch.from_numpy(rng.standard_normal((x.shape[1], x.shape[0], x.shape[2])))
        return x + (samples * self.noise).to(x).transpose(0, 1)

    def _compute_signature(self, stage: Stage, example_inputs: Sequence[Tensor]) -> _StageSignature:
        """Return the readouts' settings, and their features for a fixed pseudorandom input."""
        generator, readouts = torch.Generator().manual_seed(0), self.model.readouts()
        inputs = [torch.rand(1, 32, x.shape[2], generator=generator).to(x) for x in example_inputs]
        system = self._get_stage_system(stage).with_evaluation_mode()
        features, _ = system.run(inputs, Schedule.from_counts(32))
        settings = {
            (name, repr(readouts[name]), key, value)
            for name in stage
            for key, value in vars(readouts[name]).items()
            if type(value) in (int, float, str)
        }
        formats = [(x.shape, x.dtype) for x in features]
        return _StageSignature(settings, formats, features if stage else [])


def _check_signatures_match(local: _StageSignature, remote: _StageSignature) -> _StageSignature:
    """Raise `ValueError` if the models differ: their statistics would merge to a wrong result."""
    if (
        local.readout_settings != remote.readout_settings
        or local.feature_formats != remote.feature_formats
        or any(
            (a - b).abs().max() > torch.finfo(a.dtype).eps ** 0.5 * a.abs().max()
            for a, b in zip(local.features, remote.features, strict=True)
        )
    ):
        raise ValueError(
            "Every rank must have the same model, but their features or readout settings differ. "
            "Build it with the same seed and settings on every rank."
        )
    return local


def _merge_accumulators(local: Accumulators, remote: Mapping[str, Accumulator]) -> Accumulators:
    for name, accumulator in local.items():
        accumulator.merge(remote[name])
    return local
