"""Which of fsspec's schemes are ours, and how a child outside multiprocessing learns of them.

Such a child finds a variable. A user sets it to names, such as "s3,gs", and `install` sets it to
JSON: the schemes, and the fetcher's settings. The child reads it when it imports fsspec.
This module loads boto3 only when a fetcher is needed, since that child may never open our URLs.
"""

import functools
import json
import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from safeclient._errors import InvalidArgumentError
from safeclient._installers.installation import Installation
from safeclient._patches.fsspec import replace_implementation

if TYPE_CHECKING:
    from safeclient._fetcher.s3 import S3Fetcher

VARIABLE = "SAFECLIENT_FSSPEC"
CLASSES = {
    **dict.fromkeys(["s3", "s3a"], "_S3"),
    **dict.fromkeys(["gs", "gcs"], "_Gcs"),
    **dict.fromkeys(["az", "abfs", "abfss"], "_Azure"),
    **dict.fromkeys(["http", "https"], "_Web"),
    "hf": "_Hub",
}
_WITHHELD = "withheld"
_log = logging.getLogger("safeclient")


class Schemes(Installation):
    library = "fsspec"
    current: "Schemes | None" = None

    def install(self) -> None:
        Schemes.current = self
        super().install()

    def register(self, library: Any) -> None:
        for scheme in self.schemes:
            replace_implementation(library, scheme, f"safeclient.fsspec.{CLASSES[scheme]}")


def export(schemes: tuple[str, ...], fetcher: "S3Fetcher | None") -> None:
    from safeclient._installers.fetcher_json import can_be_described, describe

    described: object = None
    if fetcher:
        described = describe(fetcher) if can_be_described(fetcher) else _WITHHELD
    os.environ[VARIABLE] = json.dumps({"schemes": schemes, "fetcher": described})


def install_from_the_variable(fsspec: Any) -> None:
    """This runs inside `import fsspec`, which a mistake in the variable must not break."""
    text = os.environ.get(VARIABLE, "")
    try:
        record = json.loads(text) if text.startswith("{") else {"schemes": text.split(",")}
        schemes = checked(record.get("schemes", ()), "it")
    except (ValueError, TypeError) as error:
        _log.warning("%s is ignored: %s. Set it to protocols, such as s3,gs", VARIABLE, error)
        return
    # Not `install`, since this process's children have the variable too.
    Schemes.current = Schemes(_fetcher_from(record.get("fetcher")), schemes)
    Schemes.current.register(fsspec)


def checked(names: Any, label: str) -> tuple[str, ...]:
    given = [str(name).strip().lower().removesuffix("://") for name in names]
    if unknown := [name for name in given if name and name not in CLASSES]:
        raise InvalidArgumentError(f"{label} names {unknown[0]!r}; we have {', '.join(CLASSES)}")
    # With the other names of the same store.
    return tuple(name for name in CLASSES if CLASSES[name] in map(CLASSES.get, given))


def default_fetcher() -> "S3Fetcher":
    from safeclient._fetcher.any_store import default_for_any_store

    return default_for_any_store()


def _fetcher_from(described: Any) -> Callable[[], "S3Fetcher"]:
    if described is None:
        return default_fetcher
    return functools.cache(lambda: _rebuild(described))


def _rebuild(described: Any) -> "S3Fetcher":
    from safeclient._installers.fetcher_json import rebuild

    if described == _WITHHELD:
        raise InvalidArgumentError(
            "the fetcher given to safeclient.fsspec.install has keys, or a subclass's own state, "
            "which reach only the children of multiprocessing: call install in this process too, "
            "with that fetcher, or give the keys as variables"
        )
    return rebuild(described)
