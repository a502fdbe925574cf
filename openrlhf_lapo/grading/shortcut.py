"""Gives the algebra's verdict on short, everyday expressions without SymPy, whose start costs half a second."""

import cmath
import math
import re
from collections.abc import Mapping
from fractions import Fraction
from functools import cache
from itertools import pairwise
from typing import Any

from openrlhf_lapo.grading import arithmetic, symbols
from openrlhf_lapo.grading.matching import Kind

_MAX_CHARS = 100
_MAX_EVALUATIONS = 400
# Small parts cannot make a difference that so many digits miss.
_MAX_BITS = 300
_DIGITS = 500
_DIGITS_LOST = 50

_INTERVAL = re.compile(r"([(\[])([^,]+), ?([^,]+)([)\]])")
_INFINITIES = {r"\infty": math.inf, r"-\infty": -math.inf}

_Interval = tuple[str, Fraction | float, Fraction | float, str]


class UndecidedError(Exception):
    """Only the algebra can tell."""


class Shortcut:
    """An `Algebra` for one answer. It runs in the caller's process, so it gives up after a fixed amount of work."""

    def __init__(self) -> None:
        self._evaluations = 0

    def __call__(self, kind: Kind, gold: str, answer: str) -> bool:
        if max(len(gold), len(answer)) > _MAX_CHARS:
            raise UndecidedError
        if any(token.lastgroup is None for text in (gold, answer) for token in symbols.tokens(text)):
            return False
        try:
            if kind == "expression":
                return self._same_expression(gold, answer)
            if kind == "set" and _differ(self._intervals(gold), self._intervals(answer)):
                return False
        except ArithmeticError:
            pass
        raise UndecidedError

    def _same_expression(self, gold: str, answer: str) -> bool:
        inexact = []
        for point in _points(gold, answer):
            expected, given = self._value(gold, point), self._value(answer, point)
            settled = arithmetic.compare_values(expected, given)
            if settled is False:
                return False
            if settled is None:
                inexact.append(point)
        for point in inexact:
            expected, given = (_precise().convert(self._value(text, point, _precise())) for text in (gold, answer))
            if abs(expected - given) * 10 ** (_DIGITS - _DIGITS_LOST) > abs(expected):
                raise UndecidedError
        return True

    def _intervals(self, union: str) -> list[_Interval]:
        intervals: list[_Interval] = []
        for piece in union.split(r"\cup"):
            if not (parts := _INTERVAL.fullmatch(piece)):
                raise UndecidedError
            low, high = (_INFINITIES.get(end) or self._value(end, {}) for end in (parts[2], parts[3]))
            if isinstance(low, complex) or isinstance(high, complex) or low >= high:
                raise UndecidedError
            intervals.append((parts[1], low, high, parts[4]))
        return intervals

    def _value(self, text: str, point: Mapping[str, Fraction], library: Any = cmath) -> arithmetic.Number:
        self._evaluations += 1
        if self._evaluations > _MAX_EVALUATIONS:
            raise UndecidedError
        return arithmetic.Reader(text, point.get, library, _MAX_BITS).sum(until="")


def _points(gold: str, answer: str) -> list[dict[str, Fraction]]:
    """The algebra's points, keyed by each variable as it is written."""
    fold_case = symbols.folds_case(gold, answer)
    expected, given = (
        {
            token[0]: symbols.variable_name(token[0], fold_case)
            for token in symbols.tokens(text)
            if token.lastgroup == "variable" and token[0] not in ("e", "i")
        }
        for text in (gold, answer)
    )
    names = expected | given
    if symbols.are_period_indices(set(expected.values()), set(given.values()), r"\pi" in gold):
        names = dict.fromkeys(names, "k")
    order = sorted(set(names.values()))
    has_steps = any(opening in gold + answer for opening in arithmetic.STEPS)
    return [
        {token: values[order.index(name)] for token, name in names.items()}
        for values in symbols.points(order, has_steps, signed=False)
    ]


@cache
def _precise() -> Any:
    """Like `cmath`, with many digits. A context of its own leaves the precision of other users of mpmath alone."""
    import mpmath

    context = mpmath.MPContext()
    context.dps = _DIGITS
    return context


def _differ(first: list[_Interval], second: list[_Interval]) -> bool:
    """Two unions that differ do so at an end, or between two ends, or beyond all of them."""
    ends = sorted({end for interval in first + second for end in interval[1:3] if isinstance(end, Fraction)})
    beyond = sum(map(abs, ends), Fraction(1))
    trials = [*ends, *((low + high) / 2 for low, high in pairwise(ends)), -beyond, beyond]
    return any(_holds(first, trial) != _holds(second, trial) for trial in trials)


def _holds(union: list[_Interval], number: Fraction) -> bool:
    return any(
        low < number < high or (opening, number) == ("[", low) or (number, closing) == (high, "]")
        for opening, low, high, closing in union
    )
