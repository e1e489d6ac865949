"""`sync`: what it copies, and what it must never lose."""

import itertools
import os
import pickle
import shutil
import zlib
from pathlib import Path

import pytest

import safeclient
from safeclient import InvalidArgumentError, NotFoundError, SafeClientError
from safeclient._fetcher.folders.plan import make_plan
from testbed import faults

FILES = {"a": b"1", "b/c d+é%41": b"22", "b/empty": b"", "large": bytes(300_000)}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def settled(monkeypatch):
    """Files count as old at once."""
    monkeypatch.setattr("safeclient._fetcher.folders.tree._COARSEST_FILE_TIME", -60)


def fill(folder, files):
    for name, data in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return folder


def files_in(root):
    fetcher, root = safeclient.Fetcher(), str(root).removesuffix("/") + "/"
    return {each.url.removeprefix(root): fetcher.get(each.url) for each in fetcher.list(root)}


def edit_unseen(path):
    """Its size and time stay as they were."""
    before, data = os.stat(path), Path(path).read_bytes()
    Path(path).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def sync(*arguments, **named):
    return safeclient.Fetcher().sync(*arguments, **named)


def failures_of(*arguments, **named):
    with pytest.raises(SafeClientError) as caught:
        sync(*arguments, **named)
    return set(caught.value.failures)


def test_only_what_differs_is_copied(root):
    def along_the_chain():
        results = [sync(*pair, delete=True) for pair in itertools.pairwise(chain)]
        assert files_in("out") == files_in("in")
        assert results[0] == results[1] == results[2]
        return results[0].copied, results[0].deleted, results[0].unchanged

    chain = fill("in", FILES), root + "run", root + "copy/", Path("out")
    safeclient.Fetcher().put(root + "run-2/kept", b"x")
    assert along_the_chain() == (sorted(FILES), [], 0)
    assert along_the_chain() == ([], [], 4)
    edit_unseen("in/a"), edit_unseen("in/large"), os.remove("in/b/empty")
    assert along_the_chain() == (["a", "large"], ["b/empty"], 1)
    edit_unseen("out/a"), edit_unseen("out/large")
    assert sync(root + "copy", "out").copied == ["a", "large"]
    assert safeclient.Fetcher().exists(root + "run-2/kept")


def test_between_two_stores(s3_root, gs_root, az_root):
    sync(fill("in", FILES), s3_root)
    pairs = (s3_root, gs_root), (gs_root, az_root), (az_root, s3_root + "back")
    for expected in sorted(FILES), []:
        assert [sync(*pair, exclude="back").copied for pair in pairs] == [expected] * 3
    edit_unseen("in/large"), sync("in", s3_root)
    assert [sync(*pair, exclude="back").copied for pair in pairs] == [["large"]] * 3
    assert files_in(s3_root + "back") == files_in("in")


def test_the_hub_is_a_source_only(hub):
    hub.add("datasets/owner/name", "data/a", b"123")
    url = "hf://datasets/owner/name"
    assert [sync(url, "out").copied for _ in range(2)] == [["data/a"], []]
    with pytest.raises(InvalidArgumentError, match="only read"):
        sync("out", url)


@pytest.mark.parametrize("checksum", ["crc32", None])
@pytest.mark.parametrize("size", [10, 300_000])
def test_an_edit_is_seen_with_any_kind_of_proof(scripted, settled, size, checksum):
    old, new = bytes(size), bytes(size - 1) + b"x"
    for data in old, new, old:
        scripted.put("set/a", data, checksum)
        assert [sync("s3://bucket/set", "out").copied for _ in range(2)] == [["a"], []]
        assert files_in("out") == {"a": data}
    scripted.forget()
    assert sync("s3://bucket/set", "out").unchanged == 1
    assert len(scripted.requests) == 1  # the listing
    edit_unseen("out/a")
    assert sync("s3://bucket/set", "out").copied == ["a"]


def test_an_edit_that_keeps_the_crc_is_seen(bucket):
    def records(letter):
        return (letter * 4092 + zlib.crc32(letter * 4092).to_bytes(4, "little")) * 100

    assert zlib.crc32(records(b"a")) == zlib.crc32(records(b"b"))
    for letter in b"a", b"b":
        chain = fill("in", {"f": records(letter)}), bucket.url("one"), bucket.url("two"), "out"
        assert [sync(*pair).copied for pair in itertools.pairwise(chain)] == [["f"]] * 3
    assert files_in("out") == files_in("in")


def test_another_machine_compares_an_upload_in_parts_without_a_download(bucket):
    fetcher = safeclient.S3Fetcher()
    fetcher.sync(fill("in", {"weights": bytes(17 * 2**20)}), bucket.url())
    assert "-" in fetcher.stat(bucket.url("weights")).etag
    shutil.rmtree("cache", ignore_errors=True)
    before = fetcher.stats().bytes
    assert fetcher.sync("in", bucket.url()).unchanged == 1
    assert fetcher.stats().bytes - before < 2**20
    edit_unseen("in/weights")
    assert fetcher.sync("in", bucket.url(), dry_run=True).copied == ["weights"]


def test_a_destination_that_is_an_object_is_refused(root):
    safeclient.Fetcher().put(root + "run", b"x")
    with pytest.raises(InvalidArgumentError, match="not a folder"):
        sync(fill("in", FILES), root + "run")


def test_a_whole_bucket_is_not_emptied_at_one_go(scripted):
    scripted.put("runs/x", b"1")
    with pytest.raises(InvalidArgumentError, match="whole bucket"):
        sync(fill("in", {"a": b"2"}), "s3://bucket/", delete=True)
    assert files_in("s3://bucket") == {"runs/x": b"1"}
    sync("in", "s3://bucket/")
    assert sync("in", "s3://bucket/", delete=True).deleted == ["runs/x"]


def test_a_whole_path_to_exclude_is_refused(tmp_path):
    fill(".", {"in/a": b"1", "out/logs/x": b"2"})
    for pattern in "out/logs", "./out/logs/", str(tmp_path / "out/logs"), "in/logs":
        with pytest.raises(InvalidArgumentError, match="write '/logs'"):
            sync("in", "out", True, exclude=pattern)
    assert sync("in", "out", True, exclude=["/logs", "out/absent"]).deleted == []


def test_an_excluded_file_in_the_way_fails_before_anything_is_deleted():
    fill(".", {"in/a": b"1", "out/a/x": b"2", "out/a/k.tmp": b"3"})
    for dry_run in True, False:
        assert failures_of("in", "out", True, exclude="*.tmp", dry_run=dry_run) == {"in/a"}
    assert sorted(files_in("out")) == ["a/k.tmp", "a/x"]


def test_a_sync_between_folders_counts_as_a_save():
    before = safeclient.job_stats()
    assert "copied=['a']" in repr(sync(fill("in", {"a": b"123"}), "out"))
    after = safeclient.job_stats()
    assert after.written_bytes - before.written_bytes >= 3
    assert after.save_wait_seconds > before.save_wait_seconds


def test_a_second_run_on_s3_only_lists_small_files(bucket, no_hedges):
    fetcher = safeclient.S3Fetcher()
    fetcher.sync(fill("in", {str(n): b"%d" % n for n in range(20)}), bucket.url())
    before = fetcher.stats().requests
    assert fetcher.sync("in", bucket.url()).unchanged == 20
    assert fetcher.stats().requests - before == 1


def test_a_file_that_may_change_within_its_time_is_not_noted(monkeypatch):
    monkeypatch.setattr("safeclient._fetcher.folders.tree._COARSEST_FILE_TIME", 3600)
    monkeypatch.setattr("safeclient._fetcher.folders.tree.file_etag", lambda status: "coarse")
    monkeypatch.setattr("safeclient._backends.local.file_etag", lambda status: "coarse")
    monkeypatch.setattr("safeclient._backends.local.is_still", lambda *_: True)
    assert sync(fill("in", {"a": b"1"}), fill("out", {"a": b"1"})).unchanged == 1
    edit_unseen("in/a")
    assert sync("in", "out").copied == ["a"]


def test_a_version_that_came_after_the_listing_is_not_noted_as_the_listed_one(scripted, settled):
    scripted.put("set/a", b"old")
    scripted.then(lambda request, reply: scripted.put("set/a", b"new"))
    sync("s3://bucket/set", fill("out", {"a": b"new"}))
    scripted.put("set/a", b"old")
    sync("s3://bucket/set", "out")
    assert files_in("out") == {"a": b"old"}


def test_a_file_that_changed_after_the_listing_is_not_noted_as_the_listed_one(bucket, monkeypatch):
    def edit_and_plan(*arguments):
        Path("in/a").write_bytes(b"2")
        os.utime("in/a", (1, 1))
        return make_plan(*arguments)

    bucket.put("a", b"2")
    monkeypatch.setattr("safeclient._fetcher.folders.sync.make_plan", edit_and_plan)
    assert sync(fill("in", {"a": b"1"}), bucket.url()).copied == ["a"]


def test_a_missing_or_empty_source_deletes_nothing(root):
    fill("out", FILES), os.mkdir("unmounted")
    safeclient.Fetcher().put(root + "run-2/a", b"x")
    for source in root + "run", "unmounted":
        with pytest.raises(NotFoundError, match="no files"):
            sync(source, "out", delete=True)
    assert files_in("out") == FILES


def test_nothing_is_deleted_after_a_failure(scripted, monkeypatch):
    def scandir(path, real=os.scandir):
        return real("/dev/null" if str(path).endswith("closed") else path)

    scripted.put("set/a", b"1"), scripted.put("set/b", b"2"), fill("out", {"b": b"old"})
    scripted.page_size, denial = 1, faults.error(403, "AccessDenied")
    scripted.always(
        lambda request, reply: "continuation-token" in request.query and denial(request, reply)
    )
    with pytest.raises(safeclient.AccessDeniedError):
        sync("s3://bucket/set", "out", delete=True)
    assert files_in("out") == {"b": b"old"}

    scripted.always(faults.on_key("set/a", denial))
    fill("out", {"extra": b""})
    assert failures_of("s3://bucket/set", "out", delete=True) == {"s3://bucket/set/a"}
    assert files_in("out") == {"b": b"2", "extra": b""}

    (
        fill("in", {"closed/a": b"1", "new": b"2"}),
        os.symlink("gone", "in/extra"),
        os.mkfifo("in/pipe"),
    )
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        assert failures_of("in", "out", delete=True) == {"in/closed/", "in/extra", "in/pipe"}
        assert files_in("out") == {"b": b"2", "extra": b"", "new": b"2"}
        assert sync("in", "out", True, exclude=["closed/", "{extra,pipe}"]).deleted == ["b"]


def test_folders_that_overlap_are_refused(scripted):
    fill("data", {"a": b"1", "sub/b": b"2"}), fill("linked", {"c": b"3"})
    os.symlink("data", "alias"), os.symlink("../data/a", "linked/link")
    pairs = [("data", "data/"), ("data", "alias/new"), ("data/sub", "data"), ("linked", "data")]
    pairs += [("s3://bucket/a", "s3a://bucket/a/b"), ("s3://bucket/a", "s3://bucket")]
    fill("other", {"d": b"4"}), fill("by-way-of", {"e": b"5"})
    os.symlink("../other", "data/latest"), os.symlink("../data/latest/d", "by-way-of/link")
    pairs += [("data/latest", "data"), ("by-way-of", "data")]
    for source, destination in pairs:
        with pytest.raises(InvalidArgumentError, match=r"lies in|leads to"):
            sync(source, destination, delete=True)
    os.remove("data/latest")
    assert files_in("data") == {"a": b"1", "sub/b": b"2"}


def test_keys_and_links_never_lead_out_of_the_destination(scripted):
    bad = ["../escaped", "/rooted", "a//b", "link/new", "both", "data/", ".safeclient-staging/a"]
    for key in *bad, "both/a", "file", "marked/a":
        scripted.put(f"set/{key}", b"new")
    for marker in "set/", "set/marked", "set/folder/":
        scripted.put(marker, b"")
    fill("other", {"file": b"old"}), os.mkdir("out")
    os.symlink("../other", "out/link"), os.symlink("../other/file", "out/file")
    assert failures_of("s3://bucket/set", "out", True) == {f"s3://bucket/set/{key}" for key in bad}
    assert sync("s3://bucket/set/marked", "out", delete=True).deleted == [
        "both/a",
        "file",
        "link",
        "marked/a",
    ]
    assert (files_in("other"), os.listdir("out")) == ({"file": b"old"}, ["a"])
    assert not os.path.exists("escaped")
    assert "s3://bucket/set/../escaped" in failures_of("s3://bucket/set", "s3://bucket/copy")


def test_a_link_to_a_folder_is_neither_written_through_nor_replaced():
    fill(".", {"in/link/a": b"new", "other/a": b"old"}), os.mkdir("out")
    os.symlink("../other", "out/link")
    assert failures_of("in", "out", delete=True) == {"in/link/a"}
    assert (os.path.islink("out/link"), files_in("other")) == (True, {"a": b"old"})


def test_a_file_becomes_a_folder_only_with_delete(root):
    root += "run"
    first, second = {"a": b"1", "b/c/d": b"2"}, {"a/x": b"3", "b": b"4"}
    sync(fill("first", first), root)
    assert failures_of(fill("second", second), root) == {"second/a/x", "second/b"}
    assert files_in(root) == first
    assert sync("second", root, delete=True).deleted == ["a", "b/c/d"]
    assert files_in(root) == second


@pytest.mark.parametrize(
    "glob, left_out",
    [
        ("*.tmp", ["a.tmp", "b/c.tmp"]),
        ("/*.tmp", ["a.tmp"]),
        ("logs", ["b/logs", "logs/d"]),
        ("logs/", ["logs/d"]),
        ("b/*", ["b/c.tmp", "b/logs"]),
    ],
)
def test_what_is_excluded_is_neither_copied_nor_deleted(glob, left_out):
    files = dict.fromkeys(["a.tmp", "b/c.tmp", "b/logs", "logs/d"], b"1")
    assert sync(fill("in", files), "out", exclude=glob).copied == sorted(files.keys() - left_out)
    sync(fill("other", {"new": b""}), "in", delete=True, exclude=[glob])
    assert sorted(files_in("in")) == [*left_out, "new"]


def test_a_dry_run_changes_nothing_and_the_real_one_tells_its_progress(settled):
    fill("in", {"a": b"1", "b": b"22", "c": b"3"}), fill("out", {"c": b"3", "d": b""})
    planned, seen = sync("in", "out", True, dry_run=True), []
    assert (sorted(os.listdir()), sorted(os.listdir("out"))) == (["in", "out"], ["c", "d"])
    assert sync("in", "out", True, on_progress=lambda *both: seen.append(both)) == planned
    assert pickle.loads(pickle.dumps(planned)) == safeclient.SyncResult(["a", "b"], ["d"], 1, 3)
    assert seen == [(1, 3), (3, 3)]


def test_it_drops_cached_copies(root):
    fetcher = safeclient.Fetcher(cache=safeclient.Cache("objects", "1mb", revalidate_after=None))
    for data in b"1", b"2":
        fetcher.sync(fill("in", {"a": data}), root)
        assert fetcher.get(root + "a") == data


@pytest.mark.parametrize(
    "arguments, named",
    [
        (("in", "out", "no"), {}),
        (("in", ""), {}),
        (("in", None), {}),
        (("in/a", "out"), {}),
        (("in", "file"), {}),
        (("in", Path("s3://bucket/a")), {}),
        (("https://127.0.0.1:9/a?sig=secret", "out"), {}),
        (("in", "out"), {"exclude": [3]}),
        (("in", "out"), {"exclude": ""}),
        (("in", "out"), {"on_progress": True}),
    ],
)
def test_bad_arguments_change_nothing(arguments, named):
    fill(".", {"in/a": b"1", "file": b""})
    for fetcher in safeclient.Fetcher(), safeclient.S3Fetcher():
        with pytest.raises(InvalidArgumentError) as caught:
            fetcher.sync(*arguments, **named)
        assert "secret" not in str(caught.value)
    assert sorted(os.listdir()) == ["file", "in"]


def test_what_was_downloaded_is_not_read_again_until_it_is_edited(scripted):
    scripted.put("model/weights", bytes(300_000), checksum=None)
    scripted.objects["bucket", "model/weights"].etag = '"of-an-upload-in-parts"'
    assert sync("s3://bucket/model", "out").copied == ["weights"]
    scripted.forget()
    assert sync("s3://bucket/model", "out").unchanged == 1
    assert not [request for request in scripted.requests if request.key]
    for _ in range(2):
        edit_unseen("out/weights")
        assert sync("s3://bucket/model", "out").copied == ["weights"]


@pytest.mark.parametrize("size", [100, 5000])
def test_what_was_uploaded_is_not_compared(scripted, settled, small_upload_parts, size):
    sync(fill("in", {"weights": bytes(size)}), "s3://bucket/model")
    scripted.forget()
    assert sync("in", "s3://bucket/model").unchanged == 1
    assert not [request for request in scripted.requests if request.key]
    scripted.put("model/weights", b"x" * size)
    assert sync("in", "s3://bucket/model").copied == ["weights"]
