import itertools
import math
import threading

import pytest

import safeclient
from safeclient._cache.store import Store
from safeclient._concurrency import thread_pool, wait
from safeclient._fetcher import base
from safeclient._fetcher.reads import Reads
from safeclient._http.pool import pool
from testbed import faults
from tests.data import noise
from tests.gates import Gate
from tests.processes import DEADLINE, eventually, in_background, in_child


def bodies(count):
    return [str(number % 100).encode() for number in range(count)]


def test_get_many_keeps_the_order_and_fetches_at_once(scripted, urls, new_fetcher):
    together = threading.Barrier(16)
    scripted.then(*[lambda request, reply: together.wait(DEADLINE)] * 16)
    assert list(new_fetcher().get_many(urls)) == bodies(100)
    assert not together.broken


def test_get_many_takes_an_endless_iterator_lazily(urls):
    pulled = itertools.count()
    endless = (urls[next(pulled) % 100] for _ in itertools.count())
    results = safeclient.S3Fetcher().get_many(endless, concurrency=4)
    assert list(itertools.islice(results, 150)) == bodies(150)
    assert next(pulled) <= 154


def failing_after(urls):
    yield from urls
    raise KeyError("the caller's own")


@pytest.mark.parametrize(
    ("spoil", "kind"),
    [
        (lambda urls: [*urls, "s3://bucket/absent", *urls], FileNotFoundError),
        (lambda urls: [*urls, "nonsense", *urls], ValueError),
        (failing_after, KeyError),
    ],
)
def test_get_many_raises_a_failure_in_its_turn(urls, spoil, kind):
    results = safeclient.S3Fetcher().get_many(spoil(urls[:3]))
    assert list(itertools.islice(results, 3)) == bodies(3)
    with pytest.raises(kind):
        next(results)


@pytest.mark.usefixtures("no_stalls")
def test_dropping_get_many_stops_its_work(scripted, urls, new_fetcher):
    scripted.always(lambda *both: both[0].key != "0" and faults.stall(0)(*both))
    results = new_fetcher(timeout=600).get_many(urls, concurrency=8)
    next(results)
    eventually(lambda: len(scripted.requests) == 8)
    del results
    eventually(lambda: len(scripted.open_connections) <= 1)
    assert len(scripted.requests) == 8


@pytest.mark.parametrize("cached", [False, True])
def test_get_many_fetches_nothing_beyond_its_budget(scripted, monkeypatch, tmp_path, cached):
    monkeypatch.setattr(base, "GET_MANY_BUDGET", 250_000)
    objects = [noise(size, size) for size in [10, *range(100_000, 100_012), 900_000, 10]]
    urls = [scripted.put(str(number), data) for number, data in enumerate(objects)]
    fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path, "10mb") if cached else None)
    consumed, other = 0, safeclient.S3Fetcher()
    for number, data in enumerate(fetcher.get_many(urls)):
        assert data == objects[number]
        consumed += len(data)
        other.stat(urls[0])  # a step, in which the others can arrive
        next_size = sum(map(len, objects[number + 1 : number + 2]))  # which may pass the budget
        assert fetcher.stats().bytes - consumed <= 250_000 + next_size
    assert fetcher.stats().bytes == consumed == sum(map(len, objects))


SPANS = [(0, 10), (5, None), (None, 7), (-9, None), (-9, -2), (8, 3), (990, 2000), (2000, 2**70)]


@pytest.mark.parametrize("cache", [None, "cold", "warm"])
def test_get_many_takes_ranges_among_urls(scripted, tmp_path, on_the_loop, cache):
    url = scripted.put("key", data := noise(1000))
    fetcher = safeclient.S3Fetcher(cache=cache and safeclient.Cache(tmp_path, "1mb"))
    if cache == "warm":
        fetcher.get(url)
    wanted = [*((url, *span) for span in SPANS), [url, None, None], url]
    assert list(fetcher.get_many(wanted)) == [*(data[slice(*span)] for span in SPANS), data, data]
    assert cache != "warm" or fetcher.stats().bytes == len(data)


@pytest.mark.parametrize("cached", [False, True])
def test_a_bad_range_is_an_error_in_its_place(scripted, urls, tmp_path, cached):
    bad = [
        ((urls[0], 1), "a range is (url, start, end), not 2 values"),
        ((urls[0], (1, 2)), "a range is (url, start, end), not 2 values"),
        ((), "a range is (url, start, end), not 0 values"),
        ((urls[0], "1", 2), "start and end must be integers: ('1', 2)"),
        ((urls[0], 0, 2.0), "start and end must be integers: (0, 2.0)"),
        ((0, 2, urls[0]), "start and end must be integers"),
        ((None, 0, 2), "URL must be a str"),
        (((urls[0], 0, 2), None, None), "URL must be a str"),
    ]
    fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path, "1mb") if cached else None)
    *errors, last = fetcher.get_many([*(each for each, _ in bad), urls[1]], return_exceptions=True)
    for error, (_, words) in zip(errors, bad, strict=True):
        assert isinstance(error, safeclient.InvalidArgumentError)
        assert words in str(error)
    assert (last, {request.key for request in scripted.requests}) == (b"1", {"1"})


def test_one_range_is_not_taken_for_three_urls(urls):
    with pytest.raises(safeclient.InvalidArgumentError, match=r"pass \[\(url, start, end\)]"):
        safeclient.S3Fetcher().get_many((urls[0], 0, None))


@pytest.mark.parametrize("span", [(0, 100_000), (20_000, None), (-100_000, None)], ids=str)
def test_ranges_keep_to_the_budget(scripted, monkeypatch, on_the_loop, no_stalls, span):
    async def fetch(*arguments):
        await wait.until(all_are_added.is_set, DEADLINE)  # before a known size holds them back
        try:
            return await real(*arguments)
        finally:
            ended.append(None)

    def wanted():
        yield from [scripted.put("first", b""), *[(url, *span)] * 8]
        all_are_added.set()

    url, fetcher = scripted.put("key", data := noise(120_000)), safeclient.S3Fetcher(timeout=600)
    together = threading.Barrier(9)  # so that the shortcut finds open connections
    scripted.then(*[lambda request, reply: together.wait(DEADLINE)] * 9)
    list(fetcher.get_many([scripted.put("empty", b"")] * 9))
    real, ended, all_are_added = Reads.fetch, [], threading.Event()
    monkeypatch.setattr(base, "GET_MANY_BUDGET", 250_000)
    monkeypatch.setattr(Reads, "fetch", fetch)
    scripted.always(faults.on_key("first", gate := Gate()))
    results = in_background(lambda: list(fetcher.get_many(wanted())))
    with gate.holding():
        eventually(lambda: len(ended) >= 8)
        assert fetcher.stats().bytes <= 250_000
    assert results.result(DEADLINE) == [b"", *[data[slice(*span)]] * 8]


def test_get_many_goes_on_in_a_forked_child(scripted, urls):
    results = safeclient.S3Fetcher().get_many(urls)
    assert next(results) == b"0"
    assert in_child(lambda: list(results)) == list(results) == bodies(100)[1:]


def test_a_full_thread_pool_stops_nothing(scripted, small_parts):
    data = noise(950_000)
    url = scripted.put("key", data)

    def read_with_one_thread():
        thread_pool.MOST_THREADS = 1
        pool.get()._reaping_until = math.inf  # the reaper of connections may pass the bound
        results = list(safeclient.S3Fetcher().get_many([url] * 4))
        return results == [data] * 4, sum(t.name == "safeclient" for t in threading.enumerate())

    is_right, threads = in_child(read_with_one_thread)
    assert is_right and threads <= 1 + 4 + 1  # the loop, one for each object, and one that lingers


def test_threads_are_made_on_first_use_and_used_again(urls):
    def count_threads():
        fetcher = safeclient.S3Fetcher()
        fetcher.get(urls[0])
        before = threading.active_count()
        for _ in range(5):
            list(fetcher.get_many(urls, concurrency=4))
        return before, threading.active_count()

    before, after = in_child(count_threads)
    assert before == 1
    assert after <= 20  # of 500 jobs: four at once, some that were ending, and the pool's reaper


def test_an_error_as_a_value_costs_one_request(scripted, urls):
    asked = [url if number % 5 else f"{url}-absent" for number, url in enumerate(urls)]
    got = list(safeclient.S3Fetcher().get_many([*asked, 5], return_exceptions=True))
    assert isinstance(got.pop(), safeclient.InvalidArgumentError)
    assert [error.url for error in got[::5]] == asked[::5]
    assert {type(error) for error in got[::5]} == {safeclient.NotFoundError}
    assert got[1::5] == bodies(100)[1::5]
    assert len({request.key for request in scripted.requests}) == 100
    assert len(scripted.requests) <= 109  # with hedges


def test_the_iterables_own_error_is_never_a_value(urls):
    with pytest.raises(KeyError):
        list(safeclient.S3Fetcher().get_many(failing_after(urls), return_exceptions=True))


def test_a_cached_object_that_must_wait_for_room_is_one_hit(scripted, monkeypatch, tmp_path):
    monkeypatch.setattr(base, "GET_MANY_BUDGET", 250_000)
    urls = [scripted.put(str(number), noise(100_000, number)) for number in range(16)]
    fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path, "10mb"))
    assert list(fetcher.get_many(urls)) == list(fetcher.get_many(urls))
    assert fetcher.cache.stats().hits == 16


def test_small_hits_need_no_thread_and_misses_among_them_still_come_at_once(
    scripted, urls, tmp_path, monkeypatch
):
    monkeypatch.setattr("safeclient._look_ahead.window._SLOW_PEEK", DEADLINE)
    fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path, "10mb"))
    for url in urls[:16:2]:
        fetcher.get(url)
    together = threading.Barrier(8)
    scripted.then(*[lambda request, reply: together.wait(DEADLINE)] * 8)
    assert list(fetcher.get_many(urls[:16])) == bodies(16)
    assert not together.broken

    def threads_after_hits():
        assert list(fetcher.get_many(urls[:16])) == bodies(16)
        return threading.active_count()

    assert in_child(threads_after_hits) == 1
    assert fetcher.cache.stats().hits == 8 + 16


def test_a_cold_cache_is_seldom_peeked_at_until_it_hits_again(urls, tmp_path, monkeypatch):
    def counted(store, *arguments, **named):
        peeks.append(arguments)
        return peek_slices(store, *arguments, **named)

    fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path, "10mb", revalidate_after=None))
    peeks, peek_slices = [], Store.peek_slices
    monkeypatch.setattr(Store, "peek_slices", counted)
    monkeypatch.setattr("safeclient._look_ahead.window._SLOW_PEEK", math.inf)
    for expected in 64 + 2, 100 - 11, 100:
        peeks.clear()
        assert list(fetcher.get_many(urls)) == bodies(100)
        assert len(peeks) == expected
    assert (fetcher.cache.stats().misses, fetcher.cache.stats().hits) == (100, 200)
