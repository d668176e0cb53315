"""Compare a result with the reference."""

from dataclasses import dataclass

import jax
import numpy as np

from anygpu.tools.bench.models.layers import Tree


@dataclass(frozen=True, slots=True)
class Tolerance:
    limit: float = 1e-4
    # Judge each array by its root mean square, not by its worst element.
    by_norm: bool = False


DEFAULT_TOLERANCE = Tolerance()


@dataclass(frozen=True, slots=True)
class Verdict:
    """An element's error is its distance from the reference, over the largest magnitude in the reference array."""

    max_error: float
    max_abs_error: float
    fail_ratio: float  # the share of elements whose error passes the tolerance

    @property
    def correctness(self) -> str:
        return "PASS" if self.fail_ratio == 0 else "FAIL"


WRONG = Verdict(np.inf, np.inf, 1.0)


def compare(result: Tree, reference: Tree, tolerance: Tolerance = DEFAULT_TOLERANCE) -> Verdict:
    """Integers must be equal. No benchmark yields NaN or infinity, so either is wrong on both sides."""
    ours, theirs = ([np.asarray(leaf) for leaf in jax.tree.leaves(tree)] for tree in (result, reference))
    if [leaf.shape for leaf in ours] != [leaf.shape for leaf in theirs]:
        return WRONG
    max_error = max_abs_error = 0.0
    failed = 0
    for got, wanted in zip(ours, theirs, strict=True):
        exact = wanted.dtype.kind in "biu"
        with np.errstate(invalid="ignore"):
            distance = np.abs(got.astype(np.float64) - wanted if exact else got - wanted)
        distance = np.where(np.isfinite(distance), distance, np.inf)
        max_abs_error = max(max_abs_error, float(distance.max(initial=0)))
        finite = wanted[np.isfinite(wanted)]
        magnitude = float(np.linalg.norm(finite) if tolerance.by_norm else np.abs(finite).max(initial=0)) or 1.0
        if tolerance.by_norm:
            distance = np.full(distance.shape, np.linalg.norm(distance))
        failed += int(np.count_nonzero(distance > (0 if exact else tolerance.limit * magnitude)))
        max_error = max(max_error, float(distance.max(initial=0)) / magnitude)
    return Verdict(max_error, max_abs_error, failed / max(1, sum(leaf.size for leaf in theirs)))
