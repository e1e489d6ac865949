"""Like tensors share the frame that torch made for the first."""

import io
import zipfile
import zlib
from unittest import mock

import pytest
import torch

from safeclient.torch._checkpoint import tensors as module
from safeclient.torch._checkpoint.tensors import TensorReader, TensorWriter


def marked(tensor):
    tensor.note = str(tensor[0])
    return tensor


def write(tensors):
    writer, blobs = TensorWriter(lambda data: blobs[-1].extend(data)), []
    for tensor in tensors:
        blobs.append(bytearray())
        assert writer.write(tensor) == (zlib.crc32(blobs[-1]), len(blobs[-1]))
    return blobs


PLAIN = {
    "large": lambda: torch.rand(100, 300),
    "turned": lambda: torch.rand(3, 5).T,
    "scalar": lambda: torch.rand(()),
    "bfloat16": lambda: torch.rand(7).bfloat16(),
    "float8": lambda: torch.rand(70).to(torch.float8_e4m3fn),
    "bool": lambda: torch.rand(99) > 0.5,
    "complex": lambda: torch.rand(5, dtype=torch.complex64),
    "channels last": lambda: torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
}
OTHERS = {
    "empty": lambda: torch.rand(0, 2),
    "conjugate": lambda: torch.rand(5, dtype=torch.complex64).conj(),
    "with an attribute": lambda: marked(torch.rand(4)),
}


@pytest.mark.parametrize("name", PLAIN | OTHERS)
def test_every_blob_is_a_sound_zip_that_torch_loads(name):
    torch.manual_seed(0)
    tensors, reader = [(PLAIN | OTHERS)[name]() for _ in range(3)], TensorReader()
    with mock.patch("torch.save", wraps=torch.save) as saves:
        blobs = write(tensors)
    with mock.patch("torch.load", wraps=torch.load) as loads:
        ours = [reader.read(memoryview(blob)) for blob in blobs]
    assert saves.call_count == loads.call_count == (1 if name in PLAIN else 3)
    for tensor, blob, read in zip(tensors, blobs, ours, strict=True):
        assert zipfile.ZipFile(io.BytesIO(blob)).testzip() is None
        for loaded in read, torch.load(io.BytesIO(blob)):
            torch.testing.assert_close(loaded, tensor, rtol=0, atol=0, check_stride=True)
            assert vars(loaded) == vars(tensor)


@pytest.mark.parametrize("name", PLAIN | OTHERS)
def test_a_large_blob_is_not_copied_though_it_is_the_first_of_its_kind(name, monkeypatch):
    monkeypatch.setattr(module, "_LARGEST_TO_COPY", 0)
    tensor = (PLAIN | OTHERS)[name]()
    (blob,) = write([tensor])
    read = TensorReader().read(memoryview(blob))
    torch.testing.assert_close(read, tensor, rtol=0, atol=0, check_stride=True)
    assert vars(read) == vars(tensor)
    start = torch.frombuffer(blob, dtype=torch.uint8).data_ptr()
    assert (start <= read.data_ptr() < start + len(blob)) == (name in PLAIN)


def test_tensors_of_one_size_keep_their_own_types_and_shapes():
    first = torch.arange(12.0)
    tensors = [
        first,
        first.int(),
        first.reshape(3, 4),
        first.reshape(4, 3),
        first.reshape(4, 3).T,
    ] * 2
    reader = TensorReader()
    loaded = [reader.read(memoryview(blob)) for blob in write(tensors)]
    torch.testing.assert_close(loaded, tensors, check_stride=True)


def test_a_failed_write_keeps_its_error():
    with pytest.raises(PermissionError):
        TensorWriter(mock.Mock(side_effect=PermissionError)).write(torch.ones(1))


@pytest.mark.parametrize("shift", [1, 8])
def test_a_blob_may_lie_at_any_address(shift):
    tensors, reader = [torch.rand(50, dtype=torch.complex128) for _ in range(3)], TensorReader()
    for tensor, blob in zip(tensors, write(tensors), strict=True):
        read = reader.read(memoryview(bytearray(shift) + blob)[shift:])
        assert read.data_ptr() % 16 == 0
        assert torch.equal(read, tensor)


def test_the_callers_tensors_and_default_device_do_not_matter():
    tensors, reader = [torch.rand(5), torch.rand(5)], TensorReader()
    with torch.device("meta"):
        loaded = [reader.read(memoryview(blob)) for blob in write(tensors)]
    torch.testing.assert_close(loaded, tensors)
    assert [len(tensor.resize_(99)) for tensor in tensors] == [99, 99]


def test_a_copy_into_a_tensor_is_one_that_torch_would_make():
    source = torch.rand(3, 4)
    for target in torch.zeros(5, 4)[1:4], torch.zeros(4, 3).T, torch.zeros(3, 4).double():
        version = target._version
        module.copy_into(target, source)
        assert (torch.equal(target.float(), source), target._version > version) == (True, True)
    module.copy_into(torch.zeros(3, 4, device="meta"), source)
