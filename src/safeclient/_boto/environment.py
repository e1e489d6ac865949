"""The variables that choose an account or an endpoint, as they were when a client was made.

No secret is among them. A worker gets them all. Any other pickle may be opened on another machine,
which has its own files, role and metadata service, so it holds only the program's own choices.
"""

import dataclasses
import functools
import hashlib
import logging
import os
import re
from multiprocessing.reduction import ForkingPickler
from typing import Any

from safeclient._errors import CredentialsError

_log = logging.getLogger("safeclient")
_SETTING_PREFIXES = ("AWS_", "S3_", "SAFECLIENT_", "MOSAICML_STREAMING_AWS_", "REQUESTS_CA_")
_ON_ANY_MACHINE = frozenset(
    {
        "AWS_PROFILE",
        "AWS_DEFAULT_PROFILE",
        "AWS_USE_FIPS_ENDPOINT",
        "AWS_USE_DUALSTACK_ENDPOINT",
        "AWS_ACCOUNT_ID_ENDPOINT_MODE",
        "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS",
        "AWS_S3_USE_ARN_REGION",
        "AWS_S3_US_EAST_1_REGIONAL_ENDPOINT",
        "AWS_S3_DISABLE_MULTIREGION_ACCESS_POINTS",
        "AWS_REQUEST_CHECKSUM_CALCULATION",
        "AWS_RESPONSE_CHECKSUM_VALIDATION",
    }
)
_KEPT = _ON_ANY_MACHINE | {
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_CA_BUNDLE",
    "AWS_DEFAULT_REGION",
    "AWS_STS_REGIONAL_ENDPOINTS",
    "AWS_ROLE_ARN",
    "AWS_ROLE_SESSION_NAME",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "AWS_EC2_METADATA_DISABLED",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE",
}
_KEYS = "keys"  # stands among the variables for AWS_ACCESS_KEY_ID, with a digest for its value
_TEMPORARY = " with a token"  # ends that digest
_may_hold_secret = re.compile(r"https?://.*[@?]", re.IGNORECASE).match

Changes = dict[str, str | None]  # what an `Environment` is pickled as. None unsets


def environment_digest() -> bytes:
    """Changes when a variable that configures a client does, and gives none of them away."""
    settings = [
        (name, os.environ.get(name))
        for name in os.environ
        if name.startswith(_SETTING_PREFIXES) or name.endswith(("_proxy", "_PROXY"))
    ]
    return hashlib.sha256(ascii(sorted(settings)).encode()).digest()


def _is_kept(name: str) -> bool:
    return name in _KEPT or name.startswith("AWS_ENDPOINT_URL")


def _read() -> dict[str, str]:
    found = {name: os.environ.get(name, "") for name in os.environ if _is_kept(name)}
    if key := os.environ.get("AWS_ACCESS_KEY_ID"):
        found[_KEYS] = hashlib.sha256(os.fsencode(key)).hexdigest()[:8]
        found[_KEYS] += _TEMPORARY if os.environ.get("AWS_SESSION_TOKEN") else ""
    return found


@dataclasses.dataclass(frozen=True)
class Environment:
    values: frozenset[tuple[str, str]] = dataclasses.field(repr=False)
    has_lost_keys: bool = False  # in a worker whose variables have other keys, or none

    @classmethod
    def of(cls, changes: "Environment | Changes | None" = None) -> "Environment":
        """This process's variables, under any `changes` from a pickle."""
        if isinstance(changes, Environment):
            return changes
        here = _read()
        then, now = (changes or {}).get(_KEYS), here.get(_KEYS, "")
        has_lost_keys = False
        if then and then != now:
            _warn_of_other_keys()
            # Temporary keys get a new ID each time that a program renews them.
            has_lost_keys = not (then.endswith(_TEMPORARY) and now.endswith(_TEMPORARY))
        merged = (here | (changes or {})).items()
        values = frozenset((name, value) for name, value in merged if value is not None)
        return cls(values, has_lost_keys)

    def check_keys(self) -> None:
        """For a client that is about to sign with whatever the credential chain finds."""
        if self.has_lost_keys:
            raise CredentialsError(
                "This worker's AWS_ACCESS_KEY_ID is not the one that its client or fetcher was "
                "made with, so it might read as another account. Pass aws_access_key_id= and "
                "aws_secret_access_key=, or profile=, where it is made."
            )

    @property
    def had_keys(self) -> bool:
        return _KEYS in dict(self.values)

    @property
    def profile(self) -> str | None:
        values = dict(self.values)
        return values.get("AWS_DEFAULT_PROFILE") or values.get("AWS_PROFILE")

    def variables(self) -> dict[str, str]:
        """What botocore gets in place of `os.environ`."""
        others = [name for name in os.environ if name.startswith("AWS_") and not _is_kept(name)]
        return {name: os.environ.get(name, "") for name in others} | dict(self.values)

    def __reduce__(self) -> tuple[object, ...]:
        then, now = dict(self.values), _read()
        # The program changed these itself, so they are its choices too.
        changed = {name for name in then | now if then.get(name) != now.get(name)}
        if self.had_keys:
            changed.discard(_KEYS)
        return self._reduce(changed | (then.keys() & _ON_ANY_MACHINE))

    def reduce_for_worker(self) -> Any:
        return self._reduce({*dict(self.values), *_read(), *_KEPT, _KEYS, "AWS_ENDPOINT_URL"})

    def _reduce(self, names: set[str]) -> tuple[object, ...]:
        then = dict(self.values)
        safe = (name for name in sorted(names) if not _may_hold_secret(then.get(name, "")))
        return dict, ({name: then.get(name) for name in safe},)


@functools.cache  # once
def _warn_of_other_keys() -> None:
    _log.warning(
        "this worker's AWS_ACCESS_KEY_ID is not the one that its client or fetcher was made with. "
        "Keys from variables do not travel, so it may sign as another account: use a profile, or "
        "pass the keys as arguments"
    )


ForkingPickler.register(Environment, Environment.reduce_for_worker)
