"""Reads a normalised answer as a tree of lists, tuples, intervals and equations, with expressions as its leaves."""

import itertools
import re
from dataclasses import dataclass, replace

from openrlhf_lapo.grading.notation import UNITS, VARIABLE

_MAX_DEPTH = 24
_MAX_SIGNS = 3
_MAX_PERMUTED = 4


@dataclass(frozen=True)
class Value:
    """An expression or a word. `unit` is "%", a base such as "_8", a short name from UNITS, or empty."""

    text: str
    unit: str = ""
    power: str = ""
    """The unit's exponent, if one is written."""


@dataclass(frozen=True)
class Equation:
    """The first and last sides of a chain of equalities."""

    left: str
    right: "Node"


@dataclass(frozen=True)
class Ordered:
    """A tuple, vector or interval. "(1,2)" may be any of them, but an inequality gives an interval only."""

    items: tuple["Node", ...]
    brackets: str = "()"
    from_inequality: bool = False


@dataclass(frozen=True)
class Listing:
    """A set, a union, or items joined by commas."""

    items: tuple["Node", ...]


@dataclass(frozen=True)
class Choice:
    """An option of a multiple-choice question, with the text that follows its letter."""

    letter: str
    content: "Node | None"


Node = Value | Equation | Ordered | Listing | Choice

_NAME = re.compile(rf"(?:\\angle ?|\\overline)?(?:{VARIABLE}|\\text\{{[^{{}}]*\}}|[{{}}]|\\m(?:ax|in))+(?:\([\w,]*\))?")
_TOKEN = re.compile(r"\\(?:begin|end)\{[a-zA-Z]*\}|\\[a-zA-Z]+|\\.|.", re.DOTALL)
_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_MATRIX = re.compile(r"([^&]*?)[(\[]?\\begin\{([pb]?matrix|array)\}(?:\{[lcr]+\})?(.*)\\end\{\2\}[)\]]?")
_UNIT = re.compile(r"(?:\(?(?:/|\\cdot)?\\text\{[^{}]*\}(?:\^\{-?\d\})?\)?\.?)+$")
_LEAD_IN = re.compile(r"\\text\{(?:[^{}]*\}:(?=.)|[^{}]* (?:is|are)\}(?=.)|[^{}]{4,}\}(?=[-\d]|\\frac|\\sqrt))")
_PERMUTATIONS = re.compile(r",?\(?,?\\text\{(?:(?:all|any|its|their|with|up|to) )*permutations?(?: thereof)?\}\)?$")
_CHANGES_VALUE = re.compile(
    r"\b(?:hundred|thousand|[mb]illion|trillion|dozen|half|halves|(?:third|quarter|tenth|hundredth)s?|squared|cubed|"
    r"factorial|pi|not|no|more|less|fewer|greater|at|plus|minus|negative|twice|root|over|under|if|maybe|wrong|incorrect)\b",
    re.IGNORECASE,
)
_INEQUALITIES = {"<", ">", r"\le", r"\ge"}
_INFINITY, _MINUS_INFINITY = Value(r"\infty"), Value(r"-\infty")


def readings(text: str) -> list[Node]:
    """The ways to read `text`. There are two when a comma may or may not separate thousands, as in "12,345"."""
    depths = _depths(text)
    if max(depths, default=0) > _MAX_DEPTH:
        return []

    def join(number: re.Match[str]) -> str:
        fills_brackets = text[: number.start()].endswith(("(", "[", r"\{")) and text[number.end() :][:1] in ")]\\"
        return number[0] if fills_brackets else number[0].replace(",", "")

    joined = _THOUSANDS.sub(join, text)
    unambiguous = joined == text or re.search(r"\d,0\d\d", text)
    return [_read(variant) for variant in ([joined] if unambiguous else [joined, text])]


def is_name(text: str) -> bool:
    """Whether `text` names a quantity, as "x", "a_{n}", "f(x)" and "\\angle ABC" do."""
    return _NAME.fullmatch(text) is not None


def _read(text: str) -> Node:
    """Writes out an answer that ends in "and its permutations"."""
    permuted = _PERMUTATIONS.search(text)
    if not permuted:
        return _parse(text)
    node = _parse(text[: permuted.start()])
    orders: list[Node] = []
    for item in node.items if isinstance(node, Listing) else [node]:
        if not isinstance(item, Ordered) or len(item.items) > _MAX_PERMUTED:
            return Value(text)
        values = [part.right if isinstance(part, Equation) else part for part in item.items]
        orders += map(Ordered, itertools.permutations(values))
    return Listing(tuple(dict.fromkeys(orders)))


def _parse(text: str) -> Node:
    if "matrix}" not in text and "array}" not in text:
        text = text.replace("\\\\", ",").replace("&", "")
    parts = [variant for part in _split(text, {","})[0] if part for variant in _with_each_sign(part)]
    return _parse_item(parts[0]) if len(parts) == 1 else _listing([_parse_item(part) for part in parts])


def _parse_item(text: str) -> Node:
    if option := re.fullmatch(r"(?:\(|\\text\{)?([A-E])(?:\)|\}\.)(?![-+^=/])[:.]?(.*)", text):
        hedged = re.search(r"[A-E](?:\)|\}\.)", option[2])
        return Value(text) if hedged else Choice(option[1], _parse_item(option[2]) if option[2] else None)
    if (lead := _LEAD_IN.match(text)) and not _CHANGES_VALUE.search(lead[0]):
        text = text[lead.end() :]
    sides, signs = _split(text, {"=", r"\in", r"\approx", r"\equiv"})
    if signs and all(sides):
        return _equation(sides, signs)
    pieces = _split(text, {r"\cup"})[0]
    if len(pieces) > 1:
        return Listing(tuple(map(_parse_item, pieces)))
    terms = _split(text, {":"})[0]
    if len(terms) > 2:
        return Ordered(tuple(map(_value, terms)), "::")
    return _inequality(text) or _matrix(text) or _bracketed(text) or _value(text)


def _equation(sides: list[str], signs: list[str]) -> Node:
    if signs[-1] == r"\approx" and (len(sides) > 2 or not is_name(sides[0])):
        sides = sides[:-1]
    left, right = sides[0], sides[-1]
    if re.fullmatch(VARIABLE, right) and not re.search(r"(?<![\\a-z])[a-zA-Z]", left):
        left, right = right, left
    node = _parse_item(right)
    names = _split(left[1:-1], {","})[0] if _is_enclosed(left) else []
    if isinstance(node, Ordered) and len(names) == len(node.items):
        return replace(node, items=tuple(map(Equation, names, node.items)))
    is_arithmetic = not re.search(r"[a-zA-Z]", re.sub(r"\\[a-z]+", "", left)) and not is_name(left)
    return node if len(sides) == 1 or len(names) > 1 or is_arithmetic else Equation(left, node)


def _listing(items: list[Node]) -> Node:
    """Makes a tuple of "x=1, y=2", and two tuples of "x=1, y=2, x=3, y=4". Roots "x_1=1, x_2=2" have no order."""
    names = [item.left for item in items if isinstance(item, Equation) and is_name(item.left)]
    size = len(set(names))
    stems = {re.sub(r"_\{\d\}", "", name) for name in names}
    if len(names) < len(items) or len(stems) < 2 or names != names[:size] * (len(names) // size):
        return Listing(tuple(items))
    tuples = tuple(Ordered(tuple(items[start : start + size])) for start in range(0, len(items), size))
    return tuples[0] if len(tuples) == 1 else Listing(tuples)


def _inequality(text: str) -> Node | None:
    """The interval that an inequality in one variable describes."""
    if text in (r"\mathbb{R}", r"\text{all real numbers}", r"\text{All real numbers}"):
        return Ordered((_MINUS_INFINITY, _INFINITY), from_inequality=True)
    sides, signs = _split(text, _INEQUALITIES | {r"\ne"})
    if signs == [r"\ne"] and is_name(sides[0]):
        point = _value(sides[1])
        return Listing((Ordered((_MINUS_INFINITY, point), "()", True), Ordered((point, _INFINITY), "()", True)))
    if signs and set(signs) <= {">", r"\ge"}:
        sides, signs = sides[::-1], ["<" if sign == ">" else r"\le" for sign in signs[::-1]]
    if len(signs) == 1 and is_name(sides[0]) != is_name(sides[1]):
        if is_name(sides[0]):
            sides, signs = [_MINUS_INFINITY.text, *sides], ["<", *signs]
        else:
            sides, signs = [*sides, _INFINITY.text], [*signs, "<"]
    if len(signs) != 2 or not set(signs) <= {"<", r"\le"} or not is_name(sides[1]):
        return None
    brackets = ("(" if signs[0] == "<" else "[") + (")" if signs[1] == "<" else "]")
    return Ordered((_value(sides[0]), _value(sides[2])), brackets, from_inequality=True)


def _matrix(text: str) -> Node | None:
    matrix = _MATRIX.fullmatch(text)
    if not matrix or r"\begin" in matrix[3]:
        return None
    factor = {"": "", "-": r"-1\cdot"}.get(matrix[1], rf"({matrix[1]})\cdot")
    rows = [
        tuple(Value(f"{factor}({entry})") if factor else _value(entry) for entry in row.split("&"))
        for row in matrix[3].split("\\\\")
        if row
    ]
    is_vector = len(rows) == 1 or all(len(row) == 1 for row in rows)
    return Ordered(sum(rows, ()) if is_vector else tuple(map(Ordered, rows)))


def _bracketed(text: str) -> Node | None:
    if not _is_enclosed(text):
        return None
    if text.startswith(r"\{"):
        members = text[2:-2]
        builder = re.fullmatch(rf"{VARIABLE}(?:\\in\\mathbb\{{R\}})?[|:](.+)", members)
        return _parse(builder[1] if builder else members) if members else Value(r"\emptyset")
    if text.startswith("{"):
        return _parse(text[1:-1])
    items = _split(text[1:-1], {","})[0]
    if len(items) == 1:
        return _parse_item(items[0]) if text[0] + text[-1] == "()" else None
    brackets = text[0] + text[-1]
    return Ordered(tuple(map(_parse_item, items)), "()" if brackets == "[]" and len(items) > 2 else brackets)


def _value(text: str) -> Value:
    unit = power = ""
    words = _UNIT.search(text)
    if words and words.start() > 0 and text[words.start() - 1] not in "_^" and not _CHANGES_VALUE.search(words[0]):
        name, _, power = re.sub(r"\\text|[{}().]", "", words[0]).lower().partition("^")
        text, unit = text[: words.start()], "%" if name == "percent" else UNITS.get(name, "")
    if text.endswith("%"):
        text, unit = text[:-1], "%"
    elif "°" in text and not re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", text):
        text, unit = re.sub(r"°(?:[CF]$)?", "", text), "deg"
    elif based := re.fullmatch(r"\(?(-?\d[\dA-F.]*)\)?_\{+(\d+|\\text\{\w+\})\}+", text):
        text, unit = based[1], f"_{based[2]}" if based[2].isdigit() else ""
    return Value(text, unit, power)


def _with_each_sign(text: str) -> list[str]:
    """Expands "±". The signs are independent, unless a "∓" ties them together. A set expands its own members."""
    pieces = re.split(r"\\(pm|mp)(?![a-z]) ?", text)
    kinds = pieces[1::2]
    if not kinds or len(kinds) > _MAX_SIGNS or r"\{" in text:
        return [text]
    choices = list(itertools.product("+-", repeat=len(kinds)))
    if "mp" in kinds:
        choices = [tuple(pair[kind == "mp"] for kind in kinds) for pair in ("+-", "-+")]
    return ["".join(map("".join, zip(pieces[::2], (*signs, ""), strict=True))) for signs in choices]


def _step(token: str) -> int:
    if token in ("(", "[", "{", r"\{") or token.startswith(r"\begin"):
        return 1
    return -1 if token in (")", "]", "}", r"\}") or token.startswith(r"\end") else 0


def _depths(text: str) -> list[int]:
    """The depth of nesting after each token. Any bracket closes any other, as in "(0,1]"."""
    return list(
        itertools.accumulate(map(_step, _TOKEN.findall(text)), lambda depth, step: max(depth + step, 0), initial=0)
    )[1:]


def _is_enclosed(text: str) -> bool:
    if not text.startswith(("(", "[", "{", r"\{")):
        return False
    depths = _depths(text)
    return depths[-1] == 0 and 0 not in depths[:-1]


def _split(text: str, separators: set[str]) -> tuple[list[str], list[str]]:
    """Splits at the separators outside all brackets. Returns the parts, and the separators between them."""
    if not any(separator in text for separator in separators):
        return [text.strip()], []
    parts, found = [""], []
    for token, depth in zip(_TOKEN.findall(text), _depths(text), strict=True):
        if depth == 0 and token in separators:
            parts.append("")
            found.append(token)
        else:
            parts[-1] += token
    return [part.strip() for part in parts], found
