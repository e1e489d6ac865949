"""Ways for `ScriptedS3` to spoil a reply."""

import time


def _set(**fields):
    return lambda request, reply: vars(reply).update(fields)


def error(status, code, headers=None, **fields):
    return lambda request, reply: reply.become_error(status, code, headers, **fields)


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


def together(*faults):
    def fault(request, reply):
        for each in faults:
            each(request, reply)

    return fault


def on_key(key, fault):
    return lambda request, reply: request.key == key and fault(request, reply)
