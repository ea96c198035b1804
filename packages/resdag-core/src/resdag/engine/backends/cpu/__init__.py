"""The fused CPU executor: one Numba kernel runs the time loop and interprets any lowered step."""
