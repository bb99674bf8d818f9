import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import ase.db
import ase.io
import numpy as np
import psutil
import pytest
from ase.build import bulk, fcc111, molecule
from ase.constraints import FixAtoms, FixCom, FixScaled
from ase.io import jsonio
from ase.neighborlist import neighbor_list

from atomjit import relax
from atomjit.cli.main import main
from atomjit.cli.relax import SOME_FAILED
from atomjit.files.reading import read_structures

pytestmark = pytest.mark.usefixtures("sevennet")
INPUTS = Path(__file__).parent / "inputs"
MANY = 320


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def crystals(count):
    structures = [bulk(("Si", "Ge", "C")[index % 3]) for index in range(count)]
    for index, atoms in enumerate(structures):
        atoms.rattle(0.01 * (1 + index % 7), seed=index)
        atoms.info["material_id"] = f"m-{index}"
    return structures


def rows(path="out.db"):
    return sorted(ase.db.connect(path, use_lock_file=False).select(), key=lambda row: (row.source, row.frame))


def run(*arguments, output="out.db"):
    return main(["relax", *arguments, "--output", output])


@contextmanager
def started(*arguments):
    """A real process, once it has stored some results but not all."""
    command = [sys.executable, "-m", "atomjit", "relax", *arguments, "--output", "out.db"]
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        while not (Path("out.db").exists() and rows()):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.02)
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()


@pytest.fixture(scope="module")
def many(sevennet, tmp_path_factory):
    """A file of many structures, and a check that a database holds the right result for each, once."""
    path = tmp_path_factory.mktemp("many") / "many.extxyz.gz"
    ase.io.write(path, crystals(MANY))
    expected = [outcome.atoms.get_potential_energy() for outcome in relax(read_structures(path), sevennet)]

    def check(count=MANY):
        assert [row.material_id for row in rows()] == [f"m-{index}" for index in range(count)]
        assert [row.energy for row in rows()] == pytest.approx(expected[:count], abs=1e-3)

    return str(path), check


def test_row_holds_results_settings_and_every_info_key(sevennet, capsys):
    [atoms] = crystals(1)
    atoms.info |= {"id": 7, "formula": "Si", "e-hull": 0.5, "code": "007", "steps": 99, "Fe": 1, "H2O": True}
    atoms.info |= {"tags": ["a", "b"], "grid": np.arange(3), "nested": {"x": None}, "external_tables": "x"}
    ase.io.write("in.traj", atoms)
    assert run("in.traj", "--fmax", "0.02") == 0
    [row], [expected] = rows(), relax(atoms, sevennet, fmax=0.02)
    assert (row.converged, row.steps, row.model, row.atomjit_format) == (True, expected.steps, "sevennet-0", 2)
    assert row.energy == pytest.approx(expected.atoms.get_potential_energy(), abs=1e-5)
    assert row.forces == pytest.approx(expected.atoms.get_forces(), abs=1e-5)
    assert row.stress == pytest.approx(expected.atoms.get_stress(), abs=1e-6)
    assert row.data["settings"]["fmax"] == 0.02
    assert (row.material_id, row.info_id, row.info_e_hull, row.info_steps, row.code) == ("m-0", 7, 0.5, 99, "'007'")
    np.testing.assert_equal(next(read_structures("out.db")).info, atoms.info)
    assert "1 converged, 0 not converged in 500 steps, 0 failed, of 1" in capsys.readouterr().out


def test_failures_are_recorded_and_replaced_once_the_input_is_mended(capsys):
    Path("in").mkdir()
    ase.io.write("in/a.extxyz", [bulk("Po", "sc", a=3.3), *crystals(1)])
    Path("in/b.xyz").write_text("2\n\nH 0 0 0\n")
    assert run("in", output="in/out.db") == SOME_FAILED
    unknown, good, unreadable = rows("in/out.db")
    assert "not trained on Po" in unknown.error and "cut short" in unreadable.error and good.converged
    assert "in/b.xyz: line 1" in capsys.readouterr().err

    ase.io.write("in/b.xyz", molecule("H2"))
    assert run("in", output="in/out.db") == SOME_FAILED
    assert ["error" in row for row in rows("in/out.db")] == [True, False, False]
    assert rows("in/out.db")[1].mtime == good.mtime


@pytest.mark.filterwarnings("ignore:invalid value")
def test_no_structure_is_too_odd_to_record():
    odd = crystals(5)
    odd[0].constraints = [FixCom()]
    odd[1].cell[:] = np.nan
    odd[2].numbers[0] = 200
    odd[3].arrays["tags"] = np.array([0.5, 1.5])
    odd[4].set_initial_magnetic_moments(np.zeros((2, 3)))
    ase.io.write("in.extxyz", odd[3:])
    for index, atoms in enumerate(odd[:3]):
        Path(f"in{index}.json").write_text(jsonio.encode(atoms))
    assert run(".") == SOME_FAILED
    errors = [row.get("error") for row in rows()]
    assert errors[:2] == [None, None] and "FixCom" in errors[2] and "cell" in errors[3] and "Z = 200" in errors[4]
    assert len(rows()[1].toatoms()) == 2


def test_killed_run_resumes_with_nothing_lost_and_nothing_twice(many, capsys):
    path, check = many
    with started(path) as process:
        process.suspend()
        assert run(path) == 1 and "Another run is writing" in capsys.readouterr().err
    earlier = {row.frame: row.mtime for row in rows()}
    assert 0 < len(earlier) < MANY
    Path("out.db.lock").touch()  # as a killed ASE program leaves it
    assert run(path) == 0
    assert f"{len(earlier)} were already done" in capsys.readouterr().out
    check()
    assert earlier.items() <= {row.frame: row.mtime for row in rows()}.items()


def test_run_killed_while_creating_its_database_starts_again():
    ase.io.write("in.extxyz", crystals(1))
    Path(".out.db.new").write_bytes(b"SQLite format 3\0" + bytes(50))
    Path("out.db").touch()
    assert run("in.extxyz") == 0 and len(rows()) == 1


def test_resuming_is_refused_with_another_model_other_settings_or_changed_input(nequix, capsys):
    ase.io.write("in.extxyz", crystals(1))
    assert run("in.extxyz") == 0
    before = Path("out.db").read_bytes()
    assert run("in.extxyz", "--fmax", "0.01") == 1 and "fmax=0.05, not 0.01" in capsys.readouterr().err
    assert run("in.extxyz", "--model", "nequix-mp-1") == 1 and "sevennet-0, not nequix" in capsys.readouterr().err
    ase.io.write("in.extxyz", bulk("Cu"))
    assert run("in.extxyz") == 1 and "has changed" in capsys.readouterr().err
    assert Path("out.db").read_bytes() == before


def test_someone_elses_file_is_never_written_to(capsys):
    ase.io.write("in.extxyz", crystals(1))
    ase.db.connect("theirs.db").write(bulk("Cu"))
    Path("notes.db").write_text("notes " * 50)
    for output in ("theirs.db", "notes.db", "in.extxyz"):
        before = Path(output).read_bytes()
        assert run("in.extxyz", output=output) == 1 and "Choose another output" in capsys.readouterr().err
        assert Path(output).read_bytes() == before


@pytest.mark.parametrize("output", ["out.cif", "POSCAR", "new folder/out@1.xyz"])
def test_one_structure_goes_to_a_file(sevennet, output):
    ase.io.write("in.extxyz", crystals(3)[2])
    assert run("in.extxyz", output=output) == 0
    [written], [expected] = read_structures(output), relax(read_structures("in.extxyz"), sevennet)
    assert written.cell.cellpar() == pytest.approx(expected.atoms.cell.cellpar(), abs=1e-5)
    assert written.get_scaled_positions() == pytest.approx(expected.atoms.get_scaled_positions(), abs=1e-5)


@pytest.mark.parametrize("output", ["out.cif", "POSCAR", "out.xyz"])
def test_left_handed_cell_is_not_written_as_its_mirror_image(output):
    def twist(atoms):
        """The triple product of three successive bonds of the helix, which a mirror negates."""
        first, second, vectors = neighbor_list("ijD", atoms, 2.6)
        bonds, at = [], 0
        for _ in range(3):
            onward = np.flatnonzero((first == at) & (second == (at + 1) % 3))[0]
            bonds, at = [*bonds, vectors[onward]], second[onward]
        return np.linalg.det(bonds)

    given = ase.io.read(INPUTS / "POSCAR_helix")
    assert run(str(INPUTS / "POSCAR_helix"), "--steps", "0", output=output) == 0
    written = ase.io.read(output)
    assert abs(twist(given)) > 1 and twist(written) == pytest.approx(twist(given), abs=1e-3)
    assert written.cell.cellpar() == pytest.approx(given.cell.cellpar())


@pytest.mark.parametrize(("steps", "converged"), [(1, False), (500, True)])
def test_each_kind_of_file_records_whether_it_converged(steps, converged):
    atoms = bulk("Si", a=5.2)
    atoms.info["converged"] = not converged
    ase.io.write("in.xyz", atoms)
    for output in ("out.cif", "POSCAR", "out.xyz"):
        assert run("in.xyz", "--steps", str(steps), output=output) == 0
    assert ase.io.read("out.xyz").info["converged"] == converged
    assert f"converged={converged}" in ase.io.read("out.cif", store_tags=True).info["_audit_creation_method"]
    assert f"converged={converged}" in Path("POSCAR").read_text().splitlines()[0]


@pytest.mark.parametrize(
    ("title", "header"),
    [("1 2", "Ni Ni O\n2 2 4"), ("x", "Ni_pv/6a2f Ni\nO\n2 2 ! 7\n4"), ("Ni Ni O", "2 2 4")],
    ids=["plain", "wrapped", "VASP 4"],
)
def test_poscar_keeps_its_groups_so_that_its_potcar_fits(title, header):
    text = (INPUTS / "POSCAR_two_groups").read_text()
    Path("POSCAR").write_text(text.replace("Ni Ni O\n2 2 4", header).replace("two kinds of nickel", title))
    assert run("POSCAR", "--steps", "0", output="CONTCAR") == 0
    names, counts = Path("CONTCAR").read_text().splitlines()[5:7]
    assert (names.split(), counts.split()) == (["Ni", "Ni", "O"], ["2", "2", "4"])
    assert ase.io.read("CONTCAR").positions == pytest.approx(ase.io.read(INPUTS / "POSCAR_two_groups").positions)


def test_strain_of_slabs_with_fixed_layers_is_told_once(capsys):
    slab = fcc111("Cu", (1, 1, 3), vacuum=6, periodic=True)
    slab.constraints = [FixAtoms([0])]
    ase.io.write("in.traj", [slab] * 3)
    assert run("in.traj", "--steps", "1") == 0
    assert capsys.readouterr().err.count("--fixed-cell") == 1
    assert ase.db.connect("out.db").count("warning") == 3


def test_selective_dynamics_is_honoured_and_written_back():
    atoms = bulk("Si", cubic=True)
    atoms.rattle(0.05)
    atoms.constraints = [FixScaled(1, [False, False, True]), FixAtoms([0])]
    ase.io.write("POSCAR", atoms)
    assert run("POSCAR", "--fixed-cell", output="CONTCAR") == 0
    [written] = read_structures("CONTCAR")
    moved = np.abs(written.positions - atoms.positions) > 1e-9
    assert moved[:3].tolist() == [[False] * 3, [True, True, False], [True] * 3]
    assert repr(written.constraints) == repr(atoms.constraints)


@pytest.mark.parametrize(
    ("structures", "output", "cause"),
    [(crystals(2), "out.cif", "more than one"), ([molecule("H2")], "POSCAR", ".xyz"), (crystals(1), "a.txt", ".db")],
)
def test_output_that_cannot_hold_the_result_is_refused(structures, output, cause, capsys):
    ase.io.write("in.extxyz", structures)
    assert run("in.extxyz", output=output) == 1 and cause in capsys.readouterr().err
    assert not Path(output).exists()


def test_killed_dask_worker_loses_nothing(many):
    path, check = many
    with started(path, "--workers", "2", "--threads", "2") as process:
        workers = [child for child in process.children() if "spawn_main" in " ".join(child.cmdline())]
        assert len(workers) == 2 and len(rows()) < MANY
        workers[0].kill()
        assert process.wait() == 0, process.stdout.read()
    check()


def test_existing_cluster_is_used_and_left_as_it_was(capsys):
    from distributed import Client, LocalCluster

    structures = crystals(3)
    structures[1].info["charge"] = 1
    ase.io.write("in.extxyz", structures)
    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        assert run("in.extxyz", "--scheduler", cluster.scheduler_address) == 0

        def inspect(dask_worker):
            import os
            import sys

            plugins = [name for name in dask_worker.plugins if name.startswith("atomjit")]
            return os.environ["PJRT_NPROC"], "jax" in sys.modules, plugins

        assert list(client.run(inspect).values()) == [("2", True, [])]
    assert [row.converged for row in rows()] == [True] * 3
    assert "atomjit: in.extxyz, frame 1: sevennet-0 ignores charge" in capsys.readouterr().err


@pytest.mark.parametrize(("workers", "threads", "expected"), [(4, 16, (4, 4)), (3, 8, (3, 2)), (8, 2, (2, 1))])
def test_workers_never_oversubscribe_the_cores(workers, threads, expected):
    from atomjit.workflows.screening.cluster import share_cores

    assert share_cores(workers, threads) == expected
