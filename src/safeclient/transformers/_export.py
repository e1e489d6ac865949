"""Storing a Trainer's model as a folder that `from_pretrained` reads."""

import re
from pathlib import Path
from typing import Any

from safeclient._errors import InvalidArgumentError
from safeclient._job.job_counters import saving
from safeclient._local_files.local_tree import file_name
from safeclient._local_files.partial_files import remove_tree
from safeclient._look_ahead.window import fetch_all
from safeclient.torch._checkpoint.folder import Folder
from safeclient.torch._collectives import gather
from safeclient.transformers._disks import Disks
from safeclient.transformers._files import FILES_AT_ONCE
from safeclient.transformers._ranks import Ranks

_CONFIGS = {"config.json", "adapter_config.json"}
_WEIGHTS = re.compile(
    r"(model|pytorch_model)(-[0-9]{5}-of-[0-9]{5})?\.(safetensors|bin)(\.index\.json)?"
)
# `from_pretrained` applies an adapter that it finds, in place of a model or on top of it.
_ADAPTER = re.compile(r"adapter_(config\.json|model\.(safetensors|bin))")


@saving
def export(trainer: Any, destination: Folder) -> None:
    """Nothing loads without the config, so that is stored last."""
    ranks = Ranks(trainer.args)
    disks = Disks(ranks, trainer.args.output_dir)
    folder = disks.work / "export"

    def remove_folder() -> None:
        if disks.leads_disk:
            remove_tree(folder)

    ranks.each(remove_folder)
    trainer.save_model(str(folder))
    gather(None)  # all have written
    try:
        shares = disks.share_out(folder)
        names, own = set[str]().union(*shares.values()), set(shares.get(ranks.rank, ()))
        if not names:
            raise InvalidArgumentError(
                "Trainer saves no model from a sharded state dict. First call "
                'trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT").'
            )
        earlier = ranks.first(lambda: _prepare(destination, names))
        ranks.each(lambda: _upload(folder, own - _CONFIGS, destination))
        ranks.first(lambda: destination.delete(earlier))
        ranks.each(lambda: _upload(folder, own & _CONFIGS, destination))
    finally:
        remove_folder()
        disks.tidy()


def _prepare(destination: Folder, names: set[str]) -> set[str]:
    """Returns an earlier model's weights that the new ones will not replace, and may lose to."""
    present = destination.list().keys()
    earlier = set(filter(_WEIGHTS.fullmatch, present))
    if len(earlier & names) > 1:  # until the end, these would load as a mix of two models
        destination.delete(present & names & _CONFIGS)
    return (earlier | set(filter(_ADAPTER.fullmatch, present))) - names


def _upload(folder: Path, names: set[str], destination: Folder) -> None:
    def upload(name: str) -> None:
        destination.fetcher.upload_file(folder / file_name(name), destination / name)

    fetch_all(upload, names, FILES_AT_ONCE)
