"""s3fs's options, as a fetcher's. Each is honoured, refused, or logged as changing no result."""

import dataclasses
import functools
import hashlib
import logging
import urllib.parse
from collections.abc import Mapping
from typing import Any

import botocore.utils

from safeclient._backends.base import COPIED_HEADERS, WriteOptions
from safeclient._backends.s3.direct import RARE_PARAMETERS
from safeclient._backends.s3.url import is_s3
from safeclient._backends.stores import scheme_of, shown
from safeclient._boto.environment import Environment
from safeclient._concurrency.thread_pool import MOST_THREADS
from safeclient._errors import InvalidArgumentError
from safeclient._fetcher.any_store import Fetcher
from safeclient._fetcher.base import requests_of, writes_of
from safeclient._fetcher.s3 import S3Fetcher, endpoint_of, name_of_keys, with_keys_named
from safeclient._fetcher.writes import ObjectOptions, combined, header_value
from safeclient._util.arguments import check_optional
from safeclient._util.lru import LRUCache

BUCKET_ACLS = ("private", "public-read", "public-read-write", "authenticated-read")
OBJECT_ACLS = (*BUCKET_ACLS, "aws-exec-read", "bucket-owner-read", "bucket-owner-full-control")

_KEYS = "aws_access_key_id", "aws_secret_access_key", "aws_session_token"
# They tune s3fs's blocks, caches, pools and retries. Libraries pass them, so none is refused.
_TUNING = {
    *("asynchronous", "loop", "batch_size", "max_concurrency", "auto_mkdir", "cache_regions"),
    *("block_size", "blocksize", "cache_type", "cache_options", "fill_cache", "max_gap", "size"),
    *("default_block_size", "default_cache_type", "default_fill_cache", "chunksize"),
    *("use_listings_cache", "listings_expiry_time", "max_paths", "skip_instance_cache"),
    *("local_expiry_check", "config_kwargs.max_pool_connections", "config_kwargs.retries"),
    *("config_kwargs.connect_timeout", "config_kwargs.tcp_keepalive"),
    *("config_kwargs.user_agent_extra", "client_kwargs.trust_env"),
    *("client_kwargs.requote_redirect_url", "encoding", "errors"),  # which datasets adds
}
# They change no result of a call that reads, lists or removes.
_HARMLESS = {"refresh", "expand_info", "cache_blocks", "concurrency", "newline", "autocommit"}
_ALREADY_SO: dict[str, list[object]] = {
    **{name: [False, ""] for name in ("acl", "ACL", "preserve_etag", "version_id")},
    "ChecksumAlgorithm": ["CRC32"],
    "config_kwargs.signature_version": ["s3v4", "v4"],
}
_HEADERS = {header.title().replace("-", ""): header for header in COPIED_HEADERS}
_ONLY_FOR_S3 = {"ACL", "Expires", *RARE_PARAMETERS}
# A write's options that a fetcher has no argument for. They keep botocore's names.
_BEYOND_A_FETCHER = {*_HEADERS, *_ONLY_FOR_S3}
_OF_AN_OBJECT = {
    **{name: name for name in (*ObjectOptions.__annotations__, *_BEYOND_A_FETCHER)},
    "acl": "ACL",
    "ContentType": "content_type",
    "StorageClass": "storage_class",
    "ServerSideEncryption": "encryption",
    "SSEKMSKeyId": "kms_key_id",
    "Metadata": "metadata",
    "Tagging": "tags",
}
_REQUEST_CHECKSUMS = "AWS_REQUEST_CHECKSUM_CALCULATION"
_RESPONSE_CHECKSUMS = "AWS_RESPONSE_CHECKSUM_VALIDATION"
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
    "config_kwargs.request_checksum_calculation": _REQUEST_CHECKSUMS,
    "config_kwargs.response_checksum_validation": _RESPONSE_CHECKSUMS,
}
_NESTED = {"client_kwargs", "config_kwargs", "config_kwargs.s3", "s3_additional_kwargs"}
_BY_BOTO3 = "use safeclient.client('s3'), which takes all of boto3's arguments"
_ADVICE = {
    "session": "pass profile, or key and secret",
    "profile_name": "write profile=",
    "region_name": "write client_kwargs={'region_name': ...}",
    "client_kwargs.config": "pass its settings as config_kwargs",
    "config_kwargs.proxies": "set HTTPS_PROXY",
    "config_kwargs.signature_version": "leave it out, since only version 4 is signed",
    "config_kwargs.use_fips_endpoint": "set AWS_USE_FIPS_ENDPOINT",
    "config_kwargs.use_dualstack_endpoint": "set AWS_USE_DUALSTACK_ENDPOINT",
    "config_kwargs.s3.use_accelerate_endpoint": "set it under `s3 =` in your AWS profile",
    "ChecksumAlgorithm": "leave it out, since every upload has a CRC32",
    "IfNoneMatch": "to write only a new object, use the mode 'xb' or mode='create'",
    "preserve_etag": "leave it out, and compare sizes or contents",
    "ACL": "write acl=",
    "data": "use pipe_file(path, data)",
    "outfile": "use get_file(path, outfile=file)",
    **dict.fromkeys(["version_id", "VersionId"], "end a source's path in ?versionId=ID"),
    "versions": "use ls(path, versions=True) or find(path, versions=True)",
    **dict.fromkeys(["requester_pays", "RequestPayer"], "make the filesystem with requester_pays"),
}

_log = logging.getLogger("safeclient")
_derived: LRUCache[S3Fetcher] = LRUCache(16)


def fetcher_with(
    base: S3Fetcher, options: Mapping[str, Any], scheme: str
) -> tuple[S3Fetcher, dict[str, Any]]:
    """The fetcher, and the options for every write that it has no argument for.

    Fetchers are kept, since libraries make a filesystem for each file that they open.
    """
    flat = _flattened(options)
    is_unsigned = flat.get("config_kwargs.signature_version") is botocore.UNSIGNED
    if is_unsigned or (scheme == "gs" and flat.get("token") == "anon"):
        del flat["config_kwargs.signature_version" if is_unsigned else "token"]
        flat["anon"] = True
    if scheme == "hf" and "endpoint" in flat:  # datasets names the one that we use too
        ours = requests_of(base).backend_for("hf://").name
        if str(flat["endpoint"]).rstrip("/") == ours:
            del flat["endpoint"]
    changes = _translated(flat, _OF_S3 if scheme == "s3" else _OF_ANY_STORE, scheme)
    if scheme not in {"s3", "gs"} and changes.get("requester_pays"):
        note_unused("requester_pays")
    defaults = {name: changes.pop(name) for name in _BEYOND_A_FETCHER & changes.keys()}
    if defaults:
        write_options("s3://", WriteOptions(), {}, defaults)  # refuses a bad value now
    if not changes:
        return base, defaults
    digest = hashlib.sha256(ascii(sorted(changes.items())).encode()).digest()
    return _derived.get((base, digest), lambda: _derive(base, changes)), defaults


def object_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of one write."""
    return _translated(
        {k.removeprefix("s3_additional_kwargs."): v for k, v in _flattened(options).items()},
        _OF_AN_OBJECT,
    )


def fit_a_fetcher(options: Mapping[str, Any]) -> bool:
    """Whether `fetcher.put` takes all of these `object_options`."""
    return _BEYOND_A_FETCHER.isdisjoint(options)


def write_options(
    url: str,
    fetchers: WriteOptions,
    filesystems: Mapping[str, Any],
    given: Mapping[str, Any],
    overwrite: bool = True,
) -> WriteOptions:
    """The `object_options` that are `given`, over the fetcher's and the filesystem's defaults."""
    if scheme_of(url) in {"", "file"}:  # a local file has none of these
        filesystems = {}
    if overwrite and not (given or filesystems):
        return fetchers
    chosen = {**filesystems, **given}
    headers = {_HEADERS[k]: header_value(k, chosen.pop(k)) for k in _HEADERS.keys() & chosen}
    of_s3 = {name: _checked(name, chosen.pop(name)) for name in _ONLY_FOR_S3 & chosen.keys()}
    if of_s3 and not is_s3(url):
        raise InvalidArgumentError(
            f"the option {min(of_s3)!r} is only for S3: leave it out for {shown(url)!r}"
        )
    options = combined(fetchers, chosen, overwrite)
    return options._replace(copied_headers=headers or None, s3_parameters=of_s3 or None)


def _checked(name: str, value: Any) -> Any:
    if name == "ACL":
        return check_acl(value, OBJECT_ACLS)
    if name in {"Expires", "ObjectLockRetainUntilDate"}:
        try:
            return botocore.utils.parse_to_aware_datetime(value)
        except (ValueError, TypeError, RuntimeError):
            raise InvalidArgumentError(f"{name} must be a datetime: {value!r}") from None
    return value if name == "BucketKeyEnabled" else header_value(name, value)


def check_acl(acl: Any, choices: tuple[str, ...]) -> str:
    if acl not in choices:
        raise InvalidArgumentError(f"the ACL must be one of {', '.join(choices)}: {acl!r}")
    return str(acl)


def check_batch_size(size: Any) -> int | None:
    """fsspec writes -1 for no limit."""
    if size is None:
        return None
    if not isinstance(size, int) or (size < 1 and size != -1):
        raise InvalidArgumentError(f"batch_size must be a positive number, or -1: {size!r}")
    return MOST_THREADS if size == -1 else min(size, MOST_THREADS)


def check_unused(options: Mapping[str, Any], may_be_for_writing: bool = True) -> None:
    """Refuse any further argument that could change a read, a listing or a removal.

    Libraries pass a write's options to reads too. A call that changes something refuses them.
    """
    for name, value in _flattened(options).items() if options else ():
        if value is False or (isinstance(value, str) and not value) or name in _HARMLESS:
            continue
        is_for_writing = name.removeprefix("s3_additional_kwargs.") in _OF_AN_OBJECT
        if not ((is_for_writing and may_be_for_writing) or name in _TUNING):
            raise _refusal(name)
        note_unused(name)


@functools.cache  # once for each
def note_unused(name: str) -> None:
    _log.info("the filesystem does not use the option %r here, which changes no result", name)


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
            nested = value.to_kwargs() if hasattr(value, "to_kwargs") else value  # s3fs's SSEParams
            flat |= _flattened(check_optional(path, nested, Mapping, "a dict") or {}, f"{path}.")
        elif value is not None:
            flat[path] = value
    return flat


def _translated(
    flat: dict[str, Any], names: Mapping[str, str], scheme: str = "s3"
) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in flat.items():
        if value in _ALREADY_SO.get(name.removeprefix("s3_additional_kwargs."), ()):
            continue
        if name in _TUNING:
            note_unused(name)
            continue
        if name not in names:
            raise _refusal(name, scheme)
        if name.endswith("Tagging") and isinstance(value, str):
            value = dict(urllib.parse.parse_qsl(value, keep_blank_values=True))
        value = value == "requester" if name.endswith("RequestPayer") else value
        if found.setdefault(names[name], value) != value:
            raise InvalidArgumentError(f"the option {name!r} contradicts another")
    return found


def _refusal(name: str, scheme: str = "s3") -> InvalidArgumentError:
    bare = name.removeprefix("s3_additional_kwargs.")
    advice = _ADVICE.get(bare, _BY_BOTO3 if bare[:1].isupper() else "leave it out")
    if scheme != "s3":
        advice = f"leave it out, since {scheme}:// is set up by the store's usual variables"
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
    switches = _checksum_switches(base, changes)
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
    derived: S3Fetcher
    if isinstance(base, Fetcher):
        derived = Fetcher(**arguments, ignore_signatures=state["ignore_signatures"])
    else:
        derived = S3Fetcher(**arguments)
    return with_keys_named(_with_switches(derived, switches), keys_name)


def _checksum_switches(base: S3Fetcher, changes: dict[str, Any]) -> dict[str, str]:
    """botocore's two, as the variables that set them. They are taken out of `changes`."""
    variables = dict(Environment.of(endpoint_of(base).settings.environment).values)
    switches = {}
    for name in _REQUEST_CHECKSUMS, _RESPONSE_CHECKSUMS:
        value = changes.pop(name, variables.get(name))
        if value is None:
            continue
        switches[name] = str(value).lower()
        if switches[name] not in {"when_supported", "when_required"}:
            raise InvalidArgumentError(
                f"{name[4:].lower()} must be when_supported or when_required: {value!r}"
            )
    return switches


def _with_switches(fetcher: S3Fetcher, switches: dict[str, str]) -> S3Fetcher:
    """A copy that works as if those variables had been set. Its pickles keep them."""
    if not switches:
        return fetcher
    state, other = fetcher.__getstate__(), object.__new__(type(fetcher))
    settings = state["settings"]
    variables = dict(settings["environment"].values) | switches
    settings["environment"] = dataclasses.replace(
        settings["environment"], values=frozenset(variables.items())
    )
    if _RESPONSE_CHECKSUMS in switches:
        settings["checksums"] = switches[_RESPONSE_CHECKSUMS] == "when_supported"
    other.__setstate__(state)
    return other
