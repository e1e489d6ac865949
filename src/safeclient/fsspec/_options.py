"""s3fs's options, as a fetcher's. One that would change what happens is honoured or refused."""

import hashlib
import urllib.parse
from collections.abc import Mapping
from typing import Any

import botocore

from safeclient._errors import InvalidArgumentError
from safeclient._fetcher.any_store import Fetcher
from safeclient._fetcher.base import requests_of, writes_of
from safeclient._fetcher.s3 import S3Fetcher, endpoint_of, name_of_keys, with_keys_named
from safeclient._fetcher.writes import ObjectOptions
from safeclient._util.arguments import check_optional
from safeclient._util.lru import LRUCache

_KEYS = "aws_access_key_id", "aws_secret_access_key", "aws_session_token"
# Of s3fs's blocks, caches, pools and event loop.
_IGNORED = {
    *("asynchronous", "loop", "batch_size", "max_concurrency", "auto_mkdir", "cache_regions"),
    *("block_size", "cache_type", "cache_options", "fill_cache", "size", "local_expiry_check"),
    *("default_block_size", "default_cache_type", "default_fill_cache", "chunksize"),
    *("use_listings_cache", "listings_expiry_time", "max_paths", "skip_instance_cache"),
    *("config_kwargs.max_pool_connections", "config_kwargs.retries"),
    *("config_kwargs.connect_timeout", "config_kwargs.tcp_keepalive"),
    *("config_kwargs.user_agent_extra", "client_kwargs.trust_env"),
    *("client_kwargs.requote_redirect_url", "encoding", "errors"),  # which datasets adds
}
# They change no result of a call that reads, lists or removes.
_HARMLESS = {"refresh", "expand_info", "cache_blocks", "concurrency", "newline", "autocommit"}
_ALREADY_SO: dict[str, list[object]] = {
    "version_aware": [False],
    "acl": [False, ""],
    "config_kwargs.signature_version": ["s3v4", "v4"],
    "config_kwargs.request_checksum_calculation": ["when_supported"],
    "config_kwargs.response_checksum_validation": ["when_supported"],
}
_OF_AN_OBJECT = {
    **{name: name for name in ObjectOptions.__annotations__},
    "ContentType": "content_type",
    "StorageClass": "storage_class",
    "ServerSideEncryption": "encryption",
    "SSEKMSKeyId": "kms_key_id",
    "Metadata": "metadata",
    "Tagging": "tags",
}
_OF_ANY_STORE = {"anon": "anonymous", "requester_pays": "requester_pays"}
_OF_S3 = {
    **_OF_ANY_STORE,
    **dict(zip(("key", "secret", "token"), _KEYS, strict=True)),
    **dict(zip(("username", "password"), _KEYS, strict=False)),
    **{name: name for name in ("profile", "endpoint_url", "use_ssl")},
    **{name: name for name in ("pickle_keys", "withheld_keys")},
    **{f"client_kwargs.{name}": name for name in (*_KEYS, "endpoint_url", "verify", "use_ssl")},
    **{f"s3_additional_kwargs.{theirs}": ours for theirs, ours in _OF_AN_OBJECT.items()},
    "s3_additional_kwargs.RequestPayer": "requester_pays",
    "client_kwargs.region_name": "region",
    "config_kwargs.region_name": "region",
    "config_kwargs.read_timeout": "timeout",
    "config_kwargs.s3.addressing_style": "addressing_style",
}
_NESTED = {"client_kwargs", "config_kwargs", "config_kwargs.s3", "s3_additional_kwargs"}
_ADVICE = {
    "session": "pass profile, or key and secret",
    "config_kwargs.proxies": "set HTTPS_PROXY",
    "config_kwargs.request_checksum_calculation": "set AWS_REQUEST_CHECKSUM_CALCULATION",
    "config_kwargs.response_checksum_validation": "set AWS_RESPONSE_CHECKSUM_VALIDATION",
}

_derived: LRUCache[S3Fetcher] = LRUCache(16)


def fetcher_with(base: S3Fetcher, options: Mapping[str, Any], scheme: str) -> S3Fetcher:
    """Kept, since libraries make a filesystem for each file that they open."""
    flat = _flattened(options)
    is_unsigned = flat.get("config_kwargs.signature_version") is botocore.UNSIGNED
    if is_unsigned or (scheme == "gs" and flat.get("token") == "anon"):
        del flat["config_kwargs.signature_version" if is_unsigned else "token"]
        flat["anon"] = True
    if scheme == "hf" and "endpoint" in flat:  # datasets names the one that we use too
        ours = requests_of(base).backend_for("hf://").name
        if str(flat["endpoint"]).rstrip("/") == ours:
            del flat["endpoint"]
    if not (changes := _translated(flat, _OF_S3 if scheme == "s3" else _OF_ANY_STORE)):
        return base
    digest = hashlib.sha256(ascii(sorted(changes.items())).encode()).digest()
    return _derived.get((base, digest), lambda: _derive(base, changes))


def object_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of one write."""
    return _translated(
        {k.removeprefix("s3_additional_kwargs."): v for k, v in _flattened(options).items()},
        _OF_AN_OBJECT,
    )


def check_unused(options: Mapping[str, Any]) -> None:
    """Refuse any further argument that could change a read, a listing or a removal."""
    for name, value in _flattened(options).items() if options else ():
        is_for_writing = name.removeprefix("s3_additional_kwargs.") in _OF_AN_OBJECT
        is_unset = value is False or (isinstance(value, str) and not value)
        if not (is_unset or is_for_writing or name in _IGNORED or name in _HARMLESS):
            raise _refusal(name)


def without_keys(options: Mapping[str, Any]) -> dict[str, Any]:
    public = {name: value for name, value in options.items() if _OF_S3.get(name) not in _KEYS}
    if options.get("token") == "anon":  # gcsfs's way to ask for no credentials
        public["token"] = options["token"]
    if nested := public.get("client_kwargs"):
        public["client_kwargs"] = {name: nested[name] for name in nested if name not in _KEYS}
    return public


def _flattened(options: Mapping[str, Any], above: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in options.items():
        if (path := f"{above}{name}") in _NESTED:
            flat |= _flattened(check_optional(path, value, Mapping, "a dict") or {}, f"{path}.")
        elif value is not None:
            flat[path] = value
    return flat


def _translated(flat: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in flat.items():
        if name in _IGNORED or value in _ALREADY_SO.get(name, ()):
            continue
        if name not in names:
            raise _refusal(name)
        if name.endswith("Tagging") and isinstance(value, str):
            value = dict(urllib.parse.parse_qsl(value, keep_blank_values=True))
        value = value == "requester" if name.endswith("RequestPayer") else value
        if found.setdefault(names[name], value) != value:
            raise InvalidArgumentError(f"the option {name!r} contradicts another")
    return found


def _refusal(name: str) -> InvalidArgumentError:
    advice = _ADVICE.get(name, "leave it out")
    return InvalidArgumentError(
        f"safeclient's filesystem cannot honour the option {name!r}: {advice}"
    )


def _derive(base: S3Fetcher, changes: dict[str, Any]) -> S3Fetcher:
    settings, state = endpoint_of(base).settings, base.__getstate__()
    kept = "endpoint_url region requester_pays direct addressing_style cache_namespace"
    arguments = {name: getattr(settings, name) for name in kept.split()}
    arguments |= {"timeout": requests_of(base).timeout, "cache": base.cache}
    arguments["pickle_keys"] = state["pickle_keys"]
    arguments |= {name: getattr(writes_of(base).defaults, name) for name in state["options"]}
    if settings.verify is not True:
        arguments["verify"] = settings.verify
    if "profile" in changes:  # which brings its own, unless the base's were its user's choice
        unchosen = endpoint_of(Fetcher(profile=settings.profile)).settings
        for name in "endpoint_url", "region", "verify":
            if getattr(settings, name) == getattr(unchosen, name):
                arguments[name] = None
    changes = dict(changes)
    keys_name = changes.pop("withheld_keys", None)  # from `to_dict`
    if changes.get("anonymous"):  # as in s3fs, it wins over keys
        changes = {name: value for name, value in changes.items() if name not in _KEYS}
        keys_name = None
    elif not keys_name and not changes.keys() & {"profile", *_KEYS}:
        arguments |= {"profile": settings.profile, "anonymous": settings.anonymous}
        keys_name = name_of_keys(base)
    arguments |= changes
    if not arguments.pop("use_ssl", True) and not arguments["endpoint_url"]:
        raise InvalidArgumentError("use_ssl=False needs an endpoint_url that starts with http://")
    if isinstance(base, Fetcher):
        derived = Fetcher(**arguments, ignore_signatures=state["ignore_signatures"])
        return with_keys_named(derived, keys_name)
    return with_keys_named(S3Fetcher(**arguments), keys_name)
