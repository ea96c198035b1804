"""Copies the wheels' sources into build/merged, for the tools that do not support a split package.

Run it before import-linter. MkDocs calls it as a hook.
"""

import shutil
from pathlib import Path


def on_startup(**_):
    root = Path(__file__).resolve().parents[1]
    shutil.rmtree(output_directory := root / "build" / "merged", ignore_errors=True)
    ignore = shutil.ignore_patterns("__pycache__", "*.pyi")
    for source_directory in root.glob("packages/*/src"):
        shutil.copytree(source_directory, output_directory, ignore=ignore, dirs_exist_ok=True)
    shutil.copy(root / "pyproject.toml", output_directory)


if __name__ == "__main__":
    on_startup()
