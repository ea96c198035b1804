"""Seeds a callable, and uses the global generators only if it has no other way to be seeded."""

import inspect
import random
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

# Without the lock, two threads could each restore the state that the other one has seeded.
_global_generator_lock = threading.RLock()


class _GeneratorMode(TorchFunctionMode):
    """Passes `generator` to torch's samplers on this thread. `nn.init.sparse_` omits it once."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        options = dict(kwargs or {})
        if function in (torch.rand, torch.randn, torch.randperm) and not options.get("generator"):
            options["generator"] = self._generator
        return function(*args, **options)


def get_parameters(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters by name, or an empty mapping for a C function without a signature."""
    try:
        return inspect.signature(function).parameters
    except ValueError:
        return {}


def is_library_callable(function: object) -> bool:
    """Return True for a function or class of resdag or torch, or a `partial` of one."""
    function = function.func if isinstance(function, partial) else function
    module_name = getattr(function, "__module__", None) or ""
    return module_name.partition(".")[0] in ("resdag", "torch")


def call_with_seed(
    function: Callable[..., object], seed: int, /, *args: object, **options: object
) -> object:
    """Call `function` with `seed` or a torch `generator`, unless that parameter has a value."""
    parameters, generator = get_parameters(function), torch.Generator().manual_seed(seed)
    sources = {k: v for k, v in (("generator", generator), ("seed", seed)) if k in parameters}
    if not (sources or is_library_callable(function)):
        with seed_global_generators(seed):
            return function(*args, **options)
    for name, source in sources.items():
        value = options.get(name, parameters[name].default)
        if value is None or value is inspect.Parameter.empty:
            options[name] = source
    with _GeneratorMode(generator):
        return function(*args, **options)


@contextmanager
def seed_global_generators(seed: int) -> Iterator[None]:
    """Seed the global generators of torch (CPU), NumPy and Python, and restore them on exit."""
    with _global_generator_lock, torch.random.fork_rng(devices=[]):
        numpy_state, python_state = np.random.get_state(), random.getstate()  # noqa: NPY002
        try:
            torch.default_generator.manual_seed(seed)
            np.random.seed(seed)  # noqa: NPY002
            random.seed(seed)
            yield
        finally:
            np.random.set_state(numpy_state)  # noqa: NPY002
            random.setstate(python_state)
