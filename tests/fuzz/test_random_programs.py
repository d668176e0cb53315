"""A seeded minute of what `python -m fuzz` runs for longer."""

import jax
import numpy as np
import pytest
from support import on_cpu, run_script

from fuzz import costs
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


@pytest.mark.parametrize("seed", range(1, 9))
def test_the_cost_modes_programs_give_the_cpus_values(seed):
    program, arguments = costs.load(seed)
    got, expected = jax.jit(program)(*arguments(192)), on_cpu(program, *arguments(192))
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, atol=2e-3 * abs(y).max())


def test_the_cost_mode_names_what_is_over_its_limit():
    fine, slow, large = costs.Cost(0.9, 1, 1), costs.Cost(2.9, 1, 1), costs.Cost(1, 4, 1)
    found = [costs.complaints(each) for each in ([fine, fine], [slow], [fine, slow], [large])]
    assert found == [[], [], ["growth x3.2"], ["memory x4.0"]]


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
