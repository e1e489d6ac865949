"""Signals during a request or a build that goes through botocore."""

import signal
import threading

import botocore.session
import pytest

import safeclient
from safeclient._concurrency import setup_lock, thread_pool
from safeclient._concurrency.wait import Cancelled
from tests.boto.test_credentials import patient_lookups  # noqa: F401
from tests.cache.support import Signal, child
from tests.interrupts import press_ctrl_c, ring_alarm, sweeps
from tests.processes import DEADLINE, eventually, in_child, in_threads


def make_reader(kind):
    if kind == "fetcher":
        fetcher = safeclient.S3Fetcher(direct=False)
        return lambda key="key": fetcher.get(f"s3://bucket/{key}")
    s3 = safeclient.client("s3")
    return lambda key="key": s3.get_object(Bucket="bucket", Key=key)["Body"].read()


@pytest.fixture(params=["client", "fetcher"])
def read(request, scripted):
    scripted.put("key", b"value")
    reader = make_reader(request.param)
    assert reader() == b"value"
    return reader


def is_ours(frame):
    return frame.f_globals["__name__"].startswith("safeclient")


def is_ours_or_the_pools(frame):
    """Where locks could be taken."""
    names = "safeclient", "queue", "threading", "urllib3._collections"
    return frame.f_globals["__name__"].startswith(names)


@pytest.mark.parametrize(
    ("handler", "within"), [(press_ctrl_c, is_ours_or_the_pools), (ring_alarm, is_ours)]
)
@sweeps
def test_a_handlers_exception_arrives_and_leaves_no_lock(read, handler, within, sweep):
    def all_threads_still_read():
        assert in_threads(1, read) == [read()] == [b"value"]

    def work_in_child():
        read()
        return sweep(read, all_threads_still_read, handler, within=within)

    assert in_child(work_in_child) > 20  # a child that hangs on a lock can be killed


@sweeps
def test_a_handlers_exception_arrives_from_a_build_and_a_lookup(scripted, credential_server, sweep):
    scripted.put("key", b"value")
    safeclient.client("s3")
    counter = iter(range(10**6))

    def first_use():
        safeclient.client("s3", f"region-{next(counter)}").head_object(Bucket="bucket", Key="key")

    def no_lock_is_held():
        in_threads(1, lambda: safeclient.get_session().get_credentials().access_key)

    def work_in_child():
        setup_lock._SECONDS_FOR_MAIN_THREAD = DEADLINE * 2
        return sweep(first_use, no_lock_is_held, ring_alarm, 23, is_ours)

    assert in_child(work_in_child) > 200


@pytest.mark.parametrize("uninstalls_itself", [False, True])
def test_an_alarm_during_a_silence_is_not_taken_for_a_timeout(scripted, read, uninstalls_itself):
    main, raised = threading.main_thread().ident, threading.Event()

    def ring(*arguments):
        if uninstalls_itself:
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raised.set()
        ring_alarm(*arguments)

    scripted.forget()
    scripted.then(lambda *_: (signal.pthread_kill(main, signal.SIGUSR1), raised.wait(DEADLINE)))
    previous = signal.signal(signal.SIGUSR1, ring)
    try:
        with pytest.raises(TimeoutError, match="the handler's own"):
            read()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert len(scripted.requests) == 1


@sweeps
def test_a_handler_may_read_and_upload(scripted, read, sweep):
    fetcher, other = safeclient.S3Fetcher(direct=False), scripted.put("other", b"other")

    def handler(signal_number, frame):
        assert [read("other"), *fetcher.get_many([other] * 2)] == [b"other"] * 3
        fetcher.put("s3://bucket/saved", b"state")

    def work():
        assert read() == b"value"

    def work_in_child():
        return sweep(work, handler=handler, stride=5, within=is_ours_or_the_pools)

    assert in_child(work_in_child) > 20


def test_a_handler_may_read_while_a_client_is_being_built(scripted, credential_server, monkeypatch):
    """The threads of its batch and of the credential lookup each have a session to build."""
    monkeypatch.setattr(setup_lock, "_SECONDS_FOR_MAIN_THREAD", 0.1)
    url, fetcher = scripted.put("key", b"value"), safeclient.S3Fetcher(timeout=DEADLINE / 2)
    create_client, got, once = botocore.session.Session.create_client, [], [None]

    def interrupted(*arguments, **keywords):
        if once and once.pop() is None:
            got.extend(fetcher.get_many([url] * 2))
        return create_client(*arguments, **keywords)

    monkeypatch.setattr(botocore.session.Session, "create_client", interrupted)
    assert in_child(lambda: [fetcher.get(url), *got]) == [b"value"] * 3


def test_cancelling_one_caller_leaves_the_lookup_to_the_others(scripted, credential_server):
    url, fetcher = scripted.put("key", b"value"), safeclient.S3Fetcher()
    shared = fetcher._endpoint.shared_credentials

    def hold_the_slot():
        shared._slot.lock()
        holding.send(None)
        Signal().then_hang()

    holding = Signal()
    with child(hold_the_slot):
        holding.wait()
        first = thread_pool.Task(lambda: fetcher.get(url)).start()
        eventually(lambda: shared._lookups.get().last)
        first.scope.cancelled = True
        assert first.wait(DEADLINE)
        assert isinstance(first.error, Cancelled)
        assert not shared._lookups.get().last.wait(0.1)
    eventually(lambda: credential_server.lookups == 1)
