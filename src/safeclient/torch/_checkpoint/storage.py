"""What the writer and the reader share: a URL, a fetcher and a pickle of those."""

import os
from typing import Any

from safeclient._backends.stores import REMOTE_SCHEMES, scheme_of
from safeclient._fetcher.base import BaseFetcher
from safeclient.torch._checkpoint.folder import Folder, fetcher_or_default

CheckpointId = str | os.PathLike[str]


class Storage:
    def __init__(self, url: str, fetcher: BaseFetcher | None = None) -> None:
        self._folder = Folder(url, fetcher_or_default(fetcher))

    @property
    def checkpoint_id(self) -> str:
        return self._folder.url

    def reset(self, checkpoint_id: CheckpointId | None = None) -> None:
        if checkpoint_id:
            self._folder = Folder(checkpoint_id, self._folder.fetcher)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: CheckpointId) -> bool:
        return scheme_of(str(checkpoint_id)) in {"", "file", *REMOTE_SCHEMES}

    def __getstate__(self) -> dict[str, Any]:
        """With a subclass's own attributes, and nothing of a save or load that is under way."""
        own = {
            name: value for name, value in vars(self).items() if name not in {"_folder", "_call"}
        }
        return {"version": 1, "url": self._folder.url, "fetcher": self._folder.fetcher, "own": own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["own"], _folder=Folder(state["url"], state["fetcher"]))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._folder.url!r})"
