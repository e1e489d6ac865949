"""A store behind a proxy that spoils 2% of requests. MinIO also has TLS and keys that expire."""

import collections
import contextlib
import http.client
import os
import random
import re
import ssl
import sys
import threading
import time

import boto3

from testbed import faults
from testbed.credential_sources import CredentialServer, in_iso
from testbed.emulators import Azurite, FakeGcs
from testbed.environment import ACCESS_KEY, SECRET_KEY, isolate
from testbed.messages import Reply
from testbed.relay import GcsRelay, Relay
from testbed.scripted import ScriptedS3
from testbed.servers import Minio
from testbed.tls import Certificates

FAULT_SHARE = 0.02
KEY_LIFETIME = 180
_BROKEN = OSError, http.client.HTTPException


class _TemporaryKeys(CredentialServer):
    """Real keys from MinIO. Its shortest lifetime is 15 minutes, so the proxy ends them sooner."""

    def __init__(self, minio):
        super().__init__(KEY_LIFETIME)
        session = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1")
        self._sts = session.client("sts", endpoint_url=minio.endpoint, verify=minio.certificates.ca)

    def handle_error(self, request, client_address):
        pass  # MinIO is restarting

    def issue(self):
        role = {"RoleArn": "arn:aws:iam::000000000000:role/soak", "RoleSessionName": "soak"}
        keys = self._sts.assume_role(**role)["Credentials"]
        self.expiries[keys["AccessKeyId"]] = time.time() + self.lifetime
        return keys | {"Token": keys["SessionToken"], "Expiration": in_iso(self.lifetime)}


class Spoiler:
    """Spoils a share of the replies that it is given, and counts what became of them."""

    def __init__(self):
        self.counts = collections.Counter()
        self.on_served = lambda request: None
        self._lock, self._chance = threading.Lock(), random.Random(0)

    def __call__(self, request, reply):
        outcome = "served" if reply.status < 300 else f"HTTP {reply.status}"
        if outcome == "served" and self._chance.random() < FAULT_SHARE:
            outcome, fault = self._chance.choice(
                [
                    ("cut", faults.cut(self._chance.randrange(len(reply.body) + 1))),
                    ("delayed", faults.delay(self._chance.uniform(0.5, 3))),
                    ("throttled", faults.error(503, "SlowDown")),
                ]
            )
            fault(request, reply)
        self.count(outcome)
        if outcome == "served":
            self.on_served(request)

    def count(self, outcome):
        with self._lock:
            self.counts[outcome] += 1


class _Proxy(ScriptedS3):
    def __init__(self, minio, keys):
        super().__init__(minio.certificates)
        self.spoiler = Spoiler()
        self.counts = self.spoiler.counts
        self._minio, self._keys, self._idle = minio, keys, []
        self._trust = ssl.create_default_context(cafile=minio.certificates.ca)

    def answer(self, request):
        reply, failure = self._forward(request)
        if failure:
            self.spoiler.count(failure)
        else:
            self.spoiler(request, reply)
        return reply

    def _forward(self, request):
        key = re.search("Credential=([^/]+)", request.headers.get("Authorization", ""))
        if key and self._keys.expiries.get(key[1], 0) < time.time():
            return Reply(0, {}).become_error(400, "ExpiredToken"), "expired"
        # A kept connection may have been closed by MinIO, which is no fault of the client's.
        with contextlib.suppress(IndexError, *_BROKEN):
            return self._exchange(self._idle.pop(), request)
        with contextlib.suppress(*_BROKEN):
            address = "127.0.0.1", self._minio.port
            fresh = http.client.HTTPSConnection(*address, timeout=30, context=self._trust)
            return self._exchange(fresh, request)
        return Reply(0, {}, raw=b"", ending="reset"), "server down"

    def _exchange(self, upstream, request):
        upstream.request(
            request.method, request.target, request.body or None, dict(request.headers)
        )
        response = upstream.getresponse()
        reply = Reply(response.status, dict(response.getheaders()), response.read())
        if reply.headers.pop("Transfer-Encoding", None):
            reply.headers["Content-Length"] = len(reply.body)
        self._idle.append(upstream)
        return reply, None


@contextlib.contextmanager
def bad_network(folder):
    """Points this process's environment at the proxy, and yields MinIO, the proxy and the keys."""
    isolate()
    certificates = Certificates(folder / "tls")
    with (
        Minio(folder / "minio", certificates) as minio,
        _TemporaryKeys(minio) as keys,
        _Proxy(minio, keys) as proxy,
    ):
        isolate(proxy.endpoint, certificates)
        del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
        os.environ.update(AWS_CONTAINER_CREDENTIALS_FULL_URI=keys.url, OMP_NUM_THREADS="1")
        yield minio, proxy, keys


@contextlib.contextmanager
def bad_store(store, folder):
    """Points this process's environment at "s3", "gcs" or "azure". Yields a root and a spoiler."""
    if store == "s3":
        with bad_network(folder) as (minio, proxy, _):
            yield minio.new_bucket().url(), proxy.spoiler
        return
    isolate()
    emulator_class, relay_class = {"gcs": (FakeGcs, GcsRelay), "azure": (Azurite, Relay)}[store]
    if not emulator_class.program():
        sys.exit(f"{emulator_class.__name__} is not installed: run `make emulators`.")
    with emulator_class(folder / store) as emulator, relay_class(emulator.endpoint) as relay:
        relay.requests = collections.deque(maxlen=0)  # too many to keep
        relay.always(spoiler := Spoiler())
        os.environ.update(emulator.settings(relay.endpoint), OMP_NUM_THREADS="1")
        yield emulator.new_root(), spoiler
