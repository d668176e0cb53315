"""An Index is a symbolic position. Value ranges cancel most of the divisions and remainders that reshapes bring."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from anygpu.ir.functions import Fn
from anygpu.ir.kernel.nodes import Var


class Atom:
    """An Atom is a term that is not a sum. Atoms with one key are the same."""

    __slots__ = ("high", "key", "lanes", "low")

    def __init__(self, key: str, low: int, high: int, lanes: int) -> None:
        self.key, self.low, self.high, self.lanes = key, low, high, lanes


class Lane(Atom):
    """This is each lane's number within a vector."""

    __slots__ = ()


class Symbol(Atom):
    """A Symbol is an integer variable whose range is known."""

    __slots__ = ("var",)

    def __init__(self, key: str, low: int, high: int, var: Var) -> None:
        super().__init__(key, low, high, var.lanes)
        self.var = var


class Derived(Atom):
    """This is `fn(operand, constant)`, for `DIV`, `REM`, `MIN` and `MAX`."""

    __slots__ = ("constant", "fn", "operand")

    def __init__(self, fn: Fn, operand: Index, constant: int, low: int, high: int) -> None:
        super().__init__(f"{fn.name}({operand.key},{constant})", low, high, operand.lanes)
        self.fn, self.operand, self.constant = fn, operand, constant


Term = tuple[Atom, int]


class Index:
    """An Index is `constant + sum(factor * atom)`, between `low` and `high`. Larger factors stand first."""

    __slots__ = ("constant", "high", "key", "lanes", "low", "terms")

    def __init__(self, terms: Iterable[Term] = (), constant: int = 0) -> None:
        merged: dict[str, Term] = {}
        for atom, factor in terms:
            if atom.low == atom.high:
                constant += factor * atom.low
            else:
                merged[atom.key] = (atom, factor + merged[atom.key][1]) if atom.key in merged else (atom, factor)
        self.terms = tuple(sorted((term for term in merged.values() if term[1]), key=_larger_first))
        self.constant = low = high = constant
        lanes, key = 1, str(constant)
        for atom, factor in self.terms:
            low += factor * (atom.low if factor > 0 else atom.high)
            high += factor * (atom.high if factor > 0 else atom.low)
            lanes = max(lanes, atom.lanes)
            key += f"+{factor}*{atom.key}"
        self.low: int = low
        self.high: int = high
        self.lanes: int = lanes
        self.key: str = key

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.key == other.key

    def __repr__(self) -> str:
        return self.key

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return self._shifted(other) if other else self
        if not (self.terms and other.terms):
            return self + other.constant if self.terms else other + self.constant
        return Index(self.terms + other.terms, self.constant + other.constant)

    __radd__ = __add__

    def __mul__(self, factor: int) -> Index:
        return self if factor == 1 else weighted_sum([(self, factor)])

    __rmul__ = __mul__

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        whole, rest = self._multiples(divisor)
        if rest.high < divisor:
            return whole
        unit, coarse, _ = rest.split(divisor)
        if unit > 1:
            return whole + coarse // (divisor // unit)
        if inner := rest._just(Fn.DIV):
            return whole + inner.operand // (inner.constant * divisor)
        if (inner := rest._just(Fn.REM)) and inner.constant % divisor == 0:
            return whole + inner.operand // divisor % (inner.constant // divisor)
        return whole + of(Derived(Fn.DIV, rest, divisor, rest.low // divisor, rest.high // divisor))

    def __mod__(self, divisor: int) -> Index:
        _, rest = self._multiples(divisor)
        if rest.high < divisor:
            return rest
        unit, coarse, fine = rest.split(divisor)
        if unit > 1:
            return coarse % (divisor // unit) * unit + fine
        if (inner := rest._just(Fn.REM)) and inner.constant % divisor == 0:
            return inner.operand % divisor
        return of(Derived(Fn.REM, rest, divisor, 0, divisor - 1))

    def at_most(self, limit: int) -> Index:
        if self.high <= limit:
            return self
        return of(Derived(Fn.MIN, self, limit, min(self.low, limit), limit))

    def at_least(self, limit: int) -> Index:
        if self.low >= limit:
            return self
        return of(Derived(Fn.MAX, self, limit, limit, max(self.high, limit)))

    def confined(self, size: int) -> Index:
        """Return this index where it is in `range(size)`, and else one in that range.

        Vectors stay whole if they can.
        """
        if self.low >= 0 and self.high < size:
            return self
        unit, coarse, fine = self.split(size)
        return coarse.at_least(0).at_most(size // unit - 1) * unit + fine

    def split(self, multiple: int) -> tuple[int, Index, Index]:
        """Return `unit, coarse, fine`: `self == unit * coarse + fine`, `0 <= fine < unit`, and `unit` divides
        `multiple`.
        """
        unit = multiple
        for count, (_, factor) in enumerate(self.terms, 1):
            unit = math.gcd(unit, factor)
            if unit == 1:
                break
            fine = Index(self.terms[count:], self.constant)
            carry = fine.low // unit
            if fine.high // unit == carry:
                return unit, Index(((a, f // unit) for a, f in self.terms[:count]), carry), fine - carry * unit
        return 1, self, ZERO

    @property
    def symbols(self) -> set[str]:
        """These are the keys of the variables that it depends on."""
        inner = (atom.operand.symbols if isinstance(atom, Derived) else {atom.key} for atom, _ in self.terms)
        return set[str]().union(*inner)

    def unclamped(self) -> Index:
        """Return what this is wherever none of its minima and maxima takes effect."""
        parts = [
            (
                atom.operand.unclamped() if isinstance(atom, Derived) and atom.fn in (Fn.MIN, Fn.MAX) else of(atom),
                factor,
            )
            for atom, factor in self.terms
        ]
        return weighted_sum(parts, self.constant)

    def without_lane(self) -> Index | None:
        """Return the first lane's index if the lanes are consecutive, else None."""
        first, step = self.progression() or (None, 0)
        return first if step == 1 else None

    def progression(self) -> tuple[Index, int] | None:
        """Return the first lane's index and the step to each next one, if the lanes are evenly spaced."""
        varying = [term for term in self.terms if term[0].lanes > 1]
        if len(varying) != 1 or not isinstance(varying[0][0], Lane):
            return None
        return Index((term for term in self.terms if term[0].lanes == 1), self.constant), varying[0][1]

    def _shifted(self, amount: int) -> Index:
        """Return this plus a constant, without merging and sorting the terms again."""
        moved = object.__new__(Index)
        moved.terms, moved.lanes, moved.constant = self.terms, self.lanes, self.constant + amount
        moved.low, moved.high = self.low + amount, self.high + amount
        moved.key = str(moved.constant) + self.key.removeprefix(str(self.constant))
        return moved

    def _multiples(self, divisor: int) -> tuple[Index, Index]:
        """Return `whole, rest` with `self == whole * divisor + rest` and `0 <= rest.low < divisor`."""
        if self.low >= 0 and self.high < divisor:
            return ZERO, self
        rest = Index((term for term in self.terms if term[1] % divisor), self.constant)
        carry = rest.low // divisor
        whole = Index(((atom, f // divisor) for atom, f in self.terms if f % divisor == 0), carry)
        return whole, rest - carry * divisor

    def _just(self, fn: Fn) -> Derived | None:
        if len(self.terms) == 1 and not self.constant:
            atom, factor = self.terms[0]
            if factor == 1 and isinstance(atom, Derived) and atom.fn is fn:
                return atom
        return None


Position = tuple[Index, ...]


def _larger_first(term: Term) -> tuple[int, str]:
    return -abs(term[1]), term[0].key


ZERO = Index()


def of(value: Atom | Index | int) -> Index:
    if isinstance(value, Index):
        return value
    return Index([(value, 1)]) if isinstance(value, Atom) else Index((), value)


def lane_numbers(lanes: int) -> Index:
    return of(Lane(f"lane{lanes}", 0, lanes - 1, lanes))


def weighted_sum(parts: Sequence[tuple[Index, int]], constant: int = 0) -> Index:
    terms = [(atom, factor * weight) for index, weight in parts for atom, factor in index.terms]
    return Index(terms, constant + sum(index.constant * weight for index, weight in parts))


def strides(shape: Sequence[int]) -> list[int]:
    steps = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        steps[axis - 1] = steps[axis] * shape[axis]
    return steps


def flatten(position: Sequence[Index], shape: Sequence[int]) -> Index:
    """Return the row-major offset of a position."""
    flat = weighted_sum(list(zip(position, strides(shape), strict=True)))
    while (simpler := _rejoined(flat)) is not None:
        flat = simpler
    return flat


def unflatten(flat: Index, shape: Sequence[int]) -> Position:
    """Return the position at an offset that is known to be within the shape."""
    position = []
    size = math.prod(shape)
    for length, step in zip(shape, strides(shape), strict=True):
        outermost = length * step == size
        position.append(ZERO if length == 1 else flat // step if outermost else flat // step % length)
    return tuple(position)


def _rejoined(index: Index) -> Index | None:
    """Return the index after one step of putting quotients and remainders back together, or None if there is none to
    take.
    """
    if len(index.terms) < 2:
        return None
    factors = {atom.key: factor for atom, factor in index.terms}
    remainders = [(atom, f) for atom, f in index.terms if isinstance(atom, Derived) and atom.fn is Fn.REM]
    for atom, factor in remainders:
        quotient, scale = atom.operand // atom.constant, factor * atom.constant
        if quotient.terms and all(factors.get(a.key) == f * scale for a, f in quotient.terms):
            return weighted_sum([(index, 1), (of(atom), -factor), (quotient, -scale), (atom.operand, factor)])
        for outer, outer_factor in remainders:
            if outer_factor == scale and outer.operand == quotient:
                joined = atom.operand % (atom.constant * outer.constant)
                return weighted_sum([(index, 1), (of(atom), -factor), (of(outer), -scale), (joined, factor)])
    return None
