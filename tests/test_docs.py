"""The manual's Python runs, a page at a time."""

import re
import runpy
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest

import driftbridge as db

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}


@pytest.mark.parametrize("page", [name for name, code in PAGES.items() if code])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.random.seed(0)
    names = {}
    exec(compile(PAGES[page], page, "exec"), names)
    assert "db" in names


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_each_example_checks_itself_or_draws_for_the_manual(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script))
    drawn = {path.name for path in tmp_path.glob("*.png")}
    assert drawn or "assert" in script.read_text("utf-8")
    assert drawn <= {path.name for path in ROOT.glob("docs/images/*")}


def test_the_map_of_the_mathematics_names_real_functions_and_tests():
    page = (ROOT / "docs/mathematics.md").read_text("utf-8")
    tests = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/test_*.py"))
    assert all(map(callable, attrgetter(*re.findall(r"`db\.([\w.]+)`", page))(db)))
    named = re.findall(r"\| `(\w+)` \|$", page, re.MULTILINE)
    assert len(named) > 40
    assert not [name for name in named if f"def test_{name}(" not in tests]


def test_the_reference_has_every_public_name():
    listed = re.findall(
        r"::: driftbridge\.(\w+)\.?(\w*)", (ROOT / "docs/reference.md").read_text("utf-8")
    )
    assert {name for name, _ in listed} == set(db.__all__)
    assert {inner for name, inner in listed if name == "solvers"} == set(db.solvers.__all__)
