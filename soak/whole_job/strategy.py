"""FSDP2 under Lightning, with checkpoints that are saved in the background and pruned.

Lightning's `FSDPStrategy` refuses the CPU, and `ModelParallelStrategy` saves only to local folders.
"""

import pickle

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_flatten_with_path

from safeclient.torch import CheckpointReader, CheckpointWriter, prune_checkpoints
from soak.whole_job import journal

SAVE_SECONDS = 300


def digest_of_shards(state):
    leaves, _ = tree_flatten_with_path(state)
    sharded = ((path, leaf) for path, leaf in leaves if isinstance(leaf, DTensor))
    return journal.digest({".".join(k.key for k in path): t.to_local() for path, t in sharded})


class BackgroundCheckpoints(ModelParallelStrategy):
    def __init__(self, fetcher, prefix, keep, folder):
        super().__init__()
        self._fetcher, self._prefix, self._keep, self._folder = fetcher, prefix, keep, folder
        self._saving = None

    def setup_environment(self):
        super().setup_environment()
        self._group = dist.new_group(backend="gloo")  # training uses the default one meanwhile

    def save_checkpoint(self, checkpoint, filepath, storage_options=None):
        self.finish_saving()
        state = {
            "model": checkpoint.pop("state_dict"),
            "optimizer": checkpoint.pop("optimizer_states")[0],
            "trainer": pickle.dumps(checkpoint),
        }
        step = checkpoint["global_step"]
        journal.note(self._folder, "saving", step=step, digest=digest_of_shards(state))
        writer = CheckpointWriter(filepath, fetcher=self._fetcher)
        self._saving = dcp.async_save(state, storage_writer=writer, process_group=self._group)
        self._saving.add_done_callback(
            lambda done: done.exception() or journal.note(self._folder, "saved", step=step)
        )

    def finish_saving(self):
        if self._saving:
            self._saving.result(SAVE_SECONDS)
            if self.is_global_zero:
                prune_checkpoints(self._prefix, self._keep, self._fetcher)

    def load_checkpoint(self, checkpoint_path, weights_only=None):
        model, optimizer = get_state_dict(self.model, self.optimizers)
        state = {"model": model, "optimizer": optimizer, "trainer": b""}
        dcp.load(state, storage_reader=CheckpointReader(checkpoint_path, fetcher=self._fetcher))
        set_state_dict(
            self.model, self.optimizers, model_state_dict=model, optim_state_dict=optimizer
        )
        checkpoint = pickle.loads(state["trainer"])
        journal.note(self._folder, "resumed", step=checkpoint["global_step"])
        return checkpoint
