"""Builds a wheel and a source distribution of every package into dist/."""

import subprocess
import sys
from pathlib import Path

root = Path(__file__).resolve().parents[1]
for package_directory in sorted((root / "packages").iterdir()):
    command = [sys.executable, "-m", "hatchling", "build", "--directory", root / "dist"]
    subprocess.run(command, cwd=package_directory, check=True)
