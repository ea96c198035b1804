"""Conceptors (Jaeger 2014): several patterns in one reservoir, each recalled by a state filter."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from resdag._checks import check_finite, validate_integer, validate_positive
from resdag._data.arrays import convert_to_batch, read_tensor
from resdag.core import ESNModel, reservoir_input
from resdag.layers import BaseReservoirLayer, RidgeReadoutLayer
from resdag.layers.cells.conceptor import ConceptorCell


@dataclass(frozen=True, eq=False)
class Conceptor:
    """A soft projection onto the states that a pattern excites. `|`, `&` and `~` combine them.

    Attributes:
        matrix: A symmetric float64 matrix with eigenvalues between 0 and 1.

    Example:
        >>> conceptor = resdag.training.Conceptor.from_states(torch.ones(10, 1), aperture=2)
        >>> round(conceptor.quota, 3), round((~conceptor).quota, 3)
        (0.8, 0.2)
    """

    matrix: Tensor

    @classmethod
    def from_states(cls, states: Tensor | ArrayLike, aperture: float = 10.0) -> "Conceptor":
        """Compute `R (R + I / aperture²)⁻¹` for the correlation matrix `R` of states.

        Args:
            states: Finite states of shape `(time, units)` or `(batch, time, units)`.
            aperture: Directions with an amplitude below about `1 / aperture` are suppressed.

        Raises:
            ValueError: If `states` is not finite, or `aperture` is not positive.
        """
        check_finite("states", batch := convert_to_batch("states", read_tensor("states", states)))
        rows = batch.flatten(0, 1) * validate_positive("aperture", aperture)
        energies, vectors = torch.linalg.eigh(rows.T @ rows / len(rows))
        energies = energies.clamp(min=0)
        return cls(vectors * (energies / (energies + 1)) @ vectors.T)

    @property
    def quota(self) -> float:
        """The fraction of the state space that the conceptor passes: its mean eigenvalue."""
        return float(self.matrix.diagonal().mean())

    def scale_aperture(self, factor: float) -> "Conceptor":
        """Return the conceptor of the same states at another aperture.

        Args:
            factor: The positive ratio of the new aperture to the current one.
        """
        values, vectors = torch.linalg.eigh(self.matrix)
        values = values.clamp(0, 1)
        values = values / (values + (1 - values) / validate_positive("factor", factor) ** 2)
        return Conceptor(vectors * values @ vectors.T)

    def __invert__(self) -> "Conceptor":
        return Conceptor(torch.eye(len(self.matrix)).to(self.matrix) - self.matrix)

    def __and__(self, other: "Conceptor") -> "Conceptor":
        a, b = self.matrix, other.matrix
        if a.shape != b.shape:
            raise ValueError(f"Conceptors must have equal sizes, got {len(a)} and {len(b)}")
        # This is (A⁻¹ + B⁻¹ - I)⁻¹, in a form that also holds for singular matrices.
        product = a @ torch.linalg.pinv(a + b - b @ a, atol=1e-12) @ b
        return Conceptor((product + product.T) / 2)

    def __or__(self, other: "Conceptor") -> "Conceptor":
        return ~(~self & ~other)


class PatternMemory:
    """Stores several patterns in one reservoir and one readout, and recalls them by conceptors.

    The readout predicts the next sample of whichever pattern drives the reservoir. In a closed
    loop, a pattern's conceptor then confines the state to that pattern.

    Args:
        layer: A reservoir without a driver. It is copied.
        patterns: Series of shape `(time,)` or `(time, features)`, such as periodic signals with an
            amplitude of about 1.
        aperture: The aperture of each conceptor.
        alpha: The ridge penalty of the readout.
        washout: The number of initial steps that are discarded, in a fit and in a recall.

    Attributes:
        conceptors: The conceptor of each pattern.

    Raises:
        ValueError: If `layer` has a driver, there is no pattern, or a pattern has the wrong width,
            is not finite or is not longer than `washout + 1`.

    Example:
        >>> patterns = [np.sin(0.7 * np.arange(400)), np.sin(0.3 * np.arange(400))]
        >>> memory = resdag.training.PatternMemory(resdag.ESNLayer(50, 1, seed=0), patterns)
        >>> memory.recall(memory.conceptors[0], 30).shape
        torch.Size([1, 30, 1])
    """

    @torch.no_grad()
    def __init__(
        self,
        layer: BaseReservoirLayer,
        patterns: Sequence[Tensor | ArrayLike],
        *,
        aperture: float = 10.0,
        alpha: float = 1e-2,
        washout: int = 100,
    ) -> None:
        self._cell, self._washout = copy.deepcopy(layer.cell), validate_integer("washout", washout)
        cell, size = self._cell, self._cell.state_size
        if cell.input_size or not len(patterns):
            raise ValueError(
                f"PatternMemory needs a layer without a driver and at least one pattern, got "
                f"input_size={cell.input_size} and {len(patterns)} patterns"
            )
        # The identity filter makes the layer output its whole state.
        driven = BaseReservoirLayer(ConceptorCell(cell, torch.eye(size)[None]))
        with torch.random.fork_rng([]):  # for the unused initial weights
            readout = RidgeReadoutLayer(size, cell.feedback_size, alpha=alpha).to(cell.anchor)
        statistics, self.conceptors = readout.new_statistics(), list[Conceptor]()
        for index, pattern in enumerate(patterns):
            name = f"patterns[{index}]"
            check_finite(name, series := convert_to_batch(name, read_tensor(name, pattern)))
            if series.shape[1] <= washout + 1 or series.shape[2] != cell.feedback_size:
                raise ValueError(
                    f"{name} must have over {washout + 1} steps of {cell.feedback_size} features, "
                    f"got shape {tuple(series.shape[1:])}"
                )
            series = series.to(cell.anchor)
            driven.reset_state()
            states = driven(series, torch.ones_like(series[..., :1]))[:, washout:-1]
            readout.accumulate(statistics, states, series[:, washout + 1 :])
            self.conceptors.append(Conceptor.from_states(states, aperture))
        self._readout = readout.finish(statistics)

    def build_model(self, conceptors: Sequence[Conceptor] | None = None) -> ESNModel:
        """Build the generator as an ordinary model, to save, export or run step by step.

        Args:
            conceptors: The conceptors to mix. By default, those of the patterns.

        Returns:
            An independent model whose driver has one mixture weight for each conceptor.

        Raises:
            ValueError: If there is no conceptor, or one has another size than the state.
        """
        cell, readout = copy.deepcopy((self._cell, self._readout))
        matrices = [x.matrix for x in (self.conceptors if conceptors is None else conceptors)]
        if (sizes := {len(matrix) for matrix in matrices}) != {cell.state_size}:
            raise ValueError(f"conceptors must have size {cell.state_size}, got {sorted(sizes)}")
        layer = BaseReservoirLayer(ConceptorCell(cell, torch.stack(matrices))).cpu()
        inputs = [reservoir_input(size, cell.anchor.dtype) for size in layer.cell.input_sizes]
        return ESNModel(inputs, readout.cpu()(layer(*inputs))).to(self._cell.anchor.device)

    def recall(self, conceptor: Conceptor, step_count: int) -> Tensor:
        """Generate the pattern that a conceptor selects, at an arbitrary phase.

        Args:
            conceptor: One of `conceptors`, or any combination of them.
            step_count: The number of samples.

        Returns:
            A tensor of shape `(1, step_count, features)`.
        """
        return self.morph(torch.ones(validate_integer("step_count", step_count), 1), [conceptor])

    def morph(
        self, weights: Tensor | ArrayLike, conceptors: Sequence[Conceptor] | None = None
    ) -> Tensor:
        """Generate a signal under a mixture of conceptors that changes over time.

        Args:
            weights: The mixture at each step, of shape `(time, len(conceptors))`. Rows that sum to
                1 interpolate between the patterns, or with negative entries extrapolate.
            conceptors: The conceptors to mix. By default, those of the patterns.

        Returns:
            A tensor of shape `(1, time, features)`.

        Raises:
            ValueError: If `weights` has the wrong shape or is not finite.
        """
        model, anchor = self.build_model(conceptors), self._cell.anchor
        mixture = convert_to_batch("weights", read_tensor("weights", weights)).to(anchor)
        if mixture.shape[2] != model.input_widths[1]:
            raise ValueError(
                f"weights must have {model.input_widths[1]} columns, one for each conceptor, got "
                f"{mixture.shape[2]}"
            )
        check_finite("weights", mixture)
        mixture = torch.cat([mixture[:, :1].expand(-1, self._washout, -1), mixture], 1)
        # Without a bias, zero is a fixed point of the loop.
        start = anchor.new_full((len(mixture), 1, model.input_widths[0]), 0.5)
        signal: Tensor = model.forecast(
            (start, mixture[:, :1]), mixture[:, 1:], horizon=mixture.shape[1]
        )
        return signal[:, self._washout :]
