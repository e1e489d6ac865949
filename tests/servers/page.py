"""The tables of docs/servers.md, which the tests hold true."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/servers.md"


def table_under(heading):
    """Its rows, as lists of cells. The first is the header."""
    section = PAGE.read_text().partition(f"\n## {heading}\n")[2]
    header, _, *rows = re.search(r"(^\|.*\n)+", section, re.M)[0].splitlines()
    return [[cell.strip() for cell in row[1:-1].split("|")] for row in [header, *rows]]


def rights_by_task():
    _, *rows = table_under("Least rights")
    rights, above = {}, set()
    for task, cell in rows:
        named = {f"s3:{name}" for name in re.findall(r"`(\w+)`", cell)}
        rights[task] = above = named | above if cell.startswith("Those") else named
    return rights
