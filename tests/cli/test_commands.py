"""`devices`, `cache`, and the ordinary mistakes of every command."""

import json
import os

import pytest
from cli_support import anygpu, anygpu_json
from fake_devices import device

from anygpu import settings
from anygpu.cli import backend
from anygpu.cli.main import main
from anygpu.runtime.cache.disk import DiskCache
from anygpu.runtime.devices.survey import list_devices


@pytest.fixture(autouse=True)
def own_variables(monkeypatch):
    monkeypatch.setattr(settings, "load", lambda: settings.read(os.environ))


def test_devices_lists_what_the_drivers_offer():
    listed = anygpu_json("devices", ANYGPU_DEVICE=None)
    facts = ("id", "name", "vendor", "kind", "memory_bytes", "driver_version", "has_f64", "has_f16")
    assert [entry["id"] for entry in listed] == [each.id for each in list_devices()]
    assert all(entry.keys() >= set(facts) for entry in listed)
    assert any(entry["chosen"] and entry["reason"] for entry in listed)


def test_devices_says_which_entries_are_one_card(monkeypatch, capsys):
    mac = device("opencl:0", "Apple M3", "integrated"), device("metal:0", "Apple M3", "integrated")
    monkeypatch.setattr(backend, "working_devices", lambda: mac)
    monkeypatch.delenv("ANYGPU_DEVICE", raising=False)
    assert main(["devices"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[:2] for line in lines[1:3]] == [["opencl:0", "Apple"], ["*", "metal:0"]]
    assert "opencl:0 is the same card as metal:0." in lines


def test_cache_shows_and_clears_only_its_entries(tmp_path, monkeypatch, capsys):
    def usage(*words):
        assert main(["cache", *words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("ANYGPU_CACHE_LIMIT", "1MiB")
    (tmp_path / "notes.txt").write_text("mine")
    DiskCache(tmp_path, 2**20).put("a" * 64, bytes(1000))
    shown = usage()
    assert (shown["folder"], shown["entries"], shown["limit_bytes"]) == (str(tmp_path), 1, 2**20)
    assert 1000 <= shown["bytes"] < 1100
    assert usage("clear") == shown | {"entries": 0, "bytes": 0}
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("words", "status", "complaint"),
    [
        ("benchmark", 2, "invalid choice: 'benchmark'"),
        ("bench mobilenet --examples 0", 2, "expected a whole number"),
        ("bench mobilenet --device cuda:0", 2, "unknown device 'cuda:0'"),
        ("bench mobilenet --device opencl:99", 1, "--device asks for the device opencl:99, which is not here"),
        ("bench suite sorting", 1, "The suite has no row 'sorting'"),
        ("profile absent.py", 1, "There is no script absent.py"),
        ("profile --trace absent/trace.json script.py", 1, "Cannot write the trace"),
        ("tune", 1, "Name the script"),
    ],
)
def test_a_mistake_in_the_arguments_gets_one_message(words, status, complaint):
    assert complaint in anygpu(*words.split(), status=status).stderr


@pytest.mark.parametrize("words", ["devices", "setup --auto", "cache", "bench kernels", "tune --reset"])
def test_a_mistake_in_the_settings_gets_one_message(tmp_path, words):
    config = tmp_path / "settings.toml"
    config.write_text("version = 1\ndevice = opencl\n")
    (line,) = anygpu(*words.split(), status=1, ANYGPU_CONFIG=config).stderr.splitlines()
    assert f"{config} is not valid TOML" in line
    assert "line 2" in line
