"""Runs a signal handler at each point of some work at which CPython could run one.

A test under `sweeps` runs at a seeded sample of the steps, and once more, marked `long`, at all.
"""

import functools
import gc
import inspect
import itertools
import random
import signal
import sys
import traceback

import pytest

_SAMPLED_ONE_IN = 12


def press_ctrl_c(signal_number, frame):
    raise KeyboardInterrupt


def ring_alarm(signal_number, frame):
    raise TimeoutError("the handler's own")


def lose_a_worker(signal_number, frame):
    raise RuntimeError("as torch's handler of SIGCHLD does")


def interrupt_at_each_step(
    work, after=lambda: None, handler=press_ctrl_c, stride=1, within=None, sampled=False
):
    """Call `work()` again and again, with `handler` one step later each time. Main thread only.

    What the handler raises must come out of `work`. `after()` then runs while the exception is
    still held, as in a caller's `except` block. Returns the number of steps. Only frames that
    `within` accepts count, if it is given. If `sampled`, most steps are passed over.
    """
    steps = itertools.count(0, stride)
    if sampled:
        dice = random.Random(handler.__name__)
        steps = (step for step in steps if dice.randrange(_SAMPLED_ONE_IN) == 0)
    previous = signal.signal(signal.SIGUSR2, handler)  # as in a program, though we call it
    try:
        return _run(work, after, handler, steps, within)
    finally:
        signal.signal(signal.SIGUSR2, previous)


_sample = functools.partial(interrupt_at_each_step, sampled=True)
sweeps = pytest.mark.parametrize(
    "sweep",
    [
        pytest.param(_sample, id="sampled"),
        pytest.param(interrupt_at_each_step, id="full", marks=pytest.mark.long),
    ],
)
sweeps_and_handlers = pytest.mark.parametrize(
    ("sweep", "handler"),
    [
        pytest.param(_sample, press_ctrl_c, id="sampled-ctrl_c"),
        pytest.param(_sample, ring_alarm, id="sampled-alarm"),
        pytest.param(_sample, lose_a_worker, id="sampled-sigchld"),
        pytest.param(
            interrupt_at_each_step, press_ctrl_c, id="full-ctrl_c", marks=pytest.mark.long
        ),
        pytest.param(interrupt_at_each_step, ring_alarm, id="full-alarm", marks=pytest.mark.long),
    ],
)


def _run(work, after, handler, steps, within):
    for step in steps:
        where, raised = [], []
        try:
            gc.disable()  # finalisers of what earlier rounds left would swallow the exception
            sys.setprofile(_at_step(step, handler, where, raised, within))
            try:
                work()
            finally:
                sys.setprofile(None)
                gc.enable()
        except BaseException as error:
            if not raised or error is not raised[0]:
                raise AssertionError(f"another error, after a signal at {where}") from error
            raised.clear()
            _check(after, where)
        else:
            assert not raised, f"the handler's exception was swallowed at {where}"
            if not where:
                return step
            _check(after, where)


def _check(after, where):
    try:
        after()
    except BaseException as error:
        raise AssertionError(f"after a signal at {where}") from error


def _at_step(step, handler, where, raised, within):
    steps = itertools.count()

    def on_event(frame, event, argument):
        # Handlers run on entering a function and after a built-in one, not on closing a generator.
        enters = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        is_skipped = frame.f_code.co_filename == __file__ or (within and not within(frame))
        # Nor between `__enter__` and its block, except on 3.14 (CPython's issue 148874).
        returns = event == "c_return" and argument.__name__ != "__enter__"
        if (enters or returns) and not is_skipped and next(steps) == step:
            stack = traceback.walk_stack(frame)
            where.extend(f"{f.f_code.co_name}:{line}" for f, line in itertools.islice(stack, 5))
            del stack
            try:
                handler(0, sys._getframe())
            except (KeyboardInterrupt, TimeoutError, RuntimeError) as error:
                raised.append(error)
                raise

    return on_event
