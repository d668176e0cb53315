"""What Intel's OpenCL runtime for CPUs needs before it is loaded."""

import contextlib
import hashlib
import mmap
import os
import shutil
import sys
import tempfile
from pathlib import Path

from anygpu import settings

_OPTIONS_VARIABLE = "CL_CONFIG_LLVM_OPTIONS"
_OPTIONS = (
    # A pass that moves scalar integer arithmetic to vector registers has computed `min(x, ~x)` wrongly.
    "-disable-x86-scalar-to-vector",
    # Type-based alias analysis has missed stores to a private array, and moved its loads out of a loop.
    "-enable-tbaa=false",
    # A pass that computes values again after a barrier, in place of saving them, has crashed.
    "-sycl-barrier-copy-instruction-threshold=0",
    # Joining the ends of branches has left a local array in static memory, which all work-groups share.
    "-simplifycfg-sink-common=false",
)
# These look for their own files in /proc/self/maps, and stop reading the line at a space.
_SELF_LOCATING = ("libintelocl.so", "libcommon_clang.so")


def prepare(library: str) -> str:
    _switch_off_faulty_passes(library)
    if library.lower().endswith(".dll"):
        _point_to_tbb()
        return library
    real = Path(os.path.realpath(library))
    return str(_without_spaces(real.parent) / real.name) if real.is_file() and _has_space(real) else library


def _switch_off_faulty_passes(library: str) -> None:
    present = os.environ.get(_OPTIONS_VARIABLE, "").split()
    if not (missing := [option for option in _OPTIONS if option not in present]):
        return
    # An option that this version does not know would end the process.
    with contextlib.suppress(OSError, ValueError), open(library, "rb") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            known = [option for option in missing if contents.find(option[1:].partition("=")[0].encode()) >= 0]
        os.environ[_OPTIONS_VARIABLE] = " ".join([*present, *known])


def _point_to_tbb() -> None:
    """On Windows it looks only where its installer would have recorded, and pip runs no installer."""
    from importlib import metadata

    with contextlib.suppress(metadata.PackageNotFoundError):
        for file in metadata.files("tbb") or []:
            if file.name == "tbb12.dll":
                os.environ.setdefault("CL_CONFIG_TBB_DLL_PATH", os.path.dirname(os.path.abspath(file.locate())))


def _has_space(path: Path) -> bool:
    return any(character.isspace() for character in str(path))


def _without_spaces(folder: Path) -> Path:
    """A twin of the folder, made of links where they will do; or the folder itself, if there is no place for one."""
    if sys.platform == "win32":
        return folder
    contents = [(entry.name, entry.lstat().st_mtime_ns) for entry in sorted(folder.iterdir()) if entry.suffix != ""]
    name = hashlib.sha256(repr((folder, contents)).encode()).hexdigest()[:16]
    for place in (settings.load().cache_dir / "drivers", Path(tempfile.gettempdir(), f"anygpu-drivers-{os.getuid()}")):
        with contextlib.suppress(OSError):
            if _has_space(place.resolve()):
                continue
            place.mkdir(mode=0o700, parents=True, exist_ok=True)
            if place.lstat().st_uid != os.getuid():  # we are about to run what it holds
                continue
            if not (place / name).exists():
                _make_twin(folder, place / name)
            return place / name
    return folder


def _make_twin(folder: Path, twin: Path) -> None:
    with tempfile.TemporaryDirectory(dir=twin.parent) as draft:
        (built := Path(draft, "twin")).mkdir()
        copies: dict[Path, Path] = {}
        for entry in folder.iterdir():
            link, real = built / entry.name, entry.resolve()
            if not entry.name.startswith(_SELF_LOCATING):
                link.symlink_to(entry)
                continue
            try:
                link.hardlink_to(copies.get(real, real))
            except OSError:  # on another disk
                shutil.copy(real, link)
            copies[real] = link
        with contextlib.suppress(OSError):  # another process was first
            built.rename(twin)
