"""Settles the comparisons that need no computer algebra, in bounded time. Most wrong answers end here."""

import cmath
import math
import re
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache
from typing import Any

from openrlhf_lapo.grading.notation import NUMBER, VARIABLE

Number = Fraction | complex

STEPS = {r"\lfloor": (r"\rfloor", math.floor), r"\lceil": (r"\rceil", math.ceil)}

_MAX_BITS = 10_000
_MAX_FACTORIAL = 1000
_CLEAR_DIFFERENCE = 1e-4
_TOKEN = re.compile(rf"{NUMBER}|{VARIABLE}|\\[a-zA-Z]+|\S", re.ASCII)
_FUNCTIONS = {
    **{rf"\{name}": (name, 1) for name in ("sin", "cos", "tan")},
    **{rf"\arc{name}": (f"a{name}", 1) for name in ("sin", "cos", "tan")},
    r"\csc": ("sin", -1),
    r"\sec": ("cos", -1),
    r"\cot": ("tan", -1),
}
"""Each command's function in `cmath`, and the power to which it is raised."""
# Equal expressions stay equal when every variable takes one value, whatever the variables are called.
_ANY_VARIABLE = complex(7)
_ENDS_OF_PRODUCT = {"", "+", "-", ")", "}", "]", r"\rfloor", r"\rceil"}
_OPERATORS = {r"\cdot", r"\div", "/"}


def compare(gold: str, answer: str) -> bool | None:
    """True for equal rational numbers, False for expressions that clearly differ, and None if algebra must decide."""
    expected, given = _evaluate(gold), _evaluate(answer)
    if expected is None or given is None:
        return None
    settled = compare_values(expected, given)
    # A step makes a whole number of a variable, and to agree at one value of it proves nothing.
    return None if settled and any(opening in gold + answer for opening in STEPS) else settled


def compare_values(expected: Number, given: Number) -> bool | None:
    if isinstance(expected, Fraction) and isinstance(given, Fraction):
        return expected == given
    try:
        return None if cmath.isclose(_inexact(expected), _inexact(given), rel_tol=_CLEAR_DIFFERENCE) else False
    except ArithmeticError:
        return None


@lru_cache(maxsize=1024)
def _evaluate(text: str) -> Number | None:
    try:
        return Reader(text, lambda _: _ANY_VARIABLE, cmath, _MAX_BITS).sum(until="")
    # The limit on brackets does not count floors.
    except (ArithmeticError, RecursionError):
        return None


class Reader:
    """Evaluates as it reads. Raises ArithmeticError at anything unknown, ambiguous, very large or imprecise.

    `library` is `cmath` or an mpmath context, and gives the values that are not rational.
    """

    def __init__(self, text: str, variable: Callable[[str], Number | None], library: Any, max_bits: int) -> None:
        self._tokens = _TOKEN.findall(text)[::-1]
        self._taken = ""
        self._variable = variable
        self._library = library
        self._max_bits = max_bits

    def sum(self, until: str) -> Number:
        total = self._product()
        while self._next() in ("+", "-"):
            term = self._product()
            before, total = total, self._bounded(total + term)
            _require(isinstance(total, Fraction) or abs(total) > _CLEAR_DIFFERENCE * abs(complex(before)))
        _require(self._take() == until)
        return total

    def _product(self) -> Number:
        product = self._signed()
        operator = ""
        while self._next() not in _ENDS_OF_PRODUCT:
            if self._next() in _OPERATORS:
                operator, factor = self._take(), self._signed()
            else:
                # Both "1/2x" and "2 3" can be read in two ways.
                _require(operator in ("", r"\cdot") and (self._taken == ")" or not re.fullmatch(NUMBER, self._next())))
                factor = self._power()
            product = self._bounded(product * factor if operator in ("", r"\cdot") else product / factor)
        return product

    def _signed(self) -> Number:
        sign = 1
        while self._next() in ("+", "-"):
            sign *= -1 if self._take() == "-" else 1
        return sign * self._power()

    def _power(self) -> Number:
        value = self._atom()
        if self._next() == "!":
            self._take()
            value = Fraction(math.factorial(_count(value)))
        if self._next() == "^":
            self._take()
            value = self._raise(value, self._group())
        return self._bounded(value)

    def _atom(self) -> Number:
        token = self._take()
        if token in ("(", "{"):
            return self.sum(until=")" if token == "(" else "}")
        if token == r"\frac":
            return self._group() / self._group()
        if token == r"\binom":
            return Fraction(math.comb(_count(self._group()), _count(self._group())))
        if token == r"\sqrt":
            degree: Number = Fraction(2)
            if self._next() == "[":
                self._take()
                degree = self.sum(until="]")
            return self._raise(self._group(), 1 / degree)
        if re.fullmatch(NUMBER, token):
            return Fraction(token)
        if token in STEPS:
            return self._step(*STEPS[token])
        if token in _FUNCTIONS:
            return self._function(*_FUNCTIONS[token])
        if token in (r"\pi", "e", "i"):
            return {r"\pi": self._library.pi, "e": self._library.e}.get(token, 1j) + self._zero()
        value = self._variable(token) if re.fullmatch(VARIABLE, token) else None
        if value is None:
            raise ArithmeticError
        return value

    def _step(self, closing: str, rounded: Callable[[Any], int]) -> Number:
        value = self.sum(until=closing)
        if isinstance(value, Fraction):
            return Fraction(rounded(value))
        value = complex(value)
        _require(value.imag == 0 and _is_moderate(value) and abs(value - round(value.real)) > _CLEAR_DIFFERENCE)
        return Fraction(rounded(value.real))

    def _function(self, name: str, power: int) -> Number:
        _require(self._next() not in _FUNCTIONS)
        argument = self._atom() + self._zero()
        # In "sin 2x" and "sin x/2" it is unclear where the argument ends.
        _require(self._next() in _ENDS_OF_PRODUCT or self._next() in _FUNCTIONS)
        _require(
            argument.imag == 0 and _is_moderate(argument) and (name not in ("asin", "acos") or abs(argument) < 0.99)
        )
        value = getattr(self._library, name)(argument)
        _require(_is_moderate(value))
        return value**power

    def _raise(self, base: Number, exponent: Number) -> Number:
        if isinstance(base, Fraction) and isinstance(exponent, Fraction):
            if exponent.denominator == 2 and base >= 0:
                root = Fraction(math.isqrt(base.numerator), math.isqrt(base.denominator))
                base, exponent = (root, 2 * exponent) if root * root == base else (base, exponent)
            if exponent.denominator == 1:
                _require(abs(exponent) * (_bits(base) - 1) <= self._max_bits)
                return base**exponent.numerator
        rough, power = _inexact(base), _inexact(exponent)
        # Which root of a negative number is meant is for the algebra to say.
        _require(abs(power) < 1000 and ((rough.imag == 0 and rough.real > 0) or power == round(power.real)))
        return (base + self._zero()) ** (exponent + self._zero())

    def _zero(self) -> complex:
        """Adding it to a value gives that value in the library's complex numbers."""
        return self._library.sqrt(0j)

    def _bounded(self, value: Number) -> Number:
        _require(_bits(value) <= self._max_bits if isinstance(value, Fraction) else _is_in_range(value))
        return value

    def _group(self) -> Number:
        _require(self._take() == "{")
        return self.sum(until="}")

    def _next(self) -> str:
        return self._tokens[-1] if self._tokens else ""

    def _take(self) -> str:
        self._taken = self._tokens.pop() if self._tokens else ""
        return self._taken


def _count(value: Number) -> int:
    _require(isinstance(value, Fraction) and value.denominator == 1 and 0 <= value <= _MAX_FACTORIAL)
    return int(value.real)


def _inexact(value: Number) -> complex:
    _require(not value or _is_in_range(complex(value)))
    return complex(value)


def _is_in_range(value: complex) -> bool:
    return 1e-100 < abs(value) < 1e100


def _is_moderate(value: complex) -> bool:
    """Near a zero or a pole of a function, and far out, rounding errors grow into clear differences."""
    return _CLEAR_DIFFERENCE < abs(value) < 1 / _CLEAR_DIFFERENCE


def _bits(value: Fraction) -> int:
    return max(abs(value.numerator), value.denominator).bit_length()


def _require(condition: bool) -> None:
    if not condition:
        raise ArithmeticError
