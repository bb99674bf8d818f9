"""e3nn's channel-wise tensor products as one operator, which survives capture and is later fused into a convolution."""

from typing import Any

import numpy as np
import torch

from atomjit.interop.whole import ChannelProduct
from atomjit.kernels.spec import FlatPath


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
