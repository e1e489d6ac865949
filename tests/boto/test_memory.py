"""With the collector off, calls through botocore and failed lookups leave nothing behind."""

import contextlib
import gc
import weakref

import botocore.exceptions
import pytest

import safeclient
from testbed import faults
from tests.processes import in_child

# botocore's token cache and the standard library's parser of config files
IN_CYCLES_OF_THEIR_OWN = {"JSONFileCache", "RawConfigParser", "SectionProxy", "ConverterMapping"}
IN_CYCLES_OF_THEIR_OWN |= {"_CommentSpec", "method", "partial", "dict"}


class Batch:
    """Stands for what the caller's frame holds."""


def garbage_of(work):
    """The types of what only the collector frees, and whether a caller's object is among it."""

    def call():
        batch = Batch()
        with contextlib.suppress(safeclient.SafeClientError, botocore.exceptions.BotoCoreError):
            work()
        return weakref.ref(batch)

    def measure():
        gc.freeze()  # collections need not walk what earlier tests left
        call()
        gc.collect()
        gc.disable()
        is_kept = any(batch() for batch in [call() for _ in range(5)])
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        return {type(each).__name__ for each in gc.garbage}, is_kept

    return in_child(measure)


def test_a_clients_call(scripted):
    scripted.put("key", b"value")

    def work():
        s3 = safeclient.client("s3")
        s3.put_object(Bucket="bucket", Key="other", Body=b"other")
        s3.get_object(Bucket="bucket", Key="key")["Body"].read()

    assert garbage_of(work) == (set(), False)


@pytest.mark.parametrize(
    "fault",
    [None, faults.error(404, "NoSuchKey"), faults.cut(2), faults.silence(), faults.reset()],
    ids=["none", "missing", "cut", "silence", "reset"],
)
def test_a_fetchers_call(scripted, fault):
    url, fetcher = scripted.put("key", b"value"), safeclient.S3Fetcher(direct=False, timeout=0.2)
    scripted.always(*filter(None, [fault]))
    assert garbage_of(lambda: fetcher.get(url)) == (set(), False)


@pytest.mark.parametrize("user", ["client", "fetcher"])
@pytest.mark.parametrize("source", ["none", "container", "process"])
def test_a_failed_lookup(scripted, no_keys, tmp_path, monkeypatch, request, user, source):
    if source == "container":
        monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
        request.getfixturevalue("credential_server").before_reply = lambda: 403
    elif source == "process":
        (tmp_path / "config").write_text("[default]\ncredential_process = sh -c 'exit 77'\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    work = {
        "client": lambda: safeclient.client("s3").list_buckets(),
        "fetcher": lambda: safeclient.S3Fetcher().get("s3://bucket/key"),
    }[user]
    types, is_kept = garbage_of(work)
    assert types <= IN_CYCLES_OF_THEIR_OWN
    assert not is_kept
    assert not scripted.requests
