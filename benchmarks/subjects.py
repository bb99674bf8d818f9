"""One model of each family, and processes that run it: through atomjit, or through its authors' calculator.

The families' packages clash and change global state, so each side has a process of its own. It is this file, run as a
script, and answers one line of JSON with another.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import contenders
import numpy as np
import psutil
from ase import Atoms
from ase.build import bulk, molecule
from ase.io import jsonio

from atomjit.models.families import FAMILIES

NEWER_PYTHON = Path(__file__).resolve().parents[1] / ".venv-orb" / "bin" / "python"


@dataclass(frozen=True)
class Subject:
    family: str | None  # None for a module in networks.py, which `convert` takes
    source: str  # a published name; else a module in checkpoints/, a file in architectures.py or a network
    head: str | None = None
    settings: dict = field(default_factory=dict)  # for the checkpoint's `write`

    @property
    def python(self):
        return NEWER_PYTHON if self.family and sys.version_info < FAMILIES[self.family].python else sys.executable


SUBJECTS = {
    "tensornet": Subject("matgl-2", "tensornet-matpes-pbe"),
    "tensornet-4": Subject("matgl", "matgl", settings={"kind": "TensorNet", "equivariance_invariance_group": "SO(3)"}),
    "chgnet": Subject("chgnet", "chgnet-0.3.0"),
    "mattersim": Subject("mattersim", "mattersim"),
    "m3gnet": Subject("matgl", "matgl"),
    "orb": Subject("orb", "orb"),
    "pet": Subject("pet", "pet"),
    "uma": Subject("fairchem", "fairchem", "omat"),
    "ani": Subject("ani", "ani"),
    "ani-2x": Subject("ani", "ani-2x"),
    "allegro": Subject("nequip", "allegro"),
    "mace": Subject("mace", "mace-mpa-0.model"),
    "nequip": Subject("nequip", "nequip-small.nequip.zip"),
    "sevennet": Subject("sevennet", "sevennet-0"),
    "nequix": Subject("nequix", "nequix-mp-1"),
    **{name: Subject(None, name) for name in ("schnet", "painn", "gated", "attention")},
}


def cells(organic=False):
    """Small cells without symmetry, so that a wrong sign or order of edges shows."""
    corners = [(0, 0, 0), (0.5, 0.5, 0.5), (0.5, 0.5, 0), (0.5, 0, 0.5), (0, 0.5, 0.5)]
    perovskite = Atoms("SClO3" if organic else "SrTiO3", scaled_positions=corners, cell=[3.9] * 3, pbc=True)
    salt = bulk("NF" if organic else "NaCl", "rocksalt", a=4.4 if organic else 5.4, cubic=True)
    salt.set_cell(salt.cell @ [[1, 0.1, 0], [0, 1, 0.05], [0, 0, 0.95]], scale_atoms=True)
    frames = [perovskite, salt, molecule("CH3OH", vacuum=1.5, pbc=True)]
    for frame in frames:
        frame.rattle(0.1, seed=1)
    return frames


def results(calculator, atoms):
    atoms.calc = calculator
    return float(atoms.get_potential_energy()) / len(atoms), atoms.get_forces(), atoms.get_stress()


def differences(ours, theirs):
    """Rounding grows with the result, so differences are scaled down where forces pass 10 eV/Å or stress 1 eV/Å³."""
    scales = 1, max(1, np.abs(theirs[1]).max() / 10), max(1, np.abs(theirs[2]).max())
    return [float(np.abs(a - b).max() / scale) for a, b, scale in zip(ours, theirs, scales, strict=True)]


@contextlib.contextmanager
def side(python=sys.executable, family=None):
    """A function that calls a method of a `Worker`, in a new process that has the family's packages."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
    if family:
        with side(python) as call:
            environment["PYTHONPATH"] = os.pathsep.join(call("packages", family))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([python, __file__], stderr=log, env=environment, **pipes) as process,
    ):

        def call(method, *arguments):
            print(jsonio.encode([method, *arguments]), file=process.stdin, flush=True)
            if reply := process.stdout.readline():
                return jsonio.decode(reply, always_array=False)
            log.seek(0)
            raise RuntimeError(f"{method} failed:\n{log.read()[-4000:]}")

        try:
            yield call
        finally:
            process.kill()


@contextlib.contextmanager
def authors_side(name, folder, small=False):
    """Their side, and the path of the model's export."""
    subject, export = SUBJECTS[name], folder / f"{name}.atomjit"
    with side(subject.python, subject.family) as call:
        checkpoint = call("theirs", name, str(folder), small)
        with side(subject.python) as converter:
            converter("export", name, checkpoint, str(export), small)
        yield call, export


class Worker:
    def packages(self, family):
        from atomjit.models.install import install
        from atomjit.models.packages import require_packages, search_path
        from atomjit.support.errors import MissingExtraError

        try:
            require_packages(FAMILIES[family], family)
        except MissingExtraError:
            install(FAMILIES[family])
        return search_path(FAMILIES[family])

    def theirs(self, name, folder, small):
        """Returns what `load` is to be given."""
        from atomjit.models.catalogue import CATALOGUE

        subject, folder = SUBJECTS[name], Path(folder)
        if subject.family is None:
            networks = import_module("networks")
            self.calculator = networks.ModuleCalculator(*networks.build(subject.source, small))
            return None
        if subject.source in CATALOGUE:
            path = Path(contenders.checkpoint_of(subject.source))
        elif subject.source.isidentifier():
            path = import_module(f"checkpoints.{subject.source}").write(folder, small, **subject.settings)
        else:
            path = import_module("architectures").save(subject.source, folder)
        # In float32, as users run them. An adapter's own calculator may be in float64.
        if subject.family == "ani":
            self.calculator = import_module("checkpoints.ani").calculator(path, subject.head)
        elif subject.family in ("mace", "nequip", "nequix", "sevennet"):
            self.calculator = contenders.authors_calculator(path, subject.head)
        else:
            adapter = import_module(f"atomjit.models.{FAMILIES[subject.family].adapter}")
            self.calculator = adapter.build(path, subject.head).calculator()
        return subject.source if subject.source in CATALOGUE else str(path)

    def export(self, name, checkpoint, path, small):
        import atomjit

        if checkpoint:
            return atomjit.load(checkpoint, head=SUBJECTS[name].head).save(path)
        networks, elements = import_module("networks"), import_module("architectures").ELEMENTS
        module, forward = networks.build(SUBJECTS[name].source, small)
        return atomjit.convert(module, cutoff=networks.CUTOFF, elements=elements, forward=forward).save(path)

    def ours(self, model, head=None):
        from atomjit import JaxCalculator

        self.calculator = JaxCalculator(model, head=head)
        return str(self.calculator.potential.report)

    def results(self, frames):
        return [results(self.calculator, atoms) for atoms in frames]

    def predict(self, frames):
        """As `results`, but in one batch, which compiles once."""
        return [(r.energy / len(r.forces), r.forces, r.stress) for r in self.calculator.potential.predict(frames)]

    def errors(self, files):
        from accuracy import frame_errors
        from ase.io import read

        return [frame_errors(self.calculator.potential, read(file, ":")) for file in files]

    def start(self, atoms):
        """Warm up, and return the bytes that a step holds at its peak, above what the process held before."""
        self.atoms, self.random = atoms, np.random.default_rng(0)
        trim = ctypes.CDLL(None).malloc_trim
        trim(0)
        before = psutil.Process().memory_info().rss
        self.steps(0)
        trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak, which may be the compiler's
        self.steps(0)
        return contenders.peak_memory() - before

    def steps(self, seconds):
        """The CPU time of each step, for that long but at least once."""
        times = []
        while not times or sum(times) < seconds:
            self.atoms.rattle(1e-3, rng=self.random)
            start = time.process_time()
            results(self.calculator, self.atoms)
            times.append(time.process_time() - start)
        return times


if __name__ == "__main__":
    replies, worker = os.fdopen(os.dup(1), "w"), Worker()
    os.dup2(2, 1)  # packages print
    for line in sys.stdin:
        method, *arguments = jsonio.decode(line, always_array=False)
        print(jsonio.encode(getattr(worker, method)(*arguments)), file=replies, flush=True)
