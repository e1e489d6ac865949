"""Where the main thread is, which tells a job's training from what follows it."""

from __future__ import annotations

import os
import sys
from _thread import get_ident, get_native_id  # before gevent replaces them
from ctypes import c_int, c_void_p
from os import close

from .c_api import function

AGENT_FOLDER = os.path.dirname(__file__)
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_TRAINING = ("/torch/autograd/__init__.py", "/torch/optim/")  # the backward pass and the step
_FIRST_THREAD = get_ident() if get_native_id() == os.getpid() else None

_thread_state = function("PyThreadState_Get", c_void_p)
_dump_traceback = function("_Py_DumpTraceback", None, c_int, c_void_p)


def is_user_code(filename: str) -> bool:
    libraries = "site-packages" in filename or "dist-packages" in filename
    internal = filename.startswith(("<", _STANDARD_LIBRARY, AGENT_FOLDER))
    return not libraries and (not internal or filename == "<string>")


class MainThread:
    def __init__(self) -> None:
        self._ident = get_ident()
        # Any other thread's state may be freed while the process lives.
        lasting = self._ident == _FIRST_THREAD
        self._state = _thread_state() if lasting and _thread_state else None

    def activity(self) -> dict[str, int]:
        """A hash of the user's own lines on the stack, and whether torch is learning."""
        if not self._state:
            return {}
        frames = self._printed_frames() if sys.version_info[:2] == (3, 11) else self._frames()
        return {
            "place": hash(tuple(frame for frame in frames if is_user_code(frame[0]))) % 10**9,
            "training": int(any(part in name for name, _ in frames for part in _TRAINING)),
        }

    def _frames(self) -> list[tuple[str, object]]:
        frames: list[tuple[str, object]] = []
        frame = sys._current_frames().get(self._ident)  # noqa: SLF001
        while frame:
            frames.append((frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back
        return frames

    def _printed_frames(self) -> list[tuple[str, object]]:
        """3.11 can crash if it collects garbage while it makes objects of another's frames."""
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            _dump_traceback(writer, self._state)
            lines = os.read(reader, 2**16).decode().split('File "')[1:]
        finally:
            close(reader)
            close(writer)
        return [(name, rest) for name, _, rest in (line.partition('", ') for line in lines)]
