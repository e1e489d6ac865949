"""A client proxy's arguments, kept as a pickle with the secrets beside it and not inside."""

import hashlib
import io
import pickle
from typing import Any, NamedTuple

import botocore

from safeclient._boto import given_secrets
from safeclient._errors import InvalidArgumentError

KEYS = "aws_access_key_id", "aws_secret_access_key", "aws_session_token"
POSITIONAL = "region_name", "api_version", "use_ssl", "verify", "endpoint_url", *KEYS, "config"
_UNSIGNED = "unsigned"  # botocore knows this value by its identity, which a pickle would lose


class _Keys(NamedTuple):
    key_id: Any
    secret_key: Any
    token: Any


class Arguments(NamedTuple):
    pickled: bytes
    secrets: dict[str, Any]
    """By name. None for one that a stored pickle has left out."""
    server: str | None

    @classmethod
    def of(
        cls, service_name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> "Arguments":
        named = dict(zip(POSITIONAL, arguments, strict=False))
        if twice := named.keys() & keywords.keys():
            raise TypeError(f"client() got multiple values for argument {min(twice)!r}")
        if len(arguments) > len(POSITIONAL):
            raise TypeError(f"client() takes at most {len(POSITIONAL) + 1} positional arguments")
        named |= keywords
        keys = _Keys(*(named.pop(name, None) for name in KEYS))
        contents = service_name, dict(sorted(named.items())), keys if any(keys) else tuple(keys)
        pickled = io.BytesIO()
        pickler = _Pickler(pickled)
        try:
            pickler.dump(contents)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise InvalidArgumentError(f"a client's arguments must be picklable: {error}") from None
        server = named.get("endpoint_url")
        if server and given_secrets.has_password(server):
            server = given_secrets.name_of(server)
        return cls(pickled.getvalue(), pickler.secrets, server)

    def __repr__(self) -> str:
        return f"<arguments for {self.service_name}>"

    @property
    def service_name(self) -> str:
        unpickler = _Unpickler(self.pickled, dict.fromkeys(self.secrets))
        return str(unpickler.load()[0])

    def digest(self) -> bytes:
        return hashlib.sha256(self.pickled + ascii(self.secrets).encode()).digest()

    def secrets_at_hand(self) -> dict[str, Any]:
        return {
            name: secret or given_secrets.at_hand(name, self.server)
            for name, secret in self.secrets.items()
        }

    def load(self) -> tuple[str, dict[str, Any]]:
        """The service's name and the keywords. Raises if a secret is not at hand."""
        secrets = {
            name: secret or given_secrets.required(name, self.server)
            for name, secret in self.secrets.items()
        }
        service_name, named, keys = _Unpickler(self.pickled, secrets).load()
        return service_name, named | dict(zip(KEYS, keys, strict=True))


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.secrets: dict[str, Any] = {}

    def persistent_id(self, value: Any) -> str | None:
        if value is botocore.UNSIGNED:
            return _UNSIGNED
        if isinstance(value, _Keys):
            value = tuple(value)
        elif not (isinstance(value, str) and given_secrets.has_password(value)):
            return None
        name = given_secrets.name_of(value)
        self.secrets[name] = value
        return name


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, secrets: dict[str, Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._secrets = secrets

    def persistent_load(self, name: str) -> Any:
        return botocore.UNSIGNED if name == _UNSIGNED else self._secrets[name]
