"""What lies under an error that botocore and urllib3 have wrapped."""

from collections.abc import Iterator

from safeclient._interrupts import is_interrupt, is_os_failure


def causes(error: BaseException | None, callers: BaseException | None) -> Iterator[BaseException]:
    """From the outside in. `callers` is the error that was being handled before the call began."""
    while error is not None and error is not callers:
        yield error
        error = error.__context__


def raise_wrapped_interrupt(error: BaseException | None, callers: BaseException | None) -> None:
    """From the inside out, since urllib3 gives a wrapper the traceback of what it wraps."""
    for cause in reversed(list(causes(error, callers))):
        # The timeouts of urllib3's sockets lack an errno too, so only their words set them apart.
        may_be_alarm = isinstance(cause, TimeoutError) and not str(cause).endswith("timed out")
        if is_interrupt(cause) or (may_be_alarm and not is_os_failure(cause)):
            raise cause


def drop_tracebacks(error: BaseException, callers: BaseException | None) -> None:
    """botocore keeps errors in variables, a cycle that would hold every frame of the call."""
    for cause in causes(error, callers):
        cause.__traceback__ = None
