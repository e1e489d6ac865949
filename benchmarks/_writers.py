"""The same jobs for each S3 client: put a key of "bucket", and save and load a checkpoint."""

import io
import tempfile
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

from benchmarks import _peers
from safeclient.torch import CheckpointReader, CheckpointWriter


class _Dcp:
    def save(self, state, key):
        dcp.save(state, storage_writer=self.writer(key))

    def load(self, state, key):
        dcp.load(state, storage_reader=self.reader(key))


class Safeclient(_Dcp, _peers.Safeclient):
    def put(self, key, data):
        self.fetcher.put(f"s3://bucket/{key}", data)

    def writer(self, key):
        return CheckpointWriter(f"s3://bucket/{key}", self.fetcher)

    def reader(self, key):
        return CheckpointReader(f"s3://bucket/{key}", self.fetcher)


class Boto3(_peers.Boto3):
    """It has no classes for checkpoints, so they pass through a local folder."""

    def put(self, key, data):
        if len(data) < 8 * 2**20:
            self.client.put_object(Bucket="bucket", Key=key, Body=data)
        else:
            self.client.upload_fileobj(io.BytesIO(data), "bucket", key)

    def save(self, state, key):
        with tempfile.TemporaryDirectory() as folder:
            dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, sync_files=False))
            for path in sorted(Path(folder).iterdir(), reverse=True):
                self.client.upload_file(path, "bucket", f"{key}/{path.name}")

    def load(self, state, key):
        with tempfile.TemporaryDirectory() as folder:
            for entry in self.client.list_objects_v2(Bucket="bucket", Prefix=f"{key}/")["Contents"]:
                self.client.download_file(
                    "bucket", entry["Key"], Path(folder, Path(entry["Key"]).name)
                )
            dcp.load(state, checkpoint_id=folder)


class S3fs(_Dcp, _peers.S3fs):
    def put(self, key, data):
        self.files.pipe_file(f"bucket/{key}", data)

    def writer(self, key):
        return FsspecWriter(f"s3://bucket/{key}", sync_files=False)

    def reader(self, key):
        return FsspecReader(f"s3://bucket/{key}")


class Obstore(_peers.Obstore):
    """Through a local folder too."""

    def put(self, key, data):
        self.store.put(key, data)

    def save(self, state, key):
        with tempfile.TemporaryDirectory() as folder:
            dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, sync_files=False))
            for path in sorted(Path(folder).iterdir(), reverse=True):
                self.store.put(f"{key}/{path.name}", path)

    def load(self, state, key):
        with tempfile.TemporaryDirectory() as folder:
            for entry in self.store.list(key).collect():
                super().save(entry["path"], Path(folder, Path(entry["path"]).name))
            dcp.load(state, checkpoint_id=folder)


class Connector(_Dcp, _peers.Connector):
    threads = 1

    def put(self, key, data):
        with self.client.put_object("bucket", key) as file:
            file.write(data)

    def writer(self, key):
        from s3torchconnector.dcp import S3StorageWriter

        return self._on_loopback(
            S3StorageWriter("us-east-1", f"s3://bucket/{key}", thread_count=self.threads)
        )

    def reader(self, key):
        from s3torchconnector.dcp import S3StorageReader

        return self._on_loopback(S3StorageReader("us-east-1", f"s3://bucket/{key}"))

    def _on_loopback(self, storage):
        """Its classes take no endpoint. They connect at their first request."""
        storage.fs._client = self.client
        return storage


class ThreadedConnector(Connector):
    threads = 8


class MultiStorage(_Dcp, _peers.MultiStorage):
    threads = 1

    def put(self, key, data):
        self.msc.write(f"msc://loopback/{key}", data)

    def writer(self, key):
        return self.msc.torch.MultiStorageFileSystemWriter(
            f"msc://loopback/{key}", thread_count=self.threads
        )

    def reader(self, key):
        return self.msc.torch.MultiStorageFileSystemReader(f"msc://loopback/{key}", self.threads)


class ThreadedMultiStorage(MultiStorage):
    threads = 8


PUTTERS = {
    "safeclient": Safeclient,
    "boto3": Boto3,
    "s3fs": S3fs,
    "obstore": Obstore,
    "s3torchconnector": Connector,
    "multi-storage-client": MultiStorage,
}
SAVERS = {name: peer for name, peer in PUTTERS.items() if peer is not S3fs}
OTHER_SAVERS = {
    "safeclient": Safeclient,
    "s3fs": S3fs,
    "s3torchconnector, 8 threads": ThreadedConnector,
    "multi-storage-c., 8 threads": ThreadedMultiStorage,
}
