"""The largest differences from their own calculators, for more kinds of e3nn checkpoint than families.py times.

Each family runs in a process of its own, because their packages change global state. The MACE rows need an
environment with atomjit[mace]: run this script with that environment's Python.
"""

import argparse
import functools
import json
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import architectures
import ase.io
import contenders
import networks
import numpy as np
import torch
from architectures import ELEMENTS
from ase.build import bulk
from ase.calculators.emt import EMT
from subjects import cells, differences, results

import atomjit

ROOT = Path(__file__).resolve().parents[1]


def network(name, folder, shared):
    module, forward = networks.build(name)
    potential = atomjit.convert(module, cutoff=networks.CUTOFF, elements=ELEMENTS, forward=forward)
    return potential, networks.ModuleCalculator(module, forward)


def nequix_torch(folder, shared):
    from nequix.calculator import NequixCalculator

    peer = NequixCalculator(model_path=shared / "models" / "nequix-mp-1.pt", backend="torch", use_kernel=False)
    return networks.example("nequix_torch").convert(peer.model, peer.config["atomic_numbers"]), peer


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


BUILDERS = (nequix_torch, sevennet_fine_tuned)
FAMILIES = {builder.__name__.replace("_", "-"): builder for builder in BUILDERS} | {
    "schnet": functools.partial(network, "schnet"),
    "message-passing": functools.partial(network, "attention"),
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


def measure(family, folder, shared, file=None):
    torch.manual_seed(0)
    potential, peer = FAMILIES[family](folder, shared)
    calculator = atomjit.JaxCalculator(potential)
    frames = ase.io.read(file, ":") if file else cells()
    ours, theirs = ([results(side, frame.copy()) for frame in frames] for side in (calculator, peer))
    row = {"family": family, "report": str(potential.report)}
    row["fused"] = sum(map(int, re.findall(r"(\d+) convolution\(s\): fused", row["report"])))
    row["largest_force"] = max(float(np.abs(forces).max()) for _, forces, _ in theirs)
    worst = np.max([differences(*pair) for pair in zip(ours, theirs, strict=True)], axis=0)
    row |= zip(("energy", "forces", "stress"), worst.tolist(), strict=True)
    with ase.io.Trajectory(folder / f"{family}.traj", "w") as record:  # the peer's results, to check an export against
        for frame, (energy, forces, stress) in zip(frames, theirs, strict=True):
            record.write(frame, energy=energy * len(frame), forces=forces, stress=stress)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="+", choices=FAMILIES, metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared", help="holds models/nequix-mp-1.pt")
    parser.add_argument("--structures", type=Path, help="compare on this file's crystals, not the three built in")
    parser.add_argument("--here", type=Path, metavar="FOLDER", help="run in this process, and keep the files in FOLDER")
    arguments = parser.parse_args()
    if arguments.here:
        warnings.simplefilter("ignore")
        rows = [measure(name, arguments.here, arguments.shared, arguments.structures) for name in arguments.families]
        (arguments.here / "rows.json").write_text(json.dumps(rows))
        return
    options = ["--shared", arguments.shared]
    options += ["--structures", arguments.structures] if arguments.structures else []
    for family in arguments.families:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, __file__, family, "--here", folder, *options]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            (row,) = json.loads(Path(folder, "rows.json").read_text())
        line = f"{family}: {row['energy']:.0e} eV/atom, {row['forces']:.0e} eV/Å, {row['stress']:.0e} eV/Å³"
        line += f" (forces up to {row['largest_force']:.1f} eV/Å); {row['fused']} convolutions fused"
        print(line, flush=True)


if __name__ == "__main__":
    main()
