"""A botocore session that shares its service models with all others: 0.6 MiB, not 12.5.

Invariants:
- Sessions and clients are built one at a time, since botocore's caches have no locks, and a fork
  waits for the build, since it imports modules.
- A build never waits for credentials: a credential lookup builds clients too.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import boto3
import botocore.configprovider
import botocore.errorfactory
import botocore.loaders
import botocore.session

from safeclient._boto.connections import use_safe_connections
from safeclient._boto.environment import Environment
from safeclient._os.fork import ProcessLocal, delay_fork

_build_lock = ProcessLocal(threading.RLock)
_loaders: dict[str | None, Any] = {}
# One factory, so that `except s3.exceptions.NoSuchKey` catches what another thread raised.
_exceptions = botocore.errorfactory.ClientExceptionsFactory()


@contextlib.contextmanager
def _building() -> Iterator[None]:
    with delay_fork(20), _build_lock.get():
        yield


class LightSession(botocore.session.Session):  # type: ignore[misc]
    def __init__(
        self, profile: str | None, region: str | None = None, environment: Environment | None = None
    ) -> None:
        """With no `environment`, the session reads `os.environ` as it goes, as boto3's do."""
        self.variables = environment.variables() if environment else None
        with _building():
            super().__init__(profile=profile)
            if region:
                self.set_config_variable("region", region)
            data_path = self.get_config_variable("data_path")
            if data_path not in _loaders:
                _loaders[data_path] = botocore.loaders.create_loader(data_path)
            self.register_component("data_loader", _loaders[data_path])
            self._register_internal_component("exceptions_factory", _exceptions)

    def _register_config_store(self) -> None:
        super()._register_config_store()
        if self.variables is not None:
            providers, store = botocore.configprovider, self.get_component("config_store")
            factory = providers.ConfigChainFactory(self, self.variables)
            chains = functools.partial(providers._create_config_chain_mapping, factory)
            s3 = providers.SectionConfigProvider(
                "s3", self, chains(providers.DEFAULT_S3_CONFIG_VARS)
            )
            general = chains(providers.BOTOCORE_DEFAUT_SESSION_VARIABLES)
            for name, provider in (general | {"s3": s3}).items():
                store.set_config_provider(name, provider)

    def _add_configured_endpoint_provider(self, client_name: str, config_store: Any) -> None:
        provider = botocore.configprovider.ConfiguredEndpointProvider(
            self.full_config, self.get_scoped_config(), client_name, self.variables
        )
        config_store.set_config_provider("endpoint_url", provider)

    def create_client(self, *arguments: Any, **keywords: Any) -> Any:
        with _building():
            client = super().create_client(*arguments, **keywords)
            _ = client.exceptions  # made on first use, which must not race
        use_safe_connections(client)
        return client

    def wrap(self) -> boto3.Session:
        with _building():
            session = boto3.Session(botocore_session=self)
            # boto3 has just appended its own folder to the shared loader again.
            paths = self.get_component("data_loader").search_paths
            paths[:] = dict.fromkeys(paths)
        return session
