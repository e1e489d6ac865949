"""The same two jobs for each S3 client: read a key of "bucket", and save one to a path."""

import importlib
import json
import os
import re
import shutil
import socket
import ssl
import sys
import tempfile
import time
import urllib.parse
from pathlib import Path

import boto3
import botocore.config
import obstore.store
import s3fs
from s3torchconnector import S3ClientConfig
from s3torchconnector._s3client import S3Client

import safeclient
from safeclient._auth.credentials import Credentials
from safeclient._backends.s3.signing import Signer
from testbed.environment import ACCESS_KEY, SECRET_KEY

# It brings awscrt, which would change boto3 for the other contestants.
MULTI_STORAGE = Path(__file__).parents[1] / ".tools/multi-storage-client"


class Safeclient:
    def __init__(self):
        self.fetcher = safeclient.S3Fetcher()

    def get(self, key):
        return self.fetcher.get(f"s3://bucket/{key}")

    def save(self, key, path):
        self.fetcher.download_file(f"s3://bucket/{key}", path)


class Boto3:
    def __init__(self):
        self.client = boto3.client("s3", config=botocore.config.Config(max_pool_connections=32))

    def get(self, key):
        return self.client.get_object(Bucket="bucket", Key=key)["Body"].read()

    def save(self, key, path):
        # The benchmark's peers may bring awscrt, which only large EC2 instances would pick.
        config = boto3.s3.transfer.TransferConfig(preferred_transfer_client="classic")
        self.client.download_file("bucket", key, path, Config=config)


class Streaming:
    def __init__(self):
        from streaming.base.storage.download import S3Downloader

        self.downloader = S3Downloader()

    def save(self, key, path):
        self.downloader.download(f"s3://bucket/{key}", path, 60)


class S3fs:
    def __init__(self):
        self.files = s3fs.S3FileSystem(config_kwargs={"max_pool_connections": 32})

    def get(self, key):
        return self.files.cat_file(f"bucket/{key}")

    def save(self, key, path):
        self.files.get_file(f"bucket/{key}", path)


class Obstore:
    def __init__(self):
        endpoint = os.environ["AWS_ENDPOINT_URL"]
        self.store = obstore.store.S3Store(
            "bucket", endpoint=endpoint, client_options={"allow_http": True}
        )

    def get(self, key):
        return self.store.get(key).bytes()

    def save(self, key, path):
        with open(path, "wb") as file:
            file.writelines(self.store.get(key).stream())


class Connector:
    def __init__(self):
        self.client = S3Client(
            region="us-east-1",
            endpoint=os.environ["AWS_ENDPOINT_URL"],
            s3client_config=S3ClientConfig(force_path_style=True),
        )

    def get(self, key):
        return self.client.get_object("bucket", key).read()

    def save(self, key, path):
        with open(path, "wb") as file:
            shutil.copyfileobj(self.client.get_object("bucket", key), file, 8 * 2**20)


class MultiStorage:
    def __init__(self):
        options = {"base_path": "bucket", "endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
        profile = {"storage_provider": {"type": "s3", "options": options}}
        self._config = tempfile.NamedTemporaryFile("w", suffix=".json")  # noqa: SIM115
        json.dump({"profiles": {"loopback": profile}}, self._config)
        self._config.flush()
        os.environ["MSC_CONFIG"] = self._config.name
        sys.path.append(str(MULTI_STORAGE))
        self.msc = importlib.import_module("multistorageclient")
        self.client = self.msc.resolve_storage_client("msc://loopback/")[0]

    def get(self, key):
        return self.client.read(key)

    def save(self, key, path):
        self.client.download_file(key, path)


class BareSocket:
    """The floor: signs and receives, and checks, counts and retries nothing."""

    def __init__(self):
        self.url = urllib.parse.urlsplit(os.environ["AWS_ENDPOINT_URL"])
        self.socket = socket.create_connection((self.url.hostname, self.url.port))
        if self.url.scheme == "https":
            context = ssl.create_default_context(cafile=os.environ["AWS_CA_BUNDLE"])
            self.socket = context.wrap_socket(self.socket, server_hostname=self.url.hostname)
        self.buffer, keys = memoryview(bytearray(2**20)), Credentials(ACCESS_KEY, SECRET_KEY)
        self.signer = Signer({"host": self.url.netloc}, keys, "us-east-1", int(time.time()))
        self.lines = "".join(f"{name}: {value}\r\n" for name, value in self.signer.headers.items())

    def get(self, key):
        path = f"/bucket/{key}"
        signature = f"authorization: {self.signer.authorization(path)}"
        self.socket.sendall(f"GET {path} HTTP/1.1\r\n{self.lines}{signature}\r\n\r\n".encode())
        filled = self.socket.recv_into(self.buffer)
        while not (head := re.search(rb"(?s)Length: (\d+).*?\r\n\r\n", self.buffer[:filled])):
            filled += self.socket.recv_into(self.buffer[filled:])
        end = head.end() + int(head[1])
        while filled < end:
            filled += self.socket.recv_into(self.buffer[filled:])
        return bytes(self.buffer[head.end() : end])


READERS = {
    "safeclient": Safeclient,
    "boto3": Boto3,
    "s3fs": S3fs,
    "obstore": Obstore,
    "s3torchconnector": Connector,
    "multi-storage-client": MultiStorage,
}
SAVERS = READERS | {"streaming": Streaming}
