"""The public class: its arguments, its pickles and its memory."""

import ast
import contextlib
import gc
import io
import os
import pickle
import re
import sys
from pathlib import Path

import pytest

from safeclient import Cache, CacheStats, InvalidArgumentError, SafeClientError
from safeclient._cache import maintenance
from tests.cache import support
from tests.cache.support import KIB, Source, fill, get, pin, prefetch


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("directory", value) for value in [5, True, b"cache", ["cache"], object()]),
        *(("limit", value) for value in [None, True, b"1mb", [1 << 20], object(), float("nan")]),
        *(("policy", value) for value in [None, 1, b"lru", ["lru"]]),
        *(("revalidate_after", value) for value in ["60", False, [60], 1j, float("nan")]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_wrong_type_is_refused_by_name_before_anything_is_made(tmp_path, name, value):
    arguments = {"directory": tmp_path / "cache", "limit": "1mb", name: value}
    with pytest.raises(InvalidArgumentError, match="folder" if name == "directory" else name):
        Cache(**arguments)
    assert not os.listdir(tmp_path)


def test_a_path_of_bytes_names_the_same_folder(tmp_path):
    (tmp_path / "cache").mkdir()
    (folder,) = os.scandir(bytes(tmp_path))
    assert Cache(folder, "1mb").directory == tmp_path / "cache"


def test_a_pickle_names_only_public_classes(tmp_path):
    class OnlyPublic(pickle.Unpickler):
        def find_class(self, module, name):
            assert module == "safeclient" or module in sys.stdlib_module_names
            return super().find_class(module, name)

    cache = Cache(tmp_path, "1mb", "lru", revalidate_after=0)
    get(cache, "a")
    copy, stats = OnlyPublic(io.BytesIO(pickle.dumps((cache, cache.stats())))).load()
    assert (repr(copy), copy.directory, copy.stats()) == (repr(cache), tmp_path, stats)
    assert copy._store.ledger.lru
    assert support.read(copy._store, "a", Source(b"changed"), 5) == b"changed"


def test_a_pickle_of_the_first_release_loads_and_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the sample's folder is relative
    cache, stats = pickle.loads(Path(__file__).with_name("version-1.pickle").read_bytes())
    assert (type(stats), stats.limit, stats.hit_rate) == (CacheStats, 1 << 20, 0)
    assert repr(cache) == "Cache('cache', 1048576, policy='lru')"
    assert cache._store.arguments == ("cache", 1 << 20, True, 30)
    assert [get(cache, "a"), get(pickle.loads(pickle.dumps(cache)), "a")] == [True, False]
    support.audit(cache)


def fail(progress):
    raise ConnectionError("the origin's own")


def use_in_every_way(directory):
    cache = Cache(directory, "256kb", revalidate_after=100)
    for name in fill(cache, 40) * 2:
        get(cache, name)
    with pin(cache, "pinned", 150 * KIB), pin(cache, "pinned", 150 * KIB):
        get(cache, "no room", 150 * KIB)
        with contextlib.suppress(SafeClientError), pin(cache, "no room", 150 * KIB):
            pytest.fail("there was room")
    with contextlib.suppress(ConnectionError), pin(cache, "fails", midway=fail):
        pytest.fail("it did not fail")
    with contextlib.suppress(ConnectionError):
        support.read(cache._store, "fails", Source(b"", fail), 5)
    assert not all([prefetch(cache, f"ahead-{number}") for number in range(12)])  # noqa: C419
    get(cache, "ahead-0")
    cache._store.abandon("ahead-1")
    cache._store.forget("ahead-0")
    os.truncate(support.ledger_of(cache), 100)
    pickle.loads(pickle.dumps(cache)).stats()
    assert all(maintenance.verify(cache._store))
    maintenance.clear(cache._store)
    support.ledger_of(cache).unlink()
    support.ledger_of(cache).mkdir()
    get(cache, "in a broken cache")
    with contextlib.suppress(SafeClientError), pin(cache, "in a broken cache"):
        pytest.fail("it was not broken")


def test_nothing_is_left_to_the_collector(tmp_path):
    def work():
        use_in_every_way(tmp_path / "first")  # for what is made once in a process
        gc.collect()
        gc.disable()
        descriptors = os.listdir("/proc/self/fd")
        use_in_every_way(tmp_path / "second")
        assert os.listdir("/proc/self/fd") == descriptors
        gc.set_debug(gc.DEBUG_SAVEALL)
        assert not gc.collect(), gc.garbage

    with support.child(work) as process:
        support.finish(process)


def test_only_the_transaction_changes_the_header():
    writers, mutators = set(), {"count", "observe", "record_miss", "expect_cold_misses"}
    for path in Path(maintenance.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                is_change = isinstance(node.ctx, ast.Store) or node.attr in mutators
                if is_change and re.search(r"header(\.history)?$", ast.unparse(node.value)):
                    writers.add(path.name)
    assert writers == {"transaction.py"}
