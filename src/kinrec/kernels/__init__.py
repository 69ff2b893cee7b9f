"""Numerical kernels, arrays in and out: Numba for the CPU, and in `*_torch` their counterparts for a GPU."""
