"""The tokens that an expression may hold, and the points at which its variables are tried. Imports no algebra."""

import re
from collections.abc import Iterator, Sequence, Set
from fractions import Fraction

from openrlhf_lapo.grading.notation import FUNCTIONS, NUMBER, VARIABLE

_COMMANDS = (
    rf"{FUNCTIONS}|frac|sqrt|binom|pi|infty|cdot|div|[lr]floor|[lr]ceil|sum|prod|cup|cap|setminus|emptyset|le|ge|ne|mod"
)
_TOKEN = re.compile(
    rf"(?P<number>{NUMBER})"
    rf"|(?P<command>\\(?:{_COMMANDS})(?![a-zA-Z]))"
    rf"|(?P<variable>{VARIABLE})"
    r"|(?P<mark>\\[{}]|[-+/:^_!|<>=,°()\[\]{} ])"
    r"|.",
    re.ASCII | re.DOTALL,
)


def tokens(text: str) -> Iterator[re.Match[str]]:
    """Each token's `lastgroup` is its kind, or None if it is unknown."""
    return _TOKEN.finditer(text.replace(r"\mathbb{R}", r"(-\infty,\infty)"))


def variable_name(token: str, fold_case: bool) -> str:
    """Letters and digits only."""
    name = re.sub("[^a-zA-Z0-9]", lambda other: "" if other[0] in "\\_{}" else f"u{ord(other[0])}", token)
    return name.lower() if fold_case else name


def folds_case(*texts: str) -> bool:
    """N stands for n, unless a text uses both."""
    letters = [set(re.findall("[a-zA-Z]", re.sub(r"\\[a-zA-Z]+", "", text))) for text in texts]
    return not any(letter.swapcase() in used for used in letters for letter in used)


def are_period_indices(gold: Set[str], answer: Set[str], gold_has_pi: bool) -> bool:
    """In a family of angles such as π/6 + πk, the integer may have any name."""
    return gold_has_pi and len(gold) == len(answer) == 1 and gold | answer <= set("kmn")


def points(names: Sequence[str], has_steps: bool, signed: bool) -> Iterator[list[Fraction]]:
    """Fixed values for the variables. Those named like counts take integers, on which ⌈n/2⌉ is ⌊(n+1)/2⌋."""
    # Steps differ only at some remainders, or only far out.
    counts = [*range(2, 26), 64, 101, 360, 1009, 2027] if has_steps else [2, 3, 4, 5, 7, 12, 17, 30]
    for index in range(len(counts) if names else 1):
        point = []
        for place, name in enumerate(names):
            count = counts[(index * (6 * place + 1) + index // 2 * place + 3 * place) % len(counts)]
            value = Fraction(7 * count + place, 53) if name[0] in "xyzt" else Fraction(count)
            point.append(-value if signed and (index >> place % 3) % 2 else value)
        yield point
