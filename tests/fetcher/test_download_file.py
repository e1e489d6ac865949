import errno
import multiprocessing
import os
import resource
import signal
import threading

import pytest

import safeclient
from safeclient._concurrency.wait import Deadline
from safeclient._local_files import atomic_file
from safeclient._transfer import download
from testbed import faults
from tests.data import noise
from tests.processes import DEADLINE, eventually, in_background, in_child

DATA = noise(950_000)


@pytest.fixture
def url(scripted):
    return scripted.put("key", DATA)


@pytest.fixture
def stalled_writer(scripted, url, tmp_path, monkeypatch, no_stalls):
    monkeypatch.setattr(download, "LARGEST_ON_THE_LOOP", 0)  # or nothing is written until the end
    scripted.then(faults.stall(200_000))
    fork = multiprocessing.get_context("fork")
    writer = fork.Process(target=safeclient.download_file, args=(url, tmp_path / "file", 600))
    writer.start()
    eventually(lambda: any(path.stat().st_size for path in tmp_path.iterdir()))
    yield writer
    writer.kill()
    writer.join(DEADLINE)


def test_the_hook_takes_s3_urls_paths_and_file_urls(url, tmp_path):
    source = tmp_path / "a b%20c"
    source.write_bytes(DATA)
    for number, remote in enumerate([url, source, str(source), source.as_uri()]):
        local = tmp_path / f"out/{number}/{'n' * 255}"
        safeclient.download_file(remote, local, 60)
        assert local.read_bytes() == DATA
        assert local.stat().st_mode == source.stat().st_mode
    safeclient.download_file(source, source)
    assert source.read_bytes() == DATA


@pytest.mark.parametrize(
    ("remote", "local", "kind", "words"),
    [
        ("absent", "file", FileNotFoundError, "cannot read 'absent'"),
        ("gs://bucket/key", "file", ValueError, "write s3://bucket/key"),
        ("s3:/bucket/key", "file", ValueError, "write s3://bucket/key"),
        ("s3://bucket/absent", "file", FileNotFoundError, "NoSuchKey"),
        ("s3://bucket/key", ".", ValueError, "not a file name"),
        ("s3://bucket/key", "file/below", OSError, "cannot save"),
    ],
)
def test_a_failure_is_clear_and_loses_nothing(
    url, tmp_path, monkeypatch, remote, local, kind, words
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("earlier")
    with pytest.raises(kind, match=words) as raised:
        safeclient.download_file(remote, local)
    assert isinstance(raised.value, safeclient.SafeClientError)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "earlier")]


def test_a_full_disk_raises_at_once(url, new_fetcher, small_parts, tmp_path):
    def download_with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
        new_fetcher().download_file(url, tmp_path / "file")

    with pytest.raises(safeclient.NoSpaceError, match=url):
        in_child(download_with_little_room)
    assert not os.listdir(tmp_path)


@pytest.mark.usefixtures("no_stalls")
def test_ctrl_c_in_mid_transfer_leaves_nothing(scripted, url, new_fetcher, small_parts, tmp_path):
    def interrupted_download():
        def press_ctrl_c():
            eventually(lambda: any(path.stat().st_size > 900_000 for path in tmp_path.iterdir()))
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        in_background(press_ctrl_c)
        fetcher = new_fetcher(timeout=600)
        with pytest.raises(KeyboardInterrupt):
            fetcher.download_file(url, tmp_path / "file")
        return os.listdir(tmp_path), fetcher.get(url, 0, 5)

    scripted.then(*[faults.stall(70_000)] * 10)
    assert in_child(interrupted_download) == ([], DATA[:5])


@pytest.mark.usefixtures("no_stalls")
def test_processes_with_one_destination_share_one_request(scripted, url, tmp_path, monkeypatch):
    fork = multiprocessing.get_context("fork")
    arrived, lock = fork.Semaphore(0), atomic_file._lock
    monkeypatch.setattr(atomic_file, "_lock", lambda *given: (arrived.release(), lock(*given))[1])
    scripted.then(lambda request, reply: [arrived.acquire(timeout=DEADLINE) for _ in range(8)])
    arguments = url, tmp_path / "file", 600
    writers = [fork.Process(target=safeclient.download_file, args=arguments) for _ in range(8)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join(DEADLINE)
        assert writer.exitcode == 0
    assert len(scripted.requests) == 1
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [DATA]


def test_what_a_killed_download_left_is_taken_over(url, stalled_writer, tmp_path):
    assert not (tmp_path / "file").exists()
    waiter = in_background(safeclient.download_file, url, tmp_path / "file", 600)
    stalled_writer.kill()
    waiter.result(DEADLINE)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [DATA]


def test_a_stopped_download_is_waited_for_no_longer_than_the_timeout(
    url, stalled_writer, tmp_path, monkeypatch
):
    def write_at_leisure(context, *arguments):
        assert context.deadline.left() > 0  # the wait has not used up the download's time
        context.timeout, context.deadline = DEADLINE, Deadline(DEADLINE)
        return write(context, *arguments)

    write = download.write
    monkeypatch.setattr(download, "write", write_at_leisure)
    os.kill(stalled_writer.pid, signal.SIGSTOP)
    safeclient.download_file(url, tmp_path / "file", 1)
    assert (tmp_path / "file").read_bytes() == DATA


def test_a_file_system_without_locks_works(url, tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    safeclient.download_file(url, tmp_path / "file")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [DATA]


def test_a_pipe_or_device_is_not_replaced_by_a_file(url, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(tmp_path / "output", "wb") as output:
        (tmp_path / "stdout").symlink_to(f"/proc/self/fd/{output.fileno()}")  # as /dev/stdout is
        for name in ["pipe", "stdout"]:
            with pytest.raises(ValueError, match="not a regular file"):
                safeclient.download_file(url, tmp_path / name)
    assert (tmp_path / "pipe").is_fifo()
    assert (tmp_path / "stdout").is_symlink()
