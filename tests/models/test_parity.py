"""The named models against their authors' code, and against float64 results from it."""

import ase.io
import numpy as np
import pytest
import torch
from ase.data import chemical_symbols
from ase.neighborlist import neighbor_list
from torch_geometric.data import Data

from atomjit import load
from atomjit.models import nequix as our_nequix
from atomjit.models.catalogue import CATALOGUE

pytestmark = pytest.mark.filterwarnings("ignore:No tensor product accelerator")


@pytest.fixture(scope="module")
def reference(shared):
    return ase.io.read(shared / "reference" / "nequix-mp-1.extxyz", ":")


@pytest.fixture(scope="module")
def high_pressure(shared):
    return ase.io.read(shared / "data" / "dft" / "high-tp.extxyz.gz", ":")


def assert_float32_parity(result, energy, forces, stress):
    assert result.energy == pytest.approx(energy, abs=2e-5 * len(forces) * max(1, float(np.abs(forces).max()) / 10))
    np.testing.assert_allclose(result.forces, forces, rtol=0, atol=2e-4 * max(1, np.abs(forces).max() / 10))
    if stress is None:
        assert result.stress is None
    else:
        np.testing.assert_allclose(result.stress, stress, rtol=0, atol=2e-5 * max(1, np.abs(stress).max()))


def assert_matches_calculator(potential, calculator, frames):
    for result, frame in zip(potential.predict(frames), frames, strict=True):
        atoms = frame.copy()
        atoms.calc = calculator
        assert_float32_parity(result, atoms.get_potential_energy(), atoms.get_forces(), atoms.get_stress())


def assert_matches_catalogue(potential):
    assert potential.cutoff == CATALOGUE[potential.name].cutoff
    assert list(potential.elements) == chemical_symbols[1:84] + chemical_symbols[89:95]


def eager(built, atoms):
    """The energy and forces of a module in plain PyTorch."""
    receivers, senders, shifts = map(torch.tensor, neighbor_list("ijS", atoms, built.cutoff))
    positions = torch.tensor(atoms.positions, requires_grad=True)
    vectors = positions[senders] - positions[receivers] + shifts.double() @ torch.tensor(atoms.cell.array)
    data = Data(z=torch.tensor(atoms.numbers), edge_index=torch.stack([senders, receivers]), edge_vec=vectors)
    energy = built.module(data).sum()
    return energy.item(), -torch.autograd.grad(energy, positions)[0].numpy()


def test_nequix_in_float32_matches_the_reference(nequix, reference):
    assert_matches_catalogue(nequix)
    for result, atoms in zip(nequix.predict(reference), reference, strict=True):
        assert_float32_parity(
            result, atoms.info["ref_energy"], atoms.arrays["ref_forces"], atoms.info.get("ref_stress")
        )


def test_nequix_in_float64_matches_every_digit_of_the_reference(reference):
    for result, atoms in zip(load("nequix-mp-1", dtype="float64").predict(reference), reference, strict=True):
        assert result.energy == pytest.approx(atoms.info["ref_energy"], abs=1e-9 * len(atoms))
        np.testing.assert_allclose(result.forces, atoms.arrays["ref_forces"], rtol=0, atol=2e-8)  # 8 decimals
        if "ref_stress" in atoms.info:
            np.testing.assert_allclose(result.stress, atoms.info["ref_stress"], rtol=0, atol=1e-9)


def test_both_nequix_formats_give_the_same_module(shared):
    nqx, pt = (our_nequix.build(shared / "models" / f"nequix-mp-1.{suffix}") for suffix in ("nqx", "pt"))
    assert nqx.module.architecture == pt.module.architecture
    # The two files round the isolated-atom energies differently, by one float32 step.
    torch.testing.assert_close(pt.module.state_dict(), nqx.module.state_dict(), rtol=2e-7, atol=0)


@pytest.mark.slow
def test_nequix_oam_matches_its_authors_calculator(shared, high_pressure):
    from nequix.calculator import NequixCalculator

    potential = load("nequix-oam-1")
    assert_matches_catalogue(potential)
    calculator = NequixCalculator(model_path=shared / "models" / "nequix-oam-1.nqx", use_kernel=False)
    assert_matches_calculator(potential, calculator, high_pressure[::60])  # the peer compiles for each


@pytest.mark.slow
def test_a_nequix_of_another_shape_matches_its_authors_calculator(shared, reference, tmp_path):
    import jax
    from nequix.calculator import NequixCalculator
    from nequix.model import Nequix, save_model

    settings = {
        **{"hidden_irreps": "8x0e + 4x1o", "lmax": 2, "cutoff": 4.0, "n_layers": 3, "radial_polynomial_p": 2.0},
        **{"radial_basis_size": 4, "radial_mlp_size": 8, "radial_mlp_layers": 1, "mlp_init_scale": 4.0},
        **{"index_weights": True, "layer_norm": False, "shift": 0.5, "scale": 30.0, "avg_n_neighbors": 2.0},
    }
    (atoms,) = (frame.copy() for frame in reference if frame.info["name"] == "perovskite")
    network = Nequix(jax.random.key(0), 3, atom_energies=[-1.0, -2.0, -3.0], **settings)
    save_model(tmp_path / "small.nqx", network, {"atomic_numbers": np.unique(atoms.numbers).tolist(), **settings})
    atoms.calc = NequixCalculator(model_path=tmp_path / "small.nqx", use_kernel=False)
    energy, forces = eager(our_nequix.build(tmp_path / "small.nqx"), atoms)
    assert np.abs(forces).max() > 0.05
    assert energy == pytest.approx(atoms.get_potential_energy(), abs=1e-4)
    np.testing.assert_allclose(forces, atoms.get_forces(), rtol=0, atol=2e-5)


def test_sevennet_0_matches_its_authors_calculator(sevennet, reference, high_pressure):
    from sevenn.calculator import SevenNetCalculator

    assert_matches_catalogue(sevennet)
    crystals = [atoms for atoms in reference if atoms.pbc.all()]
    assert_matches_calculator(sevennet, SevenNetCalculator("7net-0", device="cpu"), crystals + high_pressure[::5])


@pytest.mark.slow
def test_sevennet_l3i5_matches_its_authors_calculator(high_pressure):
    from sevenn.calculator import SevenNetCalculator

    potential = load("sevennet-l3i5")
    assert_matches_catalogue(potential)
    assert_matches_calculator(potential, SevenNetCalculator("7net-l3i5", device="cpu"), high_pressure[::30])
