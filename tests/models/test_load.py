import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from ase.build import bulk

from atomjit import JaxCalculator, load
from atomjit.cli.main import main
from atomjit.models import load as loading
from atomjit.models.catalogue import CATALOGUE
from atomjit.support.errors import ConversionError, ModelError

PREDICT = """
import json, sys, ase.build, atomjit
energy = atomjit.load(sys.argv[1]).predict([ase.build.bulk("Si")])[0].energy
print(json.dumps([energy, sorted({"torch", "sevenn", "e3nn", "pooch"} & set(sys.modules))]))
"""


def test_a_warm_load_is_silent_and_imports_no_torch(potential):
    energy = potential.predict([bulk("Si")])[0].energy
    process = subprocess.run([sys.executable, "-c", PREDICT, potential.name], capture_output=True, text=True)
    assert process.stderr == ""
    assert json.loads(process.stdout) == [pytest.approx(energy, abs=1e-6), []]


def test_the_conversion_follows_the_weights_not_the_file_name(nequix, shared, tmp_path, monkeypatch, capsys):
    def refuse(*arguments):
        raise ConversionError("converted again")

    monkeypatch.setattr(loading, "_capture_apart", refuse)
    path = shutil.copyfile(shared / "models" / "nequix-mp-1.nqx", tmp_path / "my model.v2.nqx")
    assert load(path).name == "my model.v2"
    with pytest.raises(ConversionError, match="converted again"):
        load(path, head="other")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(ConversionError, match="converted again"):
        load(path)
    assert "converting my model.v2 from PyTorch" in capsys.readouterr().err


def test_a_refusal_crosses_from_the_converting_process(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "torch.py").write_text("raise SystemExit('imported from the working folder')")
    (tmp_path / "-halb ä.nqx").write_bytes((shared / "models" / "nequix-mp-1.nqx").read_bytes()[:100_000])
    with pytest.raises(ModelError, match=r"^-halb ä\.nqx is truncated or damaged\. Copy or download it again\.$"):
        load("-halb ä.nqx")


def test_load_points_a_module_to_convert():
    with pytest.raises(TypeError, match="use convert"):
        load(object())


def test_export_writes_a_file_that_gives_the_same_numbers(sevennet, tmp_path, capsys):
    path = tmp_path / "copy.atomjit"
    assert main(["export", "sevennet-0", str(path)]) == 0
    assert str(path) in capsys.readouterr().out
    atoms = bulk("Si")
    atoms.rattle(0.1)
    np.testing.assert_array_equal(load(path).predict([atoms])[0].forces, sevennet.predict([atoms])[0].forces)
    with pytest.raises(ModelError, match="head was chosen when it was made"):
        load(path, head="PBE")


@pytest.mark.parametrize(("output", "message"), [("model.pth", "must end in .atomjit"), ("a/b.atomjit", "no folder")])
def test_export_checks_its_output_first(tmp_path, capsys, output, message):
    assert main(["export", "no-such-model", str(tmp_path / output)]) == 1
    assert message in capsys.readouterr().err


def test_models_lists_every_name_with_its_credit(capsys):
    assert main(["models"]) == 0
    entries = capsys.readouterr().out.split("\n\n")
    assert [entry.split()[0] for entry in entries] == list(CATALOGUE)
    assert all("CC-BY-4.0" in entry and "Koker" in entry for entry in entries if entry.startswith("nequix"))
    restricted = {entry.split()[0].split("-")[1] for entry in entries if "forbids commercial use" in entry}
    assert restricted == {"omat", "matpes", "mh", "off23"}


def test_models_lists_one_family(capsys):
    assert main(["models", "MatGL"]) == 0
    assert capsys.readouterr().out.startswith("tensornet-matpes-pbe\n  set up    atomjit install matgl\n")
    assert main(["models", "nothing"]) == 1
    assert "No model's name or family contains 'nothing'" in capsys.readouterr().err


def test_the_calculator_takes_a_head(sevennet):
    assert (
        JaxCalculator("7net-mf-0", head="R2SCAN").potential.fingerprint
        == load("sevennet-mf-0", head="R2SCAN").fingerprint
    )
    with pytest.raises(ModelError, match="head of sevennet-0 was chosen when it was loaded"):
        JaxCalculator(sevennet, head="PBE")


@pytest.mark.parametrize(
    "command",
    [["predict", "Si.cif"], ["relax", "Si.cif", "--output", "out.cif"], ["phonons", "Si.cif"], ["ipi", "Si.cif"]],
)
def test_a_computing_command_passes_its_kernel_on(tmp_path, monkeypatch, capsys, command):
    def refuse(model, **options):
        raise ModelError(f"asked for {options['kernel']}")

    monkeypatch.setattr(loading, "load", refuse)
    monkeypatch.chdir(tmp_path)
    bulk("Si").write("Si.cif")
    assert main([*command, "--kernel", "xla"]) == 1
    assert "asked for xla" in capsys.readouterr().err
