"""Our strategy, with each save and load noted in the journal."""

from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_flatten_with_path

from safeclient.lightning import ModelParallelStrategy
from soak.whole_job import journal


def digest_of_shards(checkpoint):
    state = {
        "state_dict": checkpoint["state_dict"],
        "optimizer_0": checkpoint["optimizer_states"][0],
    }
    leaves, _ = tree_flatten_with_path(state)
    sharded = ((path, leaf) for path, leaf in leaves if isinstance(leaf, DTensor))
    return journal.digest({".".join(k.key for k in path): t.to_local() for path, t in sharded})


class JournalledStrategy(ModelParallelStrategy):
    def __init__(self, folder, fetcher):
        super().__init__(fetcher=fetcher)
        self._journal = folder

    def save_checkpoint(self, checkpoint, *arguments, **options):
        step = checkpoint["global_step"]
        journal.note(self._journal, "saving", step=step, digest=digest_of_shards(checkpoint))
        super().save_checkpoint(checkpoint, *arguments, **options)
        journal.note(self._journal, "saved", step=step)

    def load_checkpoint(self, *arguments, **options):
        checkpoint = super().load_checkpoint(*arguments, **options)
        journal.note(self._journal, "resumed", step=checkpoint["global_step"])
        return checkpoint
