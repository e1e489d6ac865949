import json

import pytest

import safeclient
from safeclient._cli.main import main


@pytest.fixture
def run(capsys):
    def call(*words, status=0):
        assert main(list(map(str, words))) == status
        return "".join(capsys.readouterr())

    return call


def test_each_command_takes_each_store(root, run, tmp_path):
    url = root if "://" in root else f"file://{root}"
    (tmp_path / "data/sub").mkdir(parents=True)
    for name in "a", "sub/b c":
        (tmp_path / "data" / name).write_text(name)
    run("put", tmp_path / "data", url + "set")
    listed = [json.loads(line)["url"] for line in run("ls", "--json", url + "set").splitlines()]
    assert listed == [root + "set/a", root + "set/sub/"]
    run("get", url + "set", tmp_path / "back")
    run("get", url + "set/a", tmp_path / "one")
    assert [(tmp_path / name).read_text() for name in ("back/sub/b c", "one")] == ["sub/b c", "a"]
    assert "2 objects" in run("cache", "warm", tmp_path / "cache", url + "set/", "--limit", "1mb")
    warmed = safeclient.Cache(tmp_path / "cache", "1mb", revalidate_after=None)
    fetcher = safeclient.Fetcher(cache=warmed)
    assert (fetcher.get(root + "set/a"), fetcher.stats().requests) == (b"a", 0)
    assert "the object has 1 B" in run("doctor", url + "set/")
    assert "no objects" in run("ls", url + "absent", status=1)


def test_the_web_and_the_hub_are_read(scripted, hub, run, tmp_path):
    scripted.put("a b.txt", b"web")
    signed = f"{scripted.endpoint}/bucket/a%20b.txt?sig=hunter2"
    on_the_hub = hub.add("datasets/o/n", "part/0.json", b"hub")
    (tmp_path / "urls").write_text(f"{signed}\n{on_the_hub}\n{signed.replace('a%20', 'no')}\n")
    shown = run("get", tmp_path / "urls", tmp_path / "all", status=1)
    shown += run("get", signed, f"{tmp_path}/one/") + run("doctor", signed)
    shown += run("put", tmp_path / "urls", signed, status=2) + run("ls", signed, status=2)
    saved = [path.read_text() for path in sorted(tmp_path.glob("*/**/*.*")) if path.is_file()]
    assert (saved, (tmp_path / "one/a b.txt").exists()) == (["web", "hub", "web"], True)
    assert "hunter2" not in shown
    assert f"3 B  {on_the_hub}" in run("ls", "-r", "hf://datasets/o/n")
    (tmp_path / "urls").write_text(f"{signed}\n{signed}&page=2\n")
    assert "both be saved as" in run("get", tmp_path / "urls", tmp_path / "all", status=2)


def test_a_url_without_its_scheme_is_not_taken_for_a_path(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "s3://bucket/key" in run("put", __file__, "bucket/key", status=2)
    assert not list(tmp_path.iterdir())
