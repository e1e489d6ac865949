"""A file whose object is stored on a clean close, and only then.

Invariants:
- Any exception in a write, a signal handler's too, ends the upload: part of the data is missing.
  Every later `write` and `close` raises, so a caller that swallowed the first cannot miss it.
- Threads take turns under one lock. A signal handler that comes into a call is refused.
- A forked child can neither store nor abort its parent's upload.
"""

import copy
import dis
import io
import logging
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from safeclient._errors import (
    InvalidArgumentError,
    SafeClientError,
    TransferError,
    releasing_frames,
)
from safeclient._os.fork import current_process
from safeclient._os.wait import shielded
from safeclient._transfer.stream import UploadStream
from safeclient._util.arguments import check_bytes

_log = logging.getLogger("safeclient")
_LEAVES_A_WITH_BLOCK = dis.opmap["WITH_EXCEPT_START"]


class ObjectWriter(io.BufferedIOBase):
    mode = "wb"
    _stream: UploadStream | None = None

    def __init__(
        self, url: str, stream: UploadStream, committing: Callable[[Callable[[], None]], None]
    ) -> None:
        """`committing` is given the action that stores the object, and runs it."""
        self.name, self._committing = url, committing
        self._process, self._lock = current_process(), threading.RLock()
        self._is_closed = self._is_busy = self._wrapper_was_dropped = False
        self._failure: SafeClientError | None = None
        self._size, self._handled_at_open = 0, sys.exc_info()[1]
        self._stream = stream

    @property
    def closed(self) -> bool:
        return self._is_closed

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def flush(self) -> None:
        """Nothing shows on the server before `close`."""

    @releasing_frames
    @shielded
    def write(self, data: Any) -> int:
        with check_bytes("write", data) as view:
            self._in_turn(lambda stream: self._write(stream, view))
            return len(view)

    def _write(self, stream: UploadStream, view: memoryview) -> None:
        stream.write(view)
        self._size = stream.size

    @releasing_frames
    @shielded
    def close(self) -> None:
        """Store the object, and return once the server has it."""
        if self._wrapper_was_dropped:
            self._wrapper_was_dropped = False
        elif not self._is_closed and self._is_closed_by_a_failing_block():
            _log.warning("%r is not stored: it was closed because of an exception", self.name)
            self.abort()
        else:
            self._store()

    def _store(self) -> None:
        try:
            if not self._is_closed:
                self._in_turn(self._commit)
        finally:
            self._is_closed, self._handled_at_open = self._stream is None, None

    def _commit(self, stream: UploadStream) -> None:
        self._committing(stream.commit)
        self._stream = None

    @shielded
    def abort(self) -> None:
        """Close the file and store nothing. An object that was there before stays."""
        if self._stream and self._process is current_process():
            self._in_turn(self._abort)
        self._is_closed, self._handled_at_open = True, None

    def _abort(self, stream: UploadStream) -> None:
        self._stream = None
        stream.abort()

    @releasing_frames
    @shielded
    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self.abort() if kind else self._store()

    def __del__(self) -> None:
        if self._stream and self._process is current_process() and not sys.is_finalizing():
            _log.warning(
                "%r is not stored: it was dropped without being closed. Closing a gzip or like "
                "file around it does not close it: open each in a `with`",
                self.name,
            )
            self.abort()

    def _dealloc_warn(self, wrapper: object) -> None:
        """A dropped `TextIOWrapper` calls this, and then `close`, which nobody asked for."""
        self._wrapper_was_dropped = True

    def _is_closed_by_a_failing_block(self) -> bool:
        """A wrapper's `with` block closes us alike, whether or not it ends in an exception."""
        error = sys.exc_info()[1]
        if error is None or error is self._handled_at_open:
            return False
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        return any(each.f_code.co_code[each.f_lasti] == _LEAVES_A_WITH_BLOCK for each in frames)

    def _in_turn(self, action: Callable[[UploadStream], None]) -> None:
        if self._process is not current_process():
            raise InvalidArgumentError(f"{self.name!r} belongs to the process that opened it")
        with self._lock:
            if self._is_busy:
                raise InvalidArgumentError(f"{self.name!r} is in the middle of another call")
            if not (stream := self._stream):
                raise copy.copy(self._failure or InvalidArgumentError(f"{self.name!r} is closed"))
            try:
                self._is_busy = True
                action(stream)
            except BaseException as error:
                self._is_busy, self._stream = False, None
                why = f"{self.name!r} is not stored: a write ended in {type(error).__name__}"
                is_ours = isinstance(error, SafeClientError)
                self._failure = copy.copy(error) if is_ours else TransferError(why)  # type: ignore[assignment]
                stream.abort()
                raise
            self._is_busy = False
