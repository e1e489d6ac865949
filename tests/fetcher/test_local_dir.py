"""`local_dir`: once a node, of one moment, pinned, and under the limit."""

import collections
import os
import resource
import shutil
import signal
import threading

import pytest

import safeclient
from safeclient import InvalidArgumentError, NoSpaceError, NotFoundError, ObjectChangedError
from safeclient._cache import maintenance
from safeclient._cache.access import folder as folder_module
from testbed import faults
from tests.cache.support import FORK, KIB, audit, content
from tests.cache.support import fill as fill_cache
from tests.gates import Gate
from tests.interrupts import interrupt_at_each_step, press_ctrl_c, ring_alarm
from tests.processes import DEADLINE, in_background, in_child, in_children, open_descriptors

FILES = {"config.json": b"{}", "a/b c+é%41": b"22", "a/empty": b"", "large": bytes(1100 * KIB)}
MODEL = "s3://bucket/model"


@pytest.fixture
def new_job(tmp_path):
    def make(limit="4mb", revalidate_after="once", **options):
        cache = safeclient.Cache(tmp_path / "cache", limit, revalidate_after=revalidate_after)
        return safeclient.Fetcher(cache=cache, **options)

    return make


def store(server, files, prefix="model"):
    for name, data in files.items():
        server.put(f"{prefix}/{name}", data)
    return files


def shards(label, count=4, size=100 * KIB):
    return {f"shard-{number}": content(f"{label}{number}", size) for number in range(count)}


def files_in(path):
    found = (each for each in path.rglob("*") if each.is_file())
    return {str(each.relative_to(path)): each.read_bytes() for each in found}


def read(fetcher, prefix=MODEL, **options):
    with fetcher.local_dir(prefix, **options) as path:
        return files_in(path)


def reads_of(server):
    return collections.Counter(request.key for request in server.requests if request.key)


def test_each_job_gets_the_files_that_the_store_has_now(root, new_job):
    writer = safeclient.Fetcher()
    for name, data in FILES.items():
        writer.put(f"{root}model/{name}", data)
    writer.put(f"{root}model-2/other", b"x")
    fetcher = new_job()
    with fetcher.local_dir(f"{root}model") as path:
        assert (path.name, files_in(path)) == ("model", FILES)
        writer.put(f"{root}model/config.json", b"[]")
        writer.put(f"{root}model/new", b"new")
        writer.delete(f"{root}model/a/empty")
        changed = {name: data for name, data in FILES.items() if data}
        changed |= {"config.json": b"[]", "new": b"new"}
        assert read(fetcher, f"{root}model/") == changed
        assert files_in(path) == FILES
    assert not path.exists()
    assert read(new_job(), f"{root}model") == changed
    assert fetcher.cache.stats().misses == len(FILES) + 2
    audit(fetcher.cache)


def test_a_repository_of_the_hub(hub, new_job):
    for name, data in FILES.items():
        hub.add("owner/model", name, data)
    assert read(new_job(), "hf://owner/model") == read(new_job(), "hf://owner/model") == FILES
    assert new_job().cache.stats().misses == len(FILES)


def test_ranks_share_one_download_in_a_cache_that_holds_one_copy(scripted, new_job, no_stalls):
    files, barrier = store(scripted, shards("a")), FORK.Barrier(4)

    def rank():
        fetcher = new_job("600kb")
        barrier.wait(DEADLINE)
        with fetcher.local_dir(MODEL) as path:
            barrier.wait(DEADLINE)
            return files_in(path) == files

    assert in_children(4, rank) == [True] * 4
    assert read(new_job("600kb")) == files
    assert reads_of(scripted) == {f"model/{name}": 1 for name in files}


@pytest.mark.parametrize("revalidate_after", ["once", None, 0])
@pytest.mark.parametrize("change", ["all", "cached", "deleted"])
def test_a_change_during_the_download_gives_no_mix(scripted, new_job, change, revalidate_after):
    store(scripted, {"cached": b"old", "missing": b"old"})
    fetcher = new_job(revalidate_after=revalidate_after)
    fetcher.get(f"{MODEL}/cached")
    new = {"cached": b"new"} | {
        "all": {"missing": b"new"},
        "cached": {"missing": b"old"},
        "deleted": {},
    }[change]

    def upload(request, reply):
        scripted.objects.clear()
        store(scripted, new)

    scripted.then(upload)  # after the listing's reply has been made
    assert read(fetcher) == new
    audit(fetcher.cache)


def test_a_prefix_that_never_rests(scripted, new_job):
    store(scripted, {"weights": b"1", "log": b""})
    scripted.always(lambda request, reply: scripted.put("model/log", os.urandom(8)))
    with pytest.raises(ObjectChangedError, match="exclude="):
        read(new_job())
    assert read(new_job(), exclude="log") == {"weights": b"1"}


def test_a_server_that_lists_other_etags_than_it_serves(scripted, new_job):
    files = store(scripted, shards("a", 2))
    scripted.always(lambda request, reply: request.key and reply.headers.update(ETag='"other"'))
    assert read(new_job()) == files


def test_a_folder_that_cannot_fit_is_refused_before_any_download(scripted, new_job):
    store(scripted, shards("a"))
    store(scripted, shards("b"), "other")
    fetcher = new_job("300kb", timeout=10 * DEADLINE)
    fill_cache(fetcher.cache, 5)
    with pytest.raises(NoSpaceError, match=r"model/ needs 412.* is 300.*too small"):
        read(fetcher)
    assert not reads_of(scripted)
    assert fetcher.cache.stats().entries == 5
    fetcher = new_job("600kb", timeout=10 * DEADLINE)
    with fetcher.local_dir(MODEL):
        with pytest.raises(NoSpaceError, match="this thread itself"):
            read(fetcher, "s3://bucket/other")
        assert len(read(fetcher, exclude="*-0")) == 3
    audit(fetcher.cache)


def test_the_wait_for_room_ends(scripted, new_job):
    store(scripted, shards("a"))
    store(scripted, shards("b"), "other")
    fetcher = new_job("600kb")
    with fetcher.local_dir(MODEL), pytest.MonkeyPatch.context() as patch:
        patch.setattr(folder_module, "polls", lambda *_, **__: range(3))
        with pytest.raises(NoSpaceError, match="left no room for 60 s"):
            in_background(read, fetcher, "s3://bucket/other").result(DEADLINE)


def test_two_folders_that_do_not_fit_together_take_turns(scripted, new_job, no_stalls):
    wanted = {name: store(scripted, shards(name), name) for name in ("a", "b")}
    fetcher, gate = new_job("600kb"), Gate()
    with pytest.MonkeyPatch.context() as patch:  # both find room, and neither has taken it
        patch.setattr(
            folder_module.Folder, "_link_all", gate.before(folder_module.Folder._link_all)
        )
        results = {name: in_background(read, fetcher, f"s3://bucket/{name}") for name in wanted}
        with gate.holding(2):
            pass
    assert {name: each.result(DEADLINE) for name, each in results.items()} == wanted
    audit(fetcher.cache)


def test_a_second_try_yields_to_a_folder_that_is_being_filled(scripted, new_job, no_stalls):
    files = store(scripted, shards("a", 1))
    store(scripted, shards("b", 1), "other")
    fetcher, gate = new_job(), Gate()
    scripted.always(faults.on_key("other/shard-0", gate))
    other = in_background(read, fetcher, "s3://bucket/other")
    with gate.holding(), pytest.MonkeyPatch.context() as patch:
        assert read(fetcher) == files
        patch.setattr(folder_module, "polls", lambda *_, **__: range(2))
        begin = folder_module.Folder._begin
        patch.setattr(
            folder_module.Folder, "_begin", lambda *a, is_retry: is_retry and begin(*a, is_retry)
        )
        with pytest.raises(NoSpaceError):
            read(fetcher)
    other.result(DEADLINE)


def test_a_folder_that_runs_out_of_room_lets_go_of_what_it_has(scripted, new_job, no_stalls):
    files = store(scripted, shards("a"))
    other = scripted.put("other", bytes(300 * KIB))
    fetcher, gate, has_let_go = new_job("600kb"), Gate(), threading.Event()
    scripted.always(faults.on_key("model/shard-0", gate))
    with pytest.MonkeyPatch.context() as patch:
        close = folder_module.Folder.close
        patch.setattr(folder_module.Folder, "close", lambda self: (close(self), has_let_go.set()))
        patch.setattr("safeclient._fetcher.folders.by_size._AT_ONCE", (1, 1, 1))
        result, pin = in_background(read, fetcher), fetcher.local_path(other)
        with gate.holding():
            pin.__enter__()
        assert has_let_go.wait(DEADLINE)
        with fetcher.local_path(scripted.put("more", bytes(200 * KIB))):
            pin.release()
        assert result.result(DEADLINE) == files


def test_an_open_folder_outlasts_eviction_clearing_and_a_fork(scripted, new_job):
    files, fetcher = store(scripted, shards("a")), new_job("600kb")
    with fetcher.local_dir(MODEL) as path:
        fill_cache(fetcher.cache, 40)
        assert read(fetcher) == files
        assert fetcher.cache.stats().misses == 44
    block = fetcher.local_dir(MODEL)
    path = block.__enter__()
    assert in_child(lambda: (files_in(path), block.__exit__(None, None, None))[0]) == files
    assert maintenance.clear(fetcher.cache._store)[1] == 4
    assert files_in(path) == files
    assert fetcher.cache.stats().bytes > 400 * KIB
    block.__exit__(None, None, None)
    assert fetcher.cache.stats().entries == 0
    audit(fetcher.cache)


def test_a_killed_owners_folder_goes_before_its_objects_do(scripted, new_job, monkeypatch):
    store(scripted, shards("a"))
    fetcher = new_job("600kb")

    def job():
        with fetcher.local_dir(MODEL):
            os.kill(os.getpid(), signal.SIGKILL)

    (process := FORK.Process(target=job)).start()
    process.join(DEADLINE)
    [left] = fetcher.cache.directory.glob("*/folders/*/model")
    monkeypatch.setattr("safeclient._cache.eviction.Evictor.clean_up_if_due", lambda self: None)
    with fetcher.local_path(scripted.put("other", bytes(200 * KIB))):
        assert not left.exists()
    audit(new_job("600kb").cache)


@pytest.mark.long
@pytest.mark.parametrize("handler", [press_ctrl_c, ring_alarm])
def test_an_interrupt_leaves_nothing_pinned(scripted, new_job, handler):
    files, fetcher = store(scripted, {"a/b": b"1"}), new_job()

    def work():
        with fetcher.local_dir(MODEL):
            pass

    def after():
        assert maintenance.clear(fetcher.cache._store)[1] == 0

    def in_folders(frame):
        return frame.f_code.co_filename.endswith(("/folder.py", "/ledger/folders.py"))

    assert read(fetcher) == files
    assert interrupt_at_each_step(work, after, handler, 1, in_folders) > 10
    assert read(fetcher) == files


def test_more_files_than_descriptors(scripted, new_job):
    files = store(scripted, {f"{number % 3}/{number}": b"x" for number in range(150)})

    def job():
        resource.setrlimit(resource.RLIMIT_NOFILE, (open_descriptors() + 100,) * 2)
        return read(new_job())

    assert in_child(job) == files


def test_what_a_program_writes_is_kept_and_never_served(scripted, new_job, caplog):
    files, fetcher = store(scripted, {"config": b"old", "weights": b"1"}), new_job()
    with fetcher.local_dir(MODEL) as path:
        assert not any(each.stat().st_mode & 0o222 for each in [path, *path.iterdir()])
        path.chmod(0o700)  # root needs none of these
        (path / "config").chmod(0o600)
        (path / "config").write_bytes(b"new")
        (path / "config").chmod(0o400)
        (path / "__pycache__").mkdir()
        (path / "__pycache__/code.pyc").touch()
        (path / "added").write_bytes(b"mine")
        assert read(fetcher) == files
    [kept] = fetcher.cache.directory.glob("written-*")
    assert files_in(kept) == {"config": b"new", "added": b"mine"}
    assert str(kept) in caplog.text
    with fetcher.local_dir(MODEL) as path:
        (path / "weights").chmod(0o600)
        (path / "weights").write_bytes(b"2")
    assert fetcher.get(f"{MODEL}/weights") == b"1"


@pytest.mark.parametrize("key", ["../up", "a/../../up", "/absolute", "a//b", "file/x", "x" * 256])
def test_a_key_that_no_file_can_have(scripted, new_job, key):
    files = store(scripted, {"file": b"1"})
    store(scripted, {key: b"2"})
    with pytest.raises(InvalidArgumentError, match=r"cannot be a folder because of s3:.*exclude="):
        read(new_job())
    assert not reads_of(scripted)
    if key == "file/x":
        assert read(new_job(), exclude="file/x") == files


def test_markers_are_left_out_and_mistakes_are_named(scripted, new_job):
    store(scripted, {"": b"", "a": b"", "a/": b"", "a/b": b"1", "a/c.pt": b"2"})
    assert read(new_job(), exclude=["*.pt"]) == {"a/b": b"1"}
    for prefix in "s3://bucket/mod", f"{MODEL}/a/b":
        with pytest.raises(NotFoundError, match="no files under"):
            read(new_job(), prefix)
    with pytest.raises(NotFoundError, match="exclude leaves none"):
        read(new_job(), exclude="*")
    with pytest.raises(InvalidArgumentError, match=r"local_dir needs a cache: S3Fetcher\(cache="):
        safeclient.S3Fetcher().local_dir(MODEL)


@pytest.mark.long
def test_from_pretrained_and_tensors_that_outlive_the_cache(bucket, new_job, tmp_path):
    transformers = pytest.importorskip("transformers")
    import safetensors.torch

    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, n_positions=8)
    saved, fetcher = transformers.GPT2Model(config), new_job()
    saved.save_pretrained(tmp_path / "saved", max_shard_size=2000)
    for file in (tmp_path / "saved").iterdir():
        fetcher.upload_file(file, bucket.url(f"model/{file.name}"))
    with fetcher.local_dir(bucket.url("model")) as path:
        loaded = transformers.AutoModel.from_pretrained(path).state_dict()
        parts = [safetensors.torch.load_file(each) for each in path.glob("*.safetensors")]
    shutil.rmtree(fetcher.cache.directory)
    mapped = {name: tensor for part in parts for name, tensor in part.items()}
    assert len(parts) > 1
    for name, tensor in saved.state_dict().items():
        assert tensor.equal(loaded[name])
        assert tensor.equal(mapped[name])
