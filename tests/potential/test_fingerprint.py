from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch
import toys

from atomjit import load
from atomjit.interop.convert import capture
from atomjit.models.load import read_program
from atomjit.potential.fingerprint import fingerprint_of


def fingerprint(module):
    return fingerprint_of(capture(module, cutoff=toys.CUTOFF, elements=toys.ELEMENTS))


def shifted(silicon, finish=lambda self, data, features: features.sum(1) + self.shifts[data.z]):
    return toys.Pair(finish, shifts=torch.nn.Buffer(torch.tensor([0.0] * 14 + [silicon])))


def test_a_buffer_changes_the_fingerprint_and_another_graph_of_the_same_function_does_not():
    reworded = shifted(1.0, lambda self, data, x: (self.shifts[data.z, None] / 4 + x) @ x.new_ones(4))
    assert fingerprint(reworded) == fingerprint(shifted(1.0)) != fingerprint(shifted(1.0001))


def test_fingerprints_stay_the_same_in_every_release(sevennet):
    export = load(Path(__file__).parents[1] / "fixtures" / "format-1.atomjit")
    assert (export.fingerprint, sevennet.fingerprint) == (
        "6effb44f50867064b4282c873598b0ee",
        "6423c1dfd5eec384f3df008ceff2baee",
    )
    assert fingerprint_of(replace(read_program("sevennet-0"), name="copy", probes=())) == sevennet.fingerprint


@pytest.mark.slow
def test_two_heads_of_one_checkpoint_have_two_fingerprints():
    [path] = distribution("sevenn").locate_file("sevenn/pretrained_potentials/SevenNet_MF_0").glob("*.pth")
    assert len({fingerprint_of(read_program(path, head)) for head in ("PBE", "R2SCAN")}) == 2
