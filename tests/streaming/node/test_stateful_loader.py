"""torchdata's `StatefulDataLoader` resumes a streaming dataset exactly where it was."""

# ruff: noqa: E402
import copy
import itertools
import json
from pathlib import Path

import pytest

streaming = pytest.importorskip("streaming")

import torch.distributed as dist
from torch.utils.data import ChainDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import safeclient
from safeclient.streaming import StreamingDataset, StreamingFileDataset
from tests.streaming.support import (
    file_arguments,
    first_in_short,
    ids,
    on_ranks,
    write_files,
    write_shards,
)

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def make(tmp_path):
    remote = write_shards(tmp_path / "remote", 70)

    def make(workers, node=0, persistent=False, **arguments):
        settings = {"batch_size": 4, "shuffle": True, "num_canonical_nodes": 2} | arguments
        dataset = StreamingDataset(remote=remote, local=str(tmp_path / str(node)), **settings)
        return StatefulDataLoader(
            dataset, 4, num_workers=workers, collate_fn=ids, persistent_workers=persistent
        )

    return make


def three_epochs(loader):
    """Each step's batch, and the state after it. None stands for an epoch's end."""
    steps = []
    for _ in range(3):
        for batch in itertools.chain(loader, [None]):
            steps.append((batch, copy.deepcopy(loader.state_dict())))
    return steps


def check_resumes(new, reuse=False, before=lambda: None):
    steps = three_epochs(loader := new())
    batches = [batch for batch, _ in steps]
    end = batches.index(None)
    assert batches[:end] != batches[end + 1 : 2 * end + 1]
    for at in [end + 1, end + 4, 2 * end, end]:  # the second epoch's start, middle and ends
        before()
        (resumed := loader if reuse else new()).load_state_dict(steps[at][1])
        again = [batch for _ in range(2) for batch in itertools.chain(resumed, [None])]
        assert again == batches[at + 1 :], at


@pytest.mark.parametrize(
    "workers, persistent, reuse",
    [(0, False, False), (0, False, True), (2, False, False), (2, True, True)],
)
def test_the_rest_of_the_epoch_and_the_next_are_the_same(make, workers, persistent, reuse):
    check_resumes(lambda: make(workers, persistent=persistent), reuse)


@pytest.mark.parametrize("workers, per_node", first_in_short((2, 2), (0, 2), (2, 1)))
@pytest.mark.long
def test_so_they_are_on_two_ranks(make, workers, per_node):
    on_ranks(
        lambda rank: check_resumes(lambda: make(workers, rank // per_node), before=dist.barrier),
        per_node=per_node,
    )


def test_a_state_saved_twice_over_and_with_files_resumes_too(tmp_path):
    source = write_files(tmp_path / "source", 40)

    def new(state):
        dataset = StreamingFileDataset(
            **file_arguments(source, tmp_path) | {"batch_size": 4, "shuffle": True}
        )
        loader = StatefulDataLoader(dataset, 4, num_workers=2, collate_fn=ids)
        loader.load_state_dict(state)
        return loader

    whole, seen, state = list(new({})), [], {}
    for steps in [1, 0, 4, 5]:
        seen += itertools.islice(loader := new(state), steps)
        state = loader.state_dict()
    assert seen == whole


def test_a_stored_position_still_loads(make):
    loader, whole = make(0, shuffle=False), list(make(0, shuffle=False))
    loader.dataset.load_state_dict(
        json.loads(Path(__file__).with_name("position-v1.json").read_text())
    )
    assert (list(loader), loader.dataset.next_epoch) == (whole[2:], 4)


def test_a_state_that_cannot_be_right_is_refused(make):
    next(iter(loader := make(2)))
    (other := make(2, shuffle_seed=1)).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="shuffle_seed=9176, and now it is 1"):
        iter(other)
    (other := make(2, num_canonical_nodes=None)).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="num_canonical_nodes=2, and now it is 1"):
        iter(other)
    with pytest.raises(safeclient.InvalidArgumentError, match="Only its workers know"):
        loader.dataset.state_dict()


def test_a_wrapper_that_hides_the_state_is_warned_of(make, caplog):
    iter(StatefulDataLoader(ChainDataset([make(0).dataset]), 4))
    assert "resume ChainDataset in the order of its first epoch" in caplog.text


@pytest.mark.parametrize("workers", [0, 2])
def test_such_a_wrapper_is_not_resumed_in_another_epochs_order(make, workers):
    def wrapped():
        return StatefulDataLoader(ChainDataset([make(0).dataset]), 4, num_workers=workers)

    first, second = wrapped(), wrapped()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(safeclient.InvalidArgumentError, match="saved without them"):
        iter(second)
