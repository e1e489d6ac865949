"""docs/api.md is what the docstrings give today."""

import runpy
from pathlib import Path

import pytest

pytest.importorskip("griffe")

DOCS = Path(__file__).parents[1] / "docs"


def test_the_api_reference_is_up_to_date():
    render = runpy.run_path(str(DOCS / "generate_api.py"))["render"]
    assert (DOCS / "api.md").read_text() == render(), "run `make docs`, and commit docs/api.md"
