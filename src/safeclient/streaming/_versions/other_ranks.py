"""Noticing that a job's ranks began on either side of a change. It never waits for another rank."""

import collections
from collections.abc import Sequence

from safeclient._concurrency.fork import ProcessLocal
from safeclient._errors import ObjectChangedError
from safeclient.streaming._compat.upstream import Layout
from safeclient.streaming._node.group_store import first_posted
from safeclient.streaming._node.shared_state import digest
from safeclient.streaming._versions.snapshot import START_AGAIN, Snapshot
from safeclient.streaming._versions.source import Source

Streams = Sequence[tuple[Source, Snapshot]]

# A rank's nth dataset of these remotes is every other rank's nth.
_compared: ProcessLocal[collections.Counter[str]] = ProcessLocal(collections.Counter)


def compare_versions(streams: Streams, layout: Layout) -> None:
    """Called by each rank when it starts an epoch of a dataset that is split."""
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
