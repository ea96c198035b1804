"""Holt-Winters forecasts of one channel for many parameter sets, as `BaselineCell` computes them."""

import numpy as np

from resdag._kernels.jit import Float64Array, Int64Array, kernel


@kernel
def forecast_smoothing(
    values: Float64Array,
    counts: Int64Array,
    parameters: Float64Array,
    season: float,
    lags: Int64Array,
    taps: Float64Array,
    origins: Int64Array,
    leads: Int64Array,
    forecasts: Float64Array,
) -> None:
    """Fill `forecasts[i, j, k]`, the forecast of `values[origins[j] + leads[k]]` by `parameters[i]`.

    `values` holds consecutive runs, with NaN for a gap, and `counts` each sample's index in its run.
    `lags`, `origins` and `leads` ascend, and a lead of 0 is one step ahead.
    """
    seasonals = np.zeros(len(values) + leads[-1] + 2)
    is_recursive = len(lags) > 0 and leads[-1] >= lags[0]
    for i in range(len(parameters)):
        row = parameters[i]
        level_gain, season_gain, slope, slope_gain = row[0], row[1], row[2], row[3]
        damping, threshold, cycle_gain = row[4], row[5], min(level_gain, 2 / max(season, 1.0))
        level = slow_level = slope_offset = mean_error = age = 0.0
        j = 0
        for t in range(origins[-1]):
            count = counts[t]
            if count <= 0:
                level = level if np.isnan(values[t]) else values[t]
                slow_level, slope_offset, mean_error, age, seasonals[t] = level, 0.0, 0.0, 0.0, 0.0
            error = 0.0 if np.isnan(values[t]) else values[t] - level - seasonals[t]
            if count < season:
                seasonals[t] += error
            else:
                clipped = min(max(error, -threshold), threshold)
                mean_error += 0.25 * (clipped - mean_error)
                if abs(mean_error) > 0.55 * threshold:
                    level = slow_level = level + error
                    age = mean_error = clipped = 0.0
                if abs(clipped) > 1e-9:
                    slow_error = level + clipped - slow_level
                    slow_gain = max(cycle_gain, 1 / (age + 1))
                    slow_level += slow_gain * slow_error
                    if season:
                        gain = max(season_gain, 1 / (np.floor(count / season) + 1))
                        seasonals[t] += gain * (1 - slow_gain) * slow_error
                level += max(level_gain, 1 / (age + 1)) * clipped
                slope_offset = damping * slope_offset + level_gain * slope_gain * clipped
            level += slope + slope_offset
            slow_level += slope + slope_offset
            age += 1
            is_origin = origins[j] == t + 1
            future_level, future_offset, k = level, slope_offset, 0
            for lead in range(leads[-1] + 1 if is_origin else 1):
                is_requested = is_origin and lead == leads[k]
                if lead == 0 or is_requested or is_recursive:
                    seasonal = 0.0
                    for index in range(len(lags)):
                        if lags[index] <= count + 1 + lead:
                            seasonal += taps[index] * seasonals[t + 1 + lead - lags[index]]
                    seasonals[t + 1 + lead] = seasonal
                if is_requested:
                    forecasts[i, j, k] = future_level + seasonals[t + 1 + lead]
                    k += 1
                future_offset *= damping
                future_level += slope + future_offset
            j += is_origin
