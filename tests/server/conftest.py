import pytest
from serving import serving


@pytest.fixture(scope="package")
def server():
    """As `atomjit serve` starts with no flags."""
    with serving() as server:
        yield server


@pytest.fixture(scope="package")
def guarded(sevennet, nequix, tmp_path_factory):
    """A key, low limits, and two models, one of them from a file."""
    path = tmp_path_factory.mktemp("models") / "mine.atomjit"
    nequix.save(path)
    limits = {"body-bytes": 50_000, "depth": 6, "atoms": 100, "edges": 20_000, "batch": 5, "queue": 4}
    flags = [f"--max-{name}={value}" for name, value in limits.items()]
    flags += ["--max-queue-bytes=60000", "--body-timeout=3", "--header-timeout=1"]
    with serving("--model", "sevennet-0", "--model", path, *flags, key="open sesame") as server:
        yield server
