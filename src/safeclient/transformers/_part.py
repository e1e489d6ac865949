"""One rank's part of a save.

Invariants:
- It reads links of its own, so Trainer may rotate the checkpoint away meanwhile.
- A link does not protect against writing in place. A part whose files have changed since they were
  linked gets no `stored` mark.
"""

from pathlib import Path

from safeclient._local_files.local_tree import file_name
from safeclient._local_files.partial_files import remove_tree
from safeclient._look_ahead.window import fetch_all
from safeclient.torch._checkpoint.folder import Folder
from safeclient.transformers import _saves
from safeclient.transformers._files import FILES_AT_ONCE, link_or_copy, upload
from safeclient.transformers._saves import Manifest, Save


class Part:
    def __init__(self, save: Save, number: int, is_nested: bool, best: int | None) -> None:
        self.save, self._number, self._is_nested, self._best = save, number, is_nested, best

    def hold(self, source: Path, names: list[str], uploads: Path) -> None:
        self._links = uploads / f"{self.save.id}-{self._number}"
        self._paths = {name: self._links / file_name(name) for name in names}
        for name, path in self._paths.items():
            link_or_copy(source / file_name(name), path)
        self._versions = self._current_versions()

    def store(self, root: Folder) -> bool:
        """False if a file was written to meanwhile."""
        save, paths = self.save, self._paths
        folder = _saves.folder_of(root, save, self._is_nested)
        _saves.begin_part(root, save, self._number, self._is_nested, paths)
        contents = fetch_all(lambda name: upload(paths[name], folder, name), paths, FILES_AT_ONCE)
        if self._current_versions() != self._versions:
            return False
        files = dict(zip(paths, contents, strict=True))
        _saves.finish_part(root, save, self._number, Manifest(self._is_nested, self._best, files))
        return True

    def release(self) -> None:
        remove_tree(self._links)

    def _current_versions(self) -> list[tuple[int, int]]:
        return [(each.st_size, each.st_mtime_ns) for each in map(Path.stat, self._paths.values())]
