"""Triplets, reverses, slots, charge and spin, from capture to every way of running."""

import functools
import multiprocessing
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from many_body import ANGLE_CUTOFF, angular, attending, by_hand, charged, everything
from toys import CUTOFF, ELEMENTS, Equivariant, Pair, crystal

import atomjit
from atomjit.interop.convert import capture
from atomjit.interop.probes import with_most_neighbours
from atomjit.potential import memory
from atomjit.potential.potential import build_potential, engine_of
from atomjit.program.domains import Reads
from atomjit.program.storage import load_program, program_bytes
from atomjit.structures import graph
from atomjit.support.errors import ConversionError, StructureError, TooLargeError


@functools.cache
def captured(finish):
    angle_cutoff = ANGLE_CUTOFF if finish in (angular, everything) else None
    program = capture(Pair(finish), cutoff=CUTOFF, elements=ELEMENTS, angle_cutoff=angle_cutoff, from_user=True)
    return load_program(program_bytes(program))


def assert_right(finish, atoms, energy, forces, stress=None, tolerance=1e-9):
    expected = by_hand(finish, atoms)
    assert energy == pytest.approx(expected[0], abs=tolerance * len(atoms))
    np.testing.assert_allclose(forces, expected[1], atol=tolerance * 10)
    if stress is not None:
        np.testing.assert_allclose(stress, expected[2], atol=tolerance * 10)


def ion(atoms, **info):
    atoms.info = info
    return atoms


@pytest.mark.slow
@pytest.mark.parametrize("finish", [angular, attending, charged, everything])
def test_a_batch_gives_what_pytorch_gives_on_lists_made_by_hand(finish):
    program = captured(finish)
    assert program.paddable
    assert (Reads.UNKNOWN in program.output.domain.reads) == program.needs.slots
    dimer = Atoms("O2", [[0, 0, 0], [0, 0, 1.2]])
    structures = [crystal(), bulk("Si", "sc", 2.3), molecule("H2O"), Atoms("O"), dimer]
    if program.needs.charge:
        structures += [ion(molecule("H2O"), charge=-1), ion(crystal(), charge=2, spin=3)]
    for atoms, result in zip(structures, build_potential(program, dtype="float64").predict(structures), strict=True):
        assert_right(finish, atoms, result.energy, result.forces, result.stress)


@pytest.mark.slow
def test_a_kept_list_follows_atoms_across_both_cutoffs_and_a_change_of_charge():
    potential, atoms = build_potential(captured(everything)), crystal()
    atoms.calc, before = atomjit.JaxCalculator(potential), engine_of(potential).compilations
    for step in range(40):
        if step % 5 == 4:
            atoms.info = {"charge": step % 3 - 1, "spin": 1 + step % 2}
        else:
            atoms.rattle(0.008, seed=step)
            atoms.set_cell(atoms.cell * 0.998, scale_atoms=True)
        assert_right(everything, atoms, atoms.get_potential_energy(), atoms.get_forces(), atoms.get_stress(), 2e-5)
    assert engine_of(potential).compilations - before <= 3


@pytest.mark.slow
@pytest.mark.parametrize("paddable", [True, False])
def test_energy_fn_and_the_hessian(paddable):
    potential = build_potential(replace(captured(everything), paddable=paddable), dtype="float64")
    atoms, moved = ion(crystal(), charge=1, spin=2), ion(crystal(), charge=1, spin=2)
    moved.rattle(0.1 if paddable else 1e-4)
    with jax.enable_x64():
        energy_fn = potential.energy_fn(atoms)
        energy, gradient = jax.value_and_grad(energy_fn, 1)(potential.params, moved.positions)
        assert_right(everything, moved, float(energy), -np.asarray(gradient))
    direction, forces = np.random.default_rng(0).normal(size=(len(atoms), 3)), []
    for step in -1e-6, 1e-6:
        moved.positions = atoms.positions + step * direction
        forces.append(by_hand(everything, moved)[1].ravel())
    np.testing.assert_allclose(potential.hessian(atoms) @ direction.ravel(), np.subtract(*forces) / 2e-6, atol=1e-5)


@pytest.mark.slow
def test_an_unpadded_energy_fn_is_nan_once_an_edge_passes_the_angle_cutoff():
    potential = build_potential(replace(captured(everything), paddable=False), dtype="float64")
    atoms = Atoms("H3", [[0, 0, 0], [1, 0, 0], [0, ANGLE_CUTOFF + 0.01, 0]])
    with jax.enable_x64():
        energy_fn, params = potential.energy_fn(atoms), potential.params
        assert np.isfinite(energy_fn(params, atoms.positions * 0.999))
        assert np.isnan(energy_fn(params, atoms.positions * 0.99))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_gives_the_same():
    potential, atoms = build_potential(captured(everything)), ion(crystal(), charge=-1)
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(potential.predict([atoms])[0]))
    child.start()
    theirs.close()
    result = ours.recv()
    child.join()
    assert_right(everything, atoms, result.energy, result.forces, tolerance=2e-5)


@pytest.mark.slow
def test_fused_convolutions_work_beside_triplets():
    class Both(Equivariant):
        def forward(self, data):
            return angular(self, data, super().forward(data))

    program = capture(Both(), cutoff=CUTOFF, elements=ELEMENTS, angle_cutoff=ANGLE_CUTOFF)
    assert build_potential(program, kernel="fused").report.passed


@pytest.mark.slow
def test_too_many_triplets_are_refused_before_they_are_listed(monkeypatch):
    engine, dense = engine_of(build_potential(captured(everything))), bulk("H", "sc", 0.8).repeat(6)
    monkeypatch.delattr(graph, "list_triplets")
    with pytest.raises(TooLargeError, match="limit of 2,000,000 triplets"):
        engine.graph(dense, max_edges=100_000)
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**27)
    with pytest.raises(TooLargeError, match=r"triplets needs at least"):
        engine.graph(dense)


@pytest.mark.slow
def test_an_atom_with_more_neighbours_than_the_model_keeps_is_refused_even_from_a_kept_list():
    potential = build_potential(with_most_neighbours(captured(charged), 17))
    roomy, tight = (bulk("Si", "sc", (CUTOFF + gap) / 2**0.5) for gap in (0.02, -0.02))  # 6 neighbours, then 18
    calculator, energy_fn = atomjit.JaxCalculator(potential), potential.energy_fn(roomy)
    assert calculator.get_potential_energy(roomy) == pytest.approx(by_hand(charged, roomy)[0], abs=1e-5)
    for compute in calculator.get_forces, potential.hessian:
        with pytest.raises(StructureError, match=r"18 neighbours.*at most 17"):
            compute(tight)
    energies = [energy_fn(potential.params, atoms.positions, atoms.cell.array) for atoms in (roomy, tight)]
    assert np.isnan(energies).tolist() == [False, True]


def test_a_mean_over_empty_slots_is_not_padded():
    module = Pair(lambda self, data, x: x.sum(1) + data.neighbour_mask.to(x.dtype).mean(1).nan_to_num())
    assert not capture(module, cutoff=CUTOFF, elements=ELEMENTS).paddable


@pytest.mark.parametrize("angle_cutoff", [None, 0, CUTOFF + 0.1, "3", torch.nan])
def test_triplets_need_a_sensible_angle_cutoff(angle_cutoff):
    with pytest.raises(ConversionError, match="angle_cutoff"):
        capture(Pair(angular), cutoff=CUTOFF, elements=ELEMENTS, angle_cutoff=angle_cutoff)
