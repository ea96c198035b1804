"""Data in several parts, to which a fit applies functions in this process or on a Dask cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any


class Partitions[T](ABC):
    """Parts of the data, which stay where they were computed."""

    @abstractmethod
    def transform[U](self, function: Callable[[T], U]) -> "Partitions[U]":
        """Apply `function` to each part, and keep the results beside the parts."""

    @abstractmethod
    def collect[U](self, function: Callable[[T], U]) -> list[U]:
        """Apply `function` to each part, and return the results to this process."""

    @abstractmethod
    def attach[U](self, values: Sequence[U]) -> "Partitions[tuple[T, U]]":
        """Pair each part with one of `values`."""


class LocalPartitions[T](Partitions[T]):
    """Parts in the memory of this process."""

    def __init__(self, parts: Sequence[T]) -> None:
        self._parts = parts

    def transform[U](self, function: Callable[[T], U]) -> Partitions[U]:
        return LocalPartitions(self.collect(function))

    def collect[U](self, function: Callable[[T], U]) -> list[U]:
        return [function(part) for part in self._parts]

    def attach[U](self, values: Sequence[U]) -> Partitions[tuple[T, U]]:
        return LocalPartitions(list(zip(self._parts, values, strict=True)))


def _create_pair[T, U](part: T, value: U) -> tuple[T, U]:
    return part, value


class DaskPartitions[T](Partitions[T]):
    """Parts that are `dask.delayed` objects, on the current Dask scheduler."""

    def __init__(self, parts: Sequence[object]) -> None:
        self._parts = parts

    def _create_tasks(self, function: Callable[[T], object]) -> list[Any]:
        from dask import delayed

        return [delayed(function, pure=False)(part) for part in self._parts]

    def transform[U](self, function: Callable[[T], U]) -> Partitions[U]:
        from dask import persist

        return DaskPartitions(persist(*self._create_tasks(function)))

    def collect[U](self, function: Callable[[T], U]) -> list[U]:
        from dask import compute

        return list(compute(*self._create_tasks(function)))

    def attach[U](self, values: Sequence[U]) -> Partitions[tuple[T, U]]:
        from dask import delayed

        pairs = zip(self._parts, values, strict=True)
        return DaskPartitions([delayed(_create_pair)(*pair) for pair in pairs])
