"""The fetcher's files with what fsspec adds: attributes, commits, and storing what is dropped."""

import contextlib
import dataclasses
import io
import logging
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from safeclient import _migrations
from safeclient._backends.base import Context
from safeclient._backends.s3.url import VERSION_MARK
from safeclient._concurrency.fork import ProcessLocal, current_process
from safeclient._concurrency.wait import shielded
from safeclient._errors import (
    AccessDeniedError,
    InvalidArgumentError,
    ObjectChangedError,
    SafeClientError,
    TransferError,
)
from safeclient._fetcher.base import described_by
from safeclient._http.source import UploadSource
from safeclient._interrupts import ignoring
from safeclient._local_files.shelf import Shelf
from safeclient._transfer.file import ObjectReader
from safeclient._transfer.read_pattern import BUFFER_SIZE
from safeclient._transfer.stream import UploadStream
from safeclient._transfer.writer import ObjectWriter
from safeclient.fsspec import _dropped
from safeclient.fsspec._errors import UnsupportedError
from safeclient.fsspec._transaction import Transaction
from safeclient.fsspec._tree import describe_file

# The collector must not finalise a codec while a text wrapper may still flush into it.
_open_codecs: dict[int, Any] = {}
# This process's appends to one object take turns from their check to their commit.
_append_locks = ProcessLocal(lambda: [threading.RLock() for _ in range(256)])
_log = logging.getLogger("safeclient")


class logging_denial:
    """Lightning swallows a `PermissionError` when it saves, and trains on without checkpoints."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, AccessDeniedError):
            _log.error("a write was denied, so its object is not stored: %s", str(error))


class _OfAnObject:
    """What s3fs's open files tell of their object."""

    fs: Any
    path: str
    version_id: Any
    _relabelled_id: str | None = None
    """The version that this file's `setxattr` has made, which has the same bytes."""

    @property
    def bucket(self) -> str:
        return str(self.fs.split_path(self.path)[0])

    @property
    def key(self) -> str:
        return str(self.fs.split_path(self.path)[1])

    def metadata(self, refresh: bool = False, **options: Any) -> Any:
        return self.fs.metadata(
            self.path, refresh, self._relabelled_id or self.version_id, **options
        )

    def getxattr(self, xattr_name: str, **options: Any) -> Any:
        version_id = self._relabelled_id or self.version_id
        return self.fs.getxattr(self.path, xattr_name, version_id=version_id, **options)

    def url(self, **options: Any) -> Any:
        return self.fs.url(self.path, version_id=self.version_id, **options)


class Reader(io.BufferedReader, _OfAnObject):
    def __init__(self, raw: ObjectReader, fs: Any, path: str, context: Context) -> None:
        """`context` has the URL that `raw` reads, with the version if it is pinned to one."""
        super().__init__(raw, BUFFER_SIZE)
        self.fs, self.path, self.size = fs, path, raw.version.size
        self.full_name, self._version, self._context = raw.name, raw.version, context
        self.version_id = getattr(context.url, "version_id", None) or None

    def info(self) -> dict[str, Any]:
        """Of the version that is being read."""
        size, etag, modified, *_, headers = self._version
        found = described_by(self._context, size, etag, headers or {}, modified)
        if headers is None:  # a local file, or blocks from the cache
            found = dataclasses.replace(found, metadata=None)
        return describe_file(self.path, found)

    details = property(info)

    @property
    def loc(self) -> int:
        return self.tell()

    def readuntil(self, char: bytes = b"\n", blocks: int | None = None) -> bytes:
        """Up to the next `char` and with it, or to the end. `blocks` bytes are searched at once."""
        start, data = self.tell(), bytearray()
        while block := self.read(blocks or BUFFER_SIZE):
            searched = max(len(data) - len(char) + 1, 0)
            data += block
            if (at := data.find(char, searched)) >= 0:
                del data[at + len(char) :]
                break
        self.seek(start + len(data))
        return bytes(data)

    def setxattr(self, copy_kwargs: Any = None, **pairs: str | None) -> None:
        version_id = self._relabelled_id or self.version_id
        if version_id and version_id != self._current_id():
            raise InvalidArgumentError(
                f"{self.full_name!r} is an old version, which is only read: to change the current "
                "one, use the filesystem's setxattr"
            )
        self.fs.setxattr(self.path, copy_kwargs, **pairs)
        self._relabelled_id = version_id and self._current_id()

    def _current_id(self) -> str:
        return self.fs.info(self.path)["VersionId"] or "null"

    @property
    def blocksize(self) -> NoReturn:
        raise AttributeError("blockcache:: cannot wrap safeclient's files: use cache_blocks=True")

    def __reduce__(self) -> Any:
        path = self.path
        if self.version_id and VERSION_MARK not in path:
            path += f"{VERSION_MARK}{self.version_id}"
        return self.fs.open, (path,), {"position": self.tell(), "etag": self._version.etag}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _migrations.open_file_state(state, self._version.etag)
        if state["position"] and state["etag"] != self._version.etag:
            raise ObjectChangedError(f"{self.full_name!r} was replaced while it was being read")
        self.seek(state["position"])


class Receipt:
    """Keeps the context of an upload's last request, which learns the version that it has made."""

    def __init__(self, new_context: Callable[[], Context]) -> None:
        self._new_context = new_context
        self.last: Context | None = None

    def new_context(self) -> Context:
        context = self.last = self._new_context()
        return context


class Writer(ObjectWriter, _OfAnObject):
    receipt: Receipt
    autocommit, path = True, ""
    fs: Any = None
    _transaction: Transaction | None = None
    _is_handed_out = _was_written_in_flight = False
    _uncaught_at_open: BaseException | None = None
    is_base_current: Callable[[], bool] | None = None
    """For an append: whether the object is still the one that was read."""

    def hand_out(self, mode: str, autocommit: bool, transaction: Transaction | None) -> None:
        """From here on, dropping the file stores it."""
        if transaction:
            transaction.add(self, mode)
        self.autocommit, self._transaction = autocommit, transaction
        self._is_handed_out, self._uncaught_at_open = True, _last_uncaught()
        _dropped.watch(self)

    @shielded
    def commit(self) -> None:
        """Close it and store it, whatever is being handled. A transaction's waits for the end."""
        self.prepare()
        if not self._transaction:
            self.publish()

    def prepare(self) -> None:
        """Raises if a commit is sure to fail."""
        self._store()
        if not self._is_committed:
            self._in_turn(self._check_base)  # also raises an earlier failure, if there was one

    @shielded
    def publish(self) -> None:
        if not self._is_committed:
            self._in_turn(self._commit)

    @property
    def version_id(self) -> str | None:
        """Of the stored object, if the filesystem is version-aware."""
        last = self.receipt.last
        return last.stored_version_id if last and self.fs.version_aware else None

    def setxattr(self, copy_kwargs: Any = None, **pairs: str | None) -> NoReturn:
        raise UnsupportedError("setxattr is not for a file being written: pass Metadata= to open")

    @property
    def is_pending(self) -> bool:
        return self._stream is not None

    def discard(self, why: str = "") -> None:
        """With a reason, a later `close` raises it."""
        if why and self._stream:
            self._failure = TransferError(f"{self.name!r} is not stored: {why}")
        self.abort()

    def flush(self, force: bool = False) -> None:
        super().flush()

    def write(self, data: Any) -> int:
        if self.closed and not self._failure:
            raise InvalidArgumentError(f"{self.name!r} is closed")
        self._was_written_in_flight = self.is_in_an_exception
        return super().write(data)

    @shielded
    def write_whole(
        self, source: UploadSource, on_progress: Callable[[int], object] | None
    ) -> None:
        """All that the file will hold, with no copy in a buffer."""
        self._in_turn(lambda stream: stream.write_whole(source, on_progress))

    @property
    def is_in_an_exception(self) -> bool:
        return self._in_flight() is not None

    def may_be_incomplete(self) -> bool:
        """A gzip file's block that fails still writes a trailer, and drops this file later."""
        uncaught = _last_uncaught()
        has_crashed = uncaught is not None and uncaught is not self._uncaught_at_open
        return has_crashed or self._was_written_in_flight or self.is_in_an_exception

    def finish_dropped(self) -> None:
        self._store()

    def __del__(self) -> None:
        if not self._stream or self._process is not current_process():
            return
        if not self._is_handed_out:
            self.abort()
        elif self.autocommit or self._transaction:
            _dropped.on_drop(self)
        elif not sys.is_finalizing():
            _log.warning("%r is not stored: it was dropped without a commit()", self.name)
            self.abort()

    def _store(self) -> None:
        if self.autocommit or self._failure:
            super()._store()
        elif not self._is_closed:
            self._is_closed = True
            shelf = self._transaction.shelf if self._transaction else Shelf()
            self._in_turn(lambda stream: stream.finish(shelf))
            if self._transaction:
                self._transaction.take_over(self)

    def _commit(self, stream: UploadStream) -> None:
        if not self.is_base_current:
            return super()._commit(stream)
        locks = _append_locks.get()
        with locks[hash(self.name) % len(locks)]:
            self._check_base(stream)
            super()._commit(stream)

    def _check_base(self, stream: UploadStream) -> None:
        if self.is_base_current and not self.is_base_current():
            raise ObjectChangedError(
                f"nothing is appended to {self.name!r}: it was changed after this file was opened. "
                "Open it and append again"
            )

    def _in_turn(self, action: Callable[[UploadStream], None]) -> None:
        try:
            with logging_denial() if self._stream else contextlib.nullcontext():
                super()._in_turn(action)
        finally:
            if self._transaction and not self._stream and self._transaction.is_open:
                self._transaction.take_over(self)


class CompressingWriter(io.BufferedIOBase):
    """A codec's own file leaves the one beneath it open. This one closes both."""

    def __init__(self, codec: Any, beneath: Writer) -> None:
        self._beneath, self.name = beneath, beneath.name
        self._was_dropped, self._process = False, current_process()
        self.may_be_incomplete = beneath.may_be_incomplete
        _open_codecs[id(self)] = codec
        _dropped.watch(self)

    @property
    def closed(self) -> bool:
        return self._beneath.closed

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        _open_codecs.get(id(self), self._beneath).write(data)  # the closed file says what is wrong
        return memoryview(data).nbytes

    def flush(self) -> None:
        self._beneath.flush()

    def close(self) -> None:
        if self._was_dropped:
            self._was_dropped = False
            return
        try:
            if not self._beneath.is_in_an_exception:
                self._close_codec()
            self._beneath.close()
        except BaseException:
            self.discard("closing it has failed")
            raise

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self.discard() if kind else self.finish_dropped()

    def commit(self) -> None:
        self._close_codec()
        self._beneath.commit()

    def finish_dropped(self) -> None:
        self._close_codec()
        self._beneath.finish_dropped()

    def discard(self, why: str = "") -> None:
        self._beneath.discard(why)
        with ignoring(SafeClientError):  # it has nowhere to write its trailer
            self._close_codec()

    def abort(self) -> None:
        self.discard()

    def _close_codec(self) -> None:
        codec = _open_codecs.pop(id(self), None)
        try:
            if codec is not None:
                codec.close()
        except BaseException:
            self._beneath.discard("its compressor has failed")
            raise

    def _dealloc_warn(self, wrapper: object) -> None:
        """A dropped `TextIOWrapper` calls this, and then `close`, which nobody asked for."""
        self._was_dropped = True

    def __del__(self) -> None:
        if self.closed or self._process is not current_process():
            with ignoring(SafeClientError):
                self._close_codec()
        else:
            _dropped.on_drop(self)


class TextWriter(io.TextIOWrapper):
    """It holds back text, which a commit of the file beneath it would leave out."""

    buffer: Any

    def commit(self) -> None:
        if not self.closed:
            self.flush()
        self.buffer.commit()

    def discard(self) -> None:
        self.buffer.discard()

    abort = discard


def _last_uncaught() -> BaseException | None:
    """Python keeps the exception that ended the program, or a notebook's cell."""
    return getattr(sys, "last_value", None)
