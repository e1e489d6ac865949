"""Eight processes use one cache and are killed at random, while another watches its size."""

import collections
import contextlib
import os
import random
import signal
import threading
import time
import traceback

from safeclient import Cache
from tests.cache import support

_WORKERS = 8
_NAMES = 600
_SIZES = (0, 100, 4096, 5000, 5000, 20_000, 20_000, 150_000)
LIMIT = 2 << 20


def run(directory, kills, seed=0):
    """Returns the largest size seen, the number of looks, and the cache's final stats."""
    chance = random.Random(seed)
    cache = Cache(directory, LIMIT)
    peak, looks = support.FORK.RawValue("q"), support.FORK.RawValue("q")
    failures = support.FORK.RawValue("q")

    supervisor = os.getpid()

    def watch():
        while os.getppid() == supervisor:
            peak.value = max(peak.value, support.folder_size(directory))
            looks.value += 1

    def start():
        return _fork(_work, failures, cache, chance.random(), failures, supervisor)

    workers, orphans = [], collections.deque()
    with support.child(watch) as watcher:
        try:
            workers += (start() for _ in range(_WORKERS))
            for _ in range(kills):
                time.sleep(chance.uniform(0, 0.012))
                pid = workers.pop(chance.randrange(_WORKERS))
                orphans.append(pid)
                os.kill(pid, signal.SIGKILL)
                workers.append(start())
                if len(orphans) > 3:  # until then, what it forked lives on
                    _end_group(orphans.popleft())
                assert not failures.value
            assert watcher.is_alive()
        finally:
            for pid in *workers, *orphans:
                _end_group(pid)
    assert not failures.value
    assert peak.value <= LIMIT
    _audit_when_quiet(cache)
    stats = cache.stats()
    whole = LIMIT - 200 * support.KIB  # all but the overhead
    with support.pin(cache, "no capacity was lost", whole, timeout=5):
        pass
    return peak.value, looks.value, stats


def _audit_when_quiet(cache):
    # Orphans are not ours to wait for, and may take a moment to die.
    def is_open():
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                paths = [os.readlink(f"/proc/{pid}/fd/{n}") for n in os.listdir(f"/proc/{pid}/fd")]
                if int(pid) != os.getpid() and any(str(cache.directory) in p for p in paths):
                    return True
        return False

    support.wait_until(lambda: not is_open())
    support.audit(cache)


def _fork(target, failures, *arguments, new_group=True):
    if pid := os.fork():
        if new_group:
            os.setpgid(pid, pid)
        return pid
    try:
        if new_group:
            os.setpgid(0, 0)
        _reporting(failures, target, *arguments)
    finally:
        os._exit(0)


def _reporting(failures, target, *arguments):
    try:
        target(*arguments)
    except BaseException:
        traceback.print_exc()
        failures.value = 1


def _end_group(pid):
    os.killpg(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def _work(cache, seed, failures, supervisor):
    """One thread uses the cache without a break, and the other forks in between its own uses."""
    chance = random.Random(seed)
    busy = failures, _use, cache, random.Random(seed + 1), 10**9
    threading.Thread(target=_reporting, args=busy, daemon=True).start()
    while os.getppid() == supervisor:  # so that an aborted run leaves nobody behind
        _use(cache, chance, chance.randrange(40))
        _fork(_use, failures, cache, random.Random(chance.random()), 10, new_group=False)


def _use(cache, chance, times):
    for _ in range(times):
        number = int(_NAMES * chance.random() ** 2)
        name, size = str(number), _SIZES[number % len(_SIZES)]
        action = chance.random()
        if action < 0.5:
            support.get(cache, name, size)
        elif action < 0.7:
            support.prefetch(cache, name, size)
        elif action < 0.72:
            cache._store.forget(name)
        else:
            with support.pin(cache, name, size) as path:
                time.sleep(0.001)
                assert path.read_bytes() == support.content(name, size)
