"""A Stream that downloads through safeclient, and names a shard only once it is checked."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

import safeclient
from safeclient._errors import (
    IntegrityError,
    InvalidArgumentError,
    NotFoundError,
    from_os_error,
)
from safeclient._os.atomic_file import is_staged, staging
from safeclient._os.partial_files import last_staged_write, sweep_staging
from safeclient._os.wait import polls
from safeclient._util.text import printable
from safeclient.streaming._compat import upstream
from safeclient.streaming._compat.reclass import adopt
from safeclient.streaming._download import (
    Downloader,
    Hook,
    shown,
    with_retries,
    without_file_scheme,
)
from safeclient.streaming._node.folders import use_temporary

_SECONDS_FOR_THE_FIRST_RANK = 2.0


class Stream(upstream.StreamBase):
    """A `streaming.Stream` for any dataset, with all its arguments and a downloader of its own.

    `fetcher` is an `S3Fetcher`; `download_file` is any function of `(remote, local, timeout)`.
    With neither, the stream follows the safeclient dataset that it is given to.
    """

    _own_downloader = Downloader()
    _inherited_downloader = Downloader()

    def __init__(
        self,
        *,
        remote: str | os.PathLike[str] | None = None,
        local: str | os.PathLike[str] | None = None,
        fetcher: "safeclient.S3Fetcher | None" = None,
        download_file: Hook | None = None,
        **arguments: Any,
    ) -> None:
        self._own_downloader = Downloader.chosen(fetcher, download_file)
        remote = None if remote is None else os.fspath(remote)
        local = None if local is None else os.fspath(local)
        # streaming refuses a scheme that it has no downloader for, so show it a path instead.
        self.remote = remote if upstream.knows_scheme(remote) else f"/{remote}"
        self.split = arguments.get("split") or ""
        if local is None:
            if not remote:
                raise InvalidArgumentError("A Stream needs `remote`, `local` or both")
            use_temporary(local := self._default_folder(), self)
        super().__init__(remote=self.remote, local=local, **arguments)
        self.remote = remote

    @classmethod
    def _adopt(cls, stream: Any, downloader: Downloader) -> None:
        """Make any stream one of ours, on `downloader` unless it has its own."""
        if not isinstance(stream, upstream.StockStream):
            raise InvalidArgumentError(f"streams must hold Stream objects, not {type(stream)}")
        adopt(stream, Stream)
        stream._drop_stock_downloader()
        if downloader != Downloader():
            stream._inherited_downloader = downloader

    def get_shards(self, world: Any, allow_unsafe_types: bool) -> list[upstream.Shard]:
        """Load the index, downloading it if need be."""
        self._chosen_downloader().prepare_for_workers(self.remote or "")
        if self.remote and not world.is_local_leader and not self._index_is_coming():
            self._download_file("index.json")
        try:
            return list(super().get_shards(world, allow_unsafe_types))
        except RuntimeError:
            # Other ranks wait for one `download_timeout`, while the first may be retrying still.
            if world.is_local_leader or not self.remote:
                raise
            self._download_file("index.json")
        except FileNotFoundError:
            # Jobs that share a folder download under one temporary name, and only one renames it.
            if not os.path.exists(self._local_path("index.json")):
                raise
        return list(super().get_shards(world, allow_unsafe_types))

    def _index_is_coming(self) -> bool:
        """The node's first rank downloads it, unless that rank is late or has another folder."""
        folder, index = self._local_path(), self._local_path("index.json")
        return any(
            last_staged_write(folder, "index.json.tmp") or os.path.exists(index)
            for _ in polls(_SECONDS_FOR_THE_FIRST_RANK)
        )

    def set_up_local(self, shards: list[upstream.Shard], cache_usage_per_shard: Any) -> None:
        """Bring the local folder into a consistent state, clearing up after a killed job."""
        sweep_staging(self._local_path())
        # Our datasets check each shard at its first read, and other ranks may be reading already.
        if not upstream.is_building_ours():
            for shard in shards:
                self._drop_if_damaged(shard, by_hash=False)
            super().set_up_local(shards, cache_usage_per_shard)

    def prepare_shard(self, shard: upstream.Shard) -> int:
        """Download, check and decompress a shard as needed. Returns the change in bytes on disk."""
        if self._prepares_in_its_own_way():
            return int(super().prepare_shard(shard))
        before = self._bytes_on_disk(shard)
        for raw, zipped in shard.file_pairs:
            if not os.path.isfile(self._local_path(raw.basename)):
                self._check_hash_is_known(zipped or raw)
                attempt = functools.partial(self._prepare_file, shard, raw, zipped)
                with_retries(attempt, self.download_retry)
            if zipped and not self.safe_keep_zip:
                Path(self._local_path(zipped.basename)).unlink(missing_ok=True)
        return self._bytes_on_disk(shard) - before

    def _prepare_file(self, shard: upstream.Shard, raw: Any, zipped: Any) -> None:
        source = zipped or raw
        at_hand = self._local_path(source.basename)
        try:
            with staging(self._local_path(), self._label(shard)) as stage:
                staged = os.path.join(stage, os.path.basename(source.basename))
                if zipped and os.path.isfile(at_hand):
                    os.symlink(os.path.abspath(at_hand), staged)
                else:
                    self._request_file(source.basename, os.path.relpath(staged, self._local_path()))
                if zipped:
                    self._unzip(shard, zipped, staged, unzipped := f"{staged}.raw")
                    if self.safe_keep_zip and not os.path.islink(staged):
                        _publish(staged, at_hand)
                    _publish(unzipped, self._local_path(raw.basename))
                else:
                    self._check(raw, staged)
                    _publish(staged, at_hand)
        except IntegrityError:
            if zipped and self._can_fetch_again():
                Path(at_hand).unlink(missing_ok=True)
            raise
        except OSError as error:
            action = f"Cannot prepare {shown(self._remote_path(source.basename))}"
            raise from_os_error(error, action) from error.__cause__

    def _unzip(self, shard: upstream.Shard, zipped: Any, zip_path: str, raw_path: str) -> None:
        try:
            self._check_and_unzip(shard, zipped, zip_path, raw_path)
        except Exception as error:  # each codec has its own
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            raise self._damaged(zipped, printable(str(error))) from error

    def _check(self, raw: Any, path: str, by_hash: bool = True) -> None:
        if (size := os.path.getsize(path)) < raw.bytes:
            raise self._damaged(raw, f"it has {size} bytes, and index.json says {raw.bytes}")
        if by_hash and (name := self.validate_hash):
            digest = upstream.get_hash(name, Path(path).read_bytes())
            if digest != raw.hashes[name]:
                raise self._damaged(raw, f"Checksum failure: its {name} differs from index.json")

    def _drop_if_damaged(self, shard: upstream.Shard, by_hash: bool = True) -> None:
        """Check what was found on disk against the index. The only copy raises instead."""
        for raw, _ in () if self._prepares_in_its_own_way() else shard.file_pairs:
            path = self._local_path(raw.basename)
            with contextlib.suppress(FileNotFoundError):
                try:
                    self._check(raw, path, by_hash and self.validate_hash in raw.hashes)
                    is_whole = os.path.getsize(path) == raw.bytes or not self._can_fetch_again()
                except IntegrityError:
                    if not self._can_fetch_again():
                        raise
                    is_whole = False
                if not is_whole:
                    os.unlink(path)

    def _damaged(self, file: Any, reason: str) -> IntegrityError:
        return IntegrityError(f"{shown(self._remote_path(file.basename))} is damaged: {reason}")

    def _check_hash_is_known(self, file: Any) -> None:
        if self.validate_hash and self.validate_hash not in file.hashes:
            raise InvalidArgumentError(
                f"validate_hash is {self.validate_hash!r}, but the hashes written for "
                f"{shown(self._remote_path(file.basename))} are {sorted(file.hashes)}"
            )

    def _transfer(self, name: str, local_name: str) -> str:
        remote, local = self._remote_path(name), self._local_path(local_name)
        if self.remote is None:
            raise NotFoundError(f"{shown(remote)} does not exist, and there is no remote")
        if is_staged(local_name):
            self._chosen_downloader().fetch(remote, local, self.download_timeout)
        else:
            with_retries(functools.partial(self._fetch_whole, remote, local), self.download_retry)
        return local

    def _fetch_whole(self, remote: str, local: str, timeout: float | None = None) -> None:
        self._chosen_downloader().fetch_whole(remote, local, timeout or self.download_timeout)

    def _chosen_downloader(self) -> Downloader:
        own = self._own_downloader
        return own if own != Downloader() else self._inherited_downloader

    def _local_path(self, name: str = "") -> str:
        return os.path.join(self.local, self.split, name)

    def _remote_path(self, name: str) -> str:
        return os.path.join(self.remote or self.local, self.split, name)

    def _can_fetch_again(self) -> bool:
        """False where the local files are the only copy."""
        if self.remote is None:
            return False
        return Path(without_file_scheme(self.remote)).resolve() != Path(self.local).resolve()

    @staticmethod
    def _label(shard: upstream.Shard) -> str:
        """The name by which a shard is staged and reported: that of its data on the remote."""
        raw, zipped = shard.file_pairs[-1]
        return str((zipped or raw).basename)

    def _raw_bytes(self, shard: upstream.Shard) -> int:
        """The true size of the files that samples are read from, or 0 if one is missing."""
        try:
            return sum(
                os.stat(self._local_path(raw.basename)).st_size for raw, _ in shard.file_pairs
            )
        except FileNotFoundError:
            return 0

    def _bytes_on_disk(self, shard: upstream.Shard) -> int:
        files = [file for pair in shard.file_pairs for file in pair if file]
        return sum(file.bytes for file in files if os.path.isfile(self._local_path(file.basename)))


def _publish(staged: str, path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    os.replace(staged, path)


upstream.register_stream("safeclient", Stream)
