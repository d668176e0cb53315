"""The clock is the test's own, so that these say nothing of this machine's speed."""

import dataclasses
import re
import sys

import jax
import pytest

from anygpu import settings
from anygpu.cli.main import main
from anygpu.compiler import alone
from anygpu.compiler.cost.launches import rank
from anygpu.compiler.schedules.policy import Policy
from anygpu.ir.plan.steps import Code
from anygpu.plugin import offers, plans
from anygpu.runtime.cache.tuning_store import TuningStore
from anygpu.runtime.cache.winners import settings_of
from anygpu.runtime.runner import Runner
from anygpu.tools.tuning import search

SCRIPT = """
import jax, numpy as np
a = np.float32(np.arange(40 * 40).reshape(40, 40) % 7)
np.testing.assert_array_equal(jax.jit(lambda a: jax.nn.relu(a @ a - 300))(a), np.maximum(a @ a - 300, 0))
"""


class Tuner:
    """Runs `anygpu tune` on a matmul that has three candidates, numbered from the default."""

    def __init__(self, folder, patch):
        self.script, self.store = folder / "script.py", TuningStore(settings.load().cache_dir)
        self.script.write_text(SCRIPT)
        self.picked, self.times, self.spoil = [], None, {}
        pick = Policy.pick

        def pick_among_three(policy, schedule, group, costs):
            ranked = sorted(schedule.shortlist(), key=lambda config: rank(schedule.work(config), costs))
            schedule.shortlist, schedule.variants = lambda: ranked[:3], lambda config: []
            self.candidates, self.target = list(map(settings_of, ranked[:3])), costs.target
            self.picked.append(ranked.index(config := pick(policy, schedule, group, costs)))
            return config

        def numbered_plan(*arguments):
            plan = alone.plan_alone(*arguments)
            return dataclasses.replace(self.spoil.get(self.picked[-1], lambda x: x)(plan), name=str(self.picked[-1]))

        tuner = self

        class ClockedRunner(Runner):
            def seconds(self, arguments):
                assert super().seconds(arguments) > 0
                return tuner.times[int(self.plan.name)]

        patch.setattr(Policy, "pick", pick_among_three)
        patch.setattr(search, "plan_alone", numbered_plan)
        patch.setattr(search, "Runner", ClockedRunner)

    def tune(self, *times):
        """The numbers of the saved candidates."""
        self.times = times
        assert main(["tune", str(self.script)]) == 0
        return [self.candidates.index(winner) for winner in self.store.read(self.target).by_key.values()]

    def compiled_next(self):
        """The candidate that a new process would compile."""
        plans._winners.cache_clear()
        with offers.collecting():
            exec(SCRIPT, {})
        return self.picked[-1]


@pytest.fixture
def tuner(tmp_path, configure, schedule, monkeypatch):
    jax.devices()
    configure(cache_dir=tmp_path)
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "true")
    for name in ("argv", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    return Tuner(tmp_path, monkeypatch)


def test_a_bad_tile_gives_way_to_the_fastest_or_to_the_default(tuner):
    assert tuner.tune(2.0, 3.0, 1.0) == [2]
    assert tuner.compiled_next() == 2
    assert tuner.tune(2.0, 1.99, 9.0) == []
    assert tuner.compiled_next() == 0


def without_its_launches(plan):
    return dataclasses.replace(plan, steps=())


def with_a_wrong_sign(plan):
    (kernel,) = plan.kernels
    wrong, count = re.subn(r"(?i)\bfma\(", r"\g<0>-", kernel.parts[-1], count=1)
    assert count
    parts = (*kernel.parts[:-1], wrong)
    return dataclasses.replace(plan, kernels=(dataclasses.replace(kernel, parts=parts),))


def that_does_not_build(plan):
    return dataclasses.replace(plan, kernels=(Code("nonsense", ("nonsense",)),))


@pytest.mark.parametrize("schedule", ["cpu"])
@pytest.mark.parametrize(
    ("spoil", "reason"),
    [(without_its_launches, "wrong result"), (with_a_wrong_sign, "wrong result"), (that_does_not_build, "not build")],
)
def test_a_wrong_candidate_is_never_saved(tuner, capsys, spoil, reason):
    tuner.spoil = {2: spoil}
    assert tuner.tune(3.0, 2.0, 1.0) == [1]
    assert reason in capsys.readouterr().out
