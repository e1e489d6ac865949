"""The misses of a batch share one transaction, and each keeps the guarantees of its own."""

import errno
import fcntl
import functools
import itertools
import math
import signal

import pytest

from safeclient import Cache, NotFoundError
from safeclient._cache import disk, syscalls
from safeclient._cache.access.claim import Claim
from safeclient._cache.ledger import shared_transactions
from safeclient._cache.ledger.file import Ledger
from safeclient._concurrency import loop
from safeclient._concurrency.thread_pool import CoroutineTask
from safeclient._concurrency.wait import (
    SLICE,
    Cancelled,
    CancelScope,
    check_cancelled,
    current,
    suspend,
)
from tests.cache import support
from tests.cache.ledger.test_kills import LIMIT, check_recovery, full_caches, interrupt
from tests.cache.ledger.test_recovery import DAMAGE
from tests.cache.support import DEADLINE, KIB, Signal, Source, audit, content, fill, wait_until

NAMES = [f"new-{number}" for number in range(4)]
BODIES = [content(name, 10 * KIB) for name in NAMES]
NO_SPACE = OSError(errno.ENOSPC, "No space")


@pytest.fixture(autouse=True)
def no_timing(monkeypatch):
    """How long a step takes must not decide where it runs, or what shares its transaction."""
    monkeypatch.setattr(disk, "_SLOW", math.inf)
    monkeypatch.setattr(shared_transactions, "_LONGEST_TRANSACTION", math.inf)


@pytest.fixture(params=["quick disk", "slow disk"])
def either_disk(request, no_timing, monkeypatch):
    if request.param == "slow disk":
        monkeypatch.setattr(disk, "_SLOW", -1)  # from the first step that is timed


@pytest.fixture
def transactions(monkeypatch):
    """How many changes each shared one was given."""
    sizes, make = [], shared_transactions.SharedTransactions._make_changes

    def counted(self, requests, txn):
        sizes.append(sum(not request.is_done for request in requests))
        make(self, requests, txn)

    monkeypatch.setattr(shared_transactions.SharedTransactions, "_make_changes", counted)
    return sizes


class Batch:
    """Misses on the loop, whose downloads end in one round, just after `then` has been called."""

    def __init__(self, cache, bodies=BODIES, then=lambda: None, timeout=DEADLINE):
        self._lanes, self._count, self._then = [], len(bodies), then
        self.tasks = [
            CoroutineTask(
                functools.partial(cache._store.get, name, self._origin(body), timeout),
                CancelScope(None),
            )
            for name, body in zip(NAMES, bodies, strict=True)
        ]

    def start(self):
        for task in self.tasks:
            assert loop.start(task.perform)
        return self

    def outcomes(self):
        assert all(task.wait(DEADLINE) for task in self.tasks)
        return [type(task.error) if task.error else task.result() for task in self.tasks]

    def _origin(self, body):
        origin = Source(body)

        async def read(known, progress):
            await self._meet()
            check_cancelled()
            if isinstance(body, Exception):
                raise body
            return body, origin.version

        origin.read = read
        return origin

    async def _meet(self):
        self._lanes.append(current.lane)
        if len(self._lanes) == self._count:
            self._then()
            for lane in self._lanes[:-1]:
                loop.wake(lane)
        while len(self._lanes) < self._count:
            await suspend((), 0, SLICE)


def read_batch(cache, *arguments, **options):
    return Batch(cache, *arguments, **options).start().outcomes()


def kept(cache):
    return [cache._store.has(name) for name in NAMES]


def test_misses_that_end_together_share_a_transaction(cache, transactions):
    assert read_batch(cache) == BODIES
    assert transactions == [4]
    assert [cache._store.peek(name) for name in NAMES] == BODIES
    assert cache.stats().misses == 4
    audit(cache)


def test_a_long_transaction_leaves_the_rest_to_the_next(cache, transactions, monkeypatch):
    monkeypatch.setattr(shared_transactions, "_LONGEST_TRANSACTION", -1)
    assert read_batch(cache) == BODIES
    assert transactions == [4, 3, 2, 1]
    audit(cache)


def test_a_batch_larger_than_the_cache_evicts_its_own(tmp_path):
    cache = Cache(tmp_path, support.room_for(1, 40 * KIB))
    bodies = [content(name, 40 * KIB) for name in NAMES]
    assert read_batch(cache, bodies) == bodies
    assert (cache.stats().evictions, cache.stats().uncached) == (3, 0)
    audit(cache)


def test_one_that_is_too_large_or_missing_spoils_no_other(tmp_path, either_disk):
    cache = Cache(tmp_path, "96kb")
    bodies = [BODIES[0], bytes(100 * KIB), NotFoundError("gone"), BODIES[3]]
    assert read_batch(cache, bodies) == [*bodies[:2], NotFoundError, bodies[3]]
    assert kept(cache) == [True, False, False, True]
    assert support.downloads(cache) == []
    audit(cache)


@pytest.mark.parametrize("unlucky", range(4))
def test_a_write_that_fails_leaves_only_its_own_object_out(cache, monkeypatch, unlucky):
    def pwrite(fd, data, offset, real=syscalls.pwrite):
        if data == BODIES[unlucky]:
            real(fd, data[: 5 * KIB], offset)
            raise NO_SPACE
        real(fd, data, offset)

    monkeypatch.setattr(syscalls, "pwrite", pwrite)
    assert read_batch(cache) == BODIES
    assert kept(cache) == [number != unlucky for number in range(4)]
    assert (cache.stats().misses, cache.stats().uncached) == (4, 1)
    audit(cache)


def test_a_disk_that_stays_full_serves_the_batch_uncached(cache, monkeypatch, either_disk):
    def refuse(*_):
        raise OSError(*NO_SPACE.args)

    fill(cache, 3)
    with monkeypatch.context() as full:
        full.setattr(syscalls, "pwrite", refuse)
        assert read_batch(cache) == BODIES
    assert not any(kept(cache))
    audit(cache)


def test_a_full_disk_at_any_step_of_a_batch_fails_no_read(tmp_path):
    def fail():
        raise OSError(*NO_SPACE.args)

    for step, cache in full_caches(tmp_path):
        with pytest.MonkeyPatch.context() as patch:
            reached = interrupt(patch, step, fail)
            assert read_batch(cache) == BODIES
        assert support.folder_size(cache.directory) <= LIMIT
        check_recovery(cache, warm=16)
        if not reached:
            break
    assert step > 30


@pytest.mark.parametrize("every", [5, pytest.param(1, marks=pytest.mark.long)])
def test_a_kill_at_any_step_of_a_batch_needs_no_clean_up(tmp_path, monkeypatch, either_disk, every):
    def work(step, cache):
        interrupt(monkeypatch, step, support.die)
        assert read_batch(cache) == BODIES

    for step, cache in itertools.islice(full_caches(tmp_path), 0, None, every):
        with support.child(work, step, cache) as process:
            process.join(DEADLINE)
        assert support.folder_size(cache.directory) <= LIMIT
        for name, body in zip(NAMES, BODIES, strict=True):
            assert cache._store.peek(name) in (None, body)
        check_recovery(cache, warm=14)
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
    assert step > 30


@pytest.mark.parametrize("damage", ["removed", "header", "pages of noise"])
def test_damage_is_repaired_in_a_thread_and_each_change_is_made_once(cache, monkeypatch, damage):
    lanes, repair = [], shared_transactions.Transaction.start_repair

    def watched(txn, buckets):
        lanes.append(current.lane)
        repair(txn, buckets)

    fill(cache, 3)
    monkeypatch.setattr(shared_transactions.Transaction, "start_repair", watched)
    assert read_batch(cache, then=lambda: DAMAGE[damage](support.ledger_of(cache))) == BODIES
    assert set(lanes) == {None}
    assert cache.stats().entries == 7
    audit(cache)


def test_a_batch_that_is_cancelled_as_it_downloads_leaves_no_claim(cache, either_disk):
    def cancel():
        for task in batch.tasks:
            task.scope.cancelled = True

    batch = Batch(cache, then=cancel)
    assert batch.start().outcomes() == [Cancelled] * 4
    assert support.downloads(cache) == []
    audit(cache)


@pytest.mark.parametrize("cancelled", [[3], [0, 1, 2, 3]], ids=["the leader", "all"])
def test_changes_that_wait_for_the_lock_are_made_though_cancelled(cache, monkeypatch, cancelled):
    waits, wait = [], Ledger._wait
    monkeypatch.setattr(Ledger, "_wait", lambda *given: waits.append(given[2]) or wait(*given))
    with support.ledger_of(cache).open() as ledger:
        batch = Batch(cache, then=lambda: fcntl.flock(ledger, fcntl.LOCK_EX)).start()
        wait_until(lambda: DEADLINE in waits)  # in a thread, after the tries on the loop
        for number in cancelled:
            batch.tasks[number].scope.cancelled = True
    assert batch.outcomes() == BODIES
    assert all(kept(cache))
    audit(cache)


def test_a_lock_that_is_never_released_leaves_the_batch_uncached(cache):
    with support.ledger_of(cache).open() as ledger:
        hold = functools.partial(fcntl.flock, ledger, fcntl.LOCK_EX)
        assert read_batch(cache, then=hold, timeout=0.05) == BODIES
    assert not any(kept(cache))
    audit(cache)


@pytest.mark.parametrize("owner", ["finishes", "is killed"])
def test_two_processes_that_miss_the_same_keys_store_each_once(cache, monkeypatch, owner):
    claimed, go_on, waiting = Signal(), Signal(), set()

    def own():
        assert read_batch(cache, then=lambda: claimed.send() or go_on.wait()) == BODIES

    async def wait(claim, deadline):
        waiting.add(claim.digest)
        return await real(claim, deadline)

    real = Claim.wait
    monkeypatch.setattr(Claim, "wait", wait)
    sources = list(map(Source, BODIES))
    reads = [
        CoroutineTask(functools.partial(cache._store.get, *each, DEADLINE), CancelScope(None))
        for each in zip(NAMES, sources, strict=True)
    ]
    with support.child(own) as process:
        claimed.wait()
        assert all(loop.start(read.perform) for read in reads)
        wait_until(lambda: len(waiting) == 4)
        if owner == "finishes":
            go_on.send()
            support.finish(process)
    assert [read.wait(DEADLINE) and read.result() for read in reads] == BODIES
    assert [source.downloads for source in sources] == [owner == "is killed"] * 4
    assert (cache.stats().misses, cache.stats().entries) == (4, 4)
    audit(cache)
