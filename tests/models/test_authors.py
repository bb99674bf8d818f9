"""A conversion that passes through its adapter is still refused if the authors' calculator disagrees."""

import dataclasses

import numpy as np
import pytest
import torch
from ase.calculators.calculator import BaseCalculator

from atomjit.models import capture_process, sevennet
from atomjit.models.authors import compare_with_authors
from atomjit.models.families import SEVENNET
from atomjit.models.load import read_program
from atomjit.models.locate import locate
from atomjit.support.errors import ConversionError

pytestmark = pytest.mark.filterwarnings("ignore:No tensor product accelerator")


class Altered(BaseCalculator):
    """Gives a program's own results for its probes, with one of them scaled."""

    implemented_properties = ("energy", "forces", "stress")

    def __init__(self, program, name, factor):
        super().__init__()
        self.program, self.altered, self.factor = program, name, factor

    def calculate(self, atoms, properties, system_changes):
        (probe,) = (probe for probe in self.program.probes if np.array_equal(probe.positions, atoms.positions))
        self.results = {name: getattr(probe.expected, name) for name in self.implemented_properties}
        self.results[self.altered] = self.results[self.altered] * self.factor


@pytest.fixture(scope="module")
def program():
    return read_program("sevennet-0")


def test_the_report_names_the_calculator_that_was_compared(potential):
    assert f"The calculator of {potential.name[:6]} " in str(potential.report)


@pytest.mark.parametrize("name", Altered.implemented_properties)
def test_rounding_passes_and_a_small_error_does_not(program, name):
    assert "toy 1.0" in compare_with_authors(program, lambda: Altered(program, name, 1 + 1e-6), "toy 1.0")
    for factor in 1.001, np.nan:
        with pytest.raises(ConversionError, match=r"differs from the calculator of toy 1\.0 .* refused"):
            compare_with_authors(program, lambda factor=factor: Altered(program, name, factor), "toy 1.0")


def test_a_calculator_that_fails_is_not_taken_for_agreement(program):
    with pytest.raises(ConversionError, match=r"could not be checked.*ZeroDivisionError"):
        compare_with_authors(program, lambda: 1 / 0, "toy 1.0")


def test_an_adapter_that_reverses_the_edges_is_refused(monkeypatch):
    forward = sevennet.SevenNet.forward

    def reversed_edges(self, data):
        data.edge_index = torch.stack([data.edge_index[1], data.edge_index[0]])
        return forward(self, data)

    monkeypatch.setattr(sevennet.SevenNet, "forward", reversed_edges)
    with pytest.raises(ConversionError, match="differs from the calculator of sevenn"):
        capture_process.checked_program(SEVENNET, locate("sevennet-0"), "reversed", None)


def test_the_report_says_when_there_was_no_calculator(program, monkeypatch):
    monkeypatch.setattr("atomjit.interop.convert.capture", lambda *_, **__: program)
    family = dataclasses.replace(SEVENNET, authors="absent")
    notes = capture_process.checked_program(family, locate("sevennet-0"), "unchecked", None).notes
    assert notes[-1] == "Not compared with its authors' calculator, because absent was not installed"
