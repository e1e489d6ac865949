"""Run a function in other processes or threads, with a deadline, and get its result or error."""

import concurrent.futures
import contextlib
import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import threading

DEADLINE = 90
START_METHODS = ["fork", "spawn", "forkserver"]


def save_coverage():
    """For a child that is about to be killed."""
    if (module := sys.modules.get("coverage")) and (running := module.Coverage.current()):
        with contextlib.suppress(Exception):  # a test may have taken away its disk or descriptors
            running.save()


def _report(pipe, function, arguments):
    try:
        outcome = function(*arguments), None
    except BaseException as error:
        outcome = None, error
    save_coverage()
    pipe.send_bytes(pickle.dumps(outcome))


def _receive(pipe):
    assert pipe.poll(DEADLINE), "the child hangs"
    result, error = pickle.loads(pipe.recv_bytes())
    if error:
        raise error
    return result


def in_children(count, function, *arguments, method="fork"):
    context, children = multiprocessing.get_context(method), []
    try:
        for _ in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_report, args=(theirs, function, arguments))
            process.start()
            theirs.close()
            children.append((process, ours))
        return [_receive(pipe) for _, pipe in children]
    finally:
        for process, pipe in children:
            process.kill()
            process.join(DEADLINE)
            pipe.close()


def in_child(function, *arguments, method="fork"):
    return in_children(1, function, *arguments, method=method)[0]


def in_child_forked_from_c(function):
    """A fork that runs none of Python's hooks.

    Call it where there is no other thread: the child would wait for ever to hand one the GIL.
    """
    assert threading.active_count() == 1
    ours, theirs = multiprocessing.Pipe()
    pid = ctypes.PyDLL(None).fork()
    if not pid:
        _report(theirs, function, ())
        os._exit(0)
    try:
        return _receive(ours)
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def in_threads(count, function):
    """All leave a barrier together."""
    barrier = threading.Barrier(count)

    def run():
        barrier.wait(DEADLINE)
        return function()

    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        return [future.result(DEADLINE) for future in [pool.submit(run) for _ in range(count)]]


def in_background(function, *arguments):
    pool = concurrent.futures.ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return future


def eventually(condition):
    """For effects that no event announces, such as a peer's closing of a socket."""
    pause = threading.Event()
    for _ in range(DEADLINE * 20):
        if condition():
            return
        pause.wait(0.02)
    raise AssertionError("it never happened")


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))
