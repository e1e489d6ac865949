"""One source in each format. A sample says which it is, and which edition of the data it is of."""

import base64
import io
import json
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet
from streaming import MDSWriter

from safeclient.torch import ShardDataset, Tokens
from soak.whole_job.plan import STEPS_AN_EPOCH

GLOBAL_BATCH = 60  # one, two and three ranks all divide it
SAMPLES = GLOBAL_BATCH * STEPS_AN_EPOCH
SHARDS = 6  # of each source
LENGTH, FEATURES = 8192, 64  # in tokens of two bytes
SIZE = SAMPLES * LENGTH * 2


def tokens_of(number, edition):
    """The features are the same in all editions, so that losses can be compared across them."""
    features = np.random.default_rng(number).integers(0, 2**16, FEATURES)
    filling = np.random.default_rng([number, edition]).integers(0, 2**16, LENGTH - FEATURES - 2)
    return np.concatenate([[number, edition], features, filling]).astype(np.uint16)


def to_item(sample):
    if isinstance(sample, dict):
        stored = base64.b64decode(sample["text"]) if "text" in sample else sample["tokens"]
        sample = np.frombuffer(stored, np.uint16)
    number, edition = map(int, sample[:2])
    return {
        "id": number,
        "edition": edition,
        "intact": np.array_equal(sample, tokens_of(number, edition)),
        "features": sample[2 : 2 + FEATURES].astype(np.float32) / 2**16,
    }


def _mds(path, samples):
    with MDSWriter(out=str(path), columns={"tokens": "bytes"}, size_limit=2**22) as writer:
        for sample in samples:
            writer.write({"tokens": sample})


def _tar(path, samples):
    with tarfile.open(path.with_suffix(".tar"), "w") as archive:
        for number, sample in enumerate(samples):
            member = tarfile.TarInfo(f"{number}.tokens")
            member.size = len(sample)
            archive.addfile(member, io.BytesIO(sample))


def _parquet(path, samples):
    table = pyarrow.table({"tokens": samples})
    pyarrow.parquet.write_table(table, path.with_suffix(".parquet"), row_group_size=60)


def _jsonl(path, samples):
    lines = [json.dumps({"text": base64.b64encode(sample).decode()}) for sample in samples]
    packed = pyarrow.compress("\n".join(lines).encode(), "zstd", asbytes=True)
    path.with_suffix(".jsonl.zst").write_bytes(packed)


def _tokens(path, samples):
    path.with_suffix(".bin").write_bytes(b"".join(samples))


WRITERS = {"mds": _mds, "tar": _tar, "parquet": _parquet, "jsonl": _jsonl, "tokens": _tokens}


def write(folder, edition):
    """Every edition has the same names and counts. Its MDS, tar and tokens have the same sizes."""
    shares = np.split(np.arange(SAMPLES), len(WRITERS))
    for (name, writer), numbers in zip(WRITERS.items(), shares, strict=True):
        (folder / name).mkdir(parents=True)
        if name == "mds":  # its writer cuts the shards
            shards = {folder / name: numbers}
        else:
            parts = enumerate(np.split(numbers, SHARDS))
            shards = {folder / name / str(shard): part for shard, part in parts}
        for path, part in shards.items():
            writer(path, [tokens_of(number, edition).tobytes() for number in part])


def sources(prefix, fetcher):
    formats = dict.fromkeys(WRITERS) | {"tokens": Tokens("uint16", LENGTH)}
    return [
        ShardDataset(f"{prefix}{name}/", to_item, format=format, fetcher=fetcher)
        for name, format in formats.items()
    ]
