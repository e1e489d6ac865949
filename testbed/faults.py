"""Ways for `ScriptedS3` to spoil a reply."""

import contextlib
import gzip
import math
import time


def _set(**fields):
    return lambda request, reply: vars(reply).update(fields)


def error(status, code, headers=None, **fields):
    return lambda request, reply: reply.become_error(status, code, headers, **fields)


def rate_limit(ends_at, clock=time.monotonic):
    """The Hub's refusal of every request, until its fixed window ends."""

    def fault(request, reply):
        if (left := ends_at - clock()) > 0:
            quotas = f'"api";r=7;t=1, "resolvers";r=0;t={math.ceil(left)}'
            reply.become_error(429, "", {"RateLimit": quotas})

    return fault


def done_but(fault):
    """A write is carried out all the same."""

    def spoil(request, reply):
        if effect := reply.effect:
            reply.effect = None
            effect(reply)
        fault(request, reply)

    return spoil


def unheard(fault):
    """A write is not carried out, as if the request had been lost and not its reply."""
    return together(_set(effect=None), fault)


def cut(after):
    return _set(send_only=after, ending="close")


def stall(after):
    return _set(send_only=after, ending="hang")


def reset():
    return _set(raw=b"", ending="reset")


def silence():
    return _set(raw=b"", ending="hang")


def raw(data, rate=None):
    return _set(raw=data, rate=rate, ending="close")


def interim(data):
    return _set(interim=data)


def drip(bytes_per_second):
    return _set(rate=bytes_per_second)


def delay(seconds):
    return lambda request, reply: time.sleep(seconds)


def header(name, value):
    """Set a header, or drop it with None."""
    return lambda request, reply: reply.headers.update({name: value})


def flip_byte(position=0):
    def fault(request, reply):
        reply.body = bytearray(reply.body)
        reply.body[position] ^= 0xFF

    return fault


def unzip_unless_accepted(stored, sized=False, headers=None):
    """As GCS and R2 serve `stored`, a gzip file with `Content-Encoding: gzip`: with no ranges."""

    def fault(request, reply):
        if "gzip" in request.headers.get("Accept-Encoding", ""):
            reply.headers["Content-Encoding"] = "gzip"
        elif reply.status in {200, 206}:
            plain = gzip.decompress(stored)
            reply.status, reply.body = 200, plain
            reply.headers = {"ETag": f"W/{reply.headers['ETag']}"} | (headers or {})
            if sized:
                reply.headers["Content-Length"] = len(plain)
            else:
                reply.headers["Transfer-Encoding"] = "chunked"
                reply.body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(plain), plain)

    return fault


def together(*faults):
    def fault(request, reply):
        for each in faults:
            each(request, reply)

    return fault


def on_key(key, fault):
    return lambda request, reply: request.key == key and fault(request, reply)


def on(operation, *faults):
    """Spoil the next requests of one operation, one fault each."""
    left = list(faults)

    def fault(request, reply):
        with contextlib.suppress(IndexError):
            if request.operation == operation and (next_one := left.pop(0)):
                next_one(request, reply)

    return fault
