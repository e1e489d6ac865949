"""`safeclient top` and `safeclient metrics`, from outside running jobs."""

import contextlib
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest

from safeclient._monitor.activity import Shares, bottleneck
from safeclient._monitor.jobs import script_in
from testbed import faults
from testbed.emulators import Prometheus
from testbed.environment import reserve_port
from tests.gates import Gate
from tests.processes import DEADLINE, eventually

COMMAND = [sys.executable, "-m", "safeclient"]
READER = """
import sys, safeclient
fetcher = safeclient.S3Fetcher()
for line in sys.stdin:
    print(len([fetcher.get("s3://bucket/fast") for _ in range(int(line))]), flush=True)
"""


@contextlib.contextmanager
def running(*command, **settings):
    settings = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True} | settings
    with subprocess.Popen(command, **settings) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.Error):
                for each in psutil.Process(process.pid).children(recursive=True):
                    each.kill()
            process.kill()


@pytest.fixture
def objects(scripted):
    scripted.put("fast", bytes(1000)), scripted.put("slow", bytes(1000))
    scripted.always(faults.on_key("slow", faults.delay(0.2)))


@pytest.fixture
def reader(objects, tmp_path):
    script = tmp_path / '[red]"train\x1b.py'
    script.write_text(READER)
    with running(sys.executable, "-W", "ignore", script, "--token=secret") as process:

        def read(count):
            print(count, file=process.stdin, flush=True)
            assert process.stdout.readline() == f"{count}\n"

        process.read = read
        yield process


def top(*arguments):
    return subprocess.check_output([*COMMAND, "top", *arguments], text=True, timeout=DEADLINE)


def text_of(process):
    """Without the machine's other jobs, which may be too wide to show whole."""
    parts = re.split(r"^(?=Job )", top("--interval", "0.1"), flags=re.MULTILINE)
    return next(part for part in parts if part.startswith(f"Job {process.pid} "))


def job_of(process, interval="0.1"):
    jobs = json.loads(top("--json", "--interval", interval))
    return next((job for job in jobs if job["job"] == str(process.pid)), None)


def test_top_shows_a_job_from_its_first_read_to_its_end(reader):
    reader.read(0)
    assert not job_of(reader)
    reader.read(7)
    job, text = job_of(reader), text_of(reader)
    assert (job["total"]["requests"], job["total"]["bytes"], job["bottleneck"]) == (7, 7000, "idle")
    (process,) = job["processes"]
    assert (process["pid"], process["requests"]) == (reader.pid, 0)
    assert 10 * 2**20 < process["memory"] <= psutil.Process(reader.pid).memory_info().rss
    assert f'Job {reader.pid} ([red]"train\\x1b.py) is reading nothing.' in text
    assert "secret" not in text and "…" not in text
    reader.kill(), reader.wait(DEADLINE)
    assert not job_of(reader)


def test_top_names_a_save_that_blocks_the_loop(scripted):
    program = "import safeclient; f = safeclient.S3Fetcher(timeout=600); "
    program += "f.put('s3://bucket/a', b'12345'); f.put('s3://bucket/held', b'')"
    scripted.always(faults.on_key("held", gate := Gate()))
    with running(sys.executable, "-c", program) as process, gate.holding():
        job, text = job_of(process), text_of(process)
    assert (job["bottleneck"], job["total"]["written_bytes"]) == ("saves", 5)
    assert "waits for its saves" in text and "5 B written" in text and "…" not in text


def test_on_a_terminal_it_goes_on_until_ctrl_c(reader):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "200"}
    with running(*COMMAND, "top", "--interval=0.1", stdout=theirs, env=environment) as process:
        for count, words in [(3, b"So far: 3 requests"), (4, b"So far: 7 requests")]:
            reader.read(count)
            seen = b""
            while words not in seen:
                assert select.select([ours], [], [], DEADLINE)[0]
                seen = seen[-100:] + os.read(ours, 65536)
        process.send_signal(signal.SIGINT)
        while process.poll() is None:
            if select.select([ours], [], [], 0.1)[0]:
                os.read(ours, 65536)
        assert process.returncode == 0
    os.close(ours), os.close(theirs)


@pytest.mark.long
@pytest.mark.parametrize(
    "slow, cause", [("storage", "storage"), ("decoding", "workers"), ("training", "none")]
)
def test_top_tells_what_the_ranks_of_a_job_wait_for(objects, slow, cause):
    pytest.importorskip("torch")
    ranks = 2 if slow == "storage" else 1
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={reserve_port()}"]
    script = Path(__file__).with_name("watched_job.py")
    with running(*(launch if ranks > 1 else launch[:1]), script, slow) as process:
        assert process.stdout.read(8 * ranks).count("reading") == ranks
        job = job_of(process, "2")
    assert (job["bottleneck"], job["program"]) == (cause, "watched_job.py"), job
    places = [(each["rank"], each["worker"]) for each in job["processes"]]
    assert places == (
        [(r, w) for r in (0, 1) for w in (None, 0, 1)] if ranks > 1 else [(None, None), (None, 0)]
    )


def training(for_loader):
    return Shares("training", 0, 0.5, False, for_loader)


@pytest.mark.parametrize(
    "rank, expected",
    [
        ([training(0.01), Shares("worker", 0.9, 0.1, True)], "none"),  # its batches are in time
        ([training(0.9), Shares("worker", 0.3, 0.1, True)], "storage"),  # idle behind a straggler
        ([training(0.9), Shares("worker", 0.1, 0.9, True)], "workers"),
        ([training(1), Shares("worker", 0, 0, False), Shares("worker", 1, 0, False)], "storage"),
        ([Shares("background", 0.4, 0.1, True)], "none"),
        ([Shares("background", 0.8, 0.1, True)], "storage"),
        ([Shares("training", 0.2, 0.8, True)], "storage"),
        ([Shares("training", 0.01, 0.99, True)], "none"),
        ([training(0), Shares("worker", 0, 0, False)], "idle"),
        ([Shares("training", 0.2, 0.3, True, saving=0.5)], "saves"),
        ([Shares("training", 0.5, 0.3, True, saving=0.2)], "storage"),
        ([Shares("training", 0, 0.9, False, saving=0.05)], "none"),
        ([Shares("training", 0, 0.9, False, has_written=True)], "none"),
        ([training(0), Shares("background", 0, 0, False, saving=1)], "none"),
        ([training(0), Shares("worker", 0, 0.1, False, saving=0.9)], "none"),
        ([training(0.9), Shares("worker", 0, 0.1, False, saving=0.9)], "saves"),
    ],
)
def test_a_job_is_held_up_only_if_training_waits(rank, expected):
    assert bottleneck([rank, [training(0)]]) == expected


@pytest.mark.parametrize(
    "words, expected",
    [
        ("-u -W ignore -Xdev /a/train.py secret", "train.py"),
        ("-umtrain --token secret", "train"),
        ("-m a.train secret", "a.train"),
        ("- secret", None),
        ("-uBc secret", None),
        ("--new secret", None),
    ],
)
def test_no_argument_is_taken_for_the_programs_name(words, expected):
    assert script_in(words.split()) == expected


@pytest.mark.long
def test_prometheus_scrapes_the_counts_from_loopback(reader, tmp_path):
    if not Prometheus.program():
        pytest.skip("needs Prometheus: put micromamba on PATH, and run `make emulators`")
    reader.read(7)
    with running(*COMMAND, "metrics", "--port", "0") as exporter:
        url = exporter.stdout.readline().split()[1]
        (listening,) = psutil.Process(exporter.pid).net_connections()
        assert listening.laddr.ip == "127.0.0.1"
        assert b"secret" not in urllib.request.urlopen(url, timeout=DEADLINE).read()
        (server := Prometheus(tmp_path / "prometheus")).target = url.split("/")[2]
        own = f'{{job_id="{reader.pid}"}}'
        with server:
            eventually(lambda: server.query(f"safeclient_requests_total{own}") == [7])
            reader.read(5)
            eventually(lambda: server.query(f"safeclient_received_bytes_total{own}") == [12_000])
            assert server.query(f"safeclient_first_byte_seconds_count{own}") == [12]
            (median,) = server.query(
                f"histogram_quantile(0.5, safeclient_first_byte_seconds_bucket{own})"
            )
            assert 0 < median < 5 and server.query(f"safeclient_memory_bytes{own}")[0] > 2**20
            eventually(lambda: server.query(f"sum(safeclient_bottleneck{own})") == [1])
        taken = [*COMMAND, "metrics", "--port", str(listening.laddr.port)]
        refusal = subprocess.run(taken, capture_output=True, text=True, timeout=DEADLINE)
        assert (refusal.returncode, "cannot listen" in refusal.stderr) == (1, True)


@pytest.mark.parametrize("arguments", [["top", "--interval=nan"], ["metrics", "--port=70000"]])
def test_bad_usage_is_named(arguments):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=DEADLINE)
    assert (done.returncode, arguments[1].split("=")[0] in done.stderr) == (2, True)
