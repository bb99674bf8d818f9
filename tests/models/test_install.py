"""`atomjit install`, with real pip on wheels in a folder."""

import dataclasses
import zipfile
from importlib.metadata import version

import pytest

from atomjit.cli.main import main
from atomjit.models.families import FAMILIES, MACE
from atomjit.models.packages import added_folder, require_packages
from atomjit.support.errors import MissingExtraError

TOY = dataclasses.replace(MACE, name="toy", requirements={"toy-model": ""}, authors="toy-model")


def write_wheel(folder, name, release, *requirements):
    info = f"{name}-{release}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {release}"]
    with zipfile.ZipFile(folder / f"{name}-{release}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{info}/METADATA", "\n".join(metadata + [f"Requires-Dist: {line}" for line in requirements]))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def index(empty_home, monkeypatch, tmp_path):
    """The only folder that pip installs from."""
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setitem(FAMILIES, "toy", TOY)
    return tmp_path


def test_only_what_is_missing_or_clashes_is_added_and_only_once(index, capfd):
    write_wheel(index, "toy_model", "1.0", "e3nn==0.0.1", "torch")
    write_wheel(index, "e3nn", "0.0.1")
    with pytest.raises(MissingExtraError, match=r"needs toy-model.*atomjit install toy$"):
        require_packages(TOY, "Converting")
    own = version("e3nn")
    assert main(["install", "toy"]) == 0
    assert sorted(path.name for path in added_folder(TOY).glob("*.py")) == ["e3nn.py", "toy_model.py"]
    with_e3nn = dataclasses.replace(TOY, requirements={"e3nn": ""})
    assert require_packages(with_e3nn, "Converting") == {"e3nn": "0.0.1", "toy-model": "1.0"}
    assert version("e3nn") == own
    assert "2 package(s)" in capfd.readouterr().out
    assert main(["install", "toy"]) == 0
    assert "Nothing had to be added" in capfd.readouterr().out


def test_a_bare_requirement_comes_without_its_dependencies(index):
    write_wheel(index, "toy_model", "1.0", "torch<1", "cluster")
    FAMILIES["toy"] = dataclasses.replace(TOY, bare=("toy-model",))
    assert main(["install", "toy"]) == 0
    assert [path.name for path in added_folder(TOY).glob("*.py")] == ["toy_model.py"]


def test_another_version_is_refused_until_the_required_one_is_put_before_it(index):
    write_wheel(index, "e3nn", "0.0.1")
    FAMILIES["toy"] = toy = dataclasses.replace(TOY, requirements={"e3nn": "==0.0.1"}, authors="e3nn")
    with pytest.raises(
        MissingExtraError, match=rf"needs e3nn==0.0.1, not the installed {version('e3nn')}.*install toy"
    ):
        require_packages(toy, "Converting")
    assert main(["install", "toy"]) == 0
    assert require_packages(toy, "Converting") == {"e3nn": "0.0.1"}


def test_a_family_that_needs_a_newer_python_says_so(index, capfd):
    FAMILIES["toy"] = toy = dataclasses.replace(TOY, python=(3, 99))
    with pytest.raises(MissingExtraError, match=r"toy-model needs Python 3\.99 or later"):
        require_packages(toy, "Converting")
    assert main(["install", "toy"]) == 1
    assert "needs Python 3.99" in capfd.readouterr().err


def test_a_failed_install_says_so_and_leaves_nothing(index, capfd):
    write_wheel(index, "toy_model", "1.0", "e3nn==0.0.1")
    assert main(["install", "toy"]) == 1
    assert "pip could not install what toy needs" in capfd.readouterr().err
    assert list((index / "cache" / "packages").iterdir()) == []


def test_packages_that_others_could_have_changed_are_neither_used_nor_added_to(index, capfd):
    write_wheel(index, "toy_model", "1.0")
    assert main(["install", "toy"]) == 0
    added_folder(TOY).parent.chmod(0o777)
    with pytest.raises(MissingExtraError):
        require_packages(TOY, "Converting")
    assert main(["install", "toy"]) == 1
    assert "Set ATOMJIT_CACHE to a private, writable folder" in capfd.readouterr().err
