"""Time and peak memory of an exact Hessian, and its difference from finite differences of the forces."""

import argparse
import time

import contenders
import numpy as np

import atomjit
from atomjit.potential.hessian import hessian_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=1, help="n, for 8 n³ atoms")
    parser.add_argument("--dtype", default="float64")
    parser.add_argument("--atoms", type=int, help="only the rows of this many atoms; each takes the same memory")
    arguments = contenders.parse_arguments(parser)
    for model in arguments.models:
        potential, atoms = atomjit.load(model, dtype=arguments.dtype), contenders.diamond("Si", arguments.repeat)
        atoms.rattle(0.05)
        start = time.perf_counter()
        hessian = hessian_rows(potential, atoms, range(arguments.atoms or len(atoms))).reshape(-1, 3 * len(atoms))
        seconds, memory = time.perf_counter() - start, contenders.peak_memory()
        errors = []
        for row in np.linspace(0, len(hessian) - 1, 6).astype(int):
            above, below = atoms.copy(), atoms.copy()
            above.positions.flat[row] += 1e-4
            below.positions.flat[row] -= 1e-4
            pulled, pushed = potential.predict([above, below])
            errors.append(np.abs((pushed.forces - pulled.forces).ravel() / 2e-4 - hessian[row]).max())
        print(
            f"{model}, {len(atoms)} atoms, {arguments.dtype}: {len(hessian)} rows in {seconds:.0f} s; "
            f"{memory / 2**30:.2f} GiB so far; "
            f"six rows differ from finite differences by {max(errors):.1e} eV/Å²"
        )


if __name__ == "__main__":
    main()
