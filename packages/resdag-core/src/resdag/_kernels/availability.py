"""Whether kernels are compiled. Does not import Numba."""

import os
import sys


def is_jit_enabled() -> bool:
    """Return False under `NUMBA_DISABLE_JIT`, where kernels that use intrinsics cannot run."""
    if hasattr(config := sys.modules.get("numba.core.config"), "DISABLE_JIT"):
        return not vars(config)["DISABLE_JIT"]
    try:
        return not int(os.environ.get("NUMBA_DISABLE_JIT", "0"))
    except ValueError:  # Numba also ignores a value that is not an integer
        return True
