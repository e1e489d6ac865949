import gc
import os
import pickle
import subprocess
import sys
import threading
import tracemalloc

import boto3
import botocore
import botocore.config
import botocore.exceptions
import pytest
import s3transfer.manager

import safeclient
from testbed.environment import DEAD_ENDPOINT
from tests.processes import (
    START_METHODS,
    in_background,
    in_child,
    in_child_forked_from_c,
    in_threads,
    open_descriptors,
)


def read(s3, bucket, key="key"):
    return s3.get_object(Bucket=bucket, Key=key)["Body"].read()


def test_importing_safeclient_imports_nothing_heavy():
    heavy = {"torch", "streaming", "numpy", "scipy", "matplotlib", "rich"}
    code = f"import safeclient, sys; print({heavy!r} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_each_thread_has_one_session_of_its_own():
    mine = safeclient.get_session()
    assert isinstance(mine, boto3.Session)
    assert safeclient.get_session() is mine
    assert safeclient.get_session(region="eu-west-1").region_name == "eu-west-1"
    assert len({id(each) for each in [mine, *in_threads(8, safeclient.get_session)]}) == 9


@pytest.mark.parametrize("fork", [in_child, in_child_forked_from_c])
def test_a_forked_child_gets_a_new_session(fork):
    def around_a_fork():
        parents = safeclient.get_session()
        assert fork(lambda: parents is not safeclient.get_session() is safeclient.get_session())
        assert safeclient.get_session() is parents

    in_child(around_a_fork)


def test_sessions_share_models_without_lengthening_the_search_path():
    def loader():
        return safeclient.get_session()._session.get_component("data_loader")

    paths = list(loader().search_paths)
    assert set(in_threads(8, loader)) == {loader()}
    assert loader().search_paths == paths


def test_a_session_without_credentials_says_so_as_boto3_does(no_keys, scripted):
    assert safeclient.get_session().get_credentials() is None
    with pytest.raises(botocore.exceptions.NoCredentialsError):
        read(safeclient.client("s3"), "bucket")
    assert not scripted.requests


def test_fifty_threads_can_make_their_first_call_at_once(bucket):
    bucket.put("key", b"value")
    s3 = safeclient.client("s3")
    assert in_threads(50, lambda: read(s3, bucket.name)) == [b"value"] * 50


def test_short_lived_threads_leave_nothing_behind(scripted, monkeypatch):
    monkeypatch.setattr(threading, "_trace_hook", None)  # coverage keeps a tracer for each thread
    scripted.put("key", b"value")

    def run_threads(count):
        for _ in range(count):
            thread = threading.Thread(target=lambda: read(safeclient.client("s3"), "bucket"))
            thread.start()
            thread.join()

    def growth():
        """In a child, where neither the server's threads nor those of earlier tests run."""
        gc.freeze()
        run_threads(10)
        gc.collect()
        descriptors, objects = open_descriptors(), len(gc.get_objects())
        run_threads(300)
        gc.collect()
        return open_descriptors() - descriptors, len(gc.get_objects()) - objects

    descriptors, objects = in_child(growth)
    assert len(scripted.requests) == 310
    assert descriptors <= 0
    assert objects < 300


def test_a_further_threads_session_and_client_take_under_a_mebibyte():
    def build():
        return safeclient.get_session(), safeclient.get_session().client("s3")

    build()
    tracemalloc.start()
    try:
        kept = in_threads(4, build)
        assert tracemalloc.get_traced_memory()[0] / len(kept) < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("method", START_METHODS)
def test_a_used_client_works_in_a_worker(bucket, method):
    bucket.put("key", b"value")
    s3 = safeclient.client("s3", endpoint_url=bucket.endpoint)
    assert read(s3, bucket.name) == in_child(read, s3, bucket.name, method=method) == b"value"


def test_paginators_waiters_methods_and_exceptions_work_anywhere(bucket):
    for number in range(3):
        bucket.put(f"key{number}", b"")
    s3 = safeclient.client("s3")
    kept = s3.get_paginator("list_objects_v2"), s3.get_waiter("object_exists"), s3.head_object
    paginator, waiter, head = pickle.loads(pickle.dumps(kept))

    def use():
        waiter.wait(Bucket=bucket.name, Key="key0")
        pages = paginator.paginate(Bucket=bucket.name, PaginationConfig={"PageSize": 2})
        return len(list(pages)), head(Bucket=bucket.name, Key="key0")["ContentLength"]

    assert use() == in_child(use) == (2, 0)
    with pytest.raises(s3.exceptions.NoSuchKey):
        in_background(read, s3, bucket.name, "absent").result()


def test_the_client_takes_boto3s_arguments(scripted):
    scripted.put("key", b"value")
    config = botocore.config.Config(signature_version=botocore.UNSIGNED, read_timeout=7)
    s3 = pickle.loads(pickle.dumps(safeclient.client("s3", "eu-west-2", config=config)))
    assert (s3.meta.region_name, s3.meta.config.read_timeout) == ("eu-west-2", 7)
    assert read(s3, "bucket") == b"value"
    assert "Authorization" not in scripted.requests[0].headers
    assert safeclient.client(service_name="sts").meta.service_model.service_name == "sts"
    with pytest.raises(TypeError, match="no_such_keyword"):
        safeclient.client("s3", no_such_keyword=1)
    with pytest.raises(botocore.exceptions.ProfileNotFound):
        safeclient.client("s3", profile="absent")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: safeclient.client(None), "service_name must be a name"),
        (lambda: safeclient.client("s3", 5), "region_name must be a str, not int"),
        (lambda: safeclient.client("s3", endpoint_url=9000), "endpoint_url must be"),
        (lambda: safeclient.client("s3", profile=["a"]), "profile must be"),
        (lambda: safeclient.client("s3", aws_secret_access_key=b"s"), "aws_secret_access_key"),
        (lambda: safeclient.client("s3", config={}), "config must be a botocore Config"),
        (lambda: safeclient.client("s3", verify=lambda: 1), "must be picklable"),
        (lambda: safeclient.get_session(5), "profile must be"),
        (lambda: safeclient.get_session(region=["a"]), "region must be"),
    ],
)
def test_a_wrong_type_is_named(call, words):
    with pytest.raises(safeclient.InvalidArgumentError, match=words):
        call()


def test_managed_transfers_never_pick_the_crt_client(bucket, tmp_path, monkeypatch):
    chosen, create = [], boto3.s3.transfer.create_transfer_manager

    def note(client, config, *arguments):
        chosen.append(config.preferred_transfer_client)
        manager = create(client, config, *arguments)
        assert isinstance(manager, s3transfer.manager.TransferManager)
        return manager

    monkeypatch.setattr(boto3.s3.transfer, "create_transfer_manager", note)
    bucket.put("key", b"value")
    s3, threads = safeclient.client("s3"), boto3.s3.transfer.TransferConfig(max_concurrency=2)
    s3.download_file(bucket.name, "key", str(tmp_path / "a"))
    s3.download_file(bucket.name, "key", str(tmp_path / "b"), Config=threads)
    assert chosen == ["classic", "classic"]
    assert (tmp_path / "b").read_bytes() == b"value"


def test_a_client_that_ignores_s3_endpoint_url_says_so_once(monkeypatch, caplog):
    monkeypatch.setenv("S3_ENDPOINT_URL", DEAD_ENDPOINT)

    def make_clients():  # none of which makes a request
        safeclient.client("s3")
        del os.environ["AWS_ENDPOINT_URL"]
        safeclient.client("sts")
        safeclient.client("s3", endpoint_url=DEAD_ENDPOINT)
        safeclient.client("s3", None, None, True, None, DEAD_ENDPOINT)
        assert not caplog.records
        for region in ["eu-west-1", "eu-west-2"]:
            ours, theirs = safeclient.client("s3", region), boto3.Session().client("s3", region)
            assert ours.meta.endpoint_url == theirs.meta.endpoint_url
        return caplog.messages

    (message,) = in_child(make_clients)
    assert "AWS_ENDPOINT_URL_S3" in message


def test_a_client_keeps_the_endpoint_and_region_it_was_made_with(scripted, monkeypatch):
    first = safeclient.client("s3")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    on_aws = safeclient.client("s3")  # makes no request
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")

    def places():
        clients = first, pickle.loads(pickle.dumps(first)), on_aws, safeclient.client("s3")
        return [(each.meta.endpoint_url, each.meta.region_name) for each in clients]

    assert in_child(places) == [
        (scripted.endpoint, "us-east-1"),
        (scripted.endpoint, "us-east-1"),
        (on_aws.meta.endpoint_url, "us-east-1"),
        ("http://127.0.0.1:9", "eu-west-1"),
    ]
