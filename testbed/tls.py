"""A private certificate authority, and a certificate from it for loopback names."""

import ssl
from pathlib import Path

import trustme


class Certificates:
    """Writes `ca.pem`, and `public.crt` and `private.key` as MinIO names them, into a folder."""

    def __init__(self, folder, names=("127.0.0.1", "localhost", "bucket.localhost")):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.ca = str(self.folder / "ca.pem")
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca)
        certificate = authority.issue_cert(*names)
        certificate.cert_chain_pems[0].write_to_path(self.folder / "public.crt")
        certificate.private_key_pem.write_to_path(self.folder / "private.key")

    def server_context(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.folder / "public.crt", self.folder / "private.key")
        return context
