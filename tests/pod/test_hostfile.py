import pytest

from anygpu.errors import AnygpuError
from anygpu.pod.hostfile import Host, read_hosts

TWO_HOSTS = (Host("alpha"), Host("10.0.0.2", "ada", 2222))


def read(tmp_path, data):
    path = tmp_path / "hosts"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_hosts(path)


@pytest.mark.parametrize(
    "data",
    [
        "alpha\nada@10.0.0.2:2222\n",
        "alpha\nada@10.0.0.2:2222",
        "# the pod\n\nalpha # first\n  \n\tada@10.0.0.2:2222#second\n\n",
        "alpha\r\nada@10.0.0.2:2222\r\n",
        "alpha\rada@10.0.0.2:2222\r",
        "\ufeffalpha\n\ufeffada@10.0.0.2:2222\n",
        "alpha\r\nada@10.0.0.2:2222\r\n".encode("utf-16"),
        "alpha slots=4\nada@10.0.0.2:2222\tslots = 4 max_slots=8\n",
        "alpha\N{NO-BREAK SPACE}SLOTS=4\nssh://ada@10.0.0.2:2222\n",
    ],
)
def test_spellings_read_the_same(tmp_path, data):
    assert read(tmp_path, data) == TWO_HOSTS


@pytest.mark.parametrize(
    ("line", "host"),
    [
        ("fd00::1", Host("fd00::1")),
        ("ada@[FD00:0::1]:22", Host("fd00::1", "ada", 22)),
        ("ada@example.org@gpu_1.lab", Host("gpu_1.lab", "ada@example.org")),
        ("alpha address=10.1.0.1", Host("alpha", address="10.1.0.1")),
    ],
)
def test_forms_of_a_host(tmp_path, line, host):
    assert read(tmp_path, line) == (host,)
    assert read(tmp_path, str(host))[0].name == host.name


@pytest.mark.parametrize(
    "line",
    [
        *("-oProxyCommand=x", "-l@beta", "beta;ls", "$(beta)", "beta,gamma", "beta gamma", "@beta", "ada@"),
        *("beta:", "beta:0", "beta:70000", "beta:ssh", "a:b:c", "beta slots=many", "beta address=gamma", "node[1-4]"),
    ],
)
def test_a_malformed_line_is_named(tmp_path, line):
    with pytest.raises(AnygpuError, match="hosts, line 3: cannot read") as caught:
        read(tmp_path, f"alpha\n\n{line}\n")
    assert line in str(caught.value)


@pytest.mark.parametrize("line", ["alpha", "ALPHA slots=2", "ada@alpha:22", "alpha."])
def test_a_duplicate_is_named(tmp_path, line):
    with pytest.raises(AnygpuError, match=r"line 3: .* is already on line 1"):
        read(tmp_path, f"alpha\nbeta\n{line}\n")


def test_two_ports_are_two_hosts(tmp_path):
    assert [host.port for host in read(tmp_path, "gate:2201\ngate:2202\n")] == [2201, 2202]


def test_an_empty_or_missing_file_is_an_error(tmp_path):
    with pytest.raises(AnygpuError, match="lists no hosts"):
        read(tmp_path, "# none\n")
    with pytest.raises(AnygpuError, match="There is no host file"):
        read_hosts(tmp_path / "missing")
