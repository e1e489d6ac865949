"""Any run of faults between us and each real server."""

import itertools
import threading

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import safeclient
from testbed import faults
from tests.backends.stores import make_store
from tests.data import noise

LOGIN_PAGE = faults.raw(b"HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\n<login>")
schedules = settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
numbers, one_writer = itertools.count(), threading.Lock()


@pytest.fixture(params=["s3", "gs", "az", "http", "hf"])
def source(request, small_parts, no_pauses):
    return make_store(request, request.param, relayed=True)


@pytest.fixture(params=[pytest.param("s3", marks=pytest.mark.minio), "gs", "az"])
def store(request, no_pauses, monkeypatch):
    if request.param != "s3":  # which takes no part under 5 MiB
        monkeypatch.setattr("safeclient._transfer.upload.ONE_REQUEST_SIZE", 400_000)
        monkeypatch.setattr("safeclient._transfer.upload._USUAL_PART_SIZES", (300_000, 300_000))
        monkeypatch.setattr("safeclient._transfer.stream._STAGES", [(200_000, 3)])
    return make_store(request, request.param, relayed=True)


@schedules
@given(
    size=st.sampled_from([1000, 400_001, 900_000]),
    span=st.sampled_from([(None, None), (None, None), (700, 800_000), (-500, None)]),
    plan=st.lists(
        st.sampled_from(["pass", "replace", "flip", "reset", "503", "500"])
        | st.integers(0, 90_000),
        max_size=6,
    ),
)
def test_a_read_gives_one_version_or_an_error(source, size, span, plan):
    name, versions = f"key-{next(numbers)}", [noise(size)]
    source.relay.forget() if source.kind != "hf" else source.relay._queued.clear()
    url = source.put(name, versions[0])

    def replace(request, reply):
        with one_writer:  # parts come at once, and two writers would mix one file of nginx's
            versions.append(noise(size + len(versions) % 2, len(versions)))
            source.put(name, versions[-1])

    def flip(request, reply):  # only a whole read has a checksum, and nginx gives none
        if span == (None, None) and source.kind != "http" and reply.status < 300:
            faults.flip_byte()(request, reply)

    def on_reads(fault):
        return lambda request, reply: request.method == "GET" and fault(request, reply)

    named = {"pass": lambda *_: None, "replace": replace, "flip": flip, "reset": faults.reset()}
    named |= {"503": faults.error(503, "SlowDown"), "500": faults.error(500, "InternalError")}
    source.relay.then(*(on_reads(named.get(step) or faults.cut(step)) for step in plan))
    try:
        got = source.new_fetcher().get(url, *span)
    except safeclient.TransferError:
        assert sum(step in {"replace", "flip"} for step in plan) >= 5
    else:
        assert got in [version[slice(*span)] for version in versions]


def test_a_batch_overcomes_faults_in_each_store(source, on_the_loop):
    objects = [noise(size, size) for size in [1, 1000, 1001, 70_000, 900_000]]
    urls = [source.put(f"key-{number}", data) for number, data in enumerate(objects)]
    wanted = [*urls, *((url, 500, 60_000) for url in urls), *((url, -300, None) for url in urls)]
    spans = slice(None), slice(500, 60_000), slice(-300, None)
    spoilers = [faults.cut(200), faults.reset(), None, faults.error(503, "SlowDown"), None]
    source.relay.then(*spoilers * 5)
    fetcher = source.new_fetcher()
    assert list(fetcher.get_many(wanted, 4)) == [data[span] for span in spans for data in objects]
    assert fetcher.stats().retries > 0


def test_a_read_resumes_where_it_was_cut(source, no_stalls):
    url, fetcher = source.put("key", data := noise(300_000)), source.new_fetcher()
    source.relay.then(faults.cut(100_000), faults.cut(100_000))
    assert fetcher.get(url) == data
    assert (fetcher.stats().bytes, fetcher.stats().retries) == (len(data), 2)


def test_a_late_reply_is_hedged(source, no_hedges, no_stalls):
    url, fetcher = source.put("key", data := noise(2000)), source.new_fetcher(timeout=600)
    assert [fetcher.get(url) for _ in range(30)] == [data] * 30
    no_hedges.undo()  # on a busy machine, the reads above would have used them up
    source.relay.then(faults.silence())
    assert fetcher.get(url) == data
    assert (fetcher.stats().hedges > 0, fetcher.stats().retries) == (True, 0)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (faults.error(403, "Denied"), safeclient.AccessDeniedError),
        (faults.error(400, "Invalid"), safeclient.TransferError),
        (faults.error(503, "SlowDown"), safeclient.NoProgressError),
        (faults.silence(), safeclient.NoProgressError),
    ],
    ids=["403", "400", "503", "silence"],
)
def test_errors_have_the_same_classes(source, fault, kind):
    url = source.put("key", noise(2000))
    source.relay.always(fault)
    with pytest.raises(kind) as raised:
        source.new_fetcher(timeout=0.4 if kind is safeclient.NoProgressError else 60).get(url)
    assert raised.value.url == url


def test_damage_that_lasts_is_an_integrity_error(store):
    for size in 1000, 900_000:
        url = store.put("key", noise(size))
        store.relay.always(faults.flip_byte())
        for read in store.fetcher.get, lambda url: store.fetcher.open(url).read():
            with pytest.raises(safeclient.IntegrityError):
                read(url)
        store.relay.always()


def test_a_login_page_is_taken_for_nothing(store):
    url, fetcher = store.put("key", b"value"), store.fetcher
    store.relay.always(faults.unheard(LOGIN_PAGE))
    calls = [fetcher.get, fetcher.delete, lambda url: fetcher.put(url, b"x"), fetcher.list]
    for call in calls:
        with pytest.raises(safeclient.TransferError):
            list(call(url) or ())


WRITE_FAULTS = {
    "pass": None,
    "lost reply": faults.reset(),
    "lost request": faults.unheard(faults.reset()),
    "503": faults.error(503, "SlowDown"),
    "500 after all": faults.done_but(faults.error(500, "InternalError")),
    "refused": faults.error(403, "AccessDenied"),
}


@schedules
@given(
    size=st.sampled_from([0, 1000, 2**19, 700_001]),
    streamed=st.booleans(),
    old=st.sampled_from([None, None, b"old", "the same"]),
    overwrite=st.booleans(),
    plan=st.lists(st.sampled_from(list(WRITE_FAULTS)), max_size=8),
)
def test_a_write_stores_the_whole_object_or_leaves_the_old_one(
    store, size, streamed, old, overwrite, plan, no_stalls
):
    data, fetcher, url = noise(size), store.fetcher, f"{store.root}key-{next(numbers)}"
    store.relay.forget()
    if (old := data if old == "the same" else old) is not None:
        fetcher.put(url, old)
    store.relay.then(*map(WRITE_FAULTS.get, plan))
    is_taken = old is not None and not overwrite
    try:
        if streamed:
            with fetcher.open(url, "wb", overwrite=overwrite) as file:
                file.write(data)
        else:
            fetcher.put(url, data, overwrite=overwrite)
    except safeclient.SafeClientError as error:
        assert "refused" in plan or (is_taken and isinstance(error, safeclient.AlreadyExistsError))
        allowed = [old] if is_taken else [old, data]
    else:
        assert not is_taken
        allowed = [data]
    store.relay.forget()
    assert (fetcher.get(url) if fetcher.exists(url) else None) in allowed


@pytest.mark.parametrize("size", [10, 700_001])
def test_a_create_whose_reply_was_lost_knows_that_it_won(store, size):
    seen = set()

    def lose_each_first_reply(request, reply):
        if request.method != "GET" and (key := (request.target, len(request.body))) not in seen:
            seen.add(key)
            faults.reset()(request, reply)

    store.relay.always(lose_each_first_reply)
    store.fetcher.put(store.root + "key", noise(size), overwrite=False)
    assert store.fetcher.get(store.root + "key") == noise(size)
