"""A seeded minute of what `python -m fuzz` runs for longer."""

import pytest
from support import run_script

from fuzz.rounds import Round


@pytest.mark.parametrize("seed", range(1, 5))
def test_a_round(seed):
    round_ = Round(seed, 40)
    assert [str(failure) for failure in round_.failures(round_.sources())] == []


@pytest.mark.parametrize("seed", [1, 2])
def test_a_round_of_nested_loops(seed):
    round_ = Round(seed, 20, nests=True)
    assert round_.sources()
    assert [str(failure) for failure in round_.failures(round_.sources())] == []


@pytest.mark.parametrize(
    ("driver", "devices", "seed"), [("pocl", 1, 5), ("pocl", 1, 6), ("oclgrind", 1, 7), (None, 4, 8), (None, 4, 9)]
)
def test_a_round_elsewhere(driver, devices, seed):
    source = f"""
        from fuzz.rounds import Round
        round_ = Round({seed}, 8)
        for failure in round_.failures(round_.sources()):
            raise SystemExit(failure)
    """
    # See test_loops_of_unknown_length_have_no_race for the check that is off.
    run_script(source, driver, OCLGRIND_UNINITIALIZED=None, ANYGPU_VIRTUAL_DEVICES=devices)


def test_a_planted_fault_is_found_and_shrunk():
    source = """
        from anygpu.compiler.emit.c import expressions
        from anygpu.ir.functions import Fn
        from fuzz.rounds import Round
        expressions._OPERATORS[Fn.SUB] = "+"
        round_ = Round(8, 12)
        failure = next(round_.failures(round_.sources()))
        print(len(failure.sources[0]), len(round_.shrunk(failure).sources[0]))
    """
    found, shrunk = map(int, run_script(source).stdout.split()[-2:])
    assert shrunk < found
