"""What the last check of a stream found, as `local` keeps it.

The file has two lines of JSON: the check, and each shard file's ETag. It only saves requests.
Whether a file in `local` is current follows from its stamp, so a record may be lost at any time.
"""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Mapping
from typing import Any

from safeclient._interrupts import ignoring
from safeclient._local_files import atomic_file
from safeclient.streaming._node.shared_state import digest

NAME = ".safeclient-versions.jsonl"
_FORMAT = 1


def bare(etag: str) -> str:
    """A listing gives an ETag without the quotes that a reply has."""
    return etag.removeprefix("W/").strip('"')


@dataclasses.dataclass(frozen=True)
class Check:
    """One look at the remote. The URL, credentials, node and job are named by digests."""

    id: str
    source: str
    identity: str
    node: str
    job: str
    began: float
    index_sha256: str
    index_etag: str  # empty where the downloader or the server tells no versions

    @classmethod
    def load(cls, folder: str) -> "Check | None":
        """Reads only the first line."""
        with ignoring(OSError, ValueError, TypeError), open(_path(folder), "rb") as file:
            return cls.parse(file.readline())
        return None

    @classmethod
    def parse(cls, line: bytes) -> "Check":
        fields: dict[str, Any] = dict(json.loads(line))
        if fields.pop("format", None) != _FORMAT:
            raise ValueError("the record is of another format")
        if any(type(fields.get(each.name)) is not each.type for each in dataclasses.fields(cls)):
            raise ValueError("the record is damaged")
        return cls(**fields)


@dataclasses.dataclass(frozen=True)
class Record:
    check: Check
    etags: Mapping[str, str]  # without the files whose ETag is unknown

    @functools.cached_property
    def version(self) -> str:
        """Equal for two checks that found the same data."""
        etags = sorted((name, bare(etag)) for name, etag in self.etags.items())
        return digest(self.check.index_sha256, etags)

    @classmethod
    def load(cls, folder: str) -> "Record | None":
        """None if there is none, or if it is damaged or of a later format."""
        with ignoring(OSError, ValueError, TypeError), open(_path(folder), "rb") as file:
            check, etags = Check.parse(file.readline()), dict(json.loads(file.readline()))
            if all(isinstance(etag, str) for etag in etags.values()):
                return cls(check, etags)
        return None

    def store(self, folder: str) -> None:
        lines = [{"format": _FORMAT} | dataclasses.asdict(self.check), self.etags]
        text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
        with ignoring(OSError):  # a folder that is full or read-only can still be read
            write_whole(_path(folder), text.encode())

    def expire(self, folder: str) -> None:
        """The data has changed, so no later dataset may trust this check, however young it is."""
        stored = Record.load(folder)
        if stored and stored.version == self.version:
            check = dataclasses.replace(stored.check, began=0.0, job="")
            Record(check, stored.etags).store(folder)


def size_in(folder: str) -> int:
    with contextlib.suppress(FileNotFoundError):
        return os.path.getsize(_path(folder))
    return 0


def write_whole(path: str, data: bytes) -> None:
    atomic_file.publish_bytes(path, data, 60)


def _path(folder: str) -> str:
    return os.path.join(folder, NAME)
