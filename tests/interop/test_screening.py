"""Modules that draw random numbers, or return forces of their own."""

from types import SimpleNamespace

import pytest
import torch
from toys import CUTOFF, ELEMENTS, Pair, assert_matches, crystal

import atomjit
from atomjit.interop.convert import capture
from atomjit.program.domains import Reads
from atomjit.support.errors import ConversionError


def rolled(self, data, x):
    """Turns each edge by a random angle, and takes a random frame about it. Only `self.leak` lets those show."""
    vectors = data.edge_vec
    angle = torch.rand_like(vectors[:, 0]) * 2 * torch.pi
    turned = torch.stack([angle.cos(), angle.sin()], 1) * vectors[:, :2].norm(dim=1, keepdim=True)
    across = torch.nn.functional.normalize(torch.linalg.cross(vectors, torch.randn(len(vectors), 3)))
    pairs = turned.square().sum(1) + vectors[:, 2] ** 2 + torch.linalg.cross(across, vectors).norm(dim=1)
    return x.sum(1).index_add(0, data.edge_index[1], pairs / 50 + self.leak * turned[:, 0])


def test_a_draw_that_does_not_matter_is_fixed_and_torchs_random_state_is_kept():
    module, state = Pair(rolled, leak=0), torch.get_rng_state()
    program = capture(module, cutoff=CUTOFF, elements=ELEMENTS)
    assert torch.equal(state, torch.get_rng_state())
    assert program.paddable and Reads.UNKNOWN not in program.output.domain.reads
    assert "random draw was fixed" in program.notes[0]


@pytest.mark.slow
def test_a_fixed_draw_gives_the_modules_results():
    module = Pair(rolled, leak=0)
    assert_matches(atomjit.convert(module, cutoff=CUTOFF, elements=ELEMENTS), module, crystal())


def test_a_draw_that_matters_is_refused():
    with pytest.raises(ConversionError, match=r"depends on the random numbers(.|\n)*torch.rand_like"):
        capture(Pair(rolled, leak=1e-3), cutoff=CUTOFF, elements=ELEMENTS)


def with_gradient(self, data, x):
    pulls = torch.autograd.grad(x.sum(), data.edge_vec, create_graph=True)[0]
    forces = torch.zeros(len(x), 3).index_add(0, data.edge_index[1], pulls).index_add(0, data.edge_index[0], -pulls)
    return {"energy": x.sum(1), "forces": forces}


def test_forces_that_are_the_gradient_are_accepted_in_any_unit():
    capture(Pair(with_gradient), cutoff=CUTOFF, elements=ELEMENTS, forward=lambda m, data: 27.2 * m(data)["energy"])


@pytest.mark.parametrize(
    ("finish", "forward"),
    [
        (lambda self, data, x: {"energy": x.sum(1), "forces": x[:, :3]}, None),
        (lambda self, data, x: {"energy": x.sum(1), "forces": x[:, :3]}, lambda m, data: m(data)["energy"]),
        (lambda self, data, x: (x.sum(1), x[:, :3], torch.eye(3)), None),
        (lambda self, data, x: {"e": x.sum(1), "forces": {"head": x[:, :3]}}, lambda m, data: m(data)["e"]),
        (lambda self, data, x: SimpleNamespace(e=x.sum(1), forces=x[:, :3]), lambda m, data: m(data).e),
    ],
)
def test_forces_that_are_predicted_directly_are_refused(finish, forward):
    with pytest.raises(ConversionError, match="predicts forces directly"):
        atomjit.convert(Pair(finish), cutoff=CUTOFF, elements=ELEMENTS, forward=forward)


def test_unnamed_vectors_that_an_adapter_leaves_out_only_warn():
    module = Pair(lambda self, data, x: (x.sum(1), x[:, :3]))
    with pytest.warns(UserWarning, match="If it predicts forces directly"):
        program = capture(module, cutoff=CUTOFF, elements=ELEMENTS, forward=lambda m, data: m(data)[0])
    assert "a vector for each atom" in program.notes[-1]
