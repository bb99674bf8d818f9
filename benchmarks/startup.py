"""Seconds from starting Python to the first forces, with warm caches, beside the authors' calculator."""

import argparse
import statistics
import sys
import time

import contenders


def first_forces(job: dict) -> dict:
    from ase import Atoms

    atoms = Atoms("Si2", [[0, 0, 0], [1.3, 1.4, 1.3]], cell=[[0, 2.7, 2.7], [2.7, 0, 2.7], [2.7, 2.7, 0]], pbc=True)
    contenders.calculator(job["model"], job["checkpoint"], job["peer"]).get_forces(atoms)
    return {"finished": time.time(), "torch": "torch" in sys.modules}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    arguments = contenders.parse_arguments(parser, first_forces)
    for model in arguments.models:
        times, torch, checkpoint = {False: [], True: []}, False, contenders.checkpoint_of(model)
        for peer in [False, True] * (1 + arguments.runs):
            start = time.time()
            if not (
                result := contenders.run_apart(__file__, {"model": model, "checkpoint": checkpoint, "peer": peer}, 300)
            ):
                return 1
            times[peer].append(result["finished"] - start)
            torch |= result["torch"] and not peer
        ours, theirs = (statistics.median(times[peer][1:]) for peer in (False, True))  # the first run fills the caches
        print(f"{model}: {ours:.2f} s against {theirs:.2f} s, {ours / theirs:.2f} of the time; imported torch: {torch}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
