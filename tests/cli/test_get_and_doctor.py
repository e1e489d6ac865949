import os
import signal
import subprocess
import sys

import pytest

from safeclient._cli.main import main
from testbed import faults
from testbed.environment import SECRET_KEY
from tests.processes import DEADLINE, eventually


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path / "here"


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize(
    ("source", "destination", "expected"),
    [
        ("data/a b", [], {"a b": b"1"}),
        ("data/a b", ["new/name"], {"new/name": b"1"}),
        ("data/a b", ["new/"], {"new/a b": b"1"}),
        ("data/", ["out"], {"out/a b": b"1", "out/sub/é": b"2"}),
        ("data", [], {"a b": b"1", "sub/é": b"2"}),
    ],
)
def test_get_copies_an_object_or_a_prefix(bucket, here, capsys, source, destination, expected):
    for key, data in {
        "data/a b": b"1",
        "data/sub/é": b"2",
        "data/dir/": b"",
        "data2": b"3",
    }.items():
        bucket.put(key, data)
    assert main(["get", bucket.url(source), *destination]) == 0
    assert files_in(here) == expected
    assert capsys.readouterr().out.startswith(f"Copied {len(expected)} file")


def test_get_writes_to_standard_output(scripted, capsysbinary):
    assert main(["get", scripted.put("key", b"\xff\0"), "-"]) == 0
    assert capsysbinary.readouterr().out == b"\xff\0"


def test_get_reads_a_file_of_urls_as_windows_saves_it(scripted, here, tmp_path):
    lines = [scripted.put("a", b"1"), "", scripted.put("b/c", b"2") + " ", "s3://bucket/a"]
    (tmp_path / "urls.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert main(["get", str(tmp_path / "urls.txt")]) == 0
    assert files_in(here) == {"bucket/a": b"1", "bucket/b/c": b"2"}


def test_get_never_writes_outside_the_destination(scripted, here, tmp_path, capsys):
    (tmp_path / "outside").mkdir()
    (here / "link").symlink_to(tmp_path / "outside")
    for key in ["../up", f"{tmp_path}/absolute", "a/../../up", "link/through", "[red]fine"]:
        scripted.put(f"p/{key}", b"x")
    assert main(["get", "s3://bucket/p/"]) == 1
    assert files_in(tmp_path) == {"here/[red]fine": b"x"}
    assert capsys.readouterr().err.count("safeclient: skipped") == 4


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        ("s3://bucket/absent", 1, "NoSuchKey"),
        ("s3://bucket/", 1, "no objects"),
        ("x", 2, "is not a URL"),
    ],
)
def test_an_error_is_one_line_on_stderr(scripted, capsys, source, status, words):
    assert main(["get", source]) == status
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert words in err


def test_get_shows_a_bar_on_a_terminal_and_ctrl_c_leaves_nothing(scripted, here):
    scripted.then(None, faults.stall(300_000), *[faults.silence()] * 9)
    command = [sys.executable, "-m", "safeclient", "get", scripted.put("key", bytes(2**20))]
    ours, theirs = os.openpty()
    process = subprocess.Popen(
        [*command, "--timeout=600"],
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    shown = bytearray()
    eventually(lambda: shown.extend(os.read(ours, 4096)) or b"0.3/1.0 MiB" in shown)
    process.send_signal(signal.SIGINT)
    assert process.wait(DEADLINE) == 130
    assert not os.listdir(here)
    os.close(ours)
    os.close(theirs)


def test_doctor_shows_the_settings_and_reads(tls_bucket, certificates, capsys):
    tls_bucket.put("data/key", b"12345")
    assert main(["doctor", tls_bucket.url("data/")]) == 0
    out = capsys.readouterr().out
    for words in [tls_bucket.endpoint, certificates.ca, "us-east-1", "AWS_ACCESS_KEY_ID", "direct"]:
        assert words in out
    assert "ok, the object has 5 B" in out
    assert SECRET_KEY not in out


def test_doctor_names_a_proxy_without_its_password(scripted, monkeypatch, capsys):
    monkeypatch.setenv("HTTP_PROXY", scripted.endpoint.replace("//", "//me:hunter2@"))
    assert main(["doctor", scripted.put("key", b"")]) == 0
    out = capsys.readouterr().out
    assert f"Proxy        127.0.0.1:{scripted.server_port}" in out
    assert "hunter2" not in out


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        (faults.error(404, "NoSuchKey"), "case-sensitive"),
        (faults.error(404, "NoSuchBucket"), "bucket's name"),
        (faults.error(403, "AccessDenied"), "s3:GetObject"),
        (faults.error(403, "AccessDenied", Message="no kms:Decrypt"), "with a KMS key"),
        (faults.error(400, "InvalidRequest", Message="has Server Side Encryption"), "SSE-C"),
        (faults.error(403, "InvalidObjectState"), "InvalidObjectState). The object is archived"),
        (faults.error(403, "SignatureDoesNotMatch"), "secret key is wrong"),
        (faults.error(400, "ExpiredToken"), "Renew them"),
        (faults.error(503, "SlowDown"), "overloaded"),
        (faults.silence(), "firewall"),
        (faults.raw(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"), "not its console"),
    ],
)
def test_doctor_says_what_to_do(scripted, capsys, monkeypatch, fault, advice):
    async def use_up_the_time(seconds, deadline):
        """So that the test need not wait for it."""
        deadline.timeout = 0
        deadline.renew()

    if advice == "overloaded":
        monkeypatch.setattr("safeclient._http.retry.sleep", use_up_the_time)
    scripted.always(fault)
    timeout = 1.5 if advice == "firewall" else DEADLINE
    assert main(["doctor", "s3://bucket/key", f"--timeout={timeout}"]) == 1
    assert advice in capsys.readouterr().err


def test_doctor_explains_missing_credentials(scripted, no_keys, capsys):
    assert main(["doctor", "s3://bucket/key"]) == 1
    assert "--anonymous" in capsys.readouterr().err


def test_doctor_explains_a_refused_anonymous_read(scripted, capsys):
    scripted.always(faults.error(403, "AccessDenied"))
    assert main(["doctor", "s3://bucket/key", "--anonymous"]) == 1
    assert "without --anonymous" in capsys.readouterr().err


def test_a_prefix_is_not_copied_onto_a_file(scripted, here, capsys):
    scripted.put("data/a", b"new")
    (here / "file").write_bytes(b"old")
    assert main(["get", "s3://bucket/data/", "file"]) == 2
    assert "not a folder" in capsys.readouterr().err
    assert files_in(here) == {"file": b"old"}


def test_a_reader_that_leaves_early_is_no_error_to_report(scripted, monkeypatch, capsys):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(["get", scripted.put("key", b"value"), "-"]) == 128 + signal.SIGPIPE
    assert not capsys.readouterr().err


def test_get_writes_any_key_in_an_ascii_locale(bucket, here):
    bucket.put("data/café.jpg", b"1")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "safeclient", "get", bucket.url("data/")]
    subprocess.run(command, env=os.environ | ascii_only, check=True, timeout=DEADLINE)
    assert files_in(here) == {"café.jpg": b"1"}
