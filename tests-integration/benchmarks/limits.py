"""Compares fits with the CPU's peak arithmetic rate, and forecasts with its cache bandwidth."""

from functools import partial

import numba
import numpy as np
import torch
from contenders import Network, Resdag
from speed import measure_seconds

from resdag._kernels.products import copy_aligned
from resdag._kernels.simd import (
    add_vectors,
    create_zero_vector,
    fma,
    get_data_pointer,
    load_vector,
    store_vector,
)
from resdag._kernels.tiles import LANES


@numba.njit
def run_fma_loop(array, repeat_count):
    """Saturate the FMA units with independent dependency chains in twelve registers."""
    pointer = get_data_pointer(array)
    x = load_vector(pointer, 0)
    a, b, c = load_vector(pointer, 8), load_vector(pointer, 16), load_vector(pointer, 24)
    d, e, f = load_vector(pointer, 32), load_vector(pointer, 40), load_vector(pointer, 48)
    g, h, i = load_vector(pointer, 56), load_vector(pointer, 64), load_vector(pointer, 72)
    j, k, m = load_vector(pointer, 80), load_vector(pointer, 88), load_vector(pointer, 96)
    for _ in range(repeat_count):
        a, b, c = fma(a, x, x), fma(b, x, x), fma(c, x, x)
        d, e, f = fma(d, x, x), fma(e, x, x), fma(f, x, x)
        if LANES == 8:  # otherwise each chain takes two registers
            g, h, i = fma(g, x, x), fma(h, x, x), fma(i, x, x)
            j, k, m = fma(j, x, x), fma(k, x, x), fma(m, x, x)
    for n, v in enumerate((a, b, c, d, e, f, g, h, i, j, k, m)):
        store_vector(pointer, 8 + 8 * n, v)


@numba.njit
def run_read_loop(array, repeat_count):
    pointer = get_data_pointer(array)
    a = b = c = d = create_zero_vector(pointer)
    for _ in range(repeat_count):
        for offset in range(0, len(array) - 31, 32):
            a = add_vectors(a, load_vector(pointer, offset))
            b = add_vectors(b, load_vector(pointer, offset + 8))
            c = add_vectors(c, load_vector(pointer, offset + 16))
            d = add_vectors(d, load_vector(pointer, offset + 24))
    store_vector(pointer, 0, add_vectors(add_vectors(a, b), add_vectors(c, d)))


def main():
    thread_count = torch.get_num_threads()
    fma_seconds = measure_seconds(partial(run_fma_loop, copy_aligned(np.zeros(128)), 10**6))
    peak_flops = 12 * 2 * LANES * 1e6 / fma_seconds
    for size in (500, 2000):
        adapter = Resdag(network := Network(size), network.generate_series())
        rate = network.training_steps * size**2 / measure_seconds(adapter.fit)
        print(
            f"fit, {size} units: {rate / 1e9:.0f} of {thread_count * peak_flops / 1e9:.0f} GFLOP/s"
        )
        torch.set_num_threads(1)
        # Each step reads the recurrent, input and readout weights and the bias once.
        weight_count = size * (10 + 3 + 3 + 1)
        read_weights = partial(run_read_loop, copy_aligned(np.zeros(weight_count)), 1000)
        peak_bandwidth = 8 * weight_count * 1000 / measure_seconds(read_weights)
        rate = 8 * weight_count * 10_000 / measure_seconds(partial(adapter.forecast, 10_000))
        print(
            f"forecast, {size} units, one core: {rate / 1e9:.0f} of {peak_bandwidth / 1e9:.0f} GB/s"
        )
        torch.set_num_threads(thread_count)


if __name__ == "__main__":
    main()
