import collections.abc
import copy
import multiprocessing
import os
import pickle
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeclient import InvalidArgumentError, NotFoundError, SharedList
from tests.cache.support import DEADLINE, Signal, child, finish, kill

ITEMS = st.one_of(
    st.text(st.characters()), st.binary(), st.integers(), st.none(), st.lists(st.text())
)


@given(st.lists(ITEMS), st.slices(12), st.integers(-15, 15))
def test_it_reads_as_the_list_does(items, part, index):
    shared = SharedList(iter(items))
    assert isinstance(shared, collections.abc.Sequence)
    assert (len(shared), list(shared), shared[part]) == (len(items), items, items[part])
    if -len(items) <= index < len(items):
        assert shared[index] == items[index]
    else:
        with pytest.raises(IndexError):
            shared[index]


def test_text_that_looks_like_a_pickle_stays_text():
    items = ["\x80\x05N.", "\udc80", "", b"\x80"]
    assert list(SharedList(items)) == items


def test_it_cannot_be_changed():
    shared = SharedList([[1]])
    shared[0].append(2)
    with pytest.raises(TypeError):
        shared[0] = [3]
    assert list(copy.deepcopy(shared)) == [[1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("s3://bucket/key",), "not one str"),
        ((5,), "not one int"),
        (([1, lambda: 2],), "item 1 cannot be pickled"),
        (([], ""), "name must be"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing_open(arguments, message):
    before = len(os.listdir("/proc/self/fd"))
    with pytest.raises(InvalidArgumentError, match=message):
        SharedList(*arguments)
    assert len(os.listdir("/proc/self/fd")) <= before


def test_it_builds_in_bounded_memory_and_pickles_as_a_handle():
    tracemalloc.start()
    shared = SharedList(f"{number:0100}" for number in range(100_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500_000
    before = len(os.listdir("/proc/self/fd"))
    copies = [pickle.loads(pickle.dumps(shared)) for _ in range(100)]
    assert len(os.listdir("/proc/self/fd")) <= before
    assert len(pickle.dumps(shared)) < 400
    assert copies[-1][-1] == f"{99_999:0100}"


def check_numbers(*lists):
    assert all(list(shared) == [0, 1, 2] for shared in lists)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_get_a_list_that_their_parent_has_dropped(method):
    context, shared = multiprocessing.get_context(method), SharedList(range(3))
    process = context.Process(target=check_numbers, args=(shared, SharedList(shared)))
    del shared
    process.start()
    finish(process)
    with context.Pool(1) as pool:
        pool.apply_async(check_numbers, (SharedList(range(3)),)).get(DEADLINE)


def test_a_worker_gets_more_lists_than_forkserver_can_pass_descriptors():
    lists = [SharedList(range(3)) for _ in range(260)]
    with child(check_numbers, *lists, context=multiprocessing.get_context("forkserver")) as worker:
        finish(worker)


def test_it_works_where_python_has_no_memfd_as_under_conda():
    code = """
import fcntl, os
for module in os, fcntl:
    for name in dir(module):
        if any(word in name for word in ["memfd", "MFD_", "SEAL"]):
            delattr(module, name)
import safeclient
print(*safeclient.SharedList(iter("ab"), "name"))
"""
    assert subprocess.check_output([sys.executable, "-c", code], timeout=DEADLINE) == b"a b\n"


def test_it_outlives_its_builder_and_goes_with_its_last_user():
    handles, attached = Signal(), Signal()

    def build():
        handles.send(pickle.dumps(SharedList(range(3))))
        Signal().then_hang()

    with child(build) as builder:
        handle = handles.wait()
        with child(lambda: attached.then_hang(pickle.loads(handle))):
            attached.wait()
            kill(builder)
            with child(lambda: check_numbers(pickle.loads(handle))) as latecomer:
                finish(latecomer)
    with pytest.raises(NotFoundError, match=r"only a handle.*list\(shared\)"):
        pickle.loads(handle)


def test_it_needs_neither_numpy_nor_torch():
    code = "import safeclient, sys; safeclient.SharedList([1], 'a')[0]; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=DEADLINE)
    assert not {"numpy", "torch"} & set(modules.split())
