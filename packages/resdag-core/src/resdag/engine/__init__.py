"""Runs a `System`, a pure function `(inputs, states) -> (outputs, states)`, on the fastest backend.

Other packages import this module only.
"""

from resdag.engine.fallback import Fallback, FallbackCause
from resdag.engine.graph import OPERATORS, Call, Graph, Method, Node, Operand, Operation
from resdag.engine.guards import Unwatched
from resdag.engine.modes import hold_evaluation_mode, torch_only
from resdag.engine.passes import Cell, refresh_weights
from resdag.engine.routes import route_feedback
from resdag.engine.schedule import Result, Schedule, States, Tensors
from resdag.engine.system import CellSystem, Plan, RecurrentLayer, System
from resdag.engine.transforms import (
    JvpFunction,
    build_tangent,
    close_loop,
    compute_jvp,
    flatten_states,
)
from resdag.engine.translation import Emitter, Matrix, translate_step

__all__ = [
    "OPERATORS",
    "Call",
    "Cell",
    "CellSystem",
    "Emitter",
    "Fallback",
    "FallbackCause",
    "Graph",
    "JvpFunction",
    "Matrix",
    "Method",
    "Node",
    "Operand",
    "Operation",
    "Plan",
    "RecurrentLayer",
    "Result",
    "Schedule",
    "States",
    "System",
    "Tensors",
    "Unwatched",
    "build_tangent",
    "close_loop",
    "compute_jvp",
    "flatten_states",
    "hold_evaluation_mode",
    "refresh_weights",
    "route_feedback",
    "torch_only",
    "translate_step",
]
