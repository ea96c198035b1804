"""Why a system does not run on a faster backend."""

from enum import Enum, auto
from typing import NamedTuple


class FallbackCause(Enum):
    """The category of a `Fallback`, for code to compare.

    Attributes:
        TORCH_ONLY: `torch_only()` is active.
        TORCH_INTERNALS: A private torch API that the engine uses is missing or has changed.
        TRANSFORM: A torch transform, a tracer or autocast is active.
        HOOK: A forward hook is registered or, if a gradient is required, a backward hook.
        GRADIENT: A gradient is required that only torch can compute.
        UNSUPPORTED_INPUT: No backend supports the dtype, device, layout or class of an input.
        UNSUPPORTED_OPERATION: The step uses an operation that cannot be lowered.
        TIME_DEPENDENCE: A layer mixes time steps or batch members.
        IMPURE_CODE: A layer modifies itself, or computes another function at each call.
        BACKEND_FAILURE: The backend raised an error, or disagreed with plain torch.
    """

    TORCH_ONLY = auto()
    TORCH_INTERNALS = auto()
    TRANSFORM = auto()
    HOOK = auto()
    GRADIENT = auto()
    UNSUPPORTED_INPUT = auto()
    UNSUPPORTED_OPERATION = auto()
    TIME_DEPENDENCE = auto()
    IMPURE_CODE = auto()
    BACKEND_FAILURE = auto()


class Fallback(NamedTuple):
    """The reason why a system does not run on a faster backend.

    Attributes:
        cause: The category.
        message: The text that `explain()` shows.
    """

    cause: FallbackCause
    message: str


GRADIENT_REQUIRED = Fallback(FallbackCause.GRADIENT, "a gradient is needed")


class LoweringError(Exception):
    """The step does something that only torch can run."""

    def __init__(
        self, message: str, cause: FallbackCause = FallbackCause.UNSUPPORTED_OPERATION
    ) -> None:
        super().__init__(message)
        self.fallback = Fallback(cause, message)
