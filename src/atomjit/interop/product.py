"""The channel-wise tensor product as one operator, which survives capture and is later fused into a convolution."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from atomjit.kernels.spec import FlatPath


class ChannelProduct(torch.nn.Module):
    """product(x, y, w) on [edges, width] tensors: x and the result in e3nn's flat layout, w by path and channel."""

    def __init__(self, paths: Sequence[FlatPath], width: int | None = None) -> None:
        super().__init__()
        self.paths = tuple(paths)
        self.width = width or max(path.out_offset + path.channels * path.coefficients.shape[2] for path in paths)

    def forward(self, x: torch.Tensor, y: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        # Capture is a torch function mode, and takes the call from here.
        if torch.overrides.has_torch_function((x, y, w)):
            return torch.overrides.handle_torch_function(ChannelProduct.forward, (x, y, w), self, x, y, w)
        blocks: dict[int, torch.Tensor] = {}
        for path in self.paths:
            rows_x, rows_y, _ = path.coefficients.shape
            features = x[:, path.x_offset : path.x_offset + path.channels * rows_x].unflatten(1, (-1, rows_x))
            coefficients = torch.as_tensor(path.coefficients, dtype=x.dtype, device=x.device)
            coupling = torch.einsum("ej,ijk->eik", y[:, path.y_offset : path.y_offset + rows_y], coefficients)
            block = (features * w[:, path.w_offset : path.w_offset + path.channels, None]) @ coupling
            blocks[path.out_offset] = blocks.get(path.out_offset, 0) + block.flatten(1)
        parts, end = [], 0
        for offset, block in sorted(blocks.items()):
            parts += [x.new_zeros(len(x), offset - end), block]
            end = offset + block.shape[1]
        return torch.cat([*parts, x.new_zeros(len(x), self.width - end)], dim=1)


def replace_products(module: torch.nn.Module) -> None:
    """Swap each of e3nn's channel-wise tensor products with per-edge weights for a `ChannelProduct`."""
    for parent in list(module.modules()):
        if isinstance(parent, torch.jit.ScriptModule):
            continue
        for name, child in list(parent.named_children()):
            if _is_channel_wise(child):
                setattr(parent, name, _E3nnProduct(child))


def _is_channel_wise(product: Any) -> bool:
    kind = type(product)
    if not (kind.__module__.startswith("e3nn.") and kind.__name__ == "TensorProduct"):
        return False
    return (
        not product.shared_weights
        and bool(product.instructions)
        and all(step.connection_mode == "uvu" and step.has_weight for step in product.instructions)
        and all(step.path_shape[1] == 1 and step.path_shape[0] > 0 for step in product.instructions)
    )


class _E3nnProduct(torch.nn.Module):
    """Stands in for an e3nn TensorProduct, whose attributes the surrounding model may still read."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.product = ChannelProduct(_read_paths(original), original.irreps_out.dim)
        for name in ("irreps_in1", "irreps_in2", "irreps_out", "instructions", "weight_numel"):
            setattr(self, name, getattr(original, name))

    def forward(self, x: torch.Tensor, y: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        leading = torch.broadcast_shapes(x.shape[:-1], y.shape[:-1], weight.shape[:-1])
        flat = (part.expand(*leading, -1).reshape(-1, part.shape[-1]) for part in (x, y, weight))
        return self.product(*flat).reshape(*leading, -1)


def _read_paths(product: Any) -> list[FlatPath]:
    """Measure each path's coefficients with unit inputs, since e3nn's convention depends on its version."""
    irreps = (product.irreps_in1, product.irreps_in2, product.irreps_out)
    paths, column = [], 0
    for step in product.instructions:
        indices = (step.i_in1, step.i_in2, step.i_out)
        x_at, y_at, out_at = (side.slices()[k].start for side, k in zip(irreps, indices, strict=True))
        rows_x, rows_y, rows_out = (side[k].ir.dim for side, k in zip(irreps, indices, strict=True))
        pairs = np.arange(rows_x * rows_y)
        x, y, w = (np.zeros((len(pairs), width)) for width in (irreps[0].dim, irreps[1].dim, product.weight_numel))
        x[pairs, x_at + pairs // rows_y] = y[pairs, y_at + pairs % rows_y] = w[:, column] = 1
        with torch.no_grad():
            response = product(*map(torch.from_numpy, (x, y, w))).numpy()[:, out_at : out_at + rows_out]
        paths.append(FlatPath(step.path_shape[0], x_at, y_at, column, out_at, response.reshape(rows_x, rows_y, -1)))
        column += step.path_shape[0]
    return paths
