"""One run of botocore's credential chain, from scratch.

Nothing is kept from one run to the next: botocore's refreshers hold locks and connections that a
forked child must not inherit, and never notice that a file or variable was rewritten.
"""

import hashlib
import re
import sys
import time
from collections.abc import Iterable
from typing import Any

import botocore.credentials
import botocore.exceptions

from safeclient._auth.credentials import Credentials, LookupFailed, cleaned, schedule
from safeclient._boto import compat
from safeclient._boto.causes import drop_tracebacks, raise_wrapped_interrupt
from safeclient._boto.credential_failures import ProviderObserver
from safeclient._boto.environment import Environment
from safeclient._boto.session import LightSession
from safeclient._concurrency.fork import delay_fork

# Not R2's "auto", Backblaze's "us-west-004" or a private server's own name, where there is no STS.
_is_aws_region = re.compile(r"[a-z]{2,4}(-[a-z]+)+-[1-9][0-9]?").fullmatch

_ROLE_SOURCES = {
    "assume-role",
    "assume-role-with-web-identity",
    "sso",
    "container-role",
    "iam-role",
}
_ROLE_VARIABLES = (
    "AWS_ROLE_ARN",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT",
)


def look_up(profile: str | None, environment: Environment, regions: Iterable[str]) -> Credentials:
    """`regions` are those of the clients that sign with the result. Raises `LookupFailed`."""
    session, observer, callers = None, ProviderObserver(), sys.exc_info()[1]
    try:
        with delay_fork(1):
            session = LightSession(profile, None, environment)
            _choose_sts_region(session, regions)
            chain = session.get_component("credential_provider")
            _apply(environment, chain, profile)
            observer.attach(session, chain)
            if found := chain.load_credentials():
                return _credentials_of(found)._replace(role=_role_of(found, session, environment))
        if observer.metadata_trouble:
            raise botocore.exceptions.CredentialRetrievalError(
                provider="iam-role", error_msg=f"unavailable ({observer.metadata_trouble})"
            )
        raise botocore.exceptions.NoCredentialsError
    except Exception as error:
        raise_wrapped_interrupt(error, callers)
        drop_tracebacks(error, callers)
        raise LookupFailed(error, observer.classify(error)) from None
    finally:
        if session:
            session.__dict__.clear()  # its parts point back at it, which would need the collector


def _choose_sts_region(session: LightSession, regions: Iterable[str]) -> None:
    """A client's region, as in boto3, unless only the configured one is a region of AWS."""
    known = [region for region in [*regions, session.get_config_variable("region")] if region]
    if known:
        session.set_config_variable("region", next(filter(_is_aws_region, known), known[0]))


def _apply(environment: Environment, chain: Any, profile: str | None) -> None:
    """For the providers that read `os.environ` past the session. Keys alone still come from it."""
    variables = environment.variables()
    compat.CONTAINER_VARIABLES.set(chain.get_provider("container-role"), variables)
    if variables.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        compat.INSTANCE_DISABLED.set(chain.get_provider("iam-role"), True)
    if profile is None:  # otherwise botocore ignores the variables
        web = chain.get_provider("assume-role-with-web-identity")
        compat.WEB_IDENTITY_VARIABLE.set(web, lambda key: variables.get(f"AWS_{key.upper()}"))
    if not environment.had_keys and chain.providers[0].METHOD == "env":
        # Keys that were set later may be another account's, so they are the last resort.
        later = chain.providers.pop(0)
        if not environment.profile:
            chain.providers.append(later)


def _role_of(found: Any, session: LightSession, environment: Environment) -> str:
    """The settings that chose the role, or "" if they do not tell whose the keys are.

    Each rank that assumes a role gets keys of its own, and all of them see the same objects.
    """
    if found.method not in _ROLE_SOURCES:
        return ""
    variables = environment.variables()
    named = [variables.get(name) for name in _ROLE_VARIABLES]
    settings = ascii([found.method, sorted(session.get_scoped_config().items()), named])
    return hashlib.sha256(settings.encode()).hexdigest()


def _credentials_of(found: Any) -> Credentials:
    expires = isinstance(found, botocore.credentials.RefreshableCredentials)
    # The public call would fetch short-lived keys a second time.
    frozen = (expires and compat.FROZEN.get(found)) or found.get_frozen_credentials()
    now, expiry = time.time(), expires and compat.EXPIRY.get(found)
    return Credentials(
        *cleaned(frozen.access_key, frozen.secret_key, frozen.token),
        getattr(frozen, "account_id", None),
        found.method,
        now,
        *(schedule(now, expiry.timestamp()) if expiry else ()),
    )
