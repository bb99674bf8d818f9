"""A model against DFT: forces and stresses of single frames, and bulk and shear moduli of relaxed crystals."""

import argparse
import csv
import json
from itertools import islice
from pathlib import Path

import numpy as np
from ase.stress import voigt_6_to_full_3x3_strain
from ase.units import GPa

from atomjit import load, relax
from atomjit.files.reading import read_structures

HERE = Path(__file__).resolve().parent
STRAIN = 0.01
FMAX = 2e-3  # eV/Å


def frame_errors(potential, frames):
    """Mean absolute and root-mean-square errors, over components."""
    pairs = list(zip(potential.predict(frames), frames, strict=True))
    forces = np.concatenate([result.forces - atoms.get_forces() for result, atoms in pairs])
    stress = np.array([result.stress - atoms.get_stress() for result, atoms in pairs]) / GPa
    return {
        "frames": len(frames),
        "force MAE (eV/Å)": np.abs(forces).mean(),
        "force RMSE (eV/Å)": np.sqrt((forces**2).mean()),
        "stress MAE (GPa)": np.abs(stress).mean(),
        "stress RMSE (GPa)": np.sqrt((stress**2).mean()),
    }


def strained(atoms):
    """Each Voigt strain, positive and then negative."""
    for strain in np.concatenate([np.eye(6), -np.eye(6)]) * STRAIN:
        copy = atoms.copy()
        copy.set_cell(atoms.cell @ voigt_6_to_full_3x3_strain(strain), scale_atoms=True)
        yield copy


def hill_moduli(stiffness):
    """Bulk and shear modulus, each the mean of Voigt's and Reuss's. NaN if the crystal is elastically unstable."""
    if np.linalg.eigvalsh(stiffness).min() <= 0:
        return np.nan, np.nan

    def sums(matrix):
        return np.trace(matrix[:3, :3]), np.triu(matrix[:3, :3], 1).sum(), np.trace(matrix[3:, 3:])

    (axial, cross, shear), (soft_axial, soft_cross, soft_shear) = sums(stiffness), sums(np.linalg.inv(stiffness))
    return (
        ((axial + 2 * cross) / 9 + 1 / (soft_axial + 2 * soft_cross)) / 2,
        ((axial - cross + 3 * shear) / 15 + 15 / (4 * soft_axial - 4 * soft_cross + 3 * soft_shear)) / 2,
    )


def moduli(potential, crystals):
    """[crystals, 2] in GPa, from central differences of the stress with the atoms relaxed at each strain."""
    options = {"fmax": FMAX, "optimizer": "lbfgs", "keep_symmetry": True}
    relaxed = relax(crystals, potential, **options)
    copies = (copy for outcome in relaxed for copy in strained(outcome.atoms))
    deformed = iter(relax(copies, potential, fixed_cell=True, symprec=1e-4, **options))
    found = np.full((len(crystals), 2), np.nan)
    for index, outcome in enumerate(relaxed):
        own = list(islice(deformed, 12))
        if all(each.converged for each in (outcome, *own)):
            stresses = np.array([each.atoms.get_stress() for each in own]) / GPa
            stiffness = (stresses[:6] - stresses[6:]) / (2 * STRAIN)
            found[index] = hill_moduli((stiffness + stiffness.T) / 2)
    return found


def modulus_errors(potential, crystals, table):
    with table.open(encoding="utf-8-sig") as stream:
        rows = {row["material_id"]: row for row in csv.DictReader(stream)}
    columns = ("bulk_modulus_vrh", "shear_modulus_vrh")
    expected = np.array([[float(rows[atoms.info["material_id"]][name]) for name in columns] for atoms in crystals])
    errors = moduli(potential, crystals) - expected
    report = {"crystals": len(crystals), "unstable or unconverged": int(np.isnan(errors[:, 0]).sum())}
    for name, error, truth in zip(("bulk", "shear"), errors.T, expected.T, strict=True):
        report[f"{name} MAE (GPa)"] = np.nanmean(np.abs(error))
        report[f"{name} median error (%)"] = 100 * np.nanmedian(error / truth)
    return report


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=HERE.parents[1] / "shared" / "data")
    parser.add_argument("--model", default="sevennet-0")
    parser.add_argument("--limit", type=int, help="use only the first so many of each set")
    parser.add_argument("--output", type=Path, default=HERE / "results" / "accuracy")
    arguments = parser.parse_args(argv)
    potential = load(arguments.model)

    def first(path):
        return list(islice(read_structures(path), arguments.limit))

    files = sorted((arguments.data / "dft").glob("*xyz*"))
    report = {path.name.partition(".")[0]: frame_errors(potential, first(path)) for path in files}
    crystals = first(arguments.data / "elastic.extxyz.gz")
    report["elastic"] = modulus_errors(potential, crystals, arguments.data / "elastic.csv")
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / f"{Path(arguments.model).stem}.json").write_text(json.dumps(report, indent=1))
    for name, figures in report.items():
        print(f"{name}: " + ", ".join(f"{label} {value:.4g}" for label, value in figures.items()))


if __name__ == "__main__":
    main()
