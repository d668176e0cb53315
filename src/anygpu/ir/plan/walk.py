"""Walking a Plan's nested steps."""

from collections.abc import Iterator, Sequence

from anygpu.ir.plan import Branch, Repeat, Step, While


def bodies_of(step: Step) -> tuple[tuple[Step, ...], ...]:
    match step:
        case Repeat():
            return (step.body,)
        case While():
            return step.test, step.body
        case Branch():
            return step.branches
    return ()


def walk(steps: Sequence[Step], times: int = 1) -> Iterator[tuple[Step, int]]:
    """Every step, with how often it runs if each data-dependent body runs once."""
    for step in steps:
        yield step, times
        for body in bodies_of(step):
            yield from walk(body, times * step.count if isinstance(step, Repeat) else times)
