"""Finding out, when a dataset is made, which version of a stream it is to read.

The ETags of all the shards are taken at once, before the first read. A shard that is first needed
days later can then be told from one that has replaced it meanwhile.
"""

import dataclasses
import json
import logging
import os
import secrets
import time
from pathlib import Path
from typing import NamedTuple

from safeclient._bad_samples import add_to_message
from safeclient._errors import (
    InvalidArgumentError,
    ObjectChangedError,
    SafeClientError,
    from_os_error,
    raise_if_interrupt,
    releasing_frames,
    suppress,
)
from safeclient._os import launch
from safeclient._os.node import node_id
from safeclient._util.arguments import RevalidateAfter
from safeclient.streaming._download import stall_timeout
from safeclient.streaming._node.ranks import job_name
from safeclient.streaming._versions.record import Check, Record, bare, write_whole
from safeclient.streaming._versions.snapshot import Snapshot, sha256
from safeclient.streaming._versions.source import INDEX, Source
from safeclient.streaming._versions.users import Users

_log = logging.getLogger("safeclient.streaming")
_TRIES = 4
_WITHOUT_A_CHECK = "to read what `local` has without asking the remote, pass revalidate_after=None"

# The check that this process last used for each folder. A forked child has used its parent's.
_last_used: dict[str, str] = {}


class _Index(NamedTuple):
    data: bytes
    etag: str


@releasing_frames
def take_snapshot(source: Source, revalidate_after: RevalidateAfter, is_guarded: bool) -> Snapshot:
    """Bring the index in `local` up to date, and delete the shards that are known to be outdated.

    `is_guarded` says that the dataset notices a shard that is replaced in `local`.
    """
    made, folder, job = time.time(), source.local, job_name()
    try:
        os.makedirs(folder, exist_ok=True)
        users = Users(folder, job)
    except OSError as error:
        raise from_os_error(error, f"Cannot keep shards in {folder}") from error.__cause__
    with users.turn(max(source.download_retry, 1) * stall_timeout(source.timeout)) as report:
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
        if record is not earlier:
            if earlier and earlier.version != record.version and users.has_rival(earlier.version):
                raise ObjectChangedError(
                    f"The data has changed: {source.shown()} is not the version that a running "
                    f"dataset reads in {folder}, and a folder holds one version. Wait for that job "
                    "to end, or give this one another `local`."
                )
            _replace(source, earlier, at_hand, record, index)
        _last_used[folder] = record.check.id
        return Snapshot(record, users.hold(record.version, is_guarded))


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
    # second time is making a new dataset.
    is_another_ranks = _is_a_rank() and check.job == now.job and _last_used.get(folder) != check.id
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
        names = [pair[-1] for pair in _files_in(index.data, source)]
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


def _replace(
    source: Source, earlier: Record | None, old_index: bytes, record: Record, index: bytes
) -> None:
    """A kill between the steps leaves files without the right stamps, which are never read."""
    old_etags = earlier.etags if earlier and earlier.check.source == record.check.source else {}
    outdated: set[str] = set()
    if not earlier or earlier.version != record.version or index != old_index:
        files = _files_in(index, source)
        with suppress(InvalidArgumentError):  # nothing would ever evict what the new index drops
            outdated = {name for pair in _files_in(old_index, source) for name in pair}
            outdated -= {name for pair in files for name in pair}
        for pair in files:
            old, new = old_etags.get(pair[-1]), record.etags.get(pair[-1])
            if old and new and bare(old) != bare(new):
                outdated.update(pair)
    folder = Path(source.local).resolve()
    for name in outdated:
        path = Path(source.path(name))
        with suppress(OSError, ValueError):
            if path.parent.resolve().is_relative_to(folder) and not source.is_original(name):
                path.unlink()
    if index != old_index:
        write_whole(source.path(INDEX), index)
    record.store(source.local)


def _local_index(source: Source) -> bytes:
    with suppress(OSError):
        return Path(source.path(INDEX)).read_bytes()
    return b""


def _files_in(index: bytes, source: Source) -> list[list[str]]:
    """Each raw file's name, followed by that of its compressed form if it has one."""
    try:
        pairs = [
            [shard.get(f"raw_{part}"), shard.get(f"zip_{part}")]
            for shard in json.loads(index)["shards"]
            for part in ("meta", "data")
        ]
        return [[str(file["basename"]) for file in pair if file] for pair in pairs if any(pair)]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise_if_interrupt(error)
        raise InvalidArgumentError(
            f"{source.shown(INDEX)} is empty or corrupted, or is not an index of shards"
        ) from error
