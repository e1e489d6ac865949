import socket

import pytest

from tests.conftest import RealServer


def assert_taken(port):
    with socket.socket() as stranger, pytest.raises(OSError, match="already in use"):
        stranger.bind(("127.0.0.1", port))


@pytest.mark.long
def test_a_servers_port_is_its_own_before_it_starts_and_between_restarts(tmp_path):
    server = RealServer(tmp_path)
    for _ in range(2):
        assert_taken(server.port)
        with server:
            server.new_bucket()
