import pickle

import pytest

import safeclient
from testbed import faults
from testbed.messages import Reply

pytestmark = pytest.mark.usefixtures("no_stalls")


def fail_keys(codes):
    def fault(request, reply):
        if request.method == "POST":
            errors = "".join(
                f"<Error><Key>{k}</Key><Code>{v}</Code></Error>" for k, v in codes.items()
            )
            body = reply.body.replace(b"</DeleteResult>", f"{errors}</DeleteResult>".encode())
            for key in codes:
                body = body.replace(f"<Deleted><Key>{key}</Key></Deleted>".encode(), b"")
            reply.body, reply.headers["Content-Length"] = body, len(body)

    return fault


def test_a_thousand_share_a_request(scripted):
    urls = [scripted.put(str(n), b"", bucket=f"bucket{n // 2000}") for n in range(2100)]
    safeclient.S3Fetcher().delete(urls)
    assert (scripted.objects, len(scripted.requests)) == ({}, 3)


def test_each_failure_is_reported_and_a_passing_one_is_tried_again(scripted, urls):
    scripted.always(fail_keys({"3": "AccessDenied", "5": "InternalError", "7": "AccessDenied"}))
    with pytest.raises(
        safeclient.AccessDeniedError, match=r"(?s)2 of 100.*bucket/3.*bucket/7"
    ) as raised:
        safeclient.S3Fetcher().delete(urls)
    failures = pickle.loads(pickle.dumps(raised.value)).failures
    assert {url: error.code for url, error in failures.items()} == dict.fromkeys(
        urls[3:8:4], "AccessDenied"
    )
    assert [request.key for request in scripted.requests] == ["", "5"]


def test_a_server_without_bulk_deletes_gets_one_at_a_time(scripted, urls):
    scripted.then(faults.error(501, "NotImplemented"))
    scripted.always(faults.on_key("9", faults.error(409, "Locked")))
    with pytest.raises(safeclient.TransferError, match="Locked") as raised:
        safeclient.S3Fetcher().delete(urls[:20])
    assert list(raised.value.failures) == [urls[9]]
    assert len(scripted.objects) == 81


def test_an_outage_names_all_that_may_be_left(scripted, urls):
    scripted.always(faults.error(503, "SlowDown"))
    with pytest.raises(safeclient.NoProgressError, match="100 of 100") as raised:
        safeclient.S3Fetcher(timeout=0.3).delete(urls)
    assert list(raised.value.failures) == urls


def test_a_login_page_is_no_deletion(scripted, urls, no_pauses):
    page = b"HTTP/1.1 200 OK\r\nContent-Length: 13\r\n\r\n<html></html>"
    scripted.always(faults.unheard(faults.raw(page)))
    with pytest.raises(safeclient.TransferError, match="2 of 2"):
        safeclient.S3Fetcher().delete(urls[:2])


@pytest.mark.parametrize("bad", ["s3://bucket", "gs://bucket/key", None])
def test_one_bad_url_deletes_nothing(scripted, urls, bad):
    with pytest.raises(safeclient.InvalidArgumentError):
        safeclient.S3Fetcher().delete([*urls, bad])
    assert not scripted.requests


def test_exists_takes_no_refusal_for_an_answer(scripted):
    scripted.on_head = lambda request: Reply.error(403, request.key)
    assert safeclient.S3Fetcher().exists("s3://bucket/InvalidObjectState")  # archived
    with pytest.raises(safeclient.AccessDeniedError):
        safeclient.S3Fetcher().exists("s3://bucket/AccessDenied")


def test_one_level_comes_in_pages(scripted):
    names = ["a", "b/1", "b/2", "c", "d/1", "e"]
    for name in names:
        scripted.put(name, b"")
    scripted.page_size = 2
    listed = safeclient.S3Fetcher().list("s3://bucket", recursive=False)
    assert [info.url[12:] for info in listed] == ["a", "b/", "c", "d/", "e"]
