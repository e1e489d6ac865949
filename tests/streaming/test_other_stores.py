import concurrent.futures
import time

import pytest

pytest.importorskip("streaming")

from streaming import MDSWriter
from torch.utils.data import DataLoader

import safeclient
from safeclient.streaming import StreamingDataset, StreamingFileDataset
from testbed import faults


@pytest.fixture(params=["gs", "az", "hf"])
def remote(request, tmp_path):
    with MDSWriter(out=str(tmp_path / "set"), columns={"path": "str"}, size_limit=200) as writer:
        for number in range(8):
            writer.write({"path": f"{number}.txt"})
    for number in range(8):
        (tmp_path / f"set/{number}.txt").write_text(str(number))
    if request.param == "hf":
        for path in (tmp_path / "set").iterdir():
            request.getfixturevalue("hub").add("datasets/o/n", path.name, path.read_bytes())
        return "hf://datasets/o/n"
    root = request.getfixturevalue(f"{request.param}_root").replace("az:", "azure:")
    for path in (tmp_path / "set").iterdir():
        safeclient.Fetcher().upload_file(path, root + path.name)
    return root


def test_a_fetcher_brings_the_shards_and_the_files(remote, tmp_path):
    fetcher = safeclient.Fetcher()
    dataset = StreamingFileDataset(
        remote=remote,
        local=str(tmp_path / "local"),
        batch_size=2,
        num_canonical_nodes=1,
        file_columns={"path": "text"},
        extra_remote=remote,
        extra_local=tmp_path / "cache",
        fetcher=fetcher,
    )
    found = [text for batch in DataLoader(dataset, 2, num_workers=2) for text in batch["text"]]
    assert sorted(found) == [b"%d" % number for number in range(8)]
    assert fetcher.stats().requests


@pytest.mark.long
@pytest.mark.parametrize("remote", ["hf"], indirect=True)
def test_readers_wait_for_a_shard_whose_download_meets_a_rate_limit(remote, hub, tmp_path):
    options = {"download_timeout": 10, "download_retry": 1, "num_canonical_nodes": 1}
    dataset = StreamingDataset(
        remote=remote,
        local=str(tmp_path / "local"),
        batch_size=1,
        fetcher=safeclient.Fetcher(),
        **options,
    )
    hub.always(faults.rate_limit(time.monotonic() + 18))
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        assert list(threads.map(dataset.__getitem__, [0, 0])) == [{"path": "0.txt"}] * 2


@pytest.mark.parametrize("fetcher", [None, safeclient.S3Fetcher])
def test_without_one_streaming_downloads_as_it_always_has(tmp_path, monkeypatch, fetcher):
    asked = []
    monkeypatch.setattr(
        "safeclient.streaming._compat.upstream.download_with_streaming",
        lambda remote, *_: asked.append(remote) or (tmp_path / "absent").read_bytes(),
    )
    with pytest.raises(safeclient.NotFoundError):
        StreamingDataset(
            remote="gs://b/set", local=str(tmp_path), batch_size=1, fetcher=fetcher and fetcher()
        )
    assert asked[0] == "gs://b/set/index.json"
