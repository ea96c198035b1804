"""Tests of the kernel disk cache. Each runs subprocesses on a temporary copy of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import resdag
from resdag._kernels import tiles

# Importing the kernels without `resdag/__init__.py` saves each process the import of torch.
PREAMBLE = """
import sys, types, numpy as np
sys.modules["resdag"] = types.ModuleType("resdag")
sys.modules["resdag"].__path__ = ["resdag"]
"""
HENON_SCRIPT = f"""{PREAMBLE}
from resdag._kernels.systems import iterate_henon
series = np.zeros((30, 2), sys.argv[1])
iterate_henon(1.4, 0.3, 0.1, 0.1, series)
x, y = series[:-1].T
assert x.std() > 0.1 and np.allclose(series[1:].T, [1 - 1.4 * x**2 + y, 0.3 * x], atol=1e-5)
print(sum(iterate_henon.stats.cache_hits.values()))
"""
GRAM_SCRIPT = f"""{PREAMBLE}
from llvmlite import binding
features = binding.get_host_cpu_features()
features["avx512f"] = sys.argv[1] == "8"
binding.get_host_cpu_features = lambda: features
from resdag._kernels import tiles
assert tiles.LANES == int(sys.argv[1])
rows, gram = np.random.default_rng(0).normal(size=(16, 48)), np.zeros((48, 48))
panels = rows.reshape(16, -1, tiles.WIDTH).swapaxes(0, 1).copy()
tiles.update_gram(gram, panels, 0, len(panels))
assert np.allclose(np.triu(gram), np.triu(rows.T @ rows))
"""
LAYER_SCRIPT = """
import os, torch, resdag
assert resdag.__file__.startswith(os.getcwd())
x = resdag.reservoir_input(1)
model = resdag.ESNModel(x, resdag.ESNLayer(9, 1, spectral_radius=None, seed=0)(x))
result = model.warmup(torch.ones(1, 3, 1), return_outputs=True)
assert model.explain().startswith("fused")
with resdag.engine.torch_only():
    print(torch.allclose(result, model.warmup(torch.ones(1, 3, 1), return_outputs=True), atol=1e-5))
"""


@pytest.fixture(autouse=True)
def package_copy(tmp_path, monkeypatch):
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(resdag.__file__).parent, tmp_path / "resdag", ignore=ignore)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)


def run_script(script, *arguments):
    return subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).strip()


def test_editing_imported_module_invalidates_kernel():
    module_path = Path("resdag/_kernels/elementwise.py")
    source = module_path.read_text()
    module_path.write_text(source.replace("expm1 / (expm1 + 2)", "expm1 / (expm1 + 3)"))
    assert run_script(LAYER_SCRIPT) == "False"
    assert list(Path().rglob("time_loop.run.*.nbc"))
    module_path.write_text(source)
    assert run_script(LAYER_SCRIPT) == "True"


@pytest.mark.skipif(not tiles.IS_SUPPORTED, reason="the tile kernels need AVX2")
def test_changing_vector_width_invalidates_kernel(monkeypatch):
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")  # Numba's own key then ignores the host
    for lane_count in ("4", "8"):
        run_script(GRAM_SCRIPT, lane_count)
    assert len(list(Path().rglob("tiles.update_gram.*.nbc"))) == 2


def test_concurrent_processes_cache_different_signatures():
    dtypes = ["float32", "float64"]
    processes = [
        subprocess.Popen([sys.executable, "-c", HENON_SCRIPT, dtype]) for dtype in dtypes * 2
    ]
    assert [process.wait() for process in processes] == [0] * 4
    assert [run_script(HENON_SCRIPT, dtype) for dtype in dtypes] == ["1", "1"]


def test_corrupted_cache_file_is_rebuilt():
    assert run_script(HENON_SCRIPT, "float64") == "0"
    (path,) = Path().rglob("*.nbc")
    contents = path.read_bytes()
    for corrupted in (b"", contents[:-100], contents[:2000] + b"\xff" * 64 + contents[2064:]):
        path.write_bytes(corrupted)
        assert run_script(HENON_SCRIPT, "float64") == "0"
    assert run_script(HENON_SCRIPT, "float64") == "1"


def test_cache_write_error_is_ignored():
    run_script(HENON_SCRIPT, "float64")
    (path,) = Path().rglob("*.nbc")
    path.unlink()
    path.mkdir()
    assert run_script(HENON_SCRIPT, "float64") == "0"
    assert not list(Path().rglob("*.tmp"))


def test_read_only_install_uses_fused_executor(tmp_path, monkeypatch):
    # Permissions do not apply to root, but a file at each cache directory's path blocks any user.
    for directory, _, _ in list(os.walk(tmp_path)):
        Path(directory, "__pycache__").touch()
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "__pycache__"))
    assert run_script(LAYER_SCRIPT) == "True"
