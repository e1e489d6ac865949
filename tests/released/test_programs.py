"""What earlier releases offered, from frozen samples of their names and their pickles."""

import dataclasses
import datetime
import importlib
import inspect
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import safeclient

HERE = Path(__file__).parent
# v1 is the first release, v2 is commit 1a08526 and v3 is a6b57a1. Never edit a sample.
APIS = [json.loads((HERE / f"api-v{version}.json").read_text()) for version in (1, 2, 3)]
# Each of these has its upgrade step in CHANGELOG.md.
NEW_DEFAULTS = {("Cache", "revalidate_after"): "'once'"}


def parameters_of(function):
    def default(value):
        is_plain = isinstance(value, int | float | str | None)
        return None if value is inspect.Parameter.empty else repr(value) if is_plain else "..."

    found = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, default(each.default)] for each in found]


def is_kept(released, now):
    """An argument that had to be given may have gained a default."""
    return now == released or (released[2] is None and now[:2] == released[:2])


def check_names(module_name):
    module = importlib.import_module(module_name)
    for path, released in (each for api in APIS for each in api.get(module_name, {}).items()):
        name, _, member = path.partition(".")
        found = getattr(module, name)
        assert (name in module.__all__, found.__module__) == (True, module_name), path
        if isinstance(released, dict):
            assert set(released["bases"]) <= {base.__name__ for base in found.__mro__}, path
            continue
        found = getattr(found, member) if member else found
        if released is not None:
            now = parameters_of(found)
            released = [
                [*each[:2], NEW_DEFAULTS.get((path, each[0]), each[2])] for each in released
            ]
            positional = [each for each in released if each[1] == "POSITIONAL_OR_KEYWORD"]
            assert all(map(is_kept, positional, now)), path
            assert all(any(is_kept(old, new) for new in now) for old in released), path
            assert all(each[2] or "VAR" in each[1] for each in now if each not in released), path


@pytest.mark.parametrize("module", ["safeclient", "safeclient.probe"])
def test_every_name_and_argument_is_still_there(module):
    check_names(module)


@pytest.mark.parametrize("adapter", ["torch", "streaming", "lightning", "transformers"])
def test_so_are_those_of_the_adapters(adapter):
    pytest.importorskip(adapter)
    check_names(f"safeclient.{adapter}")


def test_so_are_those_of_the_filesystem():
    pytest.importorskip("fsspec")
    check_names("safeclient.fsspec")


@pytest.mark.parametrize("version", [1, 2])
def test_stored_pickles_still_load(version):
    things = pickle.loads((HERE / f"objects-v{version}.pickle").read_bytes())
    assert {type(error).__name__ for error in things["errors"]} >= {"NotFoundError", "ProbeError"}
    assert {str(error) for error in things["errors"]} == {"message"}
    modified = datetime.datetime(2025, 1, 1, tzinfo=datetime.timezone.utc)
    assert things["info"] == safeclient.ObjectInfo("s3://bucket/key", 3, "etag", modified)
    assert (things["info"].content_type, things["info"].metadata) == (None, None)
    assert things["stats"] == safeclient.S3Fetcher().stats()
    public = [safeclient.download_file, safeclient.client, safeclient.get_session]
    assert things["functions"] == public
    assert things["method"].__self__ is things["fetcher"]
    keys = {"aws_access_key_id": "id", "aws_secret_access_key": "dummy-secret"}
    alike = safeclient.S3Fetcher("http://127.0.0.1:9", None, "eu-west-1", False, True, 7, **keys)
    settings = dataclasses.replace(alike._endpoint.settings, direct=False, verify=False)
    assert (things["fetcher"]._endpoint.settings, things["fetcher"]._request_factory.timeout) == (
        settings,
        7,
    )


def test_stored_counts_keep_their_fields():
    stats = pickle.loads((HERE / "fetcher-stats-v2.pickle").read_bytes())
    counts = {"requests": 1, "bytes": 2, "retries": 3, "throttles": 4, "hedges": 5}
    latencies = {"latency_p50": 0.5, "latency_p90": 0.9, "latency_p99": 0.99}
    assert stats == safeclient.FetcherStats(**counts, **latencies)


def test_a_pickle_may_be_what_imports_the_package():
    code = f"import pickle; pickle.load(open({str(HERE / 'objects-v1.pickle')!r}, 'rb'))"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_a_fetchers_pickle_names_no_private_path(tmp_path):
    fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path, "1mb"))
    assert b"safeclient." not in pickle.dumps(fetcher).replace(bytes(tmp_path), b"")
