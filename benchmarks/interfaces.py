"""Every public read and write, through each interface, beside the best peer. Worst gaps first.

python -m benchmarks.interfaces [s3] [gs] [az] [1KiB] [1MiB] [1GiB] [a job, such as put_many]

It is a survey, and has no target. A command runs in this process, so Python's start is left out.
fake-gcs-server takes minutes for each upload of 1 GiB, so that runs only if both are named.
"""

import contextlib
import functools
import io
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import safeclient
import safeclient.fsspec
import safeclient.torch
from benchmarks._any_store import IN_FLIGHT, PEERS, pieces_of, write_in_pieces
from benchmarks._harness import in_fresh_process
from safeclient._cli.main import main as command_line
from testbed.emulators import Azurite, FakeGcs
from testbed.environment import isolate
from testbed.servers import Minio

MIB = 2**20


class AzuriteOnDisk(Azurite):
    """In memory, it would keep every replaced gibibyte for minutes."""

    def command(self):
        command = [each for each in super().command() if each != "--inMemoryPersistence"]
        return [*command, "--location", self.folder]


SERVERS = {"s3": Minio, "gs": FakeGcs, "az": AzuriteOnDisk}
# Bytes, objects in a batch, and turns. One turn has no warm-up before it.
SIZES = {"1KiB": (1024, 64, 5), "1MiB": (MIB, 16, 3), "1GiB": (1024 * MIB, 0, 1)}


def our_calls(root, keys):
    """For each job, our calls that do it. They take what the peers' calls take."""
    fetcher, url = safeclient.Fetcher(), f"{root}{{}}".format
    fs = safeclient.fsspec.FileSystem(fetcher)
    dataset = safeclient.torch.S3Dataset([url(key) for key in ["one", *keys]], fetcher=fetcher)

    def urls(keys):
        return list(map(url, keys))

    def run(*arguments):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert command_line(list(arguments)) == 0
        return printed.getvalue()

    return {
        "get": {
            "fetcher.get": lambda key: fetcher.get(url(key)),
            "fs.cat_file": lambda key: fs.cat_file(url(key)),
            "dataset[i]": lambda key: dataset[0],
        },
        "get_range": {
            "fetcher.get(range)": lambda key, *span: fetcher.get(url(key), *span),
            "fetcher.get_ranges": lambda key, *span: fetcher.get_ranges(url(key), [span])[0],
            "fs.cat_ranges": lambda key, start, end: fs.cat_ranges([url(key)], start, end)[0],
        },
        "read": {
            "fetcher.open(rb)": lambda key: pieces_of(fetcher.open(url(key))),
            "fs.open(rb)": lambda key: pieces_of(fs.open(url(key))),
        },
        "save": {
            "fetcher.download_file": lambda key, path: fetcher.download_file(url(key), path),
            "fs.get_file": lambda key, path: fs.get_file(url(key), path),
            "safeclient get": lambda key, path: run("get", url(key), path),
        },
        "put": {
            "fetcher.put": lambda key, data: fetcher.put(url(key), data),
            "fs.pipe_file": lambda key, data: fs.pipe_file(url(key), data),
        },
        "write": {
            "fetcher.open(wb)": lambda k, data: write_in_pieces(fetcher.open(url(k), "wb"), data),
            "fs.open(wb)": lambda key, data: write_in_pieces(fs.open(url(key), "wb"), data),
        },
        "upload": {
            "fetcher.upload_file": lambda path, key: fetcher.upload_file(path, url(key)),
            "fs.put_file": lambda path, key: fs.put_file(path, url(key)),
            "safeclient put": lambda path, key: run("put", path, url(key)),
        },
        "copy": {
            "fetcher.copy": lambda key, to: fetcher.copy(url(key), url(to)),
            "fs.cp_file": lambda key, to: fs.cp_file(url(key), url(to)),
        },
        "size": {
            "fetcher.stat": lambda key: fetcher.stat(url(key)).size,
            "fs.size": lambda key: fs.size(url(key)),
        },
        "delete": {
            "fetcher.delete": lambda key: fetcher.delete(url(key)),
            "fs.rm_file": lambda key: fs.rm_file(url(key)),
        },
        "list": {
            "fetcher.list": lambda prefix: list(fetcher.list(url(prefix))),
            "fs.find": lambda prefix: fs.find(url(prefix)),
            "safeclient ls": lambda prefix: run("ls", url(prefix)).splitlines(),
        },
        "get_many": {
            "fetcher.get_many": lambda keys: list(fetcher.get_many(urls(keys), IN_FLIGHT)),
            "fs.cat": lambda keys: list(fs.cat(urls(keys)).values()),
            "dataset's batch": lambda keys: dataset.__getitems__(list(range(1, len(keys) + 1))),
        },
        "save_folder": {
            "fs.get(folder)": lambda prefix, folder: fs.get(url(prefix), folder, recursive=True),
            "safeclient get FOLDER": lambda prefix, folder: run("get", url(prefix), folder),
        },
        "put_many": {"fs.pipe": lambda keys, data: fs.pipe(dict.fromkeys(urls(keys), data))},
        "upload_folder": {
            "fs.put(folder)": lambda folder, to: fs.put(f"{folder}/", url(to), recursive=True),
            "safeclient put FOLDER": lambda folder, prefix: run("put", folder, url(prefix)),
        },
        "copy_many": {"fs.copy": lambda keys, to: fs.copy(urls(keys), urls(to))},
        "size_many": {"fs.sizes": lambda keys: fs.sizes(urls(keys))},
        "delete_many": {
            "fetcher.delete(many)": lambda keys: fetcher.delete(urls(keys)),
            "fs.rm": lambda keys: fs.rm(urls(keys)),
        },
    }


class Job(NamedTuple):
    arguments: tuple
    is_right: object  # takes the call's result
    before: object = tuple  # is not timed


class Scene:
    """The objects and files that jobs read, and the checks of what they leave."""

    def __init__(self, root, folder, size, count):
        self.root, self.fetcher = root, safeclient.Fetcher()
        self.data = random.Random(0).randbytes(min(size, MIB)) * max(size // MIB, 1)
        self.names = [f"{number:03}" for number in range(count)]
        self.keys = [f"many/{name}" for name in self.names]
        self.inputs, self.outputs, self.file = folder / "in", folder / "out", folder / "file"
        self.inputs.mkdir()
        for path in self.file, *(self.inputs / name for name in self.names):
            path.write_bytes(self.data)
        self.store(["one", *self.keys])

    def jobs(self):
        data, keys, names, size = self.data, self.keys, self.names, len(self.data)
        start, end, new = size // 4, size // 2, [f"new/{name}" for name in names]

        def writing(written, *arguments):
            clear = functools.partial(self.fetcher.delete, [self.root + key for key in written])
            return Job(arguments, lambda _: all(map(self.holds, written)), clear)

        def saving(saved, *arguments):
            paths = [self.outputs / name for name in saved]
            return Job(arguments, lambda _: all(p.read_bytes() == data for p in paths), self.empty)

        def deleting(doomed, argument):
            def are_gone(_):
                return not any(self.fetcher.exists(self.root + key) for key in doomed)

            return Job((argument,), are_gone, functools.partial(self.store, doomed))

        moving_bytes = {
            "get": Job(("one",), lambda body: bytes(body) == data),
            "get_range": Job(("one", start, end), lambda body: bytes(body) == data[start:end]),
            "read": Job(("one",), lambda pieces: b"".join(pieces) == data),
            "save": saving(["one"], "one", f"{self.outputs}/one"),
            "put": writing(["two"], "two", data),
            "write": writing(["two"], "two", data),
            "upload": writing(["two"], str(self.file), "two"),
            "copy": writing(["two"], "one", "two"),
        }
        batches = {
            "get_many": Job((keys,), lambda got: list(map(bytes, got)) == [data] * len(keys)),
            "save_folder": saving(names, "many/", str(self.outputs)),
            "put_many": writing(new, new, data),
            "upload_folder": writing(new, str(self.inputs), "new/"),
            "copy_many": writing(new, keys, new),
        }
        at_any_size = {
            "size": Job(("one",), size.__eq__),
            "delete": deleting(["two"], "two"),
            "list": Job(("many/",), lambda entries: len(entries) == len(keys)),
            "size_many": Job((keys,), ([size] * len(keys)).__eq__),
            "delete_many": deleting(new, new),
        }
        return moving_bytes | (batches if keys else {}) | (at_any_size if size < MIB else {})

    def store(self, keys):
        files = safeclient.fsspec.FileSystem(self.fetcher)
        files.pipe({self.root + key: self.data for key in keys})

    def holds(self, key):
        """Of a large object it reads the end, which shows the size too."""
        start = max(len(self.data) - MIB, 0)
        return self.fetcher.get(self.root + key, start) == self.data[start:]

    def empty(self):
        shutil.rmtree(self.outputs, ignore_errors=True)
        self.outputs.mkdir()


class Cost(NamedTuple):
    wall: float
    cpu: float


class Gap(NamedTuple):
    what: str
    ours: Cost
    peers: dict

    def against_best(self, field):
        """Our cost over the best peer's, and that peer."""
        costs = {name: getattr(cost, field) for name, cost in self.peers.items()}
        best = min(costs, key=costs.get)
        return getattr(self.ours, field) / costs[best], best


def costs_in_turns(job, calls, turns):
    def cost(name):
        job.before()
        began = Cost(time.perf_counter(), time.process_time())
        result = calls[name](*job.arguments)
        spent = Cost(time.perf_counter() - began.wall, time.process_time() - began.cpu)
        assert job.is_right(result), f"{name} gave a wrong result"
        return spent

    rounds = [list(map(cost, calls)) for _ in range(turns + (turns > 1))][-turns:]
    return {
        name: Cost(*map(statistics.median, zip(*costs, strict=True)))
        for name, costs in zip(calls, zip(*rounds, strict=True), strict=True)
    }


def survey(store, root, endpoint, sizes, wanted):
    peers = {name: kind(root, endpoint) for name, kind in PEERS[store].items()}
    gaps, quickest = [], {}
    for label in sizes:
        size, count, turns = SIZES[label]
        with tempfile.TemporaryDirectory() as folder:
            scene = Scene(root, Path(folder), size, count)
            calls = our_calls(root, scene.keys)
            for name, job in scene.jobs().items():
                if wanted and name not in wanted:
                    continue
                # At the largest size there is time only for the peer that has led so far.
                rivals = [quickest[name]] if turns == 1 and name in quickest else peers
                theirs = {n: call for n in rivals if (call := getattr(peers[n], name, None))}
                costs = costs_in_turns(job, calls[name] | theirs, turns)
                of_peers = {each: costs.pop(each) for each in theirs}
                quickest[name] = min(of_peers, key=of_peers.get)
                gaps += [Gap(f"{store} {label} {n}", cost, of_peers) for n, cost in costs.items()]
            scene.fetcher.delete(each.url for each in scene.fetcher.list(root))
    return gaps


def survey_of(store, sizes, wanted):
    isolate()
    with tempfile.TemporaryDirectory() as folder, SERVERS[store](folder) as server:
        if store == "s3":
            isolate(server.endpoint)
            root = server.new_bucket().url()
        else:
            os.environ.update(server.settings())
            root = server.new_root()
        work = functools.partial(survey, store, root, server.endpoint, sizes, wanted)
        return in_fresh_process(work, 1800)


def main():
    stores, sizes = ([n for n in known if n in sys.argv] or [*known] for known in (SERVERS, SIZES))
    wanted = set(sys.argv[1:]) - {*SERVERS, *SIZES}
    for store in stores:
        is_too_slow = store == "gs" and not {"gs", "1GiB"} <= {*sys.argv}
        fitting = [size for size in sizes if not (is_too_slow and size == "1GiB")]
        if fitting:
            show(survey_of(store, fitting, wanted))


def show(gaps):
    if not gaps:
        sys.exit(__doc__)
    gaps.sort(key=lambda gap: max(gap.against_best(field) for field in Cost._fields), reverse=True)
    print(f"\n{'':<32}{'Time, ms':>10}{'/ the best peer':<22}{'CPU, ms':>10} / the best peer")
    for gap in gaps:
        line = f"{gap.what:<32}"
        for field, seconds in gap.ours._asdict().items():
            ratio, peer = gap.against_best(field)
            line += f"{seconds * 1000:>10,.2f}{ratio:>7.2f}x {peer:<13}"
        print(line.rstrip(), flush=True)


if __name__ == "__main__":
    main()
