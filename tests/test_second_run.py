"""A job's second run, with default settings: its data was regenerated, and the run was moved."""

# ruff: noqa: E402
import json

import pytest

streaming = pytest.importorskip("streaming")

import torch
import torch.distributed.checkpoint as dcp

from safeclient.streaming import StreamingFileDataset
from safeclient.torch import (
    CheckpointReader,
    CheckpointWriter,
    latest_checkpoint,
    prune_checkpoints,
)
from tests.streaming.support import loader, on_ranks

SAMPLES, BATCH = 64, 2


def publish(bucket, folder, version):
    """With plain boto3. Both versions have the same names, sizes and index.json."""
    columns = {"id": "int", "label": "int", "content_path": "str"}
    with streaming.MDSWriter(out=str(folder), columns=columns, size_limit=1024) as writer:
        for number in range(SAMPLES):
            writer.write({"id": number, "label": version, "content_path": f"{number:02}"})
            bucket.put(f"files/{number:02}", bytes([version]))
    bucket.put_folder(folder, "index")
    return (folder / "index.json").read_bytes()


def train(bucket, node, run, last_step):
    """Each step adds 1 to the weight. Gives the first step, the weight and the samples seen."""
    dataset = StreamingFileDataset(
        remote=bucket.url("index"),
        local=f"{node}/index",
        extra_remote=bucket.url("files"),
        extra_local=f"{node}/files",
        batch_size=BATCH,
        num_canonical_nodes=1,
        predownload=SAMPLES,  # so that the first run leaves all its data on the node
    )
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    step, seen = 0, []
    if url := latest_checkpoint(run):
        state = {"model": layer.state_dict(), "place": ""}
        dcp.load(state, storage_reader=CheckpointReader(url))
        step, position = json.loads(state["place"])
        dataset.load_state_dict(position)
    first = step
    for batch in loader(dataset, workers=1, batch_size=BATCH):
        optimizer.zero_grad()
        (-model(torch.ones(1))).backward()
        optimizer.step()
        step += 1
        seen += [(each["id"], each["label"], each["content"][0]) for each in batch]
        place = json.dumps([step, dataset.state_dict(step * BATCH * 2, from_beginning=True)])
        writer = CheckpointWriter(f"{run}/step-{step}")
        dcp.save({"model": layer.state_dict(), "place": place}, storage_writer=writer)
        if step == last_step:
            break
    return first, layer.weight.item(), seen


def test_a_moved_run_resumes_from_its_true_latest_step_on_the_new_data(bucket, server, tmp_path):
    old_index, node = publish(bucket, tmp_path / "first", version=1), tmp_path / "node"
    before = on_ranks(lambda rank: train(bucket, node, bucket.url("run"), last_step=11))
    assert publish(bucket, tmp_path / "second", version=2) == old_index

    other, client = server.new_bucket(), server.client
    for each in client.list_objects_v2(Bucket=bucket.name, Prefix="run/")["Contents"]:
        source = {"Bucket": bucket.name, "Key": each["Key"]}  # in key order: step-9 comes last
        client.copy_object(Bucket=other.name, Key=each["Key"], CopySource=source)
    moved = other.url("run")
    prune_checkpoints(moved, keep=2)
    after = on_ranks(lambda rank: train(bucket, node, moved, last_step=16))

    assert [result[:2] for result in before + after] == [(0, 11), (0, 11), (11, 16), (11, 16)]
    old, new = ([each for result in run for each in result[2]] for run in (before, after))
    assert ({each[1:] for each in old}, {each[1:] for each in new}) == ({(1, 1)}, {(2, 2)})
    assert sorted(each[0] for each in old + new) == list(range(SAMPLES))
    prune_checkpoints(moved, keep=1)
    left = client.list_objects_v2(Bucket=other.name)["Contents"]
    assert {each["Key"].split("/")[1] for each in left if "step-" in each["Key"]} == {"step-16"}
    assert latest_checkpoint(moved).rstrip("/") == f"{moved}/step-16"
