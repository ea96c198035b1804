import os
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from resdag.engine.backends import selection


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(params=["cpu", *["cuda"] * torch.cuda.is_available()])
def device(request):
    return request.param


def create_libdevice_substitute():
    """Triton's interpreter has no libdevice, so NumPy and SciPy stand in for it."""
    from scipy import special
    from triton import language
    from triton.runtime.interpreter import TensorHandle

    def wrap(function):
        def call(*operands):
            data = function(*(x.handle.data for x in operands))
            return language.tensor(TensorHandle(data, operands[0].dtype), operands[0].type)

        return call

    functions = {
        name: getattr(np, name) for name in "pow fmod tanh exp expm1 log log1p sin cos".split()
    }
    functions |= {
        "div_rn": np.divide,
        "rcp_rn": np.reciprocal,
        "sqrt_rn": np.sqrt,
        "atan2": np.arctan2,
        "erf": special.erf,
    }
    return SimpleNamespace(**{name: wrap(function) for name, function in functions.items()})


@pytest.fixture(autouse=True)
def _gpu_backends(monkeypatch):
    """A GPU fallback is an error. With TRITON_INTERPRET=1, CPU tensors use the GPU backends."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        from resdag.engine.backends.triton import instructions

        monkeypatch.setattr(selection, "GPU_DEVICE_TYPES", {"cpu"})
        monkeypatch.setattr(instructions, "libdevice", create_libdevice_substitute())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The (Triton kernel|CUDA graph)")
        yield
