"""Relax a strained, rattled cell of strontium titanate with the default model."""

import time

import numpy as np
from ase.filters import FrechetCellFilter
from ase.optimize import LBFGS
from ase.spacegroup import crystal
from ase.units import GPa

from atomjit import JaxCalculator

sites = [(0, 0, 0), (0.5, 0.5, 0.5), (0.5, 0.5, 0)]
atoms = crystal(["Sr", "Ti", "O"], sites, spacegroup=221, cellpar=[4.1, 4.1, 4.1, 90, 90, 90])
atoms.rattle(0.02)
atoms.calc = JaxCalculator()

optimiser = LBFGS(FrechetCellFilter(atoms), logfile=None)
converged = optimiser.run(fmax=0.005, steps=300)

np.set_printoptions(precision=4, suppress=True)
print(f"{'Converged' if converged else 'Not converged'} in {optimiser.nsteps} steps: {atoms.get_chemical_formula()}")
print("Cell lengths (Å):", atoms.cell.lengths())
print(f"Energy (eV): {atoms.get_potential_energy():.4f}")
print("Forces (eV/Å):", atoms.get_forces(), sep="\n")
print("Stress (GPa; xx yy zz yz xz xy):", atoms.get_stress() / GPa)

random, times = np.random.default_rng(0), []
for _ in range(100):
    atoms.rattle(1e-4, rng=random)
    start = time.perf_counter()
    atoms.get_forces()
    times.append(time.perf_counter() - start)
print(f"{1e3 * np.median(times):.2f} ms a step")
