"""What a 100 KiB hit through `fetcher.get` costs, beside a plain read and two other caches."""

import operator
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import diskcache
import fsspec

from benchmarks._harness import report, show
from safeclient import Cache, S3Fetcher
from testbed import environment
from testbed.scripted import ScriptedS3

OBJECTS = 1000
SIZE = 100 * 1024
TURNS = 21


def plain_read(path):
    with open(path, "rb") as file:
        return file.read()


def contenders(server, scratch):
    """Each one's function, and its arguments for all the objects."""
    data = os.urandom(SIZE)
    urls = [server.put(f"train/{number:08}.jpg", data) for number in range(OBJECTS)]
    (scratch / "plain").mkdir()
    paths = [f"{scratch}/plain/{number:08}.jpg" for number in range(OBJECTS)]
    disk = diskcache.Cache(scratch / "diskcache")
    for path in paths:
        Path(path).write_bytes(data)
        disk.set(path, data)
    fetcher = S3Fetcher(server.endpoint, cache=Cache(scratch / "safeclient", "1gb"))
    simple = fsspec.filesystem(
        "simplecache", target_protocol="file", cache_storage=str(scratch / "simplecache")
    )
    found = {
        "open().read()": (plain_read, paths),
        "safeclient": (fetcher.get, urls),
        "diskcache": (disk.get, paths),
        "simplecache": (simple.cat_file, paths),
    }
    for read, names in found.values():
        assert all(read(name) == data for name in names)
    return found


def main():
    environment.isolate()
    with ScriptedS3() as server, tempfile.TemporaryDirectory() as scratch:
        readers = contenders(server, Path(scratch))
        times = {label: [] for label in readers}
        for _ in range(TURNS):
            for label, (read, names) in readers.items():
                began = time.perf_counter()
                for name in names:
                    read(name)
                times[label].append((time.perf_counter() - began) / OBJECTS)
        assert len(server.requests) == OBJECTS
    medians = {label: statistics.median(turns) * 1e6 for label, turns in times.items()}
    show("A 100 KiB hit, µs", medians)
    ratio = statistics.median(map(operator.truediv, times["safeclient"], times["open().read()"]))
    return not report("ours / a plain read", ratio, at_most=2)


if __name__ == "__main__":
    sys.exit(main())
