"""Old C libraries, Pythons that lack names or hashes, and a /proc that hides things."""

import hashlib
import subprocess
import sys
import textwrap

import pytest

from safeclient import Cache, CacheError
from safeclient._cache import layout
from safeclient._cache.ledger import boot
from safeclient._cache.ledger import file as ledger
from tests.cache.support import DEADLINE, audit, fill, get, object_files

WORKS = """
import sys
import safeclient
from tests.cache import support

cache = safeclient.Cache(sys.argv[1], "256kb")
support.fill(cache, 40)
support.in_parallel(2, lambda _: support.get(cache, "object-39"))
assert support.prefetch(cache, "ahead")
with support.pin(cache, "ahead"):
    stats = cache.stats()
assert (stats.hits, stats.misses) == (2, 41) and stats.evictions > 10, stats
support.audit(cache)
"""

MACHINES = {
    "no F_OFD names": """
        import fcntl
        for name in [name for name in vars(fcntl) if name.startswith("F_OFD_")]:
            delattr(fcntl, name)
        """,
    "glibc without statx": """
        import ctypes
        find = ctypes.CDLL.__getitem__
        ctypes.CDLL.__getitem__ = lambda self, name: find(self, name.replace("statx", "absent"))
        """,
    "seccomp refuses statx": """
        import ctypes, errno
        from safeclient._cache import syscalls
        syscalls._statx = lambda *_: (ctypes.set_errno(errno.EPERM), -1)[1]
        """,
    "FIPS allows BLAKE2 outside of security": """
        import hashlib
        def blake2s(*data, usedforsecurity=True, real=hashlib.blake2s):
            if usedforsecurity:
                raise ValueError("disabled for FIPS")
            return real(*data)
        hashlib.blake2s = blake2s
        """,
    "/proc shows nothing of the system": """
        import sys
        def hide(event, arguments):
            if event == "open" and str(arguments[0]).startswith(("/proc/sys", "/proc/self/mount")):
                raise FileNotFoundError(2, "No such file or directory", arguments[0])
        sys.addaudithook(hide)
        """,
}


@pytest.mark.parametrize("machine", MACHINES)
def test_the_cache_works_on(tmp_path, machine):
    program = textwrap.dedent(MACHINES[machine]) + WORKS
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, timeout=DEADLINE)
    assert not get(Cache(tmp_path, "256kb"), "ahead")  # and other machines' names are the same


@pytest.mark.parametrize("how", ["refuses", "lacks"])
def test_without_blake2_building_a_cache_fails_clearly(tmp_path, monkeypatch, how):
    def refuse(*_, **__):
        raise ValueError("disabled for FIPS")

    monkeypatch.setattr(hashlib, "blake2s", refuse)
    if how == "lacks":
        monkeypatch.delattr(hashlib, "blake2s")
    with pytest.raises(CacheError, match=r"BLAKE2s.*without a cache"):
        Cache(tmp_path, "1mb")


def test_without_a_boot_id_the_clock_tells_a_restart(tmp_path, monkeypatch):
    with monkeypatch.context() as hidden:
        hidden.setattr(boot, "_BOOT_ID", tmp_path / "hidden")
        cache = Cache(tmp_path, "1mb")
        fill(cache, 1)
        with monkeypatch.context() as no_recount:
            no_recount.delattr(ledger, "repair")
            Cache(tmp_path, "1mb")
            hidden.undo()
            Cache(tmp_path, "1mb")  # nor for a process that sees the ID
    (file,) = object_files(cache)
    file.write_bytes(bytes(file.stat().st_size))
    later = boot.boot_time() + 60
    monkeypatch.setattr(boot, "boot_time", lambda: later)
    monkeypatch.setattr(boot, "_BOOT_ID", tmp_path / "hidden")
    cache = Cache(tmp_path, "1mb")
    assert get(cache, "object-0")
    audit(cache)


def test_without_mountinfo_the_file_system_is_unknown(tmp_path, monkeypatch):
    assert layout.file_system_of(str(tmp_path))
    monkeypatch.setattr(layout, "_MOUNTS", tmp_path / "hidden")
    assert layout.file_system_of(str(tmp_path)) == ""
