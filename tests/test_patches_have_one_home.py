"""Source outside `_patches/` changes no class or function of another library."""

import ast
from pathlib import Path

import pytest

import safeclient

PACKAGE = Path(safeclient.__file__).parent


def patches_in(source):
    """Lines that import `wrap`, or set an attribute of something imported from another library."""
    nodes = list(ast.walk(ast.parse(source)))
    foreign, lines = set(), []
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in node.names:
                path = f"{node.module}.{name.name}" if hasattr(node, "module") else name.name
                if path == "safeclient._patches.wrapping.wrap":
                    lines.append(node.lineno)
                elif not path.startswith("safeclient"):
                    foreign.add(name.asname or name.name.partition(".")[0])

    def is_foreign(node):
        while isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        return isinstance(node, ast.Name) and node.id in foreign

    for node in nodes:
        if isinstance(node, ast.Assign) and is_foreign(node.value):  # another name for it
            foreign.update(each.id for each in node.targets if isinstance(each, ast.Name))
    for node in nodes:
        is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        is_set = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "setattr"
        if (is_assigned and is_foreign(node)) or (is_set and is_foreign(node.args[0])):
            lines.append(node.lineno)
    return lines


@pytest.mark.parametrize(
    "source",
    [
        "import torch.utils\ntorch.utils.data.DataLoader.__len__ = None",
        "from streaming import Stream\nsetattr(Stream, 'name', None)",
        "import sys\nkind = sys.modules['torch'].Tensor\nkind.name = None",
        "from safeclient._patches.wrapping import wrap",
    ],
)
def test_a_patch_is_found(source):
    assert patches_in(source)


def test_there_is_none_outside_the_folder():
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "_patches"]
    assert [f"{path}:{line}" for path in paths for line in patches_in(path.read_text())] == []
