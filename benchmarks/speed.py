"""Time a step through ASE by the matbench-speed protocol, beside the model authors' own calculators.

A model is a name, a file, or random:FILE for one of architectures.py. MACE is also timed in symmetrix-xl.
"""

import argparse
import csv
import statistics
import subprocess
import sys
import time
from pathlib import Path

import contenders
import numpy as np

COLUMNS = ["model", "num_atoms", "atom_name", "lattice_constant", "time", "std", "precision", "gpu"]
MODELS = (*contenders.MODELS, "random:mace-mp-0.model", "random:mace-mpa-0.model")
OURS, AUTHORS, SYMMETRIX = "atomjit", "authors", "symmetrix-xl"
COLOURS = {AUTHORS: "tab:gray", SYMMETRIX: "tab:orange", OURS: "tab:blue"}
HERE = Path(__file__).resolve().parent


def calculator_for(job: dict, atoms):
    if job["side"] == SYMMETRIX:  # it is told the elements beforehand
        numbers = sorted(set(atoms.numbers.tolist()))
        return contenders.symmetrix_calculator(job["checkpoint"], numbers, job["options"]["head"])
    return contenders.calculator(job["model"], job["checkpoint"], job["side"] == AUTHORS, **job["options"])


def measure(job: dict) -> dict:
    result, calculator = {"gpu": "none"}, None
    for structure in job["structures"]:
        atoms = contenders.diamond(job["element"], job["repeat"], structure)
        if calculator is None or job["side"] == SYMMETRIX:
            calculator = calculator_for(job, atoms)
        atoms.calc = calculator
        forces = atoms.get_forces()[:8].tolist()
        times = contenders.time_steps(atoms, time.process_time if job["cpu_time"] else time.perf_counter)
        result[structure] = contenders.summary(times) | {"forces": forces}
    if "jax" in sys.modules and job["options"].get("device") != "cpu":
        device = sys.modules["jax"].devices()[0]
        result["gpu"] = device.device_kind if device.platform == "gpu" else "none"
    elif "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        result["gpu"] = sys.modules["torch"].cuda.get_device_name()
    return result | {"memory": contenders.peak_memory()}


def title(model: str) -> str:
    stem = Path(model.removeprefix("random:")).name.removesuffix(".zip")
    return Path(stem).stem + " with random weights" * model.startswith("random:")


def label(model: str, side: str) -> str:
    return f"{title(model)} ({side})"


def contest(model: str, arguments: argparse.Namespace) -> tuple[str, str, dict[str, Path]]:
    """What atomjit loads, what the others load, and the Python that runs each side."""
    from atomjit.models.families import MACE
    from atomjit.models.formats import family_of

    if model.startswith("random:"):
        path = arguments.output / "models" / model.removeprefix("random:")
        if not path.exists():
            python = arguments.mace_python if path.suffix == ".model" else sys.executable
            subprocess.run([python, HERE / "architectures.py", path.parent, path.name], check=True, stdout=sys.stderr)
        model = str(path)
    checkpoint = contenders.checkpoint_of(model)
    family = family_of(Path(checkpoint))
    if family == MACE:
        pythons = dict.fromkeys((OURS, AUTHORS, SYMMETRIX), arguments.mace_python)
    else:
        pythons = dict.fromkeys((OURS, AUTHORS) if family else (OURS,), Path(sys.executable))
    return model, checkpoint, {side: python for side, python in pythons.items() if side in (OURS, *arguments.peers)}


def job_for(model: str, checkpoint: str, repeat: int, side: str, arguments: argparse.Namespace) -> dict:
    return {
        **{"model": model, "checkpoint": checkpoint, "repeat": repeat, "side": side},
        **{name: getattr(arguments, name) for name in ("element", "structures", "cpu_time")},
        "options": {name: getattr(arguments, name) for name in ("head", "dtype", "kernel", "device")},
    }


def environment_for(arguments: argparse.Namespace) -> dict[str, str]:
    pools = "PJRT_NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"
    threads = dict.fromkeys(pools, str(arguments.threads)) if arguments.threads else {}
    return threads | (contenders.AVX2_ONLY if arguments.avx2 else {})


def median_of(rounds: list[dict], structures: list[str]) -> dict:
    """For each structure the median time and deviation over the rounds, and the highest peak of memory."""
    times = {
        structure: {key: statistics.median(one[structure][key] for one in rounds) for key in ("time", "std")}
        for structure in structures
    }
    return {**times, "gpu": rounds[0]["gpu"], "memory": max(one["memory"] for one in rounds)}


def comparison(theirs: list[dict], ours: list[dict], structure: str) -> str:
    """The ratio of the times, and the difference in forces, which shows that both ran the same model."""
    slow, fast = ([one[structure]["time"] for one in rounds] for rounds in (theirs, ours))
    each = [a / b for a, b in zip(slow, fast, strict=True)]
    spread = f", rounds {min(each):.1f} to {max(each):.1f}" if len(each) > 1 else ""
    difference = np.abs(np.subtract(theirs[0][structure]["forces"], ours[0][structure]["forces"])).max()
    return f"{statistics.median(slow) / statistics.median(fast):.1f}×{spread}; {difference:.0e} eV/Å"


def write_tables(results: dict, arguments: argparse.Namespace) -> None:
    constant = contenders.LATTICE_CONSTANTS[arguments.element]
    for structure in arguments.structures:
        name = "speed.csv" if structure == "crystal" else f"speed-{structure}.csv"
        with open(arguments.output / name, "w", newline="") as file:
            table = csv.writer(file)
            table.writerow(COLUMNS)
            for (model, side, atoms), result in results.items():
                milliseconds = (f"{1e3 * result[structure][key]:.4f}" for key in ("time", "std"))
                precision = arguments.dtype if side == OURS else "float32"
                table.writerow(
                    [label(model, side), atoms, arguments.element, constant, *milliseconds, precision, result["gpu"]]
                )
    with open(arguments.output / "memory.csv", "w", newline="") as file:
        rows = ([label(model, side), atoms, result["memory"]] for (model, side, atoms), result in results.items())
        csv.writer(file).writerows([["model", "num_atoms", "peak_bytes"], *rows])


def plot(results: dict, arguments: argparse.Namespace) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 * len(arguments.models), 3.2), layout="constrained")
    panels = figure.subplots(1, len(arguments.models), sharey=True, squeeze=False)[0]
    structure = arguments.structures[0]
    for model, axes in zip(arguments.models, panels, strict=True):
        ms = {
            side: {n: 1e3 * r[structure]["time"] for (m, s, n), r in results.items() if (m, s) == (model, side)}
            for side in COLOURS
        }
        ours, theirs = ms[OURS], ms[AUTHORS]
        for side, times in ms.items():
            if times:
                axes.loglog(list(times), list(times.values()), "o-", color=COLOURS[side], label=side)
        for atoms in ours.keys() & theirs.keys():
            place = {"xytext": (0, 7), "textcoords": "offset points", "ha": "center"}
            ratio = f"{theirs[atoms] / ours[atoms]:.0f}×"
            axes.annotate(ratio, (atoms, ours[atoms]), color=COLOURS[OURS], weight="bold", **place)
        axes.set(title=title(model), xlabel=f"{arguments.element} atoms")
        axes.set_xticks(list(ours), map(str, ours))
        axes.minorticks_off()
        axes.margins(0.1)
    panels[0].set_ylabel("CPU ms a step" if arguments.cpu_time else "ms a step")
    fullest = max(panels, key=lambda axes: len(axes.lines))
    figure.legend(*fullest.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(arguments.output / "speed.png", dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", nargs="+", type=int, default=[1, 2, 3, 5], help="n, for 8 n³ atoms")
    parser.add_argument("--rounds", type=int, default=1, help="how often to time each, for a noisy machine")
    parser.add_argument("--peer-atoms", type=int, default=1000, help="the largest size for the peers; 0 for none")
    parser.add_argument("--element", choices=contenders.LATTICE_CONSTANTS, default="Si")
    parser.add_argument("--structures", nargs="+", choices=contenders.STRUCTURES, default=contenders.STRUCTURES)
    parser.add_argument("--peers", nargs="*", choices=(AUTHORS, SYMMETRIX), default=(AUTHORS, SYMMETRIX))
    parser.add_argument("--head")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--kernel", default="auto")
    parser.add_argument("--device")
    parser.add_argument("--threads", type=int, help="for every side (default: every core)")
    parser.add_argument("--cpu-time", action="store_true", help="time the process's CPU, not the wall clock")
    parser.add_argument(
        "--mace-python",
        type=Path,
        default=HERE.parent / ".venv-mace" / "bin" / "python",
        help="one with mace-torch and symmetrix-xl",
    )
    parser.add_argument("--avx2", action="store_true", help="run both sides without AVX-512")
    parser.add_argument("--timeout", type=float, default=400, help="seconds for one model at one size")
    parser.add_argument("--output", type=Path, default=contenders.RESULTS)
    arguments = contenders.parse_arguments(parser, measure, MODELS)
    results, failures, environment = {}, 0, environment_for(arguments)
    for model in arguments.models:
        file, checkpoint, pythons = contest(model, arguments)
        for repeat in arguments.repeats:
            atoms = 8 * repeat**3
            runs = {side: [] for side in pythons if side == OURS or atoms <= arguments.peer_atoms}
            for side in [*runs] * arguments.rounds:  # in turn, so that all meet the machine's moods alike
                job = job_for(file, checkpoint, repeat, side, arguments)
                runs[side].append(contenders.run_apart(__file__, job, arguments.timeout, environment, pythons[side]))
            finished = {side: rounds for side, rounds in runs.items() if all(rounds)}
            failures += len(runs) - len(finished)
            for side, rounds in finished.items():
                results[model, side, atoms] = result = median_of(rounds, arguments.structures)
                line = f"{label(model, side):<48}{atoms:>7} atoms {result['memory'] / 2**30:6.2f} GiB"
                for structure in arguments.structures:
                    line += f"   {structure} {1e3 * result[structure]['time']:9.2f} ms"
                    if side != OURS and OURS in finished:
                        line += f" ({comparison(rounds, finished[OURS], structure)})"
                print(line, flush=True)
    arguments.output.mkdir(parents=True, exist_ok=True)
    write_tables(results, arguments)
    plot(results, arguments)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
