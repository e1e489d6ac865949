import collections.abc
import copy
import ctypes
import errno
import fcntl
import mmap
import multiprocessing
import os
import pickle
import subprocess
import sys
import tracemalloc
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeclient import InvalidArgumentError, SafeClientError, SharedList
from safeclient._local_files import memfd
from safeclient._shared_list import sharing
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


def test_it_builds_in_bounded_memory():
    tracemalloc.start()
    shared = SharedList(f"{number:0100}" for number in range(100_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500_000
    assert shared[-1] == f"{99_999:0100}"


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


def test_it_works_where_libc_has_no_memfd_create(monkeypatch):
    old_libc = types.SimpleNamespace(syscall=ctypes.CDLL(None, use_errno=True).syscall)
    monkeypatch.setattr(memfd, "_libc", old_libc)
    assert list(SharedList(["a"])) == ["a"]
    monkeypatch.setattr(memfd, "_SYSCALL_NUMBERS", {})
    with pytest.raises(SafeClientError, match="needs memfd_create"):
        SharedList(["a"])


def test_it_maps_as_linux_5_10_and_gvisor_demand(monkeypatch):
    """soak/old_kernel.py does this on the real kernel."""
    real = mmap.mmap

    def refusing(fd, length, flags=mmap.MAP_SHARED, prot=mmap.PROT_READ | mmap.PROT_WRITE):
        if flags == mmap.MAP_SHARED and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE:
            raise PermissionError(errno.EPERM, "Operation not permitted")
        return real(fd, length, flags, prot)

    monkeypatch.setattr(mmap, "mmap", refusing)
    assert list(SharedList(["a"], name="old kernel")) == ["a"]


def test_it_outlives_its_builder_and_goes_with_its_last_user():
    handles, attached = Signal(), Signal()

    def build():
        shared = SharedList(range(3))
        handles.send((pickle.dumps(shared), shared._buffer.label, os.fstat(shared._buffer.fd)))
        Signal().then_hang()

    def attach_late():
        shared = pickle.loads(handle)
        check_numbers(shared)
        assert os.path.samestat(os.fstat(shared._buffer.fd), original)

    with child(build) as builder:
        handle, label, original = handles.wait()
        with child(lambda: attached.then_hang(pickle.loads(handle))):
            attached.wait()
            kill(builder)
            with child(attach_late) as latecomer:
                finish(latecomer)
    assert not list(sharing.finished(label))


def test_it_needs_neither_numpy_nor_torch():
    code = "import safeclient, sys; safeclient.SharedList([1], 'a')[0]; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=DEADLINE)
    assert not {"numpy", "torch"} & set(modules.split())
