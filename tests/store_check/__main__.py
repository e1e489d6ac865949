"""`make test-store URL=...`: the contract suite on the user's own store, and what that store does.

This is the one test that uses the credentials and endpoints of its environment.

Invariants:
- Everything is written under one new prefix, and only what lies under it is removed.
- The suite starts only once an object has been written there and removed again.
- No process of the suite is alive when the removal starts, and no signal stops the removal.
- Every line of output goes through `Redactor`. The suite's own output is never shown whole.
"""

import logging
import os
import secrets
import signal
import sys
import warnings

import safeclient
from safeclient._backends.azure.backend import AzureBackend
from safeclient._backends.gcs.backend import GcsBackend
from safeclient._backends.s3.backend import S3Backend
from safeclient._fetcher.base import requests_of
from safeclient._util.text import without_secrets
from tests.store_check import features, suite
from tests.store_check.azure import AzurePlace
from tests.store_check.gcs import GcsPlace
from tests.store_check.redaction import Redactor
from tests.store_check.s3 import S3Place

USAGE = "Name a bucket: make test-store URL=s3://bucket/folder, or gs:// or az://"
PLACES = {S3Backend: S3Place, GcsBackend: GcsPlace, AzureBackend: AzurePlace}
STOPPING = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def new_place(url):
    fetcher = safeclient.Fetcher()
    backend = requests_of(fetcher).backend_for(url)
    if type(backend) not in PLACES or "?" in url:
        raise safeclient.InvalidArgumentError(f"{without_secrets(url)!r} will not do. {USAGE}")
    folder = str(backend.parse(url, as_prefix=True)).removesuffix("/")
    root = f"{folder}/safeclient-check-{secrets.token_hex(8)}/"
    if next(fetcher.list(root), None):
        raise safeclient.TransferError(f"{root} is new, but its listing is not empty")
    return PLACES[type(backend)](fetcher, root)


def check(place, say):
    """Whether the whole suite has passed."""
    if not place.put("trial", b""):
        raise safeclient.TransferError("the store refuses a plain write")
    if remaining := place.remove_all():
        raise safeclient.AccessDeniedError(
            f"the check has to remove what it writes: {remaining[0]}"
        )
    for name, value in features.measure(place):
        say(f"{name}: {value}")
    passed, failures = suite.run(place.kind, place.root)
    for failure in failures:
        say(f"  Failed: {failure}")
    counts = f"{passed} of {passed + len(failures)} tests"
    say(f"{features.CONTRACT}: {'no' if failures else 'yes'} ({counts})")
    return not failures


def clean_up(place, say):
    """Whether nothing is left."""
    try:
        remaining = place.remove_all()
    except Exception as error:
        remaining = [f"{type(error).__name__}: {error}"]
    if remaining:
        say(f"NOT removed: {len(remaining)} under {place.root}, such as {remaining[0]}")
    else:
        say("Removed all that it wrote.")
    for kind in sorted(place.unlisted):
        say(f"The store did not let it list {kind}, so look for those under {place.root}")
    return not remaining


def ignore_signals():
    for number in STOPPING:
        signal.signal(number, signal.SIG_IGN)


def stop(number, frame):
    ignore_signals()
    raise KeyboardInterrupt


def main(url):
    redactor = Redactor()
    say, place, status = redactor.print, None, 1
    for number in STOPPING:
        signal.signal(number, stop)
    try:
        try:
            place = new_place(url)
            redactor.add(place.secrets())
            say(f"Checking {place.backend.name} under {place.root}")
            status = 0 if check(place, say) else 1
        finally:
            ignore_signals()
    except KeyboardInterrupt:
        say("Interrupted.")
        status = 130
    except Exception as error:
        say(f"Stopped by {type(error).__name__}: {error}")
    if place and not clean_up(place, say):
        return status or 1
    return status


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(USAGE)
    logging.disable()
    warnings.simplefilter("ignore")
    for name in list(os.environ):
        if name.startswith(("SAFECLIENT_", "PYTEST_")):  # such as the user's own cache
            del os.environ[name]
    sys.exit(main(sys.argv[1]))
