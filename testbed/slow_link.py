"""A model of S3's waiting, in a process of its own so that it costs the client no GIL."""

import collections
import contextlib
import mmap
import multiprocessing
import random
import time
from pathlib import Path

from testbed.scripted import ScriptedS3

FIRST_BYTE_SECONDS = 0.025
BYTES_PER_SECOND = 80 * 2**20
STRAGGLER_SHARE = 0.02
STRAGGLER_SECONDS = 1.0


def slow_link(folder, stragglers=False):
    """Serve the files under `folder` as `s3://bucket/...`, and yield the endpoint."""
    return in_own_process(_serve, Path(folder), stragglers)


@contextlib.contextmanager
def in_own_process(serve, *arguments):
    """`serve` also gets a pipe, to which it sends the endpoint that this yields."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(*arguments, theirs), daemon=True)
    process.start()
    try:
        if not ours.poll(120):
            raise TimeoutError("the slow link did not start")
        yield ours.recv()
    finally:
        process.kill()
        process.join(30)


def _serve(folder, stragglers, pipe):
    server = ScriptedS3()
    server.requests = collections.deque(maxlen=0)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            large = path.stat().st_size > 2**20
            data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if large else file.read()
        server.put(str(path.relative_to(folder)), data)
    server.upload_rate = BYTES_PER_SECOND
    chance = random.Random(0)

    def slow(request, reply):
        straggles = stragglers and chance.random() < STRAGGLER_SHARE
        time.sleep(FIRST_BYTE_SECONDS + STRAGGLER_SECONDS * straggles)
        reply.rate = BYTES_PER_SECOND

    server.always(slow)
    pipe.send(server.endpoint)
    server.serve_forever()
