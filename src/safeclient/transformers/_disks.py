"""The folder that a Trainer saves into, which a job's ranks may see on one disk or on several."""

import contextlib
import logging
import os
import secrets
from pathlib import Path

from safeclient._backends.file_source import restating_errors
from safeclient._local_files.local_tree import key_of, walk
from safeclient._local_files.node import node_id
from safeclient._local_files.partial_files import remove_tree
from safeclient.torch._collectives import gather
from safeclient.transformers._ranks import Ranks
from safeclient.transformers._saves import MARK_NAME, STEP_NAME, step_name

_WORK = "_safeclient"  # `push_to_hub` leaves out names that begin with "_"
_FRESH = "began-afresh"
ARGUMENTS = "training_args.bin"  # a pickle of them all, which no resume reads

_log = logging.getLogger("safeclient")


class Disks:
    """All ranks make one together, and call `share_out` together."""

    def __init__(self, ranks: Ranks, folder: str | os.PathLike[str]) -> None:
        self.ranks, self.given, self.folder = ranks, Path(folder), Path(folder).absolute()
        self.work = self.folder / _WORK
        claim = self.work / f"claim-{gather(secrets.token_hex(8))[0]}"
        ranks.each(lambda: self._claim(claim))
        places = ranks.each(lambda: (claim.read_text(), node_id()))
        self._disk_of = [disk for disk, _ in places]
        self.count = len(set(self._disk_of))
        self.leads_disk = self._disk_of.index(self._disk_of[ranks.rank]) == ranks.rank
        self._leads_node = places.index(places[ranks.rank]) == ranks.rank
        if self.leads_disk:
            claim.unlink(missing_ok=True)

    def _claim(self, path: Path) -> None:
        """One rank of each disk gets to name it, also on a network's disk, whose listings lag."""
        with restating_errors(f"cannot write in {str(self.folder)!r}", str(self.folder)):
            self.work.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError), path.open("x") as file:
                file.write(str(self.ranks.rank))

    def share_out(self, folder: Path) -> dict[int, list[str]]:
        """The files of a folder on all disks, by the rank that is to upload them.

        A name that several disks have comes from the first rank's. Nodes that share a disk share
        its files out by size.
        """
        listings = self.ranks.each(lambda: _sizes_in(folder) if self._leads_node else {})
        for sizes in listings if self.ranks.has_hub_token else ():
            sizes.pop(ARGUMENTS, None)
        seen_by: dict[str, list[int]] = {}
        for rank, sizes in enumerate(listings):
            for name in sizes:
                ranks = seen_by.setdefault(name, [])
                if not ranks or self._disk_of[ranks[0]] == self._disk_of[rank]:
                    ranks.append(rank)
        shares: dict[int, list[str]] = {}
        loads = [0] * self.ranks.size
        for name in sorted(seen_by, key=lambda name: -listings[seen_by[name][0]][name]):
            rank = min(seen_by[name], key=loads.__getitem__)
            shares.setdefault(rank, []).append(name)
            loads[rank] += listings[rank][name]
        return shares

    def steps(self) -> list[int]:
        names = (STEP_NAME.fullmatch(path.name) for path in self.folder.iterdir() if path.is_dir())
        return sorted(int(match[1]) for match in names if match)

    def set_aside(self, step: int) -> None:
        """It lies there until that step is saved again, when Trainer would have written over it."""
        path, place = self.folder / step_name(step), self._place_aside(step)
        _log.warning(
            "Training does not go on from %r. It is moved to %r, until that step is saved again.",
            *(str(path), str(place)),
        )
        remove_tree(place)
        place.parent.mkdir(parents=True, exist_ok=True)
        path.rename(place)

    def drop_set_aside(self, step: int) -> None:
        remove_tree(self._place_aside(step))

    def _place_aside(self, step: int) -> Path:
        return self.work / "set-aside" / step_name(step)

    def mark_fresh_start(self, is_fresh: bool) -> None:
        """While the mark is there, the local checkpoints are a new run's first, not yet stored."""
        if self.leads_disk and is_fresh:
            (self.work / _FRESH).touch()
        elif self.leads_disk:
            (self.work / _FRESH).unlink(missing_ok=True)

    def steps_of_another_job(self) -> list[int]:
        return self.steps() if self.leads_disk and not (self.work / _FRESH).exists() else []

    def tidy(self) -> None:
        """Once no rank uses the work folder."""
        for path in [*self.work.glob("*/"), self.work] if self.leads_disk else ():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                if not any(path.iterdir()):
                    path.rmdir()


def files_in(folder: Path) -> dict[str, Path]:
    """By their names in a store."""
    files = {}
    for found in walk(str(folder), follow_links=True) if folder.is_dir() else ():
        if found.error:
            raise found.error
        name = key_of(os.path.relpath(found.path, folder))
        if not (found.is_folder or MARK_NAME.fullmatch(name)):
            files[name] = Path(found.path)
    return files


def _sizes_in(folder: Path) -> dict[str, int]:
    return {name: path.stat().st_size for name, path in files_in(folder).items()}
