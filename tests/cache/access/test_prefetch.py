import itertools
import random
import time

from safeclient import Cache
from safeclient._cache import eviction
from safeclient._cache.layout import charge
from safeclient._cache.policy import PrefetchOptions
from tests.cache import support
from tests.cache.support import KIB, Signal, Source, audit, child, fill, get, pin, prefetch


def use_up_budget(cache, prefix="ahead"):
    names = (f"{prefix}-{number}" for number in itertools.count())
    return list(itertools.takewhile(lambda name: prefetch(cache, name), names))


def test_the_first_read_of_a_prefetched_object_is_a_miss_without_a_download(cache):
    assert prefetch(cache, "a") and prefetch(cache, "a") and prefetch(cache, "b")
    assert not get(cache, "a")
    with pin(cache, "b", midway=support.hang):
        pass
    assert not get(cache, "a")
    stats = cache.stats()
    assert (stats.prefetches, stats.misses, stats.hits) == (2, 2, 1)
    audit(cache)


def test_the_budget_is_a_quarter_and_a_refusal_sends_no_request(cache):
    fill(cache, 100)
    names = use_up_budget(cache)
    assert len(names) == 20
    source = Source(bytes(10 * KIB))
    assert not support.read_ahead(cache._store, "one more", source, 5)
    assert source.requests == 0
    get(cache, names[0])
    assert support.read_ahead(cache._store, "one more", source, 5)
    audit(cache)


def test_one_object_may_pass_the_budget_and_one_too_large_is_asked_for_once(cache):
    source = Source(bytes(2 << 20))
    assert not any(support.read_ahead(cache._store, "huge", source, 5) for _ in range(5))
    assert source.requests == 1
    assert [prefetch(cache, name, 400 * KIB) for name in "ab"] == [True, False]
    audit(cache)


def test_a_download_by_someone_else_is_not_waited_for(cache):
    answers = []
    with pin(cache, "a", midway=lambda _: answers.append(prefetch(cache, "a"))):
        assert (answers, cache.stats().prefetches) == ([True], 0)


def test_unread_objects_go_only_when_a_demand_read_has_no_other_room(cache):
    use_up_budget(cache)
    fill(cache, 300)
    with pin(cache, "all the other room", 700 * KIB):
        assert cache.stats().prefetches_evicted == 0
        with pin(cache, "more", 100 * KIB, timeout=1):
            assert 0 < cache.stats().prefetches_evicted < 10
    audit(cache)


def test_a_prefetch_never_evicts_another(cache):
    with pin(cache, "most of the room", 900 * KIB):
        assert len(use_up_budget(cache)) == 7
    assert cache.stats().evictions == 0


def test_a_slow_rank_keeps_its_prefetches_beside_a_fast_one(cache):
    slow = [f"slow-{number}" for number in range(10)]
    assert all(prefetch(cache, name) for name in slow)

    def fast(_):
        for number in range(500):
            assert prefetch(cache, f"fast-{number}")
            assert number < 5 or not get(cache, f"fast-{number - 5}")

    support.in_parallel(1, fast)
    assert not any(get(cache, name) for name in slow)


def test_a_dead_jobs_prefetches_give_the_budget_back(cache):
    done = Signal()
    with child(lambda: done.then_hang(use_up_budget(cache))):
        done.wait()
        cache.stats()
        assert not prefetch(cache, "mine")
    support.wait_until(lambda: prefetch(cache, "mine"))
    assert not get(cache, "ahead-0")


def test_abandoned_prefetches_give_the_budget_back(cache, monkeypatch):
    cache._store.abandon(use_up_budget(cache)[0])
    assert len(use_up_budget(cache, "next")) == 1
    monkeypatch.setattr(eviction, "PREFETCH_LIFETIME", 0)
    support.wait_until(lambda: prefetch(cache, "later"))
    audit(cache)


def test_only_a_lease_that_is_over_loses_its_budget_and_can_get_it_again(cache):
    paused, *active = use_up_budget(cache)
    cache._store.renew(paused, -1)
    other = Cache(cache.directory, cache.limit)  # its prefetches are protected while it lives
    taken = use_up_budget(other, "other")
    assert len(taken) == 1
    assert not prefetch(cache, paused)
    get(cache, active[0])
    source = Source(b"")
    assert support.read_ahead(cache._store, paused, source, 5) and not source.requests
    fill(cache, 300)
    assert not any(get(cache, name) for name in [paused, *active[1:], *taken])
    audit(cache)


def test_the_last_quarter_of_the_budget_is_for_readers_who_are_short(cache):
    def ask(number):
        return support.read_ahead(
            cache._store, str(number), Source(bytes(10 * KIB)), 5, PrefetchOptions(is_starved=False)
        )

    assert sum(map(ask, range(30))) == 15
    assert len(use_up_budget(cache)) == 5


def test_prefetching_keeps_the_hit_rate(tmp_path):
    cache, chance = Cache(tmp_path, 250 * 40 * KIB), random.Random(0)
    for _ in range(2):
        hits, names = cache.stats().hits, list(map(str, chance.sample(range(1000), 1000)))
        for place, name in enumerate(names):
            if not place % 8:
                assert all(prefetch(cache, ahead, 40 * KIB) for ahead in names[place : place + 24])
            get(cache, name, 40 * KIB)
    assert cache.stats().hits - hits >= 0.8 * 250
    assert cache.stats().prefetches_evicted == 0


def test_the_room_for_prefetches_says_how_many_will_be_admitted(cache):
    get(cache, "first")
    room = cache._store.prefetch_room(PrefetchOptions())
    assert len(use_up_budget(cache)) == room // charge(10 * KIB) > 10
    assert cache._store.prefetch_room(PrefetchOptions()) < charge(10 * KIB)


def test_reclaiming_takes_what_is_wanted_and_only_from_leases_that_are_over(cache):
    store, options, size = cache._store, PrefetchOptions(), charge(10 * KIB)
    for name in use_up_budget(cache)[:5]:
        store.renew(name, -1)
    for wanted, fitting in (3, 3), (10, 5):
        store.reclaim_lapsed(wanted * size, options)
        assert store.prefetch_room(options) // size == fitting
    audit(cache)


def test_a_file_stored_in_this_epoch_is_no_hit(cache):
    get(cache, "earlier")
    began = time.time()
    get(cache, "new")
    hits = [cache._store.demote(name, began) for name in ("earlier", "new", "absent")]
    assert hits == [True, False, False]
