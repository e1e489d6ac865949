"""The stored form of Trainer's checkpoints, with no Trainer."""

import itertools
import json
import os
import shutil
import zlib
from pathlib import Path

import pytest

import safeclient
from safeclient.torch._checkpoint.folder import Folder
from safeclient.transformers import _saves
from safeclient.transformers._disks import Disks
from safeclient.transformers._part import Part
from safeclient.transformers._ranks import Ranks
from safeclient.transformers._restore import _choose, restore
from safeclient.transformers._saves import Catalog, Save

RUN = "0000000a"
SAMPLE = Path(__file__).parent / "run-v1"  # never edit it


class Killed(BaseException):
    pass


@pytest.fixture
def store(tmp_path):
    orders = itertools.count(1)

    def store(url, step, best=None, parts=(0, 1), run=RUN):
        root, save = Folder(url, None), Save(_saves.new_id(next(orders)), run, step, 2)
        is_nested = _saves.is_occupied(root, step)
        for number in parts:
            source, name = tmp_path / save.id, ["weights", "shards/1"][number]
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).write_text(save.id)
            part = Part(save, number, is_nested, best)
            part.hold(source, [name], tmp_path / "links")
            assert part.store(root)
        return save

    return store


def whole(url, run=RUN):
    return [save for save, _ in Catalog(Folder(url, None)).whole(run)]


def names_under(url):
    return {info.url.removeprefix(f"{url}/") for info in safeclient.Fetcher().list(f"{url}/")}


def test_a_prune_keeps_the_latest_the_best_and_all_that_is_not_the_runs(root, store):
    url = f"{root.rstrip('/')}/run"
    foreign = {"checkpoint-1/weights", "checkpoint-4/notes", "final/weights", "checkpoint-x/a"}
    other_run, best = store(url, 9, run="0000000b"), store(url, 2)
    store(url, 4), store(url, 6), store(url, 7, parts=[1])
    for name in foreign:
        safeclient.Fetcher().put(f"{url}/{name}", b"theirs")
    again, latest, live = store(url, 6), store(url, 8, best=2), store(url, 3, parts=[0])
    Catalog(Folder(url, None)).prune(RUN, 2)
    assert whole(url) == [latest, again, best]
    assert Catalog(Folder(url, None)).saves == [live, latest, again, best, other_run]
    assert len(names_under(url) - foreign) == 4 * 6 + 3
    assert {safeclient.Fetcher().get(f"{url}/{name}") for name in foreign} == {b"theirs"}


def test_a_rollback_keeps_its_own_line_and_then_drops_the_abandoned_one(tmp_path, store):
    url = str(tmp_path / "run")
    start, abandoned, new = store(url, 2), store(url, 10), store(url, 4)
    Catalog(Folder(url, None)).prune(RUN, 2)
    assert whole(url) == [new, abandoned, start]
    assert _choose(Catalog(Folder(url, None)), None, None, {new: "damaged"}, True)[0] == start
    newer = store(url, 6)
    Catalog(Folder(url, None)).prune(RUN, 2)
    assert whole(url) == [newer, new]


def test_half_a_copy_is_no_first_run_and_no_silent_rollback(tmp_path, store):
    def latest(url=tmp_path / "run"):
        return _choose(Catalog(Folder(url, None)), None, None, {}, True)

    url = str(tmp_path / "run")
    store(url, 2, parts=[0]), store(url, 2, parts=[1], run="0000000b")
    assert latest() is None
    store(url, 4, parts=[0])
    with pytest.raises(safeclient.IntegrityError, match="copy is under way"):
        latest()
    save = store(url, 6)
    safeclient.Fetcher().put(f"{url}/checkpoint-8/shards/1", b"")
    with pytest.raises(safeclient.TransferError, match=r"checkpoint-8 was not .*download\(6\)"):
        latest()
    assert _choose(Catalog(Folder(url, None)), 6, None, {}, True)[0] == save
    os.utime(f"{url}/checkpoint-8/shards/1", (0, 0))  # the run has saved since it came
    assert latest()[0] == save
    with pytest.raises(safeclient.InvalidArgumentError, match="is one checkpoint"):
        latest(f"{url}/checkpoint-6")


def test_a_local_file_is_used_only_if_it_has_the_stored_bytes(root, tmp_path):
    def record(data):
        return data + zlib.crc32(data).to_bytes(4, "little")

    stored, folder = Folder(f"{root.rstrip('/')}/run", None), tmp_path / "out/checkpoint-1"
    files = {"edited": record(b"saved"), "same": b"same", "empty": b""}
    folder.mkdir(parents=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    part = Part(Save(_saves.new_id(1), RUN, 1, 1), 0, False, None)
    part.hold(folder, list(files), tmp_path / "links")
    assert part.store(stored)
    assert zlib.crc32(record(b"other")) == zlib.crc32(files["edited"])
    (folder / "edited").write_bytes(record(b"other"))
    inode = (folder / "same").stat().st_ino
    restore(stored, Disks(Ranks(), folder.parent), None)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == files
    assert (folder / "same").stat().st_ino == inode


def test_a_large_file_that_the_disk_has_is_not_read_from_s3(bucket, tmp_path):
    stored, folder = Folder(bucket.url("run"), None), tmp_path / "out/checkpoint-1"
    folder.mkdir(parents=True)
    (folder / "weights").write_bytes(bytes(9 * 2**20))
    part = Part(Save(_saves.new_id(1), RUN, 1, 1), 0, False, None)
    part.hold(folder, ["weights"], tmp_path / "links")
    assert part.store(stored)
    before = safeclient.job_stats().bytes
    restore(stored, Disks(Ranks(), folder.parent), None)
    assert 0 < safeclient.job_stats().bytes - before < 2**20


def test_without_keep_only_replaced_saves_and_leftovers_go(tmp_path, store):
    url = str(tmp_path / "run")
    first, _, _ = store(url, 1), store(url, 2), store(url, 3, parts=[0])
    again, last = store(url, 2), store(url, 4)
    Catalog(Folder(url, None)).prune(RUN, None)
    assert Catalog(Folder(url, None)).saves == [last, again, first]
    assert not (tmp_path / "run/checkpoint-3").exists()


@pytest.mark.parametrize("fatal", range(3))
def test_a_killed_prune_leaves_no_broken_save_and_the_next_finishes_it(tmp_path, store, fatal):
    url, calls = str(tmp_path / "run"), itertools.count()

    class Dying(safeclient.Fetcher):
        def delete(self, urls):
            if next(calls) == fatal:
                super().delete(sorted(urls)[:1])
                raise Killed
            super().delete(urls)

    _, last = store(url, 1), store(url, 2)
    with pytest.raises(Killed):
        Catalog(Folder(url, Dying())).prune(RUN, 1)
    assert Catalog(Folder(url, None)).committed == [last]
    Catalog(Folder(url, None)).prune(RUN, 1)
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["checkpoint-2"]


def test_a_prune_aborts_the_parts_of_a_killed_upload(bucket, store):
    url, client = bucket.url("run"), safeclient.client("s3")
    _saves.begin_part(Folder(url, None), Save(_saves.new_id(0), RUN, 1, 1), 0, False, ["large"])
    for name in "large", "theirs":
        client.create_multipart_upload(Bucket=bucket.name, Key=f"run/checkpoint-1/{name}")
    store(url, 2)
    Catalog(Folder(url, None)).prune(RUN, None)
    for name, count in ("large", 0), ("theirs", 1):
        found = client.list_multipart_uploads(Bucket=bucket.name, Prefix=f"run/checkpoint-1/{name}")
        assert len(found.get("Uploads", [])) == count


def test_a_save_that_chose_the_same_folder_stops_and_its_removal_spares_the_other(tmp_path, store):
    url = str(tmp_path / "run")
    first = store(url, 1)
    with pytest.raises(safeclient.AlreadyExistsError, match="Another job"):
        _saves.begin_part(
            Folder(url, None), Save(_saves.new_id(0), RUN, 1, 1), 0, False, ["weights"]
        )
    Catalog(Folder(url, None)).prune(RUN, None)
    assert Catalog(Folder(url, None)).saves == whole(url) == [first]


def test_the_frozen_sample_opens():
    found = [(save.step, manifest) for save, manifest in Catalog(Folder(SAMPLE, None)).whole(RUN)]
    files = dict.fromkeys(["trainer_state.json", "shards/1"], (3, zlib.crc32(b"{}\n")))
    assert found == [(2, (True, 2, files)), (2, (False, None, files))]


@pytest.mark.parametrize(
    "change", [{"files": {"../../outside": [0, 0]}}, {"files": 1}, {"version": 2}]
)
def test_a_mark_that_cannot_be_trusted_is_not_followed(tmp_path, change):
    url = shutil.copytree(SAMPLE, tmp_path / "run")
    (tmp_path / "outside").touch()
    for mark in url.glob(f"checkpoint-2/safeclient-{RUN}-000000000001*"):
        mark.write_text(json.dumps(json.loads(mark.read_text()) | change))
    if "version" in change:
        with pytest.raises(ValueError, match="newer safeclient"):
            whole(url)
    else:
        assert len(whole(url)) == 1
        Catalog(Folder(url, None)).prune(RUN, 1)
        assert (tmp_path / "outside").exists()
