"""The `python` blocks of each page run, in order, as one script. apart/docstrings.py tests the reference."""

import re

import pytest
from support import ROOT, python

pytestmark = pytest.mark.processes

PAGES = {page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}
SCRIPTS = {name: "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)) for name, text in PAGES.items()}


@pytest.mark.parametrize("page", sorted(name for name, script in SCRIPTS.items() if script))
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "midrun:" not in python(SCRIPTS[page]).stderr
