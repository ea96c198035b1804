"""The model that users build, run and forecast with."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, cast, overload

import torch
from torch import Tensor

from resdag._checks import check_finite, check_inputs, get_input_name, unpack_single
from resdag._wheels import load_add_on_hooks
from resdag.core import rollout
from resdag.core.gaps import run_with_recovery
from resdag.core.live import LiveModel
from resdag.core.persistence import files
from resdag.core.routes import join_routed_inputs, restore_outputs
from resdag.core.stateful import StatefulModel
from resdag.engine import Plan, Result, Schedule, States, System, Tensors, route_feedback
from resdag.storage.container import FilePath
from resdag.storage.devices import MapLocation
from resdag.storage.schema import stored_as

if TYPE_CHECKING:
    import graphviz

type Inputs = Tensor | Sequence[Tensor]
type Metadata = dict[str, Any]


@stored_as("ESNModel")
class ESNModel(StatefulModel):
    """A DAG of reservoirs, readouts and ordinary torch layers, built from symbols.

    Tensors are `(batch, time, features)`. The first input is the feedback and the others are
    drivers; the first output is the one that a forecast feeds back.

    Args:
        inputs: One symbolic input, as from `reservoir_input`, or a list of them.
        outputs: One symbolic tensor that is computed from `inputs`, or a list of them.

    Raises:
        TypeError: If an input or an output is not a symbolic tensor.
        ValueError: If an input is repeated or is not 3-D, or an output depends on another input.

    Example:
        >>> x = resdag.reservoir_input(3)
        >>> states = resdag.ESNLayer(50, feedback_size=3, seed=0)(x)
        >>> model = resdag.ESNModel(x, resdag.RidgeReadoutLayer(50, 3)(states))
        >>> series = resdag.datasets.lorenz(200, seed=0) / 20
        >>> resdag.ESNTrainer(model).fit(series[:, :20], series[:, 20:-1], series[:, 21:])
        >>> model(series).shape
        torch.Size([1, 200, 3])
    """

    def forward(self, *inputs: Tensor) -> Any:
        """Run the model on observed inputs, from the stored states, which are then replaced.

        A state of another batch size restarts from zeros.

        Args:
            *inputs: The feedback and the drivers, each of shape `(batch, time, features)`.

        Returns:
            The output for every step, or a tuple for several outputs.

        Raises:
            ValueError: If the number or shape of the inputs is wrong.
            MemoryError: If the outputs would not fit in the available memory.
        """
        check_inputs("The model", inputs, self.input_widths)
        rollout.require_output_memory("An output", self.graph, inputs[0], inputs[0].shape[1])
        return unpack_single(self.system.advance(inputs, rollout.warn_if_unfitted))

    def _run_schedule(
        self,
        inputs: Tensors,
        schedule: Schedule,
        reset: bool,
        no_grad: bool,
        compile: bool = False,
        execute: Callable[[Plan, Tensors, Schedule, States | None], Result] = Plan.run,
        system: System | None = None,
    ) -> list[Tensor]:
        system = system or self.system
        system = system.with_evaluation_mode() if no_grad else system
        with torch.set_grad_enabled(torch.is_grad_enabled() and not no_grad):
            plan = (system.with_compiled_step() if compile else system).get_plan(inputs)
            outputs, states = execute(
                plan, inputs, schedule, None if reset else plan.get_stored_states()
            )
        if schedule.keep_from < len(schedule.is_observed):
            rollout.warn_if_unfitted(plan.modules)
        plan.store_states(states)
        return outputs

    def warmup(
        self,
        *inputs: Tensor,
        return_outputs: bool = False,
        reset: bool = True,
        no_grad: bool = True,
    ) -> Any:
        """Synchronize the reservoirs' states with observed inputs (teacher forcing).

        Args:
            *inputs: The feedback and the drivers, each of shape `(batch, time, features)`.
            return_outputs: If True, return the outputs for every step.
            reset: If False, continue from the stored states instead of zeros.
            no_grad: If True, run in evaluation mode and without gradients.

        Returns:
            None, or with `return_outputs` the output, or a tuple for several outputs.

        Raises:
            ValueError: If the number or shape of the inputs is wrong, an input is not finite, or
                `reset` is False and a stored state has another batch size.
            MemoryError: If the outputs would not fit in the available memory.

        Example:
            >>> model = resdag.models.classic_esn(20, 3, seed=0)
            >>> model.warmup(torch.ones(4, 10, 3))
            >>> model.get_reservoir_states()["ESNLayer_1"].shape
            torch.Size([4, 20])
        """
        check_inputs("warmup", inputs, self.input_widths)
        step_count = inputs[0].shape[1]
        if return_outputs:
            rollout.require_output_memory("An output", self.graph, inputs[0], step_count)
        for index, x in enumerate(inputs):
            check_finite(f"warmup: {get_input_name(index)}", x)
        schedule = Schedule.from_counts(step_count, keep_from=0 if return_outputs else step_count)
        outputs = self._run_schedule(inputs, schedule, bool(reset), no_grad)
        return unpack_single(outputs) if return_outputs else None

    def forecast(
        self,
        warmup_inputs: Inputs,
        forecast_inputs: Inputs | None = None,
        *,
        horizon: int,
        initial_feedback: Inputs | None = None,
        return_warmup: bool = False,
        reset: bool = True,
        compile: bool = False,
        no_grad: bool = True,
        routes: Mapping[int, int] | None = None,
    ) -> Any:
        """Run the model on observed inputs, then forecast autoregressively.

        Index 0 of the result is the time step after the last supplied sample. Afterwards the state
        has consumed all but the last returned sample, so
        `forecast(result[:, -1:], horizon=n, reset=False)` continues exactly. A non-finite forecast
        gives a `RuntimeWarning`, and an unfitted readout that is not trainable a `UserWarning`.

        Args:
            warmup_inputs: Feedback of shape `(batch, warmup_steps, features)`, or a tuple
                `(feedback, *drivers)`.
            forecast_inputs: The driver, or a tuple of drivers, from the step after the warmup.
                Each needs `horizon - 1` steps, or `horizon` with `initial_feedback`. Further steps
                are ignored.
            horizon: The number of steps to forecast, at least 1.
            initial_feedback: One more observed sample, of shape `(batch, 1, features)`.
            return_warmup: If True, prepend the one-step estimates of the `warmup_steps` samples
                that precede the forecast. Sample 0 has no estimate: the first output has the
                observed value there, and the other outputs repeat their next value.
            reset: If False, continue from the stored states instead of zeros.
            compile: If True, a step that is not fused runs under `torch.compile`. If compilation
                fails, it runs uncompiled, with a `RuntimeWarning`.
            no_grad: If True, run in evaluation mode and without gradients. If False, the forecast
                is differentiable.
            routes: For the index of each input that is fed back, the index of its output. The
                default is `{0: 0}`. `forecast_inputs` then has the remaining inputs, and
                `initial_feedback` one sample for each routed input, both in the model's order.

        Returns:
            A tensor of shape `(batch, horizon, features)`, or a tuple for several outputs.
            `return_warmup` adds `warmup_steps` to the length.

        Raises:
            ValueError: If `horizon < 1`; an input is missing, has the wrong shape or is not finite;
                the first output is not as wide as the feedback; a layer reads other time steps;
                `reset` is False and a stored state has another batch size; or `compile` is True
                and `no_grad` is False.
            MemoryError: If the forecast would not fit in the available memory.

        Example:
            >>> series = resdag.datasets.lorenz(200, seed=0) / 20
            >>> model = resdag.models.classic_esn(20, 3, seed=0)
            >>> resdag.ESNTrainer(model).fit(series[:, :20], series[:, 20:-1], series[:, 21:])
            >>> model.forecast(series[:, -100:], horizon=5).shape
            torch.Size([1, 5, 3])
        """
        if compile and not no_grad:
            raise ValueError(
                "compile=True requires no_grad=True: the compiled step has no gradient"
            )
        system, widths = self.system, self.input_widths
        if routes is None:
            self.check_closed_loop()
        else:
            system = route_feedback(system, routes)
            warmup_inputs, initial_feedback = join_routed_inputs(
                routes, widths, warmup_inputs, initial_feedback
            )
        inputs, schedule = rollout.prepare_forecast(
            system.input_sizes,
            warmup_inputs,
            forecast_inputs,
            horizon,
            cast(Tensor | None, initial_feedback),
            return_warmup,
            self.graph,
        )
        outputs = self._run_schedule(
            inputs, schedule, bool(reset), no_grad, compile, rollout.run_closed_loop, system
        )
        rollout.warn_if_diverged(outputs, horizon - outputs[0].shape[1])
        if has_first_sample := return_warmup and initial_feedback is None:
            outputs = rollout.prepend_first_sample(
                outputs, inputs[0].detach() if no_grad else inputs[0]
            )
        if routes is not None:
            outputs = restore_outputs(routes, widths, outputs, has_first_sample)
        return unpack_single(outputs)

    @overload
    def windowed_forecast(
        self,
        series: Tensor,
        *driver_series: Tensor,
        predict_len: int,
        teacher_len: int,
        warmup_len: int | None = None,
        reset: bool = True,
        return_mask: Literal[False] = False,
        no_grad: bool = True,
    ) -> Tensor: ...

    @overload
    def windowed_forecast(
        self,
        series: Tensor,
        *driver_series: Tensor,
        predict_len: int,
        teacher_len: int,
        warmup_len: int | None = None,
        reset: bool = True,
        return_mask: Literal[True],
        no_grad: bool = True,
    ) -> tuple[Tensor, Tensor]: ...

    @overload
    def windowed_forecast(
        self,
        series: Tensor,
        *driver_series: Tensor,
        predict_len: int,
        teacher_len: int,
        warmup_len: int | None = None,
        reset: bool = True,
        return_mask: bool,
        no_grad: bool = True,
    ) -> Tensor | tuple[Tensor, Tensor]: ...

    def windowed_forecast(
        self,
        series: Tensor,
        *driver_series: Tensor,
        predict_len: int,
        teacher_len: int,
        warmup_len: int | None = None,
        reset: bool = True,
        return_mask: bool = False,
        no_grad: bool = True,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Fill periodic gaps in a series with forecasts.

        The model observes `warmup_len` steps, forecasts `predict_len`, observes `teacher_len`,
        forecasts again, and so on. A state that diverges in a gap restarts from zeros after it.

        Args:
            series: Feedback of shape `(batch, time, features)`. Values in the gaps are never read,
                and may be NaN.
            *driver_series: The drivers, for every step of `series`.
            predict_len: The length of each gap.
            teacher_len: The number of observed steps between gaps.
            warmup_len: The number of observed steps before the first gap. By default,
                `teacher_len`.
            reset: If False, continue from the stored states instead of zeros.
            return_mask: If True, also return a `(time,)` boolean mask, true where observed.
            no_grad: If True, run in evaluation mode and without gradients.

        Returns:
            A copy of `series` with the first output's estimates in the gaps, or `(filled, mask)`.

        Raises:
            ValueError: If a length is below 1, `series` is not longer than `warmup_len`, the number
                or shape of the inputs is wrong, an observed value is not finite, or the first
                output is not as wide as `series`.
            MemoryError: If the result would not fit in the available memory.

        Example:
            >>> series = resdag.datasets.lorenz(200, seed=0) / 20
            >>> model = resdag.models.classic_esn(20, 3, seed=0)
            >>> resdag.ESNTrainer(model).fit(series[:, :20], series[:, 20:-1], series[:, 21:])
            >>> filled, mask = model.windowed_forecast(
            ...     series[:, :10], predict_len=2, teacher_len=3, return_mask=True
            ... )
            >>> mask.int().tolist()
            [1, 1, 1, 0, 0, 1, 1, 1, 0, 0]
        """
        warmup_len = teacher_len if warmup_len is None else warmup_len
        inputs, schedule = rollout.prepare_windowed_forecast(
            self.graph, [series, *driver_series], predict_len, teacher_len, warmup_len
        )
        self.check_closed_loop()
        outputs = self._run_schedule(
            inputs, schedule, bool(reset), no_grad, execute=run_with_recovery
        )
        estimates = outputs[0].roll(1, 1)
        mask = torch.tensor(schedule.is_observed, device=series.device)
        filled = torch.where(mask[:, None], series.detach() if no_grad else series, estimates)
        rollout.warn_if_diverged([filled])
        return (filled, mask) if return_mask else filled

    def live(self, learning: bool = False) -> LiveModel[Self]:
        """Copy the model, including its states, to run it one sample at a time.

        Args:
            learning: If True, `LiveModel.learn` can update the readouts between steps.

        Returns:
            A `LiveModel` on the CPU. See that class for an example and the requirements.
        """
        return LiveModel(self, learning)

    def explain(self, no_grad: bool = True) -> str:
        """Describe the backend that runs `warmup` and `forecast`.

        Args:
            no_grad: The `no_grad` argument of those calls.

        Returns:
            Text that starts with `fused`, or with `torch:` followed by the reason.

        Example:
            >>> resdag.models.classic_esn(20, 3, seed=0).explain()
            'fused...'
        """
        system = self.system.with_evaluation_mode() if no_grad else self.system
        with torch.set_grad_enabled(not no_grad):
            return system.get_plan(self.create_zero_inputs()).explain()

    def save(self, path: FilePath, include_states: bool = False, **metadata: object) -> None:
        """Save the weights and the settings that determine the dynamics, for `load`.

        Args:
            path: The file to replace atomically. Parent directories are created.
            include_states: If True, also save the reservoirs' states.
            **metadata: Plain values, NumPy scalars and arrays, or tensors.

        Raises:
            TypeError: If `metadata` contains any other object.

        Example:
            >>> resdag.models.classic_esn(20, 3, seed=0).save("weights.resdag", dt=0.02)
            >>> resdag.models.classic_esn(20, 3).load("weights.resdag")
            {'dt': 0.02}
        """
        files.save_weights(self, path, include_states, metadata)

    def load(self, path: FilePath, strict: bool = True, load_states: bool = False) -> Metadata:
        """Load a file written by `save` into this model. If loading fails, the model is unchanged.

        Args:
            path: The file to read.
            strict: If False, different settings, a loss of precision, or `load_states` for a file
                without states give a `UserWarning` instead of an error, and missing or unknown
                weights are ignored.
            load_states: If True, also load the states that the file has.

        Returns:
            The metadata.

        Raises:
            ValueError: If the file is damaged, exceeds a limit or was not written by `save`; or if
                `strict`, and the settings differ, a weight would lose precision, or `load_states`
                finds no states. If `load_state_dict` rejects the weights, the error is also a
                `RuntimeError`.
        """
        return files.load_weights(self, path, strict, load_states)

    @classmethod
    def load_from_file(
        cls,
        path: FilePath,
        model: Self | None = None,
        strict: bool = True,
        load_states: bool = False,
    ) -> Self:
        """Call `model.load`, and return `model`.

        Args:
            path: A file written by `save`.
            model: The model to load into. It is required.
            strict: As for `load`.
            load_states: As for `load`.

        Raises:
            ValueError: If `model` is None, or as for `load`.
        """
        if model is None:
            raise ValueError(
                "model must be the ESNModel to load into, got None. For a whole-model file, use load_full"
            )
        model.load(path, strict, load_states)
        return model

    def save_full(self, path: FilePath, **metadata: object) -> None:
        """Save the architecture, the weights and the states, for `load_full`.

        Args:
            path: The file to replace atomically. Parent directories are created.
            **metadata: Plain values, NumPy scalars and arrays, or tensors.

        Raises:
            ValueError: If the model contains an object that cannot be loaded, such as a lambda,
                or the file would exceed a limit of `load_full`.
            TypeError: If `metadata` contains any other object.

        Example:
            >>> resdag.models.classic_esn(20, 3, seed=0).save_full("model.resdag")
            >>> resdag.ESNModel.load_full("model.resdag").input_widths
            [3]
        """
        files.save_model(self, path, metadata)

    @overload
    @classmethod
    def load_full(
        cls,
        path: FilePath,
        return_metadata: Literal[False] = False,
        map_location: MapLocation = None,
        trusted: bool = False,
    ) -> "ESNModel": ...

    @overload
    @classmethod
    def load_full(
        cls,
        path: FilePath,
        return_metadata: Literal[True],
        map_location: MapLocation = None,
        trusted: bool = False,
    ) -> "tuple[ESNModel, Metadata]": ...

    @overload
    @classmethod
    def load_full(
        cls,
        path: FilePath,
        return_metadata: bool,
        map_location: MapLocation = None,
        trusted: bool = False,
    ) -> "ESNModel | tuple[ESNModel, Metadata]": ...

    @classmethod
    def load_full(
        cls,
        path: FilePath,
        return_metadata: bool = False,
        map_location: MapLocation = None,
        trusted: bool = False,
    ) -> "ESNModel | tuple[ESNModel, Metadata]":
        """Load a model from a file written by `save_full`. Unless `trusted`, no code from it runs.

        Args:
            path: The file to read.
            return_metadata: If True, also return the metadata.
            map_location: The device of the tensors, in any form that `torch.load` accepts: a
                device, a dict such as `{"cuda:1": "cuda:0"}`, or a function of a storage and its
                saved device. By default, the saved device, or the CPU if that is not available.
            trusted: If True, allow user-defined classes and functions, and files written by
                `torch.save`. These can run arbitrary code. If False, the model must also pass a
                test run on zeros, which changes no state.

        Returns:
            The model, or `(model, metadata)`.

        Raises:
            ValueError: If the file is damaged, has a newer format, exceeds a limit, does not
                contain a whole model, or requires `trusted=True`.
        """
        model, metadata = files.load_model(path, map_location, trusted)
        if not isinstance(model, ESNModel):
            raise ValueError(
                f"{path} contains a {type(model).__name__}, not an ESNModel. For weights, build the "
                "model and use load or load_state_dict."
            )
        return (model, metadata) if return_metadata else model

    def plot_model(
        self,
        show_shapes: bool = False,
        show_trainable: bool = False,
        rankdir: str = "TB",
        save_path: FilePath | None = None,
        format: str | None = None,
    ) -> "graphviz.Source | str":
        """Draw the DAG, as `resdag.viz.plot_model` does.

        Args:
            show_shapes: If True, label each node with its shape.
            show_trainable: If True, mark each layer as frozen or trainable.
            rankdir: The layout direction: "TB", "LR", "BT" or "RL".
            save_path: The file to write. Without it, a viewer opens at an interactive prompt.
            format: "svg", "png" or "pdf". By default, the suffix of `save_path`, or "svg".

        Returns:
            A `graphviz.Source`, or the DOT text if the `dot` program is not installed.

        Raises:
            ImportError: If resdag-viz is not installed.
            ValueError: If `rankdir` or `format` is invalid.
            RuntimeError: If `save_path` is given and the `dot` program is not installed.
        """
        options = (show_shapes, show_trainable, rankdir, save_path, format)
        return load_add_on_hooks("viz").resdag_plot_model(model=self, options=options)[0]
