"""Replace a file so that a reader sees the old one or the new one, whole."""

import os
import tempfile
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    """Makes the folder if it is missing. Raises OSError."""
    target = Path(os.path.realpath(path))  # a link into a folder of dotfiles stays a link
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        with open(Path(scratch, target.name), "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, target)
