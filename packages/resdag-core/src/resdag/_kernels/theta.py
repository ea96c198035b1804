"""The seasonal Theta method (Assimakopoulos and Nikolopoulos 2000), fitted to many windows.

NaN marks a missing value. The kernels also run uncompiled, under `NUMBA_DISABLE_JIT`.
"""

import numpy as np

from resdag._kernels.jit import Float64Array, Int64Array, inner_kernel, kernel

LEVEL, SLOPE, SCALE, RATE, ERROR, LAST, MEAN, COUNT = range(8)
SUMMARY_SIZE = 8
_MIN_CYCLES = 1.5
_MAX_UNSMOOTHED_PERIOD = 200


@inner_kernel
def _compute_slope(x: Float64Array, length: int) -> float:
    count = sum_t = sum_x = sum_tt = sum_tx = 0.0
    for t in range(length):
        if x[t] == x[t]:
            value = x[t] - x[length - 1]
            count += 1
            sum_t += t
            sum_x += value
            sum_tt += t * t
            sum_tx += t * value
    return (count * sum_tx - sum_t * sum_x) / (count * sum_tt - sum_t**2) if count > 1 else 0.0


@inner_kernel
def _update_season(
    x: Float64Array,
    length: int,
    period: int,
    discount: float,
    indices: Float64Array,
    workspace: Float64Array,
) -> None:
    """Re-estimate the `indices` that were subtracted from `x`. Index 0 is the step after `x`."""
    sums, counts, means = workspace[0], workspace[1], workspace[2]
    weights, squared_weights = workspace[3], workspace[4]
    slope = _compute_slope(x, length)
    sums[0] = counts[0] = 0.0
    for t in range(length):
        is_observed = x[t] == x[t]
        sums[t + 1] = sums[t] + (x[t] - x[length - 1] - slope * t if is_observed else 0.0)
        counts[t + 1] = counts[t] + is_observed
    for phase in range(period):
        means[phase] = weights[phase] = squared_weights[phase] = 0.0
    # A long period has few cycles, so neighbouring phases are averaged.
    radius = period // 50 if period > _MAX_UNSMOOTHED_PERIOD else 0
    weight, phase, residual_sum = 1.0, period, 0.0
    for t in range(length - 1, -1, -1):
        if phase == 0:
            phase, weight = period, weight * discount
        phase -= 1
        if x[t] == x[t]:
            # The trend is the mean of two windows of one period, which are shifted at the edges.
            a = min(max(t - period // 2, 0), length - period)
            b = min(max(t - (period - 1) // 2, 0), length - period)
            trend = sums[a + period] - sums[a] + sums[b + period] - sums[b]
            trend /= counts[a + period] - counts[a] + counts[b + period] - counts[b]
            a, b = max(t - radius, 0), min(t + radius + 1, length)
            deviation = (sums[b] - sums[a]) / (counts[b] - counts[a]) - trend + indices[phase]
            means[phase] += weight * deviation
            weights[phase] += weight
            squared_weights[phase] += weight**2
            residual_sum += weight * deviation**2
    degrees_of_freedom = phase_count = total = signal = noise = 0.0
    for phase in range(period):
        if weights[phase] > 0:
            means[phase] /= weights[phase]
            residual_sum -= weights[phase] * means[phase] ** 2
            degrees_of_freedom += weights[phase] - squared_weights[phase] / weights[phase]
            noise += squared_weights[phase] / weights[phase] ** 2
            phase_count += 1
            total += means[phase]
            signal += means[phase] ** 2
    signal -= total**2 / phase_count
    shrinkage = 0.0
    if degrees_of_freedom > 1e-9 and signal > 0:
        shrinkage = 1 / (1 + (2 * noise * residual_sum / degrees_of_freedom / signal) ** 2)
    for phase in range(period):
        index = shrinkage * (means[phase] - total / phase_count) if weights[phase] > 0 else 0.0
        for t in range(length - period + phase, -1, -period):
            x[t] -= index - indices[phase]
        indices[phase] = index


@inner_kernel
def _smooth_window(
    x: Float64Array,
    length: int,
    drift_fraction: float,
    forgetting: float,
    rates: Float64Array,
    summary: Float64Array,
    differences: Float64Array,
    workspace: Float64Array,
) -> None:
    """Smooth `x` with drift at each rate, and average the results by their likelihood."""
    levels, squared_errors, absolute_errors = workspace[0], workspace[1], workspace[2]
    slope, first = _compute_slope(x, length), 0
    while x[first] != x[first]:
        first += 1
    previous = total = x[first]
    count, scale, total_weight = 1, 0.0, 0.0
    for t in range(first + 1, length):
        if x[t] == x[t]:
            difference, previous = x[t] - previous, x[t]
            count += 1
            total += x[t]
            scale = forgetting * scale + abs(difference)
            total_weight = forgetting * total_weight + 1
            if length - t <= len(differences):
                differences[len(differences) - length + t] = difference
    drift = drift_fraction * slope
    for i in range(len(rates)):
        levels[i], squared_errors[i], absolute_errors[i] = x[first], 0.0, 0.0
    seen_count = 1
    for t in range(first + 1, length):
        if x[t] == x[t]:
            seen_count += 1
            min_rate = 1 / seen_count  # a running mean, so that the first value does not persist
            for i in range(len(rates)):
                error = x[t] - levels[i] - drift
                squared_errors[i] = forgetting * squared_errors[i] + error * error
                absolute_errors[i] = forgetting * absolute_errors[i] + abs(error)
                levels[i] += drift + max(rates[i], min_rate) * error
        else:
            for i in range(len(rates)):
                levels[i] += drift
    min_error, likelihood_sum = np.inf, 0.0
    for i in range(len(rates)):
        min_error = min(min_error, squared_errors[i])
    level = rate = error = 0.0
    for i in range(len(rates)):
        likelihood = 1.0
        if squared_errors[i] > min_error:
            likelihood = (min_error / squared_errors[i]) ** total_weight
        likelihood_sum += likelihood
        level += likelihood * (levels[i] - previous)
        rate += likelihood * rates[i]
        error += likelihood * absolute_errors[i]
    summary[LEVEL], summary[RATE] = previous + level / likelihood_sum, rate / likelihood_sum
    summary[SCALE] = scale / max(total_weight, 1.0)
    summary[ERROR] = error / likelihood_sum / max(total_weight, 1.0)
    summary[SLOPE], summary[LAST], summary[MEAN] = slope, previous, total / count
    summary[COUNT] = count


@kernel
def fit_windows(
    values: Float64Array,
    starts: Int64Array,
    stops: Int64Array,
    periods: Int64Array,
    discount: float,
    drift_fractions: Float64Array,
    forgetting: Float64Array,
    rates: Float64Array,
    summaries: Float64Array,
    seasons: Float64Array,
    differences: Float64Array,
    workspace: Float64Array,
) -> None:
    """Fit each window `values[start:stop]`, whose last value must be observed.

    `seasons` receives the seasonal term of the following steps, and `differences` the last
    deseasonalized differences; both must be zero. `workspace` has `6 + len(periods)` rows, which
    are longer than every window and than `rates`.
    """
    x = workspace[5]
    for row in range(len(starts)):
        length, pass_count = stops[row] - starts[row], 1
        for t in range(length):
            x[t] = values[starts[row] + t]
            if x[t] != x[t]:  # the season biases a moving average with gaps, so it is iterated
                pass_count = 2
        for pass_index in range(pass_count):
            for i in range(len(periods)):
                indices, period = workspace[6 + i], periods[i]
                if length > _MIN_CYCLES * period:
                    for phase in range(0 if pass_index else period):
                        indices[phase] = 0.0
                    _update_season(x, length, period, discount, indices, workspace)
                    for lead in range(seasons.shape[1] if pass_index == pass_count - 1 else 0):
                        seasons[row, lead] += indices[lead % period]
        _smooth_window(
            x,
            length,
            drift_fractions[row],
            forgetting[row],
            rates,
            summaries[row],
            differences[row],
            workspace,
        )
