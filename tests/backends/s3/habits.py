"""The scripted S3 with the habits of other servers, at an address that no provider's row names."""

import functools

from safeclient._backends.s3 import providers
from safeclient._fetcher.s3 import endpoint_of
from testbed.messages import Reply


def receiving(server, change):
    """`change` meets each request, probes too, before the server does. It may give the reply."""

    def reply_to(request):
        return change(request) or inner(request)

    inner, server.reply_to = server.reply_to, reply_to


def ignore(server, *names, on=()):
    """Headers or query parameters, in every operation or those in `on`."""

    def drop(request):
        for name in names if not on or request.operation in on else ():
            del request.headers[name]
            request.query.pop(name, None)

    receiving(server, drop)


def refuse(server, is_refused, status=501, code="NotImplemented"):
    receiving(server, lambda request: is_refused(request) and Reply.error(status, code))


def mark(server, headers):
    def reply_to(request):
        reply = inner(request)
        reply.headers |= headers
        return reply

    inner, server.reply_to = server.reply_to, reply_to


def damage(server, times=1):
    """Flips a bit in the first uploads of each object and part."""
    seen = []

    def flip(request):
        place = request.key, request.query.get("partNumber")
        if request.operation in {"put", "part"} and request.body and seen.count(place) < times:
            seen.append(place)
            request.body = bytes([request.body[0] ^ 1]) + request.body[1:]

    receiving(server, flip)


def ignore_crcs(server):
    ignore(server, "x-amz-checksum-crc32", "x-amz-checksum-algorithm", "x-amz-checksum-type")


def want_equal_parts(server):
    def has_unequal_parts(request):
        if request.operation != "complete":
            return False
        parts = server.writes.unfinished[request.query["uploadId"]].parts
        *first, last = (len(parts[number][0]) for number in sorted(parts))
        return len(set(first)) > 1 or any(last > size for size in first)

    refuse(server, has_unequal_parts, 400, "InvalidPart")


def be_gcs(server):
    """It heeds only its own condition, on a PUT, in a request with no x-amz- header."""

    def translate(request):
        headers = request.headers
        names = [name.lower() for name in headers]
        del headers["If-None-Match"]
        if not any(name.startswith("x-goog-") for name in names):
            return None
        if any(name.startswith("x-amz-") for name in names):
            return Reply.error(400, "ExcessHeaderValues")
        if not headers["Authorization"].startswith("GOOG4-HMAC-SHA256 "):
            return Reply.error(403, "SignatureDoesNotMatch")
        for name in names:
            headers[name.replace("x-goog-", "x-amz-")] = headers[name]
        if request.operation == "put" and headers["x-goog-if-generation-match"] == "0":
            headers["If-None-Match"] = "*"
        return None

    server.writes.has_md5_etags = True
    ignore_crcs(server)
    ignore(server, "x-amz-server-side-encryption", "x-amz-server-side-encryption-aws-kms-key-id")
    refuse(server, is_part_copy, 400)
    receiving(server, translate)
    mark(server, {"x-guploader-uploadid": "1"})


def be_r2(server):
    def has_two_checksums(request):
        return "Content-MD5" in request.headers and "x-amz-checksum-crc32" in request.headers

    def has_unknown_header(request):
        if is_part_copy(request):
            return "x-amz-copy-source-if-match" in request.headers
        return request.operation == "copy" and "x-amz-checksum-algorithm" in request.headers

    want_equal_parts(server)
    refuse(
        server, lambda r: r.operation != "delete" and has_two_checksums(r), 400, "InvalidRequest"
    )
    refuse(server, has_unknown_header)


def is_part_copy(request):
    return request.operation == "part" and "x-amz-copy-source" in request.headers


def take_for(monkeypatch, host):
    """Gives every endpoint the row of that host, which is never connected to."""
    row_of = functools.partial(providers.by_address, f"https://{host}")
    monkeypatch.setattr(providers, "by_address", lambda _, bucket: row_of(bucket))


def support_of(fetcher, bucket="bucket"):
    return endpoint_of(fetcher).support(bucket)
