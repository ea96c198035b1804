"""A block of rows in the layout of the `tiles` kernels, which it runs on several threads.

Torch's BLAS has no symmetric product or QR update, and uses only AVX2 on many processors that
support AVX-512. The kernels also centre the rows, because any parallel torch operation leaves
threads spinning on the cores that the kernels need.
"""

import math
from collections import deque
from contextlib import suppress
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from resdag._kernels import tiles
from resdag._kernels.jit import Float64Array
from resdag._kernels.products import allocate_aligned
from resdag._kernels.tiles import LANES, WIDTH
from resdag._threads import get_thread_count, run_parallel

_PANELS_IN_CACHE = 3
_MIN_OPERATIONS_PER_THREAD = 50_000_000  # about 1 ms
_MAX_POOLED_BUFFER_SIZE = 2**22
# Page faults on a new buffer can take a third of the time of a small fit.
_buffer_pool: deque[Float64Array] = deque(maxlen=1)


def _acquire_buffer(size: int) -> Float64Array:
    with suppress(IndexError):
        if len(buffer := _buffer_pool.pop()) >= size:
            return buffer
    return allocate_aligned(size, np.float64)


class PanelBlock:
    """The `RowBlock` of the `tiles` kernels. Its results are valid only if `is_in_range`."""

    def __init__(self, features: Tensor, targets: Tensor, centred: bool) -> None:
        self._row_count, self._column_count = len(features), features.shape[1] + targets.shape[1]
        panel_count = -(-self._column_count // WIDTH)
        operation_count = self._row_count * self._column_count**2
        self._thread_count = thread_count = min(
            get_thread_count(), panel_count, 1 + operation_count // _MIN_OPERATIONS_PER_THREAD
        )
        shape = (panel_count, (self._row_count // LANES + 1) * LANES, WIDTH)
        self._buffer = _acquire_buffer(math.prod(shape))
        self._panels = self._buffer[: math.prod(shape)].reshape(shape)
        self._panels[:, self._row_count :] = 0
        x, y = (t.numpy(force=True) for t in (features.contiguous(), targets.double().contiguous()))
        pack_columns = partial(tiles.pack_columns, x, y, self._panels, centred)
        bounds = [panel_count * i // thread_count * WIDTH for i in range(thread_count + 1)]
        jobs = [partial(pack_columns, start, stop) for start, stop in pairwise(bounds)]
        means, square_sums = np.concatenate(run_parallel(jobs, thread_count), 1)
        self.mean = torch.from_numpy(means[: self._column_count])
        self.trace = float(square_sums[: features.shape[1]].sum())
        # Unlike LAPACK, the kernels square values without scaling them.
        nonzero = square_sums[square_sums != 0]
        self.is_in_range = bool(self.trace and 1e-200 < nonzero.min() <= nonzero.max() < 1e200)
        group_size = min(_PANELS_IN_CACHE, -(-panel_count // (2 * thread_count)))
        self._groups = list(pairwise([*range(0, panel_count, group_size), panel_count]))

    def append(self, row: Tensor) -> None:
        padded = np.zeros(len(self._panels) * WIDTH)
        padded[: self._column_count] = row.numpy()
        self._panels[:, self._row_count] = padded.reshape(-1, WIDTH)

    def add_to_gram(self, gram: Tensor | None) -> Tensor:
        padded = self._pad_matrix(gram)
        update_group = partial(tiles.update_gram, padded, self._panels)
        jobs = [partial(update_group, *group) for group in reversed(self._groups)]
        run_parallel(jobs, self._thread_count)
        self._release_buffer()
        return self._remove_padding(padded)

    def add_to_factor(self, factor: Tensor | None, triangular: bool = False) -> Tensor:
        panel_count, row_count, _ = self._panels.shape
        limits = WIDTH * np.arange(1, panel_count + 1) if triangular else [row_count] * panel_count
        row_counts = np.minimum(row_count, limits)
        reflectors, padded = np.empty((panel_count, WIDTH + 2, WIDTH)), self._pad_matrix(factor)
        update_group = partial(tiles.update_factor, padded, self._panels, row_counts, reflectors)
        for index, factorized_group in enumerate([(0, 0), *self._groups[:-1]]):
            jobs = [partial(update_group, factorized_group, g) for g in self._groups[index:]]
            run_parallel(jobs, self._thread_count)
        self._release_buffer()
        return self._remove_padding(padded)

    def _release_buffer(self) -> None:
        if len(self._buffer) <= _MAX_POOLED_BUFFER_SIZE:
            _buffer_pool.append(self._buffer)
        del self._buffer, self._panels

    def _pad_matrix(self, matrix: Tensor | None) -> Float64Array:
        """Pad a square matrix to whole panels, without a copy if its storage is already padded."""
        size = len(self._panels) * WIDTH
        if matrix is None:
            return np.zeros((size, size))
        has_capacity = matrix.untyped_storage().nbytes() >= 8 * size**2
        if has_capacity and (matrix.stride(), matrix.storage_offset()) == ((size, 1), 0):
            return matrix.as_strided((size, size), (size, 1)).numpy()
        padded = np.zeros((size, size))
        padded[: self._column_count, : self._column_count] = matrix.numpy()
        return padded

    def _remove_padding(self, padded: Float64Array) -> Tensor:
        return torch.from_numpy(padded)[: self._column_count, : self._column_count]
