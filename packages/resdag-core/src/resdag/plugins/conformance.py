"""Conformance checks for components. Call them from a plugin's tests."""

import copy
import pickle
import random
import tempfile
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from resdag._registry.components import installed, parameters_of, register, unregister
from resdag.core import ESNModel, reservoir_input
from resdag.engine import torch_only
from resdag.layers import BaseReservoirLayer, ReadoutLayer
from resdag.training import ESNTrainer
from resdag.weights import Spec, WeightSource, resolve

__all__ = ["check_activation", "check_cell", "check_initializer", "check_readout", "check_topology"]

type Options = Mapping[str, object] | None

_TEMPORARY_NAME = "conformance-check"
_STEP_COUNT = 20


class _ComponentChecker:
    """A component under test, and the checks that several component kinds have in common."""

    def __init__(self, kind: str, component: Spec, options: Options, alternatives: Options) -> None:
        self.kind, (self.factory, spec_options) = kind, resolve(kind, component)
        self.options, self.alternatives = {**spec_options, **(options or {})}, alternatives or {}
        self.parameters = parameters_of(self.factory)
        self._failures: list[tuple[str, Exception]] = []

    @contextmanager
    def check_rule(self, rule: str) -> Iterator[None]:
        """Record any exception in the block as a violation of `rule`, and restore the generators."""
        try:
            with _preserve_global_generators():
                torch.default_generator.manual_seed(0)
                yield
        except Exception as error:
            # An error that prevents every check, as in a constructor, is reported once.
            if all(repr(error) != repr(reported) for _, reported in self._failures):
                self._failures.append((rule, error))

    def raise_failures(self) -> None:
        """Raise one `AssertionError` that names every violated rule, if there is any."""
        if self._failures:
            name = getattr(self.factory, "__name__", self.factory)
            messages = (
                f"The {self.kind} {name} breaks the rule of {rule}: {error}"
                for rule, error in self._failures
            )
            causes = ExceptionGroup("violated rules", [error for _, error in self._failures])
            raise AssertionError("\n\n".join(messages)) from causes

    def check_seeding(
        self, draw_sample: Callable[[int | None], object], is_random: bool | None = None
    ) -> None:
        """If `is_random` is None, the component may be either random or deterministic."""
        with self.check_rule("seeding"):
            before = _serialize_global_rng_states()
            _assert_equal(draw_sample(1), first := draw_sample(1), "two draws from one seed")
            varies = not _is_equal(draw_sample(2), first)
            _require(
                is_random in (None, varies),
                "the result must vary with the seed, and only with the seed",
            )
            _require(
                not varies or before == _serialize_global_rng_states(),
                "a seeded draw must not change a global generator",
            )
            torch.default_generator.manual_seed(0)
            first = draw_sample(None)
            torch.default_generator.manual_seed(0)
            _assert_equal(draw_sample(None), first, "two draws after torch.manual_seed")

    def check_arguments(
        self, compute_result: Callable[..., object], exempt_names: Container[str]
    ) -> None:
        @contextmanager
        def check_argument() -> Iterator[None]:
            with self.check_rule("arguments"), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # an alternative value may trigger warnings
                yield

        baseline = None
        with check_argument():
            baseline = compute_result()
            _require(
                _does_raise(TypeError, compute_result, no_such_argument=1),
                "an unknown keyword must raise TypeError",
            )
        with check_argument():
            unknown_names = self.alternatives.keys() - self.parameters.keys()
            _require(
                not unknown_names,
                f"alternatives has unknown argument names {sorted(unknown_names)}",
            )
        checked_names = {*self._get_own_parameter_names(), *self.alternatives}
        for name, parameter in self.parameters.items():
            if baseline is None or name in exempt_names or name not in checked_names:
                continue
            with check_argument():
                alternative = (
                    self.alternatives[name]
                    if name in self.alternatives
                    else _derive_alternative(name, self.options.get(name, parameter.default))
                )
                _require(
                    not _is_equal(compute_result(**{name: alternative}), baseline),
                    f"{name}={alternative!r} has no effect",
                )

    def _get_own_parameter_names(self) -> Iterable[str]:
        """Exclude the parameters that only a base class declares: a subclass need not use them."""
        if not isinstance(self.factory, type):
            return self.parameters
        constructor = vars(self.factory).get("__init__")
        return parameters_of(constructor) if constructor else ()

    def check_fusion(self, build_model: Callable[[], ESNModel], *inputs: Tensor) -> None:
        with self.check_rule("fusion"):
            explanation = (model := build_model()).explain()
            _require(not explanation.startswith("torch"), explanation)
            steps = _record_steps(model, inputs)
            # Both runs use the same kernel, so they round identically.
            _assert_close(
                model.warmup(*(x[:, :_STEP_COUNT] for x in inputs), return_outputs=True),
                torch.cat([step.output for step in steps], 1),
                "one fused run and its single steps",
            )
            with torch_only():
                _replay_steps(model, steps, "the fused and the reference run")

    def check_saving(
        self,
        build_model: Callable[[], ESNModel],
        build_fresh_model: Callable[[], ESNModel],
        *inputs: Tensor,
        plain: bool = True,
    ) -> None:
        with (
            self.check_rule("saving"),
            tempfile.TemporaryDirectory() as directory,
            self._register_temporarily(),
        ):
            path, steps = Path(directory, "model"), _record_steps(model := build_model(), inputs)
            _replay_steps(copy.deepcopy(model), steps, "a copy and the original")
            model.save_full(path)
            loaded = ESNModel.load_full(path, trusted=not plain)
            _replay_steps(loaded, steps, "the runs before save_full and after load_full")
            if plain:
                model.save(path)
                (fresh_model := build_fresh_model()).load(path)
                _replay_steps(fresh_model, steps, "the runs before save and after load")

    @contextmanager
    def _register_temporarily(self) -> Iterator[None]:
        if any(component.factory is self.factory for component in installed(self.kind)):
            yield
            return
        register(self.kind, _TEMPORARY_NAME, self.factory)
        try:
            yield
        finally:
            unregister(self.kind, _TEMPORARY_NAME)


def check_cell(cell: Spec, options: Options = None, alternatives: Options = None) -> None:
    """Check that a cell conforms to the plugin interface.

    The rules are shapes, purity, seeding, dtypes, chunks, fusion, gradients, saving and arguments.
    Runs are compared one step at a time, from equal states, so chaotic cells can pass.

    Args:
        cell: A `ReservoirCell` subclass, a registered name or a `(name, options)` pair.
        options: Keyword arguments that are passed to the cell in every check.
        alternatives: A second value, by name, for arguments where none can be derived. Each
            argument is changed in turn and must affect the result. An argument that is
            inherited from a base class is changed only if it is listed here.

    Raises:
        AssertionError: If any rule is violated. The message names each violated rule.

    Example:
        >>> from resdag.plugins.conformance import check_cell
        >>> check_cell("es2n", alternatives={"skip": "cycle"})
    """
    checker = _ComponentChecker("cell", cell, options, alternatives)
    fixed_options: dict[str, object] = {"feedback_size": 2, "input_size": 1, "dtype": torch.float64}
    fixed_options |= {
        k: v for k, v in {"reservoir_size": 24, "seed": 0}.items() if k in checker.parameters
    }
    inputs = _draw_normal(3, _STEP_COUNT, 3).split([2, 1], -1)

    def build_layer(**overrides: object) -> BaseReservoirLayer:
        return BaseReservoirLayer(
            checker.factory, **{**checker.options, **fixed_options, **overrides}
        ).eval()

    def build_seeded_layer(seed: int | None) -> BaseReservoirLayer:
        return build_layer(seed=seed) if "seed" in fixed_options else build_layer()

    def build_model(seed: int = 0) -> ESNModel:
        return _build_model(build_seeded_layer(seed), 2, 1)

    def draw_sample(seed: int | None) -> list[object]:
        layer = build_seeded_layer(seed)
        return [layer(*inputs), layer.state_dict()]

    def compute_result(**overrides: object) -> list[Tensor]:
        x = inputs[0].clone().requires_grad_()
        y = build_layer(**overrides).train()(x, inputs[1])
        return [y, *torch.autograd.grad(y.sum() + x.sum(), x)]

    def create_step_arguments(layer: BaseReservoirLayer) -> tuple[list[Tensor], Tensor]:
        """Return a frame and a random state, or a reachable state if the cell rejects that one."""
        frame, state = [x[:, 0].clone() for x in inputs], _draw_normal(3, layer.cell.state_size) / 4
        results = layer.step_stateless(copy.deepcopy(frame), state.clone())
        if all(y.isfinite().all() for y in results):
            return frame, state
        layer(*inputs)
        return frame, cast(Tensor, layer.get_state())

    with checker.check_rule("shapes"), torch_only():
        for layer, layer_inputs in (
            (build_layer(input_size=None), inputs[:1]),
            (build_layer(), inputs),
        ):
            output, state = layer(*layer_inputs), layer.get_state()
            assert state is not None
            actual = tuple(output.shape), tuple(state.shape)
            expected = (3, _STEP_COUNT, layer.cell.output_size), (3, layer.cell.state_size)
            _require(
                actual == expected, f"the output and state shapes must be {expected}, got {actual}"
            )
            _require(output.isfinite().all(), "the output must be finite")
    with checker.check_rule("purity"):
        weights = copy.deepcopy((layer := build_layer()).state_dict())
        _assert_equal(
            copy.deepcopy(layer.cell.create_initial_state(3)),
            layer.cell.create_initial_state(3),
            "two results of create_initial_state",
        )
        frame, state = create_step_arguments(layer)
        before = copy.deepcopy([frame, state])
        first = copy.deepcopy(layer.step_stateless(frame, state))
        _assert_equal(
            [frame, state, layer.state_dict()],
            [*before, weights],
            "the inputs or weights before and after a step",
        )
        _assert_equal(layer.step_stateless(frame, state), first, "two steps from the same state")
        unbatched = layer.step_stateless([x[:1] for x in frame], state[:1])
        _assert_close(
            unbatched, tuple(y[:1] for y in first), "the results of a sequence alone and in a batch"
        )
    checker.check_seeding(draw_sample, "seed" in fixed_options)
    with checker.check_rule("dtypes"), torch_only():
        frame, state = create_step_arguments(layer := build_layer())
        output = layer.step_stateless(frame, state.clone())[0]
        for float32_layer in (build_layer(dtype=torch.float32), build_layer().float()):
            float32_step = float32_layer.step_stateless([x.float() for x in frame], state.float())
            _check_float32(float32_step[0], output)
            _require_float32(float32_step[1], "state")
            _require_float32(float32_layer(*(x.float() for x in inputs)), "output")
    with checker.check_rule("chunks"), torch_only():
        _check_chunks(build_layer(), inputs)
    checker.check_fusion(build_model, *inputs)
    with checker.check_rule("gradients"):
        frame, state = create_step_arguments(layer := build_layer())
        _check_gradient(lambda x, u, h: layer.step_stateless([x, u], h), layer, *frame, state)
    checker.check_saving(build_model, partial(build_model, 1), *inputs)
    checker.check_arguments(compute_result, fixed_options)
    checker.raise_failures()


def check_readout(
    readout: Spec, options: Options = None, alternatives: Options = None, *, plain: bool = True
) -> None:
    """Check a readout against the rules of `check_cell`, with training in place of seeding.

    The training rule requires that `ESNTrainer` equals `fit` and that `sample_weight` is used.

    Args:
        readout: A `ReadoutLayer` subclass, a registered name or a `(name, options)` pair.
        options: Keyword arguments that are passed to the readout in every check.
        alternatives: A second value, by name, for arguments where none can be derived. Each
            argument is changed in turn and must affect the result. An argument that is
            inherited from a base class is changed only if it is listed here.
        plain: Pass False for a wrapper of non-torch code, which need not fuse, have a gradient or
            load without `trusted=True`.

    Raises:
        AssertionError: If any rule is violated. The message names each violated rule.

    Example:
        >>> from resdag.plugins.conformance import check_readout
        >>> check_readout("ridge")
    """
    checker = _ComponentChecker("readout", readout, options, alternatives)
    x = _draw_normal(2, 100, 6)
    y = x[..., :2] - 0.5 * x[..., 2:4] + 0.1 * x[..., 4:].sin() + 1

    def build_layer(**overrides: object) -> ReadoutLayer:
        layer: ReadoutLayer = checker.factory(
            6, 2, **{**checker.options, "dtype": torch.float64, **overrides}
        )
        return layer

    def compute_result(**overrides: object) -> Tensor:
        output: Tensor = build_layer(**overrides).fit(x, y)(x)
        return output

    def build_fitted_model() -> ESNModel:
        return _build_model(build_layer().fit(x, y), 6)

    with checker.check_rule("shapes"):
        _require(not build_layer().is_fitted, "is_fitted must be False before the first fit")
        output = compute_result()
        _require(output.shape == y.shape, f"the output must be {y.shape}, got {output.shape}")
        _require(
            (output - y).var() < y.var() / 2,
            "the fit to a nearly linear map must explain over half of the target variance",
        )
    with checker.check_rule("purity"):
        output = (layer := build_layer()).fit(*(arguments := [x.clone(), y.clone()]))(x)
        _assert_equal(arguments, [x, y], "the features or targets before and after fit")
        _assert_close(build_layer().fit(x, -y).fit(x, y)(x), output, "a second fit and a first")
        _require(
            _does_raise(ValueError, layer.partial_fit, x, y * torch.nan),
            "partial_fit must raise ValueError for NaN targets",
        )
        _assert_equal(layer(x), output, "the outputs before and after a failed fit")
    with checker.check_rule("dtypes"):
        output = compute_result()
        _check_float32(
            build_layer(dtype=torch.float32).fit(x.float(), y.float())(x.float()), output
        )
        _assert_close(
            build_layer().fit(x.numpy(), y.tolist())(x), output, "fits to arrays and to tensors"
        )
    with checker.check_rule("chunks"):
        incremental = (
            build_layer().partial_fit(x[:, :37], y[:, :37]).partial_fit(x[:, 37:], y[:, 37:])
        )
        _assert_close(incremental(x), compute_result(), "two calls of partial_fit and one of fit")
    with checker.check_rule("training"):
        output = compute_result()
        ESNTrainer(model := _build_model(build_layer(), 6)).fit(x[:, :1], x, y)
        _assert_close(
            model.warmup(x, return_outputs=True), output, "ESNTrainer's fit and a direct one"
        )
        _require(
            not _is_equal(build_layer().fit(x, y, x[..., 0].sigmoid())(x), output),
            "sample_weight has no effect",
        )
    if plain:
        checker.check_fusion(build_fitted_model, x)
        with checker.check_rule("gradients"):
            _check_gradient(layer := build_layer().fit(x, y), layer, x[:, :2])
    checker.check_saving(build_fitted_model, lambda: _build_model(build_layer(), 6), x, plain=plain)
    exempt_names = [*list(checker.parameters)[:2], "name", "trainable", "dtype"]
    checker.check_arguments(compute_result, exempt_names)
    checker.raise_failures()


def check_topology(topology: Spec, options: Options = None, alternatives: Options = None) -> None:
    """Check a topology's shapes (from 2 units up), seeding, spectral radius and arguments.

    Args:
        topology: A function, a registered name or a `(name, options)` pair.
        options: Keyword arguments that are passed to the topology in every check.
        alternatives: A second value, by name, for arguments where none can be derived. Each
            argument is changed in turn and must affect the result.

    Raises:
        AssertionError: If any rule is violated. The message names each violated rule.

    Example:
        >>> from resdag.plugins.conformance import check_topology
        >>> check_topology("erdos_renyi", alternatives={"p": 0.5})
    """
    checker = _ComponentChecker("topology", topology, options, alternatives)

    def draw_matrix(
        seed: int | None = 0, size: int = 60, radius: float | None = None, **overrides: object
    ) -> Tensor:
        spec = checker.factory, {**checker.options, **overrides}
        return WeightSource(seed, torch.float64).recurrent(size, spec, radius)

    with checker.check_rule("shapes"):
        for size in (2, 3, 60):
            _require(
                draw_matrix(size=size).any(), f"the matrix of size {size} has no nonzero entry"
            )
    checker.check_seeding(draw_matrix)
    with checker.check_rule("spectral radius"):
        if not _does_raise(ValueError, draw_matrix, size=12, radius=0.7):  # ValueError is allowed
            actual = torch.linalg.eigvals(draw_matrix(size=12, radius=0.7)).abs().max()
            _require(abs(actual - 0.7) < 7e-4, f"the spectral radius must be 0.7, got {actual:g}")
    checker.check_arguments(draw_matrix, list(checker.parameters)[:1])
    checker.raise_failures()


def check_initializer(
    initializer: Spec, options: Options = None, alternatives: Options = None
) -> None:
    """Check an initializer's shapes, seeding and arguments, and that no column is all zero.

    Args:
        initializer: A function, a registered name or a `(name, options)` pair.
        options: Keyword arguments that are passed to the initializer in every check.
        alternatives: A second value, by name, for arguments where none can be derived. Each
            argument is changed in turn and must affect the result.

    Raises:
        AssertionError: If any rule is violated. The message names each violated rule.

    Example:
        >>> from resdag.plugins.conformance import check_initializer
        >>> check_initializer("normal")
    """
    checker = _ComponentChecker("initializer", initializer, options, alternatives)

    def draw_matrix(
        seed: int | None = 0, shape: tuple[int, int] = (60, 3), **overrides: object
    ) -> Tensor:
        spec = checker.factory, {**checker.options, **overrides}
        return WeightSource(seed, torch.float64).input(*shape, spec)

    with checker.check_rule("shapes"):
        for shape in ((1, 1), (5, 5), (60, 3)):
            _require(
                draw_matrix(shape=shape).any(0).all(),
                f"the matrix of shape {shape} has a zero column",
            )
    checker.check_seeding(draw_matrix)
    checker.check_arguments(draw_matrix, list(checker.parameters)[:2])
    checker.raise_failures()


def check_activation(activation: Spec, options: Options = None) -> None:
    """Check an activation's shapes and gradients, and the fusion and saving of an ESN that uses it.

    Args:
        activation: A torch function, a registered name or a `(name, options)` pair.
        options: Keyword arguments that are passed to the activation in every check.

    Raises:
        AssertionError: If any rule is violated. The message names each violated rule.

    Example:
        >>> from resdag.plugins.conformance import check_activation
        >>> check_activation(torch.tanh)
    """
    checker = _ComponentChecker("activation", activation, options, None)
    x, spec = _draw_normal(3, _STEP_COUNT, 2), (checker.factory, checker.options)

    def build_model(seed: int = 0) -> ESNModel:
        options = {"activation": spec, "dtype": x.dtype, "seed": seed}
        return _build_model(BaseReservoirLayer(("resdag-core:esn", options), 8, 2), 2)

    with checker.check_rule("shapes"):
        y = checker.factory(argument := x.clone(), **checker.options)
        _require(
            (y.shape, y.dtype) == (x.shape, x.dtype),
            f"the output must be {x.dtype} of {x.shape}, got {y.dtype} of {y.shape}",
        )
        _assert_equal(argument, x, "the input values before and after the call")
    checker.check_fusion(build_model, x)
    with checker.check_rule("gradients"):
        _check_gradient(partial(checker.factory, **checker.options), nn.Module(), x)
    checker.check_saving(build_model, partial(build_model, 1), x)
    checker.raise_failures()


def _draw_normal(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def _build_model(layer: nn.Module, *input_sizes: int) -> ESNModel:
    symbols = [reservoir_input(size, torch.float64) for size in input_sizes]
    return ESNModel(symbols, layer(*symbols))


class _Step(NamedTuple):
    """One time step of a run. `initial_states` is empty for the step after a reset."""

    inputs: list[Tensor]
    initial_states: dict[str, Tensor]
    output: Tensor
    final_states: dict[str, Tensor]


def _run_step(model: ESNModel, inputs: list[Tensor], states: dict[str, Tensor]) -> _Step:
    if states:
        model.set_reservoir_states(states)
    output = model.warmup(*inputs, return_outputs=True, reset=not states)
    return _Step(inputs, states, cast(Tensor, output), model.get_reservoir_states())


def _record_steps(model: ESNModel, inputs: Sequence[Tensor]) -> list[_Step]:
    steps: list[_Step] = []
    for time in range(_STEP_COUNT):
        states = steps[-1].final_states if steps else {}
        steps.append(_run_step(model, [x[:, time, None] for x in inputs], states))
    return steps


def _replay_steps(model: ESNModel, steps: list[_Step], description: str) -> None:
    """Repeat each step from its recorded state, so that chaos cannot amplify rounding errors."""

    def collect_results(run: list[_Step]) -> list[Tensor]:
        results = ([step.output, *step.final_states.values()] for step in run)
        return [torch.stack(series) for series in zip(*results, strict=True)]

    replayed = [_run_step(model, step.inputs, step.initial_states) for step in steps]
    _assert_close(collect_results(replayed), collect_results(steps), description)


def _check_chunks(layer: BaseReservoirLayer, inputs: Sequence[Tensor]) -> None:
    """Repeat each step of one run as a chunk, from the state that this run had reached."""
    states: list[Tensor] = []
    with layer.cell.register_forward_hook(lambda _cell, _args, y: states.append(y[1].clone())):
        output = layer(*inputs)
    layer.reset_state()
    chunk_outputs, chunk_states = [], []
    for time, state in enumerate(states):
        chunk_outputs.append(layer(*(x[:, time, None] for x in inputs)))
        chunk_states.append(cast(Tensor, layer.get_state()))
        layer.set_state(state)
    _assert_close(
        [torch.cat(chunk_outputs, 1), torch.stack(chunk_states)],
        [output, torch.stack(states)],
        "chunks and one run",
    )


@contextmanager
def _preserve_global_generators() -> Iterator[None]:
    numpy_state, python_state = np.random.get_state(), random.getstate()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        np.random.set_state(numpy_state)  # noqa: NPY002
        random.setstate(python_state)


def _serialize_global_rng_states() -> bytes:
    numpy_state = np.random.get_state()  # noqa: NPY002
    return pickle.dumps([torch.get_rng_state().tolist(), numpy_state, random.getstate()])


def _derive_alternative(name: str, value: object) -> object:
    if name == "activation":
        return "tanh" if value == "sin" else "sin"
    if name.endswith(("topology", "initializer")):
        return "dense" if name.endswith("topology") else "normal"
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return value + 2
    if isinstance(value, float):
        return 0.75 * value or 0.1
    if isinstance(value, tuple):
        return tuple(_derive_alternative(name, entry) for entry in value)
    raise ValueError(
        f"cannot derive an alternative to {name}={value!r}; pass alternatives={{{name!r}: ...}}"
    )


def _require_float32(tensor: Tensor, name: str) -> None:
    _require(tensor.dtype == torch.float32, f"the {name} must be torch.float32, got {tensor.dtype}")


def _check_float32(float32_output: Tensor, float64_output: Tensor) -> None:
    _require_float32(float32_output, "output")
    _assert_close(float32_output.double(), float64_output, "float32 and float64", 1e-3)


def _check_gradient(
    function: Callable[..., Tensor | tuple[Tensor, ...]], module: nn.Module, *inputs: Tensor
) -> None:
    """Compare gradients with finite differences; `gradcheck` perturbs the weights in place."""
    weights = [
        w.requires_grad_() for w in module.parameters() if w.is_floating_point() and not w.is_sparse
    ]
    leaves = (*(x.clone().requires_grad_() for x in inputs), *weights)
    torch.autograd.gradcheck(
        lambda *tensors: function(*tensors[: len(inputs)]), leaves, fast_mode=True
    )


def _require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _does_raise(
    error_class: type[Exception], function: Callable[..., object], *args: object, **kwargs: object
) -> bool:
    try:
        function(*args, **kwargs)
    except error_class:
        return True
    return False


def _assert_close(
    actual: object, expected: object, description: str, tolerance: float = 1e-8
) -> None:
    torch.testing.assert_close(
        actual,
        expected,
        rtol=tolerance,
        atol=tolerance,
        msg=lambda detail: f"{description} differ. {detail}",
    )


_assert_equal = partial(_assert_close, tolerance=0)


def _is_equal(actual: object, expected: object) -> bool:
    assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
    return not _does_raise(AssertionError, assert_equal, actual, expected)
