"""A signal handler runs at each step of each operation: it raises, reads or uploads."""

import fcntl
import functools
import itertools
import pickle
import threading
import time

import pytest

from safeclient import Cache, NoProgressError, NoSpaceError, S3Fetcher
from safeclient._cache import maintenance
from safeclient._cache.ledger.file import is_in_transaction
from safeclient._concurrency.thread_pool import Task
from safeclient._concurrency.wait import Cancelled
from tests.cache import support
from tests.cache.support import KIB, Source, audit, content, fill, get, pin, prefetch
from tests.interrupts import interrupt_at_each_step, sweeps, sweeps_and_handlers

TIMEOUT = 20
_numbers = itertools.count()


@pytest.fixture
def cache(tmp_path):
    """Full, so that each miss evicts."""
    cache = Cache(tmp_path / "cache", support.room_for(4, 10 * KIB))
    fill(cache, 4)
    return cache


def new_name():
    return f"new-{next(_numbers)}"


def miss(cache):
    get(cache, new_name())


def hit(cache):
    assert not get(cache, "object-0")


def pinned_miss(cache):
    with pin(cache, new_name()):
        pass


def pinned_hit(cache):
    with pin(cache, "object-0"):
        pass


def too_large(cache):
    get(cache, "large", 100 * KIB)


def forget(cache):
    cache._store.forget("object-0")


def assert_nothing_is_held(cache):
    for path in support.ledger_of(cache), *support.downloads(cache), *support.object_files(cache):
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert "unlocked" in repr(cache._store.ledger._mutex)
    assert not is_in_transaction()


@sweeps_and_handlers
@pytest.mark.parametrize(
    "operation", [miss, hit, pinned_miss, pinned_hit, too_large, forget, Cache.stats]
)
def test_a_handlers_exception_reaches_the_caller_and_leaves_no_lock(
    cache, operation, sweep, handler, recwarn
):
    def after():
        assert_nothing_is_held(cache)
        audit(cache)
        get(cache, "object-0")

    assert sweep(lambda: operation(cache), after, handler) > 20
    if operation in {pinned_miss, pinned_hit}:
        assert not [each for each in recwarn if "'Lookup.run' was never" in str(each.message)]


@sweeps_and_handlers
def test_the_first_use_in_a_process_and_of_a_prefetched_object_can_be_interrupted(
    cache, sweep, handler
):
    copies = []

    def prepare():
        assert_nothing_is_held(cache)
        copies[:] = [pickle.loads(pickle.dumps(cache)), new_name()]
        maintenance.clear(cache._store)
        assert prefetch(cache, copies[1])

    prepare()
    assert sweep(lambda: get(*copies), prepare, handler) > 100


@sweeps_and_handlers
@pytest.mark.parametrize("method", ["get", "get_many", "local_path", "put"])
def test_the_fetchers_methods_can_be_interrupted(scripted, cache, method, sweep, handler):
    fetcher, url = S3Fetcher(cache=cache, timeout=TIMEOUT), scripted.put("a", b"bytes")

    def local_path():
        with fetcher.local_path(url):
            pass

    def after():
        if method != "get_many":  # its pool thread may still be at work
            assert_nothing_is_held(cache)
        support.wait_until(lambda: cache.stats() and not support.downloads(cache))
        maintenance.clear(cache._store)

    work = {
        "get": lambda: fetcher.get(url),
        "get_many": lambda: list(fetcher.get_many([url])),
        "local_path": local_path,
        "put": lambda: fetcher.put(url, b"bytes"),
    }[method]
    work()
    after()
    assert sweep(work, after, handler, stride=41 if method == "put" else 13) > 20
    audit(cache)


def handle_at_each_step(sweep, work, after, handler, stride=1):
    """For a handler that must not raise, which a sweep would take as intended."""
    failures = []

    def noting_failure(*arguments):
        try:
            handler(*arguments)
        except Exception as error:
            failures.append(error)

    def check():
        if failures:
            raise failures[0]
        after()

    return sweep(work, check, noting_failure, stride)


def read_by(how, cache, name, source):
    store = cache._store
    if how == "pin":
        with store.pin(name, source, TIMEOUT) as path:
            return path.read_bytes()
    if how == "get":
        return store.peek(name) or support.read(store, name, source, TIMEOUT)
    task = Task(functools.partial(read_by, "get", cache, name, source)).start()
    assert task.wait(2 * TIMEOUT)  # on a pool thread, as in get_many
    return task.result()


@pytest.mark.parametrize(
    ("outer", "inner"), [("get", "get"), ("get", "pool"), ("pin", "pool"), ("pin", "pin")]
)
@sweeps
def test_a_handler_may_read_the_object_that_is_being_read(cache, outer, inner, monkeypatch, sweep):
    # A handler that waited for the call that it interrupts would outlast the test's own limit.
    monkeypatch.setitem(globals(), "TIMEOUT", 3600)
    name, source = [new_name()], Source(content("a", 10 * KIB))

    def handler(signal_number, frame):
        try:
            assert read_by(inner, cache, name[0], source) == source.data
        except NoProgressError:
            assert inner == "pin" and is_in_transaction()

    def work():
        assert read_by(outer, cache, name[0], source) == source.data

    def after():
        audit(cache)
        name[0] = new_name()

    assert handle_at_each_step(sweep, work, after, handler, stride=2) > 200


def test_a_pool_thread_may_count_a_hit_while_a_handler_waits_for_it(cache):
    def handler(signal_number, frame):
        assert read_by("pool", cache, "object-1", None) == content("object-1", 10 * KIB)

    steps = handle_at_each_step(interrupt_at_each_step, lambda: hit(cache), lambda: None, handler)
    assert cache.stats().hits == 2 * steps + 1


@pytest.mark.parametrize("outer", ["get", "pin", "stats"])
@sweeps
def test_an_upload_from_a_handler_leaves_the_cache_true(cache, outer, sweep):
    source, other_user = Source(b""), Cache(cache.directory, cache.limit)

    def handler(signal_number, frame):
        source.data = b"new"
        cache._store.forget("a")
        assert read_by("get", cache, "a", source) == b"new"

    class Snapshot(Source):
        """Answers with what the object was when the request began."""

        async def read(self, *arguments):
            return await Source(source.data).read(*arguments)

        async def write(self, *arguments):
            return await Source(source.data).write(*arguments)

    def work():
        if outer == "stats":
            cache.stats()
        else:
            assert read_by(outer, cache, "a", Snapshot(b"")) in (b"old", b"new")

    def prepare():
        assert read_by("get", other_user, "a", source) == source.data
        audit(cache)
        source.data = b"old"
        cache._store.forget("a")
        if outer == "stats":
            read_by("get", cache, "a", source)

    prepare()
    assert handle_at_each_step(sweep, work, prepare, handler, stride=2) > 50


def test_an_upload_from_a_handler_counts_even_if_the_process_dies_there(scripted, cache):
    fetcher, url = S3Fetcher(cache=cache), scripted.put("checkpoint", b"old")
    fetcher.get(url)

    def upload_and_die(txn):
        fetcher.put(url, b"new")
        support.die()

    with support.child(maintenance.run, cache._store, upload_and_die) as process:
        process.join(support.DEADLINE)
    scripted.put("checkpoint", b"new")  # this server does not serve what it is sent
    assert fetcher.get(url) == b"new"
    audit(cache)


def test_a_job_that_was_made_earlier_cannot_enter_an_interrupted_transaction(cache):
    task = Task(lambda: miss(cache))
    maintenance.run(cache._store, lambda txn: task.join().result())
    assert cache.stats().misses == 4


def test_a_handler_does_not_wait_for_room_that_the_interrupted_download_holds(cache):
    def handler(progress):
        with pytest.raises(NoSpaceError, match="this thread itself"):
            pin(cache, "b", 40 * KIB, TIMEOUT).__enter__()

    with pin(cache, "a", 40 * KIB, midway=handler):
        pass


@pytest.mark.parametrize("name", ["a", "b"], ids=["for a download", "for room"])
def test_a_wait_can_be_cancelled(cache, name):
    task, started = Task(lambda: pin(cache, name, 40 * KIB).__enter__()), threading.Event()

    def cancel_a_waiter(progress):
        threading.Thread(target=lambda: (started.set(), task.run())).start()
        started.wait()
        assert not task.wait(0.2)
        task.scope.cancelled = True
        assert task.wait(TIMEOUT)

    with pin(cache, "a", 40 * KIB, midway=cancel_a_waiter):
        assert isinstance(task.error, Cancelled)
    audit(cache)


@pytest.mark.parametrize("name", ["a", "b"], ids=["for a download", "for room"])
def test_time_spent_suspended_does_not_use_up_a_wait(cache, name):
    waiting, downloads, pauses = support.Signal(), [], support.FORK.RawValue("q")

    def wait_and_be_suspended():
        def pause(seconds):
            pauses.value += 1
            sleep(seconds)

        waiting.wait()
        now, sleep, time.sleep = time.monotonic, time.sleep, pause
        time.monotonic = lambda: now() + 3600 * bool(pauses.value)  # the first takes an hour
        with pin(cache, name, 40 * KIB, midway=downloads.append):
            assert len(downloads) == (name == "b")

    def outlast_its_timeout(progress):
        waiting.send()
        support.wait_until(lambda: pauses.value > 3 or not waiter.is_alive())

    with support.child(wait_and_be_suspended) as waiter:
        with pin(cache, "a", 40 * KIB, midway=outlast_its_timeout):
            pass
        support.finish(waiter)
