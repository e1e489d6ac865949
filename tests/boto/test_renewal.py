"""A client whose credentials file is renewed under it."""

import io

import botocore.config
import botocore.exceptions
import pytest

import safeclient
from testbed import faults
from tests.boto.test_credentials import key_of, patient_lookups, refuse  # noqa: F401
from tests.processes import in_child, in_threads

OBJECT = {"Bucket": "bucket", "Key": "key"}


@pytest.fixture
def write_keys(no_keys, tmp_path):
    return lambda key: (tmp_path / "credentials").write_text(
        f"[default]\naws_access_key_id = {key}\naws_secret_access_key = secret\n"
    )


@pytest.fixture
def s3(scripted, write_keys):
    """It has used the key "old"."""
    scripted.put("key", b"value")
    write_keys("old")
    # The newest botocores try an expired token again themselves.
    s3 = safeclient.client("s3", config=botocore.config.Config(retries={"total_max_attempts": 1}))
    s3.head_object(**OBJECT)
    scripted.forget()
    return s3


@pytest.fixture(params=[(400, "ExpiredToken"), (403, "InvalidAccessKeyId")], ids=lambda p: p[1])
def renewed(s3, scripted, write_keys, request):
    write_keys("new")
    scripted.always(refuse(lambda key: key == "old", *request.param))


def test_calls_of_many_threads_are_repeated(s3, renewed):
    assert in_threads(4, lambda: s3.get_object(**OBJECT)["Body"].read()) == [b"value"] * 4


def test_a_page_is_repeated(s3, renewed):
    (page,) = s3.get_paginator("list_objects_v2").paginate(Bucket="bucket")
    assert page["KeyCount"] == 1


def test_a_download_is_repeated_though_its_head_gives_no_code(s3, renewed, tmp_path):
    s3.download_file("bucket", "key", str(tmp_path / "file"))
    assert (tmp_path / "file").read_bytes() == b"value"


@pytest.mark.parametrize("kind", ["bytes", "file", "rest of a file", "transfer"])
def test_a_body_is_sent_again_whole(s3, renewed, scripted, kind):
    rest = io.BytesIO(b"skipped body")
    rest.seek(8)
    if kind == "transfer":
        s3.upload_fileobj(rest, "bucket", "key")
    else:
        body = {"bytes": b"body", "file": io.BytesIO(b"body"), "rest of a file": rest}[kind]
        s3.put_object(**OBJECT, Body=body)
    sent = [(key_of(request), request.body) for request in scripted.requests]
    assert sent == [("old", b"body"), ("new", b"body")]


def test_a_body_that_cannot_be_rewound_is_not_sent_again(s3, renewed, scripted):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    with pytest.raises(botocore.exceptions.ClientError):
        s3.put_object(**OBJECT, Body=Pipe(b"body"))
    s3.put_object(**OBJECT, Body=b"body")
    assert [key_of(request) for request in scripted.requests] == ["old", "new"]


def test_a_call_is_repeated_once_and_only_with_other_keys(s3, scripted, write_keys):
    def renew_again(request, reply):
        write_keys(f"{key_of(request)}+")

    for extra, signers in [((), ["old"]), ((renew_again,), ["old", "old+"])]:
        scripted.forget()
        scripted.always(faults.error(400, "ExpiredToken"), *extra)
        with pytest.raises(botocore.exceptions.ClientError, match="ExpiredToken"):
            s3.get_object(**OBJECT)
        assert [key_of(request) for request in scripted.requests] == signers


def test_another_workers_earlier_look_at_the_file_hides_no_renewal(s3, scripted, write_keys):
    def be_refused():
        with pytest.raises(botocore.exceptions.ClientError):
            s3.head_object(**OBJECT)

    scripted.always(refuse(lambda key: key == "old", 400, "ExpiredToken"))
    in_child(be_refused)
    write_keys("new")
    assert s3.head_object(**OBJECT)["ContentLength"] == 5


def test_a_denied_head_does_not_ask_a_remote_source_again(scripted, credential_server):
    scripted.always(faults.error(403, "AccessDenied"))
    with pytest.raises(botocore.exceptions.ClientError):
        safeclient.client("s3").head_object(**OBJECT)
    assert credential_server.lookups == 1
