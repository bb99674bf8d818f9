"""The Matbench Discovery protocol: relax unrelaxed WBM structures, then judge their formation energies and stability.

An interrupted run resumes. It writes the leaderboard's CSV, the metrics as JSON, and a parity plot.
"""

import argparse
import csv
import json
from pathlib import Path

import numpy as np
from ase.io.formats import open_with_compression
from matplotlib.figure import Figure

from atomjit.cli.main import main as atomjit
from atomjit.cli.relax import SOME_FAILED
from atomjit.files.reading import read_structures
from atomjit.files.reading.database import rows_of

HERE = Path(__file__).resolve().parent
WBM = HERE.parents[1] / "shared" / "data" / "wbm"
LARGEST_ERROR = 5.0  # eV/atom; the leaderboard counts a worse prediction as missing
RESAMPLES = 2000
# Our sample's name for each column, then its name in Matbench Discovery's own summary file.
FORMATION = ("e_form_per_atom", "e_form_per_atom_mp2020_corrected")
HULL = ("e_above_hull", "e_above_hull_mp2020_corrected_ppd_mp")
CORRECTION = ("e_correction_per_atom_pymatgen",)
HUBBARD_U = {"Co": 3.32, "Cr": 3.7, "Fe": 5.3, "Mn": 3.9, "Mo": 4.38, "Ni": 6.2, "V": 3.25, "W": 6.2}  # eV


def read_labels(path):
    """Formation energy, hull distance and correction by material, with NaN for what the file lacks."""

    def value(row, names):
        return float(next((row[name] for name in names if row.get(name)), "nan"))

    with open_with_compression(str(path), "rb") as stream:
        rows = csv.DictReader(stream.read().decode("utf-8-sig").splitlines())
        if "material_id" not in (rows.fieldnames or []) or not set(FORMATION) & set(rows.fieldnames):
            raise SystemExit(f"{path} needs the comma-separated columns material_id and {FORMATION[0]}.")
        return {row["material_id"]: [value(row, names) for names in (FORMATION, HULL, CORRECTION)] for row in rows}


def read_references(path):
    """Energy per atom by element, from plain numbers or from pymatgen's entries."""
    with open_with_compression(str(path), "rb") as stream:
        entries = json.load(stream)
    return {
        element: (entry["energy"] + entry.get("correction", 0)) / sum(entry["composition"].values())
        if isinstance(entry, dict)
        else entry
        for element, entry in entries.items()
    }


def mp2020_correction(atoms):
    """In eV/atom, as if the Materials Project had computed this structure."""
    try:
        from pymatgen.entries.compatibility import MaterialsProject2020Compatibility
        from pymatgen.entries.computed_entries import ComputedStructureEntry
        from pymatgen.io.ase import AseAtomsAdaptor
    except ImportError:
        raise SystemExit(f"The labels have no {CORRECTION[0]}, so this needs: pip install pymatgen") from None
    structure = AseAtomsAdaptor.get_structure(atoms)
    anion = max(structure.composition.elements, key=lambda element: np.nan_to_num(element.X)).symbol
    hubbards = {symbol: HUBBARD_U[symbol] for symbol in set(atoms.symbols) & set(HUBBARD_U) if anion in ("O", "F")}
    parameters = {"run_type": "GGA+U" if hubbards else "GGA", "hubbards": hubbards}
    entry = ComputedStructureEntry(structure, 0.0, parameters=parameters)
    scheme = MaterialsProject2020Compatibility(check_potcar=False, strict_anions="no_check")
    return sum(adjustment.value for adjustment in scheme.get_adjustments(entry)) / len(atoms)


def formation_energy(row, references, correction):
    if "error" in row:
        return np.nan
    if np.isnan(correction):
        correction = mp2020_correction(row.toatoms())
    return row.energy / row.natoms - np.mean([references[symbol] for symbol in row.symbols]) + correction


def metrics(predicted, formation, hull):
    """A missing prediction is left out of the errors, and counts as unstable."""
    error = np.where(np.abs(predicted - formation) > LARGEST_ERROR, np.nan, predicted - formation)
    present, labelled = ~np.isnan(error), ~np.isnan(hull)
    stable, called = hull[labelled] <= 0, (hull + error)[labelled] <= 0
    hits = np.sum(stable & called)

    def mean(values):
        return np.sum(values) / np.float64(len(values))

    def r_squared(truth, chosen):
        return 1 - mean(error[chosen] ** 2) / mean((truth[chosen] - mean(truth[chosen])) ** 2)

    with np.errstate(divide="ignore", invalid="ignore"):
        return {
            "MAE": mean(np.abs(error[present])),
            "RMSE": np.sqrt(mean(error[present] ** 2)),
            "R2": r_squared(hull, present & labelled),  # the leaderboard's is of the hull distance
            "R2_formation": r_squared(formation, present),
            "F1": 2 * hits / np.float64(stable.sum() + called.sum()),
            "precision": hits / np.float64(called.sum()),
            "recall": hits / np.float64(stable.sum()),
            "DAF": hits / np.float64(called.sum()) / mean(stable),
        }


def with_intervals(*columns):
    """Each metric that is defined, with its 95% bootstrap interval."""
    random = np.random.default_rng(0)
    count = len(columns[0])
    picks = (random.integers(count, size=count) for _ in range(RESAMPLES))
    samples = [metrics(*(column[pick] for column in columns)) for pick in picks]
    report = {}
    for name, value in metrics(*columns).items():
        if np.isfinite(value):
            low, high = np.percentile([s[name] for s in samples if np.isfinite(s[name])], [2.5, 97.5])
            report[name] = {"value": value, "low": low, "high": high}
    return report


def plot(predicted, formation, title, path):
    figure = Figure(figsize=(4.6, 4.6), layout="constrained")
    axes = figure.subplots()
    shown = np.abs(predicted - formation) <= LARGEST_ERROR
    axes.axline((0, 0), slope=1, color="grey", linewidth=0.8)
    axes.scatter(formation[shown], predicted[shown], s=7, alpha=0.5, linewidths=0)
    axes.set(xlabel="DFT formation energy (eV/atom)", ylabel="Predicted (eV/atom)")
    axes.set_title(title, parse_math=False)
    figure.savefig(path, dpi=110)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to 'atomjit relax'.")
    parser.add_argument("structures", nargs="?", type=Path, default=WBM / "sample.extxyz.gz", help="a file or folder")
    parser.add_argument("--labels", type=Path, default=WBM / "labels.csv")
    parser.add_argument("--references", type=Path, default=WBM / "elemental-references.json")
    parser.add_argument("--model", default="sevennet-0")
    parser.add_argument("--output", type=Path, help="a folder (default: results/discovery/MODEL-INPUT)")
    arguments, passed_on = parser.parse_known_args(argv)
    name = Path(arguments.model).stem
    folder = (
        arguments.output or HERE / "results" / "discovery" / f"{name}-{arguments.structures.name.partition('.')[0]}"
    )
    labels, references = read_labels(arguments.labels), read_references(arguments.references)
    if next(read_structures(arguments.structures)).info.get("material_id") not in labels:
        raise SystemExit(f"The structures need a material_id that {arguments.labels} lists.")

    database = folder / "relaxed.db"
    command = ["relax", str(arguments.structures), "--output", str(database), "--model", arguments.model]
    if (status := atomjit([*command, *passed_on])) not in (0, SOME_FAILED):
        raise SystemExit(status)
    found = {
        row.material_id: formation_energy(row, references, labels[row.material_id][2])
        for row in rows_of(database)
        if row.get("material_id") in labels
    }
    materials = [material for material in labels if material in found]
    predicted = np.array([found[material] for material in materials])
    formation, hull, _ = np.array([labels[material] for material in materials]).T

    with (folder / "predictions.csv").open("w", newline="") as stream:
        cells = ["" if np.isnan(value) else f"{value:.6f}" for value in predicted]
        csv.writer(stream).writerows([("material_id", "e_form_per_atom"), *zip(materials, cells, strict=True)])
    report = with_intervals(predicted, formation, hull)
    counts = {
        "structures": len(materials),
        "missing": int(np.sum(~(np.abs(predicted - formation) <= LARGEST_ERROR))),
        "with_hull_distance": int(np.sum(~np.isnan(hull))),
    }
    (folder / "metrics.json").write_text(json.dumps({"model": name, **counts, "metrics": report}, indent=1))
    plot(predicted, formation, f"{name}, {len(materials):,} WBM structures", folder / "parity.png")
    print(", ".join(f"{label.replace('_', ' ')}: {count}" for label, count in counts.items()))
    for metric, numbers in report.items():
        print("{:<13} {value:7.4f}  95% interval {low:.4f} to {high:.4f}".format(metric, **numbers))


if __name__ == "__main__":
    main()
