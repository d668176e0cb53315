"""Private names of JAX: each one that compat.py uses still exists, and no other module uses any."""

import ast
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

from anygpu import compat

PRIVATE = re.compile(r"jax\._src|jaxlib\.(_|xla_client)")


def imported_names(tree):
    """The full name of whatever the code imports, by its local name."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            names |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            names |= {alias.asname or alias.name: alias.name for alias in node.names}
    return names


def private_names():
    for function in ast.parse(Path(compat.__file__).read_text()).body:
        imported = imported_names(function)
        yield from filter(PRIVATE.match, imported.values())
        for node in ast.walk(function):
            is_of_module = isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
            if is_of_module and PRIVATE.match(module := imported.get(node.value.id, "")):
                yield f"{module}.{node.attr}"


@pytest.mark.parametrize("name", sorted(set(private_names())))
def test_jax_still_has(name):
    importlib.import_module("jax")
    assert pkgutil.resolve_name(name) is not None


def test_only_compat_imports_private_names():
    files = set(Path(compat.__file__).parent.rglob("*.py")) - {Path(compat.__file__)}
    imports = {file.name: imported_names(ast.parse(file.read_text(encoding="utf-8"))).values() for file in files}
    assert [(file, name) for file, names in imports.items() for name in names if PRIVATE.match(name)] == []
