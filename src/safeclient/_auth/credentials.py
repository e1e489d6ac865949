"""What a lookup gives, or how it fails, for any cloud. A bearer token is one without keys."""

from typing import NamedTuple

from safeclient._errors import CredentialsError
from safeclient._http.retry import RetryPolicy

PERMANENT = RetryPolicy(tries=1)
UNCLEAR = RetryPolicy(tries=5, first_pause=0.2)
TRANSIENT = RetryPolicy(first_pause=0.2)

_LONGEST_LEAD = 15 * 60
# Keys that look expired on arrival may be good: our clock can be the one that is wrong.
_SECONDS_TO_TRUST_EXPIRED = 5.0


class LookupFailed(Exception):
    def __init__(self, error: BaseException, policy: RetryPolicy) -> None:
        super().__init__(str(error))
        self.error, self.policy = error, policy


class Credentials(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None = None
    account_id: str | None = None
    source: str = "explicit"
    found_at: float = 0.0
    refresh_at: float = float("inf")
    usable_until: float = float("inf")
    role: str = ""  # whose keys these are, where the keys rotate

    def __repr__(self) -> str:
        return f"<credentials from {self.source}>"

    @property
    def are_from_file(self) -> bool:
        return self.source in {"shared-credentials-file", "config-file"}

    @property
    def identity(self) -> str:
        return self.role or self.access_key

    def following(self, old: "Credentials | None") -> "Credentials":
        """A helper program does not say whose its keys are, so its first stand for later ones."""
        if old and old.source == self.source == "custom-process":
            return self._replace(role=old.identity)
        return self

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
