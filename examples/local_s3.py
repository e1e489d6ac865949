"""An S3 server inside this process, for the examples that need no account."""

import contextlib
import logging
import os

import safeclient


@contextlib.contextmanager
def local_bucket(name="demo"):
    """Points this process and its children at moto on loopback, and makes one bucket there."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    for variable in [each for each in os.environ if each.startswith(("AWS_", "S3_"))]:
        del os.environ[variable]
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        AWS_ACCESS_KEY_ID="demo",
        AWS_SECRET_ACCESS_KEY="demo",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        no_proxy="127.0.0.1",
    )
    try:
        safeclient.client("s3").create_bucket(Bucket=name)
        yield name
    finally:
        server.stop()
