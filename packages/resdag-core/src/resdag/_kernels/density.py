"""The density above which a dense product is faster than a sparse one. Does not import Numba."""


def is_dense_faster(nonzero_count: int, entry_count: int) -> bool:
    return nonzero_count > entry_count // 5
