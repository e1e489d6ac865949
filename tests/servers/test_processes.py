"""The servers keep to loopback, and do not outlive a test run that is killed."""

import multiprocessing
import signal

import psutil
import pytest

from testbed.ceph import Ceph
from testbed.emulators import Tinyproxy
from tests.conftest import require
from tests.processes import DEADLINE, eventually

pytestmark = pytest.mark.long


def start_and_wait(kind, folder, started):
    kind(folder).start()
    started.set()
    signal.pause()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("kind, count", [(Ceph, 3), (Tinyproxy, 1)], ids=["Ceph", "Tinyproxy"])
def test_a_servers_processes_end_with_the_one_that_started_them(kind, count, tmp_path):
    require(kind)
    context = multiprocessing.get_context("fork")
    started = context.Event()
    owner = context.Process(target=start_and_wait, args=(kind, tmp_path, started))
    owner.start()
    try:
        assert started.wait(DEADLINE)
        daemons = psutil.Process(owner.pid).children(recursive=True)
        hosts = {each.laddr.ip for daemon in daemons for each in daemon.net_connections()}
    finally:
        owner.kill()
        owner.join()
    assert (len(daemons), hosts) == (count, {"127.0.0.1"})
    eventually(lambda: all(map(has_ended, daemons)))
