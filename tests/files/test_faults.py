"""Kinds of file that are easily misread. The inputs in faults/ are model-written."""

import re
import subprocess
import sys
import warnings
from pathlib import Path

import ase.io
import pytest
from ase.build import bulk
from hypothesis import given
from hypothesis import strategies as st

from atomjit.files.reading import read_structures
from atomjit.support.errors import StructureError

FAULTS = Path(__file__).parent / "faults"
KBR = {
    **dict.fromkeys(["ipi-cell.xyz", "ipi-bohr.xyz", "apostrophe.xyz", "voigt-stress.xyz", "request.json"], 1),
    **dict.fromkeys(["unquoted-remark.cif", "unquoted-group.cif", "dot-for-zero.cif"], 1),
    **dict.fromkeys(["XDATCAR_labelled", "XDATCAR_hashed"], 3),
}
OTHERS = {
    "brine.gro": (["H2ClNaO"], 20, None),
    "two-molecules.sdf": (["H2O", "HF"], 0, None),
    "hydroxide.sdf": (["HO"], 0, -1),
    "water-v3000.mol": (["H2O"], 0, None),
}
REFUSED = {
    "ethanol-no-h.mol": "6 hydrogen atoms with no positions",
    "water-no-h.pdb": "HOH has hydrogen atoms with no positions",
    "lammps-dump.xyz": "no element names",
    "mixture.cell": "partial occupancy",
    "abinit-repeat.in": r"'3\*4.0'.* convert it",
    "kbr-cp2k.inp": "not recognised.* convert it",
    "kbr-scaled-1.restart": "cp2k-restart .*'T'.* convert it",
    "fractions.cell": "'1/2'.* convert it",
    "zmatrix.gjf": "Z-matrix.* convert it",
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", KBR)
def test_potassium_bromide_is_the_same_however_written(name):
    frames = list(read_structures(FAULTS / name))
    assert len(frames) == KBR[name]
    for step, atoms in enumerate(frames, start=1):
        assert list(atoms.symbols) == ["K", "Br"] and atoms.pbc.all()
        assert atoms.cell.cellpar() == pytest.approx([4, 4, 4, 90, 90, 90], abs=1e-4)
        assert atoms.positions.ravel() == pytest.approx([0, 0, 0.04 * step * (len(frames) > 1), 2, 2, 2], abs=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", OTHERS)
def test_molecules_keep_their_elements_and_charge(name):
    formulas, side, charge = OTHERS[name]
    frames = list(read_structures(FAULTS / name))
    assert [atoms.get_chemical_formula() for atoms in frames] == formulas
    assert frames[0].cell.lengths() == pytest.approx([side] * 3) and frames[0].pbc.all() == bool(side)
    assert frames[0].info.get("charge") == charge


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", REFUSED)
def test_refusal_names_the_cause(name):
    with pytest.raises(StructureError, match=REFUSED[name]):
        list(read_structures(FAULTS / name))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*KBR, *OTHERS])
@given(data=st.data())
def test_lost_line_never_changes_an_element(tmp_path_factory, name, data):
    lines = (FAULTS / name).read_text().splitlines(keepends=True)
    del lines[data.draw(st.integers(0, len(lines) - 1))]
    path = tmp_path_factory.mktemp("lost") / name
    path.write_text("".join(lines))
    right = {symbol for atoms in read_structures(FAULTS / name) for symbol in atoms.symbols}
    try:
        assert all(set(atoms.symbols) <= right for atoms in read_structures(path))
    except StructureError as error:
        assert name in str(error)


def test_unchecked_format_gets_one_note_for_all_its_frames(tmp_path):
    ase.io.write(tmp_path / "a.xsf", [bulk("Cu")] * 3)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as notes:
        assert len(list(read_structures(tmp_path / "a.xsf"))) == 3
    [note] = notes
    assert re.fullmatch(".*a.xsf: xsf is read by ASE, unchecked.*", str(note.message))


def test_trajectories_that_ipi_writes_hold_the_structure_it_started_from(tmp_path):
    pytest.importorskip("ipi")
    start = bulk("SiC", "wurtzite", a=3.1, c=5.0)
    start.write(tmp_path / "start.xyz")
    outputs = """
        <trajectory filename="bohr">positions</trajectory>
        <trajectory filename="mixed">x_centroid{angstrom}</trajectory>
        <trajectory filename="pdb" format="pdb" cell_units="angstrom">positions{atomic_unit}</trajectory>
        <trajectory filename="ase" format="ase">positions</trajectory>
        <trajectory filename="speed">velocities</trajectory>
    </output>"""
    documented = re.search(r"```xml\n(.*?)```", (FAULTS.parents[2] / "docs/md-engines.md").read_text(), re.S)[1]
    # With no forces, so that no model is needed.
    free = re.sub(r"<ffsocket.*</ffsocket>", '<ffdirect name="model"><pes>gas</pes></ffdirect>', documented, flags=re.S)
    (tmp_path / "input.xml").write_text(free.replace("</output>", outputs))
    command = [sys.executable, Path(sys.executable).with_name("i-pi"), "input.xml"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    for name in ("run.bohr_0.xyz", "run.mixed.xyz", "run.pdb_0.pdb", "run.ase_0.extxyz"):
        frames = list(read_structures(tmp_path / name))
        assert len(frames) == 21 and list(frames[0].symbols) == list(start.symbols) and frames[0].pbc.all()
        assert frames[0].cell.array == pytest.approx(start.cell.array, abs=1e-3)
        assert frames[0].positions == pytest.approx(start.positions, abs=1e-3)
    with pytest.raises(StructureError, match="holds velocities, not positions"):
        list(read_structures(tmp_path / "run.speed_0.xyz"))
