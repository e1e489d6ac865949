"""A bulk call does all that it was asked, or raises. Either way it loses nothing."""

import glob
import io
import os
import pickle
import random

import pytest
from fsspec.implementations.local import LocalFileSystem

import safeclient
from safeclient import InvalidArgumentError
from safeclient.fsspec import FileSystem
from testbed import faults
from tests.fsspec.test_filesystem import fs, stored  # noqa: F401

# ruff: noqa: F811


def make(folder, entries):
    """A value that is text is a link's target."""
    for name, value in entries.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(value) if isinstance(value, str) else path.write_bytes(value)


def on_disk(folder):
    paths = [
        os.path.join(top, n) for top, folders, files in os.walk(folder) for n in folders + files
    ]
    return {
        os.path.relpath(path, folder): os.readlink(path)
        if os.path.islink(path)
        else (folder / path).read_bytes()
        for path in paths
        if os.path.islink(path) or os.path.isfile(path)
    }


DATA = {"data/a.jpg": b"a", "data/sub/b.jpg": b"b"}
RUN = {"log": b"log", "set": "../data", "one": "../data/a.jpg", "loop": "."}
BROKEN = {"dangling": "absent", "itself": "itself"}


@pytest.mark.parametrize(
    ("path", "recursive", "gone"),
    [
        ("run", True, {*RUN, *BROKEN}),
        ("run/*", True, {*RUN, *BROKEN}),
        ("run/**", False, {*RUN, *BROKEN}),
        ("run/**/*g", False, {"log", "dangling"}),
        ("run/set", True, {"set"}),
        ("run/set/", True, {"set"}),
        ("run/set", False, {"set"}),
        ("run/dangling", False, {"dangling"}),
    ],
)
def test_rm_removes_a_link_and_not_what_it_leads_to(fs, tmp_path, path, recursive, gone):
    make(tmp_path, DATA)
    make(tmp_path / "run", RUN | BROKEN)
    fs.rm(f"file://{tmp_path}/{path}", recursive)
    left = {f"run/{name}": value for name, value in (RUN | BROKEN).items() if name not in gone}
    assert on_disk(tmp_path) == DATA | left
    assert (tmp_path / "run").exists() == (path != "run")


def test_mv_between_folders_moves_links_as_fsspecs_own_filesystem_does(fs, tmp_path):
    for name, each in {"ours": fs, "theirs": LocalFileSystem()}.items():
        make(tmp_path / name, DATA)
        make(tmp_path / name / "run", RUN | BROKEN)
        each.mv(f"file://{tmp_path}/{name}/run", f"file://{tmp_path}/{name}/new", recursive=True)
    assert on_disk(tmp_path / "ours") == on_disk(tmp_path / "theirs")
    assert sorted(os.listdir(tmp_path / "ours")) == ["data", "new"]


@pytest.mark.parametrize("contents", ["", "/*"])
@pytest.mark.parametrize("call", ["put", "copy", "mv", "get"])
def test_a_copy_has_what_links_lead_to(scripted, fs, tmp_path, call, contents):
    def copy():
        source = (
            f"{tmp_path}/run{contents}" if call == "put" else f"file://{tmp_path}/run{contents}"
        )
        getattr(fs, call)(
            source, f"{tmp_path}/to" if call == "get" else "bucket/to", recursive=True
        )

    make(tmp_path, DATA)
    make(tmp_path / "run", RUN | BROKEN)
    for name in BROKEN:
        with pytest.raises(FileNotFoundError, match=f"{name}' is a broken link"):
            copy()
        (tmp_path / "run" / name).unlink()
    (tmp_path / "run/loop").unlink() if contents else None
    assert not stored(scripted) and not (tmp_path / "to").exists()
    copy()
    found = {name[3:]: data for name, data in stored(scripted).items()} or on_disk(tmp_path / "to")
    assert found == {"log": b"log", "one": b"a", "set/a.jpg": b"a", "set/sub/b.jpg": b"b"}
    assert {f"data/{name}": data for name, data in on_disk(tmp_path / "data").items()} == DATA
    assert bool(on_disk(tmp_path / "run")) == (call != "mv")


@pytest.mark.parametrize("call", ["copy", "mv"])
@pytest.mark.parametrize(
    ("source", "to"),
    [("real/x", "link/x"), ("link/x", "real/x"), ("real/", "link"), ("alias", "real/x")],
)
def test_a_file_that_is_its_own_destination_stays(fs, tmp_path, call, source, to):
    make(tmp_path, {"real/x": b"x", "link": "real", "alias": "real/x"})
    getattr(fs, call)(f"file://{tmp_path}/{source}", f"file://{tmp_path}/{to}", recursive=True)
    assert on_disk(tmp_path / "real") == {"x": b"x"}


@pytest.mark.parametrize("store", ["s3", "file"])
def test_overlapping_pairs_match_a_model(scripted, fs, tmp_path, store):
    """Each destination gets what its source had before the call, or nothing is written."""
    choose, outcomes = random.Random(0), set()
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    roots = ["bucket", "s3://bucket", "s3a://bucket"]
    if store == "file":
        roots = [f"file://{tmp_path}/{name}" for name in ("real", "link", "real/.")]
    for _ in range(40):
        model = {name: name.encode() for name in "abcde"}
        fs.pipe({f"{roots[0]}/{name}": data for name, data in model.items()})
        pairs = [
            (choose.choice("abcde"), choose.choice("abcde")) for _ in range(choose.randint(1, 4))
        ]
        call, sources = choose.choice(["copy", "mv"]), {to: source for source, to in pairs}
        has_a_clash = any(sources[to] != source for source, to in pairs)
        moving = {to: source for to, source in sources.items() if to != source}
        for _ in "abcde":
            moving = {to: source for to, source in moving.items() if source in moving}
        names = [[f"{choose.choice(roots)}/{n}" for n in side] for side in zip(*pairs, strict=True)]
        if has_a_clash or moving:
            with pytest.raises(
                InvalidArgumentError, match="same name" if has_a_clash else "circle"
            ):
                getattr(fs, call)(*names)
        else:
            getattr(fs, call)(*names)
            left = {
                n: data for n, data in model.items() if call == "copy" or n not in sources.values()
            }
            model = left | {to: model[source] for to, source in sources.items()}
        outcomes.add((has_a_clash, bool(moving)))
        assert (stored(scripted) or on_disk(tmp_path / "real")) == model, (call, pairs)
    assert outcomes >= {(False, False), (True, False), (False, True)}


def test_a_rotation_reads_each_source_before_it_is_replaced(scripted, fs):
    names = [scripted.put(f"ckpt.{n}", b"%d" % n) for n in range(4)]
    scripted.always(faults.on_key("ckpt.4", faults.delay(0.1)))
    fs.mv(names, [*names[1:], "bucket/ckpt.4"])
    assert stored(scripted) == {f"ckpt.{n + 1}": b"%d" % n for n in range(4)}
    fs.pipe({"bucket/d/d/x": b"outer", "bucket/d/d/d/x": b"inner"})
    fs.mv("bucket/d/d/*", "bucket/d/", recursive=True)
    assert fs.cat("bucket/d", recursive=True) == {"bucket/d/x": b"outer", "bucket/d/d/x": b"inner"}


@pytest.mark.parametrize("to", [["bucket/b", "bucket/c"], "bucket/folder/"], ids=str)
def test_mv_finds_a_missing_source_before_it_writes(scripted, fs, to):
    scripted.put("b", b"old")
    with pytest.raises(FileNotFoundError, match="absent"):
        fs.mv([scripted.put("a", b"new"), "bucket/absent"], to)
    assert stored(scripted) == {"a": b"new", "b": b"old"}
    assert not [each for each in scripted.requests if each.method == "PUT"]


def test_two_sources_never_share_a_destination(scripted, fs, tmp_path):
    make(tmp_path, {"a/x": b"1", "b/x": b"2", "out/b": "a", "out/a/old": b""})
    objects = {"s/a/x": b"1", "s/b/x": b"2", "t/x": b"1", "t//x": b"2"}
    urls = [scripted.put(key, data) for key, data in objects.items()]
    before = on_disk(tmp_path)
    for call in [
        lambda: fs.get(urls[:2], f"{tmp_path}/new/"),
        lambda: fs.get("bucket/s/", f"{tmp_path}/out", recursive=True),
        lambda: fs.get("bucket/t", f"{tmp_path}/new", recursive=True),
        lambda: fs.get([f"{scripted.endpoint}/bucket/s/{n}/x" for n in "ab"], tmp_path),
        lambda: fs.put([tmp_path / "a/x", tmp_path / "b/x"], "bucket/new/"),
        lambda: fs.copy(urls[:2], ["bucket/one"]),
        lambda: fs.pipe({"bucket/new": b"1", "s3://bucket/new": b"2"}),
    ]:
        with pytest.raises(InvalidArgumentError, match=r"same name|2 sources|one object"):
            call()
    assert (stored(scripted), on_disk(tmp_path)) == (objects, before)


BOTH = {"t": b"", "t/p": b"", "t/p-1": b"1", "t/p/a": b"a", "t/p/q": b"", "t/p/q/b": b"b"}


@pytest.mark.parametrize("source", ["bucket/t", "bucket/t*", "bucket/t/*", "bucket/t/**"])
def test_a_name_can_be_an_object_and_a_folder(scripted, fs, tmp_path, source):
    for key, data in BOTH.items():
        scripted.put(key, data)
    taken = {key: data for key, data in BOTH.items() if key != "t" or source.count("/") == 1}
    assert (fs.isdir("bucket/t"), fs.isfile("bucket/t"), fs.info("bucket/t")["type"]) == (
        True,
        True,
        "directory",
    )
    assert fs.cat(source, recursive=True) == {f"bucket/{key}": data for key, data in taken.items()}
    fs.get(source, f"{tmp_path}/out", recursive=True)
    assert on_disk(tmp_path / "out") == {"p-1": b"1", "p/a": b"a", "p/q/b": b"b"}
    fs.mv(source, "bucket/u", recursive=True)
    left = {key: data for key, data in BOTH.items() if key not in taken}
    assert stored(scripted) == left | {f"u{key[1:]}": data for key, data in taken.items()}
    fs.rm(source.replace("/t", "/u"), recursive=True)
    assert stored(scripted) == left


def test_an_object_with_data_and_a_folders_name_does_not_fit_a_disk(scripted, fs, tmp_path):
    fs.pipe({"bucket/t/p": b"data", "bucket/t/p/a": b"a"})
    for call, to in (fs.get, tmp_path), (fs.mv, f"file://{tmp_path}"):
        with pytest.raises(InvalidArgumentError, match="one name on the disk"):
            call("bucket/t", to, recursive=True)
    assert not os.listdir(tmp_path)
    fs.copy("bucket/t/p", "bucket/new", recursive=True)
    assert fs.cat(["bucket/new", "bucket/new/a"]) == {"bucket/new": b"data", "bucket/new/a": b"a"}


def test_names_with_wildcards_and_percent_signs_are_kept(scripted, fs, tmp_path):
    files = {"a[1]/x": b"1", "b%20c": b"2", "b c": b"3", "d[2]": b"4"}
    make(tmp_path / "in[0]", files)
    fs.put(tmp_path / "in[0]", "bucket/set", recursive=True)
    fs.mv("bucket/set/*", f"file://{tmp_path}/out", recursive=True)
    assert (on_disk(tmp_path / "out"), stored(scripted)) == (files, {})
    assert sorted(fs.cat(fs.find(f"file://{tmp_path}/out")).values()) == sorted(files.values())
    fs.pipe({"bucket/a[1]": b"literal", "bucket/a1": b"match"})
    with pytest.raises(InvalidArgumentError, match=r"glob\.escape"):
        fs.rm("bucket/a[1]")
    fs.rm(glob.escape("bucket/a[1]"))
    assert stored(scripted) == {"a1": b"match"}


def test_a_call_that_would_do_nothing_raises(scripted, fs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make(tmp_path, local := {"folder/sub/x": b"x"})
    (tmp_path / "empty").mkdir()
    fs.pipe({"bucket/set/sub/a": b"a", "bucket/file": b"f"})
    objects, wrong, absent = stored(scripted), "recursive=True", "no file|NoSuchKey|no folder"
    for words, call, *arguments in [
        *[(wrong, call, "bucket/set") for call in (fs.rm, fs.rm_file)],
        *[(wrong, fs.rm, path) for path in ("bucket/set/", "bucket/set/*", "bucket")],
        (wrong, fs.rm, ["bucket/file", "bucket/set"]),
        (wrong, fs.rm, f"file://{tmp_path}/folder"),
        (wrong, fs.cat, "bucket/set/*"),
        *[(wrong, call, "bucket/set", "bucket/to") for call in (fs.copy, fs.mv, fs.cp_file)],
        (wrong, fs.mv, ["bucket/set"], ["bucket/to"]),
        *[(wrong, call, "bucket/set", "to") for call in (fs.get, fs.get_file)],
        *[(wrong, call, "folder", "bucket/to") for call in (fs.put, fs.put_file)],
        (wrong, fs.put, ["folder"], ["bucket/to"]),
        *[(absent, call, "bucket/absent") for call in (fs.rm, fs.rm_file, fs.rmdir)],
        (absent, fs.mv, "bucket/absent", "bucket/absent"),
        (absent, fs.copy, ["bucket/file", "bucket/absent"], "bucket/to/", True),
        (absent, fs.put, "empty", "bucket/to", True),
        *[("local path", call, "bucket/file", "s3://bucket/to") for call in (fs.get, fs.get_file)],
        *[("local path", call, "s3://bucket/file", "bucket/to") for call in (fs.put, fs.put_file)],
        ("names a folder", fs.pipe, "bucket/set/", b"x"),
        ("names a folder", fs.open, "bucket/set/", "wb"),
        ("names a folder", fs.put_file, "folder/sub/x", "bucket/set/"),
        ("cannot be set", fs.touch, "bucket/file", False),
        ("only read", fs.mv, f"{scripted.endpoint}/bucket/file", "bucket/to"),
        ("no transaction", fs.end_transaction),
    ]:
        with pytest.raises(safeclient.SafeClientError, match=words):
            call(*arguments)
    assert (stored(scripted), on_disk(tmp_path)) == (objects, local)
    assert sorted(os.listdir()) == ["empty", "folder"]


def test_an_argument_is_honoured_or_refused(scripted, fs, tmp_path):
    fs.pipe({"bucket/s/a1": b"1", "bucket/s/ab/c": b"22", "bucket/s/b": b"333"})
    make(tmp_path, {"a1": b"1", "ab/c": b"22", "b": b"333"})
    for root in "bucket/s", f"file://{tmp_path}":
        assert fs.find(root, prefix="a") == [f"{root}/a1", f"{root}/ab/c"]
        assert fs.find(root, 1, True, prefix="a") == [f"{root}/a1", f"{root}/ab"]
        assert (fs.find(root, prefix="ab/c"), fs.du(root, prefix="a")) == ([f"{root}/ab/c"], 3)
    with pytest.raises(FileExistsError):
        fs.makedirs("bucket/s", exist_ok=False)
    fs.copy(["bucket/s/ab"], ["bucket/new"], recursive=True)
    fs.copy("bucket/s/b", "bucket/s/b", ContentType="a/b")
    assert (stored(scripted)["new/c"], scripted.requests[-1].operation) == (b"22", "copy")
    for call in fs.info, fs.exists, fs.ls, fs.find, fs.glob, fs.du, fs.rm, fs.cat, fs.open:
        for name in "version_id", "versions", "IfMatch":
            with pytest.raises(InvalidArgumentError, match=name):
                call("bucket/s/b", **{name: "1"})
    for call in fs.cat, fs.walk, lambda path, **more: fs.copy(path, "bucket/to", **more):
        with pytest.raises(InvalidArgumentError, match="on_error"):
            call("bucket/s/b", on_error="skip")
    fs.get_file("bucket/s/b", None, outfile=(file := io.BytesIO()))
    assert file.getvalue() == b"333"
    denied, errors = faults.error(403, "AccessDenied"), []
    scripted.always(lambda r, reply: r.query.get("prefix") == "s/ab/" and denied(r, reply))
    assert (len(list(fs.walk("bucket/s", on_error=errors.append))), len(errors)) == (1, 1)


def test_no_listing_is_older_than_its_call(scripted):
    fs = FileSystem(use_listings_cache=True, listings_expiry_time=600)
    scripted.put("set/old", b"1")
    assert fs.ls("bucket/set") == fs.glob("bucket/set/*") == ["bucket/set/old"]
    copy = pickle.loads(pickle.dumps(fs))
    del scripted.objects["bucket", "set/old"]
    scripted.put("set/new", b"22")
    for each in fs, copy:
        assert each.ls("bucket/set") == each.glob("bucket/set/*") == ["bucket/set/new"]
        assert (each.exists("bucket/set/old"), each.du("bucket/set")) == (False, 2)


@pytest.mark.parametrize("others", [0, 300])
def test_a_folder_anywhere_in_a_long_list_is_refused(scripted, fs, others):
    names = [f"bucket/many/{number}" for number in range(70)]
    for key in [*(f"many/{n}" for n in range(70)), "few/z/a", *(f"few/{n}" for n in range(others))]:
        scripted.put(key, b"x")
    with pytest.raises(safeclient.InvalidArgumentError, match="few/z' is a folder"):
        fs.rm([*names, "bucket/few/gone", "bucket/few/z"])
    assert len(stored(scripted)) == 71 + others
    before = len(scripted.requests)
    fs.rm(names)
    assert (len(stored(scripted)), len(scripted.requests) - before) == (1 + others, 2)
    with pytest.raises(FileNotFoundError):
        fs.rm(names)


@pytest.mark.parametrize("search", ["find", "glob"])
def test_what_a_search_found_behind_a_link_is_not_removed(fs, tmp_path, search):
    make(tmp_path, {"data/a": b"a", "run/own": b"own"})
    (tmp_path / "run/link").symlink_to(tmp_path / "data")
    run = f"file://{tmp_path}/run"
    found = fs.find(run) if search == "find" else fs.glob(f"{run}/**")
    for call in (
        lambda: fs.rm(found, recursive=True),
        lambda: fs.rm_file(f"{run}/link/a"),
        lambda: fs.mv(found, f"file://{tmp_path}/new/"),
    ):
        with pytest.raises(safeclient.InvalidArgumentError, match="behind the link"):
            call()
    assert (tmp_path / "data/a").exists() and (tmp_path / "run/own").exists()
    fs.rm(fs.find(f"{run}/link"))  # here the caller has named the link
    assert not (tmp_path / "data/a").exists()


def test_a_long_list_is_removed_from_any_store(root):
    fs = FileSystem()
    root = root.rstrip("/") if "://" in root else f"file://{root.rstrip('/')}"
    names = [f"{root}/.{number}" for number in range(70)]
    fs.pipe(dict.fromkeys([names[0], f"{root}/.z/a"], b"x"))
    with pytest.raises(safeclient.InvalidArgumentError, match="is a folder"):
        fs.rm([*names, f"{root}/.z"])
    fs.rm(names)
    assert len(fs.find(root)) == 1


@pytest.mark.parametrize("cache_blocks", [False, True])
def test_an_index_that_is_no_integer_is_refused(scripted, tmp_path, cache_blocks):
    fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path, "1mb"))
    files, url = FileSystem(fetcher, cache_blocks=cache_blocks), scripted.put("key", b"data")
    with pytest.raises(InvalidArgumentError, match="must be integers"):
        files.cat_file(url, 1.0, 2)
    [error] = files.cat_ranges([url], [0], [2.0])
    assert isinstance(error, InvalidArgumentError)
