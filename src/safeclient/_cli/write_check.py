"""`safeclient doctor --write`: try each right that checkpoints need, in a folder of its own."""

import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from safeclient._backends.base import refuse_to_write
from safeclient._backends.parts import PartsInFlight
from safeclient._cli.machine import FAILED, OK, WARNING, Finding
from safeclient._errors import (
    AccessDeniedError,
    AlreadyExistsError,
    CredentialsError,
    NoProgressError,
    SafeClientError,
    TransferError,
)
from safeclient._fetcher.folders.tree import Tree
from safeclient._fetcher.s3 import S3Fetcher
from safeclient._http.source import UploadSource
from safeclient._interrupts import ignoring, unless_interrupt

_DATA = b"safeclient doctor wrote this, and it can be deleted\n"


class _Step(NamedTuple):
    label: str
    attempt: Callable[[], None]
    purpose: str
    right: str  # on S3
    level: str = FAILED  # if it fails


class WriteCheck:
    def __init__(self, fetcher: S3Fetcher, url: str) -> None:
        self._fetcher, parent = fetcher, Tree(fetcher, url)
        if parent.backend.is_read_only:
            refuse_to_write(parent.requests.contexts(url, as_prefix=True)())
        self._tree = Tree(fetcher, parent.url(f"safeclient-doctor-{secrets.token_hex(6)}"))
        self._small, self._large = self._tree.url("small"), self._tree.url("parts")
        self._new_context = self._tree.requests.contexts(self._large)
        self._is_clean = self._left_an_upload = False

    def run(self, show: Callable[[str, Finding], None]) -> None:
        missing = _missing_folders(self._tree.root) if self._tree.is_local else []
        try:
            for step in self._steps():
                finding, can_go_on = self._try(step)
                show(step.label, finding)
                if not can_go_on:
                    break
        finally:
            if not self._is_clean:
                with ignoring(SafeClientError):
                    self._delete()
            for folder in missing:
                self._tree.backend.remove_folder(folder)

    def _steps(self) -> Iterator[_Step]:
        yield _Step("Write", self._write, "to store a file", "s3:PutObject")
        yield _Step("Read back", self._read, "to load", "s3:GetObject")
        yield _Step("List", self._list, "to find the latest save", "s3:ListBucket")
        yield _Step("Create only", self._create, "for overwrite=False", "s3:PutObject", WARNING)
        yield _Step("Parts", self._send_parts, "to store a large file", "s3:PutObject")
        rights = "s3:AbortMultipartUpload and s3:ListBucketMultipartUploads"
        yield _Step("Abort", self._abort, "to remove a dead save's parts", rights, WARNING)
        yield _Step("Delete", self._delete, "to replace and prune saves", "s3:DeleteObject")

    def _try(self, step: _Step) -> tuple[Finding, bool]:
        try:
            step.attempt()
        except unless_interrupt(SafeClientError) as error:
            is_hopeless = isinstance(error, CredentialsError | NoProgressError)
            text = f"{' '.join(str(error).splitlines())}. It is needed {step.purpose}"
            if isinstance(error, AccessDeniedError) and self._tree.backend.kind == "S3":
                text += "" if is_hopeless else f": allow {step.right}"
            if step.label == "Delete" or (is_hopeless and step.label != "Write"):
                text += f". Remove what is left in {self._tree.root}"
            elif step.label == "Abort" and self._left_an_upload:
                text += f". An upload with no parts is left at {self._large}"
            level = FAILED if is_hopeless else step.level
            return Finding(level, text), not is_hopeless and step.label != "Write"
        return Finding(OK, step.purpose), True

    def _write(self) -> None:
        self._fetcher.put(self._small, _DATA)

    def _read(self) -> None:
        if self._fetcher.get(self._small) != _DATA:
            raise TransferError("other bytes came back")

    def _list(self) -> None:
        if self._small not in [info.url for info in self._fetcher.list(self._tree.root, False)]:
            raise TransferError("the listing lacks the new object")

    def _create(self) -> None:
        self._fetcher.put(self._large, _DATA, overwrite=False)
        try:
            self._fetcher.put(self._small, _DATA, overwrite=False)
        except AlreadyExistsError:
            return
        raise TransferError("the server replaced an object that it was told to keep")

    def _send_parts(self) -> None:
        upload = self._tree.backend.new_upload(self._new_context, self._tree.writes.defaults)
        with PartsInFlight(upload, 1) as parts:
            parts.add(lambda: upload.send_part(1, 0, UploadSource.of(_DATA)))

    def _abort(self) -> None:
        """It sends no part, so that a refusal leaves nothing that is billed."""
        upload = self._tree.backend.new_upload(self._new_context, self._tree.writes.defaults)
        try:
            upload.begin()
            self._left_an_upload = True
        finally:
            upload.abort()
        self._left_an_upload = False
        self._tree.backend.abort_uploads(self._new_context)

    def _delete(self) -> None:
        self._fetcher.delete([self._small, self._large])
        self._is_clean = True


def _missing_folders(path: str) -> list[Path]:
    """Those that a write under `path` would make, the deepest first."""
    return [each for each in (Path(path), *Path(path).parents) if not os.path.lexists(each)]
