"""Modules that agree with a wrong conversion on ordinary crystals. Each must be right, or be refused."""

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from torch_geometric.utils import one_hot, scatter
from toys import CUTOFF, ELEMENTS, Equivariant, Pair, assert_matches, crystal, in_torch

import atomjit
from atomjit.kernels.table import Accuracy
from atomjit.potential import assemble
from atomjit.potential.potential import engine_of
from atomjit.support.errors import ConversionError


def convert(module, **options):
    return atomjit.convert(module, cutoff=CUTOFF, elements=ELEMENTS, **options)


def epsilon(dtype):
    return torch.finfo(dtype).eps


def dimer(distance):
    return Atoms("OSi", [[0, 0, 0], [distance, 0, 0]], cell=[20] * 3)


def test_a_share_of_the_heaviest_element_is_no_function_of_an_atoms_own():
    module = Pair(lambda self, data, x: x.sum(1) + data.z / data.z.max())
    potential, light = convert(module), Atoms("H2O", [[0, 0, 0], [1.5, 0, 0], [0.7, 0.6, 0]], cell=[20] * 3)
    expected = [in_torch(module, atoms)[0] for atoms in (light, crystal())]
    assert [result.energy for result in potential.predict([light, crystal()])] == pytest.approx(expected, rel=1e-5)


def test_a_softmax_steadied_by_a_global_maximum_never_meets_other_structures():
    def finish(self, data, x):
        scores, receivers = -12 * data.edge_vec.norm(dim=1), data.edge_index[1]
        weights = (scores - scores.max()).exp()
        totals = scatter(weights, receivers, dim_size=len(x)) + 1e-16
        return x.sum(1) + scatter(weights / totals[receivers], receivers, dim_size=len(x))

    module, structures = Pair(finish), [dimer(3.45), Atoms("H2", [[0, 0, 0], [0.6, 0, 0]], cell=[20] * 3)]
    potential = convert(module)
    assert not engine_of(potential).program.paddable
    assert potential.predict(structures)[0].energy == pytest.approx(in_torch(module, structures[0])[0], rel=1e-5)


def test_an_unpadded_model_loses_the_edges_that_leave_its_cutoff_as_the_cell_grows():
    module = Pair(lambda self, data, x: (x * x.mean(0)).sum(1) + data.edge_vec.norm(dim=1).sum())
    atoms = bulk("Si", "sc", a=3.4).repeat((2, 1, 1))
    atoms.calc = atomjit.JaxCalculator(convert(module))
    assert atoms.get_potential_energy() == pytest.approx(in_torch(module, atoms)[0], rel=1e-5)
    atoms.set_cell(atoms.cell * [[1.01], [1.05], [1.05]], scale_atoms=True)
    assert atoms.get_potential_energy() == pytest.approx(in_torch(module, atoms)[0], rel=1e-5)


@pytest.mark.parametrize("rare", [lambda n: n == 1, lambda n: n <= 3, lambda n: n % 2 == 0, lambda n: n % 3 == 0])
def test_a_branch_on_a_small_or_divisible_size_is_refused(rare):
    with pytest.raises(ConversionError, match="branch"):
        convert(Pair(lambda self, data, x: x.sum(1) + 1 if rare(len(x)) else x.sum(1)))


@pytest.mark.parametrize(
    "norm",
    [torch.nn.RMSNorm(4), lambda x: x / (x.square().mean(1, keepdim=True) + epsilon(x.dtype)).sqrt()],
    ids=["RMSNorm", "finfo"],
)
def test_an_epsilon_from_the_dtype_stays_that_of_the_module_as_given(norm):
    module = Pair(lambda self, data, x: self.norm(x).sum(1), norm=norm)
    forces = convert(module).predict([dimer(3.42)])[0].forces
    np.testing.assert_allclose(forces, in_torch(module, dimer(3.42))[1], rtol=1e-3)


def test_any_other_dependence_on_the_dtype_is_refused():
    module = Pair(lambda self, data, x: x.sum(1) * (2 if x.element_size() == 8 else 1))
    with pytest.raises(ConversionError, match="depends on the dtype"):
        convert(module)


def test_a_table_that_just_misses_the_check_is_tightened_and_keeps_the_kernels(monkeypatch, tmp_path):
    monkeypatch.setenv("ATOMJIT_CACHE", str(tmp_path))
    fusions = assemble._fusions
    coarse = assemble.Fusion(Accuracy(4, 1.0), rows=True)
    monkeypatch.setattr(assemble, "_fusions", lambda *options: [coarse, *fusions(*options)[1:]])
    monkeypatch.setattr("atomjit.kernels.table._COARSEST", 2)
    monkeypatch.setattr("atomjit.program.radial._MISFIT", 1.0)
    module = Equivariant()
    module.layers[0][1].layer1.weight.data *= 1.5  # a model of its own, which no other test has loaded
    potential = convert(module)
    assert "2 convolution(s): fused CPU kernel, radial table" in str(potential.report)
    assert "1 faster but less exact" in str(potential.report)
    assert_matches(potential, module, crystal())


@pytest.mark.parametrize("normalise", [True, False])
def test_tables_by_pair_and_unnormalised_harmonics_give_pytorchs_results(normalise):
    module = Equivariant(by_element=True, normalise=normalise)
    potential, atoms = convert(module), crystal(11).repeat((3, 3, 2))
    engine = engine_of(potential)
    assert_matches(potential, module, atoms)
    assert engine._general is None, "a large structure runs on the tables"
    assert_matches(potential, module, crystal(5))
    assert "weights computed for each edge" in engine._general.network.kernel_names[0]


def test_offsets_behind_a_scattered_one_hot_stay_in_float64():
    module = Pair(lambda self, data, x: x.sum(1) + one_hot(data.z, 15) @ (-200.1 * torch.arange(15.0)))
    assert engine_of(convert(module)).network.offsets[8] == pytest.approx(-1600.8)


def test_pooling_by_a_dense_mask_is_still_padded():
    def finish(self, data, x):
        return ((data.batch[None] == torch.arange(data.num_graphs)[:, None]) * x.sum(1)).sum(1)

    potential = convert(Pair(finish))
    assert engine_of(potential).program.paddable and "rests on these probes" in str(potential.report)


@pytest.mark.parametrize(
    ("embed", "tabulated"), [(lambda rho: -(rho + 1e-12).sqrt(), False), (lambda rho: 1 / (rho + 1), True)]
)
def test_a_density_is_tabulated_only_where_its_error_is_not_magnified(embed, tabulated):
    def forward(module, data):
        r = data.edge_vec.norm(dim=1)
        density = (2.3 - r).exp() * (torch.pi * r / CUTOFF / 2).cos() ** 2
        return module(data)[:, 0] + embed(scatter(density, data.edge_index[1], dim_size=len(data.z)))

    module = Equivariant()
    potential = convert(module, forward=forward)
    assert "2 convolution(s): fused CPU kernel, radial table" in str(potential.report)
    assert ("Sums of radial functions" in str(potential.report)) == tabulated
    expected = in_torch(lambda data: forward(module, data), dimer(0.99 * CUTOFF))[1]
    np.testing.assert_allclose(potential.predict([dimer(0.99 * CUTOFF)])[0].forces, expected, atol=5e-5)
