"""Whole steps of a published model with the GPU kernels: interpreted anywhere, and on a card if there is one."""

import os

import jax
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.io import read
from kernels import gpu_interpreter

from atomjit import JaxCalculator, load
from atomjit.kernels import gpu
from atomjit.kernels.gpu import convolution, ptx
from atomjit.kernels.table import Accuracy
from atomjit.potential import network
from atomjit.potential.potential import engine_of
from atomjit.potential.step import make_step
from atomjit.program.optimise import optimise
from atomjit.program.plan import Fusion
from atomjit.structures.lattice import volume_of
from atomjit.structures.padding import Capacity, build_topology

needs_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")
# A node with a GPU may lack PyTorch or a network, so benchmarks/gpu.sh can name an export here.
MODEL = os.environ.get("ATOMJIT_TEST_MODEL", "nequix-mp-1")


def assert_same(found, expected):
    assert found.energy == pytest.approx(expected.energy, abs=2e-5 * len(expected.forces))
    np.testing.assert_allclose(found.forces, expected.forces, rtol=0, atol=2e-4)
    if expected.stress is not None:
        np.testing.assert_allclose(found.stress, expected.stress, rtol=0, atol=2e-5)


def test_interpreted_step_gives_the_forces_and_stress_of_the_usual_one(nequix, monkeypatch):
    # Two structures, each with edges across its cell and in the skin.
    structures = [
        Atoms("OH", [[0, 0, 0], [0.5, 0.6, 0.7]], cell=[6.3, 9, 9], pbc=True),
        Atoms("NaCl", [[0, 0, 0], [2.4, 0.3, 0.1]], cell=[[8, 1, 0], [0, 9, 0], [0, 0, 6.4]], pbc=True),
    ]
    engine, expected = engine_of(nequix), nequix.predict(structures)
    topology = build_topology([engine.graph(atoms, skin=0.6) for atoms in structures], Capacity(6, 32, 3), True)
    positions = np.concatenate([*(atoms.positions for atoms in structures), np.zeros((2, 3))])
    cells = np.array([*(atoms.cell for atoms in structures), np.zeros((3, 3))])

    choose = network._convolution
    monkeypatch.setattr(network, "_convolution", lambda found, dtype, _, fused: choose(found, dtype, "gpu", fused))
    monkeypatch.setattr(gpu, "bind", convolution.build)
    monkeypatch.setattr(ptx, "launch", gpu_interpreter.launch)
    interpreted = network.Network(
        optimise(engine.program, Fusion(Accuracy())), "float32", jax.devices("cpu")[0], fused=True
    )
    assert interpreted.fused_on_gpu
    with jax.enable_x64():
        result = jax.device_get(make_step(interpreted, nequix.cutoff)(interpreted.weights, topology, positions, cells))
    np.testing.assert_allclose(result.forces[:4], np.concatenate([e.forces for e in expected]), rtol=0, atol=5e-5)
    for virial, cell, one in zip(result.virials, cells, expected, strict=False):
        np.testing.assert_allclose(virial.flat[[0, 4, 8, 5, 2, 1]], one.stress * volume_of(cell), rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def fused():
    return load(MODEL, device="cuda")


@pytest.fixture(scope="module")
def crystal():
    atoms = bulk("NaCl", "rocksalt", a=5.6, cubic=True).repeat(2)
    atoms.rattle(0.2, seed=0)
    return atoms


@needs_gpu
def test_batch_on_a_card_equals_xla_in_float64(fused, crystal):
    assert "fused GPU kernel" in str(fused.report)
    structures = [crystal, molecule("CH3CH2OH"), Atoms("Cu"), bulk("Fe")]
    exact = load(MODEL, kernel="xla", dtype="float64", device="cuda")
    for found, expected in zip(fused.predict(structures), exact.predict(structures), strict=True):
        assert_same(found, expected)


@needs_gpu
def test_card_reproduces_the_authors_results(shared, fused):
    if fused.name != "nequix-mp-1":
        pytest.skip("the reference results are for nequix-mp-1")
    structures = read(shared / "reference" / "nequix-mp-1.extxyz", ":")
    for atoms, found in zip(structures, fused.predict(structures), strict=True):
        assert found.energy == pytest.approx(atoms.info["ref_energy"], abs=2e-5 * len(atoms))
        np.testing.assert_allclose(found.forces, atoms.arrays["ref_forces"], rtol=2e-5, atol=2e-4)
        if "ref_stress" in atoms.info:
            np.testing.assert_allclose(found.stress, atoms.info["ref_stress"], rtol=2e-5, atol=2e-5)


@needs_gpu
def test_steps_on_a_card_repeat_exactly(fused, crystal):
    def results():
        calculator = JaxCalculator(fused)
        calculator.calculate(crystal)
        return calculator.results

    first = results()
    for _ in range(20):
        np.testing.assert_equal(results(), first)
