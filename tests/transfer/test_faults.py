"""Exactly the bytes of one version, or one clear error: for each kind of read, on both paths."""

import functools
import gzip
import logging
import os
import threading
import time
import types

import pytest

import safeclient
from safeclient._http.context import Retries
from testbed import faults
from tests.data import noise
from tests.processes import DEADLINE, eventually, in_threads

SMALL, LARGE = noise(200_000), noise(950_000)


class Reading:
    """One kind of read of the object "key"."""

    def __init__(self, kind, server, new_fetcher, folder):
        self.kind, self.server, self.new_fetcher, self.folder = kind, server, new_fetcher, folder
        self.data = LARGE if kind in {"parts", "parts-to-disk"} else SMALL
        self.url = server.put("key", self.data)
        self.is_whole = kind != "range"

    def expected(self, data=None):
        return (data or self.data)[slice(None) if self.is_whole else slice(1000, 150_000)]

    def __call__(self, **settings):
        if self.kind == "cached":
            settings["cache"] = safeclient.Cache(self.folder / "cache", "10mb")
        fetcher = self.fetcher = self.new_fetcher(**settings)
        match self.kind:
            case "whole" | "parts":
                return fetcher.get(self.url)
            case "range":
                return fetcher.get(self.url, 1000, 150_000)
            case "batch" | "in-place":
                return next(fetcher.get_many([self.url]))
            case "cached":
                with fetcher.local_path(self.url) as path:
                    return path.read_bytes()
        try:
            fetcher.download_file(self.url, self.folder / "file")
        except safeclient.SafeClientError:
            assert not os.listdir(self.folder)
            raise
        assert os.listdir(self.folder) == ["file"]
        return (self.folder / "file").read_bytes()


@pytest.fixture(params=["whole", "range", "parts", "parts-to-disk", "batch", "in-place", "cached"])
def read(request, scripted, new_fetcher, small_parts, tmp_path, monkeypatch):
    if request.param == "in-place":
        monkeypatch.setattr("safeclient._transfer.download.LARGEST_JOINED", 0)
        monkeypatch.setattr("safeclient._transfer.shortcut.LARGEST_JOINED", 0)
    if request.param in {"batch", "in-place"}:
        request.getfixturevalue("on_the_loop")
    return Reading(request.param, scripted, new_fetcher, tmp_path)


def ignore_range(server):
    def fault(request, reply):
        if reply.status == 206:
            reply.status, reply.body = 200, server.objects["bucket", request.key].data
            reply.headers |= {"Content-Range": None, "Content-Length": len(reply.body)}

    return fault


def shift_range(request, reply):
    if reply.status == 206:
        size = reply.headers["Content-Range"].split("/")[1]
        first = 6 if reply.headers["Content-Range"].startswith("bytes 7-") else 7
        reply.headers["Content-Range"] = f"bytes {first}-{first + len(reply.body) - 1}/{size}"
        reply.body = bytes(len(reply.body))


def shorten_range(request, reply):
    if reply.status == 206 and len(reply.body) > 30_000:
        first, size = reply.headers["Content-Range"][6:].split("-")[0], len(reply.body)
        total = reply.headers["Content-Range"].split("/")[1]
        reply.body, size = reply.body[:30_000], 30_000
        reply.headers["Content-Range"] = f"bytes {first}-{int(first) + size - 1}/{total}"
        reply.headers["Content-Length"] = size


def chunked(request, reply):
    reply.body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(reply.body), reply.body)
    reply.headers |= {"Content-Length": None, "Transfer-Encoding": "chunked"}


LOGIN_PAGE = b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nContent-Length: 6\r\n\r\nlog in"
PASSING = {
    "cut": faults.cut(4000),
    "cut-before-body": faults.cut(0),
    "stall": faults.stall(4000),
    "drip": faults.drip(2000),
    "silence": faults.silence(),
    "dripping-head": faults.raw(b"HTTP/1.1 200 OK\r\nx: " + b"y" * 5000, rate=100),
    "reset": faults.reset(),
    "500": faults.error(500, "InternalError"),
    "503": faults.error(503, "SlowDown"),
    "429": faults.error(429, ""),
    "request-timeout": faults.error(400, "RequestTimeout"),
    "proxy-502": faults.raw(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 4\r\n\r\n<h1>"),
    "login-page": faults.raw(LOGIN_PAGE),
    "not-http": faults.raw(b"SSH-2.0-OpenSSH\r\n"),
}


@pytest.mark.sampled
@pytest.mark.parametrize("fault", PASSING)
def test_a_passing_fault_is_overcome(read, scripted, fault, monkeypatch):
    scripted.then(PASSING[fault], *[PASSING[fault]] * (read.data is LARGE))
    monkeypatch.setattr("safeclient._transfer.range_reader._FIRST_STALL_TIMEOUT", 0.1)
    assert read() == read.expected()
    assert read.fetcher.stats().retries >= 1


@pytest.mark.sampled
@pytest.mark.parametrize("fault", ["cut-before-body", "drip", "silence", "reset", "503"])
def test_a_lasting_fault_times_out(read, scripted, fault):
    scripted.always(PASSING[fault])
    started = time.monotonic()
    with pytest.raises(TimeoutError, match=f"s3://bucket/key at {scripted.endpoint}: no progress"):
        read(timeout=0.15)
    assert time.monotonic() - started >= 0.15


@pytest.mark.parametrize(
    ("fault", "kind", "words", "requests"),
    [
        (faults.error(404, "NoSuchKey"), FileNotFoundError, "NoSuchKey", 1),
        (faults.error(403, "AccessDenied"), PermissionError, "a missing key gives this too", 1),
        (faults.error(400, "InvalidArgument"), safeclient.TransferError, "400 InvalidArgument", 1),
        (faults.error(400, "Big", Padding="x" * 2**24), safeclient.TransferError, "400 Big", 1),
        (faults.error(400, "X", Message="&#10;\x9b2J"), safeclient.TransferError, r"\\n\\x9b2J", 1),
        (PASSING["login-page"], safeclient.TransferError, "not one that S3 would give", 3),
        (PASSING["not-http"], safeclient.TransferError, "not HTTP", 3),
        (faults.header("x-big", "x" * 140_000), safeclient.TransferError, "pass the limit", 3),
    ],
    ids=["404", "403", "400", "huge-error", "controls", "login-page", "not-http", "huge-head"],
)
def test_a_permanent_fault_fails_at_once(scripted, new_fetcher, fault, kind, words, requests):
    url = scripted.put("key", SMALL)
    scripted.always(fault)
    with pytest.raises(kind, match=f"{url} at {scripted.endpoint}.*{words}"):
        new_fetcher().get(url)
    assert len(scripted.requests) == requests


def test_a_cut_body_resumes_where_it_stopped_pinned_to_the_etag(scripted, new_fetcher):
    url = scripted.put("key", SMALL[:10_000])
    scripted.then(faults.cut(4000))
    assert new_fetcher().get(url) == SMALL[:10_000]
    first, second = (request.headers for request in scripted.requests)
    assert (first["Range"], second["Range"]) == (None, "bytes=4000-9999")
    assert second["If-Match"] == scripted.objects["bucket", "key"].etag


def test_progress_renews_the_timeout(scripted, new_fetcher, no_pauses, monkeypatch):
    def now():
        """For deadlines, each request takes a quarter of a second, and nothing else takes any."""
        return started + len(scripted.requests) / 4

    url, started, clock = scripted.put("key", LARGE), time.monotonic(), types.SimpleNamespace()
    clock.monotonic, clock.sleep = now, time.sleep
    monkeypatch.setattr("safeclient._concurrency.wait.time", clock)
    scripted.always(faults.cut(70_000))
    assert new_fetcher(timeout=2).get(url) == LARGE
    assert now() - started > 3


def test_a_late_first_byte_is_waited_for_while_a_retry_runs(scripted, monkeypatch):
    monkeypatch.setattr("safeclient._transfer.range_reader._FIRST_STALL_TIMEOUT", 1)
    url = scripted.put("key", SMALL)
    retried = threading.Event()
    scripted.then(
        lambda request, reply: retried.wait(DEADLINE),
        *[faults.together(lambda request, reply: retried.set(), faults.silence())] * 9,
    )
    started = time.monotonic()
    assert safeclient.S3Fetcher().get(url) == SMALL
    retries = len(scripted.requests) - 1
    assert 1 <= 2**retries - 1 <= time.monotonic() - started  # after 1 s, 3 s, 7 s and so on


@pytest.mark.sampled
@pytest.mark.parametrize("server_checks", [True, False], ids=["412", "if-match-ignored"])
def test_an_object_replaced_midway_is_read_again(read, scripted, server_checks):
    newer = noise(len(read.data), seed=1)

    def replace(request, reply):
        scripted.put("key", newer)

    def ignore_if_match(request, reply):
        del request.headers["If-Match"]
        vars(reply).update(vars(scripted._read(request)))

    scripted.then(faults.together(faults.cut(4000), replace))
    if not server_checks:
        scripted.always(lambda *both: both[1].status == 412 and ignore_if_match(*both))
    assert read() == read.expected(newer)


@pytest.mark.sampled
def test_an_object_that_keeps_changing_raises(read, scripted):
    versions = iter(range(1, 1000))
    scripted.always(
        faults.cut(4000), lambda *_: scripted.put("key", noise(len(read.data), next(versions)))
    )
    with pytest.raises(safeclient.ObjectChangedError):
        read()


@pytest.mark.sampled
@pytest.mark.parametrize("oddity", ["ignores", "shortens", "chunks"])
def test_an_odd_but_honest_reply_to_a_range_is_used(read, scripted, oddity):
    fault = {"ignores": ignore_range(scripted), "shortens": shorten_range, "chunks": chunked}
    scripted.always(fault[oddity])
    scripted.then(faults.cut(4000))
    assert read() == read.expected()


@pytest.mark.sampled
def test_a_reply_with_the_wrong_range_is_never_used(read, scripted):
    scripted.put("key", read.data, checksum=None)
    scripted.always(shift_range)
    scripted.then(faults.cut(4000))
    with pytest.raises(safeclient.TransferError, match="asked from byte"):
        read()


@pytest.mark.sampled
def test_without_an_etag_a_cut_read_starts_again(read, scripted):
    scripted.always(faults.header("ETag", None))
    scripted.then(faults.cut(4000))
    assert read() == read.expected()
    assert len({request.headers["Range"] for request in scripted.requests}) == 1


@pytest.mark.sampled
@pytest.mark.parametrize("algorithm", ["crc32", "crc32c", "crc64nvme", "sha1", "sha256"])
def test_a_flipped_byte_is_caught_also_in_a_resumed_read_or_a_part(read, scripted, algorithm):
    scripted.put("key", read.data, checksum=algorithm)
    scripted.then(*[faults.cut(4000), faults.flip_byte(5)] * read.is_whole)
    assert read() == read.expected()
    plain_gets = [request for request in scripted.requests if not request.headers["Range"]]
    assert len(plain_gets) == 2 * read.is_whole


@pytest.mark.parametrize("kind", ["whole", "parts-to-disk", "cached"])
def test_bytes_that_keep_failing_their_checksum_raise(
    scripted, new_fetcher, small_parts, tmp_path, kind
):
    read = Reading(kind, scripted, new_fetcher, tmp_path)
    scripted.always(faults.flip_byte())
    with pytest.raises(safeclient.IntegrityError, match="CRC32"):
        read()
    scripted.forget()
    assert read() == read.data


def test_a_checksum_of_part_checksums_is_not_held_against_the_bytes(scripted, new_fetcher):
    url = scripted.put("key", SMALL)
    scripted.always(faults.header("x-amz-checksum-crc32", "AAAAAA==-3"))
    assert new_fetcher().get(url) == SMALL


def test_stored_bytes_are_never_decoded(scripted, new_fetcher):
    stored = gzip.compress(SMALL)
    scripted.always(faults.header("Content-Encoding", "gzip"))
    assert new_fetcher().get(scripted.put("key", stored)) == stored


def test_bytes_after_a_reply_never_become_the_next_ones(scripted):
    def reply_with(body):
        return b'HTTP/1.1 200 OK\r\nETag: "e"\r\nContent-Length: 3\r\n\r\n' + body

    url, fetcher = scripted.put("key", b"two"), safeclient.S3Fetcher()
    scripted.then(lambda _, reply: setattr(reply, "raw", reply_with(b"one") + reply_with(b"bad")))
    assert [fetcher.get(url), fetcher.get(url)] == [b"one", b"two"]


def test_the_rest_of_a_stalled_body_never_answers_the_next_request(
    scripted, new_fetcher, monkeypatch
):
    monkeypatch.setattr("safeclient._transfer.range_reader._FIRST_STALL_TIMEOUT", 0.5)
    url = scripted.put("key", SMALL)
    scripted.then(lambda request, reply: setattr(reply, "send_only", 4000))  # and keeps listening
    assert new_fetcher().get(url) == SMALL
    assert scripted.requests[0].connection != scripted.requests[1].connection


@pytest.mark.usefixtures("no_stalls")
def test_stale_connections_cost_no_back_off(scripted, new_fetcher, monkeypatch):
    url, fetcher = scripted.put("key", SMALL), new_fetcher()
    together = threading.Barrier(4)
    scripted.then(*[lambda request, reply: together.wait(DEADLINE)] * 4)
    in_threads(4, lambda: fetcher.get(url))
    scripted.drop_connections()
    eventually(lambda: not scripted.open_connections)
    assert fetcher.get(url) == SMALL
    assert fetcher.stats().retries == 0
    # This one is closed while our request is on its way.
    monkeypatch.setattr(
        "safeclient._http.retry._jitter.uniform", lambda *_: pytest.fail("backed off")
    )
    scripted.then(faults.reset())
    assert fetcher.get(url) == SMALL


@pytest.mark.usefixtures("no_stalls")
def test_throttled_workers_back_off_and_succeed(scripted, new_fetcher, caplog):
    caplog.set_level(logging.INFO, "safeclient")
    url, fetcher = scripted.put("key", SMALL), new_fetcher()
    throttle = faults.error(503, "SlowDown")
    until = functools.cache(lambda: time.monotonic() + 1)  # from the first request
    scripted.always(lambda *both: time.monotonic() < until() and throttle(*both))
    assert in_threads(16, lambda: fetcher.get(url)) == [SMALL] * 16
    stats = fetcher.stats()
    records = [each for each in caplog.records if scripted.endpoint in each.getMessage()]
    assert stats.requests - 16 == stats.throttles == stats.retries == len(records)
    assert 0 < stats.throttles <= 16 * 7
    assert stats.bytes == 16 * len(SMALL)
    assert 0 < stats.latency_p50 <= stats.latency_p90 <= stats.latency_p99
    assert len({record.args[1] for record in records}) == len(records)  # jitter


def test_an_absurd_date_is_ignored(scripted):
    url, date = scripted.put("key", SMALL), "Wed, 21 Oct 2015 07:4294967296:00 GMT"
    scripted.then(faults.error(503, "SlowDown", {"date": date}))
    assert safeclient.S3Fetcher().get(url) == SMALL
    assert len(scripted.requests) == 2


def test_listing_is_lazy_paged_and_retried(scripted):
    urls = [scripted.put(f"k{number:04}", b"", checksum=None) for number in range(1001)]
    listing = safeclient.S3Fetcher().list("s3://bucket/k")
    assert not scripted.requests
    scripted.then(None, faults.error(503, "SlowDown"), faults.cut(10))
    assert (next(listing).url, len(scripted.requests)) == (urls[0], 1)
    assert [info.url for info in listing] == urls[1:]
    scripted.always(PASSING["login-page"])
    with pytest.raises(safeclient.TransferError, match="not one that S3 would give"):
        list(safeclient.S3Fetcher().list("s3://bucket"))


def test_a_listing_that_gets_no_answer_is_asked_for_again(scripted, monkeypatch):
    def sooner(context, stall_timeout):
        assert stall_timeout < context.timeout / 2
        return Retries(context, stall_timeout / 50)

    monkeypatch.setattr("safeclient._backends.s3.operations.Retries", sooner)
    url = scripted.put("key", b"value")
    scripted.then(faults.silence())
    assert [info.url for info in safeclient.S3Fetcher().list("s3://bucket")] == [url]


@pytest.mark.parametrize("code", ["KMS.ThrottlingException", "TooManyRequestsException"])
def test_throttling_that_comes_as_a_400_is_retried(scripted, new_fetcher, code):
    url, fetcher = scripted.put("key", b"value"), new_fetcher()
    scripted.then(faults.error(400, code))
    assert (fetcher.get(url), fetcher.stats().throttles) == (b"value", 1)


def test_an_empty_header_does_not_shift_the_others(scripted, new_fetcher):
    def lead_with_an_empty_header(request, reply):
        reply.headers = {"Content-Encoding": ""} | reply.headers

    scripted.always(lead_with_an_empty_header)
    assert new_fetcher().get(scripted.put("key", b"value"), 1, 3) == b"al"
