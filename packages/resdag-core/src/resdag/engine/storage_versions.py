"""Detects every write to a tensor's memory, and caches the values derived from it."""

import threading
from collections.abc import Callable, Hashable
from typing import cast
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from resdag.engine import _torch

_INTEGER_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class StorageVersion:
    """One version of a storage's bytes.

    A tensor's version counter misses writes through `.data`. A copy-on-write flag does not: any
    write through torch clears it, and without a live clone nothing is copied. Memory that NumPy, a
    DLPack consumer or another process may write to is compared with a `copy` instead.
    """

    def __init__(self) -> None:
        self.derived_values: dict[Hashable, object] = {}
        self.copy: Tensor | None = None
        self.is_stale = False


_versions: WeakKeyDictionary[torch.UntypedStorage, StorageVersion] = WeakKeyDictionary()
_engine_aliases: WeakKeyDictionary[torch.UntypedStorage, WeakValueDictionary[int, Tensor]]
_engine_aliases = WeakKeyDictionary()
_lock = threading.Lock()


def register_alias(alias: Tensor) -> Tensor:
    """Declare that only the engine holds this tensor, so it is no evidence of an export."""
    if alias.layout == torch.strided:
        with _lock:
            _engine_aliases.setdefault(alias.untyped_storage(), WeakValueDictionary())[
                id(alias)
            ] = alias
    return alias


def _is_exclusive(storage: torch.UntypedStorage, owner: Tensor) -> bool:
    """Return True if nothing but `owner` and the engine refers to the memory."""
    if not storage.resizable() or (storage.device.type == "cpu" and storage.is_shared()):
        return False
    alias_count = len(_engine_aliases.get(storage, ()))
    return _torch.count_tensors(storage) <= 1 + alias_count and _torch.count_references(owner) == 1


def _view_bits(storage: torch.UntypedStorage) -> Tensor:
    """Integers compare equal where floats do not (NaN), and unequal where they do (-0)."""
    size = next(n for n in (4, 2, 1) if storage.nbytes() % n == 0)
    return torch.empty(0, dtype=_INTEGER_DTYPES[size], device=storage.device).set_(storage)


def get_storage_version(alias: Tensor, owner: Tensor | None = None) -> StorageVersion:
    """Return the same object until the memory of `alias`, a view of `owner`, is written."""
    storage = alias.untyped_storage()
    with _lock:
        version = _versions.get(storage)
        if version is not None:
            if version.copy is None and _torch.is_copy_on_write(alias):
                return version
            if version.copy is None or not torch.equal(version.copy, _view_bits(storage)):
                version.is_stale, version = True, None
        is_new = version is None
        version = _versions[storage] = version or StorageVersion()
        if owner is not None and _is_exclusive(storage, owner):
            _torch.mark_copy_on_write(alias)
            version.copy = None
        elif is_new:
            version.copy = _view_bits(storage).clone()
    return version


def get_derived_value[T](tensor: Tensor, key: Hashable, derive: Callable[[], T]) -> T:
    """Return `derive()`, cached under `key` until `tensor` changes or is freed."""
    if tensor.layout != torch.strided:
        return derive()
    derived_values = get_storage_version(tensor).derived_values
    key = (key, tensor.storage_offset(), tensor.shape, tensor.stride())
    if key not in derived_values:
        derived_values[key] = derive()
    return cast(T, derived_values[key])
