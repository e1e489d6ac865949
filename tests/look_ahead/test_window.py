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
