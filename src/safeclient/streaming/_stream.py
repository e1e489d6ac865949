"""A Stream that downloads through safeclient, and names a shard only once it is checked."""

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
    raise_if_interrupt,
)
from safeclient._os.atomic_file import is_staged, staging
from safeclient._os.partial_files import last_staged_write, sweep_staging
from safeclient._os.wait import polls
from safeclient._util.arguments import check_path
from safeclient._util.text import printable
from safeclient.streaming._compat import upstream
from safeclient.streaming._compat.patch import adopt
from safeclient.streaming._download import Downloader, Hook, shown, with_retries
from safeclient.streaming._node.folders import use_temporary
from safeclient.streaming._shards.local import LocalShard, can_fetch_again, local_path, remote_path

_SECONDS_FOR_THE_FIRST_RANK = 2.0


class Stream(upstream.StreamBase):
    """A `streaming.Stream` for any dataset, with all its arguments and a downloader of its own.

    `fetcher` is an `S3Fetcher`; `download_file` is any function of `(remote, local, timeout)`.
    With neither, the stream follows the safeclient dataset that it is given to.
    """

    __module__ = "safeclient.streaming"
    _own_downloader = _inherited_downloader = Downloader()

    @upstream.showing_arguments_of(upstream.StockStream)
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
        remote = None if remote is None else check_path("remote", remote)
        local = None if local is None else check_path("local", local)
        # streaming refuses a scheme that it has no downloader for, so show it a path instead.
        self.remote = remote if upstream.knows_scheme(remote) else f"/{remote}"
        self.split = arguments.get("split") or ""
        if local is None:
            if not remote:
                raise InvalidArgumentError("A Stream needs `remote`, `local` or both")
            use_temporary(local := self._default_folder(), self)
        super().__init__(remote=self.remote, local=local, **arguments)
        self.remote = remote

    def get_shards(self, world: Any, allow_unsafe_types: bool) -> list[upstream.Shard]:
        """Load the index, downloading it if need be."""
        self._chosen_downloader().prepare_for_workers(self.remote or "")
        if self.remote and not world.is_local_leader and not self._index_is_coming():
            self._request_file("index.json")
        try:
            return list(super().get_shards(world, allow_unsafe_types))
        except RuntimeError as error:
            raise_if_interrupt(error)
            # Other ranks wait for one `download_timeout`, while the first may be retrying still.
            if world.is_local_leader or not self.remote:
                raise
            self._request_file("index.json")
        except FileNotFoundError as error:
            raise_if_interrupt(error)
            # Jobs that share a folder download under one temporary name, and only one renames it.
            if not Path(local_path(self, "index.json")).exists():
                raise
        return list(super().get_shards(world, allow_unsafe_types))

    def _index_is_coming(self) -> bool:
        """The node's first rank downloads it, unless that rank is late or has another folder."""
        folder, index = local_path(self), local_path(self, "index.json")
        return any(
            last_staged_write(folder, "index.json.tmp") or Path(index).exists()
            for _ in polls(_SECONDS_FOR_THE_FIRST_RANK)
        )

    def set_up_local(self, shards: list[upstream.Shard], cache_usage_per_shard: Any) -> None:
        """Bring the local folder into a consistent state, clearing up after a killed job."""
        sweep_staging(local_path(self))
        # Our datasets check each shard at its first read, and other ranks may be reading already.
        if not upstream.is_building_ours():
            for shard in shards:
                LocalShard(self, shard).drop_if_damaged(by_hash=False)
            super().set_up_local(shards, cache_usage_per_shard)

    def prepare_shard(self, shard: upstream.Shard) -> int:
        """Download, check and decompress a shard as needed. Returns the change in bytes on disk."""
        if upstream.prepares_shards_itself(self):
            return int(super().prepare_shard(shard))
        local = LocalShard(self, shard)
        before = local.bytes_on_disk()
        for raw, zipped in shard.file_pairs:
            if not Path(local.path(raw)).is_file():
                attempt = functools.partial(self._prepare_file, local, raw, zipped)
                with_retries(attempt, self.download_retry)
            if zipped and not self.safe_keep_zip:
                Path(local.path(zipped)).unlink(missing_ok=True)
        return local.bytes_on_disk() - before

    def _prepare_file(self, shard: LocalShard, raw: Any, zipped: Any) -> None:
        source = zipped or raw
        if self.validate_hash and self.validate_hash not in source.hashes:
            raise InvalidArgumentError(
                f"validate_hash is {self.validate_hash!r}, but the hashes written for "
                f"{shard.url(source)} are {sorted(source.hashes)}"
            )
        at_hand = shard.path(source)
        try:
            with staging(local_path(self), shard.label) as stage:
                staged = os.path.join(stage, os.path.basename(source.basename))
                if zipped and Path(at_hand).is_file():
                    os.symlink(os.path.abspath(at_hand), staged)
                else:
                    self._request_file(source.basename, os.path.relpath(staged, local_path(self)))
                if zipped:
                    self._unzip(shard, zipped, staged, unzipped := f"{staged}.raw")
                    if self.safe_keep_zip and not Path(staged).is_symlink():
                        _publish(staged, at_hand)
                    _publish(unzipped, shard.path(raw))
                else:
                    shard.check(raw, staged)
                    _publish(staged, at_hand)
        except IntegrityError:
            if zipped and can_fetch_again(self):
                Path(at_hand).unlink(missing_ok=True)
            raise
        except OSError as error:
            raise from_os_error(error, f"Cannot prepare {shard.url(source)}") from error.__cause__

    def _unzip(self, shard: LocalShard, zipped: Any, zip_path: str, raw_path: str) -> None:
        try:
            self._check_and_unzip(shard.reader, zipped, zip_path, raw_path)
        except Exception as error:  # each codec has its own
            raise_if_interrupt(error)
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            raise shard.damaged(zipped, printable(str(error))) from error

    def _transfer(self, name: str, local_name: str) -> str:
        remote, local = remote_path(self, name), local_path(self, local_name)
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


def adopt_stream(stream: Any, downloader: Downloader) -> None:
    """Make any stream one of ours, on `downloader` unless it has its own."""
    if not isinstance(stream, upstream.StockStream):
        raise InvalidArgumentError(f"streams must hold Stream objects, not {type(stream)}")
    adopt(stream, Stream)
    upstream.replace_downloader(stream, downloader if downloader != Downloader() else None)


def _publish(staged: str, path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    os.replace(staged, path)


if upstream.streams_registry is not None:
    upstream.streams_registry.register("safeclient", func=Stream)
