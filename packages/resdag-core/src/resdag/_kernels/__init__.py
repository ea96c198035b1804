"""Numba kernels that operate on NumPy arrays.

This package imports no other part of resdag, so its sources determine all cached machine code.
"""
