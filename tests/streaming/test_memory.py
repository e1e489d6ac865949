"""Reference counts alone free what an epoch takes, however it ends."""

# ruff: noqa: E402
import gc
import itertools
import os
import shutil
import time
import tracemalloc

import pytest

streaming = pytest.importorskip("streaming")

import safeclient
from safeclient.streaming import StreamingFileDataset
from tests.memory import start_tracing
from tests.streaming.support import file_arguments, in_child, wait_until, write_files

KIB = 1024
SAMPLES, ROUNDS = 24, 8


def failing(remote, local, timeout):
    ballast = bytes(100 * KIB)  # which a kept frame would keep
    if remote.endswith("/9.bin"):
        raise RuntimeError(len(ballast))
    shutil.copy(remote, local)


@pytest.mark.parametrize(
    "missing, arguments, wanted, outcome",
    [
        pytest.param(None, {}, None, SAMPLES, id="whole epochs"),
        pytest.param(None, {}, 3, 3, id="dropped early"),
        pytest.param("index/shard.00002.mds", {}, None, "NotFoundError", id="missing shard"),
        pytest.param("files/9.bin", {}, None, "NotFoundError", id="missing file"),
        pytest.param("files/9.bin", {"on_missing": "replace"}, None, SAMPLES, id="replaced"),
        pytest.param(None, {"download_file": failing}, None, "TransferError", id="failing hook"),
    ],
)
def test_memory_is_flat_with_the_collector_off(tmp_path, missing, arguments, wanted, outcome):
    source = write_files(tmp_path / "source", SAMPLES, size=100 * KIB, size_limit=400)
    if missing:
        os.remove(source / missing)

    def read(dataset):
        for shard_id in range(dataset.num_shards):
            dataset.evict_shard(shard_id)
        try:
            return sum(1 for _ in itertools.islice(dataset, wanted))
        except safeclient.SafeClientError as error:
            return type(error).__name__

    def traced():
        return tracemalloc.get_traced_memory()[0]

    def measure():
        settings = {"batch_size": 4, "extra_cache_limit": "2mb", "download_retry": 1} | arguments
        dataset = StreamingFileDataset(**file_arguments(source, tmp_path / "local"), **settings)
        outcomes = {read(dataset) for _ in range(3)}
        gc.collect()
        gc.disable()
        start_tracing()
        read(dataset)
        # Cancelled downloads take a moment to end.
        before = min(time.sleep(0.05) or traced() for _ in range(10))
        outcomes |= {read(dataset) for _ in range(ROUNDS)}
        wait_until(lambda: traced() - before < 200 * KIB)  # a file kept in each round is 800 KiB
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        # ctypes keeps a type for each size of buffer, in a cycle.
        kinds = {type(each).__name__ for each in gc.garbage}
        return outcomes, kinds - {"PyCArrayType", "StgDict", "getset_descriptor", "tuple"}

    outcomes, in_cycles = in_child(measure)
    assert outcomes == {outcome}
    assert in_cycles == set()
