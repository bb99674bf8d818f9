"""A model that reads charge and spin, through every interface. It is the export of format 3, `many_body.everything`."""

import json
import warnings
from pathlib import Path

import ase.db
import ase.io
import jax
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from serving import fields, serving

import atomjit
from atomjit.calculator.ipi import _Beads
from atomjit.cli.main import main
from atomjit.files.reading import read_structures
from atomjit.server.limits import Limits
from atomjit.server.parsing import _query
from atomjit.structures.charge import ignored_charge, state_of, stated_numbers
from atomjit.structures.needs import Needs
from atomjit.support.errors import StructureError

MODEL = Path(__file__).parents[1] / "fixtures" / "format-3.atomjit"
BOTH = Needs(charge=True, spin=True)


@pytest.fixture
def states():
    """One crystal in four states, with what PyTorch gave for each."""
    return ase.io.read(MODEL.with_suffix(".extxyz"), ":")


def energies(structures):
    return pytest.approx([atoms.get_potential_energy() for atoms in structures], abs=1e-4)


@pytest.mark.parametrize(
    ("info", "state"),
    [
        ({}, (0, 1)),
        ({"charge": np.array([-2.0]), "spin": "3"}, (-2, 3)),
        ({"Charge": -1, "MULT": 2, 7: "a key need not be text"}, (-1, 2)),
        ({"total_charge": 1, "charge": 1.0, "multiplicity": np.int64(2), "spin": None}, (1, 2)),
    ],
)
def test_the_ways_to_state_them(info, state):
    assert state_of(Atoms(info=info), BOTH) == state
    assert ignored_charge(Atoms(info=info), "model", BOTH) is None


@pytest.mark.parametrize(
    "info",
    [{"charge": value} for value in (0.5, "two", np.nan, True, [1, 0], 101, 10**400)]
    + [{"spin": 0}, {"spin": 1, "mult": 3}],
    ids=lambda info: str(info)[:30],
)
def test_what_is_no_charge_or_multiplicity_is_refused_only_where_it_is_read(info):
    with pytest.raises(StructureError, match=next(iter(info))):
        state_of(Atoms(info=info), BOTH)
    assert state_of(Atoms(info=info), Needs()) == (None, None)


def test_what_such_a_model_still_ignores_is_warned_of():
    assert "initial_magmoms" in ignored_charge(Atoms("O", magmoms=[2]), "model", BOTH)
    assert ignored_charge(Atoms("O", magmoms=[2], info={"spin": 3}), "model", BOTH) is None
    assert "as spin." in ignored_charge(Atoms(info={"charge": 1, "spin": 2}), "model", Needs(charge=True))


def test_files_give_the_multiplicity(tmp_path):
    (tmp_path / "a.xyz").write_text("1\nan ion, charge=1, Multiplicity: 4\nO 0 0 0\n")
    site = "    0.0000    0.0000    0.0000 O   0  0"
    (tmp_path / "b.mol").write_text(
        f"\n\n\n  1  0  0  0  0  0  0  0  0  0999 V2000\n{site}\nM  RAD  1   1   3\nM  END\n"
    )
    ase.db.connect(tmp_path / "c.db").write(Atoms("O"), data={"charge": -1, "spin": 2})
    found = [state_of(atoms, BOTH) for path in sorted(tmp_path.iterdir()) for atoms in read_structures(path)]
    assert found == [(1, 4), (0, 3), (-1, 2)]


def test_a_row_is_read_even_if_its_data_cannot_be(tmp_path):
    class Foreign:
        ase_objtype = "foreign"

        def todict(self):
            return {}

    ase.db.connect(tmp_path / "a.db").write(Atoms("O"), data={"extra": Foreign()}, spin=3)
    with pytest.warns(UserWarning, match="nor any charge"):
        assert [atoms.info for atoms in read_structures(tmp_path / "a.db")] == [{"spin": 3}]


@pytest.mark.parametrize("value", ["none", [1, [2]], {"Fe": 3}, torch.ones((), requires_grad=True)])
def test_an_odd_value_is_not_sent_to_a_server_whose_model_may_ignore_it(value):
    assert stated_numbers(Atoms(info={"charge": value, "spin": value})) == {}


def test_a_request_for_a_neutral_singlet_gets_no_warning():
    query = _query(fields(bulk("Si"), charge=0, spin=1), Limits())
    assert ignored_charge(query.atoms, "model") is None


def assert_follows_the_state(calculator, states):
    atoms = states[0].copy()
    atoms.calc = calculator
    with warnings.catch_warnings(action="error", category=UserWarning):
        for expected in [states[1], *states[::-1]]:
            atoms.info.update(expected.info)
            assert [atoms.get_potential_energy()] == energies([expected])
            np.testing.assert_allclose(atoms.get_forces(), expected.get_forces(), atol=2e-4)
    atoms.info["charge"] = np.array(1)
    atoms.get_forces()
    atoms.info["charge"] -= 2
    assert [atoms.get_potential_energy()] == energies([states[1]])
    # The module's table has no such row, and an index of -1 would take its last.
    for info, message in ({"charge": -6}, "from -5 to 9"), ({"charge": 1, "net_charge": 2}, "both"):
        atoms.info = info
        with pytest.raises(StructureError, match=message):
            atoms.get_forces()


@pytest.mark.slow
def test_a_change_of_charge_or_spin_alone_gives_a_new_result(states):
    calculator = atomjit.JaxCalculator(MODEL)
    assert_follows_the_state(calculator, states)
    with jax.enable_x64():  # the caller's mode must not change what the compiled step is given
        assert [calculator.get_potential_energy(states[2])] == energies([states[2]])


@pytest.mark.slow
def test_requests_uploads_and_the_remote_calculator(states):
    with serving("--model", MODEL) as server:
        assert_follows_the_state(atomjit.RemoteCalculator(server.url), states)
        batch = {"structures": [fields(atoms, **state_of(atoms, BOTH).info) for atoms in states]}
        replies = server.post(batch, "/predict/batch").json()["results"]
        replies.append(
            server.post(MODEL.with_suffix(".extxyz").read_bytes(), "/page/predict?name=a.xyz&frame=3").json()
        )
    assert [reply["energy"] for reply in replies] == energies([*states, states[3]])
    assert [(reply["charge"], reply["spin"]) for reply in replies[:4]] == [state_of(atoms, BOTH) for atoms in states]
    assert not any(reply["warnings"] or reply.get("notes") for reply in replies)


@pytest.mark.slow
def test_an_engines_beads_have_the_state_of_the_file(states):
    ion = states[3]
    results = _Beads(ion, atomjit.load(MODEL)).evaluate(ion.cell.array[None], ion.positions[None])
    assert [result.energy for result in results] == energies([ion])


@pytest.mark.slow
def test_predict_relax_and_phonons(states, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ase.io.write("in.extxyz", states)
    assert main(["predict", "in.extxyz", "--json", "--model", str(MODEL)]) == 0
    assert [json.loads(line)["energy"] for line in capsys.readouterr().out.splitlines()] == energies(states)

    relax = ["relax", "in.extxyz", "--output", "out.db", "--steps", "0", "--model", str(MODEL)]
    assert main(relax) == 0
    assert [row.energy for row in ase.db.connect("out.db").select(sort="frame")] == energies(states)
    ase.io.write("in.extxyz", states[::-1])  # the geometries are all the same, so only the states tell the rows apart
    assert main(relax) == 0
    assert [row.energy for row in ase.db.connect("out.db").select(sort="frame")] == energies(states[::-1])
    assert "ignores" not in capsys.readouterr().err
    states[0].info["charge"] = 3
    ase.io.write("in.extxyz", states[::-1])
    assert main(relax) != 0 and "has changed since it was relaxed" in capsys.readouterr().err

    ase.io.write("ion.extxyz", Atoms(bulk("Si"), info={"charge": 1}))
    assert main(["phonons", "ion.extxyz", "--output", "out", "--model", str(MODEL)]) != 0
    assert "neutral singlet" in capsys.readouterr().err
