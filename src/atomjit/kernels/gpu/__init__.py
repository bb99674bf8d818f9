"""The fused convolution for NVIDIA GPUs."""

from atomjit.kernels.gpu.convolution import bind
from atomjit.kernels.gpu.layout import pack

__all__ = ["bind", "pack"]
