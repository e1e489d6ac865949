"""The demo's contrast: train.py with a new boto3 session for each download. Do not copy this."""

import os

import boto3
import train


def download_file(remote, local, timeout):
    bucket, _, key = remote.removeprefix("s3://").partition("/")
    client = boto3.Session().client("s3", endpoint_url=os.environ.get("S3_ENDPOINT_URL"))
    client.download_file(bucket, key, local)


if __name__ == "__main__":
    # So many sessions are made at once that a download can take minutes on a busy machine.
    os.environ.setdefault("SAFECLIENT_TIMEOUT", "600")
    train.main(download_file)
