"""Batched relaxation on WBM structures: its speed, whether it finds ASE's minima, and its memory.

speed      against sevenn's calculator with ASE's FIRE, on the same structures, each in its own process
agreement  against ASE's FIRE with JaxCalculator
memory     the peak of 'atomjit relax' for 1,000 structures and for 10,000
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import ase.db
import ase.io
import numpy as np
from ase.filters import FrechetCellFilter
from ase.optimize import FIRE
from threadpoolctl import ThreadpoolController

import atomjit
from atomjit.files.reading import read_structures

HERE = Path(__file__).resolve().parent
REPEATS = 10


def relax_with_ase(structures, calculator):
    """Energy per atom and steps of each."""
    warnings.filterwarnings("ignore", "logm result may be inaccurate")
    outcomes = []
    for given in structures:
        atoms = given.copy()
        atoms.calc = calculator
        optimizer = FIRE(FrechetCellFilter(atoms), logfile=None)
        # Spinning BLAS threads, woken by the filter's 3 × 3 matrices, would slow the peer and flatter us.
        with ThreadpoolController().select(internal_api="openblas").limit(limits=1):
            optimizer.run(fmax=0.05, steps=500)
        outcomes.append((atoms.get_potential_energy() / len(atoms), optimizer.nsteps))
    return np.array(outcomes)


def relax_in_batches(structures, potential):
    return np.array(
        [
            (np.nan if each.error else each.atoms.get_potential_energy() / len(each.atoms), each.steps)
            for each in atomjit.relax(structures, potential)
        ]
    )


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def time_peer(structures):
    from sevenn.calculator import SevenNetCalculator

    calculator = SevenNetCalculator("7net-0", device="cpu")
    for atoms in structures[:5]:  # TorchScript tunes itself on the first calls
        calculator.get_forces(atoms)
    return timed(relax_with_ase, structures, calculator)


def time_ours(structures):
    potential = atomjit.load("sevennet-0")
    relax_in_batches(structures * REPEATS, potential)  # compiles
    return timed(relax_in_batches, structures, potential), timed(relax_in_batches, structures * REPEATS, potential)


def in_own_process(function, *arguments):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def speed(structures, _model):
    """The peer is too slow for a long list, so a long list is made of its short one, repeated."""
    (ours, once), (_, repeated) = in_own_process(time_ours, structures)
    theirs, peer = in_own_process(time_peer, structures)
    count = len(structures)
    return {
        "structures": count,
        "sevenn with ASE's FIRE, an hour": round(3600 * count / peer),
        "atomjit, an hour": round(3600 * count * REPEATS / repeated),
        "ratio": round(peer * REPEATS / repeated, 1),
        "ratio without repeating the list": round(peer / once, 1),
        "steps, sevenn and atomjit": [int(theirs[:, 1].sum()), int(ours[:, 1].sum())],
        "within 1 meV/atom": int(np.sum(np.abs(ours - theirs)[:, 0] < 1e-3)),
    }


def agreement(structures, model):
    potential = atomjit.load(model)
    ours, theirs = relax_in_batches(structures, potential), relax_with_ase(structures, atomjit.JaxCalculator(potential))
    gaps = np.abs(ours - theirs)
    return {
        "structures": len(structures),
        "within 1 meV/atom": int(np.sum(gaps[:, 0] < 1e-3)),
        "same number of steps": int(np.sum(gaps[:, 1] == 0)),
        "largest difference (meV/atom)": round(1000 * np.nanmax(gaps[:, 0]), 4),
    }


def memory(structures, model):
    """Each structure gets two steps, since it is their number that is on trial."""

    def peak(count):
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, "in.extxyz"), Path(folder, "out.db")
            ase.io.write(source, list(islice(cycle(structures), count)))
            command = ["relax", source, "--output", output, "--model", model, "--steps", "2"]
            process = subprocess.Popen([sys.executable, "-m", "atomjit", *command])
            usage = os.wait4(process.pid, 0)[2]
            if ase.db.connect(output).count() != count:
                raise SystemExit("The run did not finish.")
        return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)

    peak(len(structures))  # converts and compiles, which would raise the first peak
    small, large = peak(len(structures)), peak(10 * len(structures))
    return {"structures": len(structures), "MiB": round(small), "MiB for ten times as many": round(large)} | {
        "ratio": round(large / small, 3)
    }


def main(argv=None):
    parts = {"speed": (speed, 16), "agreement": (agreement, 100), "memory": (memory, 1000)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument(
        "structures", nargs="?", type=Path, default=HERE.parents[1] / "shared/data/wbm/sample.extxyz.gz"
    )
    parser.add_argument("--count", type=int, help="how many structures (default: 16, 100 and 1,000)")
    parser.add_argument("--model", default="sevennet-0", help="for agreement and memory")
    parser.add_argument("--output", type=Path, default=HERE / "results" / "relax")
    arguments = parser.parse_args(argv)
    measure, count = parts[arguments.part]
    if measure is speed and arguments.model != "sevennet-0":
        parser.error("speed is measured with sevennet-0 only")
    report = measure(list(islice(read_structures(arguments.structures), arguments.count or count)), arguments.model)
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / f"{arguments.part}-{Path(arguments.model).stem}.json").write_text(json.dumps(report, indent=1))
    for label, value in report.items():
        print(f"{label}: {value}")


if __name__ == "__main__":
    main()
