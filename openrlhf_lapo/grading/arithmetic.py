"""Settles the comparisons that need no computer algebra, in bounded time. Most wrong answers end here."""

import cmath
import math
import re
from fractions import Fraction
from functools import lru_cache

from openrlhf_lapo.grading.notation import NUMBER, VARIABLE

_Number = Fraction | complex

_MAX_BITS = 10_000
_MAX_FACTORIAL = 1000
_CLEAR_DIFFERENCE = 1e-4
_TOKEN = re.compile(rf"{NUMBER}|{VARIABLE}|\\[a-zA-Z]+|\S", re.ASCII)
_CONSTANTS = {r"\pi": complex(math.pi), "e": complex(math.e), "i": 1j}
# Equal expressions stay equal when every variable takes one value, whatever the variables are called.
_ANY_VARIABLE = complex(7)
_ENDS_OF_PRODUCT = {"", "+", "-", ")", "}", "]"}
_OPERATORS = {r"\cdot", r"\div", "/"}


def compare(gold: str, answer: str) -> bool | None:
    """True for equal rational numbers, False for expressions that clearly differ, and None if algebra must decide."""
    expected, given = _evaluate(gold), _evaluate(answer)
    if expected is None or given is None:
        return None
    if isinstance(expected, Fraction) and isinstance(given, Fraction):
        return expected == given
    try:
        return None if cmath.isclose(_inexact(expected), _inexact(given), rel_tol=_CLEAR_DIFFERENCE) else False
    except ArithmeticError:
        return None


@lru_cache(maxsize=1024)
def _evaluate(text: str) -> _Number | None:
    try:
        return _Reader(text).sum(until="")
    except ArithmeticError:
        return None


class _Reader:
    """Evaluates as it reads. Raises ArithmeticError at anything unknown, ambiguous, very large or imprecise."""

    def __init__(self, text: str) -> None:
        self._tokens = _TOKEN.findall(text)[::-1]

    def sum(self, until: str) -> _Number:
        total = self._product()
        while self._next() in ("+", "-"):
            term = self._product()
            before, total = total, _bounded(total + term)
            _require(isinstance(total, Fraction) or abs(total) > _CLEAR_DIFFERENCE * abs(complex(before)))
        _require(self._take() == until)
        return total

    def _product(self) -> _Number:
        product = self._signed()
        operator = ""
        while self._next() not in _ENDS_OF_PRODUCT:
            if self._next() in _OPERATORS:
                operator, factor = self._take(), self._signed()
            else:
                # Both "1/2x" and "2 3" can be read in two ways.
                _require(operator in ("", r"\cdot") and not re.fullmatch(NUMBER, self._next()))
                factor = self._power()
            product = _bounded(product * factor if operator in ("", r"\cdot") else product / factor)
        return product

    def _signed(self) -> _Number:
        sign = 1
        while self._next() in ("+", "-"):
            sign *= -1 if self._take() == "-" else 1
        return sign * self._power()

    def _power(self) -> _Number:
        value = self._atom()
        if self._next() == "!":
            self._take()
            value = Fraction(math.factorial(_count(value)))
        if self._next() == "^":
            self._take()
            value = _raise(value, self._group())
        return _bounded(value)

    def _atom(self) -> _Number:
        token = self._take()
        if token in ("(", "{"):
            return self.sum(until=")" if token == "(" else "}")
        if token == r"\frac":
            return self._group() / self._group()
        if token == r"\binom":
            return Fraction(math.comb(_count(self._group()), _count(self._group())))
        if token == r"\sqrt":
            degree: _Number = Fraction(2)
            if self._next() == "[":
                self._take()
                degree = self.sum(until="]")
            return _raise(self._group(), 1 / degree)
        if re.fullmatch(NUMBER, token):
            return Fraction(token)
        _require(token in _CONSTANTS or re.fullmatch(VARIABLE, token) is not None)
        return _CONSTANTS.get(token, _ANY_VARIABLE)

    def _group(self) -> _Number:
        _require(self._take() == "{")
        return self.sum(until="}")

    def _next(self) -> str:
        return self._tokens[-1] if self._tokens else ""

    def _take(self) -> str:
        return self._tokens.pop() if self._tokens else ""


def _raise(base: _Number, exponent: _Number) -> _Number:
    if isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent.denominator == 1:
        _require(abs(exponent) * (_bits(base) - 1) <= _MAX_BITS)
        return base**exponent.numerator
    base, exponent = _inexact(base), _inexact(exponent)
    # Which root of a negative number is meant is for the algebra to say.
    _require(abs(exponent) < 1000 and ((base.imag == 0 and base.real > 0) or exponent == round(exponent.real)))
    return base**exponent


def _count(value: _Number) -> int:
    _require(isinstance(value, Fraction) and value.denominator == 1 and 0 <= value <= _MAX_FACTORIAL)
    return int(value.real)


def _inexact(value: _Number) -> complex:
    return complex(_bounded(complex(value))) if value else 0j


def _bounded(value: _Number) -> _Number:
    _require(_bits(value) <= _MAX_BITS if isinstance(value, Fraction) else 1e-100 < abs(value) < 1e100)
    return value


def _bits(value: Fraction) -> int:
    return max(abs(value.numerator), value.denominator).bit_length()


def _require(condition: bool) -> None:
    if not condition:
        raise ArithmeticError
