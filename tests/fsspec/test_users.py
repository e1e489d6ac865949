"""The libraries themselves, each in a process of its own that reads first and then forks."""

import functools
import logging

import numpy as np
import pytest

import safeclient
import safeclient.fsspec
from testbed import faults
from tests.processes import in_child, in_children


def installed(test):
    @functools.wraps(test)
    def wrapper(**fixtures):
        in_child(lambda: safeclient.fsspec.install(protocols=["s3", "gs"]) or test(**fixtures))

    return wrapper


@pytest.fixture(params=["s3", pytest.param("gs", marks=pytest.mark.long)])
def root(request):
    return request.getfixturevalue(f"{request.param}_root")


@installed
def test_datasets(root, tmp_path):
    import datasets
    from torch.utils.data import DataLoader

    assert not datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    datasets.config.HF_HUB_OFFLINE = False  # it would refuse any URL. The Hub's is a dead one
    datasets.config.HF_DATASETS_CACHE = datasets.config.DOWNLOADED_DATASETS_PATH = tmp_path
    whole = datasets.Dataset.from_dict({"number": list(range(40))})
    for index in range(4):
        whole.shard(4, index).to_parquet(f"{root}parquet/{index}.parquet")
        whole.shard(4, index).to_json(f"{root}json/{index}.jsonl.gz", compression="gzip")
    for kind in "parquet", "json":
        load = functools.partial(
            datasets.load_dataset, kind, data_files=f"{root}{kind}/*", split="train"
        )
        streamed = load(streaming=True)
        assert next(iter(streamed)) == {"number": 0}
        loader = DataLoader(streamed, None, num_workers=2, multiprocessing_context="fork")
        for _ in range(2):
            assert sorted(row["number"] for row in loader) == list(range(40))
        assert load(cache_dir=tmp_path).to_dict() == whole.to_dict()
    whole.save_to_disk(root + "saved", num_shards=2, num_proc=2)
    assert datasets.load_from_disk(root + "saved").to_dict() == whole.to_dict()


@installed
def test_pandas(root):
    import pandas

    table = pandas.DataFrame({"a": range(1000), "b": "é"})
    table.to_csv(root + "table.csv.gz", index=False)
    table.to_parquet(root + "table.parquet", storage_options={"anon": False})

    def read():
        parquet = pandas.read_parquet(root + "table.parquet", storage_options={"anon": False})
        return pandas.read_csv(root + "table.csv.gz").equals(table) and parquet.equals(table)

    assert [read(), *in_children(2, read)] == [True] * 3


@installed
def test_pyarrows_datasets(root):
    import fsspec
    import pyarrow
    import pyarrow.dataset

    fs, path = fsspec.url_to_fs(root + "table")
    table = pyarrow.table({"number": range(999), "part": [0, 1, 2] * 333})
    options = {"format": "parquet", "filesystem": fs}
    pyarrow.dataset.write_dataset(
        table, path, partitioning=["part"], partitioning_flavor="hive", **options
    )
    dataset = pyarrow.dataset.dataset(path, partitioning="hive", **options)

    def read():
        return dataset.to_table(filter=pyarrow.dataset.field("part") == 1)["number"].to_pylist()

    assert [read(), *in_children(2, read)] == [list(range(1, 999, 3))] * 3


@installed
def test_zarr(root):
    import zarr

    values = np.arange(64 * 64).reshape(64, 64)
    values[32:, 32:] = 0  # so that shard is not stored
    array = zarr.create_array(root + "array", data=values, chunks=(8, 8), shards=(32, 32))

    def read():
        again = zarr.open_array(root + "array", mode="r")
        return (array[:] == values).all() and (again[5:40, 30] == values[5:40, 30]).all()

    assert [read(), *in_children(2, read)] == [True] * 3
    assert len(list(safeclient.Fetcher().list(root))) == 4
    zarr.create_array(root + "array", shape=(1,), dtype="i4", overwrite=True)
    assert len(list(safeclient.Fetcher().list(root))) == 1


def fit(folder, epochs, resume=None, logs=True):
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters({"rate": 0.1})
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            self.log("step", 1.0, on_epoch=True, batch_size=1)
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_last=True)
    quiet = {
        "default_root_dir": folder,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    # Lightning's default logger depends on what else is installed.
    logger = logs and lightning.pytorch.loggers.CSVLogger(folder)
    trainer = lightning.Trainer(
        max_epochs=epochs, callbacks=saving, accelerator="cpu", logger=logger, **quiet
    )
    loader = torch.utils.data.DataLoader(torch.ones(4, 1), num_workers=2)
    trainer.fit(model := Model(), loader, ckpt_path=resume)
    return model.layer.bias.item()


@installed
def test_lightnings_checkpoints(root):
    first = fit(root + "run", 2)
    assert fit(root + "run", 3, resume=root + "run/last.ckpt") == pytest.approx(first - 0.4)
    names = [info.url.rpartition("/")[2] for info in safeclient.Fetcher().list(root)]
    assert {"epoch=2.ckpt", "hparams.yaml", "metrics.csv"} <= set(names)
    assert "epoch=0.ckpt" not in names


def test_a_checkpoint_that_lightning_fails_to_save_is_logged(scripted, caplog):
    scripted.always(lambda r, reply: r.method != "GET" and faults.error(403, "Denied")(r, reply))

    def job():
        safeclient.fsspec.install()
        fit("s3://bucket/run", 1, logs=False)
        return [each.getMessage() for each in caplog.records if each.levelno == logging.ERROR]

    assert "a write was denied" in in_child(job)[0]
