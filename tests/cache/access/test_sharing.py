import contextlib
import ctypes
import functools
import multiprocessing
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from safeclient import Cache, NoProgressError
from safeclient._cache import maintenance, syscalls
from safeclient._cache.access import claim, lookup
from safeclient._cache.ledger import file as ledger
from safeclient._local_files.file_locks import try_lock
from tests.cache import chaos, support
from tests.cache.support import KIB, Signal, Source, audit, child, content, fill, get, kill, pin
from tests.processes import in_child


@pytest.fixture
def waiting(monkeypatch):
    """The threads that have waited for another's download."""
    threads, wait = set(), claim.Claim.wait
    monkeypatch.setattr(
        claim.Claim, "wait", lambda *given: threads.add(threading.get_ident()) or wait(*given)
    )
    return threads


def download(cache, midway):
    with pin(cache, "a", midway=midway) as path:
        assert path.read_bytes() == content("a", 10 * KIB)


def read_twenty(cache, number):
    fill(cache, 20)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_share_downloads_and_counts(cache, method):
    get(cache, "opened before the workers start")
    work = functools.partial(read_twenty, cache)
    support.in_parallel(3, work, multiprocessing.get_context(method))
    assert (cache.stats().misses, cache.stats().hits) == (21, 40)
    audit(cache)


def test_a_reader_between_record_and_rename_spares_the_entry(cache, monkeypatch):
    get(cache, "makes the subdirectory")
    looked, late = threading.Event(), []
    rename, descriptor = syscalls.rename, lookup.Descriptor

    def look(*arguments):
        try:
            return descriptor(*arguments)
        finally:
            looked.set()

    def rename_after_a_look(*paths):
        if not late:
            late.append(pool.submit(get, cache, "a"))
            assert looked.wait(60)
        rename(*paths)

    monkeypatch.setattr(lookup, "Descriptor", look)
    monkeypatch.setattr(syscalls, "rename", rename_after_a_look)
    with ThreadPoolExecutor(1) as pool:
        get(cache, "a")
        late[0].result(60)
    assert (cache.stats().misses, cache.stats().hits) == (2, 1)


def test_many_readers_cause_one_download(cache, waiting):
    source = Source(b"bytes", lambda _: support.wait_until(lambda: len(waiting) == 15))
    with ThreadPoolExecutor(16) as pool:
        results = [pool.submit(support.read, cache._store, "a", source, 60) for _ in range(16)]
    assert [result.result() for result in results] == [b"bytes"] * 16
    assert source.requests == 1


def test_readers_of_an_object_that_cannot_be_kept_do_not_queue(cache, waiting):
    together = threading.Barrier(3)

    def midway(progress):
        if source.requests == 1:
            support.wait_until(lambda: len(waiting) == 3)
        else:
            together.wait(support.DEADLINE)

    source = Source(bytes(2 << 20), midway)
    with ThreadPoolExecutor(4) as pool:
        results = [pool.submit(support.read, cache._store, "a", source, 60) for _ in range(4)]
    assert [len(result.result()) for result in results] == [2 << 20] * 4


def fork_a_sleeper(fork=os.fork):
    if not (pid := fork()):
        support.hang()
        os._exit(0)
    return pid


@pytest.mark.parametrize(
    ("start_child", "timeout"),
    [
        (fork_a_sleeper, 1000),
        (lambda: subprocess.Popen(["sleep", "120"], close_fds=False).pid, 1000),
        # A fork from C keeps the lock alive, and only the lack of progress shows the death.
        (lambda: fork_a_sleeper(ctypes.PyDLL(None).fork), 1),
    ],
    ids=["os.fork", "subprocess", "C fork"],
)
def test_a_waiter_takes_over_from_a_dead_owner_whose_child_lives(
    cache, waiting, start_child, timeout
):
    started = Signal()

    def midway(progress):
        started.send(start_child())
        support.hang()

    with ThreadPoolExecutor() as pool, child(download, cache, midway) as owner:
        survivor = started.wait()
        try:
            waiter = pool.submit(get, cache, "a", timeout=timeout)
            support.wait_until(lambda: waiting)
            kill(owner)
            assert waiter.result(support.DEADLINE)
        finally:
            os.kill(survivor, signal.SIGKILL)
    support.wait_until(lambda: cache.stats() and not support.downloads(cache))
    audit(cache)


def test_waiters_go_on_without_a_stopped_owner_which_can_still_finish(cache):
    def stop(progress):
        os.kill(os.getpid(), signal.SIGSTOP)

    with child(download, cache, stop) as owner:
        os.waitpid(owner.pid, os.WUNTRACED)
        began = time.monotonic()
        assert get(cache, "a", timeout=0.3)
        assert time.monotonic() - began >= 0.3
        assert cache.stats().bytes == support.room_for(2, 10 * KIB)  # its bytes still count
        os.kill(owner.pid, signal.SIGCONT)
        support.finish(owner)
    assert not get(cache, "a")
    audit(cache)


@pytest.mark.parametrize(("piece", "waited"), [(64 * KIB, True), (10, False)])
def test_a_waiter_outlasts_its_timeout_only_while_the_owner_makes_progress(cache, piece, waited):
    started, steps = Signal(), support.FORK.RawValue("q")

    def slowly(progress):
        started.send()
        for _ in range(80 if waited else 4000):
            time.sleep(0.025)
            progress(piece)
            steps.value += 1

    def wait():
        time.monotonic = lambda: steps.value * 0.025  # no time passes while the owner is held up
        return get(cache, "a", timeout=1)

    with child(download, cache, slowly):
        started.wait()
        assert in_child(wait) != waited


def test_a_process_stopped_inside_the_ledger_blocks_neither_hits_nor_gets(cache):
    def stop(txn):
        os.kill(os.getpid(), signal.SIGSTOP)

    get(cache, "old")
    with child(support.maintenance.run, cache._store, stop) as holder:
        os.waitpid(holder.pid, os.WUNTRACED)
        assert not get(cache, "old", timeout=1000)
        assert get(cache, "new", timeout=0.2)
        assert get(cache, "new", timeout=1000)  # it is known to be stuck by now
        assert not support.prefetch(cache, "new")
        with pytest.raises(NoProgressError, match="a stopped process holds the lock"):
            pin(cache, "new", timeout=0.2).__enter__()
    assert [get(cache, "new"), get(cache, "new")] == [True, False]
    audit(cache)


def hit_twenty(cache, builds_its_own, number):
    began = time.monotonic()
    if builds_its_own:  # a check would have to be written down
        cache = Cache(cache.directory, cache.limit, revalidate_after=None)
    assert not any(get(cache, f"object-{n}", timeout=1) for n in range(20))
    with pin(cache, "object-0", timeout=1, midway=support.hang):
        assert time.monotonic() - began < 20


@pytest.mark.parametrize(
    ("method", "builds_its_own"), [("fork", False), ("spawn", False), ("fork", True)]
)
def test_a_worker_that_starts_beside_a_stopped_process_gets_hits(
    cache, monkeypatch, method, builds_its_own
):
    monkeypatch.setattr(maintenance, "BRIEF_WAIT", 0.1)
    fill(cache, 20)
    with child(
        maintenance.run, cache._store, lambda _: os.kill(os.getpid(), signal.SIGSTOP)
    ) as holder:
        os.waitpid(holder.pid, os.WUNTRACED)
        work = functools.partial(hit_twenty, cache, builds_its_own)
        support.in_parallel(1, work, multiprocessing.get_context(method))
    assert cache.stats().hits == 21


@pytest.mark.parametrize("through", ["the same Cache", "another Cache"])
def test_a_finaliser_inside_the_ledger_does_not_wait_for_it(cache, monkeypatch, through):
    other = cache if through == "the same Cache" else Cache(cache.directory, cache.limit)
    get(cache, "old")
    pinned = pin(other, "large", 600 * KIB)
    pinned.__enter__()
    Cache(cache.directory, "512kb")  # so that the pin's end wants to evict
    monkeypatch.setattr(ledger.Ledger, "_wait", lambda *_: pytest.fail("waited for itself"))

    def finalise(txn):
        pinned.__exit__(None, None, None)
        assert get(other, "new")

    maintenance.run(cache._store, finalise)
    audit(cache)


def test_a_finaliser_may_read_while_a_hit_is_being_counted(cache, monkeypatch):
    fill(cache, 1)
    pwrite, counters = os.pwrite, cache._store.ledger.file.hit_counters

    def read_then_write(fd, data, offset):
        if offset == counters._at:
            monkeypatch.undo()
            assert not get(cache, "object-0")
        return pwrite(fd, data, offset)

    monkeypatch.setattr(os, "pwrite", read_then_write)
    assert not get(cache, "object-0")
    assert cache.stats().hits == 2


@pytest.mark.parametrize("victim", ["object", "dead download"])
def test_a_large_file_is_freed_without_the_gil_or_the_ledgers_lock(tmp_path, monkeypatch, victim):
    """Its last close is what takes the time. `os.close` lets go of the GIL; ours does not."""
    cache, closes = Cache(tmp_path, "16mb"), []
    if victim == "object":
        get(cache, "video", 8 << 20)
    else:
        with child(
            lambda: pin(cache, "video", 8 << 20, midway=lambda _: support.die()).__enter__()
        ):
            support.wait_until(lambda: support.folder_size(tmp_path) > 8 << 20)

    def watched(close):
        def watch(fd):
            status = os.fstat(fd)
            if status.st_size == 8 << 20 and not status.st_nlink:
                with support.ledger_of(cache).open() as file:
                    closes.append((close is real_close, try_lock(file.fileno())))
            close(fd)

        return watch

    real_close = os.close
    monkeypatch.setattr(os, "close", watched(os.close))
    monkeypatch.setattr(syscalls, "bare_close", watched(syscalls.bare_close))
    Cache(tmp_path, "1mb")
    assert closes[-1] == (True, True)


def test_a_pin_dies_with_its_owner(cache):
    pinned = Signal()

    def hold():
        with pin(cache, "a", 600 * KIB):
            pinned.then_hang()

    with child(hold):
        pinned.wait()
        get(cache, "b", 600 * KIB)
        assert cache._store.peek("b") is None
    get(cache, "b", 600 * KIB)
    assert cache._store.peek("b")
    audit(cache)


def test_a_forked_child_neither_ends_nor_keeps_its_parents_pin(cache):
    left = Signal()
    with contextlib.ExitStack() as workers:
        with contextlib.ExitStack() as pins:
            path = pins.enter_context(pin(cache, "a", 600 * KIB))
            workers.enter_context(child(lambda: (pins.close(), left.then_hang())))
            left.wait()
            get(cache, "b", 600 * KIB)
            assert path.exists()
        get(cache, "b", 600 * KIB)
        assert not path.exists()


def test_sixteen_processes_on_four_keys_with_room_for_two(tmp_path):
    cache = Cache(tmp_path, support.room_for(2, 50 * KIB))

    def work(number):
        for turn in range(12):
            name = str((number + turn) % 4)
            get(cache, name, 50 * KIB)
            with pin(cache, name, 50 * KIB) as path:
                assert path.read_bytes() == content(name, 50 * KIB)

    support.in_parallel(16, work)
    assert cache.stats().hits + cache.stats().misses == 16 * 12 * 2
    audit(cache)


@pytest.mark.long
def test_the_limit_holds_through_random_kills_and_forks(tmp_path):
    # A small process forks quickly, and its workers use the CPU for as long as that takes.
    peak, looks, stats = in_child(chaos.run, tmp_path, 150, method="spawn")
    assert chaos.LIMIT / 2 < peak <= chaos.LIMIT
    assert looks > 10
    assert stats.evictions > 50
