"""The fetcher's files with what fsspec adds: attributes, and writes that wait for a commit."""

import contextlib
import io
import logging
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from safeclient._errors import AccessDeniedError, InvalidArgumentError
from safeclient._os.wait import shielded
from safeclient._transfer.file import BUFFER_SIZE, ObjectReader
from safeclient._transfer.stream import UploadStream
from safeclient._transfer.writer import ObjectWriter

_log = logging.getLogger("safeclient")


@contextlib.contextmanager
def logging_denial() -> Iterator[None]:
    """Lightning swallows a `PermissionError` when it saves, and trains on without checkpoints."""
    try:
        yield
    except AccessDeniedError as error:
        _log.error("a write was denied, so its object is not stored: %s", str(error))
        raise


class Reader(io.BufferedReader):
    def __init__(self, raw: ObjectReader, fs: Any, path: str) -> None:
        super().__init__(raw, BUFFER_SIZE)
        self.fs, self.path, self.size = fs, path, raw.version.size
        self.full_name = raw.name

    def info(self) -> dict[str, Any]:
        return {"name": self.path, "size": self.size, "type": "file"}

    details = property(info)

    @property
    def blocksize(self) -> NoReturn:
        raise AttributeError("blockcache:: cannot wrap safeclient's files: use cache_blocks=True")

    def __reduce__(self) -> Any:
        """It is opened again, in whatever version the object then has."""
        return self.fs.open, (self.path,), self.tell()

    def __setstate__(self, position: int) -> None:
        self.seek(position)


class Writer(ObjectWriter):
    autocommit, path = True, ""
    fs: Any = None
    _is_committed = False

    @shielded
    def commit(self) -> None:
        self.prepare()
        if not self._is_committed:
            self._in_turn(self._commit)

    def prepare(self) -> None:
        """Raises if a commit is sure to fail."""
        self._store()
        if not self._is_committed:
            self._in_turn(lambda stream: None)  # raises an earlier failure, if there was one

    def discard(self) -> None:
        self.abort()

    def flush(self, force: bool = False) -> None:
        """Nothing shows on the server before `close`."""

    def write(self, data: Any) -> int:
        if self.closed and not self._failure:
            raise InvalidArgumentError(f"{self.name!r} is closed")
        return super().write(data)

    def _store(self) -> None:
        if self.autocommit:
            super()._store()
        elif not self._is_closed:
            self._is_closed = True
            self._in_turn(UploadStream.finish)

    def _commit(self, stream: UploadStream) -> None:
        super()._commit(stream)
        self._is_committed = True

    def _in_turn(self, action: Callable[[UploadStream], None]) -> None:
        with logging_denial() if self._stream else contextlib.nullcontext():
            super()._in_turn(action)


class CompressingWriter(io.BufferedIOBase):
    """A codec's own file leaves the one beneath it open, which would then never be stored."""

    def __init__(self, codec: Any, beneath: Writer) -> None:
        self._codec, self._beneath, self.name = codec, beneath, beneath.name
        self._was_dropped = False

    @property
    def closed(self) -> bool:
        return self._beneath.closed

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._codec.write(data)
        return memoryview(data).nbytes

    def close(self) -> None:
        if not (self._was_dropped or self.closed):
            self._codec.close()
            self._beneath.close()

    def prepare(self) -> None:
        self.close()
        self._beneath.prepare()

    def commit(self) -> None:
        self.close()
        self._beneath.commit()

    def discard(self) -> None:
        self._beneath.discard()

    def _dealloc_warn(self, wrapper: object) -> None:
        """A dropped `TextIOWrapper` calls this, and then `close`, which must store nothing."""
        self._was_dropped = True

    def __del__(self) -> None:
        """Unlike `IOBase`, it does not close."""
