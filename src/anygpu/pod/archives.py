"""What is sent to hosts: tar archives of the user's files, and a wheel of this very installation."""

import base64
import contextlib
import email
import hashlib
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

from packaging import tags

from anygpu.errors import AnygpuError

DISTRIBUTION = "jax-anygpu"


@contextlib.contextmanager
def packed(paths: Sequence[Path]) -> Iterator[Path]:
    """A temporary archive that holds each file or folder under its last name. Links are followed, as by scp."""
    by_name: dict[str, Path] = {}
    for path in paths:
        if not path.exists():
            raise AnygpuError(f"There is no file or folder {path}.")
        name = path.resolve().name if path.name in ("", "..") else path.name
        if not by_name.setdefault(name, path).samefile(path):
            raise AnygpuError(f"{by_name[name]} and {path} would both arrive as {name}. Copy the folders around them.")
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "files.tar")
        with tarfile.open(target, "w", dereference=True) as archive:
            for name, path in by_name.items():
                archive.add(path, name, filter=_for_another_host)
        yield target


def _for_another_host(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    if not (member.isfile() or member.isdir()) or Path(member.name).name == "__pycache__":
        return None
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mode |= 0o700 if member.isdir() else 0o600  # so that the next copy can replace it
    return member


def write_own_wheel(folder: Path) -> Path:
    """Pack the installed package again, so that hosts get exactly what runs here, with no index or compiler."""
    installed = metadata.distribution(DISTRIBUTION)
    package = Path(__file__).parents[1]
    files = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for path in sorted(package.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    stem = f"{DISTRIBUTION.replace('-', '_')}-{installed.version}"
    # An editable install is tagged for any system, though its library is for this one.
    recorded = email.message_from_string(installed.read_text("WHEEL") or "").get("Tag", "py3-none-any")
    platform = min(each.platform for each in tags.parse_tag(recorded))
    tag = tags.Tag("py3", "none", next(tags.platform_tags()) if platform == "any" else platform)
    info = f"{stem}.dist-info"
    for name in ("METADATA", "entry_points.txt"):
        files[f"{info}/{name}"] = (installed.read_text(name) or "").encode()
    files[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nGenerator: anygpu\nRoot-Is-Purelib: false\nTag: {tag}\n".encode()
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    wheel = folder / f"{stem}-{tag}.whl"
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return wheel


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
