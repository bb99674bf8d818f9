"""MACE by name, in the environment that has SevenNet. A small trained model stands in for the published weights."""

import json
import subprocess

import ase.io
import numpy as np
import pytest

from atomjit import JaxCalculator
from atomjit.cli.main import main
from atomjit.models.catalogue import CATALOGUE
from atomjit.models.families import MACE
from atomjit.models.locate import locate
from atomjit.models.packages import KIND, folder_name
from atomjit.support.cache import cache_folder
from atomjit.support.errors import MissingExtraError, ModelError

AUTHORS = """
import json, sys, ase.io
from mace.calculators import MACECalculator, foundations_models as known

atoms = ase.io.read(sys.argv[2])
atoms.calc = MACECalculator(sys.argv[1])
known._urlretrieve_with_timeout = lambda url, file: (file, "")  # so that it only says where it would download to
files = {url: known.download_mace_mp_checkpoint(name) for name, url in known.mace_mp_urls.items()}
files |= {url: "mace/" + url.rpartition("/")[2] for url in known.mace_off_urls.values()}
print(json.dumps({"energy": atoms.get_potential_energy(), "forces": atoms.get_forces().tolist(), "files": files}))
"""


@pytest.fixture(scope="module")
def tutorial(shared):
    folder = shared / "models" / "mace-tutorial"
    return folder / "mace01_swa.model", folder / "solvent_liquid.xyz"


@pytest.fixture(scope="module")
def authors(mace_python, tutorial, tmp_path_factory):
    """What mace-torch says of the trained model, and of its own downloads."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("authors")))
        process = subprocess.run([mace_python, "-c", AUTHORS, *tutorial], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


@pytest.fixture
def installed(empty_home, mace_python):
    """That environment holds what `atomjit install mace` would add, and needs no package index."""
    (packages,) = mace_python.parents[1].glob("lib/*/site-packages")
    folder = cache_folder(KIND) / folder_name(MACE)
    folder.mkdir(mode=0o700)
    for entry in packages.iterdir():
        (folder / entry.name).symlink_to(entry)


def assert_matches(calculator, tutorial, authors):
    atoms = ase.io.read(tutorial[1])
    assert calculator.get_potential_energy(atoms) == pytest.approx(authors["energy"], abs=2e-5 * len(atoms))
    np.testing.assert_allclose(calculator.get_forces(atoms), authors["forces"], rtol=0, atol=2e-4)


def test_every_model_that_mace_torch_downloads_has_a_name_and_is_looked_for_where_it_keeps_it(authors):
    ours = {model.url: model.in_cache for model in CATALOGUE.values() if model.family == MACE}
    assert ours == {url: "/".join(file.split("/")[-2:]) for url, file in authors["files"].items()}


def test_without_mace_the_error_gives_the_command_before_any_download(empty_home, host, tutorial, tmp_path):
    host("mace-mpa-0", tutorial[0].read_bytes())
    for model in "mace-mpa-0", tutorial[0]:
        with pytest.raises(MissingExtraError, match=r"atomjit install mace$"):
            JaxCalculator(model)
    assert not (tmp_path / "cache" / "downloads").exists()


def test_a_name_gives_its_authors_numbers_and_states_its_licence_once(installed, host, tutorial, authors, capsys):
    host("mace-off23", tutorial[0].read_bytes())
    host("mace-mpa-0", tutorial[0].read_bytes())
    calculator = JaxCalculator("MACE-OFF23-medium")
    assert_matches(calculator, tutorial, authors)
    assert capsys.readouterr().err.count("forbids commercial use") == 1
    report = str(calculator.potential.report)
    assert all(words in report for words in ("calculator of mace-torch", "forbids commercial use", "No hash is known"))
    JaxCalculator("mace-off23")
    assert "commercial" not in str(JaxCalculator("mace-mpa-0").potential.report) + capsys.readouterr().err


@pytest.mark.parametrize("variable", [False, True])
def test_a_download_of_mace_torch_is_reused(installed, host, tutorial, tmp_path, monkeypatch, variable):
    host("mace-mpa-0", b"").unlink()
    theirs = tmp_path / ("elsewhere" if variable else ".cache") / "mace" / "macempa0mediummodel"
    if variable:
        monkeypatch.setenv("XDG_CACHE_HOME", str(theirs.parents[1]))
    theirs.parent.mkdir(parents=True)
    theirs.write_bytes(tutorial[0].read_bytes())
    assert locate("mace-mpa-0") == theirs
    theirs.write_bytes(tutorial[0].read_bytes()[:-100])
    with pytest.raises(ModelError, match="404"):
        locate("mace-mpa-0")


def test_with_no_hash_a_web_page_is_still_not_kept(installed, host, tmp_path):
    host("mace-mp-0", b"<html>Sign in to use this network</html>")
    with pytest.raises(ModelError, match="not a whole mace checkpoint"):
        locate("mace-mp-0")
    assert list((tmp_path / "cache" / "downloads").iterdir()) == []


@pytest.mark.slow
def test_after_a_real_install_a_checkpoint_loads(tutorial, authors, tmp_path, monkeypatch):
    monkeypatch.setenv("ATOMJIT_CACHE", str(tmp_path))
    assert main(["install", "mace"]) == 0
    assert not list(tmp_path.glob("packages/*/torch"))
    assert_matches(JaxCalculator(tutorial[0]), tutorial, authors)
