"""Spatially extended systems."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from resdag._checks import validate_integer, validate_positive
from resdag.datasets._series import convert_series, plan_integration, prepare_series


def kuramoto_sivashinsky(
    n_timesteps: int,
    dt: float = 0.25,
    length: float = 22.0,
    n_points: int = 64,
    *,
    seed: int | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Integrate the Kuramoto-Sivashinsky equation `u_t = -u u_x - u_xx - u_xxxx`.

    The method is spectral in space, with fourth-order exponential time differencing (Cox and
    Matthews 2002).

    Args:
        n_timesteps: Number of samples, at least 1.
        dt: Time between samples.
        length: Length of the periodic domain.
        n_points: Number of equally spaced grid points.
        seed: Seed of the initial state. If None, it is drawn from torch's global generator.
        dtype: Floating-point dtype of the result. Defaults to torch's default dtype.

    Returns:
        A tensor of shape `(1, n_timesteps, n_points)`, without the initial transient.

    Raises:
        ValueError: If `n_timesteps < 1`, `n_points < max(4, length / 2)`, `dt` or `length` is not
            positive, or the system diverges.

    Example:
        >>> resdag.datasets.kuramoto_sivashinsky(100, seed=0).shape
        torch.Size([1, 100, 64])
    """
    n_points = validate_integer("n_points", n_points, 4)
    series, rng = prepare_series(n_timesteps, n_points, seed, 2048 * n_points)  # the contours
    h, substep_count, transient_count = plan_integration(len(series), dt, 0.25, 250)
    if n_points < validate_positive("length", length) / 2:  # the grid would lack dissipative modes
        raise ValueError(f"n_points must be at least half of length={length}, got {n_points}")
    k = 2 * np.pi * np.fft.rfftfreq(n_points, length / n_points)
    rate = h * (k**2 - k**4)
    full_step, half_step = np.exp(rate), np.exp(rate / 2)
    # Contour means avoid cancellation where `rate` is near zero (Kassam and Trefethen 2005).
    z = rate[:, None] + np.exp(1j * np.pi * (np.arange(32) + 0.5) / 32)
    stage_weight, weight_1, weight_23, weight_4 = (
        -0.5j * k * h * integrand.mean(1).real
        for integrand in (
            (np.exp(z / 2) - 1) / z,
            (np.exp(z) * (4 - 3 * z + z**2) - 4 - z) / z**3,
            2 * (np.exp(z) * (z - 2) + 2 + z) / z**3,
            (np.exp(z) * (4 - z) - 4 - 3 * z - z**2) / z**3,
        )
    )

    def square_field(modes: NDArray[np.complex128]) -> NDArray[np.complex128]:
        return np.fft.rfft(np.fft.irfft(modes, n_points) ** 2)

    modes = np.fft.rfft(rng.normal(0, 0.1, n_points)) * (k > 0)
    with np.errstate(all="ignore"):  # `convert_series` reports divergence
        for sample in range(-transient_count, n_timesteps):
            for _ in range(substep_count):
                n1 = square_field(modes)
                n2 = square_field(stage := half_step * modes + stage_weight * n1)
                n3 = square_field(half_step * modes + stage_weight * n2)
                n4 = square_field(half_step * stage + stage_weight * (2 * n3 - n1))
                modes = full_step * modes + weight_1 * n1 + weight_23 * (n2 + n3) + weight_4 * n4
            if sample >= 0:
                series[sample] = np.fft.irfft(modes, n_points)
    return convert_series(series, dtype)
