"""What a bulk call comes to, by fsspec's own rules for globs and folders, without doing it."""

from typing import Any

import fsspec

Info = dict[str, Any]


class Plan(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Call `get`, `put` or `copy`, and read `pairs`. What a listing has told is not asked again."""

    cachable = False

    def __init__(self) -> None:
        super().__init__()
        self.pairs: list[tuple[str, str]] = []
        self.known: dict[str, Info] = {}

    @classmethod
    def of(cls, fs: Any) -> "Plan":
        plan = cls()
        plan._fs, plan._strip_protocol = fs, fs._strip_protocol  # noqa: SLF001
        return plan

    def is_known_folder(self, path: str) -> bool:
        return path in self.known and self.known[path]["type"] == "directory"

    def find(self, path: str, detail: bool = False, **options: Any) -> Any:
        path = self._strip_protocol(path)
        if path in self.known and not self.is_known_folder(path):
            return {path: self.known[path]} if detail else [path]
        return self._noted(self._fs.find(path, detail=True, **options), detail)

    def glob(self, path: str, detail: bool = False, **options: Any) -> Any:
        return self._noted(self._fs.glob(path, detail=True, **options), detail)

    def exists(self, path: str, **_: Any) -> bool:
        return self._strip_protocol(path) in self.known or bool(self._fs.exists(path))

    def isdir(self, path: str) -> bool:
        known = self.known.get(self._strip_protocol(path))
        return bool(known["type"] == "directory" if known else self._fs.isdir(path))

    def get_file(self, source: str, destination: str, **_: Any) -> None:
        self.pairs.append((source, destination))

    put_file = cp_file = get_file

    def _noted(self, found: dict[str, Info], detail: bool) -> Any:
        self.known |= found
        return found if detail else list(found)
