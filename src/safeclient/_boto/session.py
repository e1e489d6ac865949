"""A botocore session that shares its service models with all others: 0.6 MiB, not 12.5.

Invariants:
- Sessions and clients are built one at a time, since botocore's caches have no locks, and a fork
  waits for the build, since it imports modules.
- A build never waits for credentials: a credential lookup builds clients too.
"""

import base64
import functools
import sys
from collections.abc import Callable
from typing import Any

import boto3
import botocore.errorfactory
import botocore.loaders
import botocore.session
from botocore import configprovider

from safeclient._boto import compat
from safeclient._boto.causes import raise_wrapped_interrupt
from safeclient._boto.connections import use_safe_connections
from safeclient._boto.environment import Environment
from safeclient._concurrency.fork import ProcessLocal, delay_fork
from safeclient._concurrency.setup_lock import SetupLock

_build_lock = ProcessLocal(SetupLock)
_loader = functools.cache(botocore.loaders.create_loader)
# One factory, so that `except s3.exceptions.NoSuchKey` catches what another thread raised.
_exceptions = botocore.errorfactory.ClientExceptionsFactory()


def _guarded(build: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(build)
    def run(*arguments: Any, **keywords: Any) -> Any:
        with delay_fork(20):
            return _build_lock.get().run(lambda: build(*arguments, **keywords))

    return run


class LightSession(botocore.session.Session):  # type: ignore[misc]
    @_guarded
    def __init__(
        self, profile: str | None, region: str | None = None, environment: Environment | None = None
    ) -> None:
        """With no `environment`, the session reads `os.environ` as it goes, as boto3's do."""
        super().__init__(profile=profile)
        self.variables = environment.variables() if environment else None
        if environment:
            self._read_from_variables()
        if region:
            self.set_config_variable("region", region)
        self.register_component("data_loader", _loader(self.get_config_variable("data_path")))
        # The default is a method of the parser: a reference cycle for each response.
        parsers = self.get_component("response_parser_factory")
        parsers.set_parser_defaults(blob_parser=base64.b64decode)
        self.register("response-received", _stop_at_interrupt)
        compat.REGISTER_INTERNAL.get(self)("exceptions_factory", _exceptions)
        compat.CHOOSE_ENDPOINT.set(self, self.choose_endpoint)

    def _read_from_variables(self) -> None:
        chain = configprovider.ConfigChainFactory(self, self.variables).create_config_chain

        def chains(table: dict[str, Any]) -> dict[str, Any]:
            return {name: chain(name, env, key, *rest) for name, (key, env, *rest) in table.items()}

        s3 = chains(configprovider.DEFAULT_S3_CONFIG_VARS)
        providers = chains(configprovider.BOTOCORE_DEFAUT_SESSION_VARIABLES)
        providers["s3"] = configprovider.SectionConfigProvider("s3", self, s3)
        for name, provider in providers.items():
            self.get_component("config_store").set_config_provider(name, provider)

    def choose_endpoint(self, client_name: str, config_store: Any) -> None:
        provider = configprovider.ConfiguredEndpointProvider(
            self.full_config, self.get_scoped_config(), client_name, self.variables
        )
        config_store.set_config_provider("endpoint_url", provider)

    @_guarded
    def create_client(self, *arguments: Any, **keywords: Any) -> Any:
        client = super().create_client(*arguments, **keywords)
        _ = client.exceptions  # made on first use, which must not race
        use_safe_connections(client)
        return client

    @_guarded
    def wrap(self) -> boto3.Session:
        session = boto3.Session(botocore_session=self)
        # boto3 has just appended its own folder to the shared loader again.
        paths = self.get_component("data_loader").search_paths
        paths[:] = dict.fromkeys(paths)
        return session


def _stop_at_interrupt(exception: Exception | None, **_: object) -> None:
    """botocore takes an alarm's `TimeoutError` for the network's, and would send again."""
    raise_wrapped_interrupt(exception, sys.exc_info()[1])
