"""GCS and Azure against their official SDKs, and the filesystem against s3fs.

python -m benchmarks.stores [cpu] [small_files] [parquet]
"""

import functools
import os
import random
import time

import numpy as np
import pyarrow.compute
import pyarrow.dataset  # or the first read would import it, inside the timing
import pyarrow.parquet
import s3fs
from azure.storage.blob import ContainerClient
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage

import safeclient
import safeclient.fsspec
from benchmarks._harness import in_fresh_process, medians_in_turns, report, run_parts, show
from benchmarks.fetcher import SMALL, cpu_microseconds
from testbed.emulators import Azurite, FakeGcs
from testbed.environment import isolate
from testbed.slow_link import slow_link

COLUMNS = ["c3", "c11"]


def ours(root):
    fetcher = safeclient.Fetcher()
    return lambda key: fetcher.get(root + key)


def googles(root):
    options = {"api_endpoint": os.environ["STORAGE_EMULATOR_HOST"]}
    bucket = storage.Client("p", AnonymousCredentials(), client_options=options).bucket(root[5:-1])
    return lambda key: bucket.blob(key).download_as_bytes()


def azures(root):
    text = os.environ["AZURE_STORAGE_CONNECTION_STRING"]
    container = ContainerClient.from_connection_string(text, root[5:-1])
    return lambda key: container.download_blob(key).readall()


def cpu(folder):
    def microseconds(client, root):
        return cpu_microseconds(client(root), 20)

    met = []
    for label, kind, sdk in [("GCS", FakeGcs, googles), ("Azure", Azurite, azures)]:
        with kind(folder / label) as server:
            os.environ.update(server.settings())
            root = server.new_root()
            for name, data in SMALL.items():
                safeclient.Fetcher().put(root + name, data)
            clients = {"safeclient": ours, "official SDK": sdk}
            cost = medians_in_turns(
                {
                    name: functools.partial(microseconds, each, root)
                    for name, each in clients.items()
                }
            )
        show(f"Client CPU for a 100 KiB GET from {label}, µs", cost, panel=f"cpu-{label}")
        met.append(report("SDK / ours", cost["official SDK"] / cost["safeclient"], at_least=3))
    return all(met)


def against_s3fs(title, read, expected, tuned):
    """s3fs has two turns: as it comes, and with the options that suit the job best."""

    def milliseconds(make):
        (fs := make()).cat_file("bucket/warm-up")
        started = time.perf_counter()
        found = read(fs)
        seconds = time.perf_counter() - started
        assert found == expected
        return seconds * 1000

    makers = {"safeclient": safeclient.fsspec.FileSystem, "s3fs": s3fs.S3FileSystem}
    makers["s3fs, tuned"] = functools.partial(s3fs.S3FileSystem, **tuned)
    times = medians_in_turns({k: functools.partial(milliseconds, v) for k, v in makers.items()})
    show(title, times)
    return report("s3fs / ours", times["s3fs"] / times["safeclient"], at_least=2) & report(
        "tuned s3fs / ours", times["s3fs, tuned"] / times["safeclient"], at_least=2
    )


def small_files(folder):
    (folder / "small").mkdir()
    (folder / "warm-up").write_bytes(b"x")
    files = {f"bucket/small/{n}": random.Random(n).randbytes(100 * 1024) for n in range(1000)}
    for name, data in files.items():
        (folder / name.removeprefix("bucket/")).write_bytes(data)
    with slow_link(folder) as endpoint:
        isolate(endpoint)
        title = "cat of 1,000 files of 100 KiB on the slow link, ms"
        tuned = {"config_kwargs": {"max_pool_connections": 64}}
        return against_s3fs(title, lambda fs: fs.cat(list(files)), files, tuned)


def parquet(folder):
    def write():
        numbers = np.random.default_rng(0).integers(2**40, size=(16, 2**22))
        table = pyarrow.table({f"c{number}": column for number, column in enumerate(numbers)})
        pyarrow.parquet.write_table(
            table, folder / "table.parquet", use_dictionary=False, compression="none"
        )
        return {name: pyarrow.compute.sum(table[name]).as_py() for name in COLUMNS}

    def read(fs):
        table = pyarrow.parquet.read_table("bucket/table.parquet", columns=COLUMNS, filesystem=fs)
        return {name: pyarrow.compute.sum(table[name]).as_py() for name in COLUMNS}

    def epoch():
        fetcher = safeclient.Fetcher(cache=safeclient.Cache(folder / "cache", "1gb"))
        assert read(safeclient.fsspec.FileSystem(fetcher, cache_blocks=True)) == expected
        return fetcher.stats()

    (folder / "warm-up").write_bytes(b"x")
    expected = in_fresh_process(write)  # pyarrow's threads stay out of the process that forks
    with slow_link(folder) as endpoint:
        isolate(endpoint)
        title = "Two of the 16 columns of a 512 MiB Parquet file on the slow link, ms"
        met = against_s3fs(title, read, expected, {"default_cache_type": "none"})
        first, second = in_fresh_process(epoch), in_fresh_process(epoch)
    show(
        "Requests with cache_blocks",
        {"first epoch": first.requests, "second epoch": second.requests},
    )
    # A look for the file takes one byte, and a check of its version none.
    return met & report("bytes fetched in the second epoch", second.bytes, at_most=second.requests)


if __name__ == "__main__":
    run_parts(cpu, small_files, parquet)
