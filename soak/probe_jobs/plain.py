"""Jobs that need no torch."""

import collections
import contextlib
import mmap
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import shared_memory
from pathlib import Path

from soak.probe_jobs import MIB, block, job, ticks


def pages(mib):
    """Memory that goes straight back to the kernel when dropped."""
    region = mmap.mmap(-1, int(mib * MIB) + 1, mmap.MAP_PRIVATE)
    region.write(block(mib))
    return region


@job("heap", 0.6)
def slow_leak_under_noise(seconds):
    kept, scratch = [], collections.deque(maxlen=3)
    for _ in ticks(seconds):
        scratch.append(pages(random.uniform(0, 12)))
        kept.append(block(0.06))


@job("heap", 5)
def leak_with_a_slow_exit(seconds):
    class SlowToFree(list):  # as millions of leaked objects are
        def __del__(self, sleep=time.sleep):
            sleep(seconds / 4)

    sys.kept = SlowToFree()
    for _ in ticks(0.75 * seconds):
        sys.kept.append(block(0.5))


@job("heap", 1.5)
def leak_under_sawtooth(seconds):
    kept, epoch = [], []
    for tick in ticks(seconds):
        epoch = [*epoch, pages(1.5)] if tick % 55 else []
        kept.append(block(0.15))


@job("heap", 3)
def leak_in_steps(seconds):
    kept = []
    for tick in ticks(seconds, 1):
        if tick % 7 == 5:
            kept.append(block(21))


@job("heap", 4)
def late_leak(seconds):
    kept = []
    for tick in ticks(seconds):
        if tick > seconds * 6.5:
            kept.append(block(0.4))


@job("heap", 1)
def leak_after_warm_up(seconds):
    kept = []
    for tick in ticks(seconds):
        kept.append(block(3 if tick < seconds * 3 else 0.1))
        if tick % 70 == 69:
            with pages(50):
                time.sleep(0.6)


@job("heap")
def small_objects(seconds):
    log = []
    for tick in ticks(seconds):
        log += [{"step": tick, "name": f"sample {n}"} for n in range(400)]


@job("file-descriptors", 1)
def open_files(seconds):
    kept = []
    for _ in ticks(seconds, 1):
        kept.append(tempfile.TemporaryFile())  # noqa: SIM115


@job("threads", 1)
def pool_for_each_batch(seconds):
    kept = []
    for _ in ticks(seconds, 1):
        kept.append(ThreadPoolExecutor(1, initializer=lambda: kept.append(block(1))))
        kept[-1].submit(int)


@job("processes", 0.5)
def helpers_left_running(seconds):
    helpers = [subprocess.Popen(["cat"], stdin=subprocess.PIPE) for _ in ticks(seconds, 0.5)]
    for helper in helpers:
        helper.communicate()


@job("processes", 1)
def zombies(seconds):
    for _ in ticks(seconds, 1):
        os.posix_spawnp("true", ["true"], os.environ)


@job("shared-memory", 3, alone=True)
def files_in_shm(seconds):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        for tick in ticks(seconds, 3):
            Path(folder, str(tick)).write_bytes(block(1))


@job("shared-memory", 2, alone=True)
def segments_kept(seconds):
    with contextlib.ExitStack() as stack:
        for _ in ticks(seconds, 4):
            segment = shared_memory.SharedMemory(create=True, size=MIB // 2)
            stack.callback(segment.unlink)
            segment.buf[:] = block(0.5)


@job()
def buffer_fills_late(seconds):
    buffer = collections.deque(maxlen=int(seconds * 7))
    for _ in ticks(seconds):
        buffer.append(pages(0.8))


@job()
def cache_with_random_keys(seconds):
    cache = {}
    for _ in ticks(seconds, 40):
        if (key := random.randrange(int(seconds * 8))) not in cache:
            cache[key] = block(0.5)


@job()
def long_sawtooth(seconds):
    held = []
    for tick in ticks(seconds):
        held = [*held, pages(1)] if tick % int(seconds * 3.4) else []


@job()
def growing_spikes(seconds):
    for tick in ticks(seconds, 0.25):
        with pages(40 + 20 * tick):
            time.sleep(1)


@job()
def two_lazy_allocations(seconds):
    kept = []
    for tick in ticks(seconds):
        if tick in (int(seconds * 4), int(seconds * 8)):
            kept.append(block(90))


@job()
def wandering_queue(seconds):
    queue = [pages(1) for _ in range(20)]
    for _ in ticks(seconds, 40):
        if random.random() < 1 - len(queue) / 40:
            queue.append(pages(1))
        else:
            queue.pop()


@job()
def bounded_thread_pool(seconds):
    done = threading.Event()
    with ThreadPoolExecutor(int(seconds)) as pool:
        for _ in ticks(seconds, 2):
            pool.submit(done.wait)
        done.set()


@job(note="pool of threads")
def thread_pool_that_fills_until_the_end(seconds):
    done = threading.Event()
    with ThreadPoolExecutor(200) as pool:
        for _ in ticks(seconds, 1):
            pool.submit(done.wait)
        done.set()


def connections(seconds, reuse):
    """Opens one more each second. A pool goes on using them all, and a leak only the newest."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        pairs = []
        for tick in ticks(seconds):
            if tick % 10 == 0:
                pairs.append((socket.create_connection(server.getsockname()), server.accept()[0]))
            for ends in pairs if reuse else pairs[-1:]:
                for sender, receiver in (ends, ends[::-1]):
                    sender.send(b"x")
                    receiver.recv(1)


@job(note="pool of connections")
def connection_pool_that_fills_until_the_end(seconds):
    connections(seconds, reuse=True)


@job("file-descriptors", 2)
def connections_abandoned_after_use(seconds):
    connections(seconds, reuse=False)


def read_through(file, seconds):
    for _ in range(200):
        file.write(block(1))
    file.flush()
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        part = int(len(data) / seconds / 10)
        for tick in ticks(seconds):
            data[tick * part : (tick + 1) * part].count(0)


@job()
def mapped_file(seconds):
    with tempfile.TemporaryFile(dir="/var/tmp") as file:
        read_through(file, seconds)


@job()
def mapped_file_in_memory(seconds):
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        read_through(file, seconds)


@job()
def short_lived_helpers(seconds):
    for _ in ticks(seconds, 2):
        subprocess.run(["sleep", "0.3"], check=True)
