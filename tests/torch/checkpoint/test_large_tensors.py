"""A tensor beyond the reader's budget is loaded without a second copy of it."""

import io
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp

import safeclient
from safeclient._transfer import download
from safeclient.torch import CheckpointReader, CheckpointWriter
from safeclient.torch._checkpoint import items, slabs
from tests.torch.checkpoint.support import failure_of

SLAB = 20_000


@pytest.fixture(autouse=True)
def buffers(monkeypatch):
    """The sizes of the buffers that are alive, each time that one is made."""
    monkeypatch.setattr(items, "_BUDGET", 100_000)
    monkeypatch.setattr(items, "_LARGEST_REQUEST", 1)
    monkeypatch.setattr(slabs, "_SLAB_SIZE", SLAB)
    monkeypatch.setattr(slabs, "_AT_ONCE", 2)
    made, seen, new_buffer = [], [], download.new_buffer

    def counted(size):
        buffer = new_buffer(size)
        made.append((weakref.ref(buffer.obj), size))
        seen.append([each for reference, each in made.copy() if reference() is not None])
        return buffer

    monkeypatch.setattr(download, "new_buffer", counted)
    return seen


@pytest.mark.parametrize("writer", [CheckpointWriter, dcp.FileSystemWriter])
@pytest.mark.parametrize("shape", [(200_003,), (401, 500), (2, 1, 100_001)], ids=str)
def test_it_is_copied_into_place_as_it_arrives(tmp_path, buffers, writer, shape):
    saved = {"large": torch.rand(shape), "small": torch.rand(3)}
    dcp.save(saved, storage_writer=writer(tmp_path))
    loaded = {name: torch.zeros_like(each, dtype=torch.float64) for name, each in saved.items()}
    dcp.load(loaded, storage_reader=CheckpointReader(tmp_path))
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0, check_dtype=False)
    assert max(map(sum, buffers)) <= 8 * SLAB


def test_a_shard_takes_its_part_of_each_slab():
    whole, file = torch.rand(3, 50, 400), io.BytesIO()
    torch.save(whole, file)
    blob = file.getvalue()
    saved = slabs.SlabbedTensor(
        lambda span: memoryview(bytearray(blob[span.start : span.stop])), len(blob)
    )
    target = torch.zeros(90, 30, 2).permute(2, 1, 0)
    assert saved.holds((1, 7, 300), target.shape)
    assert not saved.holds((2, 7, 300), target.shape)
    saved.fill(slabs.Part((1, 7, 300), target))
    assert torch.equal(target, whole[1:, 7:37, 300:390])


def test_tensors_in_another_order_are_held_one_at_a_time(tmp_path, buffers, monkeypatch):
    monkeypatch.setattr(items, "_AT_ONCE", 1)
    monkeypatch.setattr(items, "_AHEAD", 1)
    saved = {name: torch.rand(400, 500).T for name in "abc"}
    dcp.save(saved, storage_writer=dcp.FileSystemWriter(tmp_path))
    loaded = {name: torch.zeros(500, 400) for name in saved}
    dcp.load(loaded, storage_reader=CheckpointReader(tmp_path))
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
    assert max(map(sum, buffers)) < 900_000


@pytest.mark.parametrize("at", [100, 400_000, -9], ids=["head", "data", "tail"])
def test_damage_is_an_error_and_none_of_it_stays(tmp_path, no_pauses, at):
    dcp.save({"large": torch.ones(200_000)}, storage_writer=CheckpointWriter(tmp_path))
    (path,) = tmp_path.glob("*.distcp")
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
    loaded = {"large": torch.zeros(200_000)}
    error = failure_of(dcp.load, loaded, storage_reader=CheckpointReader(tmp_path))
    assert isinstance(error, safeclient.IntegrityError)
    assert "'large'" in str(error)
    assert not loaded["large"].any()
