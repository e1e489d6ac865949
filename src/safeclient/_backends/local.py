"""Local paths and `file://` URLs."""

import contextlib
import datetime
import email.utils
import errno
import functools
import io
import mmap
import os
import re
import stat
import time
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from safeclient._backends.base import (
    Backend,
    Context,
    NotModified,
    ObjectInfo,
    RangeRequest,
    RangeResponse,
    Upload,
    Version,
    WriteOptions,
    folder_info,
)
from safeclient._backends.file_source import file_etag, file_source, is_still, restating_errors
from safeclient._concurrency.wait import Deadline, check_cancelled
from safeclient._errors import (
    AlreadyExistsError,
    InvalidArgumentError,
    NotFoundError,
    ObjectChangedError,
    SafeClientError,
    TransferError,
    from_os_error,
)
from safeclient._http.source import UploadSource
from safeclient._interrupts import ignoring, unless_interrupt
from safeclient._local_files import atomic_file
from safeclient._local_files.partial_files import PARTIAL_NAME, STAGING_AREA, sweep_staging
from safeclient._local_files.shelf import Shelf, Stage
from safeclient._util.arguments import check_path
from safeclient._util.text import without_secrets

_PIECE = 2**20


class LocalBackend(Backend):
    kind, name = "a file system", "this machine"
    blocks = True

    def __init__(self, as_store: bool = False) -> None:
        """`as_store`, a folder's path names a missing object, as a prefix does in a bucket."""
        self._as_store = as_store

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
        # A `Path` drops the slash that tells a folder from the start of names.
        return os.path.join(path, "") if as_prefix and not isinstance(url, str | bytes) else path

    def cache_name(self, url: str) -> str:
        return os.path.abspath(url)

    async def open_range(
        self, context: Context, request: RangeRequest, stall_timeout: float
    ) -> RangeResponse:
        context.metrics.requested()
        context.log_request("OPEN", (), f"from byte {request.start}", time.monotonic())
        try:
            body = _FileBody(context, request)
        except TransferError as error:
            if self._as_store and error.errno in {errno.EISDIR, errno.ENOTDIR}:
                raise context.error(NotFoundError, "there is no file of that name") from None
            raise
        if request.unless == body.version.etag and not request.version:
            body.close()
            raise NotModified
        return RangeResponse(body.version, body.start, body.end, body)

    def list(
        self,
        new_context: Callable[[], Context],
        recursive: bool = True,
        page_size: int | None = None,
    ) -> Iterator[ObjectInfo]:
        folder, start = os.path.split(new_context().url)
        return _walk(folder, start, recursive)

    async def put(self, context: Context, source: UploadSource, options: WriteOptions) -> None:
        _store(_StagedFile(context, options), source)

    def new_upload(self, new_context: Callable[[], Context], options: WriteOptions) -> Upload:
        return _StagedFile(new_context(), options)

    def abort_uploads(self, new_context: Callable[[], Context]) -> None:
        sweep_staging(os.path.dirname(new_context().url) or ".")

    async def copy(
        self, source: Context, new_context: Callable[[], Context], options: WriteOptions
    ) -> None:
        with file_source(source.url) as opened:
            _store(_StagedFile(new_context(), options), opened)

    def remove_folder(self, prefix: str) -> None:
        with ignoring(OSError):
            os.rmdir(prefix)

    async def delete(self, contexts: Sequence[Context]) -> Sequence[SafeClientError]:
        failures = []
        for context in contexts:
            try:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    os.unlink(context.url)
            except unless_interrupt(OSError) as error:
                failure = from_os_error(error, f"cannot delete {context.url!r}", context.url)
                failures.append(cast(SafeClientError, failure))
        return failures


class _StagedFile(Upload):
    """Options other than `overwrite` mean nothing to a file."""

    def __init__(self, context: Context, options: WriteOptions) -> None:
        self._context, self._overwrite = context, options.overwrite
        self._restated = functools.partial(
            restating_errors, f"cannot write {context.url!r}", context.url
        )
        self._place: tuple[Stage, str] | None = None
        self._file: io.FileIO | None = None  # until all its bytes are on the disk

    def begin(self) -> None:
        folder, name = os.path.split(self._context.url)
        with self._restated():
            stage = Stage(folder or ".", name)
            self._place = stage, stage.first
            self._file = io.FileIO(stage.first, "x")

    def send_part(self, number: int, offset: int, source: UploadSource) -> None:
        assert self._file
        for piece in source.pieces():
            with self._restated():
                atomic_file.write_at(self._file.fileno(), piece, offset)
            offset += len(piece)

    def set_aside(self, shelf: Shelf) -> None:
        assert self._place
        with self._restated():
            self._sync_and_close()
            self._place = shelf.keep_file(*self._place)

    def commit(self) -> None:
        assert self._place
        with self._restated():
            try:
                self._sync_and_close()
                (os.replace if self._overwrite else os.link)(self._place[1], self._context.url)
            except FileExistsError:
                raise self._context.error(AlreadyExistsError, "it exists already") from None
            finally:
                self.abort()

    def abort(self) -> None:
        try:
            if self._file:
                self._file.close()
        finally:
            if self._place:
                stage, path = self._place
                stage.release(path)

    def _sync_and_close(self) -> None:
        if self._file:
            os.fsync(self._file.fileno())  # or a power cut could leave the name and no bytes
            self._file.close()
            self._file = None


def _store(upload: Upload, source: UploadSource) -> None:
    try:
        upload.begin()
        upload.send_part(1, 0, source)
        upload.commit()
    except BaseException:
        upload.abort()
        raise


class _FileBody:
    def __init__(self, context: Context, request: RangeRequest) -> None:
        self._context = context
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
        self.version = Version(size, file_etag(status), modified)
        if request.version and is_still(request.version, status):
            self.version, size = request.version, request.version.size
        self.start = request.start if request.start >= 0 else max(size + request.start, 0)
        self._position = self.start
        self.end = size if request.end is None else min(request.end, size)

    async def read(self, stall: Deadline) -> bytes:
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
            if not is_still(self.version, now):
                raise self._context.error(ObjectChangedError, "it was written to while being read")
        self._position += len(piece)
        return piece

    def close(self) -> None:
        self._file.close()

    def _failure(self, error: OSError) -> Exception:
        return from_os_error(error, f"cannot read {self._context.url!r}", self._context.url)


def _walk(
    folder: str, start: str, recursive: bool, above: frozenset[str] = frozenset()
) -> Iterator[ObjectInfo]:
    """In the order of the whole paths.

    Links to folders are followed, except back to one that they lie in. One level leaves them out:
    pruning would take a link named "latest" for another checkpoint, and remove its files.
    """
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        with os.scandir(folder or ".") as entries:
            names = [each.name + "/" * each.is_dir(follow_symlinks=recursive) for each in entries]
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise from_os_error(error, f"cannot list {folder!r}", folder) from None
    for path in sorted(os.path.join(folder, name) for name in names if name.startswith(start)):
        if path.endswith("/"):
            if os.path.basename(path[:-1]) != STAGING_AREA:
                yield from (
                    _walk(path, "", True, above | {real}) if recursive else [folder_info(path)]
                )
        elif not PARTIAL_NAME.search(path) and (info := file_info(path)):
            yield info


def file_info(path: str) -> ObjectInfo | None:
    """None if it is gone, or is no regular file."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise from_os_error(error, f"cannot list {path!r}", path) from None
    if not stat.S_ISREG(status.st_mode):
        return None
    modified = datetime.datetime.fromtimestamp(status.st_mtime, datetime.timezone.utc)
    return ObjectInfo(path, status.st_size, file_etag(status), modified)
