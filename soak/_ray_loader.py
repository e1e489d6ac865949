"""A job for Ray Train that reads a `Loader`, fails once in mid-epoch, and resumes."""

import json
import tempfile
from pathlib import Path

import ray.train.torch
import torch

import safeclient
from safeclient.torch import Loader, ShardDataset
from soak._launched_job import BATCH, CACHE_LIMIT, EPOCHS, make_model

SAVED_AT, FAILS_AT = 25, 28


def prepare(sample):
    return sample["id"], sample["content_path"] == str(sample["id"])


def make_dataset(data, folder):
    fetcher = safeclient.Fetcher(cache=safeclient.Cache(folder / "files", CACHE_LIMIT))
    return ShardDataset(f"{data}/index/", prepare, fetcher)


def make_loader(dataset):
    return Loader(dataset, BATCH, shuffle=True, num_workers=2)


def in_worker(config):
    sent, rank = config["sent"], ray.train.get_context().get_world_rank()
    loader = sent if isinstance(sent, Loader) else make_loader(sent)
    try:
        ray.train.torch.prepare_data_loader(loader)
    except AttributeError as error:
        assert "leave out prepare_data_loader" in str(error)
    else:
        raise AssertionError("prepare_data_loader took a Loader")
    model = ray.train.torch.prepare_model(make_model())

    record = {"epochs": [[] for _ in range(EPOCHS)], "wrong": 0, "steps": 0}
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as saved:
            state, record = json.loads(Path(saved, f"{rank}.json").read_text())
        loader.load_state_dict(state)
    for epoch in range(loader.epoch, EPOCHS):
        for ids, intact in loader:
            model(torch.ones(len(ids), 32)).sum().backward()
            record["epochs"][epoch] += ids.tolist()
            record["wrong"] += int((~intact).sum())
            record["steps"] += 1
            if record["steps"] == SAVED_AT:
                save(rank, loader, record)
            if record["steps"] == FAILS_AT and not checkpoint:
                ray.train.get_all_reported_checkpoints()  # waits until Ray has noted the save
                raise RuntimeError("the planned failure")
    assert checkpoint
    (config["folder"] / f"rank{rank}.json").write_text(json.dumps(record))


def save(rank, loader, record):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, f"{rank}.json").write_text(json.dumps([loader.state_dict(), record]))
        ray.train.report({}, checkpoint=ray.train.Checkpoint.from_directory(folder))
