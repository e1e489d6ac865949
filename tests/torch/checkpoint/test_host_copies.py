"""What a save copies, and when. The GPU is a stand-in: see also `soak/gpu_checkpoints.py`."""

import gc
import threading
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec

import safeclient
from safeclient._transfer import stream
from safeclient.torch import CheckpointReader, CheckpointWriter
from safeclient.torch._checkpoint import host_copies, tensors
from tests.processes import DEADLINE
from tests.torch.checkpoint.support import URL, load, on_ranks, state


@pytest.fixture
def gpu(monkeypatch):
    """Has all float tensors. A copy is made only once somebody waits for it or for a later one."""

    def start_copy(tensor):
        copies.append((torch.zeros_like(tensor), tensor.clone()))
        so_far = copies.copy()
        event = mock.Mock(synchronize=lambda: [to.copy_(source) for to, source in so_far])
        return copies[-1][0], event

    copies = []
    monkeypatch.setattr(host_copies, "_is_on_a_gpu", torch.is_floating_point)
    monkeypatch.setattr(host_copies, "_start_copy", start_copy)
    return copies


def assert_holds(url, expected):
    loaded = {name: torch.zeros_like(each) for name, each in expected.items()}
    dcp.load(loaded, storage_reader=CheckpointReader(url))
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("ahead", "started"), [(0, [0, 0, 0, 0]), (1, [2, 3, 4, 4]), (800, [3, 4, 4, 4])]
)
def test_the_next_tensors_leave_the_gpu_while_one_is_written(tmp_path, gpu, ahead, started):
    def write(self, tensor, stays):
        seen.append(len(gpu))
        return real(self, tensor, stays)

    saved, seen, real = {name: torch.rand(100) for name in "abcd"}, [], tensors.TensorWriter.write
    with mock.patch.object(tensors.TensorWriter, "write", write):
        dcp.save(saved, storage_writer=CheckpointWriter(tmp_path, per_thread_copy_ahead=ahead))
    assert seen == started
    assert_holds(tmp_path, saved)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=["gpu", "host"])
def test_a_planner_may_use_one_buffer_for_every_item(tmp_path, gpu, dtype):
    class Lending(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return buffer.copy_(value)

    buffer = torch.zeros(9, dtype=dtype)
    saved = {str(n): torch.full_like(buffer, n) for n in range(4)}
    dcp.save(saved, storage_writer=CheckpointWriter(tmp_path), planner=Lending())
    assert_holds(tmp_path, saved)


def test_a_snapshot_is_not_written_over_while_an_earlier_save_reads_it(scripted, gpu):
    class Late(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            assert staged.wait(DEADLINE)
            return super().resolve_data(item)

    def job():
        writer, live = CheckpointWriter(URL, cache_staged_state_dict=True), state(1)
        first = dcp.async_save(live, storage_writer=writer, planner=Late())
        live["sharded"].add_(1000)
        live["model"]["bias"].add_(1)
        second = writer.stage(live | {"step": 2, "new": torch.ones(2)})
        staged.set()
        first.result(DEADLINE)
        dcp.save(second, storage_writer=writer, checkpoint_id=f"{URL}-2")
        return load(), load(f"{URL}-2"), bool(gpu)

    staged = threading.Event()
    assert on_ranks(2, job) == [(1, 2, True)] * 2


def test_fsdp1s_sharded_tensors_are_staged_and_shared(tmp_path):
    def job():
        spec = ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
        live = {name: sharded_tensor.ones(spec, 4, 3) for name in "ab"}
        writer = CheckpointWriter(tmp_path, cache_staged_state_dict=True)
        staged = writer.stage(live)
        live["b"].local_tensor().zero_()
        dcp.save(staged, storage_writer=writer)
        loaded = {name: torch.zeros(4, 3) for name in live}
        reader = CheckpointReader(tmp_path, share_with=torch.distributed.group.WORLD)
        dcp.load(loaded, storage_reader=reader)
        return [each.sum().item() for each in loaded.values()]

    assert on_ranks(2, job) == [[12, 12]] * 2


def test_a_saved_snapshot_is_free_for_the_next_without_a_collection(tmp_path):
    writer = CheckpointWriter(tmp_path, cache_staged_state_dict=True)
    staged = writer.stage({name: torch.rand(9) for name in "abc"})
    storages = [weakref.ref(each.untyped_storage()) for each in staged.values()]
    gc.disable()
    try:
        dcp.save(staged, storage_writer=writer)
        del staged
        assert [each() for each in storages] == [None] * 3
    finally:
        gc.enable()


def test_the_states_own_memory_is_sent_without_a_buffer(scripted, small_upload_parts, monkeypatch):
    monkeypatch.setattr(stream, "_STAGES", [(5000, 1000)])
    saved = {str(n): torch.rand(2000) for n in range(20)}
    with mock.patch.object(stream.UploadStream, "_free_buffer", autospec=True) as buffers:
        buffers.side_effect = lambda _: memoryview(bytearray(5000))
        dcp.save(saved, storage_writer=CheckpointWriter(URL))
    assert buffers.call_count == 2  # for the first tensor, which torch writes
    assert_holds(URL, saved)


@pytest.mark.parametrize("option", ["cache_staged_state_dict", "per_thread_copy_ahead"])
def test_a_bad_option_is_named(option):
    with pytest.raises(safeclient.InvalidArgumentError, match=option):
        CheckpointWriter("run", **{option: -1})
