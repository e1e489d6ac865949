"""Telling launchers, ranks and workers apart from what /proc shows of them."""

from collections.abc import Mapping
from dataclasses import dataclass

from safeclient.probe._recording import Role


@dataclass
class ProcessInfo:
    parent: int | None
    name: str
    arguments: str
    python: bool = True
    forked: bool = False
    rank: int | None = None  # from the environment, so children inherit it
    has_process_group: bool = False

    @property
    def is_multiprocessing_helper(self) -> bool:
        """The fork server and the resource tracker, but not the fork server's children."""
        helpers = ("multiprocessing.forkserver", "resource_tracker")
        return not self.forked and any(helper in self.arguments for helper in helpers)


def assign_roles(tree: Mapping[int, ProcessInfo]) -> dict[int, tuple[Role, int | None]]:
    """The role and rank of each process. Parents come before their children in `tree`."""
    roles: dict[int, tuple[Role, int | None]] = {}
    under_python: dict[int, bool] = {}
    for id, info in tree.items():
        parent = info.parent if info.parent in roles else None
        under_python[id] = parent is not None and (tree[parent].python or under_python[parent])
        inherited = None if parent is None else roles[parent][1]
        role = _role(info, under_python[id], inherited)
        if role == "other" and parent is None:
            role = "main"
        ranked = info.python and role != "launcher" and info.rank is not None
        roles[id] = role, info.rank if ranked else inherited

    for id, info in tree.items():
        role, ancestor = roles[id][0], info.parent
        while role in ("rank", "main") and ancestor is not None and ancestor in tree:
            above = tree[ancestor]
            if above.has_process_group:  # it started the others and trains too, as in Lightning
                roles[ancestor] = "rank", above.rank or 0
            elif not above.is_multiprocessing_helper:
                roles[ancestor] = "launcher", None
            ancestor = above.parent
    for id, info in tree.items():
        if info.parent in roles and roles[id] in (("worker", None), ("other", None)):
            roles[id] = roles[id][0], roles[info.parent][1]
    return roles


def _role(info: ProcessInfo, under_python: bool, inherited_rank: int | None) -> Role:
    if info.name == "pt_data_worker":
        return "worker"
    if info.name == "pt_elastic" and not info.forked:
        return "launcher"
    if not info.python or info.is_multiprocessing_helper:
        return "other"
    if info.has_process_group or info.rank not in (None, inherited_rank):
        return "rank"
    if not under_python:
        return "main"
    spawned = "--multiprocessing-fork" in info.arguments or "popen_loky" in info.arguments
    return "worker" if info.forked or spawned else "other"
