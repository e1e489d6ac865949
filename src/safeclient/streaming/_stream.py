"""A Stream that downloads through safeclient, and names a shard only once it is checked."""

import contextlib
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final, Literal

import safeclient
from safeclient import _migrations
from safeclient._concurrency.wait import polls
from safeclient._errors import IntegrityError, InvalidArgumentError, NotFoundError, from_os_error
from safeclient._interrupts import unless_interrupt
from safeclient._job import signed_urls
from safeclient._job.pickling import JobOnly, unwrapped
from safeclient._local_files.atomic_file import is_staged, staging
from safeclient._local_files.partial_files import last_staged_write, sweep_staging
from safeclient._patches.wrapping import adopt
from safeclient._util.arguments import ONCE, RevalidateAfter, check_path, check_revalidate_after
from safeclient._util.text import printable
from safeclient.streaming._compat import upstream
from safeclient.streaming._download import Downloader, Hook, shown, whole_or_absent, with_retries
from safeclient.streaming._node.folders import use_temporary
from safeclient.streaming._shards.local import (
    LocalShard,
    can_fetch_again,
    local_path,
    may_change,
    remote_path,
    snapshot_of,
)
from safeclient.streaming._versions import check, record, stamps
from safeclient.streaming._versions.snapshot import Snapshot
from safeclient.streaming._versions.source import Source

_SECONDS_FOR_THE_FIRST_RANK = 2.0
_INHERIT: Final = "inherit"


class Stream(upstream.StreamBase):
    """A `streaming.Stream` for any dataset, with all its arguments and a downloader of its own.

    `fetcher` is an `S3Fetcher`; `download_file` is any function of `(remote, local, timeout)`.
    With neither, the stream follows the safeclient dataset that it is given to. So it does for
    `revalidate_after`, which in a stock dataset is "once" by default.
    """

    __module__ = "safeclient.streaming"
    # The arguments that streaming's own class lacks, as far as they were given.
    _own_arguments: Mapping[str, Any] = {}
    _dataset_arguments: Mapping[str, Any] = {}
    _snapshot: JobOnly[Snapshot | None] | None = None  # a stored pickle is read by a later job

    @upstream.showing_arguments_of(upstream.StockStream)
    def __init__(
        self,
        *,
        remote: str | os.PathLike[str] | None = None,
        local: str | os.PathLike[str] | None = None,
        fetcher: "safeclient.S3Fetcher | None" = None,
        download_file: Hook | None = None,
        revalidate_after: RevalidateAfter | Literal["inherit"] = _INHERIT,
        **arguments: Any,
    ) -> None:
        own = Downloader.chosen(fetcher, download_file).as_arguments()
        if revalidate_after != _INHERIT:
            own["revalidate_after"] = check_revalidate_after(revalidate_after)
        self._own_arguments = own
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
        signed_urls.let_reach_workers(remote)

    def __getstate__(self) -> Any:
        state = getattr(super(), "__getstate__", vars(self).copy)()  # object has none before 3.11
        return self._chosen_downloader().withholding_secret(state, "remote")

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(_migrations.stream_state(state))
        self.remote = unwrapped(self.remote)
        self._snapshot = JobOnly(snapshot_of(self), None)

    def get_shards(self, world: Any, allow_unsafe_types: bool) -> list[upstream.Shard]:
        """Load the remote's current index, and note which version each of its shards has."""
        signed_urls.check_is_whole(self.remote)
        self._chosen_downloader().prepare_for_workers(self.remote or "")
        if not (may_change(self) and can_fetch_again(self)):
            self._snapshot = None
            if can_fetch_again(self):
                check.hold_unchecked(self._source(), self)
            return self._shards_in_any_index(world, allow_unsafe_types)
        source, is_guarded = self._source(), upstream.is_building_ours()
        is_whole = self._dataset_arguments.get("split_across_ranks") is False
        snapshot = check.take_snapshot(source, self._revalidate_after, is_guarded, is_whole)
        self._snapshot = JobOnly(snapshot, None)
        shards = self._shards_in_any_index(world, allow_unsafe_types)
        check.confirm_index(source, snapshot)
        snapshot.note_hashes(shards)
        if not (snapshot.record.check.index_etag or all(map(snapshot.is_pinned, shards))):
            check.warn_of_blind_downloads(source)
        return shards

    def get_index_size(self) -> int:
        """The bytes in `local` that belong to no shard: the index, and the record of versions."""
        return int(super().get_index_size()) + record.size_in(local_path(self))

    def _shards_in_any_index(self, world: Any, allow_unsafe_types: bool) -> list[upstream.Shard]:
        """Downloads the index only if `local` has none."""
        if self.remote and not world.is_local_leader and not self._index_is_coming():
            self._request_file("index.json")
        try:
            return list(super().get_shards(world, allow_unsafe_types))
        except unless_interrupt(RuntimeError):
            # Other ranks wait for one `download_timeout`, while the first may be retrying still.
            if world.is_local_leader or not self.remote:
                raise
            self._request_file("index.json")
        except FileNotFoundError:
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
                local = LocalShard(self, shard)
                local.drop_if_outdated()
                local.drop_if_damaged(by_hash=False)
            super().set_up_local(shards, cache_usage_per_shard)

    def prepare_shard(self, shard: upstream.Shard) -> int:
        """Download, check and decompress a shard as needed. Returns the change in bytes on disk."""
        signed_urls.check_is_whole(self.remote)
        local, snapshot = LocalShard(self, shard), snapshot_of(self)
        with snapshot.explaining_failures(self._source()) if snapshot else contextlib.nullcontext():
            if not upstream.prepares_shards_itself(self):
                return self._prepare_files(local)
            change = int(super().prepare_shard(shard))
        local.stamp()
        return change

    def _prepare_and_stamp(self, shard: upstream.Shard) -> None:
        self.prepare_shard(shard)
        if type(self).prepare_shard is not Stream.prepare_shard:
            LocalShard(self, shard).stamp()

    def _prepare_files(self, local: LocalShard) -> int:
        before = local.bytes_on_disk()
        for raw, zipped in local.reader.file_pairs:
            if not Path(local.path(raw)).is_file():
                attempt = functools.partial(self._prepare_file, local, raw, zipped)
                with_retries(attempt, self.download_retry)
            if zipped and not (self.safe_keep_zip or local.is_only_copy(zipped)):
                Path(local.path(zipped)).unlink(missing_ok=True)
        return local.bytes_on_disk() - before

    def _prepare_file(self, shard: LocalShard, raw: Any, zipped: Any) -> None:
        source = zipped or raw
        if self.validate_hash and self.validate_hash not in source.hashes:
            raise InvalidArgumentError(
                f"validate_hash is {self.validate_hash!r}, but the hashes written for "
                f"{shard.url(source)} are {sorted(source.hashes)}"
            )
        at_hand, snapshot = shard.path(source), snapshot_of(self)
        version = snapshot.version_of(raw, zipped) if snapshot else shard.version_of_zip(zipped)

        def has_zip() -> bool:
            return (
                snapshot.is_current(at_hand, raw, zipped) if snapshot else Path(at_hand).is_file()
            )

        def publish(staged: str, path: str) -> None:
            if snapshot:
                snapshot.stamp(staged, version)
            elif version:
                stamps.stamp(staged, version)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.replace(staged, path)

        try:
            with staging(local_path(self), shard.label) as stage:
                ready = staged = os.path.join(stage, os.path.basename(source.basename))
                uses_own_zip = zipped and has_zip()
                if uses_own_zip:
                    os.symlink(os.path.abspath(at_hand), staged)
                else:
                    self._request_file(source.basename, os.path.relpath(staged, local_path(self)))
                if zipped:
                    ready = f"{staged}.raw"
                    self._unzip(shard, zipped, staged, ready)
                if uses_own_zip and not has_zip():
                    raise NotFoundError(f"{at_hand} was replaced while it was being decompressed")
                shard.check(raw, ready, by_hash=not (zipped and self.validate_hash))
                if snapshot:
                    snapshot.verify(self._source(), raw, zipped)
                if zipped and self.safe_keep_zip and not uses_own_zip:
                    publish(staged, at_hand)
                publish(ready, shard.path(raw))
        except IntegrityError:
            if zipped and not shard.is_only_copy(zipped):
                Path(at_hand).unlink(missing_ok=True)
            raise
        except OSError as error:
            raise from_os_error(error, f"Cannot prepare {shard.url(source)}") from error.__cause__

    def _unzip(self, shard: LocalShard, zipped: Any, zip_path: str, raw_path: str) -> None:
        try:
            self._check_and_unzip(shard.reader, zipped, zip_path, raw_path)
        except unless_interrupt(Exception) as error:  # each codec has its own
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            raise shard.damaged(zipped, printable(str(error))) from error

    def _transfer(self, name: str, local_name: str) -> str:
        remote, local = remote_path(self, name), local_path(self, local_name)
        if self.remote is None:
            raise NotFoundError(f"{shown(remote)} does not exist, and there is no remote")
        snapshot = snapshot_of(self)

        def fetch(staged: str) -> None:
            if snapshot and name in snapshot.record.etags:
                snapshot.download(self._source(), name, staged)
            else:
                self._chosen_downloader().fetch(remote, staged, self.download_timeout)

        if is_staged(local_name):
            fetch(local)
        else:
            with_retries(functools.partial(whole_or_absent, fetch, local), self.download_retry)
        return local

    def _fetch_whole(self, remote: str, local: str, timeout: float | None = None) -> None:
        self._chosen_downloader().fetch_whole(remote, local, timeout or self.download_timeout)

    def _chosen_downloader(self) -> Downloader:
        return Downloader.named_in({**self._dataset_arguments, **self._own_arguments})

    @property
    def _revalidate_after(self) -> RevalidateAfter:
        arguments = {**self._dataset_arguments, **self._own_arguments}
        seconds: RevalidateAfter = arguments.get("revalidate_after", ONCE)
        return seconds

    def _source(self) -> Source:
        return Source(
            remote_path(self),
            local_path(self),
            self._chosen_downloader(),
            self.download_timeout,
            self.download_retry,
            self._request_file,
            upstream.downloads_files_itself(self),
        )


def downloader_of_dataset(stream: Stream) -> Downloader:
    return Downloader.named_in(stream._dataset_arguments)  # noqa: SLF001


def source_of_files(stream: Stream, remote: str, local: str, timeout: float) -> Source:
    """Per-sample files that come by the downloader of the stream's dataset."""
    downloader, retry = downloader_of_dataset(stream), stream.download_retry

    def request_file(name: str, local_name: str) -> None:
        paths = os.path.join(remote, name), os.path.join(local, local_name)
        with_retries(lambda: downloader.fetch_whole(*paths, timeout), retry)

    return Source(remote, local, downloader, timeout, retry, request_file, is_redirected=False)


def adopt_stream(
    stream: Any, downloader: Downloader, revalidate_after: RevalidateAfter, split: bool | None
) -> None:
    """Make any stream one of ours, with these settings unless it has its own."""
    if not isinstance(stream, upstream.StockStream):
        raise InvalidArgumentError(f"streams must hold Stream objects, not {type(stream)}")
    remote = getattr(stream, "remote", None)  # `install` adopts a stream before it is built
    signed_urls.check_is_whole(remote)
    signed_urls.let_reach_workers(remote)
    adopt(stream, Stream)
    upstream.drop_stock_downloader(stream)
    given = {"revalidate_after": revalidate_after, "split_across_ranks": split}
    given |= downloader.as_arguments()
    stream._dataset_arguments = {**stream._dataset_arguments, **given}  # noqa: SLF001


if upstream.streams_registry is not None:
    upstream.streams_registry.register("safeclient", func=Stream)
