import contextlib
import json
import os
import pty
import subprocess
import sys

import pytest

import safeclient
from safeclient._cli.main import main
from tests.processes import DEADLINE

SAFECLIENT = [sys.executable, "-m", "safeclient"]


def contents(bucket):
    fetcher = safeclient.S3Fetcher()
    return {
        i.url.removeprefix(bucket.url()): fetcher.get(i.url) for i in fetcher.list(bucket.url())
    }


def test_put_takes_a_file_under_its_own_name_or_another(bucket, tmp_path, capsys):
    (path := tmp_path / "a b.txt").write_bytes(b"one")
    for url in bucket.url("named"), bucket.url("folder/"), bucket.url()[:-1]:
        assert main(["put", str(path), url, "--content-type=a/b", "--metadata", "k=v=w"]) == 0
    assert contents(bucket) == dict.fromkeys(["named", "folder/a b.txt", "a b.txt"], b"one")
    found = bucket.server.client.head_object(Bucket=bucket.name, Key="named")
    assert (found["ContentType"], found["Metadata"]) == ("a/b", {"k": "v=w"})
    assert capsys.readouterr().out == "Copied 1 file, 3 B.\n" * 3


def test_put_takes_a_folder_and_reports_what_it_cannot(bucket, tmp_path, capsys):
    for name in ["data/a", "data/.b/é c", "elsewhere/d"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name, "utf-8")
    for name, target in {"link": "../elsewhere", "loop": ".", "broken": "absent"}.items():
        (tmp_path / "data" / name).symlink_to(target)
    os.mkfifo(tmp_path / "data/pipe")
    assert main(["put", str(tmp_path / "data"), bucket.url("to")]) == 1
    assert sorted(contents(bucket)) == ["to/.b/é c", "to/a", "to/link/d"]
    output = capsys.readouterr()
    assert "Copied 3 files" in output.out
    assert ["broken" in output.err, "pipe" in output.err, output.err.count("\n")] == [True, True, 2]


@pytest.mark.minio
def test_put_can_spare_what_exists_and_keeps_a_cache_true(bucket, tmp_path, capsys):
    url, cache = bucket.put("key", b"old"), safeclient.Cache(tmp_path / "cache", "1mb")
    fetcher = safeclient.S3Fetcher(cache=cache)
    fetcher.get(url)
    (path := tmp_path / "file").write_bytes(b"new")
    assert main(["put", str(path), url, "--no-overwrite"]) == 1
    assert "exists already" in capsys.readouterr().err
    assert main(["put", str(path), url, f"--cache-dir={cache.directory}"]) == 0
    assert (fetcher.get(url), cache.stats().limit) == (b"new", 2**20)


def test_put_streams_standard_input_and_shows_a_bar_on_a_terminal(bucket, tmp_path):
    command = [*SAFECLIENT, "put", "-", bucket.url("key")]
    subprocess.run(command, input=b"piped", check=True, timeout=DEADLINE)
    assert contents(bucket) == {"key": b"piped"}
    (tmp_path / "file").write_bytes(bytes(2048))
    ours, theirs = pty.openpty()
    command[-2], environment = tmp_path / "file", os.environ | {"TERM": "xterm"}
    shown = b""
    with subprocess.Popen(command, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # which is how a terminal ends
            while piece := os.read(ours, 4096):
                shown += piece
    os.close(ours)
    assert (process.returncode, b"2.0/2.0 KiB" in shown) == (0, True)


def test_put_explains_a_mistake(scripted, tmp_path, capsys):
    for words, status, message in [
        (["s3://bucket/key", __file__], 2, "local file or folder first"),
        ([__file__, "bucket/key"], 2, "is not a URL"),
        ([f"{tmp_path}/absent", "s3://bucket/key"], 1, "No such file"),
        ([str(tmp_path), "s3://bucket/key"], 1, "no files under"),
        ([__file__, "s3://bucket/key", f"--cache-dir={tmp_path}/typo"], 1, "no cache in"),
    ]:
        assert main(["put", *words]) == status
        assert message in capsys.readouterr().err
    assert not scripted.requests


def test_ls_shows_a_level_or_all(scripted, capsys):
    def urls(*words):
        assert main(["ls", "--json", *words]) == 0
        return [json.loads(line)["url"][12:] for line in capsys.readouterr().out.splitlines()]

    assert urls("s3://bucket") == []
    for key in ["run/a", "run/b/c", "run2", "new\nline"]:
        scripted.put(key, bytes(2048))
    assert urls("s3://bucket/run") == urls("s3://bucket/run/") == ["run/a", "run/b/"]
    assert urls("s3://bucket/run", "-r") == ["run/a", "run/b/c"]
    assert urls("s3://bucket/ru") == ["run/", "run2"]
    assert main(["ls", "s3://bucket"]) == 0
    assert [line[19:].split() for line in capsys.readouterr().out.splitlines()] == [
        ["2.0", "KiB", r"s3://bucket/new\nline"],
        ["folder", "s3://bucket/run/"],
        ["2.0", "KiB", "s3://bucket/run2"],
    ]
    assert main(["ls", "s3://bucket/absent"]) == 1
