"""Attaching memray to a running process for a few seconds, and reading what stayed allocated."""

import collections
import contextlib
import importlib.util
import mmap
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from safeclient._errors import ProbeError
from safeclient.probe._agent._safeclient_agent.stack import is_user_code
from safeclient.probe._collect import procfs
from safeclient.probe._collect.source_lines import source_texts
from safeclient.probe._recording import Event

SECONDS = 8
_TIMEOUT = 60.0  # to attach, and again to write the capture
_TIMEOUT_TO_LET_GO = 5.0
_TOP = 3
_PYTHONS_OWN = re.compile(r"_?Py[A-Z_]|.*/(?:Objects|Python)/|(?:Objects|Python)/")
# They allocate for whoever calls them.
_PLUMBING = re.compile(r"<unknown>|operator new|_*rust|(?:\w+ )?(?:std|__gnu_cxx|alloc|core)::")


def check_installed() -> None:
    if not importlib.util.find_spec("memray"):
        raise ProbeError(
            "--native, and --explain with --pid, need memray in the probe's Python and in the"
            " job's: pip install memray"
        )


def attach(pid: int) -> Event:
    """What the process allocated and kept, by line and function, or why that could not be seen."""
    try:
        libraries = procfs.mapped_libraries(pid)
        with tempfile.TemporaryDirectory(prefix="safeclient-memray-") as folder:
            if os.geteuid() == 0:  # the process writes the capture, and may be another user's
                os.chown(folder, os.stat(f"/proc/{pid}").st_uid, -1)
            _capture(pid, capture := Path(folder, "capture"))
            found = _kept_allocations(capture, libraries)
    except Exception as error:  # memray's too: the report must not be lost with them
        return {"attachment": {"pid": pid, "error": str(error)}}
    texts = source_texts(allocation["source"] for allocation in found)
    return {"attachment": {"pid": pid, "seconds": SECONDS, "allocations": found, "texts": texts}}


def _capture(pid: int, path: Path) -> None:
    options = ("--native", "--aggregate", "--no-compress", f"--duration={SECONDS}")
    command = [sys.executable, "-m", "memray", "attach", *options, f"--output={path}", str(pid)]
    # In a session of its own, so that its debugger can be asked to let go of the process.
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as memray:
        try:
            errors = memray.communicate(timeout=_TIMEOUT)[1]
        except subprocess.TimeoutExpired:
            raise ProbeError("the process did not answer the debugger") from None
        finally:
            for stop in signal.SIGTERM, signal.SIGKILL:
                if memray.poll() is None:
                    os.killpg(memray.pid, stop)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        memray.wait(_TIMEOUT_TO_LET_GO)
    if memray.returncode:
        raise ProbeError(" ".join(errors.split())[-300:])
    deadline = time.monotonic() + SECONDS + _TIMEOUT
    while str(path) in _files_held(pid, path.parent):
        if time.monotonic() > deadline:
            raise ProbeError("the process did not finish its capture")
        time.sleep(0.2)
    if not path.stat().st_size:
        raise ProbeError("the process ended before its capture did")


def _files_held(pid: int, folder: Path) -> set[str]:
    with contextlib.suppress(OSError):
        return procfs.files_held(pid, str(folder))
    return set()


def _kept_allocations(capture: Path, libraries: list[str]) -> list[Event]:
    import memray

    records = sorted(memray.FileReader(capture).get_leaked_allocation_records(), key=_size)[-200:]
    sizes: collections.Counter[tuple[str | None, str | None]] = collections.Counter()
    for record in records:
        lines = [(file, line) for _, file, line in record.stack_trace()]
        file, line = min(lines, key=lambda each: not is_user_code(each[0]), default=("", 0))
        sizes[f"{file}:{line}" if file else None, _native_function(record)] += record.size
    return [
        {
            "source": source,
            "function": function and re.sub(r"::h[0-9a-f]{16}$", "", function)[:200],
            "library": function and _library_of(function, libraries),
            "size": size,
        }
        for (source, function), size in sizes.most_common(_TOP)
    ]


def _size(record: Any) -> int:
    return int(record.size)


def _native_function(record: Any) -> str | None:
    """The innermost that has a name, or None where Python itself allocated."""
    for function, file, _ in record.native_stack_trace():
        if _PYTHONS_OWN.match(function) or _PYTHONS_OWN.match(file):
            return None
        if not _PLUMBING.match(function):
            return str(function)
    return None


def _library_of(function: str, libraries: list[str]) -> str | None:
    """memray gives no file for a function, so this looks for its symbol in those mapped."""
    name = re.split(r"[<( ]", function)[0]
    if rust_hash := re.search(r"h[0-9a-f]{16}", function):
        symbol = rust_hash[0]
    elif "::" in name:  # as C++ mangles it
        symbol = "".join(f"{len(part)}{part}" for part in name.split("::"))
    else:
        symbol = f"{name}\0"
    names = []
    for path in libraries:
        with (
            contextlib.suppress(OSError, ValueError),
            open(path, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            if data.find(symbol.encode()) >= 0:
                names.append(os.path.basename(path))
    # Its callers name it too. The library that it is named after is the likeliest to define it.
    own = [n for n in names if re.split(r"[.-]", n.removeprefix("lib"))[0] in function]
    return " or ".join((own or names)[:2]) or None
