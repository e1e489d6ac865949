"""Where stored pickles look for what has since been moved or renamed."""

import functools
import pkgutil
import sys
import types
from collections.abc import Callable

# For each old module, its old names and what they are now.
_MOVED = {
    "_fetcher.fetcher": {"S3Fetcher": ":S3Fetcher", "download_file": ":download_file"},
    "_fetcher.objects": {"ObjectInfo": ":ObjectInfo"},
    "_s3.meter": {"FetcherStats": ":FetcherStats"},
    "_s3.settings": {"Settings": "._backends.s3.settings:Settings"},
    "_sessions.credentials": {"shared_credentials": "._boto.credentials:shared_credentials"},
    "_sessions.lookup": {"Keys": "._auth.credentials:Credentials"},
    "_sessions.registry": {"get_session": ":get_session"},
    "_sessions.stand_in": {
        "client": ":client",
        "_Client": "._boto.client_proxy:_ClientProxy",
        "_Method": "._boto.client_proxy:_MethodProxy",
        "_Product": "._boto.client_proxy:_HelperProxy",
        "_unsigned": "._boto.client_proxy:_unsigned",
    },
    "streaming._adopt": {"_blank": ".streaming._compat.patch:_blank"},
    "streaming._files": {"SampleFiles": ".streaming._files.reader:SampleFiles"},
    "streaming._job": {"Job": "._migrations:_nothing", "Segment": "._migrations:_nothing"},
    "streaming._shards": {"ShardFacts": ".streaming._shards.table:ShardTable"},
    "streaming._stock": {"WebVidDownloader": ".streaming._compat.upstream:WebVidDownloader"},
    "_shared_list.holders": {"_attach": "._shared_list.pickling:_load"},
}
# Modules that are packages now. Each one's `__init__` sets `__getattr__ = old_names(__name__)`.
_NOW_PACKAGES = ("streaming._files", "streaming._shards")


def register() -> None:
    """`import` looks in `sys.modules` again once it has imported this package."""
    for path in _MOVED.keys() - _NOW_PACKAGES:
        package, _, _ = path.rpartition(".")
        if package in ("_s3", "_sessions"):
            vars(_module(package))["__path__"] = []
        vars(_module(path))["__getattr__"] = old_names(f"safeclient.{path}")


def old_names(module: str) -> Callable[[str], object]:
    return functools.partial(_find, _MOVED[module.removeprefix("safeclient.")])


def _module(path: str) -> types.ModuleType:
    return sys.modules.setdefault(f"safeclient.{path}", types.ModuleType(f"safeclient.{path}"))


def _find(names: dict[str, str], name: str) -> object:
    if name not in names:
        raise AttributeError(name)
    return pkgutil.resolve_name(f"safeclient{names[name]}")


def _nothing(*arguments: object) -> None:
    """Takes the place of what is made anew after loading."""
