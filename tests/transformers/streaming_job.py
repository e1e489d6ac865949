"""A resume on a streaming dataset gives the same batches, and reads none of those that it skips."""

import itertools
import os

import accelerate
import pytest
import streaming
import torch

import safeclient.streaming
from tests.transformers.checkpoints_job import URL, Model, fetcher, on_one_rank, trainer_for

BATCH = 3


class Counting(safeclient.streaming.StreamingDataset):
    def __init__(self, **arguments):
        super().__init__(batch_size=BATCH, shuffle=True, num_canonical_nodes=2, **arguments)
        self.reads = torch.zeros(4, dtype=torch.int64).share_memory_()  # by worker

    def __getitem__(self, index):
        worker = torch.utils.data.get_worker_info()
        self.reads[worker.id if worker else 0] += 1
        return super().__getitem__(index)


def write():
    def both():
        for name, ids in ("a", range(29)), ("b", range(29, 46)):
            with streaming.MDSWriter(out=f"written-{name}", columns={"x": "int"}) as writer:
                for id in ids:
                    writer.write({"x": id})
            fetcher.sync(f"written-{name}", f"{URL}/{name}")

    on_one_rank(both)
    safeclient.streaming.install_accelerate()


def dataset(kind=Counting, **arguments):
    streams = [safeclient.streaming.Stream(remote=f"{URL}/{each}", local=each) for each in "ab"]
    return kind(streams=streams, **arguments)


def batches_of(data, workers, skipped):
    loader = torch.utils.data.DataLoader(data, BATCH, num_workers=workers)
    loader = accelerate.Accelerator(cpu=True).prepare(loader)
    loader = accelerate.skip_first_batches(loader, skipped)
    loader.set_epoch(1)
    data.reads.zero_()
    return [batch["x"].tolist() for batch in loader]


def seeks(cases=(("random", 0), ("random", 3)), places=(4, 99)):
    for method, workers in cases:
        data = dataset(batching_method=method)
        whole = batches_of(data, workers, 0)
        for skipped in places:
            rest = batches_of(data, workers, skipped)
            assert rest == whole[skipped:], (method, workers, skipped)
            assert not rest or data.reads.sum() == sum(map(len, rest))


def seeks_with_each_way_of_batching():
    methods = "random", "stratified", "per_stream", "device_per_stream"
    seeks(itertools.product(methods, [2]), places=(5,))


def reads_past_a_subclass_that_filters():
    class Filtering(Counting):
        def __iter__(self):
            return (sample for sample in super().__iter__() if sample["x"] % 2)

    data = dataset(Filtering)
    assert batches_of(data, 0, 2) == batches_of(data, 0, 0)[2:]


def trainer_seeks():
    def run(checkpoint):
        data, trained = dataset(), []

        def forward(x):
            trained.extend(x.tolist())
            return Model.forward(trainer.model, x[:, None].float())

        settings = {"max_steps": -1, "num_train_epochs": 2, "per_device_train_batch_size": BATCH}
        steps = 3 * -(-len(data) // BATCH) // 2
        trainer = trainer_for("streamed", data=data, save_steps=steps, **settings)
        trainer.model.forward = forward
        trainer.train(checkpoint and f"streamed/checkpoint-{steps}")
        return trained, data.reads.sum(), trainer.model.layer.weight.tolist()

    (whole, _, expected), (rest, reads, weights) = run(None), run(True)
    assert 0 < len(rest) == reads < len(whole) / 3
    assert (rest, weights) == (whole[-len(rest) :], expected)


def a_stock_trainer_refuses_urls():
    with pytest.raises(ValueError, match="output_dir"):
        trainer_for(URL)
    with pytest.raises(ValueError, match="export"):
        trainer_for("stock").save_model(output_dir=URL)
    with pytest.raises(ValueError, match="latest"):
        trainer_for("stock").train(URL)
    assert not os.path.exists("s3:")
