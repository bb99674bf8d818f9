"""Silicon's phonons from `atomjit phonons`, against phonopy's finite displacements with the authors' calculator."""

import argparse
import json
from pathlib import Path

import numpy as np
import phonopy
from ase import Atoms
from contenders import RESULTS, calculator, checkpoint_of, diamond

from atomjit.cli.main import main as atomjit


def frequencies(phonon):
    return phonon.run_mesh([8, 8, 8], is_gamma_center=True).frequencies


def largest_difference(folder, peer):
    """In THz. The peer gets the same relaxed supercell."""
    phonon = phonopy.load(folder / "phonopy_params.yaml")
    ours = frequencies(phonon)
    phonon.generate_displacements(distance=0.01, is_plusminus=True)
    cells = phonon.supercells_with_displacements
    phonon.forces = [peer.get_forces(Atoms(each.numbers, each.positions, cell=each.cell, pbc=True)) for each in cells]
    phonon.produce_force_constants()
    return float(np.abs(frequencies(phonon) - ours).max())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sevennet-0", help="a name from the catalogue")
    parser.add_argument("--output", type=Path, default=RESULTS / "phonons")
    arguments = parser.parse_args()
    folder = arguments.output / arguments.model
    folder.mkdir(parents=True, exist_ok=True)
    diamond("Si", 1).write(source := folder / "si.extxyz")
    options = ["--output", str(folder), "--model", arguments.model, "--supercell", "2", "2", "2"]
    if status := atomjit(["phonons", str(source), *options]):
        raise SystemExit(status)
    difference = largest_difference(folder, calculator(arguments.model, checkpoint_of(arguments.model), peer=True))
    (folder / "comparison.json").write_text(json.dumps({"largest difference (THz)": difference}))
    print(f"Largest difference from the authors' calculator on an 8 × 8 × 8 mesh: {difference:.4f} THz")


if __name__ == "__main__":
    main()
