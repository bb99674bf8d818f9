import os
import signal
import subprocess
import sys

import jax
import pytest

from atomjit.potential import executables
from atomjit.support import cache
from atomjit.support.cache import cached, cached_file


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ATOMJIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def start(build):
    script = f"""
import os, pathlib, time
from atomjit.support.cache import cached
{build}
print(cached("kind", "key", build))
"""
    return subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True)


def test_processes_starting_at_once_build_once():
    processes = [start("build = lambda: time.sleep(0.5) or str(os.getpid()).encode()") for _ in range(3)]
    assert len({process.communicate()[0] for process in processes}) == 1
    assert not any(process.returncode for process in processes)


def test_a_kill_during_a_write_leaves_neither_an_entry_nor_a_lock():
    process = start("build = lambda: b'first'; pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9)")
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert cached("kind", "key", lambda: b"second") == b"second"


def test_an_entry_is_kept_until_it_is_damaged():
    path = cached_file("kind", "key", lambda: b"first")
    assert cached("kind", "key", lambda: b"second") == b"first"
    path.write_bytes(b"firs")
    assert cached("kind", "key", lambda: b"third") == b"third"


def test_only_the_owner_can_write_and_nothing_else_is_trusted(root):
    before = os.umask(0)
    try:
        path = cached_file("kind", "key", lambda: b"first")
    finally:
        os.umask(before)
    assert not any(one.stat().st_mode & 0o077 for one in (path, path.parent, root / "kind"))
    path.parent.chmod(0o777)
    assert cached("kind", "key", lambda: b"second") == b"second" and not path.parent.stat().st_mode & 0o077
    (root / "kind").chmod(0o777)
    elsewhere = cached_file("kind", "key", lambda: b"third")
    assert elsewhere.read_bytes() == b"third" and not elsewhere.is_relative_to(root)


def test_a_read_only_home_is_read_and_new_entries_go_elsewhere(root, monkeypatch, capsys):
    cached("kind", "old", lambda: b"old")
    cache._scratch.cache_clear()
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # permissions do not bind root
    assert cached("kind", "old", lambda: b"rebuilt") == b"old"
    assert not cached_file("kind", "new", lambda: b"new").is_relative_to(root)
    assert "Set ATOMJIT_CACHE" in capsys.readouterr().err


def test_a_cache_that_cannot_be_created_does_not_stop_the_run(monkeypatch):
    monkeypatch.setenv("ATOMJIT_CACHE", "/dev/null/cache")
    assert cached("kind", "anywhere", lambda: b"built") == b"built"


def test_nodes_with_different_cpus_do_not_share_executables(monkeypatch):
    device, key = jax.devices("cpu")[0], executables.machine_key.__wrapped__
    here = key(device)
    monkeypatch.setitem(executables.CPU_FEATURES, "AVX2", not executables.CPU_FEATURES.get("AVX2"))
    assert key(device) != here
