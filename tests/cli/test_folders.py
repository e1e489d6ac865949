"""`safeclient sync`, `rm`, `du` and `doctor --write`."""

import json
import os
import subprocess
import sys

import pytest

import safeclient
from safeclient._cli.main import main
from testbed import faults
from tests.fetcher.test_sync import files_in, fill, here  # noqa: F401
from tests.gates import Gate
from tests.processes import DEADLINE, eventually


@pytest.fixture
def url(root):
    return root if "://" in root else f"file://{root}"


@pytest.fixture
def no_machine(monkeypatch):
    monkeypatch.setattr("safeclient._cli.machine.check", lambda *_: [])


def test_sync_says_what_it_does(capsys):
    fill("in", {"[red]\x1b": b"12", "a.tmp": b"", "same": b"1"})
    fill("out", {"same": b"1", "old": b""})
    command = ["sync", "in", "out", "--delete", "--exclude", "*.tmp"]
    assert [main([*command, "--dry-run"]), main(command)] == [0, 0]
    assert capsys.readouterr().out.splitlines() == [
        "copy   [red]\\x1b",
        "delete old",
        "Would copy 1 file (2 B) and delete 1. 1 unchanged.",
        "Copied 1 file (2 B) and deleted 1. 1 unchanged.",
    ]
    os.symlink("gone", "in/broken\x1b")
    assert main(command) == 1
    errors = capsys.readouterr().err
    assert "broken" in errors and "not deleted" in errors and "\x1b" not in errors


def test_sync_shows_progress_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1"), monkeypatch.setenv("TERM", "xterm")
    assert main(["sync", fill("in", {"a": b"123"}), "out"]) == 0
    shown = capsys.readouterr().err
    assert "Copying" in shown and "3/3 bytes" in shown


def test_a_killed_sync_goes_on_where_it_was(scripted):
    files = {name: name.encode() * 1000 for name in "abc"}
    for name, data in files.items():
        scripted.put(f"set/{name}", data)
    fill("out", {"b": b"old", "extra": b""})
    scripted.always(faults.on_key("set/b", gate := Gate()))
    command = [sys.executable, "-m", "safeclient", "sync", "s3://bucket/set", "out", "--delete"]
    with subprocess.Popen(command) as process, gate.holding():
        try:
            eventually(lambda: {"a", "c"} <= set(os.listdir("out")))
        finally:
            process.kill(), process.wait(DEADLINE)
    assert files_in("out") == files | {"b": b"old", "extra": b""}
    again = subprocess.check_output(command, text=True, timeout=DEADLINE)
    assert again == "Copied 1 file (1000 B) and deleted 1. 2 unchanged.\n"
    assert (files_in("out"), sorted(os.listdir("out"))) == (files, list(files))


@pytest.mark.long
def test_sync_keeps_within_a_low_limit_of_open_files(scripted):
    for number in range(300):
        scripted.put(f"set/{number}", b"x")
    script = 'ulimit -n 128 && exec "$0" -m safeclient sync s3://bucket/set out'
    subprocess.run(["sh", "-c", script, sys.executable], check=True, timeout=DEADLINE)
    assert len(os.listdir("out")) == 300


def test_du_and_rm_take_a_folder_and_not_its_neighbours(root, url, capsys):
    files = {"run/a": b"1", "run/b/c": b"22", "run/b/d/e": b"333", "run-2/a": b"4"}
    safeclient.Fetcher().sync(fill("in", files), root)
    assert [main(["du", "--json", url + name]) for name in ("run", "run/a", "ru")] == [0, 0, 1]
    assert [tuple(json.loads(line).values()) for line in capsys.readouterr().out.splitlines()] == [
        (root + "run/b/", 5, 2),
        (root + "run/", 6, 3),
        (root + "run/a", 1, 1),
    ]
    assert [main(["rm", url + name]) for name in ("run", "run/", "ru")] == [2, 2, 1]
    assert [main(["rm", "-r", url + "ru"]), main(["rm", "-r", "--dry-run", url + "run"])] == [1, 0]
    assert files_in(root) == files
    assert [main(["rm", url + "run/a"]), main(["rm", "-r", url + "run"])] == [0, 0]
    assert capsys.readouterr().out.endswith("Removed 2 files (5 B).\n")
    assert [each.url for each in safeclient.Fetcher().list(root, False)] == [root + "run-2/"]


def test_a_name_that_is_an_object_and_a_folder_is_both(scripted, capsys):
    scripted.put("run", b"1"), scripted.put("run/a", b"22")
    assert main(["du", "--json", "s3://bucket/run"]) == 0
    assert [json.loads(line)["size"] for line in capsys.readouterr().out.splitlines()] == [1, 2]
    assert (main(["rm", "-r", "s3://bucket/run/"]), len(scripted.objects)) == (0, 1)
    scripted.put("run/a", b"22")
    assert (main(["rm", "-r", "s3://bucket/run"]), scripted.objects) == (0, {})


def test_rm_empties_a_bucket_only_when_told_to(scripted):
    for key in "a", "b/", "b/c":
        scripted.put(key, b"")
    assert main(["rm", "-r", "s3://bucket/"]) == 2
    assert len(scripted.objects) == 3
    assert main(["rm", "-r", "--whole-bucket", "s3://bucket"]) == 0
    assert (scripted.objects, main(["du", "s3://bucket"])) == ({}, 0)


def test_rm_follows_no_link(tmp_path):
    fill(".", {"kept/a": b"1", "run/b": b"2"})
    os.symlink("../kept", "run/link"), os.symlink("kept", "latest")
    names = "latest/", "latest/.", "latest", "run"
    assert [main(["rm", "-r", f"file://{tmp_path}/{name}"]) for name in names] == [2, 2, 0, 0]
    assert (os.listdir(), os.listdir("kept")) == (["kept"], ["a"])


def test_doctor_tries_writing_and_cleans_up(root, url, no_machine, capsys):
    assert main(["doctor", "--write", url + "runs"]) == 0
    assert capsys.readouterr().out.count(" ok, ") == 7
    assert not list(safeclient.Fetcher().list(root, recursive=False))


@pytest.mark.parametrize(
    "operation, status, words",
    [
        ("put", 1, "s3:PutObject"),
        ("part", 1, "Failed: Parts"),
        ("list", 1, "allow s3:ListBucket\n"),
        ("abort", 0, "s3:ListBucketMultipartUploads. An upload with no parts is left at"),
        (
            "delete",
            1,
            "s3:DeleteObject. Remove what is left in s3://bucket/runs/safeclient-doctor-",
        ),
    ],
)
def test_doctor_names_each_missing_right(scripted, no_machine, capsys, operation, status, words):
    scripted.always(faults.on(operation, *[faults.error(403, "AccessDenied")] * 20))
    assert main(["doctor", "--write", "s3://bucket/runs/"]) == status
    assert words in "".join(capsys.readouterr())
    assert bool(scripted.objects) == (operation == "delete")
    assert bool(scripted.writes.unfinished) == (operation == "abort")
