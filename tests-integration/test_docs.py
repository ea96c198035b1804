"""Runs the Python blocks of each page, in order, as one script."""

import multiprocessing
import re
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CODE_BLOCK_PATTERN = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p
    for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in p.read_text("utf-8")
]


@pytest.fixture(scope="module")
def process_context():
    """Each page gets a new process, forked from one that has imported the slowest libraries."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch", "numba", "scipy.linalg", "pandas", "matplotlib.figure"]
    )
    return context


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run(page, process_context, tmp_path, monkeypatch):
    blocks = CODE_BLOCK_PATTERN.findall(page.read_text("utf-8"))
    assert blocks
    (tmp_path / "page.py").write_text("\n".join(blocks), "utf-8")
    monkeypatch.setenv("MPLBACKEND", "agg")
    command = f"import os, runpy; os.chdir({str(tmp_path)!r}); runpy.run_path('page.py', None, '__main__')"
    with ProcessPoolExecutor(1, process_context) as pool:
        pool.submit(exec, command, {}).result()


MULTIPROCESS_EXAMPLES = re.findall(
    r"^```py\n(.*?)^```", (ROOT / "docs/scale.md").read_text("utf-8"), re.M | re.S
)


@pytest.mark.parametrize("code", MULTIPROCESS_EXAMPLES, ids=["torchrun", "dask"])
def test_multiprocess_examples_run(code, tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(code, "utf-8")
    launcher = []
    if "init_process_group" in code:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address_options = f"--master-addr 127.0.0.1 --master-port {listener.getsockname()[1]}"
        launcher = f"-m torch.distributed.run --nproc-per-node 2 {address_options}".split()
        if sys.platform == "linux":
            monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    subprocess.run([sys.executable, *launcher, "program.py"], cwd=tmp_path, check=True, timeout=600)
    assert list(tmp_path.glob("lorenz.*"))
