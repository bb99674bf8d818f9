"""Kernels as generated C, called through XLA's foreign function interface."""
