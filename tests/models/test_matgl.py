"""matgl's checkpoints, which are folders, and are right only in some of its releases."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from subjects import side

from atomjit.models.catalogue import CATALOGUE
from atomjit.models.families import MATGL, MATGL_2
from atomjit.models.formats import family_of
from atomjit.models.locate import locate, sha256_of
from atomjit.support.errors import ModelError

NAME, FOLDER = "tensornet-matpes-pbe", "TensorNet-MatPES-PBE-v2025.1-PES"


@pytest.fixture
def folder(shared, tmp_path):
    return shutil.copytree(shared / "models" / "matgl" / FOLDER, tmp_path / FOLDER, copy_function=shutil.copyfile)


def describe(folder, kind, module, version, **settings):
    model = {"@class": kind, "@module": f"matgl.models.{module}", "@model_version": version}
    (folder / "model.json").write_text(json.dumps({"@class": "Potential", "kwargs": {"model": model, **settings}}))


def test_the_description_chooses_the_release(folder):
    assert family_of(folder) == MATGL_2
    describe(folder, "TensorNet", "_tensornet_pyg", 2)
    assert family_of(folder) == MATGL
    describe(folder, "M3GNet", "_m3gnet", 2, compile_model=False)
    assert family_of(folder) == MATGL


@pytest.mark.parametrize(
    ("description", "words"),
    [
        (("TensorNet", "_tensornet", 1), "DGL back end"),
        (("TensorNet", "_tensornet_dgl", 2), "DGL back end"),
        (("TensorNet", "_tensornet_pyg", 3), "unknown release"),
        (("M3GNet", "_m3gnet_pyg", 2), "order of the atoms"),
        (("QET", "_qet", 1), "holds a QET"),
    ],
)
def test_weights_that_no_supported_release_reads_rightly_are_refused(folder, description, words):
    describe(folder, *description)
    with pytest.raises(ModelError, match=words):
        family_of(folder)


def test_the_m3gnet_of_matgl_1_is_refused(shared):
    with pytest.raises(ModelError, match="from before matgl 4"):
        family_of(shared / "models" / "matgl" / "M3GNet-MatPES-PBE-v2025.1-PES")


@pytest.mark.parametrize("text", ["", "[]", '{"kwargs": {"model": 3}}'])
def test_a_damaged_description_is_named(folder, text):
    (folder / "model.json").write_text(text)
    with pytest.raises(ModelError, match=r"model\.json is truncated or damaged"):
        family_of(folder)


def test_a_file_in_the_folder_stands_for_it(folder):
    assert locate(folder / "state.pt") == locate(folder) == folder


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.setattr("atomjit.models.locate.require_packages", lambda family, purpose: {})


def test_the_name_is_found_in_the_models_folder_unless_a_file_was_changed(installed, folder, monkeypatch):
    monkeypatch.setenv("ATOMJIT_MODELS", str(folder.parent))
    assert locate(NAME) == folder
    (folder / "state.pt").write_bytes(b"fine-tuned")
    with pytest.raises(ModelError, match=f"is not the published {NAME}"):
        locate(NAME)


def test_the_folder_is_downloaded_and_mended(installed, folder, empty_home, host):
    offered = host(NAME, b"")
    offered.unlink()
    shutil.copytree(folder, offered)
    (locate(NAME) / "state.pt").write_bytes(b"")
    assert sha256_of(locate(NAME)) == CATALOGUE[NAME].sha256


@pytest.mark.slow
def test_what_the_adapter_would_leave_out_is_refused(tmp_path):
    script = """
import pathlib, pytest, torch
from matgl.apps.pes import Potential
from matgl.models import TensorNet
from atomjit.models.matgl import build
from atomjit.support.errors import ModelError

folder = pathlib.Path()
cases = {"repulsion": {"calc_repuls": True}, "data_mean": {"data_mean": 1.0}, "lacks weights": {}}
for words, settings in cases.items():
    Potential(TensorNet(("H",), units=4, is_intensive=False), **settings).save(folder)
    if not settings:
        torch.save({}, "state.pt")
    with pytest.raises(ModelError, match=words):
        build(folder)
"""
    with side() as call:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(call("packages", "matgl"))}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
