"""Real S3 servers on loopback: MinIO, SeaweedFS, and moto. Ceph has a module of its own."""

import importlib.metadata
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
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
TOOLS = Path(__file__).parents[1] / ".tools"


def find_minio():
    return shutil.which("minio") or shutil.which("minio", path=TOOLS / "minio/bin")


def ending_with_us(command):
    """Has Linux kill the program when this process ends, even by SIGKILL.

    The signal comes when the thread that started the program ends, so only the main one asks.
    """
    if threading.current_thread() is threading.main_thread() and shutil.which("setpriv"):
        return ["setpriv", "--pdeathsig=KILL", "--", *command]
    return command


def new_bucket_name():
    return f"b-{uuid.uuid4().hex[:12]}"


class Process:
    """A server process that keeps its data in `folder`."""

    variables: typing.ClassVar = {}
    installed_as: str  # by `make`, under .tools/
    needs: str  # what `make` installs it with

    @classmethod
    def program(cls):
        return next(TOOLS.glob(cls.installed_as), None)

    def __init__(self, folder, certificates=None, port=None):
        """With `port`, this is a handle to a server that another process has started."""
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.certificates = certificates
        self.port = port or reserve_port()
        self.endpoint = f"{'https' if certificates else 'http'}://127.0.0.1:{self.port}"

    def command(self):
        raise NotImplementedError

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def version(self):
        """Text that has the version in it."""
        return self._output_of(self.program(), "--version")

    def _output_of(self, *command):
        return subprocess.check_output(command, env=os.environ | self.variables, text=True)

    def prepare(self):
        """What has to be done, or to be running, before `command`."""

    def launch(self, command):
        with (self.folder / "server.log").open("ab") as log:
            process = subprocess.Popen(
                ending_with_us(command), stdout=log, stderr=log, env=os.environ | self.variables
            )
        self._processes.append(process)
        return process

    def start(self):
        self._processes = []
        try:
            self.prepare()
            self.process = self.launch(self.command())
            self.wait_until(self.is_ready)
        except BaseException:
            self.stop()
            raise
        return self

    def wait_until(self, is_done):
        deadline = time.monotonic() + 150
        while not is_done():
            if time.monotonic() > deadline or any(each.poll() for each in self._processes):
                log = (self.folder / "server.log").read_text(errors="replace")
                raise RuntimeError(f"{type(self).__name__} did not start:\n{log[-2000:]}")
            time.sleep(0.1)

    def stop(self):
        for process in reversed(self._processes):
            process.kill()
            process.wait(30)

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()


class Server(Process):
    """Of S3. `client` is a plain boto3 client of it."""

    def __init__(self, folder, certificates=None, port=None):
        super().__init__(folder, certificates, port)
        self.client = self.new_client()

    def new_client(self, keys=(ACCESS_KEY, SECRET_KEY), service="s3"):
        client = boto3.Session(*keys, region_name="us-east-1").client(
            service,
            endpoint_url=self.endpoint,
            verify=self.certificates.ca if self.certificates else None,
            config=botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}),
        )
        # After an empty PUT with this header, an old botocore waits 30 s for the next reply.
        client.meta.events.unregister("before-call.s3", botocore.handlers.add_expect_header)
        return client

    def settings(self, endpoint=None):
        return {"AWS_ENDPOINT_URL": endpoint or self.endpoint}

    def is_ready(self):
        try:
            return bool(self.client.list_buckets())
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return False

    def new_bucket(self, name=None, versioned=False):
        name = name or new_bucket_name()
        self.client.create_bucket(Bucket=name)
        if versioned:
            enabled = {"Status": "Enabled"}
            self.client.put_bucket_versioning(Bucket=name, VersioningConfiguration=enabled)
        return Bucket(self, name)

    def new_root(self):
        return self.new_bucket().url()


class Minio(Server):
    variables: typing.ClassVar = {
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
        "MINIO_SCANNER_SPEED": "slowest",  # it would keep walking the buckets of past tests
        "MINIO_KMS_SECRET_KEY": f"{KMS_KEY}:{'A' * 43}=",
    }

    def command(self):
        certificates = self.certificates.folder if self.certificates else self.folder / "no-certs"
        address = f"--address=127.0.0.1:{self.port}"
        data = self.folder / "data"
        return [find_minio(), "server", "--quiet", address, f"--certs-dir={certificates}", data]

    def version(self):
        return self._output_of(find_minio(), "--version")

    def new_user(self, actions, bucket):
        """The variables of a temporary user, who may do only `actions`, and only in `bucket`."""
        resources = [f"arn:aws:s3:::{bucket.name}", f"arn:aws:s3:::{bucket.name}/*"]
        statement = {"Effect": "Allow", "Action": sorted(actions), "Resource": resources}
        keys = self.new_client(service="sts").assume_role(
            RoleArn="arn:aws:iam::000000000000:role/unused",
            RoleSessionName="test",
            Policy=json.dumps({"Version": "2012-10-17", "Statement": [statement]}),
        )["Credentials"]
        return {
            "AWS_ACCESS_KEY_ID": keys["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": keys["SecretAccessKey"],
            "AWS_SESSION_TOKEN": keys["SessionToken"],
        }


class SeaweedFS(Server):
    """Its master, volume server, filer and S3 gateway, in one process."""

    installed_as, needs = "seaweedfs/bin/weed", "micromamba"

    def command(self):
        keys = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
        user = {
            "name": "test",
            "credentials": [keys],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (self.folder / "users.json").write_text(json.dumps({"identities": [user]}))
        ports = ["master.port", "volume.port", "filer.port"]
        ports += [f"{name}.grpc" for name in [*ports, "s3.port"]]
        self._ports = {name: reserve_port() for name in ports} | {"s3.port": self.port}
        options = self._ports | {
            "ip": "127.0.0.1",
            "dir": self.folder,
            "master.peers": "none",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 10_000,  # each bucket takes volumes of its own
            "volume.minFreeSpace": 0,
            "s3.port.iceberg": 0,
            "s3.config": self.folder / "users.json",
        }
        flags = (f"-{name}={value}" for name, value in options.items())
        return [self.program(), "server", "-s3", *flags]

    def version(self):
        return self._output_of(self.program(), "version")

    def is_ready(self):
        """The gateway answers before it can write, and its second write can wait for 15 s."""
        try:
            buckets = [self.new_bucket(), self.new_bucket()] if super().is_ready() else []
            return [bucket.put("ready", bytes(100_000)) for bucket in buckets]
        except botocore.exceptions.ClientError:
            return False

    def stop(self):
        super().stop()
        for port in self._ports.values():  # no option moves all its Unix sockets
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink(missing_ok=True)


class Moto(Server):
    def version(self):
        return importlib.metadata.version("moto")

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
