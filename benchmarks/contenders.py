"""What the speed benchmarks share: the calculators, the structures, and running one job in a process of its own."""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RESULTS = Path(__file__).parent / "results"
MODELS = ("nequix-mp-1", "sevennet-0")
LATTICE_CONSTANTS = {"Si": 5.43, "C": 3.567}  # Å
STRUCTURES = ("crystal", "disordered", "five-element")
DISORDER = 0.3 / 5.43  # of the lattice constant
# Keeps every library from AVX-512. atomjit's kernels follow NumPy's view of the CPU.
AVX2_ONLY = {
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def parse_arguments(parser: argparse.ArgumentParser, do_job=None, models=MODELS) -> argparse.Namespace:
    """Add the shared options and parse. A process started by `run_apart` does its job here, and exits."""
    parser.add_argument("--models", nargs="+", default=models, help="names or files")
    parser.add_argument(
        "--checkpoints",
        type=Path,
        default=os.environ.get("ATOMJIT_MODELS", Path(__file__).resolve().parents[2] / "shared" / "models"),
        help="a folder with the Nequix checkpoints; they are downloaded if it lacks them",
    )
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        print(json.dumps(do_job(arguments.job)))
        sys.exit()
    os.environ["ATOMJIT_MODELS"] = str(arguments.checkpoints)
    return arguments


def checkpoint_of(model: str) -> str:
    """Where the authors' calculator finds the weights."""
    from atomjit.models.locate import locate

    return str(locate(model))


def calculator(model: str, checkpoint: str | None, peer: bool, **options):
    """Ours, or the authors' own."""
    if peer:
        return authors_calculator(checkpoint, options.get("head"))
    from atomjit import JaxCalculator

    return JaxCalculator(model, **options)


def authors_calculator(checkpoint: str | Path, head: str | None = None):
    """In float32, and otherwise with its default settings."""
    checkpoint = str(checkpoint)
    if checkpoint.endswith((".nqx", ".pt")):
        from nequix.calculator import NequixCalculator

        return NequixCalculator(model_path=checkpoint, use_kernel=False)  # its kernel needs CUDA
    if checkpoint.endswith(".pth"):
        from sevenn.calculator import SevenNetCalculator

        return SevenNetCalculator(checkpoint, modal=head)
    if checkpoint.endswith(".nequip.zip"):
        from nequip.integrations.ase import NequIPCalculator

        return NequIPCalculator._from_saved_model(checkpoint, chemical_species_to_atom_type_map=True)
    from mace.calculators import MACECalculator

    return MACECalculator(Path(checkpoint), default_dtype="float32", head=head)


def symmetrix_calculator(checkpoint: str, numbers: list[int], head: str | None = None):
    """symmetrix-xl with its built-in contraction, because GCC 12 takes many minutes over the one that it generates."""
    from symmetrix import Symmetrix
    from symmetrix.extract_mace_data import extract_mace_data

    class BuiltInContraction(Symmetrix):
        def _configure_low_memory_operator_modules(self, **options):
            super()._configure_low_memory_operator_modules(**options | {"prefer_host_m0_plugin": False})

    with tempfile.TemporaryDirectory() as folder:
        extracted = Path(folder, "model.json")
        extracted.write_text(json.dumps(extract_mace_data(checkpoint, species=numbers, head=head)))
        return BuiltInContraction(str(extracted))


def diamond(element: str, repeat: int, structure: str = "crystal"):
    """One of `STRUCTURES`. The last has Li, O, Si, P and Fe at random on the disordered sites."""
    import numpy as np
    from ase.build import bulk

    constant = LATTICE_CONSTANTS[element]
    atoms = bulk(element, "diamond", a=constant, cubic=True).repeat(repeat)
    if structure != "crystal":
        atoms.rattle(DISORDER * constant, seed=1)
    if structure == "five-element":
        atoms.numbers = np.random.default_rng(0).permutation(np.resize([3, 8, 14, 15, 26], len(atoms)))
    return atoms


def time_steps(atoms, clock=time.perf_counter) -> list[float]:
    """Warm up for 20 steps or 1 s (at least 3 steps), then time 100 steps or 5 s."""
    import numpy as np

    random = np.random.default_rng(0)

    def run(most: int, seconds: float, least: int) -> list[float]:
        times: list[float] = []
        while len(times) < least or (len(times) < most and sum(times) < seconds):
            start = clock()
            atoms.rattle(1e-3, rng=random)
            atoms.get_potential_energy(), atoms.get_forces(), atoms.get_stress()
            times.append(clock() - start)
        return times

    run(20, 1, 3)
    return run(100, 5, 1)


def summary(times: list[float]) -> dict[str, float]:
    return {"time": statistics.median(times), "std": statistics.pstdev(times)}


def peak_memory() -> int:
    """In bytes. Linux's getrusage would include the parent's peak."""
    status = Path("/proc/self/status")
    if status.exists():
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def run_apart(
    script: str, job: dict, timeout: float, environment: dict[str, str] | None = None, python=sys.executable
) -> dict | None:
    """Run `script --job JSON` and return the JSON on its last line, or None after saying why there is none."""
    command = [python, script, "--job", json.dumps(job)]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=timeout, env=os.environ | (environment or {})
        )
    except subprocess.TimeoutExpired:
        print(f"{job}: no result in {timeout:g} s", file=sys.stderr)
        return None
    if done.returncode:
        print(f"{job}: failed with status {done.returncode}\n{done.stderr[-1000:]}", file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])
