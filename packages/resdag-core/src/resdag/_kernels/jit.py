"""Typed Numba decorators, and type aliases for kernels. Numba itself ignores annotations."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import extending, njit
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numpy.typing import NDArray

from resdag._kernels.cache import KernelCache

type FloatArray = NDArray[np.floating]
type Float64Array = NDArray[np.float64]
type Int64Array = NDArray[np.int64]

type Emitter = Callable[[BaseContext, ir.IRBuilder, Signature, Sequence[ir.Value]], ir.Value | None]
type IntrinsicDefinition = tuple[Signature, Emitter]


def kernel[F: Callable[..., object]](function: F) -> F:
    """Compile on first call, release the GIL, and cache on disk if a directory is writable."""
    dispatcher = njit(function, nogil=True, error_model="numpy")
    with suppress(RuntimeError):
        dispatcher._cache = KernelCache(function)
    return cast(F, dispatcher)


def inner_kernel[F: Callable[..., object]](function: F) -> F:
    """Inline into calling kernels. Omitting the Python wrappers shortens compilation."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return cast(F, njit(function, error_model="numpy", **options))


def intrinsic(function: Callable[..., IntrinsicDefinition]) -> Any:
    """Define an intrinsic by a function from Numba types to a signature and an LLVM emitter."""
    return extending.intrinsic(function)
