import os
import subprocess
import sys

import pytest

from safeclient import SharedList
from safeclient._shared_list import sharing
from tests.cache.support import DEADLINE, FORK, Signal, child, finish, in_parallel, kill
from tests.processes import open_descriptors


def test_one_rank_builds_and_the_others_never_start_their_items():
    builds, everyone = FORK.Value("i"), FORK.Barrier(4)

    def items():
        with builds.get_lock():
            builds.value += 1
        yield from range(1000)

    def rank(number):
        shared = SharedList(items if number % 2 else items(), name="one builder")
        everyone.wait(DEADLINE)
        assert list(shared) == list(range(1000))

    in_parallel(4, rank)
    assert builds.value == 1


@pytest.mark.parametrize("fate", ["killed", "stalled"])
def test_a_waiter_builds_in_place_of_a_lost_builder(monkeypatch, fate):
    building, waiting = Signal(), Signal()

    def half():
        yield "half"
        building.then_hang()

    def rank():
        if fate == "stalled":
            monkeypatch.setattr(sharing, "STALL_TIMEOUT", 0.1)
        waiting.send()
        assert list(SharedList(iter("ab"), name=fate)) == ["a", "b"]

    with child(SharedList, half(), fate) as builder:
        building.wait()
        with child(rank) as waiter:
            waiting.wait()
            if fate == "killed":
                kill(builder)
            finish(waiter)


@pytest.mark.parametrize(("mine", "warned"), [([1, {2}], False), ([1, {3}], True), ([1], True)])
def test_items_at_hand_are_compared_with_the_other_ranks(caplog, mine, warned):
    name, built = f"compared {mine}", Signal()
    with child(lambda: built.then_hang(SharedList([1, {2}], name))):
        built.wait()
        assert list(SharedList(mine, name)) == mine
    assert ("other items in another rank" in caplog.text) == warned


def test_a_builders_forked_child_does_not_keep_its_turn(caplog, monkeypatch):
    forked, done = Signal(), Signal()

    def items():
        if not os.fork():
            forked.send()
            done.wait()
            os._exit(0)
        yield Signal().then_hang()

    monkeypatch.setattr(sharing, "STALL_TIMEOUT", 5)
    with child(SharedList, items(), "forking builder"):
        forked.wait()
    try:
        assert list(SharedList(iter("a"), "forking builder")) == ["a"]
    finally:
        done.send()
    assert not caplog.text


def test_a_dropped_list_leaves_nothing_open():
    before = open_descriptors()
    for _ in range(20):
        SharedList([1], name="dropped")
    assert open_descriptors() <= before


def test_a_name_used_again_means_a_new_list():
    lists = [SharedList(iter([epoch]), name="per epoch") for epoch in range(3)]
    assert [shared[0] for shared in lists] == [0, 1, 2]


RANK = """
import safeclient, sys
shared = safeclient.SharedList(iter(sys.argv[1:]), name="train")
print(shared[0], flush=True)
sys.stdin.read()
"""
TORCHRUN = {"LOCAL_RANK": "0", "WORLD_SIZE": "2", "TORCHELASTIC_RESTART_COUNT": "0"}


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({}, {}, "second"),
        ({"LOCAL_RANK": "0"}, {"LOCAL_RANK": "0"}, "second"),
        (TORCHRUN, TORCHRUN | {"LOCAL_RANK": "1"}, "first"),
        (TORCHRUN, TORCHRUN | {"TORCHELASTIC_RESTART_COUNT": "1"}, "second"),
    ],
    ids=["another job", "two jobs of one rank", "another rank", "a restart"],
)
def test_a_name_is_shared_within_one_launch_only(first, second, expected):
    def start(item, variables):
        return subprocess.Popen(
            [sys.executable, "-c", RANK, item],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    with start("first", first) as holder:
        assert holder.stdout.readline() == "first\n"
        with start("second", second) as other:
            assert other.communicate(timeout=DEADLINE)[0].strip() == expected
