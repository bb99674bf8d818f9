import errno
import fcntl
import os
import platform
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from atomjit.potential import executables
from atomjit.support import cache
from atomjit.support.cache import cached, open_cached


def cached_file(kind, key, build):
    return open_cached(kind, key, build, Path)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ATOMJIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def read(path):
    return Path(path).read_bytes()


def start(build):
    script = f"""
import os, pathlib, time
from atomjit.support.cache import cached
{build}
print(cached("steps", "key", build))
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
    assert cached("steps", "key", lambda: b"second") == b"second"


def test_an_entry_is_kept_until_it_is_damaged():
    path = cached_file("steps", "key", lambda: b"first")
    assert cached("steps", "key", lambda: b"second") == b"first"
    path.write_bytes(b"firs")
    assert cached("steps", "key", lambda: b"third") == b"third"


def test_only_the_owner_can_write_and_nothing_else_is_trusted(root):
    before = os.umask(0)
    try:
        path = cached_file("steps", "key", lambda: b"first")
    finally:
        os.umask(before)
    assert not any(one.stat().st_mode & 0o077 for one in (path, path.parent, root / "steps"))
    path.parent.chmod(0o777)
    assert cached("steps", "key", lambda: b"second") == b"second" and not path.parent.stat().st_mode & 0o077
    (root / "steps").chmod(0o777)
    assert open_cached("steps", "key", lambda: b"third", read) == b"third"
    assert not cached_file("steps", "key", lambda: b"third").is_relative_to(root)


def test_a_read_only_home_is_read_and_new_entries_go_elsewhere(root, monkeypatch, capsys):
    cached("steps", "old", lambda: b"old")
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # permissions do not bind root
    assert cached("steps", "old", lambda: b"rebuilt") == b"old"
    assert not cached_file("steps", "new", lambda: b"new").is_relative_to(root)
    assert "Set ATOMJIT_CACHE" in capsys.readouterr().err


def test_a_cache_that_cannot_be_created_does_not_stop_the_run(monkeypatch):
    monkeypatch.setenv("ATOMJIT_CACHE", "/dev/null/cache")
    assert cached("steps", "anywhere", lambda: b"built") == b"built"


def test_nodes_with_different_cpus_do_not_share_executables(monkeypatch):
    device, key = jax.devices("cpu")[0], executables.machine_key.__wrapped__
    here = key(device)
    monkeypatch.setitem(executables.CPU_FEATURES, "AVX2", not executables.CPU_FEATURES.get("AVX2"))
    assert key(device) != here


def test_nodes_with_different_c_libraries_do_not_share_executables(monkeypatch):
    device, key = jax.devices("cpu")[0], executables.machine_key.__wrapped__
    here = key(device)
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.17"))
    assert key(device) != here


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("refused", [(Path, "write_bytes"), (Path, "mkdir"), (Path, "replace"), (os, "write")], ids=str)
def test_a_full_disk_stops_nothing_and_keeps_no_scraps(root, monkeypatch, refused):
    with monkeypatch.context() as patch:
        patch.setattr(*refused, failing(errno.ENOSPC))
        assert cached("steps", "key", lambda: b"built") == b"built"
        assert open_cached("kernels", "key", lambda: b"built", read) == b"built"
    assert not [*root.glob("*/*/*.partial"), *root.glob("*/*/lease")]


def test_the_cache_may_be_deleted_during_a_build_or_before_its_file_is_opened(root):
    assert cached("steps", "key", lambda: shutil.rmtree(root) or b"first") == b"first"
    assert cached("steps", "key", lambda: b"second") == b"first"
    assert open_cached("steps", "key", bytes, lambda path: shutil.rmtree(root, True) or read(path)) == b"first"


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_flock_still_keeps_entries(monkeypatch, number):
    monkeypatch.setattr(fcntl, "flock", failing(number))
    assert cached("steps", "key", lambda: b"first") == cached("steps", "key", lambda: b"second") == b"first"


def test_a_suspended_builder_is_overtaken_and_finishes_when_it_is_resumed(monkeypatch):
    monkeypatch.setattr(cache, "_LEASE_SECONDS", 1.5)
    shorter = "import atomjit.support.cache as cache; cache._LEASE_SECONDS = 1.5"
    process = start(f"{shorter}; build = lambda: os.kill(os.getpid(), {signal.SIGSTOP:d}) or b'slow'")
    try:
        os.waitpid(process.pid, os.WUNTRACED)
        assert cached("steps", "key", lambda: b"quick") == b"quick"
    finally:
        process.send_signal(signal.SIGCONT)
    assert process.communicate()[0] == "b'slow'\n"


def test_the_least_recently_used_entries_go_and_other_files_stay(root, monkeypatch):
    monkeypatch.setenv("ATOMJIT_CACHE_GB", "3.5e-6")
    for age, key in enumerate("abc"):
        os.utime(cached_file("steps", key, lambda: bytes(1000)), (age, age))
    others = [cache.cache_folder("downloads") / "model.nqx", root / "steps" / "notes.txt"]
    for path in others:
        path.write_bytes(bytes(9000))
    cached("steps", "a", pytest.fail)
    cached("plans", "d", lambda: bytes(1000))
    assert [len(cached("steps", key, bytes)) for key in "abc"] == [1000, 0, 1000]
    assert all(path.exists() for path in others)
