"""A seeded minute of what `python -m fuzz` runs for longer."""

import pytest
from support import run_script

from fuzz.rounds import Round


@pytest.mark.parametrize("seed", range(1, 5))
def test_a_round(seed):
    round_ = Round(seed, 40)
    assert [str(failure) for failure in round_.failures(round_.sources())] == []


@pytest.mark.parametrize(("driver", "seed"), [("pocl", 5), ("pocl", 6), ("oclgrind", 7)])
def test_a_round_on_another_driver(driver, seed):
    source = f"""
        from fuzz.rounds import Round
        round_ = Round({seed}, 8)
        for failure in round_.failures(round_.sources()):
            raise SystemExit(failure)
    """
    run_script(source, driver, OCLGRIND_UNINITIALIZED=None)  # see test_an_open_loop_has_no_race


def test_a_planted_fault_is_found_and_shrunk():
    source = """
        from anygpu.compiler.render import expressions
        from anygpu.ir.functions import Fn
        from fuzz.rounds import Round
        expressions._OPERATORS[Fn.SUB] = "+"
        round_ = Round(2, 12)
        failure = next(round_.failures(round_.sources()))
        print(len(failure.sources[0]), len(round_.shrunk(failure).sources[0]))
    """
    found, shrunk = map(int, run_script(source).stdout.split()[-2:])
    assert shrunk < found
