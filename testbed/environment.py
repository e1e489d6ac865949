"""An environment in which no client can reach anything but this machine."""

import atexit
import os
import socket

ACCESS_KEY = "dummy-access-key"
SECRET_KEY = "dummy-secret-key"
DEAD_ENDPOINT = "http://127.0.0.1:9"
AZURE_ACCOUNT, AZURE_KEY = "testaccount", "ZHVtbXktYXp1cmUta2V5"
_PREFIXES = (
    *("AWS_", "S3_", "SAFECLIENT_", "GOOGLE_", "GCE_", "CLOUDSDK_", "API_ENDPOINT_"),
    *("AZURE_", "IDENTITY_", "MSI_", "HF_", "HUGGING_FACE_"),
)


def azure_connection_string(endpoint, secret=f"AccountKey={AZURE_KEY}"):
    return f"AccountName={AZURE_ACCOUNT};{secret};BlobEndpoint={endpoint}/{AZURE_ACCOUNT}"


def isolate(endpoint=DEAD_ENDPOINT, certificates=None):
    """Swap this process's cloud and proxy settings for dummy ones. S3's point at `endpoint`."""
    for name in list(os.environ):
        if name.startswith(_PREFIXES) or name.lower().endswith("_proxy"):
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
        STORAGE_EMULATOR_HOST=DEAD_ENDPOINT,
        NO_GCE_CHECK="true",
        GCE_METADATA_HOST=DEAD_ENDPOINT.removeprefix("http://"),
        GCE_METADATA_IP=DEAD_ENDPOINT.removeprefix("http://"),
        CLOUDSDK_CONFIG=os.devnull,
        AZURE_STORAGE_CONNECTION_STRING=azure_connection_string(DEAD_ENDPOINT),
        AZURE_TOKEN_CREDENTIALS="EnvironmentCredential",  # of the chain, only this is tried
        HF_ENDPOINT=DEAD_ENDPOINT,
        HF_TOKEN_PATH=os.devnull,
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_UPDATE_DOWNLOAD_COUNTS="0",
        GLOO_SOCKET_IFNAME="lo",
    )
    if certificates:
        os.environ["AWS_CA_BUNDLE"] = certificates.ca


def reserve_port():
    """A loopback port for a server in another process, kept for as long as this one lives.

    A port that is picked and released can go to someone else before the server binds it, or while
    the server restarts. Linux gives a bound port to nobody who asks for any port, yet lets a server
    that sets SO_REUSEADDR listen on it, as MinIO, moto and torch do.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    atexit.register(holder.close)
    return holder.getsockname()[1]
