"""Relax structures in batches, into a database that an interrupted run resumes."""

import argparse
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from atomjit.cli.inputs import add_input_arguments, input_files, only_structure, read_inputs, say_passed_over
from atomjit.cli.messages import progress_bar, say, warn_about
from atomjit.cli.options import add_compute_options, add_model_option, load_model, positive_int
from atomjit.support.errors import WorkflowError
from atomjit.support.extras import require
from atomjit.workflows.relaxation.settings import OPTIMIZERS, Settings

if TYPE_CHECKING:
    from atomjit.potential.potential import Potential
    from atomjit.workflows.screening.run import Progress, Relaxer

SOME_FAILED = 3  # the exit status of a run that reached the end of its input, but not with every structure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    add = parser.add_argument
    add("--output", "-o", type=Path, required=True, help="OUT.db; or for one structure a .cif, .xyz or POSCAR")
    add("--fmax", type=float, default=Settings.fmax, help="largest force left, in eV/Å (default: %(default)s)")
    add("--steps", type=int, default=Settings.steps, help="most steps for one structure (default: %(default)s)")
    add("--optimizer", type=str.lower, choices=OPTIMIZERS, default=Settings.optimizer, help="(default: %(default)s)")
    add("--fixed-cell", action="store_true", help="move only the atoms")
    add("--pressure", type=float, default=Settings.pressure, help="target pressure in GPa (default: 0)")
    add("--keep-symmetry", action="store_true", help="stay in the starting space group")
    add("--symprec", type=float, default=Settings.symprec, help="tolerance for finding it, in Å (default: %(default)s)")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--workers", type=positive_int, metavar="N", help="share the cores among N local Dask workers")
    where.add_argument("--scheduler", metavar="ADDRESS", help="use the workers of a running Dask cluster")
    add_model_option(parser)
    add_compute_options(parser)


def run(arguments: argparse.Namespace) -> int:
    settings = Settings(**{name: getattr(arguments, name) for name in vars(Settings())})
    if arguments.workers or arguments.scheduler:
        require("dask", "Running on workers", "dask", "distributed")
    output = arguments.output.resolve()
    if output in [path.resolve() for path in arguments.files]:
        raise WorkflowError(f"{arguments.output} is both input and output. Choose another output.")
    if output.is_dir():
        raise WorkflowError(f"{arguments.output} is a folder. Name a file, such as {arguments.output / 'relaxed.db'}.")
    files = _without_results(
        [file for file in input_files(arguments.files) if file.resolve() != output], arguments.files
    )
    return (_to_database if arguments.output.suffix == ".db" else _to_file)(files, settings, arguments)


def _without_results(files: list[Path], named: list[Path]) -> list[Path]:
    """Earlier results that lie among the structures in a folder are no input, unless they are named too."""
    from atomjit.files.reading.database import holds_results

    results = list(filter(holds_results, files))
    if len(results) == len(files):
        return files
    explicit = {path.resolve() for path in named}
    unnamed = {file for file in results if file.resolve() not in explicit}
    say_passed_over(sorted(unnamed), "database(s) of earlier results, which are read only if named")
    return [file for file in files if file not in unnamed]


def _to_database(files: list[Path], settings: Settings, arguments: argparse.Namespace) -> int:
    from atomjit.files.reading import read_entries
    from atomjit.workflows.screening.database import open_results
    from atomjit.workflows.screening.run import mark_orphans, screen, survey

    # The readers' warnings are left for the last of the passes over the files.
    with warnings.catch_warnings(action="ignore"):
        total = sum(1 for _ in read_entries(files, arguments.format))
    potential = load_model(arguments.model, arguments)
    counts: Counter[str] = Counter()

    def report(progress: "Progress") -> None:
        counts["failed" if progress.error else "converged" if progress.converged else "unconverged"] += 1
        counts["resumed"] += progress.resumed
        warn_about(progress.label, *progress.warnings)
        if progress.error:
            say(f"{progress.label}: {progress.error}")
        bar.initial += progress.resumed  # keeps them out of the rate
        bar.update()

    with open_results(arguments.output, potential, settings) as results:
        with warnings.catch_warnings(action="ignore"):
            matches = survey(read_inputs(files, arguments.format), results)
        for place, sentence in mark_orphans(matches, results):
            warn_about(place, sentence)
        with _relaxer(potential, settings, arguments) as relaxer, progress_bar(total) as bar:
            started = time.perf_counter()
            screen(read_inputs(files, arguments.format), matches, results, relaxer, report)
            seconds = time.perf_counter() - started
    fresh = total - counts["resumed"]
    print(
        f"{arguments.output}: {counts['converged']} converged, {counts['unconverged']} not converged in "
        f"{settings.steps} steps, {counts['failed']} failed, of {total}.\n"
        f"{counts['resumed']} were already done; {fresh} took {seconds:.1f} s ({3600 * fresh / seconds:,.0f} an hour)."
    )
    return SOME_FAILED if counts["failed"] else 0


def _to_file(files: list[Path], settings: Settings, arguments: argparse.Namespace) -> int:
    from atomjit.files.writing import check_writable, poscar_groups, write_structure

    atoms = only_structure(files, arguments.format, "Write them to a database: --output OUT.db.")
    check_writable(atoms, arguments.output)
    groups = poscar_groups(files[0], arguments.format, atoms)
    with _relaxer(load_model(arguments.model, arguments), settings, arguments) as relaxer:
        [(_, outcome)] = [pair for finished in relaxer([(None, atoms)]) for pair in finished]
    warn_about(str(files[0]), *outcome.warnings)
    if outcome.error:
        raise WorkflowError(f"{files[0]}: {outcome.error}")
    write_structure(outcome.atoms, arguments.output, outcome.converged, outcome.steps, groups)
    print(
        f"{arguments.output}: {atoms.get_chemical_formula()} {'converged' if outcome.converged else 'NOT converged'} "
        f"in {outcome.steps} steps, energy {outcome.atoms.get_potential_energy():.5f} eV."
    )
    return 0


@contextmanager
def _relaxer(potential: "Potential", settings: Settings, arguments: argparse.Namespace) -> Iterator["Relaxer"]:
    if not (arguments.workers or arguments.scheduler):
        from atomjit.workflows.relaxation.relax import relax_stream

        yield partial(relax_stream, potential=potential, settings=settings)
        return
    from atomjit.workflows.screening.cluster import connect, relax_on_cluster, share_cores

    workers, threads = None, arguments.threads
    if arguments.workers:
        workers, threads = share_cores(arguments.workers, arguments.threads)
        if workers < arguments.workers:
            say(f"starting only {workers} worker(s), one for each core.")
    with connect(workers, arguments.scheduler) as client:
        if not client.nthreads():
            say("waiting for the cluster's first worker.")
        yield partial(relax_on_cluster, client=client, potential=potential, settings=settings, threads=threads)
