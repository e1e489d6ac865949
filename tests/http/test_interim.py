"""Replies such as `103 Early Hints`, which come before the real one."""

import collections

import pytest

import safeclient
from safeclient._http import connection
from testbed import faults
from tests.data import noise

HINTS = b'HTTP/1.1 103 Early Hints\r\nLink: </a>\r\nETag: "no"\r\nContent-Length: 1\r\n\r\n'
SEVERAL = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 102 Processing\n\n" + HINTS
DATA = noise(300)


@pytest.mark.parametrize("server", ["scripted", "tls_scripted"])
def test_every_kind_of_request_skips_them(request, server, new_fetcher, no_stalls):
    server, fetcher = request.getfixturevalue(server), new_fetcher()
    server.always(faults.interim(SEVERAL))
    fetcher.put(url := "s3://bucket/key", DATA)
    fetcher.copy(url, "s3://bucket/copy")
    assert [fetcher.get(url), *fetcher.get_many([url, (url, 1, 3)])] == [DATA, DATA, DATA[1:3]]
    fetcher.delete(url)
    assert [info.url for info in fetcher.list("s3://bucket/")] == ["s3://bucket/copy"]
    assert fetcher.stats().retries == 0


@pytest.mark.parametrize("piece", [1, 9, 10, 13, len(SEVERAL) + 5, 2**16])
def test_they_may_be_cut_anywhere(scripted, monkeypatch, piece, no_stalls):
    monkeypatch.setattr(connection, "_RECEIVE_SIZE", piece)
    monkeypatch.setattr(connection, "_spare_buffers", collections.deque())
    body = HINTS * 2
    final = b'HTTP/1.1 200 OK\r\nETag: "a"\r\nContent-Length: %d\r\n\r\n%s' % (len(body), body)
    scripted.always(faults.raw(SEVERAL + final))
    assert safeclient.Fetcher().get(f"{scripted.endpoint}/bucket/key") == body


def hint_before_the_body(server):
    def send_hints(request):
        for each in list(server.open_connections):
            each.sendall(HINTS)

    server.on_head = send_hints


def test_an_upload_goes_on_after_one(scripted, no_stalls):
    hint_before_the_body(scripted)
    safeclient.S3Fetcher().put("s3://bucket/key", data := noise(12 * 2**20))
    assert scripted.objects["bucket", "key"].data == data


def test_a_boto3_client_skips_them(scripted):
    hint_before_the_body(scripted)
    scripted.always(faults.interim(SEVERAL))
    client = safeclient.client("s3")
    client.put_object(Bucket="bucket", Key="key", Body=DATA)
    assert client.get_object(Bucket="bucket", Key="key")["Body"].read() == DATA


@pytest.mark.parametrize(
    ("reply", "words"),
    [(HINTS * 3000, "limit of 128 KiB"), (b"HTTP/1.1 101 Switching\r\n\r\n", "HTTP 101")],
    ids=["endless", "101"],
)
def test_what_never_leads_to_a_reply_is_an_error(scripted, no_pauses, reply, words):
    scripted.always(faults.raw(reply))
    with pytest.raises(safeclient.TransferError, match=words):
        safeclient.Fetcher().get(f"{scripted.endpoint}/bucket/key")
