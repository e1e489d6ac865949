import io
import pickle

import pytest

import safeclient
from tests.processes import in_child

torch = pytest.importorskip("torch")
ours = pytest.importorskip("safeclient.torch")


def test_object_dataset_feeds_forked_workers(root):
    for number in range(12):
        safeclient.Fetcher().put(f"{root}set/{number:02}.txt", b"%d" % number)
    dataset = ours.ObjectDataset.from_prefix(root + "set/", int, suffix=".TXT")
    assert dataset[3] == pickle.loads(pickle.dumps(dataset))[3] == 3
    loader = torch.utils.data.DataLoader(dataset, 4, num_workers=2, multiprocessing_context="fork")
    assert [torch.cat(list(loader)).tolist() for _ in range(2)] == [list(range(12))] * 2


def test_only_object_dataset_takes_other_urls(hub, tmp_path):
    (tmp_path / "file").write_bytes(b"local")
    urls = [hub.add("owner/model", "file", b"hub"), tmp_path / "file"]
    assert ours.ObjectDataset(urls).__getitems__([1, 0]) == [b"local", b"hub"]
    with pytest.raises(safeclient.InvalidArgumentError):
        ours.S3Dataset(urls)


@pytest.mark.minio
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_checkpoints_are_saved_found_loaded_and_pruned(root, tmp_path):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    for step in 1, 2, 2:
        state = {"weights": torch.full((3 * 2**20,), float(step)), "step": step}
        dcp.save(state, storage_writer=ours.CheckpointWriter(f"{root}run/step-{step}"))
    latest, state = ours.latest_checkpoint(root + "run"), {"weights": torch.zeros(3 * 2**20)}
    dcp.load(state, storage_reader=ours.CheckpointReader(latest))
    assert (latest, state["weights"].unique().tolist()) == (root + "run/step-2", [2])
    assert ours.prune_checkpoints(root + "run", keep=1) == [root + "run/step-1"]
    fetcher = safeclient.Fetcher()
    assert [info.url for info in fetcher.list(root + "run/", recursive=False)] == [f"{latest}/"]
    assert len(list(fetcher.list(root))) == 3
    for info in fetcher.list(root):
        fetcher.download_file(info.url, tmp_path / "plain" / info.url.rpartition("/")[2])
    dcp.load(state := {"step": 0}, checkpoint_id=tmp_path / "plain")
    assert state == {"step": 2}


def test_webdataset_writes_and_reads_each_store(gs_root, az_root, hub):
    webdataset = pytest.importorskip("webdataset")

    def job():
        own = webdataset.gopen_schemes["gs"]
        ours.install_webdataset()
        assert webdataset.gopen_schemes["gs"] is own
        ours.install_webdataset(safeclient.Fetcher())
        for root in gs_root, az_root:
            with webdataset.TarWriter(root + "0.tar") as shard:
                shard.write({"__key__": "0", "txt": root})
        urls = [gs_root + "0.tar", az_root + "0.tar", on_the_hub]
        dataset = webdataset.WebDataset(urls, shardshuffle=False)
        return [each["txt"] for each in torch.utils.data.DataLoader(dataset, None, num_workers=1)]

    with webdataset.TarWriter(archive := io.BytesIO()) as shard:
        shard.write({"__key__": "0", "txt": "hub"})
    on_the_hub = hub.add("datasets/o/n", "0.tar", archive.getvalue())
    assert in_child(job) == [gs_root.encode(), az_root.encode(), b"hub"]
