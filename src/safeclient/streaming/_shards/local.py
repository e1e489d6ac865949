"""Where a stream's files are, and what `local` holds of one shard."""

import contextlib
import filecmp
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any

from safeclient._backends.file_source import file_etag
from safeclient._errors import IntegrityError, from_os_error
from safeclient._job.pickling import unwrapped
from safeclient._local_files.atomic_file import staging
from safeclient.streaming._compat import upstream
from safeclient.streaming._download import shown, without_file_scheme
from safeclient.streaming._versions import stamps
from safeclient.streaming._versions.snapshot import Snapshot, changed_under_the_job
from safeclient.streaming._versions.source import Source


def local_path(stream: Any, name: str = "") -> str:
    return os.path.join(stream.local, stream.split, name)


def remote_path(stream: Any, name: str = "") -> str:
    return os.path.join(stream.remote or stream.local, stream.split, name)


def can_fetch_again(stream: Any) -> bool:
    """False where the local files are the only copy."""
    if stream.remote is None:
        return False
    remote = Path(without_file_scheme(stream.remote), stream.split)
    return remote.resolve() != Path(local_path(stream)).resolve()


def may_change(stream: Any) -> bool:
    """False where the user has said that the data never does."""
    return stream._revalidate_after is not None  # noqa: SLF001


def snapshot_of(stream: Any) -> Snapshot | None:
    """None for a stream that has no remote, or is not checked against it."""
    snapshot: Snapshot | None = unwrapped(stream._snapshot)  # noqa: SLF001
    return snapshot


def source_of(stream: Any) -> Source:
    source: Source = stream._source()  # noqa: SLF001
    return source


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

    def signature(self) -> int:
        """Changes when a file that samples are read from does. 0 if one is missing."""
        signature = 0
        with contextlib.suppress(FileNotFoundError):
            for raw, _ in self.reader.file_pairs:
                status = os.stat(self.path(raw))
                signature = hash((signature, status.st_size, status.st_mtime_ns, status.st_ino))
            return signature or 1
        return 0

    def original_signature(self) -> int:
        """For a shard with no remote, of the files that the user wrote. 0 if one is missing."""
        with contextlib.suppress(FileNotFoundError):
            found = [os.stat(self.path(zipped or raw)) for raw, zipped in self.reader.file_pairs]
            return hash(tuple((status.st_size, status.st_mtime_ns) for status in found)) or 1
        return 0

    def refuse_if_rewritten(self, original_signature: int) -> None:
        """For a shard with no remote. A hash in the index shows that it was only touched."""
        if original_signature and self.original_signature() not in (0, original_signature):
            files = [zipped or raw for raw, zipped in self.reader.file_pairs]
            if not all(stamps.matches_hashes(self.path(file), file.hashes) for file in files):
                raise changed_under_the_job(self.url())

    def crc(self) -> int:
        """Of the files that samples are read from. 0 if one is missing."""
        crc = 0
        with contextlib.suppress(FileNotFoundError):
            for raw, _ in self.reader.file_pairs:
                with open(self.path(raw), "rb") as file:
                    while piece := file.read(2**20):
                        crc = zlib.crc32(piece, crc)
            return crc + 1
        return 0

    def is_current(self) -> bool:
        """Whether the files that samples are read from are of the dataset's version."""
        snapshot, pairs = snapshot_of(self.stream), self.reader.file_pairs
        return not snapshot or all(snapshot.is_current(self.path(p[0]), *p) for p in pairs)

    def is_only_copy(self, file: Any) -> bool:
        """True also where links make the file in `local` the remote's own."""
        return not can_fetch_again(self.stream) or source_of(self.stream).is_original(file.basename)

    def version_of_zip(self, zipped: Any) -> str:
        """The stamp for what is decompressed from the user's own zip. Empty if there is none."""
        with contextlib.suppress(FileNotFoundError):
            return f"zip {file_etag(os.stat(self.path(zipped)))}" if zipped else ""
        return ""

    def drop_if_outdated(self) -> None:
        stream, snapshot = self.stream, snapshot_of(self.stream)
        for raw, zipped in self.reader.file_pairs:
            is_ours_to_unzip = zipped and not upstream.prepares_shards_itself(stream)
            if is_ours_to_unzip and may_change(stream) and self.is_only_copy(raw):
                try:
                    with contextlib.suppress(FileNotFoundError):
                        self._drop_if_of_another_zip(raw, zipped)
                except OSError as error:
                    failure = f"Cannot decompress {self.url(zipped)} again"
                    raise from_os_error(error, failure) from error.__cause__
        if snapshot:
            snapshot.drop_outdated(source_of(stream), self.reader)

    def _drop_if_of_another_zip(self, raw: Any, zipped: Any) -> None:
        """The raw file goes only once the zip beside it has proven able to replace it."""
        path, version = self.path(raw), self.version_of_zip(zipped)
        if not version or stamps.has_stamp(os.stat(path), version):
            return
        if stamps.matches_hashes(path, raw.hashes):
            stamps.stamp(path, version)
            return
        folder = local_path(self.stream)
        is_writable = os.access(folder, os.W_OK)
        with staging(folder, self.label) if is_writable else tempfile.TemporaryDirectory() as stage:
            link, fresh = os.path.join(stage, "zip"), os.path.join(stage, "raw")
            os.symlink(os.path.abspath(self.path(zipped)), link)
            self.stream._unzip(self, zipped, link, fresh)  # noqa: SLF001
            self.check(raw, fresh)
            if filecmp.cmp(fresh, path, shallow=False):
                stamps.stamp(path, version)
            else:
                os.unlink(path)

    def prepare(self) -> None:
        self.stream._prepare_and_stamp(self.reader)  # noqa: SLF001

    def stamp(self) -> None:
        """For files that a subclass has just prepared in its own way."""
        snapshot = snapshot_of(self.stream)
        for pair in self.reader.file_pairs:
            for path in map(self.path, filter(None, pair)):
                with contextlib.suppress(FileNotFoundError):
                    if snapshot and not snapshot.is_current(path, *pair):
                        snapshot.stamp(path, snapshot.version_of(*pair))

    def bytes_on_disk(self) -> int:
        files = [file for pair in self.reader.file_pairs for file in pair if file]
        return sum(file.bytes for file in files if Path(self.path(file)).is_file())

    def check(self, raw: Any, path: str, by_hash: bool = True) -> None:
        """Against the index. Only raw files count: gzip gives equal data other bytes each time."""
        size, is_strict = os.path.getsize(path), may_change(self.stream)
        if size < raw.bytes or (is_strict and size != raw.bytes):
            raise self.damaged(raw, f"it has {size} bytes, and index.json says {raw.bytes}")
        name = self.stream.validate_hash
        if name not in raw.hashes:
            name = is_strict and stamps.fastest_hash(raw.hashes)
        if by_hash and name and not stamps.matches_hashes(path, {name: raw.hashes[name]}):
            raise self.damaged(raw, f"Checksum failure: its {name} differs from index.json")

    def drop_if_damaged(self, by_hash: bool = True) -> None:
        """Check what was found on disk against the index. The only copy raises instead."""
        stream = self.stream
        for raw, _ in () if upstream.prepares_shards_itself(stream) else self.reader.file_pairs:
            path, is_only_copy = self.path(raw), self.is_only_copy(raw)
            # A download was compared with its hash before it got its stamp.
            needs_hash = is_only_copy or stream.validate_hash in raw.hashes
            with contextlib.suppress(FileNotFoundError):
                try:
                    self.check(raw, path, by_hash and needs_hash)
                    if is_only_copy or os.path.getsize(path) == raw.bytes:
                        continue
                except IntegrityError:
                    if is_only_copy:
                        raise
                os.unlink(path)

    def damaged(self, file: Any, reason: str) -> IntegrityError:
        return IntegrityError(
            f"{self.url(file)} is damaged: {reason}. Or it and index.json are of different "
            "versions: if the data is being written, wait until that is done."
        )
