"""What torch lets a planner, a tensor or a subclass do, and its own writer and reader accept."""

import dataclasses
import io
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

import safeclient
from safeclient.torch import CheckpointReader, CheckpointWriter, prune_checkpoints
from testbed import faults
from tests.torch.checkpoint import features
from tests.torch.checkpoint.support import URL, failure_of, files, load, on_ranks, save, state


class RawSaver(dcp.DefaultSavePlanner):
    def transform_object(self, write_item, value):
        return io.BytesIO(value)


class RawLoader(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item, value):
        self.original_state_dict[read_item.dest_index.fqn] = value.read()


@pytest.mark.parametrize("writer", [CheckpointWriter, dcp.FileSystemWriter])
@pytest.mark.parametrize("values", [[b"", b"1", b"", b"", b"2", b""], [b""]])
def test_an_item_may_have_no_bytes(tmp_path, writer, values):
    saved = dict(zip("abcdef", values, strict=False))
    dcp.save(saved, storage_writer=writer(tmp_path), planner=RawSaver())
    loaded = dict.fromkeys(saved)
    dcp.load(loaded, storage_reader=CheckpointReader(tmp_path), planner=RawLoader())
    assert loaded == saved


def shard_of(values, offset, size, whole):
    """torch's `CheckpointableTensor`: the first `size` values are data, and the rest padding."""
    tensor = torch.tensor(values)
    tensor.global_shape, tensor.global_offsets = (whole,), ((offset,),)
    tensor.local_offsets, tensor.local_sizes = ((0,),), ((size,),)
    return tensor


@features.needs_use_collectives
def test_a_shards_padding_is_not_taken_for_a_missing_part(scripted):
    saved, loaded = shard_of([1, 2, 3, 0], 0, 3, 3), shard_of([0, 0, 0, 9], 0, 3, 3)
    dcp.save({"t": saved}, storage_writer=CheckpointWriter(URL), use_collectives=False)
    dcp.load({"t": loaded}, storage_reader=CheckpointReader(URL))
    assert loaded.tolist() == [1, 2, 3, 9]


@features.needs_use_collectives
def test_a_tensor_may_list_its_own_shards(scripted):
    dcp.save({"t": torch.ones(2, 4)}, storage_writer=CheckpointWriter(URL), use_collectives=False)
    halves = [torch.zeros(2, 2), torch.zeros(2, 2)]
    loaded = {"t": LocalShardsWrapper(halves, [(0, 0), (0, 2)])}
    dcp.load(loaded, storage_reader=CheckpointReader(URL))
    assert torch.cat(halves).all()


@features.needs_use_collectives
def test_a_rank_outside_a_tensors_mesh_needs_none_of_it(scripted):
    def job():
        dcp.save({"t": torch.ones(2)}, storage_writer=CheckpointWriter(URL), use_collectives=False)
        loaded = DTensor.from_local(torch.zeros(2), DeviceMesh("cpu", [0]), [Shard(0)])
        dcp.load({"t": loaded}, storage_reader=CheckpointReader(URL))
        return loaded.to_local().tolist()

    assert on_ranks(2, job) == [[1, 1], []]


@features.needs_use_collectives
def test_an_empty_shard_does_not_hide_another_ranks_at_the_same_offset(scripted):
    def job():
        own = shard_of([1, 2], 0, 2 * dist.get_rank(), 2)
        dcp.save({"t": own}, storage_writer=CheckpointWriter(URL), use_collectives=False)

    on_ranks(2, job)
    dcp.load(loaded := {"t": torch.tensor([0, 0])}, storage_reader=CheckpointReader(URL))
    assert loaded["t"].tolist() == [1, 2]


class Packed(torch.Tensor):
    """As a quantized weight may be, it can be copied and not sliced."""

    def __getitem__(self, key):
        raise NotImplementedError

    narrow = __getitem__


def test_a_tensor_that_is_loaded_whole_is_not_sliced(scripted):
    dcp.save({"t": torch.ones(2).as_subclass(Packed)}, storage_writer=CheckpointWriter(URL))
    with torch.serialization.safe_globals([Packed]):
        dcp.load(loaded := {"t": torch.zeros(2)}, storage_reader=CheckpointReader(URL))
    assert loaded["t"].all()


@pytest.mark.parametrize("has_storage_meta", [True, False])
def test_an_older_torchs_metadata_lacks_the_newer_fields(tmp_path, has_storage_meta):
    metadata = dcp.save(state(1), checkpoint_id=tmp_path)
    vars(metadata.storage_meta).pop("modules", None)  # as torch 2.6 writes it
    vars(metadata).pop("version", None)
    if not has_storage_meta:
        del metadata.storage_meta
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert load(tmp_path) == 1
    assert CheckpointReader(tmp_path).read_metadata().storage_meta.load_id


@features.needs_modules
def test_a_subclasss_storage_meta_is_stored(scripted):
    class Noting(CheckpointWriter):
        def storage_meta(self):
            return dataclasses.replace(super().storage_meta(), modules=["mine"])

    dcp.save(state(1), storage_writer=Noting(URL))
    assert CheckpointReader(URL).read_metadata().storage_meta.modules == ["mine"]


def test_a_reader_that_is_reset_verifies_the_new_checkpoint(scripted):
    class Given(CheckpointReader):
        def set_up_storage_reader(self, metadata, is_coordinator):
            self.reset(URL)
            super().set_up_storage_reader(CheckpointReader(URL).read_metadata(), is_coordinator)

    save(1, f"{URL}-earlier")
    save(2)
    scripted.always(
        lambda request, reply: "distcp" in request.key and faults.flip_byte(70)(request, reply)
    )
    assert isinstance(failure_of(load, reader=Given(f"{URL}-earlier")), safeclient.IntegrityError)


def test_pruning_removes_the_empty_files_of_torchs_writer(scripted, tmp_path):
    dcp.save({"t": torch.ones(1)}, storage_writer=dcp.FileSystemWriter(tmp_path, thread_count=3))
    for path in sorted(tmp_path.iterdir(), reverse=True):
        scripted.put(f"run/step-0/{path.name}", path.read_bytes())
    save(1, "s3://bucket/run/step-1")
    assert prune_checkpoints("s3://bucket/run", keep=1) == ["s3://bucket/run/step-0"]
    assert not files(scripted, "s3://bucket/run/step-0")
