import gzip
import io
import pickle
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safeclient import AccessDeniedError, InvalidArgumentError
from safeclient._shards.formats.base import Damaged
from safeclient._shards.formats.tokens import Tokens
from tests.shards.formats.memory import MemoryFile, changed, read

IDS = np.arange(65_535, 65_535 - 100, -1)


def npy(array, version=None):
    out = io.BytesIO()
    np.lib.format.write_array(out, array, version)
    return out.getvalue()


def llmc(magic, version, dtype, width=0):
    header = np.zeros(256, np.int32)
    header[:4] = magic, version, len(IDS), width
    return header.tobytes() + IDS.astype(dtype).tobytes()


def megatron(code, dtype, cut=0):
    lengths = np.array([30, 70], np.int32)
    offsets = np.array([0, 30 * np.dtype(dtype).itemsize], np.int64)
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 2, 3)
    index += lengths.tobytes() + offsets.tobytes() + np.arange(3, dtype=np.int64).tobytes()
    data = IDS.astype(dtype).tobytes()
    return MemoryFile(data[: len(data) - cut], "text_document.bin", others={".idx": index})


def fairseq(code, dtype, lengths):
    """Megatron's index without its documents."""
    offsets = np.cumsum([0, *lengths[:-1]]) * np.dtype(dtype).itemsize
    index = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code, len(lengths))
    index += np.array(lengths, np.int32).tobytes() + offsets.tobytes()
    return MemoryFile(IDS.astype(dtype).tobytes(), "train.bin", others={".idx": index})


def litgpt(code, dtype):
    return b"LITPKDS" + struct.pack("<QBQ", 1, code, len(IDS)) + IDS.astype(dtype).tobytes()


def litdata(items):
    offsets = 4 * (items + 2) + np.linspace(0, len(BARE), items + 1).astype(int)
    return np.array([items, *offsets], np.uint32).tobytes() + BARE


def npz():
    out = io.BytesIO()
    np.savez(out, IDS)
    return out.getvalue()


BARE = IDS.astype("uint16").tobytes()
FILES = {
    "bare": ("uint16", MemoryFile(BARE, "train.bin")),
    "olmo": ("uint32", MemoryFile(IDS.astype("uint32").tobytes(), "part-0.npy")),
    "another index": ("uint16", MemoryFile(BARE, "a.bin", others={".idx": b"0 100\n"})),
    "npy": ("uint16", MemoryFile(npy(IDS.astype("uint16")))),
    "npy 2": ("int64", MemoryFile(npy(IDS.reshape(10, 10), (2, 0)))),
    "npy 3": (">i4", MemoryFile(npy(IDS.astype(">i4"), (3, 0)))),
    "llm.c": ("uint16", MemoryFile(llmc(20240520, 1, "uint16"))),
    "llm.c for llama": ("uint32", MemoryFile(llmc(20240801, 7, "uint32"))),
    "megatron": ("uint16", megatron(8, "uint16")),
    "megatron int32": ("int32", megatron(4, "int32")),
    "fairseq": ("uint16", fairseq(8, "uint16", [100])),
    "fairseq uint32": ("uint32", fairseq(9, "uint32", [30, 70])),
    "automodel": ("uint16", MemoryFile(llmc(278895051, 1, "uint16", width=2))),
    "automodel uint32": ("uint32", MemoryFile(llmc(278895051, 1, "uint32", width=4))),
    "litgpt": ("uint16", MemoryFile(litgpt(8, "uint16"))),
    "litgpt int32": ("int32", MemoryFile(litgpt(4, "int32"))),
}


@pytest.mark.parametrize("kind", FILES)
def test_each_kind_of_file(kind):
    dtype, file = FILES[kind]
    for block_size in 1, 50, 2**20:
        samples = read(Tokens(dtype, 8), file, block_size)
        assert np.array_equal(samples, IDS[:96].reshape(12, 8))
    assert samples[0].dtype == np.int64 and samples[0].flags.writeable


@settings(max_examples=150)
@given(st.integers(0, 100), st.integers(1, 20), st.integers(1, 25), st.integers(1, 200))
def test_any_length_and_stride(tokens, length, stride, block_size):
    samples = read(Tokens("uint16", length, stride), BARE[: 2 * tokens], block_size)
    expected = [IDS[at : at + length].tolist() for at in range(0, tokens - length + 1, stride)]
    assert [sample.tolist() for sample in samples] == expected


@pytest.mark.parametrize("kind", ["npy", "llm.c", "llm.c for llama", "megatron", "litgpt"])
def test_a_dtype_that_contradicts_the_header(kind):
    dtype, file = FILES[kind]
    with pytest.raises(InvalidArgumentError, match=f"is int16, but its .* says {dtype}"):
        Tokens("int16", 8).scan(file, 100)


DAMAGE = {
    "no whole number": MemoryFile(BARE[:-1]),
    "but its .npy header says": MemoryFile(FILES["npy"][1].data[:-2]),
    "header is not valid": MemoryFile(changed(FILES["npy"][1].data, 10, b"((")),
    "Fortran": MemoryFile(npy(IDS.astype("uint16").reshape(10, 10).T)),
    "but its llm.c header says": MemoryFile(FILES["llm.c"][1].data + b"\0\0"),
    "inside its llm.c header": MemoryFile(FILES["llm.c"][1].data[:8]),
    "unknown version 2": MemoryFile(llmc(20240520, 2, "uint16")),
    "but its .idx file says": megatron(8, "uint16", cut=2),
    "unknown version or dtype": megatron(99, "uint16"),
    ".idx file is cut short": MemoryFile(BARE, "a.bin", others={".idx": b"MMIDIDX\0\0"}),
    "name only the .bin": MemoryFile(FILES["megatron"][1].others[".idx"]),
    "compressed with gz": MemoryFile(gzip.compress(BARE), "a.bin.gz"),
    "with zstd": MemoryFile(b"\x28\xb5\x2f\xfd" + BARE, "chunk-0-0.zstd.bin"),
    "tokens of 3 bytes": MemoryFile(llmc(278895051, 1, "uint16", width=3)),
    "inside its LitGPT header": MemoryFile(b"LITPKDS\1"),
    "but its LitGPT header says": MemoryFile(litgpt(8, "uint16")[:-2]),
    "LitGPT header has an unknown": MemoryFile(litgpt(99, "uint16")),
    "chunk of litData": MemoryFile(litdata(4)),
    "is a chunk of litData": MemoryFile(litdata(2000)),
    "multiple-choice": MemoryFile(llmc(20240522, 1, "uint16")),
    "zip archive": MemoryFile(npz(), "train.bin"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(message):
    with pytest.raises(Damaged, match=message):
        Tokens("uint16", 8).scan(DAMAGE[message], 100)


def test_a_store_that_refuses_to_say_whether_there_is_an_index():
    class Refusing(MemoryFile):
        def beside(self, suffix):
            raise AccessDeniedError("403")

    assert len(read(Tokens("uint16", 10), Refusing(BARE, "train.bin"))) == 10


def test_tokens_that_look_like_gzip():
    assert read(Tokens("uint16", 2), b"\x1f\x8b\x08\0")[0].tolist() == [0x8B1F, 8]


@pytest.mark.parametrize("start", [[1, 12, 7], [50_000, 200_008, 7], [0, 8], [0x04034B50, 7]])
def test_tokens_that_start_as_a_litdata_chunk_or_a_zip_archive_does(start):
    tokens = np.array([*start, *IDS], np.uint32)
    assert np.array_equal(read(Tokens("uint32", len(tokens)), tokens.tobytes()), [tokens])


def test_a_file_or_record_that_is_too_short():
    format = Tokens("uint16", 10)
    with pytest.raises(Damaged):
        read(format, BARE[:-2], layout=format.scan(MemoryFile(BARE), 50))
    with pytest.raises(ValueError, match="18 bytes"):
        format.decoder(None)(BARE[:18])


@pytest.mark.parametrize(
    "arguments",
    [("float32", 8), (None, 8), ("u16", 8), (8, "u2"), ("u2", 0), ("u2", 1.5), ("u2", 8, True)],
)
def test_bad_arguments(arguments):
    with pytest.raises(InvalidArgumentError, match="must be"):
        Tokens(*arguments)


def test_it_pickles_as_its_arguments():
    tokens = Tokens(np.uint16, np.int64(9), stride=8)
    make, arguments = tokens.__reduce__()
    assert b"numpy" not in pickle.dumps(arguments)
    assert repr(make(*arguments)) == "Tokens('uint16', 9, stride=8)"
    assert tokens.layout_key != Tokens("uint16", 9).layout_key


def test_samples_go_straight_into_an_embedding():
    torch = pytest.importorskip("torch")
    batch = torch.utils.data.default_collate(read(Tokens(torch.uint16, 10), BARE))
    assert torch.nn.Embedding(2**16, 2)(batch).shape == (10, 10, 2)
