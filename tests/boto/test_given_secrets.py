"""Secrets that were passed as arguments reach the job's workers, and other pickles on request."""

import concurrent.futures
import copy
import io
import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import uuid
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import botocore.config
import pytest

import safeclient
from safeclient._boto import given_secrets
from tests.boto.test_credentials import key_of
from tests.processes import DEADLINE, START_METHODS, in_child

URL = "s3://bucket/key"
SECRET = "very-secret"


@pytest.fixture
def keys(scripted):
    """With an ID that no other test, and no forkserver, has seen."""
    scripted.put("key", b"value")
    return {
        "aws_access_key_id": uuid.uuid4().hex,
        "aws_secret_access_key": SECRET,
        "aws_session_token": f"{SECRET}-token",
    }


def make_readers(keys, **more):
    s3 = safeclient.client("s3", **keys, **more)
    return [
        safeclient.S3Fetcher(**keys, **more).get,
        safeclient.Fetcher(direct=False, **keys, **more).get,
        safeclient.client("s3", None, None, True, None, None, *keys.values(), **more).head_object,
        s3.head_object,
    ]


def read(readers):
    for reader in readers:
        reader(URL) if reader.__name__ == "get" else reader(Bucket="bucket", Key="key")


def signers(scripted):
    return [key_of(request) for request in scripted.requests]


def on_another_machine(data):
    given_secrets._remembered.clear()
    return pickle.loads(data)


def saved_by_torch(value):
    pytest.importorskip("torch").save(value, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("library", ["pickle", "cloudpickle", "dill", "torch", "yaml"])
def test_no_stored_pickle_holds_a_secret(keys, library):
    if library == "torch":
        stored = saved_by_torch(make_readers(keys))
    elif library == "yaml":  # as Lightning writes hparams.yaml
        stored = pytest.importorskip("yaml").dump(safeclient.Fetcher(**keys)).encode()
    else:
        stored = pytest.importorskip(library).dumps(make_readers(keys))
    assert SECRET.encode() not in stored
    assert keys["aws_access_key_id"].encode() not in stored


def test_what_holds_a_fetcher_holds_no_secret_and_loads_without_it(keys, scripted):
    pytest.importorskip("torch")
    from safeclient.fsspec import FileSystem
    from safeclient.torch import CheckpointReader, CheckpointWriter, S3Dataset

    fetcher = safeclient.Fetcher(**keys)
    holders = [
        S3Dataset([URL], fetcher=fetcher),
        FileSystem(key=keys["aws_access_key_id"], secret=SECRET),
        CheckpointWriter("s3://bucket/run", fetcher=fetcher),
        CheckpointReader("s3://bucket/run", fetcher=fetcher),
    ]
    assert SECRET.encode() not in saved_by_torch(holders) + repr(holders).encode()
    dataset, filesystem, _, reader = on_another_machine(pickle.dumps(holders))
    for use in lambda: dataset[0], lambda: filesystem.cat_file(URL), reader.read_metadata:
        with pytest.raises(safeclient.CredentialsError, match="pickle_keys=True"):
            use()
    assert not scripted.requests


@pytest.mark.parametrize("method", START_METHODS)
def test_keys_reach_a_new_process_and_the_tasks_of_an_older_pool(keys, scripted, method):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        pool.submit(int).result(DEADLINE)
        readers = make_readers(keys)
        pool.submit(read, readers).result(DEADLINE)
        assert SECRET.encode() not in pool.submit(pickle.dumps, readers).result(DEADLINE)
    in_child(read, readers, method=method)
    assert signers(scripted) == [keys["aws_access_key_id"]] * 8


OTHER_POOLS = """
import sys, safeclient
fetcher = safeclient.S3Fetcher(aws_access_key_id="mine", aws_secret_access_key="secret")
import joblib, multiprocess
if __name__ == "__main__":
    with multiprocess.get_context("spawn").Pool(1) as pool:
        print(pool.apply(fetcher.get, sys.argv[1:]))
    print(*joblib.Parallel(2)([joblib.delayed(fetcher.get)(sys.argv[1])]))
"""


def test_keys_reach_the_pools_of_multiprocess_and_joblib(keys, scripted):
    pytest.importorskip("multiprocess"), pytest.importorskip("joblib")
    command = [sys.executable, "-c", OTHER_POOLS, URL]
    assert subprocess.check_output(command, timeout=DEADLINE).split() == [b"b'value'"] * 2
    assert signers(scripted) == ["mine"] * 2


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_keeps_its_keys(keys, scripted, duplicate):
    originals = safeclient.Fetcher(**keys), safeclient.client("s3", **keys)
    given_secrets._remembered.clear()
    fetcher, s3 = map(duplicate, originals)
    read([fetcher.get, s3.head_object])
    assert signers(scripted) == [keys["aws_access_key_id"]] * 2


def test_without_its_keys_it_raises_at_first_use_until_they_are_at_hand(
    keys, scripted, monkeypatch
):
    stored = pickle.dumps(make_readers(keys))
    in_child(lambda: read(pickle.loads(stored)))  # a fork has them
    readers = on_another_machine(stored)
    readers += pickle.loads(ForkingPickler.dumps(readers))
    for reader in readers:
        with pytest.raises(safeclient.CredentialsError, match="pickle_keys=True"):
            read([reader])
    assert len(scripted.requests) == 4
    assert readers[1](__file__) == Path(__file__).read_bytes()  # other stores need no keys
    for name, value in keys.items():
        monkeypatch.setenv(name.upper(), value)
    read(readers)
    assert signers(scripted) == [keys["aws_access_key_id"]] * 12


def test_without_its_keys_it_gets_nothing_that_other_keys_have_cached(keys, tmp_path):
    cache = safeclient.Cache(tmp_path, "1mb")
    stored = pickle.dumps(safeclient.S3Fetcher(cache=cache, **keys))
    safeclient.S3Fetcher(cache=cache).get(URL)
    with pytest.raises(safeclient.CredentialsError):
        on_another_machine(stored).get(URL)


def test_two_servers_may_know_one_id_by_different_secrets():
    def make(port):
        endpoint = f"http://127.0.0.1:{port}"
        return safeclient.S3Fetcher(endpoint, aws_access_key_id="id", aws_secret_access_key=port)

    loaded = pickle.loads(pickle.dumps([make("7"), make("9")]))
    assert [each._endpoint.settings.keys.secret_key for each in loaded] == ["7", "9"]


def test_ranks_can_tell_accounts_apart_by_a_repr_that_shows_no_key(keys):
    for kind in safeclient.S3Fetcher, safeclient.Fetcher:
        accounts = {}, keys, keys | {"aws_access_key_id": "other"}, {"anonymous": True}
        shown = {repr(kind(**each)) for each in accounts}
        assert len(shown) == len(accounts)
        assert not any(value in str(shown) for value in keys.values())


def test_on_request_a_pickle_holds_the_keys(keys, scripted):
    readers = on_another_machine(pickle.dumps(make_readers(keys, pickle_keys=True)))
    read(on_another_machine(pickle.dumps(readers)))
    assert signers(scripted) == [keys["aws_access_key_id"]] * 4


def test_the_stored_form_is_the_same_in_every_run_and_differs_by_key(keys):
    """`datasets` takes it as the fingerprint of a function that holds a fetcher."""
    stored = pickle.dumps(safeclient.S3Fetcher(**keys))
    assert pickle.dumps(on_another_machine(stored)) == stored
    assert pickle.dumps(safeclient.S3Fetcher(**keys | {"aws_access_key_id": "other"})) != stored


@pytest.mark.parametrize("way", ["endpoint", "variable", "proxy", "proxy without a scheme"])
def test_a_password_in_a_clients_url_is_withheld_too(monkeypatch, way):
    url = f"http://{uuid.uuid4().hex}:{SECRET}@127.0.0.1:9"
    arguments = {"endpoint_url": url} if way == "endpoint" else {}
    if way.startswith("proxy"):
        proxy = url if way == "proxy" else url.removeprefix("http://")
        arguments["config"] = botocore.config.Config(proxies={"http": proxy})
    with monkeypatch.context() as patch:
        if way == "variable":
            patch.setenv("AWS_ENDPOINT_URL_S3", url)
        s3 = safeclient.client("s3", **arguments)
    stored = pickle.dumps(s3)
    assert SECRET.encode() not in stored + repr(s3).encode()
    with pytest.raises(safeclient.CredentialsError, match="pickle_keys=True"):
        _ = on_another_machine(stored).meta
    meta = on_another_machine(ForkingPickler.dumps(s3)).meta
    assert SECRET in f"{meta.endpoint_url} {meta.config.proxies}"


def test_no_variable_for_children_holds_a_secret(keys):
    pytest.importorskip("fsspec")
    import safeclient.fsspec

    def variable():
        safeclient.fsspec.install(safeclient.Fetcher(**keys, pickle_keys=True))
        return os.environ["SAFECLIENT_FSSPEC"]

    assert json.loads(in_child(variable)) == {"schemes": ["s3", "s3a"], "fetcher": "withheld"}


def test_old_pickles_keep_their_keys_and_do_not_pass_them_on():
    old = pickle.loads(Path(__file__).with_name("with-keys-v4.pickle").read_bytes())
    assert b"dummy-secret" not in pickle.dumps(old)
    assert_signs_with_the_frozen_keys(*old)


def test_the_frozen_form_without_keys_finds_them(monkeypatch):
    frozen = Path(__file__).with_name("withheld-keys-v5.pickle").read_bytes()
    loaded = on_another_machine(frozen)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "frozen-id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
    assert_signs_with_the_frozen_keys(*loaded)


def assert_signs_with_the_frozen_keys(fetcher, s3):
    for client in fetcher._endpoint.client("bucket"), s3:
        signed = client.generate_presigned_url("get_object", {"Bucket": "bucket", "Key": "key"})
        assert signed.startswith("http://127.0.0.1:9/") and "frozen-id" in signed
