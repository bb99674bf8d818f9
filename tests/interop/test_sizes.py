"""Sizes that a module takes from `ptr` or `batch`."""

import pytest
import torch
from toys import CUTOFF, ELEMENTS, Pair, crystal, in_torch

import atomjit
from atomjit.interop.convert import capture
from atomjit.program.domains import Reads
from atomjit.support.errors import ConversionError


def by_counts(self, data, x):
    counts = data.ptr.diff()
    owners = torch.arange(len(counts)).repeat_interleave(counts)
    means = x.new_zeros(len(counts), 4).index_add(0, owners, x) / counts[:, None]
    x = (x - means.repeat_interleave(torch.bincount(data.batch), dim=0, output_size=int(counts.sum()))).tanh()
    edges = torch.bincount(data.batch[data.edge_index[0]], minlength=len(counts))
    r = data.edge_vec.norm(dim=1)
    pairs = x.new_zeros(len(counts)).index_add(
        0, torch.repeat_interleave(edges), r * means[:, 0].repeat_interleave(edges)
    )
    return x.new_zeros(len(counts)).index_add(0, owners, x.sum(1)) + pairs / (data.ptr[1:] - data.ptr[:-1])


def test_counts_by_structure_convert_and_padding_is_proved():
    program = capture(Pair(by_counts), cutoff=CUTOFF, elements=ELEMENTS)
    assert program.paddable and Reads.UNKNOWN not in program.output.domain.reads


@pytest.mark.slow
def test_counts_by_structure_hold_in_a_batch():
    module, structures = Pair(by_counts), [crystal(9), crystal(2), crystal(6, seed=1)]
    results = atomjit.convert(module, cutoff=CUTOFF, elements=ELEMENTS).predict(structures)
    for atoms, result in zip(structures, results, strict=True):
        energy, forces = in_torch(module, atoms)
        assert result.energy == pytest.approx(energy, rel=1e-4)
        assert result.forces == pytest.approx(forces, abs=1e-4 * abs(forces).max())


def test_repeating_by_other_counts_is_refused():
    def finish(self, data, x):
        sent = torch.bincount(data.edge_index[0], minlength=len(x))  # edges do not come in their senders' order
        return x.sum(1).index_add(0, data.edge_index[1], x[:, 0].repeat_interleave(sent))

    with pytest.raises(ConversionError, match="repeat_interleave"):
        capture(Pair(finish), cutoff=CUTOFF, elements=ELEMENTS)
