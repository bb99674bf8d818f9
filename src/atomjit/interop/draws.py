"""Random draws, made to repeat."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from atomjit.interop.faults import Place, current_place

aten = torch.ops.aten
_UNIFORM = {aten.rand, aten.rand_like}
_NORMAL = {aten.randn, aten.randn_like}


class Draws(TorchDispatchMode):
    """Answers each draw with numbers that are the same for every row; or, given a seed, from a generator of its own."""

    def __init__(self, seed: int | None = None) -> None:
        super().__init__()
        self.generator = None if seed is None else torch.Generator().manual_seed(seed)
        self.places: list[Place] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kind = getattr(func, "overloadpacket", None)
        if kind not in _UNIFORM | _NORMAL or func._schema.is_mutable:
            return func(*args, **(kwargs or {}))
        self.places.append(current_place())
        like = isinstance(args[0], torch.Tensor)
        shape = tuple(args[0].shape if like else args[0])
        if self.generator:
            uniform = torch.rand(shape, generator=self.generator, dtype=torch.float64)
        else:
            # A vector's components differ, and so do two draws, or a frame made of them could be singular.
            is_vector = len(shape) > 1 or (shape == (3,) and not like)
            steps = torch.arange(shape[-1], dtype=torch.float64) if is_vector else torch.zeros((), dtype=torch.float64)
            uniform = ((steps + 0.73 * len(self.places) + 1).square() * 0.6180339887 % 1).expand(shape).clone()
        return uniform if kind in _UNIFORM else (uniform / (1 - uniform)).log() / 1.7  # nearly a normal's quantile
