"""A batch in flight, through forks, signals and exits, and with few threads or descriptors."""

import _thread
import itertools
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

import safeclient
from safeclient._concurrency import loop, wait
from safeclient._http import pool
from safeclient._look_ahead.window import fetch_all_on_loop
from testbed import faults
from tests.data import noise
from tests.gates import Gate
from tests.interrupts import sweeps_and_handlers
from tests.processes import DEADLINE, eventually, in_background, in_child, open_descriptors

BODIES = [str(number).encode() for number in range(100)]


@pytest.fixture(params=["plain", "cached"])
def fetcher(request, scripted, tmp_path, no_stalls):
    cache = safeclient.Cache(tmp_path / "cache", "10mb") if request.param == "cached" else None
    return safeclient.Fetcher(cache=cache, timeout=600)


def test_a_fork_with_requests_in_flight_harms_neither_side(scripted, urls, fetcher, on_the_loop):
    def in_the_child():
        ours = psutil.Process().net_connections()
        inherited = [
            each for each in ours if each.raddr and each.raddr.port == scripted.server_port
        ]
        return inherited, list(fetcher.get_many(urls[50:58]))

    gate = Gate()
    scripted.always(*(faults.on_key(key, gate) for key in "1234"))
    results = fetcher.get_many(urls[:5])
    assert next(results) == b"0"
    with gate.holding(4):
        assert in_child(in_the_child) == ([], BODIES[50:58])
    assert list(results) == BODIES[1:5]
    assert len(scripted.requests) == 5 + 8


def test_a_child_finishes_a_batch_whose_requests_stayed_with_its_parent(
    scripted, urls, no_stalls, on_the_loop
):
    gate = Gate()
    spoil = faults.on("get", *[gate] * 4)
    scripted.always(lambda *both: both[0].key != "0" and spoil(*both))
    results = safeclient.S3Fetcher(timeout=600).get_many(urls[:5])
    assert next(results) == b"0"
    with gate.holding(4):
        assert in_child(lambda: list(results)) == BODIES[1:5]
    assert list(results) == BODIES[1:5]


EXIT = """
import atexit, sys, safeclient
folder, *urls = sys.argv[1:]
plain = safeclient.Fetcher(timeout=600)
cached = safeclient.Fetcher(timeout=600, cache=safeclient.Cache(folder, "1mb"))
atexit.register(lambda: print(*plain.get_many(urls[:1] * 2)))
batches = plain.get_many(urls), cached.get_many(urls)
print(*map(next, batches))
"""


def test_a_program_ends_quietly_with_batches_open(scripted, urls, tmp_path):
    scripted.always(lambda *both: both[0].key != "0" and faults.silence()(*both))
    command = [sys.executable, "-c", EXIT, tmp_path, *urls[:4]]
    ended = subprocess.run(command, capture_output=True, timeout=DEADLINE, check=True)
    assert (ended.stdout, ended.stderr) == (b"b'0' b'0'\n" * 2, b"")


@pytest.mark.parametrize("call", ["get_many", "get", "pipe"])
def test_ctrl_c_stops_a_batch_and_leaves_nothing(scripted, urls, tmp_path, on_the_loop, call):
    filesystem = pytest.importorskip("safeclient.fsspec").FileSystem(
        safeclient.Fetcher(timeout=600)
    )
    calls = {
        "get_many": lambda: list(filesystem.fetcher.get_many(urls[:4])),
        "get": lambda: filesystem.get(urls[:4], [f"{tmp_path}/{name}" for name in "abcd"]),
        "pipe": lambda: filesystem.pipe(dict.fromkeys(urls[:4], b"new")),
    }

    def run():
        os.write(tell, b"%d" % os.getpid())
        with pytest.raises(KeyboardInterrupt):
            calls[call]()
        left = os.listdir(tmp_path)
        eventually(lambda: not loop._loop.get()._due)
        return left, list(filesystem.fetcher.get_many(urls[8:10]))

    def press_ctrl_c(request, reply):
        if request.key in set("0123"):
            faults.silence()(request, reply)
            if next(arrivals) == 4:
                os.kill(int(os.read(hear, 20)), signal.SIGINT)

    (hear, tell), arrivals = os.pipe(), itertools.count(1)
    scripted.always(press_ctrl_c)
    assert in_child(run) == ([], [b"8", b"9"])
    os.close(hear), os.close(tell)


@sweeps_and_handlers
def test_a_handlers_exception_leaves_a_bulk_call_and_the_loop_whole(urls, sweep, handler):
    filesystem = pytest.importorskip("safeclient.fsspec").FileSystem(safeclient.Fetcher())

    def cat():
        assert list(filesystem.cat(urls[:2]).values()) == BODIES[:2]

    def is_ours(frame):
        return any(name in frame.f_code.co_filename for name in ["_concurrency", "window", "bulk"])

    cat()
    assert sweep(cat, lambda: in_background(cat).result(DEADLINE), handler, within=is_ours) > 50


def test_time_in_which_the_loop_is_held_up_times_nobody_out(scripted, urls, fetcher, on_the_loop):
    """As by a finaliser that the collector runs there."""

    async def hold_up(_):
        now = time.monotonic
        time.monotonic = lambda: now() + 3600
        await wait.sleep(0.01)  # so that the others look at their deadlines

    def run():
        results = in_background(lambda: list(fetcher.get_many(urls[:4])))
        assert are_sent.wait(DEADLINE)
        fetch_all_on_loop(hold_up, [None], 1)
        is_later.set()
        return results.result(DEADLINE)

    gate, are_sent, is_later = Gate(), multiprocessing.Event(), multiprocessing.Event()
    scripted.always(gate)
    child = in_background(in_child, run)
    with gate.holding(4):
        are_sent.set()
        assert is_later.wait(DEADLINE)
    assert child.result(DEADLINE) == BODIES[:4]


@pytest.mark.parametrize("threads", [0, 1])
def test_batches_work_where_no_more_threads_can_be_started(
    scripted, urls, credential_server, fetcher, small_parts, no_pauses, threads
):
    def start_new_thread(*arguments):
        if next(started) >= threads:
            raise RuntimeError("can't start new thread")
        return start(*arguments)

    def run():
        _thread.start_new_thread = start_new_thread
        got = list(fetcher.get_many([*urls[:20], large, (large, -5, None)], 4))
        return got, fetcher.get_ranges(other, [(0, 5), (900_000, 900_005)])

    start, started, data = _thread.start_new_thread, itertools.count(), noise(950_000)
    large, other = scripted.put("large", data), scripted.put("other", data)
    scripted.then(faults.error(500, "InternalError"), faults.reset())
    assert in_child(run) == ([*BODIES[:20], data, data[-5:]], [data[:5], data[900_000:900_005]])


def test_a_batch_gets_by_on_a_few_descriptors(urls, on_the_loop):
    def run():
        (fetcher := safeclient.S3Fetcher(timeout=600)).get(urls[0])
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        spare = [os.dup(0) for _ in range(4)]  # the lowest numbers that are free
        resource.setrlimit(resource.RLIMIT_NOFILE, (spare[-1] + 1, most))
        for each in spare:
            os.close(each)
        return list(fetcher.get_many(urls[:32]))

    assert in_child(run) == BODIES[:32]


def test_batches_leave_no_descriptor_open(scripted, urls, fetcher, on_the_loop, no_pauses):
    def run():
        pool._LONGEST_IDLE = loop._IDLE_SECONDS = 0.1
        fetcher.get(urls[99])
        before = open_descriptors()
        got = list(fetcher.get_many([*urls[:20], "s3://bucket/absent"], return_exceptions=True))
        assert got[:20] == BODIES[:20]
        assert next(fetcher.get_many([urls[20], *silent])) == b"20"
        eventually(lambda: open_descriptors() <= before)

    silent = [scripted.put(f"silent/{number}", b"value") for number in range(8)]
    scripted.then(None, *[faults.reset(), faults.cut(0), faults.error(503, "SlowDown"), None] * 2)
    scripted.always(lambda *both: "silent" in both[0].key and faults.silence()(*both))
    in_child(run)


def test_a_worker_that_reads_small_objects_has_at_most_six_threads(
    scripted, urls, credential_server, tmp_path, monkeypatch
):
    """With credentials and a host name to look up, and a cache to open."""
    monkeypatch.setattr("safeclient._cache.disk._SLOW", DEADLINE)  # a slow disk gets three more

    def run():
        endpoint = scripted.endpoint.replace("127.0.0.1", "localhost")
        for cache in None, safeclient.Cache(tmp_path / "cache", "10mb"):
            fetcher = safeclient.S3Fetcher(endpoint, cache=cache, addressing_style="path")
            assert list(fetcher.get_many(urls, 32)) == BODIES
        return threading.active_count()  # an idle one stays for 20 s

    assert in_child(run) <= 6


def test_ranges_of_many_files_need_no_thread_each(scripted, urls, no_stalls):
    filesystem = pytest.importorskip("safeclient.fsspec").FileSystem(
        safeclient.Fetcher(timeout=600)
    )
    together = threading.Barrier(16)
    scripted.then(*[lambda request, reply: together.wait(DEADLINE)] * 16)
    got, threads = in_child(
        lambda: (filesystem.cat_ranges(urls[10:26], 1, 2), threading.active_count())
    )
    assert got == [body[1:] for body in BODIES[10:26]]
    assert threads <= 6
