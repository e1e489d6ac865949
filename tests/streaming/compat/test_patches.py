"""Which functions of other libraries are replaced, and when."""

import json
import subprocess
import sys

import pytest

pytest.importorskip("streaming")

from tests.streaming.support import write_shards

WATCH = """
import json, sys
import streaming

def members():
    names = [n for n in sys.modules if n.startswith(("streaming", "torch.utils.data"))]
    owners = {name: sys.modules[name] for name in names}
    for name in names:
        classes = [each for each in vars(owners[name]).values() if isinstance(each, type)]
        owners |= {each.__name__: each for each in classes if each.__module__ == name}
    return {f"{at}.{name}": value for at in owners for name, value in vars(owners[at]).items()}

def report():
    global before
    now = members()
    print(json.dumps(sorted(name for name in before if now[name] is not before[name])))
    before = now

before = members()
import safeclient.streaming
report()
safeclient.streaming.StreamingDataset(local=sys.argv[1])
report()
safeclient.streaming.install()
report()
"""


@pytest.mark.long
def test_importing_patches_nothing_and_the_rest_is_as_listed(tmp_path):
    command = [sys.executable, "-c", WATCH, write_shards(tmp_path / "local", 5)]
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=360).stdout
    at_import, at_first_dataset, at_install = map(json.loads, printed.splitlines())
    assert at_import == []
    assert at_first_dataset == [
        "StreamingDataLoader.state_dict",
        "StreamingDataset.__init__",
        "_BaseDataLoaderIter.__init__",
        "_BaseDataLoaderIter.__next__",
        "_IterableDatasetFetcher.__init__",
        "streaming.base.dataset.get_shm_prefix",
        "streaming.base.dataset.maybe_init_dist",
    ]
    assert at_install == [
        "Stream.__init__",
        "StreamingDataset.__init__",
        "StreamingOutsideDTWebVid.__init__",
        "StreamingOutsideGIWebVid.__init__",
    ]
