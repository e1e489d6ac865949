"""Our quick reading of an S3 listing's page, against botocore's reading of the same bytes."""

import botocore.handlers
import botocore.parsers
import botocore.session

from safeclient._backends.s3.listed_objects import objects_in, parse_contents
from soak.fuzz.listings import S3_PAGE

_MODEL = botocore.session.Session().get_service_model("s3").operation_model("ListObjectsV2")
_PARSER = botocore.parsers.create_parser("rest-xml")


def seeds():
    return S3_PAGE, S3_PAGE.replace(b"<EncodingType>url</EncodingType>", b"")


def check(data):
    response, ours = {"status_code": 200, "headers": {}, "body": data}, {}
    parse_contents(response, ours)
    if not ours:
        return False
    try:
        expected, expected_rest = _read(data, {})
    except Exception:
        return False  # there is nothing to compare with
    if expected_rest != _read(data, {})[1]:
        return False  # for a repeated element botocore gives XML nodes, which equal no others
    found, rest = _read(response["body"], ours)
    assert (len(found), rest) == (len(expected), expected_rest), (found, expected)
    for info, known in zip(found, expected, strict=True):
        # We also take an ETag or a time from inside another element, where botocore finds none.
        assert (known.url, known.size) == (info.url, info.size), (info, known)
        assert known.etag in {"", info.etag} and known.modified in {None, info.modified}, info
    return True


def _read(body, ours):
    response = {"status_code": 200, "headers": {}, "body": body}
    page = _PARSER.parse(response, _MODEL.output_shape) | ours
    botocore.handlers.decode_list_object_v2(page, {"encoding_type_auto_set": True})
    rest = {name: value for name, value in page.items() if name not in {"Contents", *ours}}
    return list(objects_in("bucket", page)), rest
