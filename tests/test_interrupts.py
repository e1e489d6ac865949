"""The boundary between failures and what a signal handler raises, under real signals."""

import errno
import functools
import inspect
import os
import signal

import pytest

from safeclient._errors import from_os_error
from safeclient._interrupts import ignoring, is_interrupt, unless_interrupt


def decorated(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments)

    return wrapper


def fail_to_save(*arguments):
    raise OSError(errno.ENOSPC, "the handler's own")


class Saver:
    def __call__(self, number, frame):
        raise OSError(errno.ENOSPC, "the handler's own")

    def save(self, number, frame):
        del number, frame
        raise OSError(errno.ENOSPC, "the handler's own")


def ring_once(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise TimeoutError("the handler's own")


HANDLERS = {
    "function": fail_to_save,
    "lambda": lambda *_: fail_to_save(),
    "method": Saver().save,
    "object": Saver(),
    "partial": functools.partial(fail_to_save, "model"),
    "decorated": decorated(fail_to_save),
    "uninstalled alarm": ring_once,
}


@pytest.fixture
def install():
    previous = signal.getsignal(signal.SIGXCPU)
    yield functools.partial(signal.signal, signal.SIGXCPU)
    signal.signal(signal.SIGXCPU, previous)


def by_with(work):
    with ignoring(OSError):
        work()


def by_except(work):
    try:
        work()
    except unless_interrupt(OSError):
        pass


def by_translating(work):
    try:
        work()
    except OSError as error:
        if from_os_error(error, "cannot work") is error:
            raise


@pytest.mark.parametrize("swallow", [by_with, by_except, by_translating])
@pytest.mark.parametrize("kind", HANDLERS)
def test_the_systems_error_is_caught_and_a_handlers_is_not(install, swallow, kind):
    install(HANDLERS[kind])
    swallow(lambda: os.close(-1))
    with pytest.raises(OSError, match="the handler's own"):
        swallow(lambda: signal.raise_signal(signal.SIGXCPU))


def test_a_function_that_only_looks_like_a_handler_is_none(install):
    @decorated
    def require(number, frame):
        raise ValueError("a bad sample")

    install(decorated(fail_to_save))
    with pytest.raises(ValueError) as caught:
        require(1, inspect.currentframe())
    assert not is_interrupt(caught.value)
