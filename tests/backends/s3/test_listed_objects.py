"""Our reading of a listing's page gives what botocore's gives."""

import pytest

import safeclient
from safeclient._backends.s3 import listed_objects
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
        entry("a") + entry("b").replace("</Contents>", "</Contents >"),
        entry("a", more="") + "\n" + entry("b"),
        entry("a", more="<LastModified>2025-01-02T03:04:05+02:00</LastModified>"),
        entry("a", more="<LastModified>2025-01-02T03:04:05.123456789Z</LastModified>"),
        entry("a", more="<LastModified>2025-01-02T03:04.5Z</LastModified>"),
    ],
)
def test_a_page_reads_as_it_does_in_botocore(scripted, monkeypatch, page):
    body = Reply.xml("ListBucketResult", page + "<IsTruncated>false</IsTruncated>")
    monkeypatch.setattr(scripted, "_list", lambda request: body)
    ours = list(safeclient.S3Fetcher().list("s3://bucket/"))
    monkeypatch.setattr(listed_objects, "_OPEN", "<Absent>")  # which leaves every page to botocore
    assert ours == list(safeclient.S3Fetcher().list("s3://bucket/")) != []


@pytest.mark.parametrize(
    "page",
    [
        "<Contents></Contents>",
        "<Contents><Size>7</Size></Contents><EncodingType>url</EncodingType>",
        "<CommonPrefixes><Size>0</Size></CommonPrefixes>",
        entry("a", more="<Key>b</Key>"),
        entry("a", more="<Key>b</Key>") + "<EncodingType>url</EncodingType>",
        entry("a", more="<ETag>f</ETag>"),
        entry("a", more="<Size>8</Size>"),
        entry("a", more="<LastModified>2015-10-1-1:4294967296:0</LastModified>"),
        entry("a", more=f"<LastModified>2015-10-21T07:{'9' * 30}</LastModified>"),
    ],
)
def test_a_malformed_page_is_an_error_of_ours(scripted, monkeypatch, page):
    body = Reply.xml("ListBucketResult", page + "<IsTruncated>false</IsTruncated>")
    monkeypatch.setattr(scripted, "_list", lambda request: body)
    with pytest.raises(safeclient.TransferError, match="not one that S3 would give"):
        list(safeclient.S3Fetcher().list("s3://bucket/"))
