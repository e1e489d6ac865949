"""Our reading of a listing's page gives what botocore's gives."""

import pytest

import safeclient
from safeclient._backends.s3 import endpoint
from testbed.scripted import Reply

TIME = "<LastModified>2025-01-02T03:04:05.678Z</LastModified>"


def entry(key, etag="&quot;e&quot;", more=TIME):
    return f"<Contents><Key>{key}</Key><ETag>{etag}</ETag><Size>7</Size>{more}</Contents>"


@pytest.mark.parametrize(
    "page",
    [
        entry("a") + entry("b", "&#34;e-2&#34;") + entry("c", '"e"') + entry("d", "e"),
        entry("a&amp;lt;b&#x85;&#13;") + entry(" é "),
        entry("a+b%2B%C3%A9") + "<EncodingType>url</EncodingType>",
        entry("a+b%2B"),
        entry("a\r\nb"),
        entry("<![CDATA[<Key>a</Key>]]>"),
        entry("a") + "<CommonPrefixes><Prefix>b/</Prefix></CommonPrefixes>" + entry("c"),
        entry("a", more="") + "\n" + entry("b"),
        entry("a", more="<LastModified>2025-01-02T03:04:05+02:00</LastModified>"),
        entry("a", more="<LastModified>2025-01-02T03:04:05.123456789Z</LastModified>"),
    ],
)
def test_a_page_reads_as_it_does_in_botocore(scripted, monkeypatch, page):
    body = Reply.xml("ListBucketResult", page + "<IsTruncated>false</IsTruncated>")
    monkeypatch.setattr(scripted, "_list", lambda request: body)
    ours = list(safeclient.S3Fetcher().list("s3://bucket/"))
    monkeypatch.setattr(endpoint, "parse_contents", lambda **arguments: None)
    assert ours == list(safeclient.S3Fetcher(timeout=59).list("s3://bucket/")) != []
