"""A signal at any step: its exception arrives, its handler may read, and time stays true."""

import fcntl
import gc
import inspect
import multiprocessing
import os
import signal
import threading
import time

import pytest

import safeclient
from safeclient._concurrency import at_exit
from safeclient._concurrency.thread_pool import Task
from testbed import faults
from tests.data import noise
from tests.interrupts import interrupt_at_each_step, sweeps, sweeps_and_handlers
from tests.processes import DEADLINE, eventually, in_child, in_threads

SMALL, LARGE = noise(1000), noise(450_000)


@pytest.fixture
def works(scripted, small_parts, tmp_path):
    small, large = scripted.put("small", SMALL), scripted.put("large", LARGE)

    def retried(fetcher):
        scripted.then(faults.cut(10))
        assert fetcher.get(small) == SMALL

    def file(fetcher):
        with fetcher.open(large) as opened:
            assert opened.read() == LARGE

    def missing(fetcher):
        try:
            fetcher.get(small + "-absent")
        except safeclient.NotFoundError:
            return

    return {
        "get": lambda fetcher: check(fetcher.get(small), SMALL),
        "parts": lambda fetcher: check(fetcher.get(large), LARGE),
        "get_many": lambda fetcher: check(list(fetcher.get_many([small] * 2)), [SMALL] * 2),
        "download_file": lambda fetcher: fetcher.download_file(small, tmp_path / "file"),
        "retried": retried,
        "open": file,
        "missing": missing,
    }


def check(got, expected):
    assert got == expected


NAMES = ["get", "parts", "get_many", "download_file", "retried", "open", "missing"]


@sweeps_and_handlers
@pytest.mark.parametrize("name", NAMES)
def test_a_handlers_exception_arrives_and_leaves_no_lock(
    scripted, works, tmp_path, name, sweep, handler
):
    fetcher, work = safeclient.S3Fetcher(timeout=DEADLINE * 2), works[name]

    def another_thread_works():
        for path in tmp_path.iterdir():
            with open(path) as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        scripted.forget()
        in_threads(1, lambda: works["get"](fetcher))

    work(fetcher)
    assert sweep(lambda: work(fetcher), another_thread_works, handler) > 50
    work(fetcher)
    assert in_child(lambda: work(fetcher)) is None  # no fork is held up either


@pytest.mark.parametrize("name", NAMES)
def test_ctrl_c_leaves_no_coroutine_to_warn_that_it_never_ran(works, name, recwarn):
    def takes_a_coroutine(frame):
        arguments = [*frame.f_locals.values(), *frame.f_locals.get("arguments", ())]
        return any(map(inspect.iscoroutine, arguments))

    fetcher = safeclient.S3Fetcher()
    works[name](fetcher)
    gc.collect()  # what earlier tests left
    recwarn.clear()
    interrupt_at_each_step(lambda: works[name](fetcher), within=takes_a_coroutine)
    gc.collect()
    assert not [str(each.message) for each in recwarn if "never awaited" in str(each.message)]


@pytest.mark.parametrize("name", ["get", "get_many", "download_file"])
@sweeps
@pytest.mark.usefixtures("no_stalls")
def test_a_handler_may_read_and_upload(scripted, works, tmp_path, name, sweep):
    fetcher, other = safeclient.S3Fetcher(timeout=DEADLINE * 4), scripted.put("other", b"B" * 2000)

    def handler(signal_number, frame):
        assert [fetcher.get(other), *fetcher.get_many([other])] == [b"B" * 2000] * 2
        fetcher.download_file("s3://bucket/small", tmp_path / "file")
        fetcher.put("s3://bucket/saved", b"state")
        handled.append(signal_number)

    handled = []
    works[name](fetcher)
    assert sweep(lambda: works[name](fetcher), handler=handler) > 50
    assert sum(request.body == b"state" for request in scripted.requests) == len(handled) > 3
    assert fetcher.stats().retries == 0  # mixed bytes would fail their checksum, and be read again


@pytest.mark.parametrize("fault", [faults.silence(), faults.stall(5)], ids=["head", "body"])
def test_a_profilers_timer_does_not_stop_the_timeout(scripted, new_fetcher, fault):
    def read():
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        with pytest.raises(safeclient.NoProgressError):
            new_fetcher(timeout=0.5).get(url)

    url = scripted.put("key", SMALL)
    scripted.always(fault)
    in_child(read)


@pytest.mark.parametrize("waits_for", ["the head", "the body", "another try"])
def test_time_spent_suspended_is_no_stall(scripted, new_fetcher, monkeypatch, waits_for):
    def read():
        now = time.monotonic
        time.monotonic = lambda: now() + time_stopped.value
        assert fetcher.get(url) == SMALL

    monkeypatch.setattr("safeclient._transfer.range_reader._FIRST_STALL_TIMEOUT", 0.5)
    url, resumed, fetcher = scripted.put("key", SMALL), threading.Event(), new_fetcher()
    time_stopped = multiprocessing.RawValue("d")
    fetcher.get(url)
    scripted.forget()
    spoil = {
        "the head": faults.silence(),
        "the body": faults.stall(5),
        "another try": faults.error(503, "SlowDown"),
    }[waits_for]
    scripted.always(lambda *both: resumed.is_set() or spoil(*both))
    job = multiprocessing.get_context("fork").Process(target=read)
    job.start()
    try:
        eventually(lambda: scripted.requests)
        os.kill(job.pid, signal.SIGSTOP)
        os.waitpid(job.pid, os.WUNTRACED)
        time_stopped.value = 3600
        resumed.set()
        os.kill(job.pid, signal.SIGCONT)
        job.join(DEADLINE)
        assert job.exitcode == 0
    finally:
        job.kill()


def test_a_handlers_upload_is_not_cancelled_with_the_job_below_it(scripted):
    def job():
        task.scope.cancelled = True
        safeclient.S3Fetcher().put("s3://bucket/saved", b"state")

    (task := Task(job)).join().result()
    assert [request.body for request in scripted.requests] == [b"state"]


def test_an_alarm_whose_handler_uninstalls_itself_is_known(scripted):
    def ring(number, frame):
        signal.signal(number, signal.SIG_DFL)
        raise TimeoutError("the handler's own")

    def read():
        signal.signal(signal.SIGALRM, ring)
        fetcher.get(url)
        with pytest.raises(TimeoutError, match="handler's own"):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            fetcher.get(url)

    url, fetcher = scripted.put("key", SMALL), safeclient.S3Fetcher()
    scripted.then(None, faults.silence())
    in_child(read)


@sweeps_and_handlers
@pytest.mark.parametrize("name", ["put", "parts", "file"])
def test_an_interrupted_write_stores_all_or_nothing(
    scripted, small_upload_parts, monkeypatch, name, sweep, handler
):
    monkeypatch.setattr("safeclient._backends.parts.BRIEF_TIMEOUT", 0.5)
    fetcher, data = safeclient.S3Fetcher(timeout=DEADLINE * 2), noise(3000 - 2000 * (name == "put"))

    def write():
        url = f"s3://bucket/{len(scripted.requests)}"
        if name == "file":
            with fetcher.open(url, "wb") as file:
                file.write(data)
        else:
            fetcher.put(url, data)

    def all_are_whole():
        assert {bytes(stored.data) for stored in scripted.objects.copy().values()} == {data}
        in_threads(1, write)

    def is_no_finaliser(frame):
        return frame.f_code.co_name != "__del__"

    write()
    assert sweep(write, all_are_whole, handler, 3, is_no_finaliser) > 50
    at_exit._clean_up()  # for an interrupt in the abort itself
    assert not any(upload.parts for upload in scripted.writes.unfinished.values())
