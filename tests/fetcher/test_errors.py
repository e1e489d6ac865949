import errno
import pickle

import pytest

import safeclient
from testbed import faults
from testbed.environment import DEAD_ENDPOINT


def attributes(error):
    copy = pickle.loads(pickle.dumps(error))
    assert vars(copy) == vars(error)
    return type(copy), copy.status, copy.code, copy.errno


@pytest.mark.parametrize(
    ("status", "code", "kind", "number"),
    [
        (404, "NoSuchKey", safeclient.NotFoundError, errno.ENOENT),
        (403, "AccessDenied", safeclient.AccessDeniedError, errno.EACCES),
        (400, "InvalidRequest", safeclient.TransferError, None),
        (503, "SlowDown", safeclient.NoProgressError, errno.ETIMEDOUT),
    ],
)
def test_an_error_says_what_the_server_said(scripted, new_fetcher, status, code, kind, number):
    scripted.always(faults.error(status, code))
    fetcher = new_fetcher(timeout=1 if kind is safeclient.NoProgressError else 60)
    url = "s3://bucket/key"
    for call in fetcher.get, lambda url: fetcher.put(url, b""), lambda url: list(fetcher.list(url)):
        with pytest.raises(safeclient.SafeClientError) as raised:
            call(url)
        assert (raised.value.url, raised.value.errno) == (url, number)
        # The time can run out in the middle of a request, which then has no code.
        if kind is not safeclient.NoProgressError or raised.value.code:
            assert attributes(raised.value) == (kind, status, code, number)


def test_other_errors_have_what_applies(tmp_path):
    with pytest.raises(safeclient.NoProgressError) as raised:
        safeclient.S3Fetcher(DEAD_ENDPOINT, timeout=0.2).get("s3://bucket/key")
    assert attributes(raised.value)[1:] == (None, None, errno.ETIMEDOUT)
    (tmp_path / "file").touch()
    with pytest.raises(safeclient.TransferError) as raised:
        safeclient.download_file(tmp_path / "file/below", tmp_path / "copy")
    assert attributes(raised.value)[1:] == (None, None, errno.ENOTDIR)
    assert attributes(safeclient.InvalidArgumentError("built from a string"))[1:] == (None,) * 3


def test_a_copy_says_what_its_source_lacks(bucket, new_fetcher):
    for source, code in {
        bucket.url("absent"): "NoSuchKey",
        "s3://absent/a": "NoSuchBucket",
    }.items():
        with pytest.raises(safeclient.NotFoundError, match=code) as caught:
            new_fetcher().copy(source, bucket.url("copy"))
        assert (caught.value.url, caught.value.code) == (source, code)
