"""One safetensors file: tensors, a JSON document, a format version and a checksum."""

import json
import os
import shutil
import uuid
import zlib
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from resdag._memory import require_memory
from resdag.storage.limits import JSON_BYTES_PER_CHARACTER, NESTING_MESSAGE

FORMAT_VERSION = 3

type FilePath = str | PathLike[str]
type Json = bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None


def _compute_checksum(text: str, tensors: dict[str, Tensor]) -> str:
    checksum = zlib.crc32(text.encode())
    for key, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{key} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
    return str(checksum)


def write_container(
    path: FilePath, document: Mapping[str, Json], tensors: dict[str, Tensor]
) -> None:
    text = json.dumps(document)
    header = {
        "resdag": str(FORMAT_VERSION),
        "document": text,
        "crc32": _compute_checksum(text, tensors),
    }
    replace_file(path, safetensors.torch.save(tensors, header))


def replace_file(path: FilePath, content: bytes) -> None:
    """Replace the file atomically, so that a failure at any point leaves the old file intact."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if target.is_file():
                shutil.copymode(target, temporary_path)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, target)
    finally:
        temporary_path.unlink(missing_ok=True)


def is_pickle(path: FilePath) -> bool:
    """Return True if the file has the signature of `torch.save` or `pickle`, not of safetensors."""
    with open(path, "rb") as file:
        magic_bytes = file.read(10)
    return magic_bytes.startswith((b"PK\x03\x04", b"\x80")) and magic_bytes[8:] != b'{"'


def read_container(path: FilePath) -> tuple[dict[str, Json], dict[str, Tensor]]:
    """Return the document and the tensors. These are views of the file: copy them to keep them."""
    try:
        require_memory("the file", os.path.getsize(path))
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata()
            require_memory("its document", JSON_BYTES_PER_CHARACTER * len(header["document"]))
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        version = int(header["resdag"])
        if version <= FORMAT_VERSION:
            if version < 1 or header["crc32"] != _compute_checksum(header["document"], tensors):
                raise ValueError("its checksum does not match")
            return dict(json.loads(header["document"])), tensors
    except RecursionError:
        raise ValueError(f"Cannot load {path}: {NESTING_MESSAGE}") from None
    except MemoryError as error:
        raise ValueError(f"Cannot load {path}: {error}") from error
    except Exception as error:
        raise ValueError(f"{path} is damaged, or is not a resdag model file: {error}") from error
    raise ValueError(
        f"{path} has format version {version}, but this release reads up to {FORMAT_VERSION}. "
        "Upgrade resdag."
    )
