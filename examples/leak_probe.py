"""The same small job twice under the probe: with a planted leak, and with safeclient."""

import argparse
import concurrent.futures
import json
import subprocess
import sys
import tempfile
import time

import boto3
from local_s3 import local_bucket

import safeclient


def job(kind, bucket, seconds):
    kept = []
    start = time.monotonic()
    for second in range(1, int(seconds) + 1):
        s3 = boto3.Session().client("s3") if kind == "boto3" else safeclient.client("s3")
        kept.append(s3)  # as a callback, a log record or a cached closure would
        s3.get_object(Bucket=bucket, Key="sample")["Body"].read()
        time.sleep(max(0, start + second - time.monotonic()))  # one a second, busy machine or not


def probe(kind, bucket, seconds):
    command = [
        sys.executable,
        __file__,
        f"--job={kind}",
        f"--bucket={bucket}",
        f"--seconds={seconds}",
    ]
    with tempfile.NamedTemporaryFile("r") as report:
        probing = [sys.executable, "-m", "safeclient", "probe", f"--json={report.name}", "--"]
        run = subprocess.run([*probing, *command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        with open(report.name) as written:
            return json.load(written)["verdict"], run.stdout.decode()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--job", choices=["boto3", "safeclient"], help=argparse.SUPPRESS)
    parser.add_argument("--bucket", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        return job(arguments.job, arguments.bucket, arguments.seconds)

    titles = {"boto3": "A new boto3 session for each download", "safeclient": "safeclient.client"}
    print(f"Running both jobs for {arguments.seconds:g} s...", flush=True)
    with local_bucket() as bucket, concurrent.futures.ThreadPoolExecutor() as pool:
        safeclient.S3Fetcher().put(f"s3://{bucket}/sample", bytes(100_000))
        runs = list(pool.map(lambda kind: probe(kind, bucket, arguments.seconds), titles))
    for title, (_, output) in zip(titles.values(), runs, strict=True):
        print(f"\n=== {title} ===\n{output}")
    for title, (verdict, _) in zip(titles.values(), runs, strict=True):
        print(f"{title}: {verdict}")


if __name__ == "__main__":
    main()
