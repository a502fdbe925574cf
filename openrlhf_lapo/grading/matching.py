"""The rules that say whether an answer is the gold answer. Imports no computer algebra: the caller supplies it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from openrlhf_lapo.grading import arithmetic
from openrlhf_lapo.grading.boxes import closing_boxes
from openrlhf_lapo.grading.notation import normalise
from openrlhf_lapo.grading.structure import Choice, Equation, Listing, Node, Ordered, Value, is_name, readings

MAX_ANSWER_CHARS = 2000
"""A longer answer is right only if it is the gold answer to the letter."""

Kind = Literal["expression", "equation", "set"]

_INTEGER = re.compile(r"-?[0-9]+")
_FUNCTION = re.compile(r"[a-zA-Z]\(([a-z](?:,[a-z])*)\)")
_SET_OPERATION = re.compile(r"\\(?:cup|cap|setminus)|[)\]}]-\\\{")
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905


class Algebra(Protocol):
    def __call__(self, kind: Kind, gold: str, answer: str) -> bool:
        """Whether two pieces of normalised LaTeX are equal. An equation is given as the expression that is zero."""


def candidates(gold: str, response: str) -> tuple[str, ...]:
    """The texts that may be the response's answer, the plainest first. Empty if it has no box."""
    listed, nearby = closing_boxes(response)
    if not listed:
        # A gold answer that lacks a brace leaves its own box open.
        _, opening, rest = response.rpartition(r"\boxed{")
        return (gold.strip(),) if opening and rest.startswith(gold + "}") else ()
    # Boxes that stand apart are read together only for a gold answer that can have parts.
    runs = [listed, nearby] if len(nearby) > len(listed) and re.search(r",|\\pm|\band\b|\bor\b", gold) else [listed]
    return tuple(dict.fromkeys(", ".join(boxes) for run in runs for boxes in (run, dict.fromkeys(run))))


def first_match(gold: str, answers: Sequence[str], algebra: Algebra) -> str | None:
    return next((answer for answer in answers if _matches(gold, answer, algebra)), None)


def _matches(gold: str, answer: str, algebra: Algebra) -> bool:
    if answer == gold.strip():
        return bool(answer)
    if max(len(gold), len(answer)) > MAX_ANSWER_CHARS:
        return False
    if _INTEGER.fullmatch(gold) and _INTEGER.fullmatch(answer):
        return int(gold) == int(answer)
    matcher = _Matcher(algebra, offers_alternatives=re.search(r"\bor\b", answer) is not None)
    gold, answer = normalise(gold), normalise(answer)
    if not gold or not answer or gold == answer:
        return bool(gold and answer)
    if any(matcher.same(expected, given) for expected in readings(gold) for given in readings(answer)):
        return True
    if _SET_OPERATION.search(gold + answer):
        return algebra("set", *(re.sub(r"^[a-zA-Z](?:\\in(?![a-z])|=)", "", text) for text in (gold, answer)))
    return False


@dataclass(frozen=True)
class _Matcher:
    algebra: Algebra
    offers_alternatives: bool

    def same(self, gold: Node, answer: Node) -> bool:
        if isinstance(gold, Listing) and isinstance(answer, Listing):
            return self._same_listing(gold.items, answer.items)
        if isinstance(gold, Equation) and isinstance(answer, Equation):
            return self._same_equation(gold, answer)
        if isinstance(answer, Equation):
            return self.same(gold, answer.right)
        if isinstance(gold, Equation) and is_name(gold.left) and not isinstance(answer, Listing):
            return self.same(gold.right, answer)
        if isinstance(answer, Listing):
            if isinstance(gold, Equation) and isinstance(gold.right, Listing | Ordered):
                return self.same(gold.right, answer)
            may_be_tuple = isinstance(gold, Ordered) and _is_tuple(gold) and not self.offers_alternatives
            if may_be_tuple and self._in_order(_parts(gold), answer.items):
                return True
            # One answer may be given in several forms, but not beside another answer.
            return bool(answer.items) and all(self.same(gold, item) for item in answer.items)
        if isinstance(gold, Choice) or isinstance(answer, Choice):
            return self._same_choice(gold, answer)
        if isinstance(answer, Ordered):
            if isinstance(gold, Ordered):
                return gold.brackets == answer.brackets and self._in_order(gold.items, answer.items)
            return isinstance(gold, Listing) and _is_tuple(answer) and self._in_order(gold.items, answer.items)
        return isinstance(gold, Value) and self._same_value(gold, answer)

    def _same_listing(self, gold: Sequence[Node], answer: Sequence[Node]) -> bool:
        if len(gold) != len(answer):
            return self._same_in_groups(gold, answer)
        # A list of solutions has no repeats, so a list with repeats gives quantities in the order asked.
        if len(set(gold)) < len(gold):
            return self._in_order(gold, answer)
        # Pairing identical items first spares the algebra.
        unmatched = [item for item in answer if item not in gold]
        missing = [item for item in gold if item not in answer]
        if len(unmatched) != len(missing):
            return False
        for item in missing:
            partner = next((other for other in unmatched if self.same(item, other)), None)
            if partner is None:
                return False
            unmatched.remove(partner)
        return True

    def _same_in_groups(self, gold: Sequence[Node], answer: Sequence[Node]) -> bool:
        """A gold answer may run several solutions together: "1,2,7,8" for (1,2) and (7,8)."""
        groups = list(answer)
        while gold:
            group = next(
                (g for g in groups if _parts(g) and self.same(Listing(tuple(gold[: len(_parts(g))])), g)), None
            )
            if group is None:
                return False
            groups.remove(group)
            gold = gold[len(_parts(group)) :]
        return not groups

    def _in_order(self, gold: Sequence[Node], answer: Sequence[Node]) -> bool:
        """Named items pair up by name. Against unnamed ones they count as written, or in alphabetical order."""
        if len(gold) != len(answer):
            return False
        gold_names, answer_names = _by_name(gold), _by_name(answer)
        if gold_names and gold_names.keys() == answer_names.keys():
            return all(self.same(gold_names[name], answer_names[name]) for name in gold_names)
        if all(map(self.same, gold, answer)):
            return True
        reordered = [answer_names[name] for name in sorted(answer_names)]
        return bool(reordered) and all(len(name) == 1 for name in answer_names) and all(map(self.same, gold, reordered))

    def _same_equation(self, gold: Equation, answer: Equation) -> bool:
        named = is_name(gold.left) and is_name(answer.left) and not _name_different_things(gold.left, answer.left)
        if (named or gold.left == answer.left) and self.same(gold.right, _with_arguments_of(gold, answer)):
            return True
        if not isinstance(gold.right, Value) or not isinstance(answer.right, Value):
            return False
        # The algebra has nothing to rearrange if the names agree, and would read f(1) as a product.
        if is_name(gold.left) and (gold.left == answer.left or "(" in gold.left):
            return False
        return self.algebra("equation", f"{gold.left}-({gold.right.text})", f"{answer.left}-({answer.right.text})")

    def _same_choice(self, gold: Node, answer: Node) -> bool:
        letters = [_letter(node) for node in (gold, answer)]
        if all(letters):
            return letters[0] == letters[1]
        expected, given = (node.content if isinstance(node, Choice) else node for node in (gold, answer))
        return expected is not None and given is not None and self.same(expected, given)

    def _same_value(self, gold: Value, answer: Value) -> bool:
        if any(
            mine and theirs and mine != theirs
            for mine, theirs in [(gold.unit, answer.unit), (gold.power, answer.power)]
        ):
            return False
        if self._same_expression(gold.text, answer.text):
            return True
        if {gold.unit, answer.unit} != {"%", ""}:
            return False
        return self._same_expression(*(_hundredth(side.text) if side.unit else side.text for side in (gold, answer)))

    def _same_expression(self, gold: str, answer: str) -> bool:
        if not gold or not answer or gold == answer:
            return bool(gold and answer)
        # As algebra, a word is a product of its letters and equals its anagrams.
        if r"\text" in gold + answer or all(re.fullmatch(r"[a-zA-Z]{3,}", text) for text in (gold, answer)):
            return _spelling(gold) == _spelling(answer)
        settled = arithmetic.compare(gold, answer)
        return self.algebra("expression", gold, answer) if settled is None else settled


def _parts(node: Node) -> tuple[Node, ...]:
    return node.items if isinstance(node, Ordered | Listing) else ()


def _is_tuple(node: Ordered) -> bool:
    return node.brackets == "()" and not node.from_inequality


def _name_different_things(first: str, second: str) -> bool:
    """Both k=1 and n=1 give one number, but x=1 and y=1 are different lines, and a_1 is not a_2."""
    are_axes = {first, second} <= {"x", "y", "z"}
    return first != second and (are_axes or re.sub(r"\d+", "0", first) == re.sub(r"\d+", "0", second))


def _by_name(items: Sequence[Node]) -> dict[str, Node]:
    """Empty unless every item has a name of its own."""
    named: dict[str, Node] = {item.left: item for item in items if isinstance(item, Equation)}
    return named if len(named) == len(items) else {}


def _with_arguments_of(gold: Equation, answer: Equation) -> Node:
    """The right side of `answer` in the gold answer's variables: f(t)=2t gives 2x beside f(x)=2x."""
    expected, given = _FUNCTION.fullmatch(gold.left), _FUNCTION.fullmatch(answer.left)
    if not expected or not given or not isinstance(answer.right, Value):
        return answer.right
    names = dict(zip(given[1].split(","), expected[1].split(","), strict=False))
    text = re.sub(r"\\[a-zA-Z]+|[a-z]", lambda token: names.get(token[0], token[0]), answer.right.text)
    return replace(answer.right, text=text)


def _letter(node: Node) -> str | None:
    if isinstance(node, Choice):
        return node.letter.lower()
    spelling = _spelling(node.text) if isinstance(node, Value) else ""
    return spelling if re.fullmatch("[a-e]", spelling) else None


def _spelling(text: str) -> str:
    word = re.sub(r"\\text\{([^{}]*)\}", r"\1", text).replace(" ", "").lower()
    return str(_NUMBER_WORDS.index(word)) if word in _NUMBER_WORDS else word


def _hundredth(text: str) -> str:
    return rf"\frac{{{text}}}{{100}}"
