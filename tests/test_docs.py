"""The manual's Python runs, a page at a time."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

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
def test_each_example_draws_pictures_that_the_manual_shows(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script))
    drawn = {path.name for path in tmp_path.glob("*.png")}
    assert drawn
    assert drawn <= {path.name for path in ROOT.glob("docs/images/*")}
