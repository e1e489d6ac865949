"""A job reads the store as it was when its `Cache` was made, or later, by every route."""

import copy
import functools
import hashlib
import multiprocessing
import os
import pickle
import shutil
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies as st

import safeclient
from safeclient._cache import stamp
from safeclient._cache.entry import digest_of
from safeclient._cache.stamp import Revision, Stamp
from safeclient._cli.main import main
from testbed import faults
from testbed.credential_sources import write_process_profile
from testbed.scripted import ScriptedS3
from tests.backends.stores import READABLE, make_store
from tests.boto.test_credentials import patient_lookups  # noqa: F401
from tests.cache import support
from tests.data import noise
from tests.processes import in_children

OLD = noise(2**20 + 100_000)
NEW = OLD[::-1]


def by_path(fetcher, url):
    with fetcher.local_path(url) as path:
        return path.read_bytes()


def by_blocks(fetcher, url):
    with fetcher.open(url, cache_blocks=True) as file:
        return file.read()


def after_a_prefetch(fetcher, url):
    fetcher.prefetch([url])
    return fetcher.get(url)


ROUTES = {
    "get": lambda fetcher, url: fetcher.get(url),
    "get_many": lambda fetcher, url: next(fetcher.get_many([url])),
    "a range": lambda fetcher, url: fetcher.get(url, 0, len(OLD)),
    "get_ranges": lambda fetcher, url: b"".join(fetcher.get_ranges(url, [(0, 9), (9, None)])),
    "local_path": by_path,
    "blocks": by_blocks,
    "prefetch": after_a_prefetch,
}


@pytest.fixture
def new_job(tmp_path, no_hedges):
    def new_job(revalidate_after="once", **arguments):
        cache = safeclient.Cache(tmp_path / "cache", "50mb", revalidate_after=revalidate_after)
        return safeclient.Fetcher(cache=cache, **arguments)

    return new_job


def fill(fetcher, url):
    assert fetcher.get(url) == by_blocks(fetcher, url) == OLD


def keys(name):
    return {"aws_access_key_id": name, "aws_secret_access_key": f"dummy-secret-of-{name}"}


def conditions(server):
    """For each request since the last call, whether it was a check."""
    found = ["If-None-Match" in each.headers for each in server.requests]
    server.forget()
    return found


@pytest.mark.parametrize("name", READABLE)
def test_a_second_job_gets_what_has_changed_and_downloads_nothing_else(request, name, tmp_path):
    store = make_store(request, name)

    def new_job():
        return store.new_fetcher(cache=safeclient.Cache(tmp_path / "cache", "200mb"))

    urls = {route: store.put(f"{number}.bin", OLD) for number, route in enumerate(ROUTES)}
    for url in urls.values():
        fill(new_job(), url)
    job = new_job()
    assert all(ROUTES[route](job, url) == OLD for route, url in urls.items())
    assert job.stats().bytes <= len(ROUTES)  # a check may bring one byte
    for number in range(len(ROUTES)):
        store.put(f"{number}.bin", NEW)
    job = new_job()
    assert [route for route, url in urls.items() if ROUTES[route](job, url) != NEW] == []


@pytest.mark.parametrize("route", ROUTES)
def test_a_job_checks_once_for_all_its_ranks_and_workers(scripted, new_job, route):
    fill(new_job(), url := scripted.put("key", OLD))
    ranks = [new_job(), new_job()]
    scripted.forget()
    for rank in ranks:
        read = functools.partial(ROUTES[route], rank, url)
        assert in_children(3, lambda read=read: read() == read() == OLD) == [True] * 3
    assert conditions(scripted) == [True]


@pytest.mark.parametrize("route", ROUTES)
def test_an_object_that_was_deleted_is_not_served(scripted, new_job, route):
    fill(new_job(), url := scripted.put("key", OLD))
    scripted.objects.clear()
    with pytest.raises(safeclient.NotFoundError):
        ROUTES[route](new_job(), url)


@pytest.mark.parametrize("route", ROUTES)
def test_a_failed_check_serves_nothing(scripted, new_job, route):
    fill(new_job(), url := scripted.put("key", OLD))
    scripted.always(faults.error(403, "AccessDenied"))
    with pytest.raises(safeclient.AccessDeniedError):
        ROUTES[route](new_job(), url)


@pytest.mark.parametrize("route", ROUTES)
def test_with_the_check_off_no_network_or_keys_are_needed(scripted, new_job, request, route):
    fill(new_job(), url := scripted.put("key", OLD))
    scripted.forget()
    request.getfixturevalue("no_keys")
    assert (ROUTES[route](new_job(revalidate_after=None), url), scripted.requests) == (OLD, [])


@pytest.mark.parametrize("name", [each for each in READABLE if each != "http"])
def test_a_listing_stands_for_the_checks(request, name, tmp_path):
    store = make_store(request, name)
    same, changed = store.put("d/same", OLD), store.put("d/changed", OLD)
    first = store.new_fetcher(cache=safeclient.Cache(tmp_path / "cache", "50mb"))
    fill(first, same), fill(first, changed)
    job = store.new_fetcher(cache=safeclient.Cache(tmp_path / "cache", "50mb"))
    assert job.get(changed) == OLD
    store.put("d/changed", NEW)
    assert len(list(job.list(f"{store.root}d/"))) == 2
    before = job.stats().requests
    assert all(read(job, same) == OLD for read in ROUTES.values())
    assert job.stats().requests == before
    assert job.get(changed) == by_blocks(job, changed) == NEW


def test_a_file_that_is_rewritten_with_its_old_size_and_time_is_new(new_job, tmp_path):
    path = tmp_path / "file"
    for data in b"old", b"new":
        before = path.stat().st_ctime_ns if path.exists() else 0
        while (
            not path.exists() or path.stat().st_ctime_ns == before
        ):  # the kernel's clock is coarse
            path.write_bytes(data)
        os.utime(path, (0, 0))
        assert new_job().get(str(path)) == data


def test_warm_replaces_what_has_changed_and_asks_nothing_of_the_rest(scripted, new_job, tmp_path):
    urls = [scripted.put(f"d/{number}", b"old") for number in range(5)]
    warm = ["cache", "warm", str(tmp_path / "cache"), "s3://bucket/d/", "--limit", "50mb"]
    assert main(warm) == 0
    scripted.put("d/3", b"new")
    scripted.forget()
    assert main(warm) == 0
    assert [each.key for each in scripted.requests] == ["", "d/3"]
    offline = new_job(revalidate_after=None)
    assert list(offline.get_many(urls)) == [b"old", b"old", b"old", b"new", b"old"]


class Tenants(ScriptedS3):
    """Each access key has a bucket of its own under every name, as Ceph's tenants do."""

    def reply_to(self, request):
        request.bucket = request.headers["Authorization"].partition("Credential=")[2].split("/")[0]
        return super().reply_to(request)


@pytest.mark.sampled
@pytest.mark.parametrize("revalidate_after", ["once", 3600])
@pytest.mark.parametrize("route", ROUTES)
def test_tenants_never_get_each_others_bytes(new_job, route, revalidate_after):
    with Tenants() as server:
        server.put("key", OLD, bucket="a"), server.put("key", NEW, bucket="b")
        a, b, c = (
            new_job(revalidate_after, endpoint_url=server.endpoint, **keys(n)) for n in "abc"
        )
        fill(a, url := "s3://bucket/key")
        assert [ROUTES[route](each, url) for each in (b, a, b, a)] == [NEW, OLD, NEW, OLD]
        with pytest.raises(safeclient.NotFoundError):
            ROUTES[route](c, url)


def test_tenants_that_read_at_the_same_time_keep_apart(new_job):
    with Tenants() as server:
        jobs = [new_job(endpoint_url=server.endpoint, **keys(name)) for name in "ab"]
        server.put("key", b"0", bucket="a"), server.put("key", b"1", bucket="b")

        def work(number):
            for read in [ROUTES["get"], by_path] * 50:
                assert read(jobs[number % 2], "s3://bucket/key") == b"%d" % (number % 2)

        support.in_parallel(4, work)


def test_two_jobs_with_other_keys_share_a_copy_and_check_it_once_each(scripted, new_job):
    url, first = scripted.put("key", b"same"), new_job(**keys("a"))
    assert first.get(url) == b"same"
    second = new_job(**keys("b"))
    assert {each.get(url) for each in [second, first] * 5} == {b"same"}
    assert conditions(scripted) == [False, True, True]


def test_ranks_with_their_own_keys_of_one_role_check_once(
    scripted, new_job, credential_server, monkeypatch
):
    url, ranks = scripted.put("key", b"same"), []
    for rank in range(4):
        monkeypatch.setenv("AWS_RANK_OF_TEST", str(rank))  # so that each looks up its own keys
        ranks.append(new_job())
    assert {rank.get(url) for rank in ranks} == {b"same"}
    assert (credential_server.lookups, conditions(scripted)) == (4, [False])


def test_a_helper_programs_new_keys_need_no_new_check(
    scripted, new_job, no_keys, tmp_path, monkeypatch
):
    config, runs = write_process_profile(tmp_path, "first", "dummy-secret", 3600)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    url, rank, worker = scripted.put("key", b"same"), new_job(), new_job()
    assert rank.get(url) == b"same"
    write_process_profile(tmp_path, "second", "dummy-secret", 3600)
    scripted.then(faults.error(400, "ExpiredToken"))
    assert rank.get(scripted.put("other", b"")) == b""
    assert "second" in scripted.requests[-1].headers["Authorization"]
    scripted.forget()
    assert (worker.get(url), scripted.requests, runs.read_text()) == (b"same", [], "run\n" * 2)


def read_in_worker(fetcher, url):
    assert fetcher.get(url) == b"old"


def test_a_pickle_for_a_worker_is_of_the_job_and_a_stored_one_is_not(scripted, new_job):
    url, job = scripted.put("key", b"old"), new_job()
    assert job.get(url) == b"old"
    scripted.put("key", b"new")
    spawn = multiprocessing.get_context("spawn")
    with support.child(read_in_worker, job, url, context=spawn) as worker:
        support.finish(worker)
    assert copy.deepcopy(job).get(url) == b"old"
    assert pickle.loads(pickle.dumps(job)).get(url) == b"new"


def test_a_pickle_keeps_the_check_off_only_if_that_was_asked_for(scripted, new_job):
    url, job = scripted.put("key", b"old"), new_job(revalidate_after=None)
    assert job.get(url) == b"old"
    scripted.put("key", b"new")
    assert pickle.loads(pickle.dumps(job)).get(url) == b"old"
    older = safeclient.Cache.__new__(safeclient.Cache)
    older.__setstate__({k: v for k, v in job.cache.__getstate__().items() if k != "began"})
    assert safeclient.S3Fetcher(cache=older).get(url) == b"new"


def without_etag(request, reply):
    reply.headers["ETag"] = None


def with_a_long_etag(request, reply):
    stored = reply.headers["ETag"].encode()
    reply.headers["ETag"] = f'"{hashlib.sha512(stored).hexdigest()}"'


@pytest.mark.parametrize("fault", [without_etag, with_a_long_etag])
@pytest.mark.parametrize("route", ROUTES)
def test_a_web_server_needs_no_etag_that_the_ledger_has_room_for(scripted, new_job, fault, route):
    scripted.always(fault)
    scripted.put("key", b"old bytes.")
    url, read = f"{scripted.endpoint}/bucket/key", ROUTES[route]
    assert new_job().get(url) == read(new_job(), url) == b"old bytes."
    job = new_job()
    assert (read(job, url), job.stats().bytes <= 2) == (b"old bytes.", True)
    scripted.put("key", b"new bytes.")
    scripted.objects["bucket", "key"].modified -= 100  # as when an older file is put back
    assert read(new_job(), url) == b"new bytes."


@pytest.mark.parametrize("route", ROUTES)
def test_a_time_of_the_same_second_as_the_reply_proves_nothing(scripted, new_job, route):
    def of_this_second(request, reply):
        reply.headers |= {"ETag": None, "Date": reply.headers["Last-Modified"]}

    scripted.always(of_this_second)
    url = f"{scripted.endpoint}/bucket/key"
    for data in b"old bytes.", b"new bytes.":
        scripted.put("key", data)
        assert ROUTES[route](new_job(), url) == new_job().get(url) == data


@hypothesis.given(
    st.one_of(
        st.from_regex(r'"[0-9a-f]{32}(-[0-9]{1,5})?"|"[0-9a-f]{40}"', fullmatch=True),
        st.text(st.characters(min_codepoint=33, max_codepoint=255), max_size=60),
    ),
    st.integers(0, 2**32 - 1),
)
def test_a_stamp_fits_its_field_and_keeps_the_version(etag, written):
    before = Stamp(Revision.of(etag, written), (b"abcd", b"efgh"), True)
    packed = before.pack()
    assert len(packed) <= stamp.SIZE
    after = stamp.unpack(packed.ljust(stamp.SIZE, b"\0"))
    assert (after.revision[1:], after[1:]) == (before.revision[1:], before[1:])
    assert after.revision.etag in {etag, ""}


def test_a_folder_with_stamps_opens_warm(tmp_path):
    frozen = Path(__file__).parent / "ledger/version-1-stamps"
    cache = safeclient.Cache(shutil.copytree(frozen, tmp_path / "cache"), "1mb")
    for name, etag in {"text": '"0x8DB"', "hex": f'"{"ab" * 16}-12"', "long": "x" * 50}.items():
        entry = cache._store.ledger.open(5).lockless_lookup(digest_of(name))[0]
        kept = Revision("" if name == "long" else etag, stamp.fingerprint_of(etag), 1_700_000_000.5)
        assert stamp.unpack(entry.stamp) == Stamp(kept, (b"none", stamp.NOBODY))
    support.audit(cache)
