import re
import runpy
import sys
from pathlib import Path

import pytest

pytest.importorskip("streaming")

from tests.streaming.support import write_files

EXAMPLE = Path(__file__).parents[2] / "examples/streaming_files.py"


def test_the_example_uploads_and_streams_a_folder(tmp_path, bucket, monkeypatch, capsys):
    folder = write_files(tmp_path / "source", 48, size=30_000) / "files"
    arguments = [str(folder), bucket.url("clips/"), f"--cache={tmp_path}/cache", "--limit=1 MB"]
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *arguments])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    hits = re.findall(r"48 samples, 48 distinct, .*; (\d+) cache hits", capsys.readouterr().out)
    assert len(hits) == 2
    assert int(hits[0]) == 0 < int(hits[1])
