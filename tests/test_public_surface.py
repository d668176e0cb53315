"""The code offers exactly what docs/public.md lists."""

import argparse
import re
from pathlib import Path

import anygpu
from anygpu import settings
from anygpu.cli.main import COMMANDS, build_parser
from anygpu.pod import definition
from anygpu.runtime.cache import tuning_store
from anygpu.tools.bench import suite
from anygpu.tools.profiling import trace

ROOT = Path(__file__).parents[1]


def table(heading):
    """The rows of cells under a heading."""
    section = (ROOT / "docs/public.md").read_text(encoding="utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line[:1] == "|"][2:]


def names(cell):
    return re.findall("`(.+?)`", cell)


def options_by_command(parser):
    options = {option for action in parser._actions for option in action.option_strings} - {"-h", "--help"}
    below = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    found = {parser.prog: options} if options or not below else {}
    for subparser in below[0].choices.values() if below else ():
        found |= options_by_command(subparser)
    return found


def commands():
    found = {"anygpu": options_by_command(build_parser(None))["anygpu"]}
    for command in COMMANDS:
        options = options_by_command(build_parser(command))
        found |= {name: own for name, own in options.items() if name.split()[1:2] == [command]}
    return found


def test_python_names():
    assert [f"anygpu.{name}" for name in anygpu.__all__] == [names(row[0])[0] for row in table("Python")]
    assert all(callable(getattr(anygpu, name)) for name in anygpu.__all__)


def test_commands_and_their_options():
    assert commands() == {names(command)[0]: set(names(options)) for command, options in table("Commands")}


def test_variables():
    files = [*Path(anygpu.__file__).parent.rglob("*.py"), ROOT / "hatch_build.py"]
    quoted = {name for file in files for name in re.findall(r'"(ANYGPU_[A-Z_]+)"', file.read_text(encoding="utf-8"))}
    assert quoted | set(settings.VARIABLES) == {name for row in table("Variables") for name in names(row[0])}
    manual = (ROOT / "docs/install.md").read_text(encoding="utf-8")
    assert [key for key in settings.PARSERS if f"| `ANYGPU_{key.upper()}` | `{key}` |" not in manual] == []


def test_versions_of_stored_formats():
    assert {row[0]: int(names(row[1])[0]) for row in table("Stored formats")} == {
        "Settings file": settings.FILE_VERSION,
        "Pod definition": definition.FILE_VERSION,
        "Tuning": tuning_store.FORMAT_VERSION,
        "Suite results": suite.FORMAT_VERSION,
        "Profile trace": trace.FORMAT_VERSION,
    }
