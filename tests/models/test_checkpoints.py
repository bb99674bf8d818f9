"""Bad checkpoints are refused by name, and reading one runs nothing in it."""

import io
import json
import zipfile
from importlib.metadata import distribution

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atomjit import load
from atomjit.models import nequix, sevennet
from atomjit.models.locate import locate
from atomjit.support.errors import ModelError

MULTI_MODAL = "sevenn/pretrained_potentials/SevenNet_MF_0/checkpoint_sevennet_mf_0.pth"


def saved(contents):
    buffer = io.BytesIO()
    torch.save(contents, buffer)
    return buffer.getvalue()


def archive(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        for name, content in members.items():
            file.writestr(name, content)
    return buffer.getvalue()


FOREIGN = {
    "empty.nqx": (b"", "truncated or damaged"),
    "notes.pth": (b"these are my notes, not weights", "is not a model that atomjit can load"),
    "page.nqx": (b"\n\n<!DOCTYPE html>\n<html>", "is a web page"),
    "pointer.pt": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "bare.pt": (saved({"weight": torch.ones(3)}), "pass it to atomjit.convert"),
    "half.pth": (saved({"model_state_dict": torch.ones(999)})[:2000], "truncated or damaged"),
    "deployed.pt": (archive({"m/data.pkl": "", "m/constants.pkl": ""}), "compiled"),
    "mace.pth": (archive({"m/data.pkl": "cmace.modules.models\nMACE\n"}), "runs code"),
    "nequip.zip": (archive({"m/model/package_metadata.txt": ""}), r"runs code.*\.nequip\.zip"),
    "short.atomjit": (b"\x10\0\0", "is damaged"),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_a_foreign_file_is_refused_without_converting(tmp_path, capsys, name):
    content, message = FOREIGN[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=f"{name}.*{message}"):
        load(tmp_path / name)
    assert "converting" not in capsys.readouterr().err


@given(suffix=st.sampled_from(["nqx", "pt"]), fraction=st.floats(0, 0.99) | st.floats(0, 0.003))
def test_a_truncated_nequix_is_refused(shared, tmp_path_factory, suffix, fraction):
    content = (shared / "models" / f"nequix-mp-1.{suffix}").read_bytes()
    path = tmp_path_factory.getbasetemp() / f"cut.{suffix}"
    path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(ModelError, match="truncated or damaged"):
        nequix.build(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"radial_mlp_size": 32}, "do not fit the settings"),
        ({"n_layers": 3}, "do not fit the settings"),
        ({"hidden_irreps": "128x0e + 64x1e"}, "does not run 0e, 1o"),
        ({"cutoff": None}, "no setting 'cutoff'"),
    ],
)
@pytest.mark.parametrize("suffix", ["nqx", "pt"])
def test_nequix_settings_must_fit_the_weights(shared, tmp_path, change, message, suffix):
    header, weights = (shared / "models" / f"nequix-mp-1.{suffix}").read_bytes().split(b"\n", 1)
    config = {key: value for key, value in (json.loads(header) | change).items() if value is not None}
    (tmp_path / "edited").write_bytes(json.dumps(config).encode() + b"\n" + weights)
    with pytest.raises(ModelError, match=message):
        nequix.build(tmp_path / "edited")


@pytest.mark.parametrize("reader", [nequix, sevennet])
def test_a_pickled_call_is_not_made(shared, tmp_path, reader):
    marker = tmp_path / "called"

    class Call:
        def __reduce__(self):
            return open, (str(marker), "w")

    header = (shared / "models" / "nequix-mp-1.pt").read_bytes().partition(b"\n")[0] + b"\n"
    content = saved({"config": Call(), "model_state_dict": {}})
    (tmp_path / "model.pt").write_bytes(header * (reader is nequix) + content)
    with pytest.raises(ModelError, match="holds Python objects"):
        reader.build(tmp_path / "model.pt")
    assert not marker.exists()


def test_another_programs_training_checkpoint_is_refused(tmp_path):
    torch.save({"config": {"lr": 0.1}, "model_state_dict": {}}, tmp_path / "other.pth")
    with pytest.raises(ModelError, match="Check that it is a SevenNet checkpoint"):
        sevennet.build(tmp_path / "other.pth")


@pytest.mark.parametrize("head", [None, "HSE"])
def test_a_multi_modal_checkpoint_lists_its_heads(head):
    with pytest.raises(ModelError, match=r"head= or --head: (PBE, R2SCAN|R2SCAN, PBE)"):
        sevennet.build(distribution("sevenn").locate_file(MULTI_MODAL), head)


@pytest.mark.usefixtures("shared")
@pytest.mark.parametrize(("reader", "name"), [(nequix, "nequix-mp-1"), (sevennet, "sevennet-0")])
def test_a_head_is_not_ignored_where_there_is_none(reader, name):
    with pytest.raises(ModelError, match="has no heads"):
        reader.build(locate(name), "PBE")


@pytest.mark.parametrize(
    ("shift", "elements"),
    [([0, -3.0, 0, -2.0], ("H", "Li")), ([0.0] * 4, ("H", "He", "Li")), ([-1.0], ("H", "He", "Li"))],
)
def test_a_universal_sevennet_covers_the_elements_that_training_met(monkeypatch, shift, elements):
    network = sevennet._read_network(locate("sevennet-0"))
    network.type_map = {number: number for number in range(4)}  # from the dummy "X" on
    network.rescale_atomic_energy.shift.data = torch.tensor(shift)
    monkeypatch.setattr(sevennet, "_read_network", lambda path: network)
    assert sevennet.build("sevennet-0").elements == elements
