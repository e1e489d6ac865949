"""Every kind of request goes through the environment's proxy, of either scheme."""

import base64
import contextlib
import select
import socket
import socketserver
import threading

import pytest

import safeclient
from testbed.environment import DEAD_ENDPOINT
from tests.data import noise
from tests.processes import DEADLINE

DATA = noise(2_500_000)
PASSWORD = f"Basic {base64.b64encode(b'me:pass').decode()}"


class Tunnel(socketserver.BaseRequestHandler):
    def handle(self):
        near = self.request
        with contextlib.suppress(OSError), contextlib.ExitStack() as sockets:
            if self.server.tls:
                near = sockets.enter_context(self.server.tls.wrap_socket(near, server_side=True))
            head = near.recv(65536).decode()
            if PASSWORD not in head:
                return near.sendall(b"HTTP/1.1 407 No\r\n\r\n")
            self.server.heads.append(head)
            port = int(head.split()[1].split(":")[1])
            far = sockets.enter_context(socket.create_connection(("127.0.0.1", port)))
            near.sendall(b"HTTP/1.1 102 Processing\r\n\r\nHTTP/1.1 200 OK\r\n\r\n")
            other_end = {far: near, near: far}
            while ready := select.select(other_end, [], [], DEADLINE)[0]:
                if not (data := ready[0].recv(65536)):
                    break
                other_end[ready[0]].sendall(data)


@pytest.fixture(params=["http", "https"])
def proxy(request, certificates, monkeypatch):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.heads, server.daemon_threads, server.block_on_close = [], True, False
        server.tls = certificates.server_context() if request.param == "https" else None
        server.url = f"{request.param}://me:pass@127.0.0.1:{server.server_address[1]}"
        monkeypatch.setenv("HTTPS_PROXY", server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def use_every_kind_of_request(fetcher):
    fetcher.put("s3://bucket/key", DATA)
    assert fetcher.get("s3://bucket/key") == DATA
    assert [each.url for each in fetcher.list("s3://bucket/")] == ["s3://bucket/key"]


def test_s3s_requests_share_one_tunnel(tls_scripted, proxy, new_fetcher):
    use_every_kind_of_request(new_fetcher())
    assert len(proxy.heads) == len({each.connection for each in tls_scripted.requests}) == 1
    assert not any("Proxy-Authorization" in each.headers for each in tls_scripted.requests)


@pytest.mark.parametrize("kind", ["scripted", "tls_scripted"])
def test_plain_requests_are_forwarded(request, kind, certificates, new_fetcher, monkeypatch):
    forwarder = request.getfixturevalue(kind)
    monkeypatch.setenv("HTTP_PROXY", forwarder.endpoint.replace("//", "//me:pass@"))
    use_every_kind_of_request(new_fetcher(DEAD_ENDPOINT, verify=certificates.ca))
    for each in forwarder.requests:
        assert each.target.startswith(f"{DEAD_ENDPOINT}/bucket")
        assert each.headers["Proxy-Authorization"] == PASSWORD


def test_a_url_is_read_through_the_proxy_unless_it_is_exempt(
    tls_scripted, proxy, certificates, monkeypatch
):
    def get():
        return safeclient.Fetcher(verify=certificates.ca).get(f"{tls_scripted.endpoint}/bucket/key")

    tls_scripted.put("key", DATA)
    monkeypatch.setenv("HTTPS_PROXY", proxy.url.removeprefix("http://"))
    assert get() == DATA
    monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("me:pass@", ""))
    with pytest.raises(safeclient.TransferError, match=r"proxy .* 407"):
        get()
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert get() == DATA
    assert len(proxy.heads) == 1


@pytest.mark.parametrize("proxy", ["https"], indirect=True)
def test_an_untrusted_proxy_is_not_given_the_password(tls_scripted, proxy, monkeypatch):
    monkeypatch.delenv("AWS_CA_BUNDLE")
    with pytest.raises(safeclient.TransferError, match="CERTIFICATE_VERIFY_FAILED"):
        safeclient.S3Fetcher().get("s3://bucket/key")
    assert not proxy.heads
