"""What a sync has to look at, what it must refuse, and what is left over, going by names alone."""

import dataclasses
from collections.abc import Iterator

from safeclient._errors import InvalidArgumentError
from safeclient._fetcher.folders.exclude import Excluded
from safeclient._fetcher.folders.mistakes import check_destination, check_source
from safeclient._fetcher.folders.tree import Contents, Entry, Tree, is_marker
from safeclient._local_files.local_tree import is_unfinished


@dataclasses.dataclass
class Plan:
    wanted: dict[str, Entry]
    present: dict[str, Entry]
    refused: dict[str, Exception]
    extra: set[str]
    extra_folders: set[str]
    in_the_way: set[str]  # of those two, what has to go before anything is copied


def make_plan(
    source: Tree,
    ours: Contents,
    destination: Tree,
    theirs: Contents,
    excluded: Excluded,
    delete: bool,
) -> Plan:
    check_source(source, ours, destination)
    excluded.refuse_whole_paths((source, ours), (destination, theirs))
    wanted, present = _chosen(ours, excluded), _chosen(theirs, excluded)
    check_destination(destination, theirs, delete and _are_strangers(wanted, present))
    folders = {parent for name in wanted for parent in _parents(name)}
    for name in folders & wanted.keys() if destination.is_local else ():
        if not wanted[name].size:  # Hadoop's marker of that folder
            del wanted[name]
    kept_folders = {*ours.folders, *ours.files, *(f"{name}/" for name in folders)}
    extra_folders = {name for name in set(theirs.folders) - kept_folders if not excluded(name)}
    plan = Plan(wanted, present, {}, present.keys() - wanted.keys(), extra_folders, set())
    for tree, contents in (source, ours), (destination, theirs):
        for name, error in contents.unreadable.items():
            if not excluded(name):
                plan.refused[tree.url(name)] = error

    def refuse(name: str, why: str) -> None:
        url = source.url(name)
        plan.refused[url] = InvalidArgumentError(f"skipped {url}: {why}")
        del wanted[name]

    obstacles = _obstacles(plan, folders, destination.is_local)
    links = theirs.links & folders
    for name, entry in list(wanted.items()):
        if why := _fault_in(name, destination.is_local):
            refuse(name, why)
        elif destination.is_local and name in folders:
            refuse(name, "a folder has the same name")
        elif source.is_local and not entry.etag:
            refuse(name, "it is not a regular file")
        elif links and (found := links.intersection(_parents(name))):
            link = destination.url(min(found))
            refuse(name, f"{link} is a link. Remove it, or sync to the folder that it leads to")
    for kept in theirs.files.keys() - present.keys() if destination.is_local else ():
        for name in wanted.keys() & _parents(kept):
            refuse(name, f"{destination.url(kept)} is in the way, and is excluded")

    if delete and not plan.refused:
        plan.in_the_way.update(*obstacles.values())
    elif obstacles:
        for name in list(wanted):
            if found := obstacles.keys() & [*_parents(name), name]:
                advice = "Remove it" if delete else "Remove it, or sync with delete"
                refuse(name, f"{destination.url(min(found))} is in the way. {advice}")
    return plan


def _obstacles(plan: Plan, folders: set[str], is_local: bool) -> dict[str, set[str]]:
    """For each name that is a file on one side and a folder on the other, what would have to go."""
    obstacles: dict[str, set[str]] = {}
    for name in plan.extra | plan.extra_folders:
        if name in folders and (is_local or plan.present[name].size):
            obstacles[name] = {name}
        for parent in _parents(name):
            if parent in plan.wanted and parent not in folders:
                obstacles.setdefault(parent, set()).add(name)
    return obstacles


def _are_strangers(wanted: dict[str, Entry], present: dict[str, Entry]) -> bool:
    return bool(present) and wanted.keys().isdisjoint(present)


def _chosen(contents: Contents, excluded: Excluded) -> dict[str, Entry]:
    files = contents.files.items()
    return {name: entry for name, entry in files if not (is_marker(name, entry) or excluded(name))}


def _parents(name: str) -> Iterator[str]:
    at = name.find("/")
    while at >= 0:
        yield name[:at]
        at = name.find("/", at + 1)


def _fault_in(name: str, is_for_a_file: bool) -> str:
    """A key is not to be trusted. Some servers and proxies also resolve a ".." in one."""
    parts = name.split("/")
    if "." in parts or ".." in parts or not parts[-1] or (is_for_a_file and "" in parts):
        return "its key has an empty, '.' or '..' part"
    if is_for_a_file and ("\0" in name or any(map(is_unfinished, parts))):
        return "no file can have that name"
    return ""
