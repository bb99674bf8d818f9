"""Time a step through ASE by the matbench-speed protocol, beside the model authors' own calculators."""

import argparse
import csv
import statistics
import sys
from pathlib import Path

import contenders

COLUMNS = ["model", "num_atoms", "atom_name", "lattice_constant", "time", "std", "precision", "gpu"]
STRUCTURES = ("crystal", "disordered")


def measure(job: dict) -> dict:
    if job["threads"]:
        from atomjit.support.threads import configure_process

        configure_process(job["threads"])
    calculator = contenders.calculator(job["model"], job["checkpoint"], job["peer"], **job["options"])
    result = {"gpu": "none"}
    for structure in job["structures"]:
        atoms = contenders.diamond(job["element"], job["repeat"], structure == "disordered")
        atoms.calc = calculator
        result[structure] = contenders.summary(contenders.time_steps(atoms))
    if "jax" in sys.modules and job["options"].get("device") != "cpu":
        device = sys.modules["jax"].devices()[0]
        result["gpu"] = device.device_kind if device.platform == "gpu" else "none"
    elif "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        result["gpu"] = sys.modules["torch"].cuda.get_device_name()
    return result | {"memory": contenders.peak_memory()}


def label(model: str, peer: bool) -> str:
    return f"{Path(model).stem} ({'authors' if peer else 'atomjit'})"


def job_for(model: str, repeat: int, peer: bool, arguments: argparse.Namespace) -> dict:
    return {
        "model": model,
        "repeat": repeat,
        "peer": peer,
        "element": arguments.element,
        "structures": arguments.structures,
        "options": {name: getattr(arguments, name) for name in ("dtype", "kernel", "device")},
        "checkpoint": peer and contenders.checkpoint_of(model),
        "threads": not peer and arguments.threads,
    }


def median_of(rounds: list[dict], structures: list[str]) -> dict:
    """For each structure the median time and deviation over the rounds, and the highest peak of memory."""
    times = {
        structure: {key: statistics.median(one[structure][key] for one in rounds) for key in ("time", "std")}
        for structure in structures
    }
    return {**times, "gpu": rounds[0]["gpu"], "memory": max(one["memory"] for one in rounds)}


def ratio_text(theirs: list[dict], ours: list[dict], structure: str) -> str:
    slow, fast = ([one[structure]["time"] for one in rounds] for rounds in (theirs, ours))
    each = [a / b for a, b in zip(slow, fast, strict=True)]
    spread = f", rounds {min(each):.0f} to {max(each):.0f}" if len(each) > 1 else ""
    return f"{statistics.median(slow) / statistics.median(fast):.0f}×{spread}"


def write_tables(results: dict, arguments: argparse.Namespace) -> None:
    constant = contenders.LATTICE_CONSTANTS[arguments.element]
    for structure in arguments.structures:
        name = "speed.csv" if structure == "crystal" else f"speed-{structure}.csv"
        with open(arguments.output / name, "w", newline="") as file:
            table = csv.writer(file)
            table.writerow(COLUMNS)
            for (model, peer, atoms), result in results.items():
                milliseconds = (f"{1e3 * result[structure][key]:.4f}" for key in ("time", "std"))
                precision = "float32" if peer else arguments.dtype
                table.writerow(
                    [label(model, peer), atoms, arguments.element, constant, *milliseconds, precision, result["gpu"]]
                )
    with open(arguments.output / "memory.csv", "w", newline="") as file:
        rows = ([label(model, peer), atoms, result["memory"]] for (model, peer, atoms), result in results.items())
        csv.writer(file).writerows([["model", "num_atoms", "peak_bytes"], *rows])


def plot(results: dict, arguments: argparse.Namespace) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 * len(arguments.models), 3.2), layout="constrained")
    panels = figure.subplots(1, len(arguments.models), sharey=True, squeeze=False)[0]
    structure = arguments.structures[0]
    for model, axes in zip(arguments.models, panels, strict=True):
        ours, theirs = (
            {n: 1e3 * r[structure]["time"] for (m, p, n), r in results.items() if (m, p) == (model, peer)}
            for peer in (False, True)
        )
        for times, name, colour in ((theirs, "authors' calculator", "tab:gray"), (ours, "atomjit", "tab:blue")):
            axes.loglog(list(times), list(times.values()), "o-", color=colour, label=name)
        for atoms in ours.keys() & theirs.keys():
            middle = (ours[atoms] * theirs[atoms]) ** 0.5
            axes.text(
                atoms, middle, f"{theirs[atoms] / ours[atoms]:.0f}×", ha="center", color="tab:blue", weight="bold"
            )
        axes.set(title=Path(model).stem, xlabel=f"{arguments.element} atoms")
        axes.set_xticks(list(ours), map(str, ours))
        axes.minorticks_off()
        axes.margins(0.1)
    panels[0].set_ylabel("ms a step")
    panels[0].legend(frameon=False)
    figure.savefig(arguments.output / "speed.png", dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", nargs="+", type=int, default=[1, 2, 3, 5], help="n, for 8 n³ atoms")
    parser.add_argument("--rounds", type=int, default=1, help="how often to time each, for a noisy machine")
    parser.add_argument("--peer-atoms", type=int, default=1000, help="the largest size for the peers; 0 for none")
    parser.add_argument("--element", choices=contenders.LATTICE_CONSTANTS, default="Si")
    parser.add_argument("--structures", nargs="+", choices=STRUCTURES, default=STRUCTURES)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--kernel", default="auto")
    parser.add_argument("--device")
    parser.add_argument("--threads", type=int, help="for atomjit (default: every core)")
    parser.add_argument("--avx2", action="store_true", help="run both sides without AVX-512")
    parser.add_argument("--timeout", type=float, default=400, help="seconds for one model at one size")
    parser.add_argument("--output", type=Path, default=contenders.RESULTS)
    arguments = contenders.parse_arguments(parser, measure)
    results, failures = {}, 0
    environment = contenders.AVX2_ONLY if arguments.avx2 else None
    for model in arguments.models:
        for repeat in arguments.repeats:
            atoms = 8 * repeat**3
            runs = {peer: [] for peer in ([False, True] if atoms <= arguments.peer_atoms else [False])}
            for peer in [*runs] * arguments.rounds:  # in turn, so that both meet the machine's moods alike
                job = job_for(model, repeat, peer, arguments)
                runs[peer].append(contenders.run_apart(__file__, job, arguments.timeout, environment))
            finished = {peer: rounds for peer, rounds in runs.items() if all(rounds)}
            failures += len(runs) - len(finished)
            for peer, rounds in finished.items():
                results[model, peer, atoms] = result = median_of(rounds, arguments.structures)
                line = f"{label(model, peer):<24}{atoms:>7} atoms {result['memory'] / 2**30:6.2f} GiB"
                for structure in arguments.structures:
                    line += f"   {structure} {1e3 * result[structure]['time']:9.2f} ms"
                    if peer and False in finished:
                        line += f" ({ratio_text(rounds, finished[False], structure)})"
                print(line, flush=True)
    arguments.output.mkdir(parents=True, exist_ok=True)
    write_tables(results, arguments)
    plot(results, arguments)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
