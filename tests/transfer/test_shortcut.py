"""What the shortcut cannot finish goes on with its connection: nothing is sent or counted twice."""

import threading

import pytest

import safeclient
from safeclient._http.hedging import HedgedRequest
from safeclient._transfer import shortcut
from testbed import faults
from tests.data import noise
from tests.processes import DEADLINE
from tests.transfer.test_faults import LOGIN_PAGE, PASSING, chunked, ignore_range, shift_range

DATA = noise(20_000)


class Warm:
    """A fetcher whose next read finds an open connection, and so takes the shortcut."""

    def __init__(self, server, is_batch):
        self.server, self._is_batch = server, is_batch
        self.url, self.fetcher = server.put("key", DATA), safeclient.S3Fetcher(timeout=600)
        self.handed_over = threading.Event()

    def warm_up(self):
        self.fetcher.get(self.server.put("empty", b""))
        self.server.forget()
        self.handed_over.clear()

    def read(self, start=None, end=None):
        if self._is_batch:
            return next(self.fetcher.get_many([(self.url, start, end)]))
        return self.fetcher.get(self.url, start, end)

    def counts(self):
        """The requests, retries and bytes since the warm-up."""
        stats = self.fetcher.stats()
        assert stats.requests - 1 == len(self.server.requests)
        return stats.requests - 1, stats.retries, stats.bytes


@pytest.fixture(params=["get", "batch", "batch over TLS"])
def warm(request, monkeypatch, on_the_loop, no_stalls, no_pauses):
    def noting(hedged, stall_timeout):
        if hedged._context.backend.name == server.endpoint:  # and is no earlier test's request
            warm.handed_over.set()
        return send(hedged, stall_timeout)

    server = request.getfixturevalue("tls_scripted" if "TLS" in request.param else "scripted")
    warm, send = Warm(server, "batch" in request.param), HedgedRequest.send
    monkeypatch.setattr(HedgedRequest, "send", noting)
    monkeypatch.setattr(shortcut, "SLICE", DEADLINE)  # so that no reply is late on a busy machine
    warm.warm_up()
    return warm


@pytest.mark.parametrize("span", [(None, None), (5, 900), (19_000, 30_000)], ids=str)
def test_a_usual_reply_needs_no_hand_over(warm, span):
    assert warm.read(*span) == (expected := DATA[slice(*span)])
    assert (warm.counts(), warm.handed_over.is_set()) == ((1, 0, len(expected)), False)


@pytest.mark.sampled
@pytest.mark.parametrize("span", [(None, None), (5, 9000)], ids=str)
@pytest.mark.parametrize("late", ["head", "body"])
def test_a_late_reply_is_not_asked_for_again(warm, monkeypatch, late, span):
    class Rest:
        """The server slices a body once it has sent the head."""

        def __init__(self, body):
            self._body = body

        def __getitem__(self, span):
            warm.handed_over.wait(DEADLINE)
            return self._body[span]

    def hold(request, reply):
        if late == "head":
            warm.handed_over.wait(DEADLINE)
        reply.body = Rest(reply.body)

    monkeypatch.setattr(shortcut, "SLICE", 0.02)
    warm.server.then(hold)
    assert warm.read(*span) == (expected := DATA[slice(*span)])
    assert (warm.counts(), warm.handed_over.is_set()) == ((1, 0, len(expected)), True)


@pytest.mark.sampled
@pytest.mark.parametrize("size", [shortcut.LARGEST_JOINED + 1, 8 * 2**20], ids=["512K", "8M"])
def test_a_large_reply_is_not_asked_for_again(warm, size):
    warm.server.put("key", data := noise(size))
    assert warm.read() == data
    assert (warm.counts(), warm.handed_over.is_set()) == ((1, 0, size), True)


WHOLE, PART = (None, None), (5, 9000)
ODDITIES = {  # the fault, the span, and the requests, retries and bytes that the read takes
    "reset": (faults.reset(), WHOLE, (2, 1, 20_000)),
    "cut": (faults.cut(4000), WHOLE, (2, 1, 20_000)),
    "cut range": (faults.cut(4000), PART, (2, 1, 8995)),
    "cut head": (faults.raw(b"HTTP/1.1 200 OK\r\nETag"), WHOLE, (2, 1, 20_000)),
    "not HTTP": (lambda _, reply: setattr(reply, "raw", b"SSH-2.0\r\n"), WHOLE, (2, 1, 20_000)),
    "login page": (lambda _, reply: setattr(reply, "raw", LOGIN_PAGE), WHOLE, (2, 1, 20_000)),
    "503": (PASSING["503"], WHOLE, (2, 1, 20_000)),
    "flipped": (faults.flip_byte(77), WHOLE, (2, 1, 40_000)),
    "no ETag": (faults.header("ETag", None), WHOLE, (1, 0, 20_000)),
    "chunked range": (chunked, PART, (1, 0, 8995)),
    "shifted range": (shift_range, PART, (2, 1, 8995)),
    "ignored range": (None, PART, (1, 0, 8995)),
    "past the end": (lambda *_: None, (20_000, 20_009), (1, 0, 0)),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", ODDITIES)
def test_an_odd_reply_costs_what_it_would_without_the_shortcut(warm, name):
    fault, span, counts = ODDITIES[name]
    warm.server.then(fault or ignore_range(warm.server))
    assert warm.read(*span) == DATA[slice(*span)]
    assert (warm.counts(), warm.handed_over.is_set()) == (counts, True)
    assert warm.read() == DATA


def test_a_refusal_costs_one_request_and_keeps_the_connection(warm):
    warm.server.then(faults.error(404, "NoSuchKey"))
    with pytest.raises(safeclient.NotFoundError):
        warm.read()
    assert warm.counts() == (1, 0, 0)
    assert warm.read() == DATA
    assert len({request.connection for request in warm.server.requests}) == 1


def test_a_refusal_is_held_against_the_keys_that_were_sent(warm, no_keys, tmp_path):
    """Another request has the keys renewed while this one's refusal is on its way."""

    def write_keys(name):
        text = f"[default]\naws_access_key_id={name}\naws_secret_access_key=secret-{name}\n"
        (tmp_path / "credentials").write_text(text)

    def renew(request, reply):
        write_keys("new")
        warm.server.then(refuse)
        warm.fetcher.get(warm.url)

    write_keys("old")
    warm.fetcher = safeclient.S3Fetcher(timeout=600)
    warm.warm_up()
    refuse = faults.error(403, "InvalidAccessKeyId")
    warm.server.then(faults.together(renew, refuse))
    assert warm.read() == DATA
