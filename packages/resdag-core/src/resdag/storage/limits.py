"""Limits on what a document may expand to. They are checked before saving and before decoding."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

MAX_DEPTH = 256
MAX_IMPLICIT_ENTRIES = 2**20
MAX_REPEATED_ENTRIES = 2**22
JSON_BYTES_PER_CHARACTER = 40
NESTING_MESSAGE = f"its values are nested deeper than the limit of {MAX_DEPTH} levels"
_BYTES_PER_OBJECT = 4096  # an empty module has a dozen dicts
_BYTES_PER_SPARSE_ROW = 64  # in the packed layouts of the kernels


def check_document(document: Mapping[str, object], tensors: Mapping[str, Tensor]) -> int:
    """Raise `ValueError` if a limit is exceeded. Return the bytes that decoding would allocate.

    Malformed entries are left to the decoder.
    """
    measurement = _Measurement(tensors)
    measurement.count_entries(document["content"], 0)
    # Only a model's own code iterates over a value, so metadata may hold a range of any length.
    if measurement.implicit_count > MAX_IMPLICIT_ENTRIES:
        raise ValueError(
            f"its ranges and empty arrays span {measurement.implicit_count:,} entries; the limit is "
            f"{MAX_IMPLICIT_ENTRIES:,}"
        )
    measurement.count_entries(document["metadata"], 0)
    return measurement.byte_count


def _multiply_sizes(shape: Iterable[Any]) -> int:
    """Return the product of the positive sizes, up to 2**64."""
    product = 1
    for size in shape:
        product = min(product * max(1, int(size)), 2**64)
    return product


class _Measurement:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._entry_counts: dict[object, int] = {}  # by object index
        self._repeated_count = self.implicit_count = 0
        self.byte_count = sum(tensor.nbytes for tensor in tensors.values())

    def count_entries(self, entry: Any, depth: int) -> int:
        """Return the number of entries in `entry`, with each reference replaced by its object."""
        if not isinstance(entry, list):
            return 1
        if depth > MAX_DEPTH:
            raise ValueError(NESTING_MESSAGE)
        match entry:
            case ["same", object_index]:
                self._repeated_count += (count := self._entry_counts.get(object_index, 1))
                if self._repeated_count > MAX_REPEATED_ENTRIES:
                    raise ValueError(
                        "its references to shared objects repeat more entries than the limit of "
                        f"{MAX_REPEATED_ENTRIES:,}"
                    )
                return count
            case ["range", int(start), int(stop), int(step)] if step:
                self.implicit_count += max(0, -((start - stop) // step))
                return 1
            case ["array", _, shape, _]:
                self._measure_shape(shape)
                return 1
            case ["first", _, "tensor", stored, *_]:
                self._measure_tensor(stored)
                return 1
            case ["first", object_index, *fields]:
                self.byte_count += _BYTES_PER_OBJECT
                count = self._entry_counts[object_index] = self._count_children(fields, depth)
                return count
            case ["dict", *pairs]:
                children = (x for pair in pairs if isinstance(pair, list) for x in pair)
                return self._count_children(children, depth)
        return self._count_children(entry, depth)

    def _count_children(self, children: Iterable[object], depth: int) -> int:
        count = 1
        for child in children:
            count += self.count_entries(child, depth + 1) if type(child) is list else 1
        return count

    def _measure_shape(self, shape: Any) -> None:
        if 0 in shape:  # such an array needs no data, but can be iterated over
            self.implicit_count += _multiply_sizes(shape)

    def _measure_tensor(self, stored: object) -> None:
        match stored:
            case str(key) if key in self._tensors:
                self._measure_shape(self._tensors[key].shape)
            case {"shape": shape, "values": str(key)} if key in self._tensors:
                self._measure_shape(shape)
                self.byte_count += _multiply_sizes(shape) * (1 + self._tensors[key].itemsize)
            case [_, _, list(shape), *_]:
                self.byte_count += _BYTES_PER_SPARSE_ROW * math.ceil(max(shape, default=0))
