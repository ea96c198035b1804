"""The engine's facade: systems, their plans, and the layers that store states between calls."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING, Self, cast

import torch
from torch import Tensor, nn

from resdag._memory import require_memory
from resdag.engine.backends import reference
from resdag.engine.backends.selection import (
    Selection,
    requires_gradient,
    select_adjoint_executor,
    select_executor,
)
from resdag.engine.cache import MAX_CHECK_LENGTH, ProgramCache
from resdag.engine.fallback import GRADIENT_REQUIRED, Fallback, FallbackCause
from resdag.engine.guards import Unwatched
from resdag.engine.modes import (
    ModuleSelector,
    find_context_fallback,
    hold_evaluation_mode,
    mode_lock,
    select_all,
    select_none,
)
from resdag.engine.passes import (
    Cell,
    GraphFunction,
    Pass,
    create_initial_state,
    get_active_pass,
    scan_on_torch,
)
from resdag.engine.schedule import Apply, Result, Schedule, States, Tensors

if TYPE_CHECKING:
    from resdag.engine.backends.cpu.adjoint import CpuAdjointExecutor
    from resdag.engine.purity.shapes import ShapeCheck

_MIN_FUSED_GRADIENT_STEPS = 3  # torch is faster for fewer
_MAX_STORED_FEATURE_BYTES = 2**25


class RecurrentLayer(nn.Module, ABC):
    """A layer that runs a cell. Inside a `System`, the system supplies its state."""

    @property
    @abstractmethod
    def state(self) -> Tensor | None:
        """The state that is stored between calls."""

    @property
    def has_explicit_state(self) -> bool:
        """Whether the caller set the state, so that another batch size is an error, not a restart."""
        return False

    @abstractmethod
    def store_state(self, state: Tensor | None) -> None:
        """Replace the stored state, without a copy or validation.

        Args:
            state: The new state, or None to clear it.
        """

    @abstractmethod
    def get_cell_system(self) -> "CellSystem":
        """Return the cell as a system, which is cached until the cell is replaced."""

    def _advance(self, cell: Cell, inputs: Tensors) -> Tensor:
        """Run `cell` over `inputs` from the state of the enclosing system, or the stored one."""
        if (active_pass := get_active_pass()) is not None:
            return active_pass.advance(self, cell, inputs)
        return _exclude_from_compilation(self._advance_stored_state)(inputs)

    def _advance_stored_state(self, inputs: Tensors) -> Tensor:
        plan = self.get_cell_system().get_plan(inputs)
        outputs, states = plan._resume(inputs, [self])
        self.store_state(states[0])
        return outputs[0]


class _SharedCaches:
    """What a system shares with its variants."""

    def __init__(self) -> None:
        self.program: ProgramCache[RecurrentLayer] | None = None
        self.derived_systems: dict[Hashable, System] = {}


class System(Unwatched):
    """A pure function `(inputs, states) -> (outputs, states)`, and the means to run it over time.

    Args:
        function: Maps `(batch, time, features)` inputs to a sequence of outputs.
        layers: Every module that `function` calls. The reservoirs among them define the states.
            The dict is read again after any change, so it may be a module's `_modules`.
        input_sizes: The number of features of each input.

    Example:
        >>> layer = resdag.ESNLayer(20, 3, seed=0)
        >>> system = resdag.engine.System(lambda x: [layer(x)], {"reservoir": layer}, [3])
        >>> schedule = resdag.engine.Schedule.from_counts(10)
        >>> outputs, states = system.run([torch.ones(1, 10, 3)], schedule)
        >>> outputs[0].shape, states[0].shape
        (torch.Size([1, 10, 20]), torch.Size([1, 20]))
    """

    _selector: ModuleSelector = staticmethod(select_none)
    _compiles_step = False

    def __init__(
        self, function: GraphFunction, layers: dict[str, nn.Module], input_sizes: Sequence[int]
    ) -> None:
        self.function, self.layers, self.input_sizes = function, layers, tuple(input_sizes)
        self._caches = _SharedCaches()

    @property
    def reservoirs(self) -> list[RecurrentLayer]:
        """The layers that have a state, in the order of the states."""
        return self._get_cache().reservoirs

    def get_plan(self, inputs: Tensors) -> "Plan":
        """Select the backend for the current weights.

        Args:
            inputs: Tensors with the widths, dtype and device of the inputs to run.

        Returns:
            A plan that is valid until a module changes.
        """
        return Plan(self, inputs)

    def run(self, inputs: Tensors, schedule: Schedule, states: States | None = None) -> Result:
        """Run a schedule. The stored states are neither read nor changed.

        Args:
            inputs: One `(batch, time, features)` tensor for each input. The first must extend to
                the last observed step, and the others to the last step.
            schedule: The observed and free steps.
            states: The initial states, in the order of `reservoirs`. None stands for zeros.

        Returns:
            The list of outputs from step `schedule.keep_from` on, and the list of final states.

        Raises:
            ValueError: If a state has another batch size than `inputs`, or `schedule` has free
                steps and a layer reads other time steps.
        """
        return self.get_plan(inputs).run(inputs, schedule, states)

    def run_step(self, inputs: Tensors, states: States | None = None) -> Result:
        """Run one step in plain torch, which any transform can trace.

        Args:
            inputs: One `(batch, features)` tensor for each input.
            states: The states, in the order of `reservoirs`. None stands for zeros.

        Returns:
            The list of `(batch, features)` outputs, and the list of next states.

        Raises:
            ValueError: If a state has another batch size than `inputs`, or a layer reads other
                time steps (not checked under a transform).
        """
        cache, frames = self._get_cache(), [x[:, None].clone() for x in inputs]
        # The check compares values, which is not possible under a transform.
        fallback = find_context_fallback()
        if get_active_pass() is None and not (
            fallback and fallback.cause is FallbackCause.TRANSFORM
        ):
            _require_single_steps(cache.find_time_dependent_layer(frames, 1))
        outputs, final_states = cache.apply(
            _scan_checked, frames, states or [None] * cache.state_count
        )
        return [y[:, 0] for y in outputs], final_states

    def advance(self, inputs: Tensors, check_modules: Callable[[list[nn.Module]], None]) -> Tensors:
        """Run from the stored states and replace them, as a module's `forward` does.

        A state of another batch size restarts from zeros. Inside another system, that system
        manages the states.

        Args:
            inputs: One `(batch, time, features)` tensor for each input.
            check_modules: Called with the system's modules before the states are stored. It is not
                called inside another system.

        Returns:
            The outputs for every step.
        """
        if get_active_pass() is not None:
            return self.function(*inputs)
        return _exclude_from_compilation(self._advance_stored_states)(inputs, check_modules)

    def _advance_stored_states(
        self, inputs: Tensors, check_modules: Callable[[list[nn.Module]], None]
    ) -> Tensors:
        plan = self.get_plan(inputs)
        outputs, states = plan._resume(inputs, plan.reservoirs)
        check_modules(plan.modules)
        plan.store_states(states)
        return outputs

    def with_evaluation_mode(self, selector: ModuleSelector = select_all) -> Self:
        """Return a variant of the system that runs modules in evaluation mode.

        Args:
            selector: Returns True for the modules to run in evaluation mode. By default, all.
        """
        return self._create_variant(_selector=selector)

    def with_compiled_step(self) -> Self:
        """Return the system whose closed-loop step, if it is not fused, runs under `torch.compile`."""
        return self._create_variant(_compiles_step=True)

    def get_derived_system(self, key: Hashable, system: "System") -> "System":
        """Cache a system that is derived from this one, so that it is traced only once.

        Args:
            key: Identifies the derivation.
            system: The system to cache if `key` is new, or its cached system has other layers.

        Returns:
            The cached system, with the evaluation mode of this one.
        """
        systems = self._caches.derived_systems
        if key not in systems or systems[key].layers != system.layers:
            systems[key] = system
        return systems[key].with_evaluation_mode(self._selector)

    def _create_variant(self, **changes: object) -> Self:
        variant = object.__new__(type(self))
        variant.__dict__ = self.__dict__ | changes
        return variant

    def _create_cache(self) -> ProgramCache[RecurrentLayer]:
        return ProgramCache(self.function, self.layers, RecurrentLayer)  # type: ignore[type-abstract]

    def _get_cache(self) -> ProgramCache[RecurrentLayer]:
        cache = self._caches.program
        if cache is None or not cache.is_valid():
            with mode_lock:
                cache = self._caches.program = self._create_cache()
        return cache


class CellSystem(System):
    """One cell as a system, with one output and one state.

    Args:
        cell: The cell, which is shared and not copied.

    Example:
        >>> system = resdag.engine.CellSystem(resdag.ESNLayer(20, 3, seed=0).cell)
        >>> outputs, states = system.run_step([torch.ones(4, 3)])
        >>> states[0].shape
        torch.Size([4, 20])
    """

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        super().__init__(cell, {"cell": cast(nn.Module, cell)}, cell.input_sizes)

    def _create_cache(self) -> ProgramCache[RecurrentLayer]:
        return ProgramCache(None, self.layers, RecurrentLayer)  # type: ignore[type-abstract]


class Plan:
    """A system with its backend selected. It does not check for later changes to the modules.

    Args:
        system: The system to run.
        inputs: Tensors with the widths, dtype and device of the inputs to run.

    Attributes:
        modules: Every module of the system.
        reservoirs: The layers that have a state, in the order of the states.

    Example:
        >>> system = resdag.models.classic_esn(20, 3, seed=0).system
        >>> system.get_plan([torch.ones(1, 1, 3)]).fallback is None
        True
    """

    def __init__(self, system: System, inputs: Tensors) -> None:
        self.system, self._cache = system, (cache := system._get_cache())
        self.modules, self.reservoirs = cache.modules, cache.reservoirs
        self._cell_plans: dict[int, Plan] = {}
        selection, self._shape_check = select_executor(cache, system._selector, inputs)
        self._fallback = selection if isinstance(selection, Fallback) else None
        self._executor = None if isinstance(selection, Fallback) else selection
        self._inputs = inputs if selection is GRADIENT_REQUIRED else ()

    @property
    def fallback(self) -> Fallback | None:
        """Why the plan runs on plain torch, or None if it is fused."""
        if self._fallback is not GRADIENT_REQUIRED:
            return self._fallback
        return selection if isinstance(selection := self._adjoint[0], Fallback) else None

    @cached_property
    def _adjoint(self) -> "Selection[CpuAdjointExecutor]":
        """Selected on first use, because a run with frozen reservoirs may not need the trace."""
        return select_adjoint_executor(self._cache, self.system._selector, self._inputs)

    def explain(self) -> str:
        """Describe the backend and, for plain torch, the reason."""
        selection = (
            self._adjoint[0]
            if self._fallback is GRADIENT_REQUIRED
            else self._executor or self._fallback
        )
        assert selection is not None
        if isinstance(selection, Fallback):
            return f"torch: {selection.message}"
        return selection.description

    def get_stored_states(self) -> list[Tensor | None]:
        """Return the reservoirs' stored states, without copying them."""
        return [layer.state for layer in self.reservoirs]

    def store_states(self, states: States) -> None:
        """Replace the reservoirs' stored states, without copying them.

        Args:
            states: One state or None for each of `reservoirs`.
        """
        for layer, state in zip(self.reservoirs, states, strict=True):
            layer.store_state(state)

    def run(self, inputs: Tensors, schedule: Schedule, states: States | None = None) -> Result:
        """Run a schedule. The stored states are neither read nor changed.

        Args:
            inputs: One `(batch, time, features)` tensor for each input. The first must extend to
                the last observed step, and the others to the last step.
            schedule: The observed and free steps.
            states: The initial states, in the order of `reservoirs`. None stands for zeros.

        Returns:
            The list of outputs from step `schedule.keep_from` on, and the list of final states.

        Raises:
            ValueError: If a state has another batch size than `inputs`, or `schedule` has free
                steps and a layer reads other time steps.
        """
        states = [None] * self._cache.state_count if states is None else states
        return self._run(inputs, schedule, states, ())

    def bind_step(self, inputs: Tensors, states: Tensors, outputs: Tensors) -> Callable[[], object]:
        """Bind one observed step to preallocated contiguous tensors.

        Args:
            inputs: The `(1, 1, features)` tensors that each step reads.
            states: The states that each step reads and overwrites.
            outputs: The tensors that each step overwrites with its outputs.

        Returns:
            A function without arguments that runs one step in place.
        """
        from resdag.engine.backends.cpu.executor import CpuExecutor

        if isinstance(self._executor, CpuExecutor) and not self._executor.step.noises:
            return self._executor.bind_step(inputs, states, outputs)

        def run_step() -> None:
            results, final_states = self.run(inputs, Schedule.from_counts(1), states)
            for target, result in zip([*outputs, *states], [*results, *final_states], strict=True):
                target.copy_(result)

        return run_step

    def find_time_dependent_layer(self, inputs: Tensors, step_count: int) -> str | None:
        """Find a layer, such as `Conv1d`, that gives other results if a series is run in chunks.

        Args:
            inputs: Sample inputs, which set the scale of the test series.
            step_count: The length of the series. At most 4,096 steps are tested.

        Returns:
            A description of the layer for an error message, or None.
        """
        check = self._adjoint[1] if self._fallback is GRADIENT_REQUIRED else self._shape_check
        length = min(step_count, MAX_CHECK_LENGTH)
        if self.fallback is None and (check is None or check.accepts(1, length)):
            return None
        return self._cache.find_time_dependent_layer(inputs, step_count)

    def require_single_steps(self, inputs: Tensors, step_count: int) -> None:
        """Check that the system can run one step at a time.

        Args:
            inputs: Sample inputs, which set the scale of the test series.
            step_count: The length of the series.

        Raises:
            ValueError: If `find_time_dependent_layer` finds a layer.
        """
        _require_single_steps(self.find_time_dependent_layer(inputs, step_count))

    def _resume(self, inputs: Tensors, layers: Sequence[RecurrentLayer]) -> Result:
        """Run from the layers' states. One left by a call of another batch size is discarded."""
        optional = [index for index, layer in enumerate(layers) if not layer.has_explicit_state]
        schedule = Schedule.from_counts(inputs[0].shape[1])
        return self._run(inputs, schedule, [layer.state for layer in layers], optional)

    def _run(
        self, inputs: Tensors, schedule: Schedule, states: States, optional: Container[int]
    ) -> Result:
        executor, check = self._executor, self._shape_check
        if executor is not None and (check is None or _accepts_shapes(check, inputs, schedule)):
            start = self._resolve_states(inputs, states, executor.state_row_counts, optional)
            if not requires_gradient([*inputs, *start]):
                return executor(inputs, start, schedule)
            self._inputs = inputs
        if self._inputs and (result := self._run_adjoint(inputs, schedule, states, optional)):
            return result
        apply = apply_step = cast(Apply, partial(self._cache.apply, partial(self._scan, optional)))
        if not schedule.is_observed.all():
            self.require_single_steps(inputs, len(schedule.is_observed))
            if self.system._compiles_step and self._cache.function is not None:
                apply_step = self._get_compiled_step(self._cache.function, inputs[0].device)
        with hold_evaluation_mode(filter(self.system._selector, self.modules)):
            return reference.run_on_torch(apply, apply_step, inputs, states, schedule)

    def _resolve_states(
        self, inputs: Tensors, states: States, row_counts: list[int], optional: Container[int]
    ) -> States:
        batch_size = inputs[0].shape[0]
        return [
            _resolve_state(cell, states[i], batch_size * row_counts[i], i in optional)
            for i, cell in enumerate(self._cache.cells)
        ]

    def _run_adjoint(
        self, inputs: Tensors, schedule: Schedule, states: States, optional: Container[int]
    ) -> Result | None:
        """Run with a fused gradient, or return None if that is not possible or not faster."""
        if not torch.is_grad_enabled() or self._is_torch_faster(inputs, schedule, states):
            return None
        executor, check = self._adjoint
        if isinstance(executor, Fallback) or (
            check and not _accepts_shapes(check, inputs, schedule)
        ):
            return None
        from resdag.engine.autograd import run_differentiably  # it imports Numba

        states = self._resolve_states(inputs, states, executor.state_row_counts, optional)
        return run_differentiably(
            executor, self._cache, self.system._selector, inputs, states, schedule
        )

    def _is_torch_faster(self, inputs: Tensors, schedule: Schedule, states: States) -> bool:
        """Frozen reservoirs can run fused on their own, and the other layers on all steps at once."""
        if (step_count := len(schedule.is_observed)) < _MIN_FUSED_GRADIENT_STEPS:
            return True
        if self._cache.function is None or 0 in schedule.is_observed.tobytes():
            return False
        width = sum(cell.output_size for cell in self._cache.cells)
        weights = (x for layer in self.reservoirs for x in layer.parameters())
        return len(inputs[0]) * step_count * width * inputs[
            0
        ].itemsize <= _MAX_STORED_FEATURE_BYTES and not requires_gradient(
            chain(inputs, states, weights)
        )

    def _get_compiled_step(self, function: GraphFunction, device: torch.device) -> Apply:
        cache, reservoirs = self._cache, self.reservoirs

        def run_pass(function: GraphFunction, inputs: Tensors, states: States) -> Result:
            return Pass(reservoirs, states, scan_on_torch).run(function, inputs)

        if cache.compiled_step is None:
            cache.compiled_step = reference.compile_step(function, run_pass, device)
        return cache.compiled_step

    def _scan(
        self,
        optional: Container[int],
        index: int,
        cell: Cell,
        inputs: Tensors,
        state: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Run one reservoir, fused if possible, while the graph around it runs on torch."""
        state = _resolve_state(cell, state, inputs[0].shape[0], index in optional)
        if state is not None:  # autograd cannot save a tensor that was created in inference mode
            state = state.to(inputs[0], copy=state.is_inference())
        is_short = inputs[0].shape[1] < _MIN_FUSED_GRADIENT_STEPS
        if self._cache.function is None or (is_short and requires_gradient([*inputs, state])):
            if (x := inputs[0]).is_cpu:  # the drive, each step's output, and the stacked outputs
                byte_count = 3 * x.shape[0] * x.shape[1] * cell.output_size * x.itemsize
                require_memory("The output of a reservoir on plain torch", byte_count)
            return scan_on_torch(index, cell, inputs, state)
        if index not in self._cell_plans:
            self._cell_plans[index] = self.reservoirs[index].get_cell_system().get_plan(inputs)
        outputs, states = self._cell_plans[index].run(
            inputs, Schedule.from_counts(inputs[0].shape[1]), [state]
        )
        return outputs[0], states[0]


def _accepts_shapes(check: "ShapeCheck", inputs: Tensors, schedule: Schedule) -> bool:
    """Check each shape at which the reference would run the code."""
    segments = schedule.iterate_segments()
    lengths = {stop - start if is_observed else 1 for start, stop, is_observed in segments}
    return all(check.accepts(len(inputs[0]), length) for length in lengths)


def _resolve_state(
    cell: Cell, state: Tensor | None, row_count: int, is_optional: bool = False
) -> Tensor | None:
    """Return the state that a run starts from, or None for zeros."""
    if state is not None and state.shape[0] == row_count:
        return state
    if state is not None and not is_optional:
        raise ValueError(
            f"The run continues from a state of batch size {state.shape[0]}, but the input has "
            f"batch size {row_count}. Reset the states (reset=True), or set a matching state."
        )
    return create_initial_state(cell, row_count)


def _scan_checked(
    index: int, cell: Cell, inputs: Tensors, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    return scan_on_torch(index, cell, inputs, _resolve_state(cell, state, inputs[0].shape[0]))


def _require_single_steps(layer_name: str | None) -> None:
    if layer_name:
        raise ValueError(
            f"This call runs one step at a time, but {layer_name} gives other results that way: "
            "it reads other time steps. Give the model memory with a reservoir instead; "
            "BaseReservoirLayer takes any ReservoirCell."
        )


def _exclude_from_compilation[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`torch.compile` would unroll the whole time loop."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function
