"""`PrefetchBatchSampler`: the same batches, fetched early, once, and within a budget."""

# ruff: noqa: E402
import gc
import io
import itertools
import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

import safeclient
from testbed.environment import reserve_port
from tests.memory import start_tracing
from tests.processes import eventually, in_child
from tests.torch.support import flat, gets, numbered
from tests.zygote import preloaded

torch = pytest.importorskip("torch")
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader import sampler as stateful

from safeclient.torch import PrefetchBatchSampler, S3Dataset
from safeclient.torch._data.plan import state_of

pytestmark = [pytest.mark.usefixtures("no_stalls"), pytest.mark.filterwarnings("ignore")]


def looking_ahead(dataset, sampler=None, size=2, workers=0, kind=DataLoader, **settings):
    own = {name: settings.pop(name) for name in ("ahead", "budget") if name in settings}
    batches = PrefetchBatchSampler(sampler or range(len(dataset)), size, False, **own)
    return kind(dataset, batch_sampler=batches, num_workers=workers, **settings)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("count, size", [(0, 3), (1, 3), (9, 3), (200, 7)])
def test_its_batches_are_torchs(count, size, drop_last):
    ours, torchs = (
        kind(range(count), size, drop_last) for kind in (PrefetchBatchSampler, BatchSampler)
    )
    assert (list(ours), len(ours)) == (list(torchs), len(torchs))


@pytest.mark.parametrize(
    "workers, cached, method",
    [(0, False, None), (3, False, "fork"), (2, True, "fork"), (2, False, "spawn")],
)
def test_workers_fetch_their_own_coming_batches_once(scripted, tmp_path, workers, cached, method):
    fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path, "10mb") if cached else None)
    whole = S3Dataset(numbered(scripted, 60), int, fetcher)
    whole += S3Dataset(numbered(scripted, 60, first=60), int, fetcher)
    part = Subset(Subset(whole, range(119, -1, -1)), range(10, 120))
    sampler = DistributedSampler(part, 2, 1, seed=3)
    more = {"multiprocessing_context": method, "prefetch_factor": 1} if workers else {}
    batches = iter(looking_ahead(part, sampler, 2, workers, **more))
    head = list(itertools.islice(batches, 9))
    eventually(lambda: len(gets(scripted)) > 30)  # torch has asked for 24 at most
    expected = [109 - index for index in sampler]
    assert flat([*head, *batches]) == expected
    counts = gets(scripted)
    assert set(counts) == {f"data/{n}" for n in expected}
    assert counts.total() <= 55 + 5 * (method == "spawn")  # where it may hedge


def test_it_goes_no_further_than_ahead_and_a_mapping_subclass_follows(scripted):
    class Reversed(S3Dataset):
        def __getitem__(self, index):
            return super().__getitem__(99 - index)

        def index_for(self, key):
            return 99 - key

    batches = iter(looking_ahead(Reversed(numbered(scripted, 100), int), ahead=10))
    head = [next(batches) for _ in range(3)]
    eventually(lambda: len(gets(scripted)) == 16)
    assert flat([*head, *batches]) == list(range(99, -1, -1))
    assert gets(scripted).total() == 100


def test_what_waits_stays_within_the_budget(scripted):
    urls = [scripted.put(str(n), bytes(2**20 + n % 3 * 2**19)) for n in range(48)]
    dataset = S3Dataset(urls, len)

    def peak():
        gc.disable()
        dataset[0]
        start_tracing()
        for _ in looking_ahead(dataset, budget="8mb"):
            dataset.fetcher.exists(urls[0])  # time for more than is allowed to come
        return tracemalloc.get_traced_memory()

    left, most = in_child(peak)
    assert 3 * 2**20 < most < 16 * 2**20 and left < 2**20  # a body is held twice as it is joined


def test_files_are_fetched_ahead_into_the_cache(scripted, tmp_path):
    fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path, "10mb"))
    dataset = S3Dataset(
        numbered(scripted, 40), lambda path: int(path.read_text()), fetcher, as_paths=True
    )
    batches = iter(looking_ahead(dataset))
    first = next(batches)
    eventually(lambda: fetcher.cache.stats().entries == 40)
    assert (flat([first, *batches]), gets(scripted).total()) == (list(range(40)), 40)


def test_an_error_comes_in_its_own_batch_and_a_broken_epoch_does_no_harm(scripted):
    dataset = S3Dataset(numbered(scripted, 20), int)
    del scripted.objects["bucket", "data/9"]
    batches = iter(looking_ahead(dataset))
    assert flat(itertools.islice(batches, 4)) == list(range(8))
    with pytest.raises(safeclient.NotFoundError, match="data/9"):
        next(batches)
    assert flat([next(batches)]) == [10, 11]
    assert flat(looking_ahead(dataset, [19, 3, 3, 3, 12])) == [19, 3, 3, 3, 12]


def test_batches_that_go_elsewhere_are_not_fetched_for_long(scripted, caplog):
    dataset = S3Dataset(numbered(scripted, 400), int)
    made_before = list(PrefetchBatchSampler(range(400), 2, ahead=8))
    assert flat(DataLoader(dataset, batch_sampler=made_before, num_workers=2)) == list(range(400))
    assert gets(scripted).total() <= 400 + 2 * 8
    scripted.forget()
    assert sorted(flat(looking_ahead(dataset, workers=2, in_order=False))) == list(range(400))
    assert (gets(scripted).total(), "in_order=False" in caplog.text) == (400, True)


class GivesItsLiveState:
    def __init__(self, dataset):
        self.state, self.count = {"at": 0}, len(dataset)

    def __iter__(self):
        while self.state["at"] < self.count:
            self.state["at"] += 1
            yield self.state["at"] - 1
        self.state["at"] = 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_live_state_and_torchdatas_own_resume_too(scripted):
    dataset = S3Dataset(numbered(scripted, 50), int)
    plain = StatefulDataLoader(dataset, 2, sampler=GivesItsLiveState(dataset))
    ours = [
        looking_ahead(dataset, GivesItsLiveState(dataset), kind=StatefulDataLoader) for _ in "ab"
    ]
    for first in plain, ours[0]:
        head = flat(itertools.islice(first, 3))
        ours[1].load_state_dict(saved(first))
        assert head + flat(ours[1]) == list(range(50))


class WithItsOrder(GivesItsLiveState):
    asked = 0

    def state_dict(self):
        self.asked += 1
        return {**self.state, "order": self.order}


@pytest.mark.parametrize("kind", [list, torch.tensor, lambda order: torch.tensor(order).numpy()])
def test_a_large_state_is_copied_only_when_it_changes_and_may_be_saved(kind):
    sampler = WithItsOrder(range(1000))
    sampler.order = kind(range(1000))
    assert (flat(looking_ahead(range(1000), sampler, 100)), sampler.asked) == ([*range(1000)], 0)
    batches, orders = iter(PrefetchBatchSampler(sampler, 2, ahead=2)), []
    for step in range(4):
        next(batches)
        orders.append(batches.state_dict()["sampler"]["order"])
        assert batches.state_dict()["sampler"]["at"] == 2 * step + 2
        sampler.order[0] = -1
    assert [int(order[0]) for order in orders] == [0, 0, -1, -1]
    assert orders[0] is orders[1] and orders[2] is orders[3] is not sampler.order


def test_an_epoch_that_is_dropped_leaves_nothing_behind(scripted):
    dataset = S3Dataset(numbered(scripted, 50), int)
    next(batches := iter(looking_ahead(dataset)))
    eventually(lambda: len(gets(scripted)) == 50)
    scripted.put("data/9", b"-9")
    assert (dataset[9], len(state_of(dataset).readers)) == (-9, 1)
    del batches
    assert not state_of(dataset).readers


SAMPLERS = {
    "torch's random": RandomSampler,
    "with a generator": lambda d: RandomSampler(
        d, generator=torch.Generator().manual_seed(torch.seed())
    ),
    "distributed": lambda d: DistributedSampler(d, 1, 0),
    "torchdata's random": stateful.RandomSampler,
    "torchdata's distributed": lambda d: stateful.StatefulDistributedSampler(d, 1, 0),
}


def saved(loader):
    torch.save(loader.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
def test_no_sample_is_lost_or_repeated_on_resume(scripted, sampler, workers):
    dataset, everything = S3Dataset(numbered(scripted, 50), int), list(range(50))

    def new(state=None):
        loader = looking_ahead(dataset, sampler(dataset), 4, workers, StatefulDataLoader, ahead=8)
        loader.load_state_dict(state or {})
        return loader

    flat(loader := new())
    for steps in [0, 3, 12, 13]:
        batches = iter(loader)
        head, state = flat(itertools.islice(batches, steps)), saved(loader)
        rest, resumed = flat(list(itertools.islice(batches, 99))), new(state)
        again = flat(resumed)
        assert sorted(head + again) == everything
        assert again == rest or not steps
        assert sorted(flat(resumed)) == everything
    assert sorted(flat(new(saved(loader)))) == everything  # saved after the epoch's end


def stored_state(name, kind):
    """From an earlier release, three batches into 30 keys: the state and the keys that followed."""
    stored = torch.load(Path(__file__).with_name("sampler-states-v1.pt"))[name, kind]
    assert sorted(stored["head"] + stored["rest"]) == list(range(30))
    return stored["state"], stored["rest"]


@pytest.mark.parametrize("name", [name for name in SAMPLERS if name != "with a generator"])
def test_a_stored_state_of_the_sampler_still_resumes(name):
    state, rest = stored_state(name, "sampler")
    batches = iter(PrefetchBatchSampler(SAMPLERS[name](range(30)), 4, ahead=8))
    batches.load_state_dict(state)
    assert flat(batches) == rest


@pytest.mark.parametrize("name, workers", [("torch's random", 0), ("torchdata's random", 2)])
def test_so_does_that_of_a_loader_around_it(scripted, name, workers):
    state, rest = stored_state(name, workers)
    dataset = S3Dataset(numbered(scripted, 30), int)
    loader = looking_ahead(
        dataset, SAMPLERS[name](dataset), 4, workers, StatefulDataLoader, ahead=8
    )
    loader.load_state_dict(state)
    assert flat(loader) == rest


def test_a_plain_stateful_loader_resumes_a_dataset_too(scripted):
    dataset = S3Dataset(numbered(scripted, 50), int)
    first, second = (StatefulDataLoader(dataset, 4, shuffle=True, num_workers=2) for _ in range(2))
    head = flat(itertools.islice(first, 5))
    second.load_state_dict(saved(first))
    assert sorted(head + flat(second)) == list(range(50))


@pytest.mark.parametrize("wrong", [{"ahead": -1}, {"ahead": 5000}, {"budget": "lots"}])
def test_a_bad_setting_is_named(wrong):
    with pytest.raises(safeclient.InvalidArgumentError, match=next(iter(wrong))):
        PrefetchBatchSampler(range(4), 2, False, **wrong)


@pytest.mark.long
@pytest.mark.parametrize("framework", ["lightning", "accelerate", "accelerate-split"])
@preloaded("frameworks")
def test_two_ranks_of_a_framework_read_ahead_and_once(scripted, tmp_path, framework):
    numbered(scripted, 256)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={reserve_port()}"]
    script = Path(__file__).with_name("looking_ahead_job.py")
    subprocess.run([*launch, script, framework, tmp_path], check=True, timeout=360)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for number in range(2):
        assert sorted(n for rank in ranks for n in rank["epochs"][number]) == list(range(256))
    assert ranks[0]["epochs"][0] != ranks[0]["epochs"][1]
    assert gets(scripted).total() == 512
    assert all(rank["looked_ahead"] for rank in ranks)
