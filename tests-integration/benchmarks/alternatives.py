"""Times each numerical routine that resdag implements itself against its library alternative."""

import tempfile
import time
from functools import partial, reduce
from unittest.mock import patch

import numpy as np
import torch
from scipy import sparse
from scipy.linalg import blas, lapack
from scipy.sparse.linalg import eigs
from torch import distributed

from resdag import ESNTrainer, datasets, models
from resdag._kernels import tiles
from resdag.layers.readouts import Statistics, updates
from resdag.layers.readouts.updates import create_block
from resdag.training.ranks import RankGroup
from resdag.weights import spectrum


def measure_seconds(call, repeat_count=5):
    time.sleep(0.3)  # the previous library's threads keep spinning briefly
    times = []
    for _ in range(repeat_count + 1):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return float(np.median(times[1:]))


def print_timings(label, **calls):
    times = {name: measure_seconds(call) for name, call in calls.items()}
    results = (f"{n} {1000 * t:.1f} ms ({t / times['resdag']:.1f}x)" for n, t in times.items())
    print(f"{label}: {', '.join(results)}")


def compare_updates(width):
    rows = torch.randn(1024, width, dtype=torch.float64)
    identity = torch.eye(width, dtype=torch.float64)
    gram, factor = (create_block(rows, rows[:, :0]).add_to_gram(None), identity.clone())
    fortran_rows, fortran_identity = np.asfortranarray(rows.numpy()), np.eye(width, order="F")
    print_timings(
        f"Gram update, 1,024 x {width}",
        resdag=lambda: create_block(rows, rows[:, :0]).add_to_gram(gram),
        torch=partial(identity.clone().addmm_, rows.T, rows),
        scipy=partial(
            blas.dsyrk, 1.0, rows.numpy().T, 1.0, fortran_identity.copy("F"), overwrite_c=1
        ),
    )
    print_timings(
        f"QR update, 1,024 x {width}",
        resdag=lambda: create_block(rows, rows[:, :0]).add_to_factor(factor),
        torch=lambda: torch.geqrf(torch.cat([identity, rows])),
        scipy=partial(lapack.dtpqrt, 0, 32, fortran_identity, fortran_rows, overwrite_a=1),
    )


def compare_fits(size):
    """Inside a fit, SciPy's thread pool competes with torch's, and its calls hold the GIL."""
    series = datasets.lorenz(10_101, seed=0, dtype=torch.float64) / 20
    trainer = ESNTrainer(models.classic_esn(size, 3, seed=0, dtype=torch.float64))
    fit = partial(trainer.fit, series[:, :100], series[:, 100:-1], series[:, 101:])

    def add_with_scipy(gram, rows):
        blas.dsyrk(1.0, rows.numpy().T, 1.0, gram.numpy().T, lower=1, overwrite_c=1)

    def fit_with_gram_update(add_to_gram):
        with (
            patch.object(tiles, "IS_SUPPORTED", False),
            patch.object(updates, "_add_to_gram", add_to_gram),
        ):
            fit()

    fit_with_torch, fit_with_scipy = (
        partial(fit_with_gram_update, f) for f in (updates._add_to_gram, add_with_scipy)
    )
    print_timings(f"Fit, {size} units", resdag=fit, torch=fit_with_torch, scipy=fit_with_scipy)


def compare_spectral_radius(size):
    rng = np.random.default_rng(0)
    matrix = sparse.random_array((size, size), density=10 / size, rng=rng, data_sampler=rng.normal)
    matrix = matrix.tocsr()

    def compute_with_resdag():
        spectrum._radius_cache.clear()
        return spectrum.compute_spectral_radius(matrix)

    def compute_with_arpack():
        return abs(eigs(matrix, 6, tol=1e-4, ncv=40, return_eigenvectors=False)).max()

    difference = abs(compute_with_arpack() / compute_with_resdag() - 1)
    label = f"Spectral radius, {size} units (relative difference {difference:.0e})"
    print_timings(label, resdag=compute_with_resdag, scipy=compute_with_arpack)


def merge_statistics(left, right):
    left.merge(right)
    return left


def time_reduction(rank, rank_count, store_path, method):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=rank_count)
    statistics = Statistics(1500, 1.0)
    statistics.add(torch.randn(200, 1500), torch.randn(200, 3))
    distributed.barrier()
    start = time.perf_counter()
    if method == "resdag":
        RankGroup(True, torch.device("cpu")).all_reduce(statistics, merge_statistics)
    else:
        distributed.gather_object(statistics, gathered := None if rank else [None] * rank_count)
        distributed.broadcast_object_list([None if rank else reduce(merge_statistics, gathered)])
    if rank == 0:
        print(f"Reduction, {rank_count} ranks, {method}: {time.perf_counter() - start:.2f} s")
    distributed.destroy_process_group()


def main():
    for width in (100, 500, 2000):
        compare_updates(width)
        compare_fits(width)
    for size in (500, 2000, 10_000):
        compare_spectral_radius(size)
    for rank_count in (2, 8):
        for method in ("resdag", "gather_object"):
            with tempfile.TemporaryDirectory() as directory:
                arguments = rank_count, f"{directory}/store", method
                torch.multiprocessing.spawn(time_reduction, arguments, rank_count)


if __name__ == "__main__":
    main()
