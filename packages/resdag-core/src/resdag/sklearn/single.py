"""One reservoir of any cell, run by the engine on batches of sequences."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from resdag._data.arrays import Array
from resdag.core import ESNModel, reservoir_input
from resdag.forecaster.cells import CellConfig
from resdag.layers import Concatenate, Standardize
from resdag.sklearn.cases import ChannelScaler, split_by_length
from resdag.training.streaming import iterate_chunks

_MAX_CHUNK_ROWS = 2048
_BATCH_SIZE = 16


def build_feature_model(cell_config: CellConfig, scaler: ChannelScaler) -> ESNModel:
    """Build a model whose outputs are the reservoir's states and the standardized inputs."""
    settings = {"feedback_scale": 0.5} if cell_config.is_tunable("feedback_scale") else {}
    inputs = reservoir_input(len(scaler.mean), torch.float64)
    scaled = Standardize(*scaler)(inputs)
    states = cell_config.build_layer(len(scaler.mean), 0, settings)(scaled)
    return ESNModel(inputs, Concatenate()(states, scaled))


class PooledReservoir(NamedTuple):
    """Describes a sequence by its mean features and its last ones, halved as they are noisier."""

    model: ESNModel
    scaler: ChannelScaler

    @property
    def feature_count(self) -> int:
        return int(2 * self.model.output_shape[-1])

    def compute_features(self, sequences: Sequence[Array]) -> Array:
        """Return `(features, sequences)` values. A channel with no value takes its training mean."""
        sequences = [np.where(np.isnan(x), self.scaler.mean, x) for x in sequences]
        pooled = np.zeros((len(sequences), 2, self.feature_count // 2))
        for index, _, features in iterate_features(self.model, sequences):
            pooled[index, 0] += features.sum(0).cpu().numpy() / len(sequences[index])
            pooled[index, 1] = features[-1].cpu().numpy() / 2
        return pooled.reshape(len(sequences), -1).T


@torch.no_grad()
def iterate_features(
    model: ESNModel, sequences: Sequence[Array]
) -> Iterator[tuple[int, int, Tensor]]:
    """Yield `(sequence index, first step, features)` chunks, resetting the state per sequence."""
    example_inputs = model.create_zero_inputs()
    plan = model.system.with_evaluation_mode().get_plan(example_inputs)
    for block in split_by_length(sequences, np.arange(len(sequences)), _BATCH_SIZE):
        indices = block.tolist()
        batch = [sequences[index] for index in indices]
        read_inputs = partial(_read_padded_steps, batch, example_inputs[0].device)
        chunk_size = _MAX_CHUNK_ROWS // len(batch)
        for chunk in iterate_chunks(plan, read_inputs, len(batch[-1]), chunk_size):
            for index, features in zip(indices, chunk.outputs[0], strict=True):
                if length := len(sequences[index][chunk.steps]):
                    yield index, chunk.steps.start, features[:length]


def _read_padded_steps(
    sequences: Sequence[Array], device: torch.device, steps: slice
) -> list[Tensor]:
    """Return `steps` of each sequence as a batch. Trailing padding cannot affect the features."""
    tensors = [torch.tensor(np.array(sequence[steps], np.float64)) for sequence in sequences]
    return [pad_sequence(tensors, batch_first=True).to(device)]
