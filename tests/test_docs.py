"""The `python` blocks of each page run, in order, as one script; and the reference shows the real signatures."""

import inspect
import re

import pytest
from support import ROOT, python, spelled

import midrun

PAGES = {page.name: page.read_text() for page in (ROOT / "docs").glob("*.md")}
SCRIPTS = {name: "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)) for name, text in PAGES.items()}


@pytest.mark.parametrize("page", sorted(name for name, script in SCRIPTS.items() if script))
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "midrun:" not in python(SCRIPTS[page]).stderr


@pytest.mark.parametrize("module", ["grain", "keras", "torch", "torchax"])
def test_the_reference_has_each_frameworks_names(module):
    section = PAGES["reference.md"].split(f"## `midrun.{module}`")[1].split("\n## ")[0]
    # In a process of its own, since importing these changes what a checkpoint holds.
    code = f"""
        import sys; sys.path.insert(0, {str(ROOT / "tests")!r})
        from support import midrun, spelled
        print(*(spelled(getattr(midrun.{module}, name)) for name in midrun.{module}.__all__), sep="\\n")
    """
    for signature in python(code).stdout.splitlines():
        assert signature in section


def test_the_reference_has_every_public_name():
    methods = [value for name, value in vars(midrun.Checkpointer).items() if not name.startswith("_")]
    for value in [getattr(midrun, name) for name in midrun.__all__] + methods:
        called = inspect.isfunction(value) or value is midrun.Checkpointer
        assert (spelled(value) if called else f"`{value.__name__}`") in PAGES["reference.md"]
