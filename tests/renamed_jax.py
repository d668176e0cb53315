"""A copy of jax in which one name has been changed throughout, as a release might."""

import functools
import os
import re
import shutil
from pathlib import Path

import jax


@functools.cache
def _sources():
    root = Path(jax.__file__).parent
    return {file.relative_to(root): file.read_text(encoding="utf-8") for file in root.rglob("*.py")}


def jax_without(names, folder):
    """Put `folder` on PYTHONPATH to use it. Names that jax also offers in public stay there."""
    copy = folder / "jax"
    shutil.copytree(Path(jax.__file__).parent, copy, copy_function=_link)
    definition = re.compile(rf"(?<!xc\.)(?<!xla_client\.)(?<!guard_lib\.)\b({'|'.join(names)})\b")  # not jaxlib's
    for path, text in _sources().items():
        if any(name in text for name in names):
            renamed = definition.sub(r"\1_moved", text)
            if path.parts[0] != "_src":
                renamed = re.sub(r"\b(\w+)_moved as \1_moved\b", r"\1_moved as \1", renamed)
            (copy / path).unlink()
            (copy / path).write_text(renamed, encoding="utf-8")
    return folder


def _link(source, target):
    (shutil.copy2 if os.name == "nt" else os.symlink)(source, target)
