"""Other people's models beside their own calculators: the largest differences, and the speed ratio at 64 atoms.

Each family runs in a process of its own, because their packages change global state. The MACE rows need an
environment with atomjit[mace]: run this script with that environment's Python.
"""

import argparse
import functools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from importlib import import_module
from pathlib import Path

import architectures
import ase.io
import contenders
import numpy as np
import torch
from architectures import ELEMENTS
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT
from ase.stress import full_3x3_to_voigt_6_stress

import atomjit

ROOT = Path(__file__).resolve().parents[1]


def example(name):
    sys.path.append(str(ROOT / "examples"))
    return import_module(f"convert_{name}")


class ModuleCalculator(Calculator):
    """Eager PyTorch behind ASE, for modules whose authors provide no calculator."""

    implemented_properties = ("energy", "forces", "stress")

    def __init__(self, energy, cutoff):
        super().__init__()
        self.energy, self.cutoff = energy, cutoff

    def calculate(self, atoms=None, properties=None, system_changes=None):
        from torch_geometric.data import Data
        from vesin import ase_neighbor_list

        super().calculate(atoms)
        receivers, senders, shifts = (torch.tensor(a.astype(int)) for a in ase_neighbor_list("ijS", atoms, self.cutoff))
        positions = torch.tensor(atoms.positions, requires_grad=True)
        strain = torch.zeros(3, 3, dtype=torch.float64, requires_grad=True)
        vectors = positions[senders] - positions[receivers] + shifts.double() @ torch.tensor(atoms.cell.array)
        data = Data(
            z=torch.tensor(atoms.numbers),
            edge_index=torch.stack([senders, receivers]),
            edge_vec=(vectors + vectors @ strain).float(),
            batch=torch.zeros(len(atoms), dtype=torch.long),
        )
        energy = self.energy(data).sum()
        gradient, virial = (part.numpy() for part in torch.autograd.grad(energy, [positions, strain]))
        stress = full_3x3_to_voigt_6_stress(virial) / atoms.get_volume()
        self.results = {"energy": energy.item(), "forces": -gradient, "stress": stress}


def schnet(folder, shared):
    from torch_geometric.nn.models import SchNet

    model, adapter = SchNet(cutoff=5.0), example("schnet")
    return adapter.convert(model, ELEMENTS), ModuleCalculator(lambda data: adapter.forward(model, data), 5.0)


def message_passing(folder, shared):
    model = example("message_passing").Network()
    return atomjit.convert(model, cutoff=5.0, elements=ELEMENTS), ModuleCalculator(model, 5.0)


def nequix_torch(folder, shared):
    from nequix.calculator import NequixCalculator

    peer = NequixCalculator(model_path=shared / "models" / "nequix-mp-1.pt", backend="torch", use_kernel=False)
    return example("nequix_torch").convert(peer.model, peer.config["atomic_numbers"]), peer


def random_weights(file, head, folder, shared):
    path = architectures.save(file, folder)
    return atomjit.load(path, head=head), contenders.authors_calculator(path, head)


def sevennet_fine_tuned(folder, shared):
    """SevenNet-0 after one epoch of its authors' training command on copper labelled by ASE's EMT."""
    from sevenn.calculator import SevenNetCalculator
    from sevenn.main import sevenn as train
    from sevenn.util import load_checkpoint
    from yaml import safe_dump

    frames = [bulk("Cu", a=a).repeat((2, 1, 1)) for a in (3.5, 3.7)]
    for frame in frames:
        frame.rattle(0.1)
        frame.calc = EMT()
        frame.get_stress()
    ase.io.write(folder / "copper.extxyz", frames)
    settings = load_checkpoint("7net-0").yaml_dict("continue")
    settings["train"].update(epoch=1, per_epoch=1, optim_param={"lr": 1e-3})
    settings["train"]["continue"].update(reset_optimizer=True, reset_scheduler=True, reset_epoch=True)
    data = str(folder / "copper.extxyz")
    settings["model"].update(conv_denominator="avg_num_neigh")
    settings["data"].update(shift="per_atom_energy_mean", scale="force_rms")  # replaced by the checkpoint's
    settings["data"].update(batch_size=2, load_trainset_path=data, load_validset_path=data)
    (folder / "input.yaml").write_text(safe_dump(json.loads(json.dumps(settings))))
    parser = argparse.ArgumentParser()
    train.cmd_parser_train(parser)
    train.run(parser.parse_args([str(folder / "input.yaml"), "--working_dir", str(folder)]))
    return atomjit.load(folder / "checkpoint_1.pth"), SevenNetCalculator(folder / "checkpoint_1.pth")


def named(name, head, folder, shared):
    return atomjit.load(name, head=head), contenders.authors_calculator(contenders.checkpoint_of(name), head)


BUILDERS = (schnet, message_passing, nequix_torch, sevennet_fine_tuned)
FAMILIES = {builder.__name__.replace("_", "-"): builder for builder in BUILDERS} | {
    "mace-mp-0": functools.partial(random_weights, "mace-mp-0.model", None),
    "mace-mpa-0": functools.partial(random_weights, "mace-mpa-0.model", None),
    "mace-mh-1": functools.partial(random_weights, "mace-mh-1.model", None),
    "mace-two-heads": functools.partial(random_weights, "mace-two-heads.model", "r2scan"),
    "nequip": functools.partial(random_weights, "nequip-small.nequip.zip", None),
    "nequip-l": functools.partial(random_weights, "nequip-l.nequip.zip", None),
    "sevennet-mf-ompa": functools.partial(random_weights, "sevennet-mf-ompa.pth", "mpa"),
    "sevennet-multi-modal": functools.partial(named, "sevennet-mf-0", "R2SCAN"),
    **{name: functools.partial(named, name, None) for name in ("sevennet-0", "sevennet-0_22may2024", "sevennet-l3i5")},
}


def structures():
    """Small cells without symmetry, so that a wrong sign or order of edges shows."""
    corners = [(0, 0, 0), (0.5, 0.5, 0.5), (0.5, 0.5, 0), (0.5, 0, 0.5), (0, 0.5, 0.5)]
    perovskite = Atoms("SrTiO3", scaled_positions=corners, cell=[3.9] * 3, pbc=True)
    salt = bulk("NaCl", "rocksalt", a=5.4, cubic=True)
    salt.set_cell(salt.cell @ [[1, 0.1, 0], [0, 1, 0.05], [0, 0, 0.95]], scale_atoms=True)
    frames = [perovskite, salt, molecule("CH3OH", vacuum=1.5, pbc=True)]
    for frame in frames:
        frame.rattle(0.1, seed=1)
    return frames


def results(calculator, atoms):
    atoms.calc = calculator
    return atoms.get_potential_energy() / len(atoms), atoms.get_forces(), atoms.get_stress()


def differences(ours, theirs):
    """Rounding grows with the result, so differences are scaled down where forces pass 10 eV/Å or stress 1 eV/Å³."""
    scales = 1, max(1, np.abs(theirs[1]).max() / 10), max(1, np.abs(theirs[2]).max())
    return [np.abs(a - b).max() / scale for a, b, scale in zip(ours, theirs, scales, strict=True)]


def step_ms(calculator):
    atoms, times = bulk("Si", a=5.43, cubic=True).repeat(2), []
    while len(times) < 8 or sum(times[3:]) < 2:
        atoms.rattle(1e-3, seed=len(times))
        start = time.perf_counter()
        results(calculator, atoms)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[3:])


def measure(family, folder, shared, timed, file=None):
    torch.manual_seed(0)
    potential, peer = FAMILIES[family](folder, shared)
    calculator = atomjit.JaxCalculator(potential)
    frames = ase.io.read(file, ":") if file else structures()
    ours, theirs = ([results(side, frame.copy()) for frame in frames] for side in (calculator, peer))
    row = {"family": family, "report": str(potential.report)}
    row["fused"] = sum(map(int, re.findall(r"(\d+) convolution\(s\): fused", row["report"])))
    row["largest_force"] = max(float(np.abs(forces).max()) for _, forces, _ in theirs)
    worst = np.max([differences(*pair) for pair in zip(ours, theirs, strict=True)], axis=0)
    row |= zip(("energy", "forces", "stress"), worst.tolist(), strict=True)
    with ase.io.Trajectory(folder / f"{family}.traj", "w") as record:  # the peer's results, to check an export against
        for frame, (energy, forces, stress) in zip(frames, theirs, strict=True):
            record.write(frame, energy=energy * len(frame), forces=forces, stress=stress)
    if timed:
        row["ms"], row["peer_ms"] = step_ms(calculator), step_ms(peer)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="+", choices=FAMILIES, metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared", help="holds models/nequix-mp-1.pt")
    parser.add_argument("--structures", type=Path, help="compare on this file's crystals, not the three built in")
    parser.add_argument("--parity-only", action="store_true")
    parser.add_argument("--here", type=Path, metavar="FOLDER", help="run in this process, and keep the files in FOLDER")
    arguments = parser.parse_args()
    if arguments.here:
        warnings.simplefilter("ignore")
        rows = [
            measure(name, arguments.here, arguments.shared, not arguments.parity_only, arguments.structures)
            for name in arguments.families
        ]
        (arguments.here / "rows.json").write_text(json.dumps(rows))
        return
    options = ["--shared", arguments.shared, *["--parity-only"] * arguments.parity_only]
    options += ["--structures", arguments.structures] if arguments.structures else []
    for family in arguments.families:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, __file__, family, "--here", folder, *options]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            (row,) = json.loads(Path(folder, "rows.json").read_text())
        line = f"{family}: {row['energy']:.0e} eV/atom, {row['forces']:.0e} eV/Å, {row['stress']:.0e} eV/Å³"
        line += f" (forces up to {row['largest_force']:.1f} eV/Å); {row['fused']} convolutions fused"
        if "ms" in row:
            line += f"; {row['ms']:.1f} ms against {row['peer_ms']:.0f}, {row['peer_ms'] / row['ms']:.1f}×"
        print(line, flush=True)


if __name__ == "__main__":
    main()
