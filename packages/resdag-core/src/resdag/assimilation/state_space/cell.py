"""The trained state-space model and its extended Kalman filter, as one cell."""

import numpy as np
import torch
from torch import Tensor

from resdag.assimilation.state_space.filtering import (
    INFLATION_DECAY,
    OUTLIER_THRESHOLD,
    Parameters,
    Scaling,
)
from resdag.layers import ReservoirCell
from resdag.storage.schema import stored_as


@stored_as("StateSpaceCell")
class StateSpaceCell(ReservoirCell):
    """Corrects its state with each sample, advances it, and outputs the next sample's prediction.

    A value that equals its prediction exactly is the cell's own output, fed back in a forecast or
    a gap. It is no observation, so the covariance then grows. The state is the standardized mean,
    its covariance, the inflation of the process variance, and the prediction.
    """

    input_weights: Tensor
    output_weights: Tensor
    process_variance: Tensor
    observation_variance: Tensor
    limits: Tensor
    center: Tensor
    scale: Tensor

    def __init__(self, parameters: Parameters, scaling: Scaling) -> None:
        size, width = len(parameters.limits), len(parameters.observation_variance)
        state_size = size + size * size + 1 + width
        super().__init__(state_size, width, len(scaling.center) - width, width, torch.float64)
        for name, array in (parameters._asdict() | scaling._asdict()).items():
            self.register_buffer(name, torch.tensor(array))

    def get_arrays(self) -> tuple[Parameters, Scaling]:
        """Return the constructor's arguments."""
        *arrays, center, scale = (
            np.array(self.get_buffer(name).double().numpy(force=True), order="C")
            for name in (*Parameters._fields, *Scaling._fields)
        )
        # The kernels do not check bounds, and torch would broadcast a buffer of size 1.
        size, input_size = len(self.limits), len(self.limits) + (self.input_size or 0) + 1
        count, scaled_shape = arrays[0].shape[-1], (sum(self.input_sizes),)
        expected = [(input_size, count), (size, count + input_size), (size,), (self.feedback_size,)]
        expected += [(size,), scaled_shape, scaled_shape]
        if (
            shapes := [x.shape for x in (*arrays, center, scale)]
        ) != expected or size < self.feedback_size:
            raise ValueError(
                f"The buffers of StateSpaceCell must have shapes {expected}, got {shapes}"
            )
        return Parameters(*arrays), Scaling(center, scale)

    def create_initial_state(self, batch_size: int) -> Tensor:
        zeros = torch.zeros_like(self.limits)
        width = self.feedback_size
        # No sample equals this prediction, so the first one counts as an observation.
        prediction = self.center[:width] + 1e6 * self.scale[:width]
        parts = zeros, (zeros + 1).diag().flatten(), zeros[:1], prediction
        return torch.cat(parts).repeat(batch_size, 1)

    def split_state(self, state: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the mean, the covariance matrix, the inflation and the prediction."""
        size = len(self.limits)
        sizes = [size, size * size, 1, self.feedback_size]
        mean, covariance, inflation, prediction = state.split(sizes, 1)
        return mean, covariance.unflatten(1, (size, size)), inflation, prediction

    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        width, size = self.feedback_size, len(self.limits)
        mean, covariance, inflation, prediction = self.split_state(state)
        is_observed = (drive[:, :width] != prediction).to(drive.dtype)
        drive = (drive - self.center) / self.scale
        for i in range(width):
            weight, column = is_observed[:, i : i + 1], covariance[:, i]
            innovation = weight * (drive[:, i : i + 1] - mean[:, i : i + 1])
            variance = column[:, i : i + 1].clamp(min=0) + self.observation_variance[i]
            excess = innovation * innovation / OUTLIER_THRESHOLD - variance
            inflation, gain = torch.maximum(inflation, excess), column * (weight / variance)
            mean = mean + gain * innovation
            covariance = covariance - gain[:, :, None] * column[:, None]

        feature_count = self.input_weights.shape[1]
        feature_weights, linear_weights = self.output_weights.tensor_split([feature_count], 1)
        inputs = torch.cat([mean, drive[:, width:]], 1)
        activations = inputs @ self.input_weights[:-1] + self.input_weights[-1]
        root = 1 / (1 + activations * activations).sqrt()
        increment = torch.cat([activations * root, inputs], 1) @ self.output_weights[:, :-1].T
        mean = mean + increment + self.output_weights[:, -1]
        mean = torch.minimum(torch.maximum(mean, -self.limits), self.limits)

        identity = torch.ones_like(self.limits).diag()
        feature_jacobians = (feature_weights[:, None] * self.input_weights[:size]).flatten(0, 1)
        jacobian = ((root * root * root) @ feature_jacobians.T).unflatten(1, (size, size))
        jacobian = jacobian + (identity + linear_weights[:, :size])
        covariance = _multiply_rows(_multiply_rows(jacobian, covariance), jacobian)
        covariance = ((covariance + covariance.mT) / 2).flatten(1)
        covariance = covariance + (self.process_variance + inflation) @ _get_diagonal_map(identity)
        trace = covariance @ identity.reshape(-1, 1)
        covariance = covariance * (size / trace.clamp(min=size))
        inflation = torch.where(inflation > 1e-30, inflation * INFLATION_DECAY, 0)
        prediction = mean[:, :width] * self.scale[:width] + self.center[:width]
        return prediction, torch.cat([mean, covariance, inflation, prediction], 1)


def _multiply_rows(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b.mT` in operations that the engine fuses."""
    return (a[:, :, None] * b[:, None]).sum(3)


def _get_diagonal_map(identity: Tensor) -> Tensor:
    """Return the matrix that maps a vector to its flattened diagonal matrix."""
    return (identity[:, :, None] * identity[:, None]).flatten(1)
