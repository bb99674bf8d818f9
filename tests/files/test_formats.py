"""One small file for each kind of thing that a reader gets wrong."""

import gzip
import json
import sqlite3
import tracemalloc

import ase.db
import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.spacegroup import crystal
from hypothesis import given
from hypothesis import strategies as st

from atomjit.files.reading import find_files, read_entries, read_structures
from atomjit.support.errors import StructureError


def cif(sites, extra="", columns="label fract_x fract_y fract_z", cell=(5.43, 5.43, 5.43, 90, 90, 90)):
    tags = ("length_a", "length_b", "length_c", "angle_alpha", "angle_beta", "angle_gamma")
    head = "".join(f"_cell_{tag} {value}\n" for tag, value in zip(tags, cell, strict=True))
    return f"data_x\n{head}{extra}\nloop_\n" + "".join(f"_atom_site_{name}\n" for name in columns.split()) + sites


def poscar(title, header, sites="0 0 0\n.5 .5 .5\n.5 0 0\n"):
    return f"{title}\n1.0\n4 0 0\n0 4 0\n0 0 4\n{header}\n{sites}"


def lammps(sections, atoms="Atoms\n\n1 1 0 0 0\n2 2 1 1 1\n"):
    return f"title\n\n2 atoms\n2 atom types\n0 4 xlo xhi\n0 4 ylo yhi\n0 4 zlo zhi\n\n{sections}\n\n{atoms}"


def pdb(name, residue="LIG", occupancy=1.0):
    return f"ATOM      1 {name} {residue}     1       0.000   0.000   0.000{occupancy:6.2f}  0.00\n"


def gro(*sites):
    rows = "".join("    1{:5}{:>5}    1   0.000   0.000   0.000\n".format(*site.split()) for site in sites)
    return f"title\n{len(sites)}\n{rows}2 2 2\n"


def molfile(symbols, bonds=(), dimensions="3D"):
    rows = [f"{x:10.4f}    0.0000    0.0000 {symbol:3} 0  0\n" for x, symbol in enumerate(symbols.split())]
    head = f"\n{dimensions:>22}\n\n{len(rows):3}{len(bonds):3}  0  0  0  0  0  0  0  0999 V2000\n"
    return head + "".join(rows) + "".join(f"{first:3}{second:3}  1  0\n" for first, second in bonds) + "M  END\n"


def dump(columns, row):
    box = "ITEM: BOX BOUNDS pp pp pp\n" + "0 4\n" * 3
    return f"ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n1\n{box}ITEM: ATOMS {columns}\n{row}\n"


def pymatgen(*species, **properties):
    site = {"abc": [0, 0, 0], "species": [{"element": e, "occu": o} for e, o in species], "properties": properties}
    return {"lattice": {"matrix": (3 * np.eye(3)).tolist()}, "sites": [site]}


FD3M = "_symmetry_space_group_name_H-M 'F d -3 m{}'\n"
HEXAGONAL = (3.2, 3.2, 5.2, 90, 90, 120)
IRON = pymatgen(("Fe", 1))

READ = [
    ("origin1.cif", cif("Si 0 0 0", FD3M.format(" :1")), "Si8"),
    ("origin2.cif", cif("Si .125 .125 .125", FD3M.format(" :2")), "Si8"),
    ("z.cif", cif("Si .125 .125 .125", FD3M.format("") + "_chemical_formula_sum Si\n_cell_formula_units_Z 8"), "Si8"),
    ("number.cif", cif("Na 0 0 0\nCl .5 .5 .5", "_space_group_IT_number 225"), "Cl4Na4"),
    ("hall.cif", cif("Fe 0 0 0", "_symmetry_space_group_name_Hall '-I 4 2 3'"), "Fe2"),
    ("rhombohedral.cif", cif("Bi .23 .23 .23", "_space_group_IT_number 166", cell=(4.7,) * 3 + (57,) * 3), "Bi2"),
    ("rounded.cif", cif("Mg .33 .67 .25", "_symmetry_space_group_name_H-M P6_3/mmc", cell=HEXAGONAL), "Mg2"),
    ("capitals.cif", cif("CA1 0 0 0\nO1 .5 .5 .5"), "CaO"),
    ("hydroxyl.cif", cif("O1 0 0 0\nHO1 .2 0 0", "_chemical_formula_sum 'H O'"), "HO"),
    ("both-edges.cif", cif("Fe 0 0 0\nFe 1 0 0"), "Fe"),
    ("edited.cif", cif("K 0 0 0\nCl .5 .5 .5", "_chemical_formula_sum 'Cl Na'"), "ClK"),
    ("remarks.cif", "Saved by hand\n" + cif("Fe 0 0 0").replace("data_x", "data_my iron"), "Fe"),
    ("dotted.cif", cif("Fe 0 0 0").replace("_site_", "_site.").replace("_cell_", "_cell."), "Fe"),
    ("blocks.cif", "data_global\n_journal_year 2000\n" + cif("Fe 0 0 0\n") + cif("Ni 0 0 0"), "Fe Ni"),
    ("a.mcif", cif("Fe .1 0 0", "loop_\n_space_group_symop_magn_operation.xyz\nx,y,z,+1\n-x,-y,-z,-1"), "Fe2"),
    ("POSCAR.cif", cif("Fe 0 0 0"), "Fe"),
    ("POSCAR_potcar", poscar("", "Ti_pv/1a2b O ! names\n1 2 ! counts\nDirect"), "O2Ti"),
    ("POSCAR_formula", poscar("rutile TiO2", "1 2\nDirect"), "O2Ti"),
    ("POSCAR_bcc", poscar("BCC Fe", "3\nDirect"), "Fe3"),
    ("POSCAR_labels", poscar("Si C", "1 1\nDirect", "0 0 0 C\n.5d0 .5 .5 N\n"), "CN"),
    ("CONTCAR", poscar("x", "Fe\n1\nDirect", "0 0 0\n \n0.1 0.1 0.1\n"), "Fe"),
    ("gap.xyz", "1\n\nH 0 0 0\n\n\n1\n\nHe 0 0 0\n", "H He"),
    ("numbers.xyz", "3\nBob's \"best = guess\n8 0 0 0\nh1 1 0 0\nH2 0 1.0D+00 0\n", "H2O"),
    ("labels.lmp", lammps("Atom Type Labels\n\n1 Na\n2 Cl\n\nMasses\n\nNa 1\nCl 1"), "ClNa"),
    ("notes.data", lammps("Masses\n\n1 1.0 # Co\n2 1.0 # Ni"), "CoNi"),
    ("amber.data", lammps("Masses\n\n1 12.01 # CA\n2 1.008 # ho"), "CH"),
    ("rounded.data", lammps("Masses\n\n1 28\n2 16"), "OSi"),
    ("charge.data", lammps("Masses\n\n1 22.99\n2 35.45", "Atoms\n\n1 1 1.0 0 0 0\n2 2 -1.0 1 1 1\n"), "ClNa"),
    ("run.dump", dump("id element x y z", "1 Cu 0 0 0"), "Cu"),
    ("mass.dump", dump("id mass x y z", "1 63.546 0 0 0"), "Cu"),
    ("alpha.pdb", pdb("CA  ", "GLY") + pdb("HA2 ", "GLY"), "CH"),
    ("amber.pdb", "".join(pdb(name, "HIE") for name in (" N  ", " CA ", " C  ", "HE21")), "C2HN"),
    ("unknown.pdb", pdb("CL1 ", "UNK") + pdb(" C1 ", "UNK") + pdb("  Na", "UNK"), "CClNa"),
    ("charmm.gro", gro("SOD SOD", "CLA CLA", "K K", "CA CA"), "CaClKNa"),
    ("ligand.gro", gro("LIG C1", "LIG HO1", "LIG SI", "LIG BR2", "LIG Cl1"), "CHBrClSi"),
    ("run.gro", gro("NA NA") + gro("CL CL") + "\n\n\n", "Na Cl"),
    ("no-bonds.sdf", molfile("C O O") + "$$$$\n" + molfile("Ar") + "$$$$\n\n", "CO2 Ar"),
    ("run.vasp", poscar("x", "Fe\n1", "Direct configuration= 1\n0 0 0\n" * 2), "Fe Fe"),
    ("XDATCAR", "".join(poscar("", f"{name}\n1\nDirect configuration= 1", "0 0 0\n") for name in "KV"), "K V"),
    ("XDATCAR_npt", poscar("1 iron atom", "Fe\n1\nDirect configuration= 1", "0 0 0\n") * 2, "Fe Fe"),
    ("lammps.xyz", "1\nAtoms. Timestep: 0\nCu 0 0 0\n", "Cu"),
    ("authors.cif", cif("Fe 0 0 0", "loop_\n_publ_author_name\n_publ_author_address\nA B Müller\n"), "Fe"),
    ("title.cif", cif("Fe 0 0 0", "_title 'it's [unclosed\n_remark\n$two words\n_cell_measurement 9 K"), "Fe"),
    ("text.cif", cif("Fe 0 0 0", "_remark\n;\n_cell_length_a 9 9\nloop_\n;"), "Fe"),
    ("one-line.cif", cif("Fe 0 0 0", "_remark a _space_group_IT_number 229 # bcc"), "Fe2"),
    ("unquoted.cif", cif("Fe 0 0 0", "_symmetry_space_group_name_H-M I m -3 m # bcc"), "Fe2"),
    ("batch.json", json.dumps({"structures": [{"symbols": ["H"], "positions": [[0, 0, 0]], "model": "a"}]}), "H"),
    ("calcium.pdb", pdb("CA  ", " CA", occupancy=0), "Ca"),
    ("models.pdb", f"MODEL 1\n{pdb(' C  ')}ENDMDL\nMODEL 2\n{pdb(' N  ')}ENDMDL\nEND\n", "C N"),
    ("entries.json", json.dumps({"a": {"structure": IRON}, "b": pymatgen(("Ni", 1))}, indent=1), "Fe Ni"),
    ("lines.jsonl", f"{json.dumps(IRON)}\n{json.dumps(IRON)}\n", "Fe Fe"),
]
REFUSED = [
    ("origin.cif", cif("Si .125 .125 .125", FD3M.format("")), "two origin choices"),
    ("unknown.cif", cif("Si 0 0 0", "_symmetry_space_group_name_H-M Q99"), "'Q99' is not known"),
    ("group.cif", cif("Si .1 .2 .3", "loop_\n_symmetry_equiv_pos_as_xyz\nx,y,z\n-y,x,z"), "not a whole group"),
    ("shared.cif", cif("Fe 0 0 0\nNi 0 0 0"), "Fe and Ni share the site"),
    ("vacancy.cif", cif("Fe 0 0 0 0.9", columns="label fract_x fract_y fract_z occupancy"), "occupancy 0.9"),
    ("x-ray.cif", cif("O 0 0 0", "_chemical_formula_sum 'H2 O'"), "H atoms with no positions"),
    ("water.cif", cif("Wat1 0 0 0"), "water molecule"),
    ("comma.cif", cif("Fe 0,5 0 0"), "decimal point"),
    ("flat.cif", cif("Fe 0 0 0", cell=(3, 3, 3, 10, 10, 170)), "do not make a cell"),
    ("twice.cif", cif("Fe 0 0 0", "_cell_length_a 4"), "given twice"),
    ("POSCAR", poscar("my structure", "1 2\nDirect"), "no element names"),
    ("POSCAR", poscar("TiO2", "2 1\nDirect"), "no element names"),
    ("POSCAR", poscar("x", "Fe\n2\nDirect"), "2 atoms, but 3 lines"),
    ("POSCAR", poscar("x", "Fe\n99999999999\nDirect"), "but 3 lines"),
    ("POSCAR", poscar("x", "Fe\n3", "0.0 0 0\n.5 .5 .5\n.5 0 0\n"), "Direct or Cartesian"),
    ("POSCAR", poscar("x", "Fe\n3\nSelective\nDirect"), "three T or F"),
    ("short.xyz", "3\n\nO 0 0 0\nH 1 0 0\n", "3 atoms, but 2 follow"),
    ("long.xyz", "1\n\nO 0 0 0\nH 1 0 0\n", "more follow"),
    ("dummy.xyz", "1\n\nX 0 0 0\n", "not an element"),
    ("none.xyz", "0\n\n", "no atoms"),
    ("empty.xyz", "", "is empty"),
    ("blank.xyz", "\n", "no structure"),
    ("reduced.data", lammps("Masses\n\n1 1.0\n2 1.0"), "no element names"),
    ("argon-or-calcium.data", lammps("Masses\n\n1 40\n2 16"), "mass 40 does not"),
    ("united.data", lammps("Masses\n\n1 14.027\n2 15.035"), "no element names"),
    ("run.dump", dump("id type x y z", "1 1 0 0 0"), "no element names"),
    ("altloc.pdb", pdb(" C  ", occupancy=0.5), "partial occupancy"),
    ("chlorine.pdb", pdb(" CL "), "does not settle its element"),
    ("ligand.gro", gro("LIG C1", "LIG CL1"), "'CL1' in residue 'LIG' does not settle"),
    ("tip4p.gro", gro("SOL OW", "SOL HW1", "SOL MW"), "virtual site"),
    ("cut.gro", gro("K K", "K K").replace("2 2 2\n", ""), "no box follows"),
    ("joined.sdf", molfile("Ar") * 2, "not one whole molfile"),
    ("POSCARS", poscar("x", "Fe\n3\nDirect") * 2, "more structures follow"),
    ("XDATCAR", poscar("x", "Fe\n1", "\n0 0 0\n" * 2), "more structures follow"),
    ("united.dump", dump("id mass x y z", "1 15.035 0 0 0"), "masses do not single"),
    ("reduced.dump", dump("id mass x y z", "1 1 0 0 0"), "masses do not single"),
    ("water.mol", molfile("O"), "2 hydrogen atoms with no positions"),
    ("nano.data", lammps("Masses\n\n1 28\n2 16").replace("title", "units = nano"), "nano units"),
    ("forces.xyz", "1\n# CELL(abcABC): 4 4 4 90 90 90 forces{atomic_unit}\nH 0 0 0\n", "not positions"),
    ("metres.xyz", "1\n# CELL(abcABC): 4 4 4 90 90 90 positions{meter}\nH 0 0 0\n", "'meter' is not known"),
    ("quote.cif", cif("Fe 0 0 0", "_cell_volume 'open"), "line 8 is not valid CIF .*_cell_volume 'open"),
    ("stray.cif", cif("Fe 0 0 0\n_remark a\nNi .5 .5 .5"), "Ni .5 .5 .5"),
    ("nmr.cif", cif("C 0 0 0 1\nC 1 0 0 2", columns="label Cartn_x Cartn_y Cartn_z pdbx_PDB_model_num"), "models"),
    ("water.cif", cif("O HOH 0 0 0", columns="type_symbol label_comp_id Cartn_x Cartn_y Cartn_z"), "HOH has hydrogen"),
    ("alloy.json", json.dumps(pymatgen(("Fe", 0.5), ("Ni", 0.5))), "partial occupancy"),
    ("cut.json", json.dumps(IRON)[:50], "cannot be read as json"),
    ("notes.txt", "hello\n", "not recognised"),
    ("fake.xyz.gz", "1\n\nH 0 0 0\n", "Not a gzipped file"),
    ("text.db", "hello, this is no database\n" * 9, "not an ASE database"),
]


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, text, **options):
        (tmp_path / name).write_text(text)
        return list(read_structures(tmp_path / name, **options))

    return write_and_read


@pytest.mark.parametrize(("name", "text", "formulas"), READ, ids=[case[0] for case in READ])
def test_file_is_read_as_meant(read, name, text, formulas):
    assert [atoms.get_chemical_formula() for atoms in read(name, text)] == formulas.split()


@pytest.mark.parametrize(("name", "text", "cause"), REFUSED, ids=[case[0] for case in REFUSED])
def test_file_is_refused_with_its_name_and_the_cause(read, name, text, cause):
    with pytest.raises(StructureError, match=f"{name}: .*{cause}"):
        read(name, text)


@given(st.sampled_from(READ), st.data())
def test_damaged_file_raises_only_a_structure_error(tmp_path_factory, case, data):
    name, text, _ = case
    start = data.draw(st.integers(0, len(text)))
    path = tmp_path_factory.mktemp("damaged") / name
    path.write_bytes(text[:start].encode() + data.draw(st.binary(max_size=5)) + text[start + 7 :].encode())
    try:
        assert all(len(atoms) for atoms in read_structures(path))
    except StructureError as error:
        assert name in str(error)


@given(st.sampled_from([2, 14, 19, 62, 63, 139, 148, 194, 205, 225, 230]), st.integers(0, 1000))
def test_space_group_expands_as_in_ase(tmp_path_factory, number, seed):
    cell = (20, 20, 20, 90, 90, 120 if 143 <= number <= 194 else 90)
    site = (np.array([0.07, 0.19, 0.36]) + np.random.default_rng(seed).uniform(0, 0.02, 3)).round(5)
    path = tmp_path_factory.mktemp("group") / "a.cif"
    path.write_text(cif("C {} {} {}".format(*site), f"_space_group_IT_number {number}", cell=cell))
    [ours], theirs = read_structures(path), crystal("C", [site], spacegroup=number, cellpar=cell)
    assert sorted(ours.positions.round(5).tolist()) == sorted(theirs.positions.round(5).tolist())


def test_rounded_special_position_becomes_exact(read):
    [atoms] = read("a.cif", cif("Mg .3333 .6667 .25", "_space_group_IT_number 194", cell=HEXAGONAL))
    assert atoms.get_scaled_positions()[0] == pytest.approx([1 / 3, 2 / 3, 1 / 4], abs=1e-12)


def test_deuterium_is_heavy_hydrogen(read):
    [atoms] = read("a.cif", cif("Li 0 0 0\nD1 .5 .5 .5", "_chemical_formula_sum 'D Li'"))
    assert atoms.get_chemical_formula() == "HLi"
    assert atoms.get_masses() == pytest.approx([6.94, 2.014], abs=1e-3)


def test_lower_case_lattice_is_still_a_cell(read):
    [atoms] = read("a.xyz", '1\nlattice="3 0 0 0 3 0 0 0 3" material_id=a-1\nFe 0 0 0\n')
    assert atoms.pbc.all() and atoms.cell.volume == pytest.approx(27) and atoms.info == {"material_id": "a-1"}


@given(st.text("ab '\"[]{}", max_size=8))
def test_no_remark_hides_the_lattice(tmp_path_factory, remark):
    path = tmp_path_factory.mktemp("remark") / "a.xyz"
    path.write_text(f'1\nname=x{remark}x Lattice="3 0 0 0 3 0 0 0 3" by=Bo\'s\nFe 0 0 0\n')
    assert next(read_structures(path)).cell.volume == pytest.approx(27)


@pytest.mark.parametrize("comment", ["charge=-1", "name=Ann's charge=-1", "hydroxide, charge = -1"])
def test_charge_in_a_comment_line_is_kept(read, comment):
    assert read("a.xyz", f"2\n{comment}\nO 0 0 0\nH 1 0 0\n")[0].info["charge"] == -1


def test_ipi_header_without_units_is_in_bohr_with_a_note(read):
    with pytest.warns(UserWarning, match="it is bohr"):
        [atoms] = read("a.xyz", "1\n# CELL(abcABC): 10 10 10 90 90 90\nH 1 0 0\n")
    assert (atoms.cell[0, 0], atoms.positions[0, 0]) == pytest.approx((5.29177, 0.529177))


@pytest.mark.parametrize(
    ("text", "note"), [(molfile("C O H", [(1, 2), (2, 3)]), "3 more hydrogen"), (molfile("Ar", dimensions="2D"), "2D")]
)
def test_doubtful_molfile_gets_a_note(read, text, note):
    with pytest.warns(UserWarning, match=note):
        read("a.mol", text)


def test_box_of_zeros_is_no_cell(read):
    assert not read("a.gro", gro("K K").replace("2 2 2", "0 0 0"))[0].pbc.any()


def test_dummy_pdb_cell_is_no_cell(read):
    [atoms] = read("a.pdb", "CRYST1    1.000    1.000    1.000  90.00  90.00  90.00 P 1           1\n" + pdb(" C  "))
    assert not atoms.pbc.any()


def test_pw_input_with_lengths_in_angstrom_and_fixed_coordinates(read):
    namelists = '&control\noutdir="./out/"\n/\n&SYSTEM\nibrav=4, A=3.2, C=5.2, nat=1, ntyp=1\n/\n'
    [atoms] = read("scf.in", namelists + "atomic_positions {crystal}\nMg1 1/3 2/3 0.25 0 0 1 ! held\n")
    assert atoms.cell.cellpar() == pytest.approx(HEXAGONAL)
    assert atoms.get_scaled_positions()[0] == pytest.approx([1 / 3, 2 / 3, 1 / 4])
    assert atoms.constraints[0].mask.tolist() == [True, True, False]


def test_selective_dynamics_survives_any_spelling(read):
    [vasp] = read("POSCAR", poscar("x", "Fe\n2\nselective\ndirect", "0 0 0 .false. f F\n.5 .5 .5 t .TRUE. T\n"))
    [other] = read("a.json", json.dumps(pymatgen(("Fe", 1), selective_dynamics=[False] * 3)))
    assert repr(vasp.constraints) == repr(other.constraints) == "[FixAtoms(indices=[0])]"


def test_vasp4_elements_come_from_the_potcar(read, tmp_path):
    (tmp_path / "POTCAR").write_text("TITEL = PAW_PBE Zr_sv 04Jan2005\nTITEL = PAW_PBE S 06Sep2000\n")
    assert read("POSCAR", poscar("TiO2", "1 2\nDirect"))[0].get_chemical_formula() == "S2Zr"


def test_occupancies_that_ase_carried_along_are_refused(tmp_path):
    ase.io.write(tmp_path / "a.traj", Atoms("Fe", info={"occupancy": {"0": {"Fe": 0.6, "Ni": 0.4}}}))
    with pytest.raises(StructureError, match="partial occupancy"):
        list(read_structures(tmp_path / "a.traj"))


@pytest.mark.filterwarnings("ignore:.*unchecked")
@pytest.mark.parametrize(
    "name", ["a.traj", "a.db", "a.json", "a.xsf", "a.gen", "a.res", "XDATCAR", "a.cif", "a.cfg", "a.geom"]
)
def test_other_formats_that_ase_writes(tmp_path, name):
    written = bulk("NaCl", "rocksalt", 5.6)
    ase.io.write(tmp_path / name, written)
    paths = [(tmp_path / name).rename(tmp_path / f"x@0 {name}")]
    if name != "a.db":
        data = paths[0].read_bytes()
        paths.append(tmp_path / f"{name}.gz")
        resaved = data if name == "a.traj" else b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") + b"\r\n\r\n"
        paths[1].write_bytes(gzip.compress(resaved))
    for path in paths:
        [atoms] = read_structures(path)
        assert atoms.get_chemical_formula() == "ClNa"
        assert atoms.cell.cellpar() == pytest.approx(written.cell.cellpar(), abs=1e-4)
        assert atoms.get_distance(0, 1, mic=True) == pytest.approx(2.8, abs=1e-4)


@pytest.mark.filterwarnings("ignore:.*unchecked")
def test_bundle_trajectory_is_one_input_and_not_a_folder_of_them(tmp_path):
    ase.io.write(tmp_path / "run.bundle", [bulk("Cu"), bulk("Cu", a=4)], format="bundletrajectory")
    assert [atoms.get_chemical_formula() for atoms in read_structures(tmp_path)] == ["Cu", "Cu"]


def test_database_gives_every_row_with_its_keys(tmp_path):
    with ase.db.connect(tmp_path / "a.db") as database:
        for index in range(300):
            database.write(Atoms("H"), number=index)
    assert [atoms.info["number"] for atoms in read_structures(tmp_path / "a.db")] == list(range(300))


def test_foreign_sqlite_file_is_left_untouched(tmp_path):
    connection = sqlite3.connect(tmp_path / "a.db")
    connection.execute("CREATE TABLE notes (text)")
    connection.close()
    before = (tmp_path / "a.db").read_bytes()
    with pytest.raises(StructureError, match="not an ASE database"):
        list(read_structures(tmp_path / "a.db"))
    assert (tmp_path / "a.db").read_bytes() == before


def test_format_can_be_named(read):
    assert len(read("a.cif", "1\n\nH 0 0 0\n", format="xyz")) == 1
    with pytest.raises(StructureError, match="'cfi' is not a format"):
        read("a.cif", "", format="cfi")


def test_bad_frame_does_not_end_the_file(tmp_path):
    (tmp_path / "a.xyz").write_text("1\n\nH 0 0 0\n1\n\nQq 0 0 0\n1\n\nHe 0 0 0\n")
    _, bad, last = read_entries([tmp_path / "a.xyz"])
    with pytest.raises(StructureError, match="line 6 starts with 'Qq'"):
        bad.read()
    assert (last.frame, last.read().get_chemical_formula()) == (2, "He")


def test_files_are_found_once_in_order_and_in_subfolders(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    for name in ("c.xyz", "b/a.xyz", "._c.xyz", "README.md"):
        (tmp_path / name).write_text("text")
    files, skipped = find_files([tmp_path, tmp_path / "b" / ".." / "c.xyz"])
    assert (files, skipped) == ([tmp_path / "b/a.xyz", tmp_path / "c.xyz"], [tmp_path / "README.md"])
    with pytest.raises(StructureError, match="no such file"):
        find_files([tmp_path / "missing.cif"])


def test_long_file_is_never_held_in_memory(tmp_path):
    (tmp_path / "a.xyz").write_text(f"1\n{'x' * 1000}\nH 0 0 0\n" * 10_000)
    tracemalloc.start()
    count = sum(1 for _ in read_entries([tmp_path / "a.xyz"]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 10_000 and peak < 2e6
