"""Write the choice of device to the settings file, keeping whatever else the user has put there."""

from collections.abc import Sequence
from pathlib import Path

import tomlkit

from anygpu import settings
from anygpu.files import write_atomically


def save(path: Path, selectors: Sequence[str], comment: str) -> None:
    document = tomlkit.parse(settings.read_text(path))
    document["version"] = settings.FILE_VERSION
    document.pop("device", None)
    document["device"] = tomlkit.item(list(selectors)).comment(comment)
    _replace(path, document.as_string())


def forget(path: Path) -> str:
    """Returns what was done, as a sentence."""
    try:
        settings.read({"ANYGPU_CONFIG": str(path)})
    except settings.SettingsError:
        if not path.is_file():
            raise
        backup = path.replace(path.with_name(f"{path.name}.bak"))
        return f"{path} could not be read, and is now {backup}."
    document = tomlkit.parse(settings.read_text(path))
    if document.pop("device", None) is None:
        return "No device was saved."
    if document.keys() <= {"version"}:
        path.unlink()
    else:
        _replace(path, document.as_string())
    return f"Forgot the device saved in {path}."


def _replace(path: Path, text: str) -> None:
    try:
        write_atomically(path, text)
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror}. Set ANYGPU_CONFIG to a file that you may write."
        raise settings.SettingsError(message) from None
