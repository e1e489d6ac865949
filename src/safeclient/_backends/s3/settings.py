"""Where a fetcher connects and as whom, fixed when it is made."""

import dataclasses
import functools
import os
import urllib.parse

import botocore.configprovider
import botocore.exceptions
import botocore.utils

from safeclient._auth.credentials import Credentials
from safeclient._boto.environment import Environment
from safeclient._boto.session import LightSession
from safeclient._errors import InvalidArgumentError
from safeclient._util.text import without_secrets


@dataclasses.dataclass(frozen=True)
class Settings:
    endpoint_url: str | None
    profile: str | None
    region: str | None
    anonymous: bool
    requester_pays: bool
    verify: bool | str | None
    keys: Credentials | None = dataclasses.field(repr=False)  # stored pickles name the fields
    direct: bool
    paying_buckets: frozenset[str] = frozenset()
    # Older pickles lack the fields from here on, and get these defaults.
    checksums: bool = True
    cache_namespace: str | None = None
    environment: Environment | None = None
    addressing_style: str | None = None

    def pays_for(self, bucket: str) -> bool:
        return self.requester_pays or bucket in self.paying_buckets


@functools.lru_cache(maxsize=64)
def complete(given: Settings, environment: bytes) -> Settings:
    """Fill in what the caller left to the environment, whose digest keys the memo.

    A worker then reads from the same place as its parent, whatever its own variables say.
    """
    try:
        session = LightSession(given.profile, given.region)
        endpoint_url = given.endpoint_url or os.environ.get("S3_ENDPOINT_URL")
        if not endpoint_url and not session.get_config_variable("ignore_configured_endpoint_urls"):
            endpoint_url = botocore.configprovider.ConfiguredEndpointProvider(
                session.full_config, session.get_scoped_config(), "s3"
            ).provide()
        region = (session.get_config_variable("region") or "").strip() or None
        botocore.utils.validate_region_name(region)
        verify = session.get_config_variable("ca_bundle") if given.verify is None else given.verify
        switches = {
            name: str(session.get_config_variable(name)).strip().lower()
            for name in ("request_checksum_calculation", "response_checksum_validation")
        }
    except botocore.exceptions.BotoCoreError as error:
        raise InvalidArgumentError(str(error)) from None
    for name, value in switches.items():
        if value not in {"when_supported", "when_required"}:
            raise InvalidArgumentError(
                f"AWS_{name.upper()}, or the profile's {name}, "
                f"must be when_supported or when_required: {value!r}"
            )
    if verify is None or verify == "":  # an empty variable must not turn the checks off
        verify = os.environ.get("REQUESTS_CA_BUNDLE") or True
    endpoint_url = _checked_endpoint(endpoint_url.strip()) if endpoint_url else None
    if isinstance(verify, str) and not (endpoint_url or "").startswith("http:"):
        verify = os.path.abspath(os.path.expanduser(verify))
    check_ca_bundle(verify, endpoint_url)
    paying = os.environ.get("MOSAICML_STREAMING_AWS_REQUESTER_PAYS", "").split(",")
    switched_off = os.environ.get("SAFECLIENT_DIRECT", "").strip().lower() in _NO
    return dataclasses.replace(
        given,
        endpoint_url=endpoint_url,
        region=region,
        verify=verify,
        direct=given.direct and not switched_off,
        paying_buckets=frozenset(bucket.strip() for bucket in paying),
        checksums=switches["response_checksum_validation"] == "when_supported",
        environment=Environment.of(),
    )


def check_ca_bundle(verify: bool | str | None, endpoint_url: str | None) -> None:
    is_needed = not (endpoint_url or "").startswith("http:")
    if is_needed and isinstance(verify, str) and not os.path.exists(verify):
        raise InvalidArgumentError(f"the CA bundle {verify!r} does not exist")


_NO = {"0", "false", "no", "off"}


def _checked_endpoint(text: str) -> str:
    try:
        parts = urllib.parse.urlsplit(text)
        valid = parts.scheme in {"http", "https"} and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or "@" in text or "?" in text:
        raise InvalidArgumentError(
            f"the endpoint {without_secrets(text)!r} must look like https://host or "
            "http://host:port, with no keys in it"
        )
    return parts.geturl().rstrip("/")
