"""Nequix (Koker, Kotak and Smidt), implemented in PyTorch for its authors' checkpoints."""

from atomjit.models.nequix.checkpoint import build

__all__ = ["build"]
