"""Writes api.md from the public names' signatures and docstrings. `make docs` runs it.

griffe reads the source without importing it, so the page does not depend on what is installed.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/api.md"
MODULES = [
    "safeclient",
    "safeclient.torch",
    "safeclient.lightning",
    "safeclient.transformers",
    "safeclient.streaming",
    "safeclient.fsspec",
    "safeclient.probe",
]
INTRODUCTION = """\
# API reference

Every public name, with its signature and docstring. The [other pages](../README.md#docs) have
examples and limits. `make docs` writes this page, so edit the docstrings instead."""
# Their methods are those of torch's or fsspec's interface, or are private.
FOREIGN_INTERFACES = {"CheckpointReader", "CheckpointWriter", "FileSystem", "Tokens"}
PUBLIC_SUBCLASSES = {"BaseFetcher": "S3Fetcher"}
WIDTH = 100
Kind = griffe.ParameterKind


def render() -> str:
    package = griffe.load("safeclient", search_paths=[ROOT / "src"], allow_inspection=False)
    modules = [package.modules_collection[name] for name in MODULES]
    blocks = [INTRODUCTION, "\n".join(_contents(modules))]
    for module in modules:
        blocks += [f"## {module.path}", *_docstring(module)]
        for name in _public_names(module):
            blocks += [f"### {module.path}.{name}", *_describe(module[name].final_target)]
    return "\n\n".join(blocks) + "\n"


def _public_names(module: griffe.Module) -> list[str]:
    return sorted(map(str, module.exports), key=lambda name: (name.endswith("Error"), name.lower()))


def _contents(modules: list[griffe.Module]) -> Iterator[str]:
    yield "| Module | Names |\n|---|---|"
    for module in modules:
        start = module.path.replace(".", "")
        links = (f"[`{name}`](#{start}{name.lower()})" for name in _public_names(module))
        yield f"| `{module.path}` | {', '.join(links)} |"


def _describe(thing: griffe.Class | griffe.Function) -> Iterator[str]:
    if not thing.docstring:
        raise ValueError(f"{thing.path} is public, and needs a docstring")
    if isinstance(thing, griffe.Class):
        yield from _describe_class(thing)
        return
    yield _signature(thing.name, thing)
    yield from _docstring(thing)
    for parameter in thing.parameters:
        if str(parameter.annotation).startswith("Unpack["):
            keys = _definition(parameter.annotation.slice, thing).attributes
            yield f"`**{parameter.name}` takes {_listed(keys)}."


def _describe_class(cls: griffe.Class) -> Iterator[str]:
    members = _own_members(cls)
    if cls.name.endswith("Error"):
        yield f"A subclass of {_listed(map(str, cls.bases))}."
    elif "__init__" in members and "dataclass" not in cls.labels:
        yield _signature(cls.name, members["__init__"], is_constructor=True)
    yield from _docstring(cls)
    public = [each for name, each in members.items() if not name.startswith("_")]
    if attributes := [each for each in public if each.is_attribute and _is_shown(each, cls)]:
        rows = [(f"`{a.name}`", _type_of(a), " ".join(_docstring(a))) for a in attributes]
        yield _table(("Attribute", "Type", "Meaning"), rows)
    if cls.name not in FOREIGN_INTERFACES:
        for method in (each for each in public if each.is_function):
            if method.docstring or not _overrides_anothers(method, cls):
                yield f"#### {cls.name}.{method.name}"
                yield from _describe(method)


def _own_members(cls: griffe.Class) -> dict[str, griffe.Object]:
    """With those of its private bases. A public base has a section of its own."""
    members = {}
    for base in reversed(cls.mro()):
        is_public = any(base.name in cls.modules_collection[each].exports for each in MODULES)
        members = {} if is_public else members | base.members
    return {name: each for name, each in (members | cls.members).items() if not each.is_alias}


def _overrides_anothers(method: griffe.Function, cls: griffe.Class) -> bool:
    """Whether it may belong to a base class of torch's or streaming's, which documents it."""
    return any(len(each.bases) > len(each.resolved_bases) for each in [cls, *cls.mro()])


def _is_shown(attribute: griffe.Attribute, cls: griffe.Class) -> bool:
    is_field = "dataclass" in cls.labels or "NamedTuple" in map(str, cls.bases)
    return is_field or bool(attribute.docstring)


def _type_of(attribute: griffe.Attribute) -> str:
    return f"`{_text(attribute.annotation, attribute)}`" if attribute.annotation else ""


def _signature(name: str, function: griffe.Function, is_constructor: bool = False) -> str:
    parts, has_star = [], False
    for each in function.parameters:
        if each.name in ("self", "cls"):
            continue
        if each.kind is Kind.keyword_only and not has_star:
            parts.append("*")
        has_star |= each.kind in (Kind.keyword_only, Kind.var_positional)
        if stars := {Kind.var_positional: "*", Kind.var_keyword: "**"}.get(each.kind):
            parts.append(stars + each.name)
        else:
            default = f" = {_text(each.default, function)}" if each.default else ""
            parts.append(f"{each.name}: {_text(each.annotation, function)}{default}")
    returns = "" if is_constructor else f" -> {_text(function.returns, function)}"
    line = f"{name}({', '.join(parts)}){returns}"
    if len(line) > WIDTH:
        line = "\n".join([f"{name}(", *(f"    {part}," for part in parts), f"){returns}"])
    return f"```text\n{line}\n```"


def _text(expression: griffe.Expr | str, scope: griffe.Object) -> str:
    """With private constants and type aliases replaced by their values."""
    if isinstance(expression, str):
        return expression
    if not isinstance(expression, griffe.ExprName | griffe.ExprAttribute):
        return "".join(_text(part, scope) for part in expression.iterate(flat=False))
    found = _definition(expression, scope)
    if found is None:
        return str(expression)
    if found.is_attribute and "TypeVar" not in str(found.value):
        return re.sub(r"^_Default\((.*)\)$", r"\1", _text(found.value, found))
    return PUBLIC_SUBCLASSES.get(found.name, found.name)


def _definition(name: griffe.Expr, scope: griffe.Object) -> griffe.Object | None:
    """None for a name from another package."""
    if not name.canonical_path.startswith("safeclient."):
        return None
    found = scope.modules_collection[name.canonical_path]
    return found if not found.is_alias or found.target_path.startswith("safeclient.") else None


def _docstring(thing: griffe.Object) -> Iterator[str]:
    for section in thing.docstring.parse("google", warnings=False) if thing.docstring else ():
        if isinstance(section.value, str):
            yield section.value
        else:
            rows = [(f"`{each.name}`", each.description) for each in section.value]
            yield _table(("Argument", "Meaning"), rows)


def _table(titles: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    def line(cells: tuple[str, ...]) -> str:
        escaped = (" ".join(each.split()).replace("|", r"\|") for each in cells)
        return f"| {' | '.join(escaped)} |"

    return "\n".join([line(titles), "|---" * len(titles) + "|", *map(line, rows)])


def _listed(names: Iterable[str]) -> str:
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} and {last}" if others else last


if __name__ == "__main__":
    PAGE.write_text(render())
