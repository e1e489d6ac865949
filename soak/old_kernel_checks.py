"""What soak/old_kernel.py runs in the guest, where everything is some twenty times slower."""

import json
import mmap
import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import safeclient
from safeclient._local_files import memfd
from testbed import environment, faults
from testbed.disk import size_on_disk
from testbed.scripted import ScriptedS3

DEADLINE = 600
FORK = multiprocessing.get_context("fork")
LEAKING = """
import time
kept = []
for _ in range(900):
    kept.append(b"x" * 300_000)
    time.sleep(0.1)
"""


def command(*words):
    words = [sys.executable, "-m", "safeclient", *map(str, words)]
    return subprocess.run(words, timeout=DEADLINE).returncode


def in_workers(function, *arguments, context=FORK, count=2):
    workers = [context.Process(target=function, args=arguments) for _ in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(DEADLINE)
    assert [worker.exitcode for worker in workers] == [0] * count


def inode(shared):
    return os.fstat(shared._buffer.fd).st_ino


def the_kernel_refuses_to_share_a_sealed_file_opened_for_writing(server, folder):
    assert os.uname().release.startswith("5.10.")
    fd = memfd.create("sealed")
    os.write(fd, b"data")
    memfd.seal(fd)
    try:
        mmap.mmap(fd, 0, prot=mmap.PROT_READ)
    except PermissionError:
        return
    raise AssertionError("this kernel has the later fix, so the other checks prove less")


def read_list(shared, expected_inode):
    assert (list(shared), inode(shared)) == (list(range(1000)), expected_inode)


def workers_read_one_shared_list_however_they_start(server, folder):
    shared = safeclient.SharedList(range(1000))
    for method in "fork", "spawn", "forkserver":
        context = multiprocessing.get_context(method)
        in_workers(read_list, shared, inode(shared), context=context, count=1)


def one_rank_builds_a_named_list(server, folder):
    builds, everyone = FORK.Value("i"), FORK.Barrier(3)

    def items():
        with builds.get_lock():
            builds.value += 1
        return range(1000)

    def rank():
        shared = safeclient.SharedList(items, name=str(folder))
        everyone.wait(DEADLINE)
        assert list(shared) == list(range(1000))

    in_workers(rank, count=3)
    assert builds.value == 1


def a_pickled_list_outlives_its_process(server, folder):
    in_workers(
        lambda: (folder / "p").write_bytes(pickle.dumps(safeclient.SharedList([1]))), count=1
    )
    assert list(pickle.loads((folder / "p").read_bytes())) == [1]


def the_fetcher_reads_through_faults(server, folder):
    data = random.Random(0).randbytes(20 * 2**20)
    url, fetcher = server.put("large", data), safeclient.S3Fetcher(timeout=DEADLINE)
    server.then(faults.error(503, "SlowDown"), faults.cut(1000))
    assert fetcher.get(url) == data
    assert fetcher.get(url, 5, 50) == data[5:50]
    fetcher.download_file(url, folder / "large")
    assert (folder / "large").read_bytes() == data


def workers_share_a_cache_and_keep_its_limit(server, folder):
    objects = [random.Random(number).randbytes(50_000) for number in range(60)]
    urls = [server.put(str(number), data) for number, data in enumerate(objects)]
    fetcher = safeclient.S3Fetcher(timeout=DEADLINE, cache=safeclient.Cache(folder, "1mb"))

    def read(count):
        assert list(fetcher.get_many(urls[:count], 4)) == objects[:count]

    in_workers(read, 10)
    assert fetcher.cache.stats().misses == 10, fetcher.cache.stats()
    in_workers(read, 60)
    assert fetcher.cache.stats().evictions
    assert size_on_disk(folder) <= 2**20
    assert command("cache", "verify", folder) == 0


def doctor_passes(server, folder):
    url = server.put("key", b"value")
    assert command("doctor", url, "--cache", folder, f"--timeout={DEADLINE}") == 0


def the_probe_finds_a_leak(server, folder):
    outputs = "--json", folder / "json", "--record", folder / "recording"
    assert command("probe", *outputs, "--", sys.executable, "-c", LEAKING) == 3
    assert json.loads((folder / "json").read_text())["verdict"] == "leak"


def all_works_where_proc_shows_only_processes(server, folder):
    subprocess.run(["mount", "-t", "proc", "-o", "hidepid=2,subset=pid", "p", "/proc"], check=True)
    assert not os.path.exists("/proc/meminfo")
    for check in one_rank_builds_a_named_list, workers_share_a_cache_and_keep_its_limit:
        check(server, Path(tempfile.mkdtemp(dir=folder)))


CHECKS = [
    the_kernel_refuses_to_share_a_sealed_file_opened_for_writing,
    workers_read_one_shared_list_however_they_start,
    one_rank_builds_a_named_list,
    a_pickled_list_outlives_its_process,
    the_fetcher_reads_through_faults,
    workers_share_a_cache_and_keep_its_limit,
    doctor_passes,
    the_probe_finds_a_leak,
    all_works_where_proc_shows_only_processes,
]


def main():
    print(f"Linux {os.uname().release}, Python {sys.version.split()[0]}", flush=True)
    failed = False
    with ScriptedS3() as server:
        environment.isolate(server.endpoint)
        for check in CHECKS:
            began, outcome = time.monotonic(), "ok  "
            try:
                check(server, Path(tempfile.mkdtemp()))
            except Exception:
                traceback.print_exc()
                failed, outcome = True, "FAIL"
            statement = check.__name__.replace("_", " ")
            print(f"{outcome} {statement} ({time.monotonic() - began:.0f} s)", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
