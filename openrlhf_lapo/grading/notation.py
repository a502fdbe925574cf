"""Rewrites the many ways to typeset an answer into one. Nothing here changes a value or does arithmetic.

In the result, words stand in `\\text{...}`, lists are joined by commas, arguments have braces, and spaces remain only
where they separate tokens.
"""

import re
from collections.abc import Callable

_Rules = list[tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]]

UNITS = {
    spelling: names.split()[0]
    for names in (
        "mm millimeter millimetre",
        "cm centimeter centimetre",
        "m meter metre",
        "km kilometer kilometre",
        "in inch inches",
        "ft foot feet",
        "yd yard",
        "mi mile",
        "g gram",
        "kg kilogram",
        "lb pound",
        "oz ounce",
        "ml milliliter millilitre",
        "l liter litre",
        "s sec second",
        "min minute",
        "h hr hour",
        "day",
        "week",
        "year",
        "cent",
        "dollar",
        "deg degree",
        "rad radian",
        "am",
        "pm",
    )
    for name in names.split()
    for spelling in (name, name + "s")
}
"""The usual short name of each unit's spellings."""

NUMBER = r"[0-9]+\.?[0-9]*|\.[0-9]+"
_GREEK = "alpha|beta|gamma|delta|epsilon|theta|lambda|mu|omega|phi|varphi|psi|rho|sigma|tau|ell|Delta"
VARIABLE = rf"(?:[a-zA-Z]|\\(?:{_GREEK})(?![a-zA-Z]))(?:_\{{[^{{}}]*\}})?"
FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|gcd|lcm|max|min"

_SYMBOLS = str.maketrans(
    {
        **dict.fromkeys("−–—", "-"),
        **dict(zip("，（）：；＝", ",():;=", strict=True)),
        **dict.fromkeys("~\u00a0\u2009\u202f", " "),
        **dict.fromkeys("€£¥", ""),
        **{
            symbol: f"\\{name} "
            for symbol, name in zip(
                "π∞×·⋅÷±∓≤≥≠≈∈∪∩∅√θαβ⌊⌋⌈⌉",
                "pi infty cdot cdot cdot div pm mp le ge ne approx in cup cap emptyset sqrt theta alpha beta "  # noqa: SIM905
                "lfloor rfloor lceil rceil".split(),
                strict=True,
            )
        },
        "°": r"^\circ ",
        "²": "^{2}",
        "³": "^{3}",
        "½": r"\frac{1}{2}",
        "ℝ": r"\mathbb{R}",
    }
)
_SYNONYMS = {
    name: replacement
    for replacement, names in {
        " ": "left right big Big bigg Bigg bigl bigr Bigl Bigr biggl biggr middle displaystyle textstyle limits quad "
        "qquad rm bf it boxed fbox",
        r"\text": "textbf textit textrm textsf texttt textsc textnormal mbox hbox mathrm operatorname",
        "": "mathbf mathit boldsymbol bm underline",
        r"\frac": "dfrac tfrac cfrac",
        r"\binom": "dbinom tbinom",
        r"\cdot": "times ast",
        r"\le": "leq leqslant",
        r"\ge": "geq geqslant",
        r"\ne": "neq",
        r"\emptyset": "varnothing",
        r"\setminus": "backslash",
        r"\dots": "ldots cdots",
        r"^\circ": "degree",
        "<": "lt",
        ">": "gt",
        "(": "langle",
        ")": "rangle",
        "[": "lbrack",
        "]": "rbrack",
        r"\{": "lbrace",
        r"\}": "rbrace",
        "|": "vert lvert rvert mid",
        ":": "colon",
        ",": "lor land vee wedge",
    }.items()
    for name in names.split()
}
_COMMAND = re.compile(r"\\([a-zA-Z]+|.)", re.DOTALL)
_TEXT = re.compile(r"\\text\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
_SHORT_UNITS = "|".join(unit for unit in UNITS if len(unit) > 1 and not re.fullmatch(r".s|am|pm", unit))
# Capitals and letters in alphabetical order, as in "2 abcd", are more likely a product than a word.
_BARE_WORDS = (
    rf"\\text\{{[^{{}}]*\}}|(?<=[\d}}] )((?:(?!abc|xyz)[a-z]{{4,}}|{_SHORT_UNITS}|sq|mph)\b(?: [a-z]{{2,}}\b)*)"
)
_QUANTIFIER = re.compile(
    r"(?<=\S)[\s,;(]*(?:\\text\{[\s,(]*)?(?:\\forall|\bfor (?:all|any|every|each|some|integers?)\b|\bwhere\b)(.*)"
    r"|(?<=\S)\s*[,;(]\s*[a-z]\s*\\in\s*\\mathbb\s*\{?[ZNR]\b([^,]*)$"
)
_CONDITION = re.compile(r"=|\b(?:or|if|even|odd|prime|otherwise|except)\b|\\ne\b")


def normalise(answer: str) -> str:
    text = " ".join(answer.translate(_SYMBOLS).split())
    # Some gold answers lack their last brace.
    text += "}" * (len(re.findall(r"(?<!\\)\{", text)) - len(re.findall(r"(?<!\\)\}", text)))
    text = _apply(_BEFORE_COMMANDS, text)
    text = _COMMAND.sub(_respell, text).replace("$", "")
    text = _QUANTIFIER.sub(lambda tail: tail[0] if _CONDITION.search(tail[0]) else "", text)
    text = " ".join(_TEXT.sub(_open_text, text).split())
    return _apply(_AFTER_COMMANDS, text).strip(",")


def _apply(rules: _Rules, text: str) -> str:
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text


def _respell(command: re.Match[str]) -> str:
    name = command[1]
    if name in "$!()[]":
        return ""
    if name in " ,;:":
        return " "
    return "%" if name == "%" else _SYNONYMS.get(name, command[0])


def _open_text(text: re.Match[str]) -> str:
    """Leaves only the words inside `\\text`, and lets out the numbers, letters and punctuation."""
    content = text[1].strip()
    if re.fullmatch(FUNCTIONS, content) and re.match(r"\s*[(\\_^\w]", text.string[text.end() :]):
        return f"\\{content} "
    if re.fullmatch(r"[a-z]", content) and content not in UNITS:
        return f" {content} "
    content = re.sub(r"\b([ap])\.m\b\.?", r"\1m", content, flags=re.IGNORECASE)
    word = r"(?!(?:and|or)\b)[a-zA-Z][a-zA-Z'-]*"
    pieces = rf"\\[a-zA-Z]+|\([A-E]\)|\b(?:and|or)\b|({word}(?:[ /]+{word})*)"
    return " " + re.sub(pieces, lambda piece: f"\\text{{{piece[1]}}}" if piece[1] else piece[0], content) + " "


def _repeating_decimal(number: re.Match[str]) -> str:
    whole, fixed, period = number[1] or "0", number[2], number[3]
    return rf"({whole}.{fixed}0+\frac{{{period}}}{{{'9' * len(period)}{'0' * len(fixed)}}})"


def _mixed_number(number: re.Match[str]) -> str:
    return rf"({number[1]}+\frac{{{number[2]}}}{{{number[3]}}})" if int(number[2]) < int(number[3]) else number[0]


def _rules(*rules: tuple[str, str | Callable[[re.Match[str]], str]]) -> _Rules:
    return [(re.compile(pattern, re.ASCII), replacement) for pattern, replacement in rules]


_BEFORE_COMMANDS = _rules(
    (r"(?<=\d)(?:,\\! ?|\{,\})(?=\d{3}(?!\d))", ""),
    (r"\\(?:left|right)\.|\\(?:hspace|phantom)\{[^{}]*\}", " "),
    (r"\\\\ ?\[[\d.]+[a-z]{2}\]", r"\\\\"),
    (r"\\(?:begin|end)\{(?:aligned|cases|align\*?|gathered)\}", " "),
    (r"\{([^{}]+)\\choose([^{}]+)\}", r"\\binom{\1}{\2}"),
    (r"\{([^{}]+)\\over\b([^{}]+)\}", r"\\frac{\1}{\2}"),
    (r"\*\*(.+)\*\*", r"\1"),
)
_AFTER_COMMANDS = _rules(
    (r"(?<![a-zA-Z\\])(?:and|or)(?![a-zA-Z])|;", ","),
    (rf"(?<![a-zA-Z\\{{])(sqrt|pi|{FUNCTIONS})(?=\(|$(?<=pi)| ?[-+/])", r"\\\1"),
    (_BARE_WORDS, lambda words: f"\\text{{{words[1]}}}" if words[1] else words[0]),
    (r"\^ ?(?:\\circ(?![a-z])|\{ ?(?:\\circ|o) ?\})", "°"),
    (r"\\sqrt ?\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"(\\log ?_) ?(\d)", r"\1{\2}"),
    (r"(\^|_|\\sqrt(?: ?\[[^\[\]]*\])?) ?(-?\d+|\\(?!frac|sqrt|text)[a-zA-Z]+|[a-zA-Z])", r"\1{\2}"),
    (r"\^ ?\(([^()]*)\)", r"^{\1}"),
    (r"(\\frac|\\binom) ?(\\[a-zA-Z]+|[0-9a-zA-Z])", r"\1{\2}"),
    (r"(\\frac|\\binom) ?(\{(?:[^{}]|\{[^{}]*\})*\}) ?(\\(?!sqrt)[a-zA-Z]+|[0-9a-zA-Z])", r"\1\2{\3}"),
    (r"(?<![\d.])(\d+) (\d+)/(\d+)", _mixed_number),
    (r"(?<=\d) (?=\d{3}(?!\d))", ""),
    # The space in "1, 234" shows that the comma is no thousands separator.
    (r"(\\text\{[^{}]*\}|\\\\|\\[a-zA-Z]+ (?=[a-zA-Z])|(?<=\d) (?=\d)|(?<=,) (?=\d))| ", r"\1"),
    (r",(?: ?,)+", ","),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (r"\*", r"\\cdot "),
    (r"(\\[a-zA-Z]+) (?![a-zA-Z])", r"\1"),
    (r"(?<![\d.])(\d+)\\frac\{(\d+)\}\{(\d+)\}(?!\^)", _mixed_number),
    (r"(?<!\d)(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}", _repeating_decimal),
    # "2e-1" is left to mean Euler's number.
    (r"^(-?(?:1|\d\.\d+|\d+(?=.[-+]?0\d|.\d)))[eE]\+?(-?\d+)$", r"\1\\cdot10^{\2}"),
    (r"(?<=\d)_?[{(]?\\text\{(?:in )?base\}-?(\d+)[})]?", r"_{\1}"),
    (r"(?<=\d)\^(\{)?\\text\{(?:st|nd|rd|th)\}(?(1)\})|,?\\text\{respectively\}", ""),
    (r"(?<![\d})a-zA-Z])\+(?=\\infty)", ""),
    (r"(?<!\.)\.$", ""),
)
