"""Files that are dropped, left open, pickled, or written by threads in a transaction."""

import concurrent.futures
import contextlib
import gc
import gzip
import pickle
import subprocess
import sys
import textwrap
import threading

import fsspec
import pytest

import safeclient
from safeclient.fsspec import FileSystem
from tests.fsspec.test_filesystem import fs, stored  # noqa: F401
from tests.processes import DEADLINE, in_background

# ruff: noqa: F811

OPENERS = {
    "text": 'fs.open("bucket/NAME", "w")',
    "compressed": 'fs.open("bucket/NAME", "w", compression="gzip")',
    "gzip": 'gzip.open(fs.open("bucket/NAME", "wb"), "wt")',
    "fsspec": 'fsspec.open("safeclient://bucket/NAME", "w").open()',
}


def opened(fs, name):
    return eval(OPENERS[name].replace("NAME", name), {"fs": fs, "gzip": gzip, "fsspec": fsspec})


def texts(scripted):
    found = stored(scripted).items()
    return {key: gzip.decompress(data) if data[:1] == b"\x1f" else data for key, data in found}


@pytest.mark.parametrize("in_a_transaction", [False, True])
@pytest.mark.parametrize("name", OPENERS)
def test_a_dropped_file_is_stored(scripted, fs, name, in_a_transaction):
    with fs.transaction if in_a_transaction else contextlib.nullcontext():
        opened(fs, name).write("rows")
        if name == "gzip":
            gc.collect()  # from Python 3.12, a GzipFile is in a cycle
        assert bool(stored(scripted)) != in_a_transaction
    assert texts(scripted) == {name: b"rows"}


@pytest.mark.parametrize("name", ["text", "compressed", "fsspec"])
def test_a_file_in_a_cycle_is_stored_after_its_wrappers_have_flushed(scripted, fs, name):
    cycle = [opened(fs, name)]
    cycle[0].write("rows")
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert texts(scripted) == {name: b"rows"}


def test_gzip_over_a_file_stores_it_only_if_its_block_ends_cleanly(scripted, fs):
    with gzip.open(fs.open("bucket/whole", "wb"), "wt") as file:
        file.write("rows")
    with pytest.raises(KeyError), gzip.open(held := fs.open("bucket/half", "wb"), "wt") as file:
        file.write("half")
        raise KeyError
    other = fs.open("bucket/other", "wb")
    try:
        raise KeyError
    except KeyError:
        del other
    with pytest.raises(LookupError):
        fs.open("bucket/whole", "w", encoding="none such")
    del file, held
    gc.collect()
    assert texts(scripted) == {"whole": b"rows"}


@pytest.mark.parametrize("ending", ["", "raise KeyError"])
def test_files_left_open_are_stored_at_exit_unless_an_exception_ended_the_program(scripted, ending):
    lines = ["import fsspec, gzip", "fs = fsspec.filesystem('safeclient')"]
    for name, opener in OPENERS.items():
        lines += [f"{name}_file = {opener.replace('NAME', name)}", f"{name}_file.write('rows')"]
    lines += ["large = fs.open('bucket/large', 'wb')", "large.write(bytes(6 * 2**20))", ending]
    command = [sys.executable, "-c", "\n".join(lines)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=False)
    whole = dict.fromkeys(OPENERS, b"rows") | {"large": bytes(6 * 2**20)}
    assert (texts(scripted), scripted.writes.unfinished) == ({} if ending else whole, {})
    assert done.stderr.count("is not stored") == (5 if ending else 0), done.stderr


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_close_during_an_exception_raises_and_a_commit_stores(scripted, fs, compression):
    closed, committed = (fs.open(f"bucket/{n}", "wb", compression=compression) for n in "ab")
    try:
        raise KeyError
    except KeyError:
        for file in closed, committed:
            file.write(b"crashed")
        with pytest.raises(safeclient.TransferError, match="commit"):
            closed.close()
        committed.commit()
    assert texts(scripted) == {"b": b"crashed"}


def test_a_transaction_stores_the_compressed_files_of_all_its_threads(scripted, fs, monkeypatch):
    together = threading.Barrier(8)

    def codec(file, mode):
        together.wait(DEADLINE)  # each thread has opened its file, and none has wrapped it
        return gzip.GzipFile(fileobj=file, mode=mode)

    def write(number):
        with fs.open(f"bucket/{number}", "wb", compression="gzip") as file:
            file.write(b"%d" % number)

    monkeypatch.setitem(fsspec.compression.compr, "gzip", codec)
    with fs.transaction, concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(8)))
        assert not stored(scripted)
    assert texts(scripted) == {str(number): b"%d" % number for number in range(8)}


def test_a_threads_transaction_does_not_depend_on_anothers(scripted, fs):
    def succeed():
        with fs.transaction:
            fs.pipe({"bucket/a": b"1", "bucket/b": b"2"})
            with pytest.raises(safeclient.InvalidArgumentError, match="several threads"):
                in_background(fs.pipe, "bucket/whose", b"").result(DEADLINE)
        return stored(scripted)

    with pytest.raises(KeyError), fs.transaction:
        fs.pipe("bucket/failing", b"x")
        assert in_background(succeed).result(DEADLINE) == {"a": b"1", "b": b"2"}
        late = fs.open("bucket/late", "wb")
        raise KeyError
    with pytest.raises(safeclient.TransferError, match="transaction has failed"):
        late.close()
    assert stored(scripted) == {"a": b"1", "b": b"2"}


def test_a_pickled_reader_does_not_go_on_in_another_version(scripted, fs):
    with fs.open(scripted.put("key", b"old old")) as file:
        file.read(4)
        data = pickle.dumps(file)
    scripted.put("key", b"new new")
    with pytest.raises(safeclient.ObjectChangedError):
        pickle.loads(data)


@pytest.mark.parametrize(
    "options",
    [
        {"key": "own-id", "secret": "hunter2"},
        {"client_kwargs": {"aws_access_key_id": "own-id", "aws_secret_access_key": "hunter2"}},
    ],
)
def test_keys_stay_out_of_stored_forms_unless_asked_for(scripted, options):
    fs = FileSystem(**options)
    assert "hunter2" not in f"{fs.to_json()} {fs.to_dict()} {pickle.dumps(fs)}"
    assert "hunter2" in fs.to_json(include_password=True)
    assert b"hunter2" in pickle.dumps(FileSystem(**options, pickle_keys=True))
    for each in FileSystem.from_json(fs.to_json()), FileSystem(fs.fetcher, requester_pays=True):
        each.touch("bucket/key")
        assert "own-id/" in scripted.requests[-1].headers["Authorization"]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_text_file_can_be_committed_or_aborted(scripted, fs, compression):
    kept, aborted = (fs.open(f"bucket/{name}", "w", compression=compression) for name in "ab")
    for file in kept, aborted:
        file.write("crashed")
    try:
        raise KeyError
    except KeyError:
        kept.commit()
    aborted.abort()
    for file in kept, aborted:
        file.close()
    assert texts(scripted) == {"a": b"crashed"}


def test_a_lost_file_does_not_pass_for_the_end_of_a_loop(scripted, fs, caplog):
    def save(rows):
        file = fs.open("bucket/key", "w")
        try:
            file.write(next(rows))
        finally:
            file.close()

    with pytest.raises(safeclient.TransferError, match="not stored"):
        list(map(save, [iter([])]))
    with pytest.raises(SystemExit), fs.open("bucket/exit", "wb"):
        sys.exit(0)
    assert "exit' is not stored" in caplog.text
    assert not stored(scripted)


@pytest.mark.parametrize("old", [b"", b"old "])
def test_an_append_does_not_replace_what_came_after_its_open(root, old):
    fs, url = FileSystem(), f"{root.rstrip('/')}/log"
    url = url if "://" in url else f"file://{url}"
    if old:
        fs.pipe(url, old)
    first, second = fs.open(url, "ab"), fs.open(url, "ab")
    first.write(b"first")
    second.write(b"second")
    first.close()
    with pytest.raises(safeclient.ObjectChangedError, match="append again"):
        second.close()
    assert fs.cat(url) == old + b"first"


def test_of_threads_that_append_at_once_each_is_kept_or_told(scripted, fs):
    together = threading.Barrier(8)

    def append(number):
        with contextlib.suppress(safeclient.ObjectChangedError):
            with fs.open("bucket/log", "ab") as file:
                file.write(b"%d" % number)
                together.wait(DEADLINE)
            return b"%d" % number
        return b""

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        kept = b"".join(pool.map(append, range(8)))
    assert stored(scripted) == {"log": kept}


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_worker_stores_what_it_left_open(scripted, tmp_path, method):
    program = """
        import fsspec, gzip, multiprocessing, sys, threading

        def write_late():
            threading.main_thread().join()
            file.write(" late")

        def work(ending):
            global file
            file = gzip.open(fsspec.filesystem("safeclient").open(f"bucket/{ending}", "wb"), "wt")
            file.write("rows")
            if ending == "thread":
                threading.Thread(target=write_late).start()
            elif ending != "return":
                sys.exit(ending)

        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[1])
            for ending in "return", "thread", 0, 1:
                worker = context.Process(target=work, args=[ending])
                worker.start()
                worker.join()
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(program))
    subprocess.run([sys.executable, tmp_path / "job.py", method], timeout=DEADLINE, check=True)
    found = texts(scripted)
    if sys.version_info >= (3, 12, 4):  # its workers' exceptions are over before they clean up
        found.pop("1", None)
    assert found == {"return": b"rows", "thread": b"rows late", "0": b"rows"}
