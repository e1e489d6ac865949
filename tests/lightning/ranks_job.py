"""The strategies on several ranks. `resume` follows `train_and_save`, on any number of ranks."""

import functools
import os
import tempfile
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel

import safeclient
import safeclient.fsspec
from safeclient.torch._checkpoint.folder import LEASE, own_name
from tests.lightning.support import (
    ACCELERATOR,
    RANKS,
    ROOT,
    SECRET,
    STEPS,
    Model,
    Sharded,
    WithoutAGradient,
    checkpoints,
    contents,
    copy_backwards,
    fetcher,
    fit,
    logged,
    names,
    new_trainer,
    ours,
    pl,
    started_at,
)
from tests.shards.frameworks.support import raises

MESH = {"data_parallel_size": RANKS, "tensor_parallel_size": 1}


class OnTheCpu(ours.FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


def fsdp2(sharded=True, kind=ours.ModelParallelStrategy, **options):
    strategy = kind(**MESH, save_distributed_checkpoint=sharded, **options)
    return {"strategy": strategy, "model": WithoutAGradient if sharded else Sharded}


def fsdp1(sharded=True, **options):
    kind = OnTheCpu if ACCELERATOR == "cpu" else ours.FSDPStrategy
    return {"strategy": kind(state_dict_type="sharded" if sharded else "full", **options)}


KINDS = {
    "fsdp2": fsdp2,
    "fsdp2-full": functools.partial(fsdp2, False),
    "fsdp1": fsdp1,
    "fsdp1-full": functools.partial(fsdp1, False),
}
CHOSEN = {name: KINDS[name] for name in os.environ.get("KINDS", ",".join(KINDS)).split(",")}


def weights_of(trainer):
    options = StateDictOptions(full_state_dict=True)
    return get_model_state_dict(trainer.strategy.model, options=options)["layer.weight"].cpu()


def on_rank_zero(function, *arguments):
    dist.barrier()
    if dist.get_rank() == 0:
        function(*arguments)
    dist.barrier()


def train_and_save():
    for name, kind in CHOSEN.items():
        fit(2, checkpoints(f"{ROOT}{name}", save_last=True), **kind())
        assert names(f"{ROOT}{name}") == {"epoch=1", "last"}
        assert not any(SECRET.encode() in data for data in contents(f"{ROOT}{name}").values())


def resume():
    for name, kind in CHOSEN.items():
        unbroken = weights_of(fit(4, resume=None, **kind()))
        copy_backwards(f"{ROOT}{name}", run := f"{ROOT}{name}-moved")
        # As after a kill between a commit and the file for Lightning's tools.
        on_rank_zero(fetcher.delete, f"{run}/last.ckpt/meta.pt")
        callback = checkpoints(run, save_last=True, fetcher=None)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "torch.distributed is disabled")
            trainer = fit(4, callback, **kind(fetcher=fetcher))
        assert trainer.ckpt_path == f"{run}/last.ckpt"
        assert trainer.lightning_module.started_at == 2 * STEPS
        torch.testing.assert_close({name: weights_of(trainer)}, {name: unbroken})
        assert names(run) == {"epoch=3", "last"}
        assert names(f"{ROOT}{name}") == {"epoch=1", "last"}
        options = kind(fetcher=fetcher)
        model = options.pop("model", Model)()
        tester = new_trainer(1, **options)
        tester.test(model, ckpt_path=f"{run}/epoch=3.ckpt", verbose=False)
        torch.testing.assert_close({name: weights_of(tester)}, {name: unbroken})
    dist.barrier()
    assert not [name for name in os.listdir(tempfile.gettempdir()) if name.startswith("safeclient")]


def denied_saves():
    for kind in lambda: {"strategy": "ddp"}, *CHOSEN.values():
        with raises("", safeclient.AccessDeniedError):
            fit(1, checkpoints(f"{ROOT}denied"), **kind())


def one_ranks_denied_shard():
    """The checkpoint that it was to replace stays whole."""
    run = f"{ROOT}shard"
    trainer = fit(1, checkpoints(run, filename="model"), **fsdp2())
    on_rank_zero(fetcher.put, f"{run}/closed-to-rank-1", b"")
    with raises("", safeclient.AccessDeniedError):
        fit(2, checkpoints(run, filename="model"), **fsdp2())
    resumed = fit(1, checkpoints(run, filename="model"), **fsdp2())
    assert resumed.global_step == STEPS
    assert torch.equal(weights_of(resumed), weights_of(trainer))


def denied_deletes():
    run = f"{ROOT}kept"
    on_rank_zero(fetcher.put, f"{ROOT}no-deletes", b"")
    fit(2, checkpoints(run, save_last=True), **fsdp2())
    assert names(run) == {"epoch=0", "epoch=1", "last"}
    leftover = f"{run}/killed.ckpt/{own_name(LEASE, 'a' * 32)}"
    on_rank_zero(fetcher.put, leftover, b"")
    dead = mock.patch("safeclient.lightning._model_checkpoint.dead_saves", lambda *_: {"a" * 32: 1})
    with dead, logged() as lines:
        fit(3, checkpoints(run, save_last=True), **fsdp2())
    assert dist.get_rank() or any("what a killed save left" in line for line in lines), lines
    on_rank_zero(fetcher.delete, f"{ROOT}no-deletes")
    on_rank_zero(fetcher.delete, leftover)
    assert started_at(4, checkpoints(run, save_last=True), **fsdp2()) == 3
    assert names(run) == {"epoch=3", "last"}


def a_role_that_may_not_list():
    """The strategies need no listing. The callback does, and says so before any training."""
    for name, kind in CHOSEN.items():
        url = f"s3://may-put-get/{name}.ckpt"
        trainer = fit(1, resume=None, **kind(fetcher=fetcher))
        trainer.save_checkpoint(url)
        options = kind(fetcher=fetcher)
        model = options.pop("model", Model)()
        resumed = new_trainer(1, **options)
        resumed.fit(model, ckpt_path=url)
        assert torch.equal(weights_of(resumed), weights_of(trainer))
    with raises("s3:ListBucket", safeclient.AccessDeniedError):
        fit(1, checkpoints("s3://may-put-get/run"), resume=None, **fsdp2())


def a_role_that_may_not_replace():
    """The second save takes the name of one that was killed."""
    run = "s3://may-put-get-list/run"
    on_rank_zero(fetcher.put, f"{run}/epoch=1.ckpt/{own_name(LEASE, 'a' * 32)}", b"")
    fit(2, checkpoints(run), **fsdp2())
    assert started_at(3, checkpoints(run), **fsdp2()) == 2
    assert names(run) == {"epoch=0", "epoch=1", "epoch=2"}


def a_half_copied_checkpoint():
    run = f"{ROOT}half"
    fit(2, checkpoints(run, save_top_k=-1), **fsdp2())
    shards = [url for url in contents(run) if url.endswith(".distcp")]
    on_rank_zero(fetcher.delete, shards[-1])
    assert fit(1, checkpoints(run), **fsdp2()).ckpt_path == f"{run}/epoch=0.ckpt"
    on_rank_zero(fetcher.delete, f"{run}/epoch=0.ckpt/.metadata")
    with raises("nothing to go on from", safeclient.TransferError):
        fit(1, checkpoints(run), **fsdp2())


def to_and_from_lightnings_strategy():
    stock = functools.partial(fsdp2, kind=pl.strategies.ModelParallelStrategy)

    def go_on(epochs, options):
        callback = checkpoints("local", save_last=True)
        return started_at(epochs, callback, **options | {"model": Sharded})

    kinds = stock(), fsdp2(), stock(), fsdp2(sharded=False), fsdp2()
    assert [go_on(epochs, kind) for epochs, kind in enumerate(kinds, 1)] == [0, 1, 2, 3, 4]
    assert sorted(os.listdir("local")) == ["epoch=4.ckpt", "last.ckpt"]


def lightnings_strategy_is_refused():
    stock = functools.partial(fsdp2, kind=pl.strategies.ModelParallelStrategy)
    line = rf"from {ours.__name__} import ModelParallelStrategy"
    with raises(line):
        fit(1, checkpoints(f"{ROOT}stock"), **stock())
    safeclient.fsspec.install(fetcher)
    with raises(line):
        fit(1, pl.callbacks.ModelCheckpoint(f"{ROOT}stock"), resume=None, **stock())
    trainer = fit(1, resume=None, **stock(sharded=False))
    if dist.get_rank() == 0:
        with raises(line):
            trainer.strategy.checkpoint_io.save_checkpoint({}, f"{ROOT}stock/by-hand.ckpt")


def nodes_with_disks_of_their_own():
    fit(1, checkpoints("disk0"), strategy="ddp")
    with raises("ranks disagree", safeclient.TransferError):
        fit(2, checkpoints(f"disk{dist.get_rank()}"), strategy="ddp")
