"""Triplets, reverses, slots, charge and spin, from capture to every way of running."""

import functools

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from many_body import ANGLE_CUTOFF, angular, attending, by_hand, charged, everything
from toys import CUTOFF, ELEMENTS, Pair, crystal

import atomjit
from atomjit.interop.convert import capture
from atomjit.potential.potential import build_potential, engine_of
from atomjit.program.domains import Reads
from atomjit.program.storage import load_program, program_bytes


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
    structures = [crystal(), bulk("Si", "sc", 2.3), molecule("H2O"), Atoms("O"), molecule("O2")]
    if program.needs.charge:
        structures += [ion(molecule("OH"), charge=-1), ion(crystal(), charge=2, spin=3)]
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
