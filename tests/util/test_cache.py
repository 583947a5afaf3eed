import errno
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import uqbench
from uqbench.util import cache, files

KEY = files.digest("key")


def create_entry(*arguments, **options):
    with cache.get_or_create_entry(*arguments, **options) as directory:
        return directory


def test_entry_is_rebuilt_only_if_corrupt_or_stale():
    build_directories = []

    def build(directory):
        build_directories.append(directory)
        (directory / "content").write_text("complete")

    directory = create_entry("data", KEY, build, stamp="a")
    create_entry("data", KEY, build, stamp="a")
    assert len(build_directories) == 1
    (directory / "content").write_text("corrupt")
    assert (create_entry("data", KEY, build, stamp="a") / "content").read_text() == "complete"
    create_entry("data", KEY, build, stamp="b")
    assert len(build_directories) == 3


def test_failed_build_keeps_old_entry():
    directory = create_entry("data", KEY, lambda directory: (directory / "content").write_text("old"))
    with pytest.raises(ZeroDivisionError):
        create_entry("data", KEY, lambda directory: 1 / 0, stamp="new")
    assert [path.name for path in directory.parent.iterdir()] == [KEY]
    assert (directory / "content").read_text() == "old"


def test_clear_keeps_downloads_and_user_files(cli):
    for stage in cache.STAGES:
        create_entry(stage, KEY, lambda directory: (directory / "content").write_text("12345"))
    (cache.get_cache_directory() / "data" / "thesis.tex").write_text("mine")
    assert cli.json("cache", "info")["kinds"]["data"]["entries"] == 1
    cli("cache", "clear")
    assert [usage["entries"] for usage in uqbench.cache_info()["kinds"].values()] == [0, 0, 0, 0, 1]
    assert (cache.get_cache_directory() / "data" / "thesis.tex").read_text() == "mine"
    assert uqbench.cache_clear("downloads") == {"downloads": 1}


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], ids=errno.errorcode.get)
def _no_flock(request, monkeypatch):
    """A file system without flock, as Lustre or NFS may be mounted."""

    def raise_os_error(*arguments):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", raise_os_error)


HOLDER_ON_ANOTHER_HOST = """
import errno, fcntl, socket, sys

def fail(*arguments):
    raise OSError(errno.ENOSYS, "Function not implemented")

fcntl.flock = fail
socket.gethostname = lambda: "another-node"
from uqbench.util import cache

cache.LEASE_SECONDS = 1.0
with cache.hold_lock(sys.argv[1]):
    print("locked", flush=True)
    sys.stdin.read()
"""


@pytest.mark.usefixtures("_no_flock")
def test_lease_protects_entry_in_use():
    with (
        cache.get_or_create_entry("data", KEY, lambda directory: (directory / "content").touch()),
        ThreadPoolExecutor() as pool,
    ):
        assert pool.submit(uqbench.cache_clear, "data").result() == {"data": 0}
    assert uqbench.cache_clear("data") == {"data": 1}


@pytest.mark.parametrize("_no_flock", [errno.ENOSYS], indirect=True)
@pytest.mark.usefixtures("_no_flock")
def test_lease_lasts_until_remote_holder_exits(monkeypatch):
    monkeypatch.setattr(cache, "LEASE_SECONDS", 1.0)
    is_acquired = threading.Event()

    def acquire_lock():
        with cache.hold_lock("run"):
            is_acquired.set()

    command = [sys.executable, "-c", HOLDER_ON_ANOTHER_HOST, "run"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "locked\n"
        assert any("another-node" in path.read_text() for path in (cache.get_cache_directory() / "locks").iterdir())
        threading.Thread(target=acquire_lock, daemon=True).start()
        assert not is_acquired.wait(1.5)
        holder.kill()
    assert is_acquired.wait(20)
