"""Local paths and `file://` URLs."""

import datetime
import email.utils
import io
import mmap
import os
import re
import stat
import time
import urllib.parse
from collections.abc import Callable, Iterator

from safeclient._backends.base import (
    Backend,
    Context,
    NotModified,
    ObjectInfo,
    RangeRequest,
    RangeResponse,
    UploadSource,
    Version,
)
from safeclient._errors import InvalidArgumentError, ObjectChangedError, from_os_error, suppress
from safeclient._os import atomic_file
from safeclient._os.partial_files import PARTIAL_NAME
from safeclient._os.wait import Deadline, check_cancelled
from safeclient._util.arguments import check_path
from safeclient._util.text import without_secrets

_PIECE = 2**20


class LocalBackend(Backend):
    kind, name = "a file system", "this machine"

    def parse(self, url: str, as_prefix: bool = False) -> str:
        path = check_path("the source", url)
        if match := re.fullmatch(r"file://(?:localhost)?(/.*)", path, re.IGNORECASE | re.DOTALL):
            path = urllib.parse.unquote(match[1], errors="surrogateescape")
        elif re.match(r"\s*([a-z][a-z0-9+.-]*://|s3a?:/)", path, re.IGNORECASE):
            raise InvalidArgumentError(
                f"cannot download {without_secrets(path)!r}: "
                "write s3://bucket/key, file:///path or a local path"
            )
        if not path or "\0" in path:
            raise InvalidArgumentError(f"{path!r} is not a path")
        return path

    def cache_name(self, url: str) -> str:
        return os.path.abspath(url)

    def open_range(
        self, context: Context, request: RangeRequest, stall_timeout: float
    ) -> RangeResponse:
        context.metrics.requested()
        context.log_request("OPEN", (), f"from byte {request.start}", time.monotonic())
        body = _FileBody(context, request)
        if request.unless == body.version.etag and not request.version:
            body.close()
            raise NotModified
        return RangeResponse(body.version, request.start, body.end, body)

    def list(self, new_context: Callable[[], Context]) -> Iterator[ObjectInfo]:
        folder, start = os.path.split(new_context().url)
        return _walk(folder, start)

    def upload(self, new_context: Callable[[], Context], source: UploadSource) -> None:
        def fill(descriptor: int) -> None:
            for offset in range(0, source.size, _PIECE):
                atomic_file.write_at(descriptor, source.read_at(_PIECE, offset), offset)

        context = new_context()
        atomic_file.publish(context.url, None, context.timeout, fill)


class _FileBody:
    def __init__(self, context: Context, request: RangeRequest) -> None:
        self._context, self._position = context, request.start
        try:
            # Without O_NONBLOCK, a pipe would wait for a writer.
            self._file = io.FileIO(context.url, opener=lambda p, f: os.open(p, f | os.O_NONBLOCK))
            status = os.fstat(self._file.fileno())
            if not stat.S_ISREG(status.st_mode):
                self.close()
                raise context.error(InvalidArgumentError, "it is not a regular file")
            # What the kernel makes up, as in /proc, has no true size until it is read.
            is_made_up = not status.st_blocks and status.st_size <= mmap.PAGESIZE
            self._whole = self._file.readall() if is_made_up else None
        except OSError as error:
            raise self._failure(error) from None
        size = status.st_size if self._whole is None else len(self._whole)
        modified = email.utils.formatdate(status.st_mtime, usegmt=True)
        self.version = Version(size, _etag(status), modified)
        if request.version and _is_still(request.version, status):
            self.version, size = request.version, request.version.size
        self.end = size if request.end is None else min(request.end, size)

    def read(self, stall: Deadline) -> bytes:
        check_cancelled()
        start, count = self._position, min(_PIECE, self.end - self._position)
        if self._whole is not None:
            piece = self._whole[start : start + count]
        else:
            try:
                piece = os.pread(self._file.fileno(), count, start)
                now = os.fstat(self._file.fileno())
            except OSError as error:
                raise self._failure(error) from None
            if not _is_still(self.version, now):
                raise self._context.error(ObjectChangedError, "it was written to while being read")
        self._position += len(piece)
        return piece

    def close(self) -> None:
        self._file.close()

    def _failure(self, error: OSError) -> Exception:
        return from_os_error(error, f"cannot read {self._context.url!r}", self._context.url)


def _etag(status: os.stat_result) -> str:
    return f"{status.st_ino:x}-{status.st_mtime_ns:x}-{status.st_size:x}"


def _is_still(version: Version, status: os.stat_result) -> bool:
    """A file that has grown is taken for a log, and is read up to the size first seen."""
    has_grown = status.st_size > version.size and version.etag.startswith(f"{status.st_ino:x}-")
    return has_grown or _etag(status) == version.etag


def _walk(folder: str, start: str = "") -> Iterator[ObjectInfo]:
    """In the order of the whole paths. Links to folders are not followed."""
    try:
        with os.scandir(folder or ".") as entries:
            names = [each.name + "/" * each.is_dir(follow_symlinks=False) for each in entries]
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise from_os_error(error, f"cannot list {folder!r}", folder) from None
    for path in sorted(os.path.join(folder, name) for name in names if name.startswith(start)):
        if path.endswith("/"):
            yield from _walk(path)
            continue
        with suppress(FileNotFoundError):
            if stat.S_ISREG((status := os.stat(path)).st_mode) and not PARTIAL_NAME.search(path):
                modified = datetime.datetime.fromtimestamp(status.st_mtime, datetime.timezone.utc)
                yield ObjectInfo(path, status.st_size, _etag(status), modified)
