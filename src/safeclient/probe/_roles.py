"""Telling launchers, ranks and workers apart from what /proc shows of them."""

from collections.abc import Mapping
from dataclasses import dataclass

from safeclient.probe._recording import Role


@dataclass(frozen=True)
class Traits:
    parent: int | None
    name: str
    arguments: str
    python: bool = True
    forked: bool = False
    rank: int | None = None  # from the environment, so children inherit it
    collectives: bool = False

    @property
    def serves_multiprocessing(self) -> bool:
        """The fork server and the resource tracker, but not the fork server's children."""
        helpers = ("multiprocessing.forkserver", "resource_tracker")
        return not self.forked and any(helper in self.arguments for helper in helpers)


def assign_roles(tree: Mapping[int, Traits]) -> dict[int, tuple[Role, int | None]]:
    """The role and rank of each process. Parents come before their children in `tree`."""
    roles: dict[int, tuple[Role, int | None]] = {}
    under_python: dict[int, bool] = {}
    for id, traits in tree.items():
        parent = traits.parent if traits.parent in roles else None
        under_python[id] = parent is not None and (tree[parent].python or under_python[parent])
        inherited = None if parent is None else roles[parent][1]
        role = _role(traits, under_python[id], inherited)
        if role == "other" and parent is None:
            role = "main"
        ranked = traits.python and role != "launcher" and traits.rank is not None
        roles[id] = role, traits.rank if ranked else inherited

    for id, traits in tree.items():
        role, ancestor = roles[id][0], traits.parent
        while role in ("rank", "main") and ancestor is not None and ancestor in tree:
            above = tree[ancestor]
            if above.collectives:  # it started the other ranks and trains too, as in Lightning
                roles[ancestor] = "rank", above.rank or 0
            elif not above.serves_multiprocessing:
                roles[ancestor] = "launcher", None
            ancestor = above.parent
    for id, traits in tree.items():
        if traits.parent in roles and roles[id] in (("worker", None), ("other", None)):
            roles[id] = roles[id][0], roles[traits.parent][1]
    return roles


def _role(traits: Traits, under_python: bool, inherited_rank: int | None) -> Role:
    if traits.name == "pt_data_worker":
        return "worker"
    if traits.name == "pt_elastic" and not traits.forked:
        return "launcher"
    if not traits.python or traits.serves_multiprocessing:
        return "other"
    if traits.collectives or traits.rank not in (None, inherited_rank):
        return "rank"
    if not under_python:
        return "main"
    spawned = "--multiprocessing-fork" in traits.arguments or "popen_loky" in traits.arguments
    return "worker" if traits.forked or spawned else "other"
