"""TLS contexts, made once in a process: parsing a CA bundle takes 50 ms and 0.7 MiB."""

import functools
import ssl

from safeclient._concurrency.fork import ProcessLocal, delay_fork
from safeclient._concurrency.setup_lock import SetupLock
from safeclient._errors import InvalidArgumentError
from safeclient._interrupts import unless_interrupt
from safeclient._util.lru import LRUCache

_contexts: ProcessLocal[LRUCache[ssl.SSLContext]] = ProcessLocal(lambda: LRUCache(16))
_lock = ProcessLocal(SetupLock)


def tls_context(ca_bundle: str | None, user: str) -> ssl.SSLContext:
    """None verifies nothing. Each `user` has its own, since urllib3 changes what it is given."""
    find = functools.partial(_contexts.get().get, (ca_bundle, user), lambda: _make(ca_bundle))
    with delay_fork(10):
        return _lock.get().run(find)


def _make(ca_bundle: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca_bundle is None:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context
    try:
        context.load_verify_locations(ca_bundle)
    except unless_interrupt(OSError) as error:
        raise InvalidArgumentError(f"cannot load the CA bundle {ca_bundle!r}: {error}") from None
    return context
