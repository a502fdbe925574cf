"""Compares expressions with math-verify's LaTeX parser and SymPy. It can hang, so only a worker imports it.

math-verify rounds to six decimals and takes small differences for zero. Here decimals are exact fractions, and a
difference is zero only if it keeps shrinking as the precision grows.
"""

import logging
import re
from collections.abc import Iterator
from functools import lru_cache

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from math_verify import verify

from openrlhf_lapo.grading import symbols
from openrlhf_lapo.grading.matching import Kind
from openrlhf_lapo.grading.notation import FUNCTIONS

_MAX_BITS = 1_000_000
_MAX_FACTORIAL = 50_000
_MIN_POINTS = 3

_IMPLIED_PRODUCT = re.compile(
    rf"\\(?:{FUNCTIONS}|sum|prod)(?:[_^]\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}})*"
    r"|([\d)}!i]|(?<!\\[lgn])e) ?(?=[(\[]|\\frac|\\binom|\\gcd|\\lcm)|([)}!])(?=\d)"
)
_STEPS = (sympy.floor, sympy.ceiling, sympy.Mod)

# It warns that its own time-out, which the worker's replaces, is off.
logging.getLogger("math_verify").setLevel(logging.ERROR)


class _TooLargeError(ArithmeticError):
    pass


def equivalent(kind: Kind, gold: str, answer: str) -> bool:
    try:
        return _equivalent(kind, gold, answer)
    except (ImportError, NameError):
        raise
    except Exception:
        # The parser raises bare Exception, and SymPy nearly anything. `check_installation` rules out other causes.
        return False


def check_installation() -> None:
    """Raises unless known pairs compare as they should. It also fills the parser's caches, which are slow to build."""
    pairs: list[tuple[Kind, str, str, bool]] = [
        ("expression", r"\frac{1+\sqrt{8}}{2}-\pi", r"0.5+\sqrt{2}-\pi", True),
        ("expression", r"(n+1)^{2}", r"n^{2}+1", False),
        ("equation", "y-2x", "4x-2y", True),
    ]
    for kind, gold, answer, expected in pairs:
        if _equivalent(kind, gold, answer) != expected:
            raise RuntimeError(f"the algebra misjudges {gold} against {answer}")


def _equivalent(kind: Kind, gold_text: str, answer_text: str) -> bool:
    fold_case = symbols.folds_case(gold_text, answer_text)
    gold, answer = _parse(gold_text, fold_case), _parse(answer_text, fold_case)
    if gold == answer:
        return True
    if kind == "set":
        are_sets = isinstance(gold, sympy.Set) and isinstance(answer, sympy.Set)
        return are_sets and verify(gold, answer, timeout_seconds=None)
    if not isinstance(gold, sympy.Expr) or not isinstance(answer, sympy.Expr):
        return gold.is_Relational and answer.is_Relational and verify(gold, answer, timeout_seconds=None)
    values = _values(gold, _with_period_index_of(gold, answer))
    if kind == "equation":
        # Equations agree if one is a constant multiple of the other.
        scale = next((left / right for left, right in values if left != 0 and right != 0), None)
        if scale is None or not gold.free_symbols:
            return False
        values = ((left, right * scale) for left, right in _values(gold, answer))
    agreed = 0
    for left, right in values:
        if not _is_zero(left - right):
            return False
        agreed += 1
    return agreed >= (_MIN_POINTS if gold.free_symbols | answer.free_symbols else 1)


@lru_cache(maxsize=1024)
def _parse(text: str, fold_case: bool) -> sympy.Basic:
    """SymPy evaluates as Python any string that reaches it, so the parser is given known tokens only."""
    text = "".join(token[0] for token in symbols.tokens(text))
    if r"\cup" not in text and r"\setminus" not in text:
        # The parser takes an integer before any fraction for a mixed number, so that 2(3) would be 5,
        # and π(3) for a call.
        text = _IMPLIED_PRODUCT.sub(lambda end: rf"{end[1] or end[2]}\cdot " if end.lastindex else end[0], text)
    return latex2sympy(
        "".join(map(_plain_token, symbols.tokens(text))),
        is_real=True,
        convert_degrees=True,
        normalization_config=None,
        conversion_config=ConversionConfig(lowercase_symbols=fold_case),
    )


def _plain_token(token: re.Match[str]) -> str:
    text = token[0]
    if token.lastgroup == "number":
        whole, _, decimals = text.partition(".")
        return rf"(\frac{{{int(whole + decimals)}}}{{{10 ** len(decimals)}}})" if decimals else str(int(whole))
    if token.lastgroup == "variable":
        # As bare letters, "n(n+1)" would be a call, "dx" a differential and "^T" a transpose.
        return {"i": "I ", "e": "e "}.get(text) or rf"\variable{{{symbols.variable_name(text, fold_case=False)}}}"
    if token.lastgroup is None:
        raise ValueError(f"unknown token {text!r}")
    # Without a space the lexer reads "1,234" as one number.
    return {"°": r"^\circ ", ",": " , "}.get(text, text)


def _with_period_index_of(gold: sympy.Expr, answer: sympy.Expr) -> sympy.Expr:
    expected, given = ({variable.name for variable in side.free_symbols} for side in (gold, answer))
    if not symbols.are_period_indices(expected, given, gold.has(sympy.pi)):
        return answer
    return answer.xreplace(dict(zip(answer.free_symbols, gold.free_symbols, strict=True)))


def _values(gold: sympy.Expr, answer: sympy.Expr) -> Iterator[tuple[sympy.Expr, sympy.Expr]]:
    """Both expressions at each test point where both are defined."""
    for point in _points(sympy.Tuple(gold, answer)):
        pair = _evaluate(gold, point), _evaluate(answer, point)
        if not sympy.Tuple(*pair).has(sympy.nan, sympy.zoo, sympy.oo, -sympy.oo):
            yield pair


def _points(both: sympy.Basic) -> Iterator[dict[sympy.Symbol, sympy.Rational]]:
    variables = sorted(both.free_symbols, key=str)
    signed = both.has(sympy.Abs, sympy.Max, sympy.Min)
    for values in symbols.points([variable.name for variable in variables], both.has(*_STEPS), signed):
        yield dict(zip(variables, map(sympy.Rational, values), strict=True))


def _evaluate(expression: sympy.Basic, point: dict[sympy.Symbol, sympy.Rational]) -> sympy.Expr:
    """The exact value at `point`. Refuses powers and factorials that are too large to write down."""
    if isinstance(expression, sympy.Sum | sympy.Product | sympy.UnevaluatedExpr):
        return expression.subs(point).doit()
    if not expression.args:
        return point.get(expression, expression)
    arguments = [_evaluate(argument, point) for argument in expression.args]
    if expression.is_Pow:
        base, exponent = arguments
        bits = max(abs(base.p), base.q).bit_length() - 1 if base.is_Rational else 1
        if exponent.is_finite and abs(exponent.evalf(5)) * bits > _MAX_BITS:
            raise _TooLargeError
        # A school answer means the real root: the cube root of -8 is -2.
        if exponent.is_Rational and exponent.q % 2 and base.is_negative:
            return (-1) ** (exponent.p % 2) * (-base) ** exponent
    elif isinstance(expression, sympy.factorial) and arguments[0].is_Rational and arguments[0] > _MAX_FACTORIAL:
        raise _TooLargeError
    return expression.func(*arguments)


def _is_zero(difference: sympy.Expr) -> bool:
    if difference.is_Rational:
        return difference == 0
    coarse, fine = (abs(difference.evalf(digits, maxn=digits + 200)) for digits in (20, 120))
    return bool(fine.is_Number and coarse.is_Number and fine * 10**50 <= coarse)
