"""Files that other people's programs wrote, against the manifest that comes with them."""

import gzip
import json

import ase.io
import numpy as np
import pytest

from atomjit.files.reading import find_files, read_structures
from atomjit.support.errors import StructureError

CAUSES = {
    "Ca2AlNbO6-partial-cod-2100513.cif": "partial occupancy",
    "Li10GeP2S12-partial.cif": "partial occupancy",
    "NH4Cl-implicit-h-cod-1011130.cif": "hydrogen atoms with no positions",
    "no-masses.lmp": "no element names",
    "MOF-5.pdb": "space group F m -3 m",
}
RESAVED = {
    "as it is": lambda data: data,
    "byte-order mark": lambda data: b"\xef\xbb\xbf" + data,
    "crlf": lambda data: data.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\r\n", b"\n").replace(b"\n", b"\r"),
    "trailing blank lines": lambda data: data + b"\n\n  \n\n",
    "no last newline": lambda data: data.rstrip(),
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "gzip": gzip.compress,
}


@pytest.fixture
def manifest(shared):
    folder = shared / "data" / "files"
    return {folder / entry["file"]: entry for entry in json.loads((folder / "manifest.json").read_text())["files"]}


@pytest.mark.parametrize("change", RESAVED)
def test_each_file_gives_its_formula_or_the_cause(manifest, change, tmp_path):
    folder = tmp_path / "my files@2"
    folder.mkdir()
    assert len(manifest) == 28
    for original, entry in manifest.items():
        path = folder / f"a b@1 {original.name}{'.gz' * (change == 'gzip')}"
        path.write_bytes(RESAVED[change](original.read_bytes()))
        if entry["formula"] == "ambiguous":
            with pytest.raises(StructureError, match=CAUSES[original.name]):
                list(read_structures(path))
            continue
        for atoms, clean in zip(read_structures(path), read_structures(original), strict=True):
            assert atoms.get_chemical_formula() == entry["formula"], original.name
            assert atoms == clean, original.name


@pytest.mark.filterwarnings("ignore")
def test_geometry_is_ases_wherever_ase_is_right(manifest):
    for path, entry in manifest.items():
        if entry["ase_read"] != "right":
            continue
        ours, theirs = list(read_structures(path))[-1], ase.io.read(path)
        assert ours.cell.array == pytest.approx(theirs.cell.array)
        assert (ours.pbc == theirs.pbc).all()
        assert len(ours.constraints) == len(theirs.constraints)
        both = ours + theirs
        gaps = both.get_all_distances(mic=True)[: len(ours), len(ours) :]
        assert gaps.min(axis=1).max() < 1e-6, path.name
        assert (theirs.numbers[gaps.argmin(axis=1)] == ours.numbers).all()


def test_bravais_lattice_and_alat_units(shared):
    [atoms] = read_structures(shared / "data/files/BN-ibrav2.in")
    assert atoms.cell.volume == pytest.approx(11.817, abs=1e-3)
    assert atoms.get_distance(0, 1, mic=True) == pytest.approx(3.6157 * np.sqrt(3) / 4, abs=1e-4)


def test_format_is_found_from_content_alone(manifest, tmp_path):
    for original, entry in manifest.items():
        if entry["formula"] != "ambiguous" and entry["format"] not in ("pdb", "pymatgen-json", "optimade-json"):
            (tmp_path / "structure.txt").write_bytes(original.read_bytes())
            assert next(read_structures(tmp_path / "structure.txt")).get_chemical_formula() == entry["formula"]


def test_folder_gives_every_structure_file_and_no_other(manifest, shared):
    files, skipped = find_files([shared / "data" / "files"])
    assert set(files) == set(manifest)
    assert [path.name for path in skipped] == ["manifest.json"]
