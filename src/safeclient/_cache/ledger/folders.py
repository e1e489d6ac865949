"""The folders that `local_dir` hands out, as they lie on the disk.

    folders/ID/DIGEST-SIZE-CRCNONCE   a hard link, which pins that object and takes no descriptor
    folders/ID/filling-HASH           there until the folder has all its files
    folders/ID/NAME/...               what the program sees: more hard links, under the real names

Invariants:
- A folder is made under the ledger's lock, by the holder of the claim `incoming/ID.part`. Once
  nobody holds that claim, anyone may remove the folder. It goes before any of its objects does.
- A pin is made under the ledger's lock, or under a shared lock on the object.
- An object is sealed before it is linked: it becomes read-only, and gets a time that follows from
  its name. Root can write to it all the same, but that changes the time.
"""

import contextlib
import os
import re
import stat

from safeclient._cache import syscalls
from safeclient._cache.entry import Entry, from_file_name
from safeclient._cache.layout import Layout
from safeclient._interrupts import ignoring
from safeclient._local_files.partial_files import remove_tree

FILLING = "filling-"
_ID = re.compile(r"[0-9a-f]{32}")
_KEPT = (
    "A program wrote into a folder of the cache %s, which local_dir gives only for reading. What it"
    " wrote is now in %s, outside the cache's limit."
)


def all_in(layout: Layout) -> list[str] | None:
    """Their IDs, or None if there is no `folders`."""
    if not syscalls.stat(layout.folders):
        return None
    return [name for name in syscalls.listdir(layout.folders) if _ID.fullmatch(name)]


def pin_in(folder: str, path: str) -> str:
    return f"{folder}/{os.path.basename(path)}"


def pin(folder: str, entry: Entry, path: str) -> None:
    if os.stat(path).st_mode & stat.S_IWUSR:
        os.utime(path, (_seal(entry), _seal(entry)))
        os.chmod(path, stat.S_IRUSR)
    with contextlib.suppress(FileExistsError):
        os.link(path, pin_in(folder, path))


def has_broken_seal(entry: Entry, status: os.stat_result) -> bool:
    return not status.st_mode & stat.S_IWUSR and status.st_mtime != _seal(entry)


def _seal(entry: Entry) -> int:
    """Whole seconds, for any file system. Tools that go by time still tell two versions apart."""
    return 1_000_000_000 + entry.nonce % 2**28


def remove(layout: Layout, name: str) -> None:
    """What a program wrote into it is moved aside. Removing can start over after a kill."""
    folder = f"{layout.folders}/{name}"
    with ignoring(OSError):
        with os.scandir(folder) as found:
            contents = list(found)
        untouched = {each.inode() for each in contents if _is_untouched_pin(layout, each)}
        for each in contents:
            if each.is_dir(follow_symlinks=False) and not _remove_links(each.path, untouched):
                os.rename(each.path, kept := f"{layout.directory}/written-{name}")
                layout.warn(_KEPT, kept)
        remove_tree(folder)


def _is_untouched_pin(layout: Layout, file: os.DirEntry[str]) -> bool:
    """An object that was written to leaves the cache, as if it had been removed from outside."""
    if not (entry := from_file_name(file.name, 0)):
        return False
    if file.stat().st_mtime == _seal(entry):
        return True
    for subdirectory in layout.subdirectories().values():
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{subdirectory}/{file.name}")
    return False


def _remove_links(folder: str, inodes: set[int]) -> bool:
    """Whether that left nothing."""
    os.chmod(folder, stat.S_IRWXU)
    with os.scandir(folder) as found:
        contents = list(found)
    for each in contents:
        if each.is_dir(follow_symlinks=False):
            _remove_links(each.path, inodes)
        elif each.inode() in inodes or folder.endswith("/__pycache__"):
            os.unlink(each.path)
    if is_empty := not os.listdir(folder):
        os.rmdir(folder)
    return is_empty
