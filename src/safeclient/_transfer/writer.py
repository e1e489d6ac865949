"""A file whose object is stored on a clean close, and only then.

Invariants:
- Any exception in a write, a signal handler's too, ends the upload: part of the data is missing.
  Every later `write` and `close` raises, so a caller that swallowed the first cannot miss it.
- A `close` that returns has stored the object, unless the caller has aborted it. A wrapper closes
  the file alike whether or not its block has failed, so during an exception `close` stores nothing.
- Threads take turns under one lock. A signal handler that comes into a call is refused.
- A forked child can neither store nor abort its parent's upload.
"""

import copy
import io
import logging
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from safeclient._concurrency.fork import current_process
from safeclient._concurrency.wait import shielded
from safeclient._errors import (
    InvalidArgumentError,
    SafeClientError,
    TransferError,
    releasing_frames,
)
from safeclient._http.checksums import Crc32
from safeclient._job.job_counters import saving
from safeclient._transfer.stream import UploadStream
from safeclient._util.arguments import check_bytes

_log = logging.getLogger("safeclient")


class ObjectWriter(io.BufferedIOBase):
    mode = "wb"
    _stream: UploadStream | None = None
    _is_committed = False

    def __init__(
        self, url: str, stream: UploadStream, committing: Callable[[Callable[[], None]], None]
    ) -> None:
        """`committing` is given the action that stores the object, and runs it."""
        self.name, self._committing = url, committing
        self._process, self._lock = current_process(), threading.RLock()
        self._is_closed = self._is_busy = self._wrapper_was_dropped = False
        self._failure: SafeClientError | None = None
        self._size, self._handled_at_open = 0, sys.exc_info()[1]
        self._was_flushed_in_flight = False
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
        self._was_flushed_in_flight = self._in_flight() is not None

    @releasing_frames
    @shielded
    def write(self, data: Any) -> int:
        with check_bytes("write", data) as view:
            self._in_turn(lambda stream: self._write(stream, view))
            return len(view)

    def _write(self, stream: UploadStream, view: memoryview) -> None:
        stream.write(view)
        self._size, self._was_flushed_in_flight = stream.size, False

    @releasing_frames
    @shielded
    def close(self) -> None:
        """Store the object, and return once the server has it.

        While an exception newer than the `open` is being handled, it stores nothing and raises.
        """
        if self._wrapper_was_dropped:
            self._wrapper_was_dropped = False
        elif not self._is_closed and self._in_flight() is not None:
            self._refuse_to_close()
        else:
            self._store()

    @releasing_frames
    @shielded
    def commit(self) -> None:
        """Close the file and store it, even while an exception is being handled."""
        if self._stream is None and not self._is_committed:
            raise self._why_closed()
        self._store()

    def _store(self) -> None:
        try:
            if self._failure or not self._is_closed:
                self._in_turn(self._commit)
        finally:
            self._is_closed, self._handled_at_open = self._stream is None, None

    def _refuse_to_close(self) -> NoReturn:
        if self._process is not current_process():
            raise self._not_ours()
        kind = type(self._in_flight()).__name__
        self._failure = self._failure or TransferError(
            f"{self.name!r} is not stored: it was closed while {kind} was being handled, so it "
            "may be incomplete. To store it all the same, call commit() in place of close()"
        )
        self.abort()
        # A wrapper flushes and then closes. Its block must end in the exception that it met.
        if _must_go_on(sys.exc_info()[1], self._was_flushed_in_flight):
            _log.warning("%s", str(self._failure))
            raise
        raise self._why_closed()

    def _commit(self, stream: UploadStream) -> None:
        self._committing(stream.commit)
        self._stream, self._is_committed = None, True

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
        if self._stream and self._process is current_process() and _ends_quietly(error):
            _log.warning("%r is not stored: %s left its block", self.name, type(error).__name__)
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

    def _in_flight(self) -> BaseException | None:
        """The exception that is being handled, if it came after the `open`."""
        error = sys.exc_info()[1]
        return None if error is self._handled_at_open else error

    def _why_closed(self) -> SafeClientError:
        return copy.copy(self._failure or InvalidArgumentError(f"{self.name!r} is closed"))

    def _not_ours(self) -> SafeClientError:
        return InvalidArgumentError(f"{self.name!r} belongs to the process that opened it")

    @saving
    def _in_turn(self, action: Callable[[UploadStream], None]) -> None:
        if self._process is not current_process():
            raise self._not_ours()
        with self._lock:
            if self._is_busy:
                raise InvalidArgumentError(f"{self.name!r} is in the middle of another call")
            if not (stream := self._stream):
                raise self._why_closed()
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


def lending_to(file: ObjectWriter, size: int = 0) -> Callable[[bytes | memoryview], Crc32]:
    """For a new file of about `size` bytes: its stream's `lend`, in turn with its other calls."""

    def lend(data: bytes | memoryview) -> Crc32:
        crcs: list[Crc32] = []
        in_turn(lambda stream: crcs.append(stream.lend(memoryview(data))))
        file._size += len(data)  # noqa: SLF001
        return crcs[0]

    in_turn = file._in_turn  # noqa: SLF001
    in_turn(lambda stream: stream.expect_loans(size))
    return lend


def _must_go_on(error: BaseException | None, is_a_wrappers: bool) -> bool:
    """Whether `close` raises `error` again. One that ends quietly would hide the lost file."""
    return not _ends_quietly(error) and (is_a_wrappers or not isinstance(error, Exception))


def _ends_quietly(error: object) -> bool:
    if isinstance(error, SystemExit):
        return not error.code
    return isinstance(error, GeneratorExit | StopIteration | StopAsyncIteration)
