"""Where a stream's files are, and what `local` holds of one shard."""

import os
from pathlib import Path
from typing import Any

from safeclient._errors import IntegrityError, suppress
from safeclient.streaming._compat import upstream
from safeclient.streaming._download import shown, without_file_scheme


def local_path(stream: Any, name: str = "") -> str:
    return os.path.join(stream.local, stream.split, name)


def remote_path(stream: Any, name: str = "") -> str:
    return os.path.join(stream.remote or stream.local, stream.split, name)


def can_fetch_again(stream: Any) -> bool:
    """False where the local files are the only copy."""
    if stream.remote is None:
        return False
    return Path(without_file_scheme(stream.remote)).resolve() != Path(stream.local).resolve()


class LocalShard:
    def __init__(self, stream: Any, reader: upstream.Shard) -> None:
        self.stream, self.reader = stream, reader

    @property
    def label(self) -> str:
        """The name by which it is staged and reported: that of its data on the remote."""
        raw, zipped = self.reader.file_pairs[-1]
        return str((zipped or raw).basename)

    def url(self, file: Any = None) -> str:
        """For messages."""
        return shown(remote_path(self.stream, file.basename if file else self.label))

    def path(self, file: Any) -> str:
        return local_path(self.stream, file.basename)

    def raw_bytes(self) -> int:
        """The true size of the files that samples are read from, or 0 if one is missing."""
        with suppress(FileNotFoundError):
            return sum(os.stat(self.path(raw)).st_size for raw, _ in self.reader.file_pairs)
        return 0

    def bytes_on_disk(self) -> int:
        files = [file for pair in self.reader.file_pairs for file in pair if file]
        return sum(file.bytes for file in files if Path(self.path(file)).is_file())

    def check(self, raw: Any, path: str, by_hash: bool = True) -> None:
        if (size := os.path.getsize(path)) < raw.bytes:
            raise self.damaged(raw, f"it has {size} bytes, and index.json says {raw.bytes}")
        if by_hash and (name := self.stream.validate_hash):
            digest = upstream.get_hash(name, Path(path).read_bytes())
            if digest != raw.hashes[name]:
                raise self.damaged(raw, f"Checksum failure: its {name} differs from index.json")

    def drop_if_damaged(self, by_hash: bool = True) -> None:
        """Check what was found on disk against the index. The only copy raises instead."""
        stream = self.stream
        for raw, _ in () if upstream.prepares_shards_itself(stream) else self.reader.file_pairs:
            path = self.path(raw)
            with suppress(FileNotFoundError):
                try:
                    self.check(raw, path, by_hash and stream.validate_hash in raw.hashes)
                    if os.path.getsize(path) == raw.bytes or not can_fetch_again(stream):
                        continue
                except IntegrityError:
                    if not can_fetch_again(stream):
                        raise
                os.unlink(path)

    def damaged(self, file: Any, reason: str) -> IntegrityError:
        return IntegrityError(f"{self.url(file)} is damaged: {reason}")
