"""`make docs`: builds reference.md from the docstrings of the public names."""

import importlib
import inspect
from pathlib import Path

import docstring_parser

MODULES = [
    "midrun",
    "midrun.torch",
    "midrun.jax",
    "midrun.transformers",
    "midrun.lightning",
    "midrun.keras",
    "midrun.grain",
    "midrun.torchax",
]
PAGE = Path(__file__).with_name("reference.md")
OPENING = """# Reference

<!-- Built from the docstrings by `make docs`. Edit those, not this page. -->

These are all the public names. Anything with a leading underscore may change. A path is a `str`, a `Path`, or the URL
of a bucket. A bad argument raises `TypeError` or `ValueError`. Warnings start with `midrun:`."""


def public_names(module):
    """Each name of the module with its object: functions and classes, and then errors."""
    found = [(name, getattr(module, name)) for name in module.__all__]
    return sorted(found, key=lambda item: (_is_error(item[1]), item[0].lower()))


def members(kind):
    """The public methods and properties that a class documents itself."""
    own = vars(kind).items() if inspect.isclass(kind) else ()
    return [(name, member) for name, member in own if name[0] != "_" and _is_documented(member)]


def parameters(obj):
    """None for what users do not call: a property, an error, or a class that only midrun makes."""
    if isinstance(obj, property) or _is_error(obj) or (inspect.isclass(obj) and not parse(obj).params):
        return None
    found = inspect.signature(obj).parameters.values()
    return [each.replace(annotation=each.empty) for each in found if each.name != "self"]


def parse(obj):
    return docstring_parser.parse(inspect.getdoc(obj) or "", docstring_parser.Style.GOOGLE)


def entry(level, name, obj):
    doc, given = parse(obj), parameters(obj)
    parts = [f"{'#' * level} `{name}`"]
    if given is not None:
        parts.append(f"```\n{name.rpartition('.')[2]}{inspect.Signature(given)}\n```")
    parts.append(doc.description.strip())
    parts.append(_table("Argument", "Meaning", [(each.arg_name, each.description) for each in doc.params]))
    if doc.returns:
        text = ": ".join(filter(None, [doc.returns.type_name, doc.returns.description]))
        parts.append(f"**Returns:** {' '.join(text.split())}")
    parts.append(_table("Raises", "When", [(each.type_name, each.description) for each in doc.raises]))
    parts += [f"```pycon\n{each.description.strip()}\n```" for each in doc.examples]
    return "\n\n".join(filter(None, parts))


def build():
    parts = [OPENING]
    for module in map(importlib.import_module, MODULES):
        parts.append(f"## `{module.__name__}`")
        for name, obj in public_names(module):
            parts.append(entry(3, f"{module.__name__}.{name}", obj))
            parts += [entry(4, f"{name}.{below}", member) for below, member in members(obj)]
    return "\n\n".join(parts) + "\n"


def _is_error(obj):
    return inspect.isclass(obj) and issubclass(obj, BaseException)


def _is_documented(member):
    return (inspect.isfunction(member) or isinstance(member, property)) and bool(member.__doc__)


def _table(left, right, rows):
    lines = ["| `{}` | {} |".format(key, " ".join(text.split()).replace("|", "\\|")) for key, text in rows]
    return "\n".join([f"| {left} | {right} |", "|---|---|", *lines]) if rows else ""


if __name__ == "__main__":
    PAGE.write_text(build(), "utf-8")
