"""Exact, cheaper equivalents of slow layers in other people's models."""

import torch


def rewrite(module: torch.nn.Module) -> list[str]:
    return []
