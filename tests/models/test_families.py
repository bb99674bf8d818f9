"""Other people's models against their own calculators, as benchmarks/parity.py sets them up."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
import pytest

from atomjit import load

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "benchmarks" / "parity.py"


def measured_apart(python, folder, *families):
    command = [python, SCRIPT, *families, "--here", folder]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads((folder / "rows.json").read_text())


def assert_parity(row, fused):
    assert row["largest_force"] > 0.1, "forces this small would pass whatever the conversion did"
    assert row["energy"] < 2e-5
    assert row["forces"] < 2e-4
    assert row["stress"] < 2e-5
    assert row["fused"] == fused, row["report"]


@pytest.mark.filterwarnings("ignore")  # the authors' packages warn about themselves
@pytest.mark.parametrize(
    ("family", "fused"),
    [
        ("schnet", 0),
        ("message-passing", 0),
        pytest.param("nequix-torch", 4, marks=pytest.mark.slow),
        pytest.param("sevennet-multi-modal", 5, marks=pytest.mark.slow),
        pytest.param("sevennet-fine-tuned", 5, marks=pytest.mark.slow),
        pytest.param("sevennet-0_22may2024", 5, marks=pytest.mark.slow),
        pytest.param("sevennet-mf-ompa", 5, marks=pytest.mark.slow),
    ],
)
def test_a_model_matches_its_own_calculator(shared, tmp_path, monkeypatch, family, fused):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    assert_parity(runpy.run_path(str(SCRIPT))["measure"](family, tmp_path, shared), fused)


@pytest.mark.parametrize(("family", "fused"), [("nequip", 4), pytest.param("nequip-l", 6, marks=pytest.mark.slow)])
def test_a_nequip_package_matches_its_own_calculator(tmp_path, family, fused):
    (row,) = measured_apart(sys.executable, tmp_path, family)  # it changes torch's default dtype
    assert_parity(row, fused)


@pytest.fixture(scope="module")
def mace(mace_python, tmp_path_factory):
    """A folder with a two-headed MACE and its calculator's results, and the measurements on it."""
    folder = tmp_path_factory.mktemp("mace")
    (row,) = measured_apart(mace_python, folder, "mace-two-heads")
    return folder, row


def export_mace(python, folder, *options):
    command = [python, "-m", "atomjit", "export", "mace-two-heads.model", "heads.atomjit", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def assert_mace_parity(row):
    assert_parity(row, fused=2)
    assert "2 × MACE SymmetricContraction" in row["report"]


def test_mace_matches_its_own_calculator(mace):
    _, row = mace
    assert_mace_parity(row)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mace-mp-0", "mace-mpa-0", "mace-mh-1"])
def test_a_published_mace_architecture_matches_its_own_calculator(mace_python, tmp_path, family):
    (row,) = measured_apart(mace_python, tmp_path, family)
    assert_mace_parity(row)


def test_a_mace_with_two_heads_lists_them(mace, mace_python):
    process = export_mace(mace_python, mace[0])
    assert process.returncode == 1
    assert process.stderr.endswith("heads.model has several heads. Choose one with head= or --head: pbe, r2scan.\n")


def test_a_mace_export_runs_where_mace_is_not_installed(mace, mace_python):
    folder, _ = mace
    assert export_mace(mace_python, folder, "--head", "r2scan").returncode == 0
    frames = ase.io.read(folder / "mace-two-heads.traj", ":")
    for result, atoms in zip(load(folder / "heads.atomjit").predict(frames), frames, strict=True):
        assert result.energy == pytest.approx(atoms.get_potential_energy(), abs=2e-5 * len(atoms))
        np.testing.assert_allclose(result.forces, atoms.get_forces(), rtol=0, atol=2e-4)
        np.testing.assert_allclose(result.stress, atoms.get_stress(), rtol=0, atol=2e-5)


def test_the_rewritten_contraction_is_exact_at_any_order(mace_python):
    script = Path(__file__).with_name("mace_contractions.py")
    process = subprocess.run([mace_python, script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert max(json.loads(process.stdout.splitlines()[-1])) < 1e-12
