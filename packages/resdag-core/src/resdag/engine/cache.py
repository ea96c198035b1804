"""What is derived from a system's modules, for as long as their attributes do not change."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, cast

from torch import nn

from resdag.engine import _torch
from resdag.engine.fallback import Fallback
from resdag.engine.guards import ReadGuard, Snapshot
from resdag.engine.modes import mode_lock
from resdag.engine.passes import Cell, GraphFunction, Pass, Scan
from resdag.engine.schedule import Apply, Executor, Result, States, Tensors
from resdag.engine.time_dependence import TimeDependenceCheck

if TYPE_CHECKING:
    from resdag.engine.lowering.adjoint import Adjoint
    from resdag.engine.lowering.ir import Step
    from resdag.engine.purity.shapes import ShapeCheck

_MIN_CHECK_LENGTH, MAX_CHECK_LENGTH = 32, 4096


class ProgramCache[R: nn.Module]:
    """The traces and executors of a graph function, or of a single cell if `function` is None."""

    def __init__(
        self, function: GraphFunction | None, layers: dict[str, nn.Module], reservoir_class: type[R]
    ) -> None:
        self.function, self.layers, self.snapshot = function, layers, Snapshot(layers)
        self.modules = self.snapshot.modules
        self.reservoirs = [m for m in self.modules if function and isinstance(m, reservoir_class)]
        cells = [layer.cell for layer in self.reservoirs] if function else [layers["cell"]]
        self.cells, self.state_count = cast(list[Cell], cells), len(cells)
        self.hooked_modules = [m for m in self.modules if any(_torch.get_forward_hook_tables(m))]
        self.executors: dict[Hashable, Executor | Fallback] = {}
        self.steps: dict[Hashable, Step] = {}
        self.adjoint_executors: dict[Hashable, object] = {}
        self.adjoints: dict[Hashable, Adjoint | Fallback] = {}
        self.shape_checks: dict[Hashable, tuple[ShapeCheck, Fallback]] = {}
        self.reads = ReadGuard()
        self.compiled_step: Apply | None = None
        self._time_independent_length = 0

    def is_valid(self) -> bool:
        """Return True if no attribute of a module, and nothing that a trace read, has changed."""
        return self.snapshot.attributes.is_valid() and self.reads.is_valid()

    def apply(self, scan: Scan, inputs: Tensors, states: States) -> Result:
        """Run one pass over whole sequences, in which `scan` runs each cell."""
        if self.function is not None:
            return Pass(self.reservoirs, states, scan).run(self.function, inputs)
        outputs, state = scan(0, self.cells[0], inputs, states[0])
        return [outputs], [state]

    def create_time_dependence_check(self) -> TimeDependenceCheck | None:
        if self.function is None:
            return None
        return TimeDependenceCheck(self.function, self.layers, self.reservoirs, self.snapshot)

    def find_time_dependent_layer(self, inputs: Tensors, step_count: int) -> str | None:
        """Name a layer that gives other results if `step_count` steps are run one at a time."""
        length = min(max(step_count, _MIN_CHECK_LENGTH), MAX_CHECK_LENGTH)
        if length <= self._time_independent_length:
            return None
        if (check := self.create_time_dependence_check()) is None:
            return None
        layer_name = check.find_time_dependent_layer(inputs, length, (length, 1))
        if layer_name is None:
            self._time_independent_length = length
        return layer_name

    def invalidate_stale_entries(self) -> None:
        """Drop executors after a weight update. A trace stays if it reads that weight at run time."""
        with mode_lock:
            edited = self.snapshot.find_edited_storages()

            def is_current(step: "Step") -> bool:
                return edited is not None and edited <= step.runtime_storages

            self.steps = {key: step for key, step in self.steps.items() if is_current(step)}
            # A failed trace stays too, or each step of an optimizer would repeat it.
            self.adjoints = {
                key: x
                for key, x in self.adjoints.items()
                if isinstance(x, Fallback) or is_current(x.forward)
            }
            self.executors, self.adjoint_executors = {}, {}
            self.snapshot.watch_tensors(start_again=True)
