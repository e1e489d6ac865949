"""An S3Dataset that is saved, copied or sent, and read where its process has gone."""

import copy
import os
import pickle
import shutil
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest

import safeclient
from tests.boto.test_credentials import key_of
from tests.processes import DEADLINE, START_METHODS, in_child
from tests.torch.support import flat, numbered
from tests.zygote import preloaded

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader  # noqa: E402

from safeclient.torch import ObjectDataset, S3Dataset  # noqa: E402

EXPECTED = [(number, f"label {number}") for number in range(3)]


@pytest.fixture
def make(scripted):
    urls = [scripted.put(str(number), b"%d" % number) for number in range(3)]
    return lambda fetcher=None: S3Dataset(urls, int, fetcher, labels=dict(EXPECTED).values())


def items_of(dataset):
    return dataset.__getitems__(range(len(dataset)))


@pytest.mark.parametrize("library", ["pickle", "cloudpickle"])
def test_a_pickle_is_read_after_its_process_has_gone(make, library):
    dumps = pytest.importorskip(library).dumps
    dataset = pickle.loads(in_child(lambda: dumps(make())))
    assert items_of(dataset) == items_of(copy.deepcopy(dataset)) == EXPECTED


@pytest.mark.parametrize("version", [1, 2])
def test_frozen_datasets_still_read(scripted, version):
    """Version 1 was pickled by commit 1a08526. The port is swapped for one of the same length."""
    urls = numbered(scripted, 8)
    frozen = Path(__file__).with_name(f"datasets-v{version}.pickle").read_bytes()
    port = scripted.endpoint.rpartition(":")[2].zfill(5)
    found = pickle.loads(frozen.replace(b"127.0.0.1:00009", f"127.0.0.1:{port}".encode()))
    assert items_of(found["plain"]) == [0, 1, 2, 3]
    assert items_of(found["labelled"]) == list(zip(range(8), "abababab", urls, strict=True))
    assert items_of(found["replacing"]) == [0, 1, 2, 0]
    assert items_of(found["subset"]) == [6, 1]
    assert flat(DataLoader(found["sum"], batch_sampler=found["sampler"])) == list(range(8))
    assert (found["sampler"].ahead, list(found["list"])) == (5, [1, "two", {"three": 3}])


def test_a_checkpoint_loads_where_the_cache_and_profile_are_missing(make, tmp_path):
    def save():
        (tmp_path / "config").write_text("[profile cluster]\nregion = us-east-1\n")
        os.environ["AWS_CONFIG_FILE"] = str(tmp_path / "config")
        cached = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path / "cache", "1mb"))
        datasets = make(cached), make(safeclient.S3Fetcher(profile="cluster"))
        torch.save((torch.ones(2), *datasets), tmp_path / "checkpoint")

    in_child(save)
    shutil.rmtree(tmp_path / "cache")
    weights, cached, with_profile = torch.load(tmp_path / "checkpoint", weights_only=False)
    assert (weights.tolist(), items_of(cached)) == ([1, 1], EXPECTED)
    assert list(with_profile.urls) == list(cached.urls)


def test_lightning_loads_a_dataset_among_the_hyperparameters(make, tmp_path):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, dataset):
            super().__init__()
            self.save_hyperparameters()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            return -self.weight * batch[0].sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    def train():
        model, logger = Model(make()), lightning.pytorch.loggers.CSVLogger(tmp_path)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=logger)
        trainer.fit(model, DataLoader(model.hparams.dataset))

    in_child(train)
    model = Model.load_from_checkpoint(next(tmp_path.rglob("*.ckpt")), weights_only=False)
    assert (model.weight.item(), items_of(model.hparams.dataset)) == (3, EXPECTED)


WITH_KEYS = """
import sys, lightning, torch, safeclient, safeclient.torch
from torchdata.stateful_dataloader import StatefulDataLoader

class Model(lightning.LightningModule):
    def __init__(self, dataset):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def train_dataloader(self):
        return StatefulDataLoader(self.hparams.dataset, num_workers=1)

    def training_step(self, batch):
        return self.weight * batch.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)

if __name__ == "__main__":
    fetcher = safeclient.S3Fetcher(aws_access_key_id="mine", aws_secret_access_key="very-secret")
    model = Model(safeclient.torch.S3Dataset(sys.argv[2:], int, fetcher))
    logger = lightning.pytorch.loggers.CSVLogger(sys.argv[1])
    settings = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_spawn"}
    lightning.Trainer(max_epochs=1, logger=logger, **settings).fit(model)
"""


@pytest.mark.long
@preloaded("frameworks")
def test_keys_reach_lightnings_spawned_ranks_and_none_of_its_files(scripted, tmp_path):
    urls = [scripted.put(str(number), b"%d" % number) for number in range(4)]
    (tmp_path / "job.py").write_text(WITH_KEYS)
    command = [sys.executable, tmp_path / "job.py", tmp_path / "run", *urls]
    subprocess.run(command, check=True, timeout=4 * DEADLINE)
    assert [key_of(request) for request in scripted.requests] == ["mine"] * 4
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert {".ckpt", ".yaml"} <= {path.suffix for path in files}
    assert not any(b"very-secret" in path.read_bytes() for path in files)


def test_a_checkpoint_with_only_handles_gives_its_weights(tmp_path):
    stored = torch.load(Path(__file__).with_name("checkpoint-with-handles.pt"), weights_only=False)
    torch.save(stored, tmp_path / "saved again")
    stored = torch.load(tmp_path / "saved again", weights_only=False)
    assert stored["weights"].tolist() == [0, 1, 2]
    with pytest.raises(safeclient.NotFoundError, match="Build the list, or its S3Dataset, again"):
        list(DataLoader(stored["dataset"]))


def memory_files(_=None, dataset=None):
    dataset = dataset or torch.utils.data.get_worker_info().dataset
    return [os.fstat(shared._buffer.fd).st_ino for shared in (dataset.urls, dataset._labels)]


@pytest.mark.parametrize("method", START_METHODS)
def test_workers_share_the_lists_of_a_loaded_dataset(make, method):
    dataset = pickle.loads(in_child(lambda: pickle.dumps(make())))
    options = {"multiprocessing_context": method, "collate_fn": memory_files, "timeout": DEADLINE}
    assert list(DataLoader(dataset, 3, num_workers=1, **options)) == [memory_files(None, dataset)]


@pytest.mark.parametrize("form", ["http://me:SECRET@{}", "http://{}?a=1&X-Amz-Signature=SECRET"])
def test_a_signed_url_reaches_workers_and_no_stored_pickle_unasked(scripted, form):
    scripted.put("key", b"7")
    place = f"{scripted.endpoint.removeprefix('http://')}/bucket/key"
    urls = [f"http://{place}?width=3", form.format(place)]
    dataset = ObjectDataset(urls, int)
    loaded = pickle.loads(pickle.dumps(dataset))
    assert ("SECRET" in "".join(loaded.urls), loaded[0]) == (False, 7)
    with pytest.raises(safeclient.CredentialsError, match="pickle_keys=True"):
        loaded[1]
    asked = pickle.dumps(ObjectDataset(urls, int, safeclient.Fetcher(pickle_keys=True)))
    for whole in ForkingPickler.loads(ForkingPickler.dumps(dataset)), pickle.loads(asked):
        assert (list(whole.urls), items_of(copy.deepcopy(whole))) == (urls, [7, 7])
