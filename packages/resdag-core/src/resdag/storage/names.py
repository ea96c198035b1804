"""The names under which a file refers to classes and functions.

A safe name refers to one of a fixed set of objects, whichever module defines it. Any other name
starts with `import:`, and is resolved only for a trusted file.
"""

import pkgutil
from typing import Any, Protocol


class SafeNames(Protocol):
    """The classes and functions that a file may name without being trusted."""

    def find_name(self, value: object) -> str | None: ...

    def resolve_name(self, name: str) -> object: ...


class UntrustedError(ValueError):
    def __init__(self, description: str) -> None:
        super().__init__(
            f"The file requires {description}, which can run arbitrary code. If you trust the "
            "file's source, use ESNModel.load_full(path, trusted=True)."
        )


def find_import_name(value: object) -> str | None:
    """Return the name by which another process can import this class or function, or None."""
    for path in (getattr(value, "__qualname__", None), getattr(value, "__name__", None)):
        name = f"{getattr(value, '__module__', None)}:{path}"
        try:
            if pkgutil.resolve_name(name) is value:
                return f"import:{name}"
        except (ValueError, ImportError, AttributeError):
            continue
    return None


def resolve_name(name: str, safe_names: SafeNames, trusted: bool) -> Any:
    prefix, _, path = name.partition(":")
    if prefix != "import":
        return safe_names.resolve_name(name)
    if not trusted:
        raise UntrustedError(repr(path))
    return pkgutil.resolve_name(path)
