"""TensorNet and M3GNet, from the `matgl` package."""

from atomjit.models.matgl.checkpoint import build

__all__ = ["build"]
