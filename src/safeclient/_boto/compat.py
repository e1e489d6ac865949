"""Every private name of botocore and urllib3 that we use. Each is checked as it is used."""

import logging
from typing import Any, NamedTuple

import botocore
import urllib3

from safeclient._errors import SafeClientError

_warned_of: set[str] = set()


class PrivateName(NamedTuple):
    path: str
    loss: str | None = None  # what happens without it, or None if nothing can work

    def get(self, owner: Any) -> Any:
        """None where an optional name is gone."""
        return getattr(*found) if (found := self._locate(owner)) else None

    def set(self, owner: Any, value: Any) -> None:
        """Replace an attribute, or override a method."""
        if found := self._locate(owner):
            setattr(*found, value)

    def _locate(self, value: Any) -> tuple[Any, str] | None:
        for name in self.path.split("."):
            if not hasattr(value, name):
                self._report(name)
                return None
            owner, value = value, getattr(value, name)
        return owner, name

    def _report(self, name: str) -> None:
        versions = f"botocore {botocore.__version__} with urllib3 {vars(urllib3)['__version__']}"
        advice = "Upgrade safeclient, or install an older boto3"
        if self.loss is None:
            raise SafeClientError(f"{versions} has no {name}, which safeclient needs. {advice}")
        if name not in _warned_of:
            _warned_of.add(name)
            log = logging.getLogger("safeclient")
            log.warning("%s has no %s, so %s. %s", versions, name, self.loss, advice)


# Of a session
CREDENTIALS = PrivateName("_credentials")
REGISTER_INTERNAL = PrivateName("_register_internal_component")
CHOOSE_ENDPOINT = PrivateName("_add_configured_endpoint_provider")

# Of a client
POOL_CLASSES = PrivateName("_endpoint.http_session._pool_classes_by_scheme")
POOLS = PrivateName("_endpoint.http_session._manager.pools", "reads in a signal handler may hang")
SIGNS_WITH = PrivateName("_request_signer._credentials", "a client may miss renewed credentials")

# Of a connection's class
MEANS_CONTINUE = PrivateName("_is_100_continue_status", "an upload may stall after a 103 reply")

# Of refreshable credentials, and of the providers in the credential chain
FROZEN = PrivateName("_frozen_credentials", "short-lived credentials are fetched twice")
EXPIRY = PrivateName("_expiry_time", "credentials are renewed only once a server refuses them")
_UNMANAGED = "a credential source may follow later changes of variables, or not be retried"
CONTAINER_VARIABLES = PrivateName("_environ", _UNMANAGED)
CONTAINER_HTTP = PrivateName("_fetcher._session", _UNMANAGED)
INSTANCE_DISABLED = PrivateName("_role_fetcher._disabled", _UNMANAGED)
INSTANCE_HTTP = PrivateName("_role_fetcher._session", _UNMANAGED)
WEB_IDENTITY_VARIABLE = PrivateName("_get_env_config", _UNMANAGED)
SOURCE_PROFILE_BUILDER = PrivateName("_profile_provider_builder", _UNMANAGED)
START_PROCESS = PrivateName("_popen", _UNMANAGED)
