import itertools
import threading
import time
import types

import pytest

from safeclient._concurrency import wait


@pytest.fixture
def clock(monkeypatch):
    """For this thread only: those that earlier tests left may be waiting too."""

    class Clocks(threading.local):
        monotonic, sleep = staticmethod(time.monotonic), staticmethod(time.sleep)

    fake, clocks = types.SimpleNamespace(now=0.0), Clocks()
    clocks.monotonic = lambda: fake.now
    clocks.sleep = fake.sleep = lambda seconds: setattr(fake, "now", fake.now + seconds)
    monkeypatch.setattr(wait, "time", clocks)
    return fake


def test_a_wait_ends_a_timeout_after_the_last_progress(clock):
    assert not any(wait.polls(10, progress=lambda: min(clock.now, 25)))
    assert 35 <= clock.now < 36


def test_a_suspension_is_left_out_and_a_declared_block_is_not(clock):
    polls = wait.polls(10)
    list(itertools.islice(polls, 5))
    clock.sleep(3600)
    list(polls)
    assert 3609 < clock.now < 3611
    deadline = wait.Deadline(10)
    clock.sleep(deadline.allot(4))
    assert deadline.left() == pytest.approx(6)
