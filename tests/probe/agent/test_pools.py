"""What the agent counts as part of a pool, on real sockets and threads."""

import contextlib
import socket
import subprocess
import sys
import time

from safeclient.probe._agent._safeclient_agent import pools
from tests.probe.running import AGENT


def test_only_a_connection_that_is_used_again_is_pooled(monkeypatch):
    monkeypatch.setattr(pools, "_MIN_INTERVAL", 0)
    monkeypatch.setattr(pools, "_REUSED_AFTER", 0.1)
    monkeypatch.setattr(pools, "_ABANDONED_AFTER", 600)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        pairs = []
        for _ in range(5):
            client = stack.enter_context(socket.create_connection(server.getsockname()))
            pairs.append((client, stack.enter_context(server.accept()[0])))
        own = {each.fileno() for pair in [(server,), *pairs] for each in pair}
        option = pools._option  # other tests may have left connections in this process
        monkeypatch.setattr(pools, "_option", lambda fd, *rest: fd in own and option(fd, *rest))

        def reused_after_replies_on(used):
            for client, accepted in used:
                accepted.send(b"x")
                client.recv(1)
            return counter.read(max(own) + 1)["reused_sockets"]

        monkeypatch.setattr(pools, "_MAX_DESCRIPTORS", max(own) + 1)
        counter = pools.Pools()
        assert reused_after_replies_on(pairs) == 0
        time.sleep(0.3)
        assert reused_after_replies_on(pairs[:3]) == 3
        monkeypatch.setattr(pools, "_ABANDONED_AFTER", 0)
        assert reused_after_replies_on([]) == 0


def test_an_executors_threads_are_pooled_and_others_are_not():
    code = """
import threading
from concurrent.futures import ThreadPoolExecutor
from _safeclient_agent.pools import Pools
done, executor = threading.Event(), ThreadPoolExecutor(8)
threading.Thread(target=done.wait).start()
for _ in range(5):
    executor.submit(done.wait)
print(Pools().read(64))
done.set()
"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=AGENT, text=True, timeout=90)
    assert output == "{'reused_sockets': 0, 'pooled_threads': 5, 'executors': 1}\n"
