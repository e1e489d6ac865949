"""The numbered lines of a text manifest, within limits that keep time and memory small."""

import gzip
import io
from collections.abc import Collection, Iterator
from typing import IO, Any

from safeclient.torch._data.manifest.table import BadManifest

Line = tuple[int, str]  # its number, and its text with its ending

LONGEST_LINE = 16 * 2**20
_HIGHEST_RATIO = 500  # gzip's best is 1,032, and a real table's about 30
_UNPACKED_AT_ONCE = 16 * 2**20  # so that a bomb is refused before its first row is parsed


def numbered_lines(file: IO[bytes], is_zipped: bool, skipped: Collection[int]) -> Iterator[Line]:
    data = io.BufferedReader(_Unpacked(file)) if is_zipped else file
    number = 0
    with io.TextIOWrapper(data, "utf-8-sig", newline="") as text:
        try:
            while line := text.readline(LONGEST_LINE + 1):
                number += 1
                if len(line) > LONGEST_LINE:
                    limit = f"{LONGEST_LINE // 2**20} MiB"
                    raise BadManifest(f"it is longer than the limit of {limit}", number)
                if number not in skipped:
                    yield number, line.removeprefix("\ufeff") or "\n"  # joined files have more BOMs
        except UnicodeDecodeError as error:
            number += len((error.object[: error.start] + b".").splitlines())
            raise BadManifest("it is not UTF-8: save the file again as UTF-8", number) from None


class _Unpacked(io.RawIOBase):
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._gzip = file, gzip.GzipFile(fileobj=file)
        self._piece = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._piece.readinto(buffer):
            return count
        self._piece = io.BytesIO(self._gzip.read(_UNPACKED_AT_ONCE))
        size = self._gzip.tell()
        if size >= _UNPACKED_AT_ONCE and size > _HIGHEST_RATIO * self._file.tell():
            raise BadManifest(
                f"unpacks to over {_HIGHEST_RATIO} times its size, which is the limit. If it "
                "really is a manifest, unpack it first"
            )
        return self._piece.readinto(buffer)
