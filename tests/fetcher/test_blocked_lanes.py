"""Whatever one job of a batch waits for, the I/O loop goes on with the others."""

import functools
import itertools
import logging
import socket
import threading
import time

import pytest

import safeclient
from safeclient._backends import local
from safeclient._cache.disk import Disk
from safeclient._transfer import bulk
from safeclient._util import stopwatch
from testbed import faults
from tests.boto.test_credentials import patient_lookups  # noqa: F401
from tests.gates import Gate
from tests.processes import DEADLINE, in_background

pytestmark = pytest.mark.usefixtures("on_the_loop", "no_stalls")


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def meanwhile(scripted, urls, gate):
    """Runs `work` as far as the gate, reads a batch, and then lets it finish."""
    others = safeclient.S3Fetcher(aws_access_key_id="dummy", aws_secret_access_key="dummy")

    def run(work):
        held = in_background(work)
        with gate.holding():
            assert list(others.get_many(urls[90:94])) == [b"90", b"91", b"92", b"93"]
            assert not held.done()
        return held.result(DEADLINE)

    return run


def batch(fetcher, urls):
    return lambda: list(fetcher.get_many(urls))


def new_filesystem(*arguments):
    return pytest.importorskip("safeclient.fsspec").FileSystem(*arguments)


def test_a_silent_server(scripted, urls, new_fetcher, gate, meanwhile):
    scripted.always(faults.on_key("0", gate))
    assert meanwhile(batch(new_fetcher(), urls[:2])) == [b"0", b"1"]


@pytest.mark.parametrize("host", ["slow.invalid", "300.1.2.3", "1.2.3.4.5"])
def test_a_slow_resolver(scripted, gate, meanwhile, monkeypatch, host):
    def resolve(name, *rest):
        if name == host.encode():
            gate()
            name = "127.0.0.1"
        return real(name, *rest)

    real = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    links = [f"http://{host}:{scripted.server_port}/bucket/{number}" for number in range(2)]
    assert meanwhile(batch(safeclient.Fetcher(), links)) == [b"0", b"1"]


@pytest.mark.parametrize("cached", [False, True])
def test_slow_credentials(urls, credential_server, new_fetcher, gate, meanwhile, tmp_path, cached):
    credential_server.before_reply = gate
    fetcher = new_fetcher(cache=safeclient.Cache(tmp_path / "cache", "1mb") if cached else None)
    assert meanwhile(batch(fetcher, urls[:2])) == [b"0", b"1"]


def test_a_slow_renewal_of_refused_keys(scripted, urls, credential_server, gate, meanwhile):
    (fetcher := safeclient.S3Fetcher()).get(urls[0])
    credential_server.before_reply = gate
    expired = faults.error(400, "ExpiredToken")
    scripted.always(lambda *both: "=key-1/" in both[0].headers["Authorization"] and expired(*both))
    assert meanwhile(batch(fetcher, urls[:4])) == [b"0", b"1", b"2", b"3"]
    assert credential_server.lookups == 2


def test_keys_that_expire_between_two_requests_of_a_try(
    scripted, credential_server, gate, meanwhile, monkeypatch
):
    def expire(request, reply):
        credential_server.before_reply = gate
        source = fetcher._request_factory.backend_for(url).endpoint.shared_credentials
        source._current = source._current._replace(usable_until=time.time())
        source._slot.write(source._current)

    url, fetcher = scripted.put("empty", b""), safeclient.S3Fetcher()
    scripted.then(expire)  # an empty object refuses a range, and is then asked for whole
    assert meanwhile(batch(fetcher, [(url, 0, 5)])) == [b""]
    assert credential_server.lookups == 2


def test_a_logging_handler(scripted, urls, gate, meanwhile, caplog, no_pauses):
    class Slow(logging.Handler):
        def emit(self, record):
            if scripted.endpoint in record.getMessage():
                gate()
                seen.append(record)

    caplog.set_level(logging.INFO, "safeclient")
    seen, handler = [], Slow()
    scripted.then(faults.error(500, "InternalError"))
    logging.getLogger().addHandler(handler)
    try:
        read = batch(safeclient.S3Fetcher(), urls[:1])
        assert meanwhile(lambda: (read(), len(seen))) == ([b"0"], 1)
    finally:
        logging.getLogger().removeHandler(handler)


def test_a_batchs_records_are_written_in_order_before_its_results(
    scripted, urls, caplog, no_pauses
):
    caplog.set_level(logging.DEBUG, "safeclient")
    scripted.then(*[faults.error(500, "InternalError")] * 2)
    assert list(safeclient.S3Fetcher(timeout=600).get_many(urls[:1])) == [b"0"]
    words = [each.split()[0] for each in caplog.messages if scripted.endpoint in each]
    assert words == ["GET", "retry"] * 2 + ["GET"]


@pytest.mark.parametrize("call", ["get_many", "cat", "sizes"])
def test_a_slow_local_file(gate, meanwhile, tmp_path, monkeypatch, call):
    pytest.importorskip("fsspec")
    paths = [f"file://{tmp_path}/{name}" for name in "ab"]
    for name in "ab":
        (tmp_path / name).write_bytes(b"value")
    monkeypatch.setattr(local, "_FileBody", gate.before(local._FileBody))
    filesystem = new_filesystem()
    read = filesystem.fetcher.get_many if call == "get_many" else getattr(filesystem, call)
    assert len(meanwhile(lambda: list(read(paths)))) == 2


def test_a_wait_for_a_core_is_no_slow_disk(on_the_loop, monkeypatch):
    async def job(number):
        threads.add(threading.get_ident())

    threads, clock = set(), itertools.count()
    monkeypatch.setattr(bulk, "_time_off_cpu", clock.__next__)
    monkeypatch.setattr(stopwatch, "_preemptions", clock.__next__)
    bulk.run_all(job, range(8), 1, bool, uses_disk=True)
    assert len(threads) == 1


@pytest.mark.parametrize("is_preempted", [False, True])
def test_a_wait_for_a_core_is_no_slow_disk_of_a_cache(monkeypatch, is_preempted):
    monkeypatch.setattr(stopwatch, "_preemptions", itertools.count(0, is_preempted).__next__)
    (disk := Disk()).timed(lambda: time.sleep(0.04))
    assert disk.is_slow != is_preempted


def test_a_disk_that_was_seen_to_be_slow(gate, meanwhile, monkeypatch):
    async def job(number):
        if number < bulk._SLOW_IN_A_ROW:
            off_cpu[0] += 1
        else:
            gate()

    off_cpu = [0]
    monkeypatch.setattr(bulk, "_time_off_cpu", lambda: off_cpu[0])
    monkeypatch.setattr(stopwatch, "_preemptions", lambda: 0)
    run = functools.partial(bulk.run_all, job, range(8), 1, bool, uses_disk=True)
    assert meanwhile(run) == (8, 0)


@pytest.mark.parametrize("method", ["get", "get_ranges", "stat", "put", "copy"])
def test_a_subclasss_method(urls, gate, meanwhile, method):
    pytest.importorskip("fsspec")
    own = {method: gate.before(getattr(safeclient.Fetcher, method))}
    filesystem = new_filesystem(type("Own", (safeclient.Fetcher,), own)())
    calls = {
        "get": lambda: filesystem.cat(urls[:2]),
        "get_ranges": lambda: filesystem.cat_ranges(urls[:2], 0, 1),
        "stat": lambda: filesystem.sizes(urls[:2]),
        "put": lambda: filesystem.pipe(dict.fromkeys(urls[:2], b"new")),
        "copy": lambda: filesystem.copy(urls[:2], urls[2:4]),
    }
    meanwhile(calls[method])


@pytest.mark.parametrize("call", ["get", "put"])
def test_a_progress_callback(urls, gate, meanwhile, tmp_path, call):
    callback = pytest.importorskip("fsspec.callbacks").Callback()
    callback.relative_update = gate
    filesystem, paths = new_filesystem(), [str(tmp_path / name) for name in "ab"]
    filesystem.get(urls[:2], paths)
    arguments = (urls[:2], paths) if call == "get" else (paths, urls[:2])
    meanwhile(lambda: getattr(filesystem, call)(*arguments, callback=callback))
