"""The fused convolution for NVIDIA GPUs."""

from atomjit.kernels.gpu.convolution import bind
from atomjit.kernels.gpu.layout import pack
from atomjit.kernels.gpu.sums import sum_segments

__all__ = ["bind", "pack", "sum_segments"]
