"""Each operation is cut short before its first system call, then its second, and so on."""

import errno
import itertools
import os
import shutil
import signal

import pytest

from safeclient import Cache, SafeClientError
from safeclient._cache import maintenance, syscalls
from tests.cache import support
from tests.cache.support import KIB, Source, audit, fill, get, pin, prefetch

LIMIT = support.room_for(20, 10 * KIB)  # full, and about to split its only bucket
STEPS = [
    (syscalls, ["pwrite", "ftruncate", "unlink", "rename"]),
    (os, ["pwrite", "mkdir", "rmdir"]),
]


def miss_with_a_split(cache):
    Cache(cache.directory, LIMIT + 12 * KIB)
    get(cache, "new")


def pinned_miss_with_evictions(cache):
    with pin(cache, "large", 30 * KIB):
        pass


def prefetch_and_read(cache):
    prefetch(cache, "new")
    get(cache, "new")


def replacement_of_a_pinned_version(cache):
    store = Cache(cache.directory, LIMIT, revalidate_after=0)._store
    with store.pin("changing", Source(b"old"), 5):
        support.read(store, "changing", Source(b"new"), 5)


def rebuild_of_the_ledger(cache):
    support.ledger_of(cache).unlink()
    get(cache, "new")


def clear(cache):
    miss_with_a_split(cache)
    maintenance.clear(cache._store)


OPERATIONS = [
    miss_with_a_split,
    pinned_miss_with_evictions,
    prefetch_and_read,
    replacement_of_a_pinned_version,
    rebuild_of_the_ledger,
]


def interrupt(patch, step, action):
    """Returns a list that is filled once `action` has been reached."""
    calls, reached = itertools.count(), []

    def wrap(function):
        def wrapped(*arguments):
            if next(calls) == step:
                reached.append(step)
                action()
            return function(*arguments)

        return wrapped

    for module, names in STEPS:
        for name in names:
            patch.setattr(module, name, wrap(getattr(module, name)))
    return reached


def full_caches(tmp_path):
    fill(Cache(tmp_path / "full", LIMIT), 20)
    for step in itertools.count():
        yield step, Cache(shutil.copytree(tmp_path / "full", tmp_path / str(step)), LIMIT)


def check_recovery(cache, warm):
    audit(cache)
    assert cache.stats().entries >= warm
    assert cache._store.peek("changing") in (None, b"old", b"new")
    get(cache, "new")
    maintenance.clear(cache._store)
    with pin(cache, "as large as an empty cache holds", LIMIT - 32 * KIB, timeout=1):
        pass


@pytest.mark.parametrize(
    "operation",
    [
        miss_with_a_split,
        *(pytest.param(each, marks=pytest.mark.long) for each in [*OPERATIONS[1:], clear]),
    ],
)
def test_a_kill_at_any_step_needs_no_clean_up(tmp_path, monkeypatch, operation):
    def work(step, cache):
        interrupt(monkeypatch, step, support.die)
        operation(cache)

    for step, cache in full_caches(tmp_path):
        with support.child(work, step, cache) as process:
            process.join(support.DEADLINE)
        assert support.folder_size(cache.directory) <= LIMIT + 12 * KIB
        check_recovery(cache, warm=0 if operation is clear else 17)
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
    assert step > 10


@pytest.mark.sampled
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
def test_a_full_disk_or_an_interrupt_at_any_step_does_no_harm(tmp_path, operation, error):
    def fail():
        raise error

    for step, cache in full_caches(tmp_path):
        with pytest.MonkeyPatch.context() as patch:
            reached = interrupt(patch, step, fail)
            try:
                operation(cache)
            except KeyboardInterrupt:
                assert isinstance(error, KeyboardInterrupt)
            except SafeClientError:
                # Only a pin needs the disk.
                assert operation in (pinned_miss_with_evictions, replacement_of_a_pinned_version)
        check_recovery(cache, warm=17)
        if not reached:
            break
    assert step > 10
