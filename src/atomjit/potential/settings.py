"""The options that say how a program is run."""

import re
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from atomjit.support.errors import ModelError

KERNELS = ("auto", "fused", "xla")


@dataclass(frozen=True)
class Settings:
    dtype: str
    kernel: str
    device: Any  # a jax.Device

    @classmethod
    def parse(cls, dtype: Any, kernel: str, device: Any) -> "Settings":
        if kernel not in KERNELS:
            raise ModelError(f"kernel must be one of {', '.join(map(repr, KERNELS))}, not {kernel!r}.")
        return cls(_dtype(dtype), kernel, _device(device))

    @property
    def device_name(self) -> str:
        """A name that `parse` reads back, in any process."""
        platform = "cuda" if self.device.platform == "gpu" else self.device.platform
        return f"{platform}:{jax.local_devices(backend=self.device.platform).index(self.device)}"


def _dtype(dtype: Any) -> str:
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in ("float32", "float64"):
        raise ModelError(f'dtype must be "float32" or "float64", not {dtype!r}.')
    return name


def _device(device: Any) -> Any:
    if device is None:
        device = jax.config.values["jax_default_device"] or jax.local_devices()[0]
    if isinstance(device, jax.Device):
        return device
    # A torch.device prints as its name.
    if not (match := re.fullmatch(r"([a-z]+)(?::(\d+))?", str(device))):
        raise ModelError(f'device must be "cpu", "cuda", "cuda:N", a torch device or a JAX device, not {device!r}.')
    try:
        return jax.local_devices(backend=match[1])[int(match[2] or 0)]
    except (RuntimeError, IndexError) as error:
        present = ", ".join(map(str, jax.local_devices()))
        raise ModelError(
            f'There is no device "{device}"; JAX sees {present}. Choose one of those, or for an NVIDIA GPU install '
            'its plug-in with: pip install "jax[cuda13]"'
        ) from error
