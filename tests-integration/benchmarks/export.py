"""Times the exported C step beside `live().step`, and measures its size on a Cortex-M4."""

import ctypes
import shutil
import subprocess
import tempfile
import timeit
from pathlib import Path

import numpy as np
import torch

import resdag as rd

STEP_COUNT = 20_000
TIMING_LOOP = """
#include "model.c"
void run_steps(long count) {{
    static {0} state[RESDAG_STATE_SIZE], inputs[RESDAG_INPUT_SIZE], outputs[RESDAG_OUTPUT_SIZE];
    void (*volatile step)({0} *, const {0} *, {0} *) = resdag_step;
    for (long i = 0; i < count; i++) {{ inputs[0] = i % 7; step(state, inputs, outputs); }}
}}
"""
FIRMWARE = """
#include "model.c"
float state[RESDAG_STATE_SIZE], frame[RESDAG_OUTPUT_SIZE];
int main(void) { resdag_reset(state); for (;;) resdag_step(state, frame, frame); }
"""
CORTEX_M4_OPTIONS = "-mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16 --specs=nosys.specs"


def build_model(size, dtype, topology=None):
    series = rd.datasets.lorenz(1000, seed=0, dtype=dtype) / 20
    model = rd.models.classic_esn(size, 3, leak_rate=0.6, topology=topology, seed=0, dtype=dtype)
    rd.ESNTrainer(model).fit(series[:, :100], series[:, 100:-1], series[:, 101:])
    return model


def time_c_step(model, directory, options):
    rd.export.export_c(model, directory / "model.c")
    is_double = model.create_zero_inputs()[0].dtype == torch.float64
    (source := directory / "loop.c").write_text(
        TIMING_LOOP.format("double" if is_double else "float")
    )
    library = tempfile.mktemp(".so", dir=directory)
    command = ["cc", "-std=c99", *options.split(), "-shared", "-fPIC", source, "-lm", "-o", library]
    subprocess.run(command, check=True)
    run_steps = ctypes.CDLL(library).run_steps
    return min(timeit.repeat(lambda: run_steps(ctypes.c_long(STEP_COUNT)), number=1)) / STEP_COUNT


def main(directory):
    for size, dtype, topology in [
        (100, torch.float32, None),
        (100, torch.float64, None),
        (100, torch.float32, ("erdos_renyi", {"p": 0.1})),
        (500, torch.float32, None),
        (500, torch.float64, None),
    ]:
        live, sample = (model := build_model(size, dtype, topology)).live(), np.ones(3)
        times = timeit.repeat("live.step(sample)", number=2000, globals=locals())
        live_time = min(times) / 2000
        print(f"{size} units, {dtype}, {topology}: live().step {live_time * 1e6:.2f} µs")
        for options in ("-O2", "-O3 -march=native"):
            seconds = time_c_step(model, directory, options)
            print(f"  {options}: {seconds * 1e6:.2f} µs, {live_time / seconds:.1f} times as fast")
    if shutil.which("arm-none-eabi-gcc"):
        rd.export.export_c(build_model(100, torch.float32), directory / "model.c")
        (directory / "firmware.c").write_text(FIRMWARE)
        command = f"arm-none-eabi-gcc -std=c99 -Os {CORTEX_M4_OPTIONS} firmware.c -lm -o firmware"
        subprocess.run(command.split(), cwd=directory, check=True)
        subprocess.run(["arm-none-eabi-size", "firmware"], cwd=directory, check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
