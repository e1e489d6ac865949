"""One version of a local file, as what any backend uploads."""

import contextlib
import io
import os
import stat
from collections.abc import Iterator

from safeclient._backends.base import Version
from safeclient._errors import InvalidArgumentError, ObjectChangedError, from_os_error
from safeclient._http.source import UploadSource

_SAMPLE = 4096


@contextlib.contextmanager
def file_source(path: str) -> Iterator[UploadSource]:
    """A file to upload. One that grows is taken up to the size first seen."""

    def ends() -> list[bytes]:
        """They tell a file that has grown from one that was written anew."""
        count = min(version.size, _SAMPLE)
        return [os.pread(file.fileno(), count, at) for at in (0, version.size - count)]

    def read_at(span: slice) -> bytes:
        count, offset = span.stop - span.start, span.start
        with restating_errors(f"cannot read {path!r}", path):
            piece, now = os.pread(file.fileno(), count, offset), os.fstat(file.fileno())
            is_same = file_etag(now) == version.etag or (
                is_still(version, now) and ends() == first_ends
            )
        if len(piece) < count or not is_same:
            raise ObjectChangedError(f"{path!r} was written to while it was being uploaded")
        return piece

    with restating_errors(f"cannot upload {path!r}", path):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise InvalidArgumentError(f"cannot upload {path!r}: it is not a regular file")
        file = io.FileIO(path)
    with file:
        status = os.fstat(file.fileno())
        version = Version(status.st_size, file_etag(status))
        with restating_errors(f"cannot read {path!r}", path):
            first_ends = ends()
        yield UploadSource(version.size, read_at)


@contextlib.contextmanager
def restating_errors(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise from_os_error(error, action, path) from None


def file_etag(status: os.stat_result) -> str:
    """With the time of the inode's change, since tar can put back all the rest with new bytes."""
    return f"{status.st_ino:x}-{status.st_mtime_ns:x}-{status.st_size:x}-{status.st_ctime_ns:x}"


def is_still(version: Version, status: os.stat_result) -> bool:
    """A file that has grown is taken for a log, and is read up to the size first seen."""
    has_grown = status.st_size > version.size and version.etag.startswith(f"{status.st_ino:x}-")
    # A rename over the file or a chmod changes the last field, and leaves the open file's bytes.
    return has_grown or file_etag(status).rpartition("-")[0] == version.etag.rpartition("-")[0]
