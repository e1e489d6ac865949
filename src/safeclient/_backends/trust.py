"""Which certificate authorities a store's connections trust."""

import os

from botocore.httpsession import get_cert_path

from safeclient._http.connect import Trusted


def trusted_by(verify: bool | str | None) -> Trusted:
    """A bundle that is named stands alone. OpenSSL's variables add to the default one."""
    if not verify:
        return None
    openssls_file = os.environ.get("SSL_CERT_FILE", "")
    if isinstance(verify, str) and verify != os.path.abspath(os.path.expanduser(openssls_file)):
        return (verify,)
    more = [openssls_file, *os.environ.get("SSL_CERT_DIR", "").split(os.pathsep)]
    paths = [get_cert_path(verify), *(os.path.abspath(path) for path in more if path)]
    return tuple(dict.fromkeys(paths))
