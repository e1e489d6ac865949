"""Each kind of store behind one face, for the tests that all of them have to pass."""

import functools
import itertools
import os
import urllib.parse
import uuid

import pytest

import safeclient
from testbed.relay import GcsRelay, Relay

WRITABLE = ["s3", "s3 through botocore", "gs", "az", "local"]
READABLE = [*WRITABLE, "http", "hf"]
# Ceph with `tenant:bucket`, SeaweedFS, and a MinIO bucket that keeps versions.
OTHER_S3 = [
    pytest.param(kind, marks=pytest.mark.long) for kind in ("tenant", "seaweedfs", "versioned")
]
_seconds = itertools.count(1_700_000_000)


class Store:
    relay = None

    def __init__(self, kind, root, put=None):
        self.kind, self.root = kind, root
        self.new_fetcher = functools.partial(safeclient.Fetcher, direct="botocore" not in kind)
        self.fetcher = self.new_fetcher()
        self.put = put or self._put

    def _put(self, name, data):
        self.fetcher.put(self.root + name, data)
        return self.root + name


def make_store(request, name, relayed=False):
    """With `relayed`, its `relay` takes faults."""
    kind, fixture = name.split()[0], request.getfixturevalue
    if kind == "hf":
        (hub := fixture("hub")).add("datasets/owner/name", "README.md", b"")
        put = functools.partial(hub.add, "datasets/owner/name")
        store = Store(kind, "hf://datasets/owner/name/", put)
        store.relay = hub.storage
        return store
    root = None if kind == "http" else fixture(f"{kind}_root")
    if kind == "local":
        return Store(kind, root)
    if kind != "http" and not relayed:
        return Store(name, root)
    server = fixture({"s3": "server", "gs": "fake_gcs", "az": "azurite", "http": "nginx"}[kind])
    relay, endpoint = None, server.endpoint
    if relayed:
        relay = (GcsRelay if kind == "gs" else Relay)(endpoint).__enter__()
        request.addfinalizer(relay.__exit__)
        endpoint = relay.endpoint
        fixture("set_variables")(server.settings(endpoint))
    if kind == "http":
        root = f"{endpoint}/{(folder := uuid.uuid4().hex)}/"
        store = Store(kind, root, functools.partial(_serve, server.files / folder, root))
    else:
        store = Store(name, root)
    store.relay = relay
    return store


def _serve(folder, root, name, data):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    (staged := folder / uuid.uuid4().hex).write_bytes(data)
    os.utime(staged, (next(_seconds),) * 2)  # nginx's ETag is the size and the second
    staged.replace(path)
    return root + urllib.parse.quote(name)
