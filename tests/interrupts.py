"""Runs a signal handler at each point of some work at which CPython could run one."""

import gc
import inspect
import itertools
import signal
import sys
import traceback


def press_ctrl_c(signal_number, frame):
    raise KeyboardInterrupt


def ring_alarm(signal_number, frame):
    raise TimeoutError("the handler's own")


def interrupt_at_each_step(work, after=lambda: None, handler=press_ctrl_c, stride=1, within=None):
    """Call `work()` again and again, with `handler` one step later each time. Main thread only.

    What the handler raises must come out of `work`. `after()` then runs while the exception is
    still held, as in a caller's `except` block. Returns the number of steps. Only frames that
    `within` accepts count, if it is given.
    """
    previous = signal.signal(signal.SIGUSR2, handler)  # as in a program, though we call it
    try:
        return _sweep(work, after, handler, stride, within)
    finally:
        signal.signal(signal.SIGUSR2, previous)


def _sweep(work, after, handler, stride, within):
    for step in itertools.count(0, stride):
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
            except (KeyboardInterrupt, TimeoutError) as error:
                raised.append(error)
                raise

    return on_event
