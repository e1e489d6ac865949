"""The parts of an upload that has to leave in one request, kept in a nameless file until then."""

import os
import tempfile

from safeclient._backends.file_source import restating_errors
from safeclient._http.source import UploadSource
from safeclient._local_files import atomic_file


class Spool:
    def __init__(self, url: str) -> None:
        self._about = f"cannot keep {url!r} in the temporary folder until it is whole", url
        with restating_errors(*self._about):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def write(self, offset: int, source: UploadSource) -> None:
        """From several threads at once."""
        for piece in source.pieces():
            with restating_errors(*self._about):
                atomic_file.write_at(self._file.fileno(), piece, offset)
            offset += len(piece)

    def whole(self) -> UploadSource:
        descriptor = self._file.fileno()

        def read_at(span: slice) -> bytes:
            with restating_errors(*self._about):
                return os.pread(descriptor, span.stop - span.start, span.start)

        return UploadSource(os.fstat(descriptor).st_size, read_at)

    def close(self) -> None:
        self._file.close()
