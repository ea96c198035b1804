"""Large arrays: a check of the available memory, and fast allocation."""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

MAX_UNCHECKED_BYTES = 2**25  # reading the limits takes a small fraction of the time to fill this
_PROCESS_DIRECTORY = Path("/proc/self")
# By file system type: the limit, the usage, and the prefix of the entries in `memory.stat`.
_CGROUP_NAMES = {
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    "cgroup2": ("memory.max", "memory.current", ""),
}


class _MemoryLimit(NamedTuple):
    available_bytes: int
    total_bytes: int
    name: str


def require_memory(description: str, byte_count: float) -> None:
    """Raise `MemoryError` if `byte_count` more bytes would exceed a limit of this process."""
    # The symbolic sizes of `torch.export` are neither, and a comparison would constrain them.
    if not isinstance(byte_count, (int, float, np.number)) or byte_count <= MAX_UNCHECKED_BYTES:
        return
    system = psutil.virtual_memory()
    physical_limit = _MemoryLimit(system.available, system.total, "physical memory")
    limit = min([physical_limit, *_read_resource_limits(), *_read_cgroup_limits()])
    if byte_count > limit.available_bytes:
        raise MemoryError(
            f"{description} needs about {min(byte_count, 1e30) / 1e9:,.2f} GB, but "
            f"{max(limit.available_bytes, 0) / 1e9:,.2f} GB is available under the limit of "
            f"{limit.total_bytes / 1e9:,.2f} GB ({limit.name})"
        )


def _read_resource_limits() -> Iterator[_MemoryLimit]:
    if sys.platform == "linux":  # other systems do not enforce these limits
        import resource

        for name, usage_field in (("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")):
            if (limit := resource.getrlimit(getattr(resource, name))[0]) != resource.RLIM_INFINITY:
                usage = getattr(psutil.Process().memory_info(), usage_field)
                yield _MemoryLimit(limit - usage, limit, name)


def _read_cgroup_limits() -> list[_MemoryLimit]:
    limits = []
    with suppress(OSError, ValueError):
        membership = (_PROCESS_DIRECTORY / "cgroup").read_text()
        for file_system, directory in _find_cgroup_directories(_PROCESS_DIRECTORY, membership):
            limit_name, usage_name, prefix = _CGROUP_NAMES[file_system]
            with suppress(OSError, ValueError):  # the file is absent, or contains "max"
                if (limit := int((directory / limit_name).read_text())) < 2**62:
                    usage = int((directory / usage_name).read_text())
                    usage -= _read_page_cache_size(directory, prefix)
                    limits.append(_MemoryLimit(limit - usage, limit, f"cgroup {limit_name}"))
    return limits


def _read_page_cache_size(directory: Path, prefix: str) -> int:
    """Return the bytes that count as usage, but that the kernel reclaims on demand."""
    with suppress(OSError):
        entries = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
        return sum(int(entries.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
    return 0


@lru_cache(1)
def _find_cgroup_directories(process_directory: Path, membership: str) -> list[tuple[str, Path]]:
    """Return the file system type and directory of the process's memory cgroup and its ancestors."""
    groups, directories = {}, []
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (process_directory / "mountinfo").read_text().splitlines():
        _, _, _, root, mount_point, *_, file_system, _, options = line.split(" ")
        if file_system in groups and (file_system == "cgroup2" or "memory" in options.split(",")):
            group = groups[file_system]
            relative = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            for ancestor in (relative, *relative.parents):
                directories.append((file_system, Path(mount_point, ancestor)))
    return directories


def allocate_like(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return `like.new_empty(shape)` for float32 or float64, on huge pages if it is large.

    NumPy requests huge pages and torch does not. Page faults can cost more than the computation.
    """
    if (entry_count := math.prod(shape)) > 2**21 and like.is_cpu:
        require_memory(f"A tensor of shape {tuple(shape)}", entry_count * like.itemsize)
        return torch.from_numpy(np.empty(shape, f"f{like.itemsize}"))
    return like.new_empty(shape)
