"""A fetcher's settings as plain JSON, for a child that can be reached only through a variable."""

import copy
import pkgutil
from typing import Any

from safeclient._cache.cache import Cache, store_of
from safeclient._fetcher.s3 import S3Fetcher, added_attributes, name_of_keys, settings_state


def can_be_described(fetcher: S3Fetcher) -> bool:
    """Keys must be in no variable, and a subclass's attributes may be secrets as well."""
    is_importable = "<locals>" not in type(fetcher).__qualname__
    return is_importable and not name_of_keys(fetcher) and not added_attributes(fetcher)


def describe(fetcher: S3Fetcher) -> dict[str, Any]:
    state = settings_state(fetcher)
    settings = state["settings"]
    settings["paying_buckets"] = sorted(settings["paying_buckets"])
    settings["environment"] = copy.copy(settings["environment"])  # a dict, as in a stored pickle
    if fetcher.cache:
        store = store_of(fetcher.cache)
        state["cache"] = {
            "_directory": str(fetcher.cache.directory),
            "_limit": fetcher.cache.limit,
            "_policy": vars(fetcher.cache)["_policy"],
            "_store": store.arguments,
            "began": store.began,  # the child is part of this job
        }
    return {"class": f"{type(fetcher).__module__}:{type(fetcher).__qualname__}", "state": state}


def rebuild(description: dict[str, Any]) -> S3Fetcher:
    state = copy.deepcopy(description["state"])
    state["settings"]["paying_buckets"] = frozenset(state["settings"]["paying_buckets"])
    if isinstance(state.get("ignore_signatures"), list):
        state["ignore_signatures"] = tuple(state["ignore_signatures"])
    if state["cache"]:
        state["cache"] = _with_state(Cache, state["cache"])
    fetcher: S3Fetcher = _with_state(pkgutil.resolve_name(description["class"]), state)
    return fetcher


def _with_state(kind: type, state: dict[str, Any]) -> Any:
    instance: Any = object.__new__(kind)
    instance.__setstate__(state)
    return instance
