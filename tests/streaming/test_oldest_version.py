"""The tests with `core` in their names, against the oldest mosaicml-streaming that we support."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OLDEST = ROOT / ".tools/streaming-oldest"
RUN = """
import sys, pytest, streaming
assert streaming.__version__.startswith("0.9."), streaming.__version__
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.timeout(900)
@pytest.mark.long
def test_the_oldest_version_passes(tmp_path):
    if not (OLDEST / "streaming").is_dir():
        pytest.skip("needs mosaicml-streaming 0.9 in .tools/streaming-oldest: run `make test-long`")
    arguments = [
        "tests/streaming",
        "-q",
        "-k",
        "core",
        f"--ignore={__file__}",
        "-p",
        "no:cacheprovider",
    ]
    result = subprocess.run(
        [sys.executable, "-c", RUN, *arguments, f"--basetemp={tmp_path}"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(OLDEST)},
        capture_output=True,
        text=True,
        timeout=880,
    )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    assert "skipped" not in result.stdout.splitlines()[-1]
