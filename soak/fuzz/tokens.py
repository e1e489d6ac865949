"""The headers of token files: as the file's own start, and as Megatron's index beside it."""

import io
import struct

import numpy as np

from safeclient._shards.formats.tokens import Tokens
from soak.fuzz._shards import samples_of

IS_TEXT = False
_TOKENS = np.arange(40, dtype="uint16")


def seeds():
    out = io.BytesIO()
    np.save(out, _TOKENS.reshape(4, 10))
    yield out.getvalue()
    yield struct.pack("<iii1012x", 20240520, 1, 40) + _TOKENS.tobytes()
    yield b"MMIDIDX\0\0" + struct.pack("<QBQQiiqq", 1, 8, 2, 0, 10, 30, 0, 20)


def check(data):
    format = Tokens("uint16", 5, stride=4)
    alone = samples_of(format, data)
    assert all(sample.astype("uint16").tobytes() in data for sample in alone or ())
    indexed = samples_of(format, _TOKENS.tobytes(), url="a.bin", others={".idx": data})
    assert indexed is None or len(indexed) == 9
    return alone is not None or indexed is not None
