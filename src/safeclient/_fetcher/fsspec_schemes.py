"""Which of fsspec's schemes are ours, and how that reaches the processes that we start.

multiprocessing hands the fetcher on. Any other child finds a variable, which `safeclient.pth`
reads as Python starts: the schemes, and after a ";" the fetcher's pickle, unless that holds keys.
This module imports neither fsspec nor boto3, since such a child may never need them.
"""

import base64
import importlib
import os
import pickle
from typing import TYPE_CHECKING, Any

from safeclient._errors import InvalidArgumentError
from safeclient._fetcher.installation import Installation, PickledFetcher
from safeclient._os.after_import import after_import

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


class Schemes(Installation):
    library = "fsspec"
    current: "Schemes | None" = None

    def install(self) -> None:
        Schemes.current = self
        super().install()

    def register(self, library: Any) -> None:
        for scheme in self.schemes:
            name: Any = f"safeclient.fsspec.{CLASSES[scheme]}"
            library.register_implementation(scheme, name, clobber=True)
            if scheme in library.registry:  # a class that is in use gives way only to a class
                name = getattr(importlib.import_module("safeclient.fsspec"), CLASSES[scheme])
                library.register_implementation(scheme, name, clobber=True)


def export(schemes: tuple[str, ...], fetcher: "S3Fetcher | None", has_keys: bool) -> None:
    carried = _WITHHELD if has_keys else ""
    if fetcher and not has_keys:
        carried = base64.b64encode(pickle.dumps(fetcher)).decode()
    os.environ[VARIABLE] = f"{','.join(schemes)};{carried}"


def install_from_the_environment() -> None:
    names, _, carried = os.environ.get(VARIABLE, "").partition(";")
    schemes = checked(names.split(","), VARIABLE)
    if carried and carried != _WITHHELD:
        Schemes.current = Schemes(PickledFetcher(base64.b64decode(carried)), schemes)
    else:
        Schemes.current = Schemes(_refuse if carried else default_fetcher, schemes)
    # Not `install`: our own children have the variable too.
    after_import(Schemes.library, Schemes.current.register)


def checked(names: Any, label: str) -> tuple[str, ...]:
    given = [str(name).strip().lower().removesuffix("://") for name in names]
    if unknown := [name for name in given if name and name not in CLASSES]:
        raise InvalidArgumentError(f"{label} names {unknown[0]!r}; we have {', '.join(CLASSES)}")
    # With the other names of the same store.
    return tuple(name for name in CLASSES if CLASSES[name] in map(CLASSES.get, given))


def default_fetcher() -> "S3Fetcher":
    from safeclient._fetcher.any_store import default_for_any_store

    return default_for_any_store()


def _refuse() -> "S3Fetcher":
    raise InvalidArgumentError(
        "the fetcher given to safeclient.fsspec.install has keys, which reach only the children of "
        "multiprocessing: call install in this process too, or give the keys as variables"
    )
