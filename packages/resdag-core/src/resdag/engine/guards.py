"""Detects, in microseconds, whether anything that a trace depends on has changed."""

import operator
from collections import deque
from collections.abc import Collection, Hashable, Iterable
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from resdag.engine import _torch
from resdag.engine.storage_versions import (
    StorageVersion,
    get_storage_version,
    register_alias,
)

CONTAINER_TYPES = (dict, list, tuple, deque, set, frozenset)
_MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {*_torch.MODULE_TABLES}
_MISSING = object()
_is_stale = operator.attrgetter("is_stale")


class Unwatched:
    """Base class for module attributes that do not affect the step, and may change freely."""


def _is_interchangeable(new: object, old: object) -> bool:
    return new is old or (isinstance(new, Unwatched) and isinstance(old, Unwatched))


class ContainerGuard:
    """Compares the entries of containers by identity."""

    def __init__(self) -> None:
        self._views: list[Collection[object]] = []
        self._entries: list[object] = []
        self._copies: list[tuple[Any, Any]] = []

    def watch_view(self, view: Collection[object]) -> None:
        self._views.append(view)
        self._entries += view

    def watch(self, container: Any) -> None:
        """Watch a list, set or deque, or the values of a dict, so that it can be restored."""
        self.watch_view(container.values() if isinstance(container, dict) else container)
        self._copies.append((container, container.copy()))

    def is_valid(self) -> bool:
        entries = list(chain(*self._views))
        if len(entries) != len(self._entries):
            return False
        if all(map(operator.is_, entries, self._entries)):
            return True
        if not all(map(_is_interchangeable, entries, self._entries)):
            return False
        # Release the replaced objects, such as a readout's statistics.
        self._entries, self._copies = entries, [(live, live.copy()) for live, _ in self._copies]
        return True

    def restore(self) -> None:
        for container, copy in self._copies:
            if isinstance(container, dict):  # never empty: other threads may be reading it
                container.update(copy)
                for key in container.keys() - copy.keys():
                    del container[key]
            else:
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(copy)


class ReadGuard:
    """The globals, closure cells, attributes, containers and arrays that traced code has read."""

    def __init__(self) -> None:
        self.containers = ContainerGuard()
        self.default_dtype: torch.dtype | None = None
        self._watched: set[tuple[int, Hashable]] = set()
        self._owners: list[object] = []
        self._names: list[str] = []
        self._attribute_values: list[object] = []
        self._dicts: list[dict[Any, Any]] = []
        self._keys: list[Hashable] = []
        self._item_values: list[object] = []
        self._arrays: list[tuple[NDArray[np.generic], NDArray[np.generic]]] = []
        self._has_values = False

    def _is_new(self, owner: object, key: Hashable) -> bool:
        count = len(self._watched)
        self._watched.add((id(owner), key))
        return len(self._watched) > count

    def watch_attribute(self, owner: object, name: str) -> None:
        if self._is_new(owner, name):
            self._attribute_values.append(getattr(owner, name, _MISSING))
            self._owners.append(owner)
            self._names.append(name)

    def watch_item(self, mapping: dict[Any, Any], key: Hashable) -> None:
        if self._is_new(mapping, key):
            self._item_values.append(mapping.get(key, _MISSING))
            self._dicts.append(mapping)
            self._keys.append(key)

    def watch_container(self, container: Any) -> None:
        """Watch the keys too. Tuples are immutable, and a class's namespace cannot be restored."""
        if isinstance(container, tuple | frozenset) or not self._is_new(container, None):
            return
        self._has_values = True
        # The separator detects an entry that moves to the next container, and keeps the id in use.
        self.containers.watch_view((container,))
        if isinstance(container, type):
            return self.containers.watch_view(vars(container).values())
        if isinstance(container, dict):
            self.containers.watch_view(container.keys())
        self.containers.watch(container)

    def watch_array(self, array: NDArray[np.generic]) -> None:
        if self._is_new(array, None):
            self._has_values = True
            self._arrays.append((array, array.copy()))

    def has_same_references(self) -> bool:
        attributes = map(getattr, self._owners, self._names, repeat(_MISSING))
        items = map(dict.get, self._dicts, self._keys, repeat(_MISSING))
        return (
            all(map(operator.is_, attributes, self._attribute_values))
            and all(map(operator.is_, items, self._item_values))
            and (not self._has_values or self.containers.is_valid())
        )

    def is_valid(self) -> bool:
        return (
            self.has_same_references()
            and (self.default_dtype is None or self.default_dtype is torch.get_default_dtype())
            and not (self._arrays and any(_has_changed(*pair) for pair in self._arrays))
        )

    def restore(self) -> None:
        self.containers.restore()
        for owner, name, value in zip(
            self._owners, self._names, self._attribute_values, strict=True
        ):
            if getattr(owner, name, _MISSING) is not value:
                delattr(owner, name) if value is _MISSING else setattr(owner, name, value)
        for mapping, key, value in zip(self._dicts, self._keys, self._item_values, strict=True):
            if mapping.get(key, _MISSING) is not value:
                mapping.pop(key) if value is _MISSING else mapping.update({key: value})
        for array, copy in self._arrays:
            if _has_changed(array, copy):
                array[...] = copy


def _has_changed(array: NDArray[np.generic], copy: NDArray[np.generic]) -> bool:
    return (array.shape, array.dtype, array.tobytes()) != (copy.shape, copy.dtype, copy.tobytes())


def is_watchable(tensor: Tensor) -> bool:
    """Return False for tensors whose writes cannot be detected."""
    is_plain = tensor.layout in (torch.strided, torch.sparse_coo) and not tensor.is_meta
    return is_plain and not nn.parameter.is_lazy(tensor)


class Snapshot:
    """The attributes, hooks and tensors of the modules in `roots`, and of their submodules.

    Attributes:
        modules: The modules, in depth-first order.
        tensors: Their tensors, and any other that `add_tensor` received.
        other_objects: Their attributes that are neither modules, tensors nor containers.
    """

    def __init__(self, roots: dict[str, nn.Module]) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.other_objects: list[object] = []
        self.attributes = ContainerGuard()
        self._visited_ids: set[int] = set()
        self._aliases: list[Tensor] = []
        self._owners: list[Tensor] = []
        self._versions: list[StorageVersion] = []
        self._uses_only_flags, self._has_sparse = True, False
        self._visit(roots)

    def _visit(self, value: object) -> None:
        if value is None or isinstance(value, (int, float, str, Unwatched)):
            return
        if isinstance(value, Tensor) and is_watchable(value):
            return self.add_tensor(value)
        if id(value) in self._visited_ids:
            return
        self._visited_ids.add(id(value))
        children: Iterable[object] = ()
        if isinstance(value, nn.Module):
            self.modules.append(value)
            self.attributes.watch(vars(value))
            children = (v for k, v in vars(value).items() if k not in _MODULE_BOOKKEEPING)
        elif isinstance(value, CONTAINER_TYPES):
            children = value.values() if isinstance(value, dict) else value
            if not isinstance(value, tuple | frozenset):
                self.attributes.watch(value)
        else:
            self.other_objects.append(value)
        for child in children:
            self._visit(child)

    def add_tensor(self, tensor: Tensor) -> None:
        """Add a tensor, which the next `watch_tensors` starts to watch."""
        if id(tensor) not in self._visited_ids:
            self._visited_ids.add(id(tensor))
            self.tensors.append(tensor)
            self._has_sparse |= tensor.is_sparse

    def watch_tensors(self, start_again: bool) -> None:
        """Record the versions of the tensors that are not yet watched, or of all of them."""
        pairs = [(part, tensor) for tensor in self.tensors for part in _get_dense_parts(tensor)]
        start = 0 if start_again else len(self._aliases)
        owners = [owner for _, owner in pairs]
        aliases = self._aliases[:start] + [
            register_alias(part.detach()) for part, _ in pairs[start:]
        ]
        del pairs  # the parts of a sparse tensor would count as foreign aliases
        versions = list(map(get_storage_version, aliases[start:], owners[start:]))
        self._aliases, self._owners, self._versions = (
            aliases,
            owners,
            self._versions[:start] + versions,
        )
        self._uses_only_flags = all(version.copy is None for version in self._versions)

    def has_same_tensors(self) -> bool:
        """Return True if no tensor has changed since `watch_tensors`."""
        if not self._has_same_storages():
            return False
        if self._uses_only_flags:
            # Read the flags first: a version is marked stale before its flag is set again.
            is_flagged = all(map(_torch.is_copy_on_write, self._aliases))
            return is_flagged and not any(map(_is_stale, self._versions))
        versions = map(get_storage_version, self._aliases, self._owners)
        is_same = all(map(operator.is_, versions, self._versions))
        self._uses_only_flags = all(version.copy is None for version in self._versions)
        return is_same

    def find_edited_storages(self) -> set[torch.UntypedStorage] | None:
        """Return the storages written since `watch_tensors`, or None if a tensor has been rebound."""
        if not self._has_same_storages():
            return None
        entries = zip(self._aliases, self._owners, self._versions, strict=True)
        return {
            x.untyped_storage() for x, owner, v in entries if get_storage_version(x, owner) is not v
        }

    def _has_same_storages(self) -> bool:
        parts = chain(*map(_get_dense_parts, self.tensors)) if self._has_sparse else self.tensors
        return all(map(Tensor.is_set_to, parts, self._aliases))


def _get_dense_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    if tensor.is_sparse:
        return _torch.get_sparse_indices(tensor), _torch.get_sparse_values(tensor)
    return (tensor,)
