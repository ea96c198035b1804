"""Validation and statistics of series with missing values."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from resdag._checks import check_dtype_and_device, check_finite, check_inputs, get_input_name
from resdag._data.arrays import Array, compute_scale


def read_observations(
    context: str, inputs: Sequence[Tensor], widths: Sequence[int]
) -> tuple[Array, Array]:
    """Return the series, which may contain NaN, and the concatenated drivers, in float64."""
    check_inputs(context, inputs, widths)
    series = inputs[0]
    check_finite(f"{context}: series, where it is not NaN,", series.masked_fill(series.isnan(), 0))
    for index, driver in enumerate(inputs[1:], 1):
        check_dtype_and_device(name := f"{context}: {get_input_name(index)}", driver, series)
        check_finite(name, driver)
    if (is_empty := series.isnan().all(2).all(1)).any():
        raise ValueError(
            f"{context}: series must have an observed value, got only NaN at batch index "
            f"{int(is_empty.nonzero()[0])}"
        )
    joined = torch.cat(list(inputs), 2).double().numpy(force=True)
    return joined[..., : widths[0]], joined[..., widths[0] :]


def compute_channel_statistics(values: Array) -> tuple[Array, Array]:
    """Return the mean and scale of each channel, ignoring NaN. An absent channel has 0 and 1."""
    mean, scale = np.zeros(values.shape[-1]), np.ones(values.shape[-1])
    for index, channel in enumerate(np.moveaxis(values, -1, 0)):
        if len(observed := channel[~np.isnan(channel)]):
            mean[index], scale[index] = observed.mean(), compute_scale(observed[:, None])[0]
    return mean, scale
