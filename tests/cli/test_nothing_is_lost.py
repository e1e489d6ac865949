"""`get` and `put` do all that they were asked, or end with a status other than 0."""

import os
import signal
import subprocess
import sys
import threading

import pytest

from safeclient._cli.main import main
from testbed import faults
from tests.cli.test_get_and_doctor import files_in, here  # noqa: F401
from tests.processes import DEADLINE


@pytest.mark.parametrize("url", ["s3://bucket/new/", "gs://bucket/new", "s3:/bucket/new"])
def test_get_refuses_a_url_as_its_destination(scripted, capsys, url):
    assert main(["get", scripted.put("key", b"x"), url]) == 2
    assert "must be a local path" in capsys.readouterr().err
    assert not os.listdir()


def test_get_takes_a_file_url_as_its_destination(scripted, tmp_path):
    assert main(["get", scripted.put("key", b"x"), f"file://{tmp_path}/a%20b"]) == 0
    assert files_in(tmp_path) == {"a b": b"x"}


def test_get_takes_an_empty_object_with_a_folders_name_for_that_folder(scripted, tmp_path):
    for key in "set", "set/a", "set/a-b", "set/empty":
        scripted.put(key, b"")
    files = {"a-b/c": b"1", "a.txt": b"2", "a/d": b"3", "a0": b"4"}
    for name, data in files.items():
        scripted.put(f"set/{name}", data)
    assert main(["get", "s3://bucket/set", "out"]) == 0
    assert files_in(tmp_path / "here/out") == files | {"empty": b""}
    assert main(["get", "s3://bucket/set", "-"]) == 2


def test_get_reports_an_object_with_data_that_has_a_folders_name(scripted, tmp_path, capsys):
    scripted.put("set/a", b"object")
    scripted.put("set/a/b", b"below")
    assert main(["get", "s3://bucket/set", "all"]) == 1
    assert main(["get", "s3://bucket/set/a", "one"]) == 1
    assert files_in(tmp_path / "here") == {"all/a/b": b"below", "one": b"object"}
    assert capsys.readouterr().err.count("skipped") == 2


@pytest.mark.parametrize("command", ["get", "put"])
def test_no_file_replaces_a_source_or_another_result(tmp_path, command):
    def copy(source, destination):
        if command == "get":
            return main(["get", f"file://{tmp_path}/{source}", f"{tmp_path}/{destination}"])
        return main(["put", f"{tmp_path}/{source}", f"file://{tmp_path}/{destination}"])

    for name in "data/x", "data/data/x", "two/a/x", "two/b/x", "out/a/old":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "out/b").symlink_to("a")
    assert [copy("data", "data/inside"), copy("data", ""), copy("two", "out")] == [2, 1, 1]
    assert files_in(tmp_path / "data") == {"x": b"data/x", "data/x": b"data/data/x"}


def test_put_refuses_a_folder_for_standard_input(scripted):
    assert main(["put", "-", "s3://bucket/folder/"]) == 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("command", ["get", "put"])
def test_a_signal_to_stop_leaves_no_parts(scripted, tmp_path, command, number):
    under_way, released = threading.Event(), threading.Event()

    def hold(request, reply):
        under_way.set()
        released.wait(DEADLINE)

    with open(tmp_path / "large", "wb") as file:
        file.truncate(17 * 2**20)
    url = scripted.put("key", b"old")
    scripted.always(faults.on("part" if command == "put" else "get", *[hold] * 9))
    words = [tmp_path / "large", url]
    if command == "get":
        (tmp_path / "urls").write_text(url)
        words = [tmp_path / "urls"]
    process = subprocess.Popen(
        [sys.executable, "-m", "safeclient", command, *words],
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    )
    try:
        assert under_way.wait(DEADLINE)
        assert scripted.writes.unfinished or files_in(tmp_path / "here")
        process.send_signal(number)
        assert process.wait(DEADLINE) == 128 + number
    finally:
        released.set()
        process.kill()
    assert (scripted.writes.unfinished, files_in(tmp_path / "here")) == ({}, {})
