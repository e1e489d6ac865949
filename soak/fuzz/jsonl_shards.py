"""JSON Lines, plain and compressed, beside the json module."""

import gzip
import json

from safeclient._shards.formats.codecs import codec_of
from safeclient._shards.formats.json_values import BLANK
from safeclient._shards.formats.jsonl import JsonLines
from soak.fuzz._shards import samples_of

_LINES = '{"a": 1, "b": [1.5, null]}\n{"text": "é\u2028\\n\\ud83d\\ude00"}\n{"n": -0.0}'.encode()


def seeds():
    yield _LINES
    yield b"\xef\xbb\xbf" + _LINES.replace(b"\n", b"\r\n \r\n") + b"\r\n"
    yield gzip.compress(_LINES[:9]) + gzip.compress(_LINES[9:])


def check(data):
    samples = samples_of(JsonLines(), data)
    if samples is None or codec_of(data):
        return samples is not None
    lines = [line.lstrip(BLANK).rstrip() for line in data.split(b"\n") if line.strip(BLANK)]
    for sample, line in zip(samples, lines, strict=True):
        try:
            expected = json.loads(line.decode())
        except ValueError:
            expected = None
        except RecursionError:
            continue
        assert repr(sample) == repr(expected if isinstance(expected, dict) else ValueError)
    return True
