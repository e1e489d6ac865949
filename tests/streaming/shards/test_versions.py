"""A job reads the data as it was when the job began, or raises; and what that costs."""

# ruff: noqa: E402
import collections
import copy
import hashlib
import json
import os
import pickle
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

streaming = pytest.importorskip("streaming")

import torch.distributed as dist

import safeclient
from safeclient import ObjectChangedError
from safeclient.streaming import Stream, StreamingDataset, install
from safeclient.streaming._versions import snapshot, source, stamps
from safeclient.streaming._versions.record import Record
from testbed import faults
from testbed.environment import DEAD_ENDPOINT
from testbed.scripted import ScriptedS3
from tests.streaming.support import (
    FORK,
    PATIENCE,
    RECORD,
    Child,
    disk_use,
    epoch,
    file_arguments,
    first_in_short,
    in_child,
    loader,
    on_ranks,
    serve,
    wait_until,
    write_files,
)
from tests.torch.support import a_minute_ago
from tests.zygote import preloaded

COUNT = 48
URL = "s3://bucket/data"
CHANGED = "data has changed"

pytestmark = pytest.mark.usefixtures("no_stalls")


def written(version, count=COUNT, width=100, writer="MDSWriter", parts=0, **options):
    """A new folder with about six shards. Without hashes or zips, every version has one index."""
    folder = Path(tempfile.mkdtemp())
    columns = {"id": "int", "version": "int", "text": "str"}
    for part in range(parts or 1):
        out = str(folder / f"part{part}" if parts else folder)
        with getattr(streaming, writer)(out=out, columns=columns, size_limit=1200, **options) as w:
            for number in range(part, count, parts or 1):
                w.write({"id": number, "version": version, "text": "x" * width})
    if parts:
        streaming.base.util.merge_index(str(folder), keep_local=True)
    return folder


def versions(samples):
    samples = list(samples)
    assert len({sample["id"] for sample in samples}) == len(samples)
    return dict(collections.Counter(sample["version"] for sample in samples))


def copying(remote, local, timeout):
    shutil.copy(remote, local)


def refuse_listings(request, reply):
    if "list-type" in request.query:
        faults.error(403, "AccessDenied")(request, reply)


def gets(server):
    """The keys that were asked for, listings apart."""
    return sorted(request.key for request in server.requests if "list-type" not in request.query)


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


@pytest.fixture
def make(local):
    defaults = {"remote": URL, "local": local, "batch_size": 4}
    return lambda **arguments: StreamingDataset(**defaults | arguments)


@pytest.fixture
def publish(scripted):
    def publish(version, **options):
        scripted.objects.clear()
        serve(scripted, folder := written(version, **options))
        scripted.requests.clear()
        return folder

    return publish


@pytest.fixture
def folder(tmp_path):
    """A remote that is a local folder, and the function that writes it anew."""

    def rewrite(version, **options):
        shutil.copytree(written(version, **options), tmp_path / "remote", dirs_exist_ok=True)
        return tmp_path / "remote"

    return rewrite


@pytest.mark.parametrize(
    "options, arguments",
    [
        pytest.param({}, {}, id="core"),
        ({}, {"cache_limit": "8kb"}),
        ({"compression": "zstd"}, {}),
        ({"compression": "gz"}, {"keep_zip": True}),
        ({"hashes": ["sha1"]}, {"validate_hash": "sha1"}),
        ({"parts": 3}, {}),
        ({"writer": "JSONWriter"}, {}),
        ({"writer": "CSVWriter", "compression": "zstd"}, {}),
    ],
)
def test_the_next_job_reads_new_data_and_fetches_nothing_unchanged(
    publish, make, scripted, local, options, arguments
):
    for version, count, width in (1, COUNT, 100), (2, COUNT, 100), (3, 20, 80):
        source = publish(version, count=count, width=width, **options)
        assert versions(make(**arguments)) == {version: count}
    assert {path.name.split(".")[1] for path in local.rglob("shard*")} == {
        path.name.split(".")[1] for path in source.rglob("shard*")
    }
    scripted.requests.clear()
    dataset = make(**arguments)
    assert versions(epoch(loader(dataset))) == {3: 20}
    assert (len(scripted.requests), gets(scripted)) == (1, [])
    assert dataset.cache_usage == disk_use(local)


def test_a_new_version_can_have_the_same_index():
    assert len({(written(n) / "index.json").read_bytes() for n in (1, 2)}) == 1


def test_only_the_shard_that_changed_is_downloaded(publish, make, scripted):
    publish(1)
    list(make())
    scripted.put("data/shard.00002.mds", (written(2) / "shard.00002.mds").read_bytes())
    scripted.requests.clear()
    dataset = make()
    assert versions(dataset)[2] == dataset.shards[2].samples
    assert gets(scripted) == ["data/shard.00002.mds"]


def test_every_store_gives_new_data_and_one_listing_for_old(root, make):
    fetcher = safeclient.Fetcher()
    for version in 1, 2:
        for path in written(version).iterdir():
            fetcher.upload_file(path, f"{root}set/{path.name}")
        assert versions(make(remote=f"{root}set", fetcher=fetcher)) == {version: COUNT}
    reader = safeclient.Fetcher()
    assert versions(make(remote=f"{root}set", fetcher=reader)) == {2: COUNT}
    assert reader.stats().requests == ("://" in root)


def test_the_hub_gives_new_data_and_one_listing_for_old(hub, make):
    for version in 1, 2, 2:
        for path in written(version).iterdir():
            hub.add("datasets/o/n", path.name, path.read_bytes())
        fetcher = safeclient.Fetcher()
        assert versions(make(remote="hf://datasets/o/n", fetcher=fetcher)) == {version: COUNT}
    assert fetcher.stats().requests == 1


@pytest.mark.parametrize("store", ["no right to list", "web", "other ETags in listings"])
def test_without_a_listing_each_file_gets_one_conditional_request(publish, make, scripted, store):
    statuses, arguments = [], {}

    def spoil(request, reply):
        if store == "no right to list":
            refuse_listings(request, reply)
        elif "list-type" in request.query:
            reply.body = bytes(reply.body).replace(b'<ETag>"', b'<ETag>"ff')
            reply.headers["Content-Length"] = len(reply.body)
        if "shard" in request.key:
            statuses.append(reply.status)

    if store == "web":
        arguments = {"remote": f"{scripted.endpoint}/bucket/data", "fetcher": safeclient.Fetcher()}
    scripted.always(spoil)
    for version in 1, 2:
        publish(version)
        assert versions(make(**arguments)) == {version: COUNT}
    statuses.clear()
    dataset = make(**arguments)
    assert versions(epoch(loader(dataset))) == {2: COUNT}
    assert statuses == [304] * dataset.num_shards
    dataset.evict_shard(1)
    publish(3)
    with pytest.raises(ObjectChangedError, match=CHANGED):
        list(dataset)


def test_a_server_without_etags_is_read_anew(publish, make, scripted):
    scripted.always(faults.header("ETag", None))
    arguments = {"remote": f"{scripted.endpoint}/bucket/data", "fetcher": safeclient.Fetcher()}
    for version in 1, 2:
        publish(version)
        assert versions(make(**arguments)) == {version: COUNT}


def test_a_listing_is_left_where_other_files_outnumber_the_shards(
    publish, make, scripted, monkeypatch
):
    monkeypatch.setattr(source, "_ENTRIES_AT_LEAST", 0)
    publish(1, parts=2)
    scripted.page_size = 100
    for number in range(2000):
        scripted.put(f"data/clips/{number}", b"")
    list(make())
    scripted.requests.clear()
    assert versions(make()) == {1: COUNT}
    assert len(scripted.requests) <= 4 and gets(scripted) == ["data/index.json"]


def test_each_stream_and_split_is_checked_by_its_own_setting(scripted, local):
    def read(version):
        for split in "abc":
            serve(scripted, written(version + 10 * "abc".index(split), count=16), f"data/{split}")
        streams = [
            streaming.Stream(remote=URL, local=str(local), split="a"),
            Stream(remote=URL, local=local),
            Stream(remote=URL, local=local, split="c", revalidate_after=None),
        ]
        return {each["version"] for each in StreamingDataset(streams=streams, split="b")[:]}

    assert read(1) == {1, 11, 21}
    assert read(2) == {2, 12, 21}


@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}])
def test_core_stock_classes_get_new_data_through_our_stream_or_install(publish, local, options):
    def with_our_stream():
        stream = Stream(remote=URL, local=local / "stream", keep_zip=True)
        return versions(streaming.StreamingDataset(streams=[stream], batch_size=4))

    def installed(**setting):
        install(**setting)
        return versions(streaming.StreamingDataset(remote=URL, local=str(local), batch_size=4))

    for version in 1, 2:
        publish(version, **options)
        assert in_child(with_our_stream) == in_child(installed) == {version: COUNT}
    publish(3, **options)
    assert in_child(lambda: installed(revalidate_after=None)) == {2: COUNT}


@pytest.mark.parametrize(
    "kind", first_in_short("StreamingOutsideGIWebVid", "StreamingOutsideDTWebVid")
)
def test_webvid_classes_get_current_files_under_install(scripted, tmp_path, kind):
    def job(**setting):
        install(**setting)
        dataset = getattr(streaming.multimodal, kind)(**arguments, batch_size=4)
        first, second = (
            {each["id"]: each["content"] for each in epoch(loader(dataset))} for _ in range(2)
        )
        assert first == second
        return first

    arguments = file_arguments(serve(scripted, write_files(tmp_path / "source", 8)), tmp_path)
    old = in_child(job)
    scripted.put("data/files/5.bin", b"fixed")
    scripted.requests.clear()
    assert in_child(lambda: job(revalidate_after=None)) == old and not scripted.requests
    assert in_child(job) == old | {5: b"fixed"}
    assert [each.key for each in scripted.requests if "Range" not in each.headers and each.key] == [
        "data/files/5.bin"
    ]
    assert len(gets(scripted)) == 8 + 1


def test_a_webvid_file_that_changes_under_the_job_raises(tmp_path):
    def job():
        with a_minute_ago():
            install()
            dataset = streaming.multimodal.StreamingOutsideGIWebVid(**arguments)
        (files / "files/3.bin").write_bytes(b"new")
        assert dataset[2]["content"]
        with pytest.raises(ObjectChangedError, match=CHANGED):
            dataset[3]

    files = write_files(tmp_path / "source", 8)
    os.utime(files / "files/2.bin", (10**9, 10**9))
    arguments = file_arguments(files, tmp_path)
    in_child(job)


@pytest.mark.parametrize(
    "options, keep_zip, is_provable",
    [
        ({}, False, True),
        ({"compression": "zstd"}, True, True),
        ({"compression": "zstd", "hashes": ["xxh64"]}, False, True),
        ({"compression": "zstd"}, False, False),
    ],
)
def test_a_folder_that_stock_filled_keeps_only_what_is_proven_current(
    publish, make, scripted, local, options, keep_zip, is_provable
):
    def stock(remote):
        arguments = {"local": str(local), "batch_size": 4, "keep_zip": keep_zip}
        return versions(streaming.StreamingDataset(remote=str(remote), **arguments))

    assert in_child(stock, publish(1, **options)) == {1: COUNT}
    assert versions(make(keep_zip=keep_zip)) == {1: COUNT}
    assert (gets(scripted) == ["data/index.json"]) == is_provable
    assert in_child(stock, "/nowhere") == {1: COUNT}  # what we leave is still stock's
    shutil.rmtree(local)
    in_child(stock, written(1, **options))
    publish(2, **options)
    assert versions(make(keep_zip=keep_zip)) == {2: COUNT}


def test_a_shard_that_another_program_wrote_over_is_not_trusted(publish, make, local):
    publish(1)
    list(make())
    shutil.copyfile(written(2) / "shard.00001.mds", local / "shard.00001.mds")
    assert versions(make()) == {1: COUNT}


def test_an_etag_of_parts_proves_a_file(tmp_path):
    parts = [bytes(8 * 2**20), b"rest"]
    (tmp_path / "file").write_bytes(b"".join(parts))
    etag = hashlib.md5(b"".join(hashlib.md5(part).digest() for part in parts)).hexdigest()
    assert stamps.matches_etag(tmp_path / "file", f"{etag}-2")
    assert not stamps.matches_etag(tmp_path / "file", etag)


@pytest.mark.parametrize("step", [10**9, None], ids=["whole seconds", "no times"])
def test_file_systems_with_coarse_times(folder, make, monkeypatch, step):
    utime, saved = os.utime, []

    def coarse(path, *arguments, ns=None, **named):
        if not (ns and ".safeclient-staging" in str(path)):
            utime(path, *arguments, **named, **({"ns": ns} if ns else {}))
        elif step:
            utime(path, ns=tuple(each // step * step for each in ns))

    monkeypatch.setattr(os, "utime", coarse)
    for version in 1, 2:
        remote = folder(version)
        assert versions(make(remote=remote)) == {version: COUNT}
    monkeypatch.setattr(snapshot, "save", lambda *given: saved.append(1) or source.save(*given))
    assert versions(make(remote=remote)) == {2: COUNT}
    assert not saved  # with no stamp, a shard is compared with the folder's file


@pytest.mark.parametrize("revalidate_after", ["once", 3600])
def test_another_remote_or_tenant_never_gets_the_first_ones_data(
    publish, make, scripted, revalidate_after
):
    def tenant(name):
        return safeclient.S3Fetcher(aws_access_key_id=name, aws_secret_access_key="secret")

    def by_tenant(request, reply):
        if "Credential=bob/" in request.headers["Authorization"]:
            vars(reply).update(vars(other.reply_to(request)))

    publish(1)
    with ScriptedS3() as other:
        serve(other, written(2))
        serve(scripted, written(3), "elsewhere")
        scripted.always(by_tenant)
        for arguments, version in [
            ({"fetcher": tenant("ann")}, 1),
            ({"fetcher": tenant("bob")}, 2),
            ({"fetcher": tenant("ann")}, 1),
            ({"fetcher": tenant("ann"), "remote": "s3://bucket/elsewhere"}, 3),
            ({"fetcher": safeclient.S3Fetcher(endpoint_url=other.endpoint)}, 2),
        ]:
            dataset = make(**arguments, revalidate_after=revalidate_after)
            assert versions(dataset) == {version: COUNT}
            del dataset


def test_a_role_that_may_only_list_gets_nothing_from_local(publish, make, scripted):
    publish(1)
    list(make())
    scripted.always(faults.on_key("data/index.json", faults.error(403, "AccessDenied")))
    with pytest.raises(PermissionError):
        make(fetcher=safeclient.S3Fetcher(aws_access_key_id="bob", aws_secret_access_key="secret"))


@pytest.mark.sampled
@pytest.mark.parametrize("options", [{}, {"width": 80}, {"count": 9}, {"compression": "zstd"}])
@pytest.mark.parametrize("is_evicted", [False, True])
def test_core_a_change_under_a_running_job_raises(publish, make, options, is_evicted):
    publish(1, **{name: options[name] for name in options.keys() & {"compression"}})
    dataset, seen = make(predownload=4), []
    if is_evicted:
        list(dataset)
        dataset.evict_shard(3)
    samples = iter(dataset)
    seen.append(next(samples))
    publish(2, **options)
    with pytest.raises(ObjectChangedError, match=CHANGED):
        for sample in samples:
            seen.append(sample)
    assert list(versions(seen)) == [1]
    assert list(versions(make())) == [2]


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@preloaded("frameworks")
def test_workers_read_the_version_that_their_rank_began_with(publish, make, method):
    publish(1)
    dataset = make()
    publish(2)
    with pytest.raises(ObjectChangedError, match=CHANGED):
        epoch(loader(dataset, 1, multiprocessing_context=method, timeout=360))  # it may import


def test_a_job_that_has_all_its_shards_goes_on_with_its_version(publish, make):
    publish(1)
    dataset = make()
    list(dataset)
    publish(2)
    assert versions(epoch(loader(dataset))) == versions(copy.deepcopy(dataset)) == {1: COUNT}


@pytest.mark.parametrize("is_stock", [False, True])
def test_a_second_job_is_refused_the_folder_of_a_running_one(publish, make, local, is_stock):
    def second():
        with pytest.raises(ObjectChangedError, match=r"running dataset.*another `local`"):
            make()

    def first():
        stream = Stream(remote=URL, local=local)
        kind = streaming.StreamingDataset if is_stock else StreamingDataset
        dataset = kind(streams=[stream], batch_size=4)
        list(dataset)
        has_read.set()
        assert is_refused.wait(PATIENCE)
        return versions(dataset)

    publish(1)
    has_read, is_refused = FORK.Event(), FORK.Event()
    with Child(first) as job:
        assert has_read.wait(PATIENCE)
        publish(2, count=20)
        second()
        is_refused.set()
        assert job.result() == {1: COUNT}
    assert versions(make()) == {2: 20}


def test_a_dataset_that_its_job_replaces_never_reads_the_new_shards(publish, make):
    publish(1)
    old = make()
    list(old)
    publish(2)
    new = make()
    for _ in range(2):
        assert versions(new) == {2: COUNT}
        with pytest.raises(ObjectChangedError, match=CHANGED):
            old[0]


def test_a_kill_at_any_rename_leaves_nothing_outdated_to_read(folder, make, local):
    def job(renames_left):
        def replace(*arguments, original=os.replace):
            original(*arguments)
            if not next(renames_left, 0):
                os.kill(os.getpid(), signal.SIGKILL)

        os.replace = replace
        Path.replace = lambda path, target: replace(path, target)
        make(remote=remote, keep_zip=True)[:]

    for step in range(5):
        remote = folder(2 * step, width=90 + step, compression="gz")
        with Child(job, iter([1] * step)) as child:
            wait_until(lambda: child.process.exitcode == -signal.SIGKILL)
        folder(2 * step + 1, width=90 + step, compression="gz")
        assert versions(make(remote=remote, keep_zip=True)) == {2 * step + 1: COUNT}


def test_a_nodes_ranks_and_workers_check_once(publish, make, scripted):
    def read(rank):
        return epoch(loader(make()))

    for version in 1, 2, 2:
        publish(version)
        first, second = on_ranks(read)
        assert versions(first + second) == {version: COUNT}
    assert len(scripted.requests) == 1


@pytest.mark.parametrize("per_node, store", [(2, "s3"), (1, "s3"), (1, "folder")])
def test_ranks_on_either_side_of_a_change_never_mix(
    publish, folder, make, scripted, local, per_node, store
):
    def write(version):
        if store == "folder":
            return folder(version)
        fetcher = safeclient.S3Fetcher()
        for path in written(version).iterdir():
            fetcher.upload_file(path, f"{URL}/{path.name}")
        return URL

    def read(rank):
        arguments = {"remote": remote, "local": local / str(rank // per_node)}
        if rank == 0:
            dataset = make(**arguments)
            dataset[:]
            write(2)
        dist.barrier()
        if rank == 1:
            dataset = make(**arguments)
        try:
            return list(versions(dataset))
        except ObjectChangedError as error:
            return CHANGED in str(error)

    remote = write(1)
    results = on_ranks(read, per_node=per_node)
    assert results == [[1], [1]] if per_node == 2 else results.count(True) == 1


def test_nodes_with_their_own_copies_of_the_data_agree(tmp_path, make):
    def read(rank):
        os.chdir(tmp_path / str(rank))
        return list(make(remote="data", local="local"))

    for rank in "01":
        shutil.copytree(written(1), tmp_path / rank / "data")
    first, second = on_ranks(read, per_node=1)
    assert versions(first + second) == {1: COUNT}


def test_core_a_stored_pickle_is_checked_at_its_first_use(publish, make, scripted):
    publish(1)
    dataset = make()
    list(dataset)
    stored = pickle.dumps(dataset)
    del dataset
    assert b"_versions." not in stored
    publish(2)
    dataset = pickle.loads(stored)
    assert not scripted.requests
    assert versions(epoch(loader(dataset))) == {2: COUNT}
    assert len(scripted.requests) - len(gets(scripted)) == 1
    publish(3, count=20)
    with pytest.raises(ObjectChangedError, match="pickled with"):
        pickle.loads(stored)[0]


def test_core_with_the_check_off_local_is_read_without_a_request(publish, make, scripted):
    publish(1)
    list(make(revalidate_after=None))
    assert len(scripted.requests) == len(set(gets(scripted)))
    publish(2)
    dataset = make(revalidate_after=None)
    assert versions(dataset) == versions(pickle.loads(pickle.dumps(dataset))) == {1: COUNT}
    assert not scripted.requests
    with pytest.raises(OSError, match="revalidate_after=None"):
        fetcher = safeclient.S3Fetcher(endpoint_url=DEAD_ENDPOINT)
        make(fetcher=fetcher, download_timeout=0.2, download_retry=1)


def test_a_young_check_is_trusted_until_it_proves_wrong(publish, make, scripted):
    publish(1)
    assert make()[0]["version"] == 1
    publish(2)
    dataset = make(revalidate_after=3600)
    assert dataset[0]["version"] == 1 and not scripted.requests
    with pytest.raises(ObjectChangedError):
        dataset[COUNT - 1]
    assert versions(make(revalidate_after=3600)) == {2: COUNT}
    publish(3)
    assert versions(make(revalidate_after=1e-6)) == {3: COUNT}


@pytest.mark.parametrize("build", [Stream, StreamingDataset])
def test_a_bad_setting_is_named(local, build):
    with pytest.raises(ValueError, match="revalidate_after must be"):
        build(local=local, revalidate_after="daily")


@pytest.mark.parametrize("hashes", [None, ["xxh64"]])
def test_a_downloader_without_versions_is_never_stale(folder, make, caplog, hashes):
    fetched = []

    def hook(remote, local, timeout):
        fetched.append(remote)
        shutil.copy(remote, local)

    for version in 1, 2:
        remote = folder(version, hashes=hashes)
        assert versions(make(remote=remote, download_file=hook)) == {version: COUNT}
    fetched.clear()
    first = make(remote=remote, download_file=hook)
    assert versions(first) == {2: COUNT}
    assert len(fetched) == 1 + first.num_shards * (not hashes)
    assert ("downloads the shards again" in caplog.text) == (not hashes)
    second = make(remote=remote, download_file=hook)
    list(second)
    fetched.clear()
    assert list(first) == list(second) and not fetched
    second.evict_shard(1)
    folder(3, hashes=hashes)
    with pytest.raises(ObjectChangedError, match=CHANGED):
        list(second)


@pytest.mark.parametrize("options", [{"width": 80}, {"width": 101}, {"hashes": ["sha1"]}])
def test_such_a_downloaders_healthy_shard_is_not_called_damaged(folder, make, options):
    hashes = options.get("hashes")
    arguments = {"download_file": copying, "validate_hash": hashes and "sha1", "download_retry": 1}
    dataset = make(remote=folder(1, hashes=hashes), **arguments)
    folder(2, **options)
    with pytest.raises(ObjectChangedError, match=CHANGED):
        list(dataset)


@pytest.mark.parametrize("has_remote", [False, True])
def test_a_hash_tells_a_touched_shard_from_a_changed_one(folder, make, has_remote):
    remote = folder(1, hashes=["xxh64"])
    dataset = make(remote=remote) if has_remote else make(remote=None, local=remote)
    os.utime(remote / "shard.00001.mds", (1, 1))
    assert versions(dataset) == {1: COUNT}


@pytest.mark.parametrize("way", ["no remote", "itself", "linked split", "linked part"])
def test_the_only_copy_is_never_touched_and_never_mixed(folder, make, local, way):
    def files():
        return {path: path.stat().st_mtime_ns for path in remote.rglob("*") if path.is_file()}

    remote = folder(1, parts=2)
    local.mkdir()
    (local / "remote").symlink_to(remote)
    (local / "part0").symlink_to(remote / "part0")
    arguments = {
        "no remote": {"remote": None, "local": remote},
        "itself": {"remote": f"file://{remote}", "local": remote},
        "linked split": {"remote": remote.parent, "split": "remote"},
        "linked part": {"remote": remote},
    }[way]
    old = make(**arguments)
    assert versions(old) == {1: COUNT}
    folder(2, parts=2, count=20)
    before = files()
    with pytest.raises(ObjectChangedError, match=CHANGED):
        old[0]
    assert versions(make(**arguments)) == {2: 20}
    assert files() == before


def test_what_the_remote_has_lost_is_neither_read_nor_deleted(publish, make, scripted, local):
    publish(1)
    list(make())
    before = sorted(os.listdir(local))
    del scripted.objects["bucket", "data/shard.00001.mds"]
    with pytest.raises(FileNotFoundError, match=r"shard\.00001"):
        list(make())
    scripted.put("data/index.json", b"{")
    with pytest.raises(ValueError, match="corrupted"):
        make()
    scripted.objects.clear()
    with pytest.raises(FileNotFoundError, match=r"index\.json.*revalidate_after=None"):
        make()
    assert sorted(os.listdir(local)) == before
    assert versions(make(revalidate_after=None)) == {1: COUNT}


def test_an_index_that_changes_during_the_check_is_read_again(publish, make, scripted):
    publish(1)
    newer = written(2, count=20)
    scripted.then(lambda request, reply: serve(scripted, newer))
    assert versions(make()) == {2: 20}


@pytest.mark.parametrize("text", ["", "[]\n{}", '{"format": 2}\n{}', '{"format": 1, "id": 5}\n{}'])
def test_a_record_that_cannot_be_read_costs_only_the_index(publish, make, scripted, local, text):
    publish(1, compression="zstd")
    list(make())
    (local / RECORD).write_text(text)
    scripted.requests.clear()
    assert versions(make()) == {1: COUNT}
    assert gets(scripted) == ["data/index.json"]


def test_core_a_version_1_record_and_its_stamps_still_open(make, scripted, local):
    sample = json.loads(Path(__file__).with_name("local-v1.json").read_text())
    local.mkdir()
    for name, data in sample["remote"].items():
        scripted.put(f"data/{name}", bytes.fromhex(data))
    for name, (data, modified) in sample["local"].items():
        (local / name).write_bytes(bytes.fromhex(data))
        os.utime(local / name, ns=(modified, modified))
    (local / RECORD).write_text(Path(__file__).with_name("versions-v1.jsonl").read_text())
    record = Record.load(local)
    assert (
        record.check.index_sha256 == hashlib.sha256((local / "index.json").read_bytes()).hexdigest()
    )
    assert len(record.etags) == 2
    assert versions(make()) == {1: 12}
    assert gets(scripted) == ["data/index.json"]  # the sample's server had another port
