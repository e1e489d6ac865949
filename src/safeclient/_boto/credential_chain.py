"""One run of botocore's credential chain, from scratch.

Nothing is kept from one run to the next: botocore's refreshers hold locks and connections that a
forked child must not inherit, and never notice that a file or variable was rewritten.
"""

import re
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import botocore.exceptions

from safeclient._boto.credential_failures import FailureKind, LookupFailed, ProviderObserver
from safeclient._boto.environment import Environment
from safeclient._boto.session import LightSession
from safeclient._errors import CredentialsError
from safeclient._os.fork import delay_fork

_LONGEST_LEAD = 15 * 60
# Keys that look expired on arrival may be good: our clock can be the one that is wrong.
_SECONDS_TO_TRUST_EXPIRED = 5.0
# Not R2's "auto", Backblaze's "us-west-004" or a private server's own name, where there is no STS.
_is_aws_region = re.compile(r"[a-z]{2,4}(-[a-z]+)+-[1-9][0-9]?").fullmatch


class Credentials(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None = None
    account_id: str | None = None
    source: str = "explicit"
    found_at: float = 0.0
    refresh_at: float = float("inf")
    usable_until: float = float("inf")

    def __repr__(self) -> str:
        return f"<credentials from {self.source}>"

    @property
    def are_from_file(self) -> bool:
        return self.source in {"shared-credentials-file", "config-file"}

    def same_secret(self, other: "Credentials") -> bool:
        return self[:3] == other[:3]


def cleaned(access_key: str, secret_key: str, token: str | None) -> tuple[str, str, str | None]:
    """Without the spaces and line ends that pasting adds. Any left inside would split a header."""
    parts = access_key.strip(), secret_key.strip(), token.strip() if token else None
    if not all(part.isprintable() for part in parts if part):
        raise CredentialsError("a key or session token has a line break inside it")
    return parts


def schedule(now: float, expiry: float) -> tuple[float, float]:
    """When to start refreshing keys, and when to stop using them."""
    lifetime = expiry - now
    if lifetime <= 0:
        return now + _SECONDS_TO_TRUST_EXPIRED, now + _SECONDS_TO_TRUST_EXPIRED
    return expiry - min(lifetime / 2, _LONGEST_LEAD), expiry - min(lifetime / 10, 30)


def look_up(
    profile: str | None, environment: Environment, regions: Iterable[str] = ()
) -> Credentials:
    """`regions` are those of the clients that sign with the keys. Raises `LookupFailed`."""
    observer = None
    try:
        with delay_fork(1):
            session = LightSession(profile, None, environment)
            _choose_sts_region(session, regions)
            chain = session.get_component("credential_provider")
            _apply(environment, chain, is_named=bool(profile or environment.profile))
            observer = ProviderObserver(session, chain)
            if found := chain.load_credentials():
                return _credentials_of(found)
        if observer.metadata_trouble:
            raise botocore.exceptions.CredentialRetrievalError(
                provider="iam-role", error_msg=f"unavailable ({observer.metadata_trouble})"
            )
        raise botocore.exceptions.NoCredentialsError
    except Exception as error:
        raise LookupFailed(
            error, observer.classify(error) if observer else FailureKind.PERMANENT
        ) from None


def _choose_sts_region(session: LightSession, regions: Iterable[str]) -> None:
    """A client's region, as in boto3, unless only the configured one is a region of AWS."""
    known = [region for region in [*regions, session.get_config_variable("region")] if region]
    if known:
        session.set_config_variable("region", next(filter(_is_aws_region, known), known[0]))


def _apply(environment: Environment, chain: Any, is_named: bool) -> None:
    """For the providers that read `os.environ` past the session. Keys alone still come from it."""
    variables = environment.variables()
    chain.get_provider("container-role")._environ = variables
    instance = chain.get_provider("iam-role")._role_fetcher
    instance._disabled |= variables.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    web = chain.get_provider("assume-role-with-web-identity")
    if not web._disable_env_vars:
        web._get_env_config = lambda key: variables.get(web._CONFIG_TO_ENV_VAR[key])
    if not environment.had_keys and chain.providers[0].METHOD == "env":
        # Keys that were set later may be another account's, so they are the last resort.
        later = chain.providers.pop(0)
        if not is_named:
            chain.providers.append(later)


def _credentials_of(found: Any) -> Credentials:
    # The public call would fetch short-lived keys a second time.
    frozen = getattr(found, "_frozen_credentials", None) or found.get_frozen_credentials()
    now, expiry = time.time(), getattr(found, "_expiry_time", None)
    return Credentials(
        *cleaned(frozen.access_key, frozen.secret_key, frozen.token),
        getattr(frozen, "account_id", None),
        found.method,
        now,
        *(schedule(now, expiry.timestamp()) if expiry else ()),
    )
