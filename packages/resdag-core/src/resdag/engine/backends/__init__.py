"""The executors of a system: plain torch, Numba, Triton and CUDA graphs."""
