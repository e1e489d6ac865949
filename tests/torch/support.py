"""Numbered objects on a scripted server, and what was asked of it."""

import collections
import threading
import time
from unittest import mock

from tests.processes import DEADLINE


def numbered(server, count, folder="data", first=0):
    return [server.put(f"{folder}/{n}", b"%d" % n) for n in range(first, first + count)]


def gets(server):
    return collections.Counter(each.key for each in list(server.requests) if each.key)


def only_together(server, count, after=0):
    """The next `count` requests, after so many others, are answered only once all have come."""
    barrier = threading.Barrier(count)
    server.then(*[None] * after, *[lambda request, reply: barrier.wait(DEADLINE / 9)] * count)
    return barrier


def a_minute_ago():
    """Sets this process's clock back, and a scripted server's with it.

    A store's times are in whole seconds, and an object counts as older by as long as its request
    took. So only a change that comes well after a dataset was made is sure to be noticed.
    """
    return mock.patch("time.time", lambda now=time.time: now() - 60)


def flat(batches):
    return [int(each) for batch in batches for each in batch]
