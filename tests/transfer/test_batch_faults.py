"""The fault schedules, for requests that share the I/O loop. Each object has its own."""

import functools
import threading

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import safeclient
from testbed import faults
from testbed.messages import Reply
from tests.boto.test_credentials import patient_lookups  # noqa: F401
from tests.data import noise
from tests.processes import DEADLINE
from tests.transfer.test_properties import WRITE_FAULTS, Schedule, bounds, numbers, sizes, steps

pytestmark = pytest.mark.usefixtures("on_the_loop", "no_pauses")
lengths = pytest.mark.parametrize("examples", [8, pytest.param(150, marks=pytest.mark.long)])
WHOLE = None, None
plans, spans = st.lists(steps, max_size=6), st.tuples(bounds, bounds)


@pytest.fixture(params=["scripted", "tls_scripted"], ids=["http", "tls"])
def s3(request):
    return request.getfixturevalue(request.param)


def for_examples(count, *strategies):
    def run(check):
        given(*strategies)(settings(max_examples=count, suppress_health_check=HealthCheck)(check))()

    return run


def spoil_each(server, faults_by_url):
    def spoil(request, reply):
        if fault := next(left.get(f"s3://bucket/{request.key}", iter(())), None):
            fault(request, reply)

    left = {url: iter(each) for url, each in faults_by_url.items()}
    server.forget()
    server.always(spoil)


def schedule_reads(server, reads):
    """A request that an earlier example has dropped may still arrive, so the keys are new."""
    server.objects.clear()
    schedules = [
        Schedule(server, f"key-{next(numbers)}", size, span == WHOLE, plan)
        for size, span, plan in reads
    ]
    spoil_each(server, {each.url: each.faults for each in schedules})
    return schedules


def check_read(schedule, span, got):
    if isinstance(got, Exception):
        assert isinstance(got, safeclient.TransferError) and schedule.may_fail
    else:
        assert got in [version[slice(*span)] for version in schedule.versions]


@lengths
@pytest.mark.parametrize("route", ["direct", "botocore", "cached"])
def test_each_read_of_a_batch_gives_one_version_or_an_error(
    s3, small_parts, tmp_path, route, examples
):
    cache = safeclient.Cache(tmp_path, "2mb") if route == "cached" else None
    fetcher = safeclient.S3Fetcher(direct=route != "botocore", cache=cache)
    read = st.tuples(sizes, st.just(WHOLE) | spans, plans)

    @for_examples(examples, st.lists(read, min_size=3, max_size=6))
    def check(reads):
        schedules = schedule_reads(s3, reads)
        wanted = [(each.url, *span) for each, (_, span, _) in zip(schedules, reads, strict=True)]
        results = fetcher.get_many(wanted, 4, return_exceptions=True)
        for schedule, (_, *span), got in zip(schedules, wanted, results, strict=True):
            check_read(schedule, span, got)


@lengths
def test_each_file_of_a_cat_is_one_version_or_an_error(s3, small_parts, examples):
    filesystem = pytest.importorskip("safeclient.fsspec").FileSystem(safeclient.Fetcher())

    @for_examples(
        examples, st.lists(st.tuples(sizes, st.just(WHOLE), plans), min_size=3, max_size=5)
    )
    def check(reads):
        schedules = schedule_reads(s3, reads)
        found = filesystem.cat([each.url for each in schedules], on_error="return")
        for each in schedules:
            check_read(each, WHOLE, found[each.url.removeprefix("s3://")])


@lengths
def test_ranges_that_take_several_requests_are_of_one_version(s3, monkeypatch, examples):
    monkeypatch.setattr("safeclient._transfer.ranges._LARGEST_GAP", 0)
    fetcher, apart = safeclient.S3Fetcher(), [(0, 10), (40_000, 90_000), (99_000, 101_000)]

    @for_examples(examples, st.lists(spans, max_size=2), st.lists(steps, max_size=8))
    def check(more, plan):
        [schedule], ranges = schedule_reads(s3, [(100_000, None, plan)]), apart + more
        try:
            got = fetcher.get_ranges(schedule.url, ranges)
        except safeclient.TransferError:
            assert schedule.may_fail
        else:
            assert got in [[each[slice(*span)] for span in ranges] for each in schedule.versions]


@lengths
def test_each_write_of_a_pipe_stores_the_whole_object_or_leaves_the_old_one(
    s3, small_upload_parts, examples
):
    filesystem = pytest.importorskip("safeclient.fsspec").FileSystem(safeclient.Fetcher())
    plan = st.lists(st.sampled_from(list(WRITE_FAULTS)), max_size=4)
    write = st.tuples(st.sampled_from([0, 1000, 2999, 3000]), plan)

    @for_examples(examples, st.lists(write, min_size=3, max_size=5))
    def check(writes):
        by_url = {s3.put(f"key-{next(numbers)}", b"old"): each for each in writes}
        spoil_each(s3, {url: list(map(WRITE_FAULTS.get, each[1])) for url, each in by_url.items()})
        values, allowed = {url: noise(each[0], url) for url, each in by_url.items()}, []
        try:
            filesystem.pipe(values)
        except safeclient.SafeClientError:
            allowed = [b"old"]
            assert any(
                "refused" in plan or plan.count("damaged") + plan.count("login-page") >= 3
                for _, plan in writes
            )
        for url, value in values.items():
            assert bytes(s3.objects["bucket", url.rpartition("/")[2]].data) in [value, *allowed]


def put_numbers(server, count):
    bodies = [str(number).encode() for number in range(count)]
    return [server.put(body.decode(), body) for body in bodies], bodies


def test_a_late_reply_in_a_batch_is_hedged(s3, no_stalls, no_hedges):
    (urls, bodies), fetcher = put_numbers(s3, 40), safeclient.S3Fetcher(timeout=600)
    assert list(fetcher.get_many(urls, 2)) == bodies
    no_hedges.undo()  # on a busy machine, the reads above would have used them up
    s3.then(faults.silence())
    assert list(fetcher.get_many(urls[:2], 1)) == bodies[:2]
    assert (fetcher.stats().hedges > 0, fetcher.stats().retries) == (True, 0)


@pytest.mark.parametrize("fault", [faults.silence(), faults.stall(0)], ids=["head", "body"])
def test_each_read_of_a_batch_keeps_to_the_timeout(s3, fault):
    urls, _ = put_numbers(s3, 4)
    s3.always(fault)
    errors = safeclient.S3Fetcher(timeout=0.15).get_many(urls, return_exceptions=True)
    assert [(type(each), each.url) for each in errors] == [
        (safeclient.NoProgressError, url) for url in urls
    ]


def to_another_region(request, reply):
    if "/eu-west-1/" not in request.headers["Authorization"]:
        reply.become_error(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-west-1"})


def to_a_signed_url(server, request, reply):
    if "Signature" in request.query:
        assert "Authorization" not in request.headers
    else:
        place = f"{server.endpoint}/bucket/{request.key}?Signature=dummy"
        vars(reply).update(vars(Reply(307, {"Location": place, "Content-Length": 0})))


def refuse_the_first_keys(request, reply):
    if "=key-1/" in request.headers["Authorization"]:
        reply.become_error(403, "InvalidAccessKeyId")


@pytest.mark.sampled
@pytest.mark.parametrize("change", ["region", "gateway", "keys"])
def test_a_whole_batch_follows_a_change_with_one_more_request_each(
    s3, credential_server, new_fetcher, no_stalls, monkeypatch, change
):
    monkeypatch.setattr("safeclient._auth.shared._SECONDS_BETWEEN_FORCED_LOOKUPS", 0)
    (urls, bodies), fetcher = put_numbers(s3, 8), new_fetcher(timeout=600)
    together = threading.Barrier(8)
    for fault in [
        None,
        {
            "region": to_another_region,
            "gateway": functools.partial(to_a_signed_url, s3),
            "keys": refuse_the_first_keys,
        }[change],
    ]:
        s3.forget()
        s3.always(fault)
        s3.then(*[lambda request, reply: together.wait(DEADLINE)] * 8)
        assert list(fetcher.get_many(urls)) == bodies
    assert (len(s3.requests), credential_server.lookups) == (16, 1 + (change == "keys"))
