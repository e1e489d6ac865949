"""`fetcher.prefetch`: early, once, bounded, and never another object's bytes."""

import gc
import itertools
import random
import threading
import tracemalloc

import pytest

import safeclient
from testbed import faults
from tests.interrupts import interrupt_at_each_step
from tests.memory import start_tracing
from tests.processes import DEADLINE, eventually, in_child, in_threads
from tests.torch.support import gets, numbered

pytestmark = pytest.mark.usefixtures("no_stalls")


@pytest.fixture(params=["memory", "cache"])
def fetcher(request, scripted, tmp_path):
    cache = safeclient.Cache(tmp_path, "100mb") if request.param == "cache" else None
    yield (fetcher := safeclient.S3Fetcher(cache=cache))
    fetcher._prefetches._ahead.get().close()  # or what is under way retries during later tests


def test_it_returns_at_once_and_reads_in_any_order_share_its_requests(scripted, fetcher):
    urls, go = numbered(scripted, 200), threading.Event()
    scripted.always(lambda request, reply: go.wait(DEADLINE))
    fetcher.prefetch(iter(urls))
    fetcher.prefetch(url.replace("s3:", "s3a:") for url in urls[:50])
    go.set()
    eventually(lambda: len(gets(scripted)) == 200)
    order = random.Random(0).sample(range(200), 100)
    assert [int(fetcher.get(urls[n])) for n in order] == order
    rest = sorted(set(range(200)) - set(order))
    assert list(map(int, fetcher.get_many(urls[n] for n in rest))) == rest
    assert gets(scripted).total() == 200


def test_it_keeps_ahead_of_threads_that_read_a_long_list(scripted, fetcher, monkeypatch):
    monkeypatch.setattr("safeclient._look_ahead.read_ahead.MOST_AHEAD", 20)
    urls, numbers = numbered(scripted, 200), itertools.count()
    fetcher.prefetch(urls)
    eventually(lambda: len(gets(scripted)) == 20)

    def read():
        return all(int(fetcher.get(urls[n])) == n for n in itertools.islice(numbers, 25))

    assert all(in_threads(4, read))
    eventually(lambda: len(gets(scripted)) == 120)
    assert gets(scripted).total() == 120


def test_what_is_skipped_gives_way(scripted, fetcher, monkeypatch):
    monkeypatch.setattr("safeclient._look_ahead.read_ahead.MOST_AHEAD", 20)
    monkeypatch.setattr("safeclient._look_ahead.planner._PASSES_BEFORE_GIVING_UP", 5)
    fetcher.prefetch(urls := numbered(scripted, 200))
    assert [int(fetcher.get(url)) for url in urls[100:110]] == list(range(100, 110))
    eventually(lambda: "data/125" in gets(scripted))


def test_a_failure_is_left_to_the_read_and_a_write_is_seen(scripted, fetcher):
    scripted.then(faults.error(403, "AccessDenied"))
    fetcher.prefetch(urls := numbered(scripted, 1))
    eventually(lambda: scripted.requests)
    assert fetcher.get(urls[0]) == b"0"
    fetcher.prefetch([absent := "s3://bucket/absent", changed := scripted.put("changed", b"old")])
    eventually(lambda: fetcher.stats().bytes == 4)
    fetcher.put(changed, b"new")
    assert fetcher.get(changed) == b"new"
    with pytest.raises(safeclient.NotFoundError):
        fetcher.get(absent)


def test_memory_is_bounded_and_freed_with_the_fetcher(scripted, monkeypatch):
    monkeypatch.setattr("safeclient._fetcher.prefetch.MEMORY_BUDGET", 8 * 2**20)
    urls = [scripted.put(str(n), bytes([n]) * 2**20) for n in range(64)]

    def read():
        gc.disable()
        (fetcher := safeclient.S3Fetcher()).exists(urls[0])
        start_tracing()
        fetcher.prefetch(urls)
        eventually(lambda: fetcher.stats().bytes >= 7 * 2**20)
        assert [fetcher.get(url)[0] for url in urls[:40]] == list(range(40))
        eventually(lambda: fetcher.stats().bytes >= 43 * 2**20)
        fetcher = None
        eventually(lambda: tracemalloc.get_traced_memory()[0] < 2**20)
        return tracemalloc.get_traced_memory()[1]

    assert in_child(read) < 20 * 2**20  # a body is held twice as it is joined


def test_files_keep_coming_through_a_small_cache(scripted, tmp_path, monkeypatch):
    # One job at a time, and a reader that lets them end, so that no race decides who gets the room.
    monkeypatch.setattr("safeclient._fetcher.prefetch._AT_ONCE", 1)
    fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path, "1mb"))
    fetcher.prefetch(urls := [scripted.put(str(n), bytes([n]) * 50_000) for n in range(60)])
    window = fetcher._prefetches._ahead.get().window
    for number, url in enumerate(urls):
        eventually(lambda: all(task.done for _, task in window.items()))
        with fetcher.local_path(url) as path:
            assert path.read_bytes()[0] == number
    assert fetcher.cache.stats().prefetches > 20


def test_a_child_reads_for_itself(scripted, fetcher):
    fetcher.prefetch(urls := numbered(scripted, 30))
    assert in_child(lambda: [int(fetcher.get(url)) for url in urls]) == list(range(30))


def test_a_signal_at_any_step_swaps_no_bytes(scripted):
    fetcher, urls = safeclient.S3Fetcher(), numbered(scripted, 3)

    def work():
        fetcher.prefetch(urls)
        assert [fetcher.get(urls[n]) for n in (1, 0, 2)] == [b"1", b"0", b"2"]

    def within(frame):
        return frame.f_code.co_filename.endswith(("planner.py", "read_ahead.py", "window.py"))

    assert interrupt_at_each_step(work, work, within=within) > 50


@pytest.mark.parametrize(
    "urls, words", [("s3://bucket/a", r"\[url\]"), (5, "iterable"), (["a"], "S3 URL")]
)
def test_bad_input_is_refused_at_once(urls, words):
    with pytest.raises(safeclient.InvalidArgumentError, match=words):
        safeclient.S3Fetcher().prefetch(urls)
