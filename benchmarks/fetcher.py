"""The fetcher against its peers, with every byte checked.

python -m benchmarks.fetcher [cpu] [against_obstore] [large] [rate] [shard] [batches] [memory]
"""

import concurrent.futures
import contextlib
import functools
import itertools
import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks import _peers
from benchmarks._harness import (
    extra_mebibytes,
    in_fresh_process,
    medians_in_turns,
    report,
    run_parts,
    show,
)
from testbed.environment import isolate
from testbed.servers import Minio
from testbed.slow_link import slow_link
from testbed.tls import Certificates

MIB = 2**20
SMALL = {f"small/{number}": random.Random(number).randbytes(100 * 1024) for number in range(64)}


def keys(count):
    return list(itertools.islice(itertools.cycle(SMALL), count))


def check(names, bodies):
    for name, body in zip(names, bodies, strict=True):
        assert bytes(body) == SMALL[name], f"wrong bytes for {name}"


def race(measure, peers, rounds=5):
    contestants = {name: functools.partial(measure, peer) for name, peer in peers.items()}
    return medians_in_turns(contestants, rounds)


def write_small(folder):
    (folder / "small").mkdir()
    for name, data in SMALL.items():
        (folder / name).write_bytes(data)
    return folder


def cpu_microseconds(get, batches):
    """For one GET of a key of `SMALL`."""
    names, spent = keys(20), 0.0
    check(names, map(get, names))
    for _ in range(batches):
        started = time.process_time()
        bodies = [get(name) for name in names]
        spent += time.process_time() - started
        check(names, bodies)
    return spent / batches / len(names) * 1e6


@contextlib.contextmanager
def minio_with(objects, folder, certificates=None):
    with Minio(folder, certificates) as server:
        bucket = server.new_bucket("bucket")
        for name, data in objects.items():
            bucket.put(name, data)
        isolate(server.endpoint, certificates)
        yield


def cpu(folder):
    def microseconds(peer):
        is_slow = peer in (_peers.Boto3, _peers.S3fs, _peers.MultiStorage)
        return cpu_microseconds(peer().get, 10 if is_slow else 40)

    met = []
    for label, certificates in {"HTTP": None, "TLS": Certificates(folder / "tls")}.items():
        with minio_with(SMALL, folder / label, certificates):
            if certificates:  # for the peers that are not built on botocore
                os.environ["SSL_CERT_FILE"] = certificates.ca
                os.environ.pop("SSL_CERT_DIR", None)
            peers = _peers.READERS | {"bare socket": _peers.BareSocket}
            cost = race(microseconds, peers)
        show(f"Client CPU for a 100 KiB GET over {label}, µs", cost, panel=f"cpu-{label}")
        for peer, least in {"boto3": 6, "obstore": 1, "s3torchconnector": 1}.items():
            met.append(report(f"{peer} / ours", cost[peer] / cost["safeclient"], at_least=least))
    return all(met)


def against_obstore(folder):
    """Ten runs over plain HTTP, where it is close. In a run the two take many short turns."""

    def ratio():
        gets = _peers.Obstore().get, _peers.Safeclient().get
        turns = [[cpu_microseconds(get, 3) for get in gets] for _ in range(15)]
        return statistics.median(theirs / ours for theirs, ours in turns)

    with minio_with(SMALL, folder):
        ratios = sorted(in_fresh_process(ratio) for _ in range(10))
    detail = "ten runs: " + " ".join(f"{each:.2f}" for each in ratios)
    return report("obstore / ours for one get", statistics.median(ratios), detail, at_least=1.2)


def large(folder):
    data = random.Random(0).randbytes(MIB) * 256

    def milliseconds(peer):
        client = peer()
        client.get("first")
        started = time.process_time()
        body = client.get("large")
        spent = time.process_time() - started
        assert bytes(body) == data
        return spent * 1000

    with minio_with({"first": b"x", "large": data}, folder):
        cost = race(milliseconds, _peers.READERS)
    show("Client CPU for a 256 MiB GET, ms", cost, panel="large")
    ours = cost.pop("safeclient")
    return report("best peer / ours", min(cost.values()) / ours, at_least=1)


def fetch_together(client, in_flight):
    """A function from names to their bodies: `get_many` for us, and threads for the rest."""
    if isinstance(client, _peers.Safeclient):
        many = client.fetcher.get_many
        return lambda names: many([f"s3://bucket/{name}" for name in names], in_flight)
    return functools.partial(concurrent.futures.ThreadPoolExecutor(in_flight).map, client.get)


def rate(folder):
    def objects_per_second(in_flight, peer):
        fetch, names = fetch_together(peer(), in_flight), keys(20 * in_flight)
        check(keys(2 * in_flight), fetch(keys(2 * in_flight)))
        started = time.perf_counter()
        check(names, fetch(names))
        return len(names) / (time.perf_counter() - started)

    with slow_link(write_small(folder)) as endpoint:
        isolate(endpoint)
        for in_flight in [1, 8, 32]:
            rates = race(functools.partial(objects_per_second, in_flight), _peers.READERS, 3)
            show(f"100 KiB objects a second on the slow link, {in_flight} in flight", rates)
    return True


def shard(folder):
    import streaming  # noqa: F401  (once, not in every turn)

    data = random.Random(0).randbytes(64 * MIB)
    (write_small(folder) / "shard").write_bytes(data)

    def milliseconds(peer):
        client, times = peer(), []
        with tempfile.TemporaryDirectory(dir=folder) as target:
            for number in range(2):  # the first opens the connections
                started = time.perf_counter()
                client.save("shard", f"{target}/{number}")
                times.append(time.perf_counter() - started)
                assert Path(f"{target}/{number}").read_bytes() == data
        return times[-1] * 1000

    with slow_link(folder) as endpoint:
        isolate(endpoint)
        took = race(milliseconds, _peers.SAVERS)
    show("A 64 MiB shard to disk, ms", took, panel="shard")
    ours = took.pop("safeclient")
    against_streaming = report("streaming / ours", took["streaming"] / ours, at_least=3.5)
    return report("best peer / ours", min(took.values()) / ours, at_least=1) and against_streaming


def batches(folder):
    def milliseconds(peer):
        fetch = fetch_together(peer(), 32)
        check(keys(32), fetch(keys(32)))
        started = time.perf_counter()
        for _ in range(20):
            check(keys(32), fetch(keys(32)))
        return (time.perf_counter() - started) / 20 * 1000

    with slow_link(write_small(folder), stragglers=True) as endpoint:
        isolate(endpoint)
        took = race(milliseconds, {"safeclient": _peers.Safeclient, "obstore": _peers.Obstore}, 3)
    show("A batch of 32 x 100 KiB with stragglers, ms", took, panel="stragglers")
    return report("obstore / ours", took["obstore"] / took["safeclient"], at_least=2)


def memory(folder):
    def extra_of(name):
        client = _peers.Safeclient()
        client.get("small/0")
        extra = extra_mebibytes(lambda: client.save(name, folder / "copy"))
        assert subprocess.run(["cmp", folder / name, folder / "copy"]).returncode == 0
        return extra

    write_small(folder)
    sizes = {"64 MiB": 64, "2 GiB": 2048}
    for name, mebibytes in sizes.items():
        with (folder / name).open("wb") as file:
            file.writelines(os.urandom(MIB) for _ in range(mebibytes))
    with slow_link(folder) as endpoint:
        isolate(endpoint)
        extra = {name: in_fresh_process(functools.partial(extra_of, name)) for name in sizes}
    print("\nPeak extra memory of download_file, MiB")
    met = [report(name, value, at_most=32) for name, value in extra.items()]
    return all(met)


if __name__ == "__main__":
    run_parts(cpu, against_obstore, large, rate, batches, memory, shard)
