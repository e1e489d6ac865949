"""An environment in which no client can reach anything but this machine."""

import os
import socket

ACCESS_KEY = "dummy-access-key"
SECRET_KEY = "dummy-secret-key"
DEAD_ENDPOINT = "http://127.0.0.1:9"


def isolate(endpoint=DEAD_ENDPOINT, certificates=None):
    """Swap this process's AWS and proxy settings for dummy ones that point at `endpoint`."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "S3_", "SAFECLIENT_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID=ACCESS_KEY,
        AWS_SECRET_ACCESS_KEY=SECRET_KEY,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL=endpoint,
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        BOTO_CONFIG=os.devnull,
        GLOO_SOCKET_IFNAME="lo",
    )
    if certificates:
        os.environ["AWS_CA_BUNDLE"] = certificates.ca


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
