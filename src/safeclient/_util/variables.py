"""Environment variables that have several names."""

from collections.abc import Mapping


def first_set(variables: Mapping[str, str], *names: str) -> str:
    """Without the spaces around it, or "" if all are unset or blank."""
    return next(filter(None, (variables.get(name, "").strip() for name in names)), "")
