"""A disk cache for compiled kernels that never returns code built from other sources or constants.

Numba's cache validates an entry against the kernel's file only, and allocates data file names
through a shared index, so two processes can assign one file to two signatures. Here the file name
is derived from the signature and the host, and a checksum covers the sources and the payload.
"""

import hashlib
import os
import pickle
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import llvmlite
import numba
import numpy as np
from llvmlite import binding
from numba.core import caching, serialize
from numba.core.codegen import Codegen
from numba.core.typing import Signature

_DIGEST_SIZE = hashlib.sha256().digest_size
_CODE_GENERATION_SETTINGS = ("OPT", "BOUNDSCHECK", "LOOP_VECTORIZE", "SLP_VECTORIZE")


def _hash_sources() -> bytes:
    sources = [(path.name, path.read_bytes()) for path in Path(__file__).parent.glob("*.py")]
    versions = numba.__version__, llvmlite.__version__, np.__version__
    return hashlib.sha256(repr((sorted(sources), versions)).encode()).digest()


_SOURCE_HASH_AT_IMPORT = _hash_sources()


class _CacheFiles:
    """One self-validating file for each key, with the interface of Numba's `IndexDataCacheFile`."""

    def __init__(self, directory: str, stem: str) -> None:
        self._directory, self._stem = Path(directory), stem

    def _get_path(self, key: str) -> Path:
        return self._directory / f"{self._stem}.{hashlib.sha256(key.encode()).hexdigest()[:24]}.nbc"

    @staticmethod
    def _compute_checksum(key: str, payload: bytes) -> bytes:
        return hashlib.sha256(_SOURCE_HASH_AT_IMPORT + key.encode() + payload).digest()

    def load(self, key: str) -> object:
        try:
            contents = self._get_path(key).read_bytes()
        except OSError:
            return None
        checksum, payload = contents[:_DIGEST_SIZE], contents[_DIGEST_SIZE:]
        return pickle.loads(payload) if checksum == self._compute_checksum(key, payload) else None

    def save(self, key: str, data: object) -> None:
        if _hash_sources() != _SOURCE_HASH_AT_IMPORT:
            return  # the imported modules may come from two versions of the sources
        payload, path = serialize.dumps(data), self._get_path(key)
        temporary_path = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        try:
            temporary_path.write_bytes(self._compute_checksum(key, payload) + payload)
            os.replace(temporary_path, path)
        finally:
            temporary_path.unlink(missing_ok=True)


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """Raises `RuntimeError` if there are no source files to hash or no directory is writable."""

    def __init__(self, function: Callable[..., object]) -> None:
        if not all(Path(name).is_file() for name in (__file__, function.__code__.co_filename)):
            raise RuntimeError(f"The source of {function.__qualname__} is not a file")
        super().__init__(function)
        stem = f"{function.__module__.rpartition('.')[2]}.{function.__qualname__}"
        self._cache_file = _CacheFiles(self.cache_path, stem)

    def _index_key(self, signature: Signature, codegen: Codegen) -> str:
        # NUMBA_CPU_NAME replaces the features in Numba's key, but tiles.LANES depends on the host.
        host_features = binding.get_host_cpu_features().flatten()
        constants = {k: v for k, v in self._py_func.__globals__.items() if type(v) in (int, bool)}
        settings = [getattr(numba.config, name) for name in _CODE_GENERATION_SETTINGS]
        numba_key = super()._index_key(signature, codegen)
        return repr((numba_key, self._impl.filename_base, host_features, constants, settings))

    def save_overload(self, signature: Signature, data: object) -> None:
        # On a full or read-only disk, the next process recompiles.
        with suppress(OSError):
            super().save_overload(signature, data)
