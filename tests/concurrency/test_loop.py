import errno
import functools
import itertools
import socket
import threading

import pytest

from safeclient._concurrency import loop, wait
from safeclient._concurrency.wait import Deadline, current
from safeclient._look_ahead import window
from safeclient._look_ahead.window import LoopWindow, fetch_all_on_loop
from tests.gates import Gate
from tests.processes import DEADLINE, eventually, in_background, in_child

pytestmark = pytest.mark.usefixtures("on_the_loop")


async def echo(key):
    await wait.sleep(0.001)
    return key


def test_lanes_share_a_thread_and_each_keeps_its_own_state():
    waiting = []

    async def job(key):
        current.holding, scope = (key,), current.scope
        waiting.append(key)
        assert await wait.until(lambda: len(waiting) == 8, DEADLINE)
        in_thread = await loop.in_thread(lambda: (current.holding, current.lane))
        assert (current.holding, current.scope, in_thread) == ((key,), scope, ((key,), None))
        return threading.get_ident()

    [thread] = set(fetch_all_on_loop(job, range(8), 8))
    assert thread != threading.get_ident()


def test_lanes_take_turns_in_order_and_go_on_after_a_failure():
    gate, ran = Gate(), []

    def work(key):
        if not key:
            gate()
        ran.append(key)
        return 1 / key

    async def job(key):
        return await loop.one_at_a_time("key", functools.partial(work, key), Deadline(600))

    (batch := LoopWindow(job, 4)).extend(range(4))
    with gate.holding():
        assert fetch_all_on_loop(echo, [1], 1) == [1]  # so the others have begun
        assert not ran
    assert [batch.take().succeeded for _ in range(4)] == [False, True, True, True]
    assert ran == [0, 1, 2, 3]


def test_a_job_that_is_quick_by_its_turn_stays_on_the_loop():
    def work():
        were_in_a_thread.append(current.lane is None)

    async def job(key):
        await loop.one_at_a_time("key", work, Deadline(600), lambda: bool(were_in_a_thread))

    were_in_a_thread = []
    fetch_all_on_loop(job, range(3), 3)
    assert were_in_a_thread == [True, False, False]


def test_a_turn_comes_at_the_deadline_though_the_one_before_hangs():
    gate = Gate()

    async def job(work):
        return await loop.one_at_a_time("key", work, Deadline(0.01))

    first = in_background(fetch_all_on_loop, job, [gate], 1)
    with gate.holding():
        assert fetch_all_on_loop(job, [lambda: "done"], 1) == ["done"]
    first.result(DEADLINE)


def test_a_lane_that_breaks_is_dropped_and_the_others_go_on():
    async def broken():
        await wait.sleep(0.001)
        has_broken.set()
        raise MemoryError

    def run():
        assert loop.start(broken)
        assert has_broken.wait(DEADLINE)
        return fetch_all_on_loop(echo, range(4), 4)

    has_broken = threading.Event()
    assert in_child(run) == [0, 1, 2, 3]


def test_a_busy_loop_that_began_without_descriptors_gets_its_pipe_later():
    def run():
        def socketpair():
            if not next(calls):
                raise OSError(errno.EMFILE, "Too many open files")
            return real()

        real, calls, socket.socketpair = socket.socketpair, itertools.count(), socketpair
        (batch := LoopWindow(wait.sleep, 1)).add(600)
        eventually(lambda: loop._loop.get()._pipe)
        batch.close()

    in_child(run)


def test_a_signal_handler_in_one_batchs_bookkeeping_can_run_another():
    """The first batch's lane comes for its budget while the handler's thread is in the middle."""
    may_reserve = threading.Event()

    async def job(key):
        if key:
            await wait.until(may_reserve.is_set, DEADLINE)
            window.reserve(1)
            reserved.set()
        return key

    class Interrupted(dict):
        def pop(self, *arguments):
            if not may_reserve.is_set():
                may_reserve.set()
                assert reserved.wait(DEADLINE), "the loop waits for the interrupted thread"
                assert fetch_all_on_loop(echo, range(2), 2) == [0, 1]
            return super().pop(*arguments)

    batch, reserved = LoopWindow(job, 2, budget=100), threading.Event()
    batch._budget.reserved = Interrupted()
    batch.extend(range(2))
    assert batch.results() == [0, 1]
    assert reserved.is_set()
