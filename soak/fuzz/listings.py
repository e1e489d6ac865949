"""Any bytes as the pages of a listing. The first chooses the store."""

import datetime

from soak.fuzz._wire import NEXT, ROOTS, answered, new_fetcher, reply

_fetcher = new_fetcher()
S3_PAGE = (
    b'<?xml version="1.0" encoding="UTF-8"?>\n'
    b'<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/"><Name>bucket</Name>'
    b"<IsTruncated>false</IsTruncated><Contents><Key>a%20b+c</Key>"
    b"<LastModified>2015-10-21T07:28:00.123Z</LastModified><ETag>&quot;1&quot;</ETag>"
    b"<Size>7</Size><Owner><ID>1</ID></Owner></Contents><Contents><Key>d&amp;e</Key>"
    b'<LastModified>2015-10-21T07:28:01.000Z</LastModified><ETag>"2-3"</ETag><Size>0</Size>'
    b"</Contents><CommonPrefixes><Prefix>f/</Prefix></CommonPrefixes>"
    b"<EncodingType>url</EncodingType></ListBucketResult>"
)
_GCS_PAGE = (
    b'{"kind":"storage#objects","nextPageToken":"","prefixes":["f/"],"items":[{"name":"a",'
    b'"size":"7","generation":"1","updated":"2015-10-21T07:28:00.123Z"}]}'
)
_AZURE_PAGE = (
    b'<?xml version="1.0" encoding="utf-8"?><EnumerationResults><Blobs><Blob>'
    b'<Name Encoded="true">a%20b</Name><Properties><Etag>0x1</Etag>'
    b"<Last-Modified>Wed, 21 Oct 2015 07:28:00 GMT</Last-Modified>"
    b"<Content-Length>7</Content-Length></Properties>"
    b"<Metadata><hdi_isfolder>false</hdi_isfolder></Metadata></Blob>"
    b"<BlobPrefix><Name>f/</Name></BlobPrefix></Blobs><NextMarker></NextMarker></EnumerationResults>"
)
_HUB_PAGE = (
    b'[{"type":"directory","path":"f"},{"type":"file","path":"a","size":7,"oid":"1"},'
    b'{"type":"file","path":"b","size":7,"oid":"2","lfs":{"oid":"3"}}]'
)
_TOKEN = b"true</IsTruncated><NextContinuationToken>t</NextContinuationToken>"


def seeds():
    pages = {
        0: [S3_PAGE.replace(b"false</IsTruncated>", _TOKEN), S3_PAGE],
        1: [_GCS_PAGE.replace(b'""', b'"t"'), _GCS_PAGE],
        2: [_AZURE_PAGE.replace(b"<NextMarker>", b"<NextMarker>t"), _AZURE_PAGE],
        4: [_HUB_PAGE, _HUB_PAGE],
    }
    for store, (first, last) in pages.items():
        link = [b'Link: <http://127.0.0.1:1/a?cursor=t>; rel="next"'] if store == 4 else []
        yield bytes([store]) + reply(200, last)
        yield bytes([store]) + reply(200, first, *link) + NEXT + reply(200, last)


def check(data):
    root = ROOTS[sum(data[:1]) % len(ROOTS)]
    found = answered(data[1:].split(NEXT), lambda: list(_fetcher.list(root, recursive=False)))
    for info in found or ():
        assert info.url.startswith(root), info
        assert type(info.size) is int and info.size >= 0, info
        assert isinstance(info.etag, str), info
        assert isinstance(info.modified, datetime.datetime | None), info
    return bool(found)
