"""The manual's examples run, and what it points to exists."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.zygote import preloaded

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
FRAMEWORKS = {"streaming", "lightning", "transformers"}
EXTRAS = {"torch", "fsspec", *FRAMEWORKS}


def name_of(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


def python_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def anchor_for(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def anchors_of(page):
    return set(map(anchor_for, re.findall(r"^#+ (.*)", page.read_text(), re.M)))


def extras_of(page):
    imported = re.findall(r"^(?:from|import) (?:safeclient\.)?(\w+)", python_of(page), re.M)
    return EXTRAS & set(imported)


def scripts():
    for page in filter(python_of, PAGES):
        is_slow = page.parent.name == "guides" and extras_of(page) & FRAMEWORKS
        yield pytest.param(page, id=name_of(page), marks=[pytest.mark.long] if is_slow else [])


@pytest.mark.parametrize("page", list(scripts()))
def test_a_pages_examples_run(page, bucket, tmp_path):
    extras = extras_of(page)
    for extra in sorted(extras):
        pytest.importorskip(extra)
    (tmp_path / "page.py").write_text(python_of(page).replace("my-bucket", bucket.name))
    libraries = "frameworks" if extras & FRAMEWORKS else "torch" if "torch" in extras else None
    with preloaded(libraries) if libraries else contextlib.nullcontext():
        subprocess.run([sys.executable, "page.py"], cwd=tmp_path, check=True, timeout=360)


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/guides/*.md")), ids=name_of)
def test_a_guide_checks_its_result_and_is_one_click_from_the_readme(page):
    assert "assert" in python_of(page)
    assert f"(docs/guides/{page.name}" in (ROOT / "README.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors_of(path), f"{target}#{anchor}"


def test_the_users_pages_have_under_20000_words():
    """Detail that only a contributor needs belongs in docs/internals."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("docs/guides/*.md")]
    counted = [page for page in pages if page.name not in ("api.md", "benchmarks.md")]
    assert sum(len(page.read_text().split()) for page in counted) < 20_000


def test_each_guarantee_names_a_test_that_exists():
    page = (ROOT / "docs/internals/guarantees.md").read_text()
    named = re.findall(r"(tests/[\w/]+\.py)::(\w+)", page)
    assert len(named) > 30
    assert [name for path, name in named if f"def {name}(" not in (ROOT / path).read_text()] == []


def numbers_in(text):
    return set(re.findall(r"\b\d+(?:[,.]\d+)*", text))


def test_each_figure_of_the_readme_is_in_the_section_that_its_row_links_to():
    _, *parts = re.split(r"^## (.*)", (ROOT / "docs/benchmarks.md").read_text(), flags=re.M)
    sections = dict(zip(map(anchor_for, parts[::2]), parts[1::2], strict=True))
    table = re.search(r"## Measured\n.*?--\|\n(\|.*?)\n\n", PAGES[0].read_text(), re.S)[1]
    rows = table.splitlines()
    assert len(rows) > 5
    for row in rows:
        anchor, figures = re.search(r"benchmarks\.md#([\w-]+)\)[^|]*(.*)", row).groups()
        lines = map(numbers_in, re.split(r"\n(?=\|)|\n\n", sections[anchor]))
        assert any(numbers_in(figures) <= line for line in lines), row
