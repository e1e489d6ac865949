"""The version of one stream that a dataset reads for as long as it lives.

Invariants:
- A file is stamped only once it is known to be of the version that the stamp names.
- A file's version is its ETag on the remote. Without one it is its hash in the index, and without
  that the check after which it was downloaded, so that every later check downloads it again.
- An ETag's stamp also names the file's hash in the index, with which it was compared.
- A file in `local` is deleted only if the remote can replace it.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safeclient._backends.file_source import file_etag
from safeclient._errors import IntegrityError, NotFoundError, ObjectChangedError, SafeClientError
from safeclient._interrupts import ignoring
from safeclient.streaming._compat.upstream import Shard
from safeclient.streaming._versions import stamps
from safeclient.streaming._versions.record import Check, Record, bare
from safeclient.streaming._versions.source import INDEX, Source, save
from safeclient.streaming._versions.users import Hold

START_AGAIN = "An epoch never mixes two versions, so build the dataset again to read the new one."


class Snapshot:
    """In its methods, `raw` and `zipped` are one of a shard's `file_pairs`."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.holds: list[Hold] = []
        self.comparison: int | None = None
        """How many datasets of the same streams the ranks had compared before this one."""
        self._hashes: dict[str, Mapping[str, str]] = {}
        self._check_ids = [record.check.id]
        self._unstamped: dict[tuple[int, int], str] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Snapshot, (self.record,), {"_hashes": self._hashes}

    def note_hashes(self, shards: Iterable[Shard]) -> None:
        """They tell a file that was touched, or uploaded again, from one that has changed."""
        files = (zipped or raw for shard in shards for raw, zipped in shard.file_pairs)
        self._hashes = {file.basename: file.hashes for file in files if file.hashes}

    @property
    def scope(self) -> tuple[str, ...]:
        """Equal for snapshots that take the same files for current."""
        check = self.record.check
        return self.record.version, check.source, "" if check.index_etag else check.id

    def version_of(self, raw: Any, zipped: Any) -> str:
        """What a file that is downloaded from now on is stamped with."""
        return self._versions_of(raw, zipped)[-1]

    def is_pinned(self, shard: Shard) -> bool:
        """Whether a download of another version would be noticed."""
        return all(self._etag(raw, zipped) or _hash(raw) for raw, zipped in shard.file_pairs)

    def is_current(self, path: str, raw: Any, zipped: Any) -> bool:
        """By its stamp. False if there is no such file."""
        try:
            status = os.stat(path)
        except FileNotFoundError:
            return False
        versions = self._versions_of(raw, zipped)
        return (
            any(stamps.has_stamp(status, version) for version in versions)
            or self._unstamped.get((status.st_ino, status.st_mtime_ns)) in versions
            or file_etag(status) == self._etag(raw, zipped)  # it is a link to the remote's file
        )

    def stamp(self, path: str, version: str) -> None:
        """Where no stamp can be set, this process remembers the file instead."""
        if not stamps.stamp(path, version):
            self._remember(path, version)

    def _remember(self, path: str, version: str) -> None:
        status = os.stat(path)
        self._unstamped[status.st_ino, status.st_mtime_ns] = version

    def drop_outdated(self, source: Source, shard: Shard) -> None:
        """Afterwards, the shard's files in `local` are of this version or absent."""
        if not self.is_pinned(shard):
            self._follow_later_check(source.local)
        for raw, zipped in shard.file_pairs:
            for file in filter(None, [zipped, raw]):
                path = source.path(file.basename)
                if os.path.exists(path) and not self.is_current(path, raw, zipped):
                    self._keep_or_drop(source, file, raw, zipped)

    def _keep_or_drop(self, source: Source, file: Any, raw: Any, zipped: Any) -> None:
        """For a file with no stamp of ours, such as one that streaming itself has downloaded."""
        name, path = (zipped or raw).basename, source.path(file.basename)
        etag = self._etag(raw, zipped)
        if source.is_original(file.basename):
            if etag and file.basename == name:
                raise self.changed(source, name)
            return self._remember(path, self.version_of(raw, zipped))
        if self._prove(source, file, raw, zipped):
            return None
        if self.record.check.index_etag and not etag:
            source.etag_of(name)  # raises if the remote still lacks it: this may be the last copy
        Path(path).unlink(missing_ok=True)

    def is_outdated(self, source: Source, file: Any, raw: Any, zipped: Any) -> bool:
        """Whether `local` has the file, not provably of this version, and it can be replaced."""
        path = source.path(file.basename)
        if not os.path.exists(path) or self.is_current(path, raw, zipped):
            return False
        is_lost = self.record.check.index_etag and not self._etag(raw, zipped)
        if is_lost or source.is_original(file.basename):
            return False
        return not self._prove(source, file, raw, zipped)

    def _prove(self, source: Source, file: Any, raw: Any, zipped: Any) -> bool:
        """Stamp the file if its bytes show that it is of this version."""
        path, etag = source.path(file.basename), self._etag(raw, zipped)
        with contextlib.suppress(FileNotFoundError):
            before = os.stat(path)
            is_proven = stamps.matches_hashes(path, file.hashes)
            # A zip's content is compared with the index when it is decompressed.
            if not is_proven and (file is zipped or not (zipped or _hash(raw))):
                is_proven = stamps.matches_etag(path, etag) or source.is_copy_of(
                    file.basename, etag
                )
            if is_proven and file_etag(os.stat(path)) == file_etag(before):
                self.stamp(path, self.version_of(raw, zipped))
                return True
        return False

    def download(self, source: Source, name: str, staged: str) -> None:
        """Make one attempt at a file whose ETag is known."""
        version = source.request(lambda context: save(context, staged), name)
        is_same = bare(version.etag) == bare(self.record.etags[name])
        if not (is_same or stamps.matches_hashes(staged, self._hashes.get(name, {}))):
            raise self.changed(source, name)

    def verify(self, source: Source, raw: Any, zipped: Any) -> None:
        """After a download. A file that the remote lacked at the check may be another index's."""
        if self.record.check.index_etag and not self._etag(raw, zipped):
            self._raise_if_index_changed(source)

    @contextlib.contextmanager
    def explaining_failures(self, source: Source) -> Iterator[None]:
        """A shard that seems missing or damaged may be a healthy one of another index."""
        try:
            yield
        except (IntegrityError, NotFoundError):
            self._raise_if_index_changed(source)
            raise

    def changed(self, source: Source, name: str) -> ObjectChangedError:
        self.record.expire(source.local)
        return changed_under_the_job(source.shown(name))

    def _raise_if_index_changed(self, source: Source) -> None:
        check, has_changed = self.record.check, False
        with ignoring(SafeClientError):
            if not check.index_etag or source.etag_of(INDEX, check.index_etag) != check.index_etag:
                has_changed = sha256(source.read_index()[0]) != check.index_sha256
        if has_changed:
            raise self.changed(source, INDEX) from None

    def _follow_later_check(self, folder: str) -> None:
        """Datasets that share a folder would otherwise take turns at downloading each shard."""
        ours, theirs = self.record.check, Check.load(folder)
        if theirs and theirs.id not in self._check_ids:
            kinds = {(each.source, each.identity, each.index_sha256) for each in (ours, theirs)}
            if len(kinds) == 1:
                self._check_ids.append(theirs.id)

    def _etag(self, raw: Any, zipped: Any) -> str:
        return bare(self.record.etags.get((zipped or raw).basename, ""))

    def _versions_of(self, raw: Any, zipped: Any) -> list[str]:
        if etag := self._etag(raw, zipped):
            return [stamps.version_named(etag, self.record.check.source) + _hash(raw)]
        if _hash(raw):
            return [f"hash {_hash(raw)}"]
        return [f"check {each}" for each in self._check_ids]


def _hash(file: Any) -> str:
    return str(file.hashes.get(stamps.fastest_hash(file.hashes), ""))


def changed_under_the_job(url: str) -> ObjectChangedError:
    error = ObjectChangedError(
        f"The data has changed under this job: {url} is not the version that the dataset began "
        f"with. {START_AGAIN}"
    )
    error.url = url
    return error


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
