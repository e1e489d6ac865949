"""One run of botocore's credential chain, from scratch.

Nothing is kept from one run to the next: botocore's refreshers hold locks and connections that a
forked child must not inherit, and never notice that a file or variable was rewritten.
"""

import re
import time
from typing import Any, NamedTuple

import botocore.exceptions

from safeclient._errors import CredentialsError
from safeclient._fork import delay_fork
from safeclient._sessions.light_session import LightSession

_LONGEST_LEAD = 15 * 60
# Keys that look expired on arrival may be good: our clock can be the one that is wrong.
_SECONDS_TO_TRUST_EXPIRED = 5.0
_TRANSIENT = re.compile(
    r"throttl|too ?many|rate ?(limit|exceed)|slow ?down|unavailable|timed? ?out"
    r"|internal ?(server)? ?(error|fail)|connect|\b(429|50[0234])\b",
    re.IGNORECASE,
)


class Keys(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None = None
    account_id: str | None = None
    source: str = "explicit"
    found_at: float = 0.0
    refresh_at: float = float("inf")
    usable_until: float = float("inf")

    def __repr__(self) -> str:
        return f"<keys from {self.source}>"

    def same_secret(self, other: "Keys") -> bool:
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


def look_up(profile: str | None, region: str | None) -> Keys:
    """Raises whatever botocore raises, and `NoCredentialsError` where the chain finds nothing."""
    with delay_fork(1):
        session = LightSession(profile, region)
        chain = session.get_component("credential_provider")
        troubles = _watch_instance_metadata(chain)
        found = chain.load_credentials()
        if found is None:
            if troubles:
                raise botocore.exceptions.CredentialRetrievalError(
                    provider="iam-role", error_msg=f"unavailable ({troubles[-1]})"
                )
            raise botocore.exceptions.NoCredentialsError
        # The public call would fetch short-lived keys a second time.
        frozen = getattr(found, "_frozen_credentials", None) or found.get_frozen_credentials()
    now, expiry = time.time(), getattr(found, "_expiry_time", None)
    return Keys(
        *cleaned(frozen.access_key, frozen.secret_key, frozen.token),
        getattr(frozen, "account_id", None),
        found.method,
        now,
        *(schedule(now, expiry.timestamp()) if expiry else ()),
    )


def is_transient(error: BaseException) -> bool:
    """Sources report in prose, such as a helper program's stderr, so the words have to tell."""
    return bool(_TRANSIENT.search(str(error)))


def _watch_instance_metadata(chain: Any) -> list[str]:
    """botocore reports a busy metadata service as "no credentials", so note the signs of one."""
    troubles: list[str] = []
    has_answered = False
    http = chain.get_provider("iam-role")._role_fetcher._session
    send = http.send

    def send_and_note(request: Any) -> Any:
        nonlocal has_answered
        try:
            response = send(request)
        except botocore.exceptions.ReadTimeoutError:
            if has_answered:  # otherwise this may not be an instance at all
                troubles.append("timed out")
            raise
        has_answered = True
        if response.status_code == 429 or response.status_code >= 500:
            troubles.append(f"HTTP {response.status_code}")
        return response

    http.send = send_and_note
    return troubles
