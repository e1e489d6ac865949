import copy
import multiprocessing
import os
import pickle
import tracemalloc

import pytest

from safeclient import NotFoundError, SharedList, _migrations
from tests.cache.support import DEADLINE, FORK, Signal, child, in_parallel, kill
from tests.pickles import names_in
from tests.processes import START_METHODS, in_child, open_descriptors

# Of SharedList(["a", 1]), in each form that a release has written. Checkpoints hold these.
HANDLE = (
    b"ccopy_reg\n_reconstructor\np0\n(csafeclient._shared_list.shared_list\nSharedList\np1\n"
    b"c__builtin__\nobject\np2\nNtp3\nRp4\n(dp5\nV_buffer\np6\ncsafeclient._shared_list.holders\n"
    b"_attach\np7\n(Vsafeclient-list-95810eee63034b793d7b93ba77ff38ed\np8\nc_codecs\nencode\np9\n"
    b"(V\xaf\xd5\xae\x80%\xb6\x9c\xa0\xc1v\xfa}0\xb5t\xb9\np10\nVlatin1\np11\ntp12\nRp13\n"
    b"V/proc/6836/fd/3\np14\ntp15\nRp16\nsb."
)
WITH_ITEMS = bytes.fromhex(
    "800495ed000000000000008c2373616665636c69656e742e5f7368617265645f6c6973742e7368617265645f6c69"
    "7374948c0a5368617265644c6973749493942981947d948c075f627566666572948c2073616665636c69656e742e"
    "5f7368617265645f6c6973742e7069636b6c696e67948c055f6c6f61649493948c3073616665636c69656e742d6c"
    "6973742d39323561313462353462316333613632313831636333373962353931323465349443104492890bc8f337"
    "4bf672b6a920847b0b945d944329785e4b6c60f566d463800346288b0d4a33416997499ddc273e9b7b7f2bdab652"
    "a1a59a1b008edc090294618794529473622e"
)
PLAIN = bytes.fromhex(
    "800495c0000000000000008c0a73616665636c69656e74948c0a5368617265644c6973749493942981947d948c07"
    "5f627566666572948c086275696c74696e73948c057475706c659493945d94288c3073616665636c69656e742d6c"
    "6973742d6636393331346534393466643334643562636533613666633832363230623666944310d64366a2012d47"
    "6ac4b3012b308e4bad945d944329785e4b6c60f566d463800346288b0d4a3341e96bce698b1875ddb38e6c66d436"
    "e8f35e0b00832007c39461658594529473622e"
)


def memory_file_of(shared):
    return os.fstat(shared._buffer.fd).st_ino


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
@pytest.mark.parametrize("count", [0, 30_000])
def test_a_pickle_loads_after_every_holder_has_gone(protocol, count):
    items = [f"{number:0100}" if number % 2 else {"n": number} for number in range(count)]
    stored = in_child(lambda: pickle.dumps(SharedList(items), protocol))
    assert list(pickle.loads(stored)) == items


def test_loading_attaches_to_a_copy_that_is_at_hand():
    stored = Signal()

    def build():
        shared = SharedList(range(3))
        stored.send((pickle.dumps(shared), memory_file_of(shared)))
        Signal().then_hang()

    with child(build) as builder:
        pickled, original = stored.wait()
        first = pickle.loads(pickled)
        kill(builder)
    before = open_descriptors()
    more = [pickle.loads(pickled) for _ in range(50)]
    assert open_descriptors() <= before
    assert {memory_file_of(each) for each in [first, *more]} == {original}


def test_ranks_that_load_one_pickle_together_hold_one_copy():
    stored = in_child(lambda: pickle.dumps(SharedList(bytes(1 << 20) for _ in range(50))))
    files, together = FORK.Array("q", 4), FORK.Barrier(4)

    def rank(number):
        together.wait(DEADLINE)
        shared = pickle.loads(stored)
        files[number] = memory_file_of(shared)
        together.wait(DEADLINE)

    in_parallel(4, rank)
    assert len(set(files)) == 1


def test_pickling_makes_no_whole_copy_of_a_list_of_urls():
    shared = SharedList(f"s3://bucket/{'folder/' * 20}{number:08}.jpg" for number in range(100_000))
    tracemalloc.start()
    pickle.dumps(shared)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < os.fstat(shared._buffer.fd).st_size / 4


@pytest.mark.parametrize("method", START_METHODS)
def test_a_starting_worker_is_sent_no_items(method, monkeypatch):
    shared = SharedList(range(3))
    monkeypatch.delattr("safeclient._shared_list.buffer.Buffer.pieces")
    assert in_child(memory_file_of, shared, method=method) == memory_file_of(shared)


def test_a_queue_delivers_a_list_whose_sender_has_ended():
    queue = multiprocessing.SimpleQueue()
    in_child(lambda: queue.put(SharedList(["ab"])))
    assert list(queue.get()) == ["ab"]


@pytest.mark.parametrize("stored", [WITH_ITEMS, PLAIN], ids=["with-items", "plain"])
def test_a_stored_pickle_with_items_loads(stored):
    assert list(pickle.loads(stored)) == ["a", 1]


def test_a_pickle_names_only_the_public_class_and_holds_shared_items_once():
    shared = SharedList([os.urandom(10_000)])
    stored = pickle.dumps([shared, SharedList(shared)], 4)
    assert len(stored) < 15_000
    assert names_in(stored) == {"safeclient.SharedList", "builtins.tuple"}


def test_a_stored_handle_loads_and_raises_only_when_read():
    shared = pickle.loads(pickle.dumps(copy.deepcopy(pickle.loads(HANDLE))))
    assert "gone" in repr(shared)
    for read in len, list, lambda shared: shared[0], lambda shared: shared[:]:
        with pytest.raises(NotFoundError, match=r"only a handle.*Build the list"):
            read(shared)


def test_a_handle_still_attaches_while_a_process_holds_the_list():
    sent = Signal()

    def hold():
        shared = SharedList(range(3))
        held = shared._buffer
        shared._buffer = _migrations.LostBuffer(held.label, held.identity)
        sent.send(pickle.dumps(shared))
        Signal().then_hang()

    with child(hold):
        assert list(pickle.loads(sent.wait())) == [0, 1, 2]
