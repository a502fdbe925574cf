"""Finds copies of a question that were typeset differently, reworded or wrapped in instructions.

Questions are compared as sets of word 4-grams. The thresholds are generous on purpose: dropping a look-alike
costs one training problem out of thousands, while keeping a copy spoils a benchmark.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from openrlhf_lapo.problems.problem import Problem

GRAM_WORDS = 4
SIMILAR = 0.3
"""The Jaccard similarity from which a question is taken for a benchmark's. Olympiad problems get retold this freely."""
SIMILAR_GIVEN_ANSWER = 0.2
"""The same when the answer matches too."""
DUPLICATE = 0.5
"""The Jaccard similarity from which two training problems with one answer are taken to be one."""
QUOTED = 0.8
"""The share of a benchmark question's 4-grams from which a longer text is taken to quote it."""

_DIAGRAM = re.compile(r"\[asy\].*?\[/asy\]", re.DOTALL)
_FRACTION_STYLE = re.compile(r"(?<=\\)[dt](?=frac)")
_SYNONYM = re.compile(r"(\\[lgn]e)q(?:slant)?")
_LAYOUT = re.compile(r"\\(?:left|right|text[a-z]*|math[a-z]+|displaystyle|q?quad|[lc]?dots[a-z]?)(?![a-z])")
# A capital that starts no word stands alone, since converters write the triangle ABC as A B C.
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]|[0-9]+|[-+*/^=<>!|]|[^\x00-\x7f\s]")
_ANSWER_LAYOUT = re.compile(r"\s|\\?\$|\\(?:left|right)(?![a-z])|\\[,;!\[\]()]")
_PADDED_INTEGER = re.compile(r"\A(-?)0*([0-9]+)(?:\.0+)?\Z")

Grams = frozenset[tuple[str, ...]]


def plain_answer(answer: str) -> str:
    """The answer without layout, so that `$\\dfrac12$` and `\\frac12`, or `025` and `25.0`, are seen to agree."""
    return _PADDED_INTEGER.sub(r"\1\2", _ANSWER_LAYOUT.sub("", _FRACTION_STYLE.sub("", answer)))


def grams(question: str) -> Grams:
    """Runs of words, numbers and operators, ignoring case, diagrams and layout."""
    text = _LAYOUT.sub(" ", _SYNONYM.sub(r"\1", _FRACTION_STYLE.sub("", _DIAGRAM.sub(" ", question))))
    words = [word.lower() for word in _WORD.findall(text)]
    return frozenset(zip(*(words[start:] for start in range(GRAM_WORDS)), strict=False)) or frozenset([tuple(words)])


def _jaccard(shared: int, first: Grams, second: Grams) -> float:
    return shared / (len(first) + len(second) - shared)


class BenchmarkIndex:
    """Tells which benchmark problem, if any, a training problem copies."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self._problems = [(problem, grams(problem.question), plain_answer(problem.answer)) for problem in problems]
        self._holders: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for position, (_, own, _) in enumerate(self._problems):
            for gram in own:
                self._holders[gram].append(position)

    def original_of(self, problem: Problem) -> Problem | None:
        own, answer = grams(problem.question), plain_answer(problem.answer)
        counts = Counter(position for gram in own & self._holders.keys() for position in self._holders[gram])
        matches = []
        for position, shared in counts.items():
            _, theirs, their_answer = self._problems[position]
            similarity = _jaccard(shared, own, theirs)
            threshold = SIMILAR_GIVEN_ANSWER if answer == their_answer else SIMILAR
            if similarity >= threshold or shared >= QUOTED * len(theirs):
                matches.append((similarity, position))
        return self._problems[max(matches)[1]][0] if matches else None


class DistinctProblems:
    """Admits a problem unless an earlier one has the same words, or similar words and the same answer."""

    def __init__(self) -> None:
        self._texts: set[str] = set()
        self._wordings: set[Grams] = set()
        self._by_answer: dict[str, list[Grams]] = defaultdict(list)

    def admit(self, problem: Problem) -> bool:
        text, own = "".join(problem.question.split()), grams(problem.question)
        same_answer = self._by_answer[plain_answer(problem.answer)]
        if text in self._texts or own in self._wordings:
            return False
        if any(_jaccard(len(own & other), own, other) >= DUPLICATE for other in same_answer):
            return False
        self._texts.add(text)
        self._wordings.add(own)
        same_answer.append(own)
        return True
