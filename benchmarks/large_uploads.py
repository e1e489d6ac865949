"""1 GiB to GCS and to Azure on the slow link, against the official SDKs at their best settings.

python -m benchmarks.large_uploads [gcs] [azure]
"""

import concurrent.futures
import contextlib
import functools
import http.client
import io
import json
import os
import random
import statistics
import time
import urllib.request

import requests
from azure.storage.blob import BlobClient
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage
from google.cloud.storage import transfer_manager

import safeclient
from benchmarks._harness import extra_mebibytes, in_fresh_process, report, run_parts
from testbed.environment import azure_connection_string
from testbed.upload_sink import Content, upload_sink

MIB, WRITES = 2**20, 1024
KEY, OURS = "large", "safeclient"
_STEP = 4099  # between two writes' places in the noise, so that no two are alike
_NOISE = memoryview(random.Random(0).randbytes(MIB + WRITES * _STEP))


def writes():
    return (_NOISE[number * _STEP :][:MIB] for number in range(WRITES))


def write_to(file):
    with file:
        for data in writes():
            file.write(data)


class Pipe(io.RawIOBase):
    """The same writes, for an SDK that can only pull a stream."""

    def __init__(self):
        self._writes = writes()

    def read(self, size):
        return b"".join(data for _, data in zip(range(size // MIB), self._writes, strict=False))


# Each contestant is set up, and gives the call that is timed.


def our_stream(root, **options):
    fetcher = safeclient.Fetcher()
    return lambda: write_to(fetcher.open(root + KEY, "wb", **options))


def our_file(root, path):
    return functools.partial(safeclient.Fetcher().upload_file, path, root + KEY)


def large_pool(session):
    session.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=128))
    return session


def googles_blob():
    options = {"api_endpoint": os.environ["STORAGE_EMULATOR_HOST"]}
    client = storage.Client("p", AnonymousCredentials(), client_options=options)
    large_pool(client._http)
    return client.bucket("bucket").blob(KEY)


def googles_stream(mebibytes):
    blob = googles_blob()
    return lambda: write_to(blob.open("wb", chunk_size=mebibytes * MIB, ignore_flush=True))


def googles_file(path, mebibytes, workers, kind=transfer_manager.THREAD):
    options = {"chunk_size": mebibytes * MIB, "max_workers": workers, "worker_type": kind}
    send = transfer_manager.upload_chunks_concurrently
    return functools.partial(send, str(path), googles_blob(), **options)


def googles_stream_by_a_file(path, mebibytes, workers):
    """Its parallel upload takes only a file."""
    send = googles_file(path, mebibytes, workers)

    def run():
        write_to(path.open("wb"))
        send()
        path.unlink()

    return run


def azures(source, mebibytes, concurrency, **options):
    client = BlobClient.from_connection_string(
        os.environ["AZURE_STORAGE_CONNECTION_STRING"],
        "container",
        KEY,
        max_block_size=mebibytes * MIB,
        session=large_pool(requests.Session()),
    )
    options |= {"overwrite": True, "max_concurrency": concurrency}
    return lambda: client.upload_blob(source(), **options)


def ask(endpoint, path):
    with urllib.request.urlopen(endpoint + path, timeout=60) as reply:
        return json.load(reply)


def race(title, endpoint, contestants, rounds):
    """Prints each one's medians, and gives its MiB/s."""

    def measure(set_up):
        upload, server_cpu = set_up(), ask(endpoint, "/cpu")
        started, cpu = time.perf_counter(), sum(os.times()[:4])
        memory = extra_mebibytes(upload)
        seconds, cpu = time.perf_counter() - started, sum(os.times()[:4]) - cpu
        assert ask(endpoint, f"/stored/{KEY}") == list(expected)
        return WRITES / seconds, memory, cpu, ask(endpoint, "/cpu") - server_cpu

    expected = functools.reduce(Content.extended, writes(), Content())
    results = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, set_up in contestants.items():
            results[name].append(in_fresh_process(functools.partial(measure, set_up)))
    print(f"\n{title:<50}     MiB/s extra MiB    CPU, s server's")
    speeds = {}
    for name, turns in results.items():
        speeds[name], memory, cpu, server_cpu = map(statistics.median, zip(*turns, strict=True))
        print(f"  {name:<48}{speeds[name]:>10,.0f}{memory:>10,.0f}{cpu:>10.2f}{server_cpu:>9.2f}")
    return speeds


def against_the_best(label, speeds, at_least=1):
    best = max(speed for name, speed in speeds.items() if name != OURS)
    return report(f"{label}: ours / the SDK's best", speeds[OURS] / best, at_least=at_least)


def bare_speed(endpoint, connections=64):
    """The MiB/s that the server takes from a client that only sends one buffer many times."""
    data = bytes(WRITES * MIB // connections)

    def send(number):
        with contextlib.closing(http.client.HTTPConnection(endpoint[7:], timeout=60)) as each:
            each.request("PUT", f"/bare?partNumber={number}", data)
            assert each.getresponse().status == 200

    with concurrent.futures.ThreadPoolExecutor(connections) as threads:
        started = time.perf_counter()
        list(threads.map(send, range(connections)))
        return WRITES / (time.perf_counter() - started)


def has_room(endpoint, *races):
    """A server that held the SDK back would flatter us."""
    bare = statistics.median(in_fresh_process(lambda: bare_speed(endpoint)) for _ in range(3))
    fastest = max(speed for speeds in races for name, speed in speeds.items() if name != OURS)
    return report("the server's limit / the SDK's best", bare / fastest, f"{bare:,.0f} MiB/s", 1.2)


def gcs(folder):
    write_to((path := folder / "file").open("wb"))
    root, spool, partial = "gs://bucket/", folder / "spool", functools.partial
    with upload_sink() as endpoint:
        os.environ["STORAGE_EMULATOR_HOST"] = endpoint
        # Only a resumable upload can be create-only, and it is the SDK's only way to stream.
        in_order = {
            OURS: partial(our_stream, root, overwrite=False),
            "SDK, chunks of 100 MiB": partial(googles_stream, 100),
            "SDK, chunks of 256 MiB": partial(googles_stream, 256),
        }
        streams = {
            OURS: partial(our_stream, root),
            "a file, then transfer_manager, 32 x 32 MiB": partial(
                googles_stream_by_a_file, spool, 32, 32
            ),
        }
        files = {
            OURS: partial(our_file, root, path),
            "its default 8 processes (memory not counted)": partial(
                googles_file, path, 32, 8, transfer_manager.PROCESS
            ),
            "transfer_manager, 32 threads x 8 MiB": partial(googles_file, path, 8, 32),
            "transfer_manager, 32 threads x 32 MiB": partial(googles_file, path, 32, 32),
            "transfer_manager, 64 threads x 8 MiB": partial(googles_file, path, 8, 64),
        }
        in_order = race("A create-only stream to GCS", endpoint, in_order, rounds=1)
        streams = race("A stream to GCS", endpoint, streams, rounds=5)
        files = race("A file to GCS", endpoint, files, rounds=5)
        met = [
            against_the_best("stream", in_order | {OURS: streams[OURS]}, at_least=2),
            against_the_best("stream, if the SDK may use a file", streams),
            against_the_best("create-only stream", in_order),
            against_the_best("file", files),
            has_room(endpoint, streams, files),
        ]
    return all(met)


def azure(folder):
    write_to((path := folder / "file").open("wb"))
    root, partial = "az://container/", functools.partial

    def sdk(source, *settings):
        return {
            f"SDK, {concurrency} x {mebibytes} MiB": partial(azures, source, mebibytes, concurrency)
            for mebibytes, concurrency in settings
        }

    with upload_sink() as endpoint:
        os.environ["AZURE_STORAGE_CONNECTION_STRING"] = azure_connection_string(endpoint)
        settings = (4, 16), (4, 64), (8, 32), (8, 64), (16, 32)
        streams = {OURS: partial(our_stream, root)} | sdk(Pipe, *settings)
        # The SDK checks nothing unless it is asked to.
        streams["SDK, 32 x 8 MiB, with MD5"] = partial(azures, Pipe, 8, 32, validate_content=True)
        files = {OURS: partial(our_file, root, path)} | sdk(partial(path.open, "rb"), *settings)
        streams = race("A stream to Azure", endpoint, streams, rounds=5)
        files = race("A file to Azure", endpoint, files, rounds=3)
        met = [
            against_the_best("stream", streams),
            against_the_best("file", files),
            has_room(endpoint, streams, files),
        ]
    return all(met)


if __name__ == "__main__":
    run_parts(gcs, azure)
