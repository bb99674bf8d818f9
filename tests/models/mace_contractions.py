"""Prints how far each rewritten contraction is from MACE's own, in float64. Runs in the MACE environment."""

import json

import mace.modules
import torch

from atomjit.interop.rewrites import rewrite

CASES = [  # input, output, correlation, the precision that it was trained in
    ("3x0e+3x1o+3x2e", "3x0e+3x1o+3x2e", 3, torch.float64),
    ("3x0e+3x1o+3x2e", "3x0e+3x1o", 3, torch.float32),
    ("3x0e+3x1o", "3x0e", 4, torch.float64),
    ("3x0e+3x1o", "3x0e+3x1o", 1, torch.float64),
    ("3x0e+3x1o", "3x0e+3x2e", 2, torch.float64),  # no path of first order reaches 2e
]


def difference(inputs, outputs, correlation, dtype):
    torch.set_default_dtype(dtype)
    layer = mace.modules.SymmetricContraction(inputs, outputs, correlation, num_elements=2, shared_weights=True)
    rewritten = torch.nn.ModuleList([layer]).double()
    assert rewrite(rewritten)
    x, y = torch.randn(5, 3, layer.irreps_in.dim // 3).double(), torch.randn(5, 2).double()
    expected = layer(x, y)
    return float(((rewritten[0](x, y) - expected).abs().max() / expected.abs().max()).detach())


if __name__ == "__main__":
    torch.manual_seed(0)
    print(json.dumps([difference(*case) for case in CASES]))
