"""Runs the many small tensor operations of a panel on one thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from threadpoolctl import ThreadpoolController


@cache
def _find_openmp_libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


@contextmanager
def limit_threads() -> Iterator[None]:
    """Limit OpenMP for the calling thread alone.

    Its idle workers spin through the NumPy code between the tensor operations, which multiplies the
    CPU time and saves little wall time.
    """
    torch.get_num_threads()  # torch sets a thread's limit on first use, which would replace this one
    with _find_openmp_libraries().limit(limits=1):
        yield
