"""What a user sees when botocore or urllib3 renames one of the private names that we use."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import botocore
import pytest

import safeclient
from safeclient._auth.shared import SharedLookup
from safeclient._boto import compat
from tests.processes import DEADLINE

JOB = Path(__file__).with_name("renamed_job.py")
USES = [each for each in vars(compat).values() if isinstance(each, compat.PrivateName)]
NEEDED = {name for use in USES if not use.loss for name in use.path.split(".") if name[0] == "_"}
OPTIONAL = {name for use in USES for name in use.path.split(".") if name[0] == "_"} - NEEDED


def read_without(name, scripted):
    scripted.put("key", b"value")
    output = subprocess.check_output([sys.executable, JOB, name], timeout=DEADLINE)
    return json.loads(output).values()


def test_no_name_is_missing_today(scripted, credential_server):
    assert list(read_without("_unheard_of", scripted)) == [["value"] * 3, []]


@pytest.mark.parametrize("name", sorted(NEEDED))
def test_a_needed_name_gives_an_error_that_names_it(scripted, credential_server, name):
    outcomes, _ = read_without(name, scripted)
    errors = [outcome for outcome in outcomes if outcome != "value"]
    assert errors
    for error in errors:
        assert f"botocore {botocore.__version__}" in error
        assert f"has no {name}," in error


@pytest.mark.long
@pytest.mark.parametrize("name", sorted(OPTIONAL))
def test_an_optional_name_gives_one_warning(scripted, credential_server, name):
    outcomes, (warning,) = read_without(name, scripted)
    assert outcomes == ["value"] * 3
    assert f"has no {name}," in warning


def test_no_other_module_overrides_or_inherits_a_private_name():
    """ruff's SLF001 sees neither."""
    package = Path(safeclient.__file__).parent
    for path in [*package.glob("_boto/*.py"), *package.glob("_backends/s3/*.py")]:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        used = {node.attr for node in attributes}
        methods = {
            member.name
            for node in nodes
            if isinstance(node, ast.ClassDef)
            for member in node.body
            if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef)
        }
        stored = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
        suspects = (methods - used) | (used - methods - stored) | (used & (NEEDED | OPTIONAL))
        private = {name for name in suspects if name[0] == "_" and not name.endswith("__")}
        ours = {"_fields", "_replace", *vars(SharedLookup)}  # a named tuple's are public
        assert private <= ours, path
