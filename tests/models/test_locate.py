import dataclasses
import hashlib
import socket

import pytest

from atomjit.models.catalogue import CATALOGUE, named
from atomjit.models.locate import locate
from atomjit.support.errors import ModelError

NAME, WEIGHTS = "nequix-omat-1", b"weights" * 1000


@pytest.fixture
def hosted(empty_home, host):
    """The file that a running server offers as the model."""
    return host(NAME, WEIGHTS, sha256=hashlib.sha256(WEIGHTS).hexdigest())


@pytest.fixture
def unreachable(hosted, monkeypatch):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # ours, but not listening
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}/{NAME}.nqx"
        monkeypatch.setitem(CATALOGUE, NAME, dataclasses.replace(CATALOGUE[NAME], url=url))
        yield url


def test_a_name_is_downloaded_once_with_a_progress_bar(hosted, capsys):
    assert locate(NAME).read_bytes() == WEIGHTS
    assert "100%" in capsys.readouterr().err
    hosted.unlink()
    assert locate(NAME).read_bytes() == WEIGHTS


def test_a_damaged_download_is_fetched_again(hosted):
    locate(NAME).write_bytes(WEIGHTS[:100])
    assert locate(NAME).read_bytes() == WEIGHTS


def test_a_download_with_the_wrong_hash_is_refused_and_not_kept(hosted, tmp_path):
    hosted.write_bytes(b"something else")
    with pytest.raises(ModelError, match="SHA-256 is not the published one"):
        locate(NAME)
    assert not list((tmp_path / "cache" / "downloads").iterdir())


def test_a_missing_download_names_the_status(hosted):
    hosted.unlink()
    with pytest.raises(ModelError, match="404"):
        locate(NAME)


def test_offline_the_error_gives_the_url_and_a_place_that_works(unreachable, tmp_path):
    place = tmp_path / "cache" / "downloads" / f"{NAME}.nqx"
    with pytest.raises(ModelError, match="ATOMJIT_MODELS") as refusal:
        locate(NAME)
    assert unreachable in str(refusal.value)
    assert str(place) in str(refusal.value)
    place.write_bytes(WEIGHTS)
    assert locate(NAME) == place


@pytest.mark.parametrize("suffix", [".nqx", ".pt"])
def test_the_models_folder_comes_before_the_network(unreachable, monkeypatch, tmp_path, suffix):
    monkeypatch.setenv("ATOMJIT_MODELS", "~")
    (tmp_path / f"{NAME}{suffix}").write_bytes(WEIGHTS)
    assert locate(NAME) == tmp_path / f"{NAME}{suffix}"


def test_other_weights_never_answer_to_a_published_name(unreachable, monkeypatch, tmp_path):
    monkeypatch.setenv("ATOMJIT_MODELS", str(tmp_path))
    (tmp_path / f"{NAME}.nqx").write_bytes(b"fine-tuned")
    with pytest.raises(ModelError, match=f"is not the published {NAME}"):
        locate(NAME)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("7net0", "sevennet-0"), ("7net-L3I", "sevennet-l3i5"), ("nequix-mp1", "nequix-mp-1")],
)
def test_a_misspelt_name_gets_a_suggestion(typed, meant):
    with pytest.raises(ModelError, match=f"Did you mean {meant}\\?"):
        locate(typed)


def test_every_name_that_sevenn_knows_leads_to_the_same_file(empty_home, tmp_path, monkeypatch):
    from sevenn import util

    monkeypatch.setattr(util, "download_checkpoint", lambda path, url: (path, url))
    for name in [*util.get_available_pretrained_models(), "SevenNet-0_11July2024", "7net-0_11jul2024", "7net-MF-0"]:
        theirs, model = util.pretrained_name_to_path(name), named(name)
        if isinstance(theirs, str):
            assert locate(name).samefile(theirs)
        else:
            assert theirs[0].endswith(model.in_package)
            assert theirs[0].endswith(model.in_cache.removeprefix("sevennet"))
            assert theirs[1] == model.url


def test_a_file_comes_before_another_spelling_of_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "7net-0").touch()
    assert locate("7net-0").samefile(tmp_path / "7net-0")


@pytest.mark.parametrize("model", ["", "missing.nqx", "x" * 5000, "a\0b"])
def test_a_missing_file_lists_the_names(model):
    with pytest.raises(ModelError, match=r"no model or file named .* sevennet-0, "):
        locate(model)


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(ModelError, match="is a folder"):
        locate(tmp_path)


def test_gated_weights_are_not_downloaded_but_are_found_where_their_authors_keep_them(hosted, monkeypatch, tmp_path):
    gated = dataclasses.replace(CATALOGUE[NAME], gate="the gate", in_cache=CATALOGUE["uma-s-1p1"].in_cache)
    monkeypatch.setitem(CATALOGUE, NAME, gated)
    with pytest.raises(ModelError, match=r"Ask for access at the gate.*ATOMJIT_MODELS"):
        locate(NAME)
    theirs = tmp_path / ".cache/fairchem/models--facebook--UMA/snapshots/0123abcd/checkpoints/uma-s-1p1.pt"
    theirs.parent.mkdir(parents=True)
    theirs.write_bytes(WEIGHTS)
    assert locate(NAME) == theirs
