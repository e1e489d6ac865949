import errno
import fcntl
import os
import subprocess
import sys
import threading

import pytest

from safeclient._cache import layout
from safeclient._cli.main import main
from safeclient._local_files import memfd
from tests.namespaces import ONLY_PROCESSES, after_mounting, with_proc
from tests.processes import DEADLINE

LABELS = ["Kernel", "/proc", "Open files", "/dev/shm", "Cache", "Locks"]


def findings(output):
    return {line[:12].strip(): line[13:] for line in output.splitlines()}


def doctor(prefix, *words):
    command = [*prefix, sys.executable, "-m", "safeclient", "doctor", *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    assert "Traceback" not in done.stderr
    return done.returncode, findings(done.stdout)


def test_without_a_url_it_checks_the_machine_and_leaves_nothing(tmp_path, no_keys, capsys):
    assert main(["doctor", "--cache", str(tmp_path / "new/cache")]) == 0
    found = findings(capsys.readouterr().out)
    assert list(found) == LABELS
    assert os.uname().release in found["Kernel"]
    assert found["Locks"].startswith("ok")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(("key", "status"), [("key", 0), ("absent", 1)])
def test_with_a_url_the_read_decides_the_status(scripted, monkeypatch, capsys, key, status):
    scripted.put("key", b"")
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    assert main(["doctor", f"s3://bucket/{key}"]) == status
    found = findings(capsys.readouterr().out)
    assert (next(iter(found)), list(found)[-6:]) == ("Endpoint", LABELS)
    assert found["Locks"].startswith("FAILED")


def refuse(code):
    def refusing(*_):
        raise OSError(code, os.strerror(code))

    return refusing


@pytest.mark.parametrize(
    ("module", "name", "broken", "label", "words"),
    [
        (fcntl, "flock", lambda *_: None, "Locks", "keeps nobody out. Put the cache"),
        (fcntl, "flock", refuse(errno.ENOLCK), "Locks", "No locks available. Put the cache"),
        (fcntl, "fcntl", lambda *_: 0, "Locks", "a byte lock in"),
        (fcntl, "fcntl", refuse(errno.EINVAL), "Locks", "refuses F_OFD_SETLK"),
        (memfd, "seal", refuse(errno.EINVAL), "Kernel", "allows memfd_create"),
    ],
)
def test_a_failed_check_says_what_to_do(monkeypatch, capsys, module, name, broken, label, words):
    monkeypatch.setattr(module, name, broken)
    assert main(["doctor"]) == 1
    out, err = capsys.readouterr()
    assert findings(out)[label].startswith("FAILED")
    assert words in findings(out)[label]
    assert label in err


def test_a_lock_that_hangs_is_a_failure(monkeypatch, capsys):
    released = threading.Event()
    monkeypatch.setattr(fcntl, "flock", lambda *_: released.wait(DEADLINE))
    try:
        assert main(["doctor", "--timeout=0.5"]) == 1
    finally:
        released.set()
    assert "no answer in 0.5 s" in findings(capsys.readouterr().out)["Locks"]


def test_a_folder_that_cannot_hold_a_cache(tmp_path, scripted, monkeypatch, capsys):
    (tmp_path / "file").touch()
    (tmp_path / "safeclient-v9").mkdir()
    url = scripted.put("key", b"")
    for folder, words in [(tmp_path / "file/cache", "Not a directory"), (tmp_path, "upgrade")]:
        assert main(["doctor", url, "--cache", str(folder)]) == 1
        assert words in findings(capsys.readouterr().out)["Cache"]
    monkeypatch.setattr(layout, "file_system_of", lambda folder: "lustre")
    assert main(["doctor", "--cache", str(tmp_path / "new")]) == 0
    assert "on lustre, and no other node" in findings(capsys.readouterr().out)["Cache"]
    assert main(["doctor", "--cache", "s3://bucket/"]) == main(["doctor", "--timeout=0"]) == 2


@pytest.mark.parametrize(("limit", "status", "level"), [(1024, 0, "warning"), (256, 1, "FAILED")])
def test_a_low_limit_on_open_files(limit, status, level):
    code, found = doctor(["sh", "-c", f'ulimit -n {limit} && exec "$@"', "-"])
    assert (code, found["Open files"].split(",")[0]) == (status, level)
    assert (
        f"`ulimit -n 4096` before the job, once the hard limit of {limit:,}" in found["Open files"]
    )


def test_a_small_dev_shm_and_a_cache_in_memory():
    prefix = after_mounting("-t tmpfs -o size=64m none /dev/shm")
    code, found = doctor(prefix, "--cache=/dev/shm/cache")
    assert code == 0
    assert found["/dev/shm"].startswith("warning, only 64.0 MiB free of 64.0 MiB")
    assert "takes memory" in found["Cache"]


def test_a_read_only_dev_shm():
    code, found = doctor(after_mounting("-t tmpfs -o ro none /dev/shm"))
    assert code == 1
    assert "Read-only file system" in found["/dev/shm"]


def test_a_restricted_proc():
    code, found = doctor(with_proc(ONLY_PROCESSES))
    assert code == 0
    assert "shows only processes" in found["/proc"]
    code, found = doctor(with_proc(None))
    assert (code, found["Kernel"][:2]) == (1, "ok")
    assert "Mount /proc" in found["/proc"]
