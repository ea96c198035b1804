"""Settings that keep parallel test processes from wasting time."""

import gc
import os

# Idle OpenMP threads of one test process would spin on the core of another.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_collection_finish():
    gc.freeze()  # each full collection would otherwise scan every imported library
