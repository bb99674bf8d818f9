"""Make the table and the plot of docs/other-families.md. It needs Linux, and installs packages that a family lacks.

Each row is kept in a file, so that it can be measured again alone. With no rows named, the missing ones are measured.
Both sides run on the last core that this process may use, so `taskset` chooses it.
"""

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.build import molecule
from contenders import RESULTS, diamond
from scipy.spatial.transform import Rotation
from subjects import SUBJECTS, authors_side, cells, differences, side

from atomjit.models.catalogue import CATALOGUE

ROOT = Path(__file__).resolve().parents[1]
PAGE, PLOT = ROOT / "docs" / "other-families.md", ROOT / "docs" / "images" / "error-against-time.png"
DATA = {"mptrj": "Relaxation frames (MPtrj)", "high-tp": "Hot, compressed frames"}
ROUNDS, SECONDS = 3, 0.7


@dataclass(frozen=True)
class Row:
    title: str
    how: str
    subject: str | None = None  # by default, the row's own name
    repeat: int = 2  # of silicon's cubic cell


ROWS = {
    "tensornet": Row("TensorNet", '`load("tensornet-matpes-pbe")`'),
    "chgnet": Row("CHGNet", '`load("chgnet-0.3.0")`'),
    "mattersim": Row("MatterSim 1M", '`load("mattersim-v1.0.0-1m")`'),
    "m3gnet": Row("M3GNet", '`load("my-folder")`'),
    "orb": Row("Orb v3", '`load("orb-v3-conservative-inf-omat")`'),
    "pet": Row("PET-MAD 1.0", '`load("pet-mad-s-1.0.2")`'),
    "uma": Row("UMA-S", '`load("uma-s-1p1", head="omat")`'),
    "ani": Row("ANI-2x", '`load("ani-2x")`', "ani-2x"),
    "allegro": Row("Allegro", '`load("my.nequip.zip")`'),
    "nequip": Row("NequIP", '`load("my.nequip.zip")`'),
    "mace": Row("MACE-MPA-0", '`load("mace-mpa-0")`'),
    "sevennet": Row("SevenNet-0", '`load("sevennet-0")`'),
    "nequix": Row("Nequix", '`load("nequix-mp-1")`'),
    "schnet": Row("PyG's SchNet", "[`convert`, with `forward=`](../examples/convert_schnet.py)"),
    "attention": Row("Attention", "[`convert`](../examples/convert_message_passing.py)"),
    "painn": Row("PaiNN-like", "[`convert`](../benchmarks/networks.py)"),
    "painn-1000": Row("PaiNN-like, 1,000 atoms", "The same", "painn", 5),
    "gated": Row("Gated", "[`convert`](../benchmarks/networks.py)"),
    "gated-1000": Row("Gated, 1,000 atoms", "The same", "gated", 5),
}
# Trained on PBE across the periodic table, and with weights that need no download: each with its head.
PLOTTED = dict.fromkeys(["tensornet-matpes-pbe", "chgnet-0.3.0", "chgnet-0.2.0", "nequix-mp-1", "nequix-oam-1"])
PLOTTED |= dict.fromkeys(["sevennet-0", "sevennet-0_22may2024", "sevennet-l3i5"]) | {"sevennet-mf-0": "PBE"}


def water():
    """21 molecules at 1 g/cm³, turned at random on the sites of a grid."""
    random, box = np.random.default_rng(0), Atoms(cell=[8.56] * 3, pbc=True)
    for site in random.permutation(np.argwhere(np.ones((3, 3, 3))))[:21]:
        one = molecule("H2O")
        box += Atoms(one.numbers, Rotation.random(random_state=random).apply(one.positions) + site * 8.56 / 3)
    return box


def step_ms(*sides):
    """The sides take turns, so that a busy spell of the machine slows both."""
    rounds = [[statistics.median(call("steps", SECONDS)) for call in sides] for _ in range(ROUNDS)]
    return (1e3 * np.median(rounds, axis=0)).tolist()


def measure_row(name):
    subject = ROWS[name].subject or name
    organic = name == "ani"
    atoms = water() if organic else diamond("Si", ROWS[name].repeat)
    with (
        tempfile.TemporaryDirectory() as folder,
        authors_side(subject, Path(folder)) as (theirs, export),
        side() as ours,
    ):
        report = ours("ours", str(export))
        pairs = list(zip(ours("predict", cells(organic)), theirs("results", cells(organic)), strict=True))
        memory = [call("start", atoms) for call in (ours, theirs)]
        times = step_ms(ours, theirs)
        timed = atoms.copy()
        timed.rattle(0.05, seed=1)
        pairs += zip(ours("results", [timed]), theirs("results", [timed]), strict=True)
    parity = np.max([differences(*pair) for pair in pairs], axis=0).tolist()
    largest = max(float(np.abs(forces).max()) for _, (_, forces, _) in pairs)
    return {"ms": times, "bytes": memory, "parity": parity, "largest_force": largest, "report": report}


def measure_point(name, shared):
    with side() as ours:
        ours("ours", name, PLOTTED[name])
        ours("start", diamond("Si", 2))
        (ms,) = step_ms(ours)
        errors = ours("errors", [str(shared / "data" / "dft" / f"{data}.extxyz.gz") for data in DATA])
    return {"ms": ms} | {data: error["force MAE (eV/Å)"] for data, error in zip(DATA, errors, strict=True)}


def figure(number):
    return f"{number:,.0f}" if number >= 9.95 else f"{number:.1f}"


def table(found):
    head = (
        "Family | How to load it | Weights run | eV/atom | eV/Å | eV/Å³ | ms | Theirs, ms | Speed-up | MB | Theirs, MB"
    )
    lines = [head.split(" | "), ["---"] * 11]
    for name, row in ROWS.items():
        if result := found.get(name):
            weights = "Trained" if SUBJECTS[row.subject or name].source in CATALOGUE else "Random"
            parity = [f"{difference:.0e}".replace("e-0", "e-") for difference in result["parity"]]
            (ours, theirs), memory = result["ms"], [f"{max(size / 1e6, 1):,.0f}" for size in result["bytes"]]
            speed = figure(ours), figure(theirs), f"{figure(theirs / ours)}×"
            lines.append([row.title, row.how, weights, *parity, *speed, *memory])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def plot(points, path):
    from matplotlib.figure import Figure

    drawing = Figure(figsize=(9.5, 3.6), layout="constrained")
    for axes, (data, title) in zip(drawing.subplots(1, len(DATA)), DATA.items(), strict=True):
        for (name, point), marker in zip(points.items(), "osD^v<>PX*", strict=False):
            axes.plot(point["ms"], 1e3 * point[data], marker, markersize=8, label=name)
        axes.set(title=title, xlabel="CPU ms a step, 64 Si atoms", ylabel="Force error (MAE), meV/Å")
        axes.set(xlim=(0, 1.1 * axes.get_xlim()[1]), ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.spines[["top", "right"]].set_visible(False)
    drawing.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    drawing.savefig(path, dpi=110)


def main():
    names = [*ROWS, *PLOTTED]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(names))
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared", help="holds models/ and data/dft/")
    parser.add_argument("--results", type=Path, default=RESULTS / "families")
    parser.add_argument("--write", action="store_true", help="put the kept results in the docs")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(names):
        parser.error(f"no such row: {', '.join(unknown)}")
    os.environ.setdefault("ATOMJIT_MODELS", str(arguments.shared / "models"))
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    arguments.results.mkdir(parents=True, exist_ok=True)
    files, failed = {name: arguments.results / f"{name}.json" for name in names}, []
    for name in arguments.rows or [name for name in names if not (files[name].exists() or arguments.write)]:
        files[name].unlink(missing_ok=True)  # so that a failure cannot leave older figures in the table
        try:
            result = measure_row(name) if name in ROWS else measure_point(name, arguments.shared)
            files[name].write_text(json.dumps(result, indent=1))
            print(f"{name}: {np.round(result['ms'], 1)} ms", flush=True)
        except (RuntimeError, OSError) as error:
            failed.append(name)
            print(f"{name}: {error}", file=sys.stderr, flush=True)
    found = {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}
    print(table(found))
    if arguments.write:
        PAGE.write_text(
            re.sub(r"^\| Family \| How to load it .*\n(\|.*\n)*", table(found), PAGE.read_text(), flags=re.M)
        )
        plot({name: found[name] for name in PLOTTED if name in found}, PLOT)
    return f"These failed: {' '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
