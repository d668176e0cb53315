"""What is sent to hosts: tar archives of the user's files, and a wheel of this very installation."""

import base64
import collections
import contextlib
import filecmp
import hashlib
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path

from anygpu.errors import AnygpuError
from anygpu.runtime.core import building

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
    """Pack the installed package again, so that hosts get exactly what runs here, with no index.

    It is for any system, since a host that cannot load the library builds its own from the sources.
    """
    installed = metadata.distribution(DISTRIBUTION)
    package = Path(__file__).parents[1]
    files = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for path in sorted(package.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    stem = f"{DISTRIBUTION.replace('-', '_')}-{installed.version}"
    sources = building.sources_folder()
    for path in sorted(sources.rglob("*.[ch]")):
        files[f"anygpu/runtime/core/sources/{path.relative_to(sources).as_posix()}"] = path.read_bytes()
    tag = "py3-none-any"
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


def unpack_fetched(archives: Mapping[int, Path], destination: Path, *, overwrites: bool) -> list[Path]:
    """Merge the ranks' archives into a folder. A file that differs between ranks goes under `rank-N`, for each."""
    with tempfile.TemporaryDirectory(dir=destination) as scratch:
        versions: dict[Path, dict[int, Path]] = collections.defaultdict(dict)
        for rank, archive in archives.items():
            with tarfile.open(archive) as opened:
                opened.extractall(folder := Path(scratch, str(rank)), filter="data")
            for path in filter(Path.is_file, sorted(folder.rglob("*"))):
                versions[path.relative_to(folder)][rank] = path
        moves = {}
        for name, copies in versions.items():
            first, *others = copies.values()
            if all(filecmp.cmp(first, other, shallow=False) for other in others):
                moves[destination / name] = first
            else:
                moves |= {destination / f"rank-{rank}" / name: path for rank, path in copies.items()}
        taken = [new for new, old in moves.items() if new.exists() and not filecmp.cmp(new, old, shallow=False)]
        if taken and not overwrites:
            raise AnygpuError(
                f"{taken[0]} is here already, and differs. Add --overwrite, or name another folder with --to."
            )
        for new, old in moves.items():
            new.parent.mkdir(parents=True, exist_ok=True)
            old.replace(new)
    return list(moves)
