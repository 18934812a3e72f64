"""Every public name is documented, its example runs, and docs/reference.md is what `make docs` builds."""

import doctest
import importlib
import inspect
import subprocess
import sys

import pytest

from docs import build_reference as reference

NAMES = {
    f"{module.__name__}.{name}": obj
    for module in map(importlib.import_module, reference.MODULES)
    for name, obj in reference.public_names(module)
}
MEMBERS = {f"{name}.{below}": member for name, obj in NAMES.items() for below, member in reference.members(obj)}


@pytest.mark.parametrize("name", NAMES | MEMBERS)
def test_arguments_and_results_are_documented(name):
    obj = (NAMES | MEMBERS)[name]
    doc = reference.parse(obj)
    assert doc.short_description
    given = reference.parameters(obj) or []
    assert [each.arg_name.lstrip("*") for each in doc.params] == [each.name for each in given]
    if inspect.isfunction(obj):
        assert (doc.returns is not None) == (inspect.signature(obj).return_annotation is not None)


@pytest.mark.parametrize("name", NAMES)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(NAMES[name]), {}, name, None, None)
    assert any(each.want for each in example.examples)
    if name.startswith("midrun.transformers"):  # no `Trainer` runs in a process that has imported torchax
        (tmp_path / "example.txt").write_text(example.docstring)
        subprocess.run([sys.executable, "-m", "doctest", "-o", "ELLIPSIS", "example.txt"], check=True)
    else:
        assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed == 0


def test_the_reference_is_current():
    assert reference.PAGE.read_text("utf-8") == reference.build(), "run `make docs`"
