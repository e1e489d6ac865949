import threading

import pytest

from safeclient._concurrency import wait
from safeclient._look_ahead.window import Window, fetch_in_order
from tests.processes import DEADLINE, eventually


def test_later_jobs_go_on_past_a_slow_one_within_the_concurrency():
    last_done, running, most = threading.Event(), set(), []

    def job(key):
        running.add(key)
        most.append(len(running))
        if key < 2:
            all_are_in.wait(DEADLINE)
        assert key or last_done.wait(DEADLINE)
        running.remove(key)
        return key == 19 and last_done.set()

    window, all_are_in = Window(job, concurrency=2), threading.Barrier(3)
    window.extend(range(20))
    all_are_in.wait(DEADLINE)
    assert last_done.wait(DEADLINE)
    assert (len(window.results()), max(most)) == (20, 2)


def test_closing_cancels_the_waits_of_its_jobs_and_of_theirs():
    began, ended = threading.Event(), threading.Event()

    def inner(key):
        began.set()
        with pytest.raises(wait.Cancelled):
            any(wait.polls(DEADLINE))
        ended.set()

    window = Window(lambda key: list(fetch_in_order(Window(inner, 1), [key], 1)), 1)
    window.add(0)
    assert began.wait(DEADLINE)
    window.close()
    eventually(ended.is_set)


def test_the_first_failure_cancels_the_others_and_is_the_one_raised():
    window = Window(
        lambda key: 1 / key if not key else wait.block_on(wait.sleep(DEADLINE)),
        3,
        stop_at=Exception,
    )
    window.extend([2, 1, 0])
    with pytest.raises(ZeroDivisionError):
        window.results()


def test_a_lane_that_is_replaced_as_it_leaves_does_not_come_back():
    has_left, is_replaced, may_end = (threading.Event() for _ in range(3))
    started = []

    class Lanes(set):
        def discard(self, lane):
            super().discard(lane)
            has_left.set()
            assert is_replaced.wait(DEADLINE)

    def job(key):
        started.append(key)
        assert not key or may_end.wait(DEADLINE)

    window = Window(job, concurrency=1)
    window._lanes = Lanes()
    window.add(0)
    assert has_left.wait(DEADLINE)
    window.extend([1, 2])
    eventually(lambda: 1 in started)
    is_replaced.set()
    eventually(lambda: 2 in started or len(window._serving) == 1)
    at_once = started[1:]
    may_end.set()
    assert (at_once, len(window.results())) == ([1], 3)
