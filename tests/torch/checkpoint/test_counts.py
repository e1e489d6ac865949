"""What `job_stats` sees of a checkpoint."""

import torch
import torch.distributed.checkpoint as dcp

import safeclient
from safeclient.torch import CheckpointWriter, prune_checkpoints
from tests.processes import DEADLINE, in_background, in_child


def counts_of_a_save(url):
    before = safeclient.job_stats()
    dcp.save({"weights": torch.ones(1000)}, storage_writer=CheckpointWriter(url), no_dist=True)
    return safeclient.job_stats().since(before)


def test_a_healthy_prune_counts_no_error(scripted):
    def prune():
        for step in 1, 2:
            counts_of_a_save(f"s3://bucket/run/step-{step}")
        assert prune_checkpoints("s3://bucket/run", keep=1)
        return safeclient.job_stats().errors

    assert in_child(prune) == 0


def test_a_save_blocks_the_main_thread_and_the_one_that_takes_batches(scripted):
    def train():
        list(torch.utils.data.DataLoader([1], num_workers=1, multiprocessing_context="fork"))
        return counts_of_a_save("s3://bucket/thread")

    aside = in_background(counts_of_a_save, "s3://bucket/aside").result(DEADLINE)
    assert aside.written_bytes > 4000 and aside.save_wait_seconds == 0
    assert counts_of_a_save("s3://bucket/main").save_wait_seconds > 0
    assert in_background(train).result(DEADLINE).save_wait_seconds > 0
