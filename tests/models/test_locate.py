import dataclasses
import functools
import hashlib
import http.server
import socket
import threading

import pytest

from atomjit.models.catalogue import CATALOGUE
from atomjit.models.locate import locate
from atomjit.support.errors import ModelError

NAME, WEIGHTS = "nequix-omat-1", b"weights" * 1000


@pytest.fixture
def publish(monkeypatch, tmp_path):
    """Empties the caches, and returns a function that points the catalogue at a port on loopback."""
    monkeypatch.setenv("ATOMJIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("ATOMJIT_MODELS", raising=False)

    def at(port):
        url = f"http://127.0.0.1:{port}/{NAME}.nqx"
        entry = dataclasses.replace(CATALOGUE[NAME], url=url, sha256=hashlib.sha256(WEIGHTS).hexdigest())
        monkeypatch.setitem(CATALOGUE, NAME, entry)
        return url

    return at


@pytest.fixture
def hosted(publish, tmp_path):
    """The file that a running server offers as the model."""
    file = tmp_path / "site" / f"{NAME}.nqx"
    file.parent.mkdir()
    file.write_bytes(WEIGHTS)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=file.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        publish(server.server_port)
        yield file
        server.shutdown()


@pytest.fixture
def unreachable(publish):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # ours, but not listening
        yield publish(reserved.getsockname()[1])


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
    monkeypatch.setenv("HOME", str(tmp_path))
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
    [("7net-0", "sevennet-0"), ("SevenNet-L3I5", "sevennet-l3i5"), ("nequix-mp1", "nequix-mp-1")],
)
def test_a_misspelt_name_gets_a_suggestion(typed, meant):
    with pytest.raises(ModelError, match=f"Did you mean {meant}\\?"):
        locate(typed)


@pytest.mark.parametrize("model", ["", "missing.nqx", "x" * 5000, "a\0b"])
def test_a_missing_file_lists_the_names(model):
    with pytest.raises(ModelError, match=r"no model or file named .* sevennet-0, "):
        locate(model)


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(ModelError, match="is a folder"):
        locate(tmp_path)
