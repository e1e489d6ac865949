"""What a dataset tells other ranks of itself: all that decides which samples a rank gets."""

import json
import os
from typing import Any

from safeclient._interrupts import ignoring
from safeclient._job.signed_urls import as_stored
from safeclient.streaming._compat.upstream import Shard
from safeclient.streaming._download import scheme_of, without_file_scheme
from safeclient.streaming._node.peers import Fingerprint
from safeclient.streaming._node.shared_state import digest
from safeclient.streaming._shards.local import may_change, remote_path

_BYTES_COMPARED = 64 * 1024


def fingerprint_of(dataset: Any, alone: bool, may_read: bool) -> Fingerprint:
    streams, samples = dataset.streams, dataset.samples_per_shard.tobytes()
    remotes = [(as_stored(stream.remote or stream.local), stream.split) for stream in streams]
    first_shards = [dataset.shards[first] for first in dataset.shard_offset_per_stream]
    sizes = [shard.get_raw_size() for shard in dataset.shards]
    return Fingerprint(
        data=digest(remotes, samples),
        folders=digest([os.path.abspath(stream.local) for stream in streams]),
        order=_digest_of_settings(_order(dataset)),
        alone=alone,
        mix=_digest_of_settings(_mix(dataset)),
        shards=digest(samples, dataset.shards_per_stream.tobytes(), sizes),
        remotes=digest(sorted(map(ascii, remotes))),
        contents=digest([_content(*p, may_read) for p in zip(streams, first_shards, strict=True)]),
    )


def _digest_of_settings(settings: list[object]) -> str:
    return digest(json.dumps(settings, default=int))  # numpy's integers are equal to Python's


def _order(dataset: Any) -> list[object]:
    """Ranks may differ in a setting that has no effect on their shares."""
    settings = [dataset.num_canonical_nodes, dataset.partition_algo, dataset.batching_method]
    batches_by_stream = dataset.batching_method != "random"
    is_resampled = [stream.choose for stream in dataset.streams] != list(dataset.samples_per_stream)
    if dataset.shuffle:
        settings += [dataset.shuffle_algo, dataset.shuffle_block_size]
    if dataset.shuffle or batches_by_stream or is_resampled:
        settings.append(dataset.shuffle_seed)
    if batches_by_stream:
        settings.append(dataset.batch_size)
    return settings


def _mix(dataset: Any) -> list[object]:
    chosen = [stream.choose for stream in dataset.streams]
    return [chosen, dataset.sampling_method, dataset.sampling_granularity, dataset.replication or 1]


def _content(stream: Any, first_shard: Shard, may_read: bool) -> object:
    """Tells apart streams with shards of equal sizes. Each node may mount a folder elsewhere."""
    raw, zipped = first_shard.file_pairs[0]
    if raw.hashes:
        return sorted(raw.hashes.items())
    path = remote_path(stream, (zipped or raw).basename)
    if scheme_of(path) not in ("", "file"):
        return as_stored(path)
    if may_read and may_change(stream):
        with ignoring(OSError), open(without_file_scheme(path), "rb") as file:
            file.seek(max((zipped or raw).bytes - _BYTES_COMPARED, 0))  # its start has no samples
            return digest(file.read(_BYTES_COMPARED))
    return None
