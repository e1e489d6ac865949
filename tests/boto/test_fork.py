"""A fork at any moment, for the client proxy and for both of the fetcher's paths."""

import functools
import gc
import os
import threading
import weakref

import boto3
import botocore.session
import pytest

import safeclient
from safeclient._concurrency import fork
from testbed import faults
from tests.processes import (
    DEADLINE,
    in_background,
    in_child,
    in_child_forked_from_c,
    in_children,
    in_threads,
)


@pytest.fixture(params=["scripted", "tls_scripted"])
def s3(request):
    server = request.getfixturevalue(request.param)
    for number in range(100):
        server.put(f"{number:03}", f"{number:03}".encode() * 100)
    return server


@pytest.fixture(params=["client", "direct", "botocore"])
def read(request, s3, monkeypatch):
    # A reply that a test holds back must not be asked for again on another connection.
    monkeypatch.setattr("safeclient._transfer.range_reader._FIRST_STALL_TIMEOUT", DEADLINE)
    if request.param == "client":
        client = safeclient.client("s3")
        return lambda key: client.get_object(Bucket="bucket", Key=key)["Body"].read()
    fetcher = safeclient.S3Fetcher(direct=request.param == "direct", timeout=4 * DEADLINE)
    return lambda key: fetcher.get(f"s3://bucket/{key}")


def read_all(read, count):
    """Equal-sized bodies that spell their keys, since a length check would miss a swap."""
    return all(read(f"{n % 100:03}") == f"{n % 100:03}".encode() * 100 for n in range(count))


@pytest.mark.sampled
def test_children_never_use_the_parents_connection(s3, read):
    assert read_all(read, 1)
    assert all(in_children(4, read_all, read, 15))
    assert read_all(read, 1)
    first, *childrens, last = (request.connection for request in s3.requests)
    assert first == last
    assert first not in childrens


@pytest.mark.sampled
@pytest.mark.parametrize("kernel", ["this one", "one that clears nothing at a fork"])
def test_a_fork_that_runs_no_hooks_is_noticed(s3, read, kernel):
    def around_a_fork():
        if kernel != "this one":
            fork._has_compared, fork._is_cleared = bytearray(1), False
        once = functools.partial(read_all, read, 1)
        return once() and in_child_forked_from_c(once) and once()

    assert in_child(around_a_fork)
    first, childs, last = (request.connection for request in s3.requests)
    assert first == last != childs


@pytest.mark.sampled
def test_a_fork_during_a_request_disturbs_neither_side(s3, read):
    arrived, forked = threading.Event(), threading.Event()
    s3.then(lambda request, reply: (arrived.set(), forked.wait(DEADLINE)))
    under_way = in_background(read, "042")
    assert arrived.wait(DEADLINE)
    assert read_all(read, 1)  # leaves an idle connection beside the busy one
    assert in_child(lambda: (gc.collect(), read_all(read, 3))[1])
    forked.set()
    assert under_way.result(DEADLINE) == b"042" * 100
    busy, idle, *childs = (request.connection for request in s3.requests)
    assert not {busy, idle} & set(childs)


@pytest.mark.sampled
def test_forks_among_busy_threads_that_keep_reconnecting(s3, read):
    s3.always(faults.header("Connection", "close"))
    stop = threading.Event()

    def keep_reading():
        while not stop.is_set():
            assert read_all(read, 2)

    busy = in_background(in_threads, 3, keep_reading)
    try:
        assert all(in_child(read_all, read, 2) for _ in range(4))
    finally:
        stop.set()
    busy.result(DEADLINE)


BUILD_STEPS = [
    (botocore.session.Session, "__init__"),
    (botocore.session.Session, "create_client"),
    (boto3.Session, "__init__"),
]


def pause_once(monkeypatch, owner, name, pause):
    """Returns an event for the start of the step, and a list that is filled at its end."""
    real, reached, log = getattr(owner, name), threading.Event(), []

    def step(*arguments, **keywords):
        if reached.is_set():
            return real(*arguments, **keywords)
        reached.set()
        pause()
        result = real(*arguments, **keywords)
        log.append("built")
        return result

    monkeypatch.setattr(owner, name, step)
    return reached, log


def build_a_client():
    return safeclient.get_session().client("sqs").meta.region_name


@pytest.mark.parametrize(("owner", "name"), BUILD_STEPS)
def test_a_fork_waits_for_a_session_build(monkeypatch, owner, name):
    build_a_client()  # and with it the credentials, whose lookup holds up a fork by itself
    forking, forked = threading.Event(), threading.Event()
    # `before` runs ahead of hooks registered earlier. A fork that does not wait ends the pause.
    os.register_at_fork(before=forking.set, after_in_parent=forked.set)
    reached, log = pause_once(
        monkeypatch, owner, name, lambda: (forking.wait(DEADLINE), forked.wait(0.3))
    )
    under_way = in_background(build_a_client)
    assert reached.wait(DEADLINE)
    assert in_child(lambda: (log, build_a_client())) == (["built"], "us-east-1")
    under_way.result(DEADLINE)


@pytest.mark.parametrize(("owner", "name"), BUILD_STEPS)
def test_sessions_are_built_one_at_a_time(monkeypatch, owner, name):
    build_a_client()
    overtaken = threading.Event()
    reached, log = pause_once(monkeypatch, owner, name, lambda: overtaken.wait(0.5))
    under_way = in_background(build_a_client)
    assert reached.wait(DEADLINE)
    build_a_client()
    assert log == ["built"]
    overtaken.set()
    under_way.result(DEADLINE)


def test_a_child_does_not_drop_another_threads_client():
    """Its finalisers would take locks that the vanished thread may hold."""
    s3, clients = safeclient.client("s3", "eu-north-1"), []
    holding, forked = threading.Event(), threading.Event()

    def hold():
        clients.append(weakref.ref(s3.real_object()))
        holding.set()
        forked.wait(DEADLINE)

    under_way = in_background(hold)
    assert holding.wait(DEADLINE)
    try:
        assert in_child(lambda: (s3.meta, gc.collect(), clients[0]() is not None)[2])
    finally:
        forked.set()
    under_way.result(DEADLINE)


@pytest.mark.long
def test_large_transfers_in_eight_children_of_a_used_client(bucket, tmp_path):
    data = os.urandom(20 * 2**20)
    url = bucket.put("key", data)
    s3, fetcher = safeclient.client("s3"), safeclient.S3Fetcher()

    def transfer():
        path = tmp_path / str(os.getpid())
        s3.download_file(bucket.name, "key", str(path))
        return path.read_bytes() == data == fetcher.get(url)

    assert transfer()
    assert all(in_children(8, transfer))
