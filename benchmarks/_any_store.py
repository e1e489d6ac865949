"""The peers' calls on one bucket of S3, GCS or Azure, named after the jobs of `interfaces.py`.

A peer has only the jobs that its library has a call for. A batch runs on 32 threads, unless the
library has a way of its own.
"""

import asyncio
import concurrent.futures
import io
import json
import os
import shutil

import boto3.s3.transfer
import obstore
import obstore.store
from azure.storage.blob import ContainerClient
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage

from benchmarks import _peers
from testbed.environment import AZURE_ACCOUNT, AZURE_KEY

PIECE = 2**20
IN_FLIGHT = 32


def pieces_of(file):
    with file:
        return list(iter(lambda: file.read(PIECE), b""))


def write_in_pieces(file, data):
    with file:
        shutil.copyfileobj(io.BytesIO(data), file, PIECE)


class _Peer:
    def __init__(self, root, endpoint):
        self.scheme, _, self.bucket = root.removesuffix("/").partition("://")
        self._threads = concurrent.futures.ThreadPoolExecutor(IN_FLIGHT)
        self.connect(endpoint)

    def _each(self, call, *columns):
        return list(self._threads.map(call, *columns))

    def get_many(self, keys):
        return self._each(self.get, keys)

    def size_many(self, keys):
        return self._each(self.size, keys)

    def put_many(self, keys, data):
        self._each(self.put, keys, [data] * len(keys))

    def copy_many(self, keys, to):
        self._each(self.copy, keys, to)

    def delete_many(self, keys):
        self._each(self.delete, keys)

    def save_folder(self, prefix, folder):
        keys = self.list(prefix)
        self._each(self.save, keys, [f"{folder}/{key.removeprefix(prefix)}" for key in keys])

    def upload_folder(self, folder, prefix):
        names = os.listdir(folder)
        self._each(self.upload, [f"{folder}/{n}" for n in names], [prefix + n for n in names])


class Obstore(_Peer):
    def connect(self, endpoint):
        plain, stores = {"client_options": {"allow_http": True}}, obstore.store
        if self.scheme == "s3":
            self.store = stores.S3Store(self.bucket, endpoint=endpoint, **plain)
        elif self.scheme == "az":
            account = {"account_name": AZURE_ACCOUNT, "account_key": AZURE_KEY}
            endpoint = f"{endpoint}/{AZURE_ACCOUNT}"
            self.store = stores.AzureStore(self.bucket, endpoint=endpoint, **account, **plain)
        else:
            key = dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
            key = json.dumps(key | {"gcs_base_url": endpoint, "disable_oauth": True})
            self.store = stores.GCSStore(self.bucket, service_account_key=key, **plain)
        self._loop = asyncio.new_event_loop()

    def _gather(self, call, keys):
        async def gather():
            return await asyncio.gather(*map(call, keys))

        return self._loop.run_until_complete(gather())

    def get(self, key):
        return self.store.get(key).bytes()

    def get_range(self, key, start, end):
        return self.store.get_range(key, start=start, end=end)

    def get_many(self, keys):
        async def get(key):
            return await (await self.store.get_async(key)).bytes_async()

        return self._gather(get, keys)

    def read(self, key):
        return list(self.store.get(key).stream(PIECE))

    def save(self, key, path):
        with open(path, "wb") as file:
            file.writelines(self.store.get(key).stream())

    def size(self, key):
        return self.store.head(key)["size"]

    def list(self, prefix):
        return [each["path"] for each in self.store.list(prefix).collect()]

    def put(self, key, data):
        self.store.put(key, data)

    def put_many(self, keys, data):
        self._gather(lambda key: self.store.put_async(key, data), keys)

    def write(self, key, data):
        write_in_pieces(obstore.open_writer(self.store, key), data)

    def upload(self, path, key):
        with open(path, "rb") as file:
            self.store.put(key, file)

    def copy(self, key, to):
        self.store.copy(key, to)

    def delete(self, key):
        self.store.delete(key)

    delete_many = delete


class ObstoreOnFakeGcs(Obstore):
    """It speaks GCS's XML API, of which the emulator has only the reads of an object."""

    list = save_folder = put = put_many = write = upload = upload_folder = None
    copy = copy_many = delete = delete_many = None


class S3fs(_Peer):
    def connect(self, endpoint):
        self.files, self.at = _peers.S3fs().files, f"{self.bucket}/{{}}".format
        self.files.dircache.use_listings_cache = False

    def get(self, key):
        return self.files.cat_file(self.at(key))

    def get_range(self, key, start, end):
        return self.files.cat_file(self.at(key), start=start, end=end)

    def get_many(self, keys):
        return list(self.files.cat(list(map(self.at, keys))).values())

    def read(self, key):
        return pieces_of(self.files.open(self.at(key)))

    def save(self, key, path):
        self.files.get_file(self.at(key), path)

    def size(self, key):
        return self.files.size(self.at(key))

    def list(self, prefix):
        return [name.partition("/")[2] for name in self.files.find(self.at(prefix))]

    def put(self, key, data):
        self.files.pipe_file(self.at(key), data)

    def put_many(self, keys, data):
        self.files.pipe(dict.fromkeys(map(self.at, keys), data))

    def write(self, key, data):
        write_in_pieces(self.files.open(self.at(key), "wb"), data)

    def upload(self, path, key):
        self.files.put_file(path, self.at(key))

    def copy(self, key, to):
        self.files.cp_file(self.at(key), self.at(to))

    def delete(self, key):
        self.files.rm_file(self.at(key))


class Boto3(_Peer):
    def connect(self, endpoint):
        self.client = _peers.Boto3().client
        self.config = boto3.s3.transfer.TransferConfig(preferred_transfer_client="classic")

    def get(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def save(self, key, path):
        self.client.download_file(self.bucket, key, path, Config=self.config)

    def size(self, key):
        return self.client.head_object(Bucket=self.bucket, Key=key)["ContentLength"]

    def list(self, prefix):
        page = self.client.list_objects_v2(Bucket=self.bucket, Prefix=prefix)
        return [each["Key"] for each in page["Contents"]]

    def put(self, key, data):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=data)

    def upload(self, path, key):
        self.client.upload_file(path, self.bucket, key, Config=self.config)

    def copy(self, key, to):
        self.client.copy_object(Bucket=self.bucket, Key=to, CopySource=f"{self.bucket}/{key}")

    def delete(self, key):
        self.client.delete_object(Bucket=self.bucket, Key=key)

    def delete_many(self, keys):
        listed = {"Objects": [{"Key": key} for key in keys]}
        self.client.delete_objects(Bucket=self.bucket, Delete=listed)


class GoogleSdk(_Peer):
    def connect(self, endpoint):
        options = {"api_endpoint": endpoint}
        client = storage.Client("p", AnonymousCredentials(), client_options=options)
        self.place = client.bucket(self.bucket)
        self.blob = self.place.blob

    def get(self, key):
        return self.blob(key).download_as_bytes()

    def get_range(self, key, start, end):
        return self.blob(key).download_as_bytes(start=start, end=end - 1)

    def read(self, key):
        return pieces_of(self.blob(key).open("rb"))

    def save(self, key, path):
        self.blob(key).download_to_filename(path)

    def size(self, key):
        return self.place.get_blob(key).size

    def list(self, prefix):
        return [each.name for each in self.place.list_blobs(prefix=prefix)]

    def put(self, key, data):
        self.blob(key).upload_from_string(data)

    def write(self, key, data):
        write_in_pieces(self.blob(key).open("wb"), data)

    def upload(self, path, key):
        self.blob(key).upload_from_filename(path)

    def copy(self, key, to):
        self.blob(to).rewrite(self.blob(key))

    def delete(self, key):
        self.blob(key).delete()


class AzureSdk(_Peer):
    def connect(self, endpoint):
        text = os.environ["AZURE_STORAGE_CONNECTION_STRING"]
        self.container = ContainerClient.from_connection_string(text, self.bucket)
        self.blob = self.container.get_blob_client

    def get(self, key):
        return self.container.download_blob(key, max_concurrency=8).readall()

    def get_range(self, key, start, end):
        return self.container.download_blob(key, start, end - start).readall()

    def read(self, key):
        return list(self.container.download_blob(key).chunks())

    def save(self, key, path):
        with open(path, "wb") as file:
            self.container.download_blob(key, max_concurrency=8).readinto(file)

    def size(self, key):
        return self.blob(key).get_blob_properties().size

    def list(self, prefix):
        return list(self.container.list_blob_names(name_starts_with=prefix))

    def put(self, key, data):
        self.container.upload_blob(key, data, overwrite=True, max_concurrency=8)

    def upload(self, path, key):
        with open(path, "rb") as file:
            self.put(key, file)

    def copy(self, key, to):
        self.blob(to).start_copy_from_url(self.blob(key).url)

    def delete(self, key):
        self.container.delete_blob(key)


PEERS = {
    "s3": {"obstore": Obstore, "s3fs": S3fs, "boto3": Boto3},
    "gs": {"obstore": ObstoreOnFakeGcs, "Google's SDK": GoogleSdk},
    "az": {"obstore": Obstore, "Azure's SDK": AzureSdk},
}
