"""How the two FSDP strategies save and load, for either package. The layout is Lightning's."""

import io
import os
import secrets
import shutil
import tempfile
from typing import Any

import torch
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.optimizer import load_sharded_optimizer_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    ShardedOptimStateDictConfig,
    ShardedStateDictConfig,
    StateDictType,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from safeclient._errors import AccessDeniedError, InvalidArgumentError, NotFoundError
from safeclient._fetcher.base import BaseFetcher
from safeclient.lightning._storage import (
    META_FILE,
    META_ITEM,
    CheckpointIO,
    Stored,
    WithFetcher,
    as_bytes,
    fetcher_for,
    is_remote,
    plain_errors,
    refuse_storage_options,
)
from safeclient.torch._checkpoint.folder import STOCK_DATA, Folder
from safeclient.torch._checkpoint.reader import CheckpointReader
from safeclient.torch._checkpoint.writer import CheckpointWriter
from safeclient.torch._collectives import on_each_rank, on_rank_zero


class _Strategy(WithFetcher):
    _MODEL: str  # its key among the shards

    def __init__(self, *arguments: Any, fetcher: BaseFetcher | None = None, **options: Any) -> None:
        super().__init__(*arguments, fetcher=fetcher, **options)

    def setup_environment(self) -> None:
        CheckpointIO.attach(self.lightning_module.trainer)
        super().setup_environment()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        refuse_storage_options(storage_options)
        stored = self._stored(filepath)
        if not self._saves_shards():
            on_rank_zero(lambda: self.checkpoint_io.save_checkpoint(checkpoint, stored.url))
            return
        state = {self._MODEL: checkpoint.pop("state_dict")}
        for number, each in enumerate(checkpoint.pop("optimizer_states", [])):
            state[f"optimizer_{number}"] = each
        folder = stored.folder

        def prepare() -> None:
            state[META_ITEM] = as_bytes(checkpoint)
            if folder.is_local:  # a disk has no room for both kinds under one name
                stored.remove_file()
            if folder.shows(META_FILE) and not _has_stock_shards(folder):
                try:
                    folder.delete([META_FILE])
                except AccessDeniedError:
                    folder.write(META_FILE, b"")

        def finish() -> None:
            folder.write(META_FILE, state[META_ITEM])
            stored.remove_file()

        on_rank_zero(prepare)
        with plain_errors():
            save(state, storage_writer=CheckpointWriter(stored.url, stored.fetcher))
        on_rank_zero(finish)

    def load_checkpoint(self, checkpoint_path: Any, *arguments: Any, **options: Any) -> Any:
        stored = self._stored(checkpoint_path)
        if on_rank_zero(stored.is_file):
            return self._load_file(stored, *arguments, **options)
        data = on_rank_zero(stored.read_metadata)
        if data is None:
            raise NotFoundError(f"{stored.url} is not Lightning's: it has no {META_FILE}")
        # The shards' index is a pickle that torch runs, so the folder is trusted already.
        checkpoint = torch.load(io.BytesIO(data), "cpu", weights_only=False)
        is_fitting = self.lightning_module.trainer.state.fn == "fit"
        if is_fitting and "lr_schedulers" not in checkpoint:
            raise InvalidArgumentError(f"{stored.url} has only weights, so `fit` cannot resume it")
        with plain_errors():
            self._load_shards(stored, self.optimizers if is_fitting else [])
        return checkpoint

    def _load_file(self, stored: Stored, *arguments: Any, **options: Any) -> Any:
        """Lightning maps the file, so that a node's ranks share it. It needs one path on all."""
        if not is_remote(stored.url):
            return super().load_checkpoint(stored.folder.url, *arguments, **options)
        name = f"safeclient-{secrets.token_hex(8)}"
        folder = self.broadcast(os.path.join(tempfile.gettempdir(), name))
        path = os.path.join(folder, "full.ckpt")

        def download(is_its_turn: bool) -> None:
            if is_its_turn and not os.path.exists(path):
                os.makedirs(folder, mode=0o700, exist_ok=True)
                stored.fetcher.download_file(stored.url, path)

        try:
            on_each_rank(lambda: download(self.local_rank == 0))
            on_each_rank(lambda: download(True))  # a rank may have a container of its own
            checkpoint = super().load_checkpoint(path, *arguments, **options)
            self.barrier()
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        return checkpoint

    def _load_model(self, stored: Stored, weights: dict[str, Any]) -> dict[str, Any]:
        state = {self._MODEL: weights}
        planner = DefaultLoadPlanner(allow_partial_load=not self.lightning_module.strict_loading)
        load(state, storage_reader=_reader(stored), planner=planner)
        return state[self._MODEL]

    def _stored(self, path: Any) -> Stored:
        path = self.broadcast(path)  # as in Lightning, rank 0's counts
        return Stored(path, fetcher_for(self.lightning_module.trainer, path))


class Fsdp(_Strategy):
    _MODEL = "model"

    def _saves_shards(self) -> bool:
        return bool(self._state_dict_type == "sharded")

    def optimizer_state(self, optimizer: Any) -> Any:
        if self._saves_shards() or self.root_device.type != "cpu":
            return super().optimizer_state(optimizer)
        # Lightning asks for a move to the CPU. From there, torch gives all states one buffer.
        config = FullOptimStateDictConfig(offload_to_cpu=False, rank0_only=True)
        with FSDP.state_dict_type(self.model, StateDictType.FULL_STATE_DICT, None, config):
            return FSDP.optim_state_dict(self.model, getattr(optimizer, "optimizer", optimizer))

    def _load_shards(self, stored: Stored, optimizers: list[Any]) -> None:
        configs = ShardedStateDictConfig(True), ShardedOptimStateDictConfig(True)  # on the CPU
        with FSDP.state_dict_type(self.model, StateDictType.SHARDED_STATE_DICT, *configs):
            weights = self._load_model(stored, self.model.state_dict())
            self.model.load_state_dict(weights, strict=self.lightning_module.strict_loading)
            for number, optimizer in enumerate(optimizers):
                key = f"optimizer_{number}"
                state = load_sharded_optimizer_state_dict(weights, key, _reader(stored))[key]
                optimizer.load_state_dict(
                    FSDP.optim_state_dict_to_load(self.model, optimizer, state)
                )


class ModelParallel(_Strategy):
    _MODEL = "state_dict"

    def _saves_shards(self) -> bool:
        return bool(self._save_distributed_checkpoint)

    def _load_shards(self, stored: Stored, optimizers: list[Any]) -> None:
        weights = self._load_model(stored, states.get_model_state_dict(self.model))
        states.set_model_state_dict(self.model, weights)
        if not optimizers:
            return
        saved = on_rank_zero(lambda: _with_optimizer_state(stored))
        for number, optimizer in enumerate(optimizers):
            key = f"optimizer_{number}"
            wanted: Any = states.get_optimizer_state_dict(self.model, optimizer)
            # torch has just made up a state for each parameter, also for those never trained.
            untrained = {name for name in wanted["state"] if (key, name) not in saved}
            wanted["state"] = {n: s for n, s in wanted["state"].items() if n not in untrained}
            load(state := {key: wanted}, storage_reader=_reader(stored))
            state[key]["state"] |= {name: {} for name in untrained}
            states.set_optimizer_state_dict(self.model, optimizer, state[key])
            for parameter in [each for each, its in optimizer.state.items() if not its]:
                del optimizer.state[parameter]


def _has_stock_shards(folder: Folder) -> bool:
    try:
        return any(map(STOCK_DATA.fullmatch, folder.head()))
    except AccessDeniedError:
        return folder.shows("__0_0.distcp")


def _reader(stored: Stored) -> CheckpointReader:
    return CheckpointReader(stored.url, stored.fetcher)


def _with_optimizer_state(stored: Stored) -> set[tuple[str, str]]:
    """Each optimizer's key, with the names of the parameters that it has a state for."""
    paths = _reader(stored).read_metadata().planner_data.values()
    return {(path[0], path[2]) for path in paths if len(path) > 3 and path[1] == "state"}
