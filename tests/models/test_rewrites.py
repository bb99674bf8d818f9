import copy

import pytest
import torch
from e3nn import o3

from atomjit.interop.rewrites import rewrite


@pytest.mark.parametrize(
    "irreps",
    [
        ("4x0e + 3x1o + 2x2e", "5x0e", "6x0e + 2x1o + 3x2e"),
        ("4x0e", "3x0e", "2x1o + 4x0e + 2x2e"),  # outputs that no path reaches
        ("2x0e + 3x0e + 2x1o + 2x0o", "2x0e + 3x0o", "4x0e + 3x1e + 1x1o"),  # several paths to one output
    ],
)
def test_a_product_with_scalars_keeps_its_values_and_gradients(irreps):
    torch.manual_seed(0)
    original = torch.nn.ModuleList([o3.FullyConnectedTensorProduct(*irreps)]).double()
    rewritten = copy.deepcopy(original)
    (line,) = rewrite(rewritten)
    assert line.startswith("1 × e3nn FullyConnectedTensorProduct")
    assert dict(rewritten.named_parameters()).keys() == dict(original.named_parameters()).keys()
    x, y = (torch.randn(2, 7, o3.Irreps(side).dim, dtype=torch.float64, requires_grad=True) for side in irreps[:2])

    def value_and_gradients(layer):
        value = layer(x, y)
        return value, torch.autograd.grad(value.sin().sum(), [x, y, layer.weight])

    torch.testing.assert_close(value_and_gradients(rewritten[0]), value_and_gradients(original[0]), rtol=0, atol=1e-12)


def test_other_products_are_left_alone():
    class Contraction(torch.nn.Module):
        """Shares only its name with MACE's."""

    layers = [
        o3.FullyConnectedTensorProduct("2x1o", "1x0e + 1x1o", "2x0e + 2x1o"),
        o3.FullyConnectedTensorProduct("2x0e", "2x0e", "2x0e", shared_weights=False),
        Contraction(),
    ]
    module = torch.nn.ModuleList(layers)
    assert rewrite(module) == []
    assert list(module) == layers
