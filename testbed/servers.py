"""Real S3 servers on loopback: MinIO, and moto where MinIO cannot be had."""

import os
import shutil
import socket
import subprocess
import sys
import time
import typing
import uuid
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions
import botocore.handlers

from testbed.environment import ACCESS_KEY, SECRET_KEY, reserve_port

KMS_KEY = "test-key"
_INSTALLED_BY_MAKE = Path(__file__).parents[1] / ".tools/minio/bin"


def find_minio():
    return shutil.which("minio") or shutil.which("minio", path=_INSTALLED_BY_MAKE)


class Process:
    """A server process that keeps its data in `folder`."""

    variables: typing.ClassVar = {}

    def __init__(self, folder, certificates=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.certificates = certificates
        self.port = reserve_port()
        self.endpoint = f"{'https' if certificates else 'http'}://127.0.0.1:{self.port}"

    def command(self):
        raise NotImplementedError

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def start(self):
        log, environment = self.folder / "server.log", os.environ | self.variables
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                self.command(), stdout=output, stderr=output, env=environment
            )
        deadline = time.monotonic() + 90
        while self.process.poll() is None and time.monotonic() < deadline:
            if self.is_ready():
                return self
            time.sleep(0.1)
        self.stop()
        raise RuntimeError(f"{type(self).__name__} did not start:\n{log.read_text()[-2000:]}")

    def stop(self):
        self.process.kill()
        self.process.wait(30)

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()


class Server(Process):
    """Of S3. `client` is a plain boto3 client of it."""

    variables: typing.ClassVar = {
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
        "MINIO_SCANNER_SPEED": "slowest",  # it would keep walking the buckets of past tests
        "MINIO_KMS_SECRET_KEY": f"{KMS_KEY}:{'A' * 43}=",
    }

    def __init__(self, folder, certificates=None):
        super().__init__(folder, certificates)
        self.client = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1").client(
            "s3",
            endpoint_url=self.endpoint,
            verify=certificates.ca if certificates else None,
            config=botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}),
        )
        # After an empty PUT with this header, an old botocore waits 30 s for the next reply.
        self.client.meta.events.unregister("before-call.s3", botocore.handlers.add_expect_header)

    def is_ready(self):
        try:
            return bool(self.client.list_buckets())
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return False

    def new_bucket(self, name=None):
        name = name or f"b-{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        return Bucket(self, name)


class Minio(Server):
    def command(self):
        certificates = self.certificates.folder if self.certificates else self.folder / "no-certs"
        address = f"--address=127.0.0.1:{self.port}"
        data = self.folder / "data"
        return [find_minio(), "server", "--quiet", address, f"--certs-dir={certificates}", data]


class Moto(Server):
    def command(self):
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        if self.certificates:
            folder = self.certificates.folder
            command += ["-c", folder / "public.crt", "-k", folder / "private.key"]
        return command


class Bucket:
    def __init__(self, server, name):
        self.server, self.name = server, name
        self.endpoint = server.endpoint

    def url(self, key=""):
        return f"s3://{self.name}/{key}"

    def put(self, key, data, **arguments):
        self.server.client.put_object(Bucket=self.name, Key=key, Body=data, **arguments)
        return self.url(key)

    def put_folder(self, folder, prefix):
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return self.url(prefix)
