"""The fused convolution for NVIDIA GPUs."""

from atomjit.kernels.gpu.convolution import COMPILER_OPTIONS, bind
from atomjit.kernels.gpu.layout import pack
from atomjit.kernels.gpu.sums import sum_segments

__all__ = ["COMPILER_OPTIONS", "bind", "pack", "sum_segments"]
