import dataclasses
import functools
import http.server
import os
import threading
from pathlib import Path

import pytest

from atomjit.models.catalogue import CATALOGUE

MACE_PYTHON = Path(__file__).parents[2] / ".venv-mace" / "bin" / "python"


@pytest.fixture(scope="session")
def mace_python():
    if not MACE_PYTHON.exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs mace-torch in {MACE_PYTHON}")
    return MACE_PYTHON


@pytest.fixture
def empty_home(monkeypatch, tmp_path):
    """No cache, ours or an author's, and no folder of models."""
    monkeypatch.setenv("ATOMJIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("ATOMJIT_MODELS", raising=False)


@pytest.fixture
def host(monkeypatch, tmp_path):
    """A function that points a name at a server on loopback, and returns the file that this offers for it."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def offer(name, content, **changes):
        file = site / CATALOGUE[name].url.rpartition("/")[2]
        file.write_bytes(content)
        url = f"http://127.0.0.1:{server.server_port}/{file.name}"
        monkeypatch.setitem(CATALOGUE, name, dataclasses.replace(CATALOGUE[name], url=url, **changes))
        return file

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield offer
        server.shutdown()
