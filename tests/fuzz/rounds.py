"""A round: the programs and the setup that one seed gives, checked; and the smallest form of a failure."""

import functools
import random
from dataclasses import dataclass

import hypothesis
import jax

from fuzz.comparison import Setup, check
from fuzz.programs import RECIPES, write

_LIMITS = {
    "cpu": {"vector_lanes": (4, 8, 16), "compute_units": (1, 3, 16), "max_kernel_arguments": (31,)},
    "gpu": {
        "max_group_size": (64, 128),
        "compute_units": (2, 60),
        "exact_divide_sqrt": (False,),
        "memory_bytes": (1 << 28,),
    },
}
_BATCH_SIZES = (1, 1, 2, 12, 16, 20)


@dataclass(frozen=True)
class Failure:
    sources: tuple[str, ...]
    setup: Setup
    error: Exception

    def __str__(self):
        return f"# {self.setup}\n" + "\n".join(self.sources) + f"\n{type(self.error).__name__}: {self.error}"


class Round:
    def __init__(self, seed, examples, schedule=None, nests=False):
        self._seed, self._examples, self._random = seed, examples, random.Random(seed)
        schedule = schedule or ("cpu", "gpu")[seed % 2]
        choose, chance = self._random.choice, lambda: self._random.random() < 0.3
        limits = tuple((name, choose(values)) for name, values in _LIMITS[schedule].items() if chance())
        self.setup = Setup(schedule, chance(), limits, seed * chance(), choose((1, 999)) * (nests and chance()))
        self._write = functools.partial(write, x64=self.setup.x64, nests=nests)
        self._salts = {}  # by source

    def sources(self):
        recipes = []
        self._explore(recipes.append, [hypothesis.Phase.generate])
        salts = [f"{self._seed}.{number}" for number in range(len(recipes))]
        self._salts = {self._write(recipe, salt): salt for recipe, salt in zip(recipes, salts, strict=True)}
        return list(self._salts)

    def failures(self, sources, announce=lambda batch: None):
        """`announce` sees each batch before it runs, in case it takes the process down."""
        while sources:
            size = self._random.choice(_BATCH_SIZES)
            batch, sources = sources[:size], sources[size:]
            announce(batch)
            yield from self._narrowed(batch)
        jax.clear_caches()

    def shrunk(self, failure):
        """Hypothesis draws the round's programs again. From the one that failed on, they are run."""
        if len(failure.sources) > 1:
            return failure
        seen = []

        def test(recipe):
            source = self._write(recipe, self._salts[failure.sources[0]])
            again = self._failure([source]) if seen or source in failure.sources else None
            if again and type(again.error) is type(failure.error):
                seen.append(again)
                raise again.error

        try:
            self._explore(test, [hypothesis.Phase.generate, hypothesis.Phase.shrink])
        except Exception:
            if not seen:
                raise
        return min([failure, *seen], key=lambda each: len(each.sources[0]))

    def _explore(self, test, phases):
        @hypothesis.seed(self._seed)
        @hypothesis.settings(
            max_examples=self._examples,
            phases=phases,
            database=None,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(RECIPES)
        def run(recipe):
            test(recipe)

        run()

    def _failure(self, sources):
        try:
            check(sources, self.setup)
        except Exception as error:
            return Failure(tuple(sources), self.setup, error)
        return None

    def _narrowed(self, sources):
        """The failures of the smallest parts of a batch that still fail."""
        if not (failure := self._failure(sources)):
            return []
        middle = len(sources) // 2
        return (middle and [*self._narrowed(sources[:middle]), *self._narrowed(sources[middle:])]) or [failure]
