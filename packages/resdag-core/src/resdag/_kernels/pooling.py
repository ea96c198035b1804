"""Runs a bank of delay-line reservoirs on a tile of sequences, and pools each unit over time.

The vector lanes are sequences. Unit `i` reads only unit `i - 1`, so one unit runs over all time
steps before the next, with its accumulators in registers. `sklearn/bank_reference.py` has the
same computation in NumPy.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core.typing import Context

from resdag._kernels.elementwise import VectorValue
from resdag._kernels.jit import (
    FloatArray,
    Int64Array,
    IntrinsicDefinition,
    inner_kernel,
    intrinsic,
    kernel,
)
from resdag._kernels.simd import (
    VECTOR_BYTES,
    Pointer,
    VectorType,
    add_vectors,
    broadcast_scalar,
    create_zero_vector,
    define_intrinsic,
    fma,
    get_data_pointer,
    load_vector,
    offset_pointer,
    store_vector,
)

LANE_COUNT = VECTOR_BYTES // 4
SEGMENT_COUNT = 4


def _define_operation(function: Callable[[VectorValue, VectorValue], VectorValue]) -> Any:
    def define_operation(_: Context, a: VectorType, b: VectorType) -> IntrinsicDefinition:
        return define_intrinsic(
            a(a, b), lambda builder, *x: function(*(VectorValue(builder, v) for v in x)).value
        )

    return intrinsic(define_operation)


_subtract = _define_operation(VectorValue.__sub__)
_multiply = _define_operation(VectorValue.__mul__)
_divide = _define_operation(VectorValue.__truediv__)
_maximum = _define_operation(lambda a, b: a.select_if(">", b, a, b))
_minimum = _define_operation(lambda a, b: a.select_if("<", b, a, b))
_is_greater = _define_operation(lambda a, b: a.select_if(">", b, 1, 0))


@inner_kernel
def _subtract_lagged(values: Pointer[float], length: int, lag: int) -> None:
    """Difference in place. Steps before the start repeat the first step."""
    for time in range(length - 1, -1, -1):
        earlier = load_vector(values, max(0, time - lag) * LANE_COUNT)
        index = time * LANE_COUNT
        store_vector(values, index, _subtract(load_vector(values, index), earlier))


@inner_kernel
def _filter_channel(
    source: Pointer[float], target: Pointer[float], length: int, settings: Pointer[int]
) -> None:
    """Apply a moving average of `settings[0]` steps, then the nonzero lags of `settings[1:3]`."""
    window = settings[0]
    average, factor = load_vector(source, 0), broadcast_scalar(source, 1 / window)
    for time in range(length):
        value = load_vector(source, time * LANE_COUNT)
        if window > 1:
            earlier = load_vector(source, max(0, time - window) * LANE_COUNT)
            value = average = fma(_subtract(value, earlier), factor, average)
        store_vector(target, time * LANE_COUNT, value)
    for index in range(1, 3):
        if settings[index]:
            _subtract_lagged(target, length, settings[index])


@inner_kernel
def _normalize_weights(
    weights: Pointer[float],
    weight_count: int,
    drives: Pointer[float],
    channel_count: int,
    length: int,
    lengths: FloatArray,
) -> None:
    """Divide `weights` by the RMS norm of the drive."""
    total, step_count = 0.0, 0.0
    for lane in range(LANE_COUNT):
        step_count += lengths[lane]
        for channel in range(channel_count):
            for time in range(int(lengths[lane])):
                total += float(drives[(channel * length + time) * LANE_COUNT + lane]) ** 2
    for index in range(weight_count if total > 1e-12 * step_count else 0):
        weights[index] /= np.sqrt(total / step_count)


@inner_kernel
def _mix_channels(
    weights: Pointer[float], drives: Pointer[float], count: int, size: int, target: Pointer[float]
) -> None:
    for index in range(0, size, LANE_COUNT):
        total = create_zero_vector(drives)
        for channel in range(count):
            drive = load_vector(drives, channel * size + index)
            total = fma(broadcast_scalar(drives, weights[channel]), drive, total)
        store_vector(target, index, total)


@inner_kernel
def _run_unit(
    states: Pointer[float],
    drives: Pointer[float],
    input_weight: float,
    recurrent_weight: float,
    threshold_value: float,
    stops: Int64Array,
    stop_masks: Pointer[float],
    totals: Pointer[float],
) -> None:
    """Overwrite the delayed states of the previous unit, and fill the vectors of `totals`.

    Each row of `stops` is a time step and the segment that ends there in the masked lanes.
    """
    zero, threshold = create_zero_vector(states), broadcast_scalar(states, threshold_value)
    lower, upper = broadcast_scalar(states, -1.0), broadcast_scalar(states, 1.0)
    gain, decay = broadcast_scalar(states, input_weight), broadcast_scalar(states, recurrent_weight)
    count = pair_count = total = was_above = state = zero
    peak, start = lower, 0
    for index in range(SEGMENT_COUNT + 4):
        store_vector(totals, index * LANE_COUNT, zero)
    for stop_index in range(len(stops)):
        stop, segment = stops[stop_index, 0] * LANE_COUNT, stops[stop_index, 1]
        for index in range(start, stop, LANE_COUNT):
            drive = _multiply(gain, load_vector(drives, index))
            state = _minimum(_maximum(fma(decay, load_vector(states, index), drive), lower), upper)
            store_vector(states, index, state)
            is_above = _is_greater(state, threshold)
            count, pair_count = add_vectors(count, is_above), fma(is_above, was_above, pair_count)
            total = fma(is_above, state, total)
            peak, was_above = _maximum(peak, state), is_above
        start, mask = stop, load_vector(stop_masks, stop_index * LANE_COUNT)
        index = segment * LANE_COUNT
        store_vector(totals, index, fma(mask, count, load_vector(totals, index)))
        if segment == SEGMENT_COUNT - 1:
            excess = _subtract(total, _multiply(count, threshold))
            for value in (pair_count, excess, peak, state):
                index += LANE_COUNT
                store_vector(totals, index, fma(mask, value, load_vector(totals, index)))


@inner_kernel
def _store_features(
    totals: Pointer[float], lengths: Pointer[float], features: Pointer[float], stride: int
) -> None:
    count, one = create_zero_vector(totals), broadcast_scalar(totals, 1.0)
    step_weight = _divide(one, load_vector(lengths, 0))
    for segment in range(SEGMENT_COUNT):
        previous, count = count, load_vector(totals, segment * LANE_COUNT)
        store_vector(features, segment * stride, _multiply(_subtract(count, previous), step_weight))
    totals = offset_pointer(totals, SEGMENT_COUNT * LANE_COUNT)
    features = offset_pointer(features, SEGMENT_COUNT * stride)
    run_count = _subtract(count, load_vector(totals, 0))
    store_vector(features, 0, _multiply(count, step_weight))
    store_vector(
        features, stride, _divide(count, add_vectors(run_count, broadcast_scalar(totals, 0.5)))
    )
    store_vector(
        features, 2 * stride, _divide(load_vector(totals, LANE_COUNT), _maximum(count, one))
    )
    store_vector(features, 3 * stride, load_vector(totals, 2 * LANE_COUNT))
    store_vector(features, 4 * stride, load_vector(totals, 3 * LANE_COUNT))


@kernel
def run_bank(
    tile: FloatArray,
    lengths: FloatArray,
    stops: Int64Array,
    stop_masks: FloatArray,
    settings: Int64Array,
    channels: Int64Array,
    input_weights: FloatArray,
    recurrent_weights: FloatArray,
    thresholds: FloatArray,
    sample_indices: Int64Array,
    workspace: FloatArray,
    features: FloatArray,
    first_case: int,
) -> None:
    """Write `features[reservoir, unit, :, first_case:]` for a `(2, channels, time, lanes)` tile.

    A row of `settings` has the direction, the dilation, the channel count and the filter. If
    `sample_indices` is not empty, normalize `input_weights` instead, and set each threshold to the
    unit's state at that index. `workspace` has `time * (channel count + 5) + 16` vectors.
    """
    length, unit_count = tile.shape[2], thresholds.shape[1]
    size, stride = length * LANE_COUNT, features.shape[3]
    totals = get_data_pointer(workspace)
    mixed = offset_pointer(totals, 16 * LANE_COUNT)
    buffer, drives = offset_pointer(mixed, size), offset_pointer(mixed, 5 * size)
    for reservoir in range(len(settings)):
        row = get_data_pointer(settings[reservoir])
        shift, channel_count = min(row[1], length) * LANE_COUNT, row[2]
        for index in range(channel_count):
            source = get_data_pointer(tile[row[0], channels[reservoir, index]])
            _filter_channel(
                source, offset_pointer(drives, index * size), length, offset_pointer(row, 3)
            )
        if len(sample_indices):
            weights = input_weights[reservoir]
            _normalize_weights(
                get_data_pointer(weights), weights.size, drives, channel_count, length, lengths
            )
        # Moving the window of `states` backwards by `shift` delays them without a copy.
        start = 3 * size
        for index in range(start, start + size, LANE_COUNT):
            store_vector(buffer, index, create_zero_vector(buffer))
        for unit in range(unit_count):
            if start < shift:
                for index in range(0, size, LANE_COUNT):
                    store_vector(buffer, 3 * size + index, load_vector(buffer, start + index))
                start = 3 * size
            start -= shift
            states = offset_pointer(buffer, start)
            for index in range(0, shift, LANE_COUNT):
                store_vector(states, index, create_zero_vector(buffer))
            unit_weights = get_data_pointer(input_weights[reservoir, unit])
            drive, gain = drives, unit_weights[0]
            if channel_count > 1:
                _mix_channels(unit_weights, drives, channel_count, size, mixed)
                drive, gain = mixed, np.float32(1)
            decay, threshold = recurrent_weights[reservoir], thresholds[reservoir, unit]
            _run_unit(
                states, drive, gain, decay, threshold, stops, get_data_pointer(stop_masks), totals
            )
            if len(sample_indices):
                thresholds[reservoir, unit] = states[sample_indices[reservoir, unit]]
            else:
                target = offset_pointer(get_data_pointer(features[reservoir, unit]), first_case)
                _store_features(totals, get_data_pointer(lengths), target, stride)
