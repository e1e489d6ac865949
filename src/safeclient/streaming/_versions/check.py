"""Finding out, when a dataset is made, which version of a stream it is to read.

The ETags of all the shards are taken at once, before the first read. A shard that is first needed
days later can then be told from one that has replaced it meanwhile.
"""

import collections
import contextlib
import dataclasses
import json
import logging
import os
import secrets
import time
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from safeclient._bad_samples import add_to_message
from safeclient._concurrency.fork import ProcessLocal
from safeclient._errors import (
    InvalidArgumentError,
    ObjectChangedError,
    SafeClientError,
    from_os_error,
    releasing_frames,
)
from safeclient._interrupts import ignoring
from safeclient._job import launch
from safeclient._local_files.node import node_id
from safeclient._look_ahead.window import fetch_all
from safeclient._util.arguments import RevalidateAfter
from safeclient.streaming._compat.upstream import Layout
from safeclient.streaming._download import stall_timeout
from safeclient.streaming._node.peers import first_posted
from safeclient.streaming._node.ranks import job_name
from safeclient.streaming._node.shared_state import digest
from safeclient.streaming._versions.record import Check, Record, bare, write_whole
from safeclient.streaming._versions.snapshot import START_AGAIN, Snapshot, sha256
from safeclient.streaming._versions.source import INDEX, Source
from safeclient.streaming._versions.users import Users

_log = logging.getLogger("safeclient.streaming")
_TRIES = 4
_FILES_HASHED_AT_ONCE = 4
_WITHOUT_A_CHECK = "to read what `local` has without asking the remote, pass revalidate_after=None"

# The check that this process last used for each folder. A forked child has used its parent's.
_last_used: dict[str, str] = {}
_used_here: ProcessLocal[set[str]] = ProcessLocal(set)
# A rank's nth dataset of the same remotes is every other rank's nth.
_compared: ProcessLocal[collections.Counter[str]] = ProcessLocal(collections.Counter)

Streams = Sequence[tuple[Source, Snapshot]]


class _Index(NamedTuple):
    data: bytes
    etag: str


class _File(NamedTuple):
    basename: str
    hashes: Mapping[str, str]


@releasing_frames
def take_snapshot(
    source: Source, revalidate_after: RevalidateAfter, is_guarded: bool, is_whole: bool
) -> Snapshot:
    """Bring the index in `local` up to date, and delete the shards of any other version.

    `is_guarded` says that the dataset notices a shard that is replaced in `local`, and `is_whole`
    that it is not split across ranks.
    """
    made, folder, users = time.time(), source.local, _users_of(source)
    # One rank may make a whole dataset alone, so its check is not for the others' split ones.
    job = digest(job_name(), is_whole)
    with users.turn(_patience(source)) as report:
        source.on_progress = report
        earlier, at_hand = Record.load(folder), _local_index(source)
        is_intact = earlier and at_hand and sha256(at_hand) == earlier.check.index_sha256
        try:
            now = Check(secrets.token_hex(8), *source.names(), node_id(), job, time.time(), "", "")
            known = (
                earlier if is_intact and earlier and earlier.check.source == now.source else None
            )
            if known and _can_be_trusted(known, now, made, revalidate_after, users, folder):
                record, index = known, at_hand
            else:
                record, index = _ask(source, now, known, at_hand)
        except SafeClientError as error:
            if at_hand:
                add_to_message(error, _WITHOUT_A_CHECK)
            raise
        snapshot = Snapshot(record)
        if record is not earlier:
            if earlier and earlier.version != record.version and users.has_rival(earlier.version):
                raise ObjectChangedError(
                    f"The data has changed: {source.shown()} is not the version that a running "
                    f"dataset reads in {folder}, and a folder holds one version. Wait for that job "
                    "to end, or give this one another `local`."
                )
            outdated = _outdated_files(source, earlier, at_hand, snapshot, index)
            if (outdated or at_hand not in (b"", index)) and users.has_unchecked_reader():
                raise ObjectChangedError(
                    f"The data may have changed: a running dataset with revalidate_after=None "
                    f"reads files in {folder} that are not known to be those of {source.shown()}. "
                    "Wait for its job to end, or `del` it if it is this program's. Or give this "
                    "one another `local`, or revalidate_after=None too."
                )
            _replace(source, outdated, at_hand, record, index)
        _last_used[folder] = record.check.id
        _used_here.get().add(folder)
        snapshot.holds = users.hold(record.version, is_guarded)
        return snapshot


def hold_unchecked(source: Source, stream: object) -> None:
    """Keep every check on this node from replacing files in `local`, while `stream` lives."""
    users = _users_of(source)
    with users.turn(_patience(source)):
        weakref.finalize(stream, lambda kept_until_now: None, users.hold_unchecked())


def _users_of(source: Source) -> Users:
    try:
        os.makedirs(source.local, exist_ok=True)
        return Users(source.local, job_name())
    except OSError as error:
        raise from_os_error(error, f"Cannot keep shards in {source.local}") from error.__cause__


def _patience(source: Source) -> float:
    return max(source.download_retry, 1) * stall_timeout(source.timeout)


def confirm_index(source: Source, snapshot: Snapshot) -> None:
    """Once streaming has read it. Another node that shares `local` may have replaced it before."""
    data = _local_index(source)
    if data and sha256(data) != snapshot.record.check.index_sha256:
        raise snapshot.changed(source, INDEX)


def warn_of_blind_downloads(source: Source) -> None:
    _log.warning(
        "The downloader of %s tells no versions and its index has no hashes, so each job downloads "
        "the shards again. Pass fetcher=safeclient.Fetcher() if it can read that store, write the "
        "data with hashes=['xxh64'], or pass revalidate_after=None if the data never changes.",
        source.shown(),
    )


def compare_versions(streams: Streams, layout: Layout) -> None:
    """Raise if the ranks began on either side of a change. Each calls it, and none waits."""
    if not streams:
        return
    first, remotes = streams[0][1], digest([source.shown() for source, _ in streams])
    if first.comparison is None:
        if layout.size > layout.per_node and not layout.local_rank:
            _look_at_folders_again(streams)
        first.comparison = _compared.get()[remotes]
        _compared.get()[remotes] += 1
    indexes = [snapshot.record.check.index_sha256 for _, snapshot in streams]
    # Each node may have its own copy of a folder, or its own mirror, with ETags of their own.
    stored = [snapshot.record for source, snapshot in streams if not source.is_a_folder]
    servers = [record.check.source for record in stored]
    for place, ours in (None, indexes), (servers, [record.version for record in stored]):
        key = f"versions/{digest(remotes, first.comparison, place)}"
        if first_posted(key, digest(ours), layout.size) != digest(ours):
            names = ", ".join(source.shown() for source, _ in streams[:4])
            raise ObjectChangedError(
                f"The data has changed while this job started: rank {layout.rank} has another "
                f"version of {names} than another rank. {START_AGAIN}"
            )


def _look_at_folders_again(streams: Streams) -> None:
    """Their ETags cannot be compared between nodes, but the node that began early can tell."""
    for source, snapshot in streams:
        if source.is_a_folder and (etags := snapshot.record.etags):
            for name, etag in source.listed_etags(etags).items():
                if etag != etags[name]:
                    raise snapshot.changed(source, name)


def _can_be_trusted(
    known: Record, now: Check, made: float, seconds: RevalidateAfter, users: Users, folder: str
) -> bool:
    check = known.check
    if check.identity != now.identity or check.began > now.began:
        return False
    if isinstance(seconds, float) and now.began - check.began < seconds and check.began:
        return True
    if check.node != now.node:
        return False
    # A job's ranks come one after another, and share the first one's check. A rank that comes a
    # second time asks again: it cannot tell which of another rank's datasets a check was for.
    is_first = folder not in _used_here.get() and _last_used.get(folder) != check.id
    is_another_ranks = is_first and _is_a_rank() and check.job == now.job
    return check.began > made or (is_another_ranks and users.is_read_by_our_job(known.version))


def _is_a_rank() -> bool:
    group = launch.group_of_rank()
    return bool(launch.placement(os.environ) or (group and group.size > 1))


def _ask(source: Source, now: Check, known: Record | None, at_hand: bytes) -> tuple[Record, bytes]:
    """The remote's index, and the ETags that the shards had while that was its index."""
    index, last_seen, may_read = None, known.etags if known else {}, True
    if known and known.check.index_etag and source.tells_versions:
        index = _Index(at_hand, known.check.index_etag)
        may_read = known.check.identity == now.identity  # a role may list and yet not read
    for _ in range(_TRIES):
        index = index or _Index(*source.read_index())
        names = [pair[-1].basename for pair in _files_in(index.data, source)]
        etags = {}
        if index.etag:
            etags = source.listed_etags([INDEX, *names])
            listed = etags.pop(INDEX, None)
            if listed and listed != bare(index.etag):
                newer = _Index(*source.read_index())
                if newer.etag != index.etag:
                    index, may_read = newer, True
                    continue
                etags = {}  # this server's listings lag, or give other ETags than its replies
            unlisted = [name for name in names if name not in etags]
            etags |= source.asked_etags(unlisted, last_seen)
            is_confirmed = listed and may_read and not unlisted
            if not is_confirmed and source.etag_of(INDEX, index.etag) != index.etag:
                index, last_seen, may_read = None, etags, True
                continue
        check = dataclasses.replace(now, index_sha256=sha256(index.data), index_etag=index.etag)
        return Record(check, etags), index.data
    raise ObjectChangedError(f"{source.shown(INDEX)} keeps changing. Wait until it is written.")


def _outdated_files(
    source: Source, earlier: Record | None, old_index: bytes, snapshot: Snapshot, index: bytes
) -> list[Path]:
    """All at once and not as each is read, so that `local` never holds two versions."""
    check = snapshot.record.check
    is_same = earlier and earlier.version == snapshot.record.version and index == old_index
    if earlier and is_same and check.index_etag and earlier.check.source == check.source:
        return []
    old_etags = earlier.etags if earlier and earlier.check.source == check.source else {}

    def outdated_of(pair: list[_File]) -> list[str]:
        source.on_progress()
        old, new = old_etags.get(pair[-1].basename), snapshot.record.etags.get(pair[-1].basename)
        if old and new and bare(old) != bare(new):
            return [file.basename for file in pair]
        raw, zipped = pair[0], pair[1] if pair[1:] else None
        with ignoring(OSError, ValueError):  # its read will name the cause
            return [
                file.basename for file in pair if snapshot.is_outdated(source, file, raw, zipped)
            ]
        return []

    pairs, names = _files_in(index, source), set()
    # Nothing else would ever evict the files that the new index drops.
    with contextlib.suppress(InvalidArgumentError):
        names = {file.basename for pair in _files_in(old_index, source) for file in pair}
        names -= {file.basename for pair in pairs for file in pair}
    at_hand = [pair for pair in pairs if any(os.path.exists(source.path(f.basename)) for f in pair)]
    names.update(*fetch_all(outdated_of, at_hand, _FILES_HASHED_AT_ONCE))
    folder, outdated = Path(source.local).resolve(), []
    for name in names:
        path = Path(source.path(name))
        with ignoring(OSError, ValueError):
            is_ours = path.parent.resolve().is_relative_to(folder) and not source.is_original(name)
            if is_ours and os.path.lexists(path):
                outdated.append(path)
    return outdated


def _replace(
    source: Source, outdated: list[Path], old_index: bytes, record: Record, index: bytes
) -> None:
    """The record comes last, so that the next check makes up for a kill between the steps."""
    for path in outdated:
        with ignoring(OSError):
            path.unlink()
    if index != old_index:
        write_whole(source.path(INDEX), index)
    record.store(source.local)


def _local_index(source: Source) -> bytes:
    with ignoring(OSError):
        return Path(source.path(INDEX)).read_bytes()
    return b""


def _files_in(index: bytes, source: Source) -> list[list[_File]]:
    """Each raw file, followed by its compressed form if it has one."""
    try:
        pairs = [
            [shard.get(f"raw_{part}"), shard.get(f"zip_{part}")]
            for shard in json.loads(index)["shards"]
            for part in ("meta", "data")
        ]
        return [
            [_File(str(file["basename"]), dict(file.get("hashes") or {})) for file in pair if file]
            for pair in pairs
            if any(pair)
        ]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidArgumentError(
            f"{source.shown(INDEX)} is empty or corrupted, or is not an index of shards"
        ) from error
